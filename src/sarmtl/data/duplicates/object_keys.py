"""Identify images of the same object by their group or file name.

In this module, a view is one polarisation or one augmented copy of an image.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from pathlib import PurePath
from typing import NamedTuple

import numpy as np

from sarmtl.data.split_names import find_split_directory
from sarmtl.io.files import File
from sarmtl.io.formats import IMAGE_SUFFIXES

_MAX_VIEW_DEPTH = 3  # Parent directories of a file: its class, split and view, in any order.
# A view marker is a polarisation, a Roboflow variant hash or an augmentation suffix.
_VIEW_PATTERN = re.compile(
    r"(?<![a-z])(?:hh|hv|vh|vv)(?![a-z])"
    r"|\.rf\.[0-9a-f]{16,}"
    r"|(?<=[\W_])(?:aug(?:mented)?|rot(?:ated?)?|[hv]?flip(?:ped)?|mirror(?:ed)?)[\W_]*\d*(?![a-z])"
)


class ObjectKey(NamedTuple):
    """The fields of a chip's record that identify its object. Unknown strings are empty.

    Attributes:
        group: The group that the dataset assigns.
        is_simulated: True for a simulated chip, which shares its group but no pixels with its
            measured counterpart.
        label: The class name.
        name: The file name, without the extension and the view markers.
        view: The polarisation and augmentation markers in the path.
    """

    group: str = ""
    is_simulated: bool = False
    label: str = ""
    name: str = ""
    view: str = ""


def _normalise_name(name: str) -> str:
    """Return the lower-case words of `name`, without punctuation or view markers."""
    return " ".join(re.findall(r"[^\W_]+", _VIEW_PATTERN.sub(" ", name.lower())))


def is_view_directory(directory_name: str) -> bool:
    """Return whether `directory_name` consists only of polarisation or augmentation markers."""
    return not _normalise_name(f"_{directory_name}")


@lru_cache(maxsize=4096)
def _normalise_directories(directories: tuple[str, ...]) -> tuple[str, ...]:
    """Return the normalised `directories`, without those that name a split or a view."""
    split_index, _ = find_split_directory(directories)
    names = [
        _normalise_name(directory)
        for index, directory in enumerate(directories)
        if index != split_index
    ]
    return tuple(name for name in names if name)


def _get_stem(file: File) -> str:
    return file.name[: -len(file.suffix)] if file.suffix in {*IMAGE_SUFFIXES, ".npy"} else file.name


def parse_object_name(file: File) -> tuple[str, ...]:
    """Return the path components of `file` without its split, extension and view markers.

    For example, `train/Cargo/x10_y20_vh.tif` and `test/Cargo/x10_y20_vv_flip.png` have the same
    object name.
    """
    return (*_normalise_directories(file.parts[:-1]), _normalise_name(_get_stem(file)))


@lru_cache(maxsize=4096)
def _list_view_directories(directory: str) -> list[str]:
    names = PurePath(directory).parts[1:][-_MAX_VIEW_DEPTH:]
    return [name.lower() for name in names if is_view_directory(name)]


def parse_name_and_view(file: File) -> tuple[str, str]:
    """Return the `name` and the `view` of a file's `ObjectKey`."""
    stem = _get_stem(file)
    directory = file.path[: -len(file.name)]
    view_markers = [*_list_view_directories(directory), *_VIEW_PATTERN.findall(stem.lower())]
    return _normalise_name(stem), " ".join(view_markers)


def match_file_names(
    keys: Sequence[ObjectKey], reference_keys: Sequence[ObjectKey], is_duplicate: np.ndarray
) -> np.ndarray:
    """Return, for each of `keys`, whether its file name denotes a view of a reference object.

    If two different images have the same name and view, file names are not comparable between
    `keys` and `reference_keys`, and the result is all False.

    Args:
        keys: The object keys of the chips to check.
        reference_keys: The object keys of the chips to compare them with.
        is_duplicate: For each of `keys`, True if its image duplicates a reference image.
    """
    views_by_name: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for reference in reference_keys:
        views_by_name[reference.name][reference.label].add(reference.view)
    is_matched = np.zeros(len(keys), bool)
    for index, key in enumerate(keys):
        if not key.name:
            continue
        for label, views in views_by_name[key.name].items():
            if label == key.label or not label or not key.label:
                if key.view in views and not is_duplicate[index]:
                    return np.zeros(len(keys), bool)
                is_matched[index] = True
    return is_matched
