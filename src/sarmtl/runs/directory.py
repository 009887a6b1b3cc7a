"""Lock and validate run directories, so that runs can resume and results are never overwritten."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import yaml
from filelock import Timeout

from sarmtl.errors import UserError, format_bullets
from sarmtl.io.locks import hold_lock
from sarmtl.io.run_files import (
    AUDIT,
    CONFIG,
    LOG,
    MODEL,
    REPORT_FILES,
    RESULTS,
    SCORE_FILES,
    TRAINING_FILES,
    TRAINING_STATE,
)
from sarmtl.io.storage import check_paths_available, encode_text, read_bytes, write_bytes
from sarmtl.runs.identity import (
    SEED_INDEPENDENT_FIELDS,
    SETTING_PREFIXES_BY_FIELD,
    Identity,
    describe_changes,
)
from sarmtl.runs.results import read_results
from sarmtl.settings import Settings, flatten_settings, validate_settings


def read_settings(run: Path) -> Settings:
    """Read and validate the settings in the run directory `run`, or raise UserError."""
    try:
        return validate_settings(yaml.safe_load(read_bytes(run / CONFIG)))
    except (OSError, RecursionError, UserError, yaml.YAMLError) as error:
        raise UserError(
            f"{run} is not a run directory with a readable {CONFIG}: {error}"
        ) from error


def check_not_finished(directory: Path) -> None:
    """Raise UserError if `directory` contains the results of a finished run."""
    if (directory / RESULTS).exists():
        raise UserError(
            f"{directory} contains a finished run, which is never overwritten. "
            "Specify a new directory."
        )


def check_unused(directory: Path, names: Iterable[str] = (*SCORE_FILES, *REPORT_FILES)) -> None:
    """Raise UserError if `directory` contains a run, or an entry with one of `names`.

    Args:
        directory: The output directory.
        names: The entries that will be written. The default is those that scoring writes.
    """
    check_not_finished(directory)
    if is_run(directory):
        raise UserError(
            f"{directory} contains a training run, which is never overwritten. "
            "Specify a new directory."
        )
    check_paths_available(*(directory / name for name in names))


def is_run(directory: Path) -> bool:
    """Return whether `directory` has the config and log that a training run writes first."""
    return (directory / CONFIG).is_file() and (directory / LOG).is_file()


def check_identity(
    run: Path, stored: Identity, current: Identity, fields: Iterable[str] = ()
) -> None:
    """Raise UserError if the inputs of a run have changed since it started.

    Args:
        run: The run directory, for the error message.
        stored: The identity that the run recorded.
        current: The identity of the current inputs.
        fields: The fields to compare. If it is empty, all fields except `code` are compared.
    """
    compared_fields = list(fields) or ["split", *SEED_INDEPENDENT_FIELDS]
    if changed_fields := stored.list_changed_fields(current, compared_fields):
        raise UserError(
            f"These inputs have changed since {run} started. Restore them, or start a new run in "
            "another directory:" + format_bullets(describe_changes(changed_fields))
        )


def check_sweep_consistency(
    siblings: Iterable[Path], config: dict[str, Any], identity: Identity
) -> None:
    """Raise UserError if a job's inputs differ from those of the finished jobs in its sweep.

    A job that differs only in its seed must match in all seed-independent fields. Any other job
    must have the same chips, unless a setting that selects the chips differs.

    Args:
        siblings: The run directories of the finished jobs.
        config: The settings of the new job, as plain data.
        identity: The identity of the new job.
    """
    settings = flatten_settings(config)
    for sibling in siblings:
        results = read_results(sibling / RESULTS)
        sibling_settings = flatten_settings(results.settings)
        changed_keys = {
            key for key, value in sibling_settings.items() if settings.get(key) != value
        }
        changed_keys -= {"seed", "data.seed"}
        if not any(key.startswith(SETTING_PREFIXES_BY_FIELD["chips"]) for key in changed_keys):
            fields = ["chips"] if changed_keys else SEED_INDEPENDENT_FIELDS
            check_identity(sibling, results.identity, identity, fields)


def check_same_settings(run: Path, config: dict[str, Any]) -> None:
    """Raise UserError if `config` differs from the settings stored in the directory `run`."""
    stored = flatten_settings(read_settings(run).as_plain_data())
    current = flatten_settings(config)
    differences = [
        f"{key} was {stored.get(key)}, and is now {current.get(key)}"
        for key in sorted({*stored, *current})
        if stored.get(key) != current.get(key)
    ]
    if differences:
        raise UserError(
            f"{run} contains a run with other settings, which is never overwritten. "
            "Specify a new directory." + format_bullets(differences)
        )


def _check_training_paths_free(run: Path, config: dict[str, Any]) -> None:
    """Raise UserError if training would overwrite a file, unless an interrupted run wrote it."""
    check_not_finished(run)
    names: tuple[str, ...]
    if not is_run(run):
        names = (*TRAINING_FILES, *SCORE_FILES, *REPORT_FILES)
    elif not (run / TRAINING_STATE).exists():
        read_settings(run)  # Only a valid sarmtl config may be replaced.
        names = (MODEL, *SCORE_FILES, *REPORT_FILES)
    else:
        check_same_settings(run, config)
        names = (AUDIT,) if (run / MODEL).exists() else (*SCORE_FILES, *REPORT_FILES)
    check_paths_available(*(run / name for name in names))


@contextmanager
def lock_run_directory(run: Path, config: dict[str, Any]) -> Iterator[None]:
    """Lock a run directory, write its settings, and copy log messages to its log file.

    Args:
        run: The run directory, which is created if necessary.
        config: The run's settings, as plain data.

    Raises:
        UserError: If another process holds the lock, or if training would overwrite a file.
    """
    run.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(hold_lock(run / ".lock", blocking=False))
        except Timeout as error:
            raise UserError(
                f"Another process is training in {run}. Wait for it, or specify a new directory. "
                f"If no such process is running, delete the lock file {error.lock_file}."
            ) from error
        _check_training_paths_free(run, config)
        config_text = yaml.safe_dump(config, sort_keys=False, allow_unicode=True)
        handler = logging.FileHandler(run / LOG, encoding="utf-8", errors="backslashreplace")
        write_bytes(run / CONFIG, encode_text(config_text), replace=True)
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
        logger = logging.getLogger("sarmtl")
        previous_level = logger.level
        logger.setLevel(logging.INFO)
        logger.addHandler(handler)
        try:
            yield
        finally:
            logger.setLevel(previous_level)
            logger.removeHandler(handler)
            handler.close()
