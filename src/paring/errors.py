"""Paring's errors and its warning, and helpers that word their messages."""

import warnings
from collections.abc import Collection
from difflib import get_close_matches


class ParingError(ValueError):
    """An error that the user can put right. Commands show the message without a traceback."""


class HopelessError(ParingError):
    """A run has failed in a way that resuming it would only repeat."""


class WrongFileError(HopelessError):
    """An export does not compute what its model does, so it is not written."""

    def __str__(self) -> str:
        return f"there is no file to ship, since {super().__str__()}"


class NoPlainWeightsError(ParingError):
    """The compressed weights cannot be put into the uncompressed class."""


class NothingScoredError(ParingError):
    """No sample, token or pixel has a label."""


class NothingToDoError(ParingError):
    """No layer is left for a method to act on."""


NOT_FORWARD_ERRORS = (ParingError, OSError, MemoryError)
"""The errors that are never the fault of the model's own forward pass.

Code that catches a failure of that forward pass, in order to try another way, must let these through.
"""


class ParingWarning(UserWarning):
    """A result differs from what the user is likely to expect."""


def warn(message: str, stacklevel: int = 1) -> None:
    """Give a `ParingWarning`. `stacklevel` counts from the caller, as that of `warnings.warn` does."""
    warnings.warn(message, ParingWarning, stacklevel=stacklevel + 1)


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


def require_choice(name: str, value: object, choices: Collection[object]) -> None:
    """Raise if `value`, which was given for the setting `name`, is not among the `choices`."""
    if value not in choices:
        raise ParingError(f"{name}={value!r} is not one of: {', '.join(map(str, choices))}")


def name_some(names: Collection[object], limit: int = 6) -> str:
    """Join the first few names, and count the rest."""
    shown = ", ".join(map(str, list(names)[:limit]))
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit} more"


def not_among(what: str, word: str, valid: Collection[str]) -> str:
    """Return the message `what`, followed by the valid word that is closest to `word` and by all the valid ones.

    For the word "cup", that may be "unknown target (did you mean cpu?). Valid: cpu, cuda".
    """
    if close := get_close_matches(word, list(valid), 1):
        what += f" (did you mean {close[0]}?)"
    return f"{what}. Valid: {', '.join(valid) or 'none'}"
