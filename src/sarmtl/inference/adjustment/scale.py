"""Detect that an image was resized, and estimate the scale factor."""

from collections.abc import Sequence
from functools import cache, partial

import numpy as np

from sarmtl.data.cropping import compute_crop_slices, downscale_planes
from sarmtl.data.spacing import MAX_SCALE
from sarmtl.ood.image_profile import ImageProfile
from sarmtl.ood.speckle_statistics import (
    JPEG_BLOCK_SIZE,
    MIN_EDGE_LENGTH,
    TARGET_WINDOW_SIZE,
    Statistic,
    compute_grid_spectrum,
    measure_planes,
    measure_windows,
)

_SIZE_STATISTICS = [Statistic.SPECKLE_WIDTH, Statistic.TARGET_SIZE]
# Candidate log scales. The step is smaller than the width of a spectral peak.
_LOG_SCALES = np.arange(np.log(1 / 3), np.log(MAX_SCALE), 0.002)
_WINDOW_SIZE = 512  # Edge length, in pixels, of the central window for the grid spectrum.
_MAX_LINE_COUNT = 128  # Maximum number of rows, and of columns, averaged in the grid spectrum.
_FFT_SIZE = 4 * _WINDOW_SIZE  # Zero padding samples the spectral peaks more finely.
_LOG_SCALE_TOLERANCE = 0.04  # A smaller error does not change the predicted classes.
_COARSE_LOG_SCALE_ERROR = 0.12  # Typical error of `_estimate_coarse_log_scales`.
_COARSE_SEARCH_STEPS = 3  # Iterations of `_estimate_coarse_log_scales`.
_MIN_PROBABILITY = 0.9  # An estimate with a lower posterior probability is uncertain.
# In units of `ImageProfile.tolerances`. About 1 in 1,000 unaltered chips exceeds it.
_ENLARGEMENT_SCREENING_THRESHOLD = 0.65
# Maps a frequency, in cycles per original JPEG block, to the weight of a peak at that frequency:
# the pixel grid, the block grid and the second harmonic of each. The weights are the rounded
# coefficients of a logistic regression on resized training chips.
_HARMONIC_WEIGHTS = {JPEG_BLOCK_SIZE: 1, 1: 1, 2: 0.5, 2 * JPEG_BLOCK_SIZE: 0.25}
_MIN_PEAK_SEPARATION = 1 / 128  # In cycles per pixel. Closer harmonics form a single peak.
_NOISE_FLOOR = 2  # In multiples of the spectrum's median.


def _is_downscaled(deviations: np.ndarray) -> np.ndarray:
    """Return whether each image has the small target and smooth speckle of a downscaled image.

    Neither suffices alone: the object may simply be small, and JPEG compression also smooths the
    clutter, although only in images with a high dynamic range.
    """
    return np.asarray(
        (deviations[..., Statistic.TARGET_SIZE] < -1)
        & (deviations[..., Statistic.SPECKLE_CONTRAST] < -1)
        & (deviations[..., Statistic.DYNAMIC_RANGE] < 0)
    )


def has_atypical_size(
    statistics: np.ndarray, profile: ImageProfile, threshold: float = 1
) -> np.ndarray:
    """Return whether each image is downscaled or enlarged relative to the training chips.

    Args:
        statistics: Result of `measure_planes`, of shape (..., 6).
        profile: Statistics of the training chips.
        threshold: Deviation that counts as an enlargement, in units of `profile.tolerances`.
    """
    deviations = profile.compute_deviations(statistics)
    size_deviations = deviations[..., _SIZE_STATISTICS]
    is_enlarged = (size_deviations.mean(-1) > threshold) & (size_deviations.min(-1) > threshold / 2)
    return np.asarray(_is_downscaled(deviations) | is_enlarged)


def may_be_resized(statistics: np.ndarray, profile: ImageProfile) -> np.ndarray:
    """Return whether `statistics` (..., 6) show enough evidence of resizing to estimate a scale."""
    has_grid_peak = statistics[..., Statistic.GRID_PEAK] > profile.max_grid_peak
    is_atypical = has_atypical_size(statistics, profile, _ENLARGEMENT_SCREENING_THRESHOLD)
    return np.asarray(has_grid_peak | is_atypical)


@cache
def _build_harmonics() -> tuple[np.ndarray, np.ndarray]:
    """Return the spectrum indices and weights of each scale's peaks, both (scales, peaks)."""
    cycles = np.array(list(_HARMONIC_WEIGHTS)) / (JPEG_BLOCK_SIZE * np.exp(_LOG_SCALES)[:, None])
    aliased_frequencies = np.abs(cycles - cycles.round())
    distances = np.abs(aliased_frequencies[:, :, None] - aliased_frequencies[:, None])
    # A harmonic that coincides with an earlier one gets a weight of 0, so the peak counts once.
    is_duplicate = np.tril(distances < _MIN_PEAK_SEPARATION, -1).any(2)
    weights = np.where(is_duplicate, 0, list(_HARMONIC_WEIGHTS.values()))
    return (aliased_frequencies * _FFT_SIZE).round().astype(int), weights


def _estimate_coarse_log_scales(planes: Sequence[np.ndarray], profile: ImageProfile) -> np.ndarray:
    """Search for the log scales at which speckle width and target size match `profile`."""
    edge_lengths = np.array([min(plane.shape) for plane in planes])
    max_log_scales = np.minimum(np.log(edge_lengths / MIN_EDGE_LENGTH), _LOG_SCALES[-1])
    window_size = TARGET_WINDOW_SIZE * MAX_SCALE
    windows = [plane[compute_crop_slices(plane.shape, window_size)[0]] for plane in planes]
    log_scales = np.zeros(len(planes))
    for _ in range(_COARSE_SEARCH_STEPS):
        resized = [
            downscale_planes(window[None], factor, smooth=True)[0]
            for window, factor in zip(windows, np.exp(log_scales), strict=True)
        ]
        log_ratios = measure_planes(resized) - profile.medians
        target_log_ratios = log_ratios[:, Statistic.TARGET_SIZE]
        is_downscaled = log_scales + target_log_ratios < -_COARSE_LOG_SCALE_ERROR
        # Downscaling filters leave the speckle width almost unchanged, so it is then ignored.
        steps = np.where(is_downscaled, target_log_ratios, log_ratios[:, _SIZE_STATISTICS].mean(1))
        log_scales = np.clip(log_scales + steps, _LOG_SCALES[0], max_log_scales)
    return log_scales


def estimate_scales(
    planes: Sequence[np.ndarray], profile: ImageProfile
) -> tuple[np.ndarray, np.ndarray]:
    """Estimate the factor by which each plane (H, W) was resized relative to the training chips.

    The peaks of the grid spectrum determine the scale precisely but ambiguously. A coarse estimate
    from the speckle width and the target size serves as a prior that selects among the peaks.

    Returns:
        The scales, and whether each is uncertain because another scale also fits.
    """
    peak_indices, peak_weights = _build_harmonics()
    coarse_log_scales = _estimate_coarse_log_scales(planes, profile)[:, None]
    # The scores are unnormalised log posteriors, initialised with a Gaussian log prior.
    scores = -(((_LOG_SCALES - coarse_log_scales) / _COARSE_LOG_SCALE_ERROR) ** 2) / 2
    # No single finite-difference order detects every interpolation kernel, so three are combined.
    for order in (1, 2, 3):
        compute_spectrum = partial(
            compute_grid_spectrum, order=order, max_line_count=_MAX_LINE_COUNT, fft_size=_FFT_SIZE
        )
        spectra = measure_windows(compute_spectrum, planes, _WINDOW_SIZE)
        log_spectra = np.log(np.maximum(spectra / _NOISE_FLOOR, 1))
        scores += (log_spectra[:, peak_indices] * peak_weights).sum(2)

    log_scales = _LOG_SCALES[scores.argmax(1)]
    likelihoods = np.exp(scores - scores.max(1, keepdims=True))
    is_within_tolerance = np.abs(_LOG_SCALES - log_scales[:, None]) < _LOG_SCALE_TOLERANCE
    probabilities = likelihoods.sum(1, where=is_within_tolerance) / likelihoods.sum(1)
    scales = np.where(np.abs(log_scales) < _LOG_SCALE_TOLERANCE, 1, np.exp(log_scales))
    return scales, probabilities < _MIN_PROBABILITY
