"""Geometric transforms. One `Warp` is applied to both images and targets to keep them aligned."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Generator, Tensor
from torch.nn import functional

from sarmtl.settings import Augment
from sarmtl.transforms.random_sampling import (
    sample_shifts,
    sample_symmetric_uniform,
    sample_zero_inflated_uniform,
)

_SHADOW_OFFSET = 8  # Rows above the image centre at which a shadow starts.
_SHADOW_LENGTH = 24  # Rows.
_SHADOW_SHRINK_RATIO = 3.5  # Additional compression of the shadow, as a multiple of `steepen`.

# Size in pixels of the central region that is searched for the target.
_TARGET_REGION_HEIGHT = 48
_TARGET_REGION_WIDTH = 64
_TARGET_THRESHOLD = 0.3  # On a scale from the background level (0) to the peak (1).

WarpParameter = Tensor | float


@dataclass(frozen=True)
class Warp:
    """A geometric transform that maps each square image of a batch to a square crop.

    Each parameter is one number for the whole batch, or a tensor (N,) on the batch's device. Rows
    are range and columns are cross-range. Nearest-neighbour sampling keeps speckle sharp.

    Attributes:
        source: Edge length of the input images, in pixels.
        crop: Edge length of the crops, in pixels.
        angle: Anticlockwise rotation of the image, in radians.
        stretch: Number of source rows per crop row.
        mirror: -1 to mirror the crop in cross-range, or 1 not to.
        down: Offset of the crop's centre below the image's centre, in rows.
        right: Offset of the crop's centre to the right of the image's centre, in columns.
        steepen: Fraction by which the target shrinks in range, to simulate a steeper depression.
            The shadow above it shrinks more. None disables it.
        shorten: Compression of the rows above `far_edge`, which divides the length of a shadow by
            1 + `shorten`. None disables it.
        far_edge: Row at which the target ends in each column, (N, source). `shorten` requires it.
    """

    source: int
    crop: int
    angle: WarpParameter = 0.0
    stretch: WarpParameter = 1.0
    mirror: WarpParameter = 1.0
    down: WarpParameter = 0.0
    right: WarpParameter = 0.0
    steepen: WarpParameter | None = None
    shorten: WarpParameter | None = None
    far_edge: Tensor | None = None

    @cached_property
    def _device(self) -> torch.device | None:
        """Device of the tensor parameters, or None if all parameters are numbers."""
        for value in vars(self).values():
            if isinstance(value, Tensor):
                return value.device
        return None

    def _broadcast_parameter(self, parameter: WarpParameter) -> Tensor:
        """Return `parameter` as a tensor of shape (N, 1, 1) or (1, 1, 1)."""
        if not isinstance(parameter, Tensor):
            parameter = torch.full((1,), parameter, device=self._device)
        return parameter.view(-1, 1, 1)

    @cached_property
    def positions(self) -> Tensor:
        """Index into the flattened source image of each crop pixel, (N, crop, crop)."""
        last_index = self.source - 1
        angle = self._broadcast_parameter(self.angle)
        centre_row = self._broadcast_parameter(self.down) + last_index / 2
        centre_column = self._broadcast_parameter(self.right) + last_index / 2
        coordinates = torch.arange(self.crop, device=self._device) - (self.crop - 1) / 2
        y = coordinates[:, None] * self._broadcast_parameter(self.stretch)
        x = coordinates * self._broadcast_parameter(self.mirror)
        if self.steepen is not None:
            steepen = self._broadcast_parameter(self.steepen)
            y = y * (1 + steepen)
            shadow_offsets = y + centre_row - last_index / 2 + _SHADOW_OFFSET
            y = y + shadow_offsets.clamp_(-_SHADOW_LENGTH, 0) * steepen * _SHADOW_SHRINK_RATIO

        rows = (y * angle.cos() + centre_row + x * angle.sin()).round_()
        columns = (centre_column - y * angle.sin() + x * angle.cos()).round_().clamp_(0, last_index)
        if self.shorten is not None and self.far_edge is not None:
            edge_rows = self.far_edge.gather(1, columns.flatten(1).long()).view_as(columns)
            shadow_offsets = (rows - edge_rows).clamp_(-_SHADOW_LENGTH, 0)
            rows = rows.addcmul_(shadow_offsets, self._broadcast_parameter(self.shorten)).round_()
        if self.steepen is not None or self.shorten is not None:
            # Rows below the image are reflected. Rows above it wrap around to the near-range edge,
            # which contains only clutter.
            rows = torch.minimum(rows, 2 * last_index - rows)
            rows = rows.add_(rows < 0, alpha=self.source)  # Add `source` to the negative rows.
        # The flat index is row × source + column.
        return columns.add(rows.clamp_(0, last_index), alpha=self.source).long()

    def resample(self, pictures: Tensor) -> Tensor:
        """Apply the warp and return the crops.

        Args:
            pictures: Images (N, C, source, source) or masks (N, source, source).
        """
        flat_images = pictures.reshape(len(pictures), -1, self.source**2)
        indices = self.positions.to(flat_images.device).flatten(1)[:, None]
        indices = indices.expand(*flat_images.shape[:2], -1)
        return flat_images.gather(2, indices).view(*pictures.shape[:-2], self.crop, self.crop)

    def turn_heading(self, degrees: Tensor) -> Tensor:
        """Convert headings in the source images to headings in the crops.

        Args:
            degrees: Headings (N,), clockwise from the top of the image.
        """

        def flatten_parameter(parameter: WarpParameter) -> Tensor:
            return self._broadcast_parameter(parameter).flatten().to(degrees.device)

        stretch = flatten_parameter(self.stretch)
        steepen = flatten_parameter(0.0 if self.steepen is None else self.steepen)
        heading = degrees.deg2rad() - flatten_parameter(self.angle)
        range_component = heading.cos() / (stretch * (1 + steepen))
        cross_range_component = heading.sin() * flatten_parameter(self.mirror)
        return torch.atan2(cross_range_component, range_component).rad2deg() % 360


def find_far_edge(magnitudes: Tensor) -> Tensor:
    """Estimate the boundary between the target and its shadow in each column.

    The boundary is estimated from the image, because using the mask would leak the label.

    Args:
        magnitudes: Images (N, bands, W, W).

    Returns:
        Row of the boundary, (N, W). Columns without a target get the centre row.
    """
    image_size = magnitudes.shape[-1]
    top = max(image_size - _TARGET_REGION_HEIGHT, 0) // 2
    left = max(image_size - _TARGET_REGION_WIDTH, 0) // 2
    region = magnitudes[..., top : image_size - top, left : image_size - left]
    region = region.float().mean(1, keepdim=True)
    smoothed = functional.avg_pool2d(region.sqrt(), kernel_size=4, stride=2, padding=1)

    background = smoothed.mean((2, 3), keepdim=True)
    peak = smoothed.amax((2, 3), keepdim=True)
    # The maximum of a boolean column gives whether any value is True, and the first such index.
    has_target, first_row = (smoothed > background.lerp(peak, _TARGET_THRESHOLD)).max(2)
    # `smoothed` has a stride of 2 and a padding of 1, relative to `region`.
    rows = torch.where(has_target, 2 * first_row + top - 1, image_size // 2 - 1).float()

    # Apply a minimum filter and a mean filter, then restore the full resolution and width.
    rows = -functional.max_pool1d(-rows, kernel_size=3, stride=1, padding=1)
    rows = functional.avg_pool1d(rows, kernel_size=5, stride=1, padding=2, count_include_pad=False)
    rows = functional.interpolate(rows, region.shape[-1], mode="linear")
    return functional.pad(rows, (left, left), "replicate")[:, 0]


def sample_warp(
    count: int, window_size: int, crop_size: int, settings: Augment, generator: Generator
) -> Warp:
    """Sample a rotation, stretch, flip, shift and steepening for each of `count` chips."""
    angle = sample_symmetric_uniform(count, math.radians(settings.rotate), generator)
    stretch = sample_symmetric_uniform(count, math.log1p(settings.stretch), generator).exp()
    # The sample is drawn even without flipping, so that later samples do not depend on `flip`.
    flip_threshold = 0 if settings.flip else -2  # No sample in [-1, 1] is below -2.
    mirror = torch.where(sample_symmetric_uniform(count, 1, generator) < flip_threshold, -1, 1)
    down = sample_shifts(count, settings.shift, generator)
    right = sample_shifts(count, settings.shift, generator)
    steepen = None
    if settings.steepen:
        steepen = sample_zero_inflated_uniform(count, settings.steepen, generator)
    return Warp(window_size, crop_size, angle, stretch, mirror, down, right, steepen)


def compute_window_size(crop_size: int, settings: Augment) -> int:
    """Return the edge length of the central window that contains every augmented crop."""
    angle = math.radians(min(settings.rotate, 45))
    extent = crop_size * (1 + settings.stretch) * (math.cos(angle) + math.sin(angle))
    return 2 * (math.ceil(extent / 2) + settings.shift)


def shift_and_rotate(images: Tensor, degrees: float, shift: tuple[int, int] = (0, 0)) -> Tensor:
    """Shift square images and then rotate them about their centre, with reflection padding.

    Args:
        images: Images (N, C, S, S).
        degrees: Anticlockwise rotation.
        shift: Rows down and columns to the right.
    """
    last_index = images.shape[-1] - 1
    coordinates = torch.arange(last_index + 1, device=images.device) - last_index / 2
    cos = math.cos(math.radians(degrees))
    sin = math.sin(math.radians(degrees))

    def compute_source_indices(centred_coordinates: Tensor, offset: int) -> Tensor:
        indices = (centred_coordinates + last_index / 2).round().long().sub(offset)
        return last_index - (last_index - indices.abs()).abs()  # Reflect at both edges.

    row_shift, column_shift = shift
    y = coordinates[:, None]
    x = coordinates
    rows = compute_source_indices(y * cos + x * sin, row_shift)
    columns = compute_source_indices(x * cos - y * sin, column_shift)
    flat_indices = (rows * (last_index + 1) + columns).flatten()
    return images.flatten(2).index_select(2, flat_indices).view(images.shape)
