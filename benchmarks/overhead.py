"""Measure the host's work around a trivial network, which a GPU cannot speed up.

It uses MSTAR_ROOT and MSTAR_MASKS if they are set, and otherwise simulated chips.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import torch
from harness import TRIVIAL_OVERRIDES, create_builder, print_table, time_call

import sarmtl
from sarmtl.allocator import keep_freed_memory
from sarmtl.inference.batching import choose_batch_size

BASELINE = "`import torch, lightning`"
SWEEP_JOB_COUNT = 4


def measure_processor_time(*arguments: str) -> float:
    """Run Python with `arguments`, and return the processor seconds of it and its workers."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([sys.executable, *arguments], stdout=subprocess.DEVNULL, check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def measure_commands(directory: Path) -> dict[str, float]:
    """Return the processor seconds of each command. The trained run is `directory / "run"`."""
    os.environ["SARMTL_CACHE"] = str(directory / "cache")
    measure_training = partial(
        measure_processor_time, "-m", "sarmtl.train", "experiment=soc_mtl", *TRIVIAL_OVERRIDES
    )

    def measure_sweep(job_count: int) -> float:
        weights = ",".join(map(str, range(1, job_count + 1)))
        output_override = f"hydra.sweep.dir={directory / f'sweep{job_count}'}"
        return measure_training(f"loss.segmentation={weights}", output_override, "--multirun")

    return {
        BASELINE: measure_processor_time("-c", "import torch, lightning"),
        "`--cfg job`": measure_training("--cfg", "job"),
        "A run with an empty cache": measure_training(f"hydra.run.dir={directory / 'cold'}"),
        "A run": measure_training(f"hydra.run.dir={directory / 'run'}"),
        "Each further job of a sweep": (measure_sweep(SWEEP_JOB_COUNT) - measure_sweep(1))
        / (SWEEP_JOB_COUNT - 1),
    }


def measure_rate(predict: Callable[[np.ndarray], object], crops: np.ndarray) -> float:
    """Return the chips per second of `predict(crops)`, after a warm-up."""
    predict(crops[:512])
    return len(crops) / time_call(partial(predict, crops))


def compare_prediction_rates(run: Path, chip_count: int) -> dict[str, str]:
    """Return the table row for `chip_count` test crops, which are repeated as often as needed."""
    model = sarmtl.load(run)
    split = create_builder("soc_mtl").split
    crops = split.crops(np.resize(split.test, chip_count))

    @torch.inference_mode()
    def run_network(stack: np.ndarray) -> float:
        for batch in torch.from_numpy(stack).split(choose_batch_size(model.crop, model.device)):
            outputs = model.network(batch.to(model.device).float())
        return float(outputs["recognition"].sum())  # This waits for a GPU.

    network_rate = measure_rate(run_network, crops)
    row = {"Arrays": f"{chip_count:,}", "`model.network`": f"{network_rate:,.0f}"}
    for heading, adjust in ("`model.predict`", True), ("With `adjust=False`", False):
        rate = measure_rate(partial(model.predict, adjust=adjust), crops)
        row[heading] = f"{rate:,.0f} ({rate / network_rate:.2f}×)"
    return row


def main() -> None:
    """Print the table of processor times, and that of prediction rates."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=3, help="number of repeats of the commands")
    parser.add_argument("--arrays", type=int, nargs="*", default=[10_000, 100_000])
    args = parser.parse_args()
    keep_freed_memory()
    os.environ["OMP_NUM_THREADS"] = "1"  # Threads that wait for work also use processor time.
    torch.set_num_threads(1)
    seconds_by_name = defaultdict(list)
    with tempfile.TemporaryDirectory() as directory:
        for turn in range(args.turns):
            for name, seconds in measure_commands(Path(directory, str(turn))).items():
                seconds_by_name[name].append(seconds)
        rows = []
        for name, values in seconds_by_name.items():
            ratio = median(np.divide(values, seconds_by_name[BASELINE]))
            rows.append(
                {"Work": name, "Seconds": f"{median(values):.1f}", "Ratio": f"{ratio:.2f}×"}
            )
        print_table(rows)
        print()
        run = Path(directory, "0", "run")
        print_table([compare_prediction_rates(run, chip_count) for chip_count in args.arrays])


if __name__ == "__main__":
    main()
