"""Cache decoded arrays between runs, outside the data directory."""

import logging
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
from platformdirs import user_cache_path

from sarmtl.fingerprints import compute_code_fingerprint, compute_fingerprint
from sarmtl.io.storage import write_atomically

Arrays = dict[str, np.ndarray]
MAX_ENTRY_BYTES = 4 << 30  # A larger entry is rebuilt each time, so that it cannot fill the disk.


def get_cache_directory() -> Path:
    """Return the directory in `SARMTL_CACHE`, or by default the platform's user cache."""
    return Path(os.environ.get("SARMTL_CACHE") or user_cache_path("sarmtl")).expanduser()


def load_or_build_arrays(key: object, state: object, build_arrays: Callable[[], Arrays]) -> Arrays:
    """Return the cached arrays for `key`, or build and cache them.

    Parallel jobs need no lock, because entries are written atomically and have zip checksums.

    Args:
        key: Identifies the cache entry.
        state: The state of the inputs. The entry is rebuilt if this or sarmtl's code has changed,
            or if its file is damaged.
        build_arrays: Computes the arrays on a cache miss.
    """
    path = get_cache_directory() / "chips" / f"{compute_fingerprint(key)}.npz"
    fingerprint = compute_fingerprint((state, compute_code_fingerprint()))
    with suppress(Exception), path.open("rb") as file, np.load(file, allow_pickle=False) as stored:
        if stored["stamp"] == fingerprint:
            return {name: stored[name] for name in stored["keys"].tolist()}
    arrays = build_arrays()
    if sum(array.nbytes for array in arrays.values()) > MAX_ENTRY_BYTES:
        return arrays
    try:
        with write_atomically(path, replace=True) as temporary_path:
            np.savez(
                temporary_path, allow_pickle=False, stamp=fingerprint, keys=list(arrays), **arrays
            )
    except OSError as error:
        logging.getLogger(__name__).warning(
            "Chips are not cached (%s). Set SARMTL_CACHE to a writable directory.", error
        )
    return arrays
