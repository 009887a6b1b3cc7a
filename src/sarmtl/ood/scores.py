"""The out-of-distribution scores that the literature uses as baselines."""

from types import MappingProxyType

import torch
from torch import Tensor

from sarmtl.ood.detector import OodDetector
from sarmtl.ood.statuses import ENERGY, MAHALANOBIS, MAX_SOFTMAX

OOD_SCORE_SIGNS = MappingProxyType({MAX_SOFTMAX: 1, ENERGY: -1, MAHALANOBIS: -1})
"""For each score, 1 if chips of known classes have higher values, and -1 if they have lower."""


def compute_ood_scores(
    features: Tensor, logits: Tensor, detector: OodDetector | None
) -> dict[str, Tensor]:
    """Return each score (N,), by name.

    The scores are the maximum softmax probability (Hendrycks and Gimpel 2017), the energy (Liu et
    al. 2020), and the Mahalanobis distance to the nearest class mean (Lee et al. 2018).

    Args:
        features: The classifier's penultimate features (N, F).
        logits: Uncalibrated class logits (N, classes).
        detector: The model's detector. Without its class means, the distance is omitted.
    """
    scores = {MAX_SOFTMAX: logits.softmax(1).amax(1), ENERGY: -logits.logsumexp(1)}
    if detector and detector.feature_whitening is not None and detector.class_means is not None:
        whitened = features @ detector.feature_whitening
        scores[MAHALANOBIS] = torch.cdist(whitened, detector.class_means).amin(1)
    return scores
