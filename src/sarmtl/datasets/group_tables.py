"""Tables next to class directories that group chips by object, as in FUSAR-Ship."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePosixPath

from sarmtl.data.chip import Chip
from sarmtl.datasets.cells import parse_cell
from sarmtl.errors import UserError
from sarmtl.io.files import File
from sarmtl.io.tables import (
    MISSING_VALUE_MARKERS,
    PATH_COLUMN_ALIASES,
    MissingColumnsError,
    read_table,
)

TABLE_SUFFIXES = (".csv", ".tsv")
_COLUMN_ALIASES = PATH_COLUMN_ALIASES | {"mmsi": "group"}
_RESERVED_COLUMNS = {"path", "id", "group", "label", "part"}
_MISSING_GROUP_CELLS = {
    *MISSING_VALUE_MARKERS,
    "0",
}  # An MMSI of 0 means that the vessel is unidentified.


def _generate_path_keys(path: str) -> Iterator[tuple[str, ...]]:
    """Yield the trailing subpaths of `path`, longest first, in lower case without extension."""
    components = PurePosixPath(path.replace("\\", "/").lower()).parts
    for start in range(len(components)):
        yield *components[start:-1], PurePosixPath(components[-1]).stem


def _find_row_chips(
    row: Mapping[str, str], chips_by_key: Mapping[tuple[str, ...], list[Chip]]
) -> list[Chip]:
    """Return the chips that match the `path` and `id` cells of `row` most specifically."""
    path = row.get("path", "")
    name = row.get("id", "")
    for candidate in (f"{path}/{name}", path, name):
        for key in _generate_path_keys(candidate):
            if key in chips_by_key:
                return chips_by_key[key]
    return []


def assign_groups(table: File, chips: Sequence[Chip]) -> str:
    """Set the `group` of each chip that `table` lists, in place.

    A row identifies its file by the column `path` or `id`, or by both as a directory and a file
    name. Its other cells are added to the chip's metadata, without overwriting existing values.

    Returns:
        A note with the number of matched chips, or the reason why the table was ignored.

    Raises:
        UserError: If a row is ambiguous or invalid, or no row matches a chip.
    """
    try:
        rows = list(read_table(table, ["group"], _COLUMN_ALIASES))
    except MissingColumnsError:
        return (
            f"{table.path} was not used, because it has no column group or mmsi. If several chips "
            "show the same object, add such a column to prevent data leakage between splits."
        )
    chips_by_key = defaultdict(list)
    for chip in chips:
        for key in _generate_path_keys("/".join(chip.file.parts)):
            chips_by_key[key].append(chip)
    matched_count = 0
    for line_number, row in rows:
        matches = _find_row_chips(row, chips_by_key)
        if len({chip.file.parts[:-1] for chip in matches}) > 1:
            raise UserError(
                f"{table.path}, line {line_number}: matches both {matches[0].path} and "
                f"{matches[-1].path}. Include each file's directory in the column path."
            )
        group = row.get("group", "").removesuffix(".0")
        try:
            row_metadata = {
                column: parse_cell(column, cell)
                for column, cell in row.items()
                if column not in _RESERVED_COLUMNS and cell.lower() not in MISSING_VALUE_MARKERS
            }
        except ValueError as error:
            raise UserError(f"{table.path}, line {line_number}: {error}") from error
        for chip in matches:
            existing_metadata = {
                key: value for key, value in chip.metadata.items() if value is not None
            }
            chip.metadata = {**chip.metadata, **row_metadata, **existing_metadata}
            chip.group = group if group and group.lower() not in _MISSING_GROUP_CELLS else None
        matched_count += len(matches)
    if not matched_count:
        raise UserError(
            f"{table.path} has a group column, but no row names a chip in the column path or id. "
            "Correct that column, or move the table."
        )
    return f"{table.path} assigns groups to {matched_count:,} of the {len(chips):,} chips."
