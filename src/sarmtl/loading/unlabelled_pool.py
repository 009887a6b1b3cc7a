"""The unlabelled pool of self-training. It never contains an image of a held-out object."""

from dataclasses import replace
from functools import reduce

import numpy as np

from sarmtl.data.chip import UNLABELLED_SPLIT, Chip, ChipSet, Selection
from sarmtl.data.duplicates.deduplication import pair_with_first_occurrence
from sarmtl.data.duplicates.matching import (
    DuplicateKind,
    ImageFingerprints,
    find_matches,
    flag_duplicates,
    label_connected_components,
)
from sarmtl.data.duplicates.object_keys import parse_object_name
from sarmtl.data.protocol import note_skipped_files
from sarmtl.data.split import Split
from sarmtl.errors import UserError
from sarmtl.loading.decoding import DecodingOptions, decode_chips
from sarmtl.loading.leakage import flag_counterparts, flag_overlap
from sarmtl.loading.unlabelled import list_unlabelled_chips
from sarmtl.notes import Note, NoteKind, create_note
from sarmtl.settings import UNLABELLED_REST, Data


def _assign_ids(
    chips: list[Chip], fingerprints: ImageFingerprints
) -> tuple[np.ndarray, np.ndarray]:
    """Return the image ID and the object ID of each chip."""
    matches = find_matches(fingerprints, fingerprints)
    keys = [chip.group or (parse_object_name(chip.file), chip.index) for chip in chips]
    name_pairs = pair_with_first_occurrence(range(len(chips)), keys)
    duplicate_pairs = (match for match in matches if match.kind <= DuplicateKind.LOSSY)
    image_ids = label_connected_components(len(chips), duplicate_pairs)
    object_ids = label_connected_components(len(chips), [*matches, *name_pairs])
    return image_ids, object_ids


def _flag_held_out(split: Split, fingerprints: ImageFingerprints) -> np.ndarray:
    """Flag the images of a held-out object, or of its simulated or measured counterpart."""
    rows = np.concatenate([split.val, split.calibration, split.test, split.unknown])
    object_rows = np.flatnonzero(np.isin(split.objects, split.objects[rows]))
    held_out = split.chips.fingerprints.take(object_rows)
    return np.asarray(
        flag_overlap(fingerprints, held_out) | flag_counterparts(fingerprints, held_out)
    )


def _decode_pool(split: Split, data: Data) -> tuple[ChipSet, list[Note]]:
    """Decode `data.unlabelled` like the chips of `split`, and return notes on skipped files."""
    default_layout: dict[str, object] = {
        "dataset": "auto",
        "options": {},
        "class_level": None,
        "labels": None,
        "index_base": None,
    }
    settings = data.model_copy(update={**default_layout, "root": data.unlabelled})
    _, expected_channel_count, _, window_size = split.chips.images.shape
    options = DecodingOptions(
        pixel_settings=data.extract_pixel_settings(),
        crop_size=split.crop,
        window_size=window_size,
        mask_source=None,
        shrink=split.shrink,
        transposed=bool(split.dataset and split.dataset.transposed),
    )
    selection = Selection()  # Only collects the notes.
    chip_sets = []
    for dataset, chips in list_unlabelled_chips(settings, split.selection.polarisations).items():
        note_skipped_files(dataset, selection)
        selection.notes += [create_note(NoteKind.DATA, error) for error in dataset.folder.errors]
        if not chips:
            continue
        for chip in chips:
            chip.label = None
            chip.mask = None
        cache_key = UNLABELLED_SPLIT, data.variable, data.rendering
        chip_set = decode_chips(dataset, chips, options, cache_key)
        channel_count = chip_set.images.shape[1]
        if channel_count != expected_channel_count:
            raise UserError(
                f"The chips of data.unlabelled have {channel_count} channels, but the labelled "
                f"chips have {expected_channel_count}. Select the same bands with data.bands."
            )
        chip_sets.append(chip_set)
    return reduce(ChipSet.__add__, chip_sets), selection.notes


def _add_directory_pool(split: Split, data: Data) -> Split:
    """Append the chips at the path `data.unlabelled` to `split`.

    Duplicates and leaked chips get rows too, but are excluded from `Split.unlabelled`.
    """
    pool, pool_notes = _decode_pool(split, data)
    chips = list(pool.chips)
    image_ids, object_ids = _assign_ids(chips, pool.fingerprints)
    is_leaked = np.isin(object_ids, object_ids[_flag_held_out(split, pool.fingerprints)])
    is_labelled = flag_duplicates(
        pool.fingerprints, split.chips.fingerprints.take(split.train), DuplicateKind.ALTERED
    )
    candidate_rows = np.flatnonzero(~is_leaked & ~is_labelled)
    _, first_indices = np.unique(image_ids[candidate_rows], return_index=True)
    distinct_rows = np.sort(candidate_rows[first_indices])

    notes = [create_note(note.kind, "In data.unlabelled: ", *note.segments) for note in pool_notes]
    leaked_rows = np.flatnonzero(is_leaked)
    if len(leaked_rows):
        text = (
            " chips of data.unlabelled show test or validation chips, and were left out; "
            "left_out.csv lists them."
        )
        notes.append(create_note(NoteKind.LEAKAGE, len(leaked_rows), text))
    if duplicate_count := len(chips) - len(leaked_rows) - len(distinct_rows):
        text = " chips of data.unlabelled are duplicates, and were counted once."
        notes.append(create_note(NoteKind.LEAKAGE, duplicate_count, text))
    reason = "unlabelled, but shows a test or validation chip"
    selection = split.selection
    return replace(
        split,
        chips=split.chips + pool,
        labels=np.concatenate([split.labels, np.full(len(chips), -1)]),
        objects=np.concatenate([split.objects, object_ids + split.objects.max() + 1]),
        unlabelled=distinct_rows + len(split.labels),
        selection=replace(
            selection,
            chips=selection.chips + chips,
            parts=selection.parts + [UNLABELLED_SPLIT] * len(chips),
            notes=selection.notes + notes,
            left_out=selection.left_out + [(chips[row].path, reason) for row in leaked_rows],
        ),
    )


def add_unlabelled_pool(split: Split, data: Data) -> Split:
    """Return `split` with the chips that `data.unlabelled` specifies, if it is set.

    Raises:
        UserError: If every chip of the pool is already labelled or held out.
    """
    if not data.unlabelled:
        return split
    if data.unlabelled == UNLABELLED_REST:
        held_out_rows = np.concatenate([split.val, split.calibration])
        is_held_out = np.isin(split.objects[split.undrawn], split.objects[held_out_rows])
        split = replace(split, unlabelled=split.undrawn[~is_held_out])
    else:
        split = _add_directory_pool(split, data)
    if not len(split.unlabelled):
        raise UserError(
            f"data.unlabelled={data.unlabelled} has no chip that is not already labelled or held "
            "out. Test chips never enter training."
        )
    return split
