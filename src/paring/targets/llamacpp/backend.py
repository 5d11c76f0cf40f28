"""Writing a GGUF file, and checking, scoring and timing it in llama.cpp beside the dense model's 16-bit file.

The "dense" model is the uncompressed one. A "window" is one of the equal stretches of tokens into which the text is
cut. "Divergence" is the KL divergence of a model's next-token probabilities from the dense model's.

`write_dense` runs first. It sets `self.language`, with the tokenizer and the windows, and `self.stack`, which is the
dense model taken apart into its transformer blocks. The base class `GgufTypes` chooses each tensor's number format.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from paring.calibration.blockwise.window_scores import FinalStates
from paring.calibration.scans.tables import weights_hash
from paring.errors import HopelessError, ParingError
from paring.graph.blocks import is_exempt
from paring.graph.inputs import Inputs
from paring.models.language_models import as_language_model
from paring.reports.terminal import say
from paring.scoring.next_tokens import ScoredWindow
from paring.system.digests import cache_key
from paring.system.manifest import Manifest
from paring.system.progress import Progress
from paring.targets.artifact import Split
from paring.targets.graphs import Graphs
from paring.targets.llamacpp.architectures import architecture_of, context_length, fold_query_scale
from paring.targets.llamacpp.checks import require_same_tokens
from paring.targets.llamacpp.gguf_file import GgufWriter, read_model
from paring.targets.llamacpp.programs import HOW_TO_GET, LlamaCpp
from paring.targets.llamacpp.types import GgufTypes
from paring.targets.llamacpp.vocabulary import Vocabulary
from paring.targets.timing import Timing
from paring.targets.weights.artifact import LanguageArtifact

_CONVERSION_ERROR = 0.005  # the most divergence that storing the dense model in 16 bits may cause


class LlamaCppBackend(GgufTypes):
    """Scores a file with llama.cpp's programs, or by its dequantized weights where they are not installed."""

    writer_class = GgufWriter
    prunes_outside_blocks = False  # the embedding and the head are not pruned

    @cached_property
    def programs(self) -> LlamaCpp | None:
        return LlamaCpp.found(torch.get_num_threads())

    @property
    def runs_in(self) -> str:
        return self.target.title if self.programs else "transformers"

    def limitation(self) -> str | None:
        if self.programs:
            return None
        return f"llama.cpp is not here, so the file's dequantized weights will be scored, and not timed. {HOW_TO_GET}"

    def load(self, path: Path, *, trusted: bool = False) -> nn.Module:
        """Return the file as a model of transformers. `trusted` is ignored, since a GGUF file brings no code."""
        return as_language_model(read_model(path), marks_never_packed=False)  # it is only scored, and never stored

    def prepare(self, model: Any) -> None:
        """Adapt a Gemma's queries to how llama.cpp scales attention, and let the embedding and head be compressed."""
        fold_query_scale(model)
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        embedding.is_exempt = False
        head.is_exempt = head.weight is embedding.weight  # a tied head is compressed with the embedding
        # The only other exempt layer is a table of positions, which always stays in float. So none is worth a note.
        for layer in filter(is_exempt, model.modules()):
            vars(layer)["exemption_needs_no_note"] = True

    def artifact_of(self, path: Path, model: nn.Module, tokenizer: Any) -> LanguageArtifact:
        """Return the model's artifact, set up to be scored in the way that llama-perplexity scores."""
        artifact = super().artifact_of(path, model, tokenizer)
        artifact.start_token = Vocabulary(tokenizer).start
        artifact.unscored_share = 0.5  # llama-perplexity scores only the second half of a window
        return artifact

    @torch.no_grad()
    def write_dense(self, graphs: Graphs, cache: Path, identity: Callable[[], object]) -> LanguageArtifact:
        """Write the 16-bit file, and refuse before any work if llama.cpp does not compute what the model does."""
        config: Any = graphs["model"].model.config
        architecture_of(config)  # called only to refuse a model that llama.cpp cannot run
        dense = super().write_dense(graphs, cache, identity)
        language = self.language
        window = language.windows["val"][-1:]  # one stretch of the validation text, as [1, tokens]
        longest = context_length(config)
        if window.shape[1] > longest:
            raise ParingError(
                f"llama.cpp does not slide this model's window, so set data.sequence_length to at most {longest}"
            )
        tokenizer = language.tokenizer
        # All of this goes into the file besides the weights, and so belongs in its cache key.
        described = [config.to_dict(), Vocabulary(tokenizer).spec, tokenizer.chat_template, str(language.generation)]
        path = cache / f"dense-{cache_key(weights_hash(self.stack.model), str(described))}.gguf"
        if not path.exists():
            self.writer_from_blocks(outcomes=None).write(path)  # with no compressed blocks, the weights are dense
        path.touch()  # so that the cache counts it as recently used
        dense.files["model"] = path
        dense.size = path.stat().st_size
        last_block_outputs = dense.run(Split("one window", lambda: [({"input_ids": window}, None)], scratch=cache))
        self.choose_head_block(last_block_outputs.states[0])  # rules out types that round the head's inputs badly
        if self.programs:
            self._require_same_model(self.programs, path, last_block_outputs)
        return dense

    def _require_same_model(self, programs: LlamaCpp, path: Path, dense_states: FinalStates) -> None:
        """Refuse a model whose 16-bit file gives other outputs or other tokens in llama.cpp."""
        *_, divergence, count = programs.sums([path], dense_states)[0, 0]  # of the one file and one window
        if not divergence / count <= _CONVERSION_ERROR:  # written so that a NaN fails too
            raise HopelessError(
                "llama.cpp computes other outputs than this model does, even in 16 bits: "
                f"their divergence is {divergence / count:.3g}"
            )
        if programs.has("llama-tokenize"):
            require_same_tokens(programs, path, self.language)
        if missing := programs.missing_instructions:
            say(f"This llama.cpp lacks the processor's {missing}, so nothing will be timed. {HOW_TO_GET}")

    @staticmethod
    def _require_near_simulation(file: LanguageArtifact, sums: Tensor, simulated: Iterable[ScoredWindow]) -> None:
        """Delete and refuse a file that diverges far more in llama.cpp than its weights do in PyTorch.

        `sums` are llama.cpp's for each window, as `outputs` describes them, and `simulated` are PyTorch's. This adds
        the new windows to the totals in `file.divergence_totals`, and judges by all the windows scored so far.
        """
        *_, in_runtime, positions = sums.sum(0)
        from_weights = sum(window.statistics[3] for window in simulated)  # statistic 3 is the divergence
        file.divergence_totals += torch.tensor([in_runtime, from_weights, positions])
        total_in_runtime, total_from_weights, total_positions = file.divergence_totals
        found = total_in_runtime / total_positions
        expected = total_from_weights / total_positions
        # llama.cpp also rounds the activations, so it gets a wide margin. The test is written so that a NaN fails too.
        if not found <= 2 * expected + 10 * _CONVERSION_ERROR:
            Manifest(file.path.parent).remove([file.path.name])  # deletes the file only if Paring wrote it
            raise HopelessError(
                f"in llama.cpp the file's divergence is {found:.3g}, but its weights give {expected:.3g}"
            )

    def outputs(self, split: Split, dense: Any, *others: Any) -> list[Iterable[Any]]:
        """Score each file on each window of text, in llama.cpp or else by the file's dequantized weights.

        llama.cpp gives four sums over a window's positions: the loss, the top tokens that are the dense model's, the
        divergence from the dense model, and the number of positions. They are refused if they are far worse than those
        from the weights.
        """
        if self.programs is None:
            return super().outputs(split, dense, *others)
        simulated = super().outputs(split, dense, *others)[1:] if others else []  # [0] is the dense model's
        sums = self.programs.sums([file.path for file in (dense, *others)], dense.run(split))
        for other, file_sums, windows in zip(others, sums[1:], simulated, strict=True):
            self._require_near_simulation(other, file_sums, windows)
        statistics = sums[..., [0, 1, 3]]  # `sums` is [files, windows, 4], and this takes all but the divergence
        comparisons = sums[1:, :, 1:]  # all but the loss, for each file but the dense one
        return dense.scored_files(statistics, comparisons)  # type: ignore[no-any-return]

    def time(
        self, artifacts: Sequence[Any], batch: Inputs, *, threads: int, seconds: float, progress: Progress | None
    ) -> list[Timing] | None:
        """Return each file's time for one generated token, from llama-bench."""
        # A llama.cpp that was built without this processor's vector instructions is unduly slow.
        if self.programs is None or self.programs.missing_instructions or not self.programs.has("llama-bench"):
            return None
        most_tokens = context_length(artifacts[0].model.config)
        timings = []
        for prompt, generated in self.programs.time([artifact.path for artifact in artifacts], threads, most_tokens):
            generated.figures = {"prompt_tokens_per_second": 1000 / prompt.ms, "tokens_per_second": 1000 / generated.ms}
            timings.append(generated)
        return timings
