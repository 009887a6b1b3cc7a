"""TAI-SARNET: Ying et al., Sensors 20(6):1724, 2020.

The structure of the Atrous-Inception module reproduces the paper's parameter counts. Those counts
determine only the sum of the two bottleneck widths, so both have the same width here.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import override

import torch
from torch import Tensor, nn

from sarmtl.errors import UserError
from sarmtl.models.backbones.base import Staged
from sarmtl.models.heads import classifiers
from sarmtl.models.layers.pooling import MaxPool

MERGES: dict[str, Callable[[list[Tensor]], Tensor]] = {
    "concatenate": partial(torch.cat, dim=1),
    "add": partial(reduce, torch.add),
    "multiply": partial(reduce, torch.mul),
    "average": lambda maps: reduce(torch.add, maps) / len(maps),
    # max(a, b) = a + relu(b - a), which has a much cheaper gradient than torch.maximum.
    "minimum": partial(reduce, lambda a, b: a - (a - b).relu_()),
    "maximum": partial(reduce, lambda a, b: a + (b - a).relu_()),
}
"""Functions that merge the branches of an Atrous-Inception module, by `model.merge`."""


class ShiftNorm(nn.BatchNorm2d):
    """Batch norm with a learned bias and a fixed scale of 1, as in Inception-v3."""

    def __init__(self, channel_count: int) -> None:
        """Initialise the layer for `channel_count` channels."""
        super().__init__(channel_count, eps=1e-3)
        del self.weight
        self.register_buffer("weight", torch.ones(channel_count), persistent=False)


class _BlockFactory:
    """Build blocks of convolution, optional batch norm and ReLU with shared settings."""

    def __init__(self, dilation: int, *, batch_norm: bool) -> None:
        self.dilation = dilation
        self.batch_norm = batch_norm

    def _wrap_convolution(self, conv: nn.Conv2d) -> nn.Sequential:
        norm: nn.Module
        if self.batch_norm:
            norm = ShiftNorm(conv.out_channels)
        else:
            norm = nn.Identity()
            nn.init.kaiming_normal_(conv.weight)
        return nn.Sequential(conv, norm, nn.ReLU(inplace=True))

    def build_block(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        stride: int = 1,
        padding: int = 0,
    ) -> nn.Sequential:
        """Build a block without dilation."""
        conv = nn.Conv2d(
            in_channels, out_channels, kernel_size, stride, padding, bias=not self.batch_norm
        )
        return self._wrap_convolution(conv)

    def build_dilated_block(
        self, in_channels: int, out_channels: int, *, padded: bool = True
    ) -> nn.Sequential:
        """Build a block with a dilated 3×3 convolution, which preserves the size if `padded`."""
        conv = nn.Conv2d(
            in_channels,
            out_channels,
            kernel_size=3,
            padding=self.dilation if padded else 0,
            dilation=self.dilation,
            bias=not self.batch_norm,
        )
        return self._wrap_convolution(conv)


class AtrousInception(nn.Module):
    """A dilated entry convolution followed by four parallel branches, whose outputs are merged."""

    def __init__(self, in_channels: int, factory: _BlockFactory, merge: str) -> None:
        """Build the module.

        Args:
            in_channels: Number of input channels.
            factory: Builds the convolution blocks.
            merge: Key in `MERGES`.
        """
        super().__init__()
        self.merge = merge
        self.entry = factory.build_dilated_block(in_channels, 192)
        pooling_branch = factory.build_block(192, 96, 1)
        # Pooling after the 1×1 convolution gives the same result, and processes half the channels.
        pooling_branch.insert(1, nn.AvgPool2d(3, stride=1, padding=1, count_include_pad=False))
        self.branches = nn.ModuleList(
            [
                factory.build_block(192, 96, 1),
                nn.Sequential(factory.build_block(192, 64, 1), factory.build_dilated_block(64, 96)),
                nn.Sequential(
                    factory.build_block(192, 64, 1),
                    factory.build_dilated_block(64, 96),
                    factory.build_dilated_block(96, 96),
                ),
                pooling_branch,
            ]
        )

    def forward(self, x: Tensor) -> Tensor:
        """Return the merged outputs of the branches, with the spatial size of `x`."""
        x = self.entry(x)
        return MERGES[self.merge]([branch(x) for branch in self.branches])


class TaiSarnet(Staged):
    """The stem of Inception-v3, followed by Atrous-Inception modules."""

    def __init__(
        self,
        dilation: int = 4,
        modules: int = 1,
        merge: str = "maximum",
        *,
        batch_norm: bool = True,
        in_channels: int = 1,
    ) -> None:
        """Build the backbone.

        Args:
            dilation: Dilation of every dilated convolution.
            modules: Number of Atrous-Inception modules.
            merge: Key in `MERGES` of the function that merges the branches of each module.
            batch_norm: Whether batch norm follows each convolution.
            in_channels: Number of input channels.

        Raises:
            UserError: If `merge`, `dilation` or `modules` is invalid.
        """
        if merge not in MERGES:
            raise UserError(f"model.merge={merge} is not one of {', '.join(MERGES)}.")
        if dilation < 1 or modules < 0:
            raise UserError(
                "model.dilation must be at least 1, and model.modules at least 0, but they are "
                f"{dilation} and {modules}."
            )
        factory = _BlockFactory(dilation, batch_norm=batch_norm)
        fine_stage = nn.Sequential(
            factory.build_block(in_channels, 32, 3, stride=2),
            factory.build_block(32, 32, 3),
            factory.build_block(32, 64, 3, padding=1),
        )
        coarse_stage = nn.Sequential(MaxPool(3), factory.build_block(64, 80, 1))
        width = 80
        for _ in range(modules):
            coarse_stage.append(AtrousInception(width, factory, merge))
            width = 4 * 96 if merge == "concatenate" else 96
        super().__init__([fine_stage, coarse_stage], channels=(64, width), strides=(2, 4))
        self._block_factory = factory

    @override
    def recognition_head(self, classes: int, side: int) -> nn.Module:
        dilation = self._block_factory.dilation
        if side <= 2 * dilation:
            raise UserError(
                f"model.dilation={dilation} leaves no output from TAI-SARNET's {side}×{side} "
                f"feature map. Use model.dilation={(side - 1) // 2} or less, or a larger data.crop."
            )
        return nn.Sequential(
            self._block_factory.build_dilated_block(self.channels[-1], 256, padded=False),
            *classifiers.build_average_pool_head(256, classes),
        )
