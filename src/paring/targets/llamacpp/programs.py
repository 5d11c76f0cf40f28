"""Scoring, tokenizing and timing with llama.cpp's own programs, which are looked for on the PATH.

The "dense" model is the uncompressed one. A "window" is one of the equal stretches of tokens into which the text is
cut. "Divergence" is the KL divergence of a file's next-token probabilities from the dense model's, and a "top token" is
the likeliest next token. `FinalStates` holds a model's last hidden states for each window, and gives their logits.
"""

import json
import math
import re
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen, TimeoutExpired

import torch
import torch.nn.functional as F
from torch import Tensor

from paring.calibration.blockwise.window_scores import FinalStates
from paring.errors import ParingError
from paring.graph.calls import without_tf32
from paring.targets.timing import Timing

HOW_TO_GET = "Put a release of llama.cpp on the PATH, or build it with CMake; see docs/llamacpp.md."
_MOST_BYTES = 1 << 30  # the most that the dense model's probabilities may take on disk at a time
# A file is timed on reading a prompt of so many tokens, and on generating so many.
_PROMPT_TOKENS = 128
_GENERATED_TOKENS = 32
_TIMED_ROUNDS = 3
# llama.cpp prints from a thread that it does not wait for, so on a busy machine a quick run can lose lines of its
# output. Such a run is repeated, up to this many times.
_TRIES = 30
_SPAN = 16.0  # llama-perplexity stores log-probabilities down to this far below the largest
_TOP_CODE = 65535  # the largest 16-bit code
_INSTRUCTIONS = {"AVX2": "AVX2", "AVX512": "AVX512", "SVE256": "NEON", "VSX": "VSX"}
"""llama.cpp's name for each set of vector instructions that torch reports."""


def _encoded_logits(logits: Tensor) -> bytes:
    """Encode logits of [positions, vocabulary] as llama-perplexity stores log-probabilities.

    Each position has a float32 scale and least value, and then a 16-bit code for each token, padded to an even number.
    A code stands for the log-probability `least value + code * scale`.
    """
    log_probabilities = logits.float().log_softmax(1).cpu()
    top = log_probabilities.amax(1, keepdim=True)
    low = log_probabilities.amin(1, keepdim=True).maximum(top - _SPAN)
    scale = (top - low).clamp_min(1e-9) / _TOP_CODE
    codes = ((log_probabilities - low) / scale).round_().clamp_(0, _TOP_CODE)
    codes = F.pad(codes, (0, codes.shape[1] % 2))
    # llama.cpp reads the codes as unsigned. Here a code above 32767 wraps to a negative int16, which has the same two
    # bytes. The cast goes through int32, since the result of casting a float that is out of range is not defined.
    codes = codes.int().to(torch.int16)
    header = torch.cat([scale, low], 1).view(torch.int16)  # each float32's bytes as two int16, to join the codes
    return torch.cat([header, codes], 1).numpy().tobytes()


def _figures_in(row: list[str]) -> list[float]:
    """Return the loss, the share of top tokens that are the dense model's, and the divergence.

    `row` is a line of llama-perplexity's table, split at its spaces. `row[1]` is the perplexity, `row[7]` is the
    divergence, and `row[-4]` is the percentage of matching top tokens.
    """
    return [math.log(float(row[1])), float(row[-4]) / 100, float(row[7])]


@dataclass
class LlamaCpp:
    """Runs the programs in one folder of llama.cpp."""

    folder: Path
    threads: int
    log: str = ""
    """What the last program printed to its standard error."""
    peak_bytes: int | None = None
    """The peak of the last program's memory, where the system tells it."""
    missing_instructions: str | None = None
    """The name of this processor's vector instructions, if a program's log shows that it was built without them."""

    @classmethod
    def found(cls, threads: int) -> "LlamaCpp | None":
        """Return the llama.cpp that is on the PATH, if there is one."""
        path = shutil.which("llama-perplexity")
        return cls(Path(path).parent, threads) if path else None

    def has(self, program: str) -> bool:
        return shutil.which(program, path=self.folder) is not None

    def _run(self, program: str, *arguments: object) -> str:
        """Run a program and return its standard output. This also sets `log` and `peak_bytes`."""
        command = [str(word) for word in (self.folder / program, *arguments)]
        self.peak_bytes = None
        with Popen(command, stdin=DEVNULL, stdout=PIPE, stderr=PIPE, encoding="utf-8", errors="replace") as child:
            try:
                # The memory can be read only while the program runs, so it is polled between short waits for the end.
                while child.returncode is None:
                    with suppress(OSError, IndexError):  # the system has no /proc, or the program has just ended
                        status = Path(f"/proc/{child.pid}/status").read_text("utf-8")
                        # VmHWM is the peak of the program's resident memory, in kilobytes.
                        self.peak_bytes = 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status)[0])
                    with suppress(TimeoutExpired):
                        printed, self.log = child.communicate(timeout=0.05)
            finally:
                child.kill()  # stops the program after a Ctrl-C, and does nothing if it has ended
        if child.returncode:
            causes = [line for line in self.log.splitlines() if re.search("error|assert|fail", line, re.IGNORECASE)]
            raise ParingError(f"{program} failed: {' '.join(causes[:3]) or self.log[-400:]}")
        return printed

    def tokens(self, path: Path, text: str) -> list[int]:
        """Return the tokens into which llama.cpp splits the text, with the tokenizer in the file at `path`."""
        with tempfile.TemporaryDirectory() as scratch:
            file = Path(scratch, "text")
            file.write_bytes(text.encode())
            printed = self._run("llama-tokenize", "-m", path, "-f", file, "--ids", "--no-bos", "--no-escape")
        return list(json.loads(printed.strip().splitlines()[-1]))  # the last line is a list, such as [15, 204]

    @torch.no_grad()
    def sums(self, paths: Sequence[Path], dense: FinalStates) -> Tensor:
        """Score each file on each window against the dense model, and return sums of shape [files, windows, 4].

        The four are the summed loss, the number of top tokens that are the dense model's, the summed divergence, and
        the number of positions.

        `dense` must give the logits of the positions that llama-perplexity scores. Those are the second half of the
        window, without its last position. The windows are passed to llama.cpp as tokens, and not as text.
        """
        windows = dense.windows
        vocab_size = dense.stack.model.config.vocab_size
        length = windows.shape[1]
        positions = length - 1 - dense.first  # how many are scored in each window, from position `dense.first` on
        windows_at_once = max(_MOST_BYTES // (2 * positions * vocab_size), 1)  # a code takes 2 bytes
        means = []
        for indices in torch.arange(len(windows)).split(windows_at_once):
            with tempfile.TemporaryDirectory(dir=dense.states.folder) as folder:
                # The file to compare with has a signature, three sizes, the windows' tokens, and then the dense
                # model's log-probabilities.
                reference_file = Path(folder, "dense.logits")
                with reference_file.open("wb") as stream, dense.stack.head_on_device(), without_tf32():
                    header = torch.cat([torch.tensor([length, vocab_size, len(indices)]), windows[indices].flatten()])
                    stream.write(b"_logits_" + header.int().numpy().tobytes())
                    for index in indices.tolist():
                        for logits in dense.logits(index):  # a few positions at a time, as [1, positions, vocabulary]
                            stream.write(_encoded_logits(logits[0]))
                means.append(torch.stack([self._means(path, reference_file, length, len(indices)) for path in paths]))
        # Multiplying by the positions turns the three means into sums, and an appended 1 into the count.
        return F.pad(torch.cat(means, 1), (0, 1), value=1.0) * positions

    def _means(self, path: Path, reference_file: Path, length: int, count: int) -> Tensor:
        """Return [windows, 3]: each window's mean loss, share of matching top tokens and divergence.

        `reference_file` holds the `count` windows of `length` tokens, and the dense model's probabilities for them.
        This also sets `missing_instructions`, from the program's log.
        """
        sizes = ["-c", length, "-b", length, "-t", self.threads]  # of the context, the batch and the thread pool
        for _ in range(_TRIES):
            printed = self._run(
                "llama-perplexity", "-m", path, "--kl-divergence-base", reference_file, "--kl-divergence", *sizes
            )
            # A row of the table starts with its number and "perplexity ± error". It has two per cent signs, and is
            # complete only if it ends in the second.
            lines = [line.split() for line in printed.splitlines() if re.match(r"\s*\d+\s+\S+ ±.*%.*%\s*$", line)]
            if len(lines) == count:
                break
        else:
            raise ParingError(f"llama-perplexity scored {len(lines)} of {count} windows: {self.log[-400:]}")
        wanted = _INSTRUCTIONS.get(torch.backends.cpu.get_cpu_capability())
        # llama.cpp lists the instructions that it was built with, as in "AVX2 = 1".
        has_all_instructions = wanted is None or f"{wanted} = 1" in self.log + printed
        self.missing_instructions = None if has_all_instructions else wanted
        # Line n has the means over the first n windows. Times n that is a running total, whose steps are the windows.
        means = torch.tensor([_figures_in(line) for line in lines], dtype=torch.float64)
        running_totals = means * torch.arange(1, count + 1)[:, None]
        return running_totals.diff(dim=0, prepend=means.new_zeros(1, 3))

    def time(self, paths: Sequence[Path], threads: int, most_tokens: int) -> list[tuple[Timing, Timing]]:
        """Return two timings for each file: the milliseconds for each token of a prompt, and for each generated one.

        The files are timed in turns, for several rounds. `most_tokens` is the longest text that the model takes.
        """
        timings = [(Timing([]), Timing([])) for _ in paths]
        lengths = ["-p", min(_PROMPT_TOKENS, most_tokens), "-n", min(_GENERATED_TOKENS, most_tokens)]
        for _ in range(_TIMED_ROUNDS):
            for path, prompt_and_generation in zip(paths, timings, strict=True):
                # "-r 1" asks for one repetition. The result has a row for the prompt, and then one for generating.
                rows = json.loads(self._run("llama-bench", "-m", path, *lengths, "-r", 1, "-t", threads, "-o", "json"))
                for timing, row in zip(prompt_and_generation, rows, strict=True):
                    timing.rounds.append(1000 / row["avg_ts"])  # "avg_ts" is the number of tokens per second
                    timing.peak_bytes = self.peak_bytes
        return timings
