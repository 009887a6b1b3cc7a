"""Process-wide tuning of memory management, which speeds up the commands."""

import ctypes
import gc
import platform

# Parameter numbers of mallopt, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3

_TRIM_THRESHOLD_BYTES = 1024**3
_MMAP_THRESHOLD_BYTES = 32 * 1024**2  # The maximum that every glibc version accepts.
_COLLECTION_THRESHOLD = 200_000  # Net allocations of container objects.


def reduce_garbage_collection() -> None:
    """Collect garbage less often. The default costs a second while torch is imported."""
    gc.set_threshold(_COLLECTION_THRESHOLD)


def keep_freed_memory() -> None:
    """Make glibc reuse freed memory instead of returning it to the kernel.

    This avoids page faults when activations are allocated again in the next step. It affects the
    whole process, so the commands call it and library functions do not. On Linux, call it before
    `sarmtl.fit` or `sarmtl.load` to match the speed of the commands.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL("libc.so.6")
        libc.mallopt(_M_TRIM_THRESHOLD, _TRIM_THRESHOLD_BYTES)
        libc.mallopt(_M_MMAP_THRESHOLD, _MMAP_THRESHOLD_BYTES)
