"""Access to the magnitudes of chips in any channel format, without changing their phase."""

from collections.abc import Callable

import torch
from torch import Tensor

from sarmtl.settings import ChannelFormat


def extract_magnitudes(chips: Tensor, channel_format: ChannelFormat) -> Tensor:
    """Return the magnitudes (N, bands, H, W) of `chips` (N, C, H, W)."""
    if channel_format == "magnitude":
        return chips
    if channel_format == "magnitude_phase":
        magnitudes, _ = chips.chunk(2, 1)
        return magnitudes
    real, imaginary = chips.chunk(2, 1)
    return (real.square() + imaginary.square()).sqrt()


def apply_to_magnitudes(
    chips: Tensor, channel_format: ChannelFormat, transform: Callable[[Tensor], Tensor]
) -> Tensor:
    """Apply `transform` to the magnitudes (N, bands, H, W) of `chips` (N, C, H, W)."""
    if channel_format == "magnitude":
        return transform(chips)
    if channel_format == "magnitude_phase":
        magnitudes, phases = chips.chunk(2, 1)
        return torch.cat([transform(magnitudes), phases], 1)
    real, imaginary = chips.chunk(2, 1)
    magnitudes = extract_magnitudes(chips, channel_format)
    gain = transform(magnitudes) / magnitudes.clamp_min(1e-30)
    return torch.cat([real * gain, imaginary * gain], 1)
