"""Conversion of table cells to chip metadata."""

import math
import re
from contextlib import suppress
from typing import Any

_MAX_ANGLES = {"depression": 90, "azimuth": 360}  # degrees
_NUMBER_PATTERN = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?")


def _parse_angle(column: str, cell: str) -> int | float:
    """Parse an angle in degrees, allowing a unit, a decimal comma and a Unicode minus sign."""
    text = re.sub(r"\s*(°|deg\w*)$", "", cell).replace(",", ".").replace("\u2212", "-")
    max_angle = _MAX_ANGLES[column]
    with suppress(ValueError):
        angle = float(text)
        if abs(angle) <= max_angle:
            return int(angle) if column == "depression" and angle.is_integer() else angle
    raise ValueError(
        f"the {column} {cell} is not an angle between -{max_angle} and {max_angle} degrees"
    )


def parse_cell(column: str, cell: str) -> Any:
    """Return `cell` as a number if it is a finite decimal literal, otherwise as a string.

    Serials and values with leading zeros, such as `010`, remain strings.

    Raises:
        ValueError: If `column` is `depression` or `azimuth` and `cell` is not a valid angle.
    """
    if column in _MAX_ANGLES:
        return _parse_angle(column, cell)
    if column == "serial" or not _NUMBER_PATTERN.fullmatch(cell):
        return cell
    if cell.lstrip("-").isdigit():
        return int(cell)
    return float(cell) if math.isfinite(float(cell)) else cell
