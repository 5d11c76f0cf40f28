"""The sensitivity scan of a language model, which reruns only the blocks from the damaged one on."""

import math
import time
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from paring.calibration.blockwise.window_scores import (
    FinalStates,
    first_states,
    outputs_of,
    scores_in,
    through,
    window_sums,
)
from paring.calibration.scans.probes import Probe
from paring.calibration.scans.scanner import Scanner, finite_scores
from paring.calibration.scans.tables import weights_hash
from paring.graph.blocks import Stack, weight_of
from paring.graph.spool import Spool
from paring.layers.compressed import Deployed
from paring.scoring.next_tokens import NextTokenScorer

# These stand for scores that are not finite, which JSON cannot hold.
_WORST_SCORES = {"perplexity": math.exp(100), "loss": 100.0, "divergence": 100.0}


class BlockScanner(Scanner):
    """Evaluates a language model on `windows` of tokens, with some of the layers in `names` damaged."""

    @torch.no_grad()
    def __init__(self, stack: Stack, windows: Tensor, names: Collection[str], scratch: Path | None = None) -> None:
        began = time.perf_counter()
        self.task = NextTokenScorer()
        self.weights_hash = weights_hash(stack.model)
        self.stack = stack
        self.windows = windows
        self.scratch = scratch
        self.block_of = {name: index for index in range(len(stack)) for name in stack.layers(index) if name in names}
        self.names = list(self.block_of)
        self.score_digests = []
        self.raw = {name: weight_of(stack.model, name) for name in self.names}
        self.inputs = self.labels = Spool(windows.split(1))
        self.first = first_states(stack, windows, scratch)  # the inputs of the first block
        # `states` are the undamaged inputs of the block at `position`, from which the next evaluation goes on.
        self.position = 0
        self.states: Sequence[Tensor] = self.first
        self.reference = FinalStates(stack, through(stack, self.first, range(len(stack)), scratch))
        self.baseline = scores_in(*window_sums(windows, self.reference))
        self.setup_seconds = time.perf_counter() - began

    @torch.no_grad()
    def evaluate(self, plan: Mapping[str, Probe]) -> dict[str, float]:
        stack = self.stack
        start = min((self.block_of[name] for name in plan), default=0)
        if start < self.position:
            self.position = 0
            self.states = self.first
        self.states = states = through(stack, self.states, range(self.position, start), self.scratch)
        self.position = start
        for index in range(start, len(stack)):
            # This is a copy of the block, so the damage need not be undone.
            block = stack.block(index, self.windows.shape[1])
            for name, probe in plan.items():
                if self.block_of[name] == index:
                    weight = weight_of(block.inner, name.removeprefix(stack.prefix(index)))
                    intact = weight.contiguous()
                    damaged, _ = probe.damage(intact, Deployed(intact, None))
                    weight.copy_(damaged)
            states = outputs_of(block, states, self.scratch)
        _, statistics, comparison = window_sums(self.windows, self.reference, FinalStates(stack, states))
        return finite_scores(scores_in(statistics, comparison), _WORST_SCORES)
