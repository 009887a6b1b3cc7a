"""Tests of training runs, recipes, schedules and settings validation."""

import json

import numpy as np
import pytest
import torch
from helpers import (
    QUICK_OVERRIDES,
    have_same_weights,
    render_sample_chip,
    save_file,
    train_run,
    write_mstar,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils._python_dispatch import TorchDispatchMode
from torchmetrics import MeanAbsoluteError

import sarmtl
from sarmtl import hardware
from sarmtl.checkpoints.storage import load_network
from sarmtl.config import compose_settings
from sarmtl.errors import UserError
from sarmtl.experiment.builder import ExperimentBuilder
from sarmtl.io.storage import read_csv
from sarmtl.settings import Recipe
from sarmtl.tasks import TASKS, Task
from sarmtl.training.cuda_graphs import list_unverified_components
from sarmtl.training.datamodule import ChipDataModule
from sarmtl.training.module import MultiTaskModule
from sarmtl.training.schedules import LearningRateSchedule
from sarmtl.training.streams import Stream


def build_network_from_overrides(*overrides):
    return ExperimentBuilder(compose_settings("data.simulated_chips=2", *overrides)).build_network()


def test_short_run_learns_both_tasks(trained_run):
    results = json.loads((trained_run / "results.json").read_text())
    assert results["accuracy"] > 0.8
    assert results["majority_accuracy"] == pytest.approx(1 / 3)
    assert min(results["iou"].values()) > 0.6
    assert results["counts"] == {
        "train": 60,
        "val": 0,
        "test": 60,
        "unknown": 0,
        "unlabelled": 0,
        "calibration": 0,
    }
    assert np.trace(results["confusion"]) / 60 == results["accuracy"]
    assert results["published"] is None
    assert results["shortfall"]["T72 132 at 15°"] == 176


def test_run_directory_contains_expected_outputs(trained_run):
    results = json.loads((trained_run / "results.json").read_text())
    assert (
        results["format_version"] == torch.load(trained_run / "model.ckpt")["format_version"] == 3
    )
    rows = read_csv(trained_run / "predictions.csv")
    assert np.mean([row["predicted"] == row["label"] for row in rows]) == results["accuracy"]
    assert "Accuracy" in (trained_run / "train.log").read_text()
    assert (
        len(EventAccumulator(str(trained_run / "tensorboard")).Reload().Scalars("train_loss")) == 8
    )
    assert not (trained_run / "last.ckpt").exists()


def test_seed_determines_weights(tmp_path):
    for name, seed in ("a", 0), ("b", 0), ("c", 1):
        results = train_run(tmp_path / name, *QUICK_OVERRIDES, f"seed={seed}")
    assert have_same_weights(tmp_path / "a", tmp_path / "b")
    assert not have_same_weights(tmp_path / "a", tmp_path / "c")
    assert results["source"] == "simulated"


def test_test_chips_do_not_affect_weights(tmp_path):
    root = write_mstar(tmp_path / "chips", count=4)
    options = *QUICK_OVERRIDES, f"data.root={root}", "data.val_fraction=0.25"
    first = train_run(tmp_path / "a", *options)
    for index, path in enumerate(root.glob("15_DEG/*/*/*")):
        save_file(path, render_sample_chip(index)[0])
    second = train_run(tmp_path / "b", *options)
    assert first["fingerprint"] != second["fingerprint"]
    assert have_same_weights(tmp_path / "a", tmp_path / "b")
    assert first["masks"]["source"] == "derived"
    assert first["iou"] == {"target": None, "shadow": None}
    assert first["pixel_accuracy"] is None


def test_validation_loss_selects_scored_epoch(tmp_path):
    options = (
        *QUICK_OVERRIDES,
        "data.val_fraction=0.5",
        "recipe.schedule=step",
        "recipe.lr=0.1",
        "loss.segmentation=0",
    )
    results = train_run(tmp_path / "long", *options, "trainer.max_epochs=6")
    best_epoch = min(results["history"], key=lambda epoch: epoch["val_loss"])["epoch"]
    assert results["scored_epoch"] == best_epoch < 6
    train_run(tmp_path / "short", *options, f"trainer.max_epochs={best_epoch}")
    assert have_same_weights(tmp_path / "long", tmp_path / "short")


def test_binary_segmentation_has_no_shadow_label(tmp_path):
    results = train_run(tmp_path, *QUICK_OVERRIDES, "data.shadow=false")
    assert load_network(tmp_path)[0].spec.tasks["segmentation"] == {"labels": 2}
    assert results["iou"]["shadow"] is None
    assert results["iou"]["target"] is not None


@pytest.mark.parametrize("experiment", ["soc_mtl", "best", "pose"])
def test_training_step_avoids_host_synchronisation(tmp_path, monkeypatch, experiment):
    """On a GPU, each forbidden operation would block the host until the device finishes."""
    operation_names = set()

    class OperationRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            operation_names.add(operation.__name__.split(".")[0])
            return operation(*args, **(kwargs or {}))

    for owner, name in (
        (MultiTaskModule, "training_step"),
        (ChipDataModule, "_build_augmented_batches"),
    ):
        original_method = getattr(owner, name)

        def call_with_recorder(self, batch, *args, original_method=original_method):
            extra_argument_count = original_method.__code__.co_argcount - 2
            with OperationRecorder():
                return original_method(self, batch, *args[:extra_argument_count])

        monkeypatch.setattr(owner, name, call_with_recorder)
    train_run(tmp_path, *QUICK_OVERRIDES, f"experiment={experiment}")
    assert {"convolution", "gather"} <= operation_names
    assert not operation_names & {
        "_local_scalar_dense",
        "nonzero",
        "masked_select",
        "_unique2",
        "equal",
    }


@pytest.mark.parametrize("experiment", ["soc_mtl", "soc_tai", "best"])
def test_bfloat16_is_used_when_supported(tmp_path, monkeypatch, experiment):
    monkeypatch.setattr(hardware, "has_bfloat16", lambda device: True)
    results = train_run(
        tmp_path,
        *QUICK_OVERRIDES,
        f"experiment={experiment}",
        "data.crop=48",
        "loss.segmentation=1",
        "trainer.max_epochs=1",
    )
    assert results["precision"] == "bf16-mixed"
    assert np.isfinite(results["history"][0]["train_loss"])


def test_compiled_training_uses_one_graph_and_matches_eager_weights(tmp_path):
    graphs = []

    def record_graph(graph, inputs):
        graphs.append(graph)
        return graph

    options = *QUICK_OVERRIDES, "experiment=best", "recipe.batch_size=9", "trainer.precision=32"
    with torch.compiler.set_stance(force_backend=record_graph):
        train_run(tmp_path / "compiled", *options, "compile=default")
    train_run(tmp_path / "eager", *options)
    assert len(graphs) == 1
    assert have_same_weights(tmp_path / "compiled", tmp_path / "eager")


def compute_learning_rate(recipe, epoch=0, validation_losses=()):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], recipe.lr)
    LearningRateSchedule(optimizer, recipe, 100, 50).advance_to(0, epoch, validation_losses)
    return optimizer.param_groups[0]["lr"]


def test_custom_scheduler_scales_each_parameter_group_and_resumes_exactly(tmp_path, monkeypatch):
    learning_rates = []

    def create_optimizer(groups, lr):
        groups[1]["lr"] = lr / 10
        optimizer = torch.optim.SGD(groups, lr)
        optimizer.register_step_pre_hook(
            lambda *_: learning_rates.append([group["lr"] for group in optimizer.param_groups])
        )
        return optimizer

    def interrupt_in_epoch_1(module, batch, _):
        if module.current_epoch == 1:
            raise KeyboardInterrupt
        return batch

    schedule = {"_target_": "torch.optim.lr_scheduler.CosineAnnealingLR"}
    recipe = {"optimizer": create_optimizer, "schedule": schedule, "lr": 0.01}
    with monkeypatch.context() as patch:
        patch.setattr(MultiTaskModule, "on_before_batch_transfer", interrupt_in_epoch_1)
        with pytest.raises(KeyboardInterrupt):
            sarmtl.fit(*QUICK_OVERRIDES, recipe=recipe, out=tmp_path)
    sarmtl.fit(*QUICK_OVERRIDES, recipe=recipe, out=tmp_path)
    factors = (1 + np.cos(np.pi * np.arange(len(learning_rates)) / len(learning_rates))) / 2
    assert len(learning_rates) > 1
    assert np.allclose(learning_rates, np.outer(factors, [0.01, 0.001]))


def test_custom_task_supports_torchmetrics(tmp_path, monkeypatch):
    class IsTank(Task):
        def target(self, chip):
            return None if chip.label == "BMP2" else float(chip.label == "T72")

        def loss(self, output, target):
            return (output[:, 0] - target) ** 2

        def create_metrics(self):
            return {"error": MeanAbsoluteError()}

        def predict(self, output):
            return output[:, 0]

        def metrics(self, prediction, target):
            return {"expected": (prediction - target).abs()}

    monkeypatch.setitem(TASKS, "is_tank", IsTank)
    results = train_run(tmp_path, *QUICK_OVERRIDES, "+loss.is_tank=1")
    assert results.is_tank["error"] == pytest.approx(results.is_tank["expected"], rel=1e-4)
    for epoch in results.history:
        assert epoch["train_is_tank_error"] == pytest.approx(
            epoch["train_is_tank_expected"], rel=1e-4
        )


def test_multi_task_paper_recipe_sets_schedule_initialisation_and_epoch_size(tmp_path):
    settings = compose_settings("experiment=soc_mtl", "recipe=paper")
    learning_rates = [compute_learning_rate(settings.recipe, epoch) for epoch in (0, 4, 5)]
    assert learning_rates == pytest.approx([1e-3, 1e-3, 1e-4])
    assert settings.recipe.crops_per_class == 2700
    conv = build_network_from_overrides("recipe=paper").backbone.stages[2][1]
    assert conv.weight.std().item() == pytest.approx(0.01, rel=0.05)
    assert (conv.bias == 0.1).all()
    results = train_run(tmp_path, "recipe=paper", *QUICK_OVERRIDES, "recipe.crops_per_class=10")
    assert results["history"][0]["crops"] == 30


@pytest.mark.parametrize("experiment", ["eoc_d_mtl", "best", "fast"])
def test_paper_recipe_overrides_experiment_defaults(experiment):
    expected, actual = (
        compose_settings(f"experiment={name}", "recipe=paper") for name in ("soc_mtl", experiment)
    )
    assert (actual.recipe, actual.augment, actual.trainer) == (
        expected.recipe,
        expected.augment,
        expected.trainer,
    )


@pytest.mark.parametrize("experiment", ["soc_tai", "best", "fast"])
@pytest.mark.parametrize("model", ["multi_task", "compact", "lenet"])
def test_every_experiment_accepts_every_model(experiment, model):
    assert (
        build_network_from_overrides(f"experiment={experiment}", f"model={model}").spec.model[
            "name"
        ]
        == model
    )


def test_best_experiment_is_joint_network_with_at_most_one_million_parameters():
    network = build_network_from_overrides("experiment=best")
    assert "segmentation" in network.heads
    assert sum(weight.numel() for weight in network.parameters()) <= 1e6


def test_tai_sarnet_paper_recipe_sets_optimiser_and_plateau_schedule():
    settings = compose_settings("experiment=soc_tai", "recipe=paper")
    assert settings.recipe.optimizer == "rmsprop"
    assert settings.trainer.max_epochs == 250
    assert settings.data.val_fraction == 0.25
    learning_rates = [
        compute_learning_rate(settings.recipe, 0, [2, 1] + [1.5] * stalled_epochs)
        for stalled_epochs in (19, 20, 40)
    ]
    assert learning_rates == pytest.approx([1e-4, 5e-5, 2.5e-5])


def test_recipe_settings_reproduce_keras_conventions(tmp_path):
    slowly_falling_losses = [1 - epoch * 1e-6 for epoch in range(21)]
    learning_rates = [
        compute_learning_rate(
            Recipe(schedule="plateau", lr=1, plateau_threshold=threshold), 0, slowly_falling_losses
        )
        for threshold in (0, 1e-4)
    ]
    assert learning_rates == [1, 0.5]
    network = build_network_from_overrides(
        "recipe.norm_momentum=0.01", "recipe.standardise=false", "recipe.exponent=1"
    )
    assert {layer.momentum for layer in network.modules() if hasattr(layer, "momentum")} == {0.01}
    chip = torch.arange(256.0).view(1, 1, 16, 16)
    assert torch.equal(network.scaling(chip), chip / 255)
    diverging_options = (
        *QUICK_OVERRIDES,
        "data.val_fraction=0.5",
        "recipe.lr=0.3",
        "trainer.max_epochs=6",
    )
    best_results = train_run(tmp_path / "best", *diverging_options)
    last_results = train_run(tmp_path / "last", *diverging_options, "recipe.scored_epoch=last")
    assert best_results["scored_epoch"] < last_results["scored_epoch"] == 6


def test_custom_components_are_listed_as_unverified_for_cuda_graphs():
    class Mine(torch.nn.Module): ...

    def my_loss(output, target): ...

    network = build_network_from_overrides("experiment=best")
    assert not list_unverified_components([*network.modules(), torch.nn.MSELoss(), network.forward])
    network.scaling.register_forward_hook(print)
    components = [*network.modules(), Mine().train, my_loss]
    assert list_unverified_components(components) == ["InputScaling", "Mine", "my_loss"]


def test_jointly_augmented_batches_keep_their_labels_and_shapes(monkeypatch):
    """Imitate GPU training, which augments several batches in one call."""
    overrides = "recipe.batch_size=4", "data.per_class=3", "data.unlabelled=rest", "method=dann"
    datamodule = sarmtl.datamodule(*QUICK_OVERRIDES, *overrides)
    datamodule.streams = {"labelled": Stream(("strong", "plain")), "unlabelled": Stream(("plain",))}
    separate_batches = list(datamodule.train_dataloader())
    monkeypatch.setattr(datamodule, "_choose_chunk_size", lambda min_size: 2 * min_size)
    datamodule.epoch = 0
    joint_batches = list(datamodule.train_dataloader())
    assert len(separate_batches) == len(joint_batches) == 5
    for separate_batch, joint_batch in zip(separate_batches, joint_batches, strict=True):
        for key in "image", "segmentation":  # Their random augmentations differ.
            assert separate_batch.pop(key).shape == joint_batch.pop(key).shape
        assert {"recognition", "labelled/1/image", "unlabelled/0/image"} <= joint_batch.keys()
        torch.testing.assert_close(joint_batch, separate_batch)


def test_nan_loss_stops_training(tmp_path):
    with pytest.raises(UserError, match="NaN"):
        train_run(tmp_path, *QUICK_OVERRIDES, "recipe.lr=1e30")
    assert not (tmp_path / "model.ckpt").exists()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("recipe.lr=-1", "recipe.lr"),
        ("data.fraction=2", "data.fraction"),
        ("data.fraction=1/0", "data.fraction"),
        ("data.crop=87", "data.crop"),
        ("+data.cropp=3", "data.cropp"),
        ("loss={recognition:0,segmentation:0}", "all weights are 0"),
        ("protocol=sock", "soc_variants"),
        ("transfer=hybrid", "transfer.optical"),
        ("trainer.precision=7", "trainer.precision"),
        ("trainer.max_steps=0", "max_steps"),
        ("+trainer.nonsense=1", "nonsense"),
        ("model.name=absent", "No backbone"),
        ("model=alexnet", "does not run at data.crop=32"),
    ],
)
def test_settings_are_validated_before_data_is_read(tmp_path, override, message):
    with pytest.raises(UserError, match=message):
        train_run(tmp_path / "run", *QUICK_OVERRIDES, f"data.root={tmp_path}", override)
