"""Tests of the Python API and of the user-defined components that it accepts."""

import logging
import signal
from functools import partial

import hooks
import numpy as np
import pytest
import torch
import yaml
from helpers import (
    QUICK_OVERRIDES,
    have_same_weights,
    read_results_json,
    render_sample_chip,
    run_python,
    run_train_command,
    train_run,
)
from hydra import initialize
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.loggers import CSVLogger

import sarmtl
from sarmtl.errors import UserError
from sarmtl.io.storage import read_csv
from sarmtl.tasks import DiceLoss, View

FAST_OVERRIDES = *QUICK_OVERRIDES, "experiment=fast"


def test_fit_matches_command_line_training(tmp_path, mstar_directory):
    run = sarmtl.fit(
        *QUICK_OVERRIDES,
        experiment="fast",
        model={"name": "compact", "width": np.int64(8)},
        data={"root": mstar_directory / "chips"},
        seed=3,
        out=tmp_path / "python",
    )
    overrides = "model=compact", "model.width=8", f"data.root={mstar_directory / 'chips'}", "seed=3"
    run_train_command(*FAST_OVERRIDES, *overrides, f"hydra.run.dir={tmp_path / 'command'}")
    assert have_same_weights(run.folder, tmp_path / "command")
    assert run.results.settings == read_results_json(tmp_path / "command")["settings"]
    stored_accuracy = read_results_json(run.folder)["accuracy"]
    assert run.results["accuracy"] == run.results.accuracy == stored_accuracy
    assert run.model.classes == ["BMP2", "BTR70", "T72"]
    assert "simulated" not in repr(run)


def test_library_calls_preserve_global_state(tmp_path, monkeypatch):
    def get_global_state():
        logger = logging.getLogger("sarmtl")
        signal_handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        return torch.get_rng_state().tolist(), logger.level, logger.handlers[:], signal_handlers

    monkeypatch.setattr("sarmtl.allocator.platform", None)  # Setting the allocator would fail.
    initial_state = get_global_state()
    with initialize(None, version_base="1.3"):  # Hydra is already initialised by the caller.
        sarmtl.fit(*FAST_OVERRIDES, out=tmp_path).model.predict(render_sample_chip()[0])
        sarmtl.datamodule(*FAST_OVERRIDES)
    assert get_global_state() == initial_state


def test_run_with_python_object_components_resumes_only_from_python(tmp_path, monkeypatch):
    batch_keys = []

    def darken_images(batch, generator):
        batch_keys.append(sorted(batch))
        return batch | {"image": batch["image"] / 2}

    def fit_run(smooth=2):
        return sarmtl.fit(
            *QUICK_OVERRIDES,
            tasks={"segmentation": {"loss": DiceLoss(smooth=smooth)}},
            augment={"extra": [darken_images]},
            recipe={"optimizer": partial(torch.optim.NAdam, lr=1e-3)},
            trainer={
                "callbacks": [hooks.SigtermCallback()],
                "logger": CSVLogger(tmp_path, version=0),
            },
            out=tmp_path / "run",
        )

    with monkeypatch.context() as patch:
        patch.setenv("STOP", "1")
        with pytest.raises(KeyboardInterrupt):
            fit_run()
    (optimizer_state,) = torch.load(tmp_path / "run" / "last.ckpt")["optimizer_states"]
    assert "momentum_decay" in optimizer_state["param_groups"][0]
    assert optimizer_state["param_groups"][0]["lr"] <= 1e-3
    with pytest.raises(SystemExit, match=r"Python object .*call sarmtl\.fit again"):
        run_train_command(f"resume={tmp_path / 'run'}")
    with pytest.raises(UserError, match=r"loss\.smooth was 2, and is now 3"):
        fit_run(smooth=3)
    assert len(fit_run().results.history) == 2
    assert batch_keys[0] == ["image", "recognition", "segmentation"]


def test_loggers_callbacks_and_optimisers_are_instantiated_from_targets(tmp_path):
    stopping_arguments = "monitor: val_loss, min_delta: 99, patience: 1"
    early_stopping = (
        f"{{_target_: lightning.pytorch.callbacks.EarlyStopping, {stopping_arguments}}}"
    )
    checkpointing = "{_target_: lightning.pytorch.callbacks.ModelCheckpoint, monitor: val_accuracy}"
    results = train_run(
        tmp_path / "run",
        *FAST_OVERRIDES,
        "data.val_fraction=0.3",
        "trainer.max_epochs=9",
        "+recipe.optimizer._target_=torch.optim.RAdam",
        "+trainer.logger._target_=lightning.pytorch.loggers.CSVLogger",
        f"+trainer.logger.save_dir={tmp_path}",
        "+trainer.logger.name=mine",
        f"+trainer.callbacks=[{early_stopping},{checkpointing}]",
    )
    (log_directory,) = tmp_path.glob("mine/*")
    assert results.settings["trainer"]["logger"]["name"] == "mine"
    assert len(results.history) == 2
    assert len(list(log_directory.glob("checkpoints/*.ckpt"))) == 1
    settings = yaml.safe_load((log_directory / "hparams.yaml").read_text())
    assert settings["recipe.lr"] == 0.01
    assert settings["recipe.optimizer._target_"] == "torch.optim.RAdam"
    columns = read_csv(log_directory / "metrics.csv")[0].keys()
    assert {"val_recognition_loss", "train_loss", "test_recognition_accuracy"} < columns


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"experiment": "absent"}, "experiment/absent"),
        ({"recipe": {"learning_rate": 1}}, "recipe.learning_rate"),
        ({"recipe": {"optimizer": "lion"}}, "one of muon, adamw"),
        ({"tasks": {"recognition": {"loss": {"_target_": "no.Such"}}}}, "cannot be imported"),
        ({"tasks": {"segmentation": {"loss": {"name": "dice", "gama": 1}}}}, "gama"),
        ({"tasks": {"extra": {"size": 1}}}, r"\+loss.extra=1"),
        ({"loss": {"extra": 1}}, "No task is registered as extra"),
        ({"weighting": {"_target_": "torch.nn.Identity"}}, "subclass of sarmtl.tasks.Weighting"),
        ({"weighting": "pcgrad", "compile": "default"}, "leave compile off"),
        ({"augment": {"extra": [torch.nn.Dropout()]}}, "batch and a generator"),
        ({"trainer": {"devices": 2}}, "one device"),
        ({"trainer": {"callbacks": [EarlyStopping("val_loss")]}}, "val_loss"),
    ],
)
def test_fit_rejects_invalid_settings(tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        sarmtl.fit(*QUICK_OVERRIDES, out=tmp_path, **settings)


def test_datamodule_yields_batches_for_custom_training_loop():
    datamodule = sarmtl.datamodule(*QUICK_OVERRIDES, loss={"azimuth": 1})
    first_epoch = list(datamodule.train_dataloader())
    second_epoch = list(datamodule.train_dataloader())
    assert len(first_epoch) == len(datamodule.train_dataloader()) == 2
    assert {name: (value.shape, value.dtype) for name, value in first_epoch[0].items()} == {
        "image": ((9, 1, 32, 32), torch.float32),
        "recognition": ((9,), torch.int64),
        "segmentation": ((9, 32, 32), torch.int64),
        "azimuth": ((9,), torch.float32),
    }
    assert not torch.equal(first_epoch[0]["image"], second_epoch[0]["image"])
    (test_batch,) = datamodule.test_dataloader()
    assert np.array_equal(test_batch["image"], datamodule.split.crops(datamodule.split.test))
    assert list(datamodule.val_dataloader()) == []


def test_logits_and_features_are_consistent_with_predictions(trained_run):
    model = sarmtl.load(trained_run)
    chips = [render_sample_chip(index)[0] for index in range(20)]
    predictions = model.predict(chips, exact=True)
    probabilities = [list(prediction.probabilities.values()) for prediction in predictions]
    assert np.allclose(torch.tensor(model.logits(chips)).softmax(1), probabilities, atol=1e-6)
    assert model.logits(chips, "segmentation").shape == (20, 3, 64, 64)
    output_layer = model.network.get_output_layer("recognition")
    features = torch.tensor(model.features(chips))
    single_view_logits = model.logits(chips, views=[View()])
    unscaled_logits = output_layer(features[..., None, None]).detach().flatten(1)
    assert np.allclose(
        unscaled_logits / model.ood_detector.temperature, single_view_logits, atol=1e-4
    )
    assert not np.allclose(single_view_logits, model.logits(chips), atol=1e-3)


@pytest.mark.parametrize("direction", ["minimize", "maximize"])
def test_optuna_optimises_validation_accuracy(tmp_path, direction):
    arguments = (
        "-m",
        "hydra/sweeper=optuna",
        "hydra.sweeper.n_trials=3",
        f"hydra.sweep.dir={tmp_path}",
        f"hydra.sweeper.direction={direction}",
        *FAST_OVERRIDES,
        "recipe.lr=tag(log,interval(1e-5,1e-1))",
    )
    with pytest.raises(SystemExit, match=r"data\.val_fraction"):
        run_train_command(*arguments)
    run_train_command(*arguments, "data.val_fraction=0.4")
    trials = [read_results_json(tmp_path / str(trial)) for trial in range(3)]
    best_accuracy = max(
        trial["history"][trial["scored_epoch"] - 1]["val_accuracy"] for trial in trials
    )
    best_value = yaml.safe_load((tmp_path / "optimization_results.yaml").read_text())["best_value"]
    expected = best_accuracy if direction == "maximize" else 1 - best_accuracy
    assert best_value == expected


def test_objective_rejects_test_metric(tmp_path):
    with pytest.raises(SystemExit, match="is not a validation metric"):
        run_train_command(*FAST_OVERRIDES, "objective=accuracy", f"hydra.run.dir={tmp_path}")


def test_package_import_does_not_import_torch():
    assert run_python("-c", "import sarmtl, sys; assert 'torch' not in sys.modules").returncode == 0
