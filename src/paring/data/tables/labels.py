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
    """A plain number. A spreadsheet may write a decimal comma."""
    value = float(text.replace(",", ".")) if _PLAIN.fullmatch(text := _normalised(label)) else math.nan
    return value if math.isfinite(value) else None


def _formatted_number(label: str, mark: str) -> float | None:
    """With `mark` for decimals, and perhaps marks for thousands, a currency or a per cent sign."""
    if not _FORMS[mark].fullmatch(text := _UNITS.sub("", _normalised(label))):
        return None
    value = float(re.sub(rf"[^-+\deE{mark}]", "", text).replace(",", "."))
    return value if math.isfinite(value) else None


def _is_number(label: str) -> bool:
    return any(_formatted_number(label, mark) is not None for mark in _FORMS)


def label_key(label: str) -> str:
    """What `1` and `1.0` share, or `Positive` and `positive`."""
    if re.fullmatch(r"\d{1,100}", label, re.ASCII):  # a long number would lose digits as a float
        return str(int(label))
    value = number_in(label)
    return str(int(value)) if value is not None and value.is_integer() else plain_name(_normalised(label))


def _is_padded(label: str) -> bool:
    return bool(re.match(r"0\d", label))


def _whole_numbers_are_classes(counts: Counter[float]) -> bool:
    """A few values that repeat, or numbers that count up from 0 or 1 and nearly all repeat."""
    rare = sum(count == 1 for count in counts.values())
    counted = -1 <= min(counts) <= 1 and max(counts) < 1.25 * len(counts)
    if len(counts) <= _FEW // 2:
        return counted or counts.total() >= 2 * len(counts)
    return counted and rare <= len(counts) / 5


def are_measurements(labels: Sequence[str], decimal: str | None = None) -> bool:
    """Whether the labels are numbers to predict, and not classes. Raises where they may be either."""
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
    places = max(len(re.findall(r"(?<=[.,])\d+|$", label)[0]) for label in counts)
    scattered = (max(values) - min(values)) * 10**places > 100 * len(values) and len(labels) >= 5 * len(values)
    few = len(values) <= _FEW and len(labels) >= 2 * len(values)
    lists = [label for label in counts if "," in label]
    listed = lists and all(
        re.fullmatch(r"\d{1,2},[1-9]\d?", s) and int(s.partition(",")[0]) < int(s.partition(",")[2]) for s in lists
    )
    fractions = [label for label in counts if re.fullmatch(r"\d+\.\d*[1-9]0*", label)]
    sections = len({label.rstrip("0") for label in fractions}) < len(fractions)  # as 2.1 and 2.10
    if few or scattered or sections or (listed and decimal is None) or any(map(_is_padded, counts)):
        raise ParingError(f"the labels {some} may be amounts, or codes or lists of classes; {_SAY_WHICH}")
    return True


def numbers_of(labels: Sequence[str], column: str, decimal: str | None = None) -> list[float]:
    """One mark for decimals holds for the whole column. `decimal` names it, where both would fit."""
    distinct = sorted(set(labels))
    if words := [repr(label) for label in distinct if not _is_number(label)]:
        raise ParingError(f"regression needs numbers, but the column {column} holds {name_some(words, 3)}")
    marks = [_MARKS[decimal]] if decimal else list(_FORMS)
    readings = [{label: _formatted_number(label, mark) for label in distinct} for mark in marks]
    if not (fitting := [reading for reading in readings if None not in reading.values()]):
        odd = [label for reading in readings for label in [key for key in distinct if reading[key] is None][:1]]
        raise ParingError(
            f"in the column {column}, {name_some(odd)} do not have one mark for decimals; see data.decimal"
        )
    differing = [label for label in distinct if fitting[0][label] != fitting[-1][label]]
    # Three decimals in every cell are how programs write floats, unless they are all as round as thousands tend to be.
    floats = (
        len(differing) == len(distinct)
        and all("." in s and number_in(s) is not None for s in distinct)
        and not all(s.endswith("0") for s in distinct)
    )
    if differing and not floats:
        raise ParingError(
            f"in the column {column}, the mark in {differing[0]} may be for decimals or thousands; "
            "set data.decimal=point or data.decimal=comma"
        )
    if 0 < sum(label.endswith("%") for label in distinct) < len(distinct) - ("0" in distinct):
        raise ParingError(f"in the column {column}, only some numbers have a per cent sign; write them all alike")
    return [fitting[0][label] or 0.0 for label in labels]


def require_plain_classes(labels: Collection[str]) -> None:
    """Refuse labels that may or may not be classes of their own. `data.classes` settles that."""
    settle = "correct those rows, or list every class in data.classes"
    keys = {label: label_key(label) for label in labels}
    known = set(keys.values())
    missing = [label for label, key in keys.items() if _NO_VALUE.fullmatch(key)]
    negative = [label for label, key in keys.items() if key.startswith("-") and number_in(label) is not None]
    if len(negative) == 1 and re.fullmatch(r"-(1|100|99+)", keys[negative[0]]) and set(keys.values()) != {"-1", "1"}:
        missing += negative
    if missing and set(keys.values()) != {"+", "-"}:
        raise ParingError(f"the labels {name_some(sorted(missing))} may be classes, or mark rows without one; {settle}")
    for label in labels:
        if len(parts := re.split(r"\s*[,;|]\s*", label)) > 1 and all(label_key(part) in known for part in parts):
            raise ParingError(f"the label {label!r} may be one class, or several, of which a row takes one; {settle}")
    padded = {key: label for label, key in keys.items() if _is_padded(label)}
    for label, key in keys.items():
        if len(padded.get(key, label).partition(".")[0]) != len(label.partition(".")[0]):
            raise ParingError(f"the labels {padded[key]} and {label} may be one class or two; {settle}")


def found_classes(labels: Sequence[str]) -> list[str]:
    """Sorted: numbers by their value, and names and codes as they are first spelled."""
    spelled = {label_key(label): label for label in reversed(dict.fromkeys(labels))}
    if len(spelled) > MAX_CLASSES:
        raise ParingError(f"the labels have {len(spelled):,} values, over the limit of {MAX_CLASSES:,}; see data.label")
    if all(number_in(key) is not None for key in spelled):
        ordered = sorted(spelled, key=lambda key: number_in(key) or 0.0)
        return [spelled[key] if _is_padded(spelled[key]) or spelled[key].endswith(".00") else key for key in ordered]
    return [spelled[key] for key in sorted(spelled)]


def require_no_heading(classes: Sequence[str], labels: Collection[str], column: str) -> None:
    """A heading in a list of classes would shift every label by one."""
    keys, first = set(map(label_key, labels)), label_key(classes[0])
    by_place = keys.isdisjoint(map(label_key, classes)) and keys <= set(map(str, range(len(classes) - 1)))
    alone = keys == set(map(label_key, classes[1:]))
    if first not in keys and (by_place or alone or _HEADINGS.fullmatch(first) or first == plain_name(column)):
        raise ParingError(
            f"data.classes starts with {classes[0]!r}, and has more classes than the labels do. If that is a heading, "
            "remove it; if not, write the labels as the classes' names, and give that class a row"
        )


def indices_in(classes: Sequence[str], labels: Sequence[str]) -> dict[str, int] | None:
    """The class of each label: all by name, or else all by their place from 0. None if neither fits."""
    if (spelled := {name: index for index, name in enumerate(classes)}).keys() >= set(labels):
        return spelled
    keys, by_name = {label: label_key(label) for label in set(labels)}, {label_key(n): i for i, n in enumerate(classes)}
    for places in (by_name, {str(index): index for index in range(len(classes))}):
        if places.keys() >= set(keys.values()):
            return {
                label: spelled.get(label, places[key]) if places is by_name else places[key]
                for label, key in keys.items()
            }
        if all(number_in(name) is not None for name in classes):
            break
    return None
