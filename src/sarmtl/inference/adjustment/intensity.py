"""Estimate an image's intensity scale (decibels, square root or power) from its speckle."""

from collections.abc import Sequence

import numpy as np

from sarmtl.data.intensity import convert_to_magnitudes
from sarmtl.inference.adjustment.corrections import Adjustment
from sarmtl.ood.image_profile import ImageProfile
from sarmtl.ood.speckle_statistics import CONTRAST_STATISTICS, Statistic, measure_planes

_SCALE_NAMES = ("magnitude", "decibels", "square_root", "power")
_INTENSITY_STATISTICS = [*CONTRAST_STATISTICS, Statistic.DYNAMIC_RANGE]
_INITIAL_DECIBEL_RANGE = 50.0  # Arbitrary, because the contrast is proportional to the range.
_REFINEMENT_STEPS = 2  # Iterations of the decibel range estimate.


def convert_intensity(pixels: np.ndarray, adjustment: Adjustment) -> np.ndarray:
    """Convert non-negative `pixels` of any gain from `adjustment.intensity_scale` to magnitudes."""
    if adjustment.intensity_scale == "magnitude":
        return pixels
    levels = pixels / np.float32(max(pixels.max(), 1e-30))
    return np.asarray(
        convert_to_magnitudes(levels, adjustment.intensity_scale, adjustment.decibel_range)
    )


def _measure_converted_planes(
    planes: Sequence[np.ndarray], intensity_scale: str, decibel_ranges: np.ndarray
) -> np.ndarray:
    """Return the statistics (N, 6) of `planes` after their conversion from `intensity_scale`."""
    magnitudes = [
        convert_intensity(plane, Adjustment(intensity_scale=intensity_scale, decibel_range=value))
        for plane, value in zip(planes, decibel_ranges.tolist(), strict=True)
    ]
    return measure_planes(magnitudes)


def estimate_decibel_ranges(planes: Sequence[np.ndarray], profile: ImageProfile) -> np.ndarray:
    """Return the decibel range that gives each plane (H, W) the contrast of the training chips.

    Clipping lowers the contrast of the clutter, and blur lowers that of the target echoes, so the
    estimate uses the higher of the two.
    """
    decibel_ranges = np.full(len(planes), _INITIAL_DECIBEL_RANGE)
    for _ in range(_REFINEMENT_STEPS):
        log_ratios = _measure_converted_planes(planes, "decibels", decibel_ranges) - profile.medians
        # Each step changes the range by a factor of at most e.
        decibel_ranges /= np.exp(log_ratios[:, CONTRAST_STATISTICS].max(1).clip(-1, 1))
    return decibel_ranges


def estimate_intensity_scales(planes: Sequence[np.ndarray], profile: ImageProfile) -> list[str]:
    """Return the intensity scale under which each plane (H, W) best matches `profile`.

    The result is `magnitude` unless the contrast is atypical and another scale at least halves the
    distance to the statistics of the training chips.
    """
    statistics = measure_planes(planes)
    rows = np.flatnonzero(profile.has_atypical_contrast(statistics))
    atypical_planes = [planes[row] for row in rows.tolist()]
    decibel_ranges = estimate_decibel_ranges(atypical_planes, profile)
    statistics_by_scale = [statistics[rows]] + [
        _measure_converted_planes(atypical_planes, name, decibel_ranges)
        for name in _SCALE_NAMES[1:]
    ]
    deviations = profile.compute_deviations(np.stack(statistics_by_scale))
    distances = np.linalg.norm(deviations[..., _INTENSITY_STATISTICS], axis=2)
    distances[0] /= 2  # Favour `magnitude`.
    scale_indices = np.zeros(len(planes), int)
    scale_indices[rows] = distances.argmin(0)
    return [_SCALE_NAMES[index] for index in scale_indices]
