"""Creation of the Lightning Trainer, which by default uses CUDA and bfloat16 where available."""

import math
import sys
import time
from pathlib import Path
from typing import Any, override

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.fabric.plugins import ClusterEnvironment
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.accelerators import AcceleratorRegistry
from lightning.pytorch.callbacks import Checkpoint, ProgressBar, TQDMProgressBar
from lightning.pytorch.callbacks.progress.tqdm_progress import Tqdm
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.plugins import Precision
from lightning.pytorch.plugins.io import CheckpointIO, TorchCheckpointIO

from sarmtl import components, hardware, settings
from sarmtl.checkpoints.storage import read_training_state, write_weights_file
from sarmtl.errors import UserError
from sarmtl.io import run_files
from sarmtl.training import cluster

_MIN_GPU_SAVE_INTERVAL_SECONDS = 5  # On a GPU, saving can take longer than an epoch.


class _EpochProgressBar(TQDMProgressBar):
    """A training progress bar that counts epochs from 1 and shows no validation bar."""

    @override
    def on_train_epoch_start(self, trainer: Trainer, *_: Any) -> None:
        super().on_train_epoch_start(trainer)
        self.train_progress_bar.set_description(
            f"Epoch {trainer.current_epoch + 1}/{trainer.max_epochs}"
        )

    @override
    def init_validation_tqdm(self) -> Tqdm:
        return Tqdm(disable=True)

    @override
    def get_metrics(self, trainer: Trainer, pl_module: LightningModule) -> dict[str, Any]:
        return dict(trainer.progress_bar_metrics)


class _EpochPrinter(Callback):
    """Print one line per epoch. It replaces the progress bar if stdout is a file or a pipe."""

    @override
    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero:
            print(f"Epoch {trainer.current_epoch + 1}/{trainer.max_epochs}", flush=True)


class _AtomicCheckpointIO(TorchCheckpointIO):
    """Write checkpoints atomically, and read them as weights and plain data only."""

    @override
    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        write_weights_file(Path(path), checkpoint)

    @override
    def load_checkpoint(
        self, path: Any, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        return read_training_state(Path(path))


class _TrainingStateCheckpoint(Checkpoint):
    """Save the training state after each epoch, so that the run can be resumed.

    It subclasses `Checkpoint` so that Lightning calls it after the module's `on_train_epoch_end`.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._last_save_time = -math.inf

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        is_rate_limited = pl_module.device.type == "cuda" and trainer.world_size == 1
        seconds_since_save = time.monotonic() - self._last_save_time
        if not is_rate_limited or seconds_since_save > _MIN_GPU_SAVE_INTERVAL_SECONDS:
            trainer.save_checkpoint(self.path, weights_only=False)
            self._last_save_time = time.monotonic()


def _is_interactive() -> bool:
    """Return whether stdout is a terminal or a notebook, where a progress bar can be redrawn."""
    return sys.stdout.isatty() or "ipykernel" in sys.modules


def _has_instance(objects: list[Any], base_class: type) -> bool:
    return any(isinstance(candidate, base_class) for candidate in objects)


def _resolve_hardware_options(options: dict[str, Any]) -> None:
    """Resolve the accelerator, devices and precision in `options`, in place."""
    default_device = hardware.get_default_device()
    if options["accelerator"] == "auto":
        options["accelerator"] = default_device.type
    elif options["accelerator"] == "gpu":
        options["accelerator"] = "mps" if torch.backends.mps.is_available() else "cuda"
    accelerator_name = options["accelerator"]
    is_supported = accelerator_name in ("cpu", "cuda", "mps")
    if not is_supported or not AcceleratorRegistry.get(accelerator_name).is_available():
        message = f"trainer.accelerator={accelerator_name} is not available on this machine."
        raise UserError(f"{message} {hardware.describe_unusable_gpu()}".strip())
    if accelerator_name == "cuda":
        hardware.check_device_usable(default_device)
        if options["devices"] == 1:
            options["devices"] = [default_device.index]  # In a sweep, the GPU assigned to this job.
    if options["precision"] == "auto":
        has_bfloat16 = hardware.has_bfloat16(accelerator_name)
        options["precision"] = "bf16-mixed" if has_bfloat16 else "32-true"


def _count_devices(accelerator_name: str, devices: Any) -> int:
    """Return the number of devices per node that the Trainer's `devices` argument selects."""
    accelerator = AcceleratorRegistry.get(accelerator_name)
    if devices == "auto":
        return int(accelerator.auto_device_count())
    return len(accelerator.get_parallel_devices(accelerator.parse_devices(devices)))


def _build_trainer_arguments(options: dict[str, Any], run_directory: Path) -> dict[str, Any]:
    """Combine the user's `options` with the defaults, callbacks and plugins that a run needs."""
    _resolve_hardware_options(options)
    device_count = _count_devices(options["accelerator"], options["devices"])
    callbacks = components.list_components(options.pop("callbacks", None))
    plugins = components.list_components(options.pop("plugins", None))

    if not all(isinstance(callback, Callback) for callback in callbacks):
        raise ValueError("each of trainer.callbacks must be a Lightning Callback, or its _target_")
    if not _has_instance(callbacks, ProgressBar):
        if options.get("enable_progress_bar", True):
            progress = _EpochProgressBar(refresh_rate=10) if _is_interactive() else _EpochPrinter()
            callbacks.append(progress)
        options["enable_progress_bar"] = _has_instance(callbacks, _EpochProgressBar)
    if cluster.SubmititSigtermCallback.is_needed():
        callbacks.append(cluster.SubmititSigtermCallback())

    if not _has_instance(plugins, CheckpointIO):
        plugins.append(_AtomicCheckpointIO())
    if not _has_instance(plugins, ClusterEnvironment):
        plugins += cluster.create_cluster_environment(device_count, options.get("num_nodes", 1))
    if _has_instance(plugins, Precision):
        del options["precision"]

    state_checkpoint = _TrainingStateCheckpoint(run_directory / run_files.TRAINING_STATE)
    defaults = {
        "logger": TensorBoardLogger(
            run_directory, name="", version=run_files.TENSORBOARD, default_hp_metric=False
        ),
        "callbacks": [*callbacks, state_checkpoint],
        "plugins": plugins,
        "default_root_dir": run_directory,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
        "use_distributed_sampler": False,
    }
    return defaults | options


def create_trainer(trainer_settings: settings.Trainer, run_directory: Path) -> Trainer:
    """Create a Trainer that writes its logs and its resumable state to `run_directory`.

    Raises:
        UserError: If `trainer_settings` are invalid, or the accelerator is unavailable.
    """
    options = {
        name: components.instantiate_targets(f"trainer.{name}", value)
        for name, value in trainer_settings
    }
    if isinstance(options.get("logger"), dict):
        options["logger"] = components.list_components(options["logger"])
    try:
        return Trainer(**_build_trainer_arguments(options, run_directory))
    except (TypeError, ValueError, MisconfigurationException) as error:
        raise UserError(f"The trainer settings are not valid: {error}") from error


def describe_trainer(trainer: Trainer) -> str:
    """Return the start-up message that names the devices and the precision of `trainer`."""
    device = trainer.strategy.root_device
    description = hardware.describe_device(device)
    if device.type == "cuda":
        description += f" ({device})"
    if trainer.world_size > 1:
        description = f"{trainer.world_size} × {description}"
    warning = hardware.describe_unusable_gpu() if device.type == "cpu" else ""
    return f"Training on {description}, in {trainer.precision}. {warning}".strip()
