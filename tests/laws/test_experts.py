"""Mixtures of experts in laws: the borrowed effect, the fitted one, tables and `predict`."""

import numpy as np
import pytest

from isocost.laws.published import PUBLISHED
from isocost.laws.variables import Points

DENSE = PUBLISHED["besiroglu"]


@pytest.mark.parametrize("name", ["besiroglu", "gemstones", "muennighoff"])
def test_loss_falls_with_sparsity_from_that_of_the_dense_model(name):
    law, shape = PUBLISHED[name], {"width": 2048, "layers": 24}
    sparsity = np.array([1, 2, 8, 32])
    mixtures = Points(1.3e9, 1e11, unique_tokens=5e10, expert_sparsity=sparsity, **shape)
    dense = Points(1.3e9, 1e11, unique_tokens=5e10, **shape)
    loss, draws = law.loss(mixtures), law.loss_draws(mixtures)
    assert loss[0] == pytest.approx(law.loss(dense))
    assert draws[:, 0] == pytest.approx(law.loss_draws(dense))
    assert (np.diff(loss) < 0).all()
    assert law.tokens_for_loss(loss, mixtures) == pytest.approx(1e11, rel=1e-3)


def test_each_draw_is_one_function_so_a_saving_has_an_interval():
    draws = DENSE.loss_draws(Points(3e9, 1e12, expert_sparsity=np.array([1, 4, 10])))
    assert (np.diff(draws) < 0).all()
    assert draws[:, 2] == pytest.approx(DENSE.loss_draws(Points(3e9, 1e12, expert_sparsity=10)))
    gaps = draws[:, 0] - draws[:, 2]
    assert gaps.std() > 0.1 * gaps.mean()
