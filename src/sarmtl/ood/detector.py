"""The fitted parameters of out-of-distribution detection, as a checkpoint stores them."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional

from sarmtl.ood.image_profile import ImageProfile

# Checkpoint keys of the `OodDetector` fields that are stored under a different name.
_STORED_KEYS = {
    "min_familiarity": "least_familiarity",
    "min_contrast": "least_contrast",
    "min_extent": "least_extent",
    "min_presence": "least_presence",
    "min_orientation_margin": "least_lead",
}


def project_embeddings(embeddings: Tensor, mean: Tensor, projection: Tensor) -> Tensor:
    """Project `embeddings` to unit vectors (N, D). See `OodDetector` for the other arguments."""
    return functional.normalize((embeddings[:, : len(mean)].float() - mean) @ projection)


@dataclass(frozen=True)
class OodDetector:
    """Out-of-distribution detector and calibration parameters, fitted without any test chip.

    Attributes:
        mean: Mean training embedding, (F,). In a format-2 checkpoint, it covers only the leading
            dimensions, which are the classifier's features; the other dimensions are ignored.
        projection: Matrix (F, D) that whitens the within-class variation of the embeddings.
        bank: Projected training embeddings, as unit vectors (N, D).
        templates: Result of `image_statistics.fit_orientation_templates`.
        min_familiarity: A chip with a lower familiarity is `unfamiliar`.
        min_contrast: A chip with a lower target contrast is `no_target`.
        min_extent: A high-contrast target that covers fewer 4×4-pixel cells is `unfamiliar`.
        min_presence: In a scene, an unfamiliar peak with a lower `presence` counts as clutter.
        min_orientation_margin: A chip is `unfamiliar` unless its score for the training
            orientation exceeds that for every other orientation by this margin.
        spread: Median speckle spread of the training chips.
        offset: Median offset of the target echoes from the crop centre, in rows and columns.
        temperature: Divisor of the class logits that calibrates the confidence.
        profile: Physical statistics of the training chips, used to adjust other images.
        feature_whitening: Matrix (F, D) that whitens the within-class covariance of the
            classifier's features, for the Mahalanobis distance. It is None for format 2.
        class_means: Mean whitened features of each class (classes, D). It is None for format 2.
        replay_features: The classifier's features (N, F) of augmented training chips, from which
            fine-tuning retains classes with few or no new chips. It is None for format 2.
        replay_labels: The class index of each row of `replay_features`.
    """

    mean: Tensor
    projection: Tensor
    bank: Tensor
    templates: Tensor
    min_familiarity: float = -1  # The lowest possible value, which disables the check.
    min_contrast: float = 0
    min_extent: float = 0
    min_presence: float = 0
    min_orientation_margin: float = -2  # The lowest possible value, which disables the check.
    spread: float = 0
    offset: tuple[float, float] = (0, 0)
    temperature: float = 1
    profile: ImageProfile | None = None
    feature_whitening: Tensor | None = None
    class_means: Tensor | None = None
    replay_features: Tensor | None = None
    replay_labels: Tensor | None = None

    def _convert_to_float32(self) -> Self:
        """Return a copy with all tensors on the CPU in float32."""
        tensors: dict[str, Any] = {
            name: value.cpu().float()
            for name, value in vars(self).items()
            if torch.is_tensor(value)
        }
        return replace(self, **tensors)

    def as_plain_data(self) -> dict[str, Any]:
        """Serialise the detector to CPU tensors and built-in types for a checkpoint."""
        profile = self.profile.model_dump() if self.profile else None
        values = vars(self._convert_to_float32()) | {
            "bank": self.bank.cpu().half(),
            "profile": profile,
        }
        return {_STORED_KEYS.get(name, name): value for name, value in values.items()}

    @classmethod
    def from_plain_data(cls, stored: Mapping[str, Any]) -> Self:
        """Create a detector from the result of `as_plain_data`."""
        values = {
            field.name: stored[_STORED_KEYS.get(field.name, field.name)] for field in fields(cls)
        }
        if values["profile"]:
            values["profile"] = ImageProfile.model_validate(values["profile"])
        return cls(**values)._convert_to_float32()

    def project_embeddings(self, embeddings: Tensor) -> Tensor:
        """Project a network's `embeddings` to unit vectors (N, D) in the space of `bank`."""
        return project_embeddings(embeddings, self.mean, self.projection)
