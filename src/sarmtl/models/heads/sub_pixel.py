"""The segmentation decoder of the compact network, which has no layer at full resolution."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from sarmtl.models.layers.conv_blocks import build_conv3x3, build_conv_block


def _pad_to_size(feature_map: Tensor, size: int) -> Tensor:
    """Replicate the last row and column to restore those that pooling drops from odd sizes."""
    padding = size - feature_map.shape[-1]
    if not padding:
        return feature_map
    return functional.pad(feature_map, (0, padding, 0, padding), "replicate")


def _shuffle_pixels(cells: Tensor, factor: int) -> Tensor:
    """Compute `functional.pixel_shuffle`, which is half as fast for few channels-last channels."""
    blocks = torch.unflatten(cells, 1, (-1, factor, factor))
    return blocks.permute(0, 1, 4, 2, 5, 3).contiguous().flatten(4).flatten(2, 3)


class SubPixelDecoder(nn.Module):
    """A pixel-shuffle decoder in which each cell of the stride-4 map predicts 4×4 pixels."""

    def __init__(self, fine_channels: int, coarse_channels: int, label_count: int) -> None:
        """Build the decoder.

        Args:
            fine_channels: Channel count of the stride-4 feature map.
            coarse_channels: Channel count of the stride-8 feature map.
            label_count: Number of output channels.
        """
        super().__init__()
        self.context = build_conv_block(build_conv3x3(coarse_channels, 64, dilation=3))
        self.up = nn.Conv2d(64, 4 * 32, 1)  # A 2×2 pixel shuffle divides the channels by 4.
        self.skip = nn.Conv2d(fine_channels, 32, 1)
        self.pixels = nn.Conv2d(32, 16 * label_count, 3, padding=1)  # Logits of 4×4 pixels.

    def forward(self, image: Tensor, maps: list[Tensor]) -> Tensor:
        """Return mask logits (N, labels, S, S) for `image` (N, C, S, S) and its feature maps."""
        fine_map, coarse_map = maps[:2]
        context = functional.pixel_shuffle(self.up(self.context(coarse_map)), 2)
        features = (self.skip(fine_map) + _pad_to_size(context, fine_map.shape[-1])).relu_()
        logits = _shuffle_pixels(self.pixels(features), 4)
        return _pad_to_size(logits, image.shape[-1])
