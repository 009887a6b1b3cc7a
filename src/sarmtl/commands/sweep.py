"""Checks before a sweep starts, failure records of its jobs, and its final table."""

import traceback
from pathlib import Path

from sarmtl.errors import UserError, format_bullets
from sarmtl.io import run_files
from sarmtl.io.storage import check_paths_available, encode_text, read_bytes, write_bytes
from sarmtl.report.run_groups import find_runs
from sarmtl.runs import directory as run_directory

_FAILURE_PREFIX = "This job failed: "  # Identifies the error files that sarmtl wrote.
_TRACEBACK_SEPARATOR = "\n\nTraceback"


def check_sweep_directory(sweep_directory: Path) -> None:
    """Raise a UserError if the sweep would overwrite files that it did not create."""
    from sarmtl.commands.report import open_sweep_table_manifest  # matplotlib is slow to import.

    if run_directory.is_run(sweep_directory) or (sweep_directory / run_files.RESULTS).exists():
        raise UserError(
            f"{sweep_directory} contains a single run. Set hydra.sweep.dir to a new directory."
        )
    config_path = sweep_directory / run_files.SWEEP_CONFIG
    is_hydra_config = config_path.is_file() and read_bytes(config_path).startswith(b"hydra:")
    if not is_hydra_config:
        check_paths_available(config_path, sweep_directory / "optimization_results.yaml")
    open_sweep_table_manifest(sweep_directory)


def clear_failure(job_directory: Path) -> None:
    """Delete the error file of a job's previous attempt.

    A file without the failure prefix, such as one from run format 1, is renamed instead.
    """
    error_path = job_directory / run_files.ERROR
    if not error_path.is_file():
        return
    if read_bytes(error_path).startswith(_FAILURE_PREFIX.encode()):
        error_path.unlink()
    else:
        backup_path = job_directory / f"earlier-{run_files.ERROR}"
        check_paths_available(backup_path)
        error_path.rename(backup_path)


def record_failure(job_directory: Path, error: Exception) -> str:
    """Write `error` to the job's error file, and return the message without the traceback."""
    if isinstance(error, UserError | OSError):
        message = f"{_FAILURE_PREFIX}{error}"
        details = ""
    else:
        message = f"{_FAILURE_PREFIX}{error!r}"
        details = "\n\n" + "".join(traceback.format_exception(error))
    write_bytes(job_directory / run_files.ERROR, encode_text(message + details))
    return message


def finish_sweep(sweep_directory: Path) -> None:
    """Write the table of a sweep's finished runs, then raise a UserError if any job failed."""
    from sarmtl.commands.report import open_sweep_table_manifest, write_report

    if find_runs(sweep_directory):
        manifest = open_sweep_table_manifest(sweep_directory)
        write_report([sweep_directory], sweep_directory / "table.html", manifest)
    failures = []
    for job_directory in find_runs(sweep_directory, run_files.ERROR):
        content = read_bytes(job_directory / run_files.ERROR).decode(errors="replace")
        if content.startswith(_FAILURE_PREFIX):
            message = content.removeprefix(_FAILURE_PREFIX).partition(_TRACEBACK_SEPARATOR)[0]
            failures.append(f"{job_directory}: {message}")
    if failures:
        raise UserError(
            f"These jobs failed. See {run_files.ERROR} in each directory:{format_bullets(failures)}"
        )
