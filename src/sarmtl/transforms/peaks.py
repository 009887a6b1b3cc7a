"""Detection of vehicle-sized regions that are brighter than their surroundings."""

import torch
from torch import Tensor
from torch.nn import functional

_CELL_SIZE = 4  # The image is downsampled to square cells with this edge length, in pixels.
# Edge lengths of square windows, in cells.
_TARGET_WINDOW = 5  # The bright part of a target.
_BACKGROUND_WINDOW = 21
_SUPPRESSION_WINDOW = 9  # Non-maximum suppression.
_MIN_CONTRAST_RATIO = 1.25  # Mean of the target window over the mean of the background window.
_CENTROID_THRESHOLD = 0.2  # On a scale from the background level (0) to the peak (1).


def _stack_shifts(maps: Tensor, length: int, axis: int, fill_value: float) -> Tensor:
    """Return a view of `maps` (..., H, W) at `length` centred shifts along `axis` (-2 or -1)."""
    margin = length // 2
    padding = (margin, margin) if axis == -1 else (0, 0, margin, margin)
    shifts = functional.pad(maps, padding, value=fill_value).unfold(axis, maps.shape[axis], 1)
    return shifts.movedim(axis - 1, 0).movedim(-1, axis)


def _apply_mean_filter(maps: Tensor, window_size: int) -> Tensor:
    """Average over a square window. Reducing shifted views is several times faster than pooling."""
    for axis in -2, -1:
        ones = torch.ones(maps.shape[axis], 1)
        counts = _stack_shifts(ones, window_size, -2, 0).sum(0)
        if axis == -1:
            counts = counts.T
        maps = _stack_shifts(maps, window_size, axis, 0).sum(0) / counts
    return maps


def _apply_max_filter(maps: Tensor, window_size: int) -> Tensor:
    for axis in -2, -1:
        maps = _stack_shifts(maps, window_size, axis, -torch.inf).amax(0)
    return maps


def _average_cells(plane: Tensor) -> Tensor:
    """Downsample `plane` (H, W) to cell means (1, 1, rows, columns)."""
    return functional.avg_pool2d(plane[None, None].float(), _CELL_SIZE, ceil_mode=True)


def _compute_centroids(peak_cells: Tensor, cell_means: Tensor, background: Tensor) -> Tensor:
    """Return the centroid (N, 2), in pixels, of the bright cells around each of `peak_cells`."""
    rows, columns = peak_cells.unbind(1)
    radius = _TARGET_WINDOW + 1
    cell_offsets = torch.arange(-radius, radius + 1)
    # The square root prevents a single strong scatterer from dominating the centroid.
    padded = functional.pad(cell_means.sqrt(), (radius,) * 4)
    patch_rows = rows[:, None, None] + radius + cell_offsets[:, None]
    patch_columns = columns[:, None, None] + radius + cell_offsets
    patches = padded[patch_rows, patch_columns]

    background_levels = background[rows, columns].sqrt()[:, None, None]
    thresholds = background_levels.lerp(patches.amax((1, 2), keepdim=True), _CENTROID_THRESHOLD)
    weights = (patches - thresholds).clamp(min=1e-20)
    moments = torch.stack(
        [weights.sum(2) @ cell_offsets.float(), weights.sum(1) @ cell_offsets.float()], 1
    )
    offsets = moments / weights.sum((1, 2))[:, None]
    return (peak_cells + offsets + 0.5) * _CELL_SIZE - 0.5


def find_peaks(plane: Tensor, valid: Tensor | None = None) -> Tensor:
    """Find the peaks of local contrast in an image.

    Args:
        plane: Magnitudes (H, W).
        valid: Boolean mask (H, W). Only valid pixels are averaged or can contain a peak.

    Returns:
        Row and column of the centroid of each peak, (N, 2), in order of decreasing contrast.
    """
    if valid is None:
        cell_means = _average_cells(plane)
    else:  # Replace each invalid pixel with the mean of the valid pixels around it.
        cell_means = _average_cells(plane * valid)
        valid_fractions = _average_cells(valid)
        local_sums = _apply_mean_filter(cell_means, _BACKGROUND_WINDOW)
        local_weights = _apply_mean_filter(valid_fractions, _BACKGROUND_WINDOW).clamp(min=1e-9)
        cell_means += (1 - valid_fractions) * local_sums / local_weights

    foreground = _apply_mean_filter(cell_means, _TARGET_WINDOW)
    background = _apply_mean_filter(cell_means, _BACKGROUND_WINDOW)
    contrast = _apply_mean_filter(foreground, 3) - background
    is_local_maximum = contrast == _apply_max_filter(contrast, _SUPPRESSION_WINDOW)
    is_peak = is_local_maximum & (foreground > _MIN_CONTRAST_RATIO * background)
    if valid is not None:
        is_peak = is_peak & (valid_fractions > 0)

    peak_cells = is_peak[0, 0].nonzero()
    peak_contrasts = contrast[0, 0, peak_cells[:, 0], peak_cells[:, 1]]
    peak_cells = peak_cells[peak_contrasts.argsort(descending=True, stable=True)]
    return _compute_centroids(peak_cells, cell_means[0, 0], background[0, 0])
