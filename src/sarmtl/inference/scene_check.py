"""Detect inputs to `predict` that are multi-target scenes and should be passed to `detect`."""

import numpy as np

from sarmtl.ood.target_layout import find_targets

# Minimum edge length of an image that can contain two separate targets, in pixels and in crop
# sizes. The largest MSTAR chip is 193 pixels wide.
_MIN_EDGE_PIXELS = 240
_MIN_EDGE_CROPS = 2.5
# Edge length from which an image counts as a scene regardless of its content, in the same units.
_SCENE_EDGE_PIXELS = 384
_SCENE_EDGE_CROPS = 4.5
# Maximum number of contrast peaks that are tested as targets.
_MAX_PEAKS = 16


def may_be_scene(edge_lengths: np.ndarray, crop_size: int) -> np.ndarray:
    """Return whether each image is large enough to be a scene.

    Args:
        edge_lengths: Longest edge of each image in pixels, at the scale of the training chips.
        crop_size: Edge length of the network input in pixels.
    """
    return edge_lengths >= max(_MIN_EDGE_PIXELS, _MIN_EDGE_CROPS * crop_size)


def count_scene_targets(plane: np.ndarray, crop_size: int) -> int | None:
    """Return the approximate target count of `plane` (H, W), or None if it is a single chip."""
    target_count = len(find_targets(plane, _MAX_PEAKS))
    is_large = max(plane.shape) >= max(_SCENE_EDGE_PIXELS, _SCENE_EDGE_CROPS * crop_size)
    return target_count if target_count > 1 or is_large else None
