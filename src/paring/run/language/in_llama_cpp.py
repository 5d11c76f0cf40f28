"""Checking, scoring and timing a run's GGUF file in llama.cpp, beside the dense model's 16-bit file."""

import warnings
from pathlib import Path
from typing import cast

import torch
from torch import Tensor

from paring.calibration.blockwise.block_fit import Work
from paring.calibration.blockwise.window_scores import FinalStates, first_states, through
from paring.calibration.scans.tables import weights_hash
from paring.errors import HopelessError, ParingError, ParingWarning, name_some
from paring.records.summaries import Figures
from paring.reports.terminal import say
from paring.run.job import Job
from paring.run.language.shipment import from_blocks
from paring.run.storage.cache import cache_key
from paring.targets.llamacpp.architectures import context_length
from paring.targets.llamacpp.programs import HOW_TO_GET, LlamaCpp
from paring.targets.llamacpp.target import LlamaCppTarget
from paring.targets.llamacpp.vocabulary import AWKWARD
from paring.targets.target import Timing
from paring.tasks.causal_lm.text_windows import TextWindows

_CONVERSION_ERROR = 0.005  # the most divergence that 16 bits may cause


def sums_in(programs: LlamaCpp, paths: list[Path], windows: Tensor, dense: FinalStates, scratch: Path) -> Tensor:
    """Return [files, windows, 4], as `LlamaCpp.sums` does."""
    size, first = dense.stack.model.config.vocab_size, windows.shape[1] // 2
    scratch.mkdir(parents=True, exist_ok=True)
    with dense.stack.head_on_device():
        return programs.sums(paths, windows, lambda window: dense.logits(window, first), size, scratch)


class InLlamaCpp:
    """Writes the 16-bit file, and refuses before any work if llama.cpp does not compute what the model does."""

    def __init__(self, job: Job, target: LlamaCppTarget, window: Tensor) -> None:
        self.job, self.target, self.programs = job, target, LlamaCpp.found(job.record.threads)
        stack, config = target.stack, target.stack.model.config
        if window.shape[1] > context_length(config):
            raise ParingError(
                "llama.cpp does not slide this model's window, so set data.sequence_length "
                f"to at most {context_length(config)}"
            )
        described = [config.to_dict(), target.vocabulary.spec, target.tokenizer.chat_template, str(target.generation)]
        self.dense = job.scratch / f"dense-{cache_key(weights_hash(stack.model), str(described))}.gguf"
        if not self.dense.exists():
            from_blocks(target, Work(), None).write(self.dense)
        self.dense.touch()
        states = through(stack, first_states(stack, window, job.scratch), range(len(stack)), job.scratch)
        target.try_head(states[0])
        if self.programs is None:
            say(
                f"llama.cpp is not here, so the file's dequantized weights will be scored, and nothing timed. "
                f"{HOW_TO_GET}"
            )
            return
        *_, divergence, count = sums_in(self.programs, [self.dense], window, FinalStates(stack, states), job.scratch)[
            0, 0
        ]
        if not divergence / count <= _CONVERSION_ERROR:
            raise HopelessError(
                "llama.cpp computes other outputs than this model does, even in 16 bits: "
                f"their divergence is {divergence / count:.3g}"
            )
        if self.programs.has("llama-tokenize"):
            self._require_same_tokens(self.programs)
        if self.programs.lacks:
            say(
                f"This build of llama.cpp lacks the processor's {self.programs.lacks}, so nothing will be timed. "
                f"{HOW_TO_GET}"
            )

    def _require_same_tokens(self, programs: LlamaCpp) -> None:
        tokenizer = self.target.tokenizer

        def agrees(text: str) -> bool:
            return bool(programs.tokens(self.dense, text) == tokenizer(text, add_special_tokens=False)["input_ids"])

        if not agrees(plain := "\n".join(AWKWARD)):
            text = next((text for text in AWKWARD if not agrees(text)), plain)
            raise HopelessError(
                f"llama.cpp splits text into other tokens than the model's tokenizer does, as in {text!r}"
            )
        bounded = (token for token in self.target.vocabulary.spec["added_tokens"] if not token["special"])
        words = [token["content"] for token in bounded if token["single_word"] or token["lstrip"] or token["rstrip"]]
        if words and not agrees(" ".join(f"a {word} a{word}a" for word in words[:100])):
            message = (
                f"llama.cpp finds the added tokens {name_some(words)} in any text, and leaves the spaces beside them. "
                "The tokenizer does not, since they have single_word, lstrip or rstrip; add them without those"
            )
            if self._text_has_any(words):
                raise HopelessError(message)
            warnings.warn(f"{message}. None of them occurs in your text", ParingWarning, stacklevel=1)
        if not agrees(text := f"One{tokenizer.eos_token or ''}two {tokenizer.eos_token or ''} three"):
            message = f"after a special token, llama.cpp and the tokenizer treat spaces differently, as in {text!r}"
            warnings.warn(message, ParingWarning, stacklevel=1)

    def _text_has_any(self, words: list[str]) -> bool:
        splits = cast(TextWindows, self.job.data).windows.values()
        texts = (self.target.tokenizer.decode(window) for windows in splits for window in windows)
        return any(word in text for text in texts for word in words)

    def sums(self, path: Path, windows: Tensor, dense: FinalStates, simulated: list[Tensor]) -> list[Tensor]:
        """Return what `window_sums` does, from llama.cpp if it is here. It must bear out the `simulated` sums."""
        if self.programs is None:
            return simulated
        before, after = sums_in(self.programs, [self.dense, path], windows, dense, self.job.scratch)
        found, expected = (
            float(after[:, 2].sum() / after[:, 3].sum()),
            float(simulated[2][:, 1].sum() / after[:, 3].sum()),
        )
        if not found <= 2 * expected + 10 * _CONVERSION_ERROR:
            self.job.folder.manifest().remove([path.name])
            raise HopelessError(
                f"in llama.cpp the file's divergence is {found:.3g}, but its weights give {expected:.3g}"
            )
        return [*(torch.stack([side[:, 0], 0 * side[:, 0], side[:, 3]], 1) for side in (before, after)), after[:, 1:]]

    def times(self, path: Path) -> tuple[Figures, Figures]:
        """Return the figures of the 16-bit file and of this one. `latency_ms` is the time of one generated token."""
        if self.programs is None or self.programs.lacks or not self.programs.has("llama-bench"):
            return {}, {}
        threads, most = self.job.config["export"]["latency_threads"], context_length(self.target.stack.model.config)
        dense, ours = self.programs.time([self.dense, path], threads, most)

        def figures(prompt: Timing, generated: Timing) -> Figures:
            speeds = {"prompt_tokens_per_second": 1000 / prompt.ms, "tokens_per_second": 1000 / generated.ms}
            return {
                "latency_ms": generated.ms,
                **speeds,
                **({"peak_bytes": prompt.peak_bytes} if prompt.peak_bytes else {}),
            }

        return figures(*dense), figures(*ours) | dict(
            zip(("speedup_low", "speedup_high"), ours[1].speedup_range(dense[1]), strict=True)
        )
