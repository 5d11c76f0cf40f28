"""From a table's labels, as people type them, to class indices or numbers. Two readings of a column are refused."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence

from paring.data.images.folders import plain_name
from paring.errors import ParingError, name_some

MAX_CLASSES = 50_000
_PLAIN = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE | re.ASCII)
_UNITS = re.compile(r"(?<=^)[$€£¥]\s*|(?<=^[-+])[$€£¥]\s*|\s*[%$€£¥]$")
# The pattern of a number for each decimal mark. The other mark, a space or an apostrophe may part its thousands.
_FORMS = {
    mark: re.compile(
        rf"[-+]?((\d+|[1-9]\d{{0,2}}([{other} ']\d{{3}})+)([{mark}]\d*)?|[{mark}]\d+)(e[-+]?\d+)?", re.I | re.A
    )
    for mark, other in (".,", ",.")
}
_MARKS = {"point": ".", "comma": ","}
_NO_VALUE = re.compile(r"[#<(\[]?(n[/.]?a\.?|nan|null)[>)\]]?|#[\w/]+[!?]|\\n|\?|--?|\.")
_HEADINGS = re.compile(r"(class|label|categor(y|ies)|target|name)(e?s)?( ?names?)?")
_FEW = 20  # values, which may well be classes if they repeat
_SAY_WHICH = "say which with task=regression or task=classification"


def _normalised(label: str) -> str:
    return unicodedata.normalize("NFKC", label).replace("\N{MINUS SIGN}", "-")


def number_in(label: str) -> float | None:
    """Return the plain, finite number that a label is, or None. A spreadsheet may write a decimal comma."""
    text = _normalised(label)
    if not _PLAIN.fullmatch(text):
        return None
    value = float(text.replace(",", "."))
    return value if math.isfinite(value) else None


def _formatted_number(label: str, mark: str) -> float | None:
    """Read a number with `mark` for decimals, and perhaps marks for thousands, a currency or a per cent sign."""
    text = _UNITS.sub("", _normalised(label))
    if not _FORMS[mark].fullmatch(text):
        return None
    value = float(re.sub(rf"[^-+\deE{mark}]", "", text).replace(",", "."))
    return value if math.isfinite(value) else None


def _is_number(label: str) -> bool:
    return any(_formatted_number(label, mark) is not None for mark in _FORMS)


def label_key(label: str) -> str:
    """Return what all spellings of a label share, as `1` and `1.0` do, or `Positive` and `positive`."""
    if re.fullmatch(r"\d{1,100}", label, re.ASCII):  # a long number would lose digits as a float
        return str(int(label))
    value = number_in(label)
    return str(int(value)) if value is not None and value.is_integer() else plain_name(_normalised(label))


def _is_padded(label: str) -> bool:
    """Return whether a label has a leading zero, as a code such as 007 has."""
    return bool(re.match(r"0\d", label))


def _whole_numbers_are_classes(counts: Counter[float]) -> bool:
    """Return whether these are a few values that repeat, or count up from 0 or 1 and nearly all repeat."""
    rare = sum(count == 1 for count in counts.values())
    counted = -1 <= min(counts) <= 1 and max(counts) < 1.25 * len(counts)
    if len(counts) <= _FEW // 2:
        return counted or counts.total() >= 2 * len(counts)
    return counted and rare <= len(counts) / 5


def _may_be_two_classes(label: str) -> bool:
    """Return whether a label such as `3,12` may list two classes in rising order."""
    match = re.fullmatch(r"(\d{1,2}),([1-9]\d?)", label)
    return match is not None and int(match[1]) < int(match[2])


def _decimals_may_be_codes(labels: Counter[str], values: Collection[float], decimal: str | None) -> bool:
    """Return whether labels with decimals may be codes or lists of classes. `values` are their distinct numbers."""
    places = max(len(re.findall(r"(?<=[.,])\d+|$", label)[0]) for label in labels)
    scattered = (max(values) - min(values)) * 10**places > 100 * len(values) and labels.total() >= 5 * len(values)
    few = len(values) <= _FEW and labels.total() >= 2 * len(values)
    with_commas = [label for label in labels if "," in label]
    lists = decimal is None and bool(with_commas) and all(map(_may_be_two_classes, with_commas))
    fractions = [label for label in labels if re.fullmatch(r"\d+\.\d*[1-9]0*", label)]
    sections = len({label.rstrip("0") for label in fractions}) < len(fractions)  # as 2.1 and 2.10
    return few or scattered or sections or lists or any(map(_is_padded, labels))


def are_measurements(labels: Sequence[str], decimal: str | None = None) -> bool:
    """Return whether the labels are numbers to predict, and not classes. Refuse those that may be either."""
    counts = Counter(labels)
    words = Counter({label: count for label, count in counts.items() if not _is_number(label)})
    if 0 < words.total() < len(labels) / 2:
        raise ParingError(
            f"most labels are numbers, but not {name_some(sorted(map(repr, words)), 3)}; "
            "correct those rows, or say that they are classes, with task=classification or data.classes"
        )
    if len(words) > _FEW and 2 * sum(bool(re.search(r"\d[.,]\d", label)) for label in words) > len(words):
        raise ParingError(
            f"the labels {name_some(sorted(words), 3)} may be amounts or classes. Write amounts as plain numbers, "
            "with no unit, or set task=classification"
        )
    if words:
        return False
    values = Counter(numbers_of(labels, "of the labels", decimal))
    some = name_some(sorted(counts), 4)
    if all(value.is_integer() for value in values):
        if all(number_in(label) is not None for label in counts) and _whole_numbers_are_classes(values):
            return False
        raise ParingError(
            f"the {len(values):,} whole numbers among the labels ({some}) may be amounts or classes; {_SAY_WHICH}"
        )
    if _decimals_may_be_codes(counts, values, decimal):
        raise ParingError(f"the labels {some} may be amounts, or codes or lists of classes; {_SAY_WHICH}")
    return True


def numbers_of(labels: Sequence[str], column: str, decimal: str | None = None) -> list[float]:
    """Return the labels as numbers, with one mark for decimals in all. `decimal` names it, where both would fit."""
    distinct = sorted(set(labels))
    if words := [repr(label) for label in distinct if not _is_number(label)]:
        raise ParingError(f"regression needs numbers, but the column {column} holds {name_some(words, 3)}")
    marks = [_MARKS[decimal]] if decimal else list(_FORMS)
    readings = [{label: _formatted_number(label, mark) for label in distinct} for mark in marks]
    fitting = [reading for reading in readings if None not in reading.values()]
    if not fitting:
        odd = [next(label for label in distinct if reading[label] is None) for reading in readings]
        raise ParingError(
            f"in the column {column}, {name_some(odd)} do not have one mark for decimals; see data.decimal"
        )
    differing = [label for label in distinct if fitting[0][label] != fitting[-1][label]]
    # Three decimals in every cell are how programs write floats, unless they are all as round as thousands tend to be.
    floats = (
        len(differing) == len(distinct)
        and all("." in label and number_in(label) is not None for label in distinct)
        and not all(label.endswith("0") for label in distinct)
    )
    if differing and not floats:
        raise ParingError(
            f"in the column {column}, the mark in {differing[0]} may be for decimals or thousands; "
            "set data.decimal=point or data.decimal=comma"
        )
    have_signs = {label.endswith("%") for label in distinct if label != "0"}
    if len(have_signs) > 1:
        raise ParingError(f"in the column {column}, only some numbers have a per cent sign; write them all alike")
    return [fitting[0][label] or 0.0 for label in labels]


def require_plain_classes(labels: Collection[str]) -> None:
    """Refuse labels that may or may not be classes of their own. `data.classes` settles that."""
    settle = "correct those rows, or list every class in data.classes"
    keys = {label: label_key(label) for label in labels}
    known = set(keys.values())
    missing = [label for label, key in keys.items() if _NO_VALUE.fullmatch(key)]
    negative = [label for label, key in keys.items() if key.startswith("-") and number_in(label) is not None]
    if len(negative) == 1 and re.fullmatch(r"-(1|100|99+)", keys[negative[0]]) and known != {"-1", "1"}:
        missing += negative
    if missing and known != {"+", "-"}:
        raise ParingError(f"the labels {name_some(sorted(missing))} may be classes, or mark rows without one; {settle}")
    for label in labels:
        parts = re.split(r"\s*[,;|]\s*", label)
        if len(parts) > 1 and all(label_key(part) in known for part in parts):
            raise ParingError(f"the label {label!r} may be one class, or several, of which a row takes one; {settle}")
    padded = {key: label for label, key in keys.items() if _is_padded(label)}
    for label, key in keys.items():
        if len(padded.get(key, label).partition(".")[0]) != len(label.partition(".")[0]):
            raise ParingError(f"the labels {padded[key]} and {label} may be one class or two; {settle}")


def found_classes(labels: Sequence[str]) -> list[str]:
    """Return the distinct classes, sorted. Numbers go by their value; names and codes keep their first spelling."""
    spelled = {label_key(label): label for label in reversed(dict.fromkeys(labels))}
    if len(spelled) > MAX_CLASSES:
        raise ParingError(f"the labels have {len(spelled):,} values, over the limit of {MAX_CLASSES:,}; see data.label")
    if all(number_in(key) is not None for key in spelled):
        ordered = sorted(spelled, key=lambda key: number_in(key) or 0.0)
        return [spelled[key] if _is_padded(spelled[key]) or spelled[key].endswith(".00") else key for key in ordered]
    return [spelled[key] for key in sorted(spelled)]


def require_no_heading(classes: Sequence[str], labels: Collection[str], column: str) -> None:
    """Refuse a list of classes that seems to start with a heading, which would shift every label by one."""
    keys = set(map(label_key, labels))
    first = label_key(classes[0])
    by_place = keys.isdisjoint(map(label_key, classes)) and keys <= set(map(str, range(len(classes) - 1)))
    alone = keys == set(map(label_key, classes[1:]))
    if first not in keys and (by_place or alone or _HEADINGS.fullmatch(first) or first == plain_name(column)):
        raise ParingError(
            f"data.classes starts with {classes[0]!r}, and has more classes than the labels do. If that is a heading, "
            "remove it; if not, write the labels as the classes' names, and give that class a row"
        )


def indices_in(classes: Sequence[str], labels: Sequence[str]) -> dict[str, int] | None:
    """Return the class of each label: all by name, or else all by their place from 0. Return None if neither fits."""
    spelled = {name: index for index, name in enumerate(classes)}
    if spelled.keys() >= set(labels):
        return spelled
    keys = {label: label_key(label) for label in set(labels)}
    by_name = {label_key(name): index for index, name in enumerate(classes)}
    if by_name.keys() >= set(keys.values()):
        return {label: spelled.get(label, by_name[key]) for label, key in keys.items()}
    are_places = set(keys.values()) <= set(map(str, range(len(classes))))
    if are_places and any(number_in(name) is None for name in classes):
        return {label: int(key) for label, key in keys.items()}
    return None
