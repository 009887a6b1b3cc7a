"""The segmentation task, which labels each pixel as background, target or shadow."""

from types import MappingProxyType
from typing import Any, override

import numpy as np
import torch
from torch import Tensor, nn

from sarmtl.data.chip import Chip
from sarmtl.data.split import Split
from sarmtl.io.masks import SHADOW, TARGET, UNLABELLED
from sarmtl.models import Backbone
from sarmtl.settings import DERIVED_MASKS
from sarmtl.tasks.base import IGNORE, Ratio, Task, View
from sarmtl.tasks.losses import CrossEntropyLoss

LABEL_NAMES = ("background", "target", "shadow")


def _count_pixels(mask: Tensor) -> Tensor:
    """Return the number of True pixels (N,) in a boolean mask (N, H, W)."""
    return mask.flatten(1).view(torch.uint8).sum(1, dtype=torch.int32)


class Segmentation(Task):
    """Predict masks (N, S, S), where 0 is background, 1 is target and 2 is shadow."""

    units = MappingProxyType({"pixel_accuracy": "%"})
    onnx_name = "mask_probabilities"

    def __init__(self, labels: int = 3) -> None:
        """Initialise the task.

        Args:
            labels: Number of labels: 3, or 2 to treat shadow as background.
        """
        self.labels = labels

    @classmethod
    @override
    def arguments_for(cls, split: Split, **arguments: Any) -> dict[str, Any]:
        masks = split.chips.masks
        has_shadows = masks is not None and any((masks[row] == SHADOW).any() for row in split.train)
        return {"labels": 3 if has_shadows else 2} | arguments

    @override
    def head(self, backbone: Backbone, side: int) -> nn.Module:
        return backbone.segmentation_head(self.labels)

    @override
    def target(self, chip: Chip) -> None:
        """Return None. Masks are decoded together with their chips, and `targets` returns them."""

    @override
    def targets(self, split: Split) -> np.ndarray:
        shape = split.chips.images[:, 0].shape
        masks = split.chips.masks
        if masks is None:
            return np.broadcast_to(np.int8(IGNORE), shape)
        lookup_table = np.zeros(256, np.int8)
        lookup_table[: self.labels] = range(self.labels)
        lookup_table[UNLABELLED] = IGNORE
        # Unlike NumPy's indexing, `translate` does not first cast each index to 64 bits.
        labels = bytearray(np.ascontiguousarray(masks).data).translate(lookup_table.tobytes())
        return np.frombuffer(labels, np.int8).reshape(shape)

    @override
    def is_ground_truth(self, split: Split) -> bool:
        return split.mask_source not in (None, DERIVED_MASKS)

    @override
    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        return CrossEntropyLoss().forward(output, target)

    @override
    def uses_view(self, view: View) -> bool:
        return not view.moved

    @override
    def undo_view(self, output: Tensor, view: View) -> Tensor:
        return output.flip(3) if view.mirrored else output

    @override
    def predict(self, output: Tensor) -> Tensor:
        # On a CPU, these comparisons are five times as fast as `max` or `argmax` over the labels.
        highest, *other_logits = output.unbind(1)
        labels = torch.zeros_like(highest, dtype=torch.uint8)
        for label, logits in enumerate(other_logits, 1):
            labels = torch.maximum(labels, (logits > highest).byte() * label)
            highest = torch.maximum(highest, logits)
        return labels

    @override
    def export(self, output: Tensor) -> Tensor:
        return output.softmax(1)

    @override
    def metrics(self, prediction: Tensor, target: Tensor) -> dict[str, Ratio]:
        true_labels = target.to(torch.int8)
        predicted_labels = prediction.to(torch.int8)
        is_labelled = true_labels != IGNORE
        is_correct = true_labels == predicted_labels
        ratios = {}
        foreground_labels = (TARGET, SHADOW)[: self.labels - 1]  # 2 labels exclude SHADOW.
        for label in foreground_labels:
            has_label = true_labels == label
            intersection = _count_pixels(has_label & is_correct)
            union = _count_pixels(has_label | (is_labelled & (predicted_labels == label)))
            ratios[f"iou_{LABEL_NAMES[label]}"] = (intersection, union)
        ratios["pixel_accuracy"] = (_count_pixels(is_correct), _count_pixels(is_labelled))
        return ratios

    @override
    def for_scoring(self, prediction: np.ndarray, target: np.ndarray) -> np.ndarray:
        """Relabel predicted shadow as background if no ground-truth mask contains shadow."""
        if target.max() == SHADOW:
            return prediction
        without_shadow = prediction.copy()
        without_shadow[prediction == SHADOW] = 0
        return without_shadow
