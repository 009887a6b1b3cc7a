"""Encoder and recognition decoder of Wang et al., Remote Sensing 12(23):3863, 2020.

The paper specifies the order of the layers. The widths and kernel sizes are this project's choices.
Dilating the last convolution extends its receptive field over most of a shadow at no extra cost.
"""

from collections.abc import Sequence
from typing import override

from torch import nn

from sarmtl.models.backbones.base import Staged
from sarmtl.models.heads import classifiers
from sarmtl.models.layers.pooling import MaxPool


class MultiTaskEncoder(Staged):
    """Three stages of batch norm, convolution, ReLU and 2×2 max pooling."""

    def __init__(
        self,
        widths: Sequence[int] = (16, 32, 64),
        kernels: Sequence[int] = (5, 3, 3),
        dilations: Sequence[int] = (1, 1, 3),
        head_width: int = 128,
        in_channels: int = 1,
    ) -> None:
        """Build the backbone.

        Args:
            widths: Output channel count of each convolution.
            kernels: Kernel size of each convolution.
            dilations: Dilation of each convolution.
            head_width: Channel count of the hidden layer of the recognition decoder.
            in_channels: Number of input channels.
        """
        in_widths = (in_channels, *widths[:-1])
        layer_settings = zip(in_widths, widths, kernels, dilations, strict=True)
        stages: list[nn.Module] = []
        for index, (in_width, out_width, kernel_size, dilation) in enumerate(layer_settings):
            padding = kernel_size // 2 * dilation
            stage = nn.Sequential(
                # The first batch norm has no parameters, so its output needs no gradient.
                nn.BatchNorm2d(in_width, affine=index > 0),
                nn.Conv2d(in_width, out_width, kernel_size, padding=padding, dilation=dilation),
                # Pooling first gives the same result, and ReLU processes a quarter of the values.
                MaxPool(),
                nn.ReLU(inplace=True),
            )
            stages.append(stage)
        strides = tuple(2 ** (index + 1) for index in range(len(widths)))
        super().__init__(stages, channels=tuple(widths), strides=strides)
        self.head_width = head_width

    @override
    def recognition_head(self, classes: int, side: int) -> nn.Module:
        return classifiers.build_multi_task_head(self.channels[-1], side, classes, self.head_width)
