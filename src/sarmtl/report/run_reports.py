"""Write the reports of finished runs, in a worker process while a sweep trains its next job."""

import logging
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor, Future
from contextlib import contextmanager, suppress
from pathlib import Path

from sarmtl.io import run_files
from sarmtl.parallel import WorkerPool, count_usable_cores
from sarmtl.report.html_report import write_run_report

log = logging.getLogger(__name__)


def _try_write_report(run: Path) -> str:
    """Write the report of `run`, and return the representation of any exception, or ""."""
    try:
        write_run_report(run)
    except Exception as error:
        return repr(error)
    return ""


def _log_outcome(run: Path, error: str) -> None:
    report_path = run / run_files.REPORT
    if not error:
        log.info("Report: %s", report_path.resolve())
        return
    log.warning(
        "The results are saved, but the report could not be rendered (%s). Retry with:\n"
        "  sarmtl report %s --out %s",
        error,
        run,
        report_path,
    )


class RunReportWriter:
    """Writes the HTML reports of runs. Errors are only logged, so that the runs succeed."""

    def __init__(self) -> None:
        """Start without a worker process."""
        self._pool: WorkerPool[str] | None = None
        self._pending_reports: dict[Path, Future[str]] = {}

    def write_report(self, run: Path) -> None:
        """Write the report of `run`. Inside `use_worker_process`, only schedule it."""
        if self._pool:
            with suppress(BrokenExecutor):
                self._pending_reports[run] = self._pool.submit(run.absolute())
                return
        _log_outcome(run, _try_write_report(run))

    @contextmanager
    def use_worker_process(self) -> Iterator[None]:
        """Write reports in the background if there are several cores, and wait for them on exit."""
        if count_usable_cores() < 2:
            yield
            return
        try:
            with WorkerPool(_try_write_report, 1) as self._pool:
                yield
        finally:
            self._pool = None
            pending_reports, self._pending_reports = self._pending_reports, {}
        for run, future in pending_reports.items():
            # The future has an exception only if the worker was killed.
            _log_outcome(run, _try_write_report(run) if future.exception() else future.result())


RUN_REPORTS = RunReportWriter()


def complete_interrupted_run(run: Path) -> None:
    """Write a missing report and delete the training state of a run that already has results."""
    if not (run / run_files.REPORT).exists():
        RUN_REPORTS.write_report(run)
    (run / run_files.TRAINING_STATE).unlink(missing_ok=True)
