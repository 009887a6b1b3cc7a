"""Tests of the reader for MSTAR's Phoenix file format."""

import numpy as np
import pytest
from helpers import encode_phoenix, save_file
from hypothesis import example, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from sarmtl.datasets import Folder
from sarmtl.datasets.mstar.dataset import Mstar
from sarmtl.io import phoenix as reader

IMAGE = np.arange(12, dtype=np.float32).reshape(3, 4)


@given(
    arrays(np.float32, array_shapes(min_dims=2, max_dims=2), elements=st.floats(0, 26, width=32)),
    st.binary(max_size=20),
)
def test_magnitudes_round_trip_exactly(image, native_header):
    raster = reader.read_raster(encode_phoenix(image, native_header))
    assert np.array_equal(raster.read_chip().bands[0], image)


@settings(max_examples=500)
@example([])  # An unmodified file guarantees that the pixel comparison runs.
@given(
    st.lists(st.tuples(st.integers(0, 400), st.integers(0, 6), st.binary(max_size=6)), max_size=3)
)
def test_mutated_file_is_rejected_or_keeps_its_pixels(edits):
    data = bytearray(encode_phoenix(IMAGE))
    for start, length, replacement in edits:
        data[start : start + length] = replacement
    try:
        magnitudes = reader.read_raster(bytes(data)).read_chip().bands
    except ValueError:
        assert data != encode_phoenix(IMAGE)
    else:
        checksum = reader.read_header(bytes(data)).fields.get("Chip_MD5_CheckSum")
        assert np.array_equal(magnitudes.ravel(), IMAGE.ravel()) or not checksum


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (encode_phoenix(IMAGE)[:-1], "truncated"),
        (encode_phoenix(IMAGE)[:-1] + b"x", "checksum"),
        (encode_phoenix(IMAGE)[:100], "no complete Phoenix header"),
        (encode_phoenix(IMAGE, Padding="x" * 70_000), "64 KiB"),
        (encode_phoenix(IMAGE, NumberOfRows=10**9), "limit"),
        (encode_phoenix(IMAGE, NumberOfRows=-3), "limit"),
        (encode_phoenix(IMAGE, NumberOfColumns=""), "valid size"),
        (encode_phoenix(IMAGE).replace(b"\n", b"\r\n"), "copied as text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_corrupt_file_error_states_cause(data, reason):
    with pytest.raises(ValueError, match=reason):
        reader.read_raster(data)


def test_header_metadata_takes_precedence_over_path(tmp_path):
    fields = {"TargetType": "zsu23-4_gun", "TargetSerNum": "D08", "TargetAz": "12.5 deg"}
    fields |= {"DesiredDepression": 30, "CollectionName": "MSTAR Collection 2 Scene 2"}
    save_file(tmp_path / "T72" / "renamed.bin", encode_phoenix(IMAGE, **fields))
    save_file(tmp_path / "HB06158", encode_phoenix(IMAGE, bytes(512), TargetType=""))
    dataset = Mstar(Folder(tmp_path))
    (chip,) = dataset.records
    expected_metadata = {"serial": "d08", "depression": 30, "scene": 2, "azimuth": 12.5}
    assert chip.label == "ZSU23-4"
    assert expected_metadata.items() <= chip.metadata.items()
    assert [reason for _, reason in dataset.passed_over] == ["a clutter scene"]
