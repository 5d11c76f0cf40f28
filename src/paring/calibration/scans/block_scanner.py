"""The sensitivity scan of a language model, which reruns only the blocks from the damaged one on.

A scan damages one layer at a time and scores the model. A `Probe` is one way to do that, by pruning or by rounding.
`Deployed` holds a layer's weight and bias as evaluation computes with them.
"""

import math
import time
from collections.abc import Collection, Mapping
from functools import lru_cache
from pathlib import Path

import torch
from torch import Tensor

from paring.calibration.blockwise.window_scores import FinalStates
from paring.calibration.blockwise.work import under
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
    """Evaluates a language model on `windows` of tokens, with some of the layers in `names` pruned or rounded.

    `stack` is the model, taken apart into its blocks. "States" are the hidden states between blocks, for each window.
    """

    @torch.no_grad()
    def __init__(self, stack: Stack, windows: Tensor, names: Collection[str], scratch: Path | None) -> None:
        """Set the attributes that the inherited `scan` reads. The base constructor would copy the whole model."""
        began = time.perf_counter()
        self.task = NextTokenScorer()
        self.weights_hash = weights_hash(stack.model)
        self.stack = stack
        self.names = [name for name in stack.layers if name in names]
        self.score_digests = []  # weights are ranked by magnitude here, so there are no scores to hash
        self.raw = {name: weight_of(stack.model, name) for name in self.names}  # the undamaged weights
        # A text is its own label. A `Spool` is a list that moves to disk when it grows large.
        self.inputs = self.labels = Spool(windows.split(1))
        first_states = stack.first_states(windows, scratch)
        # A scan evaluates one block's layers many times before it goes on, so that block's undamaged inputs are kept.
        self.inputs_of_block = lru_cache(maxsize=1)(lambda index: stack.through(first_states, range(index)))
        self.reference = FinalStates(stack, windows, stack.through(first_states, stack.numbers))
        self.baseline = self.reference.scores_of(self.reference.states)  # the undamaged model's scores
        self.setup_seconds = time.perf_counter() - began

    @torch.no_grad()
    def evaluate(self, plan: Mapping[str, Probe]) -> dict[str, float]:
        """Return the model's scores, with each layer in `plan` damaged by its probe."""
        stack = self.stack
        # Start at the first block with a damaged layer. `under` gives the part of the plan that lies in a block.
        start = min((index for index in stack.numbers if under(stack.prefix(index), plan)), default=0)
        states = self.inputs_of_block(start)
        for index in stack.numbers[start:]:
            # This is a copy of the block, so the damage need not be undone.
            block = stack.block(index)
            for name, probe in under(stack.prefix(index), plan).items():
                weight = weight_of(block.inner, name)
                intact = weight.contiguous()
                # `damage` ranks the weights by `raw`, and returns a pruned or rounded copy of the weight and bias in
                # `folded`. The two differ only by a folded batch norm, and these layers have none.
                damaged, _ = probe.damage(raw=intact, folded=Deployed(intact, bias=None))
                weight.copy_(damaged)
            states = block.outputs(states)
        return finite_scores(self.reference.scores_of(states), _WORST_SCORES)
