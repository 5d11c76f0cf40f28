"""Giving a model its weight and activation quantizers.

A grid is the set of values that a quantizer rounds to. A plan, or `Placement`, says which activations get a quantizer.
The model's recipe is its record of what was done to it. A layer is `exposed` if other code, such as its parent, reads
its `weight` directly. `TABLES` are the classes of embeddings, and `WEIGHTED` those of convs and linear layers.

To smooth a tensor is to divide each of its channels by a factor before rounding, so that their ranges are more alike.
The layers that read the tensor multiply their weights by the same factors.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from torch import nn
from torch.nn.modules.conv import _ConvNd

from paring.config.schemes import Scheme
from paring.errors import ParingError, name_some, require_choice, warn
from paring.formats.integers import require_bits
from paring.graph.calls import device_of, in_mode, probe, same_output
from paring.graph.channels.attention import NarrowAttention, has_plain_heads
from paring.graph.channels.edits import is_depthwise
from paring.graph.inputs import Inputs
from paring.graph.patching import Patch, temporarily, with_forwards
from paring.graph.traces import UntraceableError, is_leaf, trace
from paring.graph.trees import Call
from paring.graph.weights import TABLES, WEIGHTED
from paring.graph.writes import follow_writes
from paring.layers.adoption import make_compressible, uncompiled
from paring.layers.compressed import CompressedLayer, NamedLayers, compressed_layers, layer_at
from paring.layers.coverage import warn_if_missed
from paring.layers.dynamic_inputs import linear_like_layers, plan_dynamic_inputs
from paring.layers.factor_groups import factor_groups
from paring.layers.masks import keep_zeros
from paring.layers.norm import open_tails
from paring.layers.placement import Planner, empty_plan, plan_inputs, traced_parts, with_part
from paring.layers.quantizers.dynamic import DynamicQuantizer
from paring.layers.quantizers.groups import BlockQuantizer
from paring.layers.quantizers.tensors import RULES, ActivationQuantizer, Quantizer
from paring.layers.recipe import Bits, Placement, QuantEntry, child_path, entries_within, note_skipped, recipe_of
from paring.layers.rewired import RewiredForward
from paring.layers.selection import LayerTypes, nothing_to_do, per_layer, select
from paring.layers.watching import hooked, output_shapes
from paring.plugins.registry import TARGETS
from paring.plugins.target import Target

LayerWidths = dict[str, dict[str, Any]]
"""For each layer's name, a dict of its `weight_bits` and `activation_bits`."""
WEIGHT_TYPES = ("channel_wise_abs_max", *RULES)
_PER_CHANNEL = ("channel_wise_abs_max", "learned", "fixed")  # the weight types with a scale for each output channel


def quantizers_of(model: nn.Module) -> list[Quantizer]:
    return [module for module in model.modules() if isinstance(module, Quantizer)]


def in_float(model: nn.Module) -> Patch:
    """Return a context in which every quantizer is switched off."""
    return temporarily(quantizers_of(model), "bypassed", True)


def _weight_quantizer(entry: QuantEntry, target: Target, bits: int, shape: torch.Size) -> Quantizer:
    """Return the quantizer that `entry` describes, for a weight of this shape.

    A group size that covers all the layer's inputs is treated as no group size. So is one that the target cannot run in
    this layer.
    """
    rule = entry["weight_type"].removeprefix("channel_wise_")
    symmetric = entry.get("symmetric", True)
    group_size = entry.get("group_size")
    if group_size is not None and (group_size >= shape[1] or not target.takes_groups(shape, bits, group_size)):
        group_size = None
    if group_size is not None or not symmetric:
        quantizer = BlockQuantizer(bits, rule, shape, size=group_size, symmetric=symmetric)
        quantizer.scale_type = getattr(torch, target.group_scales)
        return quantizer
    channels = shape[0] if entry["weight_type"] in _PER_CHANNEL else None
    return Quantizer(bits, rule, channels=channels, moving_rate=entry["moving_rate"])


def install_quantizers(model: nn.Module, entry: QuantEntry) -> None:
    """Add the quantizers that `entry` describes, with no ranges yet, and record it in the recipe."""
    device = device_of(model)
    plan = entry["plan"]
    target = TARGETS[entry.get("runtime", "cpu")]
    # A part is a module that was traced as one graph: the whole model, or else some of its submodules.
    for name, part_plan in traced_parts(plan).items():
        part = model.get_submodule(name)
        part.forward = RewiredForward(part, part_plan)  # the traced graph, with calls of the quantizers put in
    for name, bits in entry["weights"].items():
        layer = layer_at(model, name)
        layer.weight_quantizer = _weight_quantizer(entry, target, bits, layer.raw_weight.shape).to(device)
        # A runtime that has no zero points also keeps its biases in float.
        layer.float_bias = not target.zero_points
        layer.activations = nn.ModuleDict()  # the paths of the activation quantizers below lead into these
    spec: Any  # the keywords of one of two classes
    for path, spec in plan["quantizers"].items():
        quantizer: ActivationQuantizer
        if "dynamic_axes" in spec:  # the runtime finds this tensor's ranges at each call
            quantizer = DynamicQuantizer(**spec)
        else:
            quantizer = ActivationQuantizer(rule=entry["activation_type"], moving_rate=entry["moving_rate"], **spec)
        quantizer.float_gate = target.float_gates
        model.set_submodule(path, quantizer.to(device))
    for name, path in plan["inputs"].items():
        layer = layer_at(model, name)
        layer.link("input_quantizer", model.get_submodule(path))  # a plain reference, which registers no child
        if isinstance(layer, nn.MultiheadAttention):  # torch's forward would quantize neither projection's input
            cast(Any, layer).forward = NarrowAttention(layer)  # this forward calls `out_proj` as a module
            cast(Any, layer.out_proj).exposed = False
        if name in entry.get("smoothed", ()):
            layer.smoothing = torch.ones(layer.raw_weight.shape[1], device=device)
    # A factor group is a set of tensors that are smoothed by the same factors. The layers that read them keep those
    # factors in `smoothing`. All start at one, and calibration sets them.
    for group in plan.get("factor_groups", ()):
        for path in group["quantizers"]:
            model.get_submodule(path).open_factors(group["channels"])  # type: ignore[operator]
        for name in group["readers"]:
            model.get_submodule(name).smoothing = torch.ones(group["channels"], device=device)
    for any_quantizer in quantizers_of(model):
        any_quantizer.format = entry.get("format", "int")
    for name in entry["weights"]:
        layer = layer_at(model, name)
        layer.train(layer.training)  # this gives the new quantizers their layer's mode
    recipe_of(model)["quant"] = entry


def remove_quantizers(model: nn.Module) -> None:
    """Undo `install_quantizers`. Weights that were rounded in place stay so."""
    recipe = recipe_of(model)
    entry = recipe.pop("quant")
    for name in traced_parts(entry["plan"]):
        del vars(model.get_submodule(name))["forward"]  # the forward of its class applies again
    for name in entry["weights"]:
        layer = layer_at(model, name)
        if isinstance(layer, nn.MultiheadAttention) and layer.input_quantizer is not None:
            cast(Any, layer.out_proj).exposed = recipe["layers"][child_path(name, "out_proj")]["exposed"]
            # An attention that has lost channels still needs its `NarrowAttention`. Others do not.
            if has_plain_heads(layer) and layer.embed_dim == layer.num_heads * layer.head_dim:
                del vars(layer)["forward"]
        layer.weight_quantizer = None
        layer.float_bias = False
        layer.link("input_quantizer", None)
        del layer.activations
    for layer in compressed_layers(model).values():
        layer.smoothing = None
    recipe["skipped"] = [note for note in recipe.get("skipped", []) if note["method"] != "quant"]


def traces_faithfully(model: nn.Module, example: Inputs) -> bool:
    """Return whether the traced graph, with nothing added to it, computes what the model's own forward does.

    If the model's own output has a NaN, the two are not compared, and the answer is True.
    """
    # The block starts with the forward of the model's class, and at its end undoes the assignment to `model.forward`.
    with with_forwards({model: partial(type(model).forward, model)}):
        traced = RewiredForward(model, empty_plan())
        expected = probe(model, example)  # all the outputs in evaluation mode, as one vector
        model.forward = traced
        return bool(expected.isnan().any()) or same_output(expected, probe(model, example))


def _calls_of_containers(model: nn.Module, example: Inputs) -> dict[nn.Module, list[Call]]:
    """Return the arguments of each call that `example` makes of a module that is not a leaf.

    Any other module has an empty list.
    """
    calls = defaultdict(list)

    def record(module: nn.Module, args: Any, kwargs: Any) -> None:
        calls[module].append(Call(*args, **kwargs))

    with hooked({module: record for module in model.modules() if not is_leaf(module)}, before=True, with_kwargs=True):
        probe(model, example)
    return calls


@dataclass(frozen=True)
class _Tracing:
    """Plans activation quantizers from traced graphs. In each method, `bits` has the bits of each layer's input."""

    other_bits: int
    """The bits of the tensors that adds and other operators read."""
    runtime: Target | None
    """The runtime whose integer operators the plan should imitate, if any."""
    absorbing: Collection[CompressedLayer]
    """The layers whose weights may be multiplied by a factor for each channel, as those of a factor group are."""

    def plan(self, model: nn.Module, bits: Bits, example: Inputs | None, *, quiet: bool) -> Placement:
        """Plan the whole model, or else the parts that can be traced. Unless `quiet`, warn if none can be."""
        try:
            return self.whole(model, bits, example)
        except UntraceableError as error:
            reason = f"only layers' inputs are quantized, since the model cannot be traced: {error}"
        plan = self.by_parts(model, bits, example) if self.runtime and example is not None else empty_plan()
        if "parts" in plan:  # some submodules could be traced
            note_skipped(model, f"(activations outside {name_some(plan['parts'], 2)})", "quant", reason)
        elif not quiet:
            note_skipped(model, "(other activations)", "quant", reason)
            warn(reason, stacklevel=3)
        return plan

    def whole(self, model: nn.Module, bits: Bits, example: Inputs | None) -> Placement:
        """Plan from the model's graph. Raise `UntraceableError` if the graph cannot stand in for its forward."""
        with in_mode(model, training=False):
            # `follow_writes` makes the users of `y` read the result of an in-place call such as `y.add_(x)`.
            graph = follow_writes(model, trace(model, example, hooks="skip"))
        if self.runtime is not None:
            open_tails(model, graph)  # so that an activation inside a folded norm becomes a node of its own
        plan = Planner(model, graph, bits, self.other_bits, self.runtime).plan()
        RewiredForward(model, plan)  # this raises unless the plan fits both training and evaluation
        if example is None:
            return plan
        if not traces_faithfully(model, example):
            raise UntraceableError("its traced graph gives another output")
        groups = factor_groups(model, graph, plan, self.absorbing, example)
        if groups:
            plan["factor_groups"] = groups
        return plan

    def by_parts(self, model: nn.Module, bits: Bits, example: Inputs) -> Placement:
        """Plan the largest submodules that have convs and can be traced, such as a detector's backbone.

        Parents come before their children, so a child is tried only for the layers that no parent has planned.
        """
        calls = _calls_of_containers(model, example)
        uses = Counter(module for _, module in model.named_modules(remove_duplicate=False))
        plan = empty_plan()
        for name, module in list(model.named_modules())[1:]:  # the first is the model itself
            unplanned = {layer: bits[layer] for layer in bits if layer not in plan["inputs"]}
            part_bits = entries_within(name, unplanned)  # those inside the module, by their names relative to it
            layers = [module.get_submodule(inner) for inner in part_bits]
            used_once = len(calls[module]) == 1 and all(uses[layer] == 1 for layer in layers)
            # A module whose `forward` has been replaced already is left alone.
            if used_once and "forward" not in vars(module) and any(isinstance(layer, _ConvNd) for layer in layers):
                with suppress(UntraceableError):
                    part_plan = self.whole(module, part_bits, calls[module][0])
                    if part_plan["tensors"]:  # otherwise its graph would round nothing
                        plan = with_part(plan, name, part_plan)
        return plan


def layer_bits(
    model: nn.Module, weight_bits: int, activation_bits: int | None, overrides: Mapping[str, Any]
) -> LayerWidths:
    """Return the weight and activation bits of every layer, after `overrides`. None leaves a layer's input float."""
    defaults = {"weight_bits": weight_bits, "activation_bits": activation_bits}
    for entry in (defaults, *overrides.values()):
        for key, bits in entry.items():
            require_choice("a key in quant.overrides", key, defaults)
            if key == "weight_bits" or bits is not None:  # only `activation_bits` may be None
                require_bits(bits, key)
    result = {name: dict(defaults) for name in recipe_of(model)["layers"]}
    for key in defaults:
        bits_by_glob = {glob: entry[key] for glob, entry in overrides.items() if key in entry}
        for name, bits in per_layer(model, bits_by_glob, "quant.overrides").items():
            result[name][key] = bits
    return result


def is_matmul(layer: nn.Module) -> bool:
    """Return whether the layer is one matrix product over its input's channels, as a 1 x 1 conv is."""
    if isinstance(layer, _ConvNd) and not layer.transposed:
        unpadded = isinstance(layer.padding, str) or not any(layer.padding)
        return layer.groups == 1 and set(layer.kernel_size) == {1} and unpadded
    return isinstance(layer, nn.Linear) or has_plain_heads(layer)  # an attention counts for its input projection


def never_saturates(layer: nn.Module) -> bool:
    """Return whether the layer's integer kernel cannot overflow with 8-bit weights, on any processor.

    A depthwise conv's kernels widen both operands to 16 bits before they multiply, and an embedding is only read.
    """
    if isinstance(layer, _ConvNd):
        return not layer.transposed and is_depthwise(layer)
    return isinstance(layer, TABLES)


def _attention_layers(layers: NamedLayers) -> list[str]:
    """Return the names of the attention modules in `layers`, followed by the names of their output projections.

    An attention counts only if its output projection is in `layers` too.
    """
    attentions = [name for name in layers if has_plain_heads(layers[name]) and child_path(name, "out_proj") in layers]
    return attentions + [child_path(name, "out_proj") for name in attentions]


def _matrix_products(model: nn.Module, layers: NamedLayers) -> NamedLayers:
    """Return the layers that a GPU can run in fewer than 16 bits. The others are noted as skipped."""
    attentions = _attention_layers(layers)
    products = {}
    for name, layer in layers.items():
        if is_matmul(layer) and (name in attentions or not layer.exposed):
            products[name] = layer
        elif isinstance(layer, _ConvNd) and not is_matmul(layer):
            reason = "it stays in 16 bits, since only 1 x 1 convs have a narrow kernel here"
            note_skipped(model, name, "quant", reason)
        else:
            note_skipped(model, name, "quant", "it stays in 16 bits, since it is not called as a matrix product")
    return products


def quantizable_layers(
    model: nn.Module, exclude: Collection[str], layer_types: LayerTypes | None, runtime: str = "cpu"
) -> NamedLayers:
    """Return the layers to quantize, in the recipe's order. The others are noted as skipped.

    A tied embedding is not among them, since it uses the rounded weight of the layer that it is tied to.
    """
    chosen = select(model, "quant", exclude, layer_types)
    if TARGETS[runtime].products_only:  # the runtime has low-precision kernels for matrix products alone
        chosen = _matrix_products(model, chosen)
    tied_to_float_embedding = {
        layer.tied_to
        for name, layer in make_compressible(model).items()
        if isinstance(layer, TABLES) and name not in chosen
    }
    result = {}
    for name, layer in chosen.items():
        is_tied_embedding = isinstance(layer, TABLES) and layer.tied_to is not None
        if layer in tied_to_float_embedding:
            note_skipped(model, name, "quant", "it shares its weight with an embedding that stays float")
        elif not is_tied_embedding:
            result[name] = layer
    return result


def _with_quantizable_inputs(model: nn.Module, layers: NamedLayers, example: Inputs | None) -> NamedLayers:
    """Return the `layers` whose input can be quantized. An embedding's input is indices, so it cannot."""
    attentions = _attention_layers(layers)
    # Without an example, an untraceable model has every weight exposed as a precaution.
    all_exposed = example is None and all(layer.exposed for layer in make_compressible(model).values())
    result = {}
    for name, layer in layers.items():
        if isinstance(layer, TABLES):
            continue
        if not layer.exposed or name in attentions or (all_exposed and isinstance(layer, WEIGHTED)):
            result[name] = layer
        else:
            note_skipped(model, name, "quant", "its input stays float: the parent uses the weight directly")
    return result


def _smoothable(model: nn.Module, layers: NamedLayers, example: Inputs, runtime: Target) -> list[str]:
    """Return the names of the layers that get smoothing factors on their inputs.

    The linear layers whose weight is not shared get them, provided that at least one works on tokens. For a runtime
    that quantizes only matrix products, the convs get them too: there each conv rounds its own input, and dividing by
    the factors is part of that step.
    """
    attentions = _attention_layers(layers)
    shared = {layer.tied_to for layer in make_compressible(model).values()}
    linear = [
        name
        for name, layer in layers.items()
        if (name in attentions or (isinstance(layer, nn.Linear) and not layer.exposed))
        and not (layer.norm or layer.tied_to or layer in shared)
    ]
    shapes = output_shapes(model, example, map(model.get_submodule, linear))
    has_tokens = bool(attentions) or any(len(shape) > 2 for _, shape in shapes)  # as in [batch, tokens, features]
    smoothed = linear if has_tokens else []
    if runtime.products_only:
        smoothed += [name for name, layer in layers.items() if isinstance(layer, _ConvNd) and layer.can_be_refitted]
    return smoothed


def _choose_grids(plan: Placement, activation_grid: str, runtime: Target) -> None:
    """Adapt the activations' grids in `plan` to the runtime, in place.

    For a runtime without zero points, every grid becomes signed. For another, each grid that may be signed gets a zero
    point, unless `activation_grid` is "symmetric".
    """
    for spec in plan["quantizers"].values():
        if not runtime.zero_points:
            spec["sign"] = "signed"
            spec["ceiling"] = None  # a signed grid cannot do the clipping of a ReLU before it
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
    `activation_bits=None` quantizes weights only. `group_size` gives each group of that many inputs its own scale, and
    `symmetric=False` gives weights zero points. No integer kernel supports these two, so they save bytes but no time.
    `smoothing` lets `calibrate` even out the channels of each tensor before it is rounded; it needs `example_input`.
    `runtime="cuda"` quantizes matrix products and their inputs alone, to integers or with `format="fp8"` to FP8.
    """
    require_choice("weight_quantize_type", weight_quantize_type, WEIGHT_TYPES)
    require_choice("activation_quantize_type", activation_quantize_type, RULES)
    require_choice("placement", placement, ("tensors", "inputs", "auto"))
    require_choice("activation_grid", activation_grid, ("symmetric", "asymmetric", "auto"))
    scheme = Scheme(weight_bits, activation_bits, overrides or {}, activation_grid, group_size, symmetric, format)
    # This refuses settings that cannot go together. The "" is the prefix of their names in a message.
    scheme.check("", runtime, weight_quantize_type, activation_quantize_type)
    if not 0 <= moving_rate <= 1:
        raise ParingError(f"moving_rate={moving_rate} must be from 0 to 1")
    model = uncompiled(model)
    if "quant" in recipe_of(model):
        raise ParingError("this model is quantized already")
    make_compressible(model, example_input)
    keep_zeros(model)  # if the weights come pruned already, this masks their zeros
    bits = layer_bits(model, weight_bits, activation_bits, scheme.overrides)
    layers = quantizable_layers(model, exclude, quantizable_layer_type, runtime)
    if not layers:
        raise nothing_to_do(model, "quant")
    warn_if_missed(model, "quant", layers.values())  # warns if `layers` leave out many of the model's weights

    target = TARGETS[runtime]  # describes what the runtime supports
    with_input_bits = {name: layer for name, layer in layers.items() if bits[name]["activation_bits"] is not None}
    input_layers = _with_quantizable_inputs(model, with_input_bits, example_input)
    may_smooth = smoothing and format == "int" and group_size is None and symmetric
    smoothed = (
        _smoothable(model, input_layers, example_input, target) if may_smooth and example_input is not None else []
    )
    # Attention and smoothed layers round their inputs themselves. The others may share quantizers in the graph.
    self_rounding = _attention_layers(input_layers) + smoothed
    # If the runtime can find ranges at each call, the layers that multiply rows by a matrix round their own inputs too.
    dynamic_layers = linear_like_layers(model, input_layers, example_input) if target.dynamic_inputs else []
    own_bits = {name: bits[name]["activation_bits"] for name in self_rounding + dynamic_layers}
    graph_bits = {name: bits[name]["activation_bits"] for name in input_layers if name not in own_bits}

    plan = empty_plan()
    followed_runtime = target if placement == "auto" else None  # the runtime whose operators the plan imitates
    # In a transformer the linear layers are smoothed, which may leave only one conv, such as the patch embedding. That
    # conv has no neighbour to share a grid with.
    has_lone_conv = len(graph_bits) == 1 and bool(smoothed)
    rounds_only_inputs = placement == "inputs" or target.products_only or (placement == "auto" and has_lone_conv)
    if graph_bits and not rounds_only_inputs:
        absorbing = set()  # the layers that may take the smoothing factors of the graph's tensors into their weights
        scales_suit_factors = weight_quantize_type in _PER_CHANNEL and activation_quantize_type != "abs_max"
        if may_smooth and placement == "auto" and scales_suit_factors:
            # Without `expands_weights`, a layer that computes in float is not among `layers`. It must take factors all
            # the same, or it would break up a group of tensors that share their factors.
            candidates = layers if target.expands_weights else make_compressible(model)
            absorbing = {layer for name, layer in candidates.items() if name not in self_rounding}
        # Adds and other operators get at least 8 bits, however few the layers' inputs have.
        tracing = _Tracing(max(activation_bits or 8, 8), followed_runtime, absorbing)
        plan = tracing.plan(model, graph_bits, example_input, quiet=has_lone_conv)
    plan_inputs(plan, graph_bits | own_bits)  # for the layers that have no input quantizer yet
    _choose_grids(plan, activation_grid, target)
    if target.dynamic_inputs:
        plan_dynamic_inputs(plan, _with_quantizable_inputs(model, layers, example_input))
    entry: QuantEntry = {
        "weights": {name: bits[name]["weight_bits"] for name in layers},
        "weight_type": weight_quantize_type,
        "activation_type": activation_quantize_type,
        "moving_rate": moving_rate,
        "plan": plan,
    }
    # The optional keys are stored only where they differ from their defaults.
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
