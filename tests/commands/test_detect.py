"""Tests of target detection in scenes."""

import numpy as np
import pytest
import tifffile
from cases import measure_peak_memory
from helpers import (
    QUICK_OVERRIDES,
    TARGET_POSITIONS,
    run_cli,
    save_file,
    simulate_clutter,
    train_run,
)
from PIL import Image

import sarmtl
from sarmtl.errors import UserError
from sarmtl.io.storage import read_csv


@pytest.mark.parametrize("name", ["scene.png", "scene.tif", "scene.npy"])
def test_detect_reports_each_target_once_with_mask(tmp_path, trained_run, scene_and_labels, name):
    pixels, labels = scene_and_labels
    run_cli("detect", trained_run, save_file(tmp_path / name, pixels), "--out", tmp_path / "out")
    rows = read_csv(tmp_path / "out" / "detections.csv")
    assert [row["predicted"] for row in rows] == labels
    for row, position in zip(rows, TARGET_POSITIONS, strict=True):
        assert [int(row["row"]), int(row["column"])] == pytest.approx(position, abs=8)
        mask = np.asarray(Image.open(tmp_path / "out" / row["mask"]))
        target_coordinates = np.argwhere(mask == 1)
        corner = np.array([row["mask_top"], row["mask_left"]], int)
        assert target_coordinates.mean(0) + corner == pytest.approx(position, abs=8)
    assert len(list((tmp_path / "out" / "overlays").iterdir())) == 1


def test_bright_clutter_scores_below_targets_and_default_threshold(
    tmp_path, trained_run, scene_and_labels
):
    pixels = scene_and_labels[0].copy()
    pixels[247:253, 600:644] = 255
    path = save_file(tmp_path / "scene.png", pixels)
    run_cli("detect", trained_run, path, "--min-score", 0, "--out", tmp_path / "all")
    run_cli("detect", trained_run, path, "--out", tmp_path / "default")
    all_rows = read_csv(tmp_path / "all" / "detections.csv")
    default_rows = read_csv(tmp_path / "default" / "detections.csv")
    assert len(all_rows) == len(TARGET_POSITIONS) + 1
    assert len(default_rows) == len(TARGET_POSITIONS)
    lowest = min(all_rows, key=lambda row: float(row["score"]))
    assert [int(lowest["row"]), int(lowest["column"])] == pytest.approx((250, 622), abs=12)


def test_clutter_only_blank_and_tiny_scenes_have_no_detections(trained_run):
    model = sarmtl.load(trained_run)
    for pixels in (
        simulate_clutter((700, 600)),
        np.zeros((300, 300)),
        simulate_clutter((9, 700)),
        simulate_clutter((3, 3)),
    ):
        assert model.detect(pixels) == []
    with pytest.raises(UserError, match="one scene at a time"):
        model.detect([simulate_clutter((99, 99))] * 2)


def test_mask_of_target_at_edge_is_clipped_to_scene(trained_run, scene_and_labels):
    detection = sarmtl.load(trained_run).detect(scene_and_labels[0][50:140, 200:320], min_score=0)[
        0
    ]
    assert detection.corner[0] == 0
    assert detection.corner[1] + detection.mask.shape[1] == 120


def test_predict_on_scene_suggests_detect(tmp_path, trained_run, scene_and_labels, capsys):
    run_cli(
        "predict",
        trained_run,
        save_file(tmp_path / "scene.png", scene_and_labels[0]),
        "--out",
        tmp_path / "out",
    )
    assert "sarmtl detect" in capsys.readouterr().out
    assert read_csv(tmp_path / "out" / "predictions.csv")[0]["status"] == "unfamiliar"


def test_detect_does_not_load_whole_scene_into_memory(tmp_path, trained_run, monkeypatch):
    # The overlay has a fixed maximum size. Lower it so that it does not dominate the peak memory.
    monkeypatch.setattr("sarmtl.report.scenes._MAX_OVERVIEW_SIZE", 1024)
    tifffile.memmap(tmp_path / "scene.tif", shape=(6000, 6000), dtype=np.float32).flush()
    arguments = "detect", trained_run, tmp_path / "scene.tif", "--out", tmp_path / "out"
    assert measure_peak_memory(lambda: run_cli(*arguments)) < 6000**2 * 4 / 3


def test_detect_continues_after_unreadable_scene(tmp_path, trained_run, scene_and_labels):
    save_file(tmp_path / "in" / "a.png", b"stub")
    save_file(tmp_path / "in" / "b.png", scene_and_labels[0])
    with pytest.raises(SystemExit, match=r"a\.png"):
        run_cli("detect", trained_run, tmp_path / "in", "--out", tmp_path / "out")
    assert len(read_csv(tmp_path / "out" / "detections.csv")) == len(TARGET_POSITIONS)


@pytest.mark.slow
def test_training_on_clutter_suppresses_false_detections(tmp_path, mstar_directory, trained_run):
    def simulate_reflectors(seed):
        pixels = simulate_clutter((300, 300), 30, seed)
        for row, column in np.mgrid[60:260:90, 60:260:90].reshape(2, -1).T:
            pixels[row - 3 : row + 3, column - 22 : column + 22] = 255
        return pixels

    clutter_directory = save_file(tmp_path / "clutter" / "0.png", simulate_reflectors(0)).parent
    data_overrides = (
        f"data.root={mstar_directory / 'chips'}",
        f"data.clutter={clutter_directory}",
        "data.crop=64",
    )
    training_overrides = "experiment=fast", "recipe.least_crops=256", "trainer.max_epochs=5"
    results = train_run(tmp_path / "run", *QUICK_OVERRIDES, *data_overrides, *training_overrides)
    assert results.classes == ["BMP2", "BTR70", "T72"]
    assert results.status.get("no_target") < 0.05
    assert len(sarmtl.load(trained_run).detect(simulate_reflectors(1), min_score=0)) > 4
    assert sarmtl.load(tmp_path / "run").detect(simulate_reflectors(1)) == []
