"""Opens a language model's exported file and runs it, one transformer block at a time, so that it can be scored.

A window is a stretch of tokens from the text that is scored. Its logits are too many to keep, so it is reduced to a few
sums over its positions, such as the loss and the number of tokens predicted rightly. A `ScoredWindow` holds those sums.
"""

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from paring.calibration.blockwise.window_scores import FinalStates
from paring.graph.blocks import Stack
from paring.graph.calls import without_tf32
from paring.graph.trees import first_tensor
from paring.models.generation import greedy_answers
from paring.models.hugging_face import positions_in
from paring.records.summaries import Figures, LayerRow
from paring.scoring.next_tokens import ScoredWindow, scored_windows
from paring.system.files import PlainData
from paring.system.progress import counted
from paring.targets.artifact import Artifact, Split, Written


class LanguageArtifact(Artifact):
    """A language model's file. Running it on a split gives the last block's hidden states for each window.

    `model` has the file's weights, unpacked.
    """

    rows: list[LayerRow]
    """A row for each layer, for the table of layers in the run's summary. It is set if this process wrote the file."""
    start_token: int | None = None
    """The token that the runtime puts first in each window that it scores."""
    unscored_share = 0.0
    """The runtime scores only the positions after this share of a window."""

    def __init__(self, path: Path, model: Any, tokenizer: Any, device: torch.device) -> None:
        self.files = {"model": path}
        self.written = Written()  # what is known from writing the file, such as its sparsity
        self.kept = {}  # the outputs for each split that has been run
        self.model = model
        self.tokenizer = tokenizer
        self.device = device
        self.simulated: dict[str, Iterable[ScoredWindow]] = {}
        """For each split, each window's sums as PyTorch computes them from the file's weights."""
        self.answers: dict[str, str] = {}  # the model's continuation of each of a few prompts
        self.divergence_totals = torch.zeros(3, dtype=torch.float64)
        """Three totals over the windows scored so far: the divergence from the dense model in the runtime, that
        divergence as PyTorch computes it from the file's weights, and the number of positions."""

    @cached_property
    def stack(self) -> Stack:
        """The model, taken apart into its blocks and the rest. Reading this for the first time changes `model`."""
        return Stack(self.model, self.device)

    @cached_property
    def size(self) -> int:
        # The size is in bytes. Of a folder, only the weights count.
        files = self.path.glob("*.safetensors") if self.path.is_dir() else [self.path]
        return sum(file.stat().st_size for file in files)

    def size_figures(self) -> Figures:
        return {"bytes": self.size}

    def answer_sample_prompts(self) -> None:
        """Generate and keep the model's answers to a few prompts. Call this before `stack` takes the model apart."""
        self.answers = greedy_answers(self.model, self.tokenizer, positions_in(self.model.config))

    def sample_answers(self) -> dict[str, str]:
        return self.answers

    @torch.no_grad()
    def _outputs(self, split: Split) -> FinalStates:
        """Run every window of the split through all the blocks, and return the last block's hidden states."""
        windows = torch.cat([inputs["input_ids"] for inputs, _ in split.batches()])
        if self.start_token is not None:
            windows[:, 0] = self.start_token
        stack = self.stack
        with without_tf32():
            blocks = counted(stack.numbers, f"Scoring {self.path.name}", split.progress)  # shows a progress bar
            # `first_states` gives the first block's inputs.
            states = stack.through(stack.first_states(windows, split.scratch), blocks)
        # The last argument is the first position that is scored.
        return FinalStates(stack, windows, states, int(self.unscored_share * windows.shape[1]))

    def scored_files(self, statistics: Iterable[Tensor], comparisons: Iterable[Tensor]) -> list[Iterable[ScoredWindow]]:
        """Return the scored windows of this file, and then those of each other file that was scored with it.

        `statistics` has a tensor for each file, with a row of sums for each window. `comparisons` has the sums that
        compare each other file with this one, and so has one tensor fewer.
        """
        # A run on data that is already tokens may have no tokenizer. The model's configuration then gives the size.
        vocabulary_size = len(self.tokenizer) if self.tokenizer else self.model.config.vocab_size
        # The None is for this file, which is not compared with itself.
        pairs = zip(statistics, [None, *comparisons], strict=True)
        return [scored_windows(sums, comparison, vocabulary_size) for sums, comparison in pairs]

    def description(self, example: Any) -> PlainData:
        return {"inputs": {"input_ids": list(first_tensor(example).shape)}}

    def count_layers(self) -> dict[str, int]:
        return {}  # the file holds no graph whose operators could be counted
