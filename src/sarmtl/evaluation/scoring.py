"""Test metrics and their 95% confidence intervals, computed from predictions and targets."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from sarmtl.evaluation.uncertainty_metrics import (
    compute_calibration,
    compute_rejection_curve,
    compute_status_fractions,
)
from sarmtl.ood.statuses import OK, STATUS, STATUSES
from sarmtl.runs.results import ClassScores, GroupAccuracy, Interval, Scores
from sarmtl.task_names import RECOGNITION, SEGMENTATION
from sarmtl.tasks import Task
from sarmtl.tasks.base import compute_metric, compute_metric_ratios, update_metrics

_Z_95 = 1.959964  # The standard normal quantile for a two-sided 95% interval.
_BATCH_SIZE = 64  # The temporary arrays for this many masks fit in the CPU cache.
_IOU_REGIONS = ("target", "shadow")

Estimate = tuple[float | None, Interval | None]
"""A metric's value and its 95% confidence interval."""

_NO_ESTIMATE: Estimate = (None, None)


def compute_wilson_interval(success_count: float, trial_count: float) -> Interval:
    """Compute the 95% Wilson score interval of the proportion `success_count / trial_count`."""
    centre = success_count + _Z_95**2 / 2
    variance = success_count * (trial_count - success_count) / trial_count
    half_width = _Z_95 * math.sqrt(variance + _Z_95**2 / 4)
    denominator = trial_count + _Z_95**2
    return max((centre - half_width) / denominator, 0), min((centre + half_width) / denominator, 1)


def _estimate_ratio(
    numerators: np.ndarray, denominators: np.ndarray, object_indices: np.ndarray
) -> Estimate:
    """Return sum(numerators) / sum(denominators), and its interval with objects as the samples."""
    total = float(denominators.sum())
    if total == 0:
        return _NO_ESTIMATE
    ratio = float(numerators.sum() / total)
    residuals = np.bincount(object_indices, numerators - ratio * denominators)
    variance = float(residuals @ residuals) / total**2  # The delta method, clustered by object.

    is_proportion = np.isin([numerators, denominators], (0, 1)).all()
    if is_proportion:
        object_count = int(np.count_nonzero(np.bincount(object_indices, denominators)))
        # The effective sample size is that of a binomial proportion with the same variance.
        effective_count = min(ratio * (1 - ratio) / variance, total) if variance else object_count
        return ratio, compute_wilson_interval(ratio * effective_count, effective_count)
    half_width = _Z_95 * math.sqrt(variance)
    lower_bound = 0 if numerators.min() >= 0 else -math.inf
    upper_bound = 1 if (numerators <= denominators).all() else math.inf
    return ratio, (max(ratio - half_width, lower_bound), min(ratio + half_width, upper_bound))


def score_task(
    task: Task, prediction: np.ndarray, target: np.ndarray, objects: ArrayLike | None = None
) -> dict[str, Estimate]:
    """Compute each of a task's metrics over all chips that have a target.

    Args:
        task: Task that defines the metrics.
        prediction: Its predictions (N, ...).
        target: Its targets (N, ...).
        objects: Object identifier of each chip (N,). By default, each chip is a separate object.

    Returns:
        The value and 95% interval of each metric, by name. Metrics from `task.create_metrics`
        have no interval.
    """
    prediction = task.for_scoring(prediction, target)
    if objects is None:
        objects = np.arange(len(target))
    _, object_indices = np.unique(objects, return_inverse=True)

    metrics = task.create_metrics()
    ratios_by_batch = []
    for start in range(0, len(target), _BATCH_SIZE):
        batch_prediction = torch.tensor(prediction[start : start + _BATCH_SIZE])
        batch_target = torch.tensor(target[start : start + _BATCH_SIZE])
        if not batch_target.is_floating_point():
            batch_target = batch_target.long()
        ratios_by_batch.append(compute_metric_ratios(task, batch_prediction, batch_target))
        update_metrics(metrics.values(), batch_prediction, batch_target)

    estimates: dict[str, Estimate] = {
        name: (compute_metric(name, metric), None) for name, metric in metrics.items()
    }
    for name in ratios_by_batch[0]:
        pairs = [torch.stack(ratios[name]) for ratios in ratios_by_batch]
        numerators, denominators = torch.cat(pairs, 1).double().numpy()
        estimates[name] = _estimate_ratio(numerators, denominators, object_indices)
    return estimates


def compute_majority_accuracy(labels: np.ndarray) -> float:
    """Compute the accuracy of always predicting the most frequent class in `labels`."""
    return float(np.bincount(labels, minlength=1).max() / max(len(labels), 1))


def _compute_group_accuracies(
    group_keys: Sequence[str | None], is_correct: np.ndarray
) -> dict[str, GroupAccuracy]:
    """Compute the accuracy of each group of chips, ignoring chips whose key is None."""
    outcomes_by_key: dict[str, list[bool]] = {}
    for key, outcome in zip(group_keys, is_correct.tolist(), strict=True):
        if key is not None:
            outcomes_by_key.setdefault(key, []).append(outcome)
    return {
        key: GroupAccuracy(count=len(outcomes), accuracy=sum(outcomes) / len(outcomes))
        for key, outcomes in sorted(outcomes_by_key.items())
    }


def _format_serial_key(class_name: str, serial: str | None) -> str | None:
    if not serial:
        return serial
    return f"{class_name} {serial}"


def _format_azimuth_key(azimuth: float | None) -> str | None:
    """Return the label of the 30° sector that contains `azimuth`."""
    if azimuth is None:
        return None
    start = int(azimuth % 360 // 30 * 30)
    return f"{start:03}–{start + 30:03}°"


def _format_depression_key(depression: float | None) -> str | None:
    if depression is None:
        return None
    return f"{float(depression):02.0f}°"


def _compute_class_scores(confusion: np.ndarray, classes: Sequence[str]) -> dict[str, ClassScores]:
    """Score each class that has test chips. A class that is never predicted has precision 0."""
    counts = zip(classes, confusion.diagonal(), confusion.sum(1), confusion.sum(0), strict=True)
    return {
        name: ClassScores(
            count=true_count,
            accuracy=correct_count / true_count,
            precision=correct_count / max(predicted_count, 1),
            recall=correct_count / true_count,
            f1=2 * correct_count / (true_count + predicted_count),
        )
        for name, correct_count, true_count, predicted_count in sorted(counts)
        if true_count
    }


def _compute_recognition_fields(
    probabilities: np.ndarray,
    labels: np.ndarray,
    classes: Sequence[str],
    metadata: Sequence[Mapping[str, Any]],
    source_classes: Collection[str],
) -> dict[str, Any]:
    """Compute the fields of `Scores` for the confusion matrix, calibration and group accuracies."""
    class_count = len(classes)
    predicted = probabilities.argmax(1)
    is_correct = labels == predicted
    pair_counts = np.bincount(labels * class_count + predicted, minlength=class_count**2)
    confusion = pair_counts.reshape(class_count, class_count)
    class_scores = _compute_class_scores(confusion, classes)

    class_names = [classes[label] for label in labels]
    is_outside_source = ~np.isin(class_names, list(source_classes))
    accuracy_outside_source = None
    if is_outside_source.any() and not is_outside_source.all():
        accuracy_outside_source = is_correct[is_outside_source].mean()

    serial_keys = [
        _format_serial_key(class_name, entry.get("serial"))
        for class_name, entry in zip(class_names, metadata, strict=False)
    ]
    depression_keys = [_format_depression_key(entry.get("depression")) for entry in metadata]
    azimuth_keys = [_format_azimuth_key(entry.get("azimuth")) for entry in metadata]
    return {
        "balanced_accuracy": float(np.mean([scores.accuracy for scores in class_scores.values()])),
        "accuracy_outside_source": accuracy_outside_source,
        "macro_f1": float(np.mean([scores.f1 or 0 for scores in class_scores.values()])),
        "calibration_error": compute_calibration(probabilities.max(1), is_correct).error,
        "confusion": confusion.tolist(),
        "by_class": class_scores,
        "by_serial": _compute_group_accuracies(serial_keys, is_correct),
        "by_depression": _compute_group_accuracies(depression_keys, is_correct),
        "by_azimuth": _compute_group_accuracies(azimuth_keys, is_correct),
    }


def _build_segmentation_fields(estimates: Mapping[str, Estimate]) -> dict[str, Any]:
    """Convert the segmentation metrics to fields of `Scores`, with None for missing ones."""
    pixel_accuracy, pixel_accuracy_interval = estimates.get("pixel_accuracy", _NO_ESTIMATE)
    iou_estimates = {
        region: estimates.get(f"iou_{region}", _NO_ESTIMATE) for region in _IOU_REGIONS
    }
    return {
        "pixel_accuracy": pixel_accuracy,
        "pixel_accuracy_interval": pixel_accuracy_interval,
        "iou": {region: value for region, (value, _) in iou_estimates.items()},
        "iou_interval": {region: interval for region, (_, interval) in iou_estimates.items()},
    }


def score(
    tasks: Mapping[str, Task],
    predictions: Mapping[str, np.ndarray],
    targets: Mapping[str, np.ndarray],
    classes: Sequence[str],
    metadata: Sequence[Mapping[str, Any]] | None = None,
    unknown: Mapping[str, np.ndarray] | None = None,
    source_classes: Collection[str] = (),
    objects: ArrayLike | None = None,
) -> Scores:
    """Score predictions against their targets, without file access or changes to the arguments.

    Args:
        tasks: Tasks by name, such as a model's `tasks`.
        predictions: Each task's predictions for the test chips, such as the result of `Model.run`.
        targets: Targets of each task that has ground truth. Recognition targets are required.
        classes: Class names, in label order.
        metadata: Metadata of each chip, for the accuracy by serial, depression and azimuth.
        unknown: Predictions for chips of unknown classes, for the rejection curve.
        source_classes: Classes on which the source model of a transfer was trained.
        objects: Object identifier of each chip, equal for all images of one object. Confidence
            intervals then treat objects as the samples. By default, each chip is a separate object.

    Returns:
        The metrics of every task that has both predictions and targets, with 95% intervals.
    """
    estimates_by_task = {
        name: score_task(task, predictions[name], targets[name], objects)
        for name, task in tasks.items()
        if name in predictions and name in targets
    }
    recognition_estimates = estimates_by_task.pop(RECOGNITION, {})
    segmentation_estimates = estimates_by_task.pop(SEGMENTATION, {})
    labels = targets[RECOGNITION]
    accuracy, accuracy_interval = recognition_estimates.get("accuracy", _NO_ESTIMATE)
    fields: dict[str, Any] = {
        "majority_accuracy": compute_majority_accuracy(labels),
        "confusion": None,
        "accuracy": accuracy,
        "accuracy_interval": accuracy_interval,
        **_build_segmentation_fields(segmentation_estimates),
    }

    if recognition_estimates:
        probabilities = predictions[RECOGNITION]
        chip_metadata = metadata or [{}] * len(labels)
        fields |= _compute_recognition_fields(
            probabilities, labels, classes, chip_metadata, source_classes
        )
        fields["status"] = compute_status_fractions(predictions)
        if fields["status"].get(OK):
            is_ok = predictions[STATUS] == STATUSES.index(OK)
            is_correct = probabilities.argmax(1) == labels
            fields["accuracy_when_ok"] = is_correct[is_ok].mean()
        if unknown and len(unknown[RECOGNITION]):
            fields["rejection"] = compute_rejection_curve(predictions, unknown)

    # Each remaining task becomes an extra field with the task's name.
    fields["units"] = {
        name: {metric: tasks[name].units.get(metric, "") for metric in estimates}
        for name, estimates in estimates_by_task.items()
    }
    for name, estimates in estimates_by_task.items():
        values = {metric: value for metric, (value, _) in estimates.items()}
        intervals = {f"{metric}_interval": interval for metric, (_, interval) in estimates.items()}
        fields[name] = values | intervals
    return Scores(**fields)
