"""The distribution of image statistics over the training chips, as stored in a checkpoint."""

from collections.abc import Sequence
from itertools import compress
from typing import Self

import numpy as np
from pydantic import BaseModel

from sarmtl.io.georeference import PixelSpacing
from sarmtl.ood.speckle_statistics import MIN_EDGE_LENGTH, Statistic, measure_planes
from sarmtl.ood.target_layout import TargetLayout, find_targets, measure_layout

# Maximum `Statistic.GRID_PEAK` of an image at its native resolution, that is, one never resized.
# The value is ln(35). Speckle alone exceeds it in about 1 in 1,000 images.
_MAX_NATIVE_GRID_PEAK = 3.55
_TOLERANCE_IN_MADS = 6  # Median absolute deviations, equal to about four standard deviations.
# About half of ln(2), the change in log speckle contrast that a square root causes. That statistic
# varies by less between the linear JPEG, contrast-enhanced and raw renderings of one chip.
_MIN_TOLERANCE = 0.3
# A wrong shadow direction scores this much above the true one in 1 in 1,000 MSTAR chips.
_MIN_SHADOW_MARGIN = 0.5
_MIN_RECENTRING_OFFSET = 12  # In pixels. Networks tolerate a smaller shift.


class ImageProfile(BaseModel):
    """Image statistics of the training chips, fitted without any test chip.

    Attributes:
        medians: Median of each `Statistic`.
        tolerances: Deviation from each median beyond which an image is atypical.
        max_grid_peak: A higher grid peak indicates resizing that the training chips did not have.
        has_native_pixels: Whether the training chips are known not to have been resized.
        pixel_spacing: Row and column spacing of the training files in metres, if it is known and
            consistent.
        has_colour: Whether the training files are colour images, whose luminance was used.
        shadow_direction: Shadow direction in quarter turns clockwise from up, or None if it is
            not consistent across the training chips.
        min_target_contrast: An image with a lower contrast has no target at its centre.
        target_offset: Median offset of the target echoes from the centre, in rows and columns.
        max_target_offset: A target further than this from the centre, in pixels, is off centre.
    """

    medians: list[float]
    tolerances: list[float]
    max_grid_peak: float = _MAX_NATIVE_GRID_PEAK
    has_native_pixels: bool = False
    pixel_spacing: PixelSpacing | None = None
    has_colour: bool = False
    shadow_direction: int | None = None
    min_target_contrast: float
    target_offset: tuple[float, float]
    max_target_offset: float = _MIN_RECENTRING_OFFSET

    @classmethod
    def fit(cls, planes: Sequence[np.ndarray], **extra_fields: object) -> Self | None:
        """Fit a profile to the training chips.

        Args:
            planes: Magnitudes (H, W) of the uncropped training chips.
            extra_fields: Fields that are not measured here: `has_colour`, `pixel_spacing`,
                `min_target_contrast` and `target_offset`.

        Returns:
            The profile, or None if every chip is smaller than `MIN_EDGE_LENGTH`.
        """
        planes = [plane for plane in planes if min(plane.shape) >= MIN_EDGE_LENGTH]
        if not planes:
            return None
        statistics = measure_planes(planes)
        medians = np.median(statistics, 0)
        tolerances = _TOLERANCE_IN_MADS * np.median(np.abs(statistics - medians), 0)
        is_native = np.quantile(statistics[:, Statistic.GRID_PEAK], 0.95) < _MAX_NATIVE_GRID_PEAK

        layout = measure_layout(planes)
        direction = int(layout.shadow_scores.mean(0).argmax())
        best_other_scores = np.delete(layout.shadow_scores, direction, 1).max(1)
        margins = layout.shadow_scores[:, direction] - best_other_scores
        is_direction_consistent = (
            np.median(margins) > _MIN_SHADOW_MARGIN
            and np.quantile(margins, 0.01) > -_MIN_SHADOW_MARGIN
        )
        max_offset = 1.5 * float(np.quantile(layout.offsets, 0.99))
        measured_fields = {
            "medians": medians.tolist(),
            "tolerances": np.maximum(tolerances, _MIN_TOLERANCE).tolist(),
            "max_grid_peak": _MAX_NATIVE_GRID_PEAK if is_native else np.inf,
            "has_native_pixels": bool(is_native),
            "shadow_direction": direction if is_direction_consistent else None,
            "max_target_offset": max(max_offset, _MIN_RECENTRING_OFFSET),
        }
        return cls.model_validate(measured_fields | extra_fields)

    def compute_deviations(self, statistics: np.ndarray) -> np.ndarray:
        """Standardise `statistics` (..., 6), so that typical values lie between -1 and 1."""
        return np.asarray((statistics - self.medians) / self.tolerances)

    def has_atypical_contrast(self, statistics: np.ndarray) -> np.ndarray:
        """Return whether the contrasts in `statistics` (..., 6) suggest another intensity scale."""
        deviations = self.compute_deviations(statistics)
        speckle_deviation = deviations[..., Statistic.SPECKLE_CONTRAST]
        echo_deviation = deviations[..., Statistic.ECHO_CONTRAST]
        # JPEG compression can lower the speckle contrast of dark clutter but not that of the
        # echoes, so a deviation of the speckle counts only if the echoes deviate the same way.
        has_same_sign = speckle_deviation * echo_deviation > 0
        is_jointly_atypical = (abs(speckle_deviation + echo_deviation) > 2) & has_same_sign
        return np.asarray((abs(echo_deviation) > 1) | is_jointly_atypical)

    def may_be_off_centre(self, layout: TargetLayout) -> np.ndarray:
        """Return whether the target of each image may lie outside the image's centre."""
        is_centre_empty = layout.contrasts < self.min_target_contrast
        return np.asarray(is_centre_empty | (layout.offsets > self.max_target_offset))

    def find_off_centre_targets(
        self, planes: Sequence[np.ndarray]
    ) -> dict[int, tuple[np.ndarray, np.ndarray]]:
        """Find the strongest target of each plane (H, W) that needs recentring.

        Returns:
            The target's offset and window as returned by `find_targets`, by index in `planes`.
        """
        targets = {
            row: (offset, window)
            for row in np.flatnonzero(self.may_be_off_centre(measure_layout(planes))).tolist()
            for offset, window in find_targets(planes[row], max_count=1)
            if np.hypot(*offset) > self.max_target_offset
        }
        statistics = measure_planes([window for _, window in targets.values()])
        deviations = np.delete(self.compute_deviations(statistics), Statistic.GRID_PEAK, 1)
        is_typical = np.abs(deviations).max(1) < 1
        return dict(compress(targets.items(), is_typical))

    def count_quarter_turns(self, layout: TargetLayout) -> np.ndarray:
        """Return each shadow's clockwise quarter turns from `shadow_direction`, or 0 if unclear."""
        if self.shadow_direction is None:
            return np.zeros(len(layout.contrasts), int)
        scores = np.roll(layout.shadow_scores, -self.shadow_direction, 1)
        is_rotated = scores.max(1) - scores[:, 0] > _MIN_SHADOW_MARGIN
        has_target = layout.contrasts > self.min_target_contrast
        return np.asarray(np.where(is_rotated & has_target, scores.argmax(1), 0))
