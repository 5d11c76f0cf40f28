"""Finding clips and their transcripts: in a folder, or among what a caller passes to `paring.compress`.

A folder may have subfolders for its splits, such as `train` and `test`. A table named `metadata`, anywhere in it, gives
the `transcription` of each `file_name`, which is relative to that table. Without one, the clips have no transcripts.
"""

import itertools
import os
import unicodedata
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from paring.data.images.folders import require_folder, split_named_within
from paring.data.splits import SplitIndices
from paring.data.tables.reading import SUFFIXES, read_table
from paring.errors import ParingError, name_some
from paring.sources.objects import Objects
from paring.tasks.generation.data import indices_needing_references
from paring.tasks.generation.given import Sample, given_samples, references_in
from paring.tasks.speech.clips import Clip, clip_of_array, clip_of_file
from paring.tasks.speech.standalone import at_whispers_rate, audio_files_in, without_padding

FoundClips = tuple[list[Clip], list[str] | None, SplitIndices]
"""The clips, their transcripts or None, and the indices of each split's clips."""
_TRANSCRIPT_COLUMNS = ("transcription", "transcript", "sentence", "text")  # the first that a table has is read


def _key_of(path: Path) -> str:
    """Return a path without what may differ between a table's spelling of it and the folder's."""
    return unicodedata.normalize("NFC", os.path.normpath(path)).casefold()


def _rows_of(table_path: Path) -> Iterator[tuple[Path, str]]:
    """Yield the path and the transcript in each row of a table."""
    table = read_table(table_path, ["file_name", _TRANSCRIPT_COLUMNS[0]])
    column = next(filter(table.has, _TRANSCRIPT_COLUMNS), None)
    if column is None or not table.has("file_name"):
        raise ParingError(
            f"{table_path} must have the columns file_name and transcription, but has {name_some(table.names, 12)}"
        )
    for name, text in zip(table.column("file_name", "column"), table.column(column, "column"), strict=True):
        yield table_path.parent / name.strip().replace("\\", "/"), text.strip()


def _transcripts_in(root: Path, files: list[Path]) -> dict[Path, str]:
    """Return the transcript of each file that one of the folder's tables lists."""
    by_key = {_key_of(path): path for path in files}
    tables = [path for path in sorted(root.rglob("*")) if path.stem.lower() == "metadata"]
    transcripts: dict[Path, str] = {}
    for table_path in tables:
        if table_path.is_dir():
            continue
        if table_path.suffix.lower() not in SUFFIXES:
            raise ParingError(f"Paring cannot read the transcripts in {table_path}; save them as metadata.csv")
        for listed, text in _rows_of(table_path):
            path = by_key.get(_key_of(listed))
            if path is None:
                raise ParingError(f"{table_path} lists {listed}, which is no WAV, FLAC, MP3 or Ogg file in {root}")
            if transcripts.setdefault(path, text) != text:
                raise ParingError(f"{table_path} gives {listed} a second transcript")
    return transcripts


def _refuse_unread_transcripts(root: Path, files: list[Path]) -> None:
    """Refuse a folder that has no `metadata` table, but seems to hold transcripts in another form."""
    stems = {path.with_suffix("") for path in files}
    for path in sorted(root.rglob("[!.]*")):
        is_beside_clip = path.suffix.lower() in (".txt", ".lab") and path.with_suffix("") in stems
        if is_beside_clip or path.name.lower().endswith((".csv", ".tsv", ".jsonl", ".trans.txt")):
            raise ParingError(
                f"{path} may hold transcripts, which Paring reads only from a metadata.csv with the columns file_name "
                "and transcription. Write one, or move that file away to compare with the dense model's texts"
            )


def read_folder(root: Path) -> FoundClips:
    """Return the clips in a folder, with their transcripts and splits."""
    require_folder(root)
    files = audio_files_in(root)
    if not files:
        raise ParingError(f"{root} holds no WAV, FLAC, MP3 or Ogg file")
    if len({_key_of(path) for path in files}) < len(files):
        raise ParingError(f"some audio files in {root} have names that differ only in letter case; rename them")
    splits: SplitIndices = {}
    for index, path in enumerate(files):
        folders = path.relative_to(root).parts[:-1]
        named = (split for folder in folders if (split := split_named_within(folder)))
        splits.setdefault(next(named, "train"), []).append(index)
    if "train" not in splits:
        raise ParingError(f"{root} has clips for {name_some(splits)}, but no train folder to calibrate on")
    transcripts = _transcripts_in(root, files)
    clips = [clip_of_file(path, str(path.relative_to(root))) for path in files]
    if not transcripts:
        _refuse_unread_transcripts(root, files)
        return clips, None, splits
    scored_files = [files[index] for index in indices_needing_references(splits)]
    if lacking := [str(path) for path in scored_files if not transcripts.get(path)]:
        raise ParingError(f"no metadata table has a transcription for {name_some(lacking, 3)}")
    return clips, [transcripts.get(path, "") for path in files], splits


def _audio_of(values: Any, rate: float) -> Any:
    """Return a caller's array as one channel at 16 kHz. Its shorter axis, if it has two, is taken for the channels."""
    samples = np.asarray(values)
    if samples.ndim not in (1, 2) or samples.dtype.kind != "f" or not samples.size:
        raise ParingError(f"audio must be floats from -1 to 1, but this is {samples.dtype} of shape {samples.shape}")
    samples = samples.reshape(len(samples), -1)
    try:
        return at_whispers_rate(samples.T if samples.shape[0] < samples.shape[1] else samples, rate)
    except ValueError as error:
        raise ParingError(f"cannot take a clip: {error}") from error


def given_clips(objects: Objects, tokenizer: Any) -> FoundClips:
    """Return the caller's clips. The docs of `task=speech` list the forms that they may have."""
    if isinstance(objects.data, str | os.PathLike) and len(objects.splits) == 1:
        return read_folder(Path(objects.data).expanduser())
    bands = objects.model_config.num_mel_bins
    names = (f"clip {number}" for number in itertools.count(1))

    def clips_in(audio: Any) -> list[Clip]:
        if isinstance(audio, str | os.PathLike):
            return [clip_of_file(Path(audio).expanduser(), Path(audio).name)]
        # The library `datasets` gives a dict, or from its version 4 on a decoder that has the same two keys.
        if (isinstance(audio, Mapping) and "array" in audio) or hasattr(audio, "get_all_samples"):
            return [clip_of_array(_audio_of(audio["array"], audio["sampling_rate"]), next(names))]
        if not isinstance(audio, np.ndarray | torch.Tensor):
            raise ParingError(f"task=speech takes audio files, arrays or features, but got a {type(audio).__name__}")
        if audio.ndim >= 2 and audio.shape[-2] == bands:  # log-mel features, of one clip or of a batch
            features = torch.as_tensor(audio).float().cpu().reshape(-1, *audio.shape[-2:]).numpy()
            return [clip_of_array(without_padding(row), next(names)) for row in features]
        if audio.squeeze().ndim > 1:
            raise ParingError(
                f"audio of the shape {list(audio.shape)} may be a batch or have several channels. Give each clip by "
                "itself, and one with channels as {'array': ..., 'sampling_rate': ...}"
            )
        return [clip_of_array(_audio_of(audio, 16_000), next(names))]

    def samples_in(item: Any) -> Iterator[Sample]:
        if isinstance(item, Mapping) and "input_features" in item:
            clips = clips_in(torch.as_tensor(item["input_features"]))
            yield from zip(clips, references_in(item, tokenizer, len(clips)), strict=True)
            return
        audio, reference = item, None
        if isinstance(item, Mapping):
            audio = item.get("audio", item)
            if "sampling_rate" in item and isinstance(audio, np.ndarray | torch.Tensor):
                audio = {"array": audio, "sampling_rate": item["sampling_rate"]}
            reference = next((item[column] for column in _TRANSCRIPT_COLUMNS if column in item), None)
        elif isinstance(item, list | tuple) and len(item) == 2 and isinstance(item[1], str):
            audio, reference = item
        for clip in clips_in(audio):
            yield clip, reference

    return given_samples(objects, samples_in)
