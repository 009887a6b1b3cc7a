"""The module from chips to predictions that every command and the ONNX export run."""

from collections.abc import Collection, Sequence
from typing import override

import torch
from torch import Tensor, nn

from sarmtl import hardware
from sarmtl.data.intensity import convert_to_magnitudes
from sarmtl.errors import UserError
from sarmtl.inference.batching import apply_in_batches
from sarmtl.models.network import Network, NetworkSpec, Outputs, concatenate_features
from sarmtl.ood.detector import OodDetector
from sarmtl.ood.status_head import StatusHead
from sarmtl.ood.statuses import FAMILIARITY, NO_TARGET, STATUS, STATUSES, UNFAMILIAR
from sarmtl.task_names import RECOGNITION, SEGMENTATION
from sarmtl.tasks import View, build_tasks
from sarmtl.tasks.presence import PRESENCE
from sarmtl.tasks.tta import average_views, get_default_views, is_spatial_shape
from sarmtl.transforms.depression import is_outside_covered_range
from sarmtl.transforms.magnitudes import extract_magnitudes

CLASS_INDEX = "class_index"

# Below this confidence, test-time augmentation may change the predicted class.
_MIN_CONFIDENCE = 0.99
# Below this gap between the two highest probabilities, float32 may change the predicted class.
_MIN_PROBABILITY_MARGIN = 0.4
# Within this distance of `OodDetector.min_familiarity`, float32 may change the status.
_MIN_FAMILIARITY_MARGIN = 0.01
# Test-time augmentation rarely changes these tasks' predictions. In masks, only edge pixels change.
_SINGLE_VIEW_TASKS = (RECOGNITION, PRESENCE, SEGMENTATION)


def get_input_intensity_scale(spec: NetworkSpec) -> str:
    """Return the intensity scale of a pipeline's input, which is that of the training files."""
    scale = spec.channels.intensity_scale
    is_scale_converted = spec.channels.channels == "magnitude" and scale not in (None, "complex")
    return str(scale) if is_scale_converted else "magnitude"


class Pipeline(nn.Module):
    """Test-time augmentation, calibration and status around a network, from tensors to tensors.

    Attributes:
        network: The network.
        status_head: The module whose buffers are the status thresholds, such as `min_familiarity`,
            and the `temperature`. It is None for a model of format 1, which has no status.
    """

    def __init__(self, network: Network, ood_detector: OodDetector | None) -> None:
        """Wrap `network`, and put it in evaluation mode."""
        super().__init__()
        self.network = network
        self.status_head = StatusHead(ood_detector) if ood_detector else None
        self.tasks = build_tasks(network.spec.tasks)
        self.eval()

    @override
    def forward(
        self,
        chips: Tensor,
        depression: Tensor | None = None,
        *,
        tasks: Collection[str] | None = None,
        views: Sequence[View] | None = None,
        exact: bool = True,
        preprocessed: bool = False,
    ) -> Outputs:
        """Predict a batch of crops, on their device. Their values are not validated or adjusted.

        Args:
            chips: Crops (N, C, crop, crop), in the orientation and the intensity scale of the
                training files.
            depression: Depression angles (N,) in degrees. NaN means that of the training chips.
            tasks: Names of the tasks to predict. Defaults to all.
            views: Test-time augmentation views to average over. Defaults to the model's.
            exact: Whether every chip gets float32 and all views. If False, only uncertain chips
                do. Counting them waits for the device, so that mode cannot be exported.
            preprocessed: Whether `chips` are already magnitudes with range along the vertical
                axis, as the crops of a data module are.

        Returns:
            Each task's predictions by name: `recognition` holds the calibrated probabilities, and
            `segmentation` the masks. Recognition also adds `class_index`, `familiarity` and
            `status` (0 `ok`, 1 `unfamiliar`, 2 `no_target`).
        """
        spec = self.network.spec
        if chips.shape[1:] != (spec.in_channels, spec.crop, spec.crop):
            raise UserError(
                f"chips must have the shape (N, {spec.in_channels}, {spec.crop}, {spec.crop}), but "
                f"has {tuple(chips.shape)}. model.predict accepts chips of any size."
            )
        crops = chips if preprocessed else self.preprocess_chips(chips)
        tasks = self.tasks if tasks is None else tasks
        views = views or get_default_views(spec)
        if exact or not self.status_head:
            outputs = self.compute_outputs(crops.float(), depression, tasks, views)
            predictions = self._convert_to_predictions(outputs)
        else:
            predictions = self.predict_first_pass(crops, depression, tasks, views)
            if RECOGNITION in predictions:
                predictions |= self._refine_uncertain_crops(predictions, crops, depression, views)
        if RECOGNITION in predictions:
            predictions[CLASS_INDEX] = predictions[RECOGNITION].argmax(1)
        return predictions if preprocessed else self.restore_orientation(predictions)

    def preprocess_chips(self, chips: Tensor) -> Tensor:
        """Convert `chips` from the orientation and the intensity scale of the training files."""
        spec = self.network.spec
        if spec.transposed:
            chips = chips.mT
        intensity_scale = get_input_intensity_scale(spec)
        if intensity_scale == "magnitude":
            return chips
        peaks = chips.amax((1, 2, 3), keepdim=True).float().clamp(min=1e-30)
        decibel_range = spec.channels.decibel_range
        return convert_to_magnitudes(chips.float(), intensity_scale, decibel_range, peaks)  # type: ignore[no-any-return]

    def restore_orientation(self, outputs: Outputs) -> Outputs:
        """Return `outputs` with each map in the orientation of the training files."""
        is_transposed = self.network.spec.transposed
        return {
            name: output.mT if is_transposed and is_spatial_shape(output.shape[1:]) else output
            for name, output in outputs.items()
        }

    def compute_outputs(
        self,
        crops: Tensor,
        depressions: Tensor | None,
        task_names: Collection[str],
        views: Sequence[View],
    ) -> Outputs:
        """Return each head's output for preprocessed `crops`, averaged over `views`.

        With recognition and a `status_head`, the class logits are calibrated, and `status` and
        `familiarity` are added.
        """
        if RECOGNITION in task_names:
            task_names = {*task_names, PRESENCE}  # The status depends on the presence output.
        tasks = {name: task for name, task in self.tasks.items() if name in task_names}
        if not self.status_head or RECOGNITION not in tasks:
            return average_views(self.network, tasks, crops, views, depressions)
        outputs = average_views(self.network, tasks, crops, views, depressions, with_features=True)
        spec = self.network.spec
        with hardware.disable_autocast(crops.device):
            presence = tasks[PRESENCE].predict(outputs[PRESENCE]) if PRESENCE in tasks else None
            magnitudes = extract_magnitudes(crops, spec.channels.channels).mean(1, keepdim=True)
            embeddings = concatenate_features(outputs)
            status, familiarity = self.status_head(magnitudes, embeddings, presence)
        if depressions is not None:
            # Outside `covered_depression`, `ok` becomes `unfamiliar`, and `no_target` is unchanged.
            is_uncovered = is_outside_covered_range(depressions, spec.covered_depression)
            status = torch.where(is_uncovered, status.clamp(min=STATUSES.index(UNFAMILIAR)), status)
        return {name: outputs[name] for name in tasks if name in outputs} | {
            RECOGNITION: outputs[RECOGNITION].float() / self.status_head.temperature,
            STATUS: status,
            FAMILIARITY: familiarity,
        }

    def _convert_to_predictions(self, outputs: Outputs) -> Outputs:
        return {
            name: self.tasks[name].predict(output.float()) if name in self.tasks else output
            for name, output in outputs.items()
        }

    def _select_first_views(self, task_names: Collection[str], views: Sequence[View]) -> list[View]:
        """Return the views that tasks outside `_SINGLE_VIEW_TASKS` use, or else the first view."""
        multi_view_tasks = [
            task
            for name, task in self.tasks.items()
            if name in task_names and name not in _SINGLE_VIEW_TASKS
        ]
        used_views = [
            view for view in views if any(task.uses_view(view) for task in multi_view_tasks)
        ]
        return used_views or [views[0]]

    def predict_first_pass(
        self,
        crops: Tensor,
        depressions: Tensor | None,
        task_names: Collection[str],
        views: Sequence[View],
    ) -> Outputs:
        """Predict with bfloat16 where that is faster, and one view unless a task requires more."""
        first_views = self._select_first_views(task_names, views)
        device_type = crops.device.type
        uses_bfloat16 = hardware.has_bfloat16(device_type)

        def predict_batch(batch: Tensor, batch_depressions: Tensor | None) -> Outputs:
            with torch.autocast(device_type, torch.bfloat16, enabled=uses_bfloat16):
                outputs = self.compute_outputs(batch, batch_depressions, task_names, first_views)
            return self._convert_to_predictions(outputs)

        return apply_in_batches(predict_batch, crops, depressions)

    def _flag_uncertain_crops(self, predictions: Outputs, *, has_all_views: bool) -> Tensor:
        """Return a mask (N,) of the crops whose class or status the exact mode may change."""
        assert self.status_head
        probabilities = predictions[RECOGNITION]
        familiarity_margins = predictions[FAMILIARITY] - self.status_head.min_familiarity
        if has_all_views:  # Only the precision can change the result.
            highest = probabilities.topk(min(probabilities.shape[1], 2)).values
            is_class_uncertain = highest[:, 0] - highest[:, -1] < _MIN_PROBABILITY_MARGIN
            is_status_uncertain = familiarity_margins.abs() < _MIN_FAMILIARITY_MARGIN
        else:
            is_class_uncertain = probabilities.amax(1) < _MIN_CONFIDENCE
            is_status_uncertain = familiarity_margins < _MIN_FAMILIARITY_MARGIN
        has_target = predictions[STATUS] != STATUSES.index(NO_TARGET)
        return (is_class_uncertain | is_status_uncertain) & has_target

    def _refine_uncertain_crops(
        self, predictions: Outputs, crops: Tensor, depressions: Tensor | None, views: Sequence[View]
    ) -> Outputs:
        """Reclassify the uncertain crops, and return the items of `predictions` that change."""
        assert self.status_head
        temperature = self.status_head.temperature
        first_views = self._select_first_views(predictions.keys(), views)
        other_views = [view for view in views if view not in first_views]
        is_approximate = hardware.has_bfloat16(crops.device.type)
        if not (other_views or is_approximate):
            return {}
        is_uncertain = self._flag_uncertain_crops(predictions, has_all_views=not other_views)
        (rows,) = is_uncertain.nonzero(as_tuple=True)
        if not len(rows):
            return {}

        def recompute_batch(batch: Tensor, batch_depressions: Tensor | None) -> Outputs:
            outputs = self.compute_outputs(batch, batch_depressions, [RECOGNITION], views)
            return self._convert_to_predictions(outputs)

        def compute_other_views(batch: Tensor, batch_depressions: Tensor | None) -> Outputs:
            tasks = {RECOGNITION: self.tasks[RECOGNITION]}
            return average_views(self.network, tasks, batch, other_views, batch_depressions)

        uncertain_inputs = (
            crops.index_select(0, rows),  # On a CPU, this is faster than `crops[rows]`.
            None if depressions is None else depressions[rows],
        )
        if is_approximate:
            refined = apply_in_batches(recompute_batch, *uncertain_inputs)
        else:  # The first pass is exact, so only the other views are added to its mean logits.
            other_logits = apply_in_batches(compute_other_views, *uncertain_inputs)[RECOGNITION]
            first_logits = predictions[RECOGNITION][rows].clamp(min=1e-37).log()
            logits = first_logits.lerp(other_logits / temperature, len(other_views) / len(views))
            refined = {RECOGNITION: logits.softmax(1)}
        return {name: predictions[name].index_copy(0, rows, refined[name]) for name in refined}
