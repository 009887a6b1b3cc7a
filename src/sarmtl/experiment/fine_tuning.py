"""`transfer=finetune`: continue training a finished model, with its heads and its classes."""

from collections.abc import Collection
from typing import Any

import numpy as np
import torch

from sarmtl.checkpoints.storage import TrainingProvenance
from sarmtl.data.split import Split
from sarmtl.errors import UserError
from sarmtl.methods.feature_replay import FeatureReplay
from sarmtl.models import select_initialisation_options
from sarmtl.models.network import Network, NetworkSpec
from sarmtl.settings import Loss, merge_settings
from sarmtl.task_names import RECOGNITION
from sarmtl.training.method import Method
from sarmtl.training.transfer import load_source_network

_REPLAY_CAUSE = (
    "A class of transfer.source has fewer training chips than transfer.min_class_size, so "
    "fine-tuning trains only the output layer, and cannot"
)


def inherit_source_settings(
    content: dict[str, Any], explicit_keys: Collection[str]
) -> dict[str, Any]:
    """Return the settings `content` with the network, input and tasks of `transfer.source`.

    Args:
        content: Nested settings, before validation.
        explicit_keys: The dotted names and config groups that the user set. They are kept.
    """
    spec = load_source_network(str(content["transfer"]["source"]))[0].spec
    inherited: dict[str, dict[str, Any]] = {
        "data": spec.channels.model_dump(include={"channels", "bands"})
        | {"crop": spec.crop, "shrink": spec.shrink},
        "recipe": spec.scaling.model_dump() | spec.model_dump(include={"turn", "shift_turned"}),
        "augment": {"flip": spec.mirror},
        "loss": {name: 0 for name in Loss.model_fields if name not in spec.tasks},
    }
    if not any(key.partition(".")[0] == "model" for key in explicit_keys):
        initial_weight_keys = select_initialisation_options(spec.model)
        model = {key: value for key, value in spec.model.items() if key not in initial_weight_keys}
        content = content | {"model": model}
    if not {"experiment", "protocol"} & set(explicit_keys):
        content = content | {"protocol": "folders"}
    for section, values in inherited.items():
        inherited[section] = {
            key: value for key, value in values.items() if f"{section}.{key}" not in explicit_keys
        }
    return merge_settings(content, inherited)


def copy_heads(source_network: Network, network: Network) -> None:
    """Copy the heads of the tasks that both networks have. New classes keep random outputs.

    Raises:
        UserError: If a head has another shape, apart from outputs for new classes.
    """
    output_layer = network.get_output_layer(RECOGNITION)
    growing_tensors = {id(tensor) for tensor in output_layer.parameters()} if output_layer else ()
    source_weights = source_network.heads.state_dict()
    with torch.no_grad():
        for name, tensor in network.heads.state_dict(keep_vars=True).items():
            if name.partition(".")[0] not in source_network.heads:
                continue
            source = source_weights[name]
            destination = tensor[: len(source)] if id(tensor) in growing_tensors else tensor
            if destination.shape != source.shape:
                raise UserError(
                    f"The head tensor {name} has the shape {tuple(source.shape)} in "
                    f"transfer.source, but {tuple(tensor.shape)} here. Use the source's crop and "
                    "task settings, or transfer=run for new heads."
                )
            destination.copy_(source)


class FineTuning:
    """The decisions of a fine-tuning run that depend on its source and its training chips.

    Attributes:
        replays_features: Whether only the output layer is trained, with `FeatureReplay`.
    """

    def __init__(
        self, network: Network, provenance: TrainingProvenance, split: Split, min_class_size: int
    ) -> None:
        """Decide what to train.

        Args:
            network: The source's network.
            provenance: The source's provenance.
            split: The run's chips. Its classes begin with those of the source.
            min_class_size: The value of `transfer.min_class_size`.

        Raises:
            UserError: If `split` lacks a class that the source stores no features of.
        """
        self.source_spec = network.spec
        self.source_detector = provenance.ood_detector
        self._class_sizes = np.bincount(split.labels[split.train], minlength=len(split.classes))
        source_class_sizes = self._class_sizes[: len(network.spec.classes)]
        can_replay = bool(
            self.source_detector
            and self.source_detector.replay_features is not None
            and network.get_output_layer(RECOGNITION)
        )
        if not can_replay and not source_class_sizes.all():
            absent_indices = np.flatnonzero(source_class_sizes == 0)
            class_names = ", ".join(split.classes[index] for index in absent_indices)
            raise UserError(
                f"The data has no training chips of {class_names}, and transfer.source stores no "
                "features from which to retain them. Add chips of these classes, retrain the "
                "source, or use transfer=run to drop them."
            )
        self.replays_features = can_replay and bool(source_class_sizes.min() < min_class_size)

    def adapt_spec(self, spec: NetworkSpec) -> NetworkSpec:
        """Return the run's `spec` with the fields that the source determines.

        Raises:
            UserError: If only the output layer is trained, and `spec` has a new task, or another
                crop or input scaling.
        """
        source_spec = self.source_spec
        if not self.replays_features:
            return spec.model_copy(update={"transposed": spec.transposed or source_spec.transposed})
        has_same_input = (spec.crop, spec.scaling) == (source_spec.crop, source_spec.scaling)
        if not has_same_input or spec.tasks.keys() - source_spec.tasks.keys():
            raise UserError(
                f"{_REPLAY_CAUSE} add a task, or change data.crop or the input scaling."
            )
        return source_spec.model_copy(update={"tasks": spec.tasks})

    def select_method(self, method: Method) -> Method:
        """Return the method to train with, where `method` is the one that the settings select."""
        if not self.replays_features:
            return method
        if type(method) is not Method:
            raise UserError(f"{_REPLAY_CAUSE} use a method other than method=supervised.")
        detector = self.source_detector
        assert detector
        assert detector.replay_features is not None
        assert detector.replay_labels is not None
        # Each class of the source and each class with chips gets the same weight.
        replayed_count = len(self.source_spec.classes)
        replay_fraction = replayed_count / (replayed_count + np.count_nonzero(self._class_sizes))
        labels = detector.replay_labels.long()
        return FeatureReplay(detector.replay_features, labels, float(replay_fraction))
