"""A minimal custom backbone. Add this file to SARMTL_PLUGINS to use it."""

from torch import nn

from sarmtl.models import BACKBONES, Staged


def build_tiny_backbone(width: int) -> Staged:
    """Build three strided convolution stages with `width` channels each."""
    stages: list[nn.Module] = [
        nn.Sequential(
            nn.Conv2d(in_channels, width, kernel_size=4, stride=2, padding=1),
            nn.BatchNorm2d(width),
            nn.ReLU(),
        )
        for in_channels in (1, width, width)
    ]
    return Staged(stages, channels=(width,) * 3, strides=(2, 4, 8))


BACKBONES["tiny"] = build_tiny_backbone
