"""Compressing the blocks one after another. Each block's outcome goes to a file, so that a killed run can resume."""

from itertools import takewhile
from pathlib import Path

from torch import Tensor

from paring.calibration.blockwise.block_fit import BlockFit, assign
from paring.calibration.blockwise.depth import absorb
from paring.calibration.blockwise.outcomes import OUTSIDE, BlockOutcomes
from paring.calibration.blockwise.outside import compress_outside, with_weights
from paring.calibration.blockwise.work import Outcome
from paring.graph.spool import Spool
from paring.system.progress import Progress, counted


def walk(outcomes: BlockOutcomes, windows: Tensor, scratch: Path, progress: Progress) -> None:
    """Compress the layers outside the blocks, and then each block, unless its outcome is stored already.

    Only one block is on the device at a time, and only that block's inputs are held: `compressed` are its inputs in the
    model as compressed so far, and `dense` are its inputs in the dense model. Each is empty if the work does not need
    it. The model itself stays dense.
    """
    stack, work = outcomes.stack, outcomes.work
    dense = compressed = stack.first_states(windows, scratch) if work.needs_data else Spool(())

    if not outcomes.file(OUTSIDE).exists():
        outcomes.write(OUTSIDE, compress_outside(stack, work, dense, progress))
    outside = outcomes.read(OUTSIDE)
    if outside.results and compressed:
        with with_weights(stack, outside):
            compressed = stack.first_states(windows, scratch)
    del outside
    if not (work.pruning_fit.aimed or work.rounding_fit.aimed):
        dense = Spool(())

    remaining = [index for index in stack.numbers if index not in work.removed]
    for index in counted(remaining, "Compressing blocks", progress):
        block = stack.block(index)
        refitted = {}
        gap = list(takewhile(lambda later: later in work.removed, stack.numbers[index + 1 :]))
        if gap and work.refits_gaps:
            refitted = absorb(block, list(map(stack.block, gap)), dense or compressed)
            assign(block, refitted)
        if outcomes.file(index).exists():
            dense = block.outputs(dense)
        else:
            fit = BlockFit(block, compressed, dense)
            fit.run(work.within(stack.prefix(index)), index)
            outcomes.write(index, Outcome({**refitted, **fit.outcome.results}, fit.outcome.patterns))
            dense = fit.dense_outputs
            del fit
        # The weights are always read back from the file, so a resumed run goes on with the same values as a fresh one.
        assign(block, outcomes.read(index).results)
        compressed = block.outputs(compressed)
