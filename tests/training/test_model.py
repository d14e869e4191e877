import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from isocost.errors import InputError
from isocost.shapes.shape import make_shape
from isocost.training.loss import SummedLoss
from isocost.training.parallelize import block_groups, compile_model

from .peers import peer_of

MIXTURE = {"experts": 4, "top_k": 2, "ffn": 16, "shared_ffn": 16}
VARIANTS = [
    {},
    {"tied": True},
    {"gated": False, "qk_norm": True},
    {"heads": 4, "kv_heads": 2, "head_dim": 12},
]


def gradients(trainer, rows):
    batch = torch.from_numpy(rows)
    loss = trainer.model(batch[:, :-1], batch[:, 1:])
    return loss.item(), torch.autograd.grad(loss, list(trainer.model.parameters()))


def cosine(first, second):
    a, b = (torch.cat([each.flatten() for each in side]).double() for side in (first, second))
    return functional.cosine_similarity(a, b, dim=0).item()


@pytest.mark.parametrize("variant", VARIANTS)
def test_counted_parameters_and_flops_equal_pytorchs(
    config, trainer_for, rows, variant, monkeypatch
):
    # Several chunks, so that logits computed twice would show.
    monkeypatch.setattr("isocost.training.loss.loss_chunks", lambda *_, **__: 3)
    config = config.changed(shape=variant)
    trainer = trainer_for(config)
    assert sum(each.numel() for each in trainer.model.parameters()) == config.shape.total_params
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        trainer.step(rows, 1.0)
    assert counter.get_total_flops() == config.flops_per_token * config.phase.batch_tokens


def test_the_decoder_is_transformers_llama(config, trainer_for, rows):
    trainer = trainer_for(config.changed(shape=VARIANTS[3], optimizer={"init_std": 0.3}))
    llama = peer_of(trainer, "llama")
    batch = torch.from_numpy(rows)
    expected = llama(batch, labels=batch).loss.item()
    assert trainer.validate(rows) == pytest.approx(expected, rel=1e-5)
    assert trainer.step(rows, 1.0).item() == pytest.approx(expected, rel=1e-5)


def test_the_chunked_loss_has_the_plain_losss_gradients():
    torch.manual_seed(0)
    hidden = torch.randn(700, 8, requires_grad=True)
    head = torch.randn(10_000, 8, requires_grad=True)
    targets = torch.randint(10_000, (700,))
    chunked = SummedLoss()(hidden, head, targets) / 7
    plain = functional.cross_entropy(hidden @ head.T, targets, reduction="sum") / 7
    torch.testing.assert_close(chunked, plain)
    torch.testing.assert_close(
        *(torch.autograd.grad(it, (hidden, head)) for it in (chunked, plain))
    )


@pytest.mark.parametrize(
    ("engine", "agreement"),
    [({"recompute": True}, 1 - 1e-9), ({"precision": "bf16"}, 0.999), ({"precision": "fp8"}, 0.97)],
)
def test_engine_settings_keep_the_gradient(config, trainer_for, rows, engine, agreement):
    shape = {"heads": 4, "kv_heads": 2, "ffn": 96, "qk_norm": True}
    config = config.changed(shape=shape, optimizer={"init_std": 0.2})
    loss, expected = gradients(trainer_for(config), rows)
    other_loss, found = gradients(trainer_for(config.changed(**engine)), rows)
    assert other_loss == pytest.approx(loss, rel=0.01)
    assert cosine(found, expected) > agreement
    assert all(0.8 < a.norm() / b.norm() < 1.25 for a, b in zip(found, expected, strict=True))


@pytest.mark.parametrize(
    ("engine", "shape"),
    [({"recompute": True}, {}), ({"precision": "fp8"}, {}), ({"precision": "fp8"}, MIXTURE)],
)
def test_all_blocks_compile_to_one_unbroken_graph(config, trainer_for, rows, engine, shape):
    from torch._dynamo.testing import CompileCounterWithBackend

    config = config.changed(shape={"layers": 4, "ffn": 96, "qk_norm": True} | shape, **engine)
    trainer, counter = trainer_for(config), CompileCounterWithBackend("aot_eager")
    loss, expected = gradients(trainer, rows)
    compile_model(trainer.model, counter)
    compiled_loss, found = gradients(trainer, rows)
    assert compiled_loss == pytest.approx(loss, rel=1e-3)
    assert cosine(found, expected) > 0.999
    trainer.step(rows, 1.0)
    assert counter.frame_count == len(["block", "final norm", "loss"])


def test_inductor_gives_eager_gradients_with_mix_order_reduction_off(
    config, trainer_for, monkeypatch
):
    from torch._inductor import config as inductor_config
    from torch._inductor.scheduler import Scheduler

    def fuse_nodes(*args):
        settings.append(inductor_config.triton.mix_order_reduction)
        return original(*args)

    settings, original = [], Scheduler.fuse_nodes
    monkeypatch.setattr(Scheduler, "fuse_nodes", fuse_nodes)
    monkeypatch.setattr(inductor_config, "fx_graph_cache", False)
    model = trainer_for(config).model
    block, random = model.blocks["0"], torch.Generator().manual_seed(0)
    x, slope = torch.randn(2, 8, 16, 32, generator=random)
    inputs = [x.requires_grad_(), *block.parameters()]
    expected = torch.autograd.grad(block(x, model.rotary), inputs, slope)
    compile_model(model)
    found = torch.autograd.grad(block(x, model.rotary), inputs, slope)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
    assert settings == [False] * len(["forward", "backward"])


@pytest.mark.parametrize(("optimizer", "shape"), [("adamw", {}), ("muon", {}), ("muon", MIXTURE)])
def test_a_step_never_reads_a_value_on_the_host(config, trainer_for, rows, optimizer, shape):
    from torch.utils._python_dispatch import TorchDispatchMode

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.add(operator.overloadpacket.__name__)
            return operator(*args, **kwargs or {})

    seen = set()
    trainer = trainer_for(config.changed(optimizer={"name": optimizer}, shape=shape))
    batch = torch.from_numpy(rows)
    with Recorder():
        trainer.train_step(batch)
    assert "_fused_adamw_" in seen
    assert not seen & {"_local_scalar_dense", "nonzero", "lift_fresh", "is_nonzero", "equal"}


@pytest.mark.parametrize(("optimizer", "shape"), [("adamw", {}), ("muon", {}), ("muon", MIXTURE)])
def test_a_recorded_step_replays_as_later_steps(config, trainer_for, rows, optimizer, shape):
    """As in a CUDA graph, no Python runs again: the lr and step count must be on the device."""
    from torch.fx.experimental.proxy_tensor import make_fx

    config = config.changed(optimizer={"name": optimizer}, micro_batch=4, shape=shape)
    live, recorded = trainer_for(config), trainer_for(config)
    live.step(rows, 0.1)
    recorded.optimizer.set_lr(0.1)
    replay = make_fx(lambda batch: recorded.train_step(batch))(torch.from_numpy(rows))
    for factor, batch in ((0.5, rows // 2), (1.0, rows // 3), (0.2, rows)):
        recorded.optimizer.set_lr(factor)
        with torch.no_grad():
            loss = replay(torch.from_numpy(batch))
        torch.testing.assert_close(loss, live.step(batch, factor))
    torch.testing.assert_close(recorded.state_dict(), live.state_dict())


def test_norm_gains_learn_under_bf16(config, trainer_for, rows):
    trainer = trainer_for(config.changed(precision="bf16", optimizer={"lr": 1e-3}))
    trainer.step(rows, 1.0)
    moved = (trainer.model.norm.gain - 1).abs().detach()
    assert np.median(moved.numpy()) == pytest.approx(1e-3, rel=0.01)


def test_depth_adds_no_collectives():
    deep, wide = make_shape(1024, 32, ffn=2688), make_shape(2048, 8, ffn=5376)
    assert [len(list(block_groups(it, [None] * it.layers))) for it in (deep, wide)] == [4, 4]


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        ({"ep": 2}, "torchrun"),
        ({"shape": {"qkv_bias": True}}, "qkv_bias"),
        ({"shape": {"head_dim": 7}}, "even"),
        ({"shape": {"width": 2**20, "layers": 1000}}, "Out of memory"),
        ({"tp": 2}, "torchrun"),
        ({"cuda_graphs": True}, "one GPU"),
        ({"precision": "fp8", "shape": {"ffn": 88}}, "multiples of 16"),
    ],
)
def test_what_cannot_be_built_is_refused(config, trainer_for, change, phrase):
    with pytest.raises(InputError, match=phrase):
        trainer_for(config.changed(**change))
