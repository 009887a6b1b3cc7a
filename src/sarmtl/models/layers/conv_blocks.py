"""Convolution blocks shared by backbones and heads."""

from torch import nn

from sarmtl.models.layers.pooling import MaxPool


def build_conv3x3(in_channels: int, out_channels: int, dilation: int = 1) -> nn.Conv2d:
    """Build a 3×3 convolution without bias, padded to preserve the spatial size."""
    return nn.Conv2d(in_channels, out_channels, 3, padding=dilation, dilation=dilation, bias=False)


def build_conv_block(conv: nn.Conv2d, *, pool: bool = False) -> nn.Sequential:
    """Build a block of `conv`, optional 2×2 max pooling, batch norm and ReLU.

    Pooling precedes batch norm and ReLU, so that they process a quarter of the values.
    """
    pooling = [MaxPool()] if pool else []
    return nn.Sequential(conv, *pooling, nn.BatchNorm2d(conv.out_channels), nn.ReLU(inplace=True))
