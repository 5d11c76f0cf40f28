"""Removing whole blocks from a language model."""

from collections.abc import Collection, Sequence
from pathlib import Path

from torch import Tensor

from paring.calibration.blockwise.layer_fits import DAMPING, LayerStats
from paring.calibration.blockwise.tuning import token_weights
from paring.calibration.blockwise.window_scores import (
    FinalStates,
    scores_in,
    states_between_blocks,
    through,
    window_sums,
)
from paring.calibration.blockwise.wiring import watch, wiring_of
from paring.calibration.moments import Moments
from paring.graph.blocks import Block, Stack
from paring.graph.weights import turned

_SAMPLE_DAMPING = 4.0  # for each input for each token
_MOST_ZEROS = 0.01  # the share above which a weight counts as pruned


class SkippedBlocks:
    """Measures the divergence from the dense model when some blocks are left out."""

    def __init__(self, stack: Stack, windows: Tensor, scratch: Path | None) -> None:
        self.stack = stack
        self.windows = windows
        self.scratch = scratch
        self.inputs = states_between_blocks(stack, windows, range(len(stack)), scratch)

    def __call__(self, skipped: Collection[int]) -> float:
        later = [index for index in range(min(skipped), len(self.stack)) if index not in skipped]
        states = through(self.stack, self.inputs[min(skipped)], later, self.scratch)
        finals = (FinalStates(self.stack, side) for side in (self.inputs[-1], states))
        return scores_in(*window_sums(self.windows, *finals)[1:])["divergence"]


def absorb(block: Block, removed: Sequence[Block], inputs: Sequence[Tensor]) -> dict[str, Tensor]:
    """Return a weight for the block's last layer, with which it also adds what the `removed` blocks after it did.

    It is a least-squares fit, as in ReplaceMe (Shopkhoev et al., 2025). Zeros of an earlier pruning would be lost, and
    a block that normalises what it adds cannot be fitted so. Then nothing is returned.
    """
    wiring = wiring_of(block, inputs[0])
    if wiring.writers[-1:] not in wiring.groups:  # there is no writer, or the last one shares its input
        return {}
    last = wiring.writers[-1]
    layer = block.inner.get_submodule(last)
    weight = turned(layer, layer.get_parameter("weight"))
    if (weight == 0).float().mean() > _MOST_ZEROS:
        return {}
    moments = Moments()
    for states in inputs:
        seen = watch(block, wiring, states)
        assert seen.output is not None
        target = seen.output
        for other in removed:
            target = other(target)
        weights = token_weights(target).reshape(-1, 1)
        moments.add((seen.inputs[last] * weights)[None], ((target - seen.output).flatten(0, -2) * weights)[None])
    stats = LayerStats.of(moments, DAMPING, _SAMPLE_DAMPING)
    return {last: stats.corrected(weight, moments.cross[0])}
