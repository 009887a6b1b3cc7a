"""Data classes for user-specified corrections and for the adjustment applied to one chip."""

from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field

from sarmtl.data.cropping import apply_affine_map
from sarmtl.data.spacing import MAX_SCALE
from sarmtl.settings import Section

# Maps each orientation to (is_transposed, row_sign, column_sign).
_AXES_BY_ORIENTATION = {
    "unchanged": (False, 1, 1),
    "mirrored": (False, 1, -1),
    "upside_down": (False, -1, 1),
    "rotated_180": (False, -1, -1),
    "transposed": (True, 1, 1),
    "rotated_anticlockwise": (True, 1, -1),
    "rotated_clockwise": (True, -1, 1),
    "anti_transposed": (True, -1, -1),
}
ESTIMATE = "estimate"

_ScaleFactor = Annotated[float, Field(ge=1 / MAX_SCALE, le=MAX_SCALE)]


class UserCorrections(Section):
    """User-specified differences between the inputs and the training chips; see `Model.predict`."""

    scale: _ScaleFactor | Literal["estimate"] | None = None
    orientation: Literal[*_AXES_BY_ORIENTATION] | None = None  # type: ignore[valid-type]


@dataclass(frozen=True)
class Adjustment:
    """The preprocessing steps that map an image to the network's input crop.

    Attributes:
        colour_map: Name of the colour map that was inverted during decoding, or an empty string.
        intensity_scale: Intensity scale of the pixel values before conversion to magnitudes.
        decibel_range: Decibels between black and the brightest pixel, if the scale is `decibels`.
        scale: Image pixels per crop pixel.
        centre: Offset of the crop's centre from the image's centre, in rows and columns.
        orientation: Orientation of the stored image relative to the training chips.
        is_mirror_unknown: Whether the crop may be a mirror image of the true view.
        measured_scale: Scale estimated from the pixels, whether or not it is applied.
        is_scale_uncertain: Whether the pixels are also consistent with another scale.
    """

    colour_map: str = ""
    intensity_scale: str = "magnitude"
    decibel_range: float = 0
    scale: float = 1
    centre: tuple[int, int] = (0, 0)
    orientation: str = "unchanged"
    is_mirror_unknown: bool = False
    measured_scale: float = 1
    is_scale_uncertain: bool = False

    @property
    def is_geometric(self) -> bool:
        """True if the crop differs from the centre crop in scale, position or orientation."""
        return self.scale != 1 or any(self.centre) or self.orientation != "unchanged"

    def describe_steps(self) -> list[str]:
        """Return a description of each step that changes the image."""
        if self is UNADJUSTED:
            return []
        steps = []
        if self.colour_map:
            steps.append(f"{self.colour_map} colour map inverted")
        if self.intensity_scale != "magnitude":
            steps.append(f"converted from {self.intensity_scale}")
        if self.scale != 1:
            steps.append(f"resized by {1 / self.scale:.2f}")
        if any(self.centre):
            row_offset, column_offset = self.centre
            steps.append(f"centred {row_offset:+} rows and {column_offset:+} columns away")
        if self.orientation != "unchanged":
            steps.append(f"reoriented from {self.orientation}")
        return steps

    def map_offset(self, offset: ArrayLike) -> np.ndarray:
        """Convert a (row, column) offset from crop coordinates to image coordinates."""
        is_transposed, row_sign, column_sign = _AXES_BY_ORIENTATION[self.orientation]
        matrix = np.diag([row_sign, column_sign])
        if is_transposed:
            matrix = matrix[::-1]
        return np.asarray(matrix @ np.asarray(offset) * self.scale)

    def _build_matrix(self, shape: tuple[int, ...], crop_size: int) -> np.ndarray:
        """Return the affine matrix that maps (row, column, 1) from the crop to the image."""
        linear = self.map_offset(np.eye(2))
        centre = (np.array(shape[-2:]) - crop_size) // 2 + crop_size / 2 + self.centre
        translation = centre - linear.sum(1) * crop_size / 2
        return np.vstack([np.column_stack([linear, translation]), (0, 0, 1)])

    def extract_crop(
        self, pixels: np.ndarray, crop_size: int, *, interpolate: bool, fill: int | None = None
    ) -> np.ndarray:
        """Apply the geometric steps to `pixels`, and return a crop (C, crop_size, crop_size).

        Args:
            pixels: Image (C, H, W) whose colour map and intensity scale are already converted.
            crop_size: Edge length of the crop in pixels.
            interpolate: Whether to interpolate. Must be False for phases and labels.
            fill: Value for pixels outside the image. Defaults to the image's median.
        """
        matrix = self._build_matrix(pixels.shape, crop_size)
        smooth = interpolate and self.scale != 1
        return apply_affine_map(pixels, matrix, (crop_size, crop_size), smooth=smooth, fill=fill)

    def restore_mask(self, mask: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """Map a crop's mask to an image of `shape`, with background outside the crop."""
        matrix = np.linalg.inv(self._build_matrix(shape, len(mask)))
        restored = apply_affine_map(mask[None], matrix, shape[-2:], smooth=False, fill=0)[0]
        return np.asarray(restored, np.uint8)


UNADJUSTED = Adjustment()

type Adjustments = dict[int, Adjustment]
"""The adjustments of a batch by row. The rows that are `UNADJUSTED` are omitted."""
