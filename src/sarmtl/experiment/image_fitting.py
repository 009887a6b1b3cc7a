"""Fit the fields of an `OodDetector` that depend on the training chips but not on the network."""

from typing import Any

import numpy as np
import torch

from sarmtl.data import speckle
from sarmtl.data.channels import compute_mean_magnitude
from sarmtl.data.sampling import subsample_evenly
from sarmtl.data.spacing import find_common_spacing, get_pixel_spacing
from sarmtl.data.split import Split
from sarmtl.inference.inputs import read_colours, read_image
from sarmtl.models.network import NetworkSpec
from sarmtl.ood import image_statistics
from sarmtl.ood.image_profile import ImageProfile
from sarmtl.transforms.peaks import find_peaks

_STATISTICS_CHIP_COUNT = 128  # Chips used to measure the speckle and the target's offset.
_PROFILE_CHIP_COUNT = 512
_MAX_CLUTTER_CONTRAST = 1.7  # Speckle without a target rarely reaches this contrast.
_STATISTICS_CHUNK_SIZE = 64
# The thresholds for target contrast and target extent (area in cells) are this quantile over the
# training chips, multiplied by `_TARGET_THRESHOLD_FACTOR`.
_TARGET_THRESHOLD_QUANTILE = 0.01
_TARGET_THRESHOLD_FACTOR = 0.8
# The orientation margin is the template score of the training orientation minus the best other
# score. The orientation check is enabled if this quantile of the training margins is positive.
_ORIENTATION_CONSISTENCY_QUANTILE = 0.1
# Its threshold is this quantile of the training margins, capped at 0, minus the tolerance.
_ORIENTATION_THRESHOLD_QUANTILE = 0.005
_ORIENTATION_TOLERANCE = 0.1
_DISABLED_ORIENTATION_THRESHOLD = -2


def _measure_target_offset(magnitudes: np.ndarray) -> tuple[float, float]:
    """Return the median (row, column) offset of each chip's strongest peak from its centre."""
    centre = torch.full((1, 2), (magnitudes.shape[-1] - 1) / 2)
    # A chip without peaks falls back to the centre.
    peaks = [torch.cat([find_peaks(torch.tensor(image)), centre])[0] for image in magnitudes]
    row, column = (torch.stack(peaks) - centre).median(0).values.tolist()
    return row, column


def _fit_crop_statistics(magnitudes: np.ndarray) -> dict[str, Any]:
    """Return the fields of `OodDetector` that describe the training `magnitudes` (N, S, S)."""
    chunks = torch.tensor(magnitudes).split(_STATISTICS_CHUNK_SIZE)
    cells = torch.cat([image_statistics.average_cells(chunk[:, None].float()) for chunk in chunks])
    templates = image_statistics.fit_orientation_templates(cells)

    orientation_margins = image_statistics.compute_orientation_margin(cells, templates)
    if orientation_margins.quantile(_ORIENTATION_CONSISTENCY_QUANTILE) > 0:
        low_margin = float(orientation_margins.quantile(_ORIENTATION_THRESHOLD_QUANTILE))
        min_orientation_margin = min(low_margin, 0) - _ORIENTATION_TOLERANCE
    else:  # The chips have no consistent orientation, so the check is disabled.
        min_orientation_margin = _DISABLED_ORIENTATION_THRESHOLD

    subset = subsample_evenly(magnitudes, _STATISTICS_CHIP_COUNT)
    low_contrast = float(
        image_statistics.measure_target_contrast(cells).quantile(_TARGET_THRESHOLD_QUANTILE)
    )
    low_extent = float(
        image_statistics.measure_target_extent(cells).quantile(_TARGET_THRESHOLD_QUANTILE)
    )
    return {
        "templates": templates,
        "min_contrast": min(_MAX_CLUTTER_CONTRAST, _TARGET_THRESHOLD_FACTOR * low_contrast),
        "min_extent": _TARGET_THRESHOLD_FACTOR * low_extent,
        "min_orientation_margin": min_orientation_margin,
        "spread": float(np.median(list(map(speckle.measure_spread, subset)))),
        "offset": _measure_target_offset(subset),
    }


def _fit_profile(
    spec: NetworkSpec, split: Split, min_contrast: float, target_offset: tuple[float, float]
) -> ImageProfile | None:
    """Fit an `ImageProfile` to uncropped training chips, decoded as they are for prediction."""
    if split.dataset is None:
        return None
    rows = subsample_evenly(split.train, _PROFILE_CHIP_COUNT)
    sources = [(split.dataset, chip) for chip in split.records(rows)]
    images = [read_image(source, spec, spec.channels) for source in sources]
    spacings = [
        get_pixel_spacing(image.decoded.metadata, image.decoded.pixels.shape[1:], spec.channels)
        for image in images
    ]
    profile = ImageProfile.fit(
        [compute_mean_magnitude(image.pixels, spec.channels.channels) for image in images],
        pixel_spacing=find_common_spacing(spacings),
        has_colour=any(
            image.decoded.metadata.is_colour and read_colours(source) is not None
            for source, image in zip(sources, images, strict=True)
        ),
        min_target_contrast=min_contrast,
        target_offset=target_offset,
    )
    if profile and not any(spacings) and profile.has_native_pixels and spec.shrink == 1:
        profile.pixel_spacing = split.dataset.pixel_spacing
    return profile


def fit_image_statistics(spec: NetworkSpec, split: Split, crops: np.ndarray) -> dict[str, Any]:
    """Return fields of `OodDetector` by name, fitted to the training `crops` of `split`."""
    fields = _fit_crop_statistics(compute_mean_magnitude(crops, split.chips.channel_format))
    profile = _fit_profile(spec, split, fields["min_contrast"], fields["offset"])
    return fields | {"profile": profile}
