"""Resolve `data.crop=auto` and `data.shrink=auto` from the chip sizes, ignoring test chips."""

import math
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from sarmtl.data import speckle
from sarmtl.data.channels import compute_mean_magnitude
from sarmtl.data.chip import Selection
from sarmtl.data.conversion import ChipImage
from sarmtl.data.cropping import crop_centre
from sarmtl.data.dataset import Dataset
from sarmtl.errors import UserError
from sarmtl.notes import NoteKind, create_note
from sarmtl.settings import PixelSettings

_MIN_CROP_SIZE = 32
_MAX_CROP_SIZE = 256
_CROP_PERCENTILE = 90  # The percentage of chips that fit entirely in the crop.
_MIN_SHRINK_FACTOR = 1.5
# The maximum number of chips that are decoded to resolve each setting.
_CROP_SAMPLE_COUNT = 400
_SHRINK_SAMPLE_COUNT = 64


def _sample_images(
    dataset: Dataset, selection: Selection, settings: PixelSettings, max_count: int
) -> Iterator[ChipImage]:
    """Yield at most `max_count` evenly spaced images that are not test or unknown chips."""
    assignments = zip(selection.chips, selection.parts, strict=True)
    chips = [chip for chip, split_name in assignments if split_name not in ("test", "unknown")]
    for chip in chips[:: len(chips) // max_count + 1]:
        with suppress(UserError):  # `decode_chips` reports all unreadable chips together.
            yield dataset.read_image(chip, settings)


def choose_crop_size(
    dataset: Dataset, selection: Selection, settings: PixelSettings, shrink: float
) -> tuple[int, int]:
    """Resolve `data.crop=auto` from a sample of the chips.

    Returns:
        The crop size, a multiple of 8 that contains most chips entirely, and the maximum useful
        window size. The latter is the size of the largest chip plus a border of about 2 pixels,
        rounded to an even number. A larger window would add only padding.
    """
    images = _sample_images(dataset, selection, settings, _CROP_SAMPLE_COUNT)
    sizes = [round(max(image.pixels.shape[1:]) / shrink) for image in images]
    if not sizes:
        sizes = [0]
    typical_size = np.percentile(sizes, _CROP_PERCENTILE)
    crop_size = int(np.clip(8 * math.ceil(typical_size / 8), _MIN_CROP_SIZE, _MAX_CROP_SIZE))
    max_padded_size = 2 * (max(sizes) // 2 + 2)
    return crop_size, max(crop_size, max_padded_size)


def choose_shrink_factor(
    dataset: Dataset, selection: Selection, settings: PixelSettings, crop_size: int | str
) -> float:
    """Resolve `data.shrink=auto`, and add a note to `selection` if the chips are downscaled.

    The factor is 1 unless the chips share one large size and their speckle correlation indicates
    upscaling. All chips use the same factor, because a per-chip factor would depend on the chip's
    `speckle.measure_grain`, which leaks its class.
    """
    grains = []
    shapes = set()
    for image in _sample_images(dataset, selection, settings, _SHRINK_SAMPLE_COUNT):
        shape = image.pixels.shape[1:]
        shapes.add(shape)
        if isinstance(crop_size, str) or len(shapes) > 1 or min(shape) < 2 * crop_size:
            return 1
        plane = compute_mean_magnitude(image.pixels, settings.channels)
        grains.append(speckle.measure_grain(crop_centre(plane, 2 * crop_size)))
    if not grains:
        return 1
    factor = speckle.estimate_enlargement(float(np.median(grains)))
    if factor < _MIN_SHRINK_FACTOR:
        return 1
    max_factor = min(shapes.pop()) / int(crop_size)
    factor = round(min(factor, max_factor), 1)
    text = (
        "The speckle indicates that the chips were upscaled, so they were downscaled by a factor "
        f"of {factor:g} for the crop to contain the whole target. data.shrink=1 keeps their size."
    )
    selection.notes.append(create_note(NoteKind.ADJUSTMENT, text))
    return factor
