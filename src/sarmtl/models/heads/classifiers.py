"""Classifier heads, which map the backbone's last feature map to one vector per chip.

`in_channels` and `map_size` are the channel count and edge length of that feature map, and
`out_features` is the length of the vector.
"""

from collections.abc import Sequence
from itertools import pairwise

from torch import nn

from sarmtl.models.layers.conv_blocks import build_conv_block


def build_average_pool_head(in_channels: int, out_features: int) -> nn.Sequential:
    """Build global average pooling followed by one linear layer."""
    return nn.Sequential(
        nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(in_channels, out_features)
    )


def build_dense_head(
    in_features: int, hidden_widths: Sequence[int], out_features: int, dropout: float = 0
) -> nn.Sequential:
    """Build a multilayer perceptron on the flattened feature map of `in_features` values."""
    head = nn.Sequential(nn.Flatten())
    for in_width, out_width in pairwise((in_features, *hidden_widths)):
        head.extend([nn.Linear(in_width, out_width), nn.ReLU(inplace=True)])
        if dropout:
            head.append(nn.Dropout(dropout))
    return head.append(nn.Linear(hidden_widths[-1], out_features))


def build_max_pool_head(
    in_channels: int, map_size: int, out_features: int, dilation: int = 1
) -> nn.Sequential:
    """Build an unpadded convolution block, global max pooling and one linear layer.

    Max pooling makes the output invariant to the position of the target.
    """
    kernel_size = min(4, (map_size - 1) // dilation + 1)
    width = in_channels * 3 // 2
    return nn.Sequential(
        build_conv_block(nn.Conv2d(in_channels, width, kernel_size, dilation=dilation, bias=False)),
        nn.MaxPool2d(map_size - (kernel_size - 1) * dilation),
        nn.Flatten(),
        nn.Linear(width, out_features),
    )


def build_multi_task_head(
    in_channels: int, map_size: int, out_features: int, width: int
) -> nn.Sequential:
    """Build the recognition decoder of Wang et al.: two convolutions with max pooling between."""
    return nn.Sequential(
        nn.BatchNorm2d(in_channels),
        nn.Conv2d(in_channels, width, 4),
        nn.MaxPool2d(map_size - 3),
        nn.ReLU(inplace=True),
        nn.BatchNorm2d(width),
        nn.Conv2d(width, out_features, 1),
        nn.Flatten(),
    )


def build_aconvnets_head(in_channels: int, map_size: int, out_features: int) -> nn.Sequential:
    """Build the last two layers of A-ConvNets, with smaller kernels for crops below 88×88."""
    kernel_size = min(5, map_size)
    return nn.Sequential(
        nn.Conv2d(in_channels, 128, kernel_size),
        nn.ReLU(),
        nn.Dropout(0.5),
        nn.Conv2d(128, out_features, map_size - kernel_size + 1),
        nn.Flatten(),
    )
