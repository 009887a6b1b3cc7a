"""Tests of tasks, losses and multi-task loss weighting."""

import math

import hooks
import numpy as np
import onnxruntime
import pytest
import torch
from helpers import (
    QUICK_OVERRIDES,
    have_same_weights,
    read_results_json,
    run_cli,
    train_run,
    write_class_directories,
    write_mstar,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.nn import functional
from torchjd.aggregation import Sum

import sarmtl
from sarmtl.errors import UserError
from sarmtl.io.storage import read_csv
from sarmtl.tasks import IGNORE, CrossEntropyLoss, DiceLoss, FocalLoss, GradientWeighting, View
from sarmtl.tasks.azimuth import Azimuth, compute_angle_difference
from sarmtl.tasks.base import compute_mean_loss
from sarmtl.tasks.weighting import DynamicWeightAverage, Uncertainty

SMALL_MODEL_OVERRIDES = (
    *QUICK_OVERRIDES,
    "model.widths=[16,16,16]",
    "model.head_width=16",
    "recipe.batch_size=6",
)
ADAPTIVE_WEIGHTINGS = ["uncertainty", "dwa", "pcgrad"]


@pytest.mark.slow
def test_pose_experiment_learns_predicts_and_exports_azimuth(tmp_path):
    root = write_mstar(tmp_path / "raw", count=40, pattern="{label}/HB{frame:05}.{extension:03}")
    run = tmp_path / "run"
    options = f"data.root={root}", "data.crop=48", "recipe.least_crops=512", "trainer.max_epochs=10"
    results = train_run(run, *QUICK_OVERRIDES, "experiment=pose", *options)
    rows = read_csv(run / "predictions.csv")
    predicted_azimuths, true_azimuths = (
        torch.tensor([float(row[column]) for row in rows])
        for column in ("predicted_azimuth", "azimuth")
    )
    errors = compute_angle_difference(predicted_azimuths, true_azimuths).abs()
    assert results.azimuth["mean_error"] == pytest.approx(errors.mean().item(), abs=1e-3)
    assert errors.median() < 5
    assert results.accuracy > 0.9
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    assert len(events.Scalars("train_azimuth_loss")) == 10
    run_cli("predict", run, rows[0]["path"], "--exact", "--out", tmp_path / "out")
    (row,) = read_csv(tmp_path / "out" / "predictions.csv")
    assert float(row["azimuth"]) == pytest.approx(predicted_azimuths[0].item(), abs=1e-2)
    run_cli("export", run, "--out", tmp_path / "pose.onnx")
    crop = sarmtl.load(run).predict(rows[0]["path"])[0].image[None, None, 40:88, 40:88]
    (onnx_azimuths,) = onnxruntime.InferenceSession(tmp_path / "pose.onnx").run(
        ["azimuth"], {"magnitudes": crop}
    )
    assert onnx_azimuths[0] == pytest.approx(predicted_azimuths[0].item(), abs=1e-2)


def test_task_without_targets_is_rejected(tmp_path):
    root = write_class_directories(tmp_path / "chips", "ab", 3)
    with pytest.raises(UserError, match="No training chip has a target for the task azimuth"):
        train_run(
            tmp_path / "run",
            *QUICK_OVERRIDES,
            "experiment=pose",
            "protocol=folders",
            f"data.root={root}",
        )


@pytest.mark.parametrize("degrees", [0, 1.3, 177, 359.2])
def test_azimuth_decoding_handles_interpolation_wraparound_and_mirroring(degrees):
    task = Azimuth()
    target = torch.tensor([float(degrees)])
    zero_logits = torch.zeros(1, 72, requires_grad=True)
    (gradient,) = torch.autograd.grad(task.loss(zero_logits, target).sum(), zero_logits)
    ideal_logits = (1 / 72 - gradient).clamp_min(1e-9).log()
    assert compute_angle_difference(task.predict(ideal_logits), target).abs() < 0.05
    mirrored_azimuth = task.predict(task.undo_view(ideal_logits, View(mirrored=True)))
    assert compute_angle_difference(mirrored_azimuth, -target).abs() < 0.05


@pytest.mark.parametrize("loss", [CrossEntropyLoss(0.1), FocalLoss(), FocalLoss(0.5), DiceLoss(1)])
@pytest.mark.parametrize("spatial_shape", [(), (4, 4)])
def test_chip_without_target_does_not_contribute_to_loss(loss, spatial_shape):
    logits = torch.randn(3, 3, *spatial_shape, requires_grad=True)
    target = torch.randint(3, (3, *spatial_shape)).index_fill(0, torch.tensor(2), IGNORE)
    assert torch.allclose(
        compute_mean_loss(loss, logits, target, has_missing_targets=True),
        loss(logits[:2], target[:2]),
    )
    ignored_loss = compute_mean_loss(loss, logits[2:], target[2:], has_missing_targets=True)
    assert ignored_loss == 0
    assert not torch.autograd.grad(ignored_loss, logits)[0].any()


def test_nan_target_is_ignored_and_requires_unreduced_loss():
    output = torch.ones(2, requires_grad=True)
    target = torch.tensor([3, torch.nan])
    loss = compute_mean_loss(
        torch.nn.MSELoss(reduction="none"), output, target, has_missing_targets=True
    )
    assert loss == 4
    assert torch.autograd.grad(loss, output)[0].tolist() == [-4, 0]
    with pytest.raises(UserError, match="one value for each chip"):
        compute_mean_loss(torch.nn.MSELoss(), output, target, has_missing_targets=True)


def test_dice_and_focal_losses_match_formulas():
    logits = torch.tensor([[0.75, 0.25], [0.5, 0.5]]).log()
    target = torch.tensor([0, 1])
    assert FocalLoss(0)(logits, target) == pytest.approx(functional.cross_entropy(logits, target))
    expected_focal_loss = -(0.25**2 * math.log(0.75) + 0.5**2 * math.log(0.5)) / 2
    assert FocalLoss()(logits, target) == pytest.approx(expected_focal_loss)
    assert DiceLoss(smooth=0)(logits, target) == pytest.approx(1 - (1.5 / 2.25 + 1 / 1.75) / 2)


def test_losses_are_selected_by_name_and_logged_separately(tmp_path):
    loss_options = "tasks.segmentation.loss=dice", "tasks.recognition.loss={name:focal,gamma:1}"
    first_epoch = train_run(tmp_path, *QUICK_OVERRIDES, *loss_options).history[0]
    assert first_epoch["train_segmentation_loss"] < 1
    weighted_sum = (
        first_epoch["train_recognition_loss"] + 3 * first_epoch["train_segmentation_loss"]
    )
    assert first_epoch["train_loss"] == pytest.approx(weighted_sum)


def test_uncertainty_weights_converge_to_inverse_losses():
    weighting = Uncertainty()
    losses = torch.tensor([2, 0.25])
    weighting.attach({"a": 1, "b": 3})
    optimizer = torch.optim.SGD(weighting.parameters(), 0.2)
    for _ in range(200):
        optimizer.zero_grad()
        weighting(losses).backward()
        optimizer.step()
    assert torch.allclose(weighting.factors(), torch.tensor([1, 3]) / (2 * losses), rtol=1e-3)


def test_dynamic_weight_average_upweights_slower_task():
    weighting = DynamicWeightAverage(temperature=2)
    weighting.attach({"a": 1, "b": 1})
    weighting.end_epoch(torch.tensor([4.0, 1.0]))
    assert weighting.factors().tolist() == [1, 1]
    weighting.end_epoch(torch.tensor([2.0, 1.0]))
    assert torch.allclose(weighting.factors(), 2 * torch.tensor([0.25, 0.5]).softmax(0))


def test_pcgrad_projects_backbone_gradients_but_not_head_gradients():
    shared = torch.zeros(2, requires_grad=True)
    head = torch.zeros(1, requires_grad=True)
    weighting = GradientWeighting()
    weighting.attach({"a": 1, "b": 2})
    losses = [shared[0] + 5 * head[0], (shared[1] - shared[0]) / 2]
    weighting.compute_surrogate_loss(
        losses, [shared], [head], lambda tensor: tensor * 64, lambda tensor: tensor
    ).backward()
    assert shared.grad.tolist() == pytest.approx([0.5, 1.5])
    assert head.grad == 5


def test_sum_aggregator_matches_fixed_weighting(tmp_path):
    options = *SMALL_MODEL_OVERRIDES, "trainer.accumulate_grad_batches=2", "recipe.optimizer=sgd"
    options += ("trainer.precision=32",)  # The two methods round differently in bfloat16.
    fixed_run = sarmtl.fit(*options, out=tmp_path / "a")
    summed_run = sarmtl.fit(*options, weighting=GradientWeighting(Sum()), out=tmp_path / "b")
    torch.testing.assert_close(*(run.model.network.state_dict() for run in (fixed_run, summed_run)))


@pytest.mark.parametrize("name", ADAPTIVE_WEIGHTINGS)
def test_adaptive_weighting_resumes_exactly(tmp_path, monkeypatch, name):
    options = *SMALL_MODEL_OVERRIDES, f"weighting={name}", "trainer.max_epochs=4"
    stop_override = "+trainer.callbacks=[{_target_: hooks.SigtermCallback, epoch: 2}]"
    history = train_run(tmp_path / "whole", *options).history
    assert (history[-1]["weight_segmentation"] == 3) == (name == "pcgrad")
    with monkeypatch.context() as patch:
        patch.setenv("STOP", "1")
        with pytest.raises(KeyboardInterrupt):
            train_run(tmp_path / "broken", *options, stop_override)
    sarmtl.fit(resume=tmp_path / "broken")
    assert have_same_weights(tmp_path / "whole", tmp_path / "broken")
    resumed_history = read_results_json(tmp_path / "broken")["history"]
    assert resumed_history[-1]["train_loss"] == history[-1]["train_loss"]


@pytest.mark.parametrize("name", ADAPTIVE_WEIGHTINGS)
@pytest.mark.slow
def test_adaptive_weighting_gradient_norms_match_across_precisions(tmp_path, name):
    options = *SMALL_MODEL_OVERRIDES, f"weighting={name}", "recipe.lr=1e-9", "trainer.max_epochs=4"
    record_gradients = "+trainer.callbacks=[{_target_: hooks.GradientNormRecorder}]"
    precision_overrides = [
        "trainer.precision=32",
        "trainer.precision=bf16-mixed",
        "+trainer.plugins=[{_target_: hooks.create_cpu_float16_plugin}]",
    ]
    gradient_norms = []
    for index, precision in enumerate(precision_overrides):
        train_run(tmp_path / str(index), *options, record_gradients, precision)
        gradient_norms.append(hooks.GRADIENT_NORMS[-1])
    assert np.allclose(gradient_norms, gradient_norms[0], rtol=0.15)
