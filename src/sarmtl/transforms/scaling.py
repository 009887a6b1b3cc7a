"""Input normalisation. The result is invariant to the gain of each chip."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from sarmtl.settings import ChannelFormat, Scaling
from sarmtl.transforms.magnitudes import apply_to_magnitudes

_MAX_NEIGHBOUR_RATIO = 2  # A pixel brighter than this multiple of its neighbours is a spike.
_TARGET_PIXEL_FRACTION = 0.04  # About the bright part of a vehicle in an 88×88 crop.
# With `floor`, the output sums the power-law compressed and the clutter-suppressed magnitudes. The
# first term is dropped in this fraction of the training crops.
_COMPRESSED_TERM_DROPOUT = 0.3
_CHIP_DIMS = (1, 2, 3)  # Bands are scaled together to preserve the ratios between polarisations.


def remove_spikes(magnitudes: Tensor) -> Tensor:
    """Clip isolated bright pixels. A real return spreads to neighbours along both axes."""
    padded = functional.pad(magnitudes, (1, 1, 1, 1), mode="reflect")
    range_neighbours = torch.maximum(padded[..., :-2, 1:-1], padded[..., 2:, 1:-1])
    cross_range_neighbours = torch.maximum(padded[..., 1:-1, :-2], padded[..., 1:-1, 2:])
    limit = _MAX_NEIGHBOUR_RATIO * torch.minimum(range_neighbours, cross_range_neighbours)
    return torch.minimum(magnitudes, limit)


def _normalise_power(chips: Tensor) -> Tensor:
    """Scale each chip to a mean square of 1."""
    return chips * (chips.square().mean(_CHIP_DIMS, keepdim=True) + 1e-8).rsqrt()


def standardise_chips(chips: Tensor) -> Tensor:
    """Shift and scale each chip to mean 0 and variance 1."""
    return _normalise_power(chips - chips.mean(_CHIP_DIMS, keepdim=True))


def suppress_clutter(magnitudes: Tensor, floor: float) -> Tensor:
    """Return the log of the magnitudes relative to a threshold, with 0 below the threshold.

    Args:
        magnitudes: Chips (N, bands, H, W).
        floor: The threshold, as a multiple of the 96th percentile of a chip's magnitudes. Only
            target pixels exceed that percentile.
    """
    samples = magnitudes[..., ::2, ::2].flatten(1)
    target_pixel_count = math.ceil(samples.shape[1] * _TARGET_PIXEL_FRACTION)
    target_level = samples.topk(target_pixel_count, sorted=False).values.amin(1)
    threshold = floor * target_level[:, None, None, None] + 1e-6
    return (magnitudes / threshold).clamp(min=1).log()


class InputScaling(nn.Module):
    """The first layer of a network, which compresses and standardises each crop independently."""

    def __init__(self, settings: Scaling, channel_format: ChannelFormat) -> None:
        """Initialise the layer.

        Args:
            settings: Settings of the dynamic range compression.
            channel_format: Meaning of the input channels. Phases are only centred and scaled.
        """
        super().__init__()
        self.settings = settings
        self.channel_format = channel_format

    def _normalise_peak(self, magnitudes: Tensor) -> Tensor:
        if self.settings.despike:
            magnitudes = remove_spikes(magnitudes)
        return magnitudes / magnitudes.amax(_CHIP_DIMS, keepdim=True).clamp_min(1e-30)

    def _scale_magnitudes(self, magnitudes: Tensor) -> Tensor:
        normalised = self._normalise_peak(magnitudes)
        compressed = normalised.pow(self.settings.exponent)
        if self.settings.standardise:
            compressed = standardise_chips(compressed)
        if not self.settings.floor:
            return compressed
        if self.training:
            keep_mask = torch.rand_like(compressed[:, :1, :1, :1]) >= _COMPRESSED_TERM_DROPOUT
            compressed = compressed * keep_mask
        clutter_suppressed = standardise_chips(suppress_clutter(normalised, self.settings.floor))
        return standardise_chips(compressed + clutter_suppressed)

    def _scale_complex_magnitudes(self, magnitudes: Tensor) -> Tensor:
        """Scale without centring, because the magnitudes of complex values cannot be negative."""
        normalised = self._normalise_peak(magnitudes)
        compressed = _normalise_power(normalised.pow(self.settings.exponent))
        if not self.settings.floor:
            return compressed
        clutter_suppressed = _normalise_power(suppress_clutter(normalised, self.settings.floor))
        return _normalise_power(compressed + clutter_suppressed)

    def forward(self, chips: Tensor) -> Tensor:
        """Return the normalised `chips` (N, C, H, W), in the same shape."""
        if self.channel_format == "magnitude":
            return self._scale_magnitudes(chips)
        if self.channel_format == "real_imaginary":
            return apply_to_magnitudes(chips, self.channel_format, self._scale_complex_magnitudes)
        magnitudes, phases = chips.chunk(2, 1)
        # A uniformly distributed phase gets mean 0 and variance 1.
        phases = (phases % math.tau - math.pi) * (math.sqrt(3) / math.pi)
        return torch.cat([self._scale_magnitudes(magnitudes), phases], 1)
