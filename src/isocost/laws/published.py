"""Laws by name, from the literature, and the way to open any law."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Protocol

import numpy as np

from isocost.laws.coefficients import (
    DRAWS,
    ERROR_SCORES,
    CoefficientSamples,
    FormError,
    even_scores,
)
from isocost.laws.consensus import consensus_law
from isocost.laws.forms import FORMS, Form
from isocost.laws.law import Allocator, Law
from isocost.laws.ludziejewski import ludziejewski_law
from isocost.laws.objective import PRIOR, Problem
from isocost.laws.repeats import PUBLISHED_REPEATS
from isocost.laws.saved import read_law
from isocost.laws.variables import Family, FittedRange
from isocost.messages import laws as messages
from isocost.messages import unknown_name

DEFAULT_LAW = "consensus"

_FLOPS_PER_PF_DAY = 8.64e19
_MASSIVE_TEXT = "MassiveText, with DeepMind's SentencePiece tokenizer"
_CHINCHILLA_RUNS = FittedRange(
    params=(57e6, 16.2e9),
    tokens=(0.82e9, 318e9),
    flops=(1.4e18, 1.3e22),
    tokens_per_param=(0.46, 340),
)


CHINCHILLA_CENTRE = {"params": np.array([1e9]), "tokens": np.array([2e10])}
# The covariance of our own bootstrap of the 240 runs, from `scripts/learn_prior.py`: its
# Cholesky factor, in the unknowns of a `Problem` with that centre.
_BESIROGLU_ROOT = (
    (0.01387, 0.0, 0.0, 0.0, 0.0),
    (-0.03429, 0.05009, 0.0, 0.0, 0.0),
    (-0.03795, -0.0536, 0.00609, 0.0, 0.0),
    (0.02617, -0.03472, -0.0009, 0.00623, 0.0),
    (0.03173, 0.04113, -0.00638, -0.00355, 0.00643),
)
_BESIROGLU_ERROR = FormError(
    params=3.64e9,
    tokens=83.5e9,
    loss=2.26,
    bend=PRIOR.plain_bend,
    tilt=PRIOR.tilt,
    drift=PRIOR.drift,
    noise=0.00576,
)


_error = partial(FormError, bend=PRIOR.plain_bend, tilt=PRIOR.tilt)
# From `scripts/fit_published_errors.py`.
_ERRORS = {
    "hoffmann": _error(
        params=3.56e9,
        tokens=8.31e10,
        loss=2.29,
        drift=0.0857,
        noise=0.0117,
        bias=-0.0126,
        noise_growth=0.5,
    ),
    "sardana": _error(
        params=3.7e9,
        tokens=7.95e10,
        loss=2.29,
        drift=0.0586,
        noise=0.00686,
        bias=-0.0113,
        noise_growth=1.5,
    ),
    "muennighoff": _error(
        params=3.55e9,
        tokens=7.28e10,
        loss=2.36,
        drift=0.138,
        noise=0.0235,
        bias=0.0833,
        noise_growth=3,
    ),
    "gadre-c4": _error(
        params=2.64e8,
        tokens=6.42e9,
        loss=3.2,
        drift=0.184,
        noise=0.0296,
        bias=8.47e-05,
        noise_growth=1,
    ),
    "gadre-redpajama": _error(
        params=2.46e8,
        tokens=6.69e9,
        loss=3.31,
        drift=0.0779,
        noise=0.0296,
        bias=0.000665,
        noise_growth=0,
    ),
    "gemstones": _error(
        params=1.32e9,
        tokens=1.86e11,
        loss=2.61,
        drift=0.04,
        noise=0.00588,
        bias=-0.000564,
        noise_growth=1.5,
    ),
    # Its losses are not published, so it has the median drift and noise of the others.
    "ludziejewski": _error(params=1.1e9, tokens=6e10, loss=2.45, drift=0.082, noise=0.018),
}


def _with_own_error(law: Law) -> Law:
    """The published coefficients, with the error that they make on the runs behind them."""
    if law.name not in _ERRORS:
        return law
    return replace(law, draws=law.surface.resized(DRAWS), error=_ERRORS[law.name])


def _besiroglu() -> Law:
    law = _chinchilla(
        "besiroglu",
        "Besiroglu et al. 2024, arXiv:2404.10102, a refit of the Chinchilla runs",
        E=1.8172,
        A=482.01,
        B=2085.43,
        alpha=0.3478,
        beta=0.3658,
    )
    problem = Problem(FORMS["chinchilla"], CHINCHILLA_CENTRE)
    scores = even_scores(DRAWS, ERROR_SCORES + len(_BESIROGLU_ROOT))[ERROR_SCORES:]
    unknowns = problem.unknowns(law.surface.first) + (_BESIROGLU_ROOT @ scores).T
    draws = CoefficientSamples.of(law.surface.form, **problem.coefficients(unknowns))
    return replace(law, draws=draws, error=_BESIROGLU_ERROR)


def _chinchilla(name: str, source: str, **coefficients: float) -> Law:
    return Law(
        name=name,
        source=source,
        corpus=_MASSIVE_TEXT,
        fitted_range=_CHINCHILLA_RUNS,
        surface=CoefficientSamples.of(FORMS["chinchilla"], **coefficients),
    )


def _gadre(name: str, corpus: str, floor: float, a: float, b: float, eta: float) -> Law:
    # E + (a·M^η + b·M^−η)·C^−η with M = D/N and C = 6ND has one exponent, 2η, for both terms.
    coefficients = {"E": floor, "A": a / 6**eta, "B": b / 6**eta, "alpha": 2 * eta}
    return Law(
        name=name,
        source="Gadre et al. 2024, arXiv:2403.08540, refitted by their method",
        corpus=f"C4 validation after training on {corpus}, with the GPT-NeoX tokenizer",
        fitted_range=FittedRange(
            params=(10.6e6, 412e6),
            tokens=(211e6, 8.2e9),
            flops=(1.3e16, 2.0e19),
            tokens_per_param=(20, 320),
        ),
        family=Family(vocab=50_432, tied=False, context=2048, width_per_layer=(12, 64)),
        surface=CoefficientSamples.of(FORMS["overtraining"], **coefficients),
    )


_LAWS: tuple[Law | Allocator, ...] = (
    consensus_law(),
    _besiroglu(),
    _chinchilla(
        "hoffmann",
        "Hoffmann et al. 2022, arXiv:2203.15556, as printed",
        E=1.69,
        A=406.4,
        B=410.7,
        alpha=0.34,
        beta=0.28,
    ),
    _chinchilla(
        "sardana",
        "Sardana et al. 2024, Beyond Chinchilla-Optimal",
        E=1.69,
        A=406.4,
        B=410.7,
        alpha=0.336,
        beta=0.283,
    ),
    Law(
        name="muennighoff",
        source="Muennighoff et al. 2023, arXiv:2305.16264",
        corpus="C4, with the GPT-2 tokenizer",
        fitted_range=FittedRange(
            params=(7.1e6, 8.67e9), tokens=(1e8, 900e9), flops=(4.3e15, 9.3e21)
        ),
        surface=CoefficientSamples.of(
            FORMS["repeats"],
            E=1.86914,
            A=520.825,
            B=1487.716,
            **{"alpha": 0.3526596, "beta": 0.3526596, **PUBLISHED_REPEATS},
        ),
    ),
    _gadre("gadre-c4", "C4", 1.5083, 141.28, 189.52, 0.12124),
    _gadre("gadre-redpajama", "RedPajama", 1.8366, 212.24, 366.69, 0.13643),
    Law(
        name="gemstones",
        source="McLeish et al. 2025, arXiv:2502.06857, fitted to checkpoints with no cooldown",
        corpus="Dolma, with a vocabulary of 50,304",
        fitted_range=FittedRange(
            params=(48e6, 2e9),
            tokens=(10e9, 350e9),
            flops=(2.9e18, 4.2e21),
            tokens_per_param=(5, 7200),
        ),
        family=Family(
            vocab=50_304,
            tied=False,
            context=2048,
            width=(256, 3072),
            layers=(3, 80),
            width_per_layer=(3.2, 320),
        ),
        surface=CoefficientSamples.of(
            FORMS["shape"],
            E=1.5345,
            A=441.53,
            alpha=0.36365,
            B=35314,
            beta=0.49351,
            W=2.9507,
            omega=0.21958,
            H=0.80357,
            eta=0.47589,
        ),
    ),
    ludziejewski_law(),
    Allocator(
        name="rule-of-20",
        source="20 tokens per parameter, after Hoffmann et al. 2022, arXiv:2203.15556",
        fitted_range=_CHINCHILLA_RUNS,
        scale=120**-0.5,
        exponent=0.5,
    ),
    Allocator(
        name="llama3",
        source="D = 0.29936·C^0.53678, refitted to the IsoFLOP curves of arXiv:2407.21783",
        fitted_range=FittedRange(params=(40e6, 16e9), tokens=(1.5e9, 1e12), flops=(6e18, 1e22)),
        scale=1 / (6 * 0.29936),
        exponent=1 - 0.53678,
    ),
    Allocator(
        name="kaplan",
        source="Kaplan et al. 2020, arXiv:2001.08361; it counts no embedding parameters",
        counting="non-embedding",
        fitted_range=FittedRange(params=(768, 1.5e9), tokens=(22e6, 23e9), flops=(1e11, 2.1e20)),
        scale=1.3e9 / (2 * _FLOPS_PER_PF_DAY) ** 0.73,
        exponent=0.73,
    ),
)

PUBLISHED = {law.name: _with_own_error(law) if isinstance(law, Law) else law for law in _LAWS}


class HasLaw(Protocol):
    @property
    def law(self) -> Law: ...


LawSource = str | Path | Law | Allocator | HasLaw
"""A published law's name, a saved file, a law, or the result of `fit`."""


def load_law(source: LawSource, *, form: Form | None = None) -> Law | Allocator:
    """Open a law, to give to `predict` or `plan`.

    Args:
        source: A published law's name, a saved file, or the result of `fit`.
        form: For a file that was fitted with your own `Form`: that form.
    """
    if isinstance(source, Law | Allocator):
        law = source
    elif not isinstance(source, str | Path):
        law = source.law
    elif isinstance(source, str) and source.lower() in PUBLISHED:
        law = PUBLISHED[source.lower()]
    else:
        path = Path(source).expanduser()
        if not path.exists() and not path.suffix and len(path.parts) < 2:
            raise unknown_name("law", str(source), PUBLISHED, messages.or_a_saved_law())
        law = read_law(source, form)
    if form is not None and (isinstance(law, Allocator) or law.form is not form):
        raise messages.law_brings_its_form(law.name)
    return law
