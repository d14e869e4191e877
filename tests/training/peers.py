"""transformers' models, holding our decoder's weights."""

import transformers

PROJECTIONS = {"gate": "gate_proj", "up": "up_proj", "out": "down_proj"}


def _layer(shape, ours, feed_forward):
    fused = ours["attention.qkv.weight"].view(shape.kv_heads, -1, shape.head_dim, shape.width)
    parts = fused.split([shape.heads // shape.kv_heads, 1, 1], 1)
    theirs = {f"self_attn.{n}_proj": it.flatten(0, 2) for n, it in zip("qkv", parts, strict=True)}
    names = {
        "attention.out.weight": "self_attn.o_proj",
        "attention.query_norm.gain": "self_attn.q_norm",
        "attention.key_norm.gain": "self_attn.k_norm",
        "attention_norm.gain": "input_layernorm",
        "ffn_norm.gain": "post_attention_layernorm",
        "router.weight": "mlp.gate",
        **{f"ffn.{a}.weight": f"{feed_forward}.{b}" for a, b in PROJECTIONS.items()},
    }
    theirs |= {names[name]: it for name, it in ours.items() if name in names}
    theirs = {f"{name}.weight": it for name, it in theirs.items()}
    for a, b in (("up", "gate_up_proj"), ("out", "down_proj")):
        if (stacked := ours.get(f"experts.{a}.weight")) is not None:
            theirs[f"mlp.experts.{b}"] = stacked.unflatten(0, (shape.experts, -1))
    return theirs


def renamed(shape, ours):
    """Weights or their gradients, under transformers' names and in its layout."""
    theirs = {"model.embed_tokens.weight": ours["embedding"], "lm_head.weight": ours["head"]}
    theirs["model.norm.weight"] = ours["norm.gain"]
    for layer in range(shape.layers):
        prefix = f"blocks.{layer}."
        block = {n.removeprefix(prefix): it for n, it in ours.items() if n.startswith(prefix)}
        feed_forward = "mlp.shared_experts" if "router.weight" in block else "mlp"
        found = _layer(shape, block, feed_forward)
        theirs |= {f"model.layers.{layer}.{name}": it for name, it in found.items()}
    return theirs


def peer_of(trainer, family, **settings):
    shape = trainer.config.shape
    config = transformers.AutoConfig.for_model(
        family,
        hidden_size=shape.width,
        num_hidden_layers=shape.layers,
        intermediate_size=shape.dense_ffn or shape.ffn,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        head_dim=shape.head_dim,
        vocab_size=shape.vocab,
        rms_norm_eps=1e-5,
        rope_theta=10_000.0,
        **settings,
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    state = renamed(shape, {name: it.detach() for name, it in trainer.model.named_parameters()})
    for layer, block in trainer.model.mixtures.items():
        if (name := f"model.layers.{layer}.mlp.gate.e_score_correction_bias") in model.state_dict():
            state[name] = block.router.bias
    model.load_state_dict(state)
    return model
