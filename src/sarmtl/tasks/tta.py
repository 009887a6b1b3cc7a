"""Test-time augmentation and depression matching, shared by validation, inference and export."""

from collections.abc import Mapping, Sequence
from functools import reduce
from itertools import product

import torch
from torch import Tensor

from sarmtl.models.network import FEATURE_OUTPUTS, Network, NetworkSpec, Outputs
from sarmtl.notes import Note, NoteKind, create_note
from sarmtl.task_names import RECOGNITION
from sarmtl.tasks import Task, View
from sarmtl.transforms.depression import (
    compute_range_stretch,
    is_outside_covered_range,
    is_steep,
    stretch_range,
)
from sarmtl.transforms.geometric import shift_and_rotate

# A strided network's output depends on the target's position relative to the stride grid. Each of
# these shifts puts it at a different position.
_ROTATED_VIEW_SHIFTS = (2, 2), (-2, -2), (4, 4), (-3, 1)


def is_spatial_shape(shape: Sequence[int]) -> bool:
    """Return whether `shape`, of one chip's output, ends in two equal spatial dimensions."""
    return len(shape) > 1 and shape[-1] == shape[-2] > 1


def get_default_views(spec: NetworkSpec) -> list[View]:
    """Return the test-time views that `spec` enables. The first is the identity view."""
    mirror_options = (False, True) if spec.mirror else (False,)
    views = [View(mirrored) for mirrored in mirror_options]
    if spec.turn:
        rotations = product((spec.turn, -spec.turn), mirror_options)
        for index, (degrees, mirrored) in enumerate(rotations):
            shift = _ROTATED_VIEW_SHIFTS[index] if spec.shift_turned else (0, 0)
            views.append(View(mirrored, degrees, shift))
    return views


def convert_depressions(spec: NetworkSpec, depressions: Sequence[float] | None) -> Tensor | None:
    """Convert depression angles to a tensor (N,), if they affect the result for any chip.

    Returns:
        None if no chip would be stretched, marked as steep or outside the covered range.
    """
    if spec.depression is None or depressions is None:
        return None
    angles = torch.tensor(depressions, dtype=torch.float32)
    is_affected = compute_range_stretch(angles, spec.depression) != 1
    is_affected |= is_outside_covered_range(angles, spec.covered_depression)
    if spec.steep:
        is_affected |= is_steep(angles, spec.depression)
    return angles if is_affected.any() else None


def create_depression_notes(spec: NetworkSpec, depressions: Sequence[float]) -> list[Note]:
    """Create notes that count the chips that are stretched, marked as steep or not covered."""
    angles = convert_depressions(spec, depressions)
    if angles is None or spec.depression is None:
        return []
    # For example "17°", or "15° to 17°".
    training_angles = " to ".join(dict.fromkeys(f"{angle:g}°" for angle in spec.depression))
    notes = []

    def add_note(chip_mask: Tensor, text: str) -> None:
        count = int(chip_mask.sum())
        if count:
            notes.append(create_note(NoteKind.DEPRESSION, count, text))

    add_note(
        compute_range_stretch(angles, spec.depression) != 1,
        f" chips were stretched in range to match the training depression of {training_angles}.",
    )
    if spec.steep:
        add_note(
            is_steep(angles, spec.depression),
            f" chips were marked as steeper than the training depression of {training_angles}.",
        )
    if spec.covered_depression:
        minimum, maximum = spec.covered_depression
        add_note(
            is_outside_covered_range(angles, spec.covered_depression),
            f" chips lie outside the depressions of {minimum:.0f}° to {maximum:.0f}° that the "
            "recipe covers, so none of them has the status ok.",
        )
    return notes


def match_depressions(
    spec: NetworkSpec, chips: Tensor, depressions: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Stretch chips in range to match the training depression.

    Returns:
        The stretched chips, and the boolean mask (N,) for `add_steep_offset`. The mask is None if
        `depressions` is None, or if the network was trained without `augment.steep`.
    """
    if depressions is None or spec.depression is None:
        return chips, None
    depressions = depressions.to(chips.device)
    stretch = compute_range_stretch(depressions, spec.depression)
    chips = stretch_range(chips, stretch, interpolate=spec.channels.channels == "magnitude")
    steep = is_steep(depressions, spec.depression) if spec.steep else None
    return chips, steep


def prepare_backbone_input(network: Network, chips: Tensor, depressions: Tensor | None) -> Tensor:
    """Stretch the chips in range, scale them, and add an offset to steep-depression chips."""
    chips, steep = match_depressions(network.spec, chips, depressions)
    return network.mark_steep_chips(network.scale_input(chips), steep)


def _apply_view(chips: Tensor, view: View) -> Tensor:
    if view.moved:
        chips = shift_and_rotate(chips, view.degrees, view.shift)
    return chips.flip(3) if view.mirrored else chips


def _average_tensors(tensors: Sequence[Tensor]) -> Tensor:
    if len(tensors) == 1:
        return tensors[0]
    return reduce(torch.add, tensors) / len(tensors)


def average_views(
    network: Network,
    tasks: Mapping[str, Task],
    chips: Tensor,
    views: Sequence[View],
    depressions: Tensor | None = None,
    *,
    with_features: bool = False,
) -> Outputs:
    """Run test-time augmentation, averaging each task's output over the views that it uses.

    Args:
        network: Network with a head for each of `tasks`.
        tasks: Tasks by name.
        chips: Unscaled crops (N, C, crop, crop).
        views: Test-time views.
        depressions: Output of `convert_depressions`.
        with_features: Whether to add the `FEATURE_OUTPUTS`. Like those of the training chips, they
            come from the identity view, without the offset that marks a steep chip.

    Returns:
        Outputs by task name, in the frame of `chips`. A task that uses no view is omitted.
    """
    chips, steep = match_depressions(network.spec, chips, depressions)
    unmarked_chips = network.scale_input(chips)
    scaled_chips = network.mark_steep_chips(unmarked_chips, steep)
    feature_names = FEATURE_OUTPUTS if with_features else ()
    features: Outputs = {}
    outputs_by_task: dict[str, list[Tensor]] = {name: [] for name in tasks}
    for view in views:
        task_names = [name for name, task in tasks.items() if task.uses_view(view)]
        if not task_names:
            continue
        view_feature_names = feature_names if view == View() and steep is None else ()
        view_outputs = network.compute_outputs(
            _apply_view(scaled_chips, view), [*task_names, *view_feature_names]
        )
        features |= {name: view_outputs[name] for name in view_feature_names}
        for name in task_names:
            outputs_by_task[name].append(tasks[name].undo_view(view_outputs[name], view))
    if with_features and not features:
        features = network.compute_outputs(unmarked_chips, [RECOGNITION, *feature_names])
    mean_outputs = {
        name: _average_tensors(outputs) for name, outputs in outputs_by_task.items() if outputs
    }
    if depressions is not None and network.spec.depression is not None:
        stretch = compute_range_stretch(depressions, network.spec.depression)
        mean_outputs = {
            name: tasks[name].undo_stretch(mean, stretch) for name, mean in mean_outputs.items()
        }
    return features | mean_outputs
