"""Reading every image of a folder once before training: to check it, and to keep it if the set is small."""

import hashlib
import math
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from paring.data.images.collection import Collection, mapped
from paring.data.images.decoding import bit_depth_of, image_size
from paring.data.images.folders import KnownClasses, file_states, list_folder
from paring.data.images.preprocessing import Pixels, Preprocessing
from paring.data.repeats import mark_of
from paring.errors import ParingError, name_some
from paring.system.files import replacing
from paring.system.progress import Progress

Result = TypeVar("Result")
_CHUNK = 64
_SMALL = 128 * 128  # below this, threads lose more to the GIL than they gain


def _attempts(read: Callable[[str], Result], paths: list[str], workers: int) -> Iterator[Result | str]:
    """The result for each path, or the reason why there is none."""

    def attempt(path: str) -> Result | str:
        try:
            return read(path)
        except Exception as error:  # Pillow's decoders raise all kinds of errors on damaged files
            return getattr(error, "strerror", None) or str(error) or type(error).__name__

    chunks = (paths[start : start + _CHUNK] for start in range(0, len(paths), _CHUNK))
    for results in mapped(lambda chunk: [attempt(path) for path in chunk], chunks, workers):
        yield from results


def unreadable(
    problems: dict[str, str], advice: str = " Remove or repair them, or set data.skip_unreadable=true."
) -> ParingError:
    listed = name_some([f"{path} ({reason})" for path, reason in problems.items()], 10)
    return ParingError(f"cannot read {listed}.{advice}")


def require_readable(paths: list[str], *, skip: bool) -> tuple[set[tuple[int, int]], dict[str, str]]:
    """From the headers alone: the sizes that occur, and why each file to skip cannot be read."""
    sizes, problems = set(), {}
    for path, size in zip(paths, _attempts(image_size, paths, 0), strict=True):
        if isinstance(size, str):
            problems[path] = size
        else:
            sizes.add(size)
    if problems and (not skip or not sizes):
        raise unreadable(problems)
    return sizes, problems


def batches_of(
    paths: list[str], preprocessing: Preprocessing, problems: dict[str, str], *, size: int, workers: int
) -> Iterator[tuple[list[str], torch.Tensor]]:
    """Paths and their images as a model takes them, a few at a time. What cannot be read goes to `problems`."""
    read = zip(paths, _attempts(preprocessing.read, paths, workers), strict=True)
    while chunk := list(islice(read, size)):
        problems.update({path: reason for path, reason in chunk if isinstance(reason, str)})
        if good := [(path, pixels) for path, pixels in chunk if not isinstance(pixels, str)]:
            yield [path for path, _ in good], preprocessing.plain(torch.from_numpy(np.stack([p for _, p in good])))


def _read_all(
    paths: list[str], wanted: Preprocessing, memory_mb: float, workers: int, skip: bool, progress: Progress
) -> dict[str, Any]:
    sizes, problems = require_readable(paths, skip=skip)
    native = next(iter(sizes)) if len(sizes) == 1 else None
    preprocessing = replace(wanted, bit_depth=wanted.bit_depth or bit_depth_of(paths)).resolved(native, 3)
    shape = (*preprocessing.stored, preprocessing.shape[0])
    images = np.empty((len(paths) * (len(paths) * math.prod(shape) <= memory_mb * 2**20), *shape), np.uint8)
    workers = workers if max(height * width for height, width in sizes) > _SMALL else 0

    digest = hashlib.sha256()
    kept: list[int] = []
    marks: list[int] = []
    for index, pixels in enumerate(_attempts(preprocessing.read, paths, workers)):
        if isinstance(pixels, str):
            problems[paths[index]] = pixels
        else:
            if len(images):
                images[len(kept)] = pixels
            kept.append(index)
            digest.update(content := pixels.tobytes())
            marks.append(mark_of(content))
        if index % 256 == 255 or index == len(paths) - 1:
            progress("Reading images", index + 1, len(paths))
    if problems and (not skip or not kept):
        raise unreadable(problems)
    found = {"images": images[: len(kept)], "kept": kept, "marks": np.array(marks, np.int64)}
    return {**found, "digest": digest.hexdigest(), "native": native or (), "bit_depth": preprocessing.bit_depth or 16}


def read_folder(
    root: Path,
    wanted: Preprocessing,
    *,
    cache: Path | None = None,
    memory_mb: float = 2048,
    workers: int = 2,
    skip_unreadable: bool = False,
    progress: Progress = lambda *_: None,
    classes: Sequence[str] | None = None,
    own: Sequence[Path] = (),
    known: KnownClasses = lambda _: None,
    labelled: bool = True,
) -> Collection:
    """The result is cached until a file's size or time changes, and then replaced."""
    listing = list_folder(root.resolve(), classes=classes, own=own, known=known, labelled=labelled)
    place = hashlib.sha256(ascii((root.resolve(), wanted, memory_mb, skip_unreadable)).encode()).hexdigest()[:12]
    cached = None if cache is None else cache / f"images-{place}-{file_states(listing.paths)}.npz"
    read: dict[str, Any] | None = None
    if cached is not None:
        with suppress(OSError, ValueError, EOFError, zipfile.BadZipFile), np.load(cached) as archive:
            read = dict(archive)
            cached.touch()
    if read is None:
        read = _read_all(listing.paths, wanted, memory_mb, workers, skip_unreadable, progress)
        if cached is not None:
            for outdated in cached.parent.glob(f"images-{place}-*.npz"):
                outdated.unlink(missing_ok=True)
            with suppress(ParingError), replacing(cached) as stream:  # the cache only saves time
                np.savez(stream, **read)

    kept = [int(index) for index in read["kept"]]
    paths, splits = [listing.paths[i] for i in kept], np.array(listing.splits)[kept]
    if skipped := sorted(set(listing.paths) - set(paths)):
        listing.notes.append(f"Skipped {len(skipped)} unreadable: {name_some(skipped)}.")
    if empty := set(listing.splits) - set(splits):
        raise ParingError(f"no image of the {name_some(empty)} split can be read")
    native = (int(read["native"][0]), int(read["native"][1])) if len(read["native"]) else None
    preprocessing = replace(wanted, bit_depth=int(read["bit_depth"]) % 16 or None).resolved(native, 3)
    if wanted.size is None and preprocessing.size != native:
        why = "of mixed sizes" if native is None else "large for this model"
        listing.notes.append(
            f"The images are {why}, so they are scaled to {wanted.usual_size} px; see data.image_size."
        )

    def read_one(index: int) -> Pixels:
        try:
            return preprocessing.read(paths[index])
        except (OSError, ValueError) as error:
            raise ParingError(f"{paths[index]} can no longer be read: {error}") from error

    return Collection(
        listing.classes,
        torch.tensor(listing.labels)[kept],
        {str(split): torch.from_numpy(np.flatnonzero(splits == split)) for split in sorted(set(splits))},
        preprocessing,
        str(read["digest"]),
        torch.from_numpy(read["images"]) if len(read["images"]) else read_one,
        listing.notes,
        read["marks"],
    )
