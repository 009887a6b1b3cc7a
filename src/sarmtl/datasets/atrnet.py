"""File name parsing for ATRNet-STAR, which otherwise uses ordinary class directories."""

import re
from typing import Any

_FILE_NAME_PATTERN = re.compile(r"(X|KU)_([HV]{2})_(\d+)_(\d+(?:\.\d+)?)_\d+\.\w+", re.IGNORECASE)


def parse_file_name(name: str) -> dict[str, Any]:
    """Return the metadata in a name such as `KU_HH_15_0_253993.tif`, or {} for other names."""
    match = _FILE_NAME_PATTERN.fullmatch(name)
    if not match:
        return {}
    band, polarisation, depression, azimuth = match.groups()
    return {
        "band": band.upper(),
        "polarisation": polarisation.upper(),
        "depression": int(depression),
        "azimuth": float(azimuth),
    }
