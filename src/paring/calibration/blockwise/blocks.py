"""A language model's blocks, in the form in which `calibration.walk` compresses them one after the other.

The model itself stays dense. Each block's outcome goes to a file. That is its new weights, and for each pruned layer
its pattern of zeros, such as 2:4.

Throughout, `stack` is the model taken apart into blocks, and `work` is the plan of what to do to each layer. `windows`
are the calibration texts as [windows, tokens], and `States` has the hidden states of each window. `Spool(())` is an
empty sequence of states.

The walk calls a block's `compress` unless it `is_stored` from an earlier run, and then always calls `read_back`.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from torch import Tensor

from paring.calibration.blockwise.block_fit import BlockFit, assign
from paring.calibration.blockwise.depth import absorb
from paring.calibration.blockwise.outcomes import OUTSIDE, BlockOutcomes
from paring.calibration.blockwise.outside import compress_outside, with_weights
from paring.calibration.blockwise.work import Outcome
from paring.calibration.walk import WalkedBlock
from paring.graph.blocks import States
from paring.graph.spool import Spool
from paring.system.progress import Progress, counted


@dataclass
class _NextInputs:
    """The inputs of the block that comes next. Each is empty if the work does not need it."""

    dense: States
    """Its inputs in the dense model."""
    compressed: States
    """Its inputs in the model as compressed so far."""


@dataclass
class _Outside(WalkedBlock):
    """The layers outside the transformer blocks. They come first, since the embedding makes those blocks' inputs."""

    outcomes: BlockOutcomes
    inputs: _NextInputs
    windows: Tensor
    progress: Progress

    def is_stored(self) -> bool:
        return self.outcomes.file(OUTSIDE).exists()

    def compress(self) -> None:
        outcomes = self.outcomes
        outcomes.write(OUTSIDE, compress_outside(outcomes.stack, outcomes.work, self.inputs.dense, self.progress))

    def read_back(self) -> None:
        stack = self.outcomes.stack
        work = self.outcomes.work
        inputs = self.inputs
        outcome = self.outcomes.read(OUTSIDE)
        # A compressed embedding gives the first block other inputs, so those are computed again.
        if outcome.results and inputs.compressed:
            with with_weights(stack, outcome):
                inputs.compressed = stack.first_states(self.windows, inputs.compressed.folder)
        # Only an "aimed" fit, which fits each layer to its outputs in the dense model, needs the dense inputs any more.
        if not (work.pruning_fit.aimed or work.rounding_fit.aimed):
            inputs.dense = Spool(())


class _TransformerBlock(WalkedBlock):
    """A float32 copy of block number `index`. If the next blocks are removed, it is refitted to make up for them."""

    def __init__(self, outcomes: BlockOutcomes, inputs: _NextInputs, index: int) -> None:
        stack = outcomes.stack
        work = outcomes.work
        self.outcomes = outcomes
        self.inputs = inputs
        self.index = index
        self.block = stack.block(index)
        self.dense_outputs: States | None = None
        self.refitted = {}  # the new weight that makes up for the removed blocks, by its layer's name
        # The gap is the unbroken row of removed blocks that directly follows this one.
        gap = list(takewhile(lambda later: later in work.removed, stack.numbers[index + 1 :]))
        if gap and work.refits_gaps:
            # The fit uses the dense inputs if they are kept, and else the compressed ones.
            self.refitted = absorb(self.block, list(map(stack.block, gap)), inputs.dense or inputs.compressed)
            assign(self.block, self.refitted)

    def is_stored(self) -> bool:
        return self.outcomes.file(self.index).exists()

    def compress(self) -> None:
        outcomes = self.outcomes
        fit = BlockFit(self.block, self.inputs.compressed, self.inputs.dense)
        # `within` keeps the work on this block's layers, and names them relative to the block.
        fit.run(outcomes.work.within(outcomes.stack.prefix(self.index)), self.index)
        outcomes.write(self.index, Outcome(self.refitted | fit.outcome.results, fit.outcome.patterns))
        self.dense_outputs = fit.dense_outputs

    def read_back(self) -> None:
        inputs = self.inputs
        # This block's outputs become the next one's inputs. The dense outputs are known if `compress` has computed
        # them. If it has not run, the copy is not yet pruned or rounded, and computes them now. A refit for removed
        # blocks is already in it, so that its outputs stand for those of the last removed block.
        inputs.dense = self.dense_outputs or self.block.outputs(inputs.dense)
        assign(self.block, self.outcomes.read(self.index).results)
        inputs.compressed = self.block.outputs(inputs.compressed)


def blocks_of(outcomes: BlockOutcomes, windows: Tensor, scratch: Path, progress: Progress) -> Iterator[WalkedBlock]:
    """Yield the blocks in turn. Each is copied only when it is asked for, and only the next one's inputs are held.

    `outcomes` has the stack and the work, and stores each outcome. Large states spill to the folder `scratch`.
    """
    stack = outcomes.stack
    work = outcomes.work
    # This makes the first block's inputs, and records the blocks' other arguments, such as the mask. Neither is needed
    # if the work needs no data, since no block is then run.
    first = stack.first_states(windows, scratch) if work.needs_data else Spool(())
    inputs = _NextInputs(dense=first, compressed=first)
    del first  # so that these states are freed once the walk is past the first block
    yield _Outside(outcomes, inputs, windows, progress)
    remaining = [index for index in stack.numbers if index not in work.removed]
    for index in counted(remaining, "Compressing blocks", progress):
        yield _TransformerBlock(outcomes, inputs, index)
