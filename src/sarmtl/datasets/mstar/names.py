"""Parsing of MSTAR metadata from directory and file names, in any common spelling."""

import re
from functools import lru_cache
from typing import NamedTuple

from sarmtl.data.split_names import SPLIT_NAME_PATTERN, find_split_directory
from sarmtl.datasets.mstar.catalogue import VEHICLES, find_pass, get_vehicles_by_extension


def _compile_word_pattern(name: str, prefix_pattern: str = "") -> re.Pattern[str]:
    """Compile a pattern for `name` as a separate word, with optional separators inside it."""
    body = r"[\W_]*".join(filter(str.isalnum, name))
    return re.compile(rf"(?<![a-z0-9]){prefix_pattern}{body}(?![0-9])", re.IGNORECASE)


_LABELS_BY_PATTERN = {
    **{_compile_word_pattern(vehicle.label): vehicle.label for vehicle in VEHICLES},
    _compile_word_pattern("SLICEY"): "SLICY",
    re.compile(r"(?<![a-z0-9])zsu(?:[\W_]*23)?$", re.IGNORECASE): "ZSU23-4",
}
_VEHICLES_BY_SERIAL_PATTERN = {
    _compile_word_pattern(vehicle.serial, r"(?:sn[\W_]*)?"): vehicle
    for vehicle in VEHICLES
    if vehicle.label != "SLICY"
}
_VEHICLES_BY_LABEL = {
    label: [vehicle for vehicle in VEHICLES if vehicle.label == label]
    for label in _LABELS_BY_PATTERN.values()
}
_PREFIXED_SERIAL_PATTERN = re.compile(r"(?<![a-z0-9])sn[\W_]+([a-z0-9]+)", re.IGNORECASE)
# Group 1 is the frame number, and group 2 the optional numeric extension, as in `HB03787.015`.
_FRAME_PATTERN = re.compile(
    r"(?<![a-z])hb[_-]?(\d{4,5})(?!\d)(?:[._]0?(0[0-2]\d)(?!\d))?", re.IGNORECASE
)
# Hashes and UUIDs in file names, whose digits could be mistaken for a serial.
_HASH_PATTERN = re.compile(r"(?<![a-z0-9])[0-9a-f]{8}(?:-?[0-9a-f]{4}){2,}", re.IGNORECASE)
_VEHICLE_TYPE_PATTERN = re.compile(r"tank|gun|truck|transport|bulldozer|[\W_]", re.IGNORECASE)
_DEPRESSION_PATTERN = re.compile(
    r"(?<!\d)(\d\d)[\W_]*(?:deg|°)|dep\w*?[\W_]*(\d\d)$|^(15|17|30|45)$", re.IGNORECASE
)
_CD_DEPRESSION_PATTERN = re.compile(r"(\d\d)_DEG")  # the spelling on the original MSTAR CDs
_SCENE_PATTERN = re.compile(r"scene[\W_]*(\d)", re.IGNORECASE)
_CD_DIRECTORY_PATTERN = re.compile(
    r"\d\d[\W_]*deg|col\d|scene\d|targets|mstar_public.*", re.IGNORECASE
)


class PathMetadata(NamedTuple):
    """Metadata of an MSTAR chip, parsed from its path or header. Unknown values are None.

    Attributes:
        label: Class name.
        serial: Serial number of the vehicle.
        depression: Depression angle in degrees.
        scene: Scene number. Scenes 2 and 3 contain the articulated vehicles.
        frame: Frame number, such as 3787 in `HB03787.015`.
        split: `train`, `val` or `test`, if a parent directory names a split.
    """

    label: str | None = None
    serial: str | None = None
    depression: int | None = None
    scene: int = 1
    frame: int | None = None
    split: str | None = None


@lru_cache(maxsize=4096)
def find_class_mention(text: str) -> str | None:
    """Return the MSTAR class that occurs in `text`, or None unless there is exactly one."""
    labels = {label for pattern, label in _LABELS_BY_PATTERN.items() if pattern.search(text)}
    return labels.pop() if len(labels) == 1 else None


@lru_cache(maxsize=4096)
def parse_vehicle(text: str, label: str | None) -> tuple[str | None, str | None]:
    """Parse a class and a serial from `text`.

    Args:
        text: Directory name, file name or serial.
        label: Class to assume if `text` contains none, such as that of the parent directory.

    Returns:
        The class and the serial. Each is None if it is unknown.
    """
    label = find_class_mention(text) or label
    vehicles = [
        vehicle
        for pattern, vehicle in _VEHICLES_BY_SERIAL_PATTERN.items()
        if pattern.search(text) and label in (None, vehicle.label)
    ]
    prefixed_match = _PREFIXED_SERIAL_PATTERN.search(text)
    # A plain number is a serial only if the class is known or there is an SN prefix.
    if len(vehicles) == 1 and (label or prefixed_match or not vehicles[0].serial.isdigit()):
        return vehicles[0].label, vehicles[0].serial
    if prefixed_match and label and not vehicles:  # A serial that is not in the catalogue.
        return label, prefixed_match[1]
    return label, None


@lru_cache(maxsize=4096)
def match_class_name(name: str) -> str | None:
    """Return the MSTAR class that the whole of `name` is a spelling of, or None.

    For example, `BRDM_2` and `t72_tank` match, but `T72_decoy` does not.
    """
    remainder = name
    for pattern in (*_LABELS_BY_PATTERN, *_VEHICLES_BY_SERIAL_PATTERN, _PREFIXED_SERIAL_PATTERN):
        remainder = pattern.sub(" ", remainder)
    if _VEHICLE_TYPE_PATTERN.sub("", remainder):
        return None
    return find_class_mention(name)


def is_cdrom_layout_directory(name: str) -> bool:
    """Return whether `name` is a structural directory of the MSTAR CDs rather than a class."""
    return _CD_DIRECTORY_PATTERN.fullmatch(name) is not None


@lru_cache(maxsize=4096)
def _parse_directories(directories: tuple[str, ...]) -> PathMetadata:
    """Parse the parent directories of a file. Inner directories take precedence."""
    label = next(filter(None, map(find_class_mention, reversed(directories))), None)
    serial = None
    depression = None
    scene = 1
    for directory in directories:
        if find_class_mention(directory) in (None, label):
            label, directory_serial = parse_vehicle(directory, label)
            serial = directory_serial or serial
        if (match := _DEPRESSION_PATTERN.search(directory)) and match.lastindex:
            depression = int(match[match.lastindex])
        elif (match := SPLIT_NAME_PATTERN.fullmatch(directory)) and match[2]:
            depression = int(match[2])
        if match := _SCENE_PATTERN.fullmatch(directory):
            scene = int(match[1])
    _, split = find_split_directory(directories)
    return PathMetadata(label, serial, depression, scene, frame=None, split=split)


def parse_frame_number(name: str) -> int | None:
    """Return the frame number in a file name such as `HB03787.015`, or None."""
    match = _FRAME_PATTERN.search(name)
    return int(match[1]) if match else None


def parse_depression(path_parts: tuple[str, ...]) -> int | None:
    """Return the depression implied by a frame number or a directory such as `45_DEG`, or None.

    Use this for chips whose class is unknown.
    """
    if flight_pass := find_pass(parse_frame_number(path_parts[-1]) or 0):
        return flight_pass.depression
    for directory in reversed(path_parts[:-1]):
        match = _CD_DEPRESSION_PATTERN.fullmatch(directory)
        if match and int(match[1]) < 90:
            return int(match[1])
    return None


@lru_cache(maxsize=65536)
def _complete_from_catalogue(
    metadata: PathMetadata, frame: int | None, extension: int | None
) -> PathMetadata:
    """Add the values that the catalogue implies for the class, `frame` and numeric `extension`."""
    label = metadata.label
    serial = metadata.serial
    candidates = _VEHICLES_BY_LABEL.get(label or "", [])
    # SLICY was also imaged at other depressions under the same frame numbers.
    if frame and label != "SLICY" and (flight_pass := find_pass(frame)):
        metadata = metadata._replace(depression=flight_pass.depression, scene=flight_pass.scene)
        pass_vehicles = get_vehicles_by_extension(flight_pass)
        pass_candidates = [vehicle for vehicle in pass_vehicles.values() if vehicle.label == label]
        candidates = pass_candidates or candidates
        if extension is not None and (vehicle := pass_vehicles.get(extension)):
            if label not in (None, vehicle.label) or serial not in (None, vehicle.serial):
                raise ValueError(
                    f"its frame number and extension identify {vehicle.label} {vehicle.serial}, "
                    f"but its path specifies {label} {serial or ''}".strip()
                )
            label = vehicle.label
            serial = vehicle.serial
    if serial is None and len(candidates) == 1:
        serial = candidates[0].serial
    return metadata._replace(label=label, serial=serial, frame=frame)


def parse_path(path_parts: tuple[str, ...]) -> PathMetadata:
    """Parse the components of a file path relative to the data root.

    Raises:
        ValueError: If the components contradict each other.
    """
    metadata = _parse_directories(path_parts[:-1])
    file_name = path_parts[-1]
    match = _FRAME_PATTERN.search(file_name)
    if not match:
        return _complete_from_catalogue(metadata, None, None)
    remainder = _HASH_PATTERN.sub(" ", file_name[: match.start()] + " " + file_name[match.end() :])
    label, serial = parse_vehicle(remainder, metadata.label)
    if metadata.label not in (None, label):
        raise ValueError(
            f"its file name identifies {label}, but its path specifies {metadata.label}"
        )
    metadata = metadata._replace(label=label, serial=serial or metadata.serial)
    extension = int(match[2]) if match[2] else None
    return _complete_from_catalogue(metadata, int(match[1]), extension)
