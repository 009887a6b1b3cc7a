"""Rendering of chips and masks as palette images."""

import numpy as np
from PIL import Image

from sarmtl.io.masks import SHADOW

_GREY_LEVELS = 85  # Per mask label, so that all three labels fit in one 256-colour palette.
_LABEL_COLOURS = np.array([(0, 0, 0), (255, 140, 0), (40, 130, 255)])
_LABEL_OPACITIES = np.array([0, 0.5, 0.45])[:, None, None]
_GREY_RAMP = np.linspace(0, 255, _GREY_LEVELS)[:, None]
# Entry `label * _GREY_LEVELS + level` is that grey level alpha-blended with the label's colour.
_OVERLAY_PALETTE = (
    ((1 - _LABEL_OPACITIES) * _GREY_RAMP + _LABEL_OPACITIES * _LABEL_COLOURS[:, None])
    .astype(np.uint8)
    .tobytes()
)


def draw_overlay(image: np.ndarray, mask: np.ndarray | None = None) -> Image.Image:
    """Render the square root of an image, with the target in orange and the shadow in blue.

    Args:
        image: Magnitudes (H, W). Zero pixels, which include invalid ones, do not affect the
            contrast.
        mask: Labels (H, W), or None for no overlay. Unlabelled pixels are not tinted.
    """
    intensities = np.sqrt(image, dtype=np.float32)
    nonzero_count = max(int(np.count_nonzero(intensities)), 1)
    # Clip at 3.5 times the mean, so that a few bright scatterers do not darken the image.
    white_level = min(float(intensities.max()), 3.5 * float(intensities.sum()) / nonzero_count)
    if white_level == 0:
        white_level = 1
    max_level = _GREY_LEVELS - 1
    indices = np.minimum(intensities * (max_level / white_level), max_level).astype(np.uint8)
    if mask is not None:
        indices += np.where(mask <= SHADOW, mask, 0) * np.uint8(_GREY_LEVELS)
    overlay = Image.fromarray(indices)
    overlay.putpalette(_OVERLAY_PALETTE)
    return overlay


def draw_mask(mask: np.ndarray) -> Image.Image:
    """Return a palette image whose pixel values are the labels of `mask` (H, W)."""
    image = Image.fromarray(mask)
    image.putpalette(_LABEL_COLOURS.astype(np.uint8).tobytes())
    return image
