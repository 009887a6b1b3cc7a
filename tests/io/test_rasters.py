"""Tests that raster formats and encodings give equal pixels, predictions and detections."""

import json
import re
import zipfile

import h5py
import numpy as np
import onnxruntime
import pytest
import rasterio
import tifffile
from helpers import (
    QUICK_OVERRIDES,
    TARGET_POSITIONS,
    encode_phoenix,
    read_pixels,
    render_sample_chip,
    run_cli,
    save_file,
    train_run,
)
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from rasterio.control import GroundControlPoint
from rasterio.warp import transform as transform_points
from scipy.io import savemat
from scipy.ndimage import zoom

import sarmtl
from sarmtl.errors import UserError
from sarmtl.io.raster import ArrayRaster, OrientedRaster
from sarmtl.io.storage import read_csv

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")

IMAGE = render_sample_chip()[0].astype(np.float32) + 1
PHASES = np.random.default_rng(0).uniform(-np.pi, np.pi, IMAGE.shape)
COMPLEX_IMAGE = (IMAGE * np.exp(1j * PHASES)).astype(np.complex64)
UTM = "EPSG:32616"


def write_raster(path, bands, descriptions=(), units=(), scales=(), mask=None, **options):
    bands = bands[None] if bands.ndim == 2 else bands
    path.parent.mkdir(parents=True, exist_ok=True)
    options = {"dtype": bands.dtype, "driver": "GTiff"} | options
    count, height, width = bands.shape
    with rasterio.open(path, "w", count=count, height=height, width=width, **options) as dataset:
        dataset.write(bands)
        for name, values in ("descriptions", descriptions), ("units", units), ("scales", scales):
            if values:
                setattr(dataset, name, values)
        if mask is not None:
            dataset.write_mask(mask)
    return path


def build_utm_options(row_spacing=0.2, column_spacing=0.2):
    transform = rasterio.Affine(column_spacing, 0, 530_000, 0, -row_spacing, 3_840_000)
    return {"crs": UTM, "transform": transform}


def write_hdf5(path, arrays, **attributes):
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, array in arrays.items():
            file[name] = array
            file[name].attrs.update(attributes)
    return path


def write_matlab_hdf5(path, complex_image):
    records = np.rec.fromarrays([complex_image.real.T, complex_image.imag.T], names="real,imag")
    write_hdf5(path, {"target/image": np.asarray(records), "target/azimuth": np.ones((1, 1))})
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file")


def write_ceos(path, image):
    """Write the descriptor record and one record for each line of 16-bit samples."""
    height, width = image.shape
    record_length = 192 + 2 * width
    descriptor = bytearray(b" " * 720)
    descriptor[:12] = b"\0\0\0\x01\x3f\xc0\x12\x12" + (720).to_bytes(4)
    descriptor_fields = {
        (180, 6): height,
        (186, 6): record_length,
        (216, 4): 16,
        (220, 4): 1,
        (224, 4): 2,
        (232, 4): 1,
        (236, 8): height,
        (248, 8): width,
        (272, 2): 1,
        (276, 4): 180,
        (280, 8): 2 * width,
        (288, 4): 0,
    }
    for (offset, length), value in descriptor_fields.items():
        descriptor[offset : offset + length] = f"{value:{length}}".encode()
    descriptor[268:272] = b"BSQ "
    descriptor[428:432] = b"IU2 "
    records = [
        (row + 2).to_bytes(4)
        + b"\x32\x0b\x12\x14"
        + record_length.to_bytes(4)
        + bytes(180)
        + line.astype(">u2").tobytes()
        for row, line in enumerate(image)
    ]
    save_file(path, bytes(descriptor) + b"".join(records))


def build_clutter_scene(image):
    content = encode_phoenix(image, TargetType="", Chip_MD5_CheckSum="", native_header_length=512)
    header = content[: -8 * image.size]  # Drop the float32 magnitudes and phases.
    return header + bytes(512) + np.stack([image] * 2).astype(">u2").tobytes()


DECIBELS = 20 * np.log10(IMAGE / 256)
IQ_BANDS = np.stack([COMPLEX_IMAGE.real, COMPLEX_IMAGE.imag])
GREY_COLOURS = np.stack([IMAGE - 1] * 3).astype(np.uint8)
WRITERS = {
    "power.tif": lambda path: write_raster(path, IMAGE**2, ["Sigma0_VV"]),
    "decibel unit.tif": lambda path: write_raster(path, DECIBELS + 60, units=["dB"]),
    "decibel values.tif": lambda path: write_raster(path, DECIBELS),
    "outdated name.tif": lambda path: write_raster(path, DECIBELS, ["Sigma0_VV"]),
    "scaled.tif": lambda path: write_raster(
        path, (DECIBELS * 500).round().astype(np.int16), scales=[0.002]
    ),
    "iq.tif": lambda path: write_raster(path, (IQ_BANDS * 100).round().astype(np.int16)),
    "complex integers.tif": lambda path: write_raster(
        path, COMPLEX_IMAGE * 100, dtype="complex_int16"
    ),
    "lerc.tif": lambda path: write_raster(path, IMAGE, compress="lerc"),
    "white is zero.tif": lambda path: tifffile.imwrite(
        path, 65535 - IMAGE.astype(np.uint16), photometric="miniswhite"
    ),
    "palette.tif": lambda path: tifffile.imwrite(
        path,
        1000 - IMAGE.astype(np.uint16).clip(max=255),
        colormap=np.tile(((1000 - np.arange(65536)) % 256 * 257).astype(np.uint16), (3, 1)),
    ),
    "envi.img": lambda path: write_raster(path, IMAGE, driver="ENVI"),
    "envi": lambda path: write_raster(path, COMPLEX_IMAGE, driver="ENVI"),
    "sicd.ntf": lambda path: write_raster(path, COMPLEX_IMAGE, driver="NITF"),
    "lossless.jp2": lambda path: write_raster(
        path, IMAGE.astype(np.uint16), driver="JP2OpenJPEG", reversible=True, quality=100
    ),
    "IMG-HH-ALPSRP000000000-H1.5": lambda path: write_ceos(path, IMAGE),
    "parts.h5": lambda path: write_hdf5(
        path, {"s_i": IQ_BANDS[0], "s_q": IQ_BANDS[1], "quicklook": IMAGE[::4, ::4]}
    ),
    "interleaved.h5": lambda path: write_hdf5(path, {"S01/SBI": np.dstack(IQ_BANDS)}),
    "unit.hdf5": lambda path: write_hdf5(path, {"image": DECIBELS + 60}, units="dB"),
    "version 7.3.mat": lambda path: write_matlab_hdf5(path, COMPLEX_IMAGE),
    "struct.mat": lambda path: savemat(path, {"target": {"image": COMPLEX_IMAGE, "azimuth": 10}}),
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("is_zipped", [False, True])
def test_every_raster_format_gives_same_magnitudes(tmp_path, name, is_zipped):
    root = tmp_path / "chips"
    root.mkdir()
    WRITERS[name](root / name)
    if is_zipped:
        with zipfile.ZipFile(tmp_path / "a {1}.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            for path in root.iterdir():
                archive.write(path, f"inner/{path.name}")
        root = tmp_path / "a {1}.zip"
    magnitudes = read_pixels(root)
    assert np.allclose(magnitudes / magnitudes.max(), IMAGE / IMAGE.max(), atol=5e-3)


@pytest.mark.parametrize("compression", ["lerc", "jpeg2000"])
def test_rgb_tiff_decodes_with_lerc_and_jpeg2000(tmp_path, compression):
    path = tmp_path / "a.tif"
    if compression == "lerc":
        write_raster(path, GREY_COLOURS, compress="lerc", photometric="rgb")
    else:
        tifffile.imwrite(path, np.dstack(GREY_COLOURS), compression="jpeg2000")
    assert np.array_equal(read_pixels(path), GREY_COLOURS[0])


VALID_MASK = np.pad(np.ones((90, 100), bool), ((19, 19), (14, 14)))
ALPHA = VALID_MASK * np.uint8(255)
GREY = (IMAGE - 1).astype(np.uint8)
BORDER_WRITERS = {
    "-9999.tif": lambda path: write_raster(path, np.where(VALID_MASK, GREY, -9999.0), nodata=-9999),
    "untagged.tif": lambda path: write_raster(path, np.where(VALID_MASK, GREY, np.int16(-32768))),
    "65535.tif": lambda path: write_raster(path, np.where(VALID_MASK, GREY, np.uint16(65535))),
    "nan.tif": lambda path: write_raster(path, np.where(VALID_MASK, GREY, np.nan), nodata=np.nan),
    "lowest.tif": lambda path: write_raster(
        path, np.where(VALID_MASK, GREY, np.finfo(np.float32).min), nodata=np.finfo(np.float32).min
    ),
    "mask.tif": lambda path: write_raster(path, GREY | ~ALPHA, mask=ALPHA),
    "alpha.tif": lambda path: write_raster(path, np.stack([GREY | ~ALPHA, ALPHA]), alpha="yes"),
    "alpha.png": lambda path: save_file(path, np.dstack([GREY & ALPHA] * 3 + [ALPHA])),
    "fill.h5": lambda path: write_hdf5(
        path, {"a": np.where(VALID_MASK, GREY, -1.0)}, _FillValue=-1.0
    ),
}


@pytest.mark.parametrize("name", BORDER_WRITERS)
def test_nodata_pixels_are_replaced_by_background(tmp_path, name):
    path = (tmp_path / name).with_stem("chip")
    BORDER_WRITERS[name](path)
    pixels = read_pixels(path)
    expected = read_pixels(
        save_file(tmp_path / "b.npy", np.where(VALID_MASK, GREY, np.nan)), nodata="nan"
    )
    assert np.array_equal(pixels, expected)
    assert np.array_equal(pixels[VALID_MASK], GREY[VALID_MASK])
    assert pixels[~VALID_MASK].mean() == pytest.approx(GREY[~VALID_MASK].mean(), rel=0.15)


def test_two_decibel_bands_are_not_read_as_iq(tmp_path):
    path = write_raster(tmp_path / "a.tif", np.stack([DECIBELS, DECIBELS.T - 20]))
    assert np.allclose(read_pixels(path, bands="all") * 256, [IMAGE, IMAGE.T / 10], rtol=1e-4)
    with pytest.raises(UserError, match="has no phase"):
        read_pixels(path, channels="real_imaginary")


def test_iq_bands_equal_complex_dtype_in_every_channel_format(tmp_path):
    iq_path = write_raster(tmp_path / "a.tif", IQ_BANDS)
    complex_path = write_raster(tmp_path / "b.tif", COMPLEX_IMAGE)
    for options in {"bands": 0}, {"bands": "all"}, {"channels": "real_imaginary"}:
        assert np.allclose(
            read_pixels(iq_path, **options), read_pixels(complex_path, **options), atol=1e-3
        )


def test_metadata_overrides_intensity_scale_unless_disabled(tmp_path):
    path = write_raster(tmp_path / "a.tif", IMAGE, ["Amplitude_VV"])
    assert np.allclose(read_pixels(path, intensity_scale="power"), IMAGE)
    assert np.allclose(read_pixels(path, intensity_scale="power", use_metadata=False) ** 2, IMAGE)


CORNER_MASK = np.add(*np.indices(IMAGE.shape)) < 20
DECIBEL_RENDERING = ((DECIBELS + 50) * 5.1).round().astype(np.uint8)
# Each case holds samples, band descriptions and values for the placeholders in the error message.
AMBIGUOUS_RASTERS = {
    "corner": (np.where(CORNER_MASK, -9999, IMAGE), [], {}),
    "nan": (np.where(CORNER_MASK, np.nan, IMAGE), [], {}),
    "decibels": (DECIBELS + 30, [], {"intensity_scale": "decibels"}),
    "noise subtracted": (IMAGE**2 - 10, [], {"intensity_scale": "power"}),
    "biased parts": (IQ_BANDS + 1.5, [], {"intensity_scale": "complex"}),
    "rendering": (DECIBEL_RENDERING, ["VV_dB"], {"decibel_range": 50}),
    "mixed bands": (np.stack([IMAGE**2, IMAGE * 0 + 30]), ["Sigma0", "angle"], {"bands": 0}),
}


@pytest.mark.parametrize("name", AMBIGUOUS_RASTERS)
def test_settings_suggested_by_errors_recover_magnitudes(tmp_path, name):
    samples, descriptions, placeholder_values = AMBIGUOUS_RASTERS[name]
    path = write_raster(tmp_path / "a.tif", samples, descriptions)
    settings = {}
    for _ in range(3):
        try:
            magnitudes = read_pixels(path, **settings)
            break
        except UserError as error:
            for key, value in re.findall(r"data\.(\w+)=([-\w.]+)", str(error)):
                settings[key] = placeholder_values.get(key, value) if value.isupper() else value
    assert settings
    assert magnitudes.shape == IMAGE.shape
    assert np.corrcoef(magnitudes[~CORNER_MASK], IMAGE[~CORNER_MASK])[0, 1] > 0.95


@pytest.mark.parametrize("name", ["power.tif", "envi.img", "sicd.ntf", "lossless.jp2", "parts.h5"])
def test_truncated_file_is_reported_and_other_files_are_predicted(tmp_path, trained_run, name):
    save_file(tmp_path / "in" / "sound.png", GREY)
    path = tmp_path / "in" / name
    WRITERS[name](path)
    save_file(path, path.read_bytes()[: path.stat().st_size * 3 // 4])
    with pytest.raises(SystemExit, match=name):
        run_cli("predict", trained_run, path.parent, "--out", tmp_path / "out")
    assert len(read_csv(tmp_path / "out" / "predictions.csv")) == 1


def test_virtual_raster_is_rejected(tmp_path):
    source = write_raster(tmp_path / "source.tif", IMAGE)
    band = f"<SimpleSource><SourceFilename>{source}</SourceFilename></SimpleSource>"
    text = '<VRTDataset rasterXSize="128" rasterYSize="128"><VRTRasterBand dataType="Float32" '
    path = save_file(
        tmp_path / "a.tif", f'{text}band="1">{band}</VRTRasterBand></VRTDataset>'.encode()
    )
    with pytest.raises(UserError, match="none of the supported formats"):
        read_pixels(path)


@given(st.integers(1, 8), st.lists(st.integers(0, 6), min_size=4, max_size=4))
def test_oriented_raster_window_equals_slice_of_full_image(orientation, bounds):
    raster = OrientedRaster(ArrayRaster(np.arange(56).reshape(7, 8)), orientation)
    rows, columns = (slice(min(pair), max(pair) + 1) for pair in (bounds[:2], bounds[2:]))
    window = raster.read_window(rows, columns).bands
    assert np.array_equal(window, raster.read_chip().bands[:, rows, columns])


def assert_finds_targets(detections, labels, scales=(1, 1), offset=0):
    assert [detection.label for detection in detections] == labels
    positions = [(detection.row, detection.column) for detection in detections]
    assert np.abs((np.subtract(positions, offset)) / scales - TARGET_POSITIONS).max() <= 8


@pytest.mark.parametrize(
    ("value", "nodata"), [(-32768, -32768), (65535, 65535), (np.nan, None), (0, None)]
)
def test_nodata_border_does_not_change_detections(
    tmp_path, trained_run, scene_and_labels, value, nodata
):
    scene_pixels, labels = scene_and_labels
    pixels = np.pad(scene_pixels.astype(np.float32), 150, constant_values=value)
    pixels[np.subtract(*np.indices(pixels.shape)) > 330] = value  # Imitate a slanted swath edge.
    path = write_raster(tmp_path / "scene.tif", pixels, nodata=nodata)
    assert_finds_targets(sarmtl.load(trained_run).detect(path), labels, offset=150)


def test_power_scene_requires_intensity_scale(tmp_path, trained_run, scene_and_labels):
    pixels, labels = scene_and_labels
    model = sarmtl.load(trained_run)
    power = pixels.astype(np.float32) ** 2
    path = write_raster(tmp_path / "scene.tif", power)
    with pytest.raises(UserError, match=r"data\.intensity_scale=power"):
        model.detect(path)
    assert_finds_targets(model.detect(path, intensity_scale="power"), labels)
    assert_finds_targets(model.detect(write_raster(path, power, ["Intensity"])), labels)


def test_decibel_rendering_uses_same_range_in_all_tiles(trained_run, scene_and_labels):
    pixels, labels = scene_and_labels
    levels = (np.log10(pixels.clip(1)) / np.log10(255) * 255).round().astype(np.uint8)
    settings = {"intensity_scale": "decibels", "decibel_range": 48.1}
    assert_finds_targets(sarmtl.load(trained_run).detect(levels, **settings), labels)


@pytest.mark.slow
def test_model_trained_on_power_reads_arrays_and_onnx_input_as_power(tmp_path, mstar_directory):
    for path in (mstar_directory / "chips").rglob("*.png"):
        power = np.asarray(Image.open(path), np.float32) ** 2
        save_file(
            tmp_path / "chips" / path.relative_to(mstar_directory / "chips").with_suffix(".npy"),
            power,
        )
    settings = *QUICK_OVERRIDES, f"data.root={tmp_path / 'chips'}"
    with pytest.raises(UserError, match=r"data\.intensity_scale=power"):
        train_run(tmp_path / "refused", *settings)
    run = tmp_path / "run"
    train_run(run, *settings, "data.intensity_scale=power")
    model = sarmtl.load(run)
    crop = IMAGE[48:80, 48:80]
    logits = model.logits(crop**2)
    assert np.allclose(logits, model.logits(crop, intensity_scale="magnitude"), atol=1e-4)
    run_cli("export", run, "--out", tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    probabilities = session.run(None, {session.get_inputs()[0].name: crop[None, None] ** 2})[0]
    assert np.allclose(probabilities, np.exp(logits) / np.exp(logits).sum(), atol=1e-3)


def test_mstar_clutter_scene_is_accepted_by_detect_and_rejected_by_predict(
    tmp_path, trained_run, scene_and_labels
):
    pixels, labels = scene_and_labels
    save_file(tmp_path / "in" / "HB06158", build_clutter_scene(pixels))
    assert_finds_targets(sarmtl.load(trained_run).detect(tmp_path / "in"), labels)
    with pytest.raises(SystemExit, match="skipped as a clutter scene"):
        run_cli("predict", trained_run, tmp_path / "in", "--out", tmp_path / "out")


def test_scene_above_chip_size_limit_is_accepted_only_by_detect(
    tmp_path, trained_run, scene_and_labels, monkeypatch
):
    monkeypatch.setattr("sarmtl.io.raster.MAX_CHIP_PIXELS", 200 * 200)
    pixels, labels = scene_and_labels
    colours = np.stack([pixels] * 3)
    path = write_raster(tmp_path / "a.tif", colours, compress="jpeg", jpeg_quality=98, tiled=True)
    assert_finds_targets(sarmtl.load(trained_run).detect(path), labels)
    with pytest.raises(UserError, match="sarmtl detect"):
        sarmtl.load(trained_run).predict(path)


@pytest.mark.parametrize("scales", [(1, 1), (2, 1.5)])
def test_georeferenced_detections_and_masks_have_correct_coordinates(
    tmp_path, trained_run, scene_and_labels, scales
):
    options = build_utm_options(0.2 / scales[0], 0.2 / scales[1])
    scene_pixels, labels = scene_and_labels
    pixels = zoom(scene_pixels.astype(np.float32), scales, grid_mode=True, mode="mirror").clip(0)
    path = write_raster(tmp_path / "scene.tif", pixels, **options)
    output_directory = tmp_path / "out"
    run_cli("detect", trained_run, path, "--out", output_directory)
    features = json.loads((output_directory / "detections.geojson").read_text())["features"]
    assert [feature["properties"]["predicted"] for feature in features] == labels
    for feature, (row, column) in zip(features, TARGET_POSITIONS, strict=True):
        expected = 530_000 + 0.2 * column, 3_840_000 - 0.2 * row
        longitude, latitude = feature["geometry"]["coordinates"]
        position = np.ravel(transform_points("EPSG:4326", UTM, [longitude], [latitude]))
        assert position == pytest.approx(expected, abs=1.6)
        with rasterio.open(output_directory / feature["properties"]["mask"]) as mask:
            assert mask.crs == UTM
            assert mask.res == pytest.approx(0.2 / np.array(scales[::-1]))
            centre = np.argwhere(mask.read(1) == 1).mean(0)
            assert mask.xy(*centre) == pytest.approx(expected, abs=1.6)


def test_chip_is_resampled_to_training_pixel_spacing(tmp_path, trained_run):
    model = sarmtl.load(trained_run)
    oversampled = zoom(IMAGE, (2, 1), grid_mode=True, mode="mirror").clip(0)
    path = write_raster(tmp_path / "fine.tif", oversampled, **build_utm_options(0.1, 0.2))
    original, from_metadata = model.predict([IMAGE, path])
    (from_argument,) = model.predict(oversampled, pixel_spacing=[0.1, 0.2])
    assert original.label == from_metadata.label == from_argument.label
    assert "resampled" in from_metadata.adjusted
    assert (from_metadata.mask[::2] == original.mask).mean() > 0.98
    run_cli("predict", trained_run, path, "--out", tmp_path / "out")
    with rasterio.open(next((tmp_path / "out" / "masks").glob("*.png"))) as mask:
        assert mask.crs == UTM
        assert mask.shape == oversampled.shape


def test_sicd_pixel_spacing_is_read_from_xml_segment(tmp_path, trained_run):
    xml = b"<SICD><Grid><Row><SS>20</SS></Row><Col><SS>30</SS></Col></Grid></SICD>"
    header = "01U" + " " * 166 + "0000"
    segment = f"XML_DATA_CONTENT={header}{xml.decode()}"
    path = write_raster(tmp_path / "a.ntf", COMPLEX_IMAGE, driver="NITF", des=segment)
    with pytest.raises(UserError, match=r"20×30 m.*scale=1"):
        sarmtl.load(trained_run).predict(path)
    assert sarmtl.load(trained_run).predict(path, scale=1)[0].status == "ok"


def test_zipped_sentinel_1_product_loads_as_one_multiband_scene(
    tmp_path, trained_run, scene_and_labels
):
    scene_pixels, labels = scene_and_labels
    height, width = scene_pixels.shape
    control_points = [  # The scene crosses the antimeridian.
        GroundControlPoint(row, column, (179.95 + column * 1e-4 + 180) % 360 - 180, -row * 1e-4)
        for row in (0, height)
        for column in (0, width / 2, width)
    ]
    polarisation_bands = {"vv": scene_pixels, "vh": np.full_like(scene_pixels, 9)}
    path = tmp_path / "S1A.zip"
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("S1A.SAFE/manifest.safe", "<xfdu/>")
        archive.write(save_file(tmp_path / "a.png", GREY), "S1A.SAFE/preview/quick-look.png")
        for number, (name, pixels) in enumerate(polarisation_bands.items()):
            band = pixels.astype(np.uint16) + 1
            write_raster(tmp_path / "a.tif", band, gcps=control_points, crs="EPSG:4326")
            member = f"S1A.SAFE/measurement/s1a-iw-grd-{name}-20200101t000000-00{number}.tiff"
            archive.write(tmp_path / "a.tif", member)
    model = sarmtl.load(trained_run)
    with pytest.raises(UserError, match=r"0: VH amplitude, 1: VV amplitude.*data\.bands"):
        model.detect(path)
    with pytest.raises(UserError, match=r"11\.1×11\.1 m.*scale=1"):
        model.detect(path, bands=1)
    detections = model.detect(path, polarisations="VV", scale=1)
    assert_finds_targets(detections, labels)
    longitudes = [detection.longitude for detection in detections]
    assert longitudes == pytest.approx([179.98, -179.948, 179.959, -179.933], abs=2e-3)
