"""The `Method` contract, with the built-in methods and the examples."""

import math
from dataclasses import replace
from types import MappingProxyType

import numpy as np
import pytest
import torch
from helpers import (
    QUICK_OVERRIDES,
    REPOSITORY,
    have_same_weights,
    render_sample_chip,
    run_train_command,
    train_run,
    write_class_directories,
)
from torch.nn import functional

import sarmtl
from sarmtl.errors import UserError
from sarmtl.experiment import builder
from sarmtl.io.storage import read_csv
from sarmtl.methods import Dann, FixMatch, Method, Stream
from sarmtl.methods.dann import reverse_gradient
from sarmtl.tasks import DiceLoss, FocalLoss

OVERRIDES = *QUICK_OVERRIDES, "data.per_class=3", "data.unlabelled=rest", "trainer.precision=32"
METHODS = {
    "fixmatch": ("method=fixmatch", "method.threshold=0.2"),
    "dann": ("method=dann",),
    "coral": ("method=coral",),
    "mean_teacher": ("method=mean_teacher",),
    "supervised_contrastive": ("method=supervised_contrastive",),
    "mixup": ("+method._target_=mixup.Mixup",),
}


@pytest.fixture(autouse=True)
def _add_examples_to_path(monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY / "examples")


@pytest.mark.parametrize("name", METHODS)
def test_method_changes_weights_and_is_absent_from_checkpoint(tmp_path, name):
    train_run(tmp_path / "supervised", *OVERRIDES, "method=supervised")
    train_run(tmp_path / "method", *OVERRIDES, *METHODS[name])
    assert not have_same_weights(tmp_path / "supervised", tmp_path / "method")
    assert name.encode() not in (tmp_path / "method" / "model.ckpt").read_bytes()
    assert len(sarmtl.load(tmp_path / "method").predict(render_sample_chip()[0])) == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dann", "mean_teacher", "mixup"])
def test_resumed_method_gives_uninterrupted_weights(tmp_path, monkeypatch, name):
    overrides = (
        *OVERRIDES,
        *METHODS[name],
        "+trainer.callbacks=[{_target_: hooks.SigtermCallback}]",
    )
    train_run(tmp_path / "uninterrupted", *overrides[:-1])
    with monkeypatch.context() as patch:
        patch.setenv("STOP", "1")
        with pytest.raises(KeyboardInterrupt):
            train_run(tmp_path / "resumed", *overrides)
    train_run(tmp_path / "resumed", *overrides)
    assert have_same_weights(tmp_path / "uninterrupted", tmp_path / "resumed")


@pytest.mark.parametrize("method", ["self_training", "fixmatch", "dann"])
def test_permuting_hidden_labels_changes_no_weight(tmp_path, monkeypatch, method):
    add_pool = builder.add_unlabelled_pool

    def add_pool_with_permuted_labels(split, data):
        split = add_pool(split, data)
        labels = split.labels.copy()
        labels[split.unlabelled] = np.roll(labels[split.unlabelled], 2)
        assert not np.array_equal(labels, split.labels)
        return replace(split, labels=labels)

    overrides = *OVERRIDES, *METHODS.get(method, [f"method={method}"])
    train_run(tmp_path / "original", *overrides)
    monkeypatch.setattr(builder, "add_unlabelled_pool", add_pool_with_permuted_labels)
    train_run(tmp_path / "permuted", *overrides)
    assert have_same_weights(tmp_path / "original", tmp_path / "permuted")


def test_views_show_the_same_chips_and_targets_may_be_soft(tmp_path):
    class SoftTargets(Method):
        streams = MappingProxyType(
            {"labelled": Stream(("strong", "plain")), "unlabelled": Stream(("weak",))}
        )

        def compute_losses(self, network, batches):
            strong, plain = batches["labelled"]
            assert torch.equal(strong["recognition"], plain["recognition"])
            assert list(batches["unlabelled"][0]) == ["image"]
            targets = functional.one_hot(strong["recognition"], 3).float()
            outputs = network(strong["image"], steep=strong.get("steep"))
            return self.compute_task_losses(outputs, strong | {"recognition": targets})

    overrides = *OVERRIDES, "experiment=best", "recipe.crops_per_class=6"
    soft = sarmtl.fit(*overrides, method=SoftTargets(), out=tmp_path / "soft").results
    hard = train_run(tmp_path / "hard", *overrides, "method=supervised")
    for key in "train_recognition_loss", "train_accuracy":
        assert soft.history[0][key] == pytest.approx(hard.history[0][key], rel=1e-3)


def test_custom_pseudo_labels_are_trained_on(tmp_path):
    class ConstantLabels(Method):
        def compute_pseudo_labels(self, network, chips):
            assert len(chips.windows) == len(chips.labels) + len(chips.pseudo_labels)
            assert (chips.pseudo_labels == (1 if self.epoch else -1)).all()
            return np.ones(len(chips.pseudo_labels), int)

    run = sarmtl.fit(*OVERRIDES, method=ConstantLabels(), out=tmp_path / "custom")
    rows = read_csv(tmp_path / "custom" / "model_labels.csv")
    assert {row["trained_as"] for row in rows} == {run.results.classes[1]}
    assert run.results.training_data.unlabelled_simulated == len(rows)


def test_supervised_method_ignores_unlabelled_chips_and_says_so(tmp_path):
    results = train_run(tmp_path / "pool", *OVERRIDES, "method=supervised")
    train_run(tmp_path / "no_pool", *OVERRIDES, "data.unlabelled=null")
    assert have_same_weights(tmp_path / "pool", tmp_path / "no_pool")
    assert results.training_data.unlabelled_simulated == 0
    assert any("data.unlabelled was ignored" in note for note in results.notes)


@pytest.mark.parametrize("loss", [DiceLoss(), FocalLoss()])
def test_losses_that_need_class_indices_reject_soft_targets(loss):
    with pytest.raises(UserError, match="soft targets"):
        loss(torch.zeros(2, 3), torch.full((2, 3), 1 / 3))


@pytest.mark.slow
@pytest.mark.parametrize(
    "setting", ["weighting=uncertainty", "weighting=pcgrad", "trainer.precision=bf16-mixed"]
)
def test_added_loss_is_logged_and_weighted(tmp_path, setting):
    overrides = *OVERRIDES, "method=dann", "+loss.domain=0.5", "data.val_fraction=0.34", setting
    epoch = train_run(tmp_path, *overrides).history[0]
    task_loss = epoch["train_recognition_loss"] + 3 * epoch["train_segmentation_loss"]
    expected_loss = task_loss + epoch["train_domain_loss"] / 2
    assert epoch["train_loss"] == pytest.approx(expected_loss, rel=1e-4)
    assert "weight_domain" in epoch


@pytest.mark.parametrize("method", ["self_training", "fixmatch"])
def test_missing_unlabelled_chips_are_rejected(tmp_path, method):
    with pytest.raises(UserError, match=r"needs data\.unlabelled"):
        train_run(tmp_path, *QUICK_OVERRIDES, f"method={method}")


@pytest.mark.parametrize(("label_smoothing", "is_selected"), [(0, False), (0.3, True)])
def test_fixmatch_threshold_follows_label_smoothing(label_smoothing, is_selected):
    def predict_smoothed_target(images, **_options):
        return {"recognition": torch.tensor([0.8, 0.1, 0.1]).log().expand(len(images), 3)}

    method = FixMatch()
    method.attach(lambda _outputs, _batch: {})
    method.label_smoothing = label_smoothing
    batch = {"image": torch.zeros(2, 1, 4, 4)}
    batches = {"labelled": [batch], "unlabelled": [batch, batch]}
    losses = method.compute_losses(predict_smoothed_target, batches)
    assert (losses["consistency"] > 0) == is_selected


def test_dann_strength_follows_the_progress_of_each_step(tmp_path):
    strengths = []

    class RecordingDann(Dann):
        def on_optimizer_step(self, network):
            strengths.append(float(self.current_strength))

    sarmtl.fit(*OVERRIDES, method=RecordingDann(strength=2), out=tmp_path)
    expected = [2 * math.tanh(5 * step / len(strengths)) for step in range(len(strengths))]
    assert len(strengths) > 2
    assert strengths == pytest.approx(expected)


def test_gradient_reversal_keeps_values_and_negates_gradient():
    values = torch.tensor([1.0, -2.0], requires_grad=True)
    reversed_values = reverse_gradient(values, 0.5)
    reversed_values.sum().backward()
    assert torch.equal(reversed_values, values)
    assert values.grad.tolist() == [-0.5, -0.5]


@pytest.mark.slow
def test_sweep_over_methods_and_unknown_classes_has_one_row_each(tmp_path):
    write_class_directories(tmp_path / "labelled", "abc", 6)
    write_class_directories(tmp_path / "pool", "d", 6)
    run_train_command(
        "-m",
        *QUICK_OVERRIDES,
        "protocol=folders",
        f"data.root={tmp_path / 'labelled'}",
        f"data.unlabelled={tmp_path / 'pool'}",
        "method=supervised,coral",
        "data.unknown_classes=a,b",
        f"hydra.sweep.dir={tmp_path / 'sweep'}",
    )
    rows = read_csv(tmp_path / "sweep" / "table.csv")
    assert [row["method.name"] for row in rows] == ["supervised", "supervised", "Coral", "Coral"]
