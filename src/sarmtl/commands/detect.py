"""`sarmtl detect`: target detection in whole scenes, with an overlay image of each scene."""

import logging
import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from sarmtl.commands.input_files import InputFiles, save_output_image
from sarmtl.data import speckle
from sarmtl.data.scenes import Scene, Tile
from sarmtl.errors import UserError
from sarmtl.inference.detection import DEFAULT_MIN_SCORE, Detection, Detector
from sarmtl.inference.inputs import open_scene
from sarmtl.inference.model import Model, load
from sarmtl.io import run_files
from sarmtl.io.storage import stage_files, write_csv, write_json
from sarmtl.ood.statuses import OK, UNFAMILIAR
from sarmtl.report.overlays import draw_mask
from sarmtl.report.scenes import SceneOverview
from sarmtl.runs import directory as run_directory
from sarmtl.task_names import SEGMENTATION
from sarmtl.tasks.presence import PRESENCE

log = logging.getLogger(__name__)

_COLUMNS = "path", "row", "column", "predicted", "confidence", "status", "familiarity"
_MASK_COLUMNS = "mask", "mask_top", "mask_left"
# The spread is the mean normalised difference between pixels (`speckle.measure_spread`). A warning
# is logged if the scene's spread divided by the training chips' spread is below this ratio.
_MIN_SPREAD_RATIO = 0.65
_SPREAD_SAMPLING_STRIDE = 4  # In training-chip pixels.
_TILE_SPREAD_PERCENTILE = 75  # This percentile over the tiles is the scene's spread.

_Record = dict[str, object]


def _detect_with_overview(
    detector: Detector, scene: Scene
) -> tuple[list[Detection], SceneOverview]:
    """Detect the targets in `scene`, and build its overview image in the same pass."""
    overview = SceneOverview(scene.shape)
    tile_spreads = []
    scales = detector.compute_scene_scales(scene)
    stride = max(round(_SPREAD_SAMPLING_STRIDE * max(scales)), 1)
    with tqdm(
        desc=Path(scene.path or "").name,
        total=math.prod(scene.shape),
        unit="px",
        unit_scale=True,
        leave=False,
        disable=None,
    ) as progress_bar:

        def process_tile(tile: Tile) -> None:
            plane = tile.extract_core_plane(scene.pixel_settings.channels)
            overview.add_tile(plane, tile.core[0].start, tile.core[1].start)
            sample = plane[::stride, ::stride]
            valid_fraction = int(np.count_nonzero(sample)) / sample.size  # Invalid pixels are 0.
            if valid_fraction:
                tile_spreads.append(speckle.measure_spread(sample, lag=2) / valid_fraction)
            progress_bar.update(plane.size)

        detections = detector.find_targets(scene, process_tile)
    scene_spread = np.percentile(tile_spreads or [0], _TILE_SPREAD_PERCENTILE)
    is_smooth = 0 < scene_spread < _MIN_SPREAD_RATIO * detector.ood_detector.spread
    if is_smooth and scene.encoding.is_assumed:
        log.warning(
            "%s is far smoother than the training chips, so targets may be missed. If its pixels "
            "are decibels or square roots, set --intensity-scale decibels or square_root.",
            scene.path,
        )
    if scales != (1, 1):
        log.info("%s was resampled by %.3g×%.3g.", scene.path, 1 / scales[0], 1 / scales[1])
    elif scene.pixel_spacing and not detector.pixel_spacing and detector.scale is None:
        log.warning(
            "%s has a pixel spacing of %.3g×%.3g m, but that of the training chips is unknown, so "
            "it was not resampled. If they differ, set their ratio with --scale NUMBER.",
            scene.path,
            *scene.pixel_spacing,
        )
    return detections, overview


def _save_detection(directory: Path, name: str, scene: Scene, detection: Detection) -> _Record:
    """Write the mask of `detection`, if it has one, and return its row of `detections.csv`."""
    values: list[object] = [
        scene.path,
        detection.row,
        detection.column,
        detection.label,
        round(detection.confidence, 6),
        detection.status,
        round(detection.familiarity, 4),
    ]
    record = dict(zip(_COLUMNS, values, strict=True))
    if detection.mask is not None:
        mask_image = draw_mask(detection.mask)
        georeference = scene.metadata.georeference
        if georeference:
            georeference = georeference.shift_origin(*detection.corner)
        suffix = ".tif" if georeference else ".png"
        mask_path = save_output_image(directory, "mask", name, mask_image, georeference, suffix)
        record.update(zip(_MASK_COLUMNS, (mask_path, *detection.corner), strict=True))
    record["score"] = round(detection.score, 6)
    return record


def _build_geojson_feature(detection: Detection, record: _Record) -> _Record:
    geometry = {"type": "Point", "coordinates": [detection.longitude, detection.latitude]}
    return {"type": "Feature", "geometry": geometry, "properties": record}


def _log_summary(
    model: Model, status_counts: Counter[str], scene_count: int, table_path: Path
) -> None:
    log.info(
        "%s in %d %s%s: %s",
        f"{status_counts[OK]:,} ok and {status_counts[UNFAMILIAR]:,} unfamiliar",
        scene_count,
        "scene" if scene_count == 1 else "scenes",
        " by a model trained on simulated chips" if model.origin.simulated else "",
        table_path.resolve(),
    )
    if status_counts[UNFAMILIAR] > status_counts[OK]:
        log.info(
            "Most detections are unfamiliar. Likely causes are unknown vehicles, bright clutter, "
            "or a pixel spacing or look direction that differs from that of the training chips."
        )
    if PRESENCE not in model.tasks:
        log.info(
            "This model was not trained on real clutter. Train with data.clutter=DIR for a better "
            "detector."
        )


def detect_files(
    run: Path,
    inputs: Sequence[Path],
    output_directory: Path,
    data_overrides: dict[str, Any] | None = None,
    min_score: float | None = None,
    scale: float | None = None,
) -> None:
    """Write `detections.csv`, a mask per target and an overlay per scene.

    The targets in georeferenced scenes are also written to `detections.geojson`.

    Args:
        run: Run directory or checkpoint.
        inputs: Files, directories and zip archives.
        output_directory: New directory for the outputs.
        data_overrides: Data settings for reading `inputs`, such as `bands`.
        min_score: Minimum score of a reported detection. Defaults to `DEFAULT_MIN_SCORE`.
        scale: See `Model.detect`.

    Raises:
        UserError: If any file is unreadable, after all other files have been processed.
    """
    run_directory.check_unused(output_directory, run_files.DETECT_FILES)
    model = load(run)
    detector = Detector(model, DEFAULT_MIN_SCORE if min_score is None else min_score, scale)
    files = InputFiles(inputs, model.spec, data_overrides, includes_scenes=True)
    data = files.data
    output_names = files.create_output_names()
    status_counts = Counter[str]()
    scene_count = 0
    records = []
    geojson_features = []
    has_georeference = False
    with stage_files(output_directory) as directory:
        for dataset, chip in files.chips:
            name = output_names[chip.path]
            try:
                scene = open_scene(
                    (dataset, chip), model.spec, data, data.depression, detector.ood_detector.spread
                )
                detections, overview = _detect_with_overview(detector, scene)
            except UserError as error:
                files.errors.append(str(error))
                continue
            save_output_image(directory, "overlay", name, overview.draw_detections(detections))
            for number, detection in enumerate(detections, 1):
                record = _save_detection(directory, f"{name}.{number}", scene, detection)
                records.append(record)
                if detection.longitude is not None:
                    geojson_features.append(_build_geojson_feature(detection, record))
            status_counts.update(detection.status for detection in detections)
            if scene.metadata.georeference is not None:
                has_georeference = True
            scene_count += 1
        if has_georeference:
            write_json(
                directory / run_files.DETECTIONS_GEOJSON,
                {"type": "FeatureCollection", "features": geojson_features},
            )
        mask_columns = _MASK_COLUMNS if SEGMENTATION in model.tasks else ()
        write_csv(
            directory / run_files.DETECTIONS,
            (*_COLUMNS, *mask_columns, "score"),
            (list(record.values()) for record in records),
        )
    _log_summary(model, status_counts, scene_count, output_directory / run_files.DETECTIONS)
    files.report_skipped_and_failed_files(output_directory)
