"""Post-process network outputs for adjusted chips, and summarise the adjustments."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from sarmtl.errors import UserError
from sarmtl.inference.adjustment.corrections import Adjustment, Adjustments, UserCorrections
from sarmtl.inference.runner import Arrays, Runner
from sarmtl.ood.statuses import NO_TARGET, OK, STATUS, STATUSES, UNFAMILIAR
from sarmtl.task_names import RECOGNITION, SEGMENTATION
from sarmtl.tasks import Task
from sarmtl.tasks.azimuth import Azimuth
from sarmtl.tasks.tta import is_spatial_shape

# `check_scales` raises an error if at least this fraction of the scale estimates is unreliable,
# because other chips in the same call were then probably resized without being detected.
_MAX_UNRELIABLE_FRACTION = 0.2
_MIN_UNRELIABLE_COUNT = 4  # Fewer unreliable estimates can occur by chance.


def is_output_undefined(
    task_name: str, task: Task, output: np.ndarray, adjustment: Adjustment
) -> bool:
    """Return whether a task's `output` for one adjusted chip cannot be mapped back to the input."""
    if task_name == SEGMENTATION:
        return False
    if isinstance(task, Azimuth):
        # Azimuth is relative to the look direction, so scale and centring do not affect it.
        return adjustment.is_mirror_unknown
    # A task overrides `warp_target` if its target depends on the geometry of the crop.
    overrides_warp_target = type(task).warp_target is not Task.warp_target
    is_spatial = is_spatial_shape(output.shape) or overrides_warp_target
    return is_spatial and adjustment.is_geometric


def postprocess_outputs(
    runner: Runner,
    outputs: Arrays,
    crops: np.ndarray,
    depressions: Sequence[float],
    adjustments: Adjustments,
) -> None:
    """Update `outputs` in place to reflect the uncertainty of each crop's adjustment.

    If a crop may be mirrored, its class logits are averaged over both mirror images. If its scale
    is uncertain, the status `ok` becomes `unfamiliar`. Outputs for which `is_output_undefined` is
    true become NaN.

    Args:
        runner: The model that computed `outputs`.
        outputs: Predictions by task name.
        crops: Adjusted crops of shape (N, C, crop, crop).
        depressions: Depression angle of each crop, in degrees.
        adjustments: The adjustments applied to the crops.
    """
    rows = [row for row, adjustment in adjustments.items() if adjustment.is_mirror_unknown]
    if rows and not runner.spec.mirror:
        views = [*runner.views, *(view._replace(mirrored=True) for view in runner.views)]
        averaged = runner.run(crops[rows], [RECOGNITION], views, [depressions[row] for row in rows])
        outputs[RECOGNITION][rows] = averaged[RECOGNITION]
    for row, adjustment in adjustments.items():
        if adjustment.is_scale_uncertain and outputs[STATUS][row] == STATUSES.index(OK):
            outputs[STATUS][row] = STATUSES.index(UNFAMILIAR)
        if not adjustment.is_geometric:
            continue
        for name in outputs.keys() & runner.tasks.keys():
            if is_output_undefined(name, runner.tasks[name], outputs[name][row], adjustment):
                outputs[name] = outputs[name].astype(np.float32, copy=False)
                outputs[name][row] = np.nan


class AdjustmentSummary:
    """Counts of the adjustments applied during one prediction or evaluation call.

    The counts never affect a prediction, but `check_scales` may raise an error based on them.
    """

    def __init__(self, stated: UserCorrections) -> None:
        """Create an empty summary for a call with the user-specified corrections `stated`."""
        self._is_scale_stated = stated.scale is not None
        self._step_counts = Counter[str]()
        self._adjusted_count = 0
        self._unknown_mirror_count = 0
        self._target_count = 0
        self._unreliable_scales: list[float] = []

    def add_batch(
        self,
        adjustments: Adjustments,
        steps_by_row: Mapping[int, list[str]],
        statuses: np.ndarray | None,
    ) -> None:
        """Add a batch of chips to the counts.

        Args:
            adjustments: The adjustments applied to the chips.
            steps_by_row: The result of `ImageBatch.describe_steps`.
            statuses: Each chip's index in `STATUSES`, or None if the model predicts no status.
        """
        self._adjusted_count += len(steps_by_row)
        for steps in steps_by_row.values():
            # Strip the per-chip offsets and factors, so that steps are counted by type.
            self._step_counts.update(re.sub(r"(centred|resized).*", r"\1", step) for step in steps)
        self._unknown_mirror_count += sum(value.is_mirror_unknown for value in adjustments.values())
        if statuses is None:
            return
        has_target = statuses != STATUSES.index(NO_TARGET)
        self._target_count += int(has_target.sum())
        # A scale below 1 counts as unreliable, because most downscaling is undetectable.
        self._unreliable_scales += [
            adjustment.measured_scale
            for row, adjustment in adjustments.items()
            if has_target[row] and (adjustment.is_scale_uncertain or adjustment.measured_scale < 1)
        ]

    def check_scales(self) -> None:
        """Raise `UserError` if too many chips have an unreliable scale estimate."""
        unreliable_count = len(self._unreliable_scales)
        threshold = max(_MAX_UNRELIABLE_FRACTION * self._target_count, _MIN_UNRELIABLE_COUNT)
        if self._is_scale_stated or unreliable_count < threshold:
            return
        low, median, high = np.quantile(self._unreliable_scales, [0.1, 0.5, 0.9])
        raise UserError(
            f"{unreliable_count:,} of {self._target_count:,} chips were resized: their median "
            f"scale is {median:.2f} times that of the training chips (10th to 90th percentile: "
            f"{low:.2f} to {high:.2f}), but the factor cannot be estimated reliably per chip. Use "
            "the original chips, or specify the scale:\n"
            "  scale=NUMBER (in a command, --scale NUMBER) if all were resized by that factor\n"
            "  scale=estimate (--scale estimate) to accept the estimate for each chip\n"
            "  scale=1 (--scale 1) if they were not resized"
        )

    def build_notes(self) -> list[str]:
        """Return user-facing notes that summarise the adjustments."""
        notes = []
        if self._adjusted_count:
            steps = ", ".join(
                f"{count:,} {step}" for step, count in self._step_counts.most_common()
            )
            notes.append(
                f"{self._adjusted_count:,} chips were adjusted to match the training chips: "
                f"{steps}."
            )
        if self._unknown_mirror_count:
            notes.append(
                f"{self._unknown_mirror_count:,} chips were reoriented by their shadow direction, "
                "which does not determine mirroring, so any azimuth is withheld. Use --orientation "
                "to specify how they are stored."
            )
        return notes
