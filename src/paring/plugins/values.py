"""The types and ranges that config keys and keywords share."""

import re
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
)

from paring.system.files import absolute_path, read_mapping, read_text, require_distinct


def _as_name(value: Any) -> Any:
    """Let a whole number or a path stand for a name. A float is refused, since its spelling has been lost."""
    if isinstance(value, float):
        raise ValueError(f"put the name {value} in quotes, since 1.10 and 1.1 are the same number")
    return str(value) if type(value) is int or isinstance(value, PathLike) else value


def listed(value: Any) -> Any:
    """Let a single value stand for a list of one."""
    return [value] if isinstance(value, str | int | float) else value


def absolute(path: str) -> str:
    return str(absolute_path(path))


def _absolute_if_local(name: str) -> str:
    """Make a folder's path absolute, and leave the name of a published model as it is."""
    return absolute(name) if name.startswith((".", "~")) or Path(name).is_dir() else name


def mapping_or_file(value: Any) -> Any:
    """Let a path stand for the mapping in its file."""
    return read_mapping(absolute_path(value)) if isinstance(value, str) else value


def unquoted(cell: str) -> str:
    """Remove the quotation marks that a spreadsheet puts around a whole cell."""
    # Inside such a cell, a quotation mark is written twice.
    return cell[1:-1].replace('""', '"') if re.fullmatch(r'"(?:[^"]|"")*+"', cell) else cell


def lines_of_file(value: Any) -> Any:
    """Let a path stand for the list of its file's lines."""
    if not isinstance(value, str):
        return value
    return [unquoted(line.strip()) for line in read_text(absolute_path(value)).splitlines() if line.strip()]


def distinct(names: list[str]) -> list[str]:
    """Refuse a list in which a name occurs twice, and return any other as it is."""
    require_distinct(names, "the name")
    return names


_Item = TypeVar("_Item")
Listed = Annotated[list[_Item], BeforeValidator(listed)]
"""A list, for which a single value may stand."""
OneOrMore = Annotated[list[_Item], Field(min_length=1), BeforeValidator(listed)]
Name = Annotated[str, BeforeValidator(_as_name)]
Names = Listed[Name]
File = Annotated[Name, Field(min_length=1), AfterValidator(absolute)]
NameOrFolder = Annotated[Name, Field(min_length=1), AfterValidator(_absolute_if_local)]
Count = Annotated[int, Field(ge=1)]
Whole = NonNegativeInt
Positive = PositiveFloat
NotNegative = NonNegativeFloat
Unit = Annotated[NotNegative, Field(le=1)]  # 0 <= x <= 1
Share = Annotated[Positive, Field(lt=1)]  # 0 < x < 1
Sparsity = Annotated[NotNegative, Field(lt=1)]  # 0 <= x < 1
Bits = Annotated[int, Field(ge=2, le=16)]
Scope = Literal["global", "uniform"]  # whether a goal holds for the model as a whole, or for each layer alike
# "Conv1D" and "Conv2D" are Paddle's spellings. transformers also uses "Conv1D", for a kind of linear layer.
LayerTypes = Listed[Literal["Conv1d", "Conv2d", "Conv3d", "ConvTranspose1d", "ConvTranspose2d", "ConvTranspose3d",
                            "Linear", "MultiheadAttention", "Embedding", "RNN", "LSTM", "GRU", "RNNCell", "LSTMCell",
                            "GRUCell", "Conv1D", "Conv2D"]] | None  # fmt: skip


class Section(BaseModel):
    """The base of the pydantic models that check a config's sections. Unknown keys, infinity and NaN are refused."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, defer_build=True)
