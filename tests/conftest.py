import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import settings

from isocost.cli.main import run

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data():
    """The folder of other people's measurements, which is not part of the project."""
    if "ISOCOST_DATA" not in os.environ:
        pytest.skip("set ISOCOST_DATA to the reference data")
    return Path(os.environ["ISOCOST_DATA"])


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    def refused(self, *phrases):
        """True for exit status 2 with a message that holds every phrase."""
        return self.status == 2 and not self.out and all(each in self.err for each in phrases)


@pytest.fixture
def cli(capsys):
    """Run the command line in this process. Text is split on spaces, and paths are kept whole."""

    def call(*parts):
        words = [w for part in parts for w in (part.split() if isinstance(part, str) else [part])]
        capsys.readouterr()
        status = run([str(word) for word in words])
        return Outcome(status, *capsys.readouterr())

    return call


QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture(scope="module")
def browser():
    """Headless Chromium, kept off the network."""
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        pytest.skip("put chromium on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture
def page(browser):
    """`faults` holds its errors and warnings, and `fetched` the addresses that it asked for."""
    page = browser.new_page(viewport={"width": 1280, "height": 800})
    page.faults, page.fetched = [], []
    page.on("console", lambda it: it.type in ("error", "warning") and page.faults.append(it.text))
    page.on("pageerror", lambda error: page.faults.append(str(error)))
    page.on("request", lambda request: page.fetched.append(request.url))
    yield page
    page.close()
