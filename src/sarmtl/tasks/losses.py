"""Losses for recognition and segmentation.

Each maps logits (N, K) or (N, K, H, W) and labels (N,) or (N, H, W) to a scalar, and ignores labels
equal to `IGNORE`. Any function or module with the same contract can replace them.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from sarmtl.errors import UserError
from sarmtl.tasks.base import IGNORE


def _average_over_labelled(losses: Tensor, target: Tensor) -> Tensor:
    return losses.sum() / (target != IGNORE).sum().clamp_min(1)


def _check_hard_targets(loss: nn.Module, target: Tensor) -> None:
    if target.is_floating_point():
        raise UserError(
            f"{type(loss).__name__} needs class indices, but received soft targets. Use the "
            "cross-entropy loss."
        )


class CrossEntropyLoss(nn.Module):
    """The mean cross-entropy, which is the default loss of recognition and segmentation."""

    def __init__(self, label_smoothing: float = 0) -> None:
        """Initialise the loss.

        Args:
            label_smoothing: Fraction of each label's probability that is spread over all classes.
        """
        super().__init__()
        self.label_smoothing = label_smoothing

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        """Return the mean loss over the labelled chips or pixels."""
        if logits.ndim == 2:  # The targets are class indices or probabilities.
            return functional.cross_entropy(logits, target, label_smoothing=self.label_smoothing)
        # CUDA has no deterministic kernel for the mean over pixels, so the reduction is separate.
        losses = functional.cross_entropy(
            logits, target, reduction="none", label_smoothing=self.label_smoothing
        )
        return _average_over_labelled(losses, target)


class FocalLoss(nn.Module):
    """Cross-entropy that down-weights well-classified examples (Lin et al. 2017)."""

    def __init__(self, gamma: float = 2) -> None:
        """Initialise the loss.

        Args:
            gamma: Focusing exponent. 0 gives plain cross-entropy.
        """
        super().__init__()
        self.gamma = gamma

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        """Return the mean loss over the labelled chips or pixels."""
        _check_hard_targets(self, target)
        losses = functional.cross_entropy(logits, target, reduction="none")
        # For a gamma below 1, the gradient of the power is undefined at 0.
        error_probabilities = (1 - (-losses).exp()).clamp_min(1e-6)
        return _average_over_labelled(error_probabilities**self.gamma * losses, target)


class DiceLoss(nn.Module):
    """One minus the soft Dice coefficient, pooled over the batch and averaged over the labels."""

    def __init__(self, cross_entropy: float = 0, smooth: float = 1) -> None:
        """Initialise the loss.

        Args:
            cross_entropy: Weight of an additional cross-entropy term.
            smooth: Added to the numerator and the denominator, so that a label that is neither
                present in the batch nor predicted has a coefficient of 1.
        """
        super().__init__()
        self.cross_entropy = cross_entropy
        self.smooth = smooth

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        """Return the scalar loss over the labelled chips or pixels."""
        _check_hard_targets(self, target)
        class_count = logits.shape[1]
        probabilities = logits.float().softmax(1).movedim(1, -1).reshape(-1, class_count)
        labels = target.reshape(-1, 1)
        class_indices = torch.arange(class_count, device=target.device)
        one_hot = labels == class_indices
        is_labelled = labels != IGNORE
        cardinality = (probabilities * is_labelled).sum(0) + one_hot.sum(0)
        intersection = (probabilities * one_hot).sum(0)
        dice = (2 * intersection + self.smooth) / (cardinality + self.smooth)
        loss = 1 - dice.mean()
        if self.cross_entropy:
            loss = loss + self.cross_entropy * CrossEntropyLoss()(logits, target)
        return loss


LOSSES = {"cross_entropy": CrossEntropyLoss, "dice": DiceLoss, "focal": FocalLoss}
