"""Data leakage detection, shared by splitting, evaluation, transfer learning and self-training."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sarmtl.data.duplicates.matching import ImageFingerprints, flag_duplicates
from sarmtl.data.duplicates.object_keys import match_file_names
from sarmtl.data.split import Split, apply_random_splits
from sarmtl.datasets.overlaps import flag_shared_chips
from sarmtl.errors import UserError
from sarmtl.notes import Note, NoteKind, create_note
from sarmtl.settings import SplitSettings


def flag_overlap(queries: ImageFingerprints, references: ImageFingerprints) -> np.ndarray:
    """Return, for each query, whether `references` contain the same image or the same object."""
    is_same_image = flag_duplicates(queries, references)
    groups = {(key.group, key.is_simulated) for key in references.objects if key.group}
    is_same_group = [(key.group, key.is_simulated) in groups for key in queries.objects]
    return np.asarray(
        is_same_image
        | np.array(is_same_group, bool)
        | match_file_names(queries.objects, references.objects, is_same_image)
        | flag_shared_chips(queries.names, references.names)
    )


def flag_counterparts(queries: ImageFingerprints, references: ImageFingerprints) -> np.ndarray:
    """Flag each query whose simulated or measured counterpart is in `references`."""
    counterpart_keys = {
        (key.group, not key.is_simulated) for key in references.objects if key.group
    }
    return np.array(
        [(key.group, key.is_simulated) in counterpart_keys for key in queries.objects], bool
    )


def find_leaked_rows(
    split: Split, fingerprints: ImageFingerprints, training_fingerprints: ImageFingerprints
) -> np.ndarray:
    """Return the test and unknown rows of `split` whose object is in the training data.

    Args:
        split: The chips to check.
        fingerprints: The fingerprints of every row of `split`.
        training_fingerprints: The fingerprints of a model's training chips.
    """
    rows = np.concatenate([split.test, split.unknown])
    overlapping_rows = rows[flag_overlap(fingerprints.take(rows), training_fingerprints)]
    return np.asarray(rows[np.isin(split.objects[rows], split.objects[overlapping_rows])])


def create_counterpart_notes(
    split: Split, fingerprints: ImageFingerprints, training_fingerprints: ImageFingerprints
) -> list[Note]:
    """Return a note that counts the test chips with a counterpart in the training data, if any."""
    rows = np.concatenate([split.test, split.unknown])
    counterpart_count = flag_counterparts(fingerprints.take(rows), training_fingerprints).sum()
    if not counterpart_count:
        return []
    text = " test chips have a simulated or measured twin that was trained on."
    return [create_note(NoteKind.LEAKAGE, counterpart_count, text)]


def exclude_leaked_rows(
    split: Split,
    fingerprints: ImageFingerprints,
    training_fingerprints: ImageFingerprints,
    reason: str,
) -> Split:
    """Return `split` without the rows that `find_leaked_rows` returns.

    Args:
        split: The chips to check.
        fingerprints: The fingerprints of every row of `split`.
        training_fingerprints: The fingerprints of a model's training chips.
        reason: A clause that follows "chips" in the note, also recorded for each excluded chip.
    """
    leaked_rows = find_leaked_rows(split, fingerprints, training_fingerprints)
    split = replace(
        split,
        test=split.test[~np.isin(split.test, leaked_rows)],
        unknown=split.unknown[~np.isin(split.unknown, leaked_rows)],
    )
    split = split.add_notes(*create_counterpart_notes(split, fingerprints, training_fingerprints))
    if not len(leaked_rows):
        return split
    selection = split.selection
    left_out = selection.left_out + [(selection.chips[row].path, reason) for row in leaked_rows]
    note = create_note(NoteKind.LEAKAGE, len(leaked_rows), f" chips {reason} were left out.")
    return split.replace_selection(left_out=left_out, complete=False).add_notes(note)


def create_training_split(
    split: Split,
    fingerprints: ImageFingerprints,
    settings: SplitSettings,
    seed: int,
    known_classes: Sequence[str] = (),
) -> Split:
    """Call `apply_random_splits`, and then `exclude_training_objects`."""
    return exclude_training_objects(
        apply_random_splits(split, settings, seed, known_classes), fingerprints
    )


def exclude_training_objects(split: Split, fingerprints: ImageFingerprints) -> Split:
    """Exclude the test chips whose object is in the training data, as evaluation does.

    Raises:
        UserError: If no test chip remains.
    """
    if not len(split.test):
        return split
    training_rows = [*split.train, *split.val, *split.calibration, *split.undrawn]
    reason = "that show an object of the training set"
    split = exclude_leaked_rows(split, fingerprints, fingerprints.take(training_rows), reason)
    if not len(split.test):
        raise UserError(
            "Every test chip shows an object of the training set. This data leakage would "
            "inflate the score. Split the data by object."
        )
    return split
