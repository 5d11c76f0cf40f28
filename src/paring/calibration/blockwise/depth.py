"""Removing whole blocks from a language model."""

from collections.abc import Collection, Sequence
from pathlib import Path

import torch
from torch import Tensor

from paring.calibration.blockwise.layer_fits import LayerStats
from paring.calibration.blockwise.tuning import token_weights
from paring.calibration.blockwise.window_scores import FinalStates, first_states, scores_in, through, window_sums
from paring.calibration.blockwise.wiring import watch, wiring_of
from paring.calibration.moments import Moments
from paring.graph.blocks import Block, Stack
from paring.graph.spool import Spool
from paring.graph.weights import turned

_DAMPING = 4.0  # for each input for each token


class SkippedBlocks:
    """Measures the divergence from the dense model when some blocks are left out."""

    def __init__(self, stack: Stack, windows: Tensor, scratch: Path | None) -> None:
        self.stack, self.windows, self.scratch = stack, windows, scratch
        self.inputs: list[Sequence[Tensor]] = [first_states(stack, windows, scratch)]
        for index in range(len(stack)):
            self.inputs.append(Spool(through(stack, self.inputs[-1], [index], scratch), scratch, in_memory=False))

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
    if [last := wiring.writers[-1] if wiring.writers else ""] not in wiring.groups:
        return {}
    layer, moments = block.inner.get_submodule(last), Moments()
    if ((weight := turned(layer, layer.get_parameter("weight"))) == 0).float().mean() > 0.01:
        return {}
    for seen in (watch(block, wiring, states) for states in inputs):
        target = output = seen.output
        assert target is not None and output is not None
        for other in removed:
            target = other(target)
        weights = token_weights(target).reshape(-1, 1)
        moments.add((seen.inputs[last] * weights)[None], ((target - output).flatten(0, -2) * weights)[None])
    stats = LayerStats.of(moments, 0.01, _DAMPING)
    return {last: weight + torch.cholesky_solve(moments.cross[0].T, stats.factor).T}
