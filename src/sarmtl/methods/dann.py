"""Domain-adversarial training (Ganin et al. 2016)."""

import math
from types import MappingProxyType
from typing import override

import torch
from torch import Tensor, nn
from torch.nn import functional

from sarmtl.methods.batching import run_on_batches
from sarmtl.models.network import EMBEDDING, Network
from sarmtl.training.cuda_graphs import mark_graph_safe
from sarmtl.training.method import Method
from sarmtl.training.streams import LABELLED, UNLABELLED, Batches, Stream


def reverse_gradient(tensor: Tensor, strength: Tensor | float) -> Tensor:
    """Return `tensor` unchanged, but multiply its gradient by `-strength`."""
    constant = tensor.detach()
    return constant - strength * (tensor - constant)


class Dann(Method):
    """Make the embeddings of labelled and unlabelled chips indistinguishable to a discriminator."""

    streams = MappingProxyType({LABELLED: Stream(), UNLABELLED: Stream()})
    loss_weights = MappingProxyType({"domain": 1.0})

    def __init__(self, width: int = 128, strength: float = 1) -> None:
        """Initialise the method.

        Args:
            width: The number of hidden units of the discriminator.
            strength: The final factor of the reversed gradient, which rises from 0.
        """
        super().__init__()
        self.width = width
        self.strength = strength
        # A CUDA graph would freeze a Python number.
        self.current_strength = nn.Buffer(torch.zeros(()), persistent=False)

    @override
    def setup(self, network: Network, embedding_size: int) -> None:
        self.discriminator = nn.Sequential(
            nn.Linear(embedding_size, self.width), nn.ReLU(), nn.Linear(self.width, 1)
        )

    @override
    def on_step_start(self) -> None:
        # This is the paper's schedule.
        self.current_strength.fill_(self.strength * math.tanh(5 * self.progress))

    @override
    @mark_graph_safe
    def compute_losses(self, network: Network, batches: Batches) -> dict[str, Tensor]:
        (labelled,) = batches[LABELLED]
        source, target = run_on_batches(network, labelled, *batches[UNLABELLED])
        embeddings = torch.cat([source[EMBEDDING], target[EMBEDDING]])
        embeddings = reverse_gradient(embeddings, self.current_strength)
        logits = self.discriminator(embeddings)[:, 0].float()
        is_target = torch.arange(len(logits), device=logits.device) >= len(source[EMBEDDING])
        domain_loss = functional.binary_cross_entropy_with_logits(logits, is_target.float())
        return self.compute_task_losses(source, labelled) | {"domain": domain_loss}
