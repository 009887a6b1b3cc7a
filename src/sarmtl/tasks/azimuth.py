"""The azimuth task, which estimates the heading of a vehicle."""

from types import MappingProxyType
from typing import override

import torch
from torch import Tensor
from torch.nn import functional

from sarmtl.data.chip import Chip
from sarmtl.tasks.base import Task, View
from sarmtl.transforms.geometric import Warp

_AVERAGING_RADIUS = 3  # The prediction averages this many bins on each side of the top bin.
_MIN_BIN_COUNT = 4 * _AVERAGING_RADIUS


def compute_angle_difference(first: Tensor, second: Tensor) -> Tensor:
    """Return `first` - `second` in degrees, wrapped to [-180, 180)."""
    return (first - second + 180) % 360 - 180


class Azimuth(Task):
    """Predict the azimuth (N,) in degrees, clockwise from the top of the chip as in MSTAR headers.

    The head classifies into bins. The front and back of a vehicle look alike, so a regression head
    would predict an angle halfway between them.
    """

    units = MappingProxyType({"mean_error": "°", "within_5_degrees": "%"})

    def __init__(self, bins: int = 72, spread: float = 4) -> None:
        """Initialise the task.

        Args:
            bins: Number of bins over 360°.
            spread: Standard deviation of the Gaussian soft label, in degrees.

        Raises:
            ValueError: If `bins` is below 12 or `spread` is not positive.
        """
        if bins < _MIN_BIN_COUNT or spread <= 0:
            raise ValueError(
                f"bins must be {_MIN_BIN_COUNT} or more and spread above 0, but got bins={bins} "
                f"and spread={spread}"
            )
        self.outputs = bins
        self.spread = spread

    def _compute_bin_centres(self, device: torch.device) -> Tensor:
        """Return the centres, offset by half a bin so that mirroring only reverses their order."""
        return (torch.arange(self.outputs, device=device) + 0.5) * (360 / self.outputs)

    @override
    def target(self, chip: Chip) -> float | None:
        azimuth = chip.metadata.get("azimuth")
        return None if azimuth is None else float(azimuth) % 360

    @override
    def warp_target(self, target: Tensor, warp: Warp) -> Tensor:
        return warp.turn_heading(target)

    @override
    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        bin_centres = self._compute_bin_centres(target.device)
        z_scores = compute_angle_difference(bin_centres, target[:, None]) / self.spread
        soft_labels = (-z_scores.square() / 2).softmax(1)
        return functional.cross_entropy(output, soft_labels, reduction="none")

    @override
    def uses_view(self, view: View) -> bool:
        return not view.degrees

    @override
    def undo_view(self, output: Tensor, view: View) -> Tensor:
        return output.flip(1) if view.mirrored else output

    @override
    def predict(self, output: Tensor) -> Tensor:
        bin_width = 360 / self.outputs
        top_centre = (output.argmax(1, keepdim=True) + 0.5) * bin_width
        offsets = compute_angle_difference(self._compute_bin_centres(output.device), top_centre)
        window_mask = offsets.abs() < (_AVERAGING_RADIUS + 0.5) * bin_width
        weights = output.float().softmax(1) * window_mask
        mean_offset = (weights * offsets).sum(1) / weights.sum(1)
        return (top_centre[:, 0] + mean_offset) % 360

    @override
    def metrics(self, prediction: Tensor, target: Tensor) -> dict[str, Tensor]:
        error = compute_angle_difference(prediction, target).abs()
        return {"mean_error": error, "within_5_degrees": error <= 5}
