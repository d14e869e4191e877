import numpy as np
import pandas as pd
import pytest


def _loss(params, tokens, alpha=0.34, beta=0.36, floor=1.8, excess=0.6):
    """A law whose best run has 20 tokens per parameter at 140M parameters."""
    size = beta / (alpha + beta) * (params / 1.4e8) ** -alpha
    data = alpha / (alpha + beta) * (tokens / 2.8e9) ** -beta
    return floor + 2 * excess * (size + data)


@pytest.fixture
def true_loss():
    return _loss


@pytest.fixture
def true_size():
    def size(flops, alpha=0.34, beta=0.36, **_):
        return 1.4e8 * (flops / (6 * 1.4e8 * 2.8e9)) ** (beta / (alpha + beta))

    return size


@pytest.fixture
def sweep():
    """Make a table of runs from a known law."""

    def make(noise=0.0, *, sizes=7, ratios=(5, 10, 20, 40, 80, 160), seed=0, **law):
        params = np.repeat(np.geomspace(2e7, 1.28e9, sizes), len(ratios)).round()
        tokens = (params * np.tile(ratios, sizes)).round()
        luck = np.random.default_rng(seed).lognormal(0, noise, len(params))
        names = [f"run-{place}" for place in range(len(params))]
        loss = _loss(params, tokens, **law) * luck
        return pd.DataFrame({"run": names, "params": params, "tokens": tokens, "loss": loss})

    return make
