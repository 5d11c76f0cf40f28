"""Giving a model its weight and activation quantizers."""

import warnings
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import nn
from torch.nn.modules.conv import _ConvNd

from paring.config.schemes import Scheme
from paring.errors import ParingError, ParingWarning, name_some, require_choice
from paring.formats.integers import require_bits
from paring.graph.calls import device_of, in_mode, probe, same_output
from paring.graph.channels.attention import NarrowAttention, has_plain_heads
from paring.graph.inputs import Inputs
from paring.graph.traces import UntraceableError, is_leaf, trace
from paring.graph.trees import Call
from paring.graph.weights import TABLES, WEIGHTED
from paring.graph.writes import follow_writes
from paring.layers.adoption import adopt, uncompiled
from paring.layers.compressed import CompressedLayer, compressed_layers
from paring.layers.coverage import warn_if_missed
from paring.layers.factor_groups import factor_groups
from paring.layers.masks import keep_zeros
from paring.layers.norm import open_tails
from paring.layers.placement import name_within, plan_inputs, plan_tensors, traced_parts, with_part
from paring.layers.quantizers.groups import BlockQuantizer
from paring.layers.quantizers.tensors import RULES, ActivationQuantizer, Quantizer
from paring.layers.recipe import Placement, QuantEntry, note_skipped, recipe_of
from paring.layers.rewired import RewiredForward
from paring.layers.selection import LayerTypes, nothing_to_do, per_layer, select
from paring.plugins.registry import TARGETS
from paring.plugins.target import Target

WEIGHT_TYPES = ("channel_wise_abs_max", *RULES)
_PER_CHANNEL = ("channel_wise_abs_max", "learned", "fixed")


def quantizers_of(model: nn.Module) -> list[Quantizer]:
    return [module for module in model.modules() if isinstance(module, Quantizer)]


@contextmanager
def in_float(model: nn.Module) -> Iterator[None]:
    """Run with every quantizer switched off."""
    quantizers = [quantizer for quantizer in quantizers_of(model) if not quantizer.bypassed]
    for quantizer in quantizers:
        quantizer.bypassed = True
    try:
        yield
    finally:
        for quantizer in quantizers:
            quantizer.bypassed = False


def install_quantizers(model: nn.Module, entry: QuantEntry) -> None:
    device, rate, plan = device_of(model), entry["moving_rate"], entry["plan"]
    for name, own in traced_parts(plan).items():
        model.get_submodule(name).forward = RewiredForward(model.get_submodule(name), own)
    for name, bits in entry["weights"].items():
        layer = model.get_submodule(name)
        assert isinstance(layer, CompressedLayer)
        channels = len(layer.raw_weight) if entry["weight_type"] in _PER_CHANNEL else None
        rule = entry["weight_type"].removeprefix("channel_wise_")
        shape, size, symmetric = layer.raw_weight.shape, entry.get("group_size"), entry.get("symmetric", True)
        size = size if size is not None and size < shape[1] else None
        if size is None and symmetric:
            layer.weight_quantizer = Quantizer(bits, rule, channels=channels, moving_rate=rate).to(device)
        else:
            layer.weight_quantizer = BlockQuantizer(bits, rule, shape, size=size, symmetric=symmetric).to(device)
        layer.float_bias = not TARGETS[entry.get("runtime", "cpu")].zero_points
        layer.activations = nn.ModuleDict()
    for path, spec in plan["quantizers"].items():
        quantizer = ActivationQuantizer(rule=entry["activation_type"], moving_rate=rate, **spec)
        model.set_submodule(path, quantizer.to(device))
    for name, path in plan["inputs"].items():
        layer = model.get_submodule(name)
        assert isinstance(layer, CompressedLayer)
        layer.link("input_quantizer", model.get_submodule(path))
        if isinstance(layer, nn.MultiheadAttention):  # whose own forward would quantize neither projection's input
            vars(layer)["forward"], vars(layer.out_proj)["exposed"] = NarrowAttention(layer), False
        if name in entry.get("smoothed", ()):
            layer.smoothing = torch.ones(layer.raw_weight.shape[1], device=device)
    for group in plan.get("factor_groups", ()):
        for path in group["quantizers"]:
            model.get_submodule(path).open_factors(group["channels"])  # type: ignore[operator]
        for name in group["readers"]:
            model.get_submodule(name).smoothing = torch.ones(group["channels"], device=device)
    for added in quantizers_of(model):
        added.format = entry.get("format", "int")
    for name in entry["weights"]:
        layer = model.get_submodule(name)
        layer.train(layer.training)
    recipe_of(model)["quant"] = entry


def remove_quantizers(model: nn.Module) -> None:
    """Undo `install_quantizers`. Weights that were rounded in place stay so."""
    recipe = recipe_of(model)
    entry = recipe.pop("quant")
    for name in traced_parts(entry["plan"]):
        del vars(model.get_submodule(name))["forward"]
    for name, layer in compressed_layers(model).items():
        if name not in entry["weights"]:
            continue
        if isinstance(layer, nn.MultiheadAttention) and layer.input_quantizer is not None:
            output = f"{name}.out_proj".lstrip(".")
            vars(layer.out_proj)["exposed"] = recipe["layers"][output]["exposed"]
            if has_plain_heads(layer) and layer.embed_dim == len(layer.raw_weight) // 3:
                del vars(layer)["forward"]
        layer.weight_quantizer = layer.smoothing = None
        layer.float_bias = False
        layer.link("input_quantizer", None)
        del layer.activations
    recipe["skipped"] = [note for note in recipe.get("skipped", []) if note["method"] != "quant"]


def traces_faithfully(model: nn.Module, example: Inputs) -> bool:
    """Whether the traced graph, with nothing added to it, computes what the model's own forward does."""
    installed = vars(model).pop("forward", None)
    try:
        plain, expected = RewiredForward(model, plan_inputs({}).stored()), probe(model, example)
        model.forward = plain
        return bool(expected.isnan().any()) or same_output(expected, probe(model, example))
    finally:
        vars(model).pop("forward", None)
        if installed is not None:
            model.forward = installed


def _traced_plan(
    model: nn.Module,
    bits: dict[str, int],
    other_bits: int,
    example: Inputs | None,
    runtime: Target | None,
    absorbing: Collection[nn.Module],
) -> Placement:
    """Plan from the graph, having checked that the graph can stand in for the model's own forward.

    `absorbing` has the layers whose weights may take a factor for each channel.
    """
    with in_mode(model, training=False):
        graph = follow_writes(model, trace(model, example, hooks="skip"))
    if runtime is None:
        plan = plan_tensors(model, graph, bits, other_bits).stored()
    else:
        plan = {**plan_tensors(model, open_tails(model, graph), bits, other_bits, runtime).stored(), "opened": True}
    RewiredForward(model, plan)
    if example is not None and not traces_faithfully(model, example):
        raise UntraceableError("its traced graph gives another output")
    if absorbing and example is not None and (groups := factor_groups(model, graph, plan, absorbing, example)):
        plan["factor_groups"] = groups
    return plan


def _plan_by_parts(
    model: nn.Module,
    bits: dict[str, int],
    other_bits: int,
    example: Inputs,
    runtime: Target | None,
    absorbing: Collection[nn.Module],
) -> Placement:
    """Plan each largest module that has convs and can be traced, such as a detector's backbone."""
    calls: dict[nn.Module, list[Call]] = {}
    hooks = [
        module.register_forward_pre_hook(
            lambda m, a, k: calls.setdefault(m, []).append(Call(*a, **k)), with_kwargs=True
        )
        for module in model.modules()
        if not is_leaf(module)
    ]
    try:
        probe(model, example)
    finally:
        for hook in hooks:
            hook.remove()
    plan, uses = plan_inputs({}).stored(), Counter(m for _, m in model.named_modules(remove_duplicate=False))
    for name, module in list(model.named_modules())[1:]:
        own = {
            inner: width
            for key, width in bits.items()
            if (inner := name_within(name, key)) and key not in plan["inputs"]
        }
        layers = [module.get_submodule(inner) for inner in own]
        alone = len(calls.get(module, ())) == 1 and all(uses[layer] == 1 for layer in layers)
        if alone and "forward" not in vars(module) and any(isinstance(layer, _ConvNd) for layer in layers):
            with suppress(UntraceableError):
                if (found := _traced_plan(module, own, other_bits, calls[module][0], runtime, absorbing))["tensors"]:
                    plan = with_part(plan, name, found)
    rest = plan_inputs({name: width for name, width in bits.items() if name not in plan["inputs"]})
    return {**plan, "quantizers": plan["quantizers"] | rest.quantizers, "inputs": plan["inputs"] | rest.inputs}


def layer_bits(
    model: nn.Module, weight_bits: int, activation_bits: int | None, overrides: Mapping[str, Mapping[str, Any]]
) -> dict[str, dict[str, Any]]:
    """The weight and activation bits of every layer, after `overrides`. None leaves a layer's input float."""
    defaults = {"weight_bits": weight_bits, "activation_bits": activation_bits}
    for entry in (defaults, *overrides.values()):
        for key, bits in entry.items():
            require_choice("a key in quant.overrides", key, defaults)
            if (key, bits) != ("activation_bits", None):
                require_bits(bits, key)
    result = {name: dict(defaults) for name in recipe_of(model)["layers"]}
    for key in defaults:
        given = {glob: entry[key] for glob, entry in overrides.items() if key in entry}
        for name, bits in per_layer(model, given, "quant.overrides").items():
            result[name][key] = bits
    return result


def is_product(layer: nn.Module) -> bool:
    """Whether the layer is one matrix product over its input's channels, as a 1 x 1 conv is."""
    if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        unpadded = isinstance(layer.padding, str) or not any(layer.padding)
        return layer.groups == 1 and set(layer.kernel_size) == {1} and unpadded
    return isinstance(layer, nn.Linear) or has_plain_heads(layer)


def never_saturates(layer: nn.Module) -> bool:
    """Return whether the layer's integer kernel is right with 8-bit weights on every processor.

    A depthwise conv's kernels widen each factor to 16 bits before they multiply, and a table is only read.
    """
    if isinstance(layer, _ConvNd):
        return not layer.transposed and 1 < layer.groups == layer.in_channels == layer.out_channels
    return isinstance(layer, TABLES)


def _products(model: nn.Module, layers: Mapping[str, CompressedLayer]) -> dict[str, CompressedLayer]:
    """The layers that a GPU has narrow kernels for. The others are noted as skipped."""
    outputs = {name: f"{name}.out_proj".lstrip(".") for name, layer in layers.items() if has_plain_heads(layer)}
    attentions = [part for pair in outputs.items() if pair[1] in layers for part in pair]
    found = {}
    for name, layer in layers.items():
        if is_product(layer) and (name in attentions or not layer.exposed):
            found[name] = layer
        elif isinstance(layer, _ConvNd) and not is_product(layer):
            reason = "it stays in 16 bits, since only 1 x 1 convs have a narrow kernel here"
            note_skipped(model, name, "quant", reason)
        else:
            note_skipped(model, name, "quant", "it stays in 16 bits, since it is not called as a matrix product")
    return found


def quantizable_layers(
    model: nn.Module, exclude: Collection[str], layer_types: LayerTypes | None, runtime: str = "cpu"
) -> dict[str, CompressedLayer]:
    """A tied embedding is not among them: it takes the weight of the layer that it is tied to, grid and all."""
    layers = adopt(model)
    chosen = select(model, layers, "quant", exclude=exclude, layer_types=layer_types)
    if TARGETS[runtime].products_only:
        chosen = _products(model, chosen)
    tied = {name: m.twin for name, m in layers.items() if isinstance(m, TABLES) and m.twin is not None}
    spared = [holder for name, holder in tied.items() if name not in chosen]
    for name in (name for name, layer in chosen.items() if layer in spared):
        note_skipped(model, name, "quant", "it shares its weight with an embedding that stays float")
    return {name: layer for name, layer in chosen.items() if name not in tied and layer not in spared}


def _smoothable(
    model: nn.Module, layers: Mapping[str, CompressedLayer], opened: Collection[str], example: Inputs
) -> list[str]:
    """The linear layers with a weight of their own, if the model has one that works on tokens."""
    shared = {layer.twin for layer in adopt(model).values()}
    linear = [
        name
        for name, layer in layers.items()
        if (name in opened or (isinstance(layer, nn.Linear) and not layer.exposed))
        and not (layer.norm or layer.twin or layer in shared)
    ]
    ranks = [3] * bool(opened)
    hooks = [
        layers[name].register_forward_hook(lambda _, args, y: ranks.append(y.dim()))
        for name in linear
        if name not in opened
    ]
    try:
        probe(model, example)
    finally:
        for hook in hooks:
            hook.remove()
    return linear if max(ranks, default=0) > 2 else []


def _choose_grids(plan: Placement, activation_grid: str, runtime: Target) -> None:
    for spec in plan["quantizers"].values():
        if not runtime.zero_points:
            spec["sign"], spec["ceiling"] = "signed", None
        elif activation_grid != "symmetric" and spec["sign"] != "unsigned":
            spec["asymmetric"] = True


def quantize(
    model: nn.Module,
    *,
    weight_bits: int = 8,
    activation_bits: int | None = 8,
    weight_quantize_type: str = "channel_wise_abs_max",
    activation_quantize_type: str = "moving_average_abs_max",
    moving_rate: float = 0.9,
    quantizable_layer_type: LayerTypes | None = None,
    exclude: Collection[str] = (),
    overrides: Mapping[str, Mapping[str, int | None]] | None = None,
    placement: str = "tensors",
    example_input: Inputs | None = None,
    runtime: str = "cpu",
    activation_grid: str = "symmetric",
    group_size: int | None = None,
    symmetric: bool = True,
    smoothing: bool = False,
    format: str = "int",
) -> None:
    """Add quantizers in place. Call `calibrate` next, and make the optimizer after that.

    `overrides` maps globs to {"weight_bits": ..., "activation_bits": ...}. `placement="tensors"` simulates an
    integer runtime, whose adds and poolings work on at least 8 bits; "inputs" quantizes layers' inputs only;
    "auto" follows `runtime` ("cpu", "openvino" or "tensorrt") through SiLU, hard-swish and squeeze-excite too.
    `activation_grid="asymmetric"` gives signed activations a zero point, and "auto" does where `runtime` can run it.
    `activation_bits=None` quantizes weights only. `group_size` gives each so many inputs a step of their own, and
    `symmetric=False` gives weights zero points; no integer kernel runs either, so they save bytes and not time.
    `smoothing` lets `calibrate` even out the channels of each tensor before it is rounded; it needs `example_input`.
    `runtime="cuda"` quantizes matrix products and their inputs alone, to integers or with `format="fp8"` to FP8.
    """
    require_choice("weight_quantize_type", weight_quantize_type, WEIGHT_TYPES)
    require_choice("activation_quantize_type", activation_quantize_type, RULES)
    require_choice("placement", placement, ("tensors", "inputs", "auto"))
    require_choice("runtime", runtime, TARGETS)
    require_choice("activation_grid", activation_grid, ("symmetric", "asymmetric", "auto"))
    scheme = Scheme(weight_bits, activation_bits, overrides or {}, activation_grid, group_size, symmetric, format)
    scheme.check("", runtime, weight_quantize_type, activation_quantize_type)
    if not 0 <= moving_rate <= 1:
        raise ParingError(f"moving_rate={moving_rate} must be from 0 to 1")
    model = uncompiled(model)
    if "quant" in recipe_of(model):
        raise ParingError("this model is quantized already")
    found = adopt(model, example_input)
    keep_zeros(model)
    bits = layer_bits(model, weight_bits, activation_bits, overrides or {})
    layers = quantizable_layers(model, exclude, quantizable_layer_type, runtime)
    if not layers:
        raise nothing_to_do(model, "quant")
    warn_if_missed(model, "quant", layers.values())

    inputs = {name: bits[name]["activation_bits"] for name in layers if bits[name]["activation_bits"] is not None}
    all_exposed = example_input is None and all(layer.exposed for layer in found.values())
    attentions = [name for name in inputs if has_plain_heads(layers[name]) and f"{name}.out_proj".lstrip(".") in inputs]
    apart = [*attentions, *(f"{name}.out_proj".lstrip(".") for name in attentions)]
    for name, layer in layers.items():
        if isinstance(layer, TABLES):
            inputs.pop(name, None)
        elif (
            name in inputs and name not in apart and layer.exposed and not (all_exposed and isinstance(layer, WEIGHTED))
        ):
            note_skipped(model, name, "quant", "its input stays float: the parent uses the weight directly")
            del inputs[name]
    smoothed = []
    smooths = smoothing and format == "int" and group_size is None and symmetric
    if smooths and example_input is not None:
        smoothed = _smoothable(model, {name: layers[name] for name in inputs}, apart, example_input)
        if TARGETS[runtime].products_only:  # each conv rounds its own input, and a factor is part of that
            smoothed += [name for name in inputs if isinstance(layers[name], _ConvNd) and layers[name].fittable]
    own = plan_inputs({name: inputs.pop(name) for name in dict.fromkeys([*apart, *smoothed])}).stored()
    plan = plan_inputs(inputs).stored()
    alone = len(inputs) == 1 and bool(smoothed)  # a transformer's one conv has no neighbour to share a grid with
    placement = "inputs" if TARGETS[runtime].products_only else placement
    if placement != "inputs" and inputs and not (alone and placement == "auto"):
        followed, other_bits = TARGETS[runtime] if placement == "auto" else None, max(activation_bits or 8, 8)
        absorbing = set()
        if smooths and followed and weight_quantize_type in _PER_CHANNEL and activation_quantize_type != "abs_max":
            absorbing = {layer for name, layer in layers.items() if name not in own["inputs"]}
        try:
            plan = _traced_plan(model, inputs, other_bits, example_input, followed, absorbing)
        except UntraceableError as error:
            if followed and example_input is not None:
                plan = _plan_by_parts(model, inputs, other_bits, example_input, followed, absorbing)
            reason = f"only layers' inputs are quantized, since the model cannot be traced: {error}"
            if "parts" in plan:
                note_skipped(model, f"(activations outside {name_some(plan['parts'], 2)})", "quant", reason)
            elif not alone:
                note_skipped(model, "(other activations)", "quant", reason)
                warnings.warn(reason, ParingWarning, stacklevel=2)
    plan["quantizers"] |= own["quantizers"]
    plan["inputs"] |= own["inputs"]
    _choose_grids(plan, activation_grid, TARGETS[runtime])
    entry: QuantEntry = {
        "weights": {name: bits[name]["weight_bits"] for name in layers},
        "weight_type": weight_quantize_type,
        "activation_type": activation_quantize_type,
        "moving_rate": moving_rate,
        "plan": plan,
    }
    if runtime != "cpu":
        entry["runtime"] = runtime
    if format != "int":
        entry["format"] = format
    if group_size is not None:
        entry["group_size"] = group_size
    if not symmetric:
        entry["symmetric"] = False
    if smoothed:
        entry["smoothed"] = smoothed
    install_quantizers(model, entry)
