"""Forked worker processes, which inherit their function and its data instead of unpickling them."""

import multiprocessing
import os
import signal
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any, Self

from threadpoolctl import threadpool_limits

_MIN_ITEMS_PER_WORKER = 500  # Fewer files do not offset the cost of starting a process.
_MAX_WORKER_COUNT = 8
_ITEMS_PER_TASK = 64
_MAX_PENDING_ITEMS = 1024  # Enough to decode the next batch while the caller predicts one.

_worker_state: dict[str, Callable[..., Any]] = {}


def count_usable_cores() -> int:
    """Return the number of cores for forked workers, which is 1 where forking is unavailable."""
    if sys.platform != "linux" or multiprocessing.current_process().daemon:
        return 1
    return len(os.sched_getaffinity(0))


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _initialise_worker(function: Callable[..., Any]) -> None:
    _worker_state["function"] = function
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    # With several BLAS threads each, workers compete for the cores and run many times slower.
    threadpool_limits(1, "blas")


def _call_function(*arguments: object) -> Any:
    return _worker_state["function"](*arguments)


class WorkerPool[Result]:
    """Processes that run one function, which must not use torch. They exit with their parent."""

    def __init__(self, function: Callable[..., Result], worker_count: int) -> None:
        """Prepare `worker_count` processes, which are forked by the first `submit`."""
        context = multiprocessing.get_context("fork")
        self._executor = ProcessPoolExecutor(worker_count, context, _initialise_worker, (function,))

    def submit(self, *arguments: object) -> Future[Result]:
        """Schedule a call of the function."""
        with warnings.catch_warnings():  # The parent's other threads are torch's idle ones.
            warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)
            return self._executor.submit(_call_function, *arguments)

    def __enter__(self) -> Self:
        """Return the pool."""
        return self

    def __exit__(self, *_: object) -> None:
        """Wait for the scheduled calls, and stop the processes."""
        self._executor.shutdown()


def map_in_processes[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], *, is_fork_safe: bool
) -> Iterator[Result]:
    """Yield `function(item)` for each of `items` in order, from worker processes if there are many.

    Args:
        function: It must not use torch, and its results must be picklable.
        items: Its arguments.
        is_fork_safe: False to use no processes, for example if `function` reads from an open file.
    """
    worker_count = min(count_usable_cores(), _MAX_WORKER_COUNT, len(items) // _MIN_ITEMS_PER_WORKER)
    if worker_count < 2 or not is_fork_safe:
        yield from map(function, items)
        return

    def process_items(start: int) -> list[Result]:
        return list(map(function, items[start : start + _ITEMS_PER_TASK]))

    with WorkerPool(process_items, worker_count) as pool:
        pending_tasks = deque[Future[list[Result]]]()
        for start in range(0, len(items), _ITEMS_PER_TASK):
            pending_tasks.append(pool.submit(start))
            if len(pending_tasks) * _ITEMS_PER_TASK >= _MAX_PENDING_ITEMS:
                yield from pending_tasks.popleft().result()
        while pending_tasks:
            yield from pending_tasks.popleft().result()
