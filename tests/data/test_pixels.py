"""Tests of pixel decoding across file formats, and of centre cropping."""

import io
import pickle
import zipfile

import imagecodecs
import numpy as np
import pytest
import tifffile
from helpers import encode_phoenix, read_pixels, render_sample_chip, save_file
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from scipy.io import savemat

from sarmtl.data.cropping import crop_centre
from sarmtl.data.duplicates.matching import compute_pixel_digest
from sarmtl.errors import UserError
from sarmtl.io import files

IMAGE = render_sample_chip()[0]


def encode_to_bytes(write, array, **options):
    buffer = io.BytesIO()
    write(buffer, array, **options)
    return buffer.getvalue()


def write_jpeg(file, array):
    Image.fromarray(array).save(file, "JPEG")


def create_reversed_palette_image(grey):
    image = Image.fromarray(255 - grey)
    image.putpalette([level for level in range(255, -1, -1) for _ in "RGB"])
    return image


ENCODED_IMAGES = {
    "rgb.png": Image.fromarray(IMAGE).convert("RGB"),
    "rgba.png": Image.fromarray(IMAGE).convert("RGBA"),
    "palette.png": create_reversed_palette_image(IMAGE),
    "grey.bmp": IMAGE,
    "deep.png": IMAGE.astype(np.uint16) * 257,
    "float.tif": IMAGE.astype(np.float32) / 255,
    "double.tiff": encode_to_bytes(tifffile.imwrite, IMAGE / 255),
    "complex.tif": encode_to_bytes(tifffile.imwrite, (IMAGE * 1j).astype(np.complex64)),
    "real.npy": IMAGE * 1e-6,
    "channel.npy": IMAGE[None],
    "colours.npy": np.dstack([IMAGE] * 3),
    "complex.npy": IMAGE * np.exp(1j * np.arange(128)),
    "HB03787.015": encode_phoenix(IMAGE / 9),
    "low byte.png": imagecodecs.png_encode(np.dstack([IMAGE] * 3).astype(np.uint16)),
    "ten bits.png": imagecodecs.png_encode(np.dstack([IMAGE, IMAGE * 0 + 1]).astype(np.uint16) * 4),
    "deep colour.tif": encode_to_bytes(tifffile.imwrite, np.dstack([IMAGE] * 3).astype(np.uint16)),
    "half.tif": encode_to_bytes(tifffile.imwrite, IMAGE.astype(np.float16)),
    "long.tif": encode_to_bytes(tifffile.imwrite, IMAGE.astype(np.int64)),
    "lzw.tif": encode_to_bytes(tifffile.imwrite, IMAGE / 255, compression="lzw"),
    "white is zero.tif": encode_to_bytes(tifffile.imwrite, 255 - IMAGE, photometric="miniswhite"),
    "png named.tif": imagecodecs.png_encode(IMAGE),
    "tiff named.png": encode_to_bytes(tifffile.imwrite, IMAGE / 255),
    "matlab.mat": encode_to_bytes(savemat, {"chip": IMAGE * 1j, "azimuth": 10}),
}


@pytest.mark.parametrize("name", ENCODED_IMAGES)
def test_every_format_decodes_to_same_image(tmp_path, name):
    image = read_pixels(save_file(tmp_path / name, ENCODED_IMAGES[name]))
    assert np.allclose(image / image.max(), IMAGE / 255, atol=1e-6)
    assert compute_pixel_digest(image) == compute_pixel_digest(IMAGE)


def test_16_bit_png_keeps_bit_depth(tmp_path):
    image = np.arange(65536, dtype=np.uint16).reshape(256, 256)
    assert np.array_equal(read_pixels(save_file(tmp_path / "deep.png", image)), image)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.tif"])
def test_exif_orientation_is_applied(tmp_path, name, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(IMAGE[:100]).save(tmp_path / name, exif=exif)
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO((tmp_path / name).read_bytes())))
    assert np.array_equal(read_pixels(tmp_path / name), expected.convert("L"))


PHASE = np.random.default_rng(0).uniform(0, 2 * np.pi, IMAGE.shape).astype(np.float32)
COMPLEX_IMAGE = (IMAGE + 1.0) * np.exp(1j * PHASE)
COMPLEX_FILES = {
    "complex.npy": COMPLEX_IMAGE,
    "HB03787.015": encode_phoenix(IMAGE + 1.0, phase=PHASE),
    "polar.npy": np.dstack([IMAGE + 1.0, PHASE]),
    "phase first.tif": encode_to_bytes(tifffile.imwrite, np.stack([PHASE, IMAGE + np.float32(1)])),
    "parts.npy": np.stack([COMPLEX_IMAGE.real, COMPLEX_IMAGE.imag]),
}


@pytest.mark.parametrize("name", COMPLEX_FILES)
def test_complex_files_decode_to_every_channel_format(tmp_path, name):
    path = save_file(tmp_path / name, COMPLEX_FILES[name])
    assert np.allclose(read_pixels(path), IMAGE + 1.0, atol=1e-3)
    assert np.allclose(
        read_pixels(path, channels="magnitude_phase"), [IMAGE + 1.0, PHASE], atol=1e-4
    )
    assert np.allclose(
        read_pixels(path, channels="real_imaginary"),
        [COMPLEX_IMAGE.real, COMPLEX_IMAGE.imag],
        atol=1e-3,
    )


@pytest.mark.parametrize("layout", ["separate", "contig", None])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_multiband_file_requires_bands_setting(tmp_path, layout, dtype):
    bands = np.stack([IMAGE.T, IMAGE]).astype(dtype)
    stored = np.moveaxis(bands, 0, 2) if layout == "contig" else bands
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, stored, photometric="minisblack", planarconfig=layout)
    with pytest.raises(UserError, match=r"2 bands or pages.*data\.bands=all.*data\.bands=NUMBER"):
        read_pixels(path)
    assert np.array_equal(read_pixels(path, bands=1), IMAGE)
    assert np.array_equal(read_pixels(path, bands="all"), bands)


INVALID_FILES = {
    "two.mat": (encode_to_bytes(savemat, {"a": IMAGE, "b": IMAGE}), "any of a, b .*data.variable"),
    "nan.npy": (np.full((8, 8), np.nan), "NaN"),
    "centred.npy": (IMAGE - IMAGE.mean(), "data.intensity_scale=NAME"),
    "stack.npy": (np.ones((5, 8, 8)), "5 bands or pages"),
    "objects.npy": (encode_to_bytes(np.save, np.array([{}])), "allow_pickle"),
    "pickle.npy": (pickle.dumps(IMAGE), "magic"),
    "HB03787.000": (b"version https://git-lfs.github.com/spec/v1", "none of the supported formats"),
    "empty.png": (b"", "none of the supported formats"),
    "cut.jpg": (encode_to_bytes(write_jpeg, IMAGE)[:900], "truncated"),
    "huge.png": (Image.new("1", (5000, 5000)), "limit"),
}


@pytest.mark.parametrize("name", INVALID_FILES)
def test_invalid_file_is_named_in_error(tmp_path, name):
    content, reason = INVALID_FILES[name]
    with pytest.raises(UserError, match=f"{name}.*{reason}"):
        read_pixels(save_file(tmp_path / name, content))


@pytest.mark.parametrize("limit", ["MAX_FILE_BYTES", "MAX_ARCHIVE_BYTES", "MAX_ARCHIVE_FILES"])
def test_archive_limits_are_enforced(tmp_path, monkeypatch, limit):
    with zipfile.ZipFile(tmp_path / "chips.zip", "w") as archive:
        archive.writestr("a.npy", encode_to_bytes(np.save, IMAGE))
    assert np.array_equal(read_pixels(tmp_path / "chips.zip"), IMAGE)
    monkeypatch.setattr(files, limit, 0)
    with pytest.raises(UserError, match=r"chips.zip.*(limit|more than)"):
        read_pixels(tmp_path / "chips.zip")


@given(st.integers(2, 60), st.integers(2, 60), st.integers(1, 20), st.integers(0, 10))
def test_centre_crop_of_window_equals_centre_crop_of_image(rows, columns, half_size, margin):
    """Check that training windows and prediction crops share a centre at every chip size."""
    image = np.arange(rows * columns, dtype=np.float32).reshape(rows, columns)
    window = crop_centre(image, 2 * (half_size + margin))
    assert np.array_equal(crop_centre(window, 2 * half_size), crop_centre(image, 2 * half_size))
