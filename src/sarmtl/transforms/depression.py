"""Geometric correction for the depression angle.

In the slant plane, a length along ground range is scaled by the cosine of the depression angle. A
chip can therefore be stretched in range to approximate its appearance at another depression.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from sarmtl.data.chip import Chip
from sarmtl.settings import Augment

DepressionRange = tuple[float, float]
"""A minimum and a maximum depression angle, in degrees."""

# Layover lengthens a vehicle at steeper depressions, which cancels its foreshortening up to about
# this factor. For a network trained at 17°, chips up to 30° are therefore not stretched.
_LAYOVER_FACTOR = 1.11
_DEPRESSION_MARGIN = 5  # Degrees. A chip further above the training range counts as steep.
# Largest angle, in degrees, that `augment.steep` covers. Its accuracy was measured up to 45°.
_MAX_STEEP_DEPRESSION = 50
_MAX_STRETCH = 3.0
_STEEP_OFFSET = 1.0  # In standard deviations of a scaled chip.


def get_depressions(chips: Iterable[Chip]) -> list[float]:
    """Return the depression angle of each chip in degrees, or NaN where it is unknown."""
    angles = (chip.metadata.get("depression") for chip in chips)
    return [math.nan if angle is None else float(angle) for angle in angles]


def compute_depression_range(
    labelled: Iterable[Chip], unlabelled: Iterable[Chip]
) -> DepressionRange | None:
    """Return the range of the absolute depression angles of the training chips.

    The result is None if any labelled chip's angle is unknown. Unlabelled chips with an unknown
    angle are ignored.
    """
    angles = get_depressions(labelled)
    if any(map(math.isnan, angles)):
        return None
    angles += [angle for angle in get_depressions(unlabelled) if not math.isnan(angle)]
    return min(map(abs, angles)), max(map(abs, angles))


def compute_range_stretch(depressions: Tensor, training_range: DepressionRange) -> Tensor:
    """Compute the stretch factors (N,) that match chips to the nearest training depression.

    Args:
        depressions: Angles (N,) in degrees. NaN gives a factor of 1.
        training_range: Range of the depression angles of the training chips.
    """
    angles = depressions.abs()
    nearest_angles = angles.clamp(*training_range)
    factor = (nearest_angles * (math.pi / 180)).cos() / (angles * (math.pi / 180)).cos()
    # Remove the part that layover cancels: any factor within these limits becomes 1.
    factor = factor / factor.clamp(1 / _LAYOVER_FACTOR, _LAYOVER_FACTOR)
    return torch.where(angles.isnan(), 1, factor.clamp(1 / _MAX_STRETCH, _MAX_STRETCH))


def is_steep(depressions: Tensor, training_range: DepressionRange) -> Tensor:
    """Return whether each angle (N,) is more than 5° above `training_range`. NaN gives False."""
    return depressions.abs() > training_range[1] + _DEPRESSION_MARGIN


def compute_covered_range(
    training_range: DepressionRange, augmentation: Augment
) -> DepressionRange:
    """Return the range of depression angles that training with `augmentation` covers."""
    min_trained, max_trained = training_range
    max_covered = max_trained + _DEPRESSION_MARGIN
    if augmentation.steepen:
        # Find the depression that foreshortens targets as much as this augmentation does.
        cosine = math.cos(math.radians(max_trained)) * (1 - augmentation.steepen)
        max_covered = max(max_covered, math.degrees(math.acos(cosine)))
    if augmentation.steep:
        max_covered = max(max_covered, _MAX_STEEP_DEPRESSION)
    return min_trained - _DEPRESSION_MARGIN, max_covered


def is_outside_covered_range(depressions: Tensor, covered_range: DepressionRange | None) -> Tensor:
    """Return whether each angle (N,) is outside `covered_range`. NaN gives False."""
    minimum, maximum = covered_range or (0, 90)
    return (depressions.abs() < minimum) | (depressions.abs() > maximum)


def add_steep_offset(scaled_chips: Tensor, steep: Tensor | None) -> Tensor:
    """Add a constant offset to the chips flagged in `steep` (N,), as a signal to any backbone."""
    if steep is None:
        return scaled_chips
    return scaled_chips + _STEEP_OFFSET * steep[:, None, None, None]


def stretch_range(
    images: Tensor, factor: Tensor, *, interpolate: bool = True, reflect: bool = True
) -> Tensor:
    """Stretch each image along the range axis about its centre row, keeping its shape.

    Args:
        images: Chips or output maps (N, C, H, W).
        factor: Stretch factor of each image (N,).
        interpolate: Whether to interpolate linearly instead of taking the nearest row. It must be
            False for channels that hold phase.
        reflect: Whether rows outside the image are reflected. Otherwise the edge row is repeated.
    """
    last_row = images.shape[2] - 1
    centred_rows = torch.arange(last_row + 1, device=images.device) - last_row / 2
    source_rows = centred_rows[:, None] / factor[:, None, None, None] + last_row / 2
    if reflect:
        source_rows = last_row - (last_row - source_rows.abs()).abs()  # Reflect at both edges.
    source_rows = source_rows.clamp(0, last_row)

    def gather_rows(rows: Tensor) -> Tensor:
        return images.gather(2, rows.long().expand(images.shape))

    if not interpolate:
        return gather_rows(source_rows.round())
    above = gather_rows(source_rows.floor())
    below = gather_rows(source_rows.ceil())
    return above + (below - above) * (source_rows - source_rows.floor())
