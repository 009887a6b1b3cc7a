"""The base class of all tasks, and helpers that compute their losses and metrics."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from sarmtl.data.chip import Chip
from sarmtl.data.split import Split
from sarmtl.errors import UserError
from sarmtl.models import Backbone
from sarmtl.models.heads import LastFeatureHead
from sarmtl.transforms.depression import stretch_range
from sarmtl.transforms.geometric import Warp

if TYPE_CHECKING:
    from torchmetrics import Metric

IGNORE = -100
"""Value of a missing integer target: torch's default `ignore_index`. A missing float is NaN."""

LossFunction = Callable[[Tensor, Tensor], Tensor]
Ratio = tuple[Tensor, Tensor]
"""The numerator (N,) and the denominator (N,) of a metric."""


class View(NamedTuple):
    """One test-time augmentation: a shift, then a rotation, then an optional mirroring.

    Attributes:
        mirrored: Whether the chip is mirrored in cross-range.
        degrees: Anticlockwise rotation.
        shift: Rows down and columns to the right.
    """

    mirrored: bool = False
    degrees: float = 0
    shift: tuple[int, int] = (0, 0)

    @property
    def moved(self) -> bool:
        """True if the view rotates or shifts the chip."""
        return bool(self.degrees or any(self.shift))


class Task(ABC):
    """Base class of tasks, each of which defines a head, a target, a loss and metrics.

    Only `target` and `loss` are abstract. Register the subclass in `TASKS` and give it a weight
    with `+loss.NAME=1`. Its constructor receives the entries of `tasks.NAME`. They are stored in
    checkpoints, so they must be plain data. The framework logs, plots and scores the task's loss
    and metrics, and writes and exports its predictions.
    """

    outputs = 1
    """Number of values per chip that the default head outputs."""
    units: Mapping[str, str] = MappingProxyType({})
    """Unit of each metric in reports, by metric name. `%` displays a fraction as a percentage."""
    onnx_name: str | None = None
    """Name of the task's output in an ONNX file. Defaults to the task's name."""

    @classmethod
    def arguments_for(cls, split: Split, **given: Any) -> dict[str, Any]:
        """Return the constructor arguments. Override it to derive some from the training data.

        Args:
            split: The run's data.
            given: Arguments that the user set under `tasks.NAME`.
        """
        return given

    def head(self, backbone: Backbone, side: int) -> nn.Module:
        """Build the module that maps the scaled chips and the feature maps to the task's output.

        Args:
            backbone: Provides `channels`, `strides` and default heads.
            side: Edge length of the backbone's last feature map.
        """
        return LastFeatureHead(backbone.recognition_head(self.outputs, side))

    @abstractmethod
    def target(self, chip: Chip) -> Any:
        """Return one chip's target: a class index, a float, several floats, or None if missing.

        Args:
            chip: The chip's record, with its label and metadata.
        """

    def targets(self, split: Split) -> np.ndarray:
        """Return the targets of all chips in `split`, in order.

        Override it for per-pixel targets, with the height and width of `split.chips.images`.

        Args:
            split: The run's data.
        """
        values = [self.target(chip) for chip in split.chips.chips]
        is_present = [value is not None for value in values]
        present_values = np.array([value for value in values if value is not None])
        shape = len(values), *present_values.shape[1:]
        if present_values.dtype.kind in "biu":  # Boolean or integer.
            targets = np.full(shape, IGNORE)
        else:
            targets = np.full(shape, np.nan, np.float32)
        targets[is_present] = present_values
        return targets

    def is_ground_truth(self, split: Split) -> bool:
        """Return whether the targets are valid for scoring, and not only for training.

        Args:
            split: The run's data.
        """
        return True

    def warp_target(self, target: Tensor, warp: Warp) -> Tensor:
        """Transform a batch's targets to match its cropped, shifted, rotated or mirrored images.

        By default, per-pixel targets are warped like the images and other targets are unchanged.
        Override it for a target that depends on position or direction.

        Args:
            target: Targets (N, ...).
            warp: Transform that was applied to the images.
        """
        is_per_pixel = target.ndim > 2 and target.shape[-2:] == (warp.source, warp.source)
        return warp.resample(target) if is_per_pixel else target

    @abstractmethod
    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        """Compute the loss of each chip, (N, ...). The framework excludes chips without a target.

        It may return a scalar instead, if it excludes targets equal to `IGNORE` itself.

        Args:
            output: Output of the head.
            target: Targets (N, ...).
        """

    def undo_view(self, output: Tensor, view: View) -> Tensor:
        """Map the output for a test-time view back to the frame of the original chip.

        Args:
            output: Output of the head for `view`.
            view: A view that `uses_view` accepts.
        """
        return output

    def undo_stretch(self, output: Tensor, factor: Tensor) -> Tensor:
        """Invert the range stretch that matched the chips to the training depression.

        By default, maps (N, C, H, W) are resampled to the frame of the original chip and other
        outputs are unchanged. Override it for an output that is a position or a length.

        Args:
            output: Output of the head, averaged over the task's views.
            factor: Factor by which each chip was stretched, (N,).
        """
        is_per_pixel = output.ndim == 4 and output.shape[2] > 1
        return stretch_range(output, 1 / factor, reflect=False) if is_per_pixel else output

    def uses_view(self, view: View) -> bool:
        """Return whether to include `view` in the average. The default accepts only `View()`.

        Args:
            view: One of the model's test-time views.
        """
        return view == View()

    def predict(self, output: Tensor) -> Tensor:
        """Convert the head's output to the prediction for users and `metrics`.

        By default, the output is returned unchanged.

        Args:
            output: Output of the head, averaged over the task's views.
        """
        return output

    def export(self, output: Tensor) -> Tensor:
        """Convert the head's output to the output of an ONNX file. Defaults to `predict`.

        Args:
            output: Output of the head, averaged over the task's views.
        """
        return self.predict(output)

    def create_metrics(self) -> Mapping[str, "Metric"]:
        """Create torchmetrics objects by name, for scores that are not per-chip means, like AUROC.

        Each is updated with the predictions and targets of the chips that have a target, and must
        compute a scalar. Unlike the scores from `metrics`, these have no confidence interval.
        """
        return {}

    def metrics(self, prediction: Tensor, target: Tensor) -> Mapping[str, Tensor | Ratio]:
        """Compute per-chip values (N,) by metric name, to be averaged over chips with a target.

        A pair of tensors defines a ratio: the sum of the first divided by the sum of the second.

        Args:
            prediction: Output of `predict`.
            target: Targets (N, ...).
        """
        return {}

    def for_scoring(self, prediction: np.ndarray, target: np.ndarray) -> np.ndarray:
        """Adjust the predictions for a whole test set before they are compared with the targets.

        Args:
            prediction: Output of `predict`.
            target: Targets (N, ...).
        """
        return prediction


def has_target(target: Tensor) -> Tensor:
    """Return a boolean mask (N,) of the chips whose target is not missing."""
    flat_target = target.reshape(len(target), -1)
    if flat_target.is_floating_point():
        return ~flat_target.isnan().any(1)
    return flat_target.amax(1) != IGNORE


def _replace_nans(target: Tensor) -> Tensor:
    """Replace NaN targets with 0. A NaN would reach the gradients even through a masked loss."""
    return target.nan_to_num() if target.is_floating_point() else target


def compute_mean_loss(
    loss_function: LossFunction, output: Tensor, target: Tensor, *, has_missing_targets: bool
) -> Tensor:
    """Compute the mean loss over the chips that have a target, without host synchronisation.

    Args:
        loss_function: A function with the contract of `Task.loss`.
        output: Output of the head.
        target: Targets (N, ...).
        has_missing_targets: Whether any chip of the run has no target for this task.

    Raises:
        UserError: If float targets may be missing and `loss_function` returns a scalar.
    """
    losses = loss_function(output, _replace_nans(target))
    if not has_missing_targets:
        return losses.mean()
    is_present = has_target(target)
    if losses.ndim == 0:
        if target.is_floating_point():
            raise UserError(
                f"Some chips have no target, so {loss_function} must return one value for each "
                "chip. For torch's losses, set reduction=none."
            )
        return torch.where(is_present.any(), losses, 0)
    chip_losses = losses.reshape(len(losses), -1).mean(1)
    return chip_losses.where(is_present, 0).sum() / is_present.sum().clamp(min=1)


def update_metrics(metrics: Iterable["Metric"], prediction: Tensor, target: Tensor) -> None:
    """Update each of `metrics` with the chips of a batch that have a target."""
    for metric in metrics:
        # Computed inside the loop, so that a task without torchmetrics never synchronises.
        is_present = has_target(target)
        if is_present.any():
            metric.update(prediction[is_present], target[is_present])


def compute_metric(name: str, metric: "Metric") -> float | None:
    """Return the value of `metric` and reset it, or return None if no chip had a target.

    Raises:
        UserError: If the value is not a tensor with one element.
    """
    if not metric.update_called:
        return None
    value = metric.compute()
    metric.reset()
    if not isinstance(value, Tensor) or value.numel() != 1:
        raise UserError(f"The metric {name} must compute one number, not {value}.")
    return float(value)


def compute_metric_ratios(task: Task, prediction: Tensor, target: Tensor) -> dict[str, Ratio]:
    """Compute the numerators (N,) and denominators (N,) of each metric of `task`.

    Both are 0 for a chip without a target.

    Raises:
        UserError: If a metric does not have one value per chip.
    """
    is_present = has_target(target)
    ratios = {}
    for name, value in task.metrics(prediction, _replace_nans(target)).items():
        # A plain per-chip value has a denominator of 1 for each chip with a target.
        numerators, denominators = value if isinstance(value, tuple) else (value, is_present)
        if numerators.numel() != len(target):
            raise UserError(
                f"The metric {name} must give one value for each chip, but gave "
                f"{numerators.numel()} for {len(target)} chips."
            )
        ratios[name] = (
            numerators.flatten().float().where(is_present, 0),
            denominators.flatten().float() * is_present,
        )
    return ratios
