"""Uncertainty metrics: open-set rejection, calibration and selective prediction."""

from collections.abc import Mapping

import numpy as np

from sarmtl.ood.scores import OOD_SCORE_SIGNS
from sarmtl.ood.statuses import FAMILIARITY, NO_TARGET, STATUS, STATUSES
from sarmtl.runs.results import Calibration, Coverage, Rejection
from sarmtl.task_names import RECOGNITION

Arrays = Mapping[str, np.ndarray]

_KNOWN_ACCEPTANCE_RATE = 0.9  # The true positive rate at which `unknown_rejected` is measured.
_COVERAGE_LEVELS = np.linspace(0.05, 1, 20)


def compute_status_fractions(predictions: Arrays) -> dict[str, float]:
    """Return the fraction of chips with each status, or {} if `predictions` has no statuses."""
    statuses = predictions.get(STATUS)
    if statuses is None or len(statuses) == 0:
        return {}
    fractions = np.bincount(statuses, minlength=len(STATUSES)) / len(statuses)
    return dict(zip(STATUSES, fractions.tolist(), strict=True))


def _compute_acceptance_scores(predictions: Arrays) -> np.ndarray:
    """Return each chip's familiarity (-1 for `no_target`), or its confidence as a fallback."""
    if FAMILIARITY not in predictions:
        return np.asarray(predictions[RECOGNITION].max(1))
    has_no_target = predictions[STATUS] == STATUSES.index(NO_TARGET)
    return np.where(has_no_target, -1, predictions[FAMILIARITY])


def compute_rejection_curve(known_predictions: Arrays, unknown_predictions: Arrays) -> Rejection:
    """Compute the ROC curve for accepting known classes and rejecting unknown ones.

    Args:
        known_predictions: Model outputs for chips of the training classes (the positives).
        unknown_predictions: Model outputs for chips of other classes.
    """
    from sklearn.metrics import auc, roc_auc_score, roc_curve

    known_scores = _compute_acceptance_scores(known_predictions)
    unknown_scores = _compute_acceptance_scores(unknown_predictions)
    scores = np.concatenate([known_scores, unknown_scores])
    is_known = np.arange(len(scores)) < len(known_scores)
    false_positive_rates, true_positive_rates, _ = roc_curve(is_known, scores)
    threshold = np.quantile(known_scores, 1 - _KNOWN_ACCEPTANCE_RATE, method="lower")
    area_by_score = {
        name: roc_auc_score(
            is_known, sign * np.concatenate([known_predictions[name], unknown_predictions[name]])
        )
        for name, sign in OOD_SCORE_SIGNS.items()
        if name in known_predictions
    }
    return Rejection(
        area_by_score=area_by_score,
        area=auc(false_positive_rates, true_positive_rates),
        unknown_accepted=false_positive_rates.round(4).tolist(),
        known_accepted=true_positive_rates.round(4).tolist(),
        by=FAMILIARITY if FAMILIARITY in known_predictions else "confidence",
        unknown_rejected=(unknown_scores < threshold).mean(),
        unknown_status=compute_status_fractions(unknown_predictions),
    )


def compute_calibration(
    confidence: np.ndarray, is_correct: np.ndarray, bin_count: int = 10
) -> Calibration:
    """Compute the expected calibration error and the non-empty bins of a reliability diagram.

    Args:
        confidence: Probability of each chip's predicted class (N,).
        is_correct: True for each correct prediction (N,).
        bin_count: Number of equal-width confidence bins.
    """
    bin_indices = np.minimum((confidence * bin_count).astype(int), bin_count - 1)
    counts = np.bincount(bin_indices, minlength=bin_count)
    confidence_sums = np.bincount(bin_indices, weights=confidence, minlength=bin_count)
    correct_counts = np.bincount(bin_indices, weights=is_correct, minlength=bin_count)
    is_occupied = counts > 0
    return Calibration(
        error=np.abs(confidence_sums - correct_counts).sum() / len(is_correct),
        confidence=(confidence_sums[is_occupied] / counts[is_occupied]).tolist(),
        accuracy=(correct_counts[is_occupied] / counts[is_occupied]).tolist(),
        count=counts[is_occupied].astype(int).tolist(),
    )


def undo_temperature_scaling(probabilities: np.ndarray, temperature: float) -> np.ndarray:
    """Recover the probabilities (N, classes) from before logits were divided by `temperature`."""
    powers = probabilities.astype(float) ** temperature
    return np.asarray(powers / powers.sum(1, keepdims=True))


def compute_coverage_curves(predictions: Arrays, is_correct: np.ndarray) -> Coverage:
    """Compute the accuracy on the highest-ranked chips at each level of coverage.

    Args:
        predictions: Model outputs. There is one curve for the ranking by confidence and, if they
            include familiarity, one for the ranking by familiarity.
        is_correct: True for each correct prediction (N,).
    """
    # Subtracting 1e-9 prevents floating-point error from rounding an exact count upwards.
    chip_counts = np.unique(np.ceil(_COVERAGE_LEVELS * len(is_correct) - 1e-9).astype(int))
    ranking_scores = {"confidence": predictions[RECOGNITION].max(1)}
    if FAMILIARITY in predictions:
        ranking_scores[FAMILIARITY] = _compute_acceptance_scores(predictions)
    accuracies = {}
    for name, scores in ranking_scores.items():
        cumulative_correct = is_correct[np.argsort(-scores, kind="stable")].cumsum()
        accuracies[name] = (cumulative_correct[chip_counts - 1] / chip_counts).tolist()
    return Coverage(answered=(chip_counts / len(is_correct)).tolist(), accuracy=accuracies)
