"""This project's own backbone, designed for speed: it has no layer at full resolution."""

from typing import override

from torch import nn

from sarmtl.models.backbones.base import Staged
from sarmtl.models.heads import classifiers
from sarmtl.models.heads.sub_pixel import SubPixelDecoder
from sarmtl.models.layers.conv_blocks import build_conv3x3, build_conv_block


class Compact(Staged):
    """A strided stem and three convolutions.

    The receptive field is small, which generalises better to vehicles with other serial numbers.
    """

    def __init__(self, width: int = 32, in_channels: int = 1, head_dilation: int = 1) -> None:
        """Build the backbone.

        Args:
            width: Channel count of the stem. The later layers have 2, 3 and 4 times as many.
            in_channels: Number of input channels.
            head_dilation: Dilation of the classifier's 4×4 convolution on the stride-8 map. With 2,
                its receptive field covers a whole vehicle and its shadow, which is more robust at
                steep depression angles.
        """
        stem = nn.Conv2d(in_channels, width, 6, stride=2, padding=2, bias=False)
        stages: list[nn.Module] = [
            nn.Sequential(
                build_conv_block(stem),
                build_conv_block(build_conv3x3(width, 2 * width), pool=True),
            ),
            nn.Sequential(
                build_conv_block(build_conv3x3(2 * width, 3 * width), pool=True),
                build_conv_block(build_conv3x3(3 * width, 4 * width)),
            ),
        ]
        super().__init__(stages, channels=(2 * width, 4 * width), strides=(4, 8))
        self.head_dilation = head_dilation

    @override
    def recognition_head(self, classes: int, side: int) -> nn.Module:
        return classifiers.build_max_pool_head(self.channels[-1], side, classes, self.head_dilation)

    @override
    def segmentation_head(self, labels: int) -> nn.Module:
        return SubPixelDecoder(self.channels[0], self.channels[1], labels)
