"""Clips of speech, from files or from memory, and their batches of features."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch

from paring.data.repeats import sample_hash
from paring.errors import ParingError
from paring.graph.trees import NamedTensors
from paring.system.files import PlainData
from paring.tasks.generation.answering import DECODER_INPUT
from paring.tasks.generation.data import SourcesAndTexts
from paring.tasks.speech.standalone import log_mel, read_audio

FRAMES_IN_A_SECOND = 100


@dataclass(frozen=True, eq=False)
class Clip:
    """A stretch of speech, from the sample `start` up to `stop`, at `rate` samples a second.

    `content` is an audio file's path, or audio at 16 kHz, or features of [bands, frames] that are computed already. For
    features, a sample is a frame. `whole_digest` is a hash of all the content, and `digest` one of this stretch.
    """

    name: str
    content: Any
    whole_digest: int
    rate: int
    start: int
    stop: int

    @property
    def length(self) -> int:
        """The number of frames."""
        return math.ceil((self.stop - self.start) * FRAMES_IN_A_SECOND / self.rate)

    @property
    def digest(self) -> int:
        return sample_hash(ascii((self.whole_digest, self.start, self.stop)).encode())

    def features(self, steps: PlainData) -> Any:
        """Return the log-mel features, as [bands, frames]. `steps` is as in `Recordings`."""
        if isinstance(self.content, Path):
            try:
                return log_mel(read_audio(self.content, self.start, self.stop), steps)
            except (OSError, ValueError) as error:
                raise ParingError(f"cannot read {self.content}: {error}") from error
        stretch = self.content[..., self.start : self.stop]
        return log_mel(stretch, steps) if stretch.ndim == 1 else stretch


def clip_of_file(path: Path, name: str) -> Clip:
    """Return a file's whole clip. Its audio is not decoded yet."""
    import soundfile

    try:
        read_audio(path, stop=1)  # which refuses a file that cannot be read, or is too long
        with path.open("rb") as stream:
            digest = sample_hash(hashlib.file_digest(stream, "sha256").digest())
            stream.seek(0)
            header = soundfile.info(stream)
    except (OSError, ValueError) as error:
        raise ParingError(f"cannot read {path}: {error}") from error
    if not header.frames:
        raise ParingError(f"{path} holds no audio")
    return Clip(name, path, digest, header.samplerate, 0, header.frames)


def clip_of_array(values: Any, name: str) -> Clip:
    """Return the clip of audio at 16 kHz, or of features of [bands, frames]."""
    rate = 16_000 if values.ndim == 1 else FRAMES_IN_A_SECOND
    return Clip(name, values, sample_hash(values.tobytes()), rate, 0, values.shape[-1])


class Recordings(SourcesAndTexts):
    """Gives batches of clips. `steps` has the number of mel `bands`, and of `frames` in the encoder's whole window.

    The other arguments are those of `SourcesAndTexts`, whose sources are the clips.
    """

    # These are lower than for texts, since each clip gives the encoder's layers 1,500 rows.
    most_validation_samples = 16
    judged_samples = 4

    def __init__(self, steps: PlainData, *arguments: Any, **keywords: Any) -> None:
        self.steps = steps
        super().__init__(*arguments, **keywords)
        self.preprocessing |= steps
        self.task = {**self.task, "window": steps["frames"]}

    def pieces_of(self, source: Clip) -> list[Clip]:
        """Return the clip in equal pieces that fit the window. A cut within a word does teacher forcing no harm."""
        count = math.ceil(source.length / self.steps["frames"])
        bounds = np.linspace(source.start, source.stop, count + 1).round().astype(int).tolist()
        return [replace(source, start=start, stop=stop) for start, stop in pairwise(bounds)]

    def inputs_of(self, sources: Sequence[Clip]) -> NamedTensors:
        features = [clip.features(self.steps) for clip in sources]
        longest = max(x.shape[1] for x in features)
        # Repeating the last frame is what the encoder does itself.
        rows = [np.pad(x, ((0, 0), (0, longest - x.shape[1])), mode="edge") for x in features]
        return {"input_features": torch.from_numpy(np.stack(rows))}

    @cached_property
    def example(self) -> Any:
        start_token = self.task["rules"]["prompt"][0]
        tokens = torch.full((2, 3), start_token)  # any tokens would do
        return {"input_features": torch.zeros(2, self.steps["bands"], self.steps["frames"] // 5), DECODER_INPUT: tokens}
