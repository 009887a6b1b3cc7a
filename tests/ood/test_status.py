"""Tests of out-of-distribution statuses and confidence calibration."""

from collections import defaultdict

import numpy as np
import pytest
import torch
from cases import resize_image
from helpers import (
    QUICK_OVERRIDES,
    run_cli,
    save_file,
    train_run,
    write_class_directories,
    write_mstar,
)
from PIL import Image

import sarmtl
from sarmtl.config import compose_settings
from sarmtl.experiment.ood_fitting import fit_temperature
from sarmtl.io.storage import read_csv
from sarmtl.transforms.depression import compute_covered_range, is_outside_covered_range


@pytest.fixture(scope="module")
def model(trained_run):
    return sarmtl.load(trained_run)


@pytest.fixture(scope="module")
def sample_rows(trained_run):
    return read_csv(trained_run / "predictions.csv")[::5]


@pytest.fixture(scope="module")
def chips(sample_rows):
    return [np.asarray(Image.open(row["path"])) for row in sample_rows]


def simulate_speckle(shape, seed=0):
    return np.random.default_rng(seed).rayleigh(20, shape).astype(np.uint8)


def test_clutter_and_blank_images_have_no_target_status(model):
    images = [np.zeros((128, 128)), np.full((128, 128), 200), *simulate_speckle((20, 128, 128))]
    for prediction in model.predict(images):
        assert (prediction.status, prediction.label, prediction.adjusted) == ("no_target", "", "")
        assert not prediction.mask.any()


def test_predict_prints_status_counts_and_cause(tmp_path, trained_run, sample_rows, chips, capsys):
    for index, image in enumerate([*chips[:3], *simulate_speckle((2, 128, 128))]):
        save_file(tmp_path / "in" / f"{index}.png", image)
    run_cli("predict", trained_run, tmp_path / "in", "--out", tmp_path / "out")
    rows = read_csv(tmp_path / "out" / "predictions.csv")
    labels = [row["label"] for row in sample_rows[:3]]
    assert [row["predicted"] for row in rows] == [*labels, "", ""]
    output = capsys.readouterr().out
    assert "3 ok, 0 unfamiliar, 2 no_target" in output
    assert "no target with enough contrast" in output


def test_downscaled_chips_are_not_ok_without_adjustment(model, chips):
    predictions = model.predict([resize_image(chip, 56) for chip in chips], adjust=False)
    assert "ok" not in {prediction.status for prediction in predictions}


def test_in_distribution_chips_are_ok_and_not_adjusted(model, chips):
    predictions = model.predict(chips)
    assert {(prediction.status, prediction.adjusted) for prediction in predictions} == {("ok", "")}


def test_chips_outside_covered_depression_range_are_unfamiliar(model, chips):
    outside_range = model.predict(chips, depression=30)
    assert {prediction.status for prediction in outside_range} == {"unfamiliar"}
    inside_range = model.predict(chips, depression=20)
    assert {prediction.status for prediction in inside_range} == {"ok"}


@pytest.mark.parametrize(
    ("experiment", "expected"),
    [("fast", [5, 30, 45, 60]), ("eoc_d_mtl", [5, 45, 60]), ("best", [5, 60])],
)
def test_augmentation_settings_determine_covered_depression_range(experiment, expected):
    covered_range = compute_covered_range((17, 17), compose_settings(experiment=experiment).augment)
    depressions = torch.tensor([float("nan"), 5, 15, 17, 30, 45, 60])
    assert depressions[is_outside_covered_range(depressions, covered_range)].tolist() == expected


def test_upscaled_chips_are_downscaled_for_training(tmp_path):
    for path in write_mstar(tmp_path / "in", count=2).rglob("*.png"):
        save_file(path, resize_image(np.asarray(Image.open(path)), 384))
    results = train_run(
        tmp_path / "run", *QUICK_OVERRIDES, f"data.root={tmp_path / 'in'}", "data.crop=64"
    )
    model = sarmtl.load(tmp_path / "run")
    assert model.spec.shrink == pytest.approx(3, rel=0.2)
    assert results.cut["bright"] < 0.2
    assert model.predict(path)[0].mask.shape == (384, 384)


def test_fit_temperature_recovers_logit_scale():
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(4000, 5, generator=generator) * 2
    labels = torch.multinomial(logits.softmax(1), 1, generator=generator)[:, 0]
    assert fit_temperature(logits * 3, labels) == pytest.approx(3, rel=0.06)


def test_ood_thresholds_are_independent_of_test_chips(tmp_path):
    root = write_mstar(tmp_path / "in", count=4)
    train_run(tmp_path / "a", *QUICK_OVERRIDES, f"data.root={root}")
    for index, path in enumerate((root / "15_DEG").rglob("*.png")):
        save_file(path, simulate_speckle((128, 128), index))
    train_run(tmp_path / "b", *QUICK_OVERRIDES, f"data.root={root}")
    first_fields = vars(sarmtl.load(tmp_path / "a").ood_detector)
    second_fields = vars(sarmtl.load(tmp_path / "b").ood_detector)
    assert all(np.array_equal(first_fields[name], second_fields[name]) for name in first_fields)


def test_calibration_split_is_grouped_by_object_and_fits_temperature(tmp_path):
    # Noise is independent of the label, so the network can only memorise the training chips.
    # Its calibrated confidence must therefore be low.
    for name in "{}_vv.png", "{}_vh.png":
        write_class_directories(tmp_path / "chips", "ab", 100, name, (16, 16))
    overrides = (
        "experiment=custom",
        *QUICK_OVERRIDES,
        "protocol=folders",
        f"data.root={tmp_path / 'chips'}",
        "trainer.max_epochs=10",
        "augment.rotate=0",
        "augment.shift=0",
        "augment.flip=false",
    )
    results = train_run(tmp_path / "run", *overrides, "data.calibration_fraction=0.25")
    assert (results.counts.train, results.counts.calibration) == (240, 80)
    splits_by_object = defaultdict(set)
    for row in read_csv(tmp_path / "run" / "split.csv"):
        object_name = row["path"].rpartition("_")[0]
        splits_by_object[object_name].add(row["part"])
    assert {len(splits) for splits in splits_by_object.values()} == {1}
    assert results.history[-1]["train_recognition_accuracy"] > 0.8
    assert results.calibration_error < 0.15
