"""The augmentation pipeline, which turns stored windows into a batch of training crops."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from torch import Generator, Tensor

from sarmtl.errors import UserError
from sarmtl.settings import Augment, ChannelFormat
from sarmtl.transforms.geometric import Warp, find_far_edge, sample_warp
from sarmtl.transforms.magnitudes import apply_to_magnitudes, extract_magnitudes
from sarmtl.transforms.radiometric import augment_magnitudes
from sarmtl.transforms.random_sampling import sample_zero_inflated_uniform

IMAGE = "image"

Batch = dict[str, Tensor]
"""Crops (N, C, S, S) under `image`, and each task's targets under the task's name."""

Augmentation = Callable[[Batch, Generator], Batch | Warp]
"""A function that returns an augmented batch, or a `Warp` to apply to images and targets."""

TargetWarps = Mapping[str, Callable[[Tensor, Warp], Tensor]]
"""The function that applies a `Warp` to each task's targets, by task name."""


def warp_batch(batch: Batch, warp: Warp, target_warps: TargetWarps) -> Batch:
    """Apply `warp` to the images and to each task's targets.

    Images become float32. Integer and boolean targets become int64, as losses require.
    """
    targets = {}
    for name, warp_target in target_warps.items():
        target = warp_target(batch[name], warp)
        targets[name] = target if target.is_floating_point() else target.long()
    return {IMAGE: warp.resample(batch[IMAGE]).float(), **targets}


def augment_batch(
    windows: Batch,
    crop_size: int,
    settings: Augment,
    generator: Generator,
    target_warps: TargetWarps,
    channel_format: ChannelFormat = "magnitude",
    custom_augmentations: Sequence[Augmentation] = (),
    mix_with_clutter: Callable[[Batch, Generator], Batch] | None = None,
) -> Batch:
    """Extract one crop from each window, with independently sampled augmentations.

    Args:
        windows: Batch whose images are at least as large as `compute_window_size` returns.
        crop_size: Edge length of the crops, in pixels.
        settings: Settings of the built-in augmentations.
        generator: Source of all random numbers, on the batch's device.
        target_warps: Function that warps each task's targets, by task name.
        channel_format: Meaning of the image channels.
        custom_augmentations: The user's augmentations. They are applied last, to magnitudes of at
            most 1.
        mix_with_clutter: Applied between the geometric and the radiometric augmentations. It may
            append crops to the batch.

    Raises:
        UserError: If a custom augmentation returns neither a batch nor a `Warp`.
    """
    batch_size = len(windows[IMAGE])
    window_size = windows[IMAGE].shape[-1]
    warp = sample_warp(batch_size, window_size, crop_size, settings, generator)
    if settings.shorten_shadow:
        far_edge = find_far_edge(extract_magnitudes(windows[IMAGE], channel_format))
        shortening = sample_zero_inflated_uniform(batch_size, settings.shorten_shadow, generator)
        warp = replace(warp, shorten=shortening, far_edge=far_edge)
    batch = warp_batch(windows, warp, target_warps)
    if mix_with_clutter:
        batch = mix_with_clutter(batch, generator)
    batch[IMAGE] = apply_to_magnitudes(
        batch[IMAGE],
        channel_format,
        lambda magnitudes: augment_magnitudes(magnitudes, settings, generator),
    )
    for augmentation in custom_augmentations:
        result = augmentation(batch, generator)
        if isinstance(result, Warp):
            batch = warp_batch(batch, result, target_warps)
        elif isinstance(result, dict):
            batch = result
        else:
            raise UserError(
                f"The augmentation {augmentation} must return its batch, or a Warp, but returned "
                f"{type(result).__name__}."
            )
    return batch
