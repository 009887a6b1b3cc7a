"""Centre cropping, padding and resampling.

A target's physical size helps to classify it, so images are resized only to undo earlier scaling.
"""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from PIL import Image


@lru_cache
def compute_crop_slices(
    shape: tuple[int, ...], crop_size: int
) -> tuple[tuple[slice, ...], tuple[slice, ...]]:
    """Compute the intersection of an image of `shape` (..., H, W) with a centred square crop.

    Returns:
        The (row, column) slices of the intersection in the image, and those in the crop.
    """
    spans = [((size - crop_size) // 2, min(size, crop_size)) for size in shape[-2:]]
    return (
        tuple(slice(max(start, 0), max(start, 0) + length) for start, length in spans),
        tuple(slice(max(-start, 0), max(-start, 0) + length) for start, length in spans),
    )


def _compute_plane_medians(images: np.ndarray) -> np.ndarray:
    """Return the median of each plane, as (..., 1, 1). Sorting floats is faster than np.median."""
    pixels = images.reshape(*images.shape[:-2], 1, -1)
    ordered = np.sort(pixels.astype(np.result_type(pixels, np.float32)))
    pixel_count = ordered.shape[-1]
    middle = ordered[..., (pixel_count - 1) // 2 : pixel_count // 2 + 1]
    return np.asarray(middle.mean(-1, keepdims=True))


def crop_centre(
    images: np.ndarray, crop_size: int, fill: int | None = None, median_stride: int = 1
) -> np.ndarray:
    """Return the central square of the last two axes. It is a view unless it needs padding.

    Args:
        images: An array of shape (..., H, W).
        crop_size: The edge length of the square, in pixels.
        fill: The padding value. Defaults to each plane's median, which is its clutter level.
        median_stride: The step between the rows, and the columns, that the median is taken over.
    """
    (rows, columns), (crop_rows, crop_columns) = compute_crop_slices(images.shape, crop_size)
    if min(images.shape[-2:]) >= crop_size:
        return images[..., rows, columns]
    crops = np.empty((*images.shape[:-2], crop_size, crop_size), images.dtype)
    sample = images[..., ::median_stride, ::median_stride]
    crops[:] = _compute_plane_medians(sample) if fill is None else fill
    crops[..., crop_rows, crop_columns] = images[..., rows, columns]
    return crops


def stack_centre_crops(
    images: np.ndarray | Sequence[np.ndarray], crop_size: int, median_stride: int = 1
) -> np.ndarray:
    """Apply `crop_centre` to a stack of images, or to a list of images with any sizes."""
    if isinstance(images, np.ndarray):
        return crop_centre(images, crop_size, None, median_stride)
    return np.array([crop_centre(image, crop_size, None, median_stride) for image in images])


def apply_affine_map(
    planes: np.ndarray,
    matrix: np.ndarray,
    shape: tuple[int, ...],
    *,
    smooth: bool,
    fill: float | None = None,
) -> np.ndarray:
    """Resample an image with an affine map, and return it as float32.

    Args:
        planes: The image, of shape (C, H, W).
        matrix: A 3×3 matrix that maps output coordinates (row, column, 1) to input coordinates.
            Pixel corners have integer coordinates.
        shape: The height and width of the output.
        smooth: True for bicubic interpolation, which suits magnitudes, or False for
            nearest-neighbour sampling.
        fill: The value outside the image. Defaults to each plane's median.
    """
    # Pillow expects the top two matrix rows in (x, y) order, which is (column, row).
    coefficients = matrix[::-1][1:, [1, 0, 2]].ravel().tolist()
    output_size = shape[1], shape[0]
    method = Image.Resampling.BICUBIC if smooth else Image.Resampling.NEAREST

    def transform_plane(plane: np.ndarray) -> np.ndarray:
        fill_value = np.median(plane[:: len(plane) // 8 + 1]) if fill is None else fill
        image = Image.fromarray(np.asarray(plane, np.float32))
        transformed = image.transform(
            output_size, Image.Transform.AFFINE, coefficients, method, fillcolor=float(fill_value)
        )
        return np.asarray(transformed)

    output = np.stack([transform_plane(plane) for plane in planes])
    return output.clip(0) if smooth else output


def resize_planes(planes: np.ndarray, shape: tuple[int, ...], *, smooth: bool) -> np.ndarray:
    """Resize `planes` (C, H, W) to the height and width in `shape`, and return them as float32."""
    matrix = np.diag([*np.divide(planes.shape[1:], shape), 1])
    return apply_affine_map(planes, matrix, shape, smooth=smooth)


def downscale_shape(shape: Sequence[int], factors: Sequence[float]) -> tuple[int, ...]:
    """Divide each length in `shape` by its factor, and round it to an integer of at least 1."""
    return tuple(
        max(round(length / factor), 1) for length, factor in zip(shape, factors, strict=True)
    )


def downscale_planes(planes: np.ndarray, factor: float, *, smooth: bool) -> np.ndarray:
    """Downscale the height and width of `planes` (C, H, W) by `factor`."""
    if factor == 1:
        return planes
    return resize_planes(planes, downscale_shape(planes.shape[1:], (factor, factor)), smooth=smooth)
