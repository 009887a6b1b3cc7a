"""Adaptation of a network's first convolution to another number of input channels."""

from torch import Tensor, nn


def adapt_kernel(kernel: Tensor, in_channels: int) -> Tensor:
    """Return a kernel for `in_channels` channels with the same response to greyscale images."""
    if kernel.shape[1] == in_channels:
        return kernel
    return kernel.sum(1, keepdim=True).expand(-1, in_channels, -1, -1) / in_channels


def adapt_first_convolution(module: nn.Module, in_channels: int) -> None:
    """Modify the first `nn.Conv2d` in `module` to accept `in_channels` channels.

    Raises:
        ValueError: If `module` has no convolution, or its first convolution is grouped.
    """
    conv = next((layer for layer in module.modules() if isinstance(layer, nn.Conv2d)), None)
    if conv is None or conv.groups > 1:
        raise ValueError(
            f"the backbone needs an argument in_channels to accept {in_channels} channels"
        )
    conv.weight = nn.Parameter(adapt_kernel(conv.weight.detach(), in_channels).contiguous())
    conv.in_channels = in_channels
