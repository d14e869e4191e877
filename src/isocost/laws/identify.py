"""Whether the runs alone, with no prior, can tell the best size for a budget."""

import numpy as np

from isocost.estimate import Z_90
from isocost.laws.forms import FORMS
from isocost.laws.problem import Problem
from isocost.laws.sample import Sample, labels, nearby_groups
from isocost.laws.solver import Misfit, Student, information, solve
from isocost.units import format_count

_FEWEST_RUNS = 7
_FEWEST_LEVELS = 3
_DISTINCT = 0.05
_LEAST_SPREAD = 0.2
"""Of log compute, and of log tokens per parameter at equal compute, as a standard deviation."""
_WIDEST_FACTOR = 4.0
_FURTHEST_OUTSIDE = 10.0
_LEAST_NOISE = 1e-3


def size_doubt(sample: Sample) -> str | None:
    """None where the runs can tell. Otherwise the reason, and the runs to add."""
    reason, direction = _design_fault(sample), 0
    if reason is None:
        reason, direction = _loose_valley(sample)
    if reason is None:
        return None
    return (
        f"These runs cannot tell the best size for a budget: {reason}. "
        f"Add runs such as {_runs_to_add(sample, direction)}."
    )


def _design_fault(sample: Sample) -> str | None:
    params, tokens = sample.runs["params"], sample.runs["tokens"]
    sizes, lengths = (nearby_groups(each, _DISTINCT) for each in (params, tokens))
    for groups, noun in ((sizes, "size"), (lengths, "length")):
        if (count := int(groups.max()) + 1) < _FEWEST_LEVELS:
            return f"they have {count} {noun}{'s' * (count > 1)}, and {_FEWEST_LEVELS} are needed"
    if (count := labels(sizes, lengths).max() + 1) < _FEWEST_RUNS:
        return f"there are {count} distinct runs, and a law needs at least {_FEWEST_RUNS}"
    compute, ratio = np.log(sample.flops), np.log(tokens / params)
    if compute.std() < _LEAST_SPREAD:
        return "they all spend the same compute, so nothing shows how the best size grows"
    if (ratio - np.polyval(np.polyfit(compute, ratio, 1), compute)).std() < _LEAST_SPREAD:
        return (
            "size and tokens grow together (at about "
            f"{np.exp(ratio.mean()):.3g} tokens per parameter), so their effects cannot be parted"
        )
    return None


def _loose_valley(sample: Sample) -> tuple[str | None, int]:
    """Judge the plain form's valley at the largest compute. Also: the way to look, in tokens."""
    sample = sample.thinned()[0]
    problem = Problem(FORMS["chinchilla"], sample.runs)
    starts, noise = problem.starts(sample.loss), 0.01
    for _ in range(2):
        misfit = Misfit(problem, sample.log_loss, Student(noise))
        starts = solve([misfit], starts, tolerance=1e-5).best[None]
        misses = np.sort(np.abs(problem.log_loss(starts[0]) - sample.log_loss))
        noise = max(_LEAST_NOISE, 1.5 * float(np.median(misses[2:])))
    unknowns, work = starts[0], np.log(sample.flops.max() / 6)
    # The first row is the fit itself; each other row nudges one unknown.
    nudges = np.vstack([np.zeros(len(unknowns)), 1e-5 * np.eye(len(unknowns))])
    a, b, alpha, beta = map(
        problem.coefficients(unknowns + nudges).get, ("A", "B", "alpha", "beta")
    )
    log_size = (np.log(alpha / beta) + np.log(a) - np.log(b) + beta * work) / (alpha + beta)
    slope = (log_size[1:] - log_size[0]) / 1e-5
    matrix = information([Misfit(problem, sample.log_loss, Student(noise))], unknowns)
    variance = slope @ np.linalg.solve(matrix + 1e-2 * np.eye(len(slope)), slope)
    tried = np.log(sample.runs["tokens"] / sample.runs["params"])
    best = work - 2 * log_size[0]
    direction = int(best > tried.max()) - int(best < tried.min())
    if abs(best - np.clip(best, tried.min(), tried.max())) > np.log(_FURTHEST_OUTSIDE):
        side = "more" if direction > 0 else "fewer"
        return f"the best run seems to need far {side} tokens per parameter than any had", direction
    if not Z_90 * np.sqrt(variance) <= np.log(_WIDEST_FACTOR):
        reason = f"their noise leaves it open by more than {_WIDEST_FACTOR:g} times either way"
        return reason, direction
    return None, 0


def _runs_to_add(sample: Sample, direction: int) -> str:
    """Valleys at the largest compute so far and at a tenth of it, less the runs already made."""
    made = np.log([sample.runs["params"], sample.runs["tokens"]])
    ratios = made[1] - made[0]
    centre = (np.median(ratios), ratios.max() + 1, ratios.min() - 1)[direction]
    wanted = []
    for work in made.sum(axis=0).max() - np.log([1, 10]):
        for ratio in centre + np.log([1 / 6, 1, 6]):
            run = np.array([work - ratio, work + ratio]) / 2
            if np.abs(made - run[:, None]).max(axis=0).min() > 0.25:
                params, tokens = (format_count(each, 2) for each in np.exp(run))
                wanted.append(f"{params} parameters on {tokens} tokens")
    return ", ".join(wanted) or "further seeds of the largest runs"
