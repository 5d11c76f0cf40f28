"""Scoring language models block by block, with the logits of a few positions at a time.

A window is one sequence of tokens from the text. A `Stack` is a model seen as a row of transformer blocks, and `States`
are the hidden states of every window at one place between those blocks. The divergence of one model from another is the
KL divergence of their next-token probabilities.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from paring.graph.blocks import Stack, States
from paring.graph.spool import Spool
from paring.records.summaries import Figures
from paring.scoring.next_tokens import NextTokenScorer

POSITIONS_AT_ONCE = 128  # the logits of this many positions are held at a time


def states_between_blocks(stack: Stack, windows: Tensor, blocks: Iterable[int], scratch: Path | None) -> list[States]:
    """Return each block's inputs, and then the last one's outputs. All but the first lie on disk, in `scratch`."""
    states = [stack.first_states(windows, scratch)]
    for index in blocks:
        states.append(Spool(stack.block(index).outputs(states[-1]), scratch, in_memory=False))
    return states


@dataclass
class FinalStates:
    """Holds what scoring needs of a model: its last block's output for each of the `windows`, and its head."""

    stack: Stack
    windows: Tensor
    states: States
    first: int = 0
    """The positions before this one are not scored."""

    def logits(self, window: int) -> Iterator[Tensor]:
        """Yield the logits of window number `window` in pieces, from position `first` to the last but one."""
        return map(self.stack.logits, self.states[window][:, self.first : -1].split(POSITIONS_AT_ONCE, 1))

    def scores_of(self, states: States) -> Figures:
        """Return the task's scores if the last block gives these `states` instead, and the divergence that they add."""
        # The first item, which is not needed, has the statistics of the unchanged model.
        _, statistics, comparison = window_sums(self, replace(self, states=states))
        _, divergence, count = comparison.sum(0).tolist()
        return NextTokenScorer().scores(statistics.sum(0)) | {"divergence": max(divergence / count, 0.0)}


def window_sums(*models: FinalStates) -> list[Tensor]:
    """Return the sums over each window's tokens from which the `models` are scored, each as a tensor of [windows, 3].

    For the models a and b, the list is [statistics of a, statistics of b, comparison of b with a]. Any further model is
    compared with the first too, and all are scored on the first one's windows. The three columns are:

        statistics   the loss, the tokens that were predicted rightly, and the number of tokens
        comparison   the tokens on which the two models agree, the divergence, and the number of tokens
    """
    reference = models[0]
    scorer = NextTokenScorer()
    by_window = []
    with ExitStack() as heads_on_device:
        for model in models:
            heads_on_device.enter_context(model.stack.head_on_device())
        for index, window in enumerate(reference.windows):
            next_tokens = window[None, reference.first + 1 :]
            targets = next_tokens.split(POSITIONS_AT_ONCE, 1)
            pieces_by_model = [model.logits(index) for model in models]  # iterators, which keep step with `targets`
            by_piece = []
            for target in targets:
                logits = [next(pieces) for pieces in pieces_by_model]  # each model's logits for this piece
                statistics = [scorer.statistics(model_logits, target) for model_logits in logits]
                comparisons = [scorer.comparison(other, logits[0], target) for other in logits[1:]]
                by_piece.append(torch.stack([sums.cpu().double() for sums in statistics + comparisons]))
            window_total = torch.stack(by_piece).sum(0)  # [items of the result, 3], summed over the window's pieces
            by_window.append(window_total.tolist())
    table = torch.tensor(by_window, dtype=torch.float64)  # [windows, items of the result, 3]
    return list(table.unbind(1))  # a tensor of [windows, 3] for each item
