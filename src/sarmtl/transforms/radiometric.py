"""Radiometric augmentations of magnitudes (N, bands, S, S).

None of them uses masks, because an augmentation that reads the mask leaks the label.
"""

import math

import torch
from torch import Generator, Tensor
from torch.nn import functional

from sarmtl.settings import Augment
from sarmtl.transforms.random_sampling import sample_symmetric_uniform, sample_zero_inflated_uniform

_TARGET_THRESHOLD = 1.5  # Magnitude above this multiple of a crop's mean counts as target return.
_SCATTERER_SIZE = 4  # Pixels.
_SHADING_GRID_SIZE = 5  # Number of independent shading gains along each axis.
_MAX_OCCLUSION_OFFSET = 16  # Pixels from the crop's centre, along each axis.


def _upsample_maps(maps: Tensor, size: int) -> Tensor:
    """Upsample maps (N, 1, H, W) bilinearly to (N, 1, size, size)."""
    # Interpolating one image with N channels is far faster than N images with one channel.
    as_channels = maps.transpose(0, 1)
    return functional.interpolate(as_channels, size, mode="bilinear").transpose(0, 1)


def apply_random_target_gains(
    images: Tensor, spread: float, max_fade: float, generator: Generator
) -> Tensor:
    """Apply random gains to the target's returns, leaving clutter and shadow unchanged.

    Args:
        images: Magnitudes.
        spread: Standard deviation of the log gain of each scatterer.
        max_fade: Maximum reduction of the log gain of the whole target.
        generator: Source of random numbers.
    """
    count = len(images)
    image_size = images.shape[-1]
    target_returns = (images - _TARGET_THRESHOLD * images.mean((2, 3), keepdim=True)).clamp_(min=0)
    log_gain = -sample_zero_inflated_uniform(count, max_fade, generator)
    if spread:
        grid_size = image_size // _SCATTERER_SIZE
        noise_shape = count, 1, grid_size, grid_size
        noise = torch.randn(noise_shape, generator=generator, device=generator.device)
        log_gain = _upsample_maps(noise * spread + log_gain, image_size)
    return images + target_returns * log_gain.expm1()


def occlude_randomly(images: Tensor, max_size: float, generator: Generator) -> Tensor:
    """Cover a square of up to `max_size` pixels near the centre with clutter from the edge."""
    count = len(images)
    image_size = images.shape[-1]
    coordinates = torch.arange(image_size, device=images.device) - (image_size - 1) / 2
    half_size = sample_zero_inflated_uniform(count, max_size / 2, generator)
    centre_row = sample_symmetric_uniform(count, _MAX_OCCLUSION_OFFSET, generator)
    centre_column = sample_symmetric_uniform(count, _MAX_OCCLUSION_OFFSET, generator)
    row_mask = (coordinates - centre_row).abs() < half_size
    column_mask = (coordinates - centre_column).abs() < half_size
    return torch.where(row_mask.mT & column_mask, images.roll(image_size // 2, 3), images)


def add_clutter(
    images: Tensor, max_level: float, generator: Generator, *, correlated: bool = False
) -> Tensor:
    """Add the power of Rayleigh clutter to the power of each image.

    Args:
        images: Magnitudes.
        max_level: Maximum RMS magnitude of the clutter, relative to each band's mean.
        generator: Source of random numbers.
        correlated: Whether the clutter is spatially correlated, like real speckle.
    """
    relative_level = sample_zero_inflated_uniform(len(images), max_level, generator)
    level = images.mean((2, 3), keepdim=True) * relative_level
    if correlated:  # Sum complex noise over 2×2 pixels to model the radar's point spread function.
        count, band_count, height, width = images.shape
        noise_shape = 2, count, band_count, height + 1, width + 1
        noise = torch.randn(noise_shape, generator=generator, device=generator.device)
        noise = noise[..., 1:, :] + noise[..., :-1, :]
        power = (noise[..., 1:] + noise[..., :-1]).square_().sum(0)
        # The mean of `power` is 8: two components, each the sum of four unit-variance samples.
        return images.square().addcmul_(power, level**2 / 8).sqrt_()
    # The power of Rayleigh clutter is exponentially distributed: -log(uniform) × level².
    uniform = torch.rand(images.shape, generator=generator, device=generator.device)
    negative_power = uniform.add_(1e-9).log_().mul_(level**2)
    return images.square().sub_(negative_power).sqrt_()


def apply_random_shading(images: Tensor, max_spread: float, generator: Generator) -> Tensor:
    """Multiply by a smooth random gain whose log has a standard deviation up to `max_spread`."""
    noise_shape = len(images), 1, _SHADING_GRID_SIZE, _SHADING_GRID_SIZE
    log_gain = torch.randn(noise_shape, generator=generator, device=generator.device)
    log_gain *= sample_zero_inflated_uniform(len(images), max_spread, generator)
    return images * _upsample_maps(log_gain.exp_(), images.shape[-1])


def saturate_randomly(images: Tensor, max_gain: float, generator: Generator) -> Tensor:
    """Apply a log-uniform gain between 1 / `max_gain` and `max_gain`, and clip at 1.

    This simulates the saturation of image converters. Half of the gains are below 1 and clip
    nothing.
    """
    gain = sample_symmetric_uniform(len(images), math.log(max_gain), generator).exp()
    return images.mul(gain).clamp_(max=1)


def apply_random_gamma(images: Tensor, max_deviation: float, generator: Generator) -> Tensor:
    """Raise each image to a random exponent within 1 ± `max_deviation`."""
    exponent = 1 + sample_symmetric_uniform(len(images), max_deviation, generator)
    # With one exponent per image, `pow` is several times slower than log and exp.
    return images.add(1e-12).log_().mul_(exponent).exp_()


def clip_brightest_pixels(images: Tensor, fraction: float) -> Tensor:
    """Clip the brightest `fraction` of each image's pixels to one level."""
    pixels = images.flatten(1)
    brightest = pixels.topk(math.ceil(pixels.shape[1] * fraction), sorted=False).values
    return images.minimum(brightest.amin(1)[:, None, None, None])


def add_gaussian_noise(images: Tensor, max_deviation: float, generator: Generator) -> Tensor:
    """Add noise to the square root of magnitudes from 0 to 1, and clip it to that range."""
    deviation = max_deviation * (2 + sample_symmetric_uniform(len(images), 1, generator)) / 3
    noise = torch.randn(images.shape, generator=generator, device=generator.device)
    return images.sqrt().addcmul_(noise, deviation).clamp_(0, 1).square_()


def augment_magnitudes(images: Tensor, settings: Augment, generator: Generator) -> Tensor:
    """Apply the radiometric augmentations that `settings` enables.

    Those that model the scene come first. Each image is then normalised to a maximum of 1, before
    those that model the rendering.
    """
    if settings.scatterers or settings.fade:
        images = apply_random_target_gains(images, settings.scatterers, settings.fade, generator)
    if settings.occlude:
        images = occlude_randomly(images, settings.occlude, generator)
    if settings.clutter:
        images = add_clutter(images, settings.clutter, generator, correlated=settings.grain)
    if settings.shade:
        images = apply_random_shading(images, settings.shade, generator)
    if settings.clip:
        images = clip_brightest_pixels(images, settings.clip)
    images = images / images.amax((1, 2, 3), keepdim=True).clamp_min(1e-30)
    if settings.saturate > 1:
        images = saturate_randomly(images, settings.saturate, generator)
    if settings.gamma:
        images = apply_random_gamma(images, settings.gamma, generator)
    if settings.noise:
        images = add_gaussian_noise(images, settings.noise, generator)
    return images
