"""Datasets stored as stacked arrays with label vectors, in NumPy, MATLAB or HDF5 files."""

import math
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any, override

import numpy as np

from sarmtl.data.chip import Chip
from sarmtl.data.dataset import Dataset, Folder
from sarmtl.data.split_names import parse_split_name
from sarmtl.errors import UserError
from sarmtl.io.arrays import ARRAY_SUFFIXES, HDF5_SUFFIXES, list_array_shapes, open_arrays
from sarmtl.io.files import File
from sarmtl.io.formats import IMAGE_SUFFIXES
from sarmtl.io.raster import MAX_BANDS, is_image_shape

_MAX_FILE_COUNT = 24  # A directory with more array or image files has one file per chip.
_SPLIT_WORD_PATTERN = re.compile(
    r"train(?:ing)?|test(?:ing)?|(?<![a-z])val(?:id|idation)?(?![a-z])", re.IGNORECASE
)
_LABELS_PATTERN = re.compile(r"label|class|target|categor|(?<![a-z])y(?![a-z])", re.IGNORECASE)
_CLASS_NAMES_PATTERN = re.compile(r"names|classes", re.IGNORECASE)
_INDICES_PATTERN = re.compile(
    r"idx|ind|(?<![a-z])ids?(?![a-z])|^(?:train|val|test)[a-z]*(?:\.npy)?$"
)
_ANGLE_COLUMNS = ("azimuth", "depression")
_METADATA_COLUMNS = (*_ANGLE_COLUMNS, "serial", "group", "split", "part")


def _list_array_files(folder: Folder) -> list[File]:
    return [file for file in folder.files if file.suffix in (".npy", *ARRAY_SUFFIXES)]


def _is_stack_shape(shape: tuple[int, ...]) -> bool:
    return len(shape) in (3, 4) and is_image_shape(shape)


def _is_vector_shape(shape: tuple[int, ...]) -> bool:
    """Return whether `shape` is 1-D, or 2-D but too narrow for an image, like one-hot labels."""
    return len(shape) == 1 or (len(shape) == 2 and min(shape) < 8)


def _has_multiple_chips(shape: tuple[int, ...], vector_lengths: set[int]) -> bool:
    """Return whether an array of `shape` is a stack rather than one multi-band chip.

    A stack of few chips has the same shape as a multi-band chip. It counts as a stack if
    `vector_lengths`, the lengths of possible label vectors, contains its first or last axis length.
    """
    if not _is_stack_shape(shape):
        return False
    if len(shape) == 4:
        return sorted(shape)[1] > 1  # At most one axis has length 1.
    end_axis_lengths = shape[0], shape[-1]
    return min(end_axis_lengths) > MAX_BANDS or bool(vector_lengths.intersection(end_axis_lengths))


def _is_one_hot(values: np.ndarray) -> bool:
    return bool(values.ndim == 2 and np.isin(values, (0, 1)).all() and (values.sum(1) == 1).all())


def _is_matlab_file(file: File) -> bool:
    return file.location.lower().endswith(".mat") or ".mat/" in file.path.lower()


def _parse_array_split(name: str) -> str | None:
    """Return the last split that occurs in an array's name, which includes its file path."""
    split_words = _SPLIT_WORD_PATTERN.findall(name)
    return parse_split_name(split_words[-1]) if split_words else None


def _get_base_name(name: str) -> str:
    """Return the last component of an array's name, in lower case."""
    return name.rpartition("/")[2].lower()


def _load_unless_stack(array: Any) -> Any:
    """Load `array` into memory, unless it contains images, which are read one at a time."""
    if isinstance(array, np.ndarray) or len(array.shape) > 2:
        return array
    return np.asarray(array[(slice(None),) * len(array.shape)])


def _format_element(value: Any) -> str:
    """Convert an array element to a string. Whole floats are formatted as integers."""
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.item()
    if isinstance(value, bytes):
        value = value.decode()
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return str(value).strip()


class Stacks(Dataset):
    """Chips stored as stacked arrays.

    Each stack is paired with the label vector that has the same length and, if the array names
    contain a split, the same split. Chips are stacked along the first axis or, as in MATLAB, along
    the last. Labels are numbers, strings or one-hot rows.

    Vectors named `azimuth`, `depression`, `serial`, `group` or `split` are read as well. A vector
    named `classes` or `class_names` maps numeric labels to class names. Index or boolean vectors
    such as `train_idx` and `test_idx` divide a single stack into splits.
    """

    title = "stacked arrays"
    cached = True

    def __init__(
        self,
        folder: Folder,
        variable: str | None = None,
        labels: str | None = None,
        chip_axis: str | None = None,
        index_base: int | None = None,
    ) -> None:
        """Initialise the dataset.

        Args:
            folder: Files under `data.root`: one file, or a directory with a few files.
            variable: Substring of the names of the stacks to use, if a split has several.
            labels: Substring of the names of the label vectors to use, if a split has several.
            chip_axis: `first` or `last`, if the shapes are ambiguous.
            index_base: Index of the first class and chip, if the values allow both 0 and 1.
        """
        super().__init__(folder)
        self.variable = variable
        self.labels = labels
        self.chip_axis = chip_axis
        self.index_base = index_base
        self._stacks: dict[File, tuple[Any, int]] = {}  # (array, chip axis) by file

    @classmethod
    @override
    def recognises(cls, folder: Folder) -> bool:
        image_count = sum(file.suffix in IMAGE_SUFFIXES for file in folder.files)
        return image_count <= _MAX_FILE_COUNT and bool(cls.select_files(folder))

    @classmethod
    def select_files(cls, folder: Folder) -> list[File]:
        """Return the files that contain stacks, and those without images, such as label files."""
        files = _list_array_files(folder)
        if len(files) > _MAX_FILE_COUNT:
            return []
        shapes: dict[File, list[tuple[int, ...]]] = {file: [] for file in files}
        for file in files:
            with suppress(Exception):  # The dataset that reads the file reports the error.
                shapes[file] = list_array_shapes(file)
        all_shapes = [shape for file_shapes in shapes.values() for shape in file_shapes]
        vector_lengths = {max(shape) for shape in all_shapes if _is_vector_shape(shape)} - {1}
        stack_files = [
            file
            for file in files
            if any(_has_multiple_chips(shape, vector_lengths) for shape in shapes[file])
        ]
        # An HDF5 product may contain 3-D annotation arrays next to a larger 2-D image.
        stack_files = [
            file
            for file in stack_files
            if file.suffix not in HDF5_SUFFIXES or len(max(shapes[file], key=math.prod)) > 2
        ]
        if not stack_files:
            return []
        return [
            file
            for file in files
            if file in stack_files or not any(map(is_image_shape, shapes[file]))
        ]

    @cached_property
    def _arrays(self) -> dict[str, tuple[File, Any]]:
        """Each array and its file, keyed by the relative file path followed by the array's key."""
        arrays = {}
        for file in _list_array_files(self.folder):
            try:
                for key, array in open_arrays(file).items():
                    array_file = file
                    if key:
                        array_file = file._replace(
                            member=f"{file.member}/{key}" if file.member else key,
                            parts=(*file.parts, *key.split("/")),
                        )
                    arrays["/".join(array_file.parts)] = array_file, _load_unless_stack(array)
            except Exception as error:  # The readers raise many exception types on corrupt input.
                raise UserError(f"{file.path}: {error}") from error
        return arrays

    def _select_unique_array(
        self, candidates: list[str], query: str | None, setting: str, description: str
    ) -> str:
        """Return the only array name among `candidates` that matches `query`.

        Args:
            candidates: Array names to choose from.
            query: Last component or substring of the name. None matches every candidate.
            setting: Name of the data setting that supplies `query`, for the error message.
            description: Role of the array, for the error message.

        Raises:
            UserError: If there is no match or more than one.
        """
        if query:
            exact_matches = [name for name in candidates if name.rpartition("/")[2] == query]
            candidates = exact_matches or [name for name in candidates if query in name]
        if len(candidates) != 1:
            subject = "several arrays" if candidates else "no array"
            listing = ", ".join(
                f"{name} {array.shape}" for name, (_, array) in self._arrays.items()
            )
            raise UserError(
                f"{self.root}: {subject} could be {description}. The available arrays are "
                f"{listing}. Choose with data.{setting}=NAME."
            )
        return candidates[0]

    def _find_vectors(self, stack_name: str) -> dict[str, np.ndarray]:
        """Return the arrays of the stack's split with one entry per chip, decoding one-hot rows."""
        _, stack = self._arrays[stack_name]
        end_axis_lengths = stack.shape[0], stack.shape[-1]
        split = _parse_array_split(stack_name)
        vectors = {}
        for name, (_, array) in self._arrays.items():
            if _parse_array_split(name) != split or len(array.shape) not in (1, 2):
                continue
            values = array.ravel() if 1 in array.shape else array
            if values.ndim == 2 and len(values) not in end_axis_lengths:
                values = values.T
            is_one_hot = _is_one_hot(values)
            if len(values) in end_axis_lengths and (values.ndim == 1 or is_one_hot):
                vectors[name] = values.argmax(1) if is_one_hot else values
        return vectors

    def _find_chip_axis(self, file: File, shape: tuple[int, ...], vector_lengths: set[int]) -> int:
        """Return the chip axis, 0 or -1, from `vector_lengths` or else by assuming square chips."""
        if self.chip_axis:
            return 0 if self.chip_axis == "first" else -1
        is_first = shape[0] in vector_lengths
        is_last = shape[-1] in vector_lengths
        if is_first == is_last:
            is_first = shape[1] in shape[2:]
            is_last = shape[0] == shape[1]
        # If the axis is still ambiguous, use the first, as in NumPy. There is no default for MATLAB
        # files, or for 3-D arrays whose first and last axes have the same length.
        is_cube = len(shape) == 3 and shape[0] == shape[-1] and not self.is_format_2
        if is_first == is_last and (is_cube or _is_matlab_file(file)):
            raise UserError(
                f"{file.path}: the chip axis of shape {shape} is ambiguous. Choose with "
                "data.chip_axis=first or data.chip_axis=last."
            )
        return -1 if is_last and not is_first else 0

    def _find_index_base(self, name: str, indices: Collection[int], entry_count: int) -> int:
        """Return the base, 0 or 1, of `indices` into the `entry_count` entries of array `name`."""
        min_index = min(indices)
        max_index = max(indices)
        bases = [base for base in (0, 1) if base <= min_index and max_index < entry_count + base]
        if not bases:
            raise UserError(
                f"{self.root}: the indices {min_index} to {max_index} are out of range for the "
                f"{entry_count} entries of {name}."
            )
        if len(bases) == 1:
            return bases[0]
        if self.index_base is not None:
            return self.index_base
        file, _ = self._arrays[name]
        if _is_matlab_file(file):
            return 1
        raise UserError(
            f"{self.root}: the indices {min_index} to {max_index} into the {entry_count} entries "
            f"of {name} could be zero-based or one-based. Choose with data.index_base=0 or "
            "data.index_base=1."
        )

    def _read_class_names(self, stack_names: Collection[str], labels: list[str]) -> dict[str, str]:
        """Return the class name of each numeric label, or {} if no array lists class names."""
        if not all(label.isdigit() for label in labels):
            return {}
        class_indices = set(map(int, labels))
        for name, (_, array) in self._arrays.items():
            if name in stack_names or not _CLASS_NAMES_PATTERN.search(name):
                continue
            if array.dtype.kind not in "OSU":  # object, bytes or string
                continue
            if array.size == len(labels) > len(class_indices):  # One name per chip, not per class.
                continue
            if self.is_format_2 and 0 not in class_indices and max(class_indices) != array.size:
                continue
            base = self._find_index_base(name, class_indices, array.size)
            return {
                str(index): _format_element(value)
                for index, value in enumerate(array.ravel().tolist(), base)
            }
        return {}

    def _read_split_indices(self, stack_name: str, chip_count: int) -> dict[str, np.ndarray]:
        """Return zero-based chip indices for each index or boolean vector named after a split."""
        index_vectors: dict[str, np.ndarray] = {}
        chip_indices: dict[str, np.ndarray] = {}
        for name, (_, array) in self._arrays.items():
            base_name = _get_base_name(name)
            is_vector = len(array.shape) < 3 and array.size == max(array.shape, default=1)
            # The dtype kinds are boolean, signed integer, unsigned integer and float.
            if is_vector and _parse_array_split(base_name) and array.dtype.kind in "biuf":
                values = array.ravel()
                if len(values) == chip_count and np.isin(values, (0, 1)).all():
                    chip_indices[name] = np.flatnonzero(values)
                elif _INDICES_PATTERN.search(base_name):
                    index_vectors[name] = values.astype(int)
        all_indices = {index for values in index_vectors.values() for index in values.tolist()}
        base = self._find_index_base(stack_name, all_indices, chip_count) if all_indices else 0
        for name, values in index_vectors.items():
            chip_indices[name] = values - base
        return chip_indices

    def _assign_splits(self, stack_name: str, chip_count: int) -> dict[int, str]:
        """Return the split of each chip index, or {} if no vector defines a split."""
        splits: dict[int, str] = {}
        for name, indices in self._read_split_indices(stack_name, chip_count).items():
            split = _parse_array_split(_get_base_name(name)) or ""
            for index in indices.tolist():
                if splits.setdefault(index, split) != split:
                    raise UserError(
                        f"{self.root}: chip {index} of {stack_name} is in both {splits[index]} "
                        f"and {split}. Remove it from one split."
                    )
        listed_splits = set(splits.values())
        if len(listed_splits) == 1:  # The unlisted chips form the complementary split.
            default_split = "test" if "train" in listed_splits else "train"
            return dict.fromkeys(range(chip_count), default_split) | splits
        return splits

    def _read_labels(self, stack_name: str, vectors: dict[str, np.ndarray]) -> list[str]:
        """Select the label vector among `vectors` and return its entries as strings."""
        if not vectors:
            raise UserError(
                f"{self.root}: no array could be the labels of {stack_name}. Save a vector with "
                "one label per chip next to it, or move the stack."
            )
        non_metadata_names = [
            name
            for name in vectors
            if not any(column in _get_base_name(name) for column in _METADATA_COLUMNS)
        ]
        label_like_names = [
            name
            for name in non_metadata_names
            if _LABELS_PATTERN.search(_SPLIT_WORD_PATTERN.sub(" ", _get_base_name(name)))
        ]
        preferred_names = [
            name for name in label_like_names if not _CLASS_NAMES_PATTERN.search(name)
        ]
        if self.labels:
            candidates = list(vectors)
        else:
            candidates = preferred_names or label_like_names or non_metadata_names
        vector_name = self._select_unique_array(
            candidates, self.labels, "labels", f"the labels of {stack_name}"
        )
        labels = list(map(_format_element, vectors[vector_name].tolist()))
        if "nan" in labels:
            raise UserError(
                f"{self.root}: entry {labels.index('nan')} of {vector_name} is NaN, which is not "
                "a valid label."
            )
        return labels

    def _generate_chips(self, stack_name: str) -> Iterator[Chip]:
        """Yield the chips of one stack, and register the stack for `read`."""
        file, stack = self._arrays[stack_name]
        vectors = self._find_vectors(stack_name)
        labels = self._read_labels(stack_name, vectors) if self.labelled else None
        vector_lengths = {len(labels)} if labels else set(map(len, vectors.values()))
        axis = self._find_chip_axis(file, stack.shape, vector_lengths)
        self._stacks[file] = stack, axis
        chip_count = stack.shape[axis]
        if labels and len(labels) != chip_count:
            raise UserError(f"{file.path}: has {chip_count} chips, but {len(labels)} labels.")
        stack_split = _parse_array_split(stack_name)
        splits: dict[int, str] = {}
        if self.labelled and not stack_split and not self.is_format_2:
            splits = self._assign_splits(stack_name, chip_count)
        if splits and (unlisted_count := chip_count - len(splits)):
            self.notes.append(f"{unlisted_count:,} chips that are in no split were skipped.")
        columns = {
            column: values
            for name, values in vectors.items()
            for column in _METADATA_COLUMNS
            if column in _get_base_name(name) and len(values) == chip_count
        }
        chip_indices = sorted(splits) if splits else range(chip_count)
        for index in chip_indices:
            metadata: dict[str, Any] = {}
            for column, values in columns.items():
                convert_value = float if column in _ANGLE_COLUMNS else _format_element
                metadata[column] = convert_value(values[index])
            split_entry = metadata.pop("split", None) or metadata.pop("part", None)
            if split_entry:
                split = parse_split_name(split_entry) or split_entry
            else:
                split = splits.get(index, stack_split)
            group = metadata.pop("group", None)
            label = labels[index] if labels else None
            yield Chip(file, label, split, metadata, group, index=index)

    @override
    def chips(self) -> Iterable[Chip]:
        stack_names = [
            name for name, (_, array) in self._arrays.items() if _is_stack_shape(array.shape)
        ]
        array_files = set(_list_array_files(self.folder))
        self.passed_over += [
            (file, "not an array file") for file in self.folder.files if file not in array_files
        ]
        chips: list[Chip] = []
        # Without any stack, the split None makes `_select_unique_array` raise the error.
        splits = list(dict.fromkeys(map(_parse_array_split, stack_names))) or [None]
        for split in splits:
            candidates = [name for name in stack_names if _parse_array_split(name) == split]
            stack_name = self._select_unique_array(
                candidates, self.variable, "variable", "the chips"
            )
            chips += self._generate_chips(stack_name)
        class_names = self._read_class_names(stack_names, [chip.label or "" for chip in chips])
        for chip in chips:
            chip.label = class_names.get(chip.label or "", chip.label)
        return chips

    @override
    def read(self, chip: Chip) -> np.ndarray:
        stack, axis = self._stacks[chip.file]
        index: list[Any] = [slice(None)] * len(stack.shape)
        index[axis] = chip.index
        return np.asarray(stack[tuple(index)])
