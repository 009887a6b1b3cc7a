"""The module that turns a network's features and a chip's pixels into a status."""

from typing import override

import torch
from torch import Tensor, nn

from sarmtl.ood import image_statistics
from sarmtl.ood.detector import OodDetector, project_embeddings
from sarmtl.ood.statuses import NO_TARGET, STATUSES

# A chip with a lower `presence` probability is `no_target`.
_PRESENCE_THRESHOLD = 0.5
# `min_extent` applies only to targets whose contrast exceeds `min_contrast` by this factor.
_HIGH_CONTRAST_FACTOR = 1.5


def _create_scalar_buffer(value: float) -> Tensor:
    return nn.Buffer(torch.tensor(float(value)))


class StatusHead(nn.Module):
    """The parameters of an `OodDetector` that prediction needs, as buffers of the same names."""

    def __init__(self, detector: OodDetector) -> None:
        """Create the buffers from the fields of `detector`."""
        super().__init__()
        self.mean = nn.Buffer(detector.mean.clone())
        self.projection = nn.Buffer(detector.projection.clone())
        self.bank = nn.Buffer(detector.bank.clone())
        self.templates = nn.Buffer(detector.templates.clone())
        self.min_familiarity = _create_scalar_buffer(detector.min_familiarity)
        self.min_contrast = _create_scalar_buffer(detector.min_contrast)
        self.min_extent = _create_scalar_buffer(detector.min_extent)
        self.min_orientation_margin = _create_scalar_buffer(detector.min_orientation_margin)
        self.temperature = _create_scalar_buffer(detector.temperature)

    @override
    def forward(
        self, magnitudes: Tensor, embeddings: Tensor, presence: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return each crop's index into `STATUSES` (N,), and its familiarity (N,).

        The familiarity is the cosine similarity to the nearest training embedding.

        Args:
            magnitudes: Crops of shape (N, 1, S, S).
            embeddings: Result of `concatenate_features`, (N, E).
            presence: Probability that each crop contains a target, (N,). None unless the network
                was trained with measured clutter.
        """
        projected = project_embeddings(embeddings, self.mean, self.projection)
        familiarity = (projected @ self.bank.T).amax(1)
        cells = image_statistics.average_cells(magnitudes)
        contrast = image_statistics.measure_target_contrast(cells)
        if presence is None:
            is_empty = contrast <= self.min_contrast
        else:
            # The presence head also detects targets among trees that are nearly as bright, so the
            # contrast threshold is halved.
            is_empty = (presence < _PRESENCE_THRESHOLD) | (contrast <= self.min_contrast / 2)
        has_low_familiarity = familiarity < self.min_familiarity
        orientation_margin = image_statistics.compute_orientation_margin(cells, self.templates)
        is_misoriented = orientation_margin < self.min_orientation_margin
        has_high_contrast = contrast > _HIGH_CONTRAST_FACTOR * self.min_contrast
        is_small = image_statistics.measure_target_extent(cells) < self.min_extent
        is_unfamiliar = has_low_familiarity | is_misoriented | (has_high_contrast & is_small)
        # The indices of `OK` and `UNFAMILIAR` are 0 and 1.
        return torch.where(is_empty, STATUSES.index(NO_TARGET), is_unfamiliar.long()), familiarity
