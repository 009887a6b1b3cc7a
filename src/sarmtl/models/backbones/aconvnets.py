"""A-ConvNets: Chen et al., IEEE Transactions on Geoscience and Remote Sensing 54(8), 2016."""

from typing import override

from torch import nn

from sarmtl.models.backbones.base import Staged
from sarmtl.models.heads import classifiers


class AConvNets(Staged):
    """Five unpadded convolutions, of which the last two form the recognition head."""

    def __init__(self, in_channels: int = 1) -> None:
        """Build the backbone for chips with `in_channels` channels."""
        layer_sizes = (in_channels, 16, 5), (16, 32, 5), (32, 64, 6)
        stages: list[nn.Module] = [
            nn.Sequential(nn.Conv2d(in_width, out_width, kernel_size), nn.MaxPool2d(2), nn.ReLU())
            for in_width, out_width, kernel_size in layer_sizes
        ]
        super().__init__(stages, channels=(16, 32, 64), strides=(2, 4, 8))

    @override
    def recognition_head(self, classes: int, side: int) -> nn.Module:
        return classifiers.build_aconvnets_head(self.channels[-1], side, classes)
