"""Finding a model's residual blocks, and removing those whose removal changes its output least.

A removed block stays in the model, but only returns its input. Paring treats that as one more edit of the model's
structure, like a cut of channels. So `remove_channels` applies it, and the model's recipe, which is the record from
which a checkpoint rebuilds it, lists it under "channels".
"""

from collections.abc import Collection, Iterable, Sequence
from contextlib import ExitStack, suppress
from fnmatch import fnmatchcase
from functools import partial
from itertools import dropwhile
from typing import Any

import torch
from torch import Tensor, nn

from paring.algorithms.greedy import least_harmful
from paring.calibration.second_order import refit_towards
from paring.callbacks.base import CompressionCallback
from paring.callbacks.context import JUDGED_SAMPLES, first_batches
from paring.callbacks.order import Stage
from paring.errors import ParingError, name_some
from paring.graph.calls import call, copy_of, evaluating, probe
from paring.graph.channels.edits import Cuts, remove_channels, undone
from paring.graph.inputs import Inputs
from paring.graph.loaders import stored_inputs
from paring.graph.trees import finite_or_zero
from paring.layers.adoption import make_compressible, uncompiled
from paring.layers.compressed import compressed_layers
from paring.layers.folds import reestimate_bn
from paring.layers.macs import layer_macs
from paring.layers.recipe import recipe_of
from paring.methods.blocks import BlockOptions
from paring.records.summaries import Figures
from paring.system.progress import Progress

_WORST_DAMAGE = 1e30  # stands for an output that is no longer finite, and can still be added up and stored
_LEAST_CORRELATION = 0.2  # a module counts as residual only if its input and output correlate by more than this


def _bypass_edit(x: Tensor | None, output: Any) -> str | None:
    """Return the edit that bypasses a module, given its input `x` and its `output`, or None if these are not alike.

    The edit is "bypassed LENGTH", where LENGTH is that of the tuple that the module returns, or 0 for a plain tensor.
    """
    y, length = (output[0], len(output)) if isinstance(output, tuple) else (output, 0)
    if x is None or not isinstance(y, Tensor) or x.shape != y.shape or not x.is_floating_point():
        return None
    correlation = torch.stack([x.flatten(), y.flatten()]).float().corrcoef()[0, 1]
    return f"bypassed {length}" if correlation > _LEAST_CORRELATION else None


def residual_blocks(model: nn.Module, example: Inputs) -> dict[str, str]:
    """Return the edit that removes each residual block, by the block's name.

    A block is an item of a `Sequential` or a `ModuleList` that has several layers, runs once, and gives an output that
    resembles its input. Where blocks are nested, only the innermost count.
    """
    inputs: dict[str, Tensor | None] = {}
    edits_by_call: dict[str, list[str | None]] = {}  # for each module, the result of `_bypass_edit` at each call

    def record_input(name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        arguments = [*args, *kwargs.values()]
        x = arguments[0] if arguments else None
        inputs[name] = x.clone() if isinstance(x, Tensor) else None  # the block may work in place

    def record_edit(name: str, module: nn.Module, args: Any, output: Any) -> None:
        edits_by_call.setdefault(name, []).append(_bypass_edit(inputs.pop(name), output))

    layers = make_compressible(model)
    with ExitStack() as hooks, evaluating(model):
        for name, module in model.named_modules():
            if module is model:  # which has no parent
                continue
            parent = model.get_submodule(name.rpartition(".")[0])
            in_list = isinstance(parent, nn.Sequential | nn.ModuleList)
            inner_layers = [layer for layer in layers if layer.startswith(f"{name}.")]
            if in_list and len(inner_layers) > 1:
                hooks.enter_context(module.register_forward_pre_hook(partial(record_input, name), with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(partial(record_edit, name)))
        call(model, example)
    blocks = {name: edits[0] for name, edits in edits_by_call.items() if len(edits) == 1 and edits[0]}
    return {name: edit for name, edit in blocks.items() if not any(other.startswith(f"{name}.") for other in blocks)}


def _drop_from_recipe(model: nn.Module, blocks: Collection[str]) -> None:
    """Take the layers of the removed blocks out of the model's recipe, with the notes about them."""
    recipe = recipe_of(model)
    gone = tuple(f"{name}." for name in blocks)
    for entries in (recipe["layers"], recipe.get("masks", {})):
        for name in [name for name in entries if name.startswith(gone)]:
            del entries[name]
    for notes in (recipe.get("skipped", []), recipe.get("remarks", [])):
        notes[:] = [note for note in notes if not note["name"].startswith(gone)]


def _wanted_saving(macs: float | None, count: int | None) -> float:
    """Return the number of blocks, or the share of the MACs, that must go."""
    if count is not None and macs is None:
        if count < 1:
            raise ParingError(f"count={count} must be at least 1")
        return count
    if macs is not None and count is None:
        if not 0 < macs <= 1:
            raise ParingError(f"macs={macs} must be a share above 0, and at most 1")
        return 1 - macs
    raise ParingError("give either macs or count")


def prune_blocks(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    macs: float | None = None,
    count: int | None = None,
    exclude: Collection[str] = (),
    refit: bool = True,
    judged_samples: int = JUDGED_SAMPLES,
    progress: Progress | None = None,
) -> Figures:
    """Remove residual blocks in place, until the share `macs` of the MACs is left or `count` blocks have gone.

    A block goes first if its removal changes the output least, relative to the MACs that it saves. That is measured on
    the first `judged_samples` of `batches`. Returns the names of the removed blocks. Each comes with the relative
    squared error of the output just after its removal, before any refit. Create the optimizer after this call.
    """
    wanted = _wanted_saving(macs, count)
    model = uncompiled(model)
    if recipe_of(model).keys() & {"fold", "quant"}:
        raise ParingError("call prune_blocks before fold_bn and quantize")
    inputs = stored_inputs(model, batches)
    test_batches = list(first_batches(inputs, judged_samples))
    example = inputs[0]
    layers = make_compressible(model, example)
    edits = residual_blocks(model, example)
    excluded = []
    for glob in exclude:
        matches = [name for name in edits if fnmatchcase(name, glob)]
        if not matches:
            raise ParingError(f"shrink.exclude: {glob!r} matches no residual block. The blocks are: {name_some(edits)}")
        excluded += matches
    expected = torch.cat([probe(model, batch) for batch in test_batches])  # `probe` gives the outputs as one vector
    dense_energy = finite_or_zero(expected).square().sum()
    macs_by_layer, total_macs = layer_macs(model, example)

    def cuts_for(names: Collection[str]) -> Cuts:
        return {name: {edits[name]: []} for name in names}  # a bypass is a cut that lists no channels

    def damage(names: Collection[str], batches: Sequence[Inputs] = test_batches) -> float:
        """Return the relative squared error of the output without these blocks."""
        with undone(model, list(names)):  # which puts the blocks back afterwards
            remove_channels(model, cuts_for(names))
            outputs = torch.cat([probe(model, batch) for batch in batches])
        # `batches` may be only the first of `test_batches`, so only the start of `expected` is compared.
        reference = expected[: len(outputs)]
        # Where the dense output is not finite, as for a masked logit, there is no error to measure.
        errors = (outputs - reference)[reference.isfinite()]
        return float((errors.square().sum() / dense_energy).nan_to_num(nan=_WORST_DAMAGE, posinf=_WORST_DAMAGE))

    # With `count` as the goal each block saves 1, and otherwise it saves its share of the MACs.
    savings = {}
    for name in edits:
        if name in excluded:
            continue
        # Try the model without the block. If the parent uses more of the block than its output, the user's forward may
        # raise anything, and the block then stays.
        with suppress(Exception):
            damage([name], test_batches[:1])
            block_macs = sum(n for layer, n in macs_by_layer.items() if layer.startswith(f"{name}."))
            if count or block_macs:  # a block without MACs cannot help to reach the goal `macs`
                savings[name] = 1.0 if count else block_macs / total_macs
    if wanted > sum(savings.values()):
        most = f"{len(savings)} blocks" if count else f"{sum(savings.values()):.0%} of the MACs"
        raise ParingError(f"only {most} can go, in the residual blocks {name_some(savings) or '(none was found)'}")
    chosen = least_harmful(savings, damage, wanted)  # a greedy choice, whose savings add up to `wanted`
    dense = copy_of(model)
    remove_channels(model, cuts_for(chosen))
    recipe_of(model).setdefault("channels", []).append(cuts_for(chosen))
    _drop_from_recipe(model, chosen)
    if refit:
        # Only the layers after the first removed one get other inputs, so only they are refitted. `layers` still lists
        # all the layers in the order in which they ran.
        remaining = compressed_layers(model)
        from_first_gap = dropwhile(lambda name: name in remaining, layers)
        refit_towards(model, dense, list(from_first_gap), inputs, progress)
    else:
        reestimate_bn(model, inputs)
    return chosen


class BlockPruning(CompressionCallback[BlockOptions]):
    """Calls `prune_blocks` before training, and before any channels are removed."""

    stage = Stage.DEPTH  # its place in the order in which the methods act
    declared = BlockOptions  # the class of `self.options`

    def apply(self) -> None:  # called once, before training
        options = self.keywords("macs", "count", "exclude", "refit")
        context = self.context
        removed = prune_blocks(
            self.model, context.inputs, judged_samples=context.judged_samples, progress=context.progress, **options
        )
        # The plan is stored with the run's results, for its report.
        self.context.report("plan_blocks", {"unit": "divergence", "layers": removed})
