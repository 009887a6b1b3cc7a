"""mixup (Zhang et al. 2018): train on convex combinations of chips.

python -m sarmtl.train method=mixup
"""

from typing import override

import torch
from torch import Tensor, nn

from sarmtl.methods import Batches, Method


class Mixup(Method):
    """Mix each chip with the next one in its batch, and mix every task's loss in that ratio."""

    def __init__(self, alpha: float = 0.2) -> None:
        """Draw the mixing ratio from Beta(`alpha`, `alpha`)."""
        super().__init__()
        self.distribution = torch.distributions.Beta(alpha, alpha)

    @override
    def compute_losses(self, network: nn.Module, batches: Batches) -> dict[str, Tensor]:
        (batch,) = batches["labelled"]
        partners = {key: tensor.roll(1, 0) for key, tensor in batch.items()}
        ratio = float(self.distribution.sample())
        ratio = max(ratio, 1 - ratio)  # The training metrics then refer to the dominant chip.
        images = ratio * batch["image"] + (1 - ratio) * partners["image"]
        outputs = network(images, steep=batch.get("steep"))
        losses = self.compute_task_losses(outputs, batch)
        partner_losses = self.compute_task_losses(outputs, partners)
        return {name: ratio * losses[name] + (1 - ratio) * partner_losses[name] for name in losses}
