import numpy as np
import pytest
import torch

from isocost.training.optimizer import initial_value, param_group


def step_both(trainer, reference, optimizers, rows, clip):
    batch = torch.from_numpy(rows)
    for factor in (0.5, 1.0, 1.0):
        trainer.step(rows, factor)
        (reference(batch[:, :-1], batch[:, 1:]) / batch[:, 1:].numel()).backward()
        torch.nn.utils.clip_grad_norm_(reference.parameters(), clip)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = 1e-2 * factor
            optimizer.step()
            optimizer.zero_grad()


@pytest.mark.parametrize("clip", [0.01, 100])
def test_adamw_is_pytorchs(config, trainer_for, rows, clip):
    config = config.changed(optimizer={"decay_all": True, "clip": clip, "eps": 1e-5})
    trainer, reference = trainer_for(config), trainer_for(config).model
    adamw = torch.optim.AdamW(reference.parameters(), betas=(0.9, 0.95), eps=1e-5, weight_decay=0.1)
    step_both(trainer, reference, [adamw], rows, clip)
    torch.testing.assert_close(list(trainer.model.parameters()), list(reference.parameters()))


def test_muon_is_pytorchs_on_each_linear_map(config, trainer_for):
    shape = {"layers": 1, "heads": 4, "kv_heads": 2, "head_dim": 8}
    trainer = trainer_for(config.changed(shape=shape, optimizer={"name": "muon", "clip": 1e9}))
    weights = dict(trainer.model.named_parameters())

    def maps(tensors):
        fused = tensors["blocks.0.attention.qkv.weight"].view(2, 4, 8, 32).split([2, 1, 1], 1)
        others = [it for name, it in tensors.items() if it.ndim == 2 and "ffn" in name]
        return [each.detach().reshape(-1, each.shape[-1]).clone() for each in (*fused, *others)]

    before, theirs = maps(weights), [torch.nn.Parameter(each) for each in maps(weights)]
    muon = torch.optim.Muon(theirs, lr=1e-2, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
    trainer.optimizer.set_lr(1.0)
    torch.manual_seed(0)
    for _ in range(3):
        gradients = {name: torch.randn_like(weight) for name, weight in weights.items()}
        for weight, gradient in zip(theirs, maps(gradients), strict=True):
            weight.grad = gradient
        muon.step()
        trainer.optimizer.step(gradients)
    for start, found, expected in zip(before, maps(weights), theirs, strict=True):
        # PyTorch's iteration runs in bf16.
        assert (found - expected).norm() < 0.04 * (expected - start).norm()


def change_in_activations(trainer, rows):
    """How far three steps move the last block's output and the logits, per coordinate."""
    model, seen = trainer.model, []
    list(model.blocks.values())[-1].register_forward_hook(lambda *call: seen.append(call[-1]))

    @torch.no_grad()
    def look():
        logits = model.features(torch.from_numpy(rows[:, :-1])) @ model.head.T
        return seen[-1], logits

    before = look()
    for _ in range(3):
        trainer.step(rows, 1.0)
    return [
        (new - old).square().mean().sqrt().item() for old, new in zip(before, look(), strict=True)
    ]


def spread(config, trainer_for, rows, shapes):
    changes = [change_in_activations(trainer_for(config.changed(shape=it)), rows) for it in shapes]
    return (np.max(changes, 0) / np.min(changes, 0)).max()


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
@pytest.mark.parametrize(
    "shapes",
    [
        [{"width": w, "heads": w // 16, "kv_heads": w // 16, "ffn": 2 * w} for w in (64, 128, 256)],
        [{"width": 64, "layers": layers} for layers in (2, 8, 32)],
        [
            {"width": w, "heads": w // 16, "kv_heads": w // 16, "ffn": w, "experts": 4, "top_k": 2}
            for w in (64, 128, 256)
        ],
    ],
    ids=["width", "depth", "a mixture's width"],
)
def test_the_coordinate_check_is_flat_only_under_mup(config, trainer_for, rows, optimizer, shapes):
    plain = config.changed(optimizer={"name": optimizer, "lr": 3e-3})
    mup = plain.changed(mup={"base_width": 64, "base_layers": 2})
    assert spread(mup, trainer_for, rows, shapes) < 1.4
    assert spread(plain, trainer_for, rows, shapes) > 2


def test_mup_changes_nothing_at_its_base(config):
    mup = config.changed(mup={"base_width": 32, "base_layers": 2})
    for name in ("embedding", "blocks.0.ffn.out.weight", "norm.gain"):
        assert param_group(mup, name) == param_group(config, name)
        assert torch.equal(*(initial_value(it, name, torch.Size([4, 4])) for it in (mup, config)))


def test_weights_start_as_in_the_published_study(config):
    size = torch.Size([300, 300])
    stds = [initial_value(config, name, size).std() for name in ("head", "blocks.0.ffn.out.weight")]
    assert stds == pytest.approx([0.02, 0.02 / (2 * 2) ** 0.5], rel=0.01)
