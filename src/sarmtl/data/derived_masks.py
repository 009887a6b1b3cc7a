"""Masks derived from the image alone. They are training targets, never ground truth."""

import numpy as np
from skimage.filters import gaussian
from skimage.measure import label

from sarmtl.io.masks import SHADOW, TARGET


def _select_max_weight_component(region: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the connected component of `region` with the largest sum of `weights`."""
    components = label(region)
    total_weights = np.bincount(components[region], weights[region], minlength=1)
    return np.asarray(region & (components == total_weights.argmax()))


def derive_mask(image: np.ndarray) -> np.ndarray:
    """Segment the bright region near the centre as the target, and the dark one as the shadow.

    Args:
        image: Magnitudes of shape (H, W).

    Returns:
        A uint8 mask of shape (H, W).
    """
    smoothed = gaussian(np.sqrt(image, dtype=np.float32), 2.0, preserve_range=True, truncate=2.5)
    dark_level, clutter_level = np.percentile(smoothed[::2, ::2], (1, 50))
    rows, columns = np.ogrid[: image.shape[0], : image.shape[1]]
    squared_distance = (rows - image.shape[0] / 2) ** 2 + (columns - image.shape[1] / 2) ** 2
    # A centred Gaussian with a variance of 600 pixels², so a standard deviation of about 24.
    centre_weights = np.exp(-squared_distance.astype(np.float32) / 1200)
    peak_level = np.percentile(smoothed[centre_weights > 0.5], 97)
    # Each threshold is a fixed fraction of the distance from the clutter level to the extreme.
    shadow_threshold = clutter_level - 0.5 * (clutter_level - dark_level)
    target_threshold = clutter_level + 0.3 * (peak_level - clutter_level)
    mask = np.zeros(image.shape, np.uint8)
    mask[_select_max_weight_component(smoothed < shadow_threshold, centre_weights)] = SHADOW
    mask[_select_max_weight_component(smoothed > target_threshold, centre_weights)] = TARGET
    return mask
