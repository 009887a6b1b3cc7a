"""Speckle statistics.

The spread is the mean normalised difference between pixels at a given lag. It measures speckle
contrast, which is higher for power than for magnitudes. The grain is the spread of adjacent pixels
divided by that of independent pixels. It decreases when an image is upscaled.
"""

import numpy as np

_INDEPENDENT_LAG = 6  # Pixels. Speckle is independent at this lag, even in an upscaled image.
_MSTAR_GRAIN = 0.72  # `measure_grain` of MSTAR chips at their native resolution.
_GRAIN_EXPONENT = 1.15  # The upscaling factor is about the ratio of grains to this power.


def list_pixel_pairs(
    plane: np.ndarray, lag: int = _INDEPENDENT_LAG
) -> tuple[np.ndarray, np.ndarray]:
    """Return the pixels of `plane` (H, W) that are `lag` rows or columns apart, as two vectors."""
    first = np.concatenate([plane[lag:].ravel(), plane[:, lag:].ravel()], dtype=np.float32)
    second = np.concatenate([plane[:-lag].ravel(), plane[:, :-lag].ravel()], dtype=np.float32)
    return first, second


def measure_spread(plane: np.ndarray, lag: int = _INDEPENDENT_LAG) -> float:
    """Return the mean of |a - b| / (a + b) over the pixel pairs (a, b) that are `lag` apart.

    The result is 0.36 for single-look magnitudes at any gain.
    """
    first, second = list_pixel_pairs(plane, lag)
    return float((np.abs(first - second) / (first + second + 1e-20)).sum() / max(len(first), 1))


def measure_grain(plane: np.ndarray) -> float:
    """Return the relative spread of adjacent pixels: 0 for a smooth image, 1 for white noise."""
    return measure_spread(plane, 1) / (measure_spread(plane) + 1e-9)


def estimate_enlargement(grain: float, reference_grain: float = _MSTAR_GRAIN) -> float:
    """Estimate the upscaling factor that reduces `reference_grain` to `grain`."""
    return float((reference_grain / max(grain, 0.05)) ** _GRAIN_EXPONENT)
