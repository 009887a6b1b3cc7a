"""Score tables of one run or audit, for the terminal and the HTML report."""

from collections.abc import Iterable
from typing import Any

from tabulate import tabulate

from sarmtl.notes import Note, NoteKind, create_note
from sarmtl.ood.statuses import ENERGY, MAHALANOBIS, MAX_SOFTMAX, OK, describe_statuses
from sarmtl.runs.results import Audit, Rejection, Results, Score
from sarmtl.settings import DERIVED_MASKS, SIMULATED
from sarmtl.task_names import RECOGNITION, SEGMENTATION

# For a split that a protocol defines, reports omit balanced accuracy if the largest test class is
# at most this many times the size of the smallest.
_MAX_PROTOCOL_IMBALANCE = 2
# If a smaller fraction of the test chips has the status `ok`, the notes explain the statuses.
_MIN_OK_FRACTION = 0.8
_METRIC_NAMES = {
    (RECOGNITION, "accuracy"): "Accuracy",
    (SEGMENTATION, "iou_target"): "IoU, target",
    (SEGMENTATION, "iou_shadow"): "IoU, shadow",
    (SEGMENTATION, "pixel_accuracy"): "Pixel accuracy",
}
OOD_SCORE_NAMES = {MAX_SOFTMAX: "maximum softmax", ENERGY: "energy", MAHALANOBIS: "Mahalanobis"}
CORRUPTION_NAMES = {
    "accuracy": "chips unchanged",
    "clutter_swapped": "clutter swapped for another class's",
    "target_removed": "target and shadow replaced by clutter",
}
"""Description of the corruption behind each scalar accuracy field of an audit."""


def format_metric_name(task: str, metric: str) -> str:
    """Return the display name of a task's metric."""
    default_name = f"{task}, {metric}".replace("_", " ").capitalize()
    return _METRIC_NAMES.get((task, metric), default_name)


def has_unequal_classes(results: Results) -> bool:
    """Return whether the test classes are imbalanced enough to also report balanced accuracy."""
    class_sizes = [group.count for group in results.by_class.values()]
    if not class_sizes:
        return False
    max_ratio = _MAX_PROTOCOL_IMBALANCE if results.split == "protocol" else 1
    return max(class_sizes) > min(class_sizes) * max_ratio


def describe_published_result(published: dict[str, Any] | None) -> str:
    """Format a published accuracy or gain with what it was measured on, or return "" if None."""
    if not published:
        return ""
    if "gain" in published:
        value = f"{published['gain'] * 100:+.2f}"
    else:
        value = f"{published['accuracy'] * 100:.2f}"
    return f"{value} ({published['of']})"


def _create_training_data_notes(results: Results) -> list[Note]:
    """Return a note on the training data, unless it is only labelled chips of one kind."""
    counts = results.training_data
    if counts is None:
        return []
    has_domain_gap = counts.labelled_simulated and results.source != SIMULATED
    if not (has_domain_gap or counts.unlabelled_measured or counts.unlabelled_simulated):
        return []
    segments: list[str | int] = []
    for name, count in counts:
        if count:
            segments += [", ", count, f" {name.replace('_', ' ')}"]
    return [create_note(NoteKind.TRAINING, "Chips available to training: ", *segments[1:], ".")]


def collect_notes(results: Results) -> list[Note]:
    """Return the run's stored notes, with notes on its training data, statuses and masks."""
    notes = _create_training_data_notes(results) + results.note_records
    masks = results.masks
    counts = results.counts
    if results.status.get(OK, 1) < _MIN_OK_FRACTION:
        status_counts = {
            status: round(fraction * counts.test) for status, fraction in results.status.items()
        }
        # The first line holds the status counts, which the score table already shows.
        for text in describe_statuses(status_counts)[1:]:
            notes.append(create_note(NoteKind.STATUS, text))
    if masks.source == DERIVED_MASKS:
        text = "Masks were derived from the images. They are not ground truth, so none is scored."
        notes.append(create_note(NoteKind.SCORING, text))
    elif masks.source and masks.train < counts.train:
        text = " training chips have a mask."
        notes.append(create_note(NoteKind.TRAINING, masks.train, " of the ", counts.train, text))
    if masks.source not in (None, DERIVED_MASKS) and masks.scored < counts.test:
        text = " test chips have a mask to score."
        notes.append(create_note(NoteKind.SCORING, masks.scored, " of the ", counts.test, text))
    return notes


def _format_value(value: float, unit: str) -> str:
    return f"{value:.2%}" if unit == "%" else f"{value:.3f}{unit}"


def _format_metric_rows(scores: Iterable[Score]) -> list[tuple[str, str, str]]:
    """Format each score as (name, value, 95% interval)."""
    rows = []
    for score in scores:
        name = format_metric_name(score.task, score.metric)
        interval = ""
        if score.interval:
            interval = " to ".join(_format_value(bound, score.unit) for bound in score.interval)
        rows.append((name, _format_value(score.value, score.unit), interval))
    return rows


def _format_status_fractions(fractions: dict[str, float]) -> str:
    return ", ".join(
        f"{fraction:.1%} {status}" for status, fraction in fractions.items() if fraction
    )


def _list_uncertainty_rows(
    status_fractions: dict[str, float], roc: Rejection | None
) -> list[tuple[str, str]]:
    """Return (name, value) rows for the chip statuses and the rejection of unknown classes."""
    rows = []
    if status_fractions:
        rows.append(("Status", _format_status_fractions(status_fractions)))
    if roc is None:
        return rows
    if roc.unknown_status:
        rows.append(("Status of unknowns", _format_status_fractions(roc.unknown_status)))
    rows.append(("ROC area for rejecting unknowns", f"{roc.area:.3f}"))
    rows += [
        (f"ROC area by {OOD_SCORE_NAMES[name]}", f"{area:.3f}")
        for name, area in roc.area_by_score.items()
    ]
    if roc.unknown_rejected is not None:
        rows.append(("Unknowns rejected at 90% true positive rate", f"{roc.unknown_rejected:.2%}"))
    return rows


def _list_recognition_rows(results: Results) -> list[tuple[str, str]]:
    """Return (name, value) rows for the recognition metrics that have no interval."""
    balanced_accuracy = results.balanced_accuracy if has_unequal_classes(results) else None
    metrics = {
        "Balanced accuracy": balanced_accuracy,
        "Macro F1": results.macro_f1,
        "Accuracy outside the source's classes": results.accuracy_outside_source,
        f"Accuracy, {CORRUPTION_NAMES['clutter_swapped']}": results.clutter_swapped,
        "Baseline (majority class)": results.majority_accuracy,
    }
    rows = [(name, f"{value:.2%}") for name, value in metrics.items() if value is not None]
    if results.published:
        rows.append(("Published", describe_published_result(results.published)))
    rows += _list_uncertainty_rows(results.status, results.rejection)
    if results.accuracy_when_ok is not None:
        rows.append(("Accuracy where the status is ok", f"{results.accuracy_when_ok:.2%}"))
    if results.status and results.calibration_error is not None:
        rows.append(("Expected calibration error", f"{results.calibration_error:.2%}"))
    return rows


def list_score_rows(results: Results) -> list[tuple[str, str, str]]:
    """Return (name, value, 95% interval) for each of a run's scores, with recognition first."""
    rows = _format_metric_rows(score for score in results.metrics if score.task == RECOGNITION)
    if rows:
        rows += [(name, value, "") for name, value in _list_recognition_rows(results)]
    rows += _format_metric_rows(score for score in results.metrics if score.task != RECOGNITION)
    return rows


def format_summary(results: Results) -> str:
    """Format a run's scores, notes and training speed for the terminal."""
    heading = "Simulated score" if results.source == SIMULATED else "Score"
    table = tabulate(
        list_score_rows(results), [heading, "Value", "95% interval"], disable_numparse=True
    )
    lines = [
        f"\n{results.title}: {results.counts.test:,} test chips",
        table,
        *map(str, collect_notes(results)),
    ]
    if results.crops_per_second:
        lines.append(
            f"{results.parameters:,} parameters, trained in {results.train_seconds:.0f} s at "
            f"{results.crops_per_second:,.0f} crops/s on {results.hardware}."
        )
    return "\n".join(lines)


def list_audit_rows(audit: Audit) -> list[tuple[str, str]]:
    """Return (name, value) for each scalar metric of an audit."""
    metrics = {f"Accuracy, {name}": getattr(audit, key) for key, name in CORRUPTION_NAMES.items()}
    metrics["Baseline (majority class)"] = audit.majority_accuracy
    metrics["Status no_target, target and shadow replaced"] = audit.ground_rejected
    metrics["Expected calibration error"] = audit.calibration.error
    if audit.uncalibrated:
        metrics["Expected calibration error, uncalibrated"] = audit.uncalibrated.error
    rows = [(name, f"{value:.2%}") for name, value in metrics.items() if value is not None]
    rows += _list_uncertainty_rows(audit.status, audit.rejection)
    if saliency := audit.saliency:
        mask_suffix = "" if saliency.masks == "files" else f" ({saliency.masks} masks)"
        for region, fraction in saliency.share.items():
            value = f"{fraction:.0%}, in {saliency.area[region]:.0%} of the area"
            rows.append((f"Saliency on {region}{mask_suffix}", value))
    return rows


def format_audit_summary(audit: Audit) -> str:
    """Format an audit's metrics, corruption curves and notes for the terminal."""
    rows = list_audit_rows(audit)
    for curve in audit.curves.values():
        levels = ", ".join(f"{level:g}" for level in curve.levels)
        accuracies = ", ".join(f"{accuracy:.2%}" for accuracy in curve.accuracy)
        rows.append((f"{curve.unit}: {levels}", accuracies))
    heading = f"{audit.title}, from {audit.root}"
    return "\n".join([heading, tabulate(rows, disable_numparse=True), *audit.notes])
