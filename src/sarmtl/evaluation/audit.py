"""The audit: a model's reliance on clutter, and its robustness to image corruptions."""

from collections import defaultdict
from collections.abc import Callable, Iterator

import numpy as np
from tqdm import tqdm

from sarmtl.data.channels import convert_from_complex, convert_to_complex
from sarmtl.data.cropping import crop_centre
from sarmtl.data.split import Split
from sarmtl.evaluation import uncertainty_metrics
from sarmtl.evaluation.interpretability import compute_saliency, compute_tsne_projection
from sarmtl.evaluation.scoring import compute_majority_accuracy
from sarmtl.inference.model import Model
from sarmtl.inference.runner import Arrays, concatenate_outputs
from sarmtl.notes import Note, NoteKind, create_note
from sarmtl.ood.statuses import NO_TARGET
from sarmtl.runs.results import Curve, Robustness
from sarmtl.task_names import RECOGNITION
from sarmtl.transforms import corruptions
from sarmtl.transforms.depression import get_depressions

_CorruptionFunction = Callable[[np.ndarray, float, np.random.Generator], np.ndarray]
# Each value is (function, axis label, severity levels).
_CORRUPTIONS: dict[str, tuple[_CorruptionFunction, str, list[float]]] = {
    "speckle": (corruptions.add_speckle, "Speckle variance", [0.125, 0.25, 0.5, 1]),
    "corrupted_pixels": (corruptions.replace_random_pixels, "Corrupted pixels (%)", [1, 5, 10, 15]),
    "shift": (corruptions.shift_randomly, "Shift (pixels)", [4, 8, 12, 16]),
    "occlusion": (corruptions.occlude_target, "Occluded square (pixels)", [8, 16, 24, 32]),
}
_BATCH_SIZE = 128

# A test condition is a name, or the name and level of an item of `_CORRUPTIONS`.
_Condition = str | tuple[str, float]
_UNCORRUPTED = "uncorrupted"
_TARGET_REMOVED = "target_removed"


def _has_padded_windows(split: Split) -> bool:
    """Return whether the test chips are narrower than their windows, and so were padded.

    A window is the square region that is decoded from a chip, before the centre crop is taken.
    Padding is assumed if the four leftmost columns are constant in over 10% of the windows.
    """
    left_edges = split.chips.images[split.test, :1, :, :4]
    is_constant = np.ptp(left_edges, axis=(1, 2, 3)) == 0
    return bool(is_constant.mean() > 0.1)  # JPEG compression alone makes only a few edges constant.


def _sample_donor_rows(
    split: Split, rows: np.ndarray, generator: np.random.Generator
) -> np.ndarray:
    """Sample a test chip of a different class to supply the clutter for each of `rows`."""
    test_labels = split.labels[split.test]
    return np.array(
        [generator.choice(split.test[test_labels != label]) for label in split.labels[rows]]
    )


def _explain_unavailable_swap(split: Split) -> str:
    """Return the reason why the test chips' clutter cannot be swapped, or "" if it can."""
    if _has_padded_windows(split):
        return f"The clutter tests need chips at least {split.chips.images.shape[-1]} pixels wide."
    if len(np.unique(split.labels[split.test])) < 2:
        return "The test set has one class, but the clutter swap needs at least two."
    return ""


def _list_test_batches(split: Split) -> list[np.ndarray]:
    """Divide the test rows into batches."""
    return np.split(split.test, range(_BATCH_SIZE, len(split.test), _BATCH_SIZE))


def _classify_windows(model: Model, split: Split, rows: np.ndarray, windows: np.ndarray) -> Arrays:
    """Run recognition on `windows`, which are real or complex versions of the chips at `rows`."""
    crops = convert_from_complex(crop_centre(windows, model.crop), split.chips.channel_format)
    depressions = get_depressions(split.records(rows))
    return model.run(crops, [RECOGNITION], depressions=depressions)


def score_with_swapped_clutter(model: Model, split: Split) -> tuple[float | None, list[Note]]:
    """Compute the accuracy after replacing each test chip's clutter with that of another class.

    Args:
        model: Model that was trained on the classes of `split`.
        split: Data split with windows at least `corruptions.CORRUPTION_WINDOW_SIZE` pixels wide.

    Returns:
        The accuracy and no notes or, if clutter cannot be swapped, None and a note with the reason.
    """
    if reason := _explain_unavailable_swap(split):
        return None, [create_note(NoteKind.SCORING, reason)]
    generator = np.random.default_rng(0)
    correct_count = 0
    for rows in _list_test_batches(split):
        donor_rows = _sample_donor_rows(split, rows, generator)
        windows = convert_to_complex(split.chips.images[rows], split.chips.channel_format)
        donor_windows = convert_to_complex(
            split.chips.images[donor_rows], split.chips.channel_format
        )
        swapped_windows = corruptions.swap_clutter(windows, donor_windows)
        probabilities = _classify_windows(model, split, rows, swapped_windows)[RECOGNITION]
        correct_count += int((probabilities.argmax(1) == split.labels[rows]).sum())
    return correct_count / len(split.test), []


def _classify_under_corruptions(model: Model, split: Split) -> dict[_Condition, Arrays]:
    """Return the model's outputs for all test chips under each test condition."""
    generator = np.random.default_rng(0)
    has_clutter = not _has_padded_windows(split)

    def generate_corrupted_windows(rows: np.ndarray) -> Iterator[tuple[_Condition, np.ndarray]]:
        windows = convert_to_complex(split.chips.images[rows], split.chips.channel_format)
        yield _UNCORRUPTED, windows
        if has_clutter:
            yield _TARGET_REMOVED, corruptions.extract_clutter(windows)
        for name, (apply_corruption, _, levels) in _CORRUPTIONS.items():
            for level in levels:
                yield (name, level), apply_corruption(windows, level, generator)

    batch_outputs: dict[_Condition, list[Arrays]] = defaultdict(list)
    for rows in tqdm(_list_test_batches(split), "Auditing", leave=False, disable=None):
        for condition, windows in generate_corrupted_windows(rows):
            batch_outputs[condition].append(_classify_windows(model, split, rows, windows))
    return {condition: concatenate_outputs(batches) for condition, batches in batch_outputs.items()}


def _compute_rejection_outputs(model: Model, split: Split, rows: np.ndarray) -> Arrays:
    """Return the recognition outputs and the out-of-distribution scores of the chips at `rows`."""
    crops, depressions = split.crops(rows), get_depressions(split.records(rows))
    outputs = model.run(crops, [RECOGNITION], depressions=depressions)
    return outputs | model.compute_ood_scores(crops, depressions)


def measure_robustness(model: Model, split: Split) -> Robustness:
    """Measure accuracy under each corruption, calibration, rejection and saliency on the test set.

    Args:
        model: Model that was trained on the classes of `split`.
        split: Data split with windows at least `corruptions.CORRUPTION_WINDOW_SIZE` pixels wide.
    """
    outputs_by_condition = _classify_under_corruptions(model, split)
    labels = split.labels[split.test]
    accuracies = {
        condition: float((outputs[RECOGNITION].argmax(1) == labels).mean())
        for condition, outputs in outputs_by_condition.items()
    }
    curves = {
        name: Curve(
            unit=axis_label, levels=levels, accuracy=[accuracies[name, level] for level in levels]
        )
        for name, (_, axis_label, levels) in _CORRUPTIONS.items()
    }

    clean_outputs = outputs_by_condition[_UNCORRUPTED]
    probabilities = clean_outputs[RECOGNITION]
    is_correct = probabilities.argmax(1) == labels
    uncalibrated = None
    if model.ood_detector:
        raw_probabilities = uncertainty_metrics.undo_temperature_scaling(
            probabilities, model.ood_detector.temperature
        )
        uncalibrated = uncertainty_metrics.compute_calibration(raw_probabilities.max(1), is_correct)

    rejection = None
    if len(split.unknown) > 0:
        known_outputs = _compute_rejection_outputs(model, split, split.test)
        unknown_outputs = _compute_rejection_outputs(model, split, split.unknown)
        rejection = uncertainty_metrics.compute_rejection_curve(known_outputs, unknown_outputs)

    swapped_accuracy, swap_notes = score_with_swapped_clutter(model, split)
    clutter_outputs = outputs_by_condition.get(_TARGET_REMOVED, {})
    clutter_status_fractions = uncertainty_metrics.compute_status_fractions(clutter_outputs)
    return Robustness(
        count=len(split.test),
        notes=[str(note) for note in split.selection.notes + swap_notes],
        majority_accuracy=compute_majority_accuracy(labels),
        accuracy=accuracies[_UNCORRUPTED],
        target_removed=accuracies.get(_TARGET_REMOVED),
        clutter_swapped=swapped_accuracy,
        curves=curves,
        calibration=uncertainty_metrics.compute_calibration(probabilities.max(1), is_correct),
        uncalibrated=uncalibrated,
        status=uncertainty_metrics.compute_status_fractions(clean_outputs),
        ground_rejected=clutter_status_fractions.get(NO_TARGET),
        rejection=rejection,
        coverage=uncertainty_metrics.compute_coverage_curves(clean_outputs, is_correct),
        feature_map=compute_tsne_projection(model, split),
        saliency=compute_saliency(model, split),
    )
