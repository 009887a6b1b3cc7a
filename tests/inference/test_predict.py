"""Tests of prediction through the command line, the Python API and ONNX exports."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from helpers import (
    QUICK_OVERRIDES,
    REPOSITORY,
    encode_phoenix,
    render_sample_chip,
    save_file,
    train_run,
)
from PIL import Image

import sarmtl
from sarmtl import hardware
from sarmtl.cli import main
from sarmtl.data.cropping import crop_centre
from sarmtl.errors import UserError
from sarmtl.inference import batching
from sarmtl.io.storage import read_csv
from sarmtl.tasks import View


def run_predict_command(run, output_directory, *inputs):
    main(["predict", str(run), *map(str, inputs), "--out", str(output_directory)])
    return read_csv(output_directory / "predictions.csv")


def test_predict_command_and_python_api_reproduce_run_predictions(tmp_path, trained_run):
    recorded_rows = read_csv(trained_run / "predictions.csv")
    paths = [row["path"] for row in recorded_rows]
    rows = run_predict_command(trained_run, tmp_path, *paths)
    assert [row["predicted"] for row in rows] == [row["predicted"] for row in recorded_rows]
    probabilities = [float(rows[0][f"p({name})"]) for name in ("BMP2", "BTR70", "T72")]
    assert sum(probabilities) == pytest.approx(1, abs=1e-5)
    model = sarmtl.load(trained_run)
    stack = np.stack([Image.open(path) for path in paths])
    expected = [float(row["confidence"]) for row in recorded_rows]
    for inputs in paths, stack, stack[:, None] * 0.01j:
        predictions = model.predict(inputs, exact=True)
        assert [prediction.confidence for prediction in predictions] == pytest.approx(
            expected, abs=1e-4
        )
    assert [prediction.confidence for prediction in model.predict(stack)] == pytest.approx(
        expected, abs=0.05
    )
    assert len(model.predict(stack[0])) == len(model.predict(paths[0])) == 1


def test_masks_use_one_view_by_default_and_all_views_when_exact(trained_run, monkeypatch):
    monkeypatch.setattr(hardware, "has_bfloat16", lambda _: False)
    model = sarmtl.load(trained_run)
    crops = np.stack([crop_centre(render_sample_chip(index)[0], model.crop) for index in range(12)])
    default_masks = np.stack(
        [prediction.mask for prediction in model.predict(crops, adjust=False, exact=False)]
    )
    exact_masks = np.stack(
        [prediction.mask for prediction in model.predict(crops, adjust=False, exact=True)]
    )
    single_view_masks = model.run(crops[:, None], views=[View()])["segmentation"]
    all_view_masks = model.run(crops[:, None], views=None)["segmentation"]
    assert np.array_equal(default_masks, single_view_masks)
    assert np.array_equal(exact_masks, all_view_masks)
    assert 0 < np.mean(default_masks != exact_masks) < 0.05


def test_predict_is_thread_safe(trained_run):
    model = sarmtl.load(trained_run)
    chips = [render_sample_chip(index)[0] for index in range(24)]

    def predict_scores(chip):
        (prediction,) = model.predict(chip, adjust=False)
        return prediction.familiarity, prediction.confidence

    with ThreadPoolExecutor(4) as executor:
        parallel_scores = list(executor.map(predict_scores, chips))
        serial_scores = list(map(predict_scores, chips))
        np.testing.assert_allclose(parallel_scores, serial_scores, rtol=1e-3)


def test_batch_padding_does_not_change_outputs(trained_run, monkeypatch):
    gpu = torch.device("cuda")
    compute_padded_size = batching.compute_padded_batch_size
    model = sarmtl.load(trained_run)
    padded_sizes = [compute_padded_size(count, gpu) for count in (1, 2, 16, 17, 512)]
    assert padded_sizes == [1, 16, 16, 32, 512]
    model.spec = model.network.spec = model.spec.model_copy(update={"depression": (17, 17)})
    crops = np.stack(
        [crop_centre(render_sample_chip(index)[0], model.crop)[None] for index in range(3)]
    )
    expected = model.run(crops, depressions=[17, 45, 60])
    monkeypatch.setattr(
        batching, "compute_padded_batch_size", lambda count, _: compute_padded_size(count, gpu)
    )
    for name, output in model.run(crops, depressions=[17, 45, 60]).items():
        np.testing.assert_allclose(output, expected[name], atol=1e-4)


@pytest.mark.parametrize("shape", [(193, 192), (129, 128), (54, 54), (55, 170)])
def test_masks_match_input_size_and_position(tmp_path, trained_run, shape):
    top, left = ((size - 128) // 2 for size in shape)
    image, true_mask = (
        np.pad(array, 64, "edge")[64 - top :, 64 - left :][: shape[0], : shape[1]]
        for array in render_sample_chip(12)
    )
    (row,) = run_predict_command(
        trained_run, tmp_path / "out", save_file(tmp_path / "chip.015", encode_phoenix(image))
    )
    mask, overlay = (
        np.asarray(Image.open(tmp_path / "out" / row[column])) for column in ("mask", "overlay")
    )
    assert mask.shape == overlay.shape == shape
    assert np.argwhere(mask == 1).mean(0) == pytest.approx(
        np.argwhere(true_mask == 1).mean(0), abs=2
    )


def test_duplicate_names_do_not_collide_and_bad_files_are_skipped(tmp_path, trained_run):
    for index, name in enumerate(["a/x/1.png", "a/x/1.jpg", "b/x/1.png"]):
        save_file(tmp_path / name, render_sample_chip(index)[0])
    shutil.make_archive(tmp_path / "a" / "x", "zip", tmp_path / "b" / "x")
    save_file(tmp_path / "a/x/0.png", b"stub")
    with pytest.raises(SystemExit, match=r"0\.png"):
        run_predict_command(
            trained_run,
            tmp_path / "out",
            tmp_path / "a",
            tmp_path / "b",
            tmp_path / "b/x/1.png",
            tmp_path / "absent",
        )
    rows = read_csv(tmp_path / "out/predictions.csv")
    mask_paths = list(tmp_path.rglob("*.mask.png"))
    assert len(rows) == len(mask_paths) == 4
    assert len(read_csv(tmp_path / "out/failures.csv")) == 2


def test_predict_does_not_overwrite_run_directory(trained_run, mstar_directory):
    with pytest.raises(SystemExit, match="never overwritten"):
        run_predict_command(trained_run, trained_run, mstar_directory / "chips")


def export_and_load_onnx(run, output_directory):
    main(["export", str(run), "--out", str(output_directory / "model.onnx")])
    assert [path.name for path in output_directory.iterdir()] == ["model.onnx"]
    assert str(REPOSITORY).encode() not in (output_directory / "model.onnx").read_bytes()
    return onnxruntime.InferenceSession(output_directory / "model.onnx")


def test_onnx_export_reproduces_run_predictions(tmp_path, trained_run):
    session = export_and_load_onnx(trained_run, tmp_path)
    classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    recorded_rows = read_csv(trained_run / "predictions.csv")
    crops = np.stack(
        [crop_centre(np.asarray(Image.open(row["path"])), 64) for row in recorded_rows]
    )
    feed = {"magnitudes": crops[:, None].astype(np.float32)}
    probabilities, masks, status, familiarity = session.run(None, feed)
    statuses = json.loads(session.get_modelmeta().custom_metadata_map["statuses"])
    assert [statuses[index] for index in status] == [row["status"] for row in recorded_rows]
    assert familiarity == pytest.approx(
        [float(row["familiarity"]) for row in recorded_rows], abs=1e-3
    )
    blank_status = session.run(["status"], {"magnitudes": np.zeros((1, 1, 64, 64), np.float32)})[0]
    assert statuses[blank_status[0]] == "no_target"
    labels = [classes[index] for index in probabilities.argmax(1)]
    assert labels == [row["predicted"] for row in recorded_rows]
    expected_masks = sarmtl.load(trained_run).run(crops[:, None])["segmentation"]
    assert (masks.argmax(1) == expected_masks).mean() > 0.9999
    with pytest.raises(Exception, match="convert decibels"):
        session.run(None, {"magnitudes": 20 * np.log10(crops[:, None] / np.float32(255) + 1e-3)})
    opsets = onnx.load(tmp_path / "model.onnx").opset_import
    assert [(opset.domain, opset.version) for opset in opsets] == [("", 18)]
    export_and_load_onnx(trained_run, tmp_path)  # Re-exporting the same model is allowed.


@pytest.mark.slow
def test_best_experiment_exports_with_test_time_augmentation(tmp_path):
    train_run(tmp_path / "run", *QUICK_OVERRIDES, "experiment=best", "trainer.max_epochs=1")
    crops = np.stack([crop_centre(render_sample_chip(index)[0], 32) for index in range(3)])
    session = export_and_load_onnx(tmp_path / "run", tmp_path / "out")
    probabilities, *_ = session.run(None, {"magnitudes": crops[:, None].astype(np.float32)})
    expected = sarmtl.load(tmp_path / "run").run(crops[:, None])["recognition"]
    assert np.allclose(probabilities, expected, atol=1e-4)


@pytest.mark.slow
def test_tai_sarnet_exports_without_masks(tmp_path):
    train_run(
        tmp_path / "run",
        *QUICK_OVERRIDES,
        "experiment=soc_tai",
        "data.crop=48",
        "trainer.max_epochs=1",
    )
    session = export_and_load_onnx(tmp_path / "run", tmp_path / "out")
    assert [output.shape for output in session.get_outputs()] == [
        ["batch", 3],
        ["batch"],
        ["batch"],
    ]


def test_ambiguous_two_plane_array_is_rejected(trained_run):
    model = sarmtl.load(trained_run)
    planes = np.stack([render_sample_chip(0)[0], render_sample_chip(9)[0]])
    with pytest.raises(UserError, match="two chips, or one with two bands"):
        model.predict(planes)
    assert len(model.predict(planes[:, None])) == len(model.predict(list(planes))) == 2


def test_bands_option_selects_band_of_file(tmp_path, trained_run):
    two_band_path = save_file(
        tmp_path / "both.npy", np.dstack([render_sample_chip(9)[0], render_sample_chip(0)[0]])
    )
    with pytest.raises(SystemExit, match=r"(?s)data\.bands=NUMBER.*--data NAME=VALUE"):
        run_predict_command(trained_run, tmp_path / "refused", two_band_path)
    (row,) = run_predict_command(trained_run, tmp_path / "out", two_band_path, "--data", "bands=1")
    expected = sarmtl.load(trained_run).predict(render_sample_chip(0)[0])[0].confidence
    assert float(row["confidence"]) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("channel_format", ["magnitude_phase", "real_imaginary"])
@pytest.mark.slow
def test_complex_channels_work_from_phoenix_files_to_onnx(tmp_path, channel_format):
    root = tmp_path / "chips"
    for index in range(12):
        phase = np.random.default_rng(index).uniform(0, 6.28, (128, 128))
        save_file(
            root / "ab"[index % 2] / f"{index}.raw",
            encode_phoenix(render_sample_chip(index)[0], phase=phase),
        )
    run = tmp_path / "run"
    options = *QUICK_OVERRIDES, "experiment=fast", "protocol=folders"
    train_run(
        run, *options, f"data.root={root}", f"data.channels={channel_format}", "loss.segmentation=1"
    )
    (row,) = run_predict_command(run, tmp_path / "out", root / "b" / "11.raw")
    model = sarmtl.load(run)
    complex_image = render_sample_chip(11)[0] * np.exp(1j * phase)
    (prediction,) = model.predict(complex_image)
    assert prediction.image.shape == (2, 128, 128)
    assert prediction.mask.shape == (128, 128)
    assert prediction.confidence == pytest.approx(float(row["confidence"]), abs=2e-3)
    assert not np.allclose(
        model.logits(complex_image), model.logits(complex_image.conj()), atol=1e-3
    )
    assert np.allclose(model.logits(complex_image), model.logits(complex_image * 1e-3), atol=1e-3)
    crop = crop_centre(prediction.image, 32)[None]
    probabilities, *_ = export_and_load_onnx(run, tmp_path / "onnx").run(None, {"magnitudes": crop})
    assert probabilities.max() == pytest.approx(prediction.confidence, abs=1e-4)
    main(["audit", str(run)])
    assert json.loads((run / "audit.json").read_text())["count"] == 2
