"""Chips listed in a CSV table, which supports any directory layout."""

import os
import re
from collections import Counter
from collections.abc import Iterable
from typing import override

import numpy as np

from sarmtl.data.chip import Chip
from sarmtl.data.dataset import Folder
from sarmtl.data.split_names import parse_split_name
from sarmtl.datasets.boxes import BOX_COLUMN_ALIASES, compute_box_window, crop_to_box, parse_box
from sarmtl.datasets.cells import parse_cell
from sarmtl.datasets.folders import ImageFileDataset
from sarmtl.errors import UserError
from sarmtl.io.files import File
from sarmtl.io.formats import open_raster
from sarmtl.io.masks import read_mask
from sarmtl.io.raster import Raster
from sarmtl.io.tables import MISSING_VALUE_MARKERS, PATH_COLUMN_ALIASES, read_table

_TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
_SPREADSHEET_SUFFIXES = (".xlsx", ".xls", ".ods")
_MISSING_LABELS = {"#n/a", "nan", "n/a", "null"}
COLUMN_ALIASES = {
    **PATH_COLUMN_ALIASES,
    **BOX_COLUMN_ALIASES,
    **dict.fromkeys(("class", "class_name", "category"), "label"),
    **dict.fromkeys(("split", "set", "subset"), "part"),
    "mask_path": "mask",
    "mmsi": "group",
}


def _parse_split_cell(cell: str | None) -> str | None:
    if cell is None:
        return None
    split = parse_split_name(cell) or cell.lower()
    if split not in ("train", "val", "test", "unknown"):
        raise ValueError(f"the split {cell} is not train, val or test")
    return split


class Table(ImageFileDataset):
    """Chips listed in a table with the columns `path` and `label`.

    The columns `part`, `group` and `mask` are optional, and all others become metadata. Paths are
    absolute or relative to the table's directory. With the columns `xmin`, `ymin`, `xmax` and
    `ymax`, each row's chip is that bounding box of its file.
    """

    title = "a table of chips"

    def __init__(self, folder: Folder, variable: str | None = None) -> None:
        """Initialise the dataset.

        Args:
            folder: The table file that `data.root` specifies.
            variable: Name of the image array in `.mat` and `.npz` files with several arrays.
        """
        super().__init__(folder, variable)
        self._label_spellings: dict[str, str] = {}
        self._box_counts = Counter[File]()
        self._cached_scene: tuple[tuple[File, bool], Raster] | None = None

    @classmethod
    @override
    def recognises(cls, folder: Folder) -> bool:
        suffixes = _TABLE_SUFFIXES + _SPREADSHEET_SUFFIXES
        return folder.root.is_file() and folder.root.suffix.lower() in suffixes

    def _find_file(self, table: File, cell: str) -> File:
        """Resolve the path in a `cell` of `table`, or raise ValueError if it does not exist."""
        path = os.path.join(os.path.dirname(table.location), os.path.expanduser(cell))
        if not os.path.isfile(path):
            path = path.replace("\\", "/")
            if not os.path.isfile(path):
                raise ValueError(f"there is no file {path}")
        return File.from_path(os.path.normpath(path))

    def _parse_row(self, table: File, row: dict[str, str]) -> Chip:
        path = row.pop("path", None)
        label = " ".join(row.pop("label", "").split()) or None
        if path is None or (label is None and self.labelled):
            raise ValueError(f"has no {'label' if path else 'path'}")
        if label and label.lower() in _MISSING_LABELS and self.labelled:
            raise ValueError(f"has the label {label}, which denotes a missing value")
        row = {
            column: cell
            for column, cell in row.items()
            if cell.lower() not in MISSING_VALUE_MARKERS
        }
        split = _parse_split_cell(row.pop("part", None))
        group = row.pop("group", None)
        mask_path = row.pop("mask", None)
        metadata = {column: parse_cell(column, cell) for column, cell in row.items()}
        chip = Chip(self._find_file(table, path), label, split, metadata, group)
        chip.mask = self._find_file(table, mask_path) if mask_path else None
        if not self.is_format_2 and (box := parse_box(metadata)):
            chip.metadata = metadata | box
            chip.index = self._box_counts[chip.file]
            self._box_counts[chip.file] += 1
        return chip

    def _check_label_spelling(self, label: str) -> None:
        """Raise ValueError if an earlier label differs only in case or a trailing `.0`."""
        normalised_label = re.sub(r"[.,]0+$", "", label).casefold()
        first_spelling = self._label_spellings.setdefault(normalised_label, label)
        if first_spelling != label:
            raise ValueError(
                f"the label {label} is {first_spelling} elsewhere; use the same spelling"
            )

    def _parse_rows(self, table: File, rows: Iterable[tuple[int, dict[str, str]]]) -> list[Chip]:
        """Return the chips of `rows`, with boxes grouped by scene. Add errors to `refused`."""
        chips = []
        for line_number, row in rows:
            try:
                chip = self._parse_row(table, row)
                self._check_label_spelling(chip.label or "")
            except ValueError as error:
                self.refused.append(f"{table.path}, line {line_number}: {error}")
            else:
                chips.append(chip)
        return sorted(chips, key=lambda chip: "" if chip.index is None else chip.file.path)

    @override
    def chips(self) -> Iterable[Chip]:
        if self.root.is_dir() or self.root.suffix.lower() in _SPREADSHEET_SUFFIXES:
            raise UserError(
                f"{self.root} is not a CSV file. Save the table as CSV UTF-8, and use the path of "
                "that file."
            )
        table = File.from_path(self.root)
        required_columns = ("path", "label") if self.labelled else ("path",)
        return self._parse_rows(table, read_table(table, required_columns, COLUMN_ALIASES))

    def _open_scene_file(self, file: File) -> Raster:
        """Open the scene of a box. The last scene is cached, so that it is decoded only once."""
        key = file, self._keep_colour
        if self._cached_scene is None or self._cached_scene[0] != key:
            scene = open_raster(file, keep_colour=self._keep_colour, variable=self.variable)
            self._cached_scene = key, scene
        return self._cached_scene[1]

    @override
    def read(self, chip: Chip) -> Raster:
        if chip.index is None:
            return super().read(chip)
        return crop_to_box(self._open_scene_file(chip.file), chip.metadata)

    @override
    def read_oriented_mask(self, chip: Chip, shape: tuple[int, ...]) -> np.ndarray | None:
        if chip.mask and chip.index is not None:
            scene_shape = self._open_scene_file(chip.file).shape
            scene_mask = read_mask(chip.mask, scene_shape)
            rows, columns = compute_box_window(chip.metadata, scene_shape)
            return scene_mask[np.ix_(rows, columns)]
        return super().read_oriented_mask(chip, shape)
