"""A segmentation loss with separate weights for false negatives and false positives.

SARMTL_PLUGINS=examples/tversky_loss.py python -m sarmtl.train \
    +tasks.segmentation.loss._target_=tversky_loss.Tversky +tasks.segmentation.loss.missed=0.7
"""

import torch
from torch import Tensor, nn

from sarmtl.tasks import IGNORE


class Tversky(nn.Module):
    """One minus the soft Tversky index, averaged over the labels."""

    def __init__(self, missed: float = 0.5) -> None:
        """Weight false negatives by `missed`, and false positives by 1 - `missed`."""
        super().__init__()
        self.missed = missed

    def forward(self, logits: Tensor, masks: Tensor) -> Tensor:
        """Return the scalar loss for `logits` (N, labels, S, S) and `masks` (N, S, S)."""
        is_labelled = (masks != IGNORE)[:, None]
        probabilities = logits.float().softmax(1) * is_labelled
        one_hot = torch.stack([masks == label for label in range(logits.shape[1])], 1)
        true_positives = (probabilities * one_hot).sum((0, 2, 3))
        false_positives = probabilities.sum((0, 2, 3)) - true_positives
        false_negatives = one_hot.sum((0, 2, 3)) - true_positives
        errors = self.missed * false_negatives + (1 - self.missed) * false_positives
        return 1 - ((true_positives + 1) / (true_positives + errors + 1)).mean()
