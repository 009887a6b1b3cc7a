"""Two augmentations: one modifies the images, and one warps the images and all their targets.

SARMTL_PLUGINS=examples/augmentations.py python -m sarmtl.train \
    +augment.extra.speckle._target_=augmentations.Speckle +augment.extra.speckle.spread=0.2 \
    +augment.extra.turn._target_=augmentations.QuarterTurn
"""

import math

import torch
from torch import Generator

from sarmtl.transforms import Batch, Warp


class Speckle:
    """Multiplicative log-normal noise."""

    def __init__(self, spread: float = 0.1) -> None:
        """Set `spread`, the standard deviation of the logarithm of the noise."""
        self.spread = spread

    def __call__(self, batch: Batch, generator: Generator) -> Batch:
        """Return `batch` with noisy images."""
        noise = torch.randn(batch["image"].shape, generator=generator, device=generator.device)
        return batch | {"image": batch["image"] * (noise * self.spread).exp()}


class QuarterTurn:
    """Rotation by a random multiple of 90°."""

    def __call__(self, batch: Batch, generator: Generator) -> Warp:
        """Return a `Warp`, which the framework applies to the images and the targets."""
        batch_size, _, crop_size, _ = batch["image"].shape
        turn_counts = torch.randint(4, (batch_size,), generator=generator, device=generator.device)
        return Warp(source=crop_size, crop=crop_size, angle=turn_counts * math.pi / 2)
