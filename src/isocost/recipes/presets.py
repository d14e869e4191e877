"""Named recipes. A file's own settings go on top of its preset."""

from typing import Any

PRESETS: dict[str, dict[str, Any]] = {
    # From manojtumu/wide-or-deep (MIT), with two faults mended: master weights are fp32, since
    # pure bf16 froze the norm gains, and no window is drawn twice until the corpus runs out.
    "wide-or-deep": {
        "tokens": 8_000_000_000,
        "shape": {"head_dim": 64, "tied": True, "qk_norm": False},
        "data": {"context": 2048, "validation_tokens": 524_288},
        "batch": {"sequences": 128, "micro_sequences": 16},
        "optimizer": {
            "name": "adamw",
            "lr": 1.12e-3,
            "betas": (0.9, 0.95),
            "eps": 1e-8,
            "weight_decay": 0.1,
            "decay_all": True,
            "clip": 1.0,
            "init_std": 0.02,
        },
        "schedule": {"kind": "cosine", "warmup": 0.02, "floor": 0.1},
        "records": {"log_every": 20, "validate_every": 500, "checkpoint_minutes": 20},
    },
}
