"""Isolation of the process-wide state that a run modifies."""

import logging
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def preserve_global_state() -> Iterator[None]:
    """Restore, on exit, the process-wide state that training modifies.

    This covers torch's random generators, its determinism and cuDNN flags, Lightning's log level
    and the SIGINT handler. Inside the block, Lightning logs only warnings and errors.
    """
    was_deterministic = torch.are_deterministic_algorithms_enabled()
    was_warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    cudnn_benchmark = torch.backends.cudnn.benchmark
    sigint_handler = signal.getsignal(signal.SIGINT)
    lightning_logger = logging.getLogger("lightning.pytorch")
    log_level = lightning_logger.level
    lightning_logger.setLevel(logging.WARNING)
    gpu_indices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(gpu_indices):
            yield
    finally:
        torch.use_deterministic_algorithms(was_deterministic, warn_only=was_warn_only)
        torch.backends.cudnn.benchmark = cudnn_benchmark
        lightning_logger.setLevel(log_level)
        if sigint_handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, sigint_handler)
