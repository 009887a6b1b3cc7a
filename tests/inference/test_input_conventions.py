"""Tests that arrays, files, mixed directories and ONNX exports give consistent predictions."""

import json

import numpy as np
import onnxruntime
import pytest
from cases import SAMPLE_NAME_PATTERN, SCENE_NAME_PATTERN
from helpers import (
    QUICK_OVERRIDES,
    read_results_json,
    render_sample_chip,
    run_cli,
    save_file,
    train_run,
)
from scipy.io import savemat

import sarmtl
from sarmtl.datasets.mstar.published import find_published_result
from sarmtl.io.storage import read_csv


def write_sample_chip(root, label, source, depression, index):
    """Write a simulated chip as SAMPLE stores it, with the shadow to the left."""
    path = root / f"{SAMPLE_NAME_PATTERN.format(label, source, depression, index)}.mat"
    path.parent.mkdir(parents=True, exist_ok=True)
    savemat(path, {"complex_img": render_sample_chip(index)[0].T * np.exp(1j)})
    return path


@pytest.fixture(scope="module")
def sample_run(tmp_path_factory):
    root = tmp_path_factory.mktemp("sample")
    for index in range(16):
        source, depression = ("synth", 16) if index < 12 else ("real", 17)
        label = ("m1", "m2")[index % 2]
        path = write_sample_chip(root / "chips", label, source, depression, index)
        save_file(root / "chips" / "qpm" / f"{path.stem}.png", render_sample_chip(index + 20)[0])
    options = "protocol=sample", f"data.root={root / 'chips'}", "data.rendering=complex"
    train_run(root / "run", *QUICK_OVERRIDES, *options, "data.crop=64", "recipe.least_crops=128")
    return root / "run"


@pytest.mark.slow
def test_sample_model_orients_arrays_plain_files_and_onnx_input_consistently(tmp_path, sample_run):
    model = sarmtl.load(sample_run)
    array = render_sample_chip(30)[0].T
    path = write_sample_chip(tmp_path, "m1", "real", 16, 30)
    inputs = [path, array, save_file(tmp_path / "plain.npy", array)]
    for task in "recognition", "segmentation":
        from_file, *others = model.logits(inputs, task)
        assert np.allclose(others, from_file, atol=1e-4)
    from_file, *others = model.predict(inputs, exact=True)
    assert all(
        np.array_equal(prediction.mask, from_file.mask) and not prediction.adjusted
        for prediction in others
    )

    run_cli("export", sample_run, "--out", tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    feed = {"magnitudes": array[None, None, 32:96, 32:96].astype(np.float32)}
    probabilities, masks = session.run(["probabilities", "mask_probabilities"], feed)
    assert probabilities[0] == pytest.approx(list(from_file.probabilities.values()), abs=1e-4)
    assert np.mean(masks[0].argmax(0) == from_file.mask[32:96, 32:96]) > 0.999
    assert json.loads(session.get_modelmeta().custom_metadata_map["trained_on_simulated"])


def test_complex_channels_select_sample_mat_files(sample_run):
    data = {"root": sample_run.parent / "chips", "channels": "real_imaginary"}
    split = sarmtl.datamodule(*QUICK_OVERRIDES, "protocol=sample", data=data).split
    assert {chip.file.suffix for chip in split.chips.chips} == {".mat"}


@pytest.mark.parametrize("image_count", [2, 30])
@pytest.mark.parametrize("extra_format", ["stack", "sample", "opensarship", "mat"])
def test_file_of_another_format_does_not_hide_chips(
    tmp_path, trained_run, extra_format, image_count
):
    root = tmp_path / "in"
    image = render_sample_chip(40)[0]
    extra_count = 1
    for index in range(image_count):
        save_file(root / f"{index}.jpg", render_sample_chip(index)[0])
    if extra_format == "stack":
        stack_path = save_file(root / "stack.npy", np.stack([image] * 33))
        extra_count = len(np.load(stack_path))
    elif extra_format == "sample":
        write_sample_chip(root, "m1", "real", 17, 40)
    elif extra_format == "opensarship":
        save_file(
            root / SCENE_NAME_PATTERN.format("GRDH", "SV") / "Patch" / "Cargo_x1_y2.tif", image
        )
    else:
        savemat(root / "chip.mat", {"image": image})
        savemat(root / "labels.mat", {"labels": np.arange(30)})
    run_cli("predict", trained_run, root, "--no-masks", "--out", tmp_path / "out")
    assert len(read_csv(tmp_path / "out" / "predictions.csv")) == image_count + extra_count
    assert len(sarmtl.load(trained_run).logits(root)) == image_count + extra_count


@pytest.mark.slow
def test_onnx_matches_pytorch_on_zero_input_and_rejects_infinity(tmp_path, trained_run):
    run_cli("export", trained_run, "--out", tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    crop = np.zeros((1, 1, 64, 64), np.float32)
    expected = sarmtl.load(trained_run).run(crop)
    probabilities, status = session.run(["probabilities", "status"], {"magnitudes": crop})
    assert np.allclose(probabilities, expected["recognition"], atol=1e-4)
    assert status == expected["status"] == 2
    crop[0, 0, 3, 3] = np.inf
    with pytest.raises(Exception, match="infinite"):
        session.run(None, {"magnitudes": crop})


@pytest.mark.parametrize(
    "content",
    [
        "test: {depressions: [15], serials: {T72: [132]}}",
        "dataset: mstar\ntest: {label: T72, depression: 15}",
    ],
)
def test_protocol_without_train_split_evaluates_but_cannot_train(
    tmp_path, trained_run, mstar_directory, content
):
    protocol = save_file(tmp_path / "only_test.yaml", content.encode())
    run_cli("evaluate", trained_run, "--protocol", protocol, "--out", tmp_path / "out")
    assert read_results_json(tmp_path / "out")["counts"]["test"] == 20
    with pytest.raises(sarmtl.errors.UserError, match="no training chips"):
        train_run(
            tmp_path / "run",
            *QUICK_OVERRIDES,
            f"protocol={protocol}",
            f"data.root={mstar_directory / 'chips'}",
        )


def test_published_result_requires_matching_training_set():
    assert find_published_result("eoc_d", {"trained_on": "soc"}) is None
    assert find_published_result("soc_variants", {"trained_on": "soc"})["accuracy"] == 0.9797
