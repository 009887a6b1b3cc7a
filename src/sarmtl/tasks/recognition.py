"""The recognition task, which classifies the target in a chip."""

from types import MappingProxyType
from typing import Any, override

import numpy as np
from torch import Tensor

from sarmtl.data.chip import Chip
from sarmtl.data.split import Split
from sarmtl.tasks.base import IGNORE, Task, View
from sarmtl.tasks.losses import CrossEntropyLoss


class Recognition(Task):
    """Predict class probabilities (N, classes) from logits averaged over all test-time views."""

    units = MappingProxyType({"accuracy": "%"})
    onnx_name = "probabilities"

    def __init__(self, classes: list[str]) -> None:
        """Initialise the task.

        Args:
            classes: Class names, in the order of the logits.
        """
        self.classes = classes
        self.outputs = len(classes)

    @classmethod
    @override
    def arguments_for(cls, split: Split, **arguments: Any) -> dict[str, Any]:
        return arguments | {"classes": split.classes}

    @override
    def target(self, chip: Chip) -> int | None:
        return self.classes.index(chip.label) if chip.label in self.classes else None

    @override
    def targets(self, split: Split) -> np.ndarray:
        # Unlike `target`, `split.labels` also matches alternative spellings of class names.
        return np.where(split.labels < 0, IGNORE, split.labels)

    @override
    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        return CrossEntropyLoss().forward(output, target)

    @override
    def uses_view(self, view: View) -> bool:
        return True

    @override
    def predict(self, output: Tensor) -> Tensor:
        return output.softmax(1)

    @override
    def metrics(self, prediction: Tensor, target: Tensor) -> dict[str, Tensor]:
        return {"accuracy": prediction.argmax(1) == target}
