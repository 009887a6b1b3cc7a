"""`sarmtl predict`: labels, masks and the outputs of other tasks, for files and directories."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path, PurePath
from typing import Any

import numpy as np
from tqdm import tqdm

from sarmtl.commands.input_files import InputFiles, save_output_image
from sarmtl.data.channels import compute_mean_magnitude
from sarmtl.experiment.recording import format_prediction_cells
from sarmtl.inference.adjustment.corrections import UserCorrections
from sarmtl.inference.adjustment.outputs import AdjustmentSummary
from sarmtl.inference.image_batches import read_batches
from sarmtl.inference.model import Model, load
from sarmtl.inference.prediction import Prediction
from sarmtl.io import run_files
from sarmtl.io.georeference import Georeference
from sarmtl.io.storage import stage_files, write_csv
from sarmtl.ood.statuses import FAMILIARITY, STATUS, describe_statuses
from sarmtl.report.overlays import draw_mask, draw_overlay
from sarmtl.runs import directory as run_directory
from sarmtl.settings import ChannelFormat
from sarmtl.task_names import RECOGNITION, SEGMENTATION
from sarmtl.tasks.tta import create_depression_notes

log = logging.getLogger(__name__)


def _list_task_columns(model: Model) -> dict[str, list[str]]:
    """Return the CSV column names of each task other than recognition and segmentation."""
    dummy_batch = np.ones((1, model.spec.in_channels, model.crop, model.crop), np.float32)
    outputs = model.run(dummy_batch)
    return {
        name: list(format_prediction_cells(name, outputs[name][0]))
        for name in model.tasks
        if name not in (RECOGNITION, SEGMENTATION)
    }


def _build_header(model: Model, *, masks: bool, task_columns: dict[str, list[str]]) -> list[str]:
    header = ["path", "predicted", "confidence", *(f"p({name})" for name in model.classes)]
    if masks:
        header += ["mask", "overlay"]
    return [*header, *chain(*task_columns.values()), STATUS, FAMILIARITY, "adjusted"]


def _save_prediction(
    prediction: Prediction,
    directory: Path,
    name: PurePath | None,
    channel_format: ChannelFormat,
    task_columns: dict[str, list[str]],
    georeference: Georeference | None,
) -> list[object]:
    """Write the mask and overlay of `prediction`, if any, and return its CSV row."""
    row: list[object] = [prediction.path, prediction.label, round(prediction.confidence, 6)]
    row += [round(probability, 6) for probability in prediction.probabilities.values()]
    mask = prediction.mask
    if mask is not None and name:
        plane = compute_mean_magnitude(prediction.image.reshape(-1, *mask.shape), channel_format)
        row.append(save_output_image(directory, "mask", name, draw_mask(mask), georeference))
        row.append(save_output_image(directory, "overlay", name, draw_overlay(plane, mask)))
    for task, columns in task_columns.items():
        cells = format_prediction_cells(task, prediction.values[task])
        row += [cells.get(column) for column in columns]
    familiarity = None if prediction.familiarity is None else round(prediction.familiarity, 4)
    return [*row, prediction.status, familiarity, prediction.adjusted]


def predict_files(
    run: Path,
    inputs: Sequence[Path],
    output_directory: Path,
    *,
    masks: bool,
    data_overrides: dict[str, Any] | None = None,
    adjust: bool = True,
    exact: bool = False,
    stated: UserCorrections | None = None,
) -> None:
    """Write `predictions.csv`, and a mask and an overlay for each chip.

    Args:
        run: Run directory or checkpoint.
        inputs: Files, directories and zip archives.
        output_directory: New directory for the outputs.
        masks: Whether to write masks and overlays, if the model has a segmentation head.
        data_overrides: Data settings for reading `inputs`, such as `bands`.
        adjust: See `Model.predict`.
        exact: See `Model.predict`.
        stated: Input corrections that the user specified.

    Raises:
        UserError: If any file is unreadable, after all other files have been processed.
    """
    run_directory.check_unused(output_directory, run_files.PREDICT_FILES)
    model = load(run)
    files = InputFiles(inputs, model.spec, data_overrides)
    data = files.data
    masks = masks and SEGMENTATION in model.tasks
    output_names = files.create_output_names() if masks else {}
    depressions: list[float] = []
    scene_paths: list[str | None] = []
    status_counts = Counter[str]()
    task_columns = _list_task_columns(model)
    estimator = model.create_adjustment_estimator(
        adjust=adjust, stated=stated or UserCorrections(), data=data_overrides or {}
    )
    summary = AdjustmentSummary(estimator.stated)

    def generate_rows(directory: Path) -> Iterator[list[object]]:
        progress_bar = tqdm(
            desc="Predicting", total=len(files.chips), unit="chip", leave=False, disable=None
        )
        for batch in read_batches(
            files.chips,
            model.spec,
            data,
            files.errors.append,
            data.depression,
            estimator.conversions,
        ):
            depressions.extend(batch.depressions)
            predictions = model.predict_batch(batch, estimator, summary, masks=masks, exact=exact)
            progress_bar.update(len(batch))
            for row, prediction in enumerate(predictions):
                status_counts[prediction.status] += 1
                if prediction.is_scene:
                    scene_paths.append(prediction.path)
                name = output_names.get(prediction.path or "")
                georeference = batch.get_image(row).georeference
                yield _save_prediction(
                    prediction, directory, name, data.channels, task_columns, georeference
                )
        progress_bar.close()
        summary.check_scales()

    with stage_files(output_directory) as directory:
        header = _build_header(model, masks=masks, task_columns=task_columns)
        write_csv(directory / run_files.PREDICTIONS, header, generate_rows(directory))
    caveat = " by a model trained on simulated chips" if model.origin.simulated else ""
    table_path = (output_directory / run_files.PREDICTIONS).resolve()
    log.info("%s chips predicted%s: %s", f"{status_counts.total():,}", caveat, table_path)
    notes = [str(note) for note in create_depression_notes(model.spec, depressions)]
    notes += summary.build_notes()
    notes += describe_statuses(status_counts)
    for note in notes:
        log.info(note)
    if scene_paths:
        log.info(
            "%s of the images are scenes, not chips. Detect all their targets with:\n"
            "  sarmtl detect %s %s --out DIR",
            f"{len(scene_paths):,}",
            run,
            scene_paths[0],
        )
    files.report_skipped_and_failed_files(output_directory)
