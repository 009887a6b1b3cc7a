"""Batched inference on preprocessed crops, shared by evaluation, the audit and prediction."""

import copy
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from sarmtl import hardware
from sarmtl.checkpoints.storage import TrainingProvenance
from sarmtl.inference.batching import BatchFunction, apply_in_batches
from sarmtl.inference.pipeline import CLASS_INDEX, Pipeline
from sarmtl.models.network import EMBEDDING, FEATURE_OUTPUTS, Network, Outputs, concatenate_features
from sarmtl.ood.detector import OodDetector
from sarmtl.ood.scores import compute_ood_scores
from sarmtl.task_names import RECOGNITION
from sarmtl.tasks import View
from sarmtl.tasks.tta import convert_depressions, get_default_views, prepare_backbone_input

Arrays = dict[str, np.ndarray]


def concatenate_outputs(batches: Sequence[Arrays]) -> Arrays:
    """Concatenate the outputs of several batches along the first axis."""
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


def fold_batch_norm(network: Network) -> Network:
    """Return an eval-mode copy with each batch norm fused into the convolution before it."""
    network = copy.deepcopy(network).eval()
    containers = [module for module in network.modules() if type(module) is nn.Sequential]
    for container in containers:
        for (conv_name, conv), (norm_name, norm) in pairwise(list(container.named_children())):
            # timm's batch norm subclasses override `forward` to add an activation.
            is_plain_norm = type(norm).forward is nn.BatchNorm2d.forward
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d) and is_plain_norm:
                setattr(container, conv_name, fuse_conv_bn_eval(conv, norm))
                setattr(container, norm_name, nn.Identity())
    return network


class Runner:
    """Base class of `Model` that runs the network on preprocessed crops."""

    def __init__(
        self, network: Network, origin: TrainingProvenance, device: torch.device | str | None = None
    ) -> None:
        """Prepare a copy of `network` for inference.

        Args:
            network: The trained network, which is copied.
            origin: Provenance of the training run, including the out-of-distribution detector.
            device: Device to run on. Defaults to CUDA if available.
        """
        self.device = torch.device(device or hardware.get_default_device())
        hardware.check_device_usable(self.device)
        self.network = fold_batch_norm(network).to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.origin = origin
        self.spec = network.spec
        self.ood_detector = origin.ood_detector
        self.pipeline = Pipeline(self.network, self.ood_detector).to(self.device)
        self.parameters = sum(parameter.numel() for parameter in network.parameters())
        self.classes = self.spec.classes
        self.crop = self.spec.crop
        self.tasks = self.pipeline.tasks
        self.views = get_default_views(self.spec)

    def attach_ood_detector(self, ood_detector: OodDetector) -> None:
        """Attach the out-of-distribution detector that was fitted to this newly trained model."""
        self.origin = replace(self.origin, ood_detector=ood_detector)
        self.ood_detector = ood_detector
        self.pipeline = Pipeline(self.network, ood_detector).to(self.device)

    def _apply_on_device(
        self, function: BatchFunction, crops: np.ndarray, depressions: Sequence[float] | None
    ) -> Arrays:
        """Move `crops` to the device, apply `function` to all of them, and return its outputs."""
        chips = torch.from_numpy(np.require(crops, requirements=["C", "W"])).to(self.device)
        angles = convert_depressions(self.spec, depressions)
        with torch.inference_mode(), hardware.disable_tf32():
            outputs = function(chips, None if angles is None else angles.to(self.device))
        return {
            name: output.numpy(force=True)
            for name, output in outputs.items()
            if name != CLASS_INDEX
        }

    def _apply_in_batches(
        self, function: BatchFunction, crops: np.ndarray, depressions: Sequence[float] | None
    ) -> Arrays:
        """Apply `function` to `crops` one batch at a time, and concatenate the outputs."""
        return self._apply_on_device(partial(apply_in_batches, function), crops, depressions)

    def classify_single_view(
        self, crops: np.ndarray, depressions: Sequence[float] | None = None
    ) -> Arrays:
        """Approximate the recognition outputs of `run`, with one view and bfloat16 if faster."""
        function = partial(
            self.pipeline.predict_first_pass, task_names=[RECOGNITION], views=self.views
        )
        return self._apply_on_device(function, crops, depressions)

    def run(
        self,
        crops: np.ndarray,
        tasks: Collection[str] | None = None,
        views: Sequence[View] | None = None,
        depressions: Sequence[float] | None = None,
        *,
        exact: bool = True,
    ) -> Arrays:
        """Compute each task's predictions for preprocessed crops.

        Args:
            crops: Array of shape (N, C, crop, crop).
            tasks: Names of the tasks to predict. Defaults to all tasks.
            views: Test-time augmentation views to average over. Defaults to the model's `views`.
            depressions: Depression angle of each crop, in degrees. None or NaN means the
                depression of the training chips.
            exact: Whether every crop gets float32 and all views, or only uncertain ones do.

        Returns:
            Predictions by task name. Recognition also adds `familiarity` and `status`
            (0 `ok`, 1 `unfamiliar`, 2 `no_target`).
        """
        exact = exact or not self.ood_detector
        function = partial(
            self.pipeline, tasks=tasks, views=views or self.views, exact=exact, preprocessed=True
        )
        if exact:
            return self._apply_in_batches(function, crops, depressions)
        return self._apply_on_device(function, crops, depressions)

    def _compute_identity_view(
        self, crops: np.ndarray, depressions: Sequence[float] | None, names: Collection[str]
    ) -> Outputs:
        """Return the uncalibrated logits and the outputs `names` of the unaugmented crops."""
        network: Network = self.network

        def forward_batch(chips: Tensor, batch_depressions: Tensor | None) -> Outputs:
            scaled_chips = prepare_backbone_input(network, chips, batch_depressions)
            return network.compute_outputs(scaled_chips, [RECOGNITION, *names])

        arrays = self._apply_in_batches(forward_batch, crops, depressions)
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    def compute_embeddings(
        self, crops: np.ndarray, depressions: Sequence[float] | None
    ) -> tuple[Tensor, Tensor]:
        """Return each crop's embedding and uncalibrated logits, without test-time augmentation."""
        outputs = self._compute_identity_view(crops, depressions, FEATURE_OUTPUTS)
        return concatenate_features(outputs), outputs[RECOGNITION]

    def extract_features_and_logits(
        self, crops: np.ndarray, depressions: Sequence[float] | None
    ) -> tuple[Tensor, Tensor]:
        """Return each crop's features and uncalibrated logits, without test-time augmentation."""
        outputs = self._compute_identity_view(crops, depressions, [EMBEDDING])
        return outputs[EMBEDDING], outputs[RECOGNITION]

    def compute_ood_scores(
        self, crops: np.ndarray, depressions: Sequence[float] | None = None
    ) -> Arrays:
        """Return each crop's `max_softmax`, `energy` and `mahalanobis`, by name.

        They use neither test-time augmentation nor calibration. A model of format 1 or 2 has no
        `mahalanobis`.

        Args:
            crops: Array of shape (N, C, crop, crop).
            depressions: Depression angle of each crop, in degrees.
        """
        features, logits = self.extract_features_and_logits(crops, depressions)
        scores = compute_ood_scores(features, logits, self.ood_detector)
        return {name: values.numpy() for name, values in scores.items()}
