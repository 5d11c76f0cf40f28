"""Finding the layers of a model that can be compressed, and giving them slots.

A layer's "slots" are the places for a mask, a folded batch norm and quantizers, which the methods fill later. A layer
gets them by a change of its class to a `CompressedLayer`. The model's "recipe" records which layers have them, and why
any others were skipped. A layer is "exposed" if code outside its own forward reads its weight. A layer that no method
can use is noted as skipped under the method name "all".
"""

from collections import defaultdict
from functools import cache, partial
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parameter import UninitializedParameter
from torch.nn.utils.parametrize import is_parametrized, type_before_parametrizations
from torch.utils._pytree import tree_leaves

from paring.errors import ParingError
from paring.graph.blocks import is_exempt
from paring.graph.calls import call, copy_of, evaluating, in_mode
from paring.graph.channels.attention import avoid_fused_encoders
from paring.graph.inputs import Inputs, signature_of
from paring.graph.modes import Watcher, function_name
from paring.graph.traces import UntraceableError, trace
from paring.graph.weights import TABLES, TurnedLinear, as_linear_layers
from paring.layers.compressed import (
    COMPRESSED_TYPES,
    CompressedLayer,
    CompressedMatrix,
    NamedLayers,
    compressed_layers,
    plain_type,
)
from paring.layers.computed import originals_of, source_of
from paring.layers.coverage import OUTSIDE, UNUSED, owner_of, owns, weights_of
from paring.layers.recipe import LayerEntry, child_path, note_skipped, recipe_of
from paring.layers.recurrent import RECURRENT, install_matrix, matrices_of
from paring.layers.watching import hooked
from paring.system.seeding import kept_generators

_Candidates = dict[str, nn.Module]
"""The layers that can have slots and have none yet, by name."""
_Holders = defaultdict[Tensor, list[nn.Module]]
"""The modules that own each parameter."""
_SUPPORTED = tuple(COMPRESSED_TYPES)


def uncompiled(model: nn.Module) -> nn.Module:
    """Return the module inside a `torch.compile` wrapper, or the model itself."""
    return getattr(model, "_orig_mod", model)


def weight_parameter_of(layer: nn.Module) -> nn.Parameter | None:
    """Return the weight's parameter, or None if there is none.

    For a weight that is computed, as under `weight_norm`, return the largest parameter that it comes from.
    """
    if isinstance(layer, CompressedMatrix):  # one weight matrix of a recurrent layer
        return layer.parameter
    if source_of(layer) is not None:  # a parametrization or a hook computes the weight
        return next(iter(originals_of(layer).values()), None)
    # If the layer is parametrized all the same, the parametrization covers a tensor other than the weight.
    return None if is_parametrized(layer) else layer._parameters.get(COMPRESSED_TYPES[plain_type(layer)].weight_name)


def _is_plain_linear(layer: Any) -> bool:
    """Return whether a subclass's own forward is nothing but `F.linear` with its weight and bias, as timm's is."""
    weight = layer._parameters.get("weight")
    if weight is None or isinstance(weight, UninitializedParameter) or len(signature_of(layer).parameters) != 1:
        return False
    calls: list[object] = []

    def note(func: Any, arguments: Any, result: Any) -> None:
        """Record an operator that returns a tensor, unless it is a cast that returns its input unchanged."""
        is_cast = function_name(func) in ("to", "type", "type_as", "float") and result is arguments[0]
        if isinstance(result, Tensor) and not is_cast:
            calls.append((func, [id(argument) for argument in arguments if argument is not None], id(result)))

    # Try both modes, and inputs with one, two and three leading axes. `Watcher` calls `note` after each torch function.
    for training, shape in product((False, True), ((2,), (2, 3), (2, 3, 4))):
        x = weight.new_zeros(*shape, layer.in_features)
        calls.clear()
        try:
            with in_mode(layer, training=training), kept_generators(), torch.no_grad(), Watcher(note):
                # A layer that has buffers is copied, since its forward might change them.
                output = type(layer).forward(copy_of(layer) if list(layer.buffers()) else layer, x)
        except (RuntimeError, TypeError, ValueError, AssertionError):  # it takes only some inputs, so it is not plain
            return False
        operands = [id(tensor) for tensor in (x, weight, layer.bias) if tensor is not None]
        # The layer is not plain if it does anything but call `F.linear` once on these tensors and return the result.
        if calls != [(F.linear, operands, id(output))]:
            return False
    return True


def _obstacle(layer: nn.Module, holders: _Holders) -> str | None:
    """Return why a layer of a supported type cannot have slots, or None."""
    if is_exempt(layer):  # it lies outside a language model's blocks
        return OUTSIDE
    weight = weight_parameter_of(layer)
    # A `TurnedLinear` is a linear layer that stores its weight transposed, as GPT-2's layers do.
    base = TurnedLinear if isinstance(layer, TurnedLinear) else plain_type(layer)
    # A subclass that overrides either of these methods may compute something different from torch's layer.
    overridden = any(getattr(type(layer), f, None) is not getattr(base, f, None) for f in ("forward", "_conv_forward"))
    if overridden and not (base is nn.Linear and _is_plain_linear(layer)):
        return f"{type(layer).__name__} has a forward of its own"
    if weight is None or isinstance(weight, UninitializedParameter):
        return "its weight is not one plain parameter"
    if isinstance(layer, TABLES) and layer.max_norm is not None:
        return "it renormalises its rows"
    for holder in holders[weight]:
        # Under `parametrize`, the layer's own list of parametrizations holds the weight. That is not sharing.
        if not isinstance(holder, _SUPPORTED) and holder is not source_of(layer):
            return f"it shares its weight with a {type(holder).__name__}"
    return None


def order_of_use(model: nn.Module, layers: _Candidates, example: Inputs) -> tuple[list[str], set[str]]:
    """Run `example`, and return the layers' names in the order of their first use, and the exposed layers' names.

    A layer is exposed if an operator takes its weight while the layer's own forward is not running.
    """
    owners = defaultdict(list)
    for name, layer in layers.items():
        owners[id(weight_parameter_of(layer))].append(name)
    used = []
    exposed: set[str] = set()
    running = None  # the name of the layer whose forward is running

    def enter(name: str, *_: object) -> None:
        nonlocal running
        running = name
        used.append(name)

    def leave(*_: object) -> None:
        nonlocal running
        running = None

    def note(func: Any, arguments: Any, result: Any) -> None:
        # A call that returns no tensor, such as reading a weight's shape, does not count as a use.
        if any(isinstance(leaf, Tensor) for leaf in tree_leaves(result)):
            for leaf in tree_leaves(arguments):
                names = owners.get(id(leaf), ())
                if running not in names:
                    exposed.update(names)
                    used.extend(names)

    with (
        hooked({layer: partial(enter, name) for name, layer in layers.items()}, before=True, prepend=True),
        hooked(dict.fromkeys(layers.values(), leave)),
        evaluating(model),
        Watcher(note),
    ):
        call(model, example)
    return list(dict.fromkeys(used)), exposed


def _exposed_in_trace(model: nn.Module, layers: _Candidates) -> set[str]:
    """Return the layers whose weights other code reads, as far as a trace shows it."""
    try:
        with in_mode(model, training=False):
            graph = trace(model)
    except UntraceableError:
        return set(layers)  # any of them might be read, and exposing a weight is always correct
    targets = {str(node.target) for node in graph.nodes if node.op == "get_attr"}
    return {name for name in layers if f"{name}.weight" in targets}


def _blank_layer(original: Any, plain: Any) -> Any:
    """Return an empty layer of the class that `_compressed_type` makes, for pickle to fill."""
    return object.__new__(_compressed_type(original, plain))


@cache
def _compressed_type(original: Any, plain: Any) -> type:
    """Return the class with slots for a layer of the class `original`, which is torch's `plain` or a subclass of it.

    For a user's subclass, a new class is made that keeps the subclass's methods. Pickle cannot find the new class by
    name, so it stores `original` and `plain` instead.
    """
    compressed = COMPRESSED_TYPES[plain]
    if original.__module__.startswith("torch."):
        return compressed

    def reduce(layer: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _blank_layer, (original, plain), layer.__getstate__()

    return type(original.__name__, (compressed, original), {"__reduce_ex__": reduce})


def install_layers(model: nn.Module, entries: dict[str, LayerEntry]) -> None:
    """Change the class of each layer in place, so that its parameters, hooks and references all stay."""
    as_linear_layers(model)  # transformers' `Conv1D` layers become subclasses of `nn.Linear`
    layers = []
    for name, entry in entries.items():
        path, _, attribute = name.rpartition(".")
        owner = model.get_submodule(path)
        # A recurrent layer's weight matrices are not modules, so a module is made for each.
        if name and isinstance(owner, RECURRENT) and attribute not in owner._modules:
            layer: nn.Module = install_matrix(owner, attribute)
        else:
            layer = model.get_submodule(name)
            layer.__class__ = _compressed_type(type_before_parametrizations(layer), plain_type(layer))  # type: ignore[arg-type]
            vars(layer).pop("weight", None)  # a hook such as `weight_norm` leaves its last result there
        assert isinstance(layer, CompressedLayer)
        layer.open_slots()
        layer.exposed = entry["exposed"]
        layers.append(layer)
    # Layers that share a weight are tied to the first of them. Embeddings are sorted last, so that an embedding is tied
    # to the linear layer that shares its weight, and not the other way round.
    first_holder: dict[Tensor, CompressedLayer] = {}
    for layer in sorted(layers, key=lambda layer: isinstance(layer, TABLES)):
        holder = first_holder.setdefault(layer.parameter, layer)
        if holder is not layer:
            layer.link("tied_to", holder)
    avoid_fused_encoders(model)  # torch's fused encoder kernels read raw weights, and would bypass the slots
    recipe_of(model)["layers"] = entries


def _note_other_weights(model: nn.Module, layers: list[nn.Module]) -> None:
    """Note as skipped every weight that belongs to none of `layers` and has no note yet, whatever module holds it."""
    covered = {weight for layer in layers for weight in (weight_parameter_of(layer), *originals_of(layer).values())}
    earlier_notes = list(recipe_of(model).get("skipped", []))
    for name, weight in weights_of(model).items():
        if weight not in covered and not any(owns(note["name"], name) for note in earlier_notes):
            path = owner_of(name)
            owner = model.get_submodule(path)
            # The note names the whole module if it holds no supported layer, and otherwise only the parameter.
            if path and not any(isinstance(module, _SUPPORTED) for module in owner.modules()):
                note_skipped(model, path, "all", f"{type(owner).__name__} is not a supported layer type")
            else:
                note_skipped(model, name, "all", f"it is a bare parameter of {type(owner).__name__}")


def _candidates(model: nn.Module) -> _Candidates:
    """Return the layers that can have slots. The other layers of supported types are noted as skipped."""
    holders: _Holders = defaultdict(list)
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            holders[parameter].append(module)
    layers: _Candidates = {}
    for name, module in model.named_modules():
        if isinstance(module, RECURRENT) and (is_parametrized(module) or module._forward_pre_hooks):
            note_skipped(model, name, "all", "its weights are not plain parameters")
        elif isinstance(module, RECURRENT):
            layers |= {child_path(name, key): matrix for key, matrix in matrices_of(module).items()}
        elif isinstance(module, _SUPPORTED):
            if reason := _obstacle(module, holders):
                note_skipped(model, name, "all", reason)
            else:
                layers[name] = module
    return layers


def _layer_entries(model: nn.Module, example: Inputs | None) -> dict[str, LayerEntry]:
    """Return the recipe's entry for each layer that is to have slots, and note all weights that are left out."""
    layers = _candidates(model)
    if example is None:
        order, exposed = list(layers), _exposed_in_trace(model, layers)
    else:
        order, exposed = order_of_use(model, layers, example)
    for name, module in model.named_modules():
        if isinstance(module, nn.MultiheadAttention):
            exposed |= {name, child_path(name, "out_proj")}  # torch's attention reads these weights directly
    for name, layer in layers.items():
        if isinstance(layer, CompressedMatrix):  # its recurrent layer reads it
            exposed.add(name)
        if name not in order:
            note_skipped(model, name, "all", UNUSED)
    _note_other_weights(model, [layers[name] for name in order])
    return {name: {"exposed": name in exposed} for name in order}


def make_compressible(model: nn.Module, example_input: Inputs | None = None) -> NamedLayers:
    """Give slots to every layer that can have them, and return those layers. Later calls only return them.

    With `example_input`, the layers come in the order in which they run, and unused ones are left out.
    """
    if "layers" not in recipe_of(model):
        if compressed_layers(model):
            raise ParingError("part of this model is compressed already; apply every method to the same module")
        as_linear_layers(model)
        install_layers(model, _layer_entries(model, example_input))
    layers = compressed_layers(model)
    return {name: layers[name] for name in recipe_of(model)["layers"]}
