"""Scoring language models block by block, with the logits of a few positions at a time."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from paring.graph.blocks import Stack
from paring.graph.spool import Spool
from paring.scoring.next_tokens import NextTokenScorer

POSITIONS = 128


def first_states(stack: Stack, windows: Tensor, scratch: Path | None) -> Spool[Tensor]:
    return Spool(map(stack.first_states, windows.split(1)), scratch)


def through(stack: Stack, states: Sequence[Tensor], blocks: Iterable[int], scratch: Path | None) -> Sequence[Tensor]:
    for index in blocks:
        block = stack.block(index, states[0].shape[1])
        states = Spool((block(window).cpu() for window in states), scratch)
    return states


@dataclass
class FinalStates:
    """All that scoring needs of a model: its last block's output for each window, and its head."""

    stack: Stack
    states: Sequence[Tensor]

    def logits(self, window: int, first: int = 0) -> Iterator[Tensor]:
        """Yield the logits of the positions from `first` on that have a next token."""
        return map(self.stack.logits, self.states[window][:, first:-1].split(POSITIONS, 1))


def window_sums(windows: Tensor, *finals: FinalStates, first: int = 0) -> list[Tensor]:
    """Return the task's statistics [windows, 3] for each final, and then the second's comparison with the first."""
    task, rows = NextTokenScorer(), []
    with ExitStack() as placed:
        for stack in {id(final.stack): final.stack for final in finals}.values():
            placed.enter_context(stack.head_on_device())
        for index, window in enumerate(windows):
            parts, targets = [], window[None, first + 1 :].split(POSITIONS, 1)
            for target, *logits in zip(targets, *(final.logits(index, first) for final in finals), strict=True):
                sums = [task.statistics(side, target) for side in logits]
                sums += [task.comparison(other, logits[0], target) for other in logits[1:]]
                parts.append(torch.stack([part.cpu().double() for part in sums]))
            rows.append(torch.stack(parts).sum(0).tolist())
    return list(torch.tensor(rows, dtype=torch.float64).unbind(1))


def scores_in(statistics: Tensor, comparison: Tensor | None = None) -> dict[str, float]:
    scores = NextTokenScorer().scores(statistics.sum(0))
    if comparison is not None:
        same, divergence, count = comparison.sum(0).tolist()
        scores |= {"agreement": same / count, "divergence": max(divergence / count, 0.0)}
    return scores
