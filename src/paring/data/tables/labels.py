"""Turning a table's labels, as people type them, into class indices or numbers.

A column that could be read in two ways is refused, and the user is asked to choose. A `decimal` argument is the
setting `data.decimal`: "point", "comma", or None to work the decimal mark out from the labels.
"""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from paring.data.images.folders import plain_name
from paring.errors import ParingError, name_some

MAX_CLASSES = 50_000
_PLAIN_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE | re.ASCII)
_UNITS = re.compile(
    r"(?<=^)[$€£¥]\s*"  # a currency sign at the start, as in $5
    r"|(?<=^[-+])[$€£¥]\s*"  # the same after a sign, as in -$5
    r"|\s*[%$€£¥]$"  # a currency or per cent sign at the end, as in 5 %
)
# The pattern of a number for each decimal mark. The other mark, a space or an apostrophe may separate thousands.
_NUMBER_PATTERNS = {
    mark: re.compile(
        r"[-+]?"
        rf"((\d+|[1-9]\d{{0,2}}([{other} ']\d{{3}})+)"  # the whole part, as in 1234 or 1,234
        rf"([{mark}]\d*)?"  # and perhaps decimals after it,
        rf"|[{mark}]\d+)"  # or else decimals alone, as in .5
        r"(e[-+]?\d+)?",  # an exponent
        re.IGNORECASE | re.ASCII,
    )
    for mark, other in ((".", ","), (",", "."))
}
_DECIMAL_MARKS = {"point": ".", "comma": ","}
# The ways in which people and programs mark a missing value. It is matched against labels in lower case.
_NO_VALUE = re.compile(
    r"[#<(\[]?(n[/.]?a\.?|nan|null)[>)\]]?"  # n/a, NaN or null, also as in #N/A, <NA> and (null)
    r"|#[\w/]+[!?]"  # a spreadsheet's error, such as #DIV/0!
    r"|\\n"  # a database's \N
    r"|\?|--?|\."  # a question mark, one or two dashes, or a point
)
# What the heading above a list of classes may say, such as "label", "categories" or "class names".
_HEADINGS = re.compile(r"(class|label|categor(y|ies)|target|name)(e?s)?( ?names?)?")
_CODE = re.compile(r"0\d.*|.*\.00")  # a number that is spelled as a code, such as 007 or 1.00
_FEW_CLASSES = 20  # up to this many distinct values may well be classes, if they repeat
_SAY_WHICH = "say which with task=regression or task=classification"


def _normalised(label: str) -> str:
    """Replace typographic forms, such as full-width digits and the minus sign, by their plain ones."""
    return unicodedata.normalize("NFKC", label).replace("\N{MINUS SIGN}", "-")


def number_in(label: str) -> float | None:
    """Return the label as a float if it is a plain, finite number, or else None. It may have a decimal comma."""
    text = _normalised(label)
    mark = "," if "," in text else "."
    return _formatted_number(text, mark) if _PLAIN_NUMBER.fullmatch(text) else None


def _are_plain_numbers(labels: Iterable[str]) -> bool:
    return None not in map(number_in, labels)


def _formatted_number(label: str, mark: str) -> float | None:
    """Return the label as a float, or None if it is no finite number with `mark` as its decimal mark.

    It may also have separators for thousands, and a currency or a per cent sign.
    """
    text = _UNITS.sub("", _normalised(label))
    if not _NUMBER_PATTERNS[mark].fullmatch(text):
        return None
    # Drop the separators for thousands, and make a decimal comma a point.
    value = float(re.sub(rf"[^-+\deE{mark}]", "", text).replace(",", "."))
    return value if math.isfinite(value) else None


def _is_number(label: str) -> bool:
    return any(_formatted_number(label, mark) is not None for mark in _NUMBER_PATTERNS)


def label_key(label: str) -> str:
    """Return a key that is equal for all spellings of a label, such as `1` and `1.0`, or `Positive` and `positive`."""
    if re.fullmatch(r"\d{1,100}", label, re.ASCII):  # a long number would lose digits as a float
        return str(int(label))
    value = number_in(label)
    if value is not None and value.is_integer():
        return str(int(value))
    return plain_name(_normalised(label))  # in lower case, and with spaces for underscores


def _is_zero_padded(label: str) -> bool:
    """Return whether a label has a leading zero, as a code such as 007 has."""
    return bool(re.match(r"0\d", label))


def _length_before_point(label: str) -> int:
    return len(label.partition(".")[0])


def _whole_numbers_are_classes(counts: Counter[float]) -> bool:
    """Return whether labels that are whole numbers look like classes. `counts` says how often each number occurs.

    Up to ten distinct numbers do if they count up from about 0, or if they repeat. More numbers must both count up and
    nearly all repeat.
    """
    unrepeated = list(counts.values()).count(1)
    counts_up = -1 <= min(counts) <= 1 and max(counts) < 1.25 * len(counts)  # from -1, 0 or 1, with few gaps
    if len(counts) <= _FEW_CLASSES // 2:
        return counts_up or counts.total() >= 2 * len(counts)  # on average, each occurs at least twice
    return counts_up and unrepeated <= len(counts) / 5


def _may_be_two_classes(label: str) -> bool:
    """Return whether a label such as `3,12` may list two classes in rising order."""
    match = re.fullmatch(r"(\d{1,2}),([1-9]\d?)", label)
    return match is not None and int(match[1]) < int(match[2])


def _decimals_may_be_codes(labels: Counter[str], values: Collection[float], decimal: str | None) -> bool:
    """Return whether labels with decimals may be codes or lists of classes. `values` are their distinct numbers."""
    # The pattern finds a label's digits after its mark, or else the empty text at its end.
    decimal_places = max(len(re.findall(r"(?<=[.,])\d+|$", label)[0]) for label in labels)
    repeats = labels.total() / len(values)  # how often a value occurs, on average
    # Measurements would spread over their range. These values repeat often, although they are under 1 in 100 of the
    # numbers that their range and digits allow, as when 250.01, 401.9 and 786.5 come again and again.
    are_scattered = repeats >= 5 and (max(values) - min(values)) * 10**decimal_places > 100 * len(values)
    are_few = repeats >= 2 and len(values) <= _FEW_CLASSES
    with_commas = [label for label in labels if "," in label]
    are_lists = decimal is None and bool(with_commas) and all(map(_may_be_two_classes, with_commas))
    fractions = [label for label in labels if re.fullmatch(r"\d+\.\d*[1-9]0*", label)]  # such as 2.10, but not 2.00
    # Labels such as 2.1 and 2.10 are equal as numbers, so having both suggests numbered sections.
    are_sections = len({label.rstrip("0") for label in fractions}) < len(fractions)
    return are_few or are_scattered or are_sections or are_lists or any(map(_is_zero_padded, labels))


def are_measurements(labels: Sequence[str], decimal: str | None = None) -> bool:
    """Return whether the labels are numbers to predict, and not classes. Refuse labels that may be either.

    `decimal` is the setting `data.decimal`.
    """
    counts = Counter(labels)
    non_numbers = Counter({label: count for label, count in counts.items() if not _is_number(label)})
    if 0 < non_numbers.total() < len(labels) / 2:
        raise ParingError(
            f"most labels are numbers, but not {name_some(sorted(map(repr, non_numbers)), 3)}; "
            "correct those rows, or say that they are classes, with task=classification or data.classes"
        )
    with_decimals = [label for label in non_numbers if re.search(r"\d[.,]\d", label)]
    # There are many distinct labels, and over half of them contain a decimal number, as "3.5 kg" does.
    if len(non_numbers) > _FEW_CLASSES and len(with_decimals) > len(non_numbers) / 2:
        raise ParingError(
            f"the labels {name_some(sorted(non_numbers), 3)} may be amounts or classes. Write amounts as plain "
            "numbers, with no unit, or set task=classification"
        )
    if non_numbers:
        return False
    # The column's name is not known here, so a message says "the column of the labels".
    values = Counter(numbers_of(labels, "of the labels", decimal))
    examples = name_some(sorted(counts), 4)
    if all(map(float.is_integer, values)):
        if _are_plain_numbers(counts) and _whole_numbers_are_classes(values):
            return False
        raise ParingError(
            f"the {len(values):,} whole numbers among the labels ({examples}) may be amounts or classes; {_SAY_WHICH}"
        )
    if _decimals_may_be_codes(counts, values, decimal):
        raise ParingError(f"the labels {examples} may be amounts, or codes or lists of classes; {_SAY_WHICH}")
    return True


def numbers_of(labels: Sequence[str], column: str, decimal: str | None = None) -> list[float]:
    """Return the labels as numbers. All must use the same decimal mark.

    `decimal` names that mark as "point" or "comma", and is needed only if both fit. `column` is for error messages.
    """
    distinct = sorted(set(labels))
    if non_numbers := [repr(label) for label in distinct if not _is_number(label)]:
        raise ParingError(f"regression needs numbers, but the column {column} holds {name_some(non_numbers, 3)}")
    marks = [_DECIMAL_MARKS[decimal]] if decimal else _NUMBER_PATTERNS
    # A reading has each label's number under one mark, or None where the label is no number under that mark.
    readings = [{label: _formatted_number(label, mark) for label in distinct} for mark in marks]
    fitting = [reading for reading in readings if None not in reading.values()]
    if not fitting:
        misfits = [next(label for label in distinct if reading[label] is None) for reading in readings]
        raise ParingError(
            f"in the column {column}, {name_some(misfits)} do not have one mark for decimals; see data.decimal"
        )
    # If both marks fit, these are the labels whose value depends on the mark, as that of 1.234 does.
    differing = [label for label in distinct if fitting[0][label] != fitting[-1][label]]
    # If every cell has a point and three digits, a program probably wrote them as floats. But if they all end in 0, as
    # round thousands do, the user must say.
    are_plain_floats = (
        differing == distinct
        and _are_plain_numbers(distinct)
        and all("." in label for label in distinct)
        and not all(label.endswith("0") for label in distinct)
    )
    if differing and not are_plain_floats:
        raise ParingError(
            f"in the column {column}, the mark in {differing[0]} may be for decimals or thousands; "
            "set data.decimal=point or data.decimal=comma"
        )
    has_per_cent = {label.endswith("%") for label in distinct if label != "0"}  # a bare 0 fits either way
    if len(has_per_cent) > 1:
        raise ParingError(f"in the column {column}, only some numbers have a per cent sign; write them all alike")
    # Where both marks fit, the point comes first. No value is None here, and `or 0.0` tells the type checker so.
    return [fitting[0][label] or 0.0 for label in labels]


def refuse_doubtful_classes(labels: Collection[str]) -> None:
    """Refuse labels that are doubtful as classes, and ask the user to list the classes in `data.classes`.

    Such a label may mark a missing value, list several classes, or differ from another only by leading zeros.
    """
    advice = "correct those rows, or list every class in data.classes"
    keys = {label: label_key(label) for label in labels}
    distinct_keys = set(keys.values())
    missing_marks = [label for label in labels if _NO_VALUE.fullmatch(keys[label])]
    negative = [label for label in labels if keys[label].startswith("-") and number_in(label) is not None]
    # A lone negative label such as -1, -100 or -999 often marks a missing value, but not in the pair -1 and 1.
    if len(negative) == 1 and re.fullmatch(r"-(1|100|99+)", keys[negative[0]]) and distinct_keys != {"-1", "1"}:
        missing_marks += negative
    if missing_marks and distinct_keys != {"+", "-"}:  # beside "+" alone, "-" is a class
        raise ParingError(
            f"the labels {name_some(sorted(missing_marks))} may be classes, or mark rows without one; {advice}"
        )
    for label in labels:
        parts = re.split(r"\s*[,;|]\s*", label)
        if len(parts) > 1 and all(label_key(part) in distinct_keys for part in parts):
            raise ParingError(f"the label {label!r} may be one class, or several, of which a row takes one; {advice}")
    padded = {keys[label]: label for label in filter(_is_zero_padded, labels)}  # such as {"7": "007"}
    for label, key in keys.items():
        if key in padded and _length_before_point(padded[key]) != _length_before_point(label):
            raise ParingError(f"the labels {padded[key]} and {label} may be one class or two; {advice}")


def found_classes(labels: Sequence[str]) -> list[str]:
    """Return the distinct classes among the labels, sorted by their value if all are numbers, or else by name.

    Each class is spelled as where it first occurs. But if all are numbers, each is spelled as its `label_key`, except
    for codes such as 007 and 1.00.
    """
    spellings = {label_key(label): label for label in reversed(dict.fromkeys(labels))}  # the first one wins
    if len(spellings) > MAX_CLASSES:
        raise ParingError(
            f"the labels have {len(spellings):,} values, over the limit of {MAX_CLASSES:,}; see data.label"
        )
    if _are_plain_numbers(spellings):
        ordered = sorted(spellings, key=lambda key: number_in(key) or 0.0)  # never None, as all are numbers
        return [spellings[key] if _CODE.fullmatch(spellings[key]) else key for key in ordered]
    return [spellings[key] for key in sorted(spellings)]


def require_no_heading(classes: Sequence[str], labels: Collection[str], column: str) -> None:
    """Refuse a list of classes that seems to start with a heading, which would shift every label by one.

    `labels` are the cells of the table's column of labels, and `column` is that column's name.
    """
    keys = set(map(label_key, labels))
    first, *others = map(label_key, classes)
    # The labels count from 0, and would still all have a class if the first one were not there.
    are_indices = keys.isdisjoint(others) and keys.issubset(map(str, range(len(others))))
    only_first_unused = keys == set(others)
    # The first class is suspect if no label uses it, and either the labels do without it or it reads like a heading.
    if first not in keys and (
        are_indices or only_first_unused or _HEADINGS.fullmatch(first) or first == plain_name(column)
    ):
        raise ParingError(
            f"data.classes starts with {classes[0]!r}, and has more classes than the labels do. If that is a heading, "
            "remove it; if not, write the labels as the classes' names, and give that class a row"
        )


def indices_in(classes: Sequence[str], labels: Sequence[str]) -> dict[str, int] | None:
    """Return a mapping from each label to the index of its class, or None if the labels do not fit the classes.

    Either all the labels name a class, or all are indices of classes, counted from 0. They are not read as indices if
    the classes' names are all numbers themselves.
    """
    by_spelling = {name: index for index, name in enumerate(classes)}
    keys = {label: label_key(label) for label in set(labels)}
    by_key = {label_key(name): index for index, name in enumerate(classes)}
    used = set(keys.values())
    if used.issubset(by_key):
        return {label: by_spelling.get(label, by_key[key]) for label, key in keys.items()}
    are_indices = used.issubset(map(str, range(len(classes))))
    if are_indices and not _are_plain_numbers(classes):
        return {label: int(key) for label, key in keys.items()}
    return None
