"""Every causal family of the installed transformers, at its defaults, against transformers' count.

    python benchmarks/model_families.py [MODEL_TYPE ...]

A family is left out if it has an encoder, or if transformers cannot build it from its defaults.
A multimodal one is compared by its text decoder. The exit status is 1 if any is miscounted.
"""

import json
import sys
import time
import warnings
from collections import defaultdict

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from isocost.errors import InputError
from isocost.shapes.models import shape_from_config


def parameters(config: transformers.PreTrainedConfig) -> int:
    if config.model_type == "gemma3n":
        # Its vision tower needs timm.
        config = config.text_config
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    parts = [model]
    if decoder := getattr(model.base_model, "language_model", None):
        parts = [decoder, model.get_output_embeddings()]
    return sum(each.numel() for each in torch.nn.ModuleList(parts).parameters())


def outcome(family: str) -> tuple[str, str]:
    try:
        config = transformers.AutoConfig.for_model(family)
        settings = json.loads(config.to_json_string())
        if config.is_encoder_decoder:
            return "has an encoder", ""
        expected = parameters(config)
    except Exception as error:
        return "has no usable defaults", type(error).__name__
    start = time.process_time()
    try:
        shape = shape_from_config(settings)
    except InputError as refusal:
        return "refused", str(refusal)
    found = f"{time.process_time() - start:.1f} s, {shape.describe()}"
    top_k = getattr(config.get_text_config(), "num_experts_per_tok", None) or shape.top_k
    agrees = shape.total_params == expected and (shape.experts == 1 or shape.top_k == top_k)
    return "equal" if agrees else "miscounted", found


def main(families: list[str]) -> int:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    outcomes = defaultdict(list)
    for family in families or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        result, detail = outcome(family)
        outcomes[result].append(family)
        print(f"{family}: {result}. {detail}", flush=True)
    equal, refused, wrong = (len(outcomes[each]) for each in ("equal", "refused", "miscounted"))
    print(
        f"\ntransformers {transformers.__version__}: {equal} of {equal + refused + wrong} "
        f"decoder-only families are equal, {refused} are refused and {wrong} are miscounted."
    )
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
