from threading import Thread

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
