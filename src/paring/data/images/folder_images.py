"""Reading every image of a folder once before training: to check it, and to keep it if the set is small.

`wanted` is the preprocessing as the user and the model ask for it. What it leaves open, such as the size, is filled in
from the files. `workers` is the number of threads that read them.
"""

import hashlib
import math
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler

from paring.data.images.collection import Collection, Result, gather, mapped
from paring.data.images.decoding import Size, bit_depth_of, image_size
from paring.data.images.folders import KnownClasses, ListedClasses, file_states, list_folder
from paring.data.images.preprocessing import Pixels, Preprocessing
from paring.errors import ParingError, name_some
from paring.system.files import replacing
from paring.system.progress import Progress, counted

Arrays = dict[str, Any]
"""What `_read_all` finds out about the images of a folder, as the cache stores it."""
Problems = dict[str, str]
"""Maps the path of each unreadable file to the reason why it cannot be read."""
_FILES_PER_CHUNK = 64  # a thread reads this many files in one go
_SMALL_PIXELS = 128 * 128  # images no larger are read without threads, which lose more to the GIL than they gain


def chunks(items: Iterable[Result], size: int) -> Iterator[list[Result]]:
    """Return the items in lists of `size`, of which the last may be shorter."""
    return iter(BatchSampler(items, size, drop_last=False))  # type: ignore[arg-type]  # it takes items of any type


def _read_each(
    read: Callable[[str], Result],
    paths: list[str],
    problems: Problems,
    workers: int = 0,
    progress: Progress = lambda *_: None,
) -> Iterator[tuple[str, Result]]:
    """Yield each path with what `read` returns for it. A file that cannot be read is added to `problems` instead."""

    def attempt(path: str) -> Result | str:
        try:
            return read(path)
        except Exception as error:  # Pillow's decoders raise all kinds of errors on damaged files
            # An OSError's `strerror` is its message without the path. Some other errors have no message at all.
            return getattr(error, "strerror", None) or str(error) or type(error).__name__

    results_by_chunk = mapped(lambda chunk: list(map(attempt, chunk)), chunks(paths, _FILES_PER_CHUNK), workers)
    # `counted` yields the paths, and reports the progress as it goes.
    for path, result in zip(
        counted(paths, "Reading images", progress), chain.from_iterable(results_by_chunk), strict=True
    ):
        if isinstance(result, str):  # the attempt has failed, and this is the reason
            problems[path] = result
        else:
            yield path, result


def unreadable(
    problems: Problems, advice: str = " Remove or repair them, or set data.skip_unreadable=true."
) -> ParingError:
    """Return the error that names these files, each with its reason."""
    listed = name_some([f"{path} ({reason})" for path, reason in problems.items()], 10)
    return ParingError(f"cannot read {listed}.{advice}")


def require_readable(paths: list[str], *, skip: bool) -> tuple[set[Size], Problems]:
    """Read only the files' headers. Return the image sizes that occur, and the files that cannot be read.

    An unreadable file is an error, unless `skip` is true and at least one file can be read.
    """
    problems: Problems = {}
    sizes = {size for _, size in _read_each(image_size, paths, problems)}
    can_skip = skip and len(sizes) > 0
    if problems and not can_skip:
        raise unreadable(problems)
    return sizes, problems


def batches_of(
    paths: list[str], preprocessing: Preprocessing, problems: Problems, *, size: int, workers: int
) -> Iterator[tuple[list[str], torch.Tensor]]:
    """Yield batches of up to `size` paths, each with its images as the model takes them.

    A file that cannot be read is added to `problems` instead.
    """
    for chunk in chunks(_read_each(preprocessing.read, paths, problems, workers), size):
        names, images = zip(*chunk, strict=True)
        # `plain` crops the centre and normalises, with no augmentation.
        yield list(names), preprocessing.plain(torch.from_numpy(np.stack(images)))


def _read_all(
    paths: list[str], wanted: Preprocessing, memory_mb: float, workers: int, skip: bool, progress: Progress
) -> Arrays:
    """Decode every image, and return the arrays that the cache stores.

    `images` is empty if they do not fit in `memory_mb`. `kept` has the indices of the paths that could be read, and
    `marks` the hash of each image, while `digest` is one hash of them all. `native` is the size that all the files
    have, and is empty if their sizes differ. With `skip`, unreadable files are left out instead of refused.
    """
    sizes, _ = require_readable(paths, skip=skip)
    native = next(iter(sizes)) if len(sizes) == 1 else None
    bit_depth = wanted.bit_depth or bit_depth_of(paths)
    preprocessing = wanted.for_files(native, bit_depth)
    if max(map(math.prod, sizes)) <= _SMALL_PIXELS:  # even the largest image has few pixels
        workers = 0
    problems: Problems = {}
    decoded = (pixels for _, pixels in _read_each(preprocessing.read, paths, problems, workers, progress))
    images, hashes, digest = gather(decoded, len(paths), preprocessing, memory_mb)  # `problems` is filled as this reads
    kept = [index for index, path in enumerate(paths) if path not in problems]
    can_skip = skip and len(kept) > 0
    if problems and not can_skip:
        raise unreadable(problems)
    return {
        "images": images,
        "kept": kept,
        "marks": hashes,
        "digest": digest,
        "native": np.array(native or ()),
        "bit_depth": bit_depth,
    }


def _cached(read: Callable[[], Arrays], cache: Path, name: str, state: str) -> Arrays:
    """Return the arrays that are cached under this `name` for this `state` of the files.

    If there are none, call `read` and cache its result, in place of what was cached for any other state.
    """
    path = cache / f"{name}-{state}.npz"
    # A missing or damaged entry falls through to `read`.
    with suppress(OSError, ValueError, EOFError, zipfile.BadZipFile), np.load(path) as archive:
        arrays = dict(archive)
        with suppress(OSError):  # the cache may be read-only
            path.touch()  # which marks the entry as used, since the cache drops those that were unused the longest
        return arrays
    arrays = read()
    for outdated in cache.glob(f"{name}-*.npz"):
        outdated.unlink(missing_ok=True)
    with suppress(ParingError), replacing(path) as stream:  # the cache only saves time
        np.savez(stream, **arrays)
    return arrays


def read_folder(
    root: Path,
    wanted: Preprocessing,
    *,
    cache: Path,
    memory_mb: float = 2048,
    workers: int = 2,
    skip_unreadable: bool = False,
    progress: Progress = lambda *_: None,
    classes: ListedClasses = None,
    known: KnownClasses = lambda _: None,
    labelled: bool = True,
) -> Collection:
    """List a folder as `list_folder` does, and read its images with the `wanted` preprocessing.

    The classes are the names of the subfolders, unless the user's `classes`, or else the model's that `known` returns,
    replace them. If `labelled` is false, the images get no labels. The result is kept in the folder `cache` until a
    file's size or time changes. Images that do not all fit in `memory_mb` are read again whenever they are needed.
    """
    root = root.resolve()
    listing = list_folder(root, classes, cache, known, labelled=labelled)
    read_all = partial(_read_all, listing.paths, wanted, memory_mb, workers, skip_unreadable, progress)
    settings_hash = hashlib.sha256(ascii((root, wanted, memory_mb, skip_unreadable)).encode()).hexdigest()[:12]
    arrays = _cached(read_all, cache, f"images-{settings_hash}", file_states(listing.paths))

    kept = arrays["kept"]
    paths = [listing.paths[index] for index in kept]
    split_of_image = np.array(listing.splits)[kept]
    if skipped := sorted(set(listing.paths) - set(paths)):
        listing.notes.append(f"Skipped {len(skipped)} unreadable: {name_some(skipped)}.")
    if empty_splits := set(listing.splits) - set(split_of_image):
        raise ParingError(f"no image of the {name_some(empty_splits)} split can be read")
    native = tuple(arrays["native"].tolist()) or None  # the size that all the files have, if they share one
    preprocessing = wanted.for_files(native, int(arrays["bit_depth"]))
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
        {split: torch.from_numpy(np.flatnonzero(split_of_image == split)) for split in dict.fromkeys(listing.splits)},
        preprocessing,
        str(arrays["digest"]),
        # The array is empty if the images do not fit in memory.
        torch.from_numpy(arrays["images"]) if len(arrays["images"]) else read_one,
        listing.notes,
        hashes=arrays["marks"],
    )
