"""The base classes of backbones."""

from torch import Tensor, nn

from sarmtl.errors import UserError
from sarmtl.models.heads import classifiers
from sarmtl.models.heads.decoder import SegmentationDecoder
from sarmtl.models.layers.adapt import adapt_kernel


class Backbone(nn.Module):
    """Base class of backbones, which map scaled chips (N, C, S, S) to a list of feature maps.

    The maps are ordered from fine to coarse. Register the class, or a factory function, in
    `BACKBONES`. It is called with the `model` settings. If it has a parameter `in_channels`, that
    receives C. Otherwise the backbone's first convolution is adapted to C channels. A required
    parameter `crop_size` receives S, unless a setting gives its value. The framework applies the
    settings `pretrained` and `weights` before training, unless they are parameters too.

    Attributes:
        channels: Channel count of each feature map.
        strides: Stride of each feature map. Each must divide the next. A map that is smaller than
            S / stride because of unpadded convolutions must still be centred on the chip.
        in_channels: Number of input channels, C. The framework sets it.
    """

    channels: tuple[int, ...]
    strides: tuple[int, ...]
    in_channels = 1

    def recognition_head(self, classes: int, side: int) -> nn.Module:
        """Build the default layers that map the last feature map to a vector (N, classes).

        Args:
            classes: Length of the output vector. Tasks other than recognition use this head too.
            side: Edge length of the last feature map.
        """
        return classifiers.build_average_pool_head(self.channels[-1], classes)

    def segmentation_head(self, labels: int) -> nn.Module:
        """Build the default head that maps the chips and feature maps to logits (N, labels, S, S).

        Args:
            labels: Number of output channels.
        """
        return SegmentationDecoder(self.channels, self.strides, labels, self.in_channels)

    def load_pretrained_weights(self) -> None:
        """Load the published weights, for `model.pretrained=true`."""
        raise UserError(
            f"{type(self).__name__} has no pretrained weights. Set model.weights=FILE instead."
        )

    def adapt_weights(self, name: str, source: Tensor, expected: Tensor) -> Tensor:
        """Return the tensor `source` of `model.weights`, converted to the shape of `expected`.

        By default, only the input channels of the first convolution are adapted. Any other tensor
        is returned unchanged, which is an error.

        Args:
            name: The tensor's key in the backbone's state dict.
            source: The tensor in the file.
            expected: The backbone's tensor.
        """
        kernel_names = (key for key, tensor in self.state_dict().items() if tensor.ndim == 4)
        if source.ndim == 4 and name == next(kernel_names, None):
            return adapt_kernel(source, expected.shape[1])
        return source


class Staged(Backbone):
    """A backbone made of sequential stages, each of which outputs one feature map."""

    def __init__(
        self, stages: list[nn.Module], channels: tuple[int, ...], strides: tuple[int, ...]
    ) -> None:
        """Initialise the backbone.

        Args:
            stages: Modules, each applied to the output of the previous one.
            channels: Channel count of each stage's output.
            strides: Stride of each stage's output, relative to the input chip.
        """
        super().__init__()
        self.stages = nn.ModuleList(stages)
        self.channels = channels
        self.strides = strides

    def forward(self, x: Tensor) -> list[Tensor]:
        """Return the output of each stage for scaled chips `x` (N, C, S, S)."""
        feature_maps = []
        for stage in self.stages:
            x = stage(x)
            feature_maps.append(x)
        return feature_maps
