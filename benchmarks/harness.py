"""Shared benchmark helpers: building experiments, reading runs, subprocesses and tables."""

import argparse
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image
from tabulate import tabulate

from sarmtl import hardware
from sarmtl.config import compose_settings
from sarmtl.experiment.builder import ExperimentBuilder
from sarmtl.io.run_files import RESULTS
from sarmtl.io.storage import read_csv
from sarmtl.report.run_groups import read_runs

RUNS_DIRECTORY = Path("runs/benchmark")
QUIET_OVERRIDE = "trainer.enable_progress_bar=false"
# A network and a schedule so small that the time of a run is that of the work around them.
TRIVIAL_OVERRIDES = (
    "model=compact",
    "model.width=2",
    "trainer.max_epochs=1",
    "recipe.crops_per_class=16",
)


def create_builder(experiment: str, *overrides: str) -> ExperimentBuilder:
    """Return the builder of `experiment` with `overrides` and without a progress bar."""
    return ExperimentBuilder(compose_settings(QUIET_OVERRIDE, *overrides, experiment=experiment))


def _read_prediction_rows(run: Path, stride: int) -> list[dict[str, str]]:
    return read_csv(run / "predictions.csv")[::stride]


def read_grey_image(path: Path | str) -> np.ndarray:
    """Return the image at `path` as an 8-bit array (H, W)."""
    return np.asarray(Image.open(path).convert("L"))


def read_test_chips(run: Path, stride: int = 1) -> tuple[list[np.ndarray], np.ndarray]:
    """Return every `stride`-th uncropped test chip of a run on 8-bit images, and its class name."""
    rows = _read_prediction_rows(run, stride)
    chips = [read_grey_image(row["path"]) for row in rows]
    return chips, np.array([row["label"] for row in rows])


def read_test_depressions(run: Path, stride: int = 1) -> list[float]:
    """Return the depression in degrees of each chip of `read_test_chips`, or NaN if unknown."""
    return [float(row.get("depression") or "nan") for row in _read_prediction_rows(run, stride)]


def read_clutter_patches(directory: Path) -> list[np.ndarray]:
    """Return 128×128 patches of each scene in `directory`, at a stride of 90 pixels."""
    patches: list[np.ndarray] = []
    for path in sorted(directory.iterdir()):
        windows = np.lib.stride_tricks.sliding_window_view(read_grey_image(path), (128, 128))
        for row in windows[::90, ::90]:
            patches.extend(row)
    return patches


def add_experiment_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments that `find_experiment_runs` reads."""
    parser.add_argument(
        "directories", type=Path, nargs="+", help="one per experiment, with one run per seed"
    )
    parser.add_argument("--names", nargs="+", help="one name per directory")


def find_experiment_runs(args: argparse.Namespace) -> dict[str, list[Path]]:
    """Return the run directories of each experiment, by experiment name."""
    names = args.names or args.directories
    return {
        str(name): list(read_runs([directory]))
        for name, directory in zip(names, args.directories, strict=True)
    }


def print_table(rows: list[dict[str, Any]]) -> None:
    """Print `rows` as a Markdown table, with their keys as headings."""
    print(tabulate(rows, "keys", "github", missingval="–", disable_numparse=True))


def format_mean_and_deviation(values_by_run: ArrayLike, digits: int = 1) -> np.ndarray:
    """Format the mean over the first axis and, for multiple runs, the standard deviation."""
    values = np.asarray(values_by_run, float)
    means = np.char.mod(f"%.{digits}f", values.mean(0))
    if len(values) == 1:
        return means
    return means + np.char.mod(f" ± %.{digits}f", values.std(0, ddof=1))


def create_worker_process() -> ProcessPoolExecutor:
    """Return a single-process executor, so that allocator settings affect only its own work."""
    return ProcessPoolExecutor(1, get_context("spawn"))


def run_in_subprocess(function: Callable[..., Any], *arguments: Any) -> Any:
    """Return `function(*arguments)`, computed in a new process."""
    with create_worker_process() as worker:
        return worker.submit(function, *arguments).result()


def time_call(function: Callable[[], object]) -> float:
    """Return the wall time of `function()` in seconds."""
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def _time_process(*command: object) -> float:
    arguments = list(map(str, command))
    return time_call(lambda: subprocess.run(arguments, stdout=subprocess.DEVNULL, check=True))


def time_command(*arguments: object) -> float:
    """Run `sarmtl` with `arguments`, and return the wall time in seconds."""
    return _time_process(Path(sys.executable).with_name("sarmtl"), *arguments)


def time_training_command(*arguments: object) -> float:
    """Run `python -m sarmtl.train` with `arguments`, and return the wall time in seconds."""
    return _time_process(sys.executable, "-m", "sarmtl.train", *arguments)


def ensure_trained_run(run: Path) -> Path:
    """Train the experiment `run.name` on `soc` into `run` if it has no results. Return `run`."""
    if not (run / RESULTS).exists():
        overrides = f"experiment={run.name}", "protocol=soc", f"hydra.run.dir={run}"
        subprocess.run([sys.executable, "-m", "sarmtl.train", *overrides], check=True)
    return run


def describe_setup(source: str) -> str:
    """Return a heading with the device, the training precision and the data `source`."""
    device = hardware.get_default_device()
    precision = "bfloat16" if hardware.has_bfloat16(device.type) else "float32"
    return f"\n{hardware.describe_device(device)}, training in {precision}, on {source} chips"
