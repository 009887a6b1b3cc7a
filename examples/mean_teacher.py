"""Mean teacher (Tarvainen and Valpola 2017): consistency with an average of past weights."""

import copy
from types import MappingProxyType
from typing import override

from torch import Tensor, nn

from sarmtl.methods import Batches, Method, Stream, run_on_batches


class MeanTeacher(Method):
    """Train the strong view of unlabelled chips to match a teacher's output for the weak view."""

    streams = MappingProxyType({"labelled": Stream(), "unlabelled": Stream(("weak", "strong"))})
    loss_weights = MappingProxyType({"consistency": 3.0})
    decay = 0.99

    @override
    def setup(self, network: nn.Module, embedding_size: int) -> None:
        self.teacher = copy.deepcopy(network).requires_grad_(requires_grad=False)

    @override
    def compute_losses(self, network: nn.Module, batches: Batches) -> dict[str, Tensor]:
        (labelled,) = batches["labelled"]
        weak, strong = batches["unlabelled"]
        outputs, student = run_on_batches(network, labelled, strong)
        # The teacher uses batch statistics, because averaged ones do not fit averaged weights.
        targets = self.teacher(weak["image"])["recognition"].softmax(1)
        distances = (student["recognition"].softmax(1) - targets).square().sum(1)
        consistency = self.progress * distances.mean()
        return self.compute_task_losses(outputs, labelled) | {"consistency": consistency}

    @override
    def on_optimizer_step(self, network: nn.Module) -> None:
        for average, weight in zip(self.teacher.parameters(), network.parameters(), strict=True):
            average.lerp_(weight, 1 - self.decay)
