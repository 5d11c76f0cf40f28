"""Reading some columns of a CSV, TSV, JSON Lines or Parquet file as text, through Arrow, with no row lost or merged."""

import csv
import io
import json
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice, product
from pathlib import Path
from typing import Any

from paring.errors import ParingError, name_some
from paring.plugins.values import unquoted
from paring.system.files import read_text

_JSON_LINES = (".jsonl", ".jsonlines", ".ndjson", ".json")
SUFFIXES = (".csv", ".tsv", ".tab", *_JSON_LINES, ".parquet")
MAX_BYTES = 2**30
_SEPARATORS = "\t,;|"
_MOST_COLUMNS = 1000  # of JSON Lines, where each row may bring new keys
_TITLE_LINES = 50  # among which the header is looked for
_QUOTED = re.compile(r'"(?:[^"]|"")*+"')


def column_key(name: str) -> str:
    """Return a column's name without its spaces, quotation marks and letter case."""
    return name.strip().strip('"').strip().casefold()


@dataclass
class Table:
    """The rows of one file, below its header."""

    path: Path
    names: list[str]
    content: Any
    """An Arrow table, with a column for each name."""
    notes: list[str] = field(default_factory=list)
    unquotes: bool = False
    """Its cells still have a spreadsheet's quotation marks, which `column` takes off."""
    typed: bool = False
    """It is JSON Lines or Parquet, which have neither a header row nor blank rows."""
    numeric: Collection[str] = ()
    """The columns that hold numbers and no text, so that a point marks their decimals."""
    nested: dict[str, list[Any]] = field(default_factory=dict)
    """The cells of each column of JSON Lines that holds lists or objects."""

    def lists(self, name: str) -> list[Any]:
        """Return the cells of a column of lists, as Python has them."""
        place = self._places(name)[0]
        return self.nested.get(self.names[place]) or self.content.column(place).to_pylist()

    def _places(self, name: str) -> list[int]:
        """Return the indices of the columns with exactly this name, or else of those with its `column_key`."""
        exact = [place for place, own in enumerate(self.names) if own == name]
        return exact or [place for place, own in enumerate(self.names) if column_key(own) == column_key(name)]

    def is_numeric(self, name: str) -> bool:
        return all(self.names[place] in self.numeric for place in self._places(name))

    def has(self, name: str) -> bool:
        return bool(self._places(name))

    def column(self, name: str, key: str) -> list[str]:
        """Return a column's cells as texts, with "" for an empty one. `key` is the setting that names the column."""
        places = self._places(name)
        if len(places) != 1:
            problem = "twice" if places else f"not among {name_some([repr(own) for own in self.names], 12)}"
            raise ParingError(f"{key}={name}: in {self.path}, that column is {problem}")
        try:
            cells = [cell or "" for cell in self.content.column(places[0]).cast("large_string").to_pylist()]
        except (NotImplementedError, ValueError) as error:
            raise ParingError(f"{key}={name}: in {self.path}, that column holds neither texts nor numbers") from error
        return [*map(unquoted, cells)] if self.unquotes else cells


def _arrow() -> Any:
    """Import and return pyarrow, which only the hf extra installs."""
    try:
        import pyarrow.compute
        import pyarrow.csv
        import pyarrow.parquet
    except ImportError as error:
        raise ParingError("tables need the hf extra: pip install '.[hf]' in Paring's folder") from error
    return pyarrow


def _header(text: str, wanted: Iterable[str], usual: str) -> tuple[int, int, str]:
    """Find the first line with the most of the wanted names, and the separator that cuts it into the most cells.

    Return where the line starts, the number of filled lines above it, and the separator, which on a tie is `usual`.
    """
    keys = set(map(column_key, wanted))
    lines = islice(re.finditer(r"[^\r\n]+", text), _TITLE_LINES)
    filled = [line for line in lines if line[0].strip(f"{_SEPARATORS} ")]
    if not filled:
        return 0, 0, usual

    def merit(candidate: tuple[int, str]) -> tuple[int, int, int]:
        above, separator = candidate
        cells = filled[above][0].split(separator)
        return len(keys.intersection(map(column_key, cells))), -above, len(cells)

    above, separator = max(product(range(len(filled)), usual + _SEPARATORS), key=merit)
    return filled[above].start(), above, separator


def _quoted_width(text: str, separator: str) -> int:
    """Return the number of cells in the header, and refuse an unclosed quotation, which Arrow would let run on."""
    callers_limit = csv.field_size_limit(MAX_BYTES)
    lines = csv.reader(io.StringIO(text, newline=""), delimiter=separator, strict=True)
    try:
        widths = list(map(len, lines))
    except csv.Error as error:
        raise ParingError(f"a quotation mark is unclosed or out of place, up to line {lines.line_num}") from error
    finally:
        csv.field_size_limit(callers_limit)
    return widths[0]


def _parsed(text: str, separator: str, *, quotes: bool, blank_cells: bool) -> Any:
    """Return an Arrow table of texts, with the header as its first row. Refuse rows of another width than that."""
    arrow = _arrow()
    if quotes:
        width = _quoted_width(text, separator)
    else:
        header = re.split(r"[\r\n]", text, maxsplit=1)[0]
        width = header.count(separator) + 1
    ragged = []

    def skip_ragged(row: Any) -> str:
        if row.text.strip(f"{separator} "):
            ragged.append(row)
        return "skip"

    names = list(map(str, range(width)))
    content = text.encode()
    table = arrow.csv.read_csv(
        arrow.BufferReader(content),
        arrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=min(len(content) + 1, 2**31 - 1)),
        arrow.csv.ParseOptions(
            delimiter=separator,
            quote_char='"' if quotes else False,
            newlines_in_values=quotes,
            invalid_row_handler=skip_ragged,
            ignore_empty_lines=not (blank_cells and width == 1),
        ),
        arrow.csv.ConvertOptions(column_types=dict.fromkeys(names, arrow.large_string())),
    )
    if ragged:
        row = ragged[0]
        raise ParingError(
            f"the header has {width} cells, unlike {len(ragged):,} of the rows. The first has {row.actual_columns}: "
            f"{row.text[:80]!r}. Put a text that holds {separator!r} or a line break in quotation marks"
        )
    return table


def _cells_with(table: Any, part: str) -> list[str]:
    """Return the cells of an Arrow table that contain this text."""
    contains = _arrow().compute.match_substring
    return [cell for column in table.columns for cell in column.filter(contains(column, part)).to_pylist()]


def _has_spreadsheet_quotes(table: Any) -> bool:
    """Return whether a table's quotation marks are all around whole cells, and look as a spreadsheet puts them."""
    marked = _cells_with(table, '"')
    if not all(map(_QUOTED.fullmatch, marked)):
        return False
    if any('""' in cell[1:-1] for cell in marked) or all("," in cell or ";" in cell for cell in marked):
        return True
    are_quoted = (_arrow().compute.starts_with(column[1:], '"').to_pylist() for column in table.columns)
    return any(len(column) > 3 and all(column) for column in are_quoted)


def _delimited(path: Path, wanted: Sequence[str], blank_cells: bool) -> Table:
    """Read a CSV or TSV file.

    Between tabs a quotation mark is plain text, as in GLUE, unless every one of them is a spreadsheet's.
    """
    text = read_text(path, MAX_BYTES)
    if not text.strip():
        raise ParingError("it is empty")
    start, above, separator = _header(text, wanted, "," if path.suffix.lower() == ".csv" else "\t")
    text = text[start:].rstrip("\r\n") + "\n"
    unquotes = False
    quotes = separator != "\t" or text.startswith('"')
    try:
        table = _parsed(text, separator, quotes=quotes, blank_cells=blank_cells)
        unquotes = not quotes and _has_spreadsheet_quotes(table)
    except ParingError as error:
        if quotes or '"' not in text:
            raise
        try:
            table = _parsed(text, separator, quotes=True, blank_cells=blank_cells)
        except ParingError:
            raise error from None
    notes = []
    if above:
        notes.append(f"What stands above the header of {path.name} was left out: {above} of its lines.")
    if spanning := _cells_with(table, "\n"):
        notes.append(
            f"Quoted cells of {path.name} span several lines: {len(spanning):,}, such as {spanning[0][:60]!r}."
        )
    names = [column[0].as_py().strip().strip('"') for column in table.columns]
    return Table(path, names, table.slice(1), notes, unquotes)


class _Number(str):
    """A number of JSON's, as it is written."""


def _json_lines(path: Path) -> Table:
    """Read JSON Lines, with every value as it is written, whatever type it has in other rows.

    A column with a nested value holds no text.
    """
    text = read_text(path, MAX_BYTES)
    if text.lstrip().startswith("["):
        raise ParingError("it is one JSON list; write one object on each line")
    columns: dict[str, dict[int, Any]] = {}
    lines = (line for line in re.finditer(r"[^\r\n]+", text) if line[0].strip())
    count = 0
    for count, line in enumerate(lines, 1):
        try:
            cells = json.loads(line[0], parse_int=_Number, parse_float=_Number, parse_constant=str).items()
        except (ValueError, AttributeError, RecursionError) as error:
            raise ParingError(f"its row {count:,} is not one JSON object: {line[0][:60]!r}") from error
        for name, cell in cells:
            columns.setdefault(name, {})[count - 1] = json.dumps(cell) if isinstance(cell, bool) else cell
        if len(columns) > _MOST_COLUMNS:
            raise ParingError(f"its rows have more different keys than the limit of {_MOST_COLUMNS:,}")
    arrow = _arrow()
    arrays, nested, numeric = {}, {}, []
    for name, cells in columns.items():
        kinds = set(map(type, cells.values()))
        if str not in kinds:
            numeric.append(name)
        if kinds & {list, dict}:
            nested[name] = list(cells.values())
            arrays[name] = arrow.array([[] if row in cells else None for row in range(count)])
        else:
            texts = map(cells.get, range(count))  # half of an emoji is valid in JSON, and not in UTF-8
            arrays[name] = arrow.array([text and text.encode(errors="replace") for text in texts], arrow.large_string())
    return Table(path, list(arrays), arrow.table(arrays), typed=True, numeric=numeric, nested=nested)


def _parquet(path: Path) -> Table:
    """Read a Parquet file, unless it would unpack to over `MAX_BYTES`."""
    file = _arrow().parquet.ParquetFile(path)
    if sum(file.metadata.row_group(index).total_byte_size for index in range(file.num_row_groups)) > MAX_BYTES:
        raise ParingError(f"unpacked, it is over the limit of {MAX_BYTES >> 20} MB")
    content = file.read()
    numeric = [column.name for column in content.schema if "string" not in str(column.type)]
    return Table(path, content.column_names, content, typed=True, numeric=numeric)


def _without_empty_rows(table: Table) -> Any:
    """Return a table's content without its blank rows, and without those that repeat the header."""
    arrow = _arrow()
    compute = arrow.compute
    is_filled = arrow.repeat(False, table.content.num_rows)
    is_header = arrow.repeat(not table.typed and sum(map(bool, table.names)) > 1, table.content.num_rows)
    for name, column in zip(table.names, table.content.columns, strict=True):
        if not table.typed and not re.fullmatch(r"|unnamed: \d+", name.lower()):  # not pandas' index
            spelled = compute.utf8_lower(compute.utf8_trim(column, ' "\ufeff'))
            is_header = compute.and_(is_header, compute.equal(spelled, name.lower()).fill_null(False))
        textual = arrow.types.is_string(column.type) or arrow.types.is_large_string(column.type)
        present = compute.not_equal(compute.utf8_trim_whitespace(column), "") if textual else column.is_valid()
        is_filled = compute.or_(is_filled, present.fill_null(False))
    return table.content.filter(compute.and_not(is_filled, is_header))


def read_table(path: Path, wanted: Sequence[str], *, blank_cells: bool = False) -> Table:
    """Read a table in the format that its suffix names. The `wanted` names tell the header from a title above it.

    Blank rows are no rows, and nor is the header where it comes again. With `blank_cells` every record stays, and so
    does each blank line within a table of one column, since that is an empty cell.
    """
    arrow = _arrow()
    suffix = path.suffix.lower()
    try:
        if suffix == ".parquet":
            table = _parquet(path)
        elif suffix in _JSON_LINES:
            table = _json_lines(path)
        else:
            table = _delimited(path, wanted, blank_cells)
    except (ValueError, OSError, arrow.ArrowException) as error:
        raise ParingError(str(error) if str(path) in str(error) else f"cannot read {path}: {error}") from error
    if not (blank_cells and (table.typed or len(table.names) == 1)):
        table.content = _without_empty_rows(table)
    if not table.content.num_rows:
        raise ParingError(f"{path} has no row under its header")
    return table
