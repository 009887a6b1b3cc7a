"""LeNet-5: LeCun et al., Proceedings of the IEEE 86(11), 1998, with ReLU and max pooling."""

from collections.abc import Sequence
from itertools import pairwise
from typing import override

from torch import nn

from sarmtl.models.backbones.base import Staged
from sarmtl.models.heads import classifiers


class LeNet(Staged):
    """Two 5×5 convolutions, followed by fully connected layers in the recognition head."""

    def __init__(
        self,
        in_channels: int = 1,
        widths: tuple[int, int] = (6, 16),
        dense: Sequence[int] = (120, 84),
    ) -> None:
        """Build the backbone. The defaults are the layer sizes of the original LeNet-5.

        Args:
            in_channels: Number of input channels.
            widths: Output channel count of each convolution.
            dense: Width of each hidden fully connected layer.
        """
        stages: list[nn.Module] = [
            nn.Sequential(nn.Conv2d(in_width, out_width, 5), nn.MaxPool2d(2), nn.ReLU())
            for in_width, out_width in pairwise((in_channels, *widths))
        ]
        super().__init__(stages, channels=tuple(widths), strides=(2, 4))
        self.hidden_widths = tuple(dense)

    @override
    def recognition_head(self, classes: int, side: int) -> nn.Module:
        in_features = self.channels[-1] * side**2
        return classifiers.build_dense_head(in_features, self.hidden_widths, classes)
