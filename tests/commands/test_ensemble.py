"""`sarmtl ensemble`."""

import shutil

import numpy as np
import pytest
import torch
from helpers import (
    QUICK_OVERRIDES,
    read_results_json,
    render_sample_chip,
    run_cli,
    train_run,
    write_class_directories,
)

import sarmtl
from sarmtl.checkpoints.storage import load_network
from sarmtl.io.storage import read_csv


@pytest.fixture(scope="module")
def ensemble_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ensemble")
    train_run(directory / "sweep" / "0", *QUICK_OVERRIDES)
    train_run(directory / "sweep" / "1", *QUICK_OVERRIDES, "seed=1", "recipe.exponent=1")
    run_cli("ensemble", directory / "sweep", "--out", directory / "ensemble")
    return directory


def test_ensemble_averages_its_members_and_reports_their_total_cost(ensemble_directory, tmp_path):
    shutil.copy(ensemble_directory / "ensemble" / "model.ckpt", tmp_path)
    ensemble = load_network(tmp_path / "model.ckpt")[0]
    members = [load_network(ensemble_directory / "sweep" / name)[0] for name in "01"]
    chips = torch.rand(2, 1, 32, 32)
    for task, output in ensemble(chips).items():
        assert torch.allclose(output, sum(member(chips)[task] for member in members) / 2, atol=1e-5)
    results, member_results = (
        read_results_json(ensemble_directory / name) for name in ("ensemble", "sweep/0")
    )
    for cost in "parameters", "flops":
        assert results[cost] == 2 * member_results[cost]
    assert results["iou"]["target"] is not None
    assert sum(results["status"].values()) == pytest.approx(1)


def test_ensemble_is_evaluated_predicts_and_has_its_own_row(ensemble_directory, tmp_path):
    run_cli("evaluate", ensemble_directory / "ensemble", "--out", tmp_path / "evaluated")
    expected_confusion = read_results_json(ensemble_directory / "ensemble")["confusion"]
    assert read_results_json(tmp_path / "evaluated")["confusion"] == expected_confusion
    chip = render_sample_chip()[0]
    model = sarmtl.load(ensemble_directory / "ensemble")
    member_features = [
        sarmtl.load(ensemble_directory / "sweep" / name).features(chip) for name in "01"
    ]
    assert np.allclose(model.features(chip), np.hstack(member_features), atol=1e-4)
    assert model.predict(chip)[0].status in ("ok", "unfamiliar")
    run_cli(
        "report",
        ensemble_directory / "sweep" / "0",
        ensemble_directory / "ensemble",
        "--out",
        tmp_path / "table.csv",
    )
    rows = read_csv(tmp_path / "table.csv")
    assert [row["model.name"] for row in rows] == ["multi_task", "ensemble"]


@pytest.mark.slow
def test_ensemble_of_different_crops_and_recipes_is_audited_and_exported(
    ensemble_directory, tmp_path
):
    train_run(
        tmp_path / "best", *QUICK_OVERRIDES, "experiment=best", "model.width=4", "data.crop=48"
    )
    ensemble = tmp_path / "ensemble"
    run_cli("ensemble", ensemble_directory / "sweep" / "0", tmp_path / "best", "--out", ensemble)
    assert any("omits segmentation" in note for note in read_results_json(ensemble)["notes"])
    network = load_network(ensemble)[0]
    narrow, wide = network.members
    chips, steep = torch.rand(2, 1, 48, 48), torch.tensor([True, False])
    expected = (
        narrow(chips[..., 8:40, 8:40])["recognition"] + wide(chips, steep=steep)["recognition"]
    )
    assert torch.allclose(network(chips, steep=steep)["recognition"], expected / 2, atol=1e-5)
    run_cli("audit", ensemble)
    run_cli("export", ensemble, "--out", tmp_path / "ensemble.onnx")
    assert (tmp_path / "ensemble.onnx").exists()


def test_test_chips_that_any_member_was_trained_on_are_excluded(tmp_path):
    write_class_directories(tmp_path / "chips", "ab", 10)
    overrides = f"data.root={tmp_path / 'chips'}", "protocol=folders", "data.test_fraction=0.5"
    test_paths = []
    for seed in range(2):
        train_run(tmp_path / "sweep" / str(seed), *QUICK_OVERRIDES, *overrides, f"seed={seed}")
        rows = read_csv(tmp_path / "sweep" / str(seed) / "predictions.csv")
        test_paths.append({row["path"] for row in rows})
    run_cli("ensemble", tmp_path / "sweep", "--out", tmp_path / "ensemble")
    scored_paths = {row["path"] for row in read_csv(tmp_path / "ensemble" / "predictions.csv")}
    assert scored_paths == test_paths[0] & test_paths[1] < test_paths[0]


def test_repeated_or_incompatible_members_are_rejected(ensemble_directory, tmp_path):
    member = ensemble_directory / "sweep" / "0"
    with pytest.raises(SystemExit, match="at least two runs"):
        run_cli("ensemble", member, member, "--out", tmp_path / "ensemble")
    train_run(tmp_path / "other", *QUICK_OVERRIDES, "data.unknown_classes=T72")
    with pytest.raises(SystemExit, match="must have the same classes"):
        run_cli("ensemble", member, tmp_path / "other", "--out", tmp_path / "ensemble")
    assert not (tmp_path / "ensemble").exists()
