from threading import Thread
from urllib.parse import parse_qsl

import httpx
import numpy as np
import pandas as pd
import pytest
import uvicorn

from isocost.lab.app import make_app
from isocost.lab.server import listen


@pytest.fixture(scope="session")
def address():
    """A lab that serves on a free port. The socket queues requests until it has started."""
    server = uvicorn.Server(uvicorn.Config(make_app(), log_level="warning", ws="none"))
    with listen(0) as listener:
        thread = Thread(target=server.run, args=[[listener]])
        thread.start()
        yield "http://{}:{}".format(*listener.getsockname())
        server.should_exit = True
        thread.join()


@pytest.fixture
def client(address):
    with httpx.Client(base_url=address, timeout=60, trust_env=False) as client:
        yield client
        for upload in client.get("/uploads").json():
            client.delete(f"/uploads/{upload['key']}")


_DROP = """files => {
    const dataTransfer = new DataTransfer();
    for (const [name, text] of files) dataTransfer.items.add(new File([text], name));
    document.body.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true}));
}"""


class Lab:
    """The page as its user sees it. Whatever is read from it waits for the answer."""

    def __init__(self, page, address):
        self.page, self.address = page, address

    def open(self, query=""):
        self.page.goto(f"{self.address}/?{query}")
        return self.settled()

    def settled(self):
        self.page.locator("#answer[aria-busy=false]").wait_for(state="attached")
        return self.page

    def text(self, selector):
        return self.settled().locator(selector).inner_text()

    @property
    def headline(self):
        return self.text("h1")

    @property
    def refusal(self):
        assert self.settled().locator("h1").count() == 0
        return self.page.get_by_role("alert").inner_text()

    @property
    def settings(self):
        return dict(parse_qsl(self.settled().evaluate("location.search")[1:]))

    @property
    def faulty(self):
        return (
            self.settled()
            .locator("[aria-invalid]:visible")
            .evaluate_all("a => a.map(it => it.name)")
        )

    def control(self, name):
        return self.page.locator(f"form:not([hidden]) [name={name}]")

    def type(self, name, text):
        self.control(name).last.fill(text)
        self.page.keyboard.press("Tab")

    def press(self, label):
        self.settled().get_by_text(label, exact=True).locator("visible=true").first.click()

    def goal(self, label):
        self.page.get_by_role("radio", name=label).check()

    def drop(self, *files):
        self.settled().evaluate(_DROP, [[it.name, it.read_text()] for it in files])

    def saved(self, label):
        with self.page.expect_download() as download:
            self.page.locator("#toolbar").get_by_text(label, exact=True).click()
        return download.value.suggested_filename, download.value.path().read_bytes()


@pytest.fixture
def lab(page, address, client):
    yield Lab(page, address)
    # A refusal's status is logged, and is no fault.
    assert [it for it in page.faults if "status of 4" not in it] == []
    assert all(url.startswith((address, "blob:")) for url in page.fetched)


@pytest.fixture
def printed(cli):
    """The headline that the command line prints."""

    def headline(*parts):
        outcome = cli(*parts)
        assert outcome.status == 0, outcome.err
        return " ".join(outcome.out.split("\n\n")[0].split())

    return headline


@pytest.fixture
def runs_file(tmp_path):
    """A table of runs, in the folder that the test works in."""
    params = np.repeat(np.geomspace(3e7, 1e9, 5), 4)
    tokens = params * np.tile([5, 15, 45, 135], 5)
    loss = (1.7 + 400 / params**0.33 + 900 / tokens**0.32) * np.random.default_rng(0).normal(
        1, 0.002, 20
    )
    names = ["</script><b>", "=1+1", *map("run {}".format, range(18))]
    table = pd.DataFrame({"run": names, "params": params, "tokens": tokens, "loss": loss})
    table.to_csv(tmp_path / "my runs.csv", index=False)
    return tmp_path / "my runs.csv"


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
