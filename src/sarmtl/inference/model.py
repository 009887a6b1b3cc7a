"""The user-facing `Model` class, which maps files and arrays to predictions."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from sarmtl.checkpoints.storage import load_network
from sarmtl.data.channels import compute_mean_magnitude
from sarmtl.data.cropping import downscale_planes, stack_centre_crops
from sarmtl.errors import UserError
from sarmtl.inference.adjustment.corrections import UNADJUSTED, Adjustments, UserCorrections
from sarmtl.inference.adjustment.estimation import AdjustmentEstimator
from sarmtl.inference.adjustment.intensity import convert_intensity
from sarmtl.inference.adjustment.outputs import AdjustmentSummary, postprocess_outputs
from sarmtl.inference.detection import DEFAULT_MIN_SCORE, Detection, Detector
from sarmtl.inference.image_batches import ImageBatch, list_image_shapes, read_batches
from sarmtl.inference.inputs import (
    NO_CONVERSIONS,
    ArrayStack,
    Conversions,
    Depression,
    Input,
    generate_sources,
    merge_data_settings,
    open_scene,
)
from sarmtl.inference.prediction import Prediction, build_predictions
from sarmtl.inference.runner import Runner
from sarmtl.inference.scene_check import count_scene_targets, may_be_scene
from sarmtl.models.network import Outputs
from sarmtl.ood.statuses import STATUS, STATUSES, UNFAMILIAR
from sarmtl.settings import validate_section
from sarmtl.task_names import RECOGNITION, SEGMENTATION
from sarmtl.tasks import View
from sarmtl.tasks.tta import is_spatial_shape


def _concatenate_batches(batches: Iterable[np.ndarray]) -> np.ndarray:
    """Concatenate per-batch arrays, and raise `UserError` if there are none."""
    arrays = list(batches)
    if not arrays:
        raise UserError("inputs contains no chips.")
    return np.concatenate(arrays)


class Model(Runner):
    """A trained network with its inference pipeline.

    The `inputs` of its methods are files, directories, zip archives, arrays, tensors, or lists of
    these. An array is either one chip, of shape (H, W) or with the model's channels, or a stack of
    chips. An unusable input raises `UserError`.

    By default, inputs are decoded like the training files. To override a data setting, pass it as
    a keyword argument: `data.bands=0` becomes `bands=0`.

    Args:
        network: The trained network, which is copied.
        origin: Provenance of the training run, including the out-of-distribution detector.
        device: Device to run on. Defaults to CUDA if available.

    Attributes:
        classes: Class names, in the order of the logits.
        crop: Edge length, in pixels, of the centre crop that is passed to the network.
        tasks: Tasks by name.
        views: Default views for test-time augmentation.
        network: The torch module, which maps crops (N, C, crop, crop) to each task's output.
        pipeline: The torch module that maps crops to probabilities, masks and statuses.
        parameters: Number of network parameters.
    """

    def _read_batches(
        self,
        inputs: Input | Iterable[Input],
        depression: Depression,
        data_overrides: Mapping[str, Any],
        conversions: Conversions = NO_CONVERSIONS,
    ) -> Iterator[ImageBatch]:
        settings = merge_data_settings(self.spec, data_overrides)
        sources = generate_sources(inputs, self.spec, settings)
        return read_batches(
            sources, self.spec, settings, depression=depression, conversions=conversions
        )

    def logits(
        self,
        inputs: Input | Iterable[Input],
        task: str = RECOGNITION,
        views: Sequence[View] | None = None,
        depression: Depression = None,
        **data: Any,
    ) -> np.ndarray:
        """Return the raw output of one task head for the centre crop of each chip.

        Args:
            inputs: Chips to process.
            task: Name of the task.
            views: Test-time augmentation views to average over. Defaults to the model's `views`.
                `[View()]` disables test-time augmentation.
            depression: Depression angle in degrees for chips without one in their metadata: a
                single value, or one per chip.
            data: Data settings, such as `bands=0`.

        Returns:
            The head's output. For recognition, calibrated logits of shape (N, classes).
        """
        if task not in self.tasks:
            raise UserError(
                f"task is {task}, but this model has the tasks {', '.join(self.tasks)}."
            )

        def forward_batch(chips: Tensor, depressions: Tensor | None) -> Outputs:
            return self.pipeline.compute_outputs(chips, depressions, [task], views or self.views)

        def compute_logits(batch: ImageBatch) -> np.ndarray:
            crops = stack_centre_crops(batch.pixels, self.crop)
            logits = self._apply_in_batches(forward_batch, crops, batch.depressions)[task]
            if is_spatial_shape(logits.shape[1:]):  # Restore the orientation of the input.
                is_transposed = [batch.get_image(row).transposed for row in range(len(batch))]
                logits[is_transposed] = logits[is_transposed].mT
            return logits

        return _concatenate_batches(
            map(compute_logits, self._read_batches(inputs, depression, data))
        )

    def features(
        self, inputs: Input | Iterable[Input], depression: Depression = None, **data: Any
    ) -> np.ndarray:
        """Return the input of the classifier's last layer for the centre crop of each chip.

        Args:
            inputs: Chips to process.
            depression: Depression angle in degrees for chips without one in their metadata: a
                single value, or one per chip.
            data: Data settings, such as `bands=0`.

        Returns:
            Array of shape (N, features).
        """
        feature_batches = []
        for batch in self._read_batches(inputs, depression, data):
            crops = stack_centre_crops(batch.pixels, self.crop)
            features, _ = self.extract_features_and_logits(crops, batch.depressions)
            feature_batches.append(features.numpy())
        return _concatenate_batches(feature_batches)

    def create_adjustment_estimator(
        self, *, adjust: bool, stated: UserCorrections, data: Mapping[str, Any]
    ) -> AdjustmentEstimator:
        """Create the adjustment estimator for one call. See `predict` for the arguments."""
        profile = self.ood_detector.profile if adjust and self.ood_detector else None
        is_intensity_stated = data.get("intensity_scale") is not None
        return AdjustmentEstimator(
            self.spec, profile, stated, is_intensity_stated=is_intensity_stated, device=self.device
        )

    def _flag_scenes(
        self, batch: ImageBatch, adjustments: Adjustments, statuses: np.ndarray
    ) -> np.ndarray:
        """Return whether each image is a scene. One with several targets becomes `unfamiliar`."""
        edge_lengths = list_image_shapes(batch.pixels).max(1).astype(float)
        for row, adjustment in adjustments.items():
            edge_lengths[row] /= adjustment.scale
        is_scene = may_be_scene(edge_lengths, self.crop)
        for row in np.flatnonzero(is_scene).tolist():
            adjustment = adjustments.get(row, UNADJUSTED)
            plane = compute_mean_magnitude(batch.pixels[row], self.spec.channels.channels)
            plane = convert_intensity(plane, adjustment)
            plane = downscale_planes(plane[None], adjustment.scale, smooth=True)[0]
            target_count = count_scene_targets(plane, self.crop)
            is_scene[row] = target_count is not None
            if target_count and target_count > 1:
                statuses[row] = STATUSES.index(UNFAMILIAR)
        return is_scene

    def predict_batch(
        self,
        batch: ImageBatch,
        estimator: AdjustmentEstimator,
        summary: AdjustmentSummary,
        *,
        masks: bool = True,
        views: Sequence[View] | None = None,
        exact: bool = False,
    ) -> list[Prediction]:
        """Predict a batch of decoded chips and record their adjustments in `summary`.

        See `predict` for `masks`, `views` and `exact`.
        """
        task_names = [name for name in self.tasks if masks or name != SEGMENTATION]
        adjustments = estimator.estimate_adjustments(batch)
        crops = estimator.extract_crops(batch, adjustments)
        outputs = self.run(crops, task_names, views, batch.depressions, exact=exact or bool(views))
        postprocess_outputs(self, outputs, crops, batch.depressions, adjustments)
        summary.add_batch(adjustments, batch.describe_steps(adjustments), outputs.get(STATUS))
        is_scene = np.zeros(len(batch), bool)
        if STATUS in outputs:
            is_scene = self._flag_scenes(batch, adjustments, outputs[STATUS])
        return build_predictions(self.classes, batch, outputs, adjustments, is_scene)

    def predict(
        self,
        inputs: Input | Iterable[Input],
        masks: bool = True,  # noqa: FBT001, FBT002  public signature
        views: Sequence[View] | None = None,
        depression: Depression = None,
        adjust: bool = True,  # noqa: FBT001, FBT002  public signature
        exact: bool = False,  # noqa: FBT001, FBT002  public signature
        *,
        scale: float | str | None = None,
        orientation: str | None = None,
        **data: Any,
    ) -> list[Prediction]:
        """Return one prediction per chip. Each is independent of the other inputs.

        Args:
            inputs: Chips to predict.
            masks: Whether to also predict segmentation masks, if the model has that task.
            views: Test-time augmentation views to average over. Defaults to the model's `views`.
                `[View()]` disables test-time augmentation.
            depression: Depression angle in degrees for chips without one in their metadata: a
                single value, or one per chip.
            adjust: Whether to estimate and correct the scale, orientation, intensity scale and
                centring of each chip. Corrections passed as arguments are always applied.
            exact: Whether to use float32 and all views for every chip and mask, as evaluation
                does. If False, only uncertain chips are reclassified in float32 with all views.
            scale: Factor by which the chips were resized: 2 means twice the size of the training
                chips. `estimate` accepts each chip's estimated scale, even if it is unreliable.
            orientation: Orientation in which the chips are stored: `unchanged`, `transposed`,
                `anti_transposed`, `upside_down`, `mirrored`, `rotated_180`, `rotated_clockwise`
                or `rotated_anticlockwise`.
            data: Data settings, such as `bands=0`, `nodata=-9999` or `intensity_scale="power"`.

        Raises:
            UserError: If many chips were resized by a factor that cannot be estimated reliably.
        """
        stated = validate_section(UserCorrections, {"scale": scale, "orientation": orientation})
        estimator = self.create_adjustment_estimator(adjust=adjust, stated=stated, data=data)
        summary = AdjustmentSummary(stated)
        predictions: list[Prediction] = []
        for batch in self._read_batches(inputs, depression, data, estimator.conversions):
            predictions.extend(
                self.predict_batch(batch, estimator, summary, masks=masks, views=views, exact=exact)
            )
        summary.check_scales()
        return predictions

    def detect(
        self,
        scene: Input,
        depression: float | None = None,
        min_score: float = DEFAULT_MIN_SCORE,
        *,
        scale: float | None = None,
        **data: Any,
    ) -> list[Detection]:
        """Detect the targets in one scene, and return them sorted by row and column.

        Args:
            scene: A file or an array with the same look direction as the training chips.
            depression: Depression angle in degrees, if it differs from that of the training chips.
            min_score: Minimum `score` of a reported detection. 0 reports every candidate.
            scale: Scene pixels per training-chip pixel, along each axis. By default it is computed
                from the two pixel spacings, or is 1 if either is unknown.
            data: Data settings, such as `bands=0`, `nodata=-9999` or `intensity_scale="power"`.
        """
        detector = Detector(self, min_score, scale)
        settings = merge_data_settings(self.spec, data)
        sources = list(generate_sources(scene, self.spec, settings, includes_scenes=True))
        image_count = sum(
            len(source.chips) if isinstance(source, ArrayStack) else 1 for source in sources
        )
        if image_count != 1 or isinstance(sources[0], ArrayStack):
            raise UserError(f"detect takes one scene at a time, but received {image_count}.")
        reference_spread = detector.ood_detector.spread
        return detector.find_targets(
            open_scene(sources[0], self.spec, settings, depression, reference_spread)
        )


def load(run: str | PathLike[str], device: str | None = None) -> Model:
    """Load the trained model of a finished run.

    Args:
        run: Run directory, or its `model.ckpt`.
        device: Device to run on. Defaults to CUDA if available.
    """
    network, provenance = load_network(Path(run).expanduser())
    return Model(network, provenance, device)
