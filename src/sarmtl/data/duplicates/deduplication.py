"""Remove duplicate images, and check that all images of an object are in the same split."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from sarmtl.data.chip import Chip, Selection
from sarmtl.data.dataset import Dataset
from sarmtl.data.duplicates.matching import (
    DuplicateKind,
    ImageFingerprints,
    find_matches,
    label_connected_components,
)
from sarmtl.data.duplicates.object_keys import ObjectKey, parse_name_and_view, parse_object_name
from sarmtl.data.split_names import find_split_directory
from sarmtl.errors import UserError, format_bullets
from sarmtl.notes import NoteKind, create_note
from sarmtl.settings import DuplicateSettings

_MAX_VIEWS_PER_OBJECT = 4  # One per polarisation.


def _format_pairs(pairs: Iterable[tuple[Chip, Chip]]) -> str:
    return format_bullets(f"{first.path} and {second.path}" for first, second in pairs)


def _check_no_leaks(leaked_pairs: Sequence[tuple[Chip, Chip]], description: str = "images") -> None:
    if leaked_pairs:
        raise UserError(
            f"These {description} are in more than one split. This data leakage would inflate "
            f"the score. Remove one of each pair:{_format_pairs(leaked_pairs)}"
        )


def check_copies(copies: Iterable[list[Chip]]) -> None:
    """Raise UserError if a chip is in a training directory and in a sibling split directory.

    Args:
        copies: For each chip, the records of all its copies; see `Dataset.copies`.
    """
    leaked_pairs = []
    for chip_copies in copies:
        if len(chip_copies) < 2:
            continue
        first_by_parent: dict[tuple[str, ...], Chip] = {}
        for chip in chip_copies:
            if not chip.part:
                continue
            split_index, _ = find_split_directory(chip.file.parts[:-1])
            first = first_by_parent.setdefault(chip.file.parts[:split_index], chip)
            if first.part != chip.part and "train" in (first.part, chip.part):
                leaked_pairs.append((first, chip))
    _check_no_leaks(leaked_pairs)


def _find_catch_all_labels(image_ids: Sequence[int], labels: Sequence[str]) -> set[str]:
    """Return the labels, such as ALL, whose images are mostly copies from several other classes."""
    labels_by_image: dict[int, set[str]] = defaultdict(set)
    for image_id, label in zip(image_ids, labels, strict=True):
        labels_by_image[image_id].add(label)
    overlapping_labels: dict[str, set[str]] = defaultdict(set)
    shared_image_counts: Counter[str] = Counter()
    unique_image_counts: Counter[str] = Counter()
    for image_labels in labels_by_image.values():
        for label in image_labels:
            overlapping_labels[label] |= image_labels - {label}
            if len(image_labels) > 1:
                shared_image_counts[label] += 1
            else:
                unique_image_counts[label] += 1
    return {
        label
        for label, other_labels in overlapping_labels.items()
        if len(other_labels) > 1 and shared_image_counts[label] > unique_image_counts[label]
    }


def pair_with_first_occurrence(
    rows: Iterable[int], keys: Sequence[Hashable] | np.ndarray
) -> list[tuple[int, int]]:
    """Return (first row with the same key, row) for each of `rows` that repeats a key."""
    first_row_by_key: dict[Hashable, int] = {}
    pairs = []
    for row in rows:
        first_row = first_row_by_key.setdefault(keys[row], row)
        if first_row != row:
            pairs.append((first_row, row))
    return pairs


def _parse_object_names(chips: Sequence[Chip]) -> dict[int, Hashable]:
    """Map rows to object names parsed from file names, for chips without `group` or `index`."""
    names = [(chip.label, *parse_object_name(chip.file)) for chip in chips]
    name_counts = Counter(names)
    class_sizes = Counter(chip.label for chip in chips)
    names_by_row: dict[int, Hashable] = {}
    for row, chip in enumerate(chips):
        name_count = name_counts[names[row]]
        # A name that a whole class shares, as in tank_rot10 and tank_rot20, identifies no object.
        is_class_name = name_count > _MAX_VIEWS_PER_OBJECT and name_count == class_sizes[chip.label]
        if chip.index is None and chip.group is None and not is_class_name:
            names_by_row[row] = names[row]
    return names_by_row


def build_object_keys(dataset: Dataset, chips: Sequence[Chip]) -> list[ObjectKey]:
    """Return each chip's object key. File names substitute for `Chip.name` and `Chip.group`."""
    keys = [ObjectKey(chip.group or "", dataset.is_simulated(chip)) for chip in chips]
    if not dataset.simulated and not all(chip.name for chip in chips):
        for row in _parse_object_names(chips):
            name, view = parse_name_and_view(chips[row].file)
            keys[row] = keys[row]._replace(label=chips[row].label or "", name=name, view=view)
    return keys


def _pair_by_file_name(selection: Selection, rows: Sequence[int]) -> list[tuple[int, int]]:
    """Return the pairs of `rows` whose file names identify the same object."""
    chips = selection.chips
    names_by_row = _parse_object_names(chips)
    named_rows = [row for row in rows if row in names_by_row]
    names = [names_by_row.get(row) for row in range(len(chips))]
    splits_by_file: dict[Hashable, set[str]] = defaultdict(set)
    for row in named_rows:
        stem = chips[row].file.name.rpartition(".")[0].lower()
        splits_by_file[names[row], stem].add(selection.parts[row])
    if any(len(split_names) > 1 for split_names in splits_by_file.values()):
        # File numbering restarts in each split, so names are comparable only within a split.
        keys = list(zip(names, selection.parts, strict=True))
        return pair_with_first_occurrence(named_rows, keys)
    return pair_with_first_occurrence(named_rows, names)


def _exclude_label_conflicts(
    selection: Selection, rows: list[int], image_ids: Sequence[int], *, should_exclude: bool
) -> list[int]:
    """Return the `rows` whose image has only one label, and record the others in `selection`.

    Raises:
        UserError: If an image has two labels and `should_exclude` is false.
    """
    chips = selection.chips
    conflicting_pairs = [
        (first, second)
        for first, second in pair_with_first_occurrence(rows, image_ids)
        if chips[first].label != chips[second].label
    ]
    if not conflicting_pairs:
        return rows
    if not should_exclude:
        raise UserError(
            "These images are in two classes. Remove the mislabelled copy, or set "
            "data.conflicts=leave_out:"
            + _format_pairs((chips[first], chips[second]) for first, second in conflicting_pairs)
        )
    conflicts = {
        image_ids[first]: (chips[first], chips[second]) for first, second in conflicting_pairs
    }
    for row in sorted(rows):
        if image_ids[row] in conflicts:
            chip = chips[row]
            other = next(copy for copy in conflicts[image_ids[row]] if copy.label != chip.label)
            selection.left_out.append((chip.path, f"also labelled {other.label}: {other.path}"))
    text = (
        f"{len(selection.left_out):,} images that are in two classes were excluded; "
        "left_out.csv lists them."
    )
    selection.notes.append(create_note(NoteKind.LEAKAGE, text))
    return [row for row in rows if image_ids[row] not in conflicts]


def select_distinct_rows(
    fingerprints: ImageFingerprints,
    selection: Selection,
    settings: DuplicateSettings,
    max_kind: DuplicateKind = DuplicateKind.SIMILAR,
) -> tuple[np.ndarray, np.ndarray]:
    """Deduplicate the chips of `selection`, and group them by object.

    Args:
        fingerprints: The fingerprints of the chips of `selection`.
        selection: The selected chips. Notes on the excluded chips are added to it.
        settings: The handling of near-duplicates and of images in two classes.
        max_kind: The weakest kind of match that assigns two images to one object.

    Returns:
        The rows to use, and the object ID of every row.

    Raises:
        UserError: If an image or object is in more than one split, or if an image is in two
            classes and `settings.conflicts` is not `leave_out`.
    """
    chips = selection.chips
    labels = selection.labels
    split_names = selection.parts
    matches = [
        match for match in find_matches(fingerprints, fingerprints) if match.kind <= max_kind
    ]

    def check_same_split(pairs: list[tuple[int, int]], description: str) -> None:
        leaked_pairs = [
            (chips[first], chips[second])
            for first, second in pairs
            if split_names[first] != split_names[second]
        ]
        _check_no_leaks(leaked_pairs, description)

    def assign_image_ids(weakest_kind: DuplicateKind) -> list[int]:
        edges = (match for match in matches if match.kind <= weakest_kind)
        return list(label_connected_components(len(chips), edges).tolist())

    image_ids = assign_image_ids(DuplicateKind.LOSSY)
    aggregate_labels = _find_catch_all_labels(image_ids, labels)
    rows = [row for row, label in enumerate(labels) if label not in aggregate_labels]
    rows.sort(key=lambda row: chips[row].preference)

    check_same_split(pair_with_first_occurrence(rows, image_ids), "images")
    altered_pairs = pair_with_first_occurrence(rows, assign_image_ids(DuplicateKind.ALTERED))
    check_same_split(altered_pairs, "images, rotated, mirrored or resized,")
    name_pairs = _pair_by_file_name(selection, rows)
    check_same_split(name_pairs, "objects, identified by their file names,")
    grouped_rows = [row for row in rows if chips[row].group]
    group_pairs = pair_with_first_occurrence(grouped_rows, [chip.group for chip in chips])
    # A simulated chip and its measured counterpart may be in different splits.
    group_keys = [(key.group, key.is_simulated) for key in fingerprints.objects]
    check_same_split(pair_with_first_occurrence(grouped_rows, group_keys), "groups")

    should_exclude = settings.conflicts == "leave_out"
    rows = _exclude_label_conflicts(selection, rows, image_ids, should_exclude=should_exclude)
    if settings.near_copies == "once":
        duplicate_pairs = pair_with_first_occurrence(rows, image_ids)
    else:
        duplicate_pairs = pair_with_first_occurrence(rows, assign_image_ids(DuplicateKind.EXACT))
    distinct_rows = np.setdiff1d(rows, [row for _, row in duplicate_pairs]).astype(int)
    if duplicate_count := len(labels) - len(distinct_rows) - len(selection.left_out):
        text = f"{duplicate_count} duplicate images were counted once."
        selection.notes.append(create_note(NoteKind.LEAKAGE, text))
    if len(distinct_rows) != len(labels):
        selection.complete = False
    object_ids = label_connected_components(len(chips), [*matches, *name_pairs, *group_pairs])
    return distinct_rows, object_ids
