"""Scoring language models block by block, with the logits of a few positions at a time."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from paring.graph.blocks import Block, Stack, States
from paring.graph.spool import Spool
from paring.records.summaries import Figures
from paring.scoring.next_tokens import NextTokenScorer

POSITIONS = 128  # the logits of this many positions are held at a time


def first_states(stack: Stack, windows: Tensor, scratch: Path | None) -> States:
    """Return the first block's input for each window."""
    return Spool(map(stack.first_states, windows.split(1)), scratch)


def outputs_of(block: Block, states: States, scratch: Path | None) -> States:
    """Return the block's output for each window's states."""
    return Spool((block(window).cpu() for window in states), scratch)


def through(stack: Stack, states: States, blocks: Iterable[int], scratch: Path | None) -> States:
    """Pass each window's states through the blocks that have these numbers, one block at a time."""
    for index in blocks:
        states = outputs_of(stack.block(index, states[0].shape[1]), states, scratch)
    return states


def states_between_blocks(stack: Stack, windows: Tensor, blocks: Iterable[int], scratch: Path | None) -> list[States]:
    """Return each block's inputs, and then the last one's outputs. All but the first block's lie on disk."""
    states = [first_states(stack, windows, scratch)]
    for index in blocks:
        states.append(Spool(through(stack, states[-1], [index], scratch), scratch, in_memory=False))
    return states


@dataclass
class FinalStates:
    """All that scoring needs of a model: its last block's output for each window, and its head."""

    stack: Stack
    states: States

    def logits(self, window: int, first: int = 0) -> Iterator[Tensor]:
        """Yield the logits of window number `window` in pieces, from position `first` to the last but one."""
        return map(self.stack.logits, self.states[window][:, first:-1].split(POSITIONS, 1))


def window_sums(windows: Tensor, *finals: FinalStates, first: int = 0) -> list[Tensor]:
    """Return the sums from which the models in `finals` are scored, each as a tensor of [windows, 3].

    The list starts with the `NextTokenScorer.statistics` of each model. Then follows, for each model after the first,
    its `NextTokenScorer.comparison` with the first. The positions before `first` are not scored.
    """
    scorer = NextTokenScorer()
    rows = []
    with ExitStack() as heads_on_device:
        for final in finals:
            heads_on_device.enter_context(final.stack.head_on_device())
        for index, window in enumerate(windows):
            targets = window[None, first + 1 :].split(POSITIONS, 1)
            parts = []
            for target, *logits in zip(targets, *(final.logits(index, first) for final in finals), strict=True):
                sums = [scorer.statistics(model_logits, target) for model_logits in logits]
                sums += [scorer.comparison(other, logits[0], target) for other in logits[1:]]
                parts.append(torch.stack([part.cpu().double() for part in sums]))
            rows.append(torch.stack(parts).sum(0).tolist())
    return list(torch.tensor(rows, dtype=torch.float64).unbind(1))


def scores_in(statistics: Tensor, comparison: Tensor | None = None) -> Figures:
    """Return the task's scores from the windows' sums, and with a `comparison` the agreement and the divergence."""
    scores = NextTokenScorer().scores(statistics.sum(0))
    if comparison is not None:
        same, divergence, count = comparison.sum(0).tolist()
        scores |= {"agreement": same / count, "divergence": max(divergence / count, 0.0)}
    return scores
