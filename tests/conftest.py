import json
import os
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
