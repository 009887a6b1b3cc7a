"""Runs and sweeps stored with format 2 still load. `stored/make_format_2.py` generated them."""

import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from cases import resize_image
from helpers import REPOSITORY, read_results_json, run_cli, run_python, save_file, train_run

import sarmtl
from sarmtl.io.storage import read_csv

STORED = Path(__file__).parents[1] / "stored" / "format-2"
EXPECTED = dict(np.load(STORED / "expected.npz"))
RUN_NAMES = ["finished", "self-trained", "clutter", "plugin", "sweep/0"]


@pytest.fixture
def stored_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("SARMTL_PLUGINS", str(REPOSITORY / "examples" / "tracked_task.py"))
    return shutil.copytree(STORED, tmp_path / "stored")


def read_labels(directory):
    rows = read_csv(directory / "predictions.csv")
    return [(row["path"], row["predicted"], row["status"]) for row in rows]


@pytest.mark.parametrize("run", RUN_NAMES)
def test_evaluate_reproduces_stored_labels_and_scores(tmp_path, stored_directory, run):
    run_cli("evaluate", stored_directory / run, "--out", tmp_path / "out")
    expected = read_results_json(stored_directory / run)
    actual = read_results_json(tmp_path / "out")
    assert read_labels(tmp_path / "out") == read_labels(stored_directory / run)
    assert actual["confusion"] == expected["confusion"]
    assert actual["iou"] == pytest.approx(expected["iou"], abs=1e-3)
    for task in expected["units"]:
        for metric in expected["units"][task]:
            assert actual[task][metric] == pytest.approx(expected[task][metric], abs=1e-2)


@pytest.mark.parametrize("run", RUN_NAMES)
def test_predict_reproduces_stored_outputs(tmp_path, stored_directory, run):
    predictions = sarmtl.load(stored_directory / run).predict(EXPECTED["pictures"], exact=True)
    probabilities = [list(prediction.probabilities.values()) for prediction in predictions]
    assert np.allclose(probabilities, EXPECTED[f"{run} probabilities"], atol=1e-4)
    statuses = [prediction.status for prediction in predictions]
    assert statuses == EXPECTED[f"{run} statuses"].tolist()
    if f"{run} masks" in EXPECTED:
        masks = [prediction.mask for prediction in predictions]
        assert np.mean(masks == EXPECTED[f"{run} masks"]) > 0.9999
    for task in predictions[0].values:
        values = [prediction.values[task] for prediction in predictions]
        assert np.allclose(values, EXPECTED[f"{run} {task}"], atol=1e-2)
    chip = save_file(tmp_path / "chip.png", EXPECTED["pictures"][0])
    run_cli("predict", stored_directory / run, chip, "--out", tmp_path / "out")
    (row,) = read_csv(tmp_path / "out" / "predictions.csv")
    assert (row["predicted"], row["status"]) == (predictions[0].label, predictions[0].status)


@pytest.mark.parametrize("transform", [np.transpose, lambda image: resize_image(image, 368)])
def test_predict_adjusts_transformed_images(stored_directory, transform):
    model = sarmtl.load(stored_directory / "finished")
    images = EXPECTED["pictures"]
    expected_labels = [prediction.label for prediction in model.predict(images)]
    predictions = model.predict([transform(image) for image in images])
    assert [prediction.label for prediction in predictions] == expected_labels
    assert all(prediction.adjusted for prediction in predictions)


@pytest.mark.parametrize("run", ["finished", "clutter"])
def test_detect_locates_pasted_target(stored_directory, run):
    scene = np.random.default_rng(0).rayleigh(np.median(EXPECTED["pictures"][0]) / 1.18, (384, 384))
    scene[100:228, 200:328] = EXPECTED["pictures"][0]
    (detection,) = sarmtl.load(stored_directory / run).detect(scene)
    assert np.hypot(detection.row - 164, detection.column - 264) < 12


@pytest.mark.parametrize("run", ["finished", "plugin"])
@pytest.mark.slow
def test_onnx_export_reproduces_stored_probabilities(tmp_path, stored_directory, run):
    run_cli("export", stored_directory / run, "--out", tmp_path / "model.onnx")
    crops = EXPECTED["pictures"][:, None, 32:96, 32:96].astype(np.float32)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (probabilities,) = session.run(["probabilities"], {"magnitudes": crops})
    assert np.allclose(probabilities, EXPECTED[f"{run} probabilities"], atol=1e-4)


def test_resumed_self_training_continues_with_its_stored_pseudo_labels(tmp_path, stored_directory):
    train_run(tmp_path / "unused", f"resume={stored_directory / 'killed'}")
    resumed = read_results_json(stored_directory / "killed")
    uninterrupted = read_results_json(stored_directory / "self-trained")
    assert len(resumed["history"]) == len(uninterrupted["history"])
    # The fifth epoch is the first after resuming. Later ones use the current pseudo-label rule.
    # The tolerance allows for CPU-dependent rounding.
    assert [epoch["train_loss"] for epoch in resumed["history"][:5]] == pytest.approx(
        [epoch["train_loss"] for epoch in uninterrupted["history"][:5]], rel=2e-2
    )
    assert any(row["trained_as"] for row in read_csv(stored_directory / "killed/model_labels.csv"))


@pytest.mark.slow
def test_stored_sweep_continues_with_additional_seed(stored_directory):
    settings = (
        "experiment=fast model.width=4 protocol=three_class data.root=simulated "
        "data.simulated_chips=16 data.crop=64 recipe.least_crops=192 recipe.batch_size=16 "
        "trainer.max_epochs=8 trainer.precision=32 trainer.accelerator=cpu seed=0,1,2 "
        "augment.clutter=0 augment.shade=0"  # The upgrade overrides of experiment=fast.
    )
    process = run_python(
        "-m", "sarmtl.train", "-m", *settings.split(), "hydra.sweep.dir=sweep", cwd=stored_directory
    )
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("already finished") == 2
    assert [row["seeds"] for row in read_csv(stored_directory / "sweep" / "table.csv")] == ["3"]
