"""Python API for training, with the same settings and code path as the command line."""

import logging
import sys
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, override

from sarmtl.config import compose_settings
from sarmtl.errors import UserError
from sarmtl.experiment.builder import ExperimentBuilder
from sarmtl.experiment.execution import run_experiment
from sarmtl.inference.model import Model, load
from sarmtl.io import run_files
from sarmtl.report.run_reports import complete_interrupted_run
from sarmtl.runs import directory as run_directory
from sarmtl.runs.results import Results, read_results
from sarmtl.training.datamodule import ChipDataModule
from sarmtl.training.global_state import preserve_global_state

StrPath = str | PathLike[str]


@dataclass(frozen=True)
class Run:
    """A finished training run.

    Attributes:
        folder: Path of the run directory.
        results: Contents of the run's `results.json`.
    """

    folder: Path
    results: Results

    @cached_property
    def model(self) -> Model:
        """The trained model, loaded on first access."""
        return load(self.folder)

    @override
    def __repr__(self) -> str:
        scores = "".join(
            f", {score.task}.{score.metric}={score.value:.4g}" for score in self.results.metrics
        )
        return f"Run({str(self.folder)!r}, {self.results.title}{scores})"


def _choose_run_directory(name: str) -> Path:
    """Return an unused, timestamped path under `runs` for the run `name`."""
    stem = f"runs/{datetime.now():%Y-%m-%d_%H-%M-%S}_{Path(name).name}"
    directory = Path(stem)
    number = 1
    while directory.exists():
        number += 1
        directory = Path(f"{stem}-{number}")
    return directory


def fit(
    *overrides: str,
    out: StrPath | None = None,
    resume: StrPath | None = None,
    config_dir: StrPath | None = None,
    **settings: Any,
) -> Run:
    """Train one run on one device, as `python -m sarmtl.train` does.

    Args:
        overrides: Hydra overrides, such as `"recipe.lr=1e-3"`.
        out: Run directory. Defaults to a new directory under `runs`. An unfinished run in this
            directory is resumed if its settings are identical.
        resume: Directory of a run to resume with its stored settings. It cannot be combined with
            `overrides`, `out` or `settings`.
        config_dir: Directory of additional configuration files, as for `--config-dir`.
        settings: A config group choice (`experiment="fast"`), a setting (`seed=1`) or a section
            (`data={"root": DIR}`). Losses, augmentations, the weighting, the optimiser, loggers
            and callbacks may be Python objects.

    Returns:
        The finished run, with its directory, results and model.
    """
    if resume and (overrides or settings or out):
        raise UserError(
            "resume uses the stored settings and directory of the run. Do not pass overrides, "
            "settings or out with it."
        )
    if resume:
        directory = Path(resume).expanduser().absolute()
        run_settings = run_directory.read_settings(directory)
        if (directory / run_files.RESULTS).exists():
            complete_interrupted_run(directory)
            return Run(directory, read_results(directory / run_files.RESULTS))
    else:
        run_settings = compose_settings(*overrides, config_dir=config_dir, **settings)
        directory = Path(out or _choose_run_directory(run_settings.name)).expanduser().absolute()
    # Lightning would launch the calling script again for each additional device.
    if not run_settings.trainer.has_one_device:
        raise UserError(
            f"sarmtl.fit trains on one device, but trainer.devices={run_settings.trainer.devices}. "
            "For multiple devices, use python -m sarmtl.train."
        )
    logger = logging.getLogger("sarmtl")
    console_handler = logging.StreamHandler(sys.stdout)
    if run_settings.trainer.enable_progress_bar and not logger.hasHandlers():
        logger.addHandler(console_handler)
    try:
        results = run_experiment(run_settings, directory)
    finally:
        logger.removeHandler(console_handler)
    assert results
    return Run(directory, results)


@preserve_global_state()
def datamodule(
    *overrides: str, config_dir: StrPath | None = None, **settings: Any
) -> ChipDataModule:
    """Return the data module of a run with these settings, for a custom training loop.

    Args:
        overrides: Hydra overrides, as for `fit`.
        config_dir: Directory of additional configuration files, as for `fit`.
        settings: Config group choices, settings and sections, as for `fit`.
    """
    return ExperimentBuilder(compose_settings(*overrides, config_dir=config_dir, **settings)).data
