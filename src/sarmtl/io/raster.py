"""Define the format-independent interface for reading chips and scenes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, override

import numpy as np

from sarmtl.io.georeference import Georeference, PixelSpacing

MAX_BANDS = 32
MAX_CHIP_PIXELS = 4096 * 4096
MAX_CHIP_SAMPLES = 4 * MAX_CHIP_PIXELS  # The limit applies to the sum over all bands.
MAX_EDGE_LENGTH = 100_000  # In pixels.

_MIN_IMAGE_EDGE_LENGTH = 8  # An array needs two axes of this length to count as an image.
_LUMINANCE_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)


class RasterData(NamedTuple):
    """The samples of one window of a raster.

    Attributes:
        bands: (B, H, W). The magnitudes of complex samples, and otherwise the stored values.
        phases: (B, H, W) in radians, if the samples are complex.
        valid: (H, W), false at no-data and transparent pixels; None if the file marks none.
    """

    bands: np.ndarray
    phases: np.ndarray | None = None
    valid: np.ndarray | None = None

    @classmethod
    def from_samples(cls, samples: np.ndarray, valid: np.ndarray | None = None) -> "RasterData":
        """Wrap real or complex `samples` (B, H, W)."""
        if samples.dtype.kind == "c":
            return cls(np.abs(samples), np.angle(samples), valid)
        return cls(samples, None, valid)

    def map_arrays(self, function: Callable[[np.ndarray], np.ndarray]) -> "RasterData":
        """Apply `function` to each array that is present."""
        return RasterData._make(None if array is None else function(array) for array in self)


@dataclass(frozen=True)
class RasterMetadata:
    """The metadata that a file stores about its pixels.

    Attributes:
        band_descriptions: The name and unit of each band, or empty if the format has none.
        pixel_spacing: The metres between rows and between columns, if a header states them.
        georeference: The mapping from pixels to map coordinates.
        is_colour: True if the bands are, or were reduced from, display colours.
    """

    band_descriptions: tuple[str, ...] = ()
    pixel_spacing: PixelSpacing | None = None
    georeference: Georeference | None = None
    is_colour: bool = False


NO_METADATA = RasterMetadata()


class Raster(ABC):
    """An image with one or more bands, which is decoded one window at a time.

    Attributes:
        shape: The number of rows and columns.
        band_count: The number of bands, without alpha.
        metadata: The file's metadata.
    """

    def __init__(
        self, shape: tuple[int, ...], band_count: int, metadata: RasterMetadata = NO_METADATA
    ) -> None:
        """Validate and store the attributes.

        Raises:
            ValueError: If `shape` or `band_count` exceeds its limit.
        """
        if min(shape) < 1 or max(shape) > MAX_EDGE_LENGTH:
            raise ValueError(
                f"has {shape[0]:,}×{shape[1]:,} pixels, but the limit is 1 to "
                f"{MAX_EDGE_LENGTH:,} along each axis"
            )
        if band_count > MAX_BANDS:
            raise ValueError(f"has {band_count} bands, but the limit is {MAX_BANDS}")
        self.shape = shape
        self.band_count = band_count
        self.metadata = metadata

    @abstractmethod
    def read_window(self, rows: slice, columns: slice) -> RasterData:
        """Decode a window. Both slices have explicit bounds that lie within the raster."""

    def read_chip(self) -> RasterData:
        """Decode the whole raster, or raise ValueError if it is too large for a chip."""
        rows, columns = self.shape
        if rows * columns > MAX_CHIP_PIXELS or rows * columns * self.band_count > MAX_CHIP_SAMPLES:
            raise ValueError(
                f"has {rows:,}×{columns:,}×{self.band_count} samples, but a chip's limit is "
                f"{MAX_CHIP_PIXELS:,} pixels and {MAX_CHIP_SAMPLES:,} samples; `sarmtl detect` "
                "reads larger scenes"
            )
        return self.read_window(slice(0, rows), slice(0, columns))


class DecodedRaster(Raster):
    """A raster whose samples are already in memory."""

    def __init__(self, data: RasterData, metadata: RasterMetadata = NO_METADATA) -> None:
        """Wrap the samples in `data`."""
        super().__init__(data.bands.shape[1:], len(data.bands), metadata)
        self._data = data

    @override
    def read_window(self, rows: slice, columns: slice) -> RasterData:
        return self._data.map_arrays(lambda array: array[..., rows, columns])


class ArrayRaster(Raster):
    """A real or complex array of two or three axes, not counting axes of length 1.

    With three axes, the band axis is the first or the last, whichever is shorter.
    """

    def __init__(
        self, array: Any, metadata: RasterMetadata = NO_METADATA, nodata: float | None = None
    ) -> None:
        """Determine the band and pixel axes of `array`.

        Args:
            array: An object with a `shape` and a `dtype` that supports NumPy slicing.
            metadata: The file's metadata.
            nodata: The value that marks invalid pixels.

        Raises:
            ValueError: If `array` is not numeric, or does not have two or three such axes.
        """
        shape = array.shape
        axes = [axis for axis, length in enumerate(shape) if length != 1 or len(shape) == 2]
        # The dtype kinds are boolean, unsigned integer, signed integer, float and complex.
        if len(axes) not in (2, 3) or array.dtype.kind not in "buifc":
            raise ValueError(f"is not one image (shape {shape}, type {array.dtype})")
        self._has_bands_last = len(axes) == 3 and shape[axes[2]] < shape[axes[0]]
        self._pixel_axes = axes[:2] if self._has_bands_last else axes[-2:]
        self._array = array
        self._axes = axes
        self._nodata = nodata
        band_count = 1 if len(axes) == 2 else min(shape[axes[0]], shape[axes[2]])
        super().__init__(tuple(shape[axis] for axis in self._pixel_axes), band_count, metadata)

    @override
    def read_window(self, rows: slice, columns: slice) -> RasterData:
        index = [slice(None) if axis in self._axes else 0 for axis in range(len(self._array.shape))]
        index[self._pixel_axes[0]], index[self._pixel_axes[1]] = rows, columns
        samples = np.asarray(self._array[tuple(index)])
        if samples.ndim == 2:
            samples = samples[None]
        elif self._has_bands_last:
            samples = np.moveaxis(samples, 2, 0)
        valid = None if self._nodata is None else ~match_nodata(samples, self._nodata)
        return RasterData.from_samples(samples, valid)


class BandStack(Raster):
    """The bands of several rasters of one size, such as the pages of a TIFF file."""

    def __init__(self, rasters: Sequence[Raster]) -> None:
        """Stack the bands of `rasters`, or raise ValueError if their shapes differ."""
        if len({raster.shape for raster in rasters}) > 1:
            raise ValueError(
                "has pages of different sizes; save the required page as a separate file"
            )
        descriptions: list[str] = []
        for raster in rasters:
            descriptions += raster.metadata.band_descriptions or [""] * raster.band_count
        metadata = replace(rasters[0].metadata, band_descriptions=tuple(descriptions))
        super().__init__(rasters[0].shape, len(descriptions), metadata)
        self._rasters = rasters

    @override
    def read_window(self, rows: slice, columns: slice) -> RasterData:
        windows = [raster.read_window(rows, columns) for raster in self._rasters]
        phases = [window.phases for window in windows if window.phases is not None]
        return RasterData(
            np.concatenate([window.bands for window in windows]),
            np.concatenate(phases) if len(phases) == len(windows) else None,
            intersect_masks(*(window.valid for window in windows)),
        )


class CroppedRaster(Raster):
    """A rectangular window of another raster."""

    def __init__(self, raster: Raster, rows: range, columns: range) -> None:
        """Select `rows` and `columns` of `raster`, and shift its georeference to match."""
        metadata = raster.metadata
        if metadata.georeference:
            georeference = metadata.georeference.shift_origin(rows.start, columns.start)
            metadata = replace(metadata, georeference=georeference)
        super().__init__((len(rows), len(columns)), raster.band_count, metadata)
        self._raster = raster
        self._rows = rows
        self._columns = columns

    @override
    def read_window(self, rows: slice, columns: slice) -> RasterData:
        spans = self._rows[rows], self._columns[columns]
        return self._raster.read_window(*(slice(span.start, span.stop) for span in spans))


class OrientedRaster(Raster):
    """Another raster, flipped and transposed as an image viewer displays it."""

    def __init__(self, raster: Raster, orientation: int) -> None:
        """Apply the EXIF or TIFF `orientation` (1 to 8) to `raster`."""
        self._raster = raster
        self._is_transposed = orientation in (5, 6, 7, 8)
        self._steps = (
            -1 if orientation in (3, 4, 7, 8) else 1,
            -1 if orientation in (2, 3, 6, 7) else 1,
        )
        shape = raster.shape[::-1] if self._is_transposed else raster.shape
        super().__init__(shape, raster.band_count, raster.metadata)

    @override
    def read_window(self, rows: slice, columns: slice) -> RasterData:
        window = [
            span if step == 1 else slice(length - span.stop, length - span.start)
            for span, step, length in zip((rows, columns), self._steps, self.shape, strict=True)
        ]
        if self._is_transposed:
            data = self._raster.read_window(*window[::-1]).map_arrays(lambda array: array.mT)
        else:
            data = self._raster.read_window(*window)
        return data.map_arrays(lambda array: array[..., :: self._steps[0], :: self._steps[1]])


def convert_to_raster(source: np.ndarray | Raster) -> Raster:
    """Return `source` as a raster."""
    return source if isinstance(source, Raster) else ArrayRaster(np.asarray(source))


def is_image_shape(shape: tuple[int, ...]) -> bool:
    """Return whether an array of this shape can hold images, unlike a vector or a narrow table."""
    return sum(length >= _MIN_IMAGE_EDGE_LENGTH for length in shape) >= 2


def match_nodata(bands: np.ndarray, nodata: float) -> np.ndarray:
    """Return, for each pixel of `bands` (B, H, W), whether it holds the value `nodata`.

    A match in any band suffices, except that `nodata=0` must match in all bands, because 0 is also
    a valid sample value.
    """
    with np.errstate(over="ignore"):
        matches = np.isnan(bands) if np.isnan(nodata) else bands == float(nodata)
    return np.asarray(matches.all(0) if nodata == 0 else matches.any(0))


def intersect_masks(*masks: np.ndarray | None) -> np.ndarray | None:
    """Return the logical AND of the masks that are not None, or None if there are none."""
    present = [mask for mask in masks if mask is not None]
    return np.logical_and.reduce(present) if present else None


def convert_to_luminance(colours: np.ndarray) -> np.ndarray:
    """Convert RGB `colours` (3, H, W) to (1, H, W) of the same type. Grey input is unchanged."""
    if (colours == colours[0]).all():
        return colours[:1]
    luminance = np.tensordot(_LUMINANCE_WEIGHTS, colours, 1)[None]
    return np.asarray(luminance.round().astype(colours.dtype))
