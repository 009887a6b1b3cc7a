"""A custom task that predicts whether a vehicle is tracked or wheeled.

SARMTL_PLUGINS=examples/tracked_task.py python -m sarmtl.train +loss.tracked=0.5
"""

from torch import Tensor
from torch.nn import functional

from sarmtl.datasets import Chip
from sarmtl.tasks import TASKS, Task

TRACKED = {"2S1", "BMP2", "D7", "T62", "T72", "ZSU23-4"}
WHEELED = {"BRDM2", "BTR60", "BTR70", "ZIL131"}


class Tracked(Task):
    """Binary classification of tracked (1) against wheeled (0) vehicles."""

    outputs = 1

    def target(self, chip: Chip) -> float | None:
        """Return the label of `chip`, or None for a class in neither set."""
        return float(chip.label in TRACKED) if chip.label in TRACKED | WHEELED else None

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        """Return the binary cross-entropy of each chip."""
        return functional.binary_cross_entropy_with_logits(output[:, 0], target, reduction="none")

    def predict(self, output: Tensor) -> Tensor:
        """Return the probability that each vehicle is tracked."""
        return output[:, 0].sigmoid()

    def metrics(self, prediction: Tensor, target: Tensor) -> dict[str, Tensor]:
        """Return whether each prediction is correct."""
        return {"accuracy": prediction.round() == target}


TASKS["tracked"] = Tracked
