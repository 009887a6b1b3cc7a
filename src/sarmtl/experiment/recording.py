"""Score a network or a baseline on the test split, and write the result files."""

import logging
import math
import platform
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sarmtl import __version__
from sarmtl.data.channels import compute_mean_magnitude
from sarmtl.data.chip import UNLABELLED_SPLIT
from sarmtl.data.cropping import crop_centre
from sarmtl.data.sampling import subsample_evenly
from sarmtl.data.split import Split
from sarmtl.datasets.mstar.published import find_published_result
from sarmtl.evaluation.adjusted import AdjustedTestSet
from sarmtl.evaluation.scoring import score
from sarmtl.inference.runner import Arrays, concatenate_outputs
from sarmtl.io import run_files
from sarmtl.io.storage import write_atomically, write_csv, write_json
from sarmtl.notes import Note, NoteKind, create_note
from sarmtl.ood.scores import OOD_SCORE_SIGNS
from sarmtl.ood.statuses import FAMILIARITY, STATUS, STATUSES
from sarmtl.report.run_reports import RUN_REPORTS
from sarmtl.report.scores import format_summary
from sarmtl.runs.identity import Identity
from sarmtl.runs.results import MaskCounts, Results, SplitCounts, TrainingDataCounts
from sarmtl.settings import DERIVED_MASKS, SIMULATED
from sarmtl.task_names import RECOGNITION, SEGMENTATION
from sarmtl.tasks import Task
from sarmtl.transforms.depression import get_depressions
from sarmtl.transforms.geometric import Warp

log = logging.getLogger(__name__)

_PREDICTION_CHUNK_SIZE = 1024
_GALLERY_CHIP_COUNT = 12
_MAX_PREDICTION_COLUMNS = 16  # A larger prediction, such as a map, is omitted from tables.
_CROPPED_FRACTION_WARNING_THRESHOLD = 0.02
_METADATA_COLUMNS = ("serial", "depression", "azimuth")

Predictor = Callable[..., Arrays]
"""A function from crops, and the keyword argument `depressions`, to each task's predictions."""


def _format_cell(value: Any) -> Any:
    """Round a float to six decimals. NaN marks an undefined prediction, and becomes None."""
    if not isinstance(value, float):
        return value
    return None if math.isnan(value) else round(value, 6)


def format_prediction_cells(task: str, value: Any) -> dict[str, Any]:
    """Return the table cells of one chip's prediction for an additional task, by column name.

    A scalar has the column `task`, and a vector has the columns `task_0`, `task_1` and so on. A
    prediction with more than `_MAX_PREDICTION_COLUMNS` elements has no columns.
    """
    cells = [_format_cell(element) for element in np.ravel(value).tolist()]
    if len(cells) == 1:
        return {task: cells[0]}
    if len(cells) > _MAX_PREDICTION_COLUMNS:
        return {}
    return {f"{task}_{index}": cell for index, cell in enumerate(cells)}


def _predict_rows(predict: Predictor, split: Split, rows: np.ndarray) -> Arrays:
    """Return the predictions for the centre crops of `rows`, computed in chunks."""
    chunk_starts = range(_PREDICTION_CHUNK_SIZE, len(rows), _PREDICTION_CHUNK_SIZE)
    outputs = [
        predict(split.crops(chunk), depressions=get_depressions(split.records(chunk)))
        for chunk in np.split(rows, chunk_starts)
    ]
    return concatenate_outputs(outputs)


def _get_test_targets(tasks: Mapping[str, Task], split: Split) -> Arrays:
    """Return the centre-cropped test targets of each task that has ground truth."""
    centre_warp = Warp(split.chips.images.shape[-1], split.crop)
    targets = {}
    for name, task in tasks.items():
        if task.is_ground_truth(split):
            uncropped = torch.from_numpy(task.targets(split)[split.test])
            targets[name] = task.warp_target(uncropped, centre_warp).numpy()
    targets[RECOGNITION] = split.labels[split.test]
    return targets


def _write_gallery(output_directory: Path, split: Split, predictions: Arrays) -> None:
    """Write evenly spaced test chips, followed by the most confident misclassifications."""
    labels = split.labels[split.test]
    indices = subsample_evenly(np.argsort(labels, kind="stable"), _GALLERY_CHIP_COUNT)
    example_count = len(indices)
    arrays: dict[str, Any] = {}
    if (probabilities := predictions.get(RECOGNITION)) is not None:
        order = np.argsort(-probabilities[: len(split.test)].max(1), kind="stable")
        misclassified = order[probabilities[order].argmax(1) != labels[order]]
        indices = np.concatenate([indices, misclassified[:_GALLERY_CHIP_COUNT]])
        arrays["predicted"] = probabilities[indices].argmax(1)
        arrays["confidence"] = probabilities[indices].max(1)
    rows = split.test[indices]
    if SEGMENTATION in predictions:
        arrays["predicted_masks"] = predictions[SEGMENTATION][indices]
    if split.chips.masks is not None and split.chips.has_ground_truth_mask()[rows].any():
        arrays["true_masks"] = crop_centre(split.chips.masks[rows], split.crop)
    arrays["images"] = compute_mean_magnitude(split.crops(rows), split.chips.channel_format)
    arrays["paths"] = [chip.path.replace("\\", "/") for chip in split.records(rows)]
    is_mistake = np.arange(len(rows)) >= example_count
    with write_atomically(output_directory / run_files.GALLERY, replace=True) as temporary_path:
        np.savez_compressed(temporary_path, labels=labels[indices], mistake=is_mistake, **arrays)


def _write_split_tables(output_directory: Path, split: Split) -> None:
    """Write the split of each chip and, if chips were excluded, the reason for each."""
    table_rows = (
        (chip.path, split_name, "" if split_name == UNLABELLED_SPLIT else chip.label)
        for split_name, rows in split.parts.items()
        for chip in split.records(rows)
    )
    header = ["path", "part", "label"]
    write_csv(output_directory / run_files.SPLIT, header, table_rows, replace=True)
    if excluded := split.selection.left_out:
        write_csv(output_directory / run_files.LEFT_OUT, ["path", "reason"], excluded, replace=True)


def _write_prediction_table(
    output_directory: Path,
    split: Split,
    rows: np.ndarray,
    predictions: Arrays,
    adjustments: Sequence[str],
) -> None:
    """Write one line for each of `rows`. `predictions` and `adjustments` are in the same order."""
    ood_score_names = [name for name in OOD_SCORE_SIGNS if name in predictions]
    standard_outputs = RECOGNITION, SEGMENTATION, STATUS, FAMILIARITY, *ood_score_names
    additional_tasks = [name for name in predictions if name not in standard_outputs]
    has_adjustments = any(adjustments)
    probability_columns = [f"probability_{name}" for name in split.classes]

    def format_optional_cells(index: int) -> dict[str, Any]:
        cells: dict[str, Any] = {}
        for name in additional_tasks:
            cells |= format_prediction_cells(f"predicted_{name}", predictions[name][index])
        if STATUS in predictions:
            cells[STATUS] = STATUSES[predictions[STATUS][index]]
            cells[FAMILIARITY] = round(float(predictions[FAMILIARITY][index]), 4)
        cells |= {name: _format_cell(float(predictions[name][index])) for name in ood_score_names}
        if has_adjustments:
            cells["adjusted"] = adjustments[index]
        if RECOGNITION in predictions:
            probabilities = map(_format_cell, predictions[RECOGNITION][index].tolist())
            cells |= dict(zip(probability_columns, probabilities, strict=True))
        return cells

    def generate_table_rows() -> Iterator[list[object]]:
        for index, chip in enumerate(split.records(rows)):
            predicted_class = ""
            confidence: float | str = ""
            if RECOGNITION in predictions:
                probabilities = predictions[RECOGNITION][index]
                predicted_class = split.classes[probabilities.argmax()]
                confidence = round(float(probabilities.max()), 6)
            metadata = map(chip.metadata.get, _METADATA_COLUMNS)
            optional_cells = format_optional_cells(index).values()
            yield [chip.path, predicted_class, confidence, chip.label, *metadata, *optional_cells]

    optional_columns = format_optional_cells(0).keys()
    header = ["path", "predicted", "confidence", "label", *_METADATA_COLUMNS, *optional_columns]
    write_csv(output_directory / run_files.PREDICTIONS, header, generate_table_rows(), replace=True)


def record_pseudo_labels(
    output_directory: Path, split: Split, predict: Predictor, pseudo_labels: np.ndarray
) -> Note:
    """Write the final prediction and the last pseudo-label of each unlabelled chip.

    Args:
        output_directory: The run directory.
        split: The run's chips.
        predict: The final model's prediction function.
        pseudo_labels: The class index that each unlabelled chip was last trained with, or -1.

    Returns:
        A note that names the file, with the number of pseudo-labelled chips if there are any.
    """
    probabilities = _predict_rows(predict, split, split.unlabelled)[RECOGNITION]
    class_names = np.array([*split.classes, ""], object)  # Index -1 selects the empty name.
    predicted = probabilities.argmax(1)
    paths = (chip.path for chip in split.records(split.unlabelled))
    confidences = probabilities.max(1).astype(float).round(6).tolist()
    rows = zip(paths, class_names[predicted], confidences, class_names[pseudo_labels], strict=True)
    header = ["path", "model_label", "confidence", "trained_as"]
    write_csv(output_directory / run_files.MODEL_LABELS, header, rows, replace=True)
    text = f"The unlabelled chips are model-labelled in {run_files.MODEL_LABELS}."
    if used_count := np.count_nonzero(pseudo_labels >= 0):
        return create_note(
            NoteKind.TRAINING, f"{text} Self-training used ", used_count, " of them."
        )
    return create_note(NoteKind.TRAINING, text)


def _measure_cropped_fractions(split: Split) -> tuple[dict[str, float], list[Note]]:
    """Return the fractions of bright and masked test pixels outside the crop, and any note."""
    pixel_counts = split.chips.cropped_pixel_counts[split.test].sum(0).tolist()
    fractions = {}
    for name, (outside_count, total_count) in zip(("bright", "masked"), pixel_counts, strict=True):
        if total_count:
            fractions[name] = outside_count / total_count
    if "masked" in fractions:
        fraction, description = fractions["masked"], "masked pixels"
    else:
        fraction, description = fractions.get("bright", 0), "brightest pixels"
    if fraction < _CROPPED_FRACTION_WARNING_THRESHOLD:
        return fractions, []
    text = (
        f"{fraction:.0%} of the test chips' {description} lie outside the crop of {split.crop} "
        "pixels, and are excluded from the input and the scores. Increase data.crop to include "
        "them."
    )
    return fractions, [create_note(NoteKind.SCORING, text)]


def _count_masks(split: Split, *, is_scored: bool) -> MaskCounts:
    """Count the chips whose masks were used for training and for scoring."""
    has_true_mask = split.chips.has_ground_truth_mask()
    if split.mask_source == DERIVED_MASKS:
        train_count = len(split.train)
    else:
        train_count = has_true_mask[split.train].sum()
    scored_count = has_true_mask[split.test].sum() if is_scored else 0
    return MaskCounts(source=split.mask_source, train=train_count, scored=scored_count)


def count_training_data(split: Split) -> TrainingDataCounts:
    """Count the measured and simulated chips that a run on `split` is allowed to use."""
    is_simulated = np.array([key.is_simulated for key in split.chips.fingerprints.objects])
    is_simulated |= split.source == SIMULATED
    labelled_rows = np.concatenate([split.train, split.val, split.calibration])
    labelled_simulated_count = int(is_simulated[labelled_rows].sum())
    unlabelled_simulated_count = int(is_simulated[split.unlabelled].sum())
    return TrainingDataCounts(
        labelled_measured=len(labelled_rows) - labelled_simulated_count,
        labelled_simulated=labelled_simulated_count,
        unlabelled_measured=len(split.unlabelled) - unlabelled_simulated_count,
        unlabelled_simulated=unlabelled_simulated_count,
    )


def _get_package_versions() -> dict[str, str]:
    versions = {"sarmtl": __version__, "python": platform.python_version()}
    return versions | {name: version(name) for name in ("torch", "lightning", "numpy")}


def record_results(
    output_directory: Path,
    split: Split,
    tasks: Mapping[str, Task],
    predict: Predictor,
    identity: Identity,
    adjusted: AdjustedTestSet | None = None,
    compute_ood_scores: Predictor | None = None,
    **result_fields: Any,
) -> Results:
    """Score the centre crops of the test chips, and write every run file except the checkpoint.

    Args:
        output_directory: The destination. It must contain none of these files, except those of an
            earlier attempt at the same run, which are replaced.
        split: The chips.
        tasks: The tasks whose predictions `predict` returns.
        predict: A function from crops and their `depressions` to each task's predictions.
        identity: The fingerprints of the run's inputs.
        adjusted: The adjusted test set that `split` comes from, if its chips were adjusted.
        compute_ood_scores: A function like `predict` that returns out-of-distribution scores. It
            is called only if `split` has chips of unknown classes.
        **result_fields: The other fields of `Results`, such as `name`, `seed` and `settings`.
    """
    rows = np.concatenate([split.test, split.unknown])
    test_count = len(split.test)
    predictions: Arrays = {}
    targets = {RECOGNITION: split.labels[split.test]}
    if test_count:
        predictions = _predict_rows(predict, split, rows)
        targets = _get_test_targets(tasks, split)
    if adjusted:
        adjusted.revise_predictions(predictions, targets)
    if compute_ood_scores and test_count and len(split.unknown):
        predictions |= _predict_rows(compute_ood_scores, split, rows)
    transfer_summary = result_fields.get("transfer") or {}
    scores = score(
        tasks,
        {name: values[:test_count] for name, values in predictions.items()},
        targets,
        split.classes,
        [chip.metadata for chip in split.records(split.test)],
        {name: values[test_count:] for name, values in predictions.items()},
        transfer_summary.get("classes", ()),
        split.objects[split.test],
    )

    selection = split.selection
    cropped_fractions, crop_notes = _measure_cropped_fractions(split)
    adjustment_notes = adjusted.notes if adjusted else []
    notes = [*selection.notes, *adjustment_notes, *crop_notes]
    published = None
    if selection.complete and not result_fields.get("trained_on_simulated"):
        published = find_published_result(split.protocol, result_fields["settings"])
    results = Results(
        **dict(scores),
        source=split.source,
        protocol=split.protocol,
        split=selection.kind,
        complete=selection.complete,
        shortfall=selection.shortfall,
        notes=list(map(str, notes)),
        note_records=notes,
        counts=SplitCounts(**{name: len(split_rows) for name, split_rows in split.parts.items()}),
        classes=split.classes,
        masks=_count_masks(split, is_scored=SEGMENTATION in predictions),
        cut=cropped_fractions,
        published=published,
        fingerprint=identity.split,
        identity=identity,
        versions=_get_package_versions(),
        **result_fields,
    )

    adjustments = adjusted.describe_adjustments() if adjusted else []
    _write_split_tables(output_directory, split)
    _write_prediction_table(output_directory, split, rows, predictions, adjustments)
    _write_gallery(output_directory, split, predictions)
    write_json(output_directory / run_files.RESULTS, results.model_dump(mode="json"))
    log.info(format_summary(results))
    RUN_REPORTS.write_report(output_directory)
    return results
