"""The presence task, which detects whether a crop contains a target. `data.clutter` enables it."""

from types import MappingProxyType
from typing import override

from torch import Tensor, nn
from torch.nn import functional

from sarmtl.data.chip import Chip
from sarmtl.models import Backbone
from sarmtl.models.heads import LastFeatureHead
from sarmtl.models.layers.conv_blocks import build_conv3x3, build_conv_block
from sarmtl.tasks.base import Task

PRESENCE = "presence"
_HEAD_WIDTH = 32


class Presence(Task):
    """Predict the probability (N,) of a target. Chips are positive and clutter patches negative."""

    units = MappingProxyType({"accuracy": "%"})

    @override
    def head(self, backbone: Backbone, side: int) -> nn.Module:
        layers = nn.Sequential(
            build_conv_block(build_conv3x3(backbone.channels[-1], _HEAD_WIDTH, dilation=2)),
            nn.MaxPool2d(side),
            nn.Flatten(),
            nn.Linear(_HEAD_WIDTH, 2),
        )
        return LastFeatureHead(layers)

    @override
    def target(self, chip: Chip) -> int:
        return 1

    @override
    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        return functional.cross_entropy(output, target, reduction="none", label_smoothing=0.02)

    @override
    def predict(self, output: Tensor) -> Tensor:
        return output.float().softmax(1)[:, 1]

    @override
    def metrics(self, prediction: Tensor, target: Tensor) -> dict[str, Tensor]:
        return {"accuracy": (prediction >= 0.5) == target}
