"""The manual's commands run, as do those of the released manual, and its links lead somewhere."""

import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^```(sh|python)\n(.*?)^```", re.DOTALL | re.MULTILINE)
CURRENT = {
    "pages": {page.name: blocks for page in PAGES if (blocks := FENCE.findall(page.read_text()))},
    "examples": {file.name: file.read_text() for file in ROOT.glob("examples/*.*")},
}
RELEASED = json.loads((ROOT / "tests/release_0_1/manual.json").read_text())


def program(manual, page):
    """All that decides what a page does: its blocks, and the examples that they name."""
    blocks = [tuple(block) for block in manual["pages"][page]]
    text = "".join(code for _, code in blocks)
    return blocks, {name: content for name, content in manual["examples"].items() if name in text}


def run_program(blocks, examples, folder):
    (folder / "examples").mkdir()
    for name, content in examples.items():
        (folder / "examples" / name).write_text(content)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    for language, code in blocks:
        runner = ["bash", "-e"] if language == "sh" else [sys.executable]
        done = subprocess.run(
            [*runner, "-c", code],
            cwd=folder,
            env=os.environ | {"PATH": path},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, f"{code}\n{done.stderr}"


@pytest.mark.parametrize("page", CURRENT["pages"])
def test_commands_run(page, tmp_path):
    run_program(*program(CURRENT, page), tmp_path)


@pytest.mark.parametrize("page", RELEASED["pages"])
def test_released_commands_run(page, tmp_path):
    released = program(RELEASED, page)
    if any(released == program(CURRENT, each) for each in CURRENT["pages"]):
        pytest.skip("the current manual runs the same")
    run_program(*released, tmp_path)


def test_python_blocks_pass_a_strict_type_check(tmp_path, cache):
    """So do the right calls of typed_calls.py, while each of its wrong ones fails."""
    files = {
        code: f"{edition}_{Path(page).stem.replace('-', '_')}_{number}.py"
        for edition, manual in {"released": RELEASED, "current": CURRENT}.items()
        for page, blocks in manual["pages"].items()
        for number, (language, code) in enumerate(blocks, 1)
        if language == "python"
    }
    files[(ROOT / "tests/typed_calls.py").read_text()] = "typed_calls.py"
    for code, name in files.items():
        # A reader's own formula need not be annotated. Its body is still checked.
        setting = "# mypy: allow-untyped-defs\n" if "isocost.Form(" in code else ""
        (tmp_path / name).write_text(setting + code)
    # No public signature holds one of PyTorch's types, and reading them is most of the time.
    (tmp_path / "mypy.ini").write_text("[mypy]\n[mypy-torch.*]\nfollow_imports = skip\n")
    options = ["--strict", "--cache-dir", cache.mkdir("mypy")]
    done = subprocess.run(
        [sys.executable, "-m", "mypy", *options, *files.values()],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda it: it.name)
def test_links_lead_to_files_and_headings(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", it).replace(" ", "-") for it in headings], file


def test_the_reference_is_what_its_script_writes():
    written = runpy.run_path(ROOT / "scripts/write_reference.py")["reference"]()
    assert (ROOT / "docs/reference.md").read_text() == written, "run scripts/write_reference.py"
