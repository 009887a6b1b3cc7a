"""Target detection in scenes: propose local-contrast peaks, then classify a crop around each."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
import torch

from sarmtl.data.channels import compute_mean_magnitude
from sarmtl.data.cropping import downscale_shape, resize_planes
from sarmtl.data.scenes import TILE_SIZE, Scene, Tile
from sarmtl.data.spacing import MAX_SCALE, compute_scales
from sarmtl.errors import UserError, convert_to_user_error
from sarmtl.inference.inputs import check_channels
from sarmtl.inference.runner import Arrays, Runner
from sarmtl.ood.statuses import FAMILIARITY, NO_TARGET, OK, STATUS, STATUSES
from sarmtl.ood.target_layout import measure_layout
from sarmtl.task_names import RECOGNITION, SEGMENTATION
from sarmtl.tasks.presence import PRESENCE
from sarmtl.transforms.peaks import find_peaks

DEFAULT_MIN_SCORE = 0.5
# Tile sizes are multiples of this many pixels, so that a downscaled overview image of the scene can
# be assembled from separately downscaled tiles.
TILE_ALIGNMENT = 32

# Row and column shifts, in pixels, that are tried when refining the centre of a crop.
_CENTRE_SHIFTS = np.array(list(product((0, -4, 4), repeat=2)))
# Radius of non-maximum suppression, in pixels.
_SUPPRESSION_RADIUS = 24
# Factor applied to `OodDetector.min_presence` for candidates with status `ok`.
_FAMILIAR_PRESENCE_FACTOR = 0.9
# Rounded coefficients of a logistic regression on targets pasted into measured clutter. Its inputs
# are the familiarity minus its threshold, and the shadow score minus `_SHADOW_THRESHOLD`.
_FAMILIARITY_WEIGHT = 22
_SHADOW_WEIGHT = 4.5
_SHADOW_THRESHOLD = 0.8  # 90th percentile of the shadow scores of false alarms.
_MAX_FAMILIARITY_MARGIN = 0.1  # Prevents a high familiarity from outweighing a missing shadow.
# Minimum margin around a tile, in pixels, so that tiling does not change the detected peaks.
_MIN_TILE_MARGIN = 96
# Maximum factor by which `TILE_SIZE` is enlarged. It limits memory use when a scene has a finer
# pixel spacing than the training chips.
_MAX_TILE_SCALE = 2

_CropExtractor = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Detection:
    """A target detected in a scene.

    Attributes:
        row: Row of the target's centre, starting from 0 at the top.
        column: Column of the target's centre, starting from 0 at the left.
        label: Name of the most probable class.
        confidence: Calibrated probability of that class.
        status: `ok`, or `unfamiliar` for an unknown vehicle or bright clutter.
        familiarity: Cosine similarity to the nearest training embedding, at most 1.
        mask: Segmentation mask of the crop around the target, clipped to the scene. None if the
            model has no segmentation task.
        corner: Row and column of the crop's top-left pixel in the scene.
        score: Evidence, from 0 to 1, that this is a target and not clutter. Use it for ranking.
        longitude: Longitude in degrees (WGS 84), if the scene is georeferenced.
        latitude: Latitude in degrees (WGS 84), if the scene is georeferenced.
    """

    row: int
    column: int
    label: str
    confidence: float
    status: str
    familiarity: float
    mask: np.ndarray | None
    corner: tuple[int, int]
    score: float = 1
    longitude: float | None = None
    latitude: float | None = None


def _compute_scores(runner: Runner, outputs: Arrays, crops: np.ndarray) -> np.ndarray:
    """Compute each candidate's score. The decision boundary is at `DEFAULT_MIN_SCORE`.

    The score is derived from the `presence` output if the model has one. Otherwise it is a logistic
    function of the familiarity and, if the shadow direction is known, of the shadow score.
    """
    from scipy.special import expit, logit  # Imported lazily because the import is slow.

    assert runner.ood_detector
    if PRESENCE in outputs:
        # A scene has so many peaks that a presence threshold of 0.5 would be too permissive.
        factors = np.where(outputs[STATUS] == STATUSES.index(OK), _FAMILIAR_PRESENCE_FACTOR, 1)
        thresholds = np.clip(runner.ood_detector.min_presence * factors, 1e-6, 1 - 1e-6)
        return np.asarray(expit(logit(outputs[PRESENCE]) - logit(thresholds)))

    assert runner.pipeline.status_head
    margins = outputs[FAMILIARITY] - float(runner.pipeline.status_head.min_familiarity)
    profile = runner.ood_detector.profile
    if profile and profile.shadow_direction is not None:
        layout = measure_layout(list(compute_mean_magnitude(crops, runner.spec.channels.channels)))
        shadow_margins = layout.shadow_scores[:, profile.shadow_direction] - _SHADOW_THRESHOLD
        clipped_margins = np.minimum(margins, _MAX_FAMILIARITY_MARGIN)
        logits = _FAMILIARITY_WEIGHT * clipped_margins + _SHADOW_WEIGHT * shadow_margins
    else:
        logits = _FAMILIARITY_WEIGHT * margins
    return np.asarray(expit(logits))


def _suppress_non_maxima(
    detections: list[Detection], scales: tuple[float, float]
) -> list[Detection]:
    """Apply non-maximum suppression, and sort the remaining detections by row and column."""
    positions_by_cell: dict[tuple[int, int], list[tuple[float, float]]] = {}
    selected = []
    for detection in sorted(detections, key=lambda detection: -detection.score):
        position = detection.row / scales[0], detection.column / scales[1]
        row, column = (int(coordinate // _SUPPRESSION_RADIUS) for coordinate in position)
        cells = product(range(row - 1, row + 2), range(column - 1, column + 2))
        neighbours = (other for cell in cells for other in positions_by_cell.get(cell, ()))
        if all(math.dist(position, neighbour) >= _SUPPRESSION_RADIUS for neighbour in neighbours):
            positions_by_cell.setdefault((row, column), []).append(position)
            selected.append(detection)
    return sorted(selected, key=lambda detection: (detection.row, detection.column))


def _map_mask_to_scene(
    mask: np.ndarray, centre: np.ndarray, scales: np.ndarray, tile: Tile
) -> tuple[np.ndarray, tuple[int, int]]:
    """Resize a crop's mask to the scale of the scene and clip it to `tile`.

    Args:
        mask: Labels of shape (crop, crop), in the orientation of the scene.
        centre: Row and column of the crop's centre in `tile.pixels`.
        scales: Scene pixels per crop pixel, along rows and columns.
        tile: The tile before resampling.

    Returns:
        The mask, and the row and column of its top-left pixel in the scene.
    """
    shape = downscale_shape(mask.shape, (1 / scales).tolist())
    corner = centre - np.floor_divide(shape, 2)
    start = np.maximum(corner, 0)
    stop = np.minimum(corner + shape, tile.pixels.shape[1:])
    mask_slices = tuple(map(slice, start - corner, stop - corner))
    mask = resize_planes(mask[None], shape, smooth=False)[0][mask_slices]
    if tile.valid is not None:
        tile_slices = tuple(map(slice, start, stop))
        mask = np.where(tile.valid[tile_slices], mask, 0)
    top, left = (start + tile.corner).tolist()
    return mask.astype(np.uint8), (top, left)


class Detector:
    """Target detector for scenes with the same look direction as the model's training chips."""

    def __init__(self, runner: Runner, min_score: float, scale: float | None = None) -> None:
        """Initialise the detector.

        Args:
            runner: The trained model.
            min_score: Candidates with a lower score are discarded.
            scale: Scene pixels per training-chip pixel. If None, it is computed from the pixel
                spacings of the scene and of the training chips.

        Raises:
            UserError: If an argument is out of range, or the model does not support detection.
        """
        if not 0 <= min_score <= 1:
            raise UserError(f"min_score is {min_score}, but must be from 0 to 1.")
        if scale is not None and not 1 / MAX_SCALE <= scale <= MAX_SCALE:
            raise UserError(f"scale is {scale}, but must be from 1/{MAX_SCALE} to {MAX_SCALE}.")
        if not runner.ood_detector:
            raise UserError(
                "A format-1 model cannot distinguish targets from clutter, because it has no "
                "out-of-distribution detector. Retrain the model."
            )
        if runner.spec.shrink != 1:
            raise UserError(
                f"This model was trained on enlarged chips (shrink={runner.spec.shrink:g}), so the "
                "size of a target in a scene is unknown. Train a model on chips with the pixel "
                "spacing of the scene."
            )
        self.runner = runner
        self.ood_detector = runner.ood_detector
        self.min_score = min_score
        self.scale = scale
        profile = self.ood_detector.profile
        self.pixel_spacing = profile.pixel_spacing if profile else None

    def compute_scene_scales(self, scene: Scene) -> tuple[float, float]:
        """Return the scene pixels per training-chip pixel, along rows and columns."""
        if self.scale is not None:
            return self.scale, self.scale
        with convert_to_user_error(scene.path):
            return compute_scales(scene.pixel_spacing, self.pixel_spacing)

    def _refine_centres(
        self, centres: np.ndarray, extract_crops: _CropExtractor, depression: float
    ) -> np.ndarray:
        """Drop the `centres` (N, 2) with no target, and shift the rest to maximise familiarity."""

        def compute_familiarities(candidates: np.ndarray) -> np.ndarray:
            """Return the familiarity at each of `candidates` (..., 2), or -inf without a target."""
            crops = extract_crops(candidates.reshape(-1, 2))
            outputs = self.runner.classify_single_view(crops, [depression] * len(crops))
            is_empty = outputs[STATUS] == STATUSES.index(NO_TARGET)
            return np.where(is_empty, -np.inf, outputs[FAMILIARITY]).reshape(candidates.shape[:-1])

        if len(centres):
            centres = centres[np.isfinite(compute_familiarities(centres))]
        if len(centres):
            best_shifts = compute_familiarities(centres[:, None] + _CENTRE_SHIFTS).argmax(1)
            centres = centres + _CENTRE_SHIFTS[best_shifts]
        return centres

    def _detect_in_tile(
        self, scene: Scene, tile: Tile, scales: tuple[float, float]
    ) -> Iterator[Detection]:
        """Yield the detections whose peaks lie in `tile`, excluding its margins."""
        runner = self.runner
        channel_format = runner.spec.channels.channels
        check_channels(tile.pixels, runner.spec, scene.path)
        resampled = tile.resize(downscale_shape(tile.pixels.shape[1:], scales), channel_format)
        exact_scales = np.divide(tile.pixels.shape[1:], resampled.pixels.shape[1:])

        valid = None if resampled.valid is None else torch.tensor(resampled.valid)
        magnitudes = torch.tensor(compute_mean_magnitude(resampled.pixels, channel_format))
        peaks = find_peaks(magnitudes, valid).numpy()
        peaks = peaks[tile.is_in_core((peaks * exact_scales).round() + tile.corner)]
        if not len(peaks):
            return

        cropper = resampled.create_cropper(runner.crop, channel_format)
        # The scene is assumed to have the same orientation as the model's training files.
        is_transposed = runner.spec.transposed

        def extract_crops(centres: np.ndarray) -> np.ndarray:
            crops = cropper(centres)
            return crops.swapaxes(2, 3) if is_transposed else crops

        offset = self.ood_detector.offset
        if is_transposed:
            offset = offset[::-1]
        centres = (peaks - offset + 0.5).round().astype(int)
        centres = self._refine_centres(centres, extract_crops, scene.depression)
        if not len(centres):
            return

        crops = extract_crops(centres)
        depressions = [scene.depression] * len(centres)
        outputs = runner.run(crops, depressions=depressions, exact=False)
        scores = _compute_scores(runner, outputs, crops)
        masks = outputs.get(SEGMENTATION)
        is_reported = (outputs[STATUS] != STATUSES.index(NO_TARGET)) & (scores >= self.min_score)
        for index in np.flatnonzero(is_reported).tolist():
            centre = (centres[index] * exact_scales).round().astype(int)
            mask = np.zeros((runner.crop, runner.crop)) if masks is None else masks[index]
            if is_transposed:
                mask = mask.T
            mask, corner = _map_mask_to_scene(mask, centre, exact_scales, tile)
            row, column = np.clip(centre + tile.corner, 0, np.subtract(scene.shape, 1)).tolist()
            probabilities = outputs[RECOGNITION][index]
            yield Detection(
                row=row,
                column=column,
                label=runner.classes[probabilities.argmax()],
                confidence=float(probabilities.max()),
                status=STATUSES[outputs[STATUS][index]],
                familiarity=float(outputs[FAMILIARITY][index]),
                mask=None if masks is None else mask,
                corner=corner,
                score=float(scores[index]),
            )

    def find_targets(
        self, scene: Scene, on_tile: Callable[[Tile], None] = lambda _: None
    ) -> list[Detection]:
        """Detect the targets in a scene, one tile at a time.

        Args:
            scene: The scene to search.
            on_tile: Callback that receives each tile after it has been processed.

        Returns:
            The detections, sorted by row and column.
        """
        scales = self.compute_scene_scales(scene)
        # The margin extends at least 32 pixels beyond a crop centred on the tile's edge.
        margin = max(_MIN_TILE_MARGIN, self.runner.crop // 2 + 32)
        margin -= margin % 4  # Round down to a multiple of 4 pixels.
        tile_margins = tuple(round(margin * scale) for scale in scales)
        tile_shape = tuple(
            TILE_ALIGNMENT * round(TILE_SIZE * min(scale, _MAX_TILE_SCALE) / TILE_ALIGNMENT)
            for scale in scales
        )
        detections: list[Detection] = []
        for tile in scene.generate_tiles(tile_margins, tile_shape):
            detections.extend(self._detect_in_tile(scene, tile, scales))
            on_tile(tile)
        detections = _suppress_non_maxima(detections, scales)

        if not detections:
            return detections
        georeference = scene.metadata.georeference
        if not georeference:
            return detections
        positions = [(detection.row + 0.5, detection.column + 0.5) for detection in detections]
        coordinates = georeference.convert_to_longitude_latitude(positions).tolist()
        return [
            replace(detection, longitude=longitude, latitude=latitude)
            for detection, (longitude, latitude) in zip(detections, coordinates, strict=True)
        ]
