"""Tests of test-time augmentation views and input preprocessing."""

import torch
from helpers import build_test_network

from sarmtl.tasks import View, build_tasks
from sarmtl.tasks.tta import get_default_views
from sarmtl.transforms import scaling
from sarmtl.transforms.geometric import shift_and_rotate


def test_remove_spikes_caps_isolated_pixel_and_keeps_bright_region():
    chip = torch.ones(1, 1, 16, 16)
    chip[..., 8:10, 8:10] = 50
    expected = chip.clone()
    chip[..., 3, 3] = 50
    expected[..., 3, 3] = 2
    assert torch.equal(scaling.remove_spikes(chip), expected)


def test_suppress_clutter_is_independent_of_clutter_level():
    chips = torch.rand(2, 1, 40, 40) * torch.tensor([0.05, 0.3]).view(2, 1, 1, 1)
    chips[..., 14:26, 14:26] = 1
    first, second = scaling.suppress_clutter(chips, 0.5)
    assert torch.equal(first, second)
    assert torch.equal(first > 0, chips[0] == 1)


def test_shift_and_rotate_rotates_about_centre():
    chip = torch.rand(2, 1, 10, 10)
    assert torch.equal(shift_and_rotate(chip, 0), chip)
    assert torch.equal(shift_and_rotate(chip, 90), chip.rot90(1, (2, 3)))


def test_shift_precedes_rotation_and_uses_reflection_padding():
    chip = torch.rand(2, 1, 10, 10)
    shifted = shift_and_rotate(chip, 0, (2, -1))
    assert torch.equal(shifted[..., 2:, :-1], chip[..., :-2, 1:])
    assert torch.equal(shifted[..., 0, :-1], chip[..., 2, 1:])
    assert torch.equal(shift_and_rotate(chip, 90, (2, -1)), shifted.rot90(1, (2, 3)))


def test_rotated_views_have_distinct_shifts_and_are_not_used_for_masks():
    network = build_test_network(
        "compact", mask_label_count=3, spec={"mirror": True, "turn": 8, "shift_turned": True}
    )
    views = get_default_views(network.spec)
    assert views[:2] == [View(), View(mirrored=True)]
    assert len({view.shift for view in views[2:]} - {(0, 0)}) == 4
    unshifted_views = get_default_views(network.spec.model_copy(update={"shift_turned": False}))
    assert [View(view.mirrored, view.degrees) for view in views] == unshifted_views
    segmentation_task = build_tasks(network.spec.tasks)["segmentation"]
    assert list(filter(segmentation_task.uses_view, [*views, View(shift=(1, 0))])) == views[:2]
