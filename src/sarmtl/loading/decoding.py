"""Decode chip records into a `ChipSet`."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from tqdm import tqdm

from sarmtl.data.channels import compute_magnitudes, compute_mean_magnitude
from sarmtl.data.chip import Chip, ChipSet
from sarmtl.data.cropping import compute_crop_slices, crop_centre, downscale_planes
from sarmtl.data.dataset import Dataset
from sarmtl.data.duplicates import perceptual_hash
from sarmtl.data.duplicates.deduplication import build_object_keys
from sarmtl.data.duplicates.matching import ImageFingerprints, compute_pixel_digest
from sarmtl.errors import UserError, format_bullets
from sarmtl.io.cache import Arrays, load_or_build_arrays
from sarmtl.io.masks import SHADOW, TARGET, UNLABELLED
from sarmtl.parallel import map_in_processes
from sarmtl.settings import DERIVED_MASKS, ChannelFormat, PixelSettings

_MAX_ERROR_COUNT = 200  # One wrong setting fails every chip, so decoding stops early.


@dataclass(frozen=True)
class DecodingOptions:
    """The options of `decode_chips`.

    Attributes:
        pixel_settings: The band selection, intensity scale and channel format.
        crop_size: The edge length of the network's input, for `ChipSet.cropped_pixel_counts`.
        window_size: The edge length of the stored square window.
        mask_source: `derived`, any other string for ground-truth masks, or None for no masks.
        shrink: The factor by which each chip is downscaled before cropping.
        is_lenient: True if an unknown intensity scale is estimated later; see `decode_chip`.
        transposed: True if the chips are for a model that was trained on transposed files.
        rejects_power: True to apply `check_not_power`.
    """

    pixel_settings: PixelSettings
    crop_size: int
    window_size: int
    mask_source: str | None
    shrink: float = 1
    is_lenient: bool = False
    transposed: bool = False
    rejects_power: bool = False


def compute_image_hashes(
    image: np.ndarray, channel_format: ChannelFormat
) -> tuple[str, np.ndarray]:
    """Return the pixel digest and the signature of the magnitudes of `image` (C, H, W)."""
    digest = compute_pixel_digest(compute_magnitudes(image, channel_format))
    signature = perceptual_hash.compute_signature(compute_mean_magnitude(image, channel_format))
    return digest, signature


def build_fingerprints(
    dataset: Dataset, chips: Sequence[Chip], digests: Sequence[str], signatures: np.ndarray
) -> ImageFingerprints:
    """Build the fingerprints of `chips` from the results of `compute_image_hashes`."""
    return ImageFingerprints(
        digests, [chip.name for chip in chips], signatures, build_object_keys(dataset, chips)
    )


def check_not_power(dataset: Dataset, may_be_power: Sequence[bool]) -> None:
    """Raise UserError if `ChipImage.may_be_power` is true for more than half of the chips."""
    if 2 * sum(may_be_power) > len(may_be_power):
        raise UserError(
            f"The chips of {dataset.root} have the speckle of power, which is too strong for "
            "magnitudes. Specify their scale with data.intensity_scale=power or "
            "data.intensity_scale=magnitude."
        )


def _count_cropped_pixels(region: np.ndarray, crop_size: int) -> tuple[int, int]:
    """Return the number of true pixels of `region` outside the centre crop, and their total."""
    crop_slices, _ = compute_crop_slices(region.shape, crop_size)
    total_count = int(np.count_nonzero(region))
    return total_count - int(np.count_nonzero(region[crop_slices])), total_count


def _flag_bright_pixels(plane: np.ndarray) -> np.ndarray:
    """Return a mask of likely target pixels: near the peak, and far above the clutter."""
    return np.asarray(plane > max(float(plane.max()) / 2, 5 * float(plane.mean())))


def _describe_mask(mask: np.ndarray, options: DecodingOptions) -> tuple[Arrays, tuple[int, int]]:
    """Downscale a ground-truth mask, and return its window and digest, and its cropped pixels."""
    mask = np.asarray(downscale_planes(mask[None], options.shrink, smooth=False)[0], np.uint8)
    values = {
        "masks": crop_centre(mask, options.window_size, UNLABELLED),
        "mask_digests": np.array(hashlib.sha256(mask.tobytes()).hexdigest()[:20]),
    }
    return values, _count_cropped_pixels((mask == TARGET) | (mask == SHADOW), options.crop_size)


def _decode_row(dataset: Dataset, options: DecodingOptions, chip: Chip) -> Arrays | UserError:
    """Return the row of `chip` in each array of `_decode_arrays`, or the decoding error."""
    channel_format = options.pixel_settings.channels
    mask = None
    try:
        decoded = dataset.read_image(chip, options.pixel_settings, is_lenient=options.is_lenient)
        if options.mask_source not in (None, DERIVED_MASKS):
            mask = dataset.read_oriented_mask(chip, decoded.pixels.shape[1:])
    except UserError as error:
        return error
    if mask is not None and decoded.valid is not None:
        mask = np.where(decoded.valid, mask, np.uint8(UNLABELLED))
    image = decoded.pixels
    digest, signature = compute_image_hashes(image, channel_format)
    if dataset.needs_transposing(chip, model_is_transposed=options.transposed):
        image = image.swapaxes(1, 2)
        mask = None if mask is None else mask.T
    image = downscale_planes(image, options.shrink, smooth=channel_format == "magnitude")
    window = crop_centre(image, options.window_size)
    is_bright = _flag_bright_pixels(compute_mean_magnitude(image, channel_format))
    mask_values: Arrays = {}
    mask_counts = 0, 0
    if mask is not None:
        mask_values, mask_counts = _describe_mask(mask, options)
    elif options.mask_source == DERIVED_MASKS:
        from sarmtl.data.derived_masks import derive_mask  # scikit-image is slow to import.

        mask_values["masks"] = derive_mask(compute_mean_magnitude(window, channel_format))
    return mask_values | {
        "images": window,
        "signatures": signature,
        "digests": np.array(digest),
        "may_be_power": np.array(options.rejects_power and decoded.may_be_power()),
        "cut": np.array([_count_cropped_pixels(is_bright, options.crop_size), mask_counts]),
    }


def _allocate_arrays(chip_count: int, window: np.ndarray, options: DecodingOptions) -> Arrays:
    """Allocate the output arrays, for images with the shape and the type of `window`."""
    arrays: Arrays = {
        "images": np.empty((chip_count, *window.shape), window.dtype),
        "signatures": np.zeros((chip_count, *perceptual_hash.SIGNATURE_SHAPE), np.int8),
        "digests": np.zeros(chip_count, "U20"),
        "mask_digests": np.zeros(chip_count, "U20"),
        "may_be_power": np.zeros(chip_count, bool),
        "cut": np.zeros((chip_count, 2, 2), np.int32),  # `ChipSet.cropped_pixel_counts`
    }
    if options.mask_source:
        arrays["masks"] = np.full((chip_count, *window.shape[1:]), UNLABELLED, np.uint8)
    return arrays


def _decode_arrays(dataset: Dataset, chips: Sequence[Chip], options: DecodingOptions) -> Arrays:
    """Decode `chips` into arrays that can be cached. The first chip sets the channel count."""
    decoded_rows = map_in_processes(
        partial(_decode_row, dataset, options),
        chips,
        is_fork_safe=all(map(dataset.is_fork_safe, chips)),
    )
    progress_bar = tqdm(
        decoded_rows, "Reading chips", len(chips), leave=False, delay=1, disable=None
    )
    arrays: Arrays = {}
    errors: list[str] = []
    for row, values in enumerate(progress_bar):
        if len(errors) == _MAX_ERROR_COUNT:
            break
        if isinstance(values, UserError):
            errors.append(str(values))
            continue
        window = values["images"]
        arrays = arrays or _allocate_arrays(len(chips), window, options)
        if len(window) != arrays["images"].shape[1]:
            errors.append(
                f"{chips[row].path}: has {len(window)} channels, but earlier chips have "
                f"{arrays['images'].shape[1]}; select the same bands from each with data.bands"
            )
            continue
        if window.dtype != np.uint8:
            arrays["images"] = arrays["images"].astype(np.float32, copy=False)
        for name, value in values.items():
            arrays[name][row] = value
    if errors:
        raise UserError(f"Failed to decode these files:{format_bullets(errors)}")
    blank_window = np.empty((0, options.window_size, options.window_size), np.uint8)
    return arrays or _allocate_arrays(0, blank_window, options)


def decode_chips(
    dataset: Dataset, chips: Sequence[Chip], options: DecodingOptions, cache_key: object = None
) -> ChipSet:
    """Decode `chips`, or load them from the cache.

    Args:
        dataset: The dataset that reads the pixels.
        chips: Records of `dataset`.
        options: The decoding options.
        cache_key: The dataset's name and arguments, or None to bypass the cache.

    Raises:
        UserError: If a chip cannot be decoded, or if `check_not_power` fails.
    """
    if cache_key is None or not dataset.cached:
        arrays = _decode_arrays(dataset, chips, options)
    else:
        files = [
            file for chip in chips for file in (chip.file, chip.mask, *chip.companions) if file
        ]
        paths = [(chip.path, chip.mask.path if chip.mask else None) for chip in chips]
        arrays = load_or_build_arrays(
            (cache_key, options, paths),
            [(file.size, file.stamp) for file in files],
            lambda: _decode_arrays(dataset, chips, options),
        )
    check_not_power(dataset, arrays["may_be_power"].tolist())
    return ChipSet(
        chips,
        arrays["images"],
        options.pixel_settings.channels,
        arrays.get("masks"),
        build_fingerprints(dataset, chips, arrays["digests"].tolist(), arrays["signatures"]),
        arrays["mask_digests"].tolist(),
        arrays["cut"],
    )
