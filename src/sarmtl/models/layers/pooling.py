"""Workarounds for slow or incorrect pooling layers in torch."""

from functools import reduce
from typing import override

import torch
from torch import Tensor, nn
from torch.nn import functional


class MaxPool(nn.MaxPool2d):
    """`nn.MaxPool2d` with stride 2 and a faster CPU implementation when no gradient is needed.

    That implementation stores no indices. On a CPU, writing them costs more than the maximum does.
    """

    def __init__(self, kernel_size: int = 2) -> None:
        """Initialise the layer with a square window of `kernel_size`."""
        super().__init__(kernel_size, stride=2)
        self._window_size = kernel_size

    @override
    def forward(self, input: Tensor) -> Tensor:
        if input.requires_grad or input.device.type != "cpu" or torch.compiler.is_compiling():
            return functional.max_pool2d(input, self._window_size, 2)
        pooled = input
        for axis in (2, 3):
            pooled = reduce(torch.maximum, pooled.unfold(axis, self._window_size, 2).unbind(-1))
        return pooled


def _make_input_contiguous(module: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0].contiguous()


def make_average_pool_inputs_contiguous(network: nn.Module) -> None:
    """Make the input of every `nn.AvgPool2d` contiguous. Call it before training on a GPU.

    With channels-last inputs, the gradients of these layers are silently incorrect on MPS, and on
    CUDA with padding before torch 2.14.
    """
    for layer in network.modules():
        if isinstance(layer, nn.AvgPool2d):
            layer.register_forward_pre_hook(_make_input_contiguous)
