"""The default ladder against separate cosine runs with a learning-rate sweep for each size.

Each forecasts the same larger run, which is then trained by its own recipe.

python benchmarks/study_economy.py FOLDER
"""

import sys
from pathlib import Path

from study_variants import example_with, plan_beyond, run_variant, train_plan

from isocost.planning.result import PricedPlan
from isocost.studies.result import StudyResult

SEPARATE = {"schedule": {"kind": "cosine", "floor": 0.1}, "sweep": {"each_size": True}}


def show(name: str, ladder: StudyResult, plan: PricedPlan) -> float:
    """Returns the ladder's FLOPs."""
    flops, loss = sum(part.flops for part in ladder.parts.values()), train_plan(plan).final_loss
    assert plan.loss is not None and loss is not None
    print(
        f"{name}: {len(ladder.runs)} runs, {flops:.3g} FLOPs, of which "
        f"{ladder.parts['sweep'].flops:.3g} tuning; lr {plan.training.learning_rate}, "
        f"forecast {plan.loss}, measured {loss:.4f}, miss {plan.loss.value / loss - 1:+.1%}",
        flush=True,
    )
    return flops


def main() -> None:
    # The first is the closed loop's first seed, so the two benchmarks can share a folder.
    ours, theirs = (Path(sys.argv[1], name) for name in ("seed1", "separate"))
    default = run_variant(ours, example_with(seed=1))
    plan = plan_beyond(ours, default)
    default_flops = show("default", default, plan)

    separate = run_variant(theirs, example_with(**SEPARATE))
    same_run = plan_beyond(theirs, separate, model=plan.shape.name, tokens=plan.tokens)
    print(f"default / separate FLOPs: {default_flops / show('separate', separate, same_run):.2f}")


if __name__ == "__main__":
    main()
