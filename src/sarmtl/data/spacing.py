"""Pixel spacing: read it from metadata, and compare it with that of a model's training chips."""

from collections.abc import Sequence

import numpy as np

from sarmtl.io.georeference import PixelSpacing
from sarmtl.io.raster import RasterMetadata
from sarmtl.settings import PixelSettings

MAX_SCALE = 8
_TOLERANCE = 0.05  # Spacings with at most this relative difference count as equal.


def get_pixel_spacing(
    metadata: RasterMetadata, shape: tuple[int, ...], settings: PixelSettings
) -> PixelSpacing | None:
    """Return the spacing from a file's header, its georeference or the settings, in that order."""
    if settings.use_metadata and metadata.pixel_spacing:
        return metadata.pixel_spacing
    if settings.use_metadata and metadata.georeference and metadata.georeference.is_precise:
        return metadata.georeference.measure_pixel_spacing(shape)
    if settings.pixel_spacing:
        return settings.pixel_spacing[0], settings.pixel_spacing[-1]
    return None


def find_common_spacing(spacings: Sequence[PixelSpacing | None]) -> PixelSpacing | None:
    """Return the median of `spacings`, if all are known and equal within the tolerance."""
    if None in spacings:
        return None
    values = np.array(spacings)
    median = np.median(values, 0)
    if not (abs(values / median - 1) <= _TOLERANCE).all():
        return None
    row_spacing, column_spacing = median
    return float(row_spacing), float(column_spacing)


def compute_scales(
    spacing: PixelSpacing | None, target: PixelSpacing | None
) -> tuple[float, float]:
    """Return the number of image rows and columns that one pixel at the `target` spacing spans.

    Both are 1 if either spacing is unknown, or if the two are equal within the tolerance.

    Raises:
        ValueError: If the spacings differ by a factor of more than `MAX_SCALE`.
    """
    if spacing is None or target is None:
        return 1, 1
    ratios = np.divide(spacing, target)
    if not ((ratios >= 1 / MAX_SCALE) & (ratios <= MAX_SCALE)).all():
        raise ValueError(
            f"has pixels of {spacing[0]:.3g}×{spacing[1]:.3g} m, but the model was trained at "
            f"{target[0]:.3g}×{target[1]:.3g} m, and resampling is limited to a factor of "
            f"{MAX_SCALE}; train a model at this spacing, or ignore it with scale=1 "
            "(in a command, --scale 1)"
        )
    if (abs(ratios - 1) <= _TOLERANCE).all():
        return 1, 1
    row_ratio, column_ratio = ratios
    return float(1 / row_ratio), float(1 / column_ratio)
