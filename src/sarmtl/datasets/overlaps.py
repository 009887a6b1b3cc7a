"""Detection of acquisitions that SAMPLE and MSTAR share despite different pixels and names.

SAMPLE's measured chips were extracted separately from the MSTAR collections. Only its `.mat` files
record the source frame, so all chips of one vehicle at one depression are treated as shared.
"""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from sarmtl.datasets.mstar.catalogue import find_pass
from sarmtl.datasets.mstar.names import match_class_name

_MSTAR_NAME_PATTERN = re.compile(r"([^/]+)/([^/]+)/HB(\d+)")
_SAMPLE_NAME_PATTERN = re.compile(r"SAMPLE/real (\S+) (\S+) (\d+) ")


class _Acquisition(NamedTuple):
    """One vehicle at one depression, in SAMPLE or in MSTAR."""

    is_sample: bool
    label: str | None
    serial: str
    depression: int


def _parse_acquisition(name: str) -> _Acquisition | None:
    if match := _SAMPLE_NAME_PATTERN.match(name):
        label = match_class_name(match[1])
        return _Acquisition(is_sample=True, label=label, serial=match[2], depression=int(match[3]))
    match = _MSTAR_NAME_PATTERN.match(name)
    if not match:
        return None
    flight_pass = find_pass(int(match[3]))
    if not flight_pass:
        return None
    return _Acquisition(
        is_sample=False, label=match[1], serial=match[2].lower(), depression=flight_pass.depression
    )


def flag_shared_chips(names: Sequence[str], other_names: Iterable[str]) -> np.ndarray:
    """Flag the chips that may also occur in the other dataset.

    Args:
        names: `Chip.name` of each chip to check.
        other_names: `Chip.name` of each chip to compare with.

    Returns:
        Boolean array of shape (len(names),).
    """
    counterparts = {
        acquisition._replace(is_sample=not acquisition.is_sample)
        for acquisition in set(map(_parse_acquisition, other_names))
        if acquisition is not None
    }
    return np.array([_parse_acquisition(name) in counterparts for name in names], bool)
