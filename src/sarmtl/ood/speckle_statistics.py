"""Physical statistics of magnitude images (N, H, W), independent of the gain and the network."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sarmtl.data.cropping import compute_crop_slices
from sarmtl.ood import image_statistics

JPEG_BLOCK_SIZE = 8  # In pixels.
MIN_EDGE_LENGTH = 32  # In pixels. A smaller image contains too little speckle to measure.
TARGET_WINDOW_SIZE = 96  # In pixels. This central window covers a target, its shadow and clutter.
_DEFAULT_WINDOW_SIZE = 256  # In pixels.
_CPU_BATCH_PIXELS = 2**20  # Larger batches are no faster on a CPU.
_MIN_CYCLES_PER_WINDOW = 6  # The target itself causes spectral peaks at lower frequencies.
_SATURATION_THRESHOLD = 0.95  # Fraction of the peak value, with a margin for JPEG artefacts.
_EPSILON = 1e-12


class Statistic(IntEnum):
    """Column indices in the result of `measure_planes`.

    Attributes:
        GRID_PEAK: Maximum of `compute_grid_spectrum`. A high value indicates a resized image.
        SPECKLE_WIDTH: Speckle grain size in pixels, proportional to the resize factor.
        TARGET_SIZE: Square root of the number of bright cells. It is proportional to the resize
            factor, and invariant under a power-law (gamma) transform of the intensities.
        SPECKLE_CONTRAST: Typical absolute log ratio of adjacent cells, proportional to the exponent
            of such a transform.
        DYNAMIC_RANGE: Natural log ratio of the brightest cell to the median cell, and therefore
            also proportional to that exponent.
        ECHO_CONTRAST: Speckle contrast on the target, which a decibel rendering does not clip to
            black.
    """

    GRID_PEAK = 0
    SPECKLE_WIDTH = 1
    TARGET_SIZE = 2
    SPECKLE_CONTRAST = 3
    DYNAMIC_RANGE = 4
    ECHO_CONTRAST = 5


CONTRAST_STATISTICS = [Statistic.SPECKLE_CONTRAST, Statistic.ECHO_CONTRAST]


def measure_windows(
    measure: Callable[[Tensor], Tensor],
    planes: np.ndarray | Sequence[np.ndarray],
    window_size: int = _DEFAULT_WINDOW_SIZE,
    device: torch.device | str = "cpu",
) -> np.ndarray:
    """Apply `measure` to the central window of each plane, in batches of equal shape.

    Args:
        measure: Function that maps images (N, H, W) to one row of values per image.
        planes: A stack (N, H, W), or a list of images (H, W) that may differ in size.
        window_size: Maximum edge length of the central window, in pixels.
        device: Device on which `measure` runs.

    Returns:
        One row per plane, in the order of `planes`.
    """

    def measure_stack(stack: np.ndarray) -> np.ndarray:
        windows = stack[:, *compute_crop_slices(stack.shape, window_size)[0]]
        images = torch.from_numpy(np.require(windows, requirements=["C", "W"])).to(device)
        batch_size = _CPU_BATCH_PIXELS // images[0].numel() if images.is_cpu else len(images)
        results = [measure(batch.float()) for batch in images.split(max(batch_size, 1))]
        return torch.cat(results).numpy(force=True)

    if isinstance(planes, np.ndarray):
        return measure_stack(planes)
    windows = [plane[compute_crop_slices(plane.shape, window_size)[0]] for plane in planes]
    indices_by_shape = defaultdict(list)
    for index, window in enumerate(windows):
        indices_by_shape[window.shape].append(index)
    groups = list(indices_by_shape.values())
    results = [measure_stack(np.stack([windows[index] for index in group])) for group in groups]
    return np.asarray(np.concatenate(results)[np.argsort(np.concatenate(groups))])


def normalise_by_peak(images: Tensor) -> Tensor:
    """Divide each image by its maximum."""
    return images / images.amax((1, 2), keepdim=True).clamp(min=1e-30)


def _sample_lines(images: Tensor, max_count: int) -> Iterator[Tensor]:
    """Yield evenly spaced columns, then rows, each as (N, line count, length)."""
    for lines in (images.mT, images):
        stride = math.ceil(lines.shape[1] / max_count)
        yield lines[:, ::stride].contiguous()


def _subtract_jpeg_blocks(profile: Tensor, taper: Tensor) -> Tensor:
    """Subtract the mean of each `profile` (N, length), and any pattern with a period of 8 pixels.

    A pattern with a shorter period is preserved, because enlargement by 2 or 4 causes it.
    """
    phases = torch.arange(len(taper), device=taper.device) % JPEG_BLOCK_SIZE
    weights = functional.one_hot(phases, JPEG_BLOCK_SIZE) * taper[:, None]
    pattern = profile @ (weights / weights.sum(0))
    harmonics = torch.fft.rfft(pattern).abs()
    # JPEG blocks are assumed if the 8-pixel fundamental exceeds half of every higher harmonic.
    is_jpeg = 2 * harmonics[:, 1:2] > harmonics[:, 2:].amax(1, keepdim=True)
    return profile - torch.where(is_jpeg, pattern[:, phases], pattern.mean(1, keepdim=True))


def compute_grid_spectrum(images: Tensor, order: int, max_line_count: int, fft_size: int) -> Tensor:
    """Compute the power spectrum of the periodic artefacts that resizing leaves.

    Interpolation modulates the energy of fine detail with the period of the original pixels, and
    stretches the blocks of any earlier JPEG compression. The spectrum of an image that was never
    resized has no peak.

    Args:
        images: Magnitudes of shape (N, H, W).
        order: Order of the finite difference that extracts the detail.
        max_line_count: Maximum number of rows, and of columns, to average over.
        fft_size: Length of the Fourier transform.

    Returns:
        The power divided by its median, of shape (N, fft_size / 2 + 1).
    """
    power = torch.zeros((), device=images.device)
    for lines in _sample_lines(images, max_line_count):
        detail = lines.diff(n=order).abs_()
        block_sums = detail
        for shift in (1, 2, 4):  # Builds a moving sum over 8 pixels.
            block_sums = block_sums[..., shift:] + block_sums[..., :-shift]
        # The floor avoids dividing by zero in constant regions.
        floor = block_sums.mean((1, 2), keepdim=True) / 100 + 1e-30
        # The slice aligns each pixel with the centre of its 8-pixel moving sum.
        profile = (detail[..., 4:-3] / block_sums.add_(floor)).mean(1)
        taper = torch.signal.windows.cosine(profile.shape[1], device=images.device)
        spectrum = torch.fft.rfft(_subtract_jpeg_blocks(profile, taper) * taper, fft_size)
        power = power + spectrum.real.square() + spectrum.imag.square()
    median_stride = fft_size // 256  # The median is estimated from about 128 frequency bins.
    median_power = power[:, ::median_stride].median(1, keepdim=True).values
    power = power / (median_power + _EPSILON)
    min_frequency_index = _MIN_CYCLES_PER_WINDOW * fft_size // min(images.shape[1:])
    power[:, :min_frequency_index] = 0
    return power


def _measure_speckle_width(images: Tensor) -> Tensor:
    """Return the speckle width in pixels, as the period of the spectrum's median frequency.

    The brightest echoes dominate that spectrum, and JPEG compression leaves them intact.
    """
    widths = []
    for lines in _sample_lines(images, TARGET_WINDOW_SIZE // 2):
        frequencies = torch.fft.rfftfreq(lines.shape[2], device=images.device)
        spectrum = torch.view_as_real(torch.fft.rfft(lines))
        power = spectrum.square_().sum(1).sum(2) * frequencies
        cumulative = power.cumsum(1)
        # The fraction of each frequency bin that lies below the median frequency.
        below_median = ((cumulative[:, -1:] / 2 - cumulative) / (power + _EPSILON) + 1).clamp(0, 1)
        median_bin = (below_median.sum(1) - 0.5).clamp(min=1)
        widths.append(lines.shape[2] / median_bin)
    return torch.sqrt(widths[0] * widths[1])


def _measure_echo_contrast(images: Tensor) -> Tensor:
    """Return the mean relative difference between bright, unsaturated pixels two rows apart."""
    width = images.shape[2]
    even_rows = images[:, ::2].contiguous().flatten(1)
    lower = even_rows[:, width:]
    upper = even_rows[:, :-width]
    is_unsaturated = torch.maximum(lower, upper).lt_(_SATURATION_THRESHOLD)
    sums = lower + upper
    # Each pixel pair is weighted by the excess of its sum over 1.5 times the mean sum.
    weights = (sums - 1.5 * sums.mean(1, keepdim=True)).clamp_(min=0).mul_(is_unsaturated)
    return ((lower - upper).abs_() * weights).sum(1) / ((sums * weights).sum(1) + _EPSILON)


def _measure_statistics(images: Tensor) -> Tensor:
    """Return the natural logarithm of each `Statistic` of `images` (N, H, W), as (N, 6).

    The target size, speckle contrast and dynamic range are measured on cells of 4×4 pixels, whose
    means are robust to JPEG compression.
    """
    window_slices, _ = compute_crop_slices(images.shape, TARGET_WINDOW_SIZE)
    windows = normalise_by_peak(images[:, *window_slices])
    log_cells = (image_statistics.average_cells(windows[:, None])[:, 0] + _EPSILON).log()
    gradients = torch.cat([log_cells.diff(dim=1).flatten(1), log_cells.diff(dim=2).flatten(1)], 1)
    relative_levels = log_cells.flatten(1) - log_cells.flatten(1).median(1, keepdim=True).values
    dynamic_range = relative_levels.amax(1)
    grid_peak = compute_grid_spectrum(images, order=3, max_line_count=48, fft_size=512).amax(1)
    speckle_width = _measure_speckle_width(windows)
    # A cell belongs to the target if its log level exceeds one third of the dynamic range.
    target_size = (relative_levels > dynamic_range[:, None] / 3).sum(1).sqrt()
    # Averaging square roots prevents both edges and constant blocks from dominating the mean.
    speckle_contrast = gradients.abs().sqrt().mean(1).square()
    echo_contrast = _measure_echo_contrast(windows)
    columns = [
        grid_peak,
        speckle_width,
        target_size,
        speckle_contrast,
        dynamic_range,
        echo_contrast,
    ]
    return (torch.stack(columns, 1) + _EPSILON).log()


def measure_planes(
    planes: np.ndarray | Sequence[np.ndarray],
    window_size: int = _DEFAULT_WINDOW_SIZE,
    device: torch.device | str = "cpu",
) -> np.ndarray:
    """Return the statistics (N, 6) of any number of `planes`. See `measure_windows`."""
    if not len(planes):
        return np.empty((0, len(Statistic)), np.float32)
    return measure_windows(_measure_statistics, planes, window_size, device)
