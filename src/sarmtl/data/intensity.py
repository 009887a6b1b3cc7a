"""Convert intensity scales to magnitudes, and detect undeclared power data by its speckle."""

from typing import Any

import numpy as np

from sarmtl.data import speckle

SINGLE_LOOK_SPREAD = 0.36  # `speckle.measure_spread` of MSTAR magnitudes.

_SPECKLE_LAG = 3  # Pixels. Above the correlation length of speckle, below that of most texture.


def convert_to_magnitudes(
    values: Any, intensity_scale: str, decibel_range: float | None = None, peak: Any = 1
) -> Any:
    """Convert `values` from `intensity_scale` to linear magnitudes.

    Args:
        values: An array or a tensor. Negative powers, which noise subtraction leaves, become 0.
        intensity_scale: `magnitude`, `power`, `square_root` or `decibels`.
        decibel_range: The dynamic range in dB that the grey levels 0 to `peak` represent. None
            means that `values` are in dB, not grey levels.
        peak: The brightest value of that rendering, which must be positive.
    """
    if intensity_scale == "magnitude":
        return values
    if isinstance(values, np.ndarray):
        values = values.astype(np.float32, copy=False)
    if intensity_scale == "power":
        return values.clip(0) ** 0.5
    if intensity_scale == "square_root":
        return values**2
    if decibel_range:
        values = (values / peak - 1) * float(decibel_range)
    return 10 ** (values / 20)


def resembles_power(plane: np.ndarray, reference_spread: float = SINGLE_LOOK_SPREAD) -> bool:
    """Return whether the speckle of `plane` (H, W) fits the reference better after a square root.

    Args:
        plane: Values that are assumed to be magnitudes. Pixels of 0 are ignored.
        reference_spread: The `speckle.measure_spread` of true magnitudes. The default is the
            single-look value, which is the maximum for magnitudes.
    """
    if plane.dtype == np.uint8:  # 8 bits cannot hold the dynamic range of power.
        return False
    first, second = speckle.list_pixel_pairs(plane, _SPECKLE_LAG)
    is_positive = (first > 0) & (second > 0)
    if not is_positive.any():
        return False
    ratios = first[is_positive] / second[is_positive]
    root_ratios = np.sqrt(ratios)
    spread = np.mean(abs(ratios - 1) / (ratios + 1))
    root_spread = np.mean(abs(root_ratios - 1) / (root_ratios + 1))
    # The reference is closer to `root_spread` on a log scale if it is below the geometric mean.
    return bool(spread * root_spread > reference_spread**2)
