"""Working out from a folder of masks what their values mean. If that is ambiguous, an error asks the user to say.

The result is a `MaskCode`, which maps each value to a class. Masks with the values 0, 1, 2 and a few pixels of 255, for
example, give {0: 0, 1: 1, 2: 2, 255: -1}. Here 255 is the "void" value, which marks the pixels to ignore.

A pixel can be read in three ways. Its "colour" is 0xRRGGBB, so a grey has `GREY` (0x010101) times its brightness. Its
"value" is the number that the file stores: an index into the palette, or a grey. Its "level" is its brightness, which
differs from the value only in a mask with a palette.

Throughout, `classes` are the names that the user has listed in `data.classes`, if any, and `notes` collects warnings.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from paring.data.images.decoding import is_lossy, upright
from paring.data.images.folders import ListedClasses
from paring.data.pairs.masks import GREY, TRANSPARENT, Coding, MaskCode, Values, colours_of, levels_of, values_of
from paring.errors import ParingError, name_some

Ignore = int | str | None
"""The value that is not scored, as `data.ignore` gives it: a number, "auto" or None."""
MAX_CLASSES = 254  # the classes and the void value must fit in one byte
_MOST_COLOURS = 4096  # in one mask
_VOC_VOID = 0xE0E0C0  # the colour of what Pascal VOC ignores
_SMALL_NUMBERS = 32  # values below this look like class numbers, and not like greys
_BRIGHT = 192  # the darkest grey that may stand for white
_FEWEST_PIXELS = 8  # a value that forms no flat patch needs this many pixels to count as a class
_BINARY = ["background", "foreground"]
_LOSSY_TINT = 16  # the most that compression moves a grey pixel's channels apart
_STRAY = 0.01  # other values count as blemishes if they cover less than this share of a mask's foreground


def _tally(values: Values) -> Counter[int]:
    """Return how often each value occurs."""
    distinct, counts = np.unique(values, return_counts=True)
    return Counter(dict(zip(distinct.tolist(), counts.tolist(), strict=True)))


class Counts(NamedTuple):
    """For each value, the number of `pixels` that have it, and the number of `flat` 2 x 2 patches that it fills."""

    pixels: Counter[int]
    flat: Counter[int]

    @classmethod
    def of(cls, values: Values) -> "Counts":
        corner = values[:-1, :-1]
        # A pixel is the top left corner of a flat patch if it equals the pixels below, to the right, and diagonally.
        flat = corner[(corner == values[1:, :-1]) & (corner == values[:-1, 1:]) & (corner == values[1:, 1:])]
        return cls(_tally(values), _tally(flat))


@dataclass
class _Mask:
    """What one mask holds, counted in each way that it may be read."""

    path: str
    lossy: bool  # whether the file's compression changes its pixels, as JPEG does
    colours: Counts
    values: Counts | None = None
    """The counts of `values_of`, or None for a mask in colours that has no palette."""
    levels: Counts | None = None
    """The counts of `levels_of`, or None for a mask in colours that has no palette."""
    grey_patches: int = 0
    """The number of 3 x 3 patches of middle greys. A black and white mask with soft edges has few."""
    palette: dict[int, int] = field(default_factory=dict)
    """The colour of each index that is used."""

    def counts(self, by_colour: bool) -> Counts:
        return self.colours if by_colour or self.values is None else self.values


def _count_grey_patches(levels: Values) -> int:
    """Count the patches of 3 x 3 pixels in which none is nearly black or nearly white."""
    from scipy.ndimage import binary_erosion

    is_middle_grey = (levels >= 40) & (levels < 216)
    return int(binary_erosion(is_middle_grey, np.ones((3, 3))).sum())


def _keyed_by_colour(by_grey: Counter[int]) -> Counter[int]:
    """Return the same counts, with each grey level written as its colour 0xRRGGBB."""
    return Counter({level * GREY: count for level, count in by_grey.items()})


def _read_mask(path: str) -> _Mask:
    """Read a mask, and count its values and its colours."""
    try:
        image = upright(path)
    except Exception as error:  # Pillow's decoders raise all kinds of errors on damaged files
        raise ParingError(f"cannot read {path} ({error})") from error
    lossy = is_lossy(path)
    if len(image.getbands()) == 1 and image.mode != "P":  # plain greys; "P" is Pillow's mode for a palette
        values = values_of(image)
        counts = Counts.of(values)
        as_colours = Counts(_keyed_by_colour(counts.pixels), _keyed_by_colour(counts.flat))
        return _Mask(path, lossy, as_colours, values=counts, levels=counts, grey_patches=_count_grey_patches(values))
    colours = colours_of(image, alpha=image.mode != "P")
    colour_counts = Counts.of(colours)
    if len(colour_counts.pixels) > _MOST_COLOURS:
        raise ParingError(f"{path} has over {_MOST_COLOURS:,} colours; save masks as PNG, without smoothing")
    if image.mode == "P":
        values = values_of(image)
        levels = levels_of(image)
        indices, first_pixels = np.unique(values, return_index=True)
        palette = dict(zip(indices.tolist(), colours.ravel()[first_pixels].tolist(), strict=True))
        return _Mask(
            path,
            lossy,
            colour_counts,
            values=Counts.of(values),
            levels=Counts.of(levels),
            grey_patches=_count_grey_patches(levels),
            palette=palette,
        )
    # An RGB mask may still hold only greys. The tint is the most by which any pixel's three channels differ.
    tint = np.ptp(np.asarray(image.convert("RGB")), axis=2).max()
    if tint > (_LOSSY_TINT if lossy else 0) or TRANSPARENT in colour_counts.pixels:
        return _Mask(path, lossy, colour_counts)
    levels = colours // GREY
    counts = Counts.of(levels)
    return _Mask(path, lossy, colour_counts, values=counts, levels=counts, grey_patches=_count_grey_patches(levels))


def _is_two_toned(mask: _Mask) -> bool:
    """Return whether a mask has only 0 and 1, or is black and white apart from blemishes and soft edges."""
    if mask.levels is None or max(mask.levels.pixels) > 255:  # it is in colours, or has more than 8 bits
        return False
    pixels = mask.levels.pixels
    if max(pixels) <= 1:
        return True
    bright_pixels = sum(pixels[value] for value in pixels if value > 127)
    greys = set(pixels) - {0, 255}
    if sum(pixels[value] for value in greys) <= max(_STRAY * bright_pixels, 2):  # two stray pixels are always allowed
        return True
    # Lossy compression and smoothing both leave dark and bright greys along the edges.
    has_soft_edges = mask.lossy or (min(greys) < 128 and max(greys) >= _BRIGHT)
    nearly_black_or_white = sum(pixels[value] for value in pixels if value < 8 or value >= 248)
    # Such a mask still counts if it reaches a bright level, has hardly any areas of middle grey, and over half of its
    # pixels are nearly black or white.
    return (
        has_soft_edges
        and max(pixels) >= _BRIGHT
        and mask.grey_patches <= _STRAY * bright_pixels
        and nearly_black_or_white > pixels.total() / 2
    )


def _has_third_class(masks: Sequence[_Mask]) -> bool:
    """Return whether one value besides black and white fills flat patches in many masks.

    Blemishes and soft edges do not, so such a value is a class. A mask counts if the value has over 0.4 flat patches
    for each of its pixels, and "many" is a tenth of the masks, but at least three.
    """
    masks_with_patches: Counter[int] = Counter()
    for mask in masks:
        if mask.levels and not mask.lossy and max(mask.levels.pixels) > 1:
            pixels, flat = mask.levels
            masks_with_patches.update(value for value in flat.keys() - {0, 255} if flat[value] > 0.4 * pixels[value])
    return max(masks_with_patches.values(), default=0) >= max(len(masks) / 10, 3)


def _binary_code(masks: Sequence[_Mask], notes: list[str]) -> MaskCode | None:
    """Return the code of masks in black and white, or None if they are not."""
    levels = {level for mask in masks if mask.levels for level in mask.levels.pixels}
    if max(levels, default=0) < _BRIGHT or not all(map(_is_two_toned, masks)) or _has_third_class(masks):
        return None
    if levels != {0, 255}:
        notes.append("The masks are black and white, or 0 and 1; any grey is cut at half.")
    elif not any(mask.palette for mask in masks):  # without a palette, the stored values are 0 and 255 too
        return MaskCode({0: 0, 255: 1})
    return MaskCode({})  # an empty code takes 0 and 1 as they are, and cuts any other mask at middle grey


def _require_colours_alike(masks: Sequence[_Mask]) -> None:
    """Refuse a mix of grey masks and coloured masks, or a mix of black backgrounds and transparent ones."""
    # An all-black mask fits either kind, so it does not count as grey.
    grey = [mask.path for mask in masks if mask.values and not mask.palette and set(mask.colours.pixels) - {0}]
    coloured = [mask for mask in masks if mask.values is None]  # those in colours, without a palette
    coloured_have_greys = any(colour > 0 and colour % GREY == 0 for mask in coloured for colour in mask.colours.pixels)
    if grey and coloured and not coloured_have_greys:
        raise ParingError(
            f"{grey[0]} is in greys, but {coloured[0].path} has colours or transparency; save all masks alike"
        )
    black = [mask.path for mask in masks if 0 in mask.colours.pixels]
    transparent = [mask.path for mask in masks if TRANSPARENT in mask.colours.pixels]
    if black and transparent and set(black).isdisjoint(transparent):
        raise ParingError(
            f"the background of {black[-1]} is black, but that of {transparent[-1]} is "
            "transparent; save all masks alike"
        )


def _require_one_coding(masks: Sequence[_Mask], by_colour: bool) -> None:
    """Refuse a mix of masks that hold class numbers and masks that hold greys or colours.

    The two spellings of each class would be taken for two classes.
    """
    if by_colour:
        _require_colours_alike(masks)
    small = {value * GREY if by_colour else value for value in range(_SMALL_NUMBERS)}
    with_numbers, with_greys = [], []
    for mask in masks:
        used = set(mask.counts(by_colour).pixels) - {0, 255, 255 * GREY}  # black and white occur in either coding
        if used and used <= small:
            with_numbers.append(mask.path)
        elif used and used.isdisjoint(small):
            with_greys.append(mask.path)
    # Masks that have both small and large values are in neither list, and suggest that there is only one coding. So the
    # two lists together must be at least as long as the list of all masks with more than one colour.
    non_blank_count = sum(len(mask.colours.pixels) > 1 for mask in masks)
    if with_numbers and with_greys and len(with_numbers) + len(with_greys) >= non_blank_count:
        raise ParingError(
            f"{with_numbers[0]} has class numbers, but {with_greys[0]} has greys or colours; save all masks alike"
        )


def _is_void_beside_classes(masks: Sequence[_Mask]) -> bool:
    """Return whether 255 looks like the void value, and not like a foreground with blemishes.

    It does if, in most masks that have 255, the values other than 0 and 255 cover over a tenth as many pixels as 255.
    """
    counts = [mask.values.pixels for mask in masks if mask.values]
    shares = [(pixels.total() - pixels[0] - pixels[255]) / pixels[255] for pixels in counts if pixels[255]]
    large_shares = [share for share in shares if share > 10 * _STRAY]
    return len(large_shares) > len(shares) / 2


def _class_numbers(values: list[int], classes: ListedClasses, void: Ignore) -> range | None:
    """Return the value of each class, if the masks' values are low enough to be class numbers, or else None.

    `values` are the sorted values in the masks, without the void value.
    """
    highest = values[-1]
    if not classes:  # the classes then count from 0. If 0 is the void value, class 0 is simply never used
        # Class numbers are small, or else at least a quarter of the numbers up to the highest are used.
        return range(highest + 1) if highest < max(4 * len(values), _SMALL_NUMBERS) else None
    if void == 0 and highest == len(classes):  # the listed classes count from 1
        return range(1, highest + 1)
    return range(len(classes)) if highest < len(classes) else None


class _Survey:
    """Counts the values of all the masks together: indices of a palette, grey levels, or colours.

    `by_colour` says that the masks must be read by their colours, because their palettes differ or some have no palette
    and are not grey. `coloured` says that, besides, not all those colours are greys.
    """

    def __init__(self, masks: Sequence[_Mask]) -> None:
        self.masks = masks
        palette_entries = {pair for mask in masks for pair in mask.palette.items()}
        palettes_differ = len(palette_entries) > len(dict(palette_entries))  # an index has two colours
        self.by_colour = palettes_differ or any(mask.values is None for mask in masks)
        stored: Counter[int] = Counter()  # the pixels of each value, as it is read from the masks
        self.flat: Counter[int] = Counter()  # the flat 2 x 2 patches of each such value
        for mask in masks:
            pixels, flat = mask.counts(self.by_colour)
            stored.update(pixels)
            self.flat.update(flat)
        are_greys = self.by_colour and all(colour >= 0 and colour % GREY == 0 for colour in stored)
        self.coloured = self.by_colour and not are_greys
        # Greys that were read as colours are counted in `pixels` by their brightness: 0x070707 as 7. A key of `pixels`
        # times `unit` gives back the value as it is read from a mask.
        self.unit = GREY if are_greys else 1
        self.pixels = Counter({value // self.unit: count for value, count in stored.items()})

    def usual_void(self) -> int:
        """Return the value with which masks of this kind usually mark pixels to ignore."""
        if self.coloured:
            return _VOC_VOID
        return -1 if -1 in self.pixels else 255  # only a file of signed numbers can hold -1

    def name_of(self, value: int) -> str:
        if value == TRANSPARENT:
            return "transparent"
        return f"#{value:06x}" if self.coloured else str(value)

    def may_be_numbers(self, values: list[int], *, guesses_void: bool) -> bool:
        """Return whether the sorted `values`, which leave out the void value, may be class numbers.

        `guesses_void` means that the user has not said which value is void. If 255 then covers more pixels than all the
        other values above 0, it may be a class itself, so the answer needs more evidence: either there are over 8
        values, which use at least half of the numbers up to the highest, or 255 looks like the void value in the masks.
        """
        if guesses_void and self.pixels[255] > sum(self.pixels[value] for value in values if value):
            are_many_and_dense = len(values) > 8 and values[-1] < 2 * len(values)
            return are_many_and_dense or (not self.by_colour and _is_void_beside_classes(self.masks))
        return bool(values) and not self.coloured and values[0] >= 0

    def refuse_strays(self, values: list[int]) -> None:
        """Refuse a value that only a few scattered pixels have, in masks that are mostly flat regions."""
        are_mostly_flat = self.flat.total() > self.pixels.total() / 2
        if not are_mostly_flat:
            return
        for value in values:
            stored = value * self.unit
            if not self.flat[stored] and self.pixels[value] < _FEWEST_PIXELS:
                path = next(mask.path for mask in self.masks if stored in mask.counts(self.by_colour).pixels)
                raise ParingError(
                    f"{path} has the value {self.name_of(value)}, which only {self.pixels[value]} pixels have, "
                    "so it is a stray or a smoothed edge and no class; correct it, or set data.ignore"
                )


def _code_of_classes(survey: _Survey, classes: ListedClasses, ignore: Ignore, notes: list[str]) -> Coding:
    """Return the code and the classes' names, for masks in which each value is a class or marks what to ignore."""
    if survey.coloured and ignore == 255:
        raise ParingError("the masks are in colours, where data.ignore=255 is pure blue; white is 16777215")
    void = survey.usual_void() if ignore == "auto" else ignore
    values = sorted(set(survey.pixels) - {void})
    guesses_void = ignore == "auto" and not survey.coloured
    numbers = None  # the value of each class, if the values are class numbers
    if survey.may_be_numbers(values, guesses_void=guesses_void):
        numbers = _class_numbers(values, classes, void)
    if numbers is not None:
        found_names = list(classes or map(str, numbers))
    elif guesses_void and 255 in survey.pixels:
        # The user has listed as many classes as there are values, so 255 is a class and nothing is ignored.
        if len(classes or ()) == len(survey.pixels):
            return _code_of_classes(survey, classes, None, notes)
        raise ParingError(
            f"the masks have the values {name_some(sorted(survey.pixels), 8)}, so 255 may be a class or mark what to "
            "ignore; set data.ignore=null or data.ignore=255"
        )
    else:  # each distinct grey or colour is a class
        _require_one_coding(survey.masks, survey.by_colour)
        survey.refuse_strays(values)
        found_names = list(map(survey.name_of, values))
    class_names = _class_names(found_names, classes)
    if classes and survey.coloured:
        pairs = name_some([f"{name} is {colour}" for name, colour in zip(classes, found_names, strict=True)], 32)
        notes.append(f"data.classes names the masks' colours in the order of their codes: {pairs}.")
    class_values = numbers or values
    labels = {value * survey.unit: label for label, value in enumerate(class_values)}
    # A void value that was only guessed gives way to a class that has the same value.
    if isinstance(void, int) and (ignore != "auto" or void not in class_values):
        labels[void * survey.unit] = -1
    return MaskCode(labels, survey.by_colour), class_names


def find_code(paths: Iterable[str], classes: ListedClasses, ignore: Ignore, notes: list[str]) -> Coding:
    """Return the masks' code and the classes' names.

    With `ignore="auto"`, the value 255 is ignored if it is too rare to be a class.
    """
    masks = list(map(_read_mask, paths))
    code = _binary_code(masks, notes) if ignore in ("auto", None) else None
    if code is not None:
        return code, _class_names(_BINARY, classes)
    for mask in masks:
        if mask.lossy:
            raise ParingError(
                f"{mask.path} is a JPEG or another lossy file, which changes the classes' values; save masks as PNG"
            )
    return _code_of_classes(_Survey(masks), classes, ignore, notes)


def _class_names(names: list[str], classes: ListedClasses) -> list[str]:
    """Return the user's `classes` in place of the `names` that were found, and refuse too many or too few."""
    if len(names) > MAX_CLASSES:
        raise ParingError(f"the masks have {len(names)} classes, over the limit of {MAX_CLASSES}; were they smoothed?")
    if len(names) < 2 or (classes and len(classes) != len(names)):
        wanted = f"data.classes has {len(classes)}" if classes else "segmentation needs two"
        lists_one_fewer = classes and len(classes) == len(names) - 1
        hint = ". If 0 marks what is unlabelled, set data.ignore=0" if lists_one_fewer else ""
        raise ParingError(f"the masks have {len(names)} classes ({name_some(names)}), but {wanted}{hint}")
    return list(classes or names)
