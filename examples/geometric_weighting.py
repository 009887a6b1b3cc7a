"""A weighting that minimises the geometric mean of the losses, which ignores their scales.

SARMTL_PLUGINS=examples/geometric_weighting.py python -m sarmtl.train \
    +weighting._target_=geometric_weighting.GeometricMean
"""

from torch import Tensor

from sarmtl.tasks import Weighting


class GeometricMean(Weighting):
    """The weighted geometric mean of the task losses."""

    def forward(self, losses: Tensor) -> Tensor:
        """Combine the task losses (T,) into the scalar training loss."""
        exponents = self.weights / self.weights.sum()
        return (exponents * losses.clamp_min(1e-8).log()).sum().exp()
