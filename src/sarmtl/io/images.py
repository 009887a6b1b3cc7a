"""Read JPEG, PNG, BMP, PGM and WebP images with Pillow."""

import io
from functools import cached_property
from typing import IO, override

import numpy as np
from PIL import Image, JpegImagePlugin, PngImagePlugin, UnidentifiedImageError

from sarmtl.io.raster import (
    MAX_CHIP_PIXELS,
    NO_METADATA,
    OrientedRaster,
    Raster,
    RasterData,
    RasterMetadata,
)

ORIENTATION_TAG = 0x0112  # EXIF and TIFF use the same tag.
MAX_PIXELS = 25_000**2  # These formats can be decoded only as a whole.

_OTHER_FORMATS = ("BMP", "PPM", "WEBP")
_COLOUR_METADATA = RasterMetadata(is_colour=True)


def open_image(stream: IO[bytes]) -> Image.Image | None:
    """Return the undecoded image in `stream`, or None if it is in none of these formats."""
    signature = stream.read(4)
    stream.seek(0)
    # `Image.open` would reject an image as large as a scene.
    if signature.startswith(b"\xff\xd8"):
        return JpegImagePlugin.JpegImageFile(stream)
    if signature == b"\x89PNG":
        return PngImagePlugin.PngImageFile(stream)
    try:
        return Image.open(stream, formats=_OTHER_FORMATS)
    except UnidentifiedImageError:
        return None


def open_small_image(data: bytes) -> Image.Image:
    """Open an image or TIFF without decoding it. Raise ValueError if it exceeds a chip's size."""
    image = Image.open(io.BytesIO(data), formats=("JPEG", "PNG", "TIFF", *_OTHER_FORMATS))
    if image.width * image.height > MAX_CHIP_PIXELS:
        raise ValueError(f"has more than the limit of {MAX_CHIP_PIXELS:,} pixels")
    return image


class _PillowRaster(Raster):
    def __init__(self, image: Image.Image, *, keep_colour: bool) -> None:
        self._image = image
        self._is_grey = image.mode == "L" or image.mode.startswith(("I", "F"))
        is_colour = not self._is_grey and image.mode not in ("1", "LA")
        band_count = 3 if is_colour and keep_colour else 1
        metadata = _COLOUR_METADATA if is_colour else NO_METADATA
        super().__init__((image.height, image.width), band_count, metadata)

    @cached_property
    def _data(self) -> RasterData:
        image = self._image
        valid = None
        if image.has_transparency_data:
            valid = np.asarray(image.convert("RGBA").getchannel("A")) > 0
        if self.band_count == 3:
            return RasterData(np.moveaxis(np.asarray(image.convert("RGB")), 2, 0), None, valid)
        grey_image = image if self._is_grey else image.convert("L")
        return RasterData(np.asarray(grey_image)[None], None, valid)

    @override
    def read_window(self, rows: slice, columns: slice) -> RasterData:
        return self._data.map_arrays(lambda array: array[..., rows, columns])


def create_image_raster(image: Image.Image, *, keep_colour: bool) -> Raster:
    """Return `image` as a viewer displays it. Transparent pixels are invalid.

    Args:
        image: An image returned by `open_image`.
        keep_colour: If true, a colour image has three bands instead of one luminance band.

    Raises:
        ValueError: If the image exceeds `MAX_PIXELS` or is an animation.
    """
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(f"has more than the limit of {MAX_PIXELS:,} pixels; save it as TIFF")
    if getattr(image, "n_frames", 1) > 1:
        raise ValueError("is an animation; save the required frame as a separate file")
    raster = _PillowRaster(image, keep_colour=keep_colour)
    # Pillow decodes a whole PNG to search for EXIF data, so only small images are searched.
    can_read_exif = "exif" in image.info or image.width * image.height <= MAX_CHIP_PIXELS
    orientation = image.getexif().get(ORIENTATION_TAG, 1) if can_read_exif else 1
    return raster if orientation == 1 else OrientedRaster(raster, orientation)


def encode_png(image: Image.Image) -> bytes:
    """Return the bytes of `image` as a PNG file."""
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return buffer.getvalue()
