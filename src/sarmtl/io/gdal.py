"""Read GeoTIFF, ENVI, NITF, CEOS and other geospatial rasters with rasterio."""

import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, override

import numpy as np
import rasterio
from PIL.TiffImagePlugin import ImageFileDirectory_v2
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.errors import NotGeoreferencedWarning, RasterioError
from rasterio.windows import Window

from sarmtl.io.files import File
from sarmtl.io.georeference import Georeference, PixelSpacing
from sarmtl.io.images import ORIENTATION_TAG
from sarmtl.io.raster import (
    MAX_BANDS,
    MAX_CHIP_PIXELS,
    BandStack,
    OrientedRaster,
    Raster,
    RasterData,
    RasterMetadata,
    convert_to_luminance,
    intersect_masks,
    match_nodata,
)

# Virtual formats such as VRT are excluded, because they can refer to any file or URL.
_DRIVERS = ["GTiff", "NITF", "JP2OpenJPEG", "PNG", "HFA", "COSAR", "SAR_CEOS", "ENVI", "EHdr"]
_OPTIONS = {
    "GDAL_DISABLE_READDIR_ON_OPEN": "TRUE",  # Listing a large directory for each chip is quadratic.
    "GDAL_ERROR_ON_LIBJPEG_WARNING": "TRUE",
}
_CACHED_ROW_COUNT = 1536  # One row of a scene's tiles, so that no strip is decoded twice.
_MIN_CACHE_BYTES = 64 << 20
_MAX_CACHE_BYTES = 2 << 30
_RGB = [ColorInterp.red, ColorInterp.green, ColorInterp.blue]
_DESCRIPTIVE_TAGS = {"unit", "units", "long_name", "polarization", "nitf_isubcat"}


class MissingCodecError(ValueError):
    """A TIFF file uses a compression that this build of GDAL lacks."""


@contextmanager
def _configure_gdal(**options: object) -> Iterator[None]:
    """Apply `_OPTIONS` and `options`, and report GDAL's error message as a ValueError."""
    try:
        with (
            warnings.catch_warnings(action="ignore", category=NotGeoreferencedWarning),
            rasterio.Env(**_OPTIONS, **options),
        ):
            yield
    except RasterioError as error:
        reason = str(error.__cause__ or error)
        if "missing codec" in reason:
            raise MissingCodecError(reason) from error
        if "not recognized" in reason:
            raise ValueError(
                "is in none of the supported formats; convert it to GeoTIFF, or if it is raw "
                "samples, put an ENVI header (.hdr) beside it"
            ) from error
        raise ValueError(f"is damaged or truncated ({reason})") from error


def _describe_band(dataset: Any, index: int) -> str:
    tags = dataset.tags() | dataset.tags(index)
    tag_values = [value for key, value in tags.items() if key.lower() in _DESCRIPTIVE_TAGS]
    return " ".join(
        filter(None, [dataset.descriptions[index - 1], dataset.units[index - 1], *tag_values])
    )


def _read_georeference(dataset: Any) -> Georeference | None:
    crs, transform = dataset.crs, dataset.transform
    if not crs or transform.is_identity:
        # Fall back to the list of ground control points. A transform needs at least three.
        transform, crs = dataset.gcps
        if len(transform) < 3:
            return None
        if crs and crs.is_geographic:  # Keep longitudes continuous across the antimeridian.
            for point in transform:
                point.x += 360 * round((transform[0].x - point.x) / 360)
    is_on_earth = crs and (crs.is_geographic or crs.is_projected)
    if not is_on_earth:
        return None
    # NITF rounds its corners to a second of arc, which is about 30 m.
    return Georeference(crs, transform, is_precise=dataset.driver != "NITF")


def _read_sicd_spacing(dataset: Any) -> PixelSpacing | None:
    """Return the sample spacings in the XML segment of a SICD file."""
    xml = "".join(dataset.tags(ns="xml:DES").values())
    match = re.search(r"<Grid>.*?<Row>.*?<SS>(.*?)<.*?<Col>.*?<SS>(.*?)<", xml, re.S)
    return (float(match[1]), float(match[2])) if match else None


def _build_lookup_table(dataset: Any) -> np.ndarray:
    """Return the colours (3, level count) that a palette or white-is-zero band displays."""
    colours = np.array(list(dataset.colormap(1).values()), np.uint8)[:, :3].T
    if dataset.tags(ns="IMAGE_STRUCTURE").get("MINISWHITE") and colours.shape[1] > 256:
        return np.tile(np.arange(colours.shape[1], dtype=np.uint16)[::-1], (3, 1))
    return colours


class GdalRaster(Raster):
    """One GDAL data set. Alpha bands, no-data values and internal masks mark invalid pixels.

    Attributes:
        row_bytes: The uncompressed size of one row over all bands, in bytes.
    """

    def __init__(self, dataset: Any, *, keep_colour: bool) -> None:
        """Read the band layout and metadata of `dataset`.

        Args:
            dataset: An open rasterio data set.
            keep_colour: If true, a colour image has three bands instead of one luminance band.

        Raises:
            ValueError: If the size, the band count or a row of blocks exceeds its limit.
        """
        self._dataset = dataset
        roles = list(dataset.colorinterp)
        # TIFF writers tag any three or four bands as RGB or RGBA, even floating-point ones.
        is_rgb = roles[:3] == _RGB and dataset.count <= 4 and dataset.dtypes[0].startswith("uint")
        has_alpha = roles[-1] == ColorInterp.alpha and (is_rgb or roles[:3] != _RGB)
        self._alpha_index = dataset.count if has_alpha else None
        if is_rgb:
            stored_band_count = 3
        elif has_alpha:
            stored_band_count = dataset.count - 1
        else:
            stored_band_count = dataset.count
        self._indexes = list(range(1, stored_band_count + 1))

        has_palette = roles[0] == ColorInterp.palette
        self._lookup_table = _build_lookup_table(dataset) if has_palette else None
        is_colour = is_rgb or has_palette
        self._converts_to_luminance = is_colour and not keep_colour
        band_count = stored_band_count
        if is_colour:
            band_count = 3 if keep_colour else 1

        described_indexes = []
        if band_count == stored_band_count:
            described_indexes = self._indexes[: MAX_BANDS + 1]
        metadata = RasterMetadata(
            tuple(_describe_band(dataset, index) for index in described_indexes),
            _read_sicd_spacing(dataset) if dataset.driver == "NITF" else None,
            _read_georeference(dataset),
            is_colour,
        )
        super().__init__(dataset.shape, band_count, metadata)
        # NumPy has no complex integer type, so rasterio reads those as complex64.
        sample_bytes = np.dtype(dataset.dtypes[0].replace("complex_int16", "complex64")).itemsize
        self.row_bytes = dataset.width * dataset.count * sample_bytes
        block_row_count = dataset.block_shapes[0][0]
        if block_row_count * self.row_bytes > _MAX_CACHE_BYTES:
            raise ValueError(
                f"has a row of blocks over the limit of {_MAX_CACHE_BYTES >> 30} GiB; save it as "
                "a tiled GeoTIFF"
            )
        cache_bytes = (_CACHED_ROW_COUNT + block_row_count) * self.row_bytes
        self._cache_bytes = int(np.clip(cache_bytes, _MIN_CACHE_BYTES, _MAX_CACHE_BYTES))

    def _read_validity_mask(self, window: Window, samples: np.ndarray) -> np.ndarray | None:
        dataset = self._dataset
        masks = []
        if self._alpha_index:
            masks.append(dataset.read(self._alpha_index, window=window) > 0)
        if dataset.nodata is not None:
            masks.append(~match_nodata(samples, dataset.nodata))
        if dataset.mask_flag_enums[0] == [MaskFlags.per_dataset]:
            masks.append(dataset.read_masks(1, window=window) > 0)
        return intersect_masks(*masks)

    @override
    def read_window(self, rows: slice, columns: slice) -> RasterData:
        dataset = self._dataset
        window = Window.from_slices(rows, columns)
        with _configure_gdal(GDAL_CACHEMAX=self._cache_bytes):
            samples = dataset.read(self._indexes, window=window)
            valid = self._read_validity_mask(window, samples)
        if self._lookup_table is not None:
            samples = self._lookup_table[:, samples[0]]
        if self._converts_to_luminance:
            samples = convert_to_luminance(samples)
        scales, offsets = dataset.scales, dataset.offsets
        if not self.metadata.is_colour and (set(scales) != {1} or any(offsets)):
            scale, offset = np.array([scales, offsets], np.float32)[:, : len(samples), None, None]
            samples = samples * scale + offset
        return RasterData.from_samples(samples, valid)


def _read_tiff_orientation(file: File) -> int:
    """Return the orientation tag, which GDAL does not report."""
    with suppress(Exception), file.open() as stream:  # Pillow raises many types on unusual tags.
        header = stream.read(16)
        is_big_tiff = b"+" in header[2:4]  # BigTIFF has version 43, which is "+" in ASCII.
        directory = ImageFileDirectory_v2(header if is_big_tiff else header[:8])
        stream.seek(directory.next)
        directory.load(stream)
        return int(directory.get(ORIENTATION_TAG, 1))
    return 1


def _check_not_truncated(file: File, dataset: Any, raster: GdalRaster) -> None:
    """Raise ValueError for a truncated file, before any long computation on it."""
    if dataset.driver == "ENVI":  # GDAL would read the missing samples as zeros.
        header = dataset.tags(ns="ENVI")
        expected_bytes = int(header.get("header_offset", 0)) + dataset.height * raster.row_bytes
        if file.size < expected_bytes and header.get("file_compression", "0") == "0":
            raise ValueError(f"is truncated: it has {file.size:,} of {expected_bytes:,} bytes")
    elif dataset.height * dataset.width > MAX_CHIP_PIXELS and not file.member:
        # Reading the last pixel raises an error if the file is truncated.
        raster.read_window(*(slice(length - 1, length) for length in raster.shape))


def open_gdal_raster(file: File, *, keep_colour: bool) -> Raster:
    """Open `file`, on disk or in a zip archive. Its subdatasets, such as pages, become bands."""
    path = os.path.abspath(file.location)
    if file.member:
        path = f"/vsizip/{{{path}}}/{file.member}"
    with _configure_gdal():
        dataset = rasterio.DatasetReader(path, driver=_DRIVERS)
        names = dataset.subdatasets
        if len(names) > MAX_BANDS:
            raise ValueError(f"has {len(names)} bands or pages, but the limit is {MAX_BANDS}")
        pages = [rasterio.DatasetReader(name, driver=_DRIVERS) for name in names] or [dataset]
        rasters = [GdalRaster(page, keep_colour=keep_colour) for page in pages]
        _check_not_truncated(file, pages[-1], rasters[-1])
    raster = rasters[0] if len(rasters) == 1 else BandStack(rasters)
    if dataset.driver == "GTiff" and not raster.metadata.georeference:  # GIS tools ignore the tag.
        return OrientedRaster(raster, _read_tiff_orientation(file))
    return raster
