"""Find invalid pixels, and replace them so that they affect no statistic."""

import numpy as np

from sarmtl.io.raster import RasterData, intersect_masks, match_nodata
from sarmtl.settings import PixelSettings

_MIN_ABSOLUTE_NODATA_VALUE = 999  # A constant edge with a smaller value may be ordinary padding.
_MIN_BORDER_RUN = 64  # Pixels. Longer than a vehicle's shadow.
_PATCH_SIZE = 8  # Pixels. Several times the correlation length of speckle.


def _find_undeclared_nodata(bands: np.ndarray) -> float | None:
    """Return a value such as -9999 or 65535 that fills a whole edge, which speckle never does."""
    for edge_index in 0, -1:
        value = bands[0, edge_index, edge_index].item()
        if abs(value) >= _MIN_ABSOLUTE_NODATA_VALUE and min(bands.shape[1:]) > 1:
            edges = bands[:, edge_index], bands[:, :, edge_index]
            if any((edge == value).all() for edge in edges):
                return float(value)
    return None


def may_have_undeclared_nodata(stack: np.ndarray) -> bool:
    """Return whether `_find_undeclared_nodata` finds a value in any of `stack` (N, 1, H, W)."""
    edges = stack[..., 0, :], stack[..., -1, :], stack[..., 0], stack[..., -1]
    return any(
        ((edge == edge[..., :1]) & (abs(edge) >= _MIN_ABSOLUTE_NODATA_VALUE)).all(-1).any()
        for edge in edges
    )


def mark_invalid_pixels(data: RasterData, settings: PixelSettings) -> RasterData:
    """Return `data` with all invalid pixels marked. `valid` is None if all pixels are valid."""
    valid = data.valid if settings.use_metadata else None
    nodata = None if settings.nodata is None else float(settings.nodata)
    if nodata is None and valid is None and data.bands.itemsize > 1:
        nodata = _find_undeclared_nodata(data.bands)
    if nodata is not None:
        valid = intersect_masks(valid, ~match_nodata(data.bands, nodata))
    return data._replace(valid=None if valid is None or valid.all() else valid)


def _find_black_border(bands: np.ndarray) -> np.ndarray | None:
    """Return a mask (H, W) of the long runs of zeros from an edge, or None if no corner is 0."""
    corners = bands[:, [0, 0, -1, -1], [0, -1, 0, -1]]
    if corners.any(0).all():
        return None
    is_black = ~bands.any(0)
    is_border = np.zeros_like(is_black)
    for rotation in range(4):
        is_in_run = np.logical_and.accumulate(np.rot90(is_black, rotation), 1)
        # A run is long if it reaches `_MIN_BORDER_RUN` pixels, or spans a narrower image.
        is_long_run = is_in_run[:, :_MIN_BORDER_RUN][:, -1:]
        np.rot90(is_border, rotation)[:] |= is_in_run & is_long_run
    return np.asarray(is_border)


def mark_invalid_scene_pixels(data: RasterData, settings: PixelSettings) -> RasterData:
    """Mark invalid pixels as for a chip, and also NaN, -inf and a black border."""
    data = mark_invalid_pixels(data, settings)
    valid = data.valid
    is_border = _find_black_border(data.bands)
    if is_border is not None:
        valid = intersect_masks(valid, ~is_border)
    if data.bands.dtype.kind == "f" and not np.isfinite(data.bands).all():
        is_missing = np.isnan(data.bands).any(0) | np.isneginf(data.bands).all(0)
        valid = intersect_masks(valid, ~is_missing)
    return data._replace(valid=None if valid is None or valid.all() else valid)


def _split_patches(array: np.ndarray, size: int) -> np.ndarray:
    """Return the square patches of `array` (..., H, W) as (..., patch count, size, size)."""
    windows = np.lib.stride_tricks.sliding_window_view(array, (size, size), (-2, -1))
    return windows[..., ::size, ::size, :, :].reshape(*array.shape[:-2], -1, size, size)


def fill_with_background(pixels: np.ndarray, brightness: np.ndarray, valid: np.ndarray) -> None:
    """Overwrite the invalid pixels of a chip with patches of its valid background.

    The chip then has the peak, mean and speckle that it would have without invalid pixels.
    Background patches are those in the interquartile range of brightness, which excludes a target
    and its shadow.

    Args:
        pixels: The chip, of shape (C, H, W). It is modified in place.
        brightness: The magnitude of each pixel, of shape (H, W).
        valid: A boolean mask of shape (H, W), with at least one true value.
    """
    # Fall back to single pixels if no patch is entirely valid.
    for size in min(_PATCH_SIZE, *valid.shape), 1:
        indices = np.flatnonzero(_split_patches(valid, size).all((1, 2)))
        if len(indices):
            break
    levels = _split_patches(brightness, size)[indices].mean((1, 2))
    quarter = len(indices) // 4
    indices = indices[levels.argsort(kind="stable")][quarter : len(indices) - quarter]
    grid_shape = (np.array(valid.shape) + size - 1) // size
    patch_grid = np.random.default_rng(0).choice(indices, grid_shape)
    rows, columns = np.nonzero(~valid)
    patches = _split_patches(pixels, size)
    patch_indices = patch_grid[rows // size, columns // size]
    pixels[:, rows, columns] = patches[:, patch_indices, rows % size, columns % size]
