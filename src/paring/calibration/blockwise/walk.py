"""Going through the blocks. Each one's outcome goes to a file, from which a run that was killed goes on."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path

import torch
from torch import Tensor

from paring.calibration.blockwise.block_fit import BlockFit, Outcome, Work, assign, weight_in
from paring.calibration.blockwise.depth import absorb
from paring.calibration.blockwise.layer_fits import DAMPING, LayerStats
from paring.calibration.blockwise.outcomes import OUTSIDE, outcome_file, read_outcome, write_outcome
from paring.calibration.blockwise.window_scores import first_states, outputs_of, through
from paring.calibration.moments import Moments
from paring.errors import ParingError, name_some
from paring.formats.coded import Coded
from paring.graph.blocks import Block, Reached, Stack
from paring.graph.weights import turned
from paring.system.progress import Progress, counted

_VALUES_AT_ONCE = 1 << 23  # of an embedding or a head
_AS_EMBEDDING = 0.1  # the share of a tied head's Hessian that stands for its use as the embedding


def _head_stats(stack: Stack, states: Sequence[Tensor]) -> LayerStats:
    """Return the stats of the head's input, from the last block's outputs."""

    def stop(_: object, inputs: tuple[Tensor]) -> None:
        raise Reached(inputs[0])

    moments = Moments()
    with stack.model.get_output_embeddings().register_forward_pre_hook(stop):
        for window in states:
            try:
                stack.logits(window)
            except Reached as reached:
                moments.add(reached.args[0])
    stats = LayerStats.of(moments, DAMPING, sample_damping=1.0)
    if stack.is_tied:
        stats.hessian.diagonal().add_(_AS_EMBEDDING * stats.hessian.diagonal().mean())
    return stats


def _outside(stack: Stack, work: Work, states: Sequence[Tensor], scratch: Path, progress: Progress) -> Outcome:
    """Compress the layers outside the blocks by their weights alone, but a head of few bits by its dense inputs."""
    found = Outcome()
    head = stack.ends[0 if stack.is_tied else 1]
    for name in {**work.prunings, **work.roundings}:
        if name.startswith(f"{stack.path}."):
            continue
        stats = None
        if name == head and states and name in work.roundings and work.roundings[name].form.bits < 8:
            blocks = counted(range(len(stack)), "Calibrating the head", progress)
            stats = _head_stats(stack, through(stack, states, blocks, scratch))
        layer = stack.model.get_submodule(name)
        weight = turned(layer, layer.weight).detach()
        if name in work.prunings:  # a mask is chosen over the whole weight
            found.patterns[name] = work.prunings[name].pattern
            rows = len(weight)
        else:
            rows = max(_VALUES_AT_ONCE // weight.shape[1], 1)
        pieces = [work.alone(name, part, stats) for part in weight.split(rows)]
        found.results[name] = pieces[0] if len(pieces) == 1 else Coded.joined(pieces)  # type: ignore[arg-type]
    return found


@contextmanager
def _with_weights(stack: Stack, outcome: Outcome) -> Iterator[None]:
    """Give the model the outcome's weights for a while."""
    layers = {name: stack.model.get_submodule(name) for name in outcome.results}
    dense = {name: layer.weight.data for name, layer in layers.items()}
    try:
        for name, layer in layers.items():
            layer.weight.data = turned(layer, weight_in(outcome.results[name])).float()
        yield
    finally:
        for name, layer in layers.items():
            layer.weight.data = dense[name]


def _require_no_inputs_outside(stack: Stack, work: Work) -> None:
    """Refuse a pruning that needs the inputs of a layer outside the blocks.

    Those layers are pruned without their inputs, which would make any method a magnitude's.
    """
    outside = {name: own for name, own in work.prunings.items() if not name.startswith(f"{stack.path}.")}
    if needing := [name for name, own in outside.items() if own.solver or own.score]:
        raise ParingError(
            f"this pruning needs each layer's inputs, which are not collected outside the blocks, as for "
            f"{name_some(needing)}. List that in prune.exclude, or prune by magnitude"
        )


def _fitted(
    block: Block, index: int, work: Work, ours: Sequence[Tensor], dense: Sequence[Tensor], scratch: Path
) -> BlockFit:
    """Prune the block, and then round it."""
    fit = BlockFit(block, ours, dense, scratch)
    try:
        fit.by_callback(work, "prune", index)
        fit.prune(work)
        fit.by_callback(work, "quant", index)
        fit.round(work)
    except torch.linalg.LinAlgError as error:  # type: ignore[attr-defined]
        raise ParingError(f"block {index} cannot be solved; raise the damping. {error}") from error
    return fit


def walk(stack: Stack, work: Work, windows: Tensor, folder: Path, scratch: Path, progress: Progress) -> None:
    """Compress the layers outside the blocks, and then each block, unless its outcome is in `folder` already.

    Only one block is on the device, and only its inputs are held: `ours` in the model as compressed so far, and
    `dense` in the dense one. Each is empty if the work does not need it. The model itself stays dense.
    """
    _require_no_inputs_outside(stack, work)
    dense: Sequence[Tensor] = ()
    if work.needs_data:
        dense = first_states(stack, windows, scratch)
    else:
        stack.first_states(windows[:1])  # from which the stack learns its blocks' arguments
    ours = dense

    file = outcome_file(folder, OUTSIDE)
    if not file.exists():
        write_outcome(file, _outside(stack, work, dense, scratch, progress), stack.dtype)
    outside = read_outcome(folder, OUTSIDE, work, stack.dtype)
    if outside.results and ours:
        with _with_weights(stack, outside):
            ours = first_states(stack, windows, scratch)
    del outside
    if not work.is_aimed:
        dense = ()

    length = windows.shape[1]
    remaining = [index for index in range(len(stack)) if index not in work.removed]
    for index in counted(remaining, "Compressing blocks", progress):
        block = stack.block(index, length)
        own = work.within(f"{stack.path}.{index}.")
        refitted = {}
        if work.refits_gaps and index + 1 in work.removed:
            gap = takewhile(lambda later: later in work.removed, range(index + 1, len(stack)))
            refitted = absorb(block, [stack.block(later, length) for later in gap], dense or ours)
            assign(block, refitted)
        file = outcome_file(folder, index)
        if file.exists():
            dense = outputs_of(block, dense, scratch)
        else:
            fit = _fitted(block, index, own, ours, dense, scratch)
            write_outcome(file, Outcome({**refitted, **fit.results}, fit.outcome.patterns), stack.dtype)
            dense = fit.dense_outputs
            del fit
        assign(block, read_outcome(folder, index, own, stack.dtype).results)
        ours = outputs_of(block, ours, scratch)
