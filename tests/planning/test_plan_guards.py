"""Requests that could get a confident wrong plan, through the public API and command line."""

import csv
import json
from itertools import product

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import isocost

SMALL_CORPUS = {"law": "muennighoff", "unique_tokens": "2B"}
LLAMA = {
    "model_type": "llama",
    "hidden_size": 2048,
    "num_hidden_layers": 16,
    "intermediate_size": 5632,
    "num_attention_heads": 16,
    "vocab_size": 50_304,
}


def runs(**columns):
    return pd.DataFrame(
        {"params": n, "tokens": d, "loss": 1.8 + 480 / n**0.35 + 2100 / d**0.37, **columns}
        for n, d in product((5e7, 1e8, 2e8, 4e8, 8e8), (1e9, 2e9, 5e9, 1e10, 2e10))
    )


@pytest.fixture
def config(tmp_path):
    def write(name, **changes):
        (tmp_path / name).write_text(json.dumps(LLAMA | changes))
        return tmp_path / name

    return write


@pytest.fixture
def mixture(config):
    return config("moe.json", model_type="mixtral", num_local_experts=8, num_experts_per_tok=2)


@pytest.fixture
def request_file(tmp_path):
    def write(**keys):
        path = tmp_path / "plan.toml"
        path.write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items()))
        return path

    return write


@pytest.mark.parametrize(
    "goal",
    [
        {"budget": "20k"},
        {"budget": "20k", "serve": "1T"},
        {"budget": "20k", "model": "1024x16"},
        {"budget": "20k", "batch_tokens": "1M"},
        {"flops": 1e23},
        {"flops": 1e23, "gpu": "h100"},
        {"flops": 1e23, "model": "1024x16"},
    ],
)
def test_a_small_corpus_is_not_repeated_past_the_cap(goal):
    plan = isocost.plan(**SMALL_CORPUS, **goal)
    assert 4 < plan.epochs <= 16 and plan.params < 4e9
    if "budget" in goal:
        others = (*plan.alternatives.runners_up, *plan.alternatives.cost_against_loss)
        assert all(option.tokens <= 32e9 for option in others)


@settings(max_examples=15)
@given(st.floats(19, 26), st.floats(8.5, 12), st.floats(1, 50))
def test_the_cap_holds_for_any_compute_and_corpus(log_flops, log_unique, most):
    plan = isocost.plan(flops=10**log_flops, unique_tokens=10**log_unique, max_passes=most)
    assert plan.epochs <= most * (1 + 1e-6) and plan.flops <= 10**log_flops * (1 + 1e-6)
    assert plan.flops > 0.9 * 10**log_flops or any("used up" in it for it in plan.warnings)


def test_the_cap_can_be_lifted_and_a_stated_run_is_priced():
    small = {**SMALL_CORPUS, "model": "768x12"}
    assert 16 < isocost.plan(**small, budget="20k", max_passes=40).epochs <= 40
    assert isocost.plan(**small, tokens="140B").epochs == pytest.approx(70, rel=1e-3)


@pytest.mark.parametrize("hardware", ["", "--gpu h100"])
def test_a_target_past_the_cap_names_it(cli, hardware):
    corpus = "plan --architecture dense --unique-tokens 2B --max-passes"
    loss = cli(f"{corpus} 4 --flops 1e21 --json").json["loss"]["value"]
    assert cli(f"{corpus} 2 --target-loss {loss} {hardware}").refused("--max-passes 2")


def test_the_measured_runs_bear_out_the_cap(data):
    with (data / "loss-extra/datablations.csv").open() as file:
        names = ("unique_tokens", "params", "tokens", "loss")
        table = [[float(row[name]) for name in names] for row in csv.DictReader(file)]
    cap = isocost.plan(flops=1e20, unique_tokens="1B").request.most_passes

    def worst_rise(passes):
        return max(
            longer[3] / shorter[3] - 1
            for shorter, longer in product(table, table)
            if shorter[:2] == longer[:2] and shorter[2] < longer[2] <= passes * longer[0]
        )

    assert worst_rise(cap) < 0.01
    assert (round(worst_rise(27), 2), round(worst_rise(39), 2)) == (0.07, 0.27)


WRONG_UNITS = [
    ({"budget": "500k", "global_batch": "2M"}, ["sequences", "--batch-tokens"]),
    ({"budget": 200, "global_batch": 65536}, ["sequences", "--batch-tokens"]),
    ({"budget": "500k", "batch_tokens": 1024}, ["--global-batch"]),
    ({"budget": "500k", "batch_tokens": 2048}, ["--global-batch"]),
    ({"budget": "1k", "batch_tokens": "1M", "global_batch": 512}, ["one of them"]),
    ({"model": "2048x16", "tokens": "20M", "batch_tokens": "1M"}, ["20 steps"]),
    ({"model": "2048x16", "tokens": 300}, ["--tokens", "140B"]),
    ({"model": "2048x16", "tokens": "250k"}, ["--tokens", "steps"]),
    ({"budget": "1k", "context": 8}, ["--context 8192"]),
    ({"budget": "1k", "context": 128}, ["--context 131072"]),
    ({"budget": "1k", "price": 28}, ["--price", "node"]),
    ({"budget": "1k", "price": 0.001}, ["--price", "hour"]),
    ({"budget": "1e22"}, ["--budget", "dollars"]),
    ({"budget": "1k", "serve": 2}, ["--serve", "1T"]),
    ({"budget": "1k", "unique_tokens": 300}, ["--unique-tokens"]),
    ({"budget": "1k", "unique_tokens": "30k"}, ["--unique-tokens"]),
    ({"budget": "1k", "max_params": 7}, ["--max-params"]),
    ({"budget": "1k", "max_passes": 4}, ["--unique-tokens"]),
    ({"budget": "1k", "deadline": 14}, ["--deadline", "unit"]),
    ({"budget": "1k", "serving_memory_gb": 80_000}, ["gigabytes"]),
    ({"flops": 23}, ["--flops"]),
    ({"flops": "10T"}, ["smallest run", "--flops"]),
    ({"target_loss": 12}, ["perplexity", "2.4849"]),
    ({"target_loss": 12, "gpu": "h100"}, ["perplexity"]),
    ({"as_good_as": "7:2T"}, ["--as-good-as"]),
    ({"as_good_as": "2T:7B"}, ["--as-good-as"]),
]


@pytest.mark.parametrize(("keys", "phrases"), WRONG_UNITS)
def test_another_unit_is_refused_in_flags_and_in_a_file(cli, request_file, keys, phrases):
    flags = " ".join(f"--{key.replace('_', '-')} {value}" for key, value in keys.items())
    assert cli(f"plan {flags}").refused(*phrases)
    assert cli("plan", request_file(**keys)).refused(*phrases)


@pytest.mark.parametrize(
    ("tokens", "context", "sequences"),
    [("4M", 2048, 2048), ("4M", 4000, 1000), (1_179_648, 2048, 576), ("3M", 8192, 384)],
)
def test_a_batch_in_tokens(tokens, context, sequences):
    plan = isocost.plan(model="2048x16", tokens="500B", batch_tokens=tokens, context=context)
    assert plan.training.global_batch == sequences and plan.loss is not None


def test_a_batch_past_the_measured_ones_is_priced_without_a_loss():
    plan = isocost.plan(model="1024x16", tokens="100B", global_batch=8)
    assert plan.loss is None and "batch" in plan.loss_notes[0]


def test_a_files_price_belongs_to_its_gpu(request_file):
    listed = isocost.plan(budget=100, gpu="b200").price
    file = request_file(budget=100, gpu="h100", price=1.25, spot=True, gpus_per_node=4)
    moved = isocost.plan(file, gpu="b200")
    assert moved.cost == isocost.plan(budget=100, gpu="b200").cost and moved.price == listed
    assert isocost.plan(file, gpu="H100-SXM").price == 1.25
    assert isocost.plan(file, gpu="b200", price=4).price == 4
    assert isocost.plan(file, gpu=["b200", "h100"], spot=False).price == 1.25
    assert isocost.plan(request_file(budget=100, price=1.25), gpu="b200").price == listed
    two = request_file(budget=100, gpu=["h100", "a100"], price=[2.2, 1.1])
    assert isocost.plan(two, gpu="a100").price == 1.1
    with pytest.raises(isocost.InputError, match="spot `price`"):
        isocost.plan(two, spot=True)


def test_a_files_profile_belongs_to_its_gpu(request_file, tmp_path):
    timed = {"width": 1024, "layers": 16, "context": 2048, "gpu": "a100", "gpus": 1}
    timed |= {"global_batch": 16, "tokens_per_s": 60_000}
    isocost.calibrate(pd.DataFrame([timed]), output=tmp_path / "profile.json")
    file = request_file(budget=100, profile="profile.json", price=1.25)
    assert isocost.plan(file, gpu="a100").price == 1.25
    assert isocost.plan(file, gpu="b200").cost == isocost.plan(budget=100, gpu="b200").cost


def test_a_flag_replaces_the_files_other_way_of_saying_the_same(request_file, config):
    file = request_file(budget=100, model="2048x16", ffn=8192, kv_heads=4, global_batch=64)
    plan = isocost.plan(file, flops=1e19, shapes=["1024x16"], batch_tokens=2**19)
    assert plan.shape == isocost.make_shape(1024, 16, ffn=3584, kv_heads=8)
    assert plan.training.global_batch == 128
    assert plan.request.budget is None
    assert isocost.plan(file, model=config("llama.json")).shape.ffn == 5632
    assert isocost.plan(file, model="2048x16").shape.ffn == 8192
    with pytest.raises(isocost.InputError, match="`target_loss`"):
        isocost.plan(request_file(law="hoffmann", target_loss=2.3), law="gadre-c4")


@pytest.mark.parametrize("goal", [{"budget": "10k"}, {"flops": 1e21}, {"target_loss": 2.5}])
def test_a_mixture_is_ranked_against_a_dense_model(mixture, goal):
    plan = isocost.plan(shapes=["2048x24", mixture], **goal)
    (other,) = plan.alternatives.runners_up
    assert (plan.shape.experts > 1) != (other.shape.experts > 1)
    assert other.loss == pytest.approx(plan.loss.value, abs=1e-3)


def test_another_tokenizer_cannot_aim_at_a_loss_but_its_cost_can_be_compared(cli):
    assert cli("plan --as-good-as 1B:100B --model 2048x24 --vocab 256").refused("--tokens")
    plan = isocost.plan(shapes=["2048x24", "4096x32"], vocab=256, tokens="100B")
    (other,) = plan.alternatives.runners_up
    assert other.loss is plan.loss is None and other.cost > plan.cost.value
    assert other.tokens == pytest.approx(100e9, rel=1e-3)


@pytest.mark.parametrize("goal", ["--budget 10k", "--flops 1e21", "--target-loss 2.5"])
def test_two_tokenizers_are_not_ranked(cli, config, goal):
    assert cli(f"plan {goal} --vocab 256").refused("tokenizer", "--vocab")
    large = config("large.json", vocab_size=128_256)
    assert cli(f"plan {goal} --shapes 2048x24", large).refused("50,304 and 128,256")


def test_one_tokenizer_is_ranked_however_it_is_padded(config):
    padded = [config("a.json", vocab_size=50_257), "2048x24"]
    assert isocost.plan(budget="1k", shapes=padded).loss_notes == ()
    large = [config("b.json", vocab_size=128_256), "2048x24"]
    plan = isocost.plan(budget="1k", shapes=large, vocab=128_256)
    assert plan.loss is not None and "vocabulary of 128,256" in plan.summary().headline


def test_your_runs_speak_for_their_own_tokenizer():
    assert isocost.plan(model="2048x16", vocab=256, budget="1k").loss is None
    byte_level = isocost.fit(runs(vocab=256))
    assert isocost.plan(law=byte_level, budget="1k", vocab=256).loss is not None
    with pytest.raises(isocost.InputError, match="another tokenizer"):
        isocost.plan(law=byte_level, budget="1k", vocab=128_256)
    with pytest.raises(isocost.InputError, match="vocab column"):
        isocost.plan(runs(), budget="1k", vocab=256)


@pytest.mark.parametrize(("precision", "speedup"), [("nvfp4", 4), ("mxfp8", 2), ("fp8", 2)])
def test_a_narrow_format_says_that_its_loss_is_unknown(cli, precision, speedup):
    request = f"plan --model 4096x32 --tokens 100B --gpu b200 --precision {precision}"
    plan = cli(f"{request} --json").json
    assert plan["precision_mfu"] == pytest.approx(plan["mfu"] / speedup, rel=0.02)
    said = cli(f"{request} --details").out
    headline, rest = (" ".join(part.split()) for part in said.split("\n\n", 1))
    assert f"What {precision} does to the loss is unknown" in headline
    assert f"{plan['precision_mfu']:.0%} MFU" in rest and "of the 16-bit one" in rest


def test_sixteen_bits_need_no_note():
    plan = isocost.plan(budget="1k")
    assert plan.loss_notes == () and plan.precision_mfu == plan.mfu


def test_a_refusal_holds_its_remedy_as_settings_and_numbers():
    with pytest.raises(isocost.NoAnswerError, match="`budget='1k'`") as refusal:
        isocost.plan(target_loss=2.1, budget=1000)
    said = refusal.value.diagnostic
    assert (said.code, said.values["limits"]) == ("no_plan_within_limits", [("budget", 1000)])
    assert "--" not in said and "--budget 1k" in said.reworded("terminal")
    budget = dict(said.values["remedies"])["budget"]
    assert isocost.plan(target_loss=2.1, budget=budget).cost.value <= budget


def test_a_plan_carries_its_profiles_warnings():
    profile = isocost.calibrate("example:speeds")
    plan = isocost.plan(budget="1k", gpu="h100", profile=profile)
    assert "profile_of_other_gpus" in [warning.code for warning in plan.warnings]


@pytest.mark.parametrize(("gpu", "loss"), [("h100", 2.2), ("b200", 2.093)])
def test_the_search_finds_a_mixture_that_just_fits_one_node(gpu, loss):
    """Its slightly larger neighbours are much slower there."""
    free, in_one_node = (isocost.plan(target_loss=loss, gpu=gpu, gpus=it) for it in (None, 8))
    assert free.cost.value < 1.035 * in_one_node.cost.value
