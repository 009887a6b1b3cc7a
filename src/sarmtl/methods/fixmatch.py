"""FixMatch (Sohn et al. 2020): consistency training with confident pseudo-labels."""

from types import MappingProxyType
from typing import override

from torch import Tensor
from torch.nn import functional

from sarmtl.methods.batching import run_on_batches
from sarmtl.models.network import Network
from sarmtl.task_names import RECOGNITION
from sarmtl.training.cuda_graphs import mark_graph_safe
from sarmtl.training.method import Method
from sarmtl.training.streams import LABELLED, UNLABELLED, Batches, Stream


class FixMatch(Method):
    """Train the strong view of each unlabelled chip on the class predicted for its weak view."""

    streams = MappingProxyType({LABELLED: Stream(), UNLABELLED: Stream(("weak", "strong"))})
    loss_weights = MappingProxyType({"consistency": 1.0})

    def __init__(self, threshold: float = 0.95) -> None:
        """Initialise the method.

        Args:
            threshold: The minimum probability of a pseudo-label, as a fraction of the probability
                to which label smoothing trains the correct class.
        """
        super().__init__()
        if not 0 <= threshold <= 1:
            raise ValueError(f"threshold is {threshold}, but must be from 0 to 1")
        self.threshold = threshold

    @override
    @mark_graph_safe
    def compute_losses(self, network: Network, batches: Batches) -> dict[str, Tensor]:
        (labelled,) = batches[LABELLED]
        outputs, weak, strong = run_on_batches(network, labelled, *batches[UNLABELLED])
        confidences, pseudo_labels = weak[RECOGNITION].detach().float().softmax(1).max(1)
        chip_losses = functional.cross_entropy(strong[RECOGNITION], pseudo_labels, reduction="none")
        class_count = weak[RECOGNITION].shape[1]
        target_probability = 1 - self.label_smoothing * (1 - 1 / class_count)
        consistency = chip_losses.where(
            confidences >= self.threshold * target_probability, 0
        ).mean()
        return self.compute_task_losses(outputs, labelled) | {"consistency": consistency}
