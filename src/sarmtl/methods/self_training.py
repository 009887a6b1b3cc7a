"""Self-training on unlabelled chips, with pseudo-labels from graph label propagation."""

import math
from typing import override

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sarmtl.data.channels import compute_magnitudes
from sarmtl.data.cropping import crop_centre
from sarmtl.inference.batching import choose_batch_size
from sarmtl.inference.runner import fold_batch_norm
from sarmtl.methods.label_propagation import (
    build_affinity_matrix,
    compute_pixel_descriptors,
    propagate_labels,
)
from sarmtl.models.network import Network
from sarmtl.settings import SelfTrainingSettings
from sarmtl.training.method import Method
from sarmtl.training.streams import TrainingChips

# The pseudo-labelled fraction of the pool ramps up over this fraction of the rounds.
_RAMP_UP_FRACTION = 0.8
# Propagated scores are multiplied by the softmax probabilities raised to this power.
_PROBABILITY_EXPONENT = 0.3
# Seed weight of a pseudo-label from the previous round. A true label has a weight of 1.
_PSEUDO_LABEL_SEED_WEIGHT = 0.1
# Propagation reaches a chip if one of its scores exceeds this fraction of a uniform score.
_MIN_RELATIVE_SCORE = 0.01


def select_pseudo_labels(
    propagated_scores: np.ndarray, probabilities: np.ndarray, fraction: float
) -> np.ndarray:
    """Assign pseudo-labels to the chips with the highest score margin in each class.

    Label propagation gives every class the same total mass, which would fill a rare class with
    chips of common classes. Each class therefore has a prior, which weights its scores and caps its
    number of pseudo-labels. The prior is the square root of the network's predicted class count,
    because the count itself would favour the classes that are learnt first. A chip that propagation
    does not reach is never selected.

    Args:
        propagated_scores: Result of `propagate_labels` for the unlabelled chips, (N, classes).
        probabilities: Softmax probabilities of the network, (N, classes).
        fraction: Fraction of each class's chips to select.

    Returns:
        The class index of each selected chip and -1 for every other chip, (N,).
    """
    chip_count, class_count = probabilities.shape
    class_weights = np.sqrt(np.bincount(probabilities.argmax(1), minlength=class_count) + 1)
    class_weights /= class_weights.mean()
    scores = propagated_scores * probabilities**_PROBABILITY_EXPONENT * class_weights
    sorted_scores = np.sort(scores, 1)
    margins = sorted_scores[:, -1] - sorted_scores[:, -2]
    predicted_classes = scores.argmax(1)
    is_reached = propagated_scores.max(1) > _MIN_RELATIVE_SCORE / chip_count

    pseudo_labels = np.full(chip_count, -1)
    for class_index, weight in enumerate(class_weights):
        candidates = np.flatnonzero((predicted_classes == class_index) & is_reached)
        max_count = min(len(candidates), weight * chip_count / class_count)
        selected_count = math.ceil(fraction * max_count)
        ranked_candidates = candidates[np.argsort(-margins[candidates], kind="stable")]
        pseudo_labels[ranked_candidates[:selected_count]] = class_index
    return pseudo_labels


def _compute_features_and_logits(network: Network, windows: np.ndarray) -> tuple[Tensor, Tensor]:
    """Return the centred unit-norm features and the logits of the centre crops of `windows`.

    Both are averaged with the mirrored view if the network is trained with mirroring.
    """
    device = next(network.parameters()).device
    network = fold_batch_norm(network)
    crops = torch.from_numpy(crop_centre(windows, network.spec.crop))
    feature_batches = []
    logit_batches = []
    for batch in crops.split(choose_batch_size(network.spec.crop, device)):
        scaled = network.scale_input(batch.to(device).float())
        views = [scaled, scaled.flip(3)] if network.spec.mirror else [scaled]
        view_features, view_logits = zip(
            *map(network.compute_features_and_logits, views), strict=True
        )
        feature_batches.append(torch.stack(view_features).float().mean(0))
        logit_batches.append(torch.stack(view_logits).float().mean(0))
    features = torch.cat(feature_batches)
    return functional.normalize(features - features.mean(0)), torch.cat(logit_batches)


class SelfTraining(Method):
    """Supervised training that periodically adds pseudo-labelled chips to the labelled stream."""

    def __init__(self, settings: SelfTrainingSettings) -> None:
        """Store the `settings` of the graph and of the pseudo-labelling rounds."""
        super().__init__()
        self.settings = settings
        self._pixel_descriptors: Tensor | None = None

    def _combine_descriptors(
        self, network: Network, chips: TrainingChips, features: Tensor
    ) -> Tensor:
        """Concatenate `features` and the pixel descriptors into weighted unit vectors."""
        pixel_weight = self.settings.pixels
        if not pixel_weight:
            return features
        if self._pixel_descriptors is None:
            magnitudes = compute_magnitudes(chips.windows, network.spec.channels.channels)
            self._pixel_descriptors = compute_pixel_descriptors(torch.from_numpy(magnitudes))
        weighted_pixels = self._pixel_descriptors.to(features.device) * math.sqrt(pixel_weight)
        return torch.cat([features * math.sqrt(1 - pixel_weight), weighted_pixels], 1)

    @override
    def compute_pseudo_labels(self, network: Network, chips: TrainingChips) -> np.ndarray:
        # The rounds are spread evenly over the ends of all epochs except the last.
        last_epoch = self.epoch_count - 1
        round_count = min(self.settings.rounds, last_epoch)
        previous_round = math.ceil(self.epoch * round_count / last_epoch)
        current_round = math.ceil((self.epoch + 1) * round_count / last_epoch)
        if self.epoch == last_epoch or current_round == previous_round:
            return chips.pseudo_labels

        features, logits = _compute_features_and_logits(network, chips.windows)
        with torch.autocast(features.device.type, enabled=False):
            descriptors = self._combine_descriptors(network, chips, features)
            affinity = build_affinity_matrix(descriptors, self.settings.neighbours)
        labelled_count = len(chips.labels)
        probabilities = logits[labelled_count:].softmax(1).numpy(force=True)
        seeds = np.zeros(logits.shape)
        seeds[np.arange(labelled_count), chips.labels] = 1
        pool_indices = np.flatnonzero(chips.pseudo_labels >= 0)
        pool_seeds = seeds[labelled_count:]
        pool_seeds[pool_indices, chips.pseudo_labels[pool_indices]] = _PSEUDO_LABEL_SEED_WEIGHT

        propagated_scores = propagate_labels(affinity, seeds)[labelled_count:]
        progress = min(current_round / (round_count * _RAMP_UP_FRACTION), 1)
        return select_pseudo_labels(
            propagated_scores, probabilities, progress * self.settings.share
        )
