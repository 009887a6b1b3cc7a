"""Truncated SHA-256 hashes of values, files, arrays and source code."""

import hashlib
from functools import cache
from pathlib import Path

import numpy as np

_HEX_DIGIT_COUNT = 20


def compute_fingerprint(value: object) -> str:
    """Return a hash of the representation of `value`, which must consist of built-in types."""
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:_HEX_DIGIT_COUNT]


def compute_file_fingerprint(path: Path) -> str:
    """Return a hash of the content of the file at `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:_HEX_DIGIT_COUNT]


def compute_array_fingerprint(array: np.ndarray) -> str:
    """Return a hash of the bytes of `array`."""
    return hashlib.sha256(array.tobytes()).hexdigest()[:_HEX_DIGIT_COUNT]


@cache
def compute_code_fingerprint() -> str:
    """Return a hash of sarmtl's source files, so that any edit invalidates cached results."""
    source_paths = sorted(Path(__file__).parent.rglob("*.py"))
    return compute_fingerprint([compute_file_fingerprint(path) for path in source_paths])
