"""Extraction of target-free training patches from the scenes in `data.clutter`."""

import math
from collections.abc import Iterator

import numpy as np
import torch

from sarmtl.data.intensity import SINGLE_LOOK_SPREAD
from sarmtl.data.scenes import TILE_SIZE, Tile
from sarmtl.errors import UserError, format_bullets
from sarmtl.loading.unlabelled import list_unlabelled_chips
from sarmtl.settings import Data
from sarmtl.transforms.clutter_patches import PATCH_MARGIN, ClutterPatchBank
from sarmtl.transforms.peaks import find_peaks

_MAX_TOTAL_PIXELS = 64 * 2**20  # Summed over all patches and channels.
_MIN_RESERVOIR_SIZE = 64  # Patches.
_PIXELS_PER_RANDOM_PATCH = 100**2  # One random patch is sampled per this area of a tile.
_CLIP_PERCENTILE = 99.8  # An 8-bit rendering of a tile would saturate at this percentile.


def _generate_patches(
    tile: Tile, patch_size: int, generator: np.random.Generator
) -> Iterator[np.ndarray]:
    """Yield float16 patches in [0, 1] from a tile, or none if it is too small or all zero."""
    pixels = tile.pixels.astype(np.float32)
    max_offsets = np.subtract(pixels.shape[1:], patch_size)
    is_valid = np.ones(pixels.shape[1:], bool) if tile.valid is None else tile.valid
    # Every third row and column is enough to estimate the clip level.
    sampled_pixels = pixels[:, ::3, ::3][:, is_valid[::3, ::3]]
    if max_offsets.min() < 0 or not sampled_pixels.size:
        return
    clip_level = np.percentile(sampled_pixels, _CLIP_PERCENTILE)
    if not clip_level:
        return

    valid_mask = None if tile.valid is None else torch.tensor(is_valid)
    peak_centres = find_peaks(torch.from_numpy(pixels.mean(0)), valid_mask).numpy().astype(int)
    random_count = math.ceil(pixels[0].size / _PIXELS_PER_RANDOM_PATCH)
    random_centres = generator.integers(0, max_offsets + 1, (random_count, 2)) + patch_size // 2
    random_centres = random_centres[is_valid[*random_centres.T]]

    crop_patches = tile.create_cropper(patch_size, "magnitude")
    for patch in crop_patches(np.concatenate([peak_centres, random_centres])):
        yield np.minimum(patch / clip_level, 1).astype(np.float16)


def load_clutter_patches(data: Data, crop_size: int, channel_count: int) -> ClutterPatchBank:
    """Load clutter patches centred on every peak of local contrast and on random positions.

    The peaks are the detector's candidates. The patches do not depend on the run's seed.

    Args:
        data: Data settings, which name the clutter directory and the bands to read.
        crop_size: Edge length of the network's input, in pixels.
        channel_count: Number of channels of the training chips.

    Raises:
        UserError: If a scene is unreadable or has another number of channels, or if no scene
            yields a patch.
    """
    scenes_by_dataset = list_unlabelled_chips(
        Data(root=data.clutter, variable=data.variable), None, includes_scenes=True
    )
    pixel_settings = data.extract_pixel_settings().model_copy(update={"channels": "magnitude"})
    patch_size = crop_size + 2 * PATCH_MARGIN
    tile_size = max(TILE_SIZE, 2 * patch_size)
    generator = np.random.default_rng(0)

    def generate_tiles() -> Iterator[Tile]:
        for dataset, chips in scenes_by_dataset.items():
            for chip in chips:
                scene = dataset.open_scene(chip, pixel_settings, SINGLE_LOOK_SPREAD)
                for tile in scene.generate_tiles((0, 0), (tile_size, tile_size)):
                    if len(tile.pixels) != channel_count:
                        raise UserError(
                            f"{chip.path}: has {len(tile.pixels)} channels, but the training chips "
                            f"have {channel_count}."
                        )
                    yield tile

    all_patches = (
        patch
        for tile in generate_tiles()
        for patch in _generate_patches(tile, patch_size, generator)
    )
    max_patch_count = max(_MAX_TOTAL_PIXELS // (channel_count * patch_size**2), _MIN_RESERVOIR_SIZE)
    patches = _sample_reservoir(all_patches, max_patch_count, generator)

    errors = [
        error for dataset in scenes_by_dataset for error in dataset.folder.errors + dataset.refused
    ]
    if errors:
        raise UserError(f"These files of data.clutter cannot be read:{format_bullets(errors)}")
    if not patches:
        raise UserError(
            f"data.clutter needs scenes of at least {patch_size}×{patch_size} pixels that are not "
            "all zero."
        )
    return ClutterPatchBank(torch.from_numpy(np.stack(patches)))


def _sample_reservoir(
    patches: Iterator[np.ndarray], max_count: int, generator: np.random.Generator
) -> list[np.ndarray]:
    """Return a uniform random sample of at most `max_count` patches, in one pass."""
    reservoir: list[np.ndarray] = []
    for seen_count, patch in enumerate(patches, start=1):
        if len(reservoir) < max_count:
            reservoir.append(patch)
            continue
        index = generator.integers(seen_count)
        if index < max_count:
            reservoir[index] = patch
    return reservoir
