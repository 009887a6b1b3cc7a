"""Allocation of one machine's cores and GPUs to the parallel jobs of a sweep."""

import itertools
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import Timeout

from sarmtl.io.locks import hold_lock

_CUDA_DEVICES_VARIABLE = "CUDA_VISIBLE_DEVICES"
_SWEEP_GPUS_VARIABLE = "SARMTL_SWEEP_GPUS"
_POLL_INTERVAL_SECONDS = 0.5  # Time between two attempts to acquire the same slot.


def get_launcher_name(hydra_config: Any) -> str:
    """Return the class name of the launcher in the `hydra` node of a config."""
    return str(hydra_config.launcher._target_.rpartition(".")[2])


def export_visible_gpus() -> None:
    """Export the sweep's GPU IDs in SARMTL_SWEEP_GPUS, because submitit hides GPUs from jobs."""
    import torch

    gpu_count = torch.cuda.device_count()
    if _CUDA_DEVICES_VARIABLE in os.environ:
        gpu_ids = os.environ[_CUDA_DEVICES_VARIABLE].split(",")[:gpu_count]
    else:
        gpu_ids = [str(index) for index in range(gpu_count)]
    os.environ[_SWEEP_GPUS_VARIABLE] = ",".join(gpu_ids)


@contextmanager
def _acquire_slot(sweep_directory: Path, slot_count: int) -> Iterator[int]:
    """Poll `slot_count` lock files until one is acquired, and yield its index."""
    with ExitStack() as stack:
        for slot in itertools.cycle(range(slot_count)):
            with suppress(Timeout):
                lock_path = sweep_directory / f".slot{slot}.lock"
                stack.enter_context(hold_lock(lock_path, blocking=False))
                break
            time.sleep(_POLL_INTERVAL_SECONDS / slot_count)
        yield slot


@contextmanager
def acquire_job_resources(
    sweep_directory: Path, max_jobs: int | None, thread_count: int | None, *, use_gpu: bool
) -> Iterator[None]:
    """Wait for a free job slot, then set torch's thread count and default GPU for this job.

    Args:
        sweep_directory: Directory of the sweep, which contains the lock files.
        max_jobs: Maximum number of concurrent jobs. If None, it is the number of GPUs or, without
            GPUs, the number of cores divided by `thread_count`.
        thread_count: Number of threads per job, or None if the launcher has already set it.
        use_gpu: Whether the job trains on a GPU if one is available.
    """
    from joblib import cpu_count  # Unlike os.cpu_count, it respects container limits.

    gpu_ids = []
    if use_gpu:
        gpu_ids = list(filter(None, os.environ.get(_SWEEP_GPUS_VARIABLE, "").split(",")))
    if gpu_ids:
        os.environ[_CUDA_DEVICES_VARIABLE] = ",".join(gpu_ids)
    if max_jobs:
        slot_count = max_jobs
    elif gpu_ids:
        slot_count = len(gpu_ids)
    else:
        slot_count = max(cpu_count() // (thread_count or 1), 1)
    with _acquire_slot(sweep_directory, slot_count) as slot:
        import torch  # Imported after the wait, so that queued jobs use little memory.

        if thread_count:
            torch.set_num_threads(thread_count)
        if gpu_ids:
            torch.cuda.set_device(slot % len(gpu_ids))
        yield
