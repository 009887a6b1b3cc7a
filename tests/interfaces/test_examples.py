"""Each example runs with the command in its docstring, without changes to the package."""

import ast
import json
import re
import shlex

import numpy as np
import onnxruntime
import pytest
from helpers import (
    QUICK_OVERRIDES,
    REPOSITORY,
    have_same_weights,
    read_results_json,
    render_sample_chip,
    run_cli,
    run_train_command,
    save_file,
    train_run,
)

import sarmtl
from sarmtl import plugins
from sarmtl.datasets import DATASETS
from sarmtl.errors import UserError
from sarmtl.io.storage import read_csv
from sarmtl.models import BACKBONES
from sarmtl.tasks import TASKS

EXAMPLES = REPOSITORY / "examples"


@pytest.fixture
def run_example(tmp_path, monkeypatch):
    def run_documented_command(name, *overrides, data_root=None, base_overrides=QUICK_OVERRIDES):
        docstring = ast.get_docstring(ast.parse((EXAMPLES / name).read_text()))
        plugin, arguments = re.search(
            r"SARMTL_PLUGINS=(\S+) python -m sarmtl.train(.*)", docstring
        ).groups()
        monkeypatch.setenv("SARMTL_PLUGINS", str(REPOSITORY / plugin))
        arguments = arguments.replace("examples/", f"{EXAMPLES}/").replace("DIR", str(data_root))
        run_train_command(
            *shlex.split(arguments),
            *base_overrides,
            *overrides,
            f"hydra.run.dir={tmp_path / 'run'}",
        )
        return read_results_json(tmp_path / "run")

    original_registries = [(registry, dict(registry)) for registry in (BACKBONES, TASKS, DATASETS)]
    yield run_documented_command
    plugins._plugin_sources_by_path.clear()
    for registry, entries in original_registries:
        registry.clear()
        registry.update(entries)


def test_examples_are_shorter_than_40_lines():
    assert max(len(path.read_text().splitlines()) for path in EXAMPLES.glob("*.py")) < 40


@pytest.mark.slow
def test_timm_backbone_trains_and_extracts_features(tmp_path, run_example):
    results = run_example(
        "timm_backbone.py", "trainer.max_epochs=1", "data.channels=magnitude_phase"
    )
    assert results["parameters"] > 11e6
    assert results["iou"]["target"] is not None
    assert sarmtl.load(tmp_path / "run").features(render_sample_chip()[0] * 1j).shape == (1, 512)


@pytest.mark.parametrize("name", ["tversky_loss.py", "augmentations.py", "geometric_weighting.py"])
def test_training_plugin_changes_weights_and_is_absent_from_checkpoint(
    tmp_path, run_example, monkeypatch, name
):
    history = run_example(name, "trainer.max_epochs=5")["history"]
    assert history[-1]["train_loss"] < history[0]["train_loss"]
    monkeypatch.delenv("SARMTL_PLUGINS")
    train_run(tmp_path / "plain", *QUICK_OVERRIDES, "trainer.max_epochs=5")
    assert not have_same_weights(tmp_path / "run", tmp_path / "plain")
    assert name.removesuffix(".py").encode() not in (tmp_path / "run" / "model.ckpt").read_bytes()


@pytest.mark.slow
def test_custom_task_is_logged_scored_compared_predicted_and_exported(
    tmp_path, run_example, report_rendering
):
    overrides = "experiment=fast", "data.val_fraction=0.3", "recipe.least_crops=256", "data.crop=64"
    results = run_example(
        "tracked_task.py", *overrides, "data.simulated_chips=20", "trainer.max_epochs=6"
    )
    run = tmp_path / "run"
    assert results["tracked"]["accuracy"] > 0.8
    assert {"train_tracked_loss", "val_tracked_accuracy"} < results["history"][0].keys()
    assert "Tracked, accuracy" in (run / "report.html").read_text()
    run_cli("report", run, "--out", tmp_path / "table.csv")
    (row,) = read_csv(tmp_path / "table.csv")
    assert float(row["tracked_accuracy_mean"]) == results["tracked"]["accuracy"]

    image, _ = render_sample_chip()
    run_cli("predict", run, save_file(tmp_path / "t72.png", image), "--out", tmp_path / "out")
    (row,) = read_csv(tmp_path / "out" / "predictions.csv")
    prediction = sarmtl.load(run).predict(image)[0]
    assert float(row["tracked"]) == pytest.approx(prediction.values["tracked"], abs=1e-5)

    run_cli("export", run, "--out", tmp_path / "model.onnx")
    crop = image[None, None, 32:96, 32:96].astype(np.float32)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (onnx_output,) = session.run(["tracked"], {"magnitudes": crop})
    assert onnx_output[0] == pytest.approx(float(row["tracked"]), abs=1e-4)

    del TASKS["tracked"]
    with pytest.raises(UserError, match=r"No task is registered as tracked.*SARMTL_PLUGINS"):
        sarmtl.load(run)


def test_custom_dataset_trains_and_evaluates(tmp_path, run_example):
    for index in range(20):
        path = save_file(
            tmp_path / "chips" / f"{index}.npy", render_sample_chip(index)[0][40:88, 40:88]
        )
        metadata = {"class": "ab"[index % 2]}
        if index > 4:
            metadata["heading"] = 7.2 * index
        path.with_suffix(".json").write_text(json.dumps(metadata))
    results = run_example(
        "json_dataset.py",
        "loss.azimuth=1",
        data_root=tmp_path / "chips",
        base_overrides=QUICK_OVERRIDES[3:],
    )
    assert results["source"] == "json"
    assert results["classes"] == ["a", "b"]
    assert results["counts"]["test"] == 4
    assert any("training chips have targets for azimuth" in note for note in results["notes"])
    run_cli("evaluate", tmp_path / "run", "--out", tmp_path / "again")
    evaluation = read_results_json(tmp_path / "again")
    assert evaluation["azimuth"]["mean_error"] == results["azimuth"]["mean_error"]
