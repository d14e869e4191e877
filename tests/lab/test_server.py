import inspect
import io
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path
from zipfile import ZipFile

import httpx
import pandas as pd
import pytest

import isocost
from isocost.api.parameters import declared_parameters
from isocost.lab import app, uploads
from isocost.lab.server import listen
from isocost.lab.views import views


def upload(client, path, name=None):
    return client.post("/uploads", params={"name": name or path.name}, content=path.read_bytes())


def test_the_command_serves_on_loopback_and_leaves_nothing_behind(runs_file, tmp_path):
    (tmp_path / "temp").mkdir()
    command = [sys.executable, "-m", "isocost", "lab", "--port", "0", "--no-browser"]
    environment = os.environ | {"TMPDIR": str(tmp_path / "temp")}
    with subprocess.Popen(command, env=environment, stdout=-1, stderr=-1, text=True) as lab:
        try:
            address = next(word for word in lab.stdout.readline().split() if "://" in word)
            assert address.startswith("http://127.0.0.1:")
            with httpx.Client(base_url=address, timeout=60, trust_env=False) as client:
                assert upload(client, runs_file).status_code == 200
            assert list(tmp_path.glob("temp/**/*.csv"))
        finally:
            lab.send_signal(signal.SIGINT)
        assert "Traceback" not in lab.communicate()[1]
    assert not list((tmp_path / "temp").iterdir())


def test_a_busy_or_impossible_port_is_refused(cli):
    with listen(0) as taken:
        assert cli(f"lab --no-browser --port {taken.getsockname()[1]}").refused("in use", "--port")
    assert cli("lab --no-browser --port 70000").refused("1 to 65535")


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "other.example"},
        {"Host": "localhost.other.example"},
        {"Origin": "http://other.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
    ],
)
def test_other_hosts_and_origins_are_refused(client, headers):
    assert client.get("/answer?flops=1e22", headers=headers).status_code == 403
    assert client.post("/uploads", headers=headers, content=b"").status_code == 403


def test_a_tunnel_and_a_link_reach_the_page(client):
    tunnel = {"Host": "localhost:9000", "Origin": "http://localhost:9000"}
    assert client.get("/answer?flops=1e22", headers=tunnel).status_code == 200
    page = client.get("/", headers={"Sec-Fetch-Site": "cross-site"})
    assert (
        page.status_code == 200 and "default-src 'none'" in page.headers["content-security-policy"]
    )


def parameters(view):
    return declared_parameters(inspect.unwrap(getattr(isocost, view)))


@pytest.mark.parametrize("view", views())
def test_no_setting_is_a_path(client, runs_file, monkeypatch, view):
    opened, stat = [], os.stat
    monkeypatch.setattr(os, "stat", lambda path, **how: opened.append(path) or stat(path, **how))
    start = {"view": view, **(views()[view].start or {"curves": "example:shapes"})}
    paths = [name for name, it in parameters(view).items() if it.takes_paths]
    for name in [*paths, "overlay", "report"]:
        reply = client.get("/answer", params=start | {name: runs_file.name})
        assert reply.status_code == 400 and reply.json()["error"]
    pinned = client.get("/answer", params={"flops": 1e20, "pin": f"flops=1e20&law={runs_file}"})
    assert pinned.status_code == 400
    assert [it for it in opened if runs_file.name in str(it)] == []


def test_a_request_file_is_never_read_as_runs(client, tmp_path):
    (tmp_path / "plan.toml").write_text(f'budget = "1k"\nexport = "{tmp_path}/out"\n')
    sent = {"name": "plan.toml", "kind": "runs"}
    key = client.post("/uploads", params=sent, content=Path("plan.toml").read_bytes()).json()["key"]
    assert "holds no file" in client.get(f"/answer?law={key}&route=isoflop").json()["error"]


@pytest.mark.parametrize("view", views())
def test_all_that_a_command_takes_has_a_control(client, view):
    form = client.get("/").text.split(f'<form data-view="{view}"')[1].split("</form>")[0]
    taken = {name for name, it in parameters(view).items() if it.group != "Output"}
    # A plan's runs are chosen as its law.
    absent = {name for name in taken if f' name="{name}"' not in form}
    assert absent == ({"runs"} if view == "plan" else set())
    labels = [it.label for it in views()[view].controls.values()]
    assert len(set(labels)) == len(labels)


@pytest.mark.parametrize(
    ("query", "said", "faulty"),
    [
        ("flops=1e20&flops=1e21", "as 1e20 and as 1e21", ["flops"]),
        ("budget=1k&spot=perhaps", "Give yes or no", ["spot"]),
        ("budget=1k&gpu=h1000", "h1000", ["gpu"]),
        ("budget=1k&precision=fp9", "fp9", ["precision"]),
        ("budget=1k&model=gpt2", "config.json", ["model"]),
        ("budget=1k&flops=1e20", "“Dollars”", ["budget", "flops"]),
        ("view=fit&runs=upload-gone", "add the file again", ["runs"]),
        ("view=fit&runs=example:ladder&budget=1k", "not a setting of Fit", []),
    ],
)
def test_a_refusal_marks_the_faulty_controls(client, query, said, faulty):
    reply = client.get(f"/answer?{query}").json()
    assert said in reply["error"] and reply["faulty"] == faulty


def test_an_upload_is_kept_under_a_plain_name(client, runs_file):
    reply = upload(client, runs_file, name="../up/<b>[1]*.csv").json()
    assert reply["label"] == "_b__1__.csv"
    assert client.get("/answer", params={"view": "fit", "runs": reply["key"]}).status_code == 200


@pytest.mark.parametrize(
    ("content", "kind"),
    [
        ("params,tokens,loss,tokens_per_s\n1e8,2e9,3,1e5\n", "runs"),
        ("shape,gpu,gpus,tokens_per_s\nwide,h100,8,1e6\n", "speeds"),
        ("width,layers,gpu,input_tokens,output_tokens\n1024,8,h100,100,10\n", "serving"),
        ("budget,width,tokens,score\n1e18,512,6e9,3.4\n", "runs"),
        ('{"model_type": "llama"}', "config"),
        ('{"kind": "isocost-profile"}', "profile"),
        ("[" * 5000, "runs"),
        ("", "runs"),
    ],
    ids=range(8),
)
def test_an_upload_is_known_by_its_content(client, content, kind):
    assert client.post("/uploads?name=file", content=content).json()["kind"] == kind


def test_uploads_are_limited_in_size(client, runs_file, monkeypatch):
    monkeypatch.setattr(app, "MOST_UPLOAD_BYTES", 1000)
    reply = client.post("/uploads", content=iter([b"x" * 600] * 2))
    assert reply.status_code == 413 and "limit of 1k bytes" in reply.json()["error"]


def test_uploads_are_limited_in_number(tmp_path):
    held = uploads.UploadStore(tmp_path)
    first, *_ = (held.add("s.csv", b"%d" % n, "speeds") for n in range(uploads.MOST_UPLOADS + 1))
    assert len(list(tmp_path.iterdir())) == uploads.MOST_UPLOADS and held.get(first.key) is None


@pytest.mark.parametrize(
    "settings",
    [
        "flops=5.76e23&law=hoffmann&overlay=kaplan",
        "target_loss=2.4&gpu=a100&price=1.5&deadline=2w&gpus=64&context=4096&serve=1T&unique_tokens=50B",
        "budget=20k&model=3072x28",
        "flops=1e21&law=UPLOAD&form=chinchilla",
        "view=serve&model=2048x16&tied&latency-ms=30",
        "view=fit&runs=UPLOAD&overlay=besiroglu",
        "view=compare&curves=example:shapes&speeds=example:speeds&compiled=no",
    ],
)
def test_the_command_shown_gives_the_same_answer(client, cli, runs_file, settings):
    query = settings.replace("UPLOAD", upload(client, runs_file).json()["key"])
    for command in client.get(f"/command.sh?{query}").text.split(" && "):
        typed = cli(*map(Path, shlex.split(command)[1:]), "--json").json
    assert client.get(f"/result.json?{query}").json() | {"command": ""} == typed | {"command": ""}
    assert "isocost-lab" not in client.get(f"/report.html?{query}").text


def test_plans_for_groups_of_runs_are_shown_and_pinned(client, runs_file):
    runs = pd.read_csv(runs_file).drop(columns="run")
    both = [runs.assign(corpus="web"), runs.assign(corpus="code", loss=runs["loss"] * 0.99)]
    pd.concat(both).to_csv(runs_file, index=False)
    asked = {"flops": "1e21", "law": upload(client, runs_file).json()["key"], "by": "corpus"}
    reply = client.get("/answer", params=asked | {"pin": "flops=1e21"}).json()
    expected = isocost.plan(runs_file, flops=1e21, by="corpus").summary().headline
    assert reply["headline"] == expected and "Against the pinned plan" in reply["html"]


def test_the_launch_files_are_those_of_the_command_line(client, cli):
    isocost.fit("example:ladder", output="law.json")
    law = upload(client, Path("law.json"))
    asked = {"model": "64x2", "tokens": "10M", "gpu": "a100", "law": law.json()["key"]}
    zipped = ZipFile(io.BytesIO(client.get("/launch.zip", params=asked).content))
    assert cli("plan --model 64x2 --tokens 10M --gpu a100 --law law.json --export out").status == 0
    written = {it.name: it.read_bytes() for it in Path("out").glob("[!.]*")}
    assert {it: zipped.read(it) for it in zipped.namelist() if it != "left-out.txt"} == written
    assert "no launch files" in client.get("/launch.zip?flops=1e20").json()["error"]


def test_no_two_parts_of_the_page_share_an_id(client):
    ids = re.findall(r' id="(.*?)"', client.get("/").text)
    assert len(set(ids)) == len(ids)


def test_a_saved_law_can_be_uploaded(client, runs_file, tmp_path):
    fit = isocost.fit(runs_file, output="mine.json")
    key = upload(client, tmp_path / "mine.json").json()["key"]
    plan = client.get(f"/result.json?flops=1e21&law={key}").json()
    assert plan["command"].endswith("--law mine.json")
    assert plan["params"] == pytest.approx(isocost.plan(flops=1e21, law=fit).params)


def test_a_plan_on_uploaded_runs_keeps_the_warnings_of_their_fit(client, runs_file):
    runs_file.write_text(runs_file.read_text() + "diverged,2e8,3e9,nan\n")
    key = upload(client, runs_file).json()["key"]
    shown = client.get(f"/result.json?flops=1e21&law={key}").json()["warnings"]
    assert shown and set(shown) == set(isocost.plan(runs_file.name, flops=1e21).warnings)


def test_a_refusal_names_the_flag_the_argument_or_the_control(client, cli):
    assert cli("plan --budget lots").refused("--budget")
    with pytest.raises(isocost.InputError, match="`budget`"):
        isocost.plan(budget="lots")
    assert "“Dollars”" in client.get("/answer?budget=lots").json()["error"]
    assert ">Dollars</label>" in client.get("/").text


def test_a_warning_names_the_flag_the_argument_or_the_control(client, cli):
    assert "Raise --unique-tokens." in cli("plan --budget 1k --unique-tokens 100M").err
    warnings = isocost.plan(budget="1k", unique_tokens="100M").warnings
    assert any("Raise `unique_tokens`." in each for each in warnings)
    page = client.get("/answer?budget=1k&unique_tokens=100M").json()["html"]
    assert "Raise “Unique tokens”." in page
