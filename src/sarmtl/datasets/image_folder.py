"""The Hugging Face ImageFolder layout, with a `metadata.csv` or `metadata.jsonl` per split."""

import json
import posixpath
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import override

from sarmtl.data.chip import Chip
from sarmtl.data.dataset import Folder
from sarmtl.data.split_names import find_split_directory
from sarmtl.datasets.image_files import find_image_files
from sarmtl.datasets.table import COLUMN_ALIASES, Table
from sarmtl.errors import UserError
from sarmtl.io.files import File
from sarmtl.io.tables import read_table

_TABLE_NAMES = ("metadata.csv", "metadata.jsonl")


def _list_tables(folder: Folder) -> list[File]:
    return [file for file in folder.files if file.name.lower() in _TABLE_NAMES]


def _read_rows(table: File) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield each row's line number and its cells by column."""
    if table.suffix == ".csv":
        yield from read_table(table, ("path", "label"), COLUMN_ALIASES)
        return
    for line_number, line in enumerate(table.read().splitlines(), 1):
        if not line.strip():
            continue
        try:
            cells = json.loads(line).items()
        except (ValueError, AttributeError) as error:
            raise UserError(f"{table.path}, line {line_number}: is not a JSON object") from error
        row = {
            COLUMN_ALIASES.get(column, column): str(value)
            for column, value in cells
            if value is not None
        }
        if row:
            yield line_number, row


class ImageFolder(Table):
    """Images listed in Hugging Face metadata tables.

    Each table has the columns `file_name` and `label`. The directory name determines the split.
    """

    title = "an image directory with metadata tables"

    @classmethod
    def recognises(cls, folder: Folder) -> bool:
        """Return whether a table assigns several labels to the images of one directory."""
        labels_by_directory = defaultdict(set)
        for table in _list_tables(folder):
            with suppress(UserError):
                for _, row in _read_rows(table):
                    directory = posixpath.dirname(row.get("path", "").replace("\\", "/"))
                    labels_by_directory[table, directory].add(row.get("label"))
        return any(len(labels) > 1 for labels in labels_by_directory.values())

    @classmethod
    def select_files(cls, folder: Folder) -> list[File]:
        """Return an empty list, because prediction reads the images without their tables."""
        return []

    @cached_property
    def _files_by_path(self) -> dict[str, File]:
        return {"/".join(file.parts): file for file in self.folder.files}

    @override
    def _find_file(self, table: File, cell: str) -> File:
        path = posixpath.normpath(posixpath.join(*table.parts[:-1], cell.replace("\\", "/")))
        if path not in self._files_by_path:
            raise ValueError(f"there is no file {cell} relative to the table's directory")
        return self._files_by_path[path]

    @override
    def chips(self) -> Iterable[Chip]:
        chips = []
        for table in _list_tables(self.folder):
            for chip in self._parse_rows(table, _read_rows(table)):
                chip.part = chip.part or find_split_directory(chip.file.parts[:-1])[1]
                chips.append(chip)
        listed_files = {file for chip in chips for file in (chip.file, chip.mask)}
        unlisted_files = (file for file in self.folder.files if file not in listed_files)
        unlisted_images = find_image_files(unlisted_files, [])
        self.passed_over += [(image.file, "in no metadata table") for image in unlisted_images]
        if unlisted_images:
            self.notes.append(
                f"{len(unlisted_images):,} images that are in no metadata table were skipped."
            )
        return chips
