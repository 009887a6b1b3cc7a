"""Runs and sweeps stored with format 1 still load. `stored/make_format_1.py` generated them."""

import json
import shutil

import numpy as np
import onnxruntime
import pytest
import torch
from cases import FORMAT_1_DIRECTORY
from helpers import REPOSITORY, read_results_json, run_cli, run_python, save_file, train_run
from probes import PICTURES, named_weights

import sarmtl
from sarmtl.io.storage import read_csv

EXPECTED = dict(np.load(FORMAT_1_DIRECTORY / "expected.npz"))
BACKBONES = json.loads((FORMAT_1_DIRECTORY / "backbones.json").read_text())
RUN_NAMES = ["finished", "best", "plugin", "sweep/0"]


@pytest.fixture
def stored_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("SARMTL_PLUGINS", str(REPOSITORY / "examples" / "tiny.py"))
    return shutil.copytree(FORMAT_1_DIRECTORY, tmp_path / "stored")


def read_labels(directory):
    return [(row["path"], row["predicted"]) for row in read_csv(directory / "predictions.csv")]


@pytest.mark.parametrize("run", RUN_NAMES)
def test_evaluate_reproduces_stored_labels_and_scores(tmp_path, stored_directory, run):
    run_cli("evaluate", stored_directory / run, "--out", tmp_path / "out")
    expected = read_results_json(stored_directory / run)
    actual = read_results_json(tmp_path / "out")
    assert read_labels(tmp_path / "out") == read_labels(stored_directory / run)
    assert actual["confusion"] == expected["confusion"]
    assert actual["iou"] == pytest.approx(expected["iou"], abs=1e-3)


@pytest.mark.parametrize("run", RUN_NAMES)
def test_predict_reproduces_stored_outputs(tmp_path, stored_directory, run, capsys):
    predictions = sarmtl.load(stored_directory / run).predict(EXPECTED["pictures"])
    probabilities = [list(prediction.probabilities.values()) for prediction in predictions]
    expected_probabilities = EXPECTED[f"{run} probabilities"]
    assert np.allclose(probabilities, expected_probabilities, atol=1e-4)
    if f"{run} masks" in EXPECTED:
        masks = [prediction.mask for prediction in predictions]
        assert np.mean(masks == EXPECTED[f"{run} masks"]) > 0.9999
    chip = save_file(tmp_path / "chip.png", EXPECTED["pictures"][0])
    run_cli("predict", stored_directory / run, chip, "--out", tmp_path / "out")
    (row,) = read_csv(tmp_path / "out" / "predictions.csv")
    assert float(row["confidence"]) == pytest.approx(expected_probabilities[0].max(), abs=1e-4)
    assert row["status"] == "unchecked"
    assert "cannot check" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="format-1 model cannot"):
        run_cli("detect", stored_directory / run, chip, "--out", tmp_path / "scene")


@pytest.mark.slow
def test_onnx_export_reproduces_stored_probabilities(tmp_path, stored_directory):
    run_cli("export", stored_directory / "finished", "--out", tmp_path / "model.onnx")
    crops = EXPECTED["pictures"][:, None, 40:88, 40:88].astype(np.float32)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (probabilities,) = session.run(["probabilities"], {"magnitudes": crops})
    assert np.allclose(probabilities, EXPECTED["finished probabilities"], atol=1e-4)


def test_stored_run_is_usable_as_transfer_source(tmp_path, stored_directory):
    model_overrides = "experiment=best", "model.width=4", "data.crop=48", "trainer.max_epochs=1"
    transfer_overrides = "transfer=run", f"transfer.source={stored_directory / 'best'}"
    data_overrides = "protocol=eoc_d", "data.simulated_chips=4", "recipe.least_crops=0"
    results = train_run(tmp_path / "run", *model_overrides, *transfer_overrides, *data_overrides)
    assert results["transfer"]["classes"] == ["BMP2", "BTR70", "T72"]


def test_resumed_run_matches_uninterrupted_run(tmp_path, stored_directory):
    train_run(tmp_path / "unused", f"resume={stored_directory / 'killed'}")
    resumed = read_results_json(stored_directory / "killed")
    uninterrupted = read_results_json(stored_directory / "finished")
    for key in ("train_loss", "val_loss"):  # The tolerance allows for CPU-dependent rounding.
        assert [epoch[key] for epoch in resumed["history"]] == pytest.approx(
            [epoch[key] for epoch in uninterrupted["history"]], rel=2e-3
        )
    assert read_labels(stored_directory / "killed") == read_labels(stored_directory / "finished")


@pytest.mark.slow
def test_stored_sweep_continues_with_additional_seed(stored_directory):
    settings = (
        "experiment=fast model.width=4 protocol=three_class data.root=simulated "
        "data.simulated_chips=16 data.crop=48 recipe.least_crops=192 recipe.batch_size=16 "
        "trainer.max_epochs=8 trainer.precision=32 trainer.accelerator=cpu seed=0,1,2 "
        "augment.clutter=0 augment.shade=0"  # The upgrade overrides of experiment=fast.
    )
    process = run_python(
        "-m", "sarmtl.train", "-m", *settings.split(), "hydra.sweep.dir=sweep", cwd=stored_directory
    )
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("already finished") == 2, process.stderr
    assert [row["seeds"] for row in read_csv(stored_directory / "sweep" / "table.csv")] == ["3"]
    assert "Only 1 of the 3 seeds recorded FLOPs." in process.stdout


@pytest.mark.parametrize("name", BACKBONES)
def test_backbone_reproduces_stored_outputs(tmp_path, name):
    spec = {"model": {"name": name}, "classes": list("abc"), "crop": 64, "mask_labels": 3}
    checkpoint = torch.load(FORMAT_1_DIRECTORY / "finished" / "model.ckpt")
    checkpoint["spec"] |= spec | {"mirror": False}
    checkpoint["state_dict"] = named_weights(BACKBONES[name]["shapes"])
    torch.save(checkpoint, tmp_path / "model.ckpt")
    predictions = sarmtl.load(tmp_path).predict(list(PICTURES))
    probabilities = [list(prediction.probabilities.values()) for prediction in predictions]
    assert np.allclose(probabilities, BACKBONES[name]["probabilities"], atol=1e-4)
    areas = np.bincount(np.ravel([prediction.mask for prediction in predictions]), minlength=3)
    assert areas == pytest.approx(BACKBONES[name]["mask_areas"], abs=2)
