"""Image corruptions for the robustness audit.

Every function takes real or complex images of shape (N, bands, S, S).
"""

import numpy as np
from scipy.ndimage import gaussian_filter

from sarmtl.data.derived_masks import derive_mask

CORRUPTION_WINDOW_SIZE = 128  # Edge length of the windows from which clutter is extracted.
_STRIP_WIDTH = 32  # Columns at each edge of a window that contain no MSTAR vehicle or shadow.
_MAX_OCCLUSION_OFFSET = 8  # Pixels from the image centre, along each axis.


def extract_clutter(windows: np.ndarray) -> np.ndarray:
    """Remove the targets by mirroring each window's left and right edge strips over its centre.

    The replaced columns are the same in every chip, so their outline cannot leak the label.
    """
    fill_width = windows.shape[-1] // 2 - _STRIP_WIDTH
    no_padding = (0, 0), (0, 0), (0, 0)
    left_half = np.pad(windows[..., :_STRIP_WIDTH], (*no_padding, (0, fill_width)), "symmetric")
    right_half = np.pad(windows[..., -_STRIP_WIDTH:], (*no_padding, (fill_width, 0)), "symmetric")
    return np.concatenate([left_half, right_half], -1)


def _compute_mean_level(images: np.ndarray) -> np.ndarray:
    return np.asarray(np.abs(images).mean((2, 3), keepdims=True))


def swap_clutter(windows: np.ndarray, donors: np.ndarray) -> np.ndarray:
    """Replace the clutter around each target and shadow with a donor's, at the same mean level.

    The preserved region is derived from the image, because a mask rendered from a CAD model would
    leak the label through its outline.

    Args:
        windows: Images whose targets and shadows are preserved.
        donors: Images of the same shape, which supply the clutter.
    """
    original_clutter = extract_clutter(windows)
    donor_clutter = extract_clutter(donors)
    original_level = _compute_mean_level(original_clutter)
    donor_clutter *= original_level / (_compute_mean_level(donor_clutter) + 1e-30)
    foreground = np.stack([derive_mask(np.abs(window).mean(0)) > 0 for window in windows])
    # Blurring and thresholding dilates the foreground by about 3 pixels.
    dilated_foreground = gaussian_filter(foreground.astype(np.float32), (0, 2, 2)) > 0.06
    return np.where(dilated_foreground[:, None], windows, donor_clutter)


def add_speckle(images: np.ndarray, variance: float, generator: np.random.Generator) -> np.ndarray:
    """Multiply the intensity by gamma noise of mean 1. A `variance` of 1 is single-look speckle."""
    noise = generator.standard_gamma(1 / variance, images.shape, np.float32) * variance
    return np.asarray(images * np.sqrt(noise))


def replace_random_pixels(
    images: np.ndarray, percent: float, generator: np.random.Generator
) -> np.ndarray:
    """Replace `percent` of the pixels with uniform noise between 0 and the band's maximum."""
    max_magnitudes = np.abs(images).max((2, 3), keepdims=True)
    noise = generator.random(images.shape, np.float32) * max_magnitudes
    is_replaced = generator.random(images.shape, np.float32) < percent / 100
    return np.where(is_replaced, noise, images)


def shift_randomly(
    images: np.ndarray, distance: float, generator: np.random.Generator
) -> np.ndarray:
    """Shift each image circularly by `distance` pixels in a random direction."""
    angles = generator.uniform(0, 2 * np.pi, len(images))
    shifts = np.rint(distance * np.stack([np.sin(angles), np.cos(angles)], 1)).astype(int)
    return np.stack(
        [np.roll(image, shift, (1, 2)) for image, shift in zip(images, shifts, strict=True)]
    )


def occlude_target(
    images: np.ndarray, square_size: float, generator: np.random.Generator
) -> np.ndarray:
    """Cover a square of `square_size` pixels near the centre with the image's own clutter."""
    image_size = images.shape[-1]
    offsets = generator.uniform(-_MAX_OCCLUSION_OFFSET, _MAX_OCCLUSION_OFFSET, (2, len(images), 1))
    centres = image_size / 2 + offsets
    row_mask, column_mask = np.abs(np.arange(image_size) - centres) < square_size / 2
    is_occluded = row_mask[:, None, :, None] & column_mask[:, None, None, :]
    return np.where(is_occluded, extract_clutter(images), images)
