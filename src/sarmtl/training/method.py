"""The base class of training methods."""

from collections.abc import Callable, Mapping
from types import MappingProxyType

import numpy as np
from torch import Tensor, nn

from sarmtl.models.network import Network, Outputs
from sarmtl.notes import Note
from sarmtl.training.cuda_graphs import mark_graph_safe
from sarmtl.training.datamodule import STEEP
from sarmtl.training.streams import LABELLED, UNLABELLED, Batches, Stream, TrainingChips
from sarmtl.transforms.augmentation import IMAGE, Batch

TaskLossFunction = Callable[[Outputs, Batch], dict[str, Tensor]]


class Method(nn.Module):
    """The training step. This base class is `method=supervised`.

    Override `compute_losses`, and select the class with `+method._target_=MODULE.CLASS`. A method's
    parameters are optimised with the network's. Its parameters and buffers are saved for resuming,
    and are not part of the finished model.

    Attributes:
        progress: The fraction of the run's optimiser steps that are done, from 0 to 1.
        epoch: The zero-based index of the current epoch.
        epoch_count: The number of epochs of the run.
        label_smoothing: The label smoothing of the recognition loss, which limits the confidence.
    """

    streams: Mapping[str, Stream] = MappingProxyType({LABELLED: Stream()})
    """The batches of each step, by the names `labelled` and, optionally, `unlabelled`."""
    loss_weights: Mapping[str, float] = MappingProxyType({})
    """The default weight of each loss that it adds. `+loss.NAME=WEIGHT` overrides one."""

    progress: float = 0
    epoch = 0
    epoch_count = 1
    label_smoothing: float = 0
    _task_loss_function: TaskLossFunction

    @property
    def assigns_pseudo_labels(self) -> bool:
        """Whether the method overrides `compute_pseudo_labels`."""
        return type(self).compute_pseudo_labels is not Method.compute_pseudo_labels

    @property
    def uses_unlabelled_chips(self) -> bool:
        """Whether the method needs `data.unlabelled`."""
        return self.assigns_pseudo_labels or UNLABELLED in self.streams

    def attach(self, task_loss_function: TaskLossFunction) -> None:
        """Receive the implementation of `compute_task_losses`. The framework calls it once."""
        self._task_loss_function = task_loss_function

    def setup(self, network: Network, embedding_size: int) -> None:
        """Create any modules and buffers, such as a discriminator or a teacher.

        Args:
            network: The network before training. Store a copy of it if needed, not the network.
            embedding_size: The length of each chip's embedding.
        """

    def compute_task_losses(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        """Return the scalar loss of each task, by name.

        The training metrics are computed from the first call in each step.

        Args:
            outputs: The network's outputs for the images of `batch`.
            batch: A labelled batch. The recognition targets may be probabilities (N, classes).
        """
        return self._task_loss_function(outputs, batch)

    def on_step_start(self) -> None:
        """Update any state that depends on `progress`, before each training step."""

    @mark_graph_safe
    def compute_losses(self, network: Network, batches: Batches) -> dict[str, Tensor]:
        """Return the unweighted scalar loss of each task and of each entry of `loss_weights`.

        Args:
            network: Call it on images for each task's output. With `with_embedding=True`, the
                outputs also hold the classifier's penultimate features (N, E) as `embedding`.
            batches: For each stream, a list with one batch per view. An unlabelled batch holds
                only `image`.
        """
        (batch,) = batches[LABELLED]
        outputs = network(batch[IMAGE], steep=batch.get(STEEP))
        return self.compute_task_losses(outputs, batch)

    def on_optimizer_step(self, network: Network) -> None:
        """Update any state, such as a teacher's weights, after each optimiser step.

        Args:
            network: The network with its updated weights.
        """

    def on_epoch_end(self, network: Network) -> None:
        """Update any state after each training epoch, before the epoch's checkpoint is saved.

        Args:
            network: The network being trained.
        """

    def compute_pseudo_labels(self, network: Network, chips: TrainingChips) -> np.ndarray:
        """Return the class index of each unlabelled chip for the next epoch, or -1 to exclude it.

        If overridden, it is called after each epoch, on the first device only. Pseudo-labelled
        chips join the labelled stream, and their labels are saved for resuming.

        Args:
            network: The network being trained, in training mode.
            chips: The training chips, with the current pseudo-labels.
        """
        return chips.pseudo_labels

    def create_notes(self) -> list[Note]:
        """Return any notes for the run's results."""
        return []
