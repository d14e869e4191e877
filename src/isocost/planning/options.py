"""The options of `plan`: the search space that they describe, and how they override a file's."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal, TypedDict, get_args

from isocost.arguments import Quantity, given, option_group, parse_count, parse_optional, pick
from isocost.config.defaults import trainer_builds
from isocost.config.stacks import DEFAULT_STACK, StackName
from isocost.errors import Diagnostic
from isocost.files import FilePath
from isocost.hardware.catalogue import find_gpu
from isocost.hardware.layout import LayoutOptions
from isocost.hardware.profile import load_profile
from isocost.hardware.serving import ServingOptions, make_traffic
from isocost.hardware.setup import DEFAULT_GPU, ClusterOptions, Setup, make_setup
from isocost.laws.forms import AnyForm, FormName
from isocost.laws.law import Allocator, Law
from isocost.laws.published import LawSource
from isocost.laws.recipe import Recipe
from isocost.laws.variables import Counting
from isocost.messages import architectures, option, unknown_name
from isocost.messages import plans as messages
from isocost.planning.checks import check_context, check_price, check_traffic, continued
from isocost.planning.lattice import (
    MIXTURE_SIZES,
    ShapeTable,
    shape_lattice,
    usual_shape,
    with_mixtures,
)
from isocost.planning.loss_model import LossModel
from isocost.planning.overheads import SPOT_NODE_HOURS
from isocost.planning.request import (
    Architecture,
    GoalOptions,
    Request,
    TextbookGoalOptions,
    at_context,
)
from isocost.planning.search_space import USUAL_CONTEXT, Cluster, SearchSpace
from isocost.runs.options import ReadOptions
from isocost.shapes.models import (
    WIDTH_BY_LAYERS,
    Model,
    ShapeOptions,
    resolve_model,
    shape_features,
    typed_shape,
)
from isocost.shapes.shape import Shape

SERVING_LIMITS = {"latency_ms", "ttft_ms", "serving_memory_gb", "serving_gpus"}

SEARCHED_STACKS: tuple[StackName, ...] = ("megatron", "torchtitan", DEFAULT_STACK)
"""Those that are maintained, and that a plan can be exported for."""
_LEAST_GOODPUT = 0.1

NEED_RUNS = {"form", "counting", "route", *ReadOptions.__annotations__}
_EITHER_OR = (
    {"flops", "target_loss", "as_good_as", "tokens"},
    {"flops", "budget"},
    {"model", "shapes"},
    {"global_batch", "batch_tokens"},
    {"gpus", "exact_gpus"},
    {"law", "runs"},
)
_FFNS = {"ffn", "expert_ffn"}
_SPOT = {"spot", "spot_hours"}
_OF_A_GPU = {"price", "gpus_per_node", "internode_gbps_per_node"}
_OF_A_WIDTH = {"ffn", "heads", "kv_heads", "expert_ffn", "shared_ffn"}


@option_group("Hardware")
class _CandidateGpuOptions(TypedDict, total=False):
    gpu: Annotated[
        str | Sequence[str] | None,
        "A name from `isocost gpus`; repeat it for several. Default: h100.",
    ]
    gpus: Annotated[Quantity | None, "The most GPUs at hand. With --deadline alone, the goal."]
    exact_gpus: Annotated[Quantity | None, "Train on exactly this many, in place of --gpus."]
    price: Annotated[
        Quantity | Sequence[Quantity] | None,
        "Dollars a GPU-hour, once for each --gpu. Default: the listed one.",
    ]
    spot: Annotated[bool, "The GPUs can be taken back at any time. Give their --price too."]
    spot_hours: Annotated[Quantity | None, "Mean hours for which a spot node is kept. Default: 48."]
    goodput: Annotated[
        Quantity | None,
        "Share of paid time that your runs spend on steps, such as 0.95. Default: as is usual.",
    ]


@option_group("Model")
class _CandidateModelOptions(TypedDict, total=False):
    model: Annotated[
        Model | None, "Plan for this model: WIDTHxLAYERS, a config.json or a hub name."
    ]
    shapes: Annotated[
        Sequence[Model] | None, "Choose among these models, as in 1024x32 1536x12x5120."
    ]
    context: Annotated[int | None, "Tokens in a sequence. Default: the law's runs', or 4,096."]


class ModelOptions(_CandidateModelOptions, ShapeOptions, total=False):
    """The models to choose among. Left out, the plan searches over shapes."""


@option_group("Model")
class _ArchitectureOptions(TypedDict, total=False):
    architecture: Annotated[
        Architecture | None,
        "Plan a dense model, a mixture of experts, or whichever is better. Default: any with no "
        "law or one that has seen mixtures, and otherwise dense.",
    ]


@option_group("Law")
class LawOptions(TypedDict, total=False):
    """The law to plan by, or how to fit one to runs."""

    law: Annotated[LawSource | None, "A published law or a file from `fit`. Default: consensus."]
    form: Annotated[
        FormName | AnyForm | None, "The form fitted to the runs. Default: the best forecaster."
    ]
    counting: Annotated[Counting | None, "Which parameters of the runs count. Default: total."]
    route: Annotated[
        Literal["parametric", "isoflop", "envelope"] | None,
        "How the runs give the best size. Default: parametric.",
    ]
    recipe: Annotated[
        bool | None,
        "Train as the study behind the law did: its optimizer, learning rate, μP, schedule, batch "
        "and blocks. Default: where the law has a recipe.",
    ]


class SearchSpaceOptions(
    _CandidateGpuOptions, ClusterOptions, ModelOptions, LayoutOptions, ServingOptions, total=False
):
    """Any of these makes a plan a priced one."""


class TextbookOptions(
    TextbookGoalOptions, _ArchitectureOptions, LawOptions, ReadOptions, total=False
):
    """With only these, a plan is in FLOPs."""


class PlanOptions(
    GoalOptions, SearchSpaceOptions, _ArchitectureOptions, LawOptions, ReadOptions, total=False
):
    export: Annotated[FilePath | None, "A folder for the model's config and launch files."]


# The search space


def _mixture_sizes(options: SearchSpaceOptions) -> dict[str, Any]:
    """Those that were given, if they describe a mixture."""
    sizes = {name: it for name, it in given(options).items() if name in MIXTURE_SIZES}
    return {} if sizes.get("experts") == 1 else sizes


def chosen_architecture(
    options: PlanOptions, law: Law | Allocator, *, given_law: bool
) -> Architecture:
    """The one that was asked for, or that other options imply, or the default."""
    asked, sizes = options.get("architecture"), _mixture_sizes(options)
    if asked not in (None, *get_args(Architecture)):
        raise unknown_name("architecture", str(asked), get_args(Architecture))
    if asked == "dense" and sizes:
        raise architectures.dense_plan_with_experts(next(iter(sizes)))
    if asked == "dense" and options.get("ep") not in (None, 1):
        raise architectures.dense_plan_with_experts("ep")
    if isinstance(law, Allocator):
        if asked == "moe" or sizes:
            raise architectures.rule_cannot_size_mixture(law.name)
        return "dense"
    if asked is not None:
        return asked
    if sizes and len(_named_models(options)) <= 1:
        return "moe"
    if _named_models(options):
        return "any"
    is_dense = options.get("experts") == 1 or options.get("ffn") is not None
    return "dense" if is_dense or (given_law and not law.has_seen_mixtures) else "any"


def make_search_space(loss_model: LossModel, options: PlanOptions, request: Request) -> SearchSpace:
    family, serving, context = (
        loss_model.family,
        pick(ServingOptions, options),
        options.get("context"),
    )
    sizes: Any = {"vocab": family.vocab, "tied": family.tied} | given(pick(ShapeOptions, options))
    named = bool(_named_models(options))
    if request.architecture == "moe" and not named and sizes.keys() & _FFNS == {"ffn"}:
        sizes["expert_ffn"] = sizes.pop("ffn")  # As for any MODEL.
    if named:
        shapes = _named_shapes(options, sizes, loss_model, request)
    else:
        shapes = shape_lattice(loss_model, shape_features(**sizes))
    # Serving in dollars cannot be added to training in GPU-hours.
    serves_apart = serving.get("serving_gpu") or serving.get("serving_price")
    space = SearchSpace(
        shapes=shapes.within_sparsity(request.max_sparsity),
        max_sparsity=request.max_sparsity,
        named=named,
        clusters=_clusters(options, needs_price=bool(serves_apart) or not request.owns_gpus),
        loss_model=loss_model,
        context=family.context or USUAL_CONTEXT
        if context is None
        else parse_count(context, option("context")),
        traffic=make_traffic(options.get("gpu_file"), **serving),
        limits_serving=any(serving.get(name) is not None for name in SERVING_LIMITS),
        holds_reserve=request.confidence > 0.5,
    )
    if named and not all(trainer_builds(it, space.context) for it in shapes.trunks):
        space = replace(space, clusters=_without_our_trainer(space.clusters))
    if not space.architectures(request):
        if request.max_sparsity and replace(space, shapes=shapes).architectures(request):
            sparsity = shapes.params / shapes.active_params
            raise architectures.none_within_sparsity(float(sparsity[sparsity > 1].min()))
        if named:
            raise architectures.no_model_of_architecture(request.architecture)
        raise architectures.sizes_suit_no_mixture(given(pick(ShapeOptions, options)))
    check_context(space)
    check_traffic(space.traffic)
    later_phases = at_context(request, space.context).phases[1:]
    return continued(replace(space, layout=request.layout, later_phases=later_phases), request)


def _listed(option: Any, *, split: bool = True) -> list[Any]:
    items = [] if option is None else list(option) if isinstance(option, list | tuple) else [option]
    parts = [it.split(",") if split and isinstance(it, str) else [it] for it in items]
    return [part for each in parts for part in each]


def _gpus_and_prices(options: SearchSpaceOptions) -> list[tuple[Any, Any]]:
    """Each GPU's name and its price as typed. Either is None where it is left to its default."""
    names = _listed(options.get("gpu")) or [None]
    # With one GPU, a comma in its price is a decimal comma.
    prices = _listed(options.get("price"), split=len(names) > 1) or [None] * len(names)
    if len(prices) != len(names):
        raise messages.prices_do_not_match_gpus(len(names), len(prices))
    return list(zip(names, prices, strict=True))


def _clusters(options: SearchSpaceOptions, *, needs_price: bool) -> list[Cluster]:
    names, prices = zip(*_gpus_and_prices(options), strict=True)
    spot_hours = parse_optional(options.get("spot_hours"), option("spot_hours"))
    spot_hours = spot_hours or (SPOT_NODE_HOURS if options.get("spot") else None)
    if spot_hours and None in prices:
        raise messages.spot_needs_price()
    goodput = parse_optional(options.get("goodput"), option("goodput"))
    if goodput is not None and not _LEAST_GOODPUT <= goodput <= 1:
        raise messages.goodput_out_of_range(goodput, _LEAST_GOODPUT)
    clusters = []
    for name, typed in zip(names, prices, strict=True):
        setups = _setups(name, pick(ClusterOptions, options))
        gpu = setups[0].gpu
        if price := parse_optional(typed, option("price")):
            check_price(price, gpu)
        is_priced = needs_price or (price or gpu.price) is not None
        hourly = gpu.hourly_price(price) if is_priced else 1.0
        clusters += [Cluster(it, hourly, spot_hours, goodput, is_priced) for it in setups]
    if all(each.is_priced for each in clusters):
        return clusters
    # Dollars and GPU-hours cannot be compared.
    return [replace(each, price=1.0, is_priced=False) for each in clusters]


def _without_our_trainer(clusters: Sequence[Cluster]) -> list[Cluster]:
    """It stays on a GPU for which the user or a profile left no other stack."""
    others = [it for it in clusters if it.setup.runtime.stack != DEFAULT_STACK]
    covered = {it.gpu.name for it in others}
    return others + [it for it in clusters if it.gpu.name not in covered]


def _setups(gpu: str | None, settings: Any) -> list[Setup]:
    """One for each stack to search. The user, the device or a profile may settle it."""
    usual = make_setup(gpu=gpu, **settings)
    on_cpu = usual.gpu.family == "cpu"
    if settings.get("stack") is not None or usual.runtime.stack != DEFAULT_STACK or on_cpu:
        return [usual]
    settings = settings | {"profile": usual.profile}
    setups = [
        usual if it == DEFAULT_STACK else make_setup(gpu=gpu, **settings | {"stack": it})
        for it in SEARCHED_STACKS
    ]
    if usual.profile is None or not usual.is_calibrated:
        return setups
    measured = usual.profile.log_factors
    return [it for it in setups if list(it.group_spreads())[-2] in measured] or setups


def _named_models(options: SearchSpaceOptions) -> list[Model]:
    return _listed(options.get("model"), split=False) + _listed(options.get("shapes"))


def _config_shape(model: Model, typed: ShapeOptions) -> Shape:
    """A config fixes its own sizes. --vocab may repeat its own, to set that of other shapes."""
    shape = resolve_model(model)
    others: Any = {
        name: it for name, it in given(typed).items() if (name, it) != ("vocab", shape.vocab)
    }
    return resolve_model(model, **others) if others else shape


def _sized_shape(model: Model, sizes: ShapeOptions, recipe: Recipe | None) -> Shape:
    """WIDTHxLAYERS, with a study's blocks where `sizes` leave them open."""
    if recipe is None or not (match := WIDTH_BY_LAYERS.fullmatch(str(model))):
        return resolve_model(model, **sizes)
    shape = typed_shape(str(model), recipe.blocks.features(int(match[1]), shape_features(**sizes)))
    assert shape is not None
    return shape


def _as_searched(model: Model, sizes: ShapeOptions, loss_model: LossModel) -> Shape | None:
    """A bare WIDTHxLAYERS in the search's own proportions, so that a plan's can be typed back."""
    match = WIDTH_BY_LAYERS.fullmatch(str(model))
    if not match or match[3] or sizes.keys() & {"ffn", "experts"}:
        return None
    dense: Any = {name: it for name, it in sizes.items() if name not in MIXTURE_SIZES}
    plain = _sized_shape(model, dense, loss_model.recipe)
    return usual_shape(plain.width, plain.layers, shape_features(**sizes), loss_model.blocks)


def _named_shapes(
    options: PlanOptions, sizes: ShapeOptions, loss_model: LossModel, request: Request
) -> ShapeTable:
    """Where the plan chooses the length, it also fills in what WIDTHxLAYERS leaves open."""
    if options.get("model") is not None and options.get("shapes"):
        raise messages.plan_models_given_twice()
    is_open = request.tokens is None and request.checkpoint is None
    shapes: dict[Shape, bool] = {}
    has_mixture_sizes = bool(_mixture_sizes(options))
    for model in _named_models(options):
        if is_open and (shape := _as_searched(model, sizes, loss_model)):
            shapes[shape] = options.get("architecture") in ("moe", "any") or has_mixture_sizes
        elif WIDTH_BY_LAYERS.fullmatch(str(model)):
            shapes[_sized_shape(model, sizes, loss_model.recipe)] = False
        else:
            shapes[_config_shape(model, pick(ShapeOptions, options))] = False
    routed = [index for index, takes_experts in enumerate(shapes.values()) if takes_experts]
    return with_mixtures(
        list(shapes), routed, sizes, loss_model.blocks, loss_model.law.most_sparsity
    )


# Overriding a file's settings


def overridden(old: dict[str, Any], new: dict[str, Any]) -> tuple[dict[str, Any], list[Diagnostic]]:
    """A file's settings under newer ones, and a note of any that went with what was replaced.

    A price goes with its GPU, a head count with its model, and so on. Runs add to runs.
    """
    stale = _stale(old, new)
    kept = {name: value for name, value in _on_other_gpus(old, new).items() if name not in stale}
    dropped = sorted(old.keys() - kept.keys() - new.keys())
    laws = {str(each["law"]) for each in (old, new) if "law" in each}
    other_law = len(laws) > 1 or {"law", "runs"} & set(dropped)
    if other_law and "target_loss" in kept.keys() - new.keys():
        raise messages.file_target_under_other_law()
    settings = kept | new
    if "runs" in kept and "runs" in new:
        settings["runs"] = [*new["runs"], *kept["runs"]]
    return settings, [messages.file_settings_dropped(dropped)] if dropped else []


def _stale(old: Any, new: Any) -> set[str]:
    """The settings of `old` that `new` replaces under another name, and those that go with them."""
    stale = {name for group in _EITHER_OR if group & new.keys() for name in group - new.keys()}
    if "law" in new:
        stale |= NEED_RUNS
    if _SPOT & given(new).keys() and not _SPOT & given(old).keys():
        stale.add("price")
    if new.get("architecture") == "dense":
        stale |= set(MIXTURE_SIZES)
    elif _mixture_sizes(new) and old.get("architecture") == "dense":
        stale.add("architecture")
    before, after = _named_models(old), _named_models(new)
    if after and not all(WIDTH_BY_LAYERS.fullmatch(str(model)) for model in after):
        stale |= ShapeOptions.__annotations__.keys()
    elif before and not set(after) <= set(before):
        stale |= _OF_A_WIDTH
    return stale


def _on_other_gpus(old: Any, new: dict[str, Any]) -> dict[str, Any]:
    """`old` with only those prices, networks and measurements that are of the GPUs now in use."""
    if not new.keys() & {"gpu", "profile"} or not old.keys() & {"profile", *_OF_A_GPU}:
        return dict(old)
    known = {"gpu_file": new["gpu_file"]} if "gpu_file" in new else {}
    before, after = _gpu_names(known | old), _gpu_names(old | new)
    if before == after:
        return dict(old)
    stale = set() if set(after) <= set(before) else set(_OF_A_GPU)
    if "profile" in old and not set(after) & set(load_profile(old["profile"]).gpus):
        stale.add("profile")
    listed = dict(zip(before, (price for _, price in _gpus_and_prices(old)), strict=False))
    prices = [listed.get(name) for name in after]
    if not any(prices):
        stale |= {"price"} if "price" in new else {"price", *_SPOT}
    kept = {name: value for name, value in old.items() if name not in stale}
    return kept | {"price": prices} if any(prices) else kept


def _gpu_names(settings: Any) -> list[str]:
    """The catalogue's names for the GPUs that the settings name or imply."""
    profile = load_profile(settings["profile"]) if "profile" in settings else None
    typed = [name for name, _ in _gpus_and_prices({"gpu": settings.get("gpu")}) if name is not None]
    if not typed and profile:
        return list(profile.gpus)
    extra = profile.devices if profile else ()
    return [
        find_gpu(name, settings.get("gpu_file"), extra=extra).name
        for name in typed or [DEFAULT_GPU]
    ]
