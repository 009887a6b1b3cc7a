"""Find the mask file of each chip, and check that masks are aligned with their chips."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np

from sarmtl.data.channels import compute_mean_magnitude
from sarmtl.data.chip import Chip, ChipSet
from sarmtl.data.duplicates.matching import ASSUMED_SERIAL_SUFFIX
from sarmtl.errors import UserError
from sarmtl.io.files import File, walk_files
from sarmtl.io.masks import MASK_NAME_PATTERN, MASK_SUFFIXES, SHADOW, TARGET

_SAMPLED_MASKS_PER_CLASS = 12  # Approximate.
# The alignment score is the mean standardised brightness under the masks, negated in the shadows.
_SWAPPED_LABELS_THRESHOLD = -0.4
# Masks are misaligned if another orientation scores higher by this ratio plus this margin.
_MISALIGNMENT_RATIO = 1.15
_MISALIGNMENT_MARGIN = 0.05

# The seven non-identity rotations and reflections of masks (N, H, W), by their name in messages.
_ORIENTATION_TRANSFORMS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "transposed": lambda masks: masks.swapaxes(1, 2),
    "flipped vertically": lambda masks: masks[:, ::-1],
    "flipped horizontally": lambda masks: masks[:, :, ::-1],
    "rotated by 180°": lambda masks: masks[:, ::-1, ::-1],
    "rotated by 90° anticlockwise": lambda masks: np.rot90(masks, 1, (1, 2)),
    "rotated by 90° clockwise": lambda masks: np.rot90(masks, -1, (1, 2)),
    "transposed and rotated by 180°": lambda masks: masks[:, ::-1, ::-1].swapaxes(1, 2),
}


def _normalise_stem(file_name: str) -> str:
    """Return `file_name` in lower case, without its extension or mask marker."""
    return os.path.splitext(MASK_NAME_PATTERN.sub("", file_name))[0].lower()


def _get_directory_names(file: File) -> set[str]:
    return {directory.lower() for directory in file.parts[:-1]}


def _is_distinct_chip(chip: Chip, other: Chip) -> bool:
    """Return whether `other` is in another directory and is not a known copy of `chip`."""
    if other.file.parts[:-1] == chip.file.parts[:-1]:
        return False
    if not chip.name:
        return True
    return other.name.rstrip(ASSUMED_SERIAL_SUFFIX) != chip.name.rstrip(ASSUMED_SERIAL_SUFFIX)


def select_unique_mask(candidates: list[File]) -> File | None:
    """Return the only mask among `candidates`, or None if there are none or several.

    Files that differ only in format count as one mask, and JPEG is the least preferred format.
    """
    mask_keys = {(file.parts[:-1], _normalise_stem(file.name)) for file in candidates}
    if len(mask_keys) != 1:
        return None
    return min(candidates, key=lambda file: ".jp" in file.suffix)


def list_mask_files(directory: Path, all_chips: Iterable[Chip]) -> list[File]:
    """List the candidate mask files in `directory`, excluding the files of `all_chips`."""
    image_keys = {(chip.file.name, chip.file.size, chip.file.stamp) for chip in all_chips}
    return [
        file
        for file in walk_files(directory)
        if file.suffix in MASK_SUFFIXES and (file.name, file.size, file.stamp) not in image_keys
    ]


def pair_by_name(
    chips: Sequence[Chip],
    mask_files: Iterable[File],
    all_chips: Iterable[Chip],
    is_compatible: Callable[[Chip, File], bool] = lambda chip, file: True,
) -> list[File | None]:
    """Pair chips with masks by file name, and by directory names where file names repeat.

    Args:
        chips: The chips that need a mask.
        mask_files: The candidate mask files.
        all_chips: All chips of the dataset, because a mask may match another chip better.
        is_compatible: Returns False for pairs that the dataset can rule out.

    Returns:
        The mask of each chip, or None unless exactly one mask matches.
    """
    masks_by_stem: dict[str, list[File]] = defaultdict(list)
    for file in mask_files:
        masks_by_stem[_normalise_stem(file.name)].append(file)
    chips_by_stem: dict[str, list[Chip]] = defaultdict(list)
    for chip in all_chips:
        chips_by_stem[_normalise_stem(chip.file.name)].append(chip)

    def find_mask(chip: Chip) -> File | None:
        stem = _normalise_stem(chip.file.name)
        candidates = masks_by_stem.get(stem) or masks_by_stem.get(chip.file.name.lower())
        if not candidates:
            return None
        chip_directories = _get_directory_names(chip.file)
        other_directories = [
            _get_directory_names(other.file)
            for other in chips_by_stem[stem]
            if _is_distinct_chip(chip, other)
        ]
        # A mask belongs to the chip with which it shares the most directory names, or to no
        # chip in a tie.
        matches = []
        for file in candidates:
            mask_directories = _get_directory_names(file)
            shared_count = len(mask_directories & chip_directories)
            is_closest = all(
                len(mask_directories & directories) < shared_count
                for directories in other_directories
            )
            if is_closest and is_compatible(chip, file):
                matches.append((shared_count, file))
        max_count = max((count for count, _ in matches), default=0)
        return select_unique_mask([file for count, file in matches if count == max_count])

    return [find_mask(chip) if chip.index is None else None for chip in chips]


def check_alignment(chips: ChipSet) -> None:
    """Check that the masks of each class cover bright targets and dark shadows.

    Raises:
        UserError: If the target and shadow labels are swapped, or if the masks fit the images
            much better after a rotation or reflection.
    """
    assert chips.masks is not None
    rows_by_label: dict[str | None, list[int]] = defaultdict(list)
    for row in np.flatnonzero(chips.has_ground_truth_mask()).tolist():
        rows_by_label[chips.chips[row].label].append(row)
    for label, class_rows in rows_by_label.items():
        rows = class_rows[:: max(len(class_rows) // _SAMPLED_MASKS_PER_CLASS, 1)]
        images = np.sqrt(
            compute_mean_magnitude(chips.images[rows], chips.channel_format), dtype=np.float32
        )
        images -= images.mean((1, 2), keepdims=True)
        images /= images.std((1, 2), keepdims=True) + 1e-12
        masks = chips.masks[rows]
        example_path = chips.chips[rows[0]].path
        is_target = masks == TARGET
        is_shadow = masks == SHADOW
        signs = is_target.astype(np.float32) - is_shadow
        area = np.abs(signs).sum() + 1
        original_score = (images * signs).sum() / area
        if is_shadow.any() and original_score < _SWAPPED_LABELS_THRESHOLD:
            raise UserError(
                f"In the masks of class {label}, such as that of {example_path}, label 1 is dark "
                "and label 2 bright. Swap the labels: 1 is the target and 2 is its shadow."
            )
        scores = {
            name: (images * transform(signs)).sum() / area
            for name, transform in _ORIENTATION_TRANSFORMS.items()
        }
        best_transform = max(scores, key=scores.__getitem__)
        if (
            scores[best_transform]
            > _MISALIGNMENT_RATIO * max(original_score, 0) + _MISALIGNMENT_MARGIN
        ):
            raise UserError(
                f"The masks of class {label} are not aligned with its chips, such as "
                f"{example_path}: the chips appear to be {best_transform}. Use chips in the "
                "orientation of the masks, or set data.masks=derived, or set loss.segmentation=0 "
                "to train recognition only."
            )
