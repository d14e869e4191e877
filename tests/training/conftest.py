import os
import sys
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from isocost.api.training import prepare
from isocost.config.run_file import make_run_config, run_file_text


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """Bytes of made-up words, which a tiny model starts to learn within a few steps."""
    folder = tmp_path_factory.mktemp("text")
    random = np.random.default_rng(0)
    words = ["".join(random.choice(list("etaoinshrd"), 5)) for _ in range(40)]
    (folder / "words.txt").write_text(" ".join(random.choice(words, 30_000)))
    return str(prepare(folder / "words.txt", out=folder / "corpus").folder)


@pytest.fixture(scope="session")
def config(corpus):
    """Twenty steps of 128 tokens."""
    return make_run_config(
        {
            "tokens": 20 * 128,
            "shape": {"width": 32, "layers": 2, "heads": 2, "vocab": 256},
            "data": {"corpus": corpus, "context": 16, "validation_tokens": 176},
            "batch": {"sequences": 8},
            "optimizer": {"name": "adamw", "lr": 1e-2},
            "schedule": {"kind": "wsd", "warmup_steps": 3},
            "engine": {"device": "cpu", "precision": "fp32"},
            "records": {"log_every": 5, "validate_every": 10},
        }
    )


@pytest.fixture(scope="session")
def mixture(config):
    """A dense layer, then two with shared experts and 2 of 8 routed ones."""
    experts = {"experts": 8, "top_k": 2, "ffn": 16, "shared_ffn": 32}
    return config.changed(
        shape=experts | {"layers": 3, "dense_layers": 1, "dense_ffn": 64, "qk_norm": True}
    )


@pytest.fixture(scope="session")
def trainer_for():
    from isocost.training.parallel_dims import init_parallel_dims
    from isocost.training.trainer import Trainer

    def build(config):
        parallel_dims = init_parallel_dims(config)
        return Trainer(config, parallel_dims)

    return build


@pytest.fixture
def ticking_clock(monkeypatch):
    """The training loop's clock advances a second at each reading."""
    tick = count(0.0).__next__
    clock = SimpleNamespace(monotonic=tick, perf_counter=tick)
    monkeypatch.setattr("isocost.training.loop.time", clock)


@pytest.fixture
def rows():
    return np.random.default_rng(0).integers(256, size=(8, 17))


@pytest.fixture
def as_file(tmp_path):
    def write(config, name="run"):
        file = tmp_path / f"{name}.toml"
        file.write_text(run_file_text(config))
        return file

    return write


@pytest.fixture(scope="session")
def torchrun():
    """Run Python under torchrun, with every connection on the loopback interface."""
    import socket
    import subprocess

    def launch(processes, *arguments):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
        command += ["--master-addr=127.0.0.1", f"--master-port={port}", *map(str, arguments)]
        loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
        return subprocess.run(
            command,
            env=os.environ | loopback | {"OMP_NUM_THREADS": "1"},
            cwd=Path(__file__).parent,
            capture_output=True,
            text=True,
            timeout=600,
            check=False,
        )

    return launch
