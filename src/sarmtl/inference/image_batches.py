"""Batches of decoded chips. A stack of arrays that needs no conversion stays one array."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby, islice
from typing import Any, override

import numpy as np

from sarmtl.data.conversion import ChipImage, convert_plain_stack
from sarmtl.errors import UserError
from sarmtl.inference.adjustment.corrections import UNADJUSTED, Adjustments
from sarmtl.inference.inputs import (
    NO_CONVERSIONS,
    ArrayStack,
    Conversions,
    Depression,
    FileSource,
    InputImage,
    Source,
    check_depression,
    generate_depressions,
    is_single_band,
    read_image,
)
from sarmtl.models.network import NetworkSpec
from sarmtl.parallel import map_in_processes
from sarmtl.settings import PixelSettings

_MAX_BATCH_SIZE = 512  # For chips that are decoded one at a time.
_MAX_BATCH_PIXELS = 16 * 2**20  # Limits the memory used by a batch of large images.

type Images = np.ndarray | list[np.ndarray]
"""A stack of images with one shape, or a list of images with any shapes."""


def list_image_shapes(images: Images) -> np.ndarray:
    """Return the height and the width of each of `images`, as (N, 2)."""
    if isinstance(images, np.ndarray):
        return np.broadcast_to(images.shape[-2:], (len(images), 2))
    return np.array([image.shape[-2:] for image in images])


class ImageBatch:
    """Decoded chips, by attribute of `InputImage`.

    Attributes:
        pixels: The `pixels` of each chip.
        paths: The `path` of each chip.
        depressions: The `depression` of each chip.
        converted_images: The chips whose values or size decoding changed, by row.
    """

    def __init__(self, images: list[InputImage]) -> None:
        """Collect the attributes of `images`."""
        self._images = images
        self.pixels: Images = [image.pixels for image in images]
        self.paths = [image.path for image in images]
        self.depressions = [image.depression for image in images]
        self.converted_images = {
            row: image for row, image in enumerate(images) if image.is_converted
        }

    def __len__(self) -> int:
        """Return the number of chips."""
        return len(self.pixels)

    def get_image(self, row: int) -> InputImage:
        """Return the chip at `row`."""
        return self._images[row]

    def describe_steps(self, adjustments: Adjustments) -> dict[int, list[str]]:
        """Return the conversions and the adjustment steps of each chip that has any, by row."""
        steps_by_row = {
            row: self.get_image(row).describe_steps(adjustments.get(row, UNADJUSTED))
            for row in sorted({*self.converted_images, *adjustments})
        }
        return {row: steps for row, steps in steps_by_row.items() if steps}


class StackBatch(ImageBatch):
    """A batch whose chips are one array, and need no conversion other than a transposition."""

    def __init__(self, stack: np.ndarray, depressions: list[float], *, transposed: bool) -> None:
        """Wrap `stack` (N, 1, H, W), which is in the orientation of the input."""
        self.stack = stack
        self.transposed = transposed
        self.pixels = stack.mT if transposed else stack
        self.paths = [None] * len(stack)
        self.depressions = depressions
        self.converted_images = {}

    @override
    def get_image(self, row: int) -> InputImage:
        pixels = self.pixels[row]
        return InputImage(pixels, ChipImage(pixels), None, self.transposed, self.depressions[row])


def _split_array_batches(
    sources: Iterable[np.ndarray | ArrayStack],
) -> Iterator[np.ndarray | list[np.ndarray]]:
    """Yield batches of arrays: a stack if they have one shape, and otherwise a list."""

    def combine_arrays(arrays: list[np.ndarray]) -> np.ndarray | list[np.ndarray]:
        is_uniform = len({(array.shape, array.dtype) for array in arrays}) == 1
        return np.stack(arrays) if is_uniform and is_single_band(arrays[0].shape) else arrays

    pending_arrays: list[np.ndarray] = []
    pixel_count = 0
    for source in sources:
        if isinstance(source, np.ndarray):
            pending_arrays.append(np.array(source))  # A generator may reuse its buffer.
            pixel_count += source.size
            if pixel_count < _MAX_BATCH_PIXELS:
                continue
        if pending_arrays:
            yield combine_arrays(pending_arrays)
            pending_arrays, pixel_count = [], 0
        if isinstance(source, ArrayStack):
            batch_size = math.ceil(_MAX_BATCH_PIXELS / source.chips[0].size)
            yield from np.split(source.chips, range(batch_size, len(source.chips), batch_size))
    if pending_arrays:
        yield combine_arrays(pending_arrays)


class _BatchReader:
    """Decodes consecutive groups of sources. See `read_batches` for the arguments."""

    def __init__(
        self,
        spec: NetworkSpec,
        settings: PixelSettings,
        on_error: Callable[[str], None] | None,
        depression: Depression,
        conversions: Conversions,
    ) -> None:
        check_depression(spec, depression)
        self._spec = spec
        self._settings = settings
        self._on_error = on_error
        self._conversions = conversions
        self.default_depressions = generate_depressions(depression)

    def _take_depressions(self, chip_count: int) -> list[float]:
        depressions = list(islice(self.default_depressions, chip_count))
        if len(depressions) < chip_count:
            raise UserError("There are more chips than depressions. Pass one value per chip.")
        return depressions

    def _read_image_or_error(self, source: Source) -> InputImage | UserError:
        try:
            return read_image(source, self._spec, self._settings, self._conversions)
        except UserError as error:
            return error

    def read_each(self, sources: Sequence[Source], *, is_fork_safe: bool) -> Iterator[ImageBatch]:
        """Decode `sources` one at a time."""
        depressions = self._take_depressions(len(sources))
        images = map_in_processes(self._read_image_or_error, sources, is_fork_safe=is_fork_safe)
        batch = []
        pixel_count = 0
        for image, default_depression in zip(images, depressions, strict=True):
            if isinstance(image, UserError):
                if self._on_error is None:
                    raise image
                self._on_error(str(image))
                continue
            if math.isnan(image.depression):
                image = image._replace(depression=default_depression)
            batch.append(image)
            pixel_count += image.decoded.pixels.size
            if len(batch) == _MAX_BATCH_SIZE or pixel_count >= _MAX_BATCH_PIXELS:
                yield ImageBatch(batch)
                batch, pixel_count = [], 0
        if batch:
            yield ImageBatch(batch)

    def read_arrays(self, arrays: np.ndarray | list[np.ndarray]) -> Iterator[ImageBatch]:
        """Decode a result of `_split_array_batches`, as a whole if no chip needs a conversion."""
        spec = self._spec
        stack = None
        if isinstance(arrays, np.ndarray) and spec.in_channels == spec.shrink == 1:
            has_own_spacing = self._conversions.pixel_spacing and self._settings.pixel_spacing
            if not has_own_spacing:
                stack = convert_plain_stack(
                    arrays.reshape(-1, 1, *arrays.shape[-2:]), self._settings
                )
        if stack is None:
            yield from self.read_each(list(arrays), is_fork_safe=False)
        else:
            yield StackBatch(stack, self._take_depressions(len(stack)), transposed=spec.transposed)


def read_batches(
    sources: Iterable[Source | ArrayStack],
    spec: NetworkSpec,
    settings: PixelSettings | None = None,
    on_error: Callable[[str], None] | None = None,
    depression: Depression = None,
    conversions: Conversions = NO_CONVERSIONS,
) -> Iterator[ImageBatch]:
    """Decode chips and yield them in batches of bounded memory size.

    Many files are decoded by worker processes, while the caller processes the previous batch.

    Args:
        sources: Chips to decode, as yielded by `generate_sources`.
        spec: Specification of the network.
        settings: Band selection and pixel encoding. Defaults to `spec.channels`.
        on_error: Callback that receives the error message for an unusable chip, which is then
            skipped. If None, the error is raised.
        depression: Depression angle in degrees for chips without one in their metadata: a single
            value, or one per chip.
        conversions: Optional conversions to apply.

    Raises:
        UserError: If `depression` is invalid, or a chip is unusable and `on_error` is None.
    """
    reader = _BatchReader(spec, settings or spec.channels, on_error, depression, conversions)
    group: Any
    for is_file, group in groupby(sources, lambda source: isinstance(source, tuple)):
        if is_file:
            files: list[FileSource] = list(group)
            is_fork_safe = all(dataset.is_fork_safe(chip) for dataset, chip in files)
            yield from reader.read_each(files, is_fork_safe=is_fork_safe)
        else:
            for arrays in _split_array_batches(group):
                yield from reader.read_arrays(arrays)
    is_per_chip = depression is not None and np.ndim(depression) > 0
    if is_per_chip and next(reader.default_depressions, None) is not None:
        raise UserError("There are more depressions than chips. Pass one value per chip.")
