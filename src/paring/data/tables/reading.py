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
_TEXT_TYPE = "large_string"  # Arrow's type for a column that may hold over 2 GB of texts
_SEPARATORS = "\t,;|"
_MOST_COLUMNS = 1000  # in a JSON Lines file, where each row may bring new keys
_TITLE_LINES = 50  # the header is looked for among this many first lines, since a title may stand above it


def column_key(name: str) -> str:
    """Return a column's name in lower case, without any surrounding spaces or quotation marks."""
    return name.strip().strip('"').strip().casefold()


@dataclass
class Table:
    """The rows of one file, below its header."""

    path: Path
    names: list[str]
    content: Any
    """An Arrow table, with a column for each name."""
    notes: list[str] = field(default_factory=list)  # warnings for the user
    cells_are_quoted: bool = False
    """Whether the cells still have a spreadsheet's quotation marks, which `column` then takes off."""
    typed: bool = False
    """Whether the file is JSON Lines or Parquet. Unlike CSV, these give each value a type, and have no header row."""
    numeric: Collection[str] = ()
    """The names of the columns that hold numbers and no text. Their decimal mark is always a point."""
    nested: dict[str, list[Any]] = field(default_factory=dict)
    """The cells of each column of JSON Lines that holds lists or objects."""

    def lists(self, name: str) -> list[Any]:
        """Return the cells of a column of lists, as Python lists. A row of JSON Lines without the key has none."""
        name = self._spellings_of(name)[0]
        return self.nested.get(name) or self.content[self.names.index(name)].to_pylist()

    def _spellings_of(self, name: str) -> list[str]:
        """Return the columns' names that are exactly this one, or else those that have its `column_key`."""
        exact = [column for column in self.names if column == name]
        return exact or [column for column in self.names if column_key(column) == column_key(name)]

    def is_numeric(self, name: str) -> bool:
        return set(self._spellings_of(name)).issubset(self.numeric)

    def has(self, name: str) -> bool:
        return bool(self._spellings_of(name))

    def column(self, name: str, key: str) -> list[str]:
        """Return a column's cells as texts, with "" for an empty one. `key` is the setting that names the column."""
        spellings = self._spellings_of(name)
        if len(spellings) != 1:
            problem = "twice" if spellings else f"not among {name_some([*map(repr, self.names)], 12)}"
            raise ParingError(f"{key}={name}: in {self.path}, that column is {problem}")
        try:
            cells = [cell or "" for cell in self.content[self.names.index(spellings[0])].cast(_TEXT_TYPE).to_pylist()]
        except (NotImplementedError, ValueError) as error:
            raise ParingError(f"{key}={name}: in {self.path}, that column holds neither texts nor numbers") from error
        return [*map(unquoted, cells)] if self.cells_are_quoted else cells


def _find_header(text: str, wanted: Iterable[str], usual_separator: str) -> tuple[int, int, str]:
    """Find the header: the line that has the most of the `wanted` column names, or the first of several such lines.

    Return the offset in `text` at which it starts, the number of non-blank lines above it, and the separator that cuts
    it into the most cells. If separators tie, `usual_separator` wins.
    """
    keys = set(map(column_key, wanted))
    # Each is a regex match, whose item 0 is the line's text and whose `start` is its offset.
    lines = islice(re.finditer(r"[^\r\n]+", text), _TITLE_LINES)
    non_blank = [match for match in lines if match[0].strip(f"{_SEPARATORS} ")]
    if not non_blank:
        raise ParingError("it is empty, or has blank rows in place of a header")
    ranks = {}
    for (lines_above, match), separator in product(enumerate(non_blank), usual_separator + _SEPARATORS):
        cells = match[0].split(separator)
        found = keys.intersection(map(column_key, cells))
        candidate = match.start(), lines_above, separator
        # The most wanted names win, then the earliest line, and then the most cells.
        ranks[candidate] = len(found), -lines_above, len(cells)
    return max(ranks, key=ranks.__getitem__)


def _quoted_width(text: str, separator: str) -> int:
    """Return the number of cells in the header of a text that uses quotation marks.

    All the text is parsed, to refuse an unclosed quotation, which Arrow would let run on over the following rows.
    """
    callers_limit = csv.field_size_limit(MAX_BYTES)  # sets the process's limit on a cell, and returns the old one
    lines = csv.reader(io.StringIO(text, newline=""), delimiter=separator, strict=True)
    try:
        widths = list(map(len, lines))
    except csv.Error as error:
        raise ParingError(f"a quotation mark is unclosed or out of place, up to line {lines.line_num}") from error
    finally:
        csv.field_size_limit(callers_limit)
    return widths[0]


def _parsed(text: str, separator: str, *, quotes: bool, blank_cells: bool) -> Any:
    """Return an Arrow table of texts, with the header as its first row. Refuse rows of another width than the header.

    With `quotes`, quotation marks enclose a cell, and without it they are plain text. With `blank_cells`, a blank line
    in a table of one column is kept as an empty cell.
    """
    from pyarrow import BufferReader
    from pyarrow.csv import ConvertOptions, ParseOptions, ReadOptions, read_csv

    if quotes:
        width = _quoted_width(text, separator)
    else:
        header = re.split(r"[\r\n]", text, maxsplit=1)[0]
        width = header.count(separator) + 1
    ragged = []

    def skip_ragged(row: Any) -> str:
        # Arrow calls this for each row of the wrong width. Only a blank one is no error.
        if row.text.strip(f"{separator} "):
            ragged.append(row)
        return "skip"

    names = list(map(str, range(width)))  # given names for the columns, Arrow reads the header as a row
    content = text.encode()
    # A row must fit in one of Arrow's blocks, so the block is the whole text, as far as a 32-bit size allows.
    table = read_csv(
        BufferReader(content),
        ReadOptions(column_names=names, use_threads=False, block_size=min(len(content) + 1, 2**31 - 1)),
        ParseOptions(
            delimiter=separator,
            quote_char='"' if quotes else False,
            newlines_in_values=quotes,
            invalid_row_handler=skip_ragged,
            ignore_empty_lines=not (blank_cells and width == 1),
        ),
        ConvertOptions(column_types=dict.fromkeys(names, _TEXT_TYPE)),
    )
    if ragged:
        row = ragged[0]
        raise ParingError(
            f"the header has {width} cells, unlike {len(ragged):,} of the rows. The first has {row.actual_columns}: "
            f"{row.text[:80]!r}. Put a text that holds {separator!r} or a line break in quotation marks"
        )
    return table


def _cells_with(table: Any, text: str) -> list[str]:
    """Return the cells of an Arrow table that contain this text."""
    from pyarrow.compute import match_substring

    return [cell for column in table.columns for cell in column.filter(match_substring(column, text)).to_pylist()]


def _has_spreadsheet_quotes(table: Any) -> bool:
    """Return whether a spreadsheet added the quotation marks in a table, so that they are not part of the texts.

    All the marks must enclose whole cells, and one of these must hold:
    - Some cell has doubled marks inside it.
    - Every quoted cell holds a comma or a semicolon.
    - A whole column of more than three rows is quoted.
    """
    from pyarrow.compute import starts_with

    with_quotes = _cells_with(table, '"')
    # If `unquoted` leaves a cell as it is, the cell's marks do not enclose the whole of it.
    if any(unquoted(cell) == cell for cell in with_quotes):
        return False
    if any('""' in cell[1:-1] for cell in with_quotes) or all("," in cell or ";" in cell for cell in with_quotes):
        return True
    # For each column, these flags say which cells below the header are quoted.
    flags_by_column = (starts_with(column[1:], '"').to_pylist() for column in table.columns)
    return any(len(flags) > 3 and all(flags) for flags in flags_by_column)


def _read_delimited(path: Path, wanted: Sequence[str], blank_cells: bool) -> Table:
    """Read a CSV or TSV file.

    In a TSV file, a quotation mark is plain text, as in GLUE's files, unless a spreadsheet added all the marks.
    `wanted` and `blank_cells` are as in `read_table`.
    """
    text = read_text(path, MAX_BYTES)
    start, lines_above, separator = _find_header(text, wanted, "," if path.suffix.lower() == ".csv" else "\t")
    text = text[start:].rstrip("\r\n") + "\n"
    cells_are_quoted = False
    reads_quotes = separator != "\t" or text.startswith('"')
    try:
        table = _parsed(text, separator, quotes=reads_quotes, blank_cells=blank_cells)
        cells_are_quoted = not reads_quotes and _has_spreadsheet_quotes(table)
    except ParingError as error:
        # The rows may have seemed uneven because quoted cells hold tabs or line breaks. If the first try already read
        # the quotation marks, or there are none, this one fails in the same way.
        try:
            table = _parsed(text, separator, quotes=True, blank_cells=blank_cells)
        except ParingError:
            raise error from None
    notes = []
    if lines_above:
        notes.append(f"What stands above the header of {path.name} was left out: {lines_above} of its lines.")
    if spanning := _cells_with(table, "\n"):
        notes.append(
            f"Quoted cells of {path.name} span several lines: {len(spanning):,}, such as {spanning[0][:60]!r}."
        )
    names = [column[0].as_py().strip().strip('"') for column in table.columns]
    return Table(path, names, _without_headers(table.slice(1), names), notes, cells_are_quoted)


class _Number(str):
    """A JSON number, kept as the text that the file has. Its type tells it from a JSON string."""


def _read_json_lines(path: Path) -> Table:
    """Read a JSON Lines file. Each value becomes the text that the file has, whatever types its column has elsewhere.

    A column that holds any list or object is not turned into text. Its cells go to `Table.nested`.
    """
    import pyarrow as arrow

    text = read_text(path, MAX_BYTES)
    if text.lstrip().startswith("["):
        raise ParingError("it is one JSON list; write one object on each line")
    columns: dict[str, dict[int, Any]] = {}  # the cells of each column, by the index of their row
    lines = filter(str.strip, (line[0] for line in re.finditer(r"[^\r\n]+", text)))  # those that are not blank
    row_count = 0
    for row_count, line in enumerate(lines, 1):
        try:
            cells = json.loads(line, parse_int=_Number, parse_float=_Number, parse_constant=str).items()
        except (ValueError, AttributeError, RecursionError) as error:
            raise ParingError(f"its row {row_count:,} is not one JSON object: {line[:60]!r}") from error
        for name, cell in cells:
            # A boolean becomes the text "true" or "false".
            columns.setdefault(name, {})[row_count - 1] = json.dumps(cell) if isinstance(cell, bool) else cell
        if len(columns) > _MOST_COLUMNS:
            raise ParingError(f"its rows have more different keys than the limit of {_MOST_COLUMNS:,}")
    arrays, nested, numeric = {}, {}, []
    for name, cells in columns.items():
        cell_types = set(map(type, cells.values()))
        if str not in cell_types:  # a number's type is `_Number`
            numeric.append(name)
        if cell_types & {list, dict}:
            nested[name] = list(cells.values())
            # Arrow gets only placeholders, which show the rows that have a cell.
            arrays[name] = arrow.array([[] if row in cells else None for row in range(row_count)])
        else:
            texts = map(cells.get, range(row_count))
            # JSON allows a lone surrogate, such as "\ud83d", but UTF-8 cannot encode one, so it is replaced.
            encoded = [None if text is None else text.encode(errors="replace") for text in texts]
            arrays[name] = arrow.array(encoded, _TEXT_TYPE)
    return Table(path, list(arrays), arrow.table(arrays), typed=True, numeric=numeric, nested=nested)


def _read_parquet(path: Path) -> Table:
    """Read a Parquet file, unless it would unpack to over `MAX_BYTES`."""
    from pyarrow.parquet import ParquetFile

    file = ParquetFile(path)
    if sum(file.metadata.row_group(index).total_byte_size for index in range(file.num_row_groups)) > MAX_BYTES:
        raise ParingError(f"unpacked, it is over the limit of {MAX_BYTES >> 20} MB")
    content = file.read()
    numeric = [column.name for column in content.schema if "string" not in str(column.type)]
    return Table(path, content.column_names, content, typed=True, numeric=numeric)


def _without_headers(content: Any, names: list[str]) -> Any:
    """Return an Arrow table of texts without the rows that repeat the header."""
    from pyarrow import compute, repeat

    # If only one column has a name, a row that equals the header may be a real row, whose text is that very word.
    named_columns = [name for name in names if name]
    if len(named_columns) < 2:
        return content
    differs = repeat(False, content.num_rows)  # whether each row differs from the header in any column so far
    for name, column in zip(map(str.lower, names), content.columns, strict=True):
        if not re.fullmatch(r"|unnamed: \d+", name):  # skip pandas' index column, named "" or "Unnamed: 0"
            # A repeated header may start with a byte order mark, \ufeff, where files were joined.
            spelled = compute.utf8_lower(compute.utf8_trim(column, ' "\ufeff'))
            differs = compute.or_(differs, compute.not_equal(spelled, name))
    return content.filter(differs)


def _without_blank_rows(content: Any) -> Any:
    """Return an Arrow table without the rows in which every cell is missing, or holds only spaces."""
    from pyarrow import compute, repeat

    is_filled = repeat(False, content.num_rows)
    for column in content.columns:
        textual = str(column.type) in ("string", _TEXT_TYPE)
        present = compute.not_equal(compute.utf8_trim_whitespace(column), "") if textual else column.is_valid()
        is_filled = compute.or_kleene(is_filled, present)  # unlike `or_`, this makes true or null come out as true
    return content.filter(is_filled)  # a missing text leaves the flag null, and `filter` drops such a row too


def read_table(path: Path, wanted: Sequence[str], *, blank_cells: bool = False) -> Table:
    """Read a table in the format that its suffix names.

    `wanted` are the names of some columns, by which the header is told from a title above it. Blank rows and
    repetitions of the header are dropped. With `blank_cells`, JSON Lines and Parquet keep all their rows, and a table
    of one column keeps its blank lines, since those are empty cells.
    """
    try:
        from pyarrow import ArrowException
    except ImportError as error:
        raise ParingError("tables need the hf extra: pip install '.[hf]' in Paring's folder") from error
    suffix = path.suffix.lower()
    try:
        if suffix == ".parquet":
            table = _read_parquet(path)
        elif suffix in _JSON_LINES:
            table = _read_json_lines(path)
        else:
            table = _read_delimited(path, wanted, blank_cells)
    except (ValueError, OSError, ArrowException) as error:
        raise ParingError(str(error) if str(path) in str(error) else f"cannot read {path}: {error}") from error
    keeps_blank_rows = blank_cells and (table.typed or len(table.names) == 1)  # "typed" means JSON Lines or Parquet
    if not keeps_blank_rows:
        table.content = _without_blank_rows(table.content)
    if not table.content.num_rows:
        raise ParingError(f"{path} has no row under its header")
    return table
