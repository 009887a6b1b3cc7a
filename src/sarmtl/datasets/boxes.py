"""Bounding boxes in chip tables, where each row's chip is cropped from a larger scene."""

import math
from collections.abc import Mapping
from typing import Any

from sarmtl.io.raster import CroppedRaster, Raster

BOX_COLUMNS = ("xmin", "ymin", "xmax", "ymax")
BOX_COLUMN_ALIASES = {
    alias: column
    for column, aliases in {
        "xmin": ("x_min", "x1", "left"),
        "ymin": ("y_min", "y1", "top"),
        "xmax": ("x_max", "x2", "right"),
        "ymax": ("y_max", "y2", "bottom"),
    }.items()
    for alias in aliases
}

_BOX_FORMAT_HINT = f"specify the box in pixels, in the columns {', '.join(BOX_COLUMNS)}"


def parse_box(row: Mapping[str, Any]) -> dict[str, float]:
    """Return the box coordinates of `row` by column, or {} if it has no box.

    Raises:
        ValueError: If the box is incomplete, empty, normalised or in an ambiguous format.
    """
    columns = [column for column in BOX_COLUMNS if column in row]
    if not columns:
        has_size = {"width", "height"} <= row.keys() or {"w", "h"} <= row.keys()
        has_position = bool({"x", "x_center", "cx"} & row.keys())
        if "bbox" in row or (has_size and has_position):
            raise ValueError(f"has a box in a format with several conventions; {_BOX_FORMAT_HINT}")
        return {}
    if len(columns) < len(BOX_COLUMNS):
        raise ValueError(f"has only {', '.join(columns)} of a box; {_BOX_FORMAT_HINT}")
    try:
        box = {column: float(str(row[column]).replace(",", ".")) for column in BOX_COLUMNS}
    except ValueError as error:
        raise ValueError(
            f"has a box coordinate that is not a number; {_BOX_FORMAT_HINT}"
        ) from error
    width = box["xmax"] - box["xmin"]
    height = box["ymax"] - box["ymin"]
    if not (1 < width < math.inf and 1 < height < math.inf):
        raise ValueError(
            f"has the box {list(box.values())}, which is empty or normalised; {_BOX_FORMAT_HINT}"
        )
    return box


def compute_box_window(box: Mapping[str, float], shape: tuple[int, ...]) -> tuple[range, range]:
    """Return the rows and columns that `box` covers in a scene of `shape` (height, width).

    Raises:
        ValueError: If the box is entirely outside the scene.
    """
    height, width = shape
    rows = range(max(math.floor(box["ymin"]), 0), min(math.ceil(box["ymax"]), height))
    columns = range(max(math.floor(box["xmin"]), 0), min(math.ceil(box["xmax"]), width))
    if not rows or not columns:
        coordinates = [box[column] for column in BOX_COLUMNS]
        raise ValueError(
            f"the box {coordinates} lies outside its {width}×{height} pixel scene (width×height)"
        )
    return rows, columns


def crop_to_box(scene: Raster, box: Mapping[str, float]) -> Raster:
    """Return the region of `scene` that `box` covers."""
    return CroppedRaster(scene, *compute_box_window(box, scene.shape))
