"""Read CSV tables in the dialects that spreadsheet applications export."""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Collection, Iterator, Mapping

from sarmtl.errors import UserError
from sarmtl.io.files import File

PATH_COLUMN_ALIASES = dict.fromkeys(
    ("file", "filename", "file_name", "filepath", "file_path", "image"), "path"
)
MISSING_VALUE_MARKERS = {"na", "n/a", "#n/a", "nan", "null", "none", "-", "–", "—", "?"}

_DELIMITERS = ",;\t|"
_MAX_PREAMBLE_LINES = 30  # Titles and notes may precede the header.


class MissingColumnsError(UserError):
    """A table has no header with the required columns."""


def _clean_cell(cell: str) -> str:
    """Remove padding, and the leading apostrophe or `="..."` that marks a cell as text."""
    cell = unicodedata.normalize("NFC", cell).strip().strip("\u200b\ufeff")
    return re.sub(r'^="(.*)"$', r"\1", cell).removeprefix("'")


def _parse_rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Return an iterator over the line number and cleaned cells of each row."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    return ((reader.line_num, list(map(_clean_cell, cells))) for cells in reader)


def _normalise_column_name(cell: str) -> str:
    """Convert a header cell to snake case, without any unit in brackets."""
    without_unit = re.sub(r"[(\[].*", "", cell.lower())
    return re.sub(r"\W+", "_", without_unit).strip("_")


def _parse_column_names(cells: list[str], aliases: Mapping[str, str]) -> list[str]:
    """Normalise `cells`, and resolve each alias unless its standard name is also a column."""
    names = [_normalise_column_name(cell) for cell in cells]
    return [name if aliases.get(name) in names else aliases.get(name, name) for name in names]


def _find_header(
    text: str, required_columns: Collection[str], aliases: Mapping[str, str]
) -> tuple[list[str], Iterator[tuple[int, list[str]]]] | None:
    """Return the column names and the remaining rows, or None if no delimiter gives a header."""
    for delimiter in _DELIMITERS:
        rows = _parse_rows(text, delimiter)
        for line_number, cells in rows:
            names = _parse_column_names(cells, aliases)
            if set(required_columns) <= set(names):
                return names, rows
            if line_number > _MAX_PREAMBLE_LINES:
                break
    return None


def read_table(
    file: File, required_columns: Collection[str], aliases: Mapping[str, str]
) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield each row's line number and its cells by column name, omitting empty rows and cells.

    Args:
        file: A table delimited by commas, semicolons, tabs or vertical bars.
        required_columns: The columns that identify the header row.
        aliases: A mapping from alternative column names to standard ones.

    Raises:
        MissingColumnsError: If no header has all of `required_columns`.
        UserError: If the file is not valid CSV, has duplicate columns, or has an overlong row.
    """
    data = file.read()
    try:
        text = data.decode(json.detect_encoding(data))  # Detects UTF-8, UTF-16 and UTF-32.
        table = _find_header(text, required_columns, aliases)
        if table is None:
            raise MissingColumnsError(
                f"{file.path} needs a header with the columns {' and '.join(required_columns)}."
            )
        names, rows = table
        if duplicates := sorted({name for name in names if name and names.count(name) > 1}):
            raise UserError(
                f"{file.path} has several columns for {duplicates[0]}. Rename all but one."
            )
        for line_number, cells in rows:
            if any(cells[len(names) :]):
                raise UserError(
                    f"{file.path}, line {line_number}: has more cells than the header. Quote "
                    "each cell that contains the delimiter."
                )
            row = {name: cell for name, cell in zip(names, cells, strict=False) if name and cell}
            if row and _parse_column_names(cells, aliases) != names:  # Skip repeated headers.
                yield line_number, row
    except UnicodeDecodeError as error:
        raise UserError(f"{file.path} is not UTF-8 text. Save it as CSV UTF-8.") from error
    except csv.Error as error:
        raise UserError(f"{file.path} is not a CSV table: {error}") from error
