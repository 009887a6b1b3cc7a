"""Random augmentation parameters, one per chip.

Each function returns a tensor (count, 1, 1, 1) on the generator's device, which broadcasts against
a batch of images.
"""

import torch
from torch import Generator, Tensor


def sample_symmetric_uniform(count: int, limit: float, generator: Generator) -> Tensor:
    """Sample uniformly between -`limit` and `limit`."""
    uniform = torch.rand(count, 1, 1, 1, generator=generator, device=generator.device)
    return (uniform * 2 - 1) * limit


def sample_zero_inflated_uniform(count: int, max_value: float, generator: Generator) -> Tensor:
    """Sample 0 with probability 0.5, and otherwise uniformly between 0 and `max_value`."""
    return sample_symmetric_uniform(count, max_value, generator).clamp_(min=0)


def sample_shifts(count: int, max_shift: int, generator: Generator) -> Tensor:
    """Sample whole numbers of pixels uniformly from -`max_shift` to `max_shift`, as floats."""
    # A margin just below 0.5 makes ±max_shift as likely as the other values after rounding.
    return sample_symmetric_uniform(count, max_shift + 0.499, generator).round()
