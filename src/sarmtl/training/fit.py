"""Fitting a module with Lightning, resuming from the last completed epoch."""

import logging
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from lightning import Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.loggers import TensorBoardLogger

from sarmtl import hardware
from sarmtl.checkpoints.storage import read_training_state
from sarmtl.errors import UserError
from sarmtl.io import run_files
from sarmtl.runs.directory import is_run
from sarmtl.runs.identity import Identity
from sarmtl.runs.results import TrainingSummary
from sarmtl.training.datamodule import ChipDataModule
from sarmtl.training.module import MultiTaskModule

log = logging.getLogger(__name__)

# These warnings do not apply: batches are built on the device, and metrics are logged per epoch.
_IGNORED_WARNING_PATTERNS = (
    ".*smaller than the logging interval",
    ".*in eval mode at the start of training",
    ".*It is recommended to use `self.log",
    ".*LeafSpec",
    ".*Grad strides do not match bucket view strides",  # 1×1 kernels fit either memory format.
)


class Progress(NamedTuple):
    """The saved progress of an unfinished run.

    Attributes:
        identity: Fingerprints of the settings, data and architecture of the run.
        epoch_count: Number of completed epochs.
        format_version: Format version of the saved training state.
    """

    identity: Identity
    epoch_count: int
    format_version: int


def read_progress(run_directory: Path) -> Progress | None:
    """Return the progress of the run in `run_directory`, or None if it has no saved state.

    Raises:
        UserError: If the saved training state is damaged.
    """
    state_path = run_directory / run_files.TRAINING_STATE
    if not (state_path.exists() and is_run(run_directory)):
        return None
    state = read_training_state(state_path)
    try:
        identity = Identity.model_validate(state["identity"])
        return Progress(identity, len(state["history"]), state["format_version"])
    except (KeyError, ValueError) as error:
        raise UserError(f"{state_path} is damaged: {error!r}") from error


def _run_trainer(
    trainer: Trainer, module: MultiTaskModule, datamodule: ChipDataModule, state_path: Path
) -> None:
    """Call `trainer.fit`, resuming from `state_path` if it exists, and translate its exceptions."""
    checkpoint_path = state_path if state_path.exists() else None
    try:
        trainer.fit(module, datamodule=datamodule, ckpt_path=checkpoint_path, weights_only=True)
    except MisconfigurationException as error:
        raise UserError(f"The trainer settings are not valid: {error}") from error
    except RuntimeError as error:
        if str(error).startswith("Early stopping conditioned on"):
            raise UserError(str(error)) from error
        raise
    except SystemExit as error:  # Lightning raises it on Ctrl-C and SIGTERM.
        if trainer.received_sigterm or isinstance(error.__context__, KeyboardInterrupt):
            raise KeyboardInterrupt from None
        raise


def fit_module(
    trainer: Trainer, module: MultiTaskModule, datamodule: ChipDataModule, run_directory: Path
) -> TrainingSummary:
    """Train `module`, resuming from the state saved in `run_directory` if there is one.

    The module's network ends with the weights of the best validation epoch if the module recorded
    one, and with the final weights otherwise.

    Raises:
        UserError: If the trainer settings are invalid or result in no training epoch.
        KeyboardInterrupt: On Ctrl-C or SIGTERM.
    """
    if not len(datamodule.split.val):
        trainer.limit_val_batches = 0
    with warnings.catch_warnings():
        for pattern in _IGNORED_WARNING_PATTERNS:
            warnings.filterwarnings("ignore", pattern)
        _run_trainer(trainer, module, datamodule, run_directory / run_files.TRAINING_STATE)
    if not module.history:
        raise UserError(
            "The trainer settings leave nothing to train on: no epoch was completed. Check "
            "trainer.max_epochs and any limit on steps or batches."
        )
    if module.best:
        module.network.load_state_dict(module.best["weights"])
    train_seconds = sum(epoch["seconds"] for epoch in module.history)
    crop_count = sum(epoch["crops"] for epoch in module.history)
    return TrainingSummary(
        train_seconds=train_seconds,
        crops_per_second=crop_count / (train_seconds or 1),
        scored_epoch=module.best.get("epoch", len(module.history)),
        hardware=hardware.describe_device(trainer.strategy.root_device),
        devices=trainer.world_size,
        precision=trainer.precision,
        history=module.history,
    )


def log_test_scores(
    trainer: Trainer, settings: Mapping[str, Any], scores: dict[str, float]
) -> None:
    """Send a finished run's test scores to the trainer's loggers, and finalise the loggers."""
    for logger in trainer.loggers:
        if isinstance(logger, TensorBoardLogger):
            # TensorBoard displays hyperparameters only if they are logged together with metrics.
            logger.log_hyperparams(dict(settings), scores, trainer.global_step)
        else:
            logger.log_metrics(scores, trainer.global_step)
        logger.finalize("success")
