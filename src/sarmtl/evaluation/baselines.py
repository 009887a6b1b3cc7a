"""Tuning and fitting of classical baselines, which are then scored like the networks."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from sarmtl.data import sampling
from sarmtl.data.channels import compute_mean_magnitude
from sarmtl.data.cropping import crop_centre
from sarmtl.data.split import Split
from sarmtl.errors import UserError
from sarmtl.evaluation import classical
from sarmtl.evaluation.scoring import score_task
from sarmtl.task_names import RECOGNITION, SEGMENTATION
from sarmtl.tasks import Task
from sarmtl.tasks.recognition import Recognition
from sarmtl.tasks.segmentation import Segmentation

_MAX_SEGMENTER_TUNING_CHIPS = 200  # Sufficient for the segmenters' few hyperparameters.


@dataclass
class Baseline:
    """A fitted classical method.

    Attributes:
        tasks: The task that it predicts, by name.
        run: Function from crops to the predictions of each task, like `Model.run`.
        tuned: Hyperparameters that the grid search selected.
    """

    tasks: dict[str, Task]
    run: Callable[[np.ndarray], dict[str, np.ndarray]]
    tuned: dict[str, Any]


def _search_grid(
    grid: classical.ParameterGrid, score_parameters: Callable[[dict[str, Any]], float]
) -> dict[str, Any]:
    """Return the first combination of values in `grid` with the highest score."""
    candidates = [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]
    return max(candidates, key=score_parameters)


def _fit_classifier(name: str, split: Split, seed: int) -> Baseline:
    """Tune on a held-out quarter of the training chips, then fit on all training chips."""
    build_estimator, grid = classical.CLASSIFIERS[name]
    validation_rows, training_rows = split.hold_out(
        split.train, 0.25, seed, sampling.VALIDATION_STREAM
    )

    def load_examples(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        magnitudes = compute_mean_magnitude(split.crops(rows), split.chips.channel_format)
        return magnitudes, split.labels[rows]

    def fit_estimator(rows: np.ndarray, parameters: dict[str, Any]) -> Any:
        return build_estimator(len(rows), seed, **parameters).fit(*load_examples(rows))

    def score_parameters(parameters: dict[str, Any]) -> float:
        if len(validation_rows) == 0:
            return 0
        candidate = fit_estimator(training_rows, parameters)
        return float(candidate.score(*load_examples(validation_rows)))

    best_parameters = _search_grid(grid, score_parameters)
    estimator = fit_estimator(split.train, best_parameters)

    def predict_crops(crops: np.ndarray) -> dict[str, np.ndarray]:
        margins = estimator.decision_function(
            compute_mean_magnitude(crops, split.chips.channel_format)
        )
        if margins.ndim == 1:  # A binary classifier returns only the second class's margin.
            margins = np.stack([-margins, margins], 1)
        exponentials = np.exp(margins)
        return {RECOGNITION: exponentials / exponentials.sum(1, keepdims=True)}

    return Baseline({RECOGNITION: Recognition(split.classes)}, predict_crops, best_parameters)


def _fit_segmenter(name: str, split: Split, *, shadow: bool) -> Baseline:
    """Select the hyperparameters with the best mean IoU on the training masks."""
    segment_crop, grid = classical.SEGMENTERS[name]
    rows = split.train[split.chips.has_ground_truth_mask()[split.train]]
    if len(rows) == 0:
        raise UserError(
            f"The {name} baseline is tuned and scored on true masks, but no training chip has "
            "one. Specify the mask directory with --masks DIR or data.masks=DIR."
        )
    stride = math.ceil(len(rows) / _MAX_SEGMENTER_TUNING_CHIPS)
    rows = rows[::stride]
    if name == "otsu" and shadow:
        task = Segmentation(**Segmentation.arguments_for(split))
    else:
        task = Segmentation(labels=2)
    true_masks = crop_centre(task.targets(split)[rows], split.crop)

    def predict_masks(crops: np.ndarray, parameters: dict[str, Any]) -> np.ndarray:
        magnitudes = compute_mean_magnitude(crops, split.chips.channel_format)
        masks = np.stack([segment_crop(magnitude, **parameters) for magnitude in magnitudes])
        masks[masks >= task.labels] = 0  # Shadow is background if the task has no shadow label.
        return masks

    def score_parameters(parameters: dict[str, Any]) -> float:
        estimates = score_task(task, predict_masks(split.crops(rows), parameters), true_masks)
        return sum(value or 0 for metric, (value, _) in estimates.items() if "iou" in metric)

    best_parameters = _search_grid(grid, score_parameters)

    def predict_crops(crops: np.ndarray) -> dict[str, np.ndarray]:
        return {SEGMENTATION: predict_masks(crops, best_parameters)}

    return Baseline({SEGMENTATION: task}, predict_crops, best_parameters)


def fit_baseline(name: str, split: Split, seed: int, *, shadow: bool) -> Baseline:
    """Tune and fit a classical method on the training chips.

    Args:
        name: `svm`, `adaboost`, `otsu` or `canny`.
        split: Data split. Only its training chips are used.
        seed: Random seed of the classifiers and their validation split.
        shadow: Whether Otsu's method also segments shadows.

    Raises:
        UserError: If `name` is a segmenter and no training chip has a ground-truth mask.
    """
    if name in classical.SEGMENTERS:
        return _fit_segmenter(name, split, shadow=shadow)
    return _fit_classifier(name, split, seed)
