"""The sensitivity scan of a language model, which reruns only the blocks from the damaged one on."""

import math
import time
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from paring.calibration.blockwise.window_scores import FinalStates, first_states, scores_in, through, window_sums
from paring.calibration.scans.probes import Probe
from paring.calibration.scans.scanner import Scanner
from paring.calibration.scans.tables import weights_hash
from paring.graph.blocks import Stack
from paring.graph.spool import Spool
from paring.graph.weights import turned
from paring.layers.compressed import Deployed
from paring.scoring.next_tokens import NextTokenScorer

_WORST = {"perplexity": math.exp(100), "loss": 100.0, "divergence": 100.0}


class BlockScanner(Scanner):
    @torch.no_grad()
    def __init__(
        self,
        stack: Stack,
        windows: Tensor,
        names: Collection[str],
        scratch: Path | None = None,
    ) -> None:
        began, self.task, self.weights_hash = time.perf_counter(), NextTokenScorer(), weights_hash(stack.model)
        self.stack, self.windows, self.scratch = stack, windows, scratch
        self.places = {name: index for index in range(len(stack)) for name in stack.layers(index) if name in names}
        self.names, self.ranked = list(self.places), []
        layers = {name: stack.model.get_submodule(name) for name in self.names}
        self.raw = {name: turned(layer, layer.get_parameter("weight")) for name, layer in layers.items()}
        self.inputs = self.labels = Spool(windows.split(1))
        self.first = first_states(stack, windows, scratch)
        self.position = 0
        self.states: Sequence[Tensor] = self.first
        self.reference = FinalStates(stack, through(stack, self.first, range(len(stack)), scratch))
        self.baseline = scores_in(*window_sums(windows, self.reference))
        self.setup_seconds = time.perf_counter() - began

    @torch.no_grad()
    def evaluate(self, plan: Mapping[str, Probe]) -> dict[str, float]:
        stack, start = self.stack, min(map(self.places.__getitem__, plan), default=0)
        if start < self.position:
            self.position, self.states = 0, self.first
        self.position, self.states = start, through(stack, self.states, range(self.position, start), self.scratch)
        states = self.states
        for index in range(start, len(stack)):
            block = stack.block(index, self.windows.shape[1])
            for name in (name for name in plan if self.places[name] == index):
                layer = block.inner.get_submodule(name.removeprefix(f"{stack.path}.{index}."))
                weight = turned(layer, layer.get_parameter("weight"))
                weight.copy_(plan[name].damage(own := weight.contiguous(), Deployed(own, None))[0])
            states = Spool((block(window).cpu() for window in states), self.scratch)
        scores = scores_in(*window_sums(self.windows, self.reference, FinalStates(stack, states))[1:])
        return {key: scores[key] if math.isfinite(scores[key]) else worst for key, worst in _WORST.items()}
