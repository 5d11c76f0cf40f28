"""Removing whole blocks from a language model."""

from collections.abc import Callable, Collection, Sequence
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
from paring.graph.blocks import Block, Stack, States, weight_of
from paring.graph.trees import NamedTensors

_SAMPLE_DAMPING = 4.0  # for each input for each token
_MOST_ZEROS = 0.01  # the share above which a weight counts as pruned


def divergence_without(stack: Stack, windows: Tensor, scratch: Path | None) -> Callable[[Collection[int]], float]:
    """Return a function that measures the divergence from the dense model when some blocks are left out."""
    inputs = states_between_blocks(stack, windows, range(len(stack)), scratch)

    def divergence(skipped: Collection[int]) -> float:
        later = [index for index in range(min(skipped), len(stack)) if index not in skipped]
        states = through(stack, inputs[min(skipped)], later, scratch)
        sums = window_sums(windows, FinalStates(stack, inputs[-1]), FinalStates(stack, states))
        return scores_in(*sums[1:])["divergence"]

    return divergence


def absorb(block: Block, removed: Sequence[Block], inputs: States) -> NamedTensors:
    """Return a weight for the block's last layer, with which it also adds what the `removed` blocks after it did.

    It is a least-squares fit, as in ReplaceMe (Shopkhoev et al., 2025). Zeros of an earlier pruning would be lost, and
    a block that normalises what it adds cannot be fitted so. Then nothing is returned.
    """
    wiring = wiring_of(block, inputs[0])
    if wiring.writers[-1:] not in wiring.groups:  # there is no writer, or the last one shares its input
        return {}
    last = wiring.writers[-1]
    weight = weight_of(block.inner, last)
    if (weight == 0).float().mean() > _MOST_ZEROS:
        return {}
    moments = Moments()
    for states in inputs:
        seen = watch(block, wiring, states)
        target = seen.output
        for other in removed:
            target = other(target)
        weights = token_weights(target).reshape(-1, 1)
        moments.add((seen.inputs[last] * weights)[None], ((target - seen.output).flatten(0, -2) * weights)[None])
    stats = LayerStats.of(moments, DAMPING, _SAMPLE_DAMPING, of_outputs=True)
    return {last: stats.corrected(weight)}
