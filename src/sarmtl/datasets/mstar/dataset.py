"""The MSTAR dataset in any common layout: Phoenix files or images, zipped or extracted."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import override

from sarmtl.data.chip import Chip
from sarmtl.data.dataset import Dataset, Folder
from sarmtl.data.duplicates.matching import ASSUMED_SERIAL_SUFFIX
from sarmtl.data.mask_pairing import list_mask_files, pair_by_name, select_unique_mask
from sarmtl.data.split_names import find_split_directory
from sarmtl.datasets.image_files import ImageFile, find_image_files
from sarmtl.datasets.mstar import names
from sarmtl.datasets.mstar.catalogue import PIXEL_SPACING, STANDARD_SERIALS, find_pass
from sarmtl.io import phoenix
from sarmtl.io.files import File


def infer_serial(label: str | None, serial: str | None, frame: int | None) -> str | None:
    """Return `serial`, or the standard serial of class `label` if `serial` is unknown.

    The standard vehicles appear only in collection 1, so no serial is inferred for a `frame` of
    another collection.
    """
    if serial or not label:
        return serial
    flight_pass = find_pass(frame or 0)
    if flight_pass and flight_pass.collection != 1:
        return None
    return STANDARD_SERIALS.get(label)


def _parse_header(file: File, header: phoenix.Header) -> names.PathMetadata:
    fields = header.fields
    target_type = fields.get("TargetType", "")
    header_serial = fields.get("TargetSerNum") or None
    label = names.find_class_mention(target_type) or target_type or None
    _, canonical_serial = names.parse_vehicle(header_serial or "", label)
    depression = header.get_number("DesiredDepression")
    scene_match = re.search(r"Scene (\d)", fields.get("CollectionName", ""))
    original_name = fields.get("Filename", "")
    return names.PathMetadata(
        label=label,
        serial=canonical_serial or header_serial,
        depression=None if depression is None else round(depression),
        scene=int(scene_match[1]) if scene_match else 1,
        frame=names.parse_frame_number(file.name) or names.parse_frame_number(original_name),
        split=find_split_directory(file.parts[:-1])[1],
    )


def create_mstar_chip(image: ImageFile) -> Chip:
    """Create an MSTAR chip from the header of `image`, or else from its path.

    The chip's label is None if neither identifies a class.

    Raises:
        ValueError: If the components of the path contradict each other.
    """
    file = image.file
    header = image.header
    parsed = _parse_header(file, header) if header else names.PathMetadata()
    if parsed.label is None:
        parsed = names.parse_path(file.parts)
    metadata = {
        "serial": parsed.serial,
        "depression": parsed.depression,
        "azimuth": header.get_number("TargetAz") if header else None,
        "scene": parsed.scene,
        "frame": parsed.frame,
        "raw": image.raw,
    }
    name = ""
    if parsed.label and parsed.frame is not None:
        # The name includes the serial, because vehicles of one class share frame numbers.
        serial = infer_serial(parsed.label, parsed.serial, parsed.frame)
        name = f"{parsed.label}/{serial}/HB{parsed.frame:05}"
        if parsed.serial is None:
            name += ASSUMED_SERIAL_SUFFIX
    return Chip(file, parsed.label, parsed.split, metadata, name=name, companions=image.sidecars)


def try_create_mstar_chip(image: ImageFile) -> Chip | None:
    """Return a chip if a header, frame number or directory identifies `image` as MSTAR, or None."""
    with suppress(ValueError):
        chip = create_mstar_chip(image)
        if chip.label and (
            chip.name or image.raw or any(map(names.match_class_name, image.file.parts))
        ):
            return chip
    return None


def _get_mstar_class(chip: Chip) -> str | None:
    return chip.name.partition("/")[0] or names.match_class_name(chip.label or "")


def pair_masks(
    chips: Sequence[Chip], mask_directory: Path, all_chips: Sequence[Chip]
) -> list[File | None]:
    """Find the mask file of each chip.

    MSTAR chips are paired by class, serial and frame number, regardless of the naming scheme.
    Other chips are paired by file name.

    Args:
        chips: Chips to find masks for.
        mask_directory: Directory that contains the masks.
        all_chips: Every chip of the dataset, including those that are not in `chips`.

    Returns:
        One mask file or None for each of `chips`.
    """
    label_by_mask: dict[File, str | None] = {}
    masks_by_frame: dict[tuple[str | None, int], dict[str | None, File]] = defaultdict(dict)
    for file in list_mask_files(mask_directory, all_chips):
        try:
            parsed = names.parse_path(file.parts)
        except ValueError:  # A misplaced file, such as SARBake's ZIL131/HB19377.026.csv.
            continue
        label_by_mask[file] = parsed.label
        if parsed.label and parsed.frame:
            masks_by_serial = masks_by_frame[parsed.label, parsed.frame]
            previous_mask = masks_by_serial.get(parsed.serial)
            if previous_mask is None or ".jp" in previous_mask.suffix:  # JPEG masks are lossy.
                masks_by_serial[parsed.serial] = file

    def is_same_class(chip: Chip, file: File) -> bool:
        """Return False only if the chip and the mask belong to different MSTAR classes."""
        mstar_class = _get_mstar_class(chip)
        return mstar_class is None or label_by_mask[file] in (None, mstar_class)

    mask_by_chip: dict[Chip, File | None] = {}
    for chip in chips:
        serial = chip.metadata.get("serial")
        frame = chip.metadata.get("frame") or 0
        candidates = masks_by_frame.get((_get_mstar_class(chip), frame))
        # If only a mask without a serial (the key None) could match, pair by file name below.
        if candidates and (serial is None or serial in candidates or None not in candidates):
            if serial:
                mask_by_chip[chip] = candidates.get(serial)
            else:
                mask_by_chip[chip] = select_unique_mask(list(candidates.values()))
    if unpaired_chips := [chip for chip in chips if chip not in mask_by_chip]:
        masks = pair_by_name(unpaired_chips, label_by_mask, all_chips, is_same_class)
        mask_by_chip.update(zip(unpaired_chips, masks, strict=True))
    return [mask_by_chip[chip] for chip in chips]


class Mstar(Dataset):
    """The MSTAR dataset, labelled by Phoenix headers or else by file and directory names."""

    title = "MSTAR"
    cached = True
    pixel_spacing = PIXEL_SPACING

    @classmethod
    @override
    def recognises(cls, folder: Folder) -> bool:
        images = find_image_files(folder.sample_files(lambda file: True), [])
        mstar_count = sum(try_create_mstar_chip(image) is not None for image in images)
        return bool(images) and 2 * mstar_count >= len(images)

    @cached_property
    def _all_chips(self) -> list[Chip]:
        """One chip per image file, including duplicates."""
        chips = []
        for image in find_image_files(self.folder.files, self.passed_over):
            try:
                chips.append(create_mstar_chip(image))
            except ValueError as error:
                self.refused.append(f"{image.file.path}: {error}")
        return chips

    @cached_property
    def _copies(self) -> list[list[Chip]]:
        """The copies of each distinct chip, in order of preference."""
        copies_by_key: dict[str, list[Chip]] = {}
        # In a class with frame numbers, an image without one is a mosaic or a photograph.
        labels_with_frames = {chip.label for chip in self._all_chips if chip.name}
        for chip in self._all_chips:
            if chip.label is None:
                # `MstarProtocol.select` identifies this reason by the word "MSTAR".
                reason = "not in an MSTAR class (protocol=folders accepts any classes)"
                self.passed_over.append((chip.file, reason))
            elif not (chip.name or chip.metadata["raw"]) and chip.label in labels_with_frames:
                reason = "an image without a frame number in a class that has frame numbers"
                self.passed_over.append((chip.file, reason))
            else:
                key = chip.name.removesuffix(ASSUMED_SERIAL_SUFFIX) or chip.path
                copies_by_key.setdefault(key, []).append(chip)
        return [
            sorted(copies, key=lambda chip: chip.preference) for copies in copies_by_key.values()
        ]

    @override
    def chips(self) -> Iterable[Chip]:
        return (copies[0] for copies in self._copies)

    @override
    def copies(self) -> Iterable[list[Chip]]:
        return self._copies

    @override
    def find_masks(self, chips: Sequence[Chip], folder: Path) -> list[File | None]:
        return pair_masks(chips, folder, self._all_chips)
