"""Decode the files, directories and arrays passed to a model into chips of shape (C, H, W)."""

import math
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import repeat
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from sarmtl.data.channels import convert_to_complex
from sarmtl.data.chip import Chip
from sarmtl.data.conversion import ChipImage, decode_chip
from sarmtl.data.cropping import downscale_shape, resize_planes
from sarmtl.data.dataset import Dataset
from sarmtl.data.scenes import Scene
from sarmtl.data.spacing import compute_scales, get_pixel_spacing
from sarmtl.datasets.image_files import PACKED_ARCHIVE_REASON
from sarmtl.errors import UserError, convert_to_user_error
from sarmtl.inference.adjustment.corrections import UNADJUSTED, Adjustment
from sarmtl.inference.colour_maps import invert_colour_map
from sarmtl.io.georeference import Georeference, PixelSpacing
from sarmtl.io.raster import ArrayRaster, DecodedRaster, Raster
from sarmtl.loading.unlabelled import open_unlabelled_datasets
from sarmtl.models.network import NetworkSpec
from sarmtl.settings import Data, PixelSettings, validate_data_settings
from sarmtl.transforms.depression import get_depressions

_MAX_COLOUR_CHANNELS = 4  # An (H, W, C) image has at most the RGBA channels.

Input = str | PathLike[str] | np.ndarray | torch.Tensor
# Depression angle in degrees: one value for all chips, or one per chip.
Depression = float | Sequence[float] | np.ndarray | None
# An undecoded chip: a record together with its data set, or an array.
FileSource = tuple[Dataset, Chip]
Source = FileSource | np.ndarray


@dataclass(frozen=True)
class ArrayStack:
    """Undecoded single-band `chips`, as one array of shape (N, H, W) or (N, 1, H, W)."""

    chips: np.ndarray


class Conversions(NamedTuple):
    """Optional conversions applied during decoding, beyond those that files and settings specify.

    Attributes:
        allows_unknown_intensity_scale: Whether to accept an unknown intensity scale, which is then
            estimated later. See `decode_chip`.
        colour_maps: Whether to convert an image in a common colour map back to grey levels.
        pixel_spacing: Pixel spacing to which images with a known spacing are resampled.
    """

    allows_unknown_intensity_scale: bool = False
    colour_maps: bool = False
    pixel_spacing: PixelSpacing | None = None


NO_CONVERSIONS = Conversions()


class InputImage(NamedTuple):
    """A chip decoded for a model.

    Attributes:
        pixels: Array of shape (C, H, W), in the orientation and scale that the network expects.
        decoded: The chip after any transposition, but before any resampling.
        path: Path of the source file, or None for an array.
        transposed: Whether the chip was transposed during decoding.
        depression: Depression angle in degrees, or NaN if unknown.
        colour_map: Name of the colour map that was inverted during decoding, or an empty string.
        is_resampled: Whether the chip was resampled from its pixel spacing to the model's.
        needs_decibel_range: Whether `pixels` are grey levels on a decibel scale, whose range
            must be estimated before they can be converted to magnitudes.
    """

    pixels: np.ndarray
    decoded: ChipImage
    path: str | None = None
    transposed: bool = False
    depression: float = math.nan
    colour_map: str = ""
    is_resampled: bool = False
    needs_decibel_range: bool = False

    @property
    def georeference(self) -> Georeference | None:
        """The georeference of the source file, if it has one."""
        return self.decoded.metadata.georeference

    @property
    def is_converted(self) -> bool:
        """Whether decoding changed its values or size, or left that to an adjustment."""
        return bool(self.colour_map or self.needs_decibel_range or self.describe_steps(UNADJUSTED))

    def describe_steps(self, adjustment: Adjustment) -> list[str]:
        """Describe each conversion applied during decoding, then each step of `adjustment`."""
        intensity_scale = self.decoded.encoding.intensity_scale
        steps = []
        if self.decoded.is_offset:
            steps.append("negative values raised to start at 0")
        if intensity_scale != "magnitude" and not self.needs_decibel_range:
            steps.append(f"converted from {intensity_scale}")
        if self.is_resampled:
            steps.append("resampled to the pixel spacing of training")
        return steps + adjustment.describe_steps()


def _is_single_chip(array: np.ndarray, spec: NetworkSpec) -> bool:
    """Return whether `array` is one chip rather than a stack of chips."""
    if array.ndim != 3:
        return array.ndim < 3
    is_complex = np.iscomplexobj(array) and spec.channels.channels != "magnitude"
    channels_per_band = 2 if is_complex else 1
    is_channels_last = array.shape[2] <= _MAX_COLOUR_CHANNELS
    is_multi_band_model = spec.in_channels > channels_per_band
    if is_channels_last or is_multi_band_model:
        return True
    if len(array) == 2:
        raise UserError(
            f"An array of shape {array.shape} is ambiguous: it could be two chips, or one with two "
            "bands. For two chips, pass list(array) or array[:, None]. For a single band, pass "
            "array[0] or array[1]."
        )
    return False


def is_single_band(shape: tuple[int, ...]) -> bool:
    """Return whether `shape` is that of one chip with one band: (H, W) or (1, H, W)."""
    return len(shape) > 1 and shape[:-2] in ((), (1,)) and min(shape[-2:]) > _MAX_COLOUR_CHANNELS


def _generate_path_sources(
    path: Path, spec: NetworkSpec, data: Data, *, includes_scenes: bool
) -> Iterator[Source]:
    """Yield one source for each chip in a file, directory or zip archive."""
    data = data.model_copy(update={"root": str(path.expanduser())})
    for dataset in open_unlabelled_datasets(
        data, spec.polarisations, includes_scenes=includes_scenes
    ):
        chips = list(dataset.chips())  # Listing the chips also collects the errors.
        errors = dataset.folder.errors + dataset.refused
        if errors:
            raise UserError(errors[0])
        for file, reason in dataset.passed_over:
            if reason == PACKED_ARCHIVE_REASON:
                warnings.warn(f"{file.path} is skipped: it is {reason}.", stacklevel=3)
        for chip in chips:
            yield dataset, chip


def generate_sources(
    inputs: Input | Iterable[Input], spec: NetworkSpec, data: Data, *, includes_scenes: bool = False
) -> Iterator[Source | ArrayStack]:
    """Yield one source for each chip or stack in `inputs`, without decoding any pixels.

    Args:
        inputs: Files, directories, arrays, stacks of arrays, tensors, or iterables of these.
        spec: Specification of the network.
        data: Data settings for opening files.
        includes_scenes: Whether to include files that are whole scenes.

    Raises:
        UserError: If a file is unusable, or the shape of an array is ambiguous.
    """
    if isinstance(inputs, np.ndarray) and _is_single_chip(inputs, spec):
        yield inputs
    elif isinstance(inputs, np.ndarray) and len(inputs) > 1 and is_single_band(inputs.shape[1:]):
        yield ArrayStack(np.asarray(inputs))
    elif isinstance(inputs, str | PathLike):
        yield from _generate_path_sources(Path(inputs), spec, data, includes_scenes=includes_scenes)
    elif isinstance(inputs, torch.Tensor):
        yield from generate_sources(inputs.numpy(force=True), spec, data)
    else:
        for item in inputs:
            yield from generate_sources(item, spec, data, includes_scenes=includes_scenes)


def merge_data_settings(spec: NetworkSpec, overrides: Mapping[str, Any] | None) -> Data:
    """Return the data settings of the model's training files, with `overrides` applied."""
    return validate_data_settings({**spec.channels.model_dump(), **(overrides or {})})


def _open_array(
    array: np.ndarray, spec: NetworkSpec, settings: PixelSettings
) -> tuple[Raster, PixelSettings]:
    """Return `array` as a raster, together with the settings for decoding it.

    A real array with `spec.in_channels` planes is interpreted as the model's channels. A single
    pair of planes in the other complex format is converted to the model's format.
    """
    raster = ArrayRaster(array)
    has_model_channels = raster.band_count > 1 and raster.band_count == spec.in_channels
    if np.iscomplexobj(array) or not has_model_channels:
        return raster, settings
    if settings.channels != "magnitude" and spec.in_channels > 2:
        bands = raster.read_window(*(slice(0, length) for length in raster.shape)).bands
        raster = ArrayRaster(convert_to_complex(bands, settings.channels))
    return raster, settings.model_copy(update={"bands": list(range(raster.band_count))})


def read_colours(source: Source) -> np.ndarray | None:
    """Return the RGB planes (3, H, W) of `source`, or None if it is greyscale or not 8-bit."""
    if isinstance(source, np.ndarray):
        if source.ndim != 3 or source.shape[2] not in (3, 4):
            return None
        colours = np.moveaxis(source[..., :3], 2, 0)
    else:
        dataset, chip = source
        colours = dataset.open_chip(chip, PixelSettings(bands=[0, 1, 2])).read_chip().bands
    if colours.dtype != np.uint8 or (colours == colours[0]).all():
        return None
    return colours


def _decode_source(
    source: Source, spec: NetworkSpec, settings: PixelSettings, conversions: Conversions
) -> tuple[ChipImage, str]:
    """Return the chip in its stored orientation, and the name of any inverted colour map."""
    may_have_colour_map = (
        conversions.colour_maps and spec.in_channels == 1 and settings.bands in (None, "all")
    )
    if isinstance(source, np.ndarray):
        raster, settings = _open_array(source, spec, settings)
    else:
        dataset, chip = source
        raster = dataset.open_chip(chip, settings)
        settings = dataset.resolve_pixel_settings(settings)
        may_have_colour_map = may_have_colour_map and raster.metadata.is_colour
    colour_map = ""
    colours = read_colours(source) if may_have_colour_map else None
    if colours is not None and (inverted := invert_colour_map(colours)):
        colour_map, levels = inverted
        raster = DecodedRaster(raster.read_chip()._replace(bands=levels), raster.metadata)
    return decode_chip(
        raster, settings, is_lenient=conversions.allows_unknown_intensity_scale
    ), colour_map


def check_channels(pixels: np.ndarray, spec: NetworkSpec, path: str | None) -> None:
    """Raise `UserError` unless `pixels` (C, H, W) has `spec.in_channels` channels."""
    if len(pixels) != spec.in_channels:
        raise UserError(
            f"{path or 'An array'}: has {len(pixels)} channels, but the model expects "
            f"{spec.in_channels}; select bands with data.bands=NUMBER, or a list of numbers"
        )


def read_image(
    source: Source,
    spec: NetworkSpec,
    settings: PixelSettings,
    conversions: Conversions = NO_CONVERSIONS,
) -> InputImage:
    """Decode one chip, and resample and transpose it as the network requires.

    Args:
        source: An array, or a data set and one of its chips.
        spec: Specification of the network.
        settings: Band selection and pixel encoding.
        conversions: Optional conversions to apply.

    Raises:
        UserError: If the chip cannot be decoded or has the wrong number of channels.
    """
    if isinstance(source, np.ndarray):
        path = None
        depression = math.nan
        is_transposed = spec.transposed
    else:
        dataset, chip = source
        path = chip.path
        (depression,) = get_depressions([chip])
        is_transposed = dataset.transposed or dataset.needs_transposing(
            chip, model_is_transposed=spec.transposed
        )

    scales = (1.0, 1.0)
    with convert_to_user_error(path):
        decoded, colour_map = _decode_source(source, spec, settings, conversions)
        shape = decoded.pixels.shape[1:]
        if conversions.pixel_spacing:
            pixel_spacing = get_pixel_spacing(decoded.metadata, shape, settings)
            scales = compute_scales(pixel_spacing, conversions.pixel_spacing)
    check_channels(decoded.pixels, spec, path)

    pixels = decoded.pixels
    is_resampled = scales != (1, 1)
    if is_resampled or spec.shrink != 1:
        shape = downscale_shape(shape, [scale * spec.shrink for scale in scales])
        pixels = resize_planes(pixels, shape, smooth=settings.channels == "magnitude")
    if is_transposed:
        pixels = pixels.swapaxes(1, 2)
        decoded = decoded.transpose()
    return InputImage(
        pixels=pixels,
        decoded=decoded,
        path=path,
        transposed=is_transposed,
        depression=depression,
        colour_map=colour_map,
        is_resampled=is_resampled,
        needs_decibel_range=decoded.encoding.is_rendering and not settings.decibel_range,
    )


def read_mask(dataset: Dataset, chip: Chip, image: InputImage) -> np.ndarray:
    """Read the ground-truth mask of `chip`, which must exist, aligned with `image.decoded`."""
    shape = image.decoded.pixels.shape[1:]
    needs_transposing = image.transposed and not dataset.transposed
    mask = dataset.read_oriented_mask(chip, shape[::-1] if needs_transposing else shape)
    assert mask is not None
    return mask.T if needs_transposing else mask


def check_depression(spec: NetworkSpec, depression: Depression) -> None:
    """Raise `UserError` if `depression` is set for a network that would ignore it."""
    if depression is not None and spec.depression is None:
        raise UserError(
            "This model does not match depressions, so depression must be omitted. To train a "
            "model that does, set recipe.match_depression=true, and also data.depression if the "
            "chips have no depression metadata."
        )


def generate_depressions(depression: Depression) -> Iterator[float]:
    """Iterate over one angle per chip. A scalar is repeated indefinitely, and None becomes NaN."""
    try:
        angles = np.array(math.nan if depression is None else depression, float)
        if angles.ndim > 1 or (np.abs(angles) >= 90).any():
            raise ValueError("it must have at most one dimension and be below 90°")
    except (TypeError, ValueError) as error:
        raise UserError(
            f"depression is in degrees, either one number or one per chip: {error}"
        ) from error
    return iter(angles.tolist()) if angles.ndim else repeat(float(angles))


def open_scene(
    source: Source,
    spec: NetworkSpec,
    settings: PixelSettings,
    depression: float | None,
    reference_spread: float,
) -> Scene:
    """Open an image of any size as a `Scene`.

    Args:
        source: An array, or a data set and one of its records.
        spec: Specification of the network.
        settings: Band selection and pixel encoding.
        depression: Depression angle in degrees, used if the file does not specify one.
        reference_spread: Speckle spread of the training chips, used to detect power values.
    """
    check_depression(spec, depression)
    default_depression = next(generate_depressions(depression))
    if isinstance(source, np.ndarray):
        with convert_to_user_error(None):
            raster, settings = _open_array(source, spec, settings)
        return Scene(raster, settings, None, reference_spread, default_depression)
    dataset, chip = source
    (scene_depression,) = get_depressions([chip])
    if math.isnan(scene_depression):
        scene_depression = default_depression
    return dataset.open_scene(chip, settings, reference_spread, scene_depression)
