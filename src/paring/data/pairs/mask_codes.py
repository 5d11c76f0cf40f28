"""Telling from a folder of masks what their values mean. Where they have two readings, the user is asked."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

from paring.data.images.decoding import is_lossy, upright
from paring.data.pairs.masks import GREY, TRANSPARENT, MaskCode, Values, colours_of, levels_of, values_of
from paring.errors import ParingError, name_some

MAX_CLASSES = 254
_VOC_VOID = 0xE0E0C0
_BINARY = ["background", "foreground"]
_LOSSY_TINT = 16  # the most that compression moves a grey pixel's channels apart
_STRAY = 0.01  # of a mask's foreground, below which other values are blemishes


class Counts(NamedTuple):
    """The pixels of each value, and how many of them lie in a flat patch of 2 x 2."""

    pixels: Counter[int]
    flat: Counter[int]

    @classmethod
    def of(cls, values: Values) -> "Counts":
        corner = values[:-1, :-1]
        flat = corner[(corner == values[1:, :-1]) & (corner == values[:-1, 1:]) & (corner == values[1:, 1:])]
        found = (np.unique(part, return_counts=True) for part in (values, flat))
        return cls(*(Counter(dict(zip(keys.tolist(), counts.tolist(), strict=True))) for keys, counts in found))


@dataclass
class _Mask:
    path: str
    lossy: bool
    values: Counts | None
    """None for a mask in colours, which has no palette."""
    levels: Counts | None
    colours: Counts
    palette: dict[int, int]
    """The colour of each index that is used."""
    grey_patch: int
    """The pixels amid others that are neither nearly black nor nearly white, which a soft edge has few of."""


def _grey_patch(levels: Values) -> int:
    middle = (levels >= 40) & (levels < 216)
    return int(sliding_window_view(middle, (3, 3)).all((2, 3)).sum()) if min(middle.shape) > 2 and middle.any() else 0


def _surveyed(path: str) -> _Mask:
    try:
        image: Image.Image = upright(path)
    except Exception as error:  # Pillow's decoders raise all kinds of errors on damaged files
        raise ParingError(f"cannot read {path} ({error})") from error
    if len(image.getbands()) == 1 and image.mode != "P":
        counts = Counts.of(values := values_of(image))
        greys = Counts(*(Counter({value * GREY: n for value, n in part.items()}) for part in counts))
        return _Mask(path, is_lossy(path), counts, counts, greys, {}, _grey_patch(values))
    colours = colours_of(image, alpha=image.mode != "P")
    layer = Counts.of(colours)
    if len(layer.pixels) > 2**12:
        raise ParingError(f"{path} has over 4,096 colours; save masks as PNG, without smoothing")
    if image.mode == "P":
        values = values_of(image)
        indices, first = np.unique(values, return_index=True)
        palette = dict(zip(indices.tolist(), colours.ravel()[first].tolist(), strict=True))
        return _Mask(
            path, False, Counts.of(values), Counts.of(levels := levels_of(image)), layer, palette, _grey_patch(levels)
        )
    tint = np.ptp(np.asarray(image.convert("RGB")), axis=2).max()
    grey = None if tint > _LOSSY_TINT * is_lossy(path) or TRANSPARENT in layer.pixels else Counts.of(colours // GREY)
    return _Mask(path, is_lossy(path), grey, grey, layer, {}, 0 if grey is None else _grey_patch(colours // GREY))


def _total(counts: Iterable[Counts | None]) -> Counts:
    total = Counts(Counter(), Counter())
    for part in filter(None, counts):
        total.pixels.update(part.pixels)
        total.flat.update(part.flat)
    return total


def _is_two_toned(mask: _Mask) -> bool:
    """Black and white but for blemishes and soft edges, or 0 and 1."""
    if mask.levels is None or max(mask.levels.pixels) > 255:
        return False
    pixels = mask.levels.pixels
    if max(pixels) <= 1:
        return True
    white = sum(count for value, count in pixels.items() if value > 127)
    others = {value: count for value, count in pixels.items() if value not in (0, 255)}
    if sum(others.values()) <= max(_STRAY * white, 2):
        return True
    soft = mask.lossy or (any(value < 128 for value in others) and any(value >= 192 for value in others))
    ends = sum(count for value, count in pixels.items() if value < 8 or value >= 248)
    return soft and max(pixels) >= 192 and mask.grey_patch <= _STRAY * white and 2 * ends > pixels.total()


def _has_third_class(masks: Sequence[_Mask]) -> bool:
    """Whether one value beside black and white forms patches in many masks, which no blemish or soft edge does."""
    counts = (mask.levels for mask in masks if mask.levels and not mask.lossy and max(mask.levels.pixels) > 1)
    patches = Counter(v for pixels, flat in counts for v in flat if v not in (0, 255) and flat[v] > 0.4 * pixels[v])
    return max(patches.values(), default=0) >= max(len(masks) / 10, 3)


def _binary(masks: Sequence[_Mask], ignore: int | str | None, notes: list[str]) -> MaskCode | None:
    levels = _total(mask.levels for mask in masks).pixels
    if ignore not in ("auto", None) or max(levels, default=0) < 192 or not all(map(_is_two_toned, masks)):
        return None
    if _has_third_class(masks):
        return None
    if set(_total(mask.values for mask in masks).pixels) == {0, 255} == set(levels) and not any(
        m.palette for m in masks
    ):
        return MaskCode({0: 0, 255: 1})
    notes += [] if set(levels) == {0, 255} else ["The masks are black and white, or 0 and 1; any grey is cut at half."]
    return MaskCode({})


def _first_with(masks: Sequence[_Mask], value: int, by_colour: bool) -> str:
    return next(m.path for m in masks if value in (m.colours if by_colour or m.values is None else m.values).pixels)


def _require_one_coding(masks: Sequence[_Mask], by_colour: bool) -> None:
    """Class numbers in some files, and greys or colours for the same classes in others, would be taken for more."""
    grey = [m.path for m in masks if by_colour and m.values and not m.palette and set(m.colours.pixels) - {0}]
    if grey and not any(c % GREY == 0 and c > 0 for m in masks if m.values is None for c in m.colours.pixels):
        for other in (mask.path for mask in masks if mask.values is None):
            raise ParingError(f"{grey[0]} is in greys, but {other} has colours or transparency; save all masks alike")
    kinds = {frozenset(mask.colours.pixels.keys() & {0, TRANSPARENT}): mask.path for mask in masks if by_colour}
    if kinds.keys() - {frozenset()} == {frozenset({0}), frozenset({TRANSPARENT})}:
        raise ParingError(
            f"the background of {kinds[frozenset({0})]} is black, but that of {kinds[frozenset({TRANSPARENT})]} is "
            "transparent; save all masks alike"
        )
    numbered, spread = [], []
    for mask in masks:
        used = set((mask.colours if by_colour or mask.values is None else mask.values).pixels) - {0, 255, 255 * GREY}
        small = {value * GREY for value in range(32)} if by_colour else set(range(32))
        if used and used <= small:
            numbered.append(mask.path)
        elif used and used.isdisjoint(small):
            spread.append(mask.path)
    if numbered and spread and len(numbered) + len(spread) >= sum(len(m.colours.pixels) > 1 for m in masks):
        raise ParingError(
            f"{numbered[0]} has class numbers, but {spread[0]} has greys or colours; save all masks alike"
        )


def _is_void_beside_classes(masks: Sequence[_Mask], by_colour: bool) -> bool:
    """Whether most masks with 255 have a fair share of other classes too, which a blemished foreground has not."""
    shares = [
        (pixels.total() - pixels[0] - pixels[255]) / pixels[255]
        for pixels in (mask.values.pixels for mask in masks if mask.values is not None and not by_colour)
        if pixels[255]
    ]
    return 2 * sum(share > 10 * _STRAY for share in shares) > len(shares)


def find_code(
    paths: Iterable[str], classes: Sequence[str] | None, ignore: int | str | None, notes: list[str]
) -> tuple[MaskCode, list[str]]:
    """With the classes' names. `ignore="auto"` is 255, where that is rare enough not to be a class."""
    masks = [_surveyed(path) for path in paths]
    if (code := _binary(masks, ignore, notes)) is not None:
        return code, _named(_BINARY, classes)
    for mask in (mask for mask in masks if mask.lossy):
        raise ParingError(
            f"{mask.path} is a JPEG or another lossy file, which changes the classes' values; save masks as PNG"
        )
    meanings = {pair for mask in masks for pair in mask.palette.items()}
    by_colour = any(mask.values is None for mask in masks) or len(meanings) > len(dict(meanings))
    counts = _total(mask.colours if by_colour else mask.values for mask in masks)
    unit = GREY if by_colour and all(colour >= 0 and colour % GREY == 0 for colour in counts.pixels) else 1
    coloured, pixels = by_colour and unit == 1, Counter({value // unit: n for value, n in counts.pixels.items()})
    if coloured and ignore == 255:
        raise ParingError("the masks are in colours, where data.ignore=255 is pure blue; white is 16777215")
    usual_void = _VOC_VOID if coloured else -1 if not by_colour and -1 in pixels else 255
    void = usual_void if ignore == "auto" else ignore
    kept = sorted(set(pixels) - {void})
    if ignore == "auto" and not coloured and pixels[255] > sum(pixels[value] for value in kept if value):
        numbered = (len(kept) > 8 and kept[-1] < 2 * len(kept)) or _is_void_beside_classes(masks, by_colour)
    else:
        numbered = bool(kept) and not coloured and kept[0] >= 0
    first = 1 if void == 0 and classes else 0  # without names, output 0 is left unused
    if numbered and kept[-1] < (len(classes) + first if classes else max(4 * len(kept), 32)):
        first = first if classes and kept[-1] == len(classes) else 0
        names = list(classes or map(str, range(kept[-1] + 1)))
        labels = {value + first: value for value in range(len(names))}
    elif ignore == "auto" and not coloured and 255 in pixels:
        if len(classes or ()) == len(pixels):
            return find_code([mask.path for mask in masks], classes, None, notes)
        raise ParingError(
            f"the masks have the values {name_some(sorted(pixels), 8)}, so 255 may be a class or mark what to ignore; "
            "set data.ignore=null or data.ignore=255"
        )
    else:
        _require_one_coding(masks, by_colour)
        regions = 2 * counts.flat.total() > counts.pixels.total()
        for value in (value for value in kept if regions and not counts.flat[value * unit] and pixels[value] < 8):
            shown = f"the colour #{value:06x}" if coloured else f"the value {value}"
            raise ParingError(
                f"{_first_with(masks, value * unit, by_colour)} has {shown}, which only {pixels[value]} pixels have, "
                "so it is a stray or a smoothed edge and no class; correct it, or set data.ignore"
            )
        labels = {value: index for index, value in enumerate(kept)}
        names = ["transparent" if v == TRANSPARENT else f"#{v:06x}" if coloured else str(v) for v in kept]
    named = _named(names, classes)
    if classes and coloured:
        pairs = name_some([f"{name} is {colour}" for name, colour in zip(classes, names, strict=True)], 32)
        notes.append(f"data.classes names the masks' colours in the order of their codes: {pairs}.")
    if isinstance(void, int) and (ignore != "auto" or void not in labels):
        labels[void] = -1
    return MaskCode({value * unit: label for value, label in labels.items()}, by_colour), named


def _named(names: list[str], classes: Sequence[str] | None) -> list[str]:
    if len(names) > MAX_CLASSES:
        raise ParingError(f"the masks have {len(names)} classes, over the limit of {MAX_CLASSES}; were they smoothed?")
    if len(names) < 2 or len(classes or names) != len(names):
        wanted = f"data.classes has {len(classes)}" if classes else "segmentation needs two"
        hint = ". If 0 marks what is unlabelled, set data.ignore=0" if len(classes or ()) == len(names) - 1 > 0 else ""
        raise ParingError(f"the masks have {len(names)} classes ({name_some(names)}), but {wanted}{hint}")
    return list(classes or names)
