"""Supervised contrastive learning (Khosla et al. 2020), as an auxiliary loss."""

from types import MappingProxyType
from typing import override

import torch
from torch import Tensor, nn
from torch.nn import functional

from sarmtl.methods import Batches, Method, Stream, run_on_batches

TEMPERATURE = 0.1


class SupervisedContrastive(Method):
    """Pull together the projected embeddings of all views that share a class."""

    streams = MappingProxyType({"labelled": Stream(("strong", "strong"))})
    loss_weights = MappingProxyType({"contrastive": 0.3})

    @override
    def setup(self, network: nn.Module, embedding_size: int) -> None:
        self.projection = nn.Linear(embedding_size, 64)

    @override
    def compute_losses(self, network: nn.Module, batches: Batches) -> dict[str, Tensor]:
        views = batches["labelled"]
        outputs = run_on_batches(network, *views)
        embeddings = torch.cat([view_outputs["embedding"] for view_outputs in outputs])
        labels = torch.cat([view["recognition"] for view in views])
        projected = functional.normalize(self.projection(embeddings).float())
        is_self = torch.eye(len(labels), dtype=torch.bool, device=labels.device)
        logits = (projected @ projected.T).float().masked_fill(is_self, -torch.inf) / TEMPERATURE
        is_positive = (labels[:, None] == labels) & ~is_self
        log_probabilities = logits.log_softmax(1).where(is_positive, 0)
        contrastive = -(log_probabilities.sum(1) / is_positive.sum(1)).mean()
        return self.compute_task_losses(outputs[0], views[0]) | {"contrastive": contrastive}
