"""Detect a common colour map in an RGB image and recover the underlying grey levels."""

from functools import cache

import numpy as np

_COLOUR_MAP_NAMES = (
    "jet",
    "viridis",
    "turbo",
    "hot",
    "inferno",
    "magma",
    "plasma",
    "cividis",
    "rainbow",
    "nipy_spectral",
    "gnuplot",
    "coolwarm",
)
# Projects RGB to luminance and two chroma channels. The chroma channels are weighted by 1/4,
# because JPEG compression blurs them.
_RGB_TO_LUMA_CHROMA = np.array([[0.299, 0.587, 0.114], [-0.04, -0.08, 0.12], [0.12, -0.1, -0.02]]).T
# Maximum mean distance to a colour map in that space. JPEG shifts colours by up to about 5.
_MAX_COLOUR_DISTANCE = 8
# Minimum mean of max(R, G, B) - min(R, G, B), on a scale of 0 to 255.
_MIN_SATURATION = 30
# Maximum number of pixels that are compared with each colour map.
_MAX_SAMPLE_PIXELS = 256


@cache
def _load_colour_map(name: str) -> np.ndarray:
    """Return the 8-bit RGB lookup table (256, 3) of a matplotlib colour map."""
    from matplotlib import colormaps  # Imported lazily because the import is slow.

    return colormaps[name](np.arange(256), bytes=True)[:, :3]


def invert_colour_map(colours: np.ndarray) -> tuple[str, np.ndarray] | None:
    """Identify the colour map of an image and convert the image back to grey levels.

    Args:
        colours: 8-bit RGB image of shape (3, H, W).

    Returns:
        The name of the colour map and the 8-bit levels of shape (1, H, W), or None if no
        supported colour map matches.
    """
    from scipy.spatial import KDTree  # Imported lazily because the import is slow.

    pixels = colours.reshape(3, -1).T
    if np.ptp(pixels, axis=1).mean() < _MIN_SATURATION:
        return None  # Every colour map has a near-grey entry, so a grey image could match any.

    trees = {
        name: KDTree(_load_colour_map(name) @ _RGB_TO_LUMA_CHROMA) for name in _COLOUR_MAP_NAMES
    }
    stride = len(pixels) // _MAX_SAMPLE_PIXELS + 1
    sample = pixels[::stride] @ _RGB_TO_LUMA_CHROMA
    distance, best_name = min((tree.query(sample)[0].mean(), name) for name, tree in trees.items())
    if distance > _MAX_COLOUR_DISTANCE:
        return None

    # Pack each colour into a 24-bit integer, and look up each distinct colour only once.
    packed_colours = pixels @ [65536, 256, 1]
    _, unique_indices, inverse = np.unique(packed_colours, return_index=True, return_inverse=True)
    _, unique_levels = trees[best_name].query(pixels[unique_indices] @ _RGB_TO_LUMA_CHROMA)
    levels = unique_levels.astype(np.uint8)[inverse]
    return best_name, levels.reshape(1, *colours.shape[1:])
