"""Convert a raster's samples to channels, for training, evaluation and prediction alike."""

from typing import NamedTuple

import numpy as np

from sarmtl.data.channels import arrange_channels, compute_mean_magnitude
from sarmtl.data.encoding import PixelEncoding, infer_encoding
from sarmtl.data.intensity import convert_to_magnitudes, resembles_power
from sarmtl.data.validity import (
    fill_with_background,
    mark_invalid_pixels,
    may_have_undeclared_nodata,
)
from sarmtl.io.raster import NO_METADATA, Raster, RasterData, RasterMetadata
from sarmtl.settings import PixelSettings

_EIGHT_BIT_MAGNITUDES = PixelEncoding(is_assumed=True)
_MAX_MEDIAN_SAMPLES = 4096  # The median of a larger image is estimated from a subsample.
_MISSING_RANGE_MESSAGE = (
    "holds decibels as grey levels; specify the range from black to the brightest pixel with "
    "data.intensity_scale=decibels data.decibel_range=NUMBER"
)


class ChipImage(NamedTuple):
    """A decoded chip.

    Attributes:
        pixels: The channels, of shape (C, H, W) and dtype uint8 or float32. Invalid pixels are
            replaced with background.
        valid: A boolean mask of shape (H, W), or None if every pixel is valid.
        encoding: The encoding of the file's samples.
        metadata: The file's metadata.
        is_offset: True if the intensity scale is unknown and a negative minimum was shifted to 0.
    """

    pixels: np.ndarray
    valid: np.ndarray | None = None
    encoding: PixelEncoding = _EIGHT_BIT_MAGNITUDES
    metadata: RasterMetadata = NO_METADATA
    is_offset: bool = False

    def may_be_power(self) -> bool:
        """Return whether pixels assumed to be magnitudes have the speckle statistics of power."""
        return self.encoding.is_assumed and resembles_power(self.pixels[0])

    def transpose(self) -> "ChipImage":
        """Return the chip with its rows and columns swapped."""
        valid = None if self.valid is None else self.valid.T
        return self._replace(pixels=self.pixels.swapaxes(1, 2), valid=valid)


def replace_invalid_samples(data: RasterData) -> RasterData:
    """Replace invalid pixels with the median of valid pixels, and -inf with the finite minimum.

    Raises:
        ValueError: If no pixel is valid, or a valid pixel is NaN or +inf.
    """
    bands, phases, valid = data
    if valid is not None:
        if not valid.any():
            raise ValueError("has no valid pixel: all are no-data, NaN or transparent")
        samples = bands[:, valid]
        step = samples.shape[1] // _MAX_MEDIAN_SAMPLES + 1
        medians = np.median(samples[:, ::step], 1).astype(bands.dtype)
        bands = np.where(valid, bands, medians[:, None, None])
        phases = None if phases is None else np.where(valid, phases, 0)
    if bands.dtype.kind == "f" and not (is_finite := np.isfinite(bands)).all():
        if np.isnan(bands).any():
            raise ValueError("has NaN pixels; if they mark missing data, set data.nodata=nan")
        min_value = bands.min(where=is_finite, initial=np.inf)
        may_be_logarithmic = min_value < 0 or is_finite.mean() > 0.5
        if np.isposinf(bands).any() or not may_be_logarithmic:
            raise ValueError("has infinite pixels")
        bands = np.maximum(bands, min_value)  # The logarithm of a black pixel is -inf.
    return RasterData(bands, phases, valid)


def _describe_negative_values(bands: np.ndarray) -> str:
    min_value = float(bands.min())
    max_value = float(bands.max())
    prefix = f"has values from {min_value:g} to {max_value:g}, but magnitudes are never negative"
    if not ((bands < 0) & (bands > min_value)).any():
        return f"{prefix}; if the minimum marks missing data, set data.nodata={min_value!r}"
    return (
        f"{prefix}; specify their scale with data.intensity_scale=NAME: decibels, or power with "
        "noise subtracted"
    )


def apply_encoding(
    data: RasterData, encoding: PixelEncoding, settings: PixelSettings, peak: float = 1
) -> np.ndarray:
    """Return the channels (C, H, W) of `data`, as uint8 or float32.

    Args:
        data: The output of `replace_invalid_samples`.
        encoding: The encoding of the samples in `data`.
        settings: Provides the channel format and the `decibel_range` of a decibel rendering.
        peak: The maximum grey level of a decibel rendering.

    Raises:
        ValueError: If a magnitude is negative or too large for float32.
    """
    indices = list(encoding.band_indices)
    bands = data.bands[indices]
    phases = None if data.phases is None else data.phases[indices]
    if encoding.is_rendering and not settings.decibel_range:
        raise ValueError(_MISSING_RANGE_MESSAGE)
    with np.errstate(over="ignore", invalid="ignore"):
        if bands.dtype != np.uint8:
            bands = bands.astype(np.float32, copy=False)
        if encoding.pairing == "magnitude_phase":
            phases = bands[1::2]
            bands = bands[::2]
        elif encoding.pairing == "real_imaginary":
            real = bands[::2].astype(np.float32)
            imaginary = bands[1::2].astype(np.float32)
            bands = np.hypot(real, imaginary)
            phases = np.arctan2(imaginary, real)
        decibel_range = settings.decibel_range if encoding.is_rendering else None
        bands = convert_to_magnitudes(bands, encoding.intensity_scale, decibel_range, peak or 1)
        pixels = arrange_channels(bands, phases, settings.channels)
    if pixels.dtype != np.uint8:
        if not np.isfinite(pixels).all():
            raise ValueError("has NaN or infinite pixels, or values beyond the range of float32")
        if bands.min() < 0:
            raise ValueError(_describe_negative_values(bands))
    return pixels


def convert_plain_stack(stack: np.ndarray, settings: PixelSettings) -> np.ndarray | None:
    """Return what `decode_chip` gives for each chip of `stack` (N, 1, H, W), as one array.

    Returns:
        The chips as uint8 or float32, or None unless all are valid magnitudes as they are.
    """
    if not settings.has_default_encoding() or stack.dtype.kind not in "uif":
        return None
    if stack.dtype == np.uint8:
        return stack
    with np.errstate(over="ignore"):
        magnitudes = stack.astype(np.float32, copy=False)
    is_valid = magnitudes.min() >= 0 and magnitudes.max() < np.inf  # Both are false for NaN.
    return magnitudes if is_valid and not may_have_undeclared_nodata(stack) else None


def decode_chip(raster: Raster, settings: PixelSettings, *, is_lenient: bool = False) -> ChipImage:
    """Read a whole raster as a chip.

    Args:
        raster: The chip's file or array.
        settings: The settings that describe its pixels.
        is_lenient: True if the caller estimates an unspecified intensity scale later. Negative
            values are then shifted to a minimum of 0, and a decibel rendering is not converted.

    Raises:
        ValueError: If the pixels are unusable or ambiguous. The message names the remedy.
    """
    data = raster.read_chip()
    metadata = raster.metadata
    is_plain_greyscale = (
        data.bands.dtype == np.uint8 and len(data.bands) == 1 and data.valid is None
    )
    if (
        is_plain_greyscale
        and not any(metadata.band_descriptions)
        and settings.has_default_encoding()
    ):
        return ChipImage(data.bands, metadata=metadata)
    data = replace_invalid_samples(mark_invalid_pixels(data, settings))
    encoding = infer_encoding(data, metadata, settings)
    applied_encoding = encoding
    selected_bands = data.bands[list(encoding.band_indices)]
    is_offset = is_lenient and encoding.is_assumed and bool(selected_bands.min() < 0)
    if is_offset:
        data = data._replace(bands=data.bands.astype(np.float32) - selected_bands.min())
    elif is_lenient and encoding.is_rendering and not settings.decibel_range:
        applied_encoding = PixelEncoding(encoding.band_indices)
    pixels = apply_encoding(data, applied_encoding, settings, float(selected_bands.max()))
    if data.valid is not None:
        fill_with_background(pixels, compute_mean_magnitude(pixels, settings.channels), data.valid)
    return ChipImage(pixels, data.valid, encoding, metadata, is_offset)
