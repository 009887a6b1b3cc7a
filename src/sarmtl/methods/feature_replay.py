"""Fine-tuning on few chips of the source's classes, or on none, by replaying stored features."""

from typing import override

import torch
from torch import Tensor, nn
from torch.nn import functional

from sarmtl.models.network import EMBEDDING, Network
from sarmtl.notes import Note, NoteKind, create_note
from sarmtl.task_names import RECOGNITION
from sarmtl.training.datamodule import STEEP
from sarmtl.training.method import Method
from sarmtl.training.streams import LABELLED, Batches
from sarmtl.transforms.augmentation import IMAGE

_MAX_SOLVER_ITERATIONS = 100  # Per epoch.


def _get_output_layer(network: Network) -> nn.Module:
    output_layer = network.get_output_layer(RECOGNITION)
    assert output_layer
    return output_layer


class FeatureReplay(Method):
    """Fit the classifier's output layer to the chips and to the source's stored features.

    The stored features are valid only while the rest of the network is unchanged, so it is frozen.
    The problem is then convex, and a short run has too few optimiser steps to solve it. Each epoch
    therefore ends with L-BFGS on the features of all its crops.
    """

    def __init__(self, features: Tensor, labels: Tensor, replay_fraction: float) -> None:
        """Initialise the method.

        Args:
            features: Inputs of the output layer (N, F), from the source's training chips.
            labels: Their class indices (N,).
            replay_fraction: The weight of their loss. That of the chips is 1 minus it.
        """
        super().__init__()
        self.features = nn.Buffer(features, persistent=False)
        self.labels = nn.Buffer(labels, persistent=False)
        self.replay_fraction = replay_fraction
        self._epoch_batches: list[tuple[Tensor, Tensor]] = []

    @override
    def setup(self, network: Network, embedding_size: int) -> None:
        network.requires_grad_(requires_grad=False)
        _get_output_layer(network).requires_grad_()

    def _compute_cross_entropy(self, layer: nn.Module, features: Tensor, labels: Tensor) -> Tensor:
        # The layer is linear or a convolution with a 1×1 output.
        weight = layer.get_parameter("weight").flatten(1)
        logits = functional.linear(features, weight, getattr(layer, "bias", None))
        return functional.cross_entropy(logits, labels, label_smoothing=self.label_smoothing)

    def _add_replay_loss(self, layer: nn.Module, chip_loss: Tensor) -> Tensor:
        replay_loss = self._compute_cross_entropy(layer, self.features, self.labels)
        return chip_loss.float().lerp(replay_loss.float(), self.replay_fraction)

    @override
    def compute_losses(self, network: Network, batches: Batches) -> dict[str, Tensor]:
        (batch,) = batches[LABELLED]
        outputs = network.eval()(batch[IMAGE], steep=batch.get(STEEP), with_embedding=True)
        self._epoch_batches.append((outputs[EMBEDDING].detach().float(), batch[RECOGNITION].long()))
        losses = self.compute_task_losses(outputs, batch)
        recognition_loss = self._add_replay_loss(_get_output_layer(network), losses[RECOGNITION])
        return losses | {RECOGNITION: recognition_loss}

    @override
    def on_epoch_end(self, network: Network) -> None:
        features, labels = map(torch.cat, zip(*self._epoch_batches, strict=True))
        self._epoch_batches.clear()
        layer = _get_output_layer(network)
        solver = torch.optim.LBFGS(
            layer.parameters(), max_iter=_MAX_SOLVER_ITERATIONS, line_search_fn="strong_wolfe"
        )

        def compute_loss_and_gradients() -> Tensor:
            solver.zero_grad()
            loss = self._add_replay_loss(
                layer, self._compute_cross_entropy(layer, features, labels)
            )
            loss.backward()
            return loss.detach()

        solver.step(compute_loss_and_gradients)

    @override
    def create_notes(self) -> list[Note]:
        text = (
            "Some of the source's classes have fewer than transfer.min_class_size training chips, "
            "so only the output layer was trained."
        )
        return [create_note(NoteKind.TRAINING, text)]
