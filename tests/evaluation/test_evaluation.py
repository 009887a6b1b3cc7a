"""Tests of metrics, the evaluate and baseline commands, and robustness audits."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import (
    load_split,
    read_results_json,
    render_sample_chip,
    write_class_directories,
    write_mstar,
)
from torchmetrics.functional import classification

import sarmtl
from sarmtl.cli import main
from sarmtl.evaluation import scoring, uncertainty_metrics
from sarmtl.evaluation.audit import measure_robustness
from sarmtl.io.storage import read_csv
from sarmtl.tasks import IGNORE
from sarmtl.tasks.segmentation import Segmentation
from sarmtl.transforms import corruptions


def run_and_read_results(output_directory, *arguments):
    main([*map(str, arguments), "--out", str(output_directory)])
    return read_results_json(output_directory)


def test_scores_agree_with_torchmetrics():
    generator = np.random.default_rng(0)
    true_masks = generator.choice([0, 1, 2, IGNORE], (5, 9, 9))
    predicted_masks = generator.integers(0, 3, (5, 9, 9))
    tasks = {"segmentation": Segmentation()}
    targets = {"recognition": np.zeros(5, int), "segmentation": true_masks}
    scores = sarmtl.score(tasks, {"segmentation": predicted_masks}, targets, ["a"])
    expected = classification.multiclass_jaccard_index(
        torch.tensor(predicted_masks), torch.tensor(true_masks), 3, None, IGNORE
    )
    assert list(scores.iou.values()) == pytest.approx(expected[1:].tolist())

    confidence = generator.random(200)
    is_correct = generator.random(200) < 0.7
    expected = classification.binary_calibration_error(
        torch.tensor(confidence), torch.tensor(is_correct).long(), 10
    )
    calibration = uncertainty_metrics.compute_calibration(confidence, is_correct)
    assert calibration["error"] == pytest.approx(expected.item())


def test_wilson_interval_and_roc_area_match_reference_values():
    assert scoring.compute_wilson_interval(81, 263) == pytest.approx([0.2553, 0.3662], abs=1e-4)
    inlier_outputs = {"recognition": np.array([[0.9], [0.6]])}
    outlier_outputs = {"recognition": np.array([[0.7], [0.1]])}
    assert uncertainty_metrics.compute_rejection_curve(inlier_outputs, outlier_outputs).area == 0.75


def test_evaluate_reproduces_scores_of_moved_run(tmp_path, trained_run):
    expected = read_results_json(trained_run)
    results = run_and_read_results(
        tmp_path / "out", "evaluate", shutil.copytree(trained_run, tmp_path / "moved")
    )
    assert all(results[key] == expected[key] for key in ("accuracy", "confusion", "iou"))
    with pytest.raises(SystemExit, match="never overwritten"):
        run_and_read_results(tmp_path / "moved", "evaluate", trained_run)


def test_evaluate_with_confusers_reports_roc_curve(
    tmp_path, trained_run, mstar_directory, report_rendering
):
    results = run_and_read_results(
        tmp_path,
        "evaluate",
        trained_run,
        "--root",
        mstar_directory / "chips",
        "--protocol",
        "confusers",
    )
    assert (results["counts"]["test"], results["counts"]["unknown"]) == (60, 40)
    rows = read_csv(tmp_path / "predictions.csv")
    familiarity = np.array([float(row["familiarity"]) for row in rows])
    is_inlier = np.array([row["label"] in results["classes"] for row in rows])
    # The ROC area is the fraction of (inlier, confuser) pairs that are ranked correctly.
    expected_area = np.mean(familiarity[is_inlier][:, None] > familiarity[~is_inlier])
    assert results["rejection"]["area"] == pytest.approx(expected_area, abs=1e-3)
    for name, sign in {"max_softmax": 1, "energy": -1, "mahalanobis": -1}.items():
        scores = sign * np.array([float(row[name]) for row in rows])
        pairwise_area = np.mean(scores[is_inlier][:, None] > scores[~is_inlier])
        assert results["rejection"]["area_by_score"][name] == pytest.approx(pairwise_area, abs=1e-3)
    assert "adjusted" not in rows[0], "Input adjustment must not be applied to confusers."
    assert expected_area > 0.7
    assert (tmp_path / "figures/rejection.pdf").exists()


def test_evaluate_excludes_training_chips(tmp_path, trained_run):
    root = write_mstar(
        tmp_path / "raw", count=3, pattern="{label}_tank/HB{frame:05}.{extension:03}"
    )
    results = run_and_read_results(
        tmp_path / "out", "evaluate", trained_run, "--root", root, "--protocol", "folders"
    )
    assert results["counts"]["test"] == 9
    assert "9 chips that the model was trained on" in results["notes"][0]
    assert sum(group["count"] for group in results["by_azimuth"].values()) == 9


def test_evaluate_lists_classes_missing_from_model(tmp_path, trained_run):
    root = write_class_directories(tmp_path / "chips", ["T-72", "ship", "T72_decoy"], 1)
    with pytest.raises(SystemExit, match=r"has:\n  - T72_decoy\n  - ship\n"):
        run_and_read_results(
            tmp_path / "out", "evaluate", trained_run, "--root", root, "--protocol", "folders"
        )


@pytest.mark.parametrize("method", ["svm", "adaboost", "otsu", "canny"])
def test_baselines_score_above_chance(tmp_path, mstar_directory, method):
    arguments = (
        "--root",
        mstar_directory / "chips",
        "--masks",
        mstar_directory / "masks",
        "--protocol",
        "three_class",
    )
    results = run_and_read_results(tmp_path, "baseline", method, *arguments)
    if method in ("svm", "adaboost"):
        assert results["accuracy"] > 0.45
        assert results["iou"]["target"] is None
    else:
        assert results["iou"]["target"] > 0.4
        assert results["accuracy"] is None


def test_extracted_clutter_is_independent_of_target_pixels():
    image, mask = render_sample_chip(7)
    brightened = np.where(mask > 0, 1000, image.astype(np.float32))[None, None]
    assert np.array_equal(
        corruptions.extract_clutter(brightened),
        corruptions.extract_clutter(image[None, None].astype(np.float32)),
    )


def test_swap_clutter_preserves_target_and_replaces_clutter():
    image, mask = render_sample_chip(7)
    donor, _ = render_sample_chip(20)
    swapped = corruptions.swap_clutter(
        image[None, None].astype(np.float32), donor[None, None] * np.float32(5)
    )[0, 0]
    is_unchanged = swapped == image
    assert is_unchanged[mask == 1].mean() > 0.95
    assert is_unchanged[mask == 0].mean() < 0.15
    assert swapped[mask == 0].mean() == pytest.approx(image[mask == 0].mean(), rel=0.1)


def test_corruptions_have_requested_magnitude():
    generator = np.random.default_rng(0)
    images = np.ones((8, 1, 128, 128), np.float32)
    corrupted = corruptions.replace_random_pixels(images, 10, generator)
    assert (corrupted != 1).mean() == pytest.approx(0.1, abs=0.005)
    speckled = corruptions.add_speckle(images, 0.5, generator)
    assert (speckled**2).var() == pytest.approx(0.5, abs=0.02)
    images[..., 32:96] = 2
    occluded = corruptions.occlude_target(images, 16, generator)
    assert (occluded != images).sum((1, 2, 3)).tolist() == [256] * 8
    images[..., 64, 64] = 3
    shifted = corruptions.shift_randomly(images, 12, generator)
    peaks = np.argwhere(shifted == 3)[:, 2:]
    assert np.hypot(*(peaks - 64).T) == pytest.approx(12, abs=0.71)


@pytest.mark.slow
def test_audit_writes_robustness_scores_and_updates_report(tmp_path, trained_run, mstar_directory):
    run = shutil.copytree(trained_run, tmp_path / "run")
    main(["audit", str(run), "--root", str(mstar_directory / "chips")])
    audit = json.loads((run / "audit.json").read_text())
    assert audit["accuracy"] == read_results_json(run)["accuracy"]
    # Simulated clutter is independent of the class.
    assert audit["target_removed"] < 0.55 < audit["clutter_swapped"]
    assert audit["curves"]["corrupted_pixels"]["levels"] == [1, 5, 10, 15]
    assert "Audit on 60 test chips" in (run / "report.html").read_text()


@pytest.mark.parametrize(("padded_count", "expect_clutter_swap"), [(1, True), (30, False)])
def test_audit_skips_clutter_swap_only_for_padded_chips(
    trained_run, mstar_directory, padded_count, expect_clutter_swap
):
    model = sarmtl.load(trained_run)
    split = load_split(mstar_directory / "chips", crop_size=128, per_class=1)
    split.chips.images[split.test[:padded_count], ..., :8] = 3
    audit = measure_robustness(model, replace(split, test=split.test[:30]))
    assert (audit["clutter_swapped"] is not None) == expect_clutter_swap


def test_results_report_fraction_of_mask_outside_crop(trained_run, mstar_directory):
    results = read_results_json(trained_run)
    masks = [
        np.loadtxt(path, delimiter=",") > 0
        for name in results["classes"]
        for path in (mstar_directory / "masks" / name).glob("HB033*")
    ]
    outside_fraction = 1 - np.sum([mask[32:96, 32:96] for mask in masks]) / np.sum(masks)
    assert results["cut"]["masked"] == pytest.approx(outside_fraction)
    assert outside_fraction > 0.02
    assert f"{outside_fraction:.0%} of the test chips' masked pixels" in " ".join(results["notes"])
