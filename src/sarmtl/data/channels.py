"""Convert between complex bands and a chip's channels.

A chip with B bands has B channels in the `magnitude` format. In the two complex formats it has 2B:
first all magnitudes or real parts, then all phases (0 to 2π) or imaginary parts.
"""

import numpy as np

from sarmtl.settings import ChannelFormat


def arrange_channels(
    magnitudes: np.ndarray, phases: np.ndarray | None, channel_format: ChannelFormat
) -> np.ndarray:
    """Combine `magnitudes` and `phases` (..., B, H, W) into channels (..., C, H, W)."""
    if phases is None or channel_format == "magnitude":
        return magnitudes
    if channel_format == "real_imaginary":
        components = [magnitudes * np.cos(phases), magnitudes * np.sin(phases)]
    else:
        components = [magnitudes, phases % (2 * np.pi)]
    return np.concatenate(components, -3, dtype=np.float32)


def convert_to_complex(chips: np.ndarray, channel_format: ChannelFormat) -> np.ndarray:
    """Convert `chips` (..., C, H, W) to complex bands, or to float32 if they have no phase."""
    if channel_format == "magnitude":
        return chips.astype(np.float32)
    first_half, second_half = np.split(chips, 2, -3)
    if channel_format == "magnitude_phase":
        return np.asarray(first_half * np.exp(1j * second_half))
    return np.asarray(first_half + 1j * second_half)


def convert_from_complex(bands: np.ndarray, channel_format: ChannelFormat) -> np.ndarray:
    """Convert `bands` to channels. This is the inverse of `convert_to_complex`."""
    if channel_format == "magnitude":
        return bands
    return arrange_channels(np.abs(bands), np.angle(bands), channel_format)


def compute_magnitudes(chips: np.ndarray, channel_format: ChannelFormat) -> np.ndarray:
    """Return the magnitude of each band of `chips` (..., C, H, W), of shape (..., B, H, W)."""
    if channel_format == "magnitude":
        return chips
    first_half, second_half = np.split(chips, 2, -3)
    if channel_format == "magnitude_phase":
        return first_half
    return np.asarray(np.hypot(first_half, second_half))


def compute_mean_magnitude(chips: np.ndarray, channel_format: ChannelFormat) -> np.ndarray:
    """Reduce `chips` (..., C, H, W) to the mean magnitude over bands, of shape (..., H, W)."""
    bands = compute_magnitudes(chips, channel_format)
    return bands[..., 0, :, :] if bands.shape[-3] == 1 else bands.mean(-3, dtype=np.float32)
