"""Provide inter-process locks on file systems with or without `flock`."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLock

_FLOCK_UNSUPPORTED_ERRNOS = {errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOSYS}


@contextmanager
def hold_lock(path: Path, *, blocking: bool = True) -> Iterator[None]:
    """Hold an exclusive lock on `path` for the duration of the context.

    Some network file systems have no `flock`. On those, the existence of a file with the suffix
    `.soft` acts as the lock.

    Raises:
        filelock.Timeout: If `blocking` is false and another process holds the lock.
    """
    lock: BaseFileLock = FileLock(path, fallback_to_soft=False)
    try:
        lock.acquire(blocking=blocking)
    except OSError as error:
        if error.errno not in _FLOCK_UNSUPPORTED_ERRNOS:
            raise
        lock = SoftFileLock(path.with_name(f"{path.name}.soft"))
        lock.acquire(blocking=blocking)
    try:
        yield
    finally:
        lock.release()
