"""Scenes: rasters of any size, which are read in tiles."""

import math
from collections.abc import Callable, Iterator
from itertools import product
from typing import NamedTuple

import numpy as np

from sarmtl.data.channels import compute_mean_magnitude
from sarmtl.data.conversion import apply_encoding, replace_invalid_samples
from sarmtl.data.cropping import resize_planes
from sarmtl.data.encoding import PixelEncoding, infer_encoding
from sarmtl.data.intensity import resembles_power
from sarmtl.data.spacing import get_pixel_spacing
from sarmtl.data.validity import fill_with_background, mark_invalid_scene_pixels
from sarmtl.errors import convert_to_user_error
from sarmtl.io.raster import Raster, RasterData, intersect_masks
from sarmtl.settings import ChannelFormat, PixelSettings

TILE_SIZE = 1024
# The number of valid, non-zero pixels that suffices to infer the encoding from one tile.
_MIN_SAMPLE_PIXELS = 128 * 128


class Tile(NamedTuple):
    """A window of a scene, with a margin at each edge that has a neighbouring tile.

    Attributes:
        pixels: The channels, of shape (C, H, W), including the margin.
        valid: A boolean mask of shape (H, W), or None if every pixel is valid.
        corner: The row and column of the first pixel in the scene.
        core: The rows and columns of the scene that belong to this tile alone.
    """

    pixels: np.ndarray
    valid: np.ndarray | None
    corner: tuple[int, int]
    core: tuple[range, range]

    def extract_core_plane(self, channel_format: ChannelFormat) -> np.ndarray:
        """Return the magnitudes (H, W) without the margin, and with 0 at invalid pixels."""
        rows, columns = self.core
        top, left = self.corner
        core = np.s_[rows.start - top : rows.stop - top, columns.start - left : columns.stop - left]
        plane = compute_mean_magnitude(self.pixels[:, *core], channel_format)
        return plane if self.valid is None else np.where(self.valid[core], plane, 0)

    def resize(self, shape: tuple[int, ...], channel_format: ChannelFormat) -> "Tile":
        """Return the tile with its `pixels` and `valid` resampled to `shape`."""
        if shape == self.pixels.shape[1:]:
            return self
        valid = None
        if self.valid is not None:
            valid = resize_planes(self.valid[None], shape, smooth=False)[0] > 0
        pixels = resize_planes(self.pixels, shape, smooth=channel_format == "magnitude")
        return self._replace(pixels=pixels, valid=valid)

    def create_cropper(
        self, crop_size: int, channel_format: ChannelFormat
    ) -> Callable[[np.ndarray], np.ndarray]:
        """Return a function from centres (N, 2) in `pixels` to crops (N, C, size, size).

        Crops are padded with the tile's median, and invalid pixels are filled with background.
        """
        border = crop_size + 8
        padded = np.pad(self.pixels, ((0, 0), (border, border), (border, border)))
        medians = np.median(self.pixels[:, ::8, ::8], (1, 2), keepdims=True)
        padded[:, :border] = padded[:, -border:] = medians
        padded[..., :border] = padded[..., -border:] = medians
        windows = np.lib.stride_tricks.sliding_window_view(padded, (crop_size,) * 2, (1, 2))
        valid = None if self.valid is None else np.pad(self.valid, border)

        def extract_crops(centres: np.ndarray) -> np.ndarray:
            corners = centres + border - crop_size // 2
            crops = windows[:, *corners.T].swapaxes(0, 1)
            if valid is not None:
                for crop, (top, left) in zip(crops, corners, strict=True):
                    is_valid = valid[top : top + crop_size, left : left + crop_size]
                    if is_valid.any() and not is_valid.all():
                        brightness = compute_mean_magnitude(crop, channel_format)
                        fill_with_background(crop, brightness, is_valid)
            return crops

        return extract_crops

    def is_in_core(self, positions: np.ndarray) -> np.ndarray:
        """Return whether each of `positions` (N, 2), as scene rows and columns, is in the core."""
        starts, stops = np.array([(span.start, span.stop) for span in self.core]).T
        return np.asarray(((positions >= starts) & (positions < stops)).all(1))


class Scene:
    """A raster that may not fit in memory. NaN pixels and black borders are invalid.

    The encoding is inferred once, from the first tile that contains enough data.
    """

    def __init__(
        self,
        raster: Raster,
        settings: PixelSettings,
        path: str | None,
        reference_spread: float,
        depression: float = math.nan,
    ) -> None:
        """Read the pixel spacing and infer the encoding.

        Args:
            raster: The open file or array.
            settings: The settings that describe the pixels.
            path: The file's path, or None for an array.
            reference_spread: The speckle spread of the training chips. Values that are assumed to
                be magnitudes, but resemble power relative to this spread, are rejected.
            depression: The depression angle in degrees, or NaN if it is unknown.

        Raises:
            UserError: If the raster is corrupt or its encoding is ambiguous.
        """
        self.pixel_settings = settings
        self.path = path
        self.depression = depression
        self.shape = raster.shape
        self.metadata = raster.metadata
        self.encoding = PixelEncoding()
        self._raster = raster
        self._peak = 1.0  # The maximum grey level, if the scene is a decibel rendering.
        with convert_to_user_error(path):
            self.pixel_spacing = get_pixel_spacing(raster.metadata, raster.shape, settings)
            if sample := self._find_sample_tile():
                self._infer_encoding(sample, reference_spread)

    def _generate_windows(
        self, margins: tuple[int, ...] = (0, 0), sizes: tuple[int, ...] = (TILE_SIZE, TILE_SIZE)
    ) -> Iterator[tuple[RasterData, tuple[int, int], tuple[range, range]]]:
        """Yield the samples, corner and core of each tile that has a valid pixel, row by row."""
        spans = [
            [range(start, min(start + size, length)) for start in range(0, length, size)]
            for length, size in zip(self.shape, sizes, strict=True)
        ]
        for core in product(*spans):
            rows, columns = (
                slice(max(span.start - margin, 0), min(span.stop + margin, length))
                for span, margin, length in zip(core, margins, self.shape, strict=True)
            )
            data = mark_invalid_scene_pixels(
                self._raster.read_window(rows, columns), self.pixel_settings
            )
            if data.valid is None or data.valid.any():
                yield replace_invalid_samples(data), (rows.start, columns.start), (core[0], core[1])

    def _find_sample_tile(self) -> RasterData | None:
        """Return the first tile with enough data, or else the tile with the most data."""
        sample = None
        max_count = -1
        for data, _, _ in self._generate_windows():
            is_informative = intersect_masks(data.valid, data.bands.any(0))
            pixel_count = int(np.count_nonzero(is_informative))  # type: ignore[arg-type]
            if pixel_count > max_count:
                sample = data
                max_count = pixel_count
            if pixel_count >= _MIN_SAMPLE_PIXELS:
                break
        return sample

    def _infer_encoding(self, sample: RasterData, reference_spread: float) -> None:
        encoding = infer_encoding(sample, self.metadata, self.pixel_settings)
        self.encoding = encoding
        if encoding.is_rendering and self.pixel_settings.decibel_range:
            indices = list(encoding.band_indices)
            self._peak = max(
                float(data.bands[indices].max()) for data, _, _ in self._generate_windows()
            )
        plane = apply_encoding(sample, encoding, self.pixel_settings, self._peak)[0]
        if encoding.is_assumed:
            if sample.valid is not None:
                plane = np.where(sample.valid, plane, 0)
            if resembles_power(plane, reference_spread):
                raise ValueError(
                    "has the speckle of power, unlike the training chips; specify its scale "
                    "with data.intensity_scale=power or data.intensity_scale=magnitude"
                )

    def generate_tiles(
        self, margins: tuple[int, ...], sizes: tuple[int, ...] = (TILE_SIZE, TILE_SIZE)
    ) -> Iterator[Tile]:
        """Yield each tile that has a valid pixel, row by row.

        Args:
            margins: The number of rows and columns added at each edge of a tile's core.
            sizes: The height and width of a tile's core.

        Raises:
            UserError: If the raster is corrupt or its pixels are unusable.
        """
        with convert_to_user_error(self.path):
            for data, corner, core in self._generate_windows(margins, sizes):
                pixels = apply_encoding(data, self.encoding, self.pixel_settings, self._peak)
                yield Tile(pixels, data.valid, corner, core)
