"""Locate the target and its shadow in magnitude images."""

from collections.abc import Sequence
from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sarmtl.data.cropping import stack_centre_crops
from sarmtl.ood import image_statistics
from sarmtl.ood.speckle_statistics import TARGET_WINDOW_SIZE, measure_windows, normalise_by_peak
from sarmtl.transforms.peaks import find_peaks

MIN_TARGET_CONTRAST = 3.4  # Exceeded by 98% of MSTAR targets and 3% of MSTAR clutter peaks.

# Geometry of the shadow filters, in cells of 4 pixels.
_SHADOW_DISTANCES = (0, 1, 2, 3)  # From the image centre.
_SHADOW_LENGTHS = (3, 5, 8)
_SHADOW_WIDTHS = (4, 6)
_SHADOW_LATERAL_OFFSETS = (-1, 0, 1)
# Width of the strips of negative weights left and right of the shadow region. They sum to minus
# half of the positive weights, which cancels half of any uneven illumination.
_FLANK_WIDTH = 3


class TargetLayout(NamedTuple):
    """Target and shadow measurements for N images.

    Attributes:
        contrasts: Ratio of the central brightness to that of the surrounding clutter, (N,).
        offsets: Distance from the image centre to the centroid of the echoes, in pixels, (N,).
        shadow_scores: Filter responses for a shadow pointing up, right, down and left, (N, 4).
    """

    contrasts: np.ndarray
    offsets: np.ndarray
    shadow_scores: np.ndarray


@cache
def _build_shadow_filters() -> Tensor:
    """Return unit-norm filters (4, count, cells²) for shadows that point up, right, down, left."""
    size = TARGET_WINDOW_SIZE // image_statistics.CELL_SIZE
    kernels = []
    for distance, length, width, offset in product(
        _SHADOW_DISTANCES, _SHADOW_LENGTHS, _SHADOW_WIDTHS, _SHADOW_LATERAL_OFFSETS
    ):
        rows = slice(size // 2 - distance - length, size // 2 - distance)
        left = (size - width) // 2 + offset
        right = left + width
        kernel = torch.zeros(size, size)
        kernel[rows, left - _FLANK_WIDTH : right + _FLANK_WIDTH] = -width / (4 * _FLANK_WIDTH)
        kernel[rows, left:right] = 1
        kernels.append(kernel / kernel.norm())
    upward_filters = torch.stack(kernels)
    return torch.stack([upward_filters.rot90(-turns, (1, 2)) for turns in range(4)]).flatten(2)


def _measure_batch_layout(images: Tensor) -> Tensor:
    """Return the contrast, the offset and the four shadow scores of each image, as (N, 6)."""
    cells = image_statistics.average_cells(normalise_by_peak(images)[:, None])
    levels = cells.flatten(1) / (cells.flatten(1).median(1, keepdim=True).values + 1e-6)
    darkness = (1 - levels).clamp(min=0)
    darkness = darkness - darkness.mean(1, keepdim=True)
    responses = torch.einsum("nc,dfc->ndf", darkness, _build_shadow_filters().to(images.device))

    # `levels` has a median of 1, so the threshold is the geometric mean of median and maximum.
    echo_mask = (levels > levels.amax(1, keepdim=True).sqrt()).view_as(cells[:, 0]).float()
    cell_centres = torch.arange(cells.shape[-1], device=images.device) + 0.5
    coordinates = cell_centres * image_statistics.CELL_SIZE - TARGET_WINDOW_SIZE / 2
    row_moments = echo_mask.sum(2) @ coordinates
    column_moments = echo_mask.sum(1) @ coordinates
    offsets = row_moments.hypot(column_moments) / echo_mask.sum((1, 2)).clamp(min=1)
    contrasts = image_statistics.measure_target_contrast(cells)
    return torch.column_stack([contrasts, offsets, responses.amax(2)])


def measure_layout(
    planes: np.ndarray | Sequence[np.ndarray], device: torch.device | str = "cpu"
) -> TargetLayout:
    """Measure the target and shadow in the central window of each plane (H, W)."""
    windows = stack_centre_crops(
        planes, TARGET_WINDOW_SIZE, median_stride=image_statistics.CELL_SIZE
    )
    values = measure_windows(_measure_batch_layout, windows, device=device)
    return TargetLayout(contrasts=values[:, 0], offsets=values[:, 1], shadow_scores=values[:, 2:])


def find_targets(plane: np.ndarray, max_count: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Find the strongest peaks whose contrast exceeds `MIN_TARGET_CONTRAST`.

    Args:
        plane: Magnitudes of shape (H, W).
        max_count: Maximum number of peaks to test.

    Returns:
        For each target, its (row, column) offset from the centre of `plane` and the window
        around it, whose edge length is `TARGET_WINDOW_SIZE`.
    """
    peaks = find_peaks(torch.from_numpy(plane.astype(np.float32)))
    positions = peaks[:max_count].numpy().round().astype(int)
    if not len(positions):
        return []
    padded = np.pad(plane, TARGET_WINDOW_SIZE // 2, "symmetric")
    windows = [
        padded[row : row + TARGET_WINDOW_SIZE, column : column + TARGET_WINDOW_SIZE]
        for row, column in positions
    ]
    is_target = measure_layout(windows).contrasts > MIN_TARGET_CONTRAST
    offsets = positions - np.array(plane.shape) // 2
    return [(offsets[index], windows[index]) for index in np.flatnonzero(is_target)]
