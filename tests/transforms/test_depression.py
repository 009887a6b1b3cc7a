"""Tests of compensation for the difference between training and input depression angles."""

import math
from functools import partial

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import (
    QUICK_OVERRIDES,
    encode_phoenix,
    read_results_json,
    run_cli,
    save_file,
    train_run,
    write_class_directories,
)

import sarmtl
from sarmtl.datasets.mstar.protocol import ChipGroup
from sarmtl.datasets.mstar.simulated import create_simulated_chips, render_chip
from sarmtl.errors import UserError
from sarmtl.io.storage import read_csv
from sarmtl.transforms.depression import compute_range_stretch, is_steep, stretch_range

CHIPS_AT_45_DEGREES = [
    render_chip(chip)[0] for chip in create_simulated_chips([ChipGroup("T72", "132", 45, 1)], 3)
]
STRETCH_AT_45_DEGREES = math.cos(math.radians(17)) / math.cos(math.radians(45)) / 1.11


def test_range_stretch_applies_only_well_outside_training_range():
    angles = torch.tensor([15, 17, 30, 45, -45, math.nan, 89.9])
    assert compute_range_stretch(angles, (17, 17)).tolist() == pytest.approx(
        [1, 1, 1, STRETCH_AT_45_DEGREES, STRETCH_AT_45_DEGREES, 1, 3]
    )
    assert compute_range_stretch(angles[:4], (15, 45)).tolist() == [1, 1, 1, 1]
    assert compute_range_stretch(angles[1:2], (45, 45)).item() == pytest.approx(
        1 / STRETCH_AT_45_DEGREES
    )


def test_range_stretch_is_monotonic_and_continuous():
    increments = compute_range_stretch(torch.linspace(0, 60, 601), (17, 17)).diff()
    assert increments.min() >= 0
    assert increments.max() < 0.01


def test_is_steep_requires_angle_well_above_training_range():
    angles = torch.tensor([5, 17, 21, 30, -30, math.nan])
    assert is_steep(angles, (15, 17)).tolist() == [False, False, False, True, True, False]
    assert not is_steep(angles, (17, 30)).any()


@pytest.mark.parametrize("batch_size", [2, 5, 16])
@pytest.mark.slow
def test_steep_augmentation_applies_only_to_flagged_crops(batch_size):
    options = *QUICK_OVERRIDES, "recipe=paper", "augment.shift=0", "data.val_fraction=0"
    datamodule = sarmtl.datamodule(
        *options, f"recipe.batch_size={batch_size}", "augment.steep={clutter:3}"
    )
    original_crops = datamodule.split.crops(datamodule.split.train).astype(np.float32)
    original_crops = torch.tensor(original_crops / original_crops.max((1, 2, 3), keepdims=True))
    batches = list(datamodule.train_dataloader())
    crops, steep_flags, labels = (
        torch.cat([batch[name] for batch in batches]) for name in ("image", "steep", "recognition")
    )
    distance, nearest_indices = (crops[:, None] - original_crops).abs().amax((2, 3, 4)).min(1)
    is_unchanged = distance < 1e-5
    assert is_unchanged[~steep_flags].all()
    assert 0.2 < is_unchanged[steep_flags].float().mean() < 0.8
    assert 0.4 <= steep_flags.float().mean() <= 0.5
    expected_labels = datamodule.split.labels[datamodule.split.train[nearest_indices[is_unchanged]]]
    assert labels[is_unchanged].tolist() == expected_labels.tolist()


def test_out_of_range_steep_setting_is_named_in_error():
    with pytest.raises(UserError, match=r"augment\.steep\.shade: .* 4"):
        sarmtl.datamodule(*QUICK_OVERRIDES, "augment.steep={shade:9}")


@pytest.mark.slow
def test_steep_flag_reaches_network_in_scoring_prediction_and_onnx(tmp_path):
    options = (
        *QUICK_OVERRIDES,
        "protocol=eoc_d_30_three",
        "loss.segmentation=0",
        "augment.steep={fade:2}",
    )
    notes = train_run(tmp_path / "run", *options).notes
    assert "18 chips were marked as steeper than the training depression of 17°." in notes
    assert "stretched" not in str(notes)
    model = sarmtl.load(tmp_path / "run")
    chip = CHIPS_AT_45_DEGREES[0][48:80, 48:80]
    angles = [17, 20, 30]
    predictions = model.predict([chip] * 3, depression=angles, exact=True, adjust=False)
    probabilities = [list(prediction.probabilities.values()) for prediction in predictions]
    at_17, at_20, at_30 = probabilities
    assert at_20 == pytest.approx(at_17, abs=1e-6)
    assert at_30 != pytest.approx(at_17, abs=1e-3)
    assert predictions[2].familiarity == pytest.approx(predictions[0].familiarity, abs=1e-5)
    run_cli("export", tmp_path / "run", "--out", tmp_path / "model.onnx")
    feed = {"magnitudes": np.float32([chip[None]] * 3), "depression": np.float32(angles)}
    onnx_probabilities = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, feed)[0]
    np.testing.assert_allclose(onnx_probabilities, probabilities, atol=1e-4)


def test_stretch_range_scales_about_centre_row_and_is_invertible():
    ramp = (torch.arange(21.0) - 10).view(1, 1, 21, 1).expand(2, 1, 21, 4)
    factor = torch.tensor([1.0, 2.0])
    stretched = stretch_range(ramp, factor)
    assert torch.equal(stretched[0], ramp[0])
    assert torch.equal(stretched[1], ramp[1] / 2)
    restored = stretch_range(stretched, 1 / factor, reflect=False)
    assert torch.equal(restored[1], ramp[1].clamp(-5, 5))


@pytest.mark.slow
def test_depression_from_header_path_setting_and_onnx_input_agree(tmp_path, trained_run):
    model = sarmtl.load(trained_run)
    chip = CHIPS_AT_45_DEGREES[0]
    predict = partial(model.predict, exact=True, adjust=False)  # ONNX exports do not adjust inputs.
    assert model.spec.depression == (17, 17)
    (default_prediction,) = predict(chip)
    (steep_prediction,) = predict(chip, depression=45)
    assert abs(default_prediction.confidence - steep_prediction.confidence) > 1e-3
    save_file(tmp_path / "in" / "raw.017", encode_phoenix(chip / 64, DesiredDepression=45))
    save_file(tmp_path / "in" / "T72" / "HB16950.024.png", chip)
    save_file(tmp_path / "in" / "KU_HH_45_10_7.png", chip)
    save_file(tmp_path / "in" / "HB16951.png", chip)
    save_file(tmp_path / "in" / "45_DEG" / "1.png", chip)
    save_file(tmp_path / "in" / "nameless.png", chip)
    confidences = {
        prediction.path.rpartition("/")[2]: prediction.confidence
        for prediction in predict(tmp_path / "in")
    }
    assert confidences.pop("nameless.png") == pytest.approx(default_prediction.confidence, abs=1e-5)
    assert list(confidences.values()) == pytest.approx([steep_prediction.confidence] * 5, abs=1e-4)
    (prediction,) = predict(tmp_path / "in" / "raw.017", depression=17)
    assert prediction.confidence == pytest.approx(steep_prediction.confidence, abs=1e-4)

    run_cli(
        "predict",
        trained_run,
        tmp_path / "in",
        "--data",
        "depression=45",
        "--exact",
        "--out",
        tmp_path / "out",
    )
    rows = read_csv(tmp_path / "out" / "predictions.csv")
    assert [float(row["confidence"]) for row in rows] == pytest.approx(
        [steep_prediction.confidence] * 6, abs=1e-4
    )

    run_cli("export", trained_run, "--out", tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    feed = {"magnitudes": np.float32([chip[None, 32:96, 32:96]] * 2)}
    for angles, expected in (
        (None, [default_prediction] * 2),
        ([45], [steep_prediction] * 2),
        ([17, 45], [default_prediction, steep_prediction]),
    ):
        depression_feed = {"depression": np.float32(angles)} if angles else {}
        probabilities, masks, *_ = session.run(None, feed | depression_feed)
        assert probabilities.max(1) == pytest.approx(
            [prediction.confidence for prediction in expected], abs=1e-4
        )
        assert (masks[1].argmax(0) == expected[1].mask[32:96, 32:96]).mean() > 0.999


def test_masks_are_returned_in_unstretched_coordinates(trained_run):
    model = sarmtl.load(trained_run)
    chips = np.zeros((1, 64, 64), np.float32) + np.random.default_rng(0).rayleigh(1, (64, 64))
    chips[:, 38:50, 22:42] *= 8
    (prediction,) = model.predict(chips, depression=45)
    assert np.nonzero(prediction.mask == 1)[0].mean() == pytest.approx(43.5, abs=2)


@pytest.mark.parametrize("depression", [[45, 45], [45] * 4, 120, "steep"])
def test_invalid_depression_argument_is_rejected(trained_run, depression):
    with pytest.raises(UserError, match="depression"):
        sarmtl.load(trained_run).predict(CHIPS_AT_45_DEGREES, depression=depression)


def test_scoring_matches_depression_and_adds_note(tmp_path):
    options = *QUICK_OVERRIDES, "protocol=eoc_d_45_three", "loss.segmentation=0"
    matched_results = train_run(tmp_path / "on", *options)
    unmatched_results = train_run(tmp_path / "off", *options, "recipe.match_depression=false")
    assert matched_results["by_depression"] == {
        "45°": {"count": 18, "accuracy": matched_results.accuracy}
    }
    assert (
        "18 chips were stretched in range to match the training depression of 17°."
        in matched_results.notes
    )
    assert "stretched" not in str(unmatched_results.notes)
    run_cli("evaluate", tmp_path / "on", "--out", tmp_path / "again")
    tables = [read_csv(tmp_path / name / "predictions.csv") for name in ("on", "again", "off")]
    assert tables[0] == tables[1] != tables[2]
    assert read_results_json(tmp_path / "again")["notes"] == matched_results.notes


def test_depression_setting_applies_to_training_chips_without_metadata(tmp_path):
    options = (
        *QUICK_OVERRIDES,
        "protocol=folders",
        f"data.root={write_class_directories(tmp_path / 'in', 'ab', 4)}",
    )
    train_run(tmp_path / "unknown", *options)
    train_run(tmp_path / "given", *options, "data.depression=20")
    model_without_depression, model_with_depression = (
        sarmtl.load(tmp_path / name) for name in ("unknown", "given")
    )
    assert (model_without_depression.spec.depression, model_with_depression.spec.depression) == (
        None,
        (20, 20),
    )
    with pytest.raises(UserError, match="does not match depressions"):
        model_without_depression.predict(CHIPS_AT_45_DEGREES, depression=45)
