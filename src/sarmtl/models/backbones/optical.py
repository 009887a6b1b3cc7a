"""Architectures for optical images, taken from torchvision without pretrained weights."""

from itertools import pairwise
from typing import Any, override

from torch import Tensor, nn

from sarmtl.models.backbones.base import Staged
from sarmtl.models.heads import classifiers
from sarmtl.models.layers.adapt import adapt_first_convolution


def _build_torchvision_model(name: str) -> Any:
    from torchvision.models import get_model  # Slow to import, and most runs do not need it.

    return get_model(name)


class _TorchvisionBackbone(Staged):
    """A torchvision feature extractor split into stages. A one-channel input is repeated as RGB."""

    def __init__(
        self,
        layers: nn.Sequential,
        stage_ends: tuple[int, ...],
        channels: tuple[int, ...],
        strides: tuple[int, ...],
        in_channels: int,
    ) -> None:
        """Split `layers` into stages, each of which stops before its index in `stage_ends`."""
        if in_channels > 1:
            adapt_first_convolution(layers, in_channels)
        stages: list[nn.Module] = [layers[start:end] for start, end in pairwise((0, *stage_ends))]
        super().__init__(stages, channels, strides)

    @override
    def forward(self, x: Tensor) -> list[Tensor]:
        if x.shape[1] == 1:
            x = x.expand(-1, 3, -1, -1)
        return super().forward(x)


class _DenseHeadBackbone(_TorchvisionBackbone):
    """A backbone whose recognition head has two hidden layers of 4,096 units.

    Unlike in torchvision, the last feature map is not first resized to its size on ImageNet.
    """

    @override
    def recognition_head(self, classes: int, side: int) -> nn.Module:
        in_features = self.channels[-1] * side**2
        return classifiers.build_dense_head(in_features, (4096, 4096), classes, dropout=0.5)


class AlexNet(_DenseHeadBackbone):
    """AlexNet."""

    def __init__(self, in_channels: int = 1) -> None:
        """Build the backbone for chips with `in_channels` channels."""
        super().__init__(
            _build_torchvision_model("alexnet").features,
            stage_ends=(2, 5, 12, 13),
            channels=(64, 192, 256, 256),
            strides=(4, 8, 16, 32),
            in_channels=in_channels,
        )


class Vgg16(_DenseHeadBackbone):
    """VGG16."""

    def __init__(self, in_channels: int = 1) -> None:
        """Build the backbone for chips with `in_channels` channels."""
        from torchvision.models.vgg import cfgs, make_layers

        # Building the whole model would initialise 120M unused fully connected weights.
        layers = make_layers(cfgs["D"])  # Configuration D is VGG16.
        for layer in layers:
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight, mode="fan_out")
        super().__init__(
            layers,
            stage_ends=(5, 10, 17, 24, 31),
            channels=(64, 128, 256, 512, 512),
            strides=(2, 4, 8, 16, 32),
            in_channels=in_channels,
        )


class ResNet50(_TorchvisionBackbone):
    """ResNet-50."""

    def __init__(self, in_channels: int = 1) -> None:
        """Build the backbone for chips with `in_channels` channels."""
        super().__init__(
            nn.Sequential(*_build_torchvision_model("resnet50").children()),
            stage_ends=(3, 5, 6, 7, 8),
            channels=(64, 256, 512, 1024, 2048),
            strides=(2, 4, 8, 16, 32),
            in_channels=in_channels,
        )


class MobileNet(_TorchvisionBackbone):
    """MobileNetV2, because torchvision does not provide MobileNetV1."""

    def __init__(self, in_channels: int = 1) -> None:
        """Build the backbone for chips with `in_channels` channels."""
        super().__init__(
            _build_torchvision_model("mobilenet_v2").features,
            stage_ends=(2, 4, 7, 14, 19),
            channels=(16, 24, 32, 96, 1280),
            strides=(2, 4, 8, 16, 32),
            in_channels=in_channels,
        )
