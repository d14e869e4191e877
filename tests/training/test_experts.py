import numpy as np
import pytest
import torch

from isocost.config.run_file import make_run_config, run_file_tables
from isocost.errors import InputError
from isocost.runs.journal import read_journal
from isocost.training import experts
from isocost.training.loop import train_run
from isocost.training.parallelize import build_model, compile_model

from .peers import peer_of, renamed
from .tracking import fake_ranks

NO_LOSS = {"aux_loss": 0}


def gradients(trainer, rows):
    batch = torch.from_numpy(rows)
    trainer.model.zero_grad()
    (trainer.model(batch[:, :-1], batch[:, 1:]) / batch[:, 1:].numel()).backward()
    return {name: weight.grad for name, weight in trainer.model.named_parameters()}


def assert_same_gradients(trainer, rows, peer, loss):
    loss.backward()
    expected = {name: weight.grad for name, weight in peer.named_parameters()}
    found = renamed(trainer.config.shape, gradients(trainer, rows))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-6)


def test_the_default_mixture_is_transformers_glm4_moe(mixture, trainer_for, rows):
    """With shared experts, a dense layer, and biases that training has moved."""
    config = mixture.changed(optimizer={"init_std": 0.3}, routing=NO_LOSS | {"bias_rate": 0.1})
    trainer, shape, batch = trainer_for(config), config.shape, torch.from_numpy(rows)
    trainer.step(rows // 2, 1.0)
    glm = peer_of(
        trainer,
        "glm4_moe",
        n_routed_experts=shape.experts,
        num_experts_per_tok=shape.top_k,
        moe_intermediate_size=shape.ffn,
        n_shared_experts=shape.shared_ffn // shape.ffn,
        first_k_dense_replace=shape.dense_layers,
        use_qk_norm=True,
        partial_rotary_factor=1.0,
    )
    assert sum(each.numel() for each in glm.parameters()) == shape.total_params
    loss = glm(batch, labels=batch).loss
    assert trainer.validate(rows) == pytest.approx(loss.item(), rel=1e-5)
    assert_same_gradients(trainer, rows, glm, loss)


@pytest.mark.parametrize("top_k", [1, 3])
def test_softmax_routing_and_its_balance_loss_are_transformers_qwen3_moe(
    mixture, trainer_for, rows, top_k
):
    from transformers.models.qwen3_moe.modeling_qwen3_moe import load_balancing_loss_func

    config = mixture.changed(
        shape={"top_k": top_k, "shared_ffn": 0, "dense_layers": 0, "dense_ffn": 0},
        optimizer={"init_std": 0.3},
        routing={"score": "softmax", "aux_loss": 0.5},
    )
    trainer, batch = trainer_for(config), torch.from_numpy(rows)
    sizes = {"num_experts": 8, "num_experts_per_tok": top_k, "moe_intermediate_size": 16}
    qwen = peer_of(trainer, "qwen3_moe", **sizes, norm_topk_prob=top_k > 1)
    output = qwen(batch[:, :-1], output_router_logits=True)
    loss = torch.nn.functional.cross_entropy(output.logits.flatten(0, 1), batch[:, 1:].flatten())
    assert trainer.validate(rows) == pytest.approx(loss.item(), rel=1e-5)
    sequences = torch.cat(output.router_logits).split(16)
    balance = sum(load_balancing_loss_func((it,), 8, top_k) / top_k for it in sequences)
    assert_same_gradients(trainer, rows, qwen, loss + 0.5 * balance / len(rows))


def test_no_token_is_dropped_and_no_group_is_empty(mixture, trainer_for, rows, monkeypatch):
    """Even when every token picks the same experts."""

    def watched(left, right, ends):
        sizes.append(ends.diff(prepend=ends.new_zeros(1)).tolist())
        return original(left, right, ends)

    sizes, original = [], experts.grouped_mm
    monkeypatch.setattr(experts, "grouped_mm", watched)
    trainer = trainer_for(mixture)
    for block in trainer.model.mixtures.values():
        block.router.bias[[2, 5]] = 10
    found = gradients(trainer, rows)["blocks.1.experts.out.weight"].view(8, -1)
    assert found.any(1).nonzero().flatten().tolist() == [2, 5]
    assert sizes == [[1, 1, 129, 1, 1, 129, 1, 1]] * 12
    trainer.balancer.step()
    assert trainer.balancer.read_balance() == {"max_expert_load": 4, "idle_experts": 0.75}


@pytest.mark.parametrize("width", [16, 128])
def test_grouped_matmuls_in_bf16_are_each_groups_own(width):
    random, counts = torch.Generator().manual_seed(0), [1, 64, 37, 5]
    rows, grad = torch.randn(2, sum(counts), width, generator=random).bfloat16()
    weight = torch.randn(4, width, width, generator=random).bfloat16()
    ends = torch.tensor(counts).cumsum(0, dtype=torch.int32)
    groups = list(zip(rows.split(counts), grad.split(counts), weight, strict=True))
    outputs = torch.cat([x.float() @ w.float().T for x, _, w in groups])
    gradients = torch.stack([g.float().T @ x.float() for x, g, _ in groups])
    found = experts.grouped_mm(rows, weight.mT, ends), experts.grouped_mm(grad.T, rows, ends)
    torch.testing.assert_close(found, (outputs.bfloat16(), gradients.bfloat16()))


@pytest.mark.parametrize("engine", [{"micro_batch": 2}, {"recompute": True}])
def test_how_a_step_is_computed_changes_no_weight_or_bias(mixture, trainer_for, rows, engine):
    config = mixture.changed(routing={"aux_loss": 1.0}, optimizer={"eps": 1e-4})
    plain, other = trainer_for(config), trainer_for(config.changed(**engine))
    for trainer in (plain, other):
        trainer.step(rows, 1.0)
        trainer.validate(rows[:3])
    torch.testing.assert_close(other.state_dict(), plain.state_dict())
    assert other.balancer.read_balance() == plain.balancer.read_balance()
    assert not any(block.router.load.any() for block in other.model.mixtures.values())


@pytest.mark.parametrize("routing", [{"aux_loss": 0.1}, {"bias_rate": 0.03}])
def test_either_method_balances_the_load_and_the_journal_shows_it(mixture, tmp_path, routing):
    def final_load(name, **settings):
        off = {"aux_loss": 0, "bias_rate": 0}
        train_run(mixture.changed(routing=off | settings, tokens=40 * 128), tmp_path / name)
        return np.mean([it.max_expert_load for it in read_journal(tmp_path / name).entries[-3:]])

    assert 1 < final_load("on", **routing) < 0.7 * final_load("off")


def test_a_compiled_and_recomputed_block_keeps_its_gradients_and_load(mixture, trainer_for):
    model = trainer_for(mixture.changed(recompute=True)).model
    block, random = model.blocks["1"], torch.Generator().manual_seed(0)
    x, slope = torch.randn(2, 8, 16, 32, generator=random)
    inputs = [x.requires_grad_(), *block.parameters()]
    expected = torch.autograd.grad(block(x, model.rotary), inputs, slope)
    load = block.router.load.clone()
    compile_model(model, "aot_eager")
    found = torch.autograd.grad(block(x, model.rotary), inputs, slope)
    torch.testing.assert_close(found, expected)
    assert torch.equal(block.router.load, 2 * load)


def test_muon_is_pytorchs_on_each_matrix_of_each_expert(mixture, trainer_for):
    trainer = trainer_for(mixture.changed(optimizer={"name": "muon", "clip": 1e9}))
    weights = dict(trainer.model.named_parameters())

    def matrices(tensors):
        up, out = (tensors[f"blocks.1.experts.{it}.weight"].detach() for it in ("up", "out"))
        return [each.clone() for each in (*up.split(16), *out.split(32))]

    before, theirs = matrices(weights), [torch.nn.Parameter(it) for it in matrices(weights)]
    muon = torch.optim.Muon(theirs, lr=1e-2, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
    trainer.optimizer.set_lr(1.0)
    torch.manual_seed(0)
    gradients = {name: torch.randn_like(weight) for name, weight in weights.items()}
    for weight, gradient in zip(theirs, matrices(gradients), strict=True):
        weight.grad = gradient
    muon.step()
    trainer.optimizer.step(gradients)
    for start, found, expected in zip(before, matrices(weights), theirs, strict=True):
        assert (found - expected).norm() < 0.04 * (expected - start).norm()
    assert "blocks.1.router.weight" in trainer.optimizer.exp_avg_sq


@pytest.mark.parametrize("rank", range(6))
def test_uneven_shards_of_experts_start_and_are_saved_as_their_part_of_the_whole(
    mixture, trainer_for, rank
):
    layout = {"dp": 6, "ep": 2, "sharding": "fsdp", "global_batch": 6}
    config, name = mixture.changed(**layout), "blocks.1.experts.out.weight"
    with fake_ranks(config.parallelism, rank=rank) as parallel_dims:
        weight = build_model(config, parallel_dims).get_parameter(name)
        (saved,) = weight.__create_chunk_list__()
    whole = trainer_for(mixture).model.get_parameter(name)
    assert saved.sizes[0] in (42, 43)
    assert torch.equal(weight.to_local(), whole.narrow(0, saved.offsets[0], saved.sizes[0]))


def test_routing_is_part_of_a_mixtures_identity_alone(config, mixture):
    other = {"routing": {"score": "softmax"}}
    assert config.changed(**other).fingerprint("") == config.fingerprint("")
    assert mixture.changed(**other).fingerprint("") != mixture.fingerprint("")
    split = mixture.changed(**other, ep=4)
    assert make_run_config(run_file_tables(split)) == split
    assert split.fingerprint("") == mixture.changed(**other).fingerprint("")


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        ({"shape": {"ffn": 20}}, "multiples of 8"),
        ({"shape": {"dense_ffn": 0}}, "Give its width"),
        ({"shape": {"dense_layers": 3}}, "fewer than the 3 layers"),
        ({"shape": {"experts": 1, "top_k": 1}}, "Only a mixture has shared_ffn"),
        ({"shape": {"experts": 1}}, "Only a mixture has top_k"),
        ({"shape": {"shared_gate": True}}, "shared_gate"),
        ({"ep": 2}, "nproc-per-node 2"),
    ],
)
def test_a_mixture_that_cannot_be_built_is_refused(mixture, trainer_for, change, phrase):
    with pytest.raises(InputError, match=phrase):
        trainer_for(mixture.changed(**change))


@pytest.mark.parametrize(
    ("layout", "phrase"), [({"ep": 3}, "divides 8"), ({"tp": 2}, "multiple of tensor")]
)
def test_a_layout_that_does_not_suit_a_mixture_is_refused(mixture, tmp_path, layout, phrase):
    with pytest.raises(InputError, match=phrase):
        train_run(mixture.changed(**layout), tmp_path)
