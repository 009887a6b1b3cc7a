"""Network-independent image statistics: target contrast, target extent and shadow orientation.

Images are magnitudes of shape (N, 1, H, W), at any gain. A `cells` argument is the result of
`average_cells`.
"""

import math
from functools import cache, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

CELL_SIZE = 4  # Edge length, in pixels, of the cells over which speckle is averaged.
_TARGET_RADIUS = 12  # Target echoes lie within this many pixels of the centre.
_CLUTTER_RADIUS = 28  # Only clutter lies beyond this many pixels from the centre.
_CLUTTER_OUTLIER_FRACTION = 0.03  # Fraction of clutter cells that may be brighter than the target.
_ECHO_THRESHOLD = 1.5  # A cell is a target echo if it exceeds the image mean by this factor.
_EPSILON = 1e-20


def average_cells(images: Tensor) -> Tensor:
    """Average-pool `images` over cells of `CELL_SIZE`×`CELL_SIZE` pixels."""
    # On a CPU, these sums are three times as fast as `avg_pool2d` for one channel.
    height, width = (length - length % CELL_SIZE for length in images.shape[-2:])
    row_sums = torch.unflatten(images[..., :height, :width], -2, (-1, CELL_SIZE)).sum(-2)
    columns = torch.unflatten(row_sums, -1, (-1, CELL_SIZE)).unbind(-1)
    return reduce(torch.add, columns) / CELL_SIZE**2


@cache
def _compute_region_limits(grid_size: int) -> tuple[float, float, int]:
    """Return the squared radii that bound the target and clutter regions, and the clutter's area.

    Both radii scale with the crop if it is smaller than 64 or larger than 96 pixels. Each region
    has at least one cell.
    """
    squared_radii = _compute_squared_radii(np.arange(grid_size))
    crop_size = (grid_size + 1) * CELL_SIZE  # The 2×2 smoothing removed one row and column.
    scale = min(crop_size / 64, max(crop_size / 96, 1))
    target_limit = max((_TARGET_RADIUS * scale) ** 2, squared_radii.min())
    clutter_limit = min((_CLUTTER_RADIUS * scale) ** 2, squared_radii.max())
    return float(target_limit), float(clutter_limit), int((squared_radii >= clutter_limit).sum())


def _compute_squared_radii(indices: Any) -> Any:
    """Return the squared distance in pixels of each cell of a square grid from its centre.

    Args:
        indices: The row indices of the grid, as an array or a tensor. The result has its type.
    """
    squares = ((indices - (len(indices) - 1) / 2) * CELL_SIZE) ** 2
    return (squares[:, None] + squares).flatten()


def measure_target_contrast(cells: Tensor) -> Tensor:
    """Return the ratio of the central peak to the surrounding clutter level, (N,).

    The images must be square. A constant image has a contrast of 0.
    """
    row_sums = cells[..., 1:, :] + cells[..., :-1, :]
    smoothed = (row_sums[..., 1:] + row_sums[..., :-1]) / 4  # The mean of 2×2 cells.
    values = smoothed.flatten(1)
    grid_size = int(smoothed.shape[-1])
    target_limit, clutter_limit, clutter_cell_count = _compute_region_limits(grid_size)
    squared_radii = _compute_squared_radii(torch.arange(grid_size, device=cells.device))
    peak = values.where(squared_radii <= target_limit, 0).amax(1)
    outlier_count = math.ceil(clutter_cell_count * _CLUTTER_OUTLIER_FRACTION)
    clutter = values.where(squared_radii >= clutter_limit, 0)
    clutter_level = clutter.topk(outlier_count).values.amin(1)
    is_constant = values.amin(1) == values.amax(1)
    # The term `peak / 100` limits the contrast to 100 if the clutter is black.
    return torch.where(is_constant, 0, peak / (clutter_level + peak / 100 + _EPSILON))


def measure_target_extent(cells: Tensor) -> Tensor:
    """Count the cells that target echoes cover, (N,).

    The count varies little between classes and between renderings.
    """
    is_echo = cells > _ECHO_THRESHOLD * cells.mean((2, 3), keepdim=True)
    return is_echo.float().sum((1, 2, 3))


def clip_target_echoes(cells: Tensor) -> Tensor:
    """Clip `cells` at their mean to keep only clutter and shadow, then normalise to zero mean."""
    mean_level = cells.mean((2, 3), keepdim=True) + _EPSILON
    capped = (cells / mean_level).clamp(max=1).sqrt()
    return capped - capped.mean((2, 3), keepdim=True)


def fit_orientation_templates(cells: Tensor) -> Tensor:
    """Return one flattened template for each quarter turn, (4, cell count).

    A template is the rotated mean image minus the average over all four rotations.
    """
    mean_image = clip_target_echoes(cells).mean(0)[0]
    rotations = torch.stack([mean_image.rot90(-turns) for turns in range(4)])
    return (rotations - rotations.mean(0)).flatten(1)


def compute_orientation_margin(cells: Tensor, templates: Tensor) -> Tensor:
    """Return each image's cosine similarity to the first template minus the best other, (N,)."""
    descriptors = functional.normalize(clip_target_echoes(cells).flatten(1))
    scores = descriptors @ functional.normalize(templates).T
    return scores[:, 0] - scores[:, 1:].amax(1)
