"""Read MSTAR's raw Phoenix format: an ASCII header, then big-endian magnitudes and phases.

The samples of a chip are float32, and those of a clutter scene are uint16.
"""

import hashlib
from typing import NamedTuple

import numpy as np

from sarmtl.io.raster import MAX_CHIP_PIXELS, DecodedRaster, Raster, RasterData, RasterMetadata

MAX_HEADER_BYTES = 64 << 10

_HEADER_START = b"[PhoenixHeaderVer"
_HEADER_END = b"[EndofPhoenixHeader]"


class Header(NamedTuple):
    """A parsed Phoenix header.

    Attributes:
        fields: The text of each field, by name.
        rows: The number of pixel rows.
        columns: The number of pixel columns.
        offset: The byte offset of the first magnitude in the file.
    """

    fields: dict[str, str]
    rows: int
    columns: int
    offset: int

    @property
    def is_clutter_scene(self) -> bool:
        """True for a clutter scene, which has a native header and no target type."""
        native_header_length = int(self.fields.get("native_header_length") or 0)
        return native_header_length > 0 and not self.fields.get("TargetType")

    def get_number(self, key: str) -> float | None:
        """Return the field `key` as a number without its unit, or None unless it is finite."""
        try:
            value = float(self.fields[key].split()[0])
        except (KeyError, IndexError, ValueError):
            return None
        return value if np.isfinite(value) else None


def is_phoenix(data: bytes) -> bool:
    """Return whether `data` starts with a Phoenix header."""
    return _HEADER_START in data[:32]


def read_header(data: bytes) -> Header:
    """Parse the header at the start of `data`.

    Raises:
        ValueError: If the header is incomplete, or states an invalid size or length.
    """
    end_offset = data.find(_HEADER_END, 0, MAX_HEADER_BYTES)
    if not is_phoenix(data) or end_offset < 0:
        raise ValueError(f"no complete Phoenix header in its first {MAX_HEADER_BYTES >> 10} KiB")
    lines = (line.partition("=") for line in data[:end_offset].decode("latin-1").splitlines())
    fields = {key.strip(): value.strip() for key, separator, value in lines if separator}
    try:
        rows = int(fields["NumberOfRows"])
        columns = int(fields["NumberOfColumns"])
        header_length = int(fields["PhoenixHeaderLength"])
        native_header_length = int(fields.get("native_header_length") or 0)
    except (KeyError, ValueError) as error:
        raise ValueError(f"its Phoenix header lacks a valid size or length: {error}") from error
    if min(rows, columns) < 1 or rows * columns > MAX_CHIP_PIXELS:
        raise ValueError(
            f"{rows}×{columns} pixels is outside the limit of 1 to {MAX_CHIP_PIXELS:,}"
        )
    if header_length < end_offset + len(_HEADER_END) or native_header_length < 0:
        raise ValueError(
            f"its Phoenix header is longer than its PhoenixHeaderLength of {header_length}; "
            "the file may have been copied as text"
        )
    return Header(fields, rows, columns, header_length + native_header_length)


def read_raster(data: bytes) -> Raster:
    """Decode the complete content of a Phoenix file.

    Raises:
        ValueError: If the header is invalid, or the data is truncated or fails its checksum.
    """
    header = read_header(data)
    sample_count = 2 * header.rows * header.columns
    float32_byte_count = 4 * sample_count
    is_integer = header.is_clutter_scene and len(data) - header.offset < float32_byte_count
    sample_type = np.dtype(">u2" if is_integer else ">f4")
    byte_count = sample_count * sample_type.itemsize
    body = data[header.offset : header.offset + byte_count]
    if len(body) < byte_count:
        raise ValueError(f"truncated: {len(body):,} of {byte_count:,} data bytes")
    checksum = header.fields.get("Chip_MD5_CheckSum", "").lower()
    if checksum and checksum != hashlib.md5(body, usedforsecurity=False).hexdigest():
        raise ValueError("its data does not match the checksum in its header")
    magnitudes, phases = np.frombuffer(body, sample_type).reshape(2, 1, header.rows, header.columns)
    row_spacing = header.get_number("RangePixelSpacing")
    column_spacing = header.get_number("CrossRangePixelSpacing")
    pixel_spacing = (row_spacing, column_spacing) if row_spacing and column_spacing else None
    metadata = RasterMetadata(("magnitude",), pixel_spacing)
    # The header does not state the unit of integer phases, so they are not read.
    return DecodedRaster(RasterData(magnitudes, None if is_integer else phases), metadata)
