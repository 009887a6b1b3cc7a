"""Augmentation with real clutter: chips pasted into clutter patches, and target-free patches."""

import math

import torch
from torch import Generator, Tensor
from torch.nn import functional

from sarmtl.transforms.geometric import Warp
from sarmtl.transforms.random_sampling import sample_shifts, sample_symmetric_uniform

PATCH_MARGIN = 4
"""Pixels by which a patch exceeds the crop at each edge. It is also the maximum random shift."""

_PASTED_FRACTION = 0.5  # Fraction of a batch that is pasted into clutter.
_TARGET_FREE_FRACTION = 0.25  # Number of appended crops, relative to the batch size.
# Radius of the pasted region, relative to the crop size.
_MIN_PASTE_RADIUS = 0.3
_MAX_PASTE_RADIUS = 0.55
_FEATHER_WIDTH = 10  # Pixels.
_MAX_GAIN_JITTER = 1.3


def _estimate_median(images: Tensor) -> Tensor:
    """Return the median (N, C, 1, 1) of every third row and column."""
    return images[..., ::3, ::3].flatten(2).median(2).values[..., None, None]


class ClutterPatchBank:
    """A collection of target-free patches from real scenes."""

    def __init__(self, patches: Tensor) -> None:
        """Initialise the bank.

        Args:
            patches: Magnitudes (N, C, S, S), where 1 is the scene's saturation level. S is the crop
                size plus twice `PATCH_MARGIN`.
        """
        self.patches = patches

    def sample_crops(self, count: int, generator: Generator) -> Tensor:
        """Return `count` randomly shifted and mirrored clutter crops, on the generator's device."""
        patch_size = self.patches.shape[-1]
        crop_size = patch_size - 2 * PATCH_MARGIN
        device = generator.device
        self.patches = self.patches.to(device)
        indices = torch.randint(len(self.patches), (count,), generator=generator, device=device)
        down = sample_shifts(count, PATCH_MARGIN, generator)
        right = sample_shifts(count, PATCH_MARGIN, generator)
        mirror = torch.where(sample_symmetric_uniform(count, 1, generator) < 0, -1, 1)
        warp = Warp(patch_size, crop_size, mirror=mirror, down=down, right=right)
        return warp.resample(self.patches[indices]).float()

    def paste(self, crops: Tensor, generator: Generator) -> Tensor:
        """Blend the centre of each crop (N, C, S, S) into a random clutter patch.

        Each crop is first scaled to the level of its patch. This gain clips most of the target, as
        an 8-bit scene would. The blended region is a disc, and does not depend on any mask.
        """
        count = len(crops)
        crop_size = crops.shape[-1]
        clutter = self.sample_crops(count, generator)

        # The level to match lies between the patch's darkest region and its median. The weight is
        # uniform in [-0.2, 1.2] before clamping, so it is 0 or 1 with a probability of 1/7 each.
        min_level = functional.avg_pool2d(clutter, crop_size // 4).amin((2, 3), keepdim=True)
        median_weight = sample_symmetric_uniform(count, 0.7, generator).add(0.5).clamp(0, 1)
        clutter_level = min_level.lerp(_estimate_median(clutter), median_weight)
        # Adding 2% of the mean limits the gain of a crop whose median is 0.
        crop_level = _estimate_median(crops) + crops.mean((2, 3), keepdim=True) / 50 + 1e-30
        gain = clutter_level / crop_level
        gain_jitter = sample_symmetric_uniform(count, math.log(_MAX_GAIN_JITTER), generator).exp()
        scaled_crops = (crops * gain * gain_jitter).clamp(max=1)

        mean_radius = (_MIN_PASTE_RADIUS + _MAX_PASTE_RADIUS) / 2
        max_deviation = (_MAX_PASTE_RADIUS - _MIN_PASTE_RADIUS) / 2
        radius_deviation = sample_symmetric_uniform(count, max_deviation, generator)
        radius = crop_size * (mean_radius + radius_deviation)
        coordinates = torch.arange(crop_size, device=crops.device) - (crop_size - 1) / 2
        distance = coordinates[:, None].hypot(coordinates)
        opacity = ((radius - distance) / _FEATHER_WIDTH).add(0.5).clamp(0, 1)
        return clutter.lerp(scaled_crops, opacity)

    def mix_into_batch(self, crops: Tensor, generator: Generator) -> Tensor:
        """Paste the first half of `crops` into clutter, and append target-free crops."""
        pasted_count = round(len(crops) * _PASTED_FRACTION)
        target_free_count = math.ceil(len(crops) * _TARGET_FREE_FRACTION)

        # Some target-free crops get a chip's corner clutter blended in, so that the network cannot
        # use the blending boundary as evidence of a target. `roll` moves the corners to the centre.
        corner_count = target_free_count // 4 + 1
        half_size = crops.shape[-1] // 2
        corners = crops[-corner_count:].roll((half_size, half_size), (2, 3))
        pasted = self.paste(torch.cat([crops[:pasted_count], corners]), generator)
        pasted_targets, pasted_corners = pasted.tensor_split([pasted_count])

        clutter = self.sample_crops(target_free_count - len(pasted_corners), generator)
        return torch.cat([pasted_targets, crops[pasted_count:], pasted_corners, clutter])
