"""Reading segmentation masks as people keep them: by palette, grey, 0 and 255, or in colours."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from paring.data.images import upright
from paring.errors import ParingError, name_some

MAX_CLASSES = 254
_GREY, _VOC_VOID = 0x010101, 0xE0E0C0
_BLURRED = 8  # more values than this, between 0 and 255, are a JPEG's or a resize's


def _colours(image: Image.Image) -> NDArray[np.int64]:
    red, green, blue = np.asarray(image.convert("RGB"), np.int64).transpose(2, 0, 1)
    return red << 16 | green << 8 | blue  # type: ignore[no-any-return]


def _values(image: Image.Image, *, by_colour: bool) -> NDArray[np.int64]:
    if by_colour or len(image.getbands()) > 1:
        colours = _colours(image)
        return colours if by_colour else colours // _GREY
    return np.asarray(image.convert("L") if image.mode == "1" else image, np.int64)


@dataclass(frozen=True)
class MaskCode:
    """`labels` has the class of each value or colour, or -1 to ignore it. Without any, masks are cut at half grey."""

    labels: Mapping[int, int]
    by_colour: bool = False

    def decode(self, image: Image.Image) -> NDArray[np.int64]:
        if not self.labels:
            return (np.asarray(image.convert("L")) > 127).astype(np.int64)
        found, places = np.unique(values := _values(image, by_colour=self.by_colour), return_inverse=True)
        if unknown := [value for value in found.tolist() if value not in self.labels]:
            raise ParingError(f"it has the values {name_some(unknown)}, which are no class")
        return np.array([self.labels[value] for value in found.tolist()])[places].reshape(values.shape)

    def describe(self) -> dict[str, Any]:
        return {"labels": [list(pair) for pair in self.labels.items()], "by_colour": self.by_colour}

    @classmethod
    def described(cls, description: Mapping[str, Any]) -> "MaskCode":
        return cls(dict(description["labels"]), description["by_colour"])


def _survey(paths: Iterable[str]) -> tuple[Counter[int], Counter[int], bool]:
    """The pixels of each value and of each colour, and whether the values mean the same in every file."""
    values, colours, meanings = Counter[int](), Counter[int](), dict[int, int]()
    steady = True
    for path in paths:
        try:
            image = upright(path)
        except Exception as error:  # Pillow's decoders raise all kinds of errors on damaged files
            raise ParingError(f"cannot read {path} ({error})") from error
        plain = len(image.getbands()) == 1
        codes = (_values(image, by_colour=False) << 24) + _colours(image)
        for code, count in zip(*(part.tolist() for part in np.unique(codes, return_counts=True)), strict=True):
            value, colour = code >> 24, code & 0xFFFFFF
            values[value] += count
            colours[colour] += count
            steady &= meanings.setdefault(value, colour) == colour and (plain or colour % _GREY == 0)
        if len(colours) > 2**16:
            raise ParingError(f"{path} is among masks with over 65,536 colours; save them as PNG, without smoothing")
    return values, colours, steady


def _too_many(count: int) -> ParingError:
    return ParingError(f"the masks have {count} classes, over the limit of {MAX_CLASSES}; were they smoothed or JPEG?")


def find_code(
    paths: Iterable[str], classes: Sequence[str] | None, ignore: int | str | None, notes: list[str]
) -> tuple[MaskCode, list[str]]:
    """With the classes' names. `ignore="auto"` is 255, unless the masks have only 0 and 255."""
    values, colours, steady = _survey(paths)
    grey = all(colour % _GREY == 0 for colour in colours)
    if not steady:
        values = Counter({colour // _GREY: count for colour, count in colours.items()}) if grey else colours
    if not (steady or grey) and ignore == 255:
        raise ParingError("the masks are in colours, where data.ignore=255 is pure blue; white is 16777215")
    void = (255 if steady or grey else _VOC_VOID) if ignore == "auto" else ignore
    kept, ends = sorted(set(values) - {void}), sum(count for v, count in values.items() if v < 8 or 248 <= v < 256)
    blurred = grey and len(values) > _BLURRED and max(values) == 255 and ends > 0.8 * values.total()
    if blurred and any(128 < value < 255 for value in values):
        notes.append("The masks are black and white with grey edges, so they are cut at half grey.")
        labels, names = {}, ["background", "foreground"]
    elif set(values) == {0, 255} and ignore in ("auto", None):
        labels, names = {0: 0, 255: 1}, ["background", "foreground"]
    elif not (steady or grey):
        labels, names = {colour: index for index, colour in enumerate(kept)}, [f"#{colour:06x}" for colour in kept]
    elif kept and kept[0] >= 0 and kept[-1] < (len(classes) if classes else max(4 * len(kept), 32)):
        names = list(classes or map(str, range(kept[-1] + 1)))
        labels = {value: value for value in range(len(names))}
    elif ignore == "auto" and 255 in values:
        raise ParingError(
            f"the masks have the values {name_some(sorted(values), 8)}, so 255 may be a class or mark what to ignore; "
            "set data.ignore=null or data.ignore=255"
        )
    else:
        labels, names = {value: index for index, value in enumerate(kept)}, list(map(str, kept))
    if len(names) > MAX_CLASSES:
        raise _too_many(len(names))
    if len(names) < 2 or len(classes or names) != len(names):
        wanted = f"data.classes has {len(classes)}" if classes else "segmentation needs two"
        raise ParingError(f"the masks have {len(names)} classes ({name_some(names)}), but {wanted}")
    if classes and not (steady or grey):
        named = name_some([f"{name} is {colour}" for name, colour in zip(classes, names, strict=True)], 32)
        notes.append(f"data.classes names the masks' colours in the order of their codes: {named}.")
    if labels and isinstance(void, int) and (ignore != "auto" or void not in labels):
        labels[void] = -1
    if grey and not steady:
        labels = {value * _GREY: label for value, label in labels.items()}
    return MaskCode(labels, by_colour=not steady), list(classes or names)
