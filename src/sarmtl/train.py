"""`python -m sarmtl.train`: the Hydra entry point for a run, a sweep or a hyperparameter search."""

import argparse
import atexit
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, override

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import DictConfig

from sarmtl.allocator import keep_freed_memory, reduce_garbage_collection
from sarmtl.config import convert_to_settings
from sarmtl.console import escape_unencodable_output
from sarmtl.errors import UserError
from sarmtl.settings import CONFIG_DIRECTORY
from sarmtl.sharing import SHARED_RESULTS

# Other modules are imported where they are used, so that `--help` and `--cfg job` answer at once.

# submitit's default timeout of one hour includes the time that a local job waits for a slot.
_NO_TIMEOUT_MINUTES = 365 * 24 * 60

# Hydra 1.3 passes argparse a help object that is not a string, which Python 3.14 rejects.
argparse.ArgumentParser._check_help = lambda *_: None  # type: ignore[attr-defined]


@contextmanager
def _exit_on_user_error() -> Iterator[None]:
    """Exit with a message and no traceback on a UserError or an OSError."""
    try:
        yield
    except (UserError, OSError) as error:
        sys.exit(f"Error: {error}")


def _create_provisional_directory(directory: Path) -> None:
    """Create `directory` and its parents before Hydra does, and remove them at exit if empty."""

    def remove_if_empty(path: Path) -> None:
        with suppress(OSError):
            path.rmdir()

    for path in reversed([directory.absolute(), *directory.absolute().parents]):
        if not path.is_dir():
            path.mkdir(exist_ok=True)
            atexit.register(remove_if_empty, path)


class Folders(Callback):
    """Hydra callback that checks output directories before use and writes a sweep's table."""

    def __init__(self) -> None:
        """Create the callback."""
        self._sweep_context = ExitStack()

    @override
    def on_run_start(self, config: DictConfig, **kwargs: Any) -> None:
        if config.resume:  # A resumed run needs no new directory.
            config.hydra.run.dir = "."
        with _exit_on_user_error():
            _create_provisional_directory(Path(config.hydra.run.dir))

    @override
    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        from sarmtl.commands import launch, sweep
        from sarmtl.report.run_reports import RUN_REPORTS

        with _exit_on_user_error():
            sweep.check_sweep_directory(Path(config.hydra.sweep.dir))
        launcher_name = launch.get_launcher_name(config.hydra)
        if launcher_name in ("JoblibLauncher", "LocalLauncher"):
            launch.export_visible_gpus()
        has_timeout = any("launcher.timeout_min" in text for text in config.hydra.overrides.hydra)
        if launcher_name == "LocalLauncher" and not has_timeout:
            config.hydra.launcher.timeout_min = _NO_TIMEOUT_MINUTES
        if launcher_name == "BasicLauncher":  # With other launchers, jobs overlap anyway.
            self._sweep_context.enter_context(RUN_REPORTS.use_worker_process())

    @override
    def on_multirun_end(self, config: DictConfig, **kwargs: Any) -> None:
        from sarmtl.commands import sweep

        SHARED_RESULTS.set_sweep(None)
        self._sweep_context.close()
        with _exit_on_user_error():
            sweep.finish_sweep(Path(config.hydra.sweep.dir))


def _run_job(cfg: DictConfig, hydra_config: Any, run: Path, *, is_sweep: bool) -> float | None:
    """Train or resume one run, and return the value of its objective."""
    settings = None if is_sweep or cfg.resume else convert_to_settings(cfg, hydra_config)

    from sarmtl.commands import launch, training_job
    from sarmtl.commands.objective import Objective

    objective = Objective(
        cfg.objective, hydra_config.sweeper.get("direction") if is_sweep else None
    )
    objective.check_validation_split(cfg.data.val_fraction, cfg.protocol)
    SHARED_RESULTS.set_sweep(hydra_config.sweep.dir if is_sweep else None)
    if settings:
        results = training_job.train_run(settings, run)
    elif cfg.resume:
        results = training_job.resume_run(Path(str(cfg.resume)).expanduser())
    else:
        if launch.get_launcher_name(hydra_config) != "BasicLauncher":
            cfg.trainer.enable_progress_bar = False
        create_settings = partial(convert_to_settings, cfg, hydra_config)
        results = training_job.run_sweep_job(create_settings, hydra_config, run)
    return objective.compute_score(results)


@hydra.main(config_path=str(CONFIG_DIRECTORY), config_name="config", version_base="1.3")
def main(cfg: DictConfig) -> float | None:
    """Run one job, and return its validation score for a hyperparameter search."""
    keep_freed_memory()
    reduce_garbage_collection()
    escape_unencodable_output()
    hydra_config = HydraConfig.get()
    run = Path(hydra_config.runtime.output_dir)
    is_sweep = hydra_config.mode == RunMode.MULTIRUN
    try:
        with _exit_on_user_error():
            if cfg.resume and len(hydra_config.overrides.task) > 1:
                raise UserError(
                    "resume=RUN uses the stored settings of the run. Do not pass other overrides "
                    "with it."
                )
            return _run_job(cfg, hydra_config, run, is_sweep=is_sweep)
    except KeyboardInterrupt:
        if is_sweep:
            resume_hint = f"the same command and hydra.sweep.dir={run.parent}"
        else:
            resume_hint = f"resume={cfg.resume or run}"
        print(f"\nInterrupted. Resume with {resume_hint}", file=sys.stderr)
        sys.exit(128 + signal.SIGINT)


if __name__ == "__main__":
    main()
