"""Accumulation of an epoch's losses and metrics without host synchronisation."""

from collections.abc import Mapping

import torch
from lightning import LightningModule
from torch import Tensor


class MetricAccumulator:
    """Running sums of the numerator and denominator of each metric, stored on the device."""

    def __init__(self) -> None:
        """Initialise an empty accumulator. The first update determines the metric names."""
        self._names: list[str] = []
        self._sums: Tensor | None = None  # Shape (metrics, 2).

    def update(self, ratios: Mapping[str, tuple[Tensor, Tensor]]) -> None:
        """Add a batch's per-chip numerators (N,) and denominators (N,), by metric name."""
        terms = torch.stack([term for ratio in ratios.values() for term in ratio])
        batch_sums = terms.sum(1).view(-1, 2)
        if self._sums is None:
            self._names = list(ratios)
            self._sums = torch.zeros_like(batch_sums)
        self._sums += batch_sums  # A CUDA graph requires the update to be in place.

    @torch.inference_mode()  # Validation creates its sums in inference mode.
    def compute_and_reset(self, module: LightningModule) -> dict[str, float]:
        """Return each metric over all devices, and reset the sums.

        Metrics with a denominator of 0 are omitted.
        """
        if self._sums is None:
            return {}
        totals = module.trainer.strategy.reduce(self._sums, reduce_op="sum").tolist()
        self._sums.zero_()
        return {
            name: numerator / denominator
            for name, (numerator, denominator) in zip(self._names, totals, strict=True)
            if denominator
        }
