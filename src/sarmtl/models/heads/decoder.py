"""The segmentation decoder of Wang et al. 2020, generalised to any backbone."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional


def _pad_or_crop_centred(feature_map: Tensor, size: int) -> Tensor:
    """Pad or crop a map symmetrically to `size`, to compensate for unpadded convolutions."""
    padding = size - feature_map.shape[-1]
    if not padding:
        return feature_map
    before = padding // 2
    after = padding - before
    return functional.pad(feature_map, (before, after, before, after))


def _compute_map_size(image_size: int, stride: int) -> int:
    """Return `image_size` / `stride` rounded up, in integer arithmetic."""
    return (image_size + stride - 1) // stride


class SegmentationDecoder(nn.Module):
    """A decoder with a transposed convolution, a skip connection and a 3×3 convolution per scale.

    As in the paper, it has no activation functions. The last skip connection is the scaled chip.
    """

    def __init__(
        self,
        channels: Sequence[int],
        strides: Sequence[int],
        label_count: int,
        in_channels: int = 1,
    ) -> None:
        """Build the decoder.

        Args:
            channels: Channel count of each feature map of the backbone.
            strides: Stride of each feature map of the backbone.
            label_count: Number of output channels.
            in_channels: Number of channels of the chips.
        """
        super().__init__()
        self.strides = tuple(strides)
        self.ups = nn.ModuleList()
        self.convs = nn.ModuleList()
        skip_widths = (*reversed(channels[:-1]), in_channels)
        skip_strides = (*reversed(strides[:-1]), 1)
        previous_width = channels[-1]
        previous_stride = strides[-1]
        for skip_width, stride in zip(skip_widths, skip_strides, strict=True):
            # Larger maps get fewer channels, so that every scale has about the same cost.
            width = min(4 * stride, 32) if stride > 1 else label_count
            scale = previous_stride // stride
            self.ups.append(nn.ConvTranspose2d(previous_width, width, scale, stride=scale))
            self.convs.append(nn.Conv2d(width + skip_width, width, 3, padding=1))
            previous_width = width
            previous_stride = stride

    def forward(self, image: Tensor, maps: list[Tensor]) -> Tensor:
        """Return mask logits (N, labels, S, S) for `image` (N, C, S, S) and its feature maps."""
        image_size = image.shape[-1]
        features = _pad_or_crop_centred(maps[-1], _compute_map_size(image_size, self.strides[-1]))
        skips = (*reversed(maps[:-1]), image)
        skip_strides = (*reversed(self.strides[:-1]), 1)
        for upsample, conv, skip, stride in zip(
            self.ups, self.convs, skips, skip_strides, strict=True
        ):
            map_size = _compute_map_size(image_size, stride)
            features = upsample(features)[..., :map_size, :map_size]
            skip = _pad_or_crop_centred(skip, map_size).to(features.dtype)
            is_channels_last = features.stride(1) == 1
            if is_channels_last and skip.shape[1] == 1:
                # The memory format of a one-channel tensor is ambiguous. Without explicit
                # channels-last strides, the concatenation would not be channels-last.
                skip = skip.flatten().view(-1, map_size, map_size, 1).permute(0, 3, 1, 2)
            features = conv(torch.cat([features, skip], 1))
        return features
