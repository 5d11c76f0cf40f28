"""Finding conv and batch-norm pairs by data flow, folding them, and freezing or re-estimating statistics.

To fold a norm is to have the layer before it apply the norm's scale and shift. A "conv" in this file may also be a
linear layer; `WEIGHTED` has the classes of both. The model's recipe is its record of how it has been compressed.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import fx, nn
from torch.nn.modules.batchnorm import _BatchNorm

from paring.errors import ParingError, require_choice, warn
from paring.graph.calls import call, copy_of, evaluating, in_mode, probe, same_output
from paring.graph.inputs import Inputs
from paring.graph.loaders import model_inputs
from paring.graph.patching import temporarily
from paring.graph.traces import UntraceableError, module_of, sole_consumer, trace
from paring.graph.trees import first_tensor
from paring.graph.weights import WEIGHTED
from paring.layers.adoption import make_compressible, uncompiled
from paring.layers.compressed import CompressedLayer, layer_at
from paring.layers.norm import FoldedBatchNorm, is_foldable, is_frozen_norm
from paring.layers.recipe import FoldEntry, NormPairs, note_skipped, recipe_of, skipped_by
from paring.layers.watching import output_shapes


def _can_pair(layer: nn.Module | None, norm: nn.Module | None) -> bool:
    """Return whether `norm` is of a kind that can fold into `layer`, and has as many channels as the layer's output.

    Nothing folds into an `exposed` layer, which is one whose weight other code reads directly.
    """
    if not isinstance(layer, WEIGHTED) or not isinstance(layer, CompressedLayer) or layer.exposed or norm is None:
        return False
    if isinstance(layer, nn.Linear) and not isinstance(norm, nn.BatchNorm1d | FoldedBatchNorm):
        return False
    return is_foldable(norm) and len(norm.get_buffer("running_var")) == len(layer.raw_weight)


def pairs_in_graph(model: nn.Module, graph: fx.Graph) -> NormPairs:
    """Return {layer: norm} for each layer whose output goes only to that norm, which gets no other input.

    If either module is called several times, this must hold at every call.
    """
    nodes = graph.find_nodes(op="call_module")
    call_counts = Counter(node.target for node in nodes)
    links = []  # one (layer, norm) for each call in which the layer feeds only the norm
    for node in nodes:
        user = sole_consumer(node)
        if user is not None and _can_pair(module_of(model, node), module_of(model, user)):
            links.append((node.target, str(user.target)))
    return {conv: norm for conv, norm in links if links.count((conv, norm)) == call_counts[conv] == call_counts[norm]}


def _pairs_within(module: nn.Module, frozen: set[nn.Module]) -> NormPairs:
    """Return the pairs that hold in both training and evaluation.

    `frozen` are norms such as torchvision's `FrozenBatchNorm2d`. Each must stay one node, so they are not traced into.
    If `module` can be traced only in evaluation, that decides. If not even then, its children are searched instead.
    """
    by_mode = []  # the pairs in evaluation, and then those in training if that can be traced too
    with suppress(UntraceableError):
        for training in (False, True):
            with in_mode(module, training=training):
                by_mode.append(pairs_in_graph(module, trace(module, leaves=frozen)))
    if by_mode:
        return {conv: norm for conv, norm in by_mode[0].items() if all(pairs.get(conv) == norm for pairs in by_mode)}
    return {
        f"{prefix}.{conv}": f"{prefix}.{norm}"
        for prefix, child in module.named_children()
        for conv, norm in _pairs_within(child, frozen).items()
    }


def find_pairs(model: nn.Module, example: Inputs | None = None) -> NormPairs:
    """Return {layer: batch norm}. If the model cannot be traced, its traceable parts are searched.

    A norm can fold into a linear layer only if the layer's output is [batch, features]. `example` shows whether it is.
    """
    pairs = _pairs_within(model, set(filter(is_frozen_norm, model.modules())))
    name_of_linear = {
        model.get_submodule(name): name for name in pairs if isinstance(model.get_submodule(name), nn.Linear)
    }
    if name_of_linear and example is not None:
        for layer, shape in output_shapes(model, example, name_of_linear):
            if len(shape) != 2:
                pairs.pop(name_of_linear[layer], None)
    return pairs


def install_folds(model: nn.Module, entry: FoldEntry) -> None:
    """Fold each norm of `entry` into its layer, and note that in the recipe, the model's record of its compression."""
    for conv, name in entry["pairs"].items():
        layer_at(model, conv).link("norm", FoldedBatchNorm.take_over(model.get_submodule(name), exact=entry["exact"]))
    recipe_of(model)["fold"] = entry


def fold_bn(
    model: nn.Module,
    mode: str = "fast",
    *,
    pairs: Mapping[str, str] | None = None,
    example_input: Inputs | None = None,
) -> None:
    """Fold each batch norm into the conv or linear layer before it, in place; both go on training.

    In training, `mode="fast"` runs one conv and lets the norm normalise its output. "exact" takes the batch's
    statistics from a second, unquantized conv. `pairs` adds {conv: norm} names to those found. With `example_input`,
    folding is refused if it would change the model's output.
    """
    require_choice("fold mode", mode, ("fast", "exact"))
    model = uncompiled(model)
    recipe = recipe_of(model)
    if "fold" in recipe or "quant" in recipe:
        raise ParingError("call fold_bn once, and before quantize: the ranges depend on the folded weights")
    layers = make_compressible(model, example_input)  # lets each layer hold a norm, and returns the layers by name
    modules = dict(model.named_modules())
    for conv, norm in (pairs or {}).items():
        if not _can_pair(layers.get(conv), modules.get(norm)):
            raise ParingError(f"fold.pairs: {conv!r} and {norm!r} are not a conv and a batch norm of its width")
    all_pairs = {**find_pairs(model, example_input), **(pairs or {})}
    # Note each norm that stays unfolded. A frozen norm is no `_BatchNorm`, and is recognised by its buffer.
    for name, module in modules.items():
        if (isinstance(module, _BatchNorm) or "running_var" in module._buffers) and name not in all_pairs.values():
            reason = "it is not known to be the only consumer of a layer, over that layer's outputs"
            note_skipped(model, name, "fold", reason if is_foldable(module) else "this kind of norm cannot fold")
    unfolded = skipped_by(model, "fold")
    if unfolded and not all_pairs:
        message = f"none of the {len(unfolded)} norms was folded. For {unfolded[0]['name']}: {unfolded[0]['reason']}"
        warn(message, stacklevel=2)
    entry: FoldEntry = {"exact": mode == "exact", "pairs": all_pairs}
    if example_input is not None:
        trial = copy_of(model)
        install_folds(trial, entry)
        # `probe` runs a model in evaluation mode, and returns all of its outputs as one vector.
        if not same_output(probe(model, example_input), probe(trial, example_input)):
            raise ParingError("folding would change the model's output; check fold.pairs, or use fold=none")
    install_folds(model, entry)


def folded_norms(model: nn.Module) -> list[FoldedBatchNorm]:
    return [module for module in model.modules() if isinstance(module, FoldedBatchNorm)]


def freeze_bn(model: nn.Module, frozen: bool = True) -> None:
    """Train with the running statistics of the folded batch norms, and stop updating them."""
    if "fold" not in recipe_of(uncompiled(model)) and not folded_norms(model):
        raise ParingError("there is no folded batch norm to freeze; call fold_bn first")
    for norm in folded_norms(model):
        norm.freeze(frozen)


def unfreeze_bn(model: nn.Module) -> None:
    """Let the folded batch norms use and gather batch statistics again."""
    freeze_bn(model, frozen=False)


@torch.no_grad()
def reestimate_bn(model: nn.Module, batches: Iterable[Any]) -> None:
    """Replace the running statistics by their means over `batches`. Nothing else changes.

    Give it images augmented as in training: the weights were fitted to those statistics.
    """
    # A norm without `num_batches_tracked` keeps no running statistics, or has fixed ones.
    norms: list[Any] = [m for m in model.modules() if isinstance(m, _BatchNorm) and m.num_batches_tracked is not None]
    if not norms:
        return
    samples_so_far = 0
    with (
        evaluating(model),
        temporarily(norms, "training", True),
        temporarily(norms, "momentum", None),  # each batch sets it below, and this restores it afterwards
        temporarily(norms, "num_batches_tracked", torch.tensor(0)),  # these batches do not count as training
        temporarily([norm for norm in norms if isinstance(norm, FoldedBatchNorm)], "frozen", False),
    ):
        for inputs in model_inputs(model, batches):
            size = len(first_tensor(inputs))
            if size < 2:  # one sample has no variance
                continue
            samples_so_far += size
            for norm in norms:
                norm.momentum = size / samples_so_far  # this makes the running average a plain mean
            call(model, inputs)
    if not samples_so_far:
        raise ParingError("re-estimating batch norms needs a batch of at least two samples")
