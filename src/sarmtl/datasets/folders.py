"""Images in class directories, optionally inside train and test directories."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple, override

from sarmtl.data.chip import Chip
from sarmtl.data.dataset import Dataset, Folder
from sarmtl.data.duplicates.object_keys import is_view_directory
from sarmtl.data.split_names import find_split_directory, parse_split_name
from sarmtl.datasets import atrnet
from sarmtl.datasets.group_tables import TABLE_SUFFIXES, assign_groups
from sarmtl.datasets.image_files import ImageFile, find_image_files
from sarmtl.datasets.mstar import dataset as mstar
from sarmtl.datasets.mstar.names import is_cdrom_layout_directory, match_class_name
from sarmtl.errors import UserError
from sarmtl.io.files import File
from sarmtl.io.formats import open_raster
from sarmtl.io.raster import Raster

_SPLIT_WORD_PATTERN = re.compile(
    r"(?<![a-z])(train|val|test)(?:ing|id|idation)?(?![a-z])", re.IGNORECASE
)
_TABLE_HINT = "For any other layout, use a CSV table with the columns path and label."
_MAX_EXAMPLE_COUNT = 4

_Directories = tuple[str, ...]  # directory names from the root down to a file


class _ChipLocation(NamedTuple):
    """A chip, its split, and its parent directories without the split directory."""

    chip: Chip
    split: str | None
    directories: _Directories


def create_chip(image: ImageFile) -> Chip:
    """Create a chip, with metadata if its name or header follows ATRNet-STAR or MSTAR."""
    if metadata := atrnet.parse_file_name(image.file.name):
        return Chip(image.file, metadata=metadata, companions=image.sidecars)
    return mstar.try_create_mstar_chip(image) or Chip(image.file, companions=image.sidecars)


def _find_split_aliases(paths: Iterable[_Directories]) -> dict[str, str]:
    """Map sibling directories that differ only in a split word to their splits.

    For example, `train_soc` and `test_soc` map to `train` and `test`.
    """
    sibling_groups: dict[tuple[_Directories, str], dict[str, str]] = defaultdict(dict)
    for path in paths:
        for depth, name in enumerate(path[:-1]):
            if match := _SPLIT_WORD_PATTERN.search(name):
                remainder = _SPLIT_WORD_PATTERN.sub("", name).lower()
                sibling_groups[path[:depth], remainder][name] = match[1].lower()
    aliases: dict[str, str] = {}
    for siblings in sibling_groups.values():
        if len(siblings) > 1:
            aliases.update(siblings)
    return aliases


def _locate_chips(chips: Sequence[Chip]) -> list[_ChipLocation]:
    """Separate the split directory of each chip from its other parent directories."""
    split_aliases = _find_split_aliases({chip.file.parts[:-1] for chip in chips})

    @cache
    def extract_split(path: _Directories, *, is_mstar: bool) -> tuple[str | None, _Directories]:
        names = list(path)
        if is_mstar:
            names = [name for name in path if not is_cdrom_layout_directory(name)] or names
        index, split = find_split_directory([split_aliases.get(name, name) for name in names])
        if index is None or len(names) == 1:  # A sole directory named "train" is a class.
            return None, tuple(names)
        return split, (*names[:index], *names[index + 1 :])

    # At this point, `create_chip` has labelled only the MSTAR chips.
    return [
        _ChipLocation(chip, *extract_split(chip.file.parts[:-1], is_mstar=bool(chip.label)))
        for chip in chips
    ]


def _format_examples(names: Iterable[str]) -> str:
    sorted_names = sorted(set(names))
    text = ", ".join(sorted_names[:_MAX_EXAMPLE_COUNT])
    return f"{text}, …" if len(sorted_names) > _MAX_EXAMPLE_COUNT else text


def _infer_class_level(paths: set[_Directories]) -> int:
    """Return the zero-based index of the first directory level at which `paths` differ.

    Raises:
        UserError: If a deeper level could also contain the class names.
    """
    level = 0
    while len({path[: level + 1] for path in paths}) == 1 and min(map(len, paths)) > level + 1:
        level += 1
    parents_by_leaf: dict[str, set[str]] = defaultdict(set)
    for path in paths:
        if len(path) > level + 1 and not is_view_directory(path[-1]):
            parents_by_leaf[path[-1]].add(path[level])
    repeated_leaves = [leaf for leaf, parents in parents_by_leaf.items() if len(parents) > 1]
    if len(repeated_leaves) > 1 and not all(match_class_name(path[level]) for path in paths):
        leaf_depth = max(len(path) for path in paths if path[-1] in repeated_leaves)
        upper_examples = _format_examples(path[level] for path in paths)
        raise UserError(
            "Two directory levels could contain the class names. Choose one:\n"
            f"  data.class_level={level + 1} for {upper_examples}\n"
            f"  data.class_level={leaf_depth} for {_format_examples(repeated_leaves)}"
        )
    return level


class ImageFileDataset(Dataset):
    """Base class for datasets with one image file per chip."""

    cached = True

    def __init__(self, folder: Folder, variable: str | None = None) -> None:
        """Initialise the dataset.

        Args:
            folder: Files under `data.root`.
            variable: Name of the image array in `.mat` and `.npz` files with several arrays.
        """
        super().__init__(folder)
        self.variable = variable

    @override
    def read(self, chip: Chip) -> Raster:
        return open_raster(chip.file, keep_colour=self._keep_colour, variable=self.variable)


class ClassFolders(ImageFileDataset):
    """Images with one directory per class.

    A chip's class is its first directory that is neither a split nor common to all chips.
    """

    title = "class directories"

    def __init__(
        self, folder: Folder, class_level: int | None = None, variable: str | None = None
    ) -> None:
        """Initialise the dataset.

        Args:
            folder: Files under `data.root`.
            class_level: Depth of the class directories below the root, starting at 1 and not
                counting split directories. By default, it is inferred.
            variable: Name of the image array in `.mat` and `.npz` files with several arrays.
        """
        super().__init__(folder, variable)
        self.class_level = class_level

    @override
    def chips(self) -> Iterable[Chip]:
        images = find_image_files(self.folder.files, self.passed_over)
        all_locations = _locate_chips([create_chip(image) for image in images])
        has_splits = any(location.split for location in all_locations)
        min_depth = self.class_level or 1
        locations = [
            location
            for location in all_locations
            if len(location.directories) >= min_depth and (location.split or not has_splits)
        ]
        if all_locations and not locations:
            raise UserError(
                f"{self.root} must contain a directory for each class, with that class's chips "
                f"inside. {_TABLE_HINT}"
            )
        if skipped_count := len(all_locations) - len(locations):
            scope = " of the train and test directories" if has_splits else ""
            self.notes.append(
                f"{skipped_count} images outside the class directories{scope} were skipped."
            )
        paths = {location.directories for location in locations}
        level = min_depth - 1
        if paths and not self.class_level:
            level = _infer_class_level(paths)
        self._check_class_directories(paths, level, has_splits=has_splits)
        for chip, split, directories in locations:
            chip.label = directories[level]
            chip.part = split
        chips = [location.chip for location in locations]
        if not self.is_format_2:
            self._apply_group_tables(chips)
        return chips

    def _check_class_directories(
        self, paths: set[_Directories], level: int, *, has_splits: bool
    ) -> None:
        """Raise UserError if the directories at `level` are splits or `images`, not classes."""
        classes = {path[level] for path in paths}
        parents = {(self.root.name, *path)[level].lower() for path in paths}
        split_count = len(set(filter(None, map(parse_split_name, classes))))
        has_splits_as_classes = split_count > 1 or (split_count == 1 and parents == {"images"})
        has_images_as_class = has_splits and {name.lower() for name in classes} == {"images"}
        if (has_splits_as_classes and not self.is_format_2) or has_images_as_class:
            raise UserError(
                f"{self.root} has train and test directories, but no class directories in them, "
                f"as in the YOLO layout. {_TABLE_HINT}"
            )

    def _apply_group_tables(self, chips: Sequence[Chip]) -> None:
        """Assign groups from each table that is next to or above the class directories."""
        directories = {chip.file.parts[:-1] for chip in chips}
        ancestors = {path[:depth] for path in directories for depth in range(len(path))}
        for file, reason in list(self.passed_over):
            parent = file.parts[:-1]
            if file.suffix in TABLE_SUFFIXES and parent in ancestors:
                descendants = [chip for chip in chips if chip.file.parts[: len(parent)] == parent]
                self.notes.append(assign_groups(file, descendants))
                self.passed_over.remove((file, reason))

    @override
    def find_masks(self, chips: Sequence[Chip], folder: Path) -> list[File | None]:
        return mstar.pair_masks(chips, folder, self.records)
