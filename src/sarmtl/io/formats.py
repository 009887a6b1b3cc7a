"""Recognise a file's format, and open it as a `Raster`."""

import io
import os
import re
import shutil
import tempfile
import weakref
from contextlib import suppress
from typing import Any

from sarmtl.io import phoenix
from sarmtl.io.arrays import ARRAY_SUFFIXES, open_array_raster
from sarmtl.io.files import File
from sarmtl.io.images import create_image_raster, open_image
from sarmtl.io.raster import Raster

IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".png", ".bmp", ".pgm", ".webp"),
    *(".tif", ".tiff", ".gtiff", ".jp2", ".ntf", ".nitf", ".nsf", ".cos"),
}

_MAX_BUFFERED_BYTES = 1 << 20  # A smaller file is read with one call.
_MAX_DECOMPRESSED_BYTES = 8 << 30
# The TIFF tag codes of the GeoTIFF georeference, and of GDAL's metadata and no-data value.
_GEOTIFF_TAGS = {33550, 33922, 34264, 34735, 34736, 34737, 42112, 42113}
_PNG_DEPTH_OFFSET = 24  # The byte offset of the bit depth in a PNG file.
# The first bytes of NITF and ERDAS IMAGINE files, and of a CEOS file's descriptor record.
_GDAL_SIGNATURE = re.compile(rb"NITF0|NSIF0|EHFA_HEADER_TAG|\0\0\0\x01[\x32\x3f]\xc0\x12\x12")


def _decompress_tiff(file: File, directory: str) -> File:
    """Write an uncompressed copy of a TIFF file whose codec GDAL lacks, such as JPEG 2000."""
    import tifffile

    with file.open() as stream, tifffile.TiffFile(stream) as tiff:
        series: Any = tiff.series[0]
        page = series.keyframe
        if series.nbytes > _MAX_DECOMPRESSED_BYTES:
            raise ValueError(
                f"is compressed with {page.compression.name}, whose limit is "
                f"{_MAX_DECOMPRESSED_BYTES >> 30} GiB of samples; save it with DEFLATE"
            )
        path = os.path.join(directory, "decompressed.tif")
        tifffile.imwrite(
            path,
            series.asarray(out="memmap"),
            photometric="rgb" if page.photometric.name == "YCBCR" else page.photometric,
            planarconfig=page.planarconfig if page.samplesperpixel > 1 else None,
            extrasamples=page.extrasamples or None,
            rowsperstrip=64,
            extratags=[tag.astuple() for tag in page.tags if tag.code in _GEOTIFF_TAGS],
        )
    return File.from_path(path)


def _open_with_gdal(file: File, *, keep_colour: bool) -> Raster:
    # The import is lazy, because GPU container images may lack rasterio.
    from sarmtl.io.gdal import MissingCodecError, open_gdal_raster

    try:
        return open_gdal_raster(file, keep_colour=keep_colour)
    except MissingCodecError:
        directory = tempfile.mkdtemp()
        try:
            raster = open_gdal_raster(_decompress_tiff(file, directory), keep_colour=keep_colour)
        except BaseException:
            shutil.rmtree(directory)
            raise
        weakref.finalize(raster, shutil.rmtree, directory, ignore_errors=True)
        return raster


def is_gdal_raster(file: File, header: bytes) -> bool:
    """Return whether `file`, which starts with `header`, is a raster despite an unknown suffix."""
    if _GDAL_SIGNATURE.match(header):
        with suppress(ValueError):  # A CEOS leader file has the same signature as its image file.
            return _open_with_gdal(file, keep_colour=False).band_count > 0
    return False


def open_raster(file: File, *, keep_colour: bool = False, variable: str | None = None) -> Raster:
    """Open a raster. NumPy, MATLAB and HDF5 files are detected by suffix, others by content.

    Decoders raise many exception types on damaged input, both here and when pixels are read.

    Args:
        file: A file on disk or in a zip archive.
        keep_colour: If true, a colour image has three bands instead of one luminance band.
        variable: The name of the array, in a file with several that could be the image.
    """
    header = file.read(min(file.size, _MAX_BUFFERED_BYTES))
    is_complete = len(header) == file.size
    if phoenix.is_phoenix(header):
        return phoenix.read_raster(header if is_complete else file.read())
    if file.suffix == ".npy" or file.suffix in ARRAY_SUFFIXES:
        return open_array_raster(file, variable)
    if file.suffix == ".hdr":
        raise ValueError("is only a header; specify the data file beside it")
    image = open_image(io.BytesIO(header) if is_complete else file.open())
    if image is None:
        return _open_with_gdal(file, keep_colour=keep_colour)
    if image.format == "PNG" and header[_PNG_DEPTH_OFFSET] == 16 and image.mode[0] != "I":
        # Except in its integer greyscale modes (I), Pillow keeps only the high byte of each sample.
        return _open_with_gdal(file, keep_colour=keep_colour)
    return create_image_raster(image, keep_colour=keep_colour)
