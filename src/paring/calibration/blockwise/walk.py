"""Going through the blocks. Each one's outcome goes to a file, from which a run that was killed goes on."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path

import torch
from torch import Tensor

from paring.calibration.blockwise.block_fit import BlockFit, Outcome, Result, Work, assign, weight_in
from paring.calibration.blockwise.depth import absorb
from paring.calibration.blockwise.layer_fits import LayerStats
from paring.calibration.blockwise.outcomes import OUTSIDE, outcome_file, read_outcome, write_outcome
from paring.calibration.blockwise.window_scores import first_states, through
from paring.calibration.moments import Moments
from paring.errors import ParingError, name_some
from paring.formats.coded import Coded
from paring.graph.blocks import Reached, Stack
from paring.graph.spool import Spool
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
    stats = LayerStats.of(moments, 0.01, 1.0)
    if stack.is_tied:
        stats.hessian.diagonal().add_(_AS_EMBEDDING * stats.hessian.diagonal().mean())
    return stats


def _outside(stack: Stack, work: Work, states: Sequence[Tensor], scratch: Path, progress: Progress) -> Outcome:
    """Compress the layers outside the blocks by their weights alone, but a head of few bits by its dense inputs."""
    found, head = Outcome(), stack.ends[0 if stack.is_tied else 1]
    for name in (name for name in {**work.prunings, **work.roundings} if not name.startswith(f"{stack.path}.")):
        layer, stats = stack.model.get_submodule(name), None
        if name == head and states and name in work.roundings and work.roundings[name].form.bits < 8:
            blocks = counted(range(len(stack)), "Calibrating the head", progress)
            stats = _head_stats(stack, through(stack, states, blocks, scratch))
        weight = turned(layer, layer.weight).detach()
        rows = len(weight) if name in work.prunings else max(_VALUES_AT_ONCE // weight.shape[1], 1)
        pieces: list[Result] = [work.alone(name, part, stats) for part in weight.split(rows)]
        found.results[name] = pieces[0] if len(pieces) == 1 else Coded.joined(pieces)  # type: ignore[arg-type]
        found.patterns |= {name: work.prunings[name].pattern} if name in work.prunings else {}
    return found


@contextmanager
def _with_weights(stack: Stack, outcome: Outcome) -> Iterator[None]:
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
    """The layers outside the blocks are pruned without their inputs, which would make any method a magnitude's."""
    outside = {name: own for name, own in work.prunings.items() if not name.startswith(f"{stack.path}.")}
    if needing := [name for name, own in outside.items() if own.solver or own.score]:
        raise ParingError(
            f"this pruning needs each layer's inputs, which are not collected outside the blocks, as for "
            f"{name_some(needing)}. List that in prune.exclude, or prune by magnitude"
        )


def walk(stack: Stack, work: Work, windows: Tensor, folder: Path, scratch: Path, progress: Progress) -> None:
    """Only one block is on the device, and only its inputs are held. The model itself stays dense."""
    _require_no_inputs_outside(stack, work)
    dense: Sequence[Tensor] = first_states(stack, windows if work.needs_data else windows[:1], scratch)
    ours = dense = dense if work.needs_data else ()
    if not outcome_file(folder, OUTSIDE).exists():
        write_outcome(outcome_file(folder, OUTSIDE), _outside(stack, work, dense, scratch, progress), stack.dtype)
    if (outside := read_outcome(folder, OUTSIDE, work, stack.dtype)).results and ours:
        with _with_weights(stack, outside):
            ours = first_states(stack, windows, scratch)
    del outside
    dense = dense if work.is_aimed else ()
    for index in counted(
        [index for index in range(len(stack)) if index not in work.removed], "Compressing blocks", progress
    ):
        block, own = stack.block(index, windows.shape[1]), work.within(f"{stack.path}.{index}.")
        gap = [
            stack.block(i, windows.shape[1]) for i in takewhile(work.removed.__contains__, range(index + 1, len(stack)))
        ]
        assign(block, refitted := absorb(block, gap, dense or ours) if gap and work.refits_gaps else {})
        if outcome_file(folder, index).exists():
            dense = Spool((block(states).cpu() for states in dense), scratch)
        else:
            fit = BlockFit(block, ours, dense, scratch)
            try:
                fit.by_callback(own, "prune", index)
                fit.prune(own)
                fit.by_callback(own, "quant", index)
                fit.round(own)
            except torch.linalg.LinAlgError as error:  # type: ignore[attr-defined]
                raise ParingError(f"block {index} cannot be solved; raise the damping. {error}") from error
            write_outcome(
                outcome_file(folder, index), Outcome({**refitted, **fit.results}, fit.outcome.patterns), stack.dtype
            )
            dense = fit.dense_outputs
            del fit
        assign(block, read_outcome(folder, index, own, stack.dtype).results)
        ours = Spool((block(states).cpu() for states in ours), scratch)
