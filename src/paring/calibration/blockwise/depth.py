"""Removing whole transformer blocks from a language model: measuring the loss, and making up for it.

`stack` is the model taken apart into its blocks, and `windows` are the calibration texts as [windows, tokens]. `States`
has each window's hidden states. The divergence is the KL divergence of the next-token probabilities.
"""

from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from torch import Tensor, nn

from paring.calibration.blockwise.layer_fits import LayerStats
from paring.calibration.blockwise.tuning import token_weights
from paring.calibration.blockwise.window_scores import FinalStates, states_between_blocks
from paring.calibration.blockwise.wiring import watch, wiring_of
from paring.calibration.moments import Moments
from paring.graph.blocks import Block, Stack, States, weight_of
from paring.graph.trees import NamedTensors

_SAMPLE_DAMPING = 4.0  # this times inputs / tokens is added to a fit's damping, so a fit on few tokens is damped more
_MOST_ZEROS = 0.01  # a weight with a larger share of zeros counts as pruned


def divergence_without(stack: Stack, windows: Tensor, scratch: Path | None) -> Callable[[Collection[int]], float]:
    """Return a function that measures the divergence from the dense model when some blocks are left out."""
    # `inputs[i]` are the hidden states that enter block i, and the last item has those that leave the last block.
    inputs = states_between_blocks(stack, windows, stack.numbers, scratch)
    dense_model = FinalStates(stack, windows, inputs[-1])

    def divergence(skipped: Collection[int]) -> float:
        first = min(skipped)  # the blocks before this one need not run again
        later = [index for index in stack.numbers[first:] if index not in skipped]
        return dense_model.scores_of(stack.through(inputs[first], later))["divergence"]

    return divergence


def absorb(block: Block, removed: Sequence[Block], inputs: States) -> NamedTensors:
    """Return a new weight for the block's last layer, by its name, that makes up for the `removed` blocks after it.

    The weight is a least-squares fit, as in ReplaceMe (Shopkhoev et al., 2025). The dict is empty if the layer was
    pruned earlier, since the fit would lose its zeros. It is also empty if the block normalises what it adds to the
    residual stream, since such a block cannot be fitted in this way.
    """
    wiring = wiring_of(block, inputs[0])
    # The writers are the layers whose outputs are added to the residual stream, and each group lists the layers that
    # share one input.
    if not wiring.writers:
        return {}
    last = wiring.writers[-1]
    if [last] not in wiring.groups:  # it shares its input with another layer
        return {}
    weight = weight_of(block.inner, last)
    if (weight == 0).float().mean() > _MOST_ZEROS:
        return {}
    moments = Moments()
    for states in inputs:
        recorded = watch(block, wiring, states)  # runs the block, and records its layers' inputs and its output
        target = nn.Sequential(*removed)(recorded.output)
        emphasis = token_weights(target).reshape(-1, 1)  # a token's error counts relative to that token's size
        # The fit predicts, from the last layer's inputs, what the removed blocks would have added.
        missing = (target - recorded.output).flatten(0, -2)
        moments.add((recorded.inputs[last] * emphasis)[None], (missing * emphasis)[None])
    stats = LayerStats.of(moments, _SAMPLE_DAMPING, is_output_error=True)
    return {last: stats.corrected(weight)}  # the weight plus the least-squares fit of `missing`
