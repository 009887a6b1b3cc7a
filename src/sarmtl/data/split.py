"""Decoded chips with their split assignment, and the random splitting of a training run."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from sarmtl.data import sampling
from sarmtl.data.chip import UNLABELLED_SPLIT, Chip, ChipSet, Selection
from sarmtl.data.cropping import crop_centre
from sarmtl.data.dataset import Dataset
from sarmtl.errors import UserError, format_bullets
from sarmtl.fingerprints import compute_code_fingerprint, compute_fingerprint
from sarmtl.notes import Note, NoteKind, create_note
from sarmtl.runs.identity import Identity
from sarmtl.settings import SplitSettings

# A smaller calibration set is too small to fit a temperature, so its chips are used for training.
_MIN_CALIBRATION_OBJECTS = 30
_MAX_LISTED_CLASSES = 50


@dataclass(frozen=True)
class Split:
    """Decoded chips, with the row indices of each split.

    Attributes:
        chips: The images and their records.
        crop: The edge length of the network's input, in pixels.
        classes: The class names.
        labels: Each row's index in `classes`, or -1.
        objects: Each row's object ID, which all images of one object share.
        train: The training rows.
        val: The validation rows, which select the best epoch.
        test: The test rows.
        unknown: The rows of unknown classes, which a model should reject.
        protocol: The protocol's name.
        source: The dataset's name, or `simulated`.
        mask_source: `files`, `derived`, `simulated`, or None if there are no masks.
        selection: The records that the protocol selected, with its notes.
        undrawn: The training rows that subsampling excluded.
        unlabelled: The rows that are trained on without their labels or other targets.
        shrink: The factor by which the chips were downscaled.
        dataset: The dataset that read the chips.
        calibration: The rows that are used only for confidence calibration.
    """

    chips: ChipSet
    crop: int
    classes: list[str]
    labels: np.ndarray
    objects: np.ndarray
    train: np.ndarray
    val: np.ndarray
    test: np.ndarray
    unknown: np.ndarray
    protocol: str
    source: str
    mask_source: str | None
    selection: Selection
    undrawn: np.ndarray = field(default_factory=lambda: np.empty(0, int))
    unlabelled: np.ndarray = field(default_factory=lambda: np.empty(0, int))
    shrink: float = 1
    dataset: Dataset | None = None
    calibration: np.ndarray = field(default_factory=lambda: np.empty(0, int))

    @property
    def parts(self) -> dict[str, np.ndarray]:
        """The row indices by split name. Empty `unlabelled` and `calibration` are omitted."""
        splits = {"train": self.train, "val": self.val, "test": self.test, "unknown": self.unknown}
        optional_splits = {UNLABELLED_SPLIT: self.unlabelled, "calibration": self.calibration}
        return splits | {name: rows for name, rows in optional_splits.items() if len(rows)}

    def add_notes(self, *notes: Note) -> "Split":
        """Return a copy with `notes` appended."""
        return self.replace_selection(notes=[*self.selection.notes, *notes])

    def replace_selection(self, **changes: Any) -> "Split":
        """Return a copy with `changes` applied to the fields of `selection`."""
        return replace(self, selection=replace(self.selection, **changes))

    def records(self, rows: np.ndarray) -> list[Chip]:
        """Return the chip records of `rows`."""
        return [self.chips.chips[row] for row in rows]

    def crops(self, rows: np.ndarray) -> np.ndarray:
        """Return the centre crops of `rows`, of shape (N, C, crop, crop)."""
        return np.asarray(crop_centre(self.chips.images, self.crop)[rows])

    @property
    def fingerprint(self) -> str:
        """A hash of the images, their labels and their splits, independent of the file paths."""
        digests = self.chips.fingerprints.digests
        labels = self.selection.labels
        return compute_fingerprint(
            [[(digests[row], labels[row]) for row in rows] for rows in self.parts.values()]
        )

    @property
    def identity(self) -> Identity:
        """The fields of a run's identity that depend on its data."""
        digests = self.chips.fingerprints.digests
        chip_keys = set(zip(digests, self.selection.labels, self.selection.parts, strict=True))
        mask_keys = {
            (digest, mask_digest)
            for digest, mask_digest in zip(digests, self.chips.mask_digests, strict=True)
            if mask_digest
        }
        return Identity(
            split=self.fingerprint,
            chips=compute_fingerprint(sorted(chip_keys)),
            masks=compute_fingerprint((self.mask_source, sorted(mask_keys))),
            code=compute_code_fingerprint(),
        )

    def hold_out(
        self, rows: np.ndarray, fraction: float, seed: int, stream: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return a random `fraction` of `rows` and the rest; see `sampling.hold_out_objects`."""
        return sampling.hold_out_objects(rows, self.labels, self.objects, fraction, seed, stream)

    def describe(self) -> str:
        """Return a one-line summary of the splits, classes, crop shape and masks."""
        counts = ", ".join(
            f"{len(rows):,} {name}" for name, rows in self.parts.items() if len(rows)
        )
        noun = "simulated chips" if self.source == "simulated" else "chips"
        class_names = ", ".join(self.classes[:_MAX_LISTED_CLASSES])
        if len(self.classes) > _MAX_LISTED_CLASSES:
            class_names += ", …"
        mask_text = f"; masks: {self.mask_source}" if self.mask_source else ""
        shape = f"{self.chips.images.shape[1]}×{self.crop}×{self.crop}"
        return (
            f"{self.protocol}: {counts} {noun} in {len(self.classes)} classes ({class_names}), "
            f"cropped to {shape}{mask_text}."
        )


def _hold_out_test_set(split: Split, fraction: float, seed: int) -> Split:
    """Divide `split.test`, which holds all unsplit chips, into a test set and a training set."""
    if not fraction:
        text = "data.test_fraction is 0, so all chips are trained on, and the run has no score."
        split = replace(split, test=split.train, train=split.test)
        return split.add_notes(create_note(NoteKind.SPLIT, text))
    test, train = split.hold_out(split.test, fraction, seed, sampling.TEST_STREAM)
    texts = [f"The data has no test set, so a random {fraction:.0%} of each class is held out."]
    object_count = len(np.unique(split.objects[split.test]))
    if object_count < len(split.test):
        texts.append(
            f"The {len(split.test):,} images show {object_count:,} objects. All images of an "
            "object are in the same split."
        )
    untested_labels = np.setdiff1d(split.labels[train], split.labels[test])
    if len(untested_labels):
        class_names = ", ".join(split.classes[label] for label in untested_labels)
        texts.append(f"These classes have too few objects to be tested: {class_names}.")
    notes = (create_note(NoteKind.SPLIT, text) for text in texts)
    return replace(split, test=test, train=train).add_notes(*notes)


def _check_trainable(split: Split, known_classes: Sequence[str]) -> None:
    """Raise UserError unless `split` has two or more classes, each known or in `train`."""
    if not len(split.train):
        raise UserError(
            f"Protocol {split.protocol} selects no training chips. Add a train split to it."
        )
    training_classes = {split.classes[label] for label in np.unique(split.labels[split.train])}
    training_classes.update(known_classes)
    if missing_classes := sorted(set(split.classes) - training_classes):
        raise UserError(
            f"These classes have no training chips:{format_bullets(missing_classes)}\n"
            "Use the same class names in every split."
        )
    if len(training_classes) < 2:
        raise UserError(
            f"Training requires at least two classes, but found only {', '.join(training_classes)}."
        )


def _subsample_training_set(split: Split, settings: SplitSettings, seed: int) -> Split:
    """Reduce the training set to `settings.per_class` chips or `settings.fraction` per class."""
    labels, class_sizes = np.unique(split.labels[split.train], return_counts=True)
    if settings.per_class and settings.per_class > class_sizes.min():
        raise UserError(
            f"data.per_class={settings.per_class} is more than the {class_sizes.min()} training "
            f"chips of class {split.classes[labels[class_sizes.argmin()]]}."
        )

    def get_sample_size(class_size: int) -> int:
        return settings.per_class or max(round(class_size * settings.fraction), 1)

    train, undrawn = sampling.sample_per_class(
        split.train, split.labels, get_sample_size, seed, sampling.SUBSET_STREAM
    )
    return replace(split, train=train, undrawn=np.concatenate([undrawn, split.undrawn]))


def apply_random_splits(
    split: Split, settings: SplitSettings, seed: int, known_classes: Sequence[str] = ()
) -> Split:
    """Create the random splits of a training run.

    The steps are: hold out a test set if the data has none, subsample the training set, and hold
    out a validation or calibration set from that subsample.

    Args:
        split: The chips as the protocol selected them.
        settings: The sizes of the random splits.
        seed: The seed to use if `settings.seed` is None.
        known_classes: Classes that need no training chips, because the network has learnt them.

    Raises:
        UserError: If there are too few chips or classes for training and testing.
    """
    if settings.seed is not None:
        seed = settings.seed
    if split.selection.kind == "random":
        split = _hold_out_test_set(split, settings.test_fraction, seed)
    _check_trainable(split, known_classes)
    if not len(split.test) and settings.test_fraction:
        raise UserError("The test set is empty. Each class needs at least two objects.")
    split = _subsample_training_set(split, settings, seed)
    if settings.val_fraction and not len(split.val):
        val, train = split.hold_out(
            split.train, settings.val_fraction, seed, sampling.VALIDATION_STREAM
        )
        split = replace(split, train=train, val=val)
    if settings.calibration_fraction and not len(split.val):
        calibration, train = split.hold_out(
            split.train, settings.calibration_fraction, seed, sampling.CALIBRATION_STREAM
        )
        if len(np.unique(split.objects[calibration])) >= _MIN_CALIBRATION_OBJECTS:
            return replace(split, train=train, calibration=calibration)
    return split
