"""Default directories of the MSTAR chips and masks."""

import os
from pathlib import Path


def _find_directory(environment_variable: str, fallback_directory: str) -> str | None:
    """Return the variable's value, or else `fallback_directory` if it has a non-hidden entry."""
    has_entries = os.path.isdir(fallback_directory) and any(
        not name.startswith(".") for name in os.listdir(fallback_directory)
    )
    if directory := os.environ.get(environment_variable):
        return directory
    return fallback_directory if has_entries else None


def find_default_root() -> str | None:
    """Return `$MSTAR_ROOT`, `data/mstar` or `data` as the default of `data.root`, or None."""
    root = _find_directory("MSTAR_ROOT", "data/mstar")
    if root is None and any(Path("data").glob("[Mm][Ss][Tt][Aa][Rr]?*")):
        return "data"  # It contains the downloads under their original names.
    return root


def find_default_masks() -> str | None:
    """Return `$MSTAR_MASKS` or `data/masks` as the default of `data.masks`, or None."""
    return _find_directory("MSTAR_MASKS", "data/masks")
