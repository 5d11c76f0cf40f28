"""From a table's labels, as people type them, to class indices or numbers."""

import math
import re
import unicodedata
from collections.abc import Sequence

from paring.data.folders import plain_name
from paring.errors import ParingError, name_some

MAX_CLASSES = 50_000
_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE | re.ASCII)


def number_in(label: str) -> float | None:
    """A spreadsheet may write a decimal comma."""
    label = unicodedata.normalize("NFKC", label).replace("\N{MINUS SIGN}", "-")
    value = float(label.replace(",", ".")) if _NUMBER.fullmatch(label) else math.nan
    return value if math.isfinite(value) else None


def label_key(label: str) -> str:
    """What `1` and `1.0` share, or `Positive` and `positive`."""
    value = number_in(label)
    return (
        str(int(value))
        if value is not None and value.is_integer()
        else plain_name(unicodedata.normalize("NFKC", label))
    )


def are_measurements(labels: Sequence[str]) -> bool:
    """Raises where a few words stand among numbers: they may be classes, or cells without a value."""
    values = {label: number_in(label) for label in set(labels)}
    words = [label for label in labels if values[label] is None]
    if 0 < len(words) < len(labels) / 2:
        raise ParingError(
            f"most labels are numbers, but not {name_some(sorted(map(repr, set(words))), 3)}; "
            "correct those rows, or say that they are classes, with task=classification or data.classes"
        )
    return not words and not all(value.is_integer() for value in values.values() if value is not None)


def numbers_of(labels: Sequence[str], column: str) -> list[float]:
    values = {label: number_in(label) for label in set(labels)}
    if words := sorted(repr(label) for label, value in values.items() if value is None):
        raise ParingError(f"regression needs numbers, but the column {column} holds {name_some(words, 3)}")
    commas = sorted(label for label in values if "," in label)
    if commas and all(re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", label) for label in commas):
        raise ParingError(f"in the column {column}, the comma of {commas[0]} may mark decimals or thousands; remove it")
    return [values[label] or 0.0 for label in labels]


def found_classes(labels: Sequence[str]) -> list[str]:
    """Sorted: numbers by their value, and names as they are first spelled."""
    spelled = {label_key(label): label for label in reversed(dict.fromkeys(labels))}
    if len(spelled) > MAX_CLASSES:
        raise ParingError(f"the labels have {len(spelled):,} values, over the limit of {MAX_CLASSES:,}; see data.label")
    if all(number_in(key) is not None for key in spelled):
        return sorted(spelled, key=lambda key: number_in(key) or 0.0)
    return [spelled[key] for key in sorted(spelled)]


def indices_in(classes: Sequence[str], labels: Sequence[str]) -> dict[str, int] | None:
    """The class of each label: all by name, or else all by their place from 0. None if neither fits."""
    keys, by_name = {label: label_key(label) for label in set(labels)}, {label_key(n): i for i, n in enumerate(classes)}
    for places in (by_name, {str(index): index for index in range(len(classes))}):
        if places.keys() >= set(keys.values()):
            return {label: places[key] for label, key in keys.items()}
        if all(number_in(name) is not None for name in classes):
            break
    return None
