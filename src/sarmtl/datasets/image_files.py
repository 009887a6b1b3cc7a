"""Detection of the image files in a directory tree, without decoding pixels."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

from sarmtl.data.dataset import SkippedFiles
from sarmtl.errors import UserError
from sarmtl.io import phoenix
from sarmtl.io.arrays import ARRAY_SUFFIXES, list_array_shapes
from sarmtl.io.files import File
from sarmtl.io.formats import IMAGE_SUFFIXES, is_gdal_raster
from sarmtl.io.masks import MASK_NAME_PATTERN
from sarmtl.io.raster import is_image_shape

PACKED_ARCHIVE_REASON = "an archive that must be unpacked first"
CLUTTER_SCENE_REASON = "a clutter scene"
_NOT_AN_IMAGE_REASON = "not a Phoenix file or an image"

_MASK_DIRECTORY_NAMES = {"mask", "masks", "labels", "annotations", "sarbake"}
_ARCHIVE_SUFFIXES = {".zip", ".tar", ".gz", ".tgz", ".xz", ".bz2", ".7z", ".rar", ".iso"}
_TEXT_SUFFIXES = {".txt", ".csv", ".json", ".xml", ".html", ".kml", ".qml"}
_SIDECAR_SUFFIXES = (".hdr", ".aux.xml", ".msk", ".ovr", ".tfw", ".prj", ".sta", ".enp")
_PHOENIX_NAME_PATTERN = re.compile(r"(?<![a-z])hb[_-]?\d{4,5}(?!\d).*\.\d+$", re.IGNORECASE)


class ImageFile(NamedTuple):
    """An image file with its header and sidecar files.

    Attributes:
        file: File that contains the pixels.
        raw: True if the content or the name is that of a Phoenix file.
        header: Phoenix header, or None if there is no readable one.
        sidecars: Metadata files in the same directory, such as an ENVI header.
    """

    file: File
    raw: bool = False
    header: phoenix.Header | None = None
    sidecars: tuple[File, ...] = ()


def _get_lowercase_stem(file: File) -> str:
    return file.name.rpartition(".")[0].lower()


def _find_sidecars(file: File, sidecars_by_name: Mapping[str, File]) -> tuple[File, ...]:
    if not sidecars_by_name or file.name.lower() in sidecars_by_name:
        return ()
    stems = (file.name.lower(), _get_lowercase_stem(file))
    names = (stem + suffix for stem in stems for suffix in _SIDECAR_SUFFIXES)
    return tuple(sidecars_by_name[name] for name in names if name in sidecars_by_name)


def _is_mask_file(file: File) -> bool:
    if MASK_NAME_PATTERN.search(file.name):
        return True
    return any(directory.lower() in _MASK_DIRECTORY_NAMES for directory in file.parts[:-1])


def _classify_file(file: File, sidecars: tuple[File, ...]) -> ImageFile | str:
    """Return `file` as an `ImageFile`, or the reason for skipping it."""
    suffix = file.suffix
    has_header = suffix not in _TEXT_SUFFIXES and any(
        sidecar.suffix == ".hdr" for sidecar in sidecars
    )
    if suffix in IMAGE_SUFFIXES or suffix in ARRAY_SUFFIXES or suffix == ".npy" or has_header:
        if _is_mask_file(file):
            return "a mask"
        return ImageFile(file, sidecars=sidecars)
    if suffix in _ARCHIVE_SUFFIXES:
        return PACKED_ARCHIVE_REASON
    is_phoenix = bool(_PHOENIX_NAME_PATTERN.search(file.name))
    try:
        leading_bytes = file.read(phoenix.MAX_HEADER_BYTES) if file.size else b""
        if is_gdal_raster(file, leading_bytes):
            return ImageFile(file, sidecars=sidecars)
        is_phoenix |= phoenix.is_phoenix(leading_bytes)
        header = phoenix.read_header(leading_bytes)
    except (UserError, ValueError):
        # A corrupt Phoenix file is not skipped, so that decoding it reports the error.
        return ImageFile(file, raw=True) if is_phoenix else _NOT_AN_IMAGE_REASON
    if header.is_clutter_scene:
        return CLUTTER_SCENE_REASON
    return ImageFile(file, raw=True, header=header)


def _has_image_array(file: File) -> bool:
    try:
        return any(map(is_image_shape, list_array_shapes(file)))
    except Exception:  # The readers raise many exception types. Decoding will report the error.
        return True


def _find_directory_images(files: Sequence[File], skipped_files: SkippedFiles) -> list[ImageFile]:
    """Return the images among the `files` of one directory, except previews of Phoenix files."""
    sidecars_by_name = {
        file.name.lower(): file for file in files if file.name.lower().endswith(_SIDECAR_SUFFIXES)
    }
    results = [
        (file, _classify_file(file, _find_sidecars(file, sidecars_by_name))) for file in files
    ]
    phoenix_stems = set()
    for file, result in results:
        if isinstance(result, ImageFile) and result.raw:
            phoenix_stems.add(_get_lowercase_stem(file))
        elif result == CLUTTER_SCENE_REASON:
            phoenix_stems.add(_get_lowercase_stem(file) or file.name.lower())
    images = []
    for file, result in results:
        if isinstance(result, str):
            skipped_files.append((file, result))
        elif phoenix_stems and not result.raw and _get_lowercase_stem(file) in phoenix_stems:
            skipped_files.append((file, "a preview of a Phoenix file"))
        else:
            images.append(result)
    return images


def find_image_files(
    files: Iterable[File], skipped_files: SkippedFiles, *, keep_arrays: bool = False
) -> list[ImageFile]:
    """Return the image files among `files`.

    MATLAB, HDF5 and `.npz` files are included only if they outnumber all other images, because
    next to image files they usually contain labels or alternative renderings.

    Args:
        files: Candidate files, grouped by directory.
        skipped_files: List to which every other file is appended, with the reason.
        keep_arrays: Also include each array file that contains an image, unless another image in
            its directory has the same stem.
    """
    candidates = []
    for _, directory_files in groupby(files, lambda file: file.parts[:-1]):
        candidates += _find_directory_images(list(directory_files), skipped_files)
    non_array_files = [
        image.file for image in candidates if image.file.suffix not in ARRAY_SUFFIXES
    ]
    array_file_count = len(candidates) - len(non_array_files)
    if array_file_count > len(non_array_files):
        return candidates
    non_array_stems = {(file.parts[:-1], _get_lowercase_stem(file)) for file in non_array_files}
    images = []
    for image in candidates:
        file = image.file
        has_unique_stem = (file.parts[:-1], _get_lowercase_stem(file)) not in non_array_stems
        if file.suffix not in ARRAY_SUFFIXES or (
            keep_arrays and has_unique_stem and _has_image_array(file)
        ):
            images.append(image)
        else:
            skipped_files.append((file, _NOT_AN_IMAGE_REASON))
    return images
