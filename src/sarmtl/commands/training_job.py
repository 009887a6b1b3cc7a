"""One job of `python -m sarmtl.train`: a new run, a resumed run or a member of a sweep."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from sarmtl.commands import launch, sweep
from sarmtl.errors import UserError
from sarmtl.io import run_files
from sarmtl.report.run_groups import find_runs
from sarmtl.report.run_reports import complete_interrupted_run
from sarmtl.report.scores import format_summary
from sarmtl.runs import directory as run_directory
from sarmtl.runs.results import Results, read_results
from sarmtl.settings import Settings

log = logging.getLogger("sarmtl")


def _log_finished_run(run: Path, results: Results) -> Results:
    log.info("%s is already finished.%s", run, format_summary(results))
    complete_interrupted_run(run)
    return results


def resume_run(run: Path) -> Results | None:
    """Finish `run` with its stored settings. See `train_run` for the result."""
    settings = run_directory.read_settings(run)
    if (run / run_files.RESULTS).exists():
        return _log_finished_run(run, read_results(run / run_files.RESULTS))
    return train_run(settings, run)


def train_run(settings: Settings, run: Path, sweep_directory: Path | None = None) -> Results | None:
    """Train the run in the directory `run`.

    Args:
        settings: The run's settings.
        run: The run directory.
        sweep_directory: Directory of the sweep that the run belongs to, if any. A finished run is
            then checked against `settings` and the data, instead of being an error.

    Returns:
        The results. In distributed training, all processes but rank 0 return None.
    """
    is_finished = (run / run_files.RESULTS).exists()
    if sweep_directory and is_finished:
        run_directory.check_same_settings(run, settings.as_plain_data())
    else:
        run_directory.check_not_finished(run)
    # Imported here, so that any error above is reported before torch is loaded.
    from sarmtl.experiment.execution import compute_identity, run_experiment

    if is_finished:
        results = read_results(run / run_files.RESULTS)
        run_directory.check_identity(run, results.identity, compute_identity(settings))
        return _log_finished_run(run, results)
    return run_experiment(settings, run, find_runs(sweep_directory) if sweep_directory else ())


def _acquire_resources(settings: Settings, hydra_config: Any) -> AbstractContextManager[None]:
    """Return a context that holds the job's cores and GPU.

    Slurm allocates resources itself, so its context does nothing.
    """
    launcher_name = launch.get_launcher_name(hydra_config)
    # Lightning would launch the whole sweep again for each additional device.
    if not settings.trainer.has_one_device:
        raise UserError(
            "Each job of a sweep trains on one device. Set trainer.devices=1, and run jobs in "
            "parallel with hydra/launcher=joblib or hydra/launcher=submitit_slurm."
        )
    sweep_directory = Path(hydra_config.sweep.dir)
    use_gpu = settings.trainer.accelerator != "cpu"
    if launcher_name == "LocalLauncher":  # This launcher starts all jobs simultaneously.
        thread_count = hydra_config.launcher.cpus_per_task or 1
        return launch.acquire_job_resources(sweep_directory, None, thread_count, use_gpu=use_gpu)
    if launcher_name == "JoblibLauncher":
        n_jobs = hydra_config.launcher.n_jobs
        max_jobs = n_jobs if n_jobs > 0 else None
        return launch.acquire_job_resources(sweep_directory, max_jobs, None, use_gpu=use_gpu)
    return nullcontext()


def run_sweep_job(
    create_settings: Callable[[], Settings], hydra_config: Any, run: Path
) -> Results | None:
    """Run one job. Record any exception instead of raising it, so that the sweep continues."""
    sweep_directory = Path(hydra_config.sweep.dir)
    try:
        sweep.clear_failure(run)
        settings = create_settings()
        with _acquire_resources(settings, hydra_config):
            return train_run(settings, run, sweep_directory)
    except Exception as error:
        log.error(sweep.record_failure(run, error))
        return None
