"""Infer the encoding of a raster's samples from its metadata, the settings and its values."""

import re
from dataclasses import dataclass
from typing import Literal

import numpy as np

from sarmtl.io.raster import RasterData, RasterMetadata
from sarmtl.settings import PixelSettings

ComplexFormat = Literal["real_imaginary", "magnitude_phase"]

_SCALE_WORDS = {  # In order of precedence, so that `Sigma0_VV_db` is decibels.
    "decibels": {"db", "decibel", "decibels"},
    "magnitude": {"amplitude", "magnitude"},
    "power": {"power", "intensity", "sigma0", "gamma0", "beta0"},
}
_REAL_WORDS = {"i", "real"}
_IMAGINARY_WORDS = {"q", "imag", "imaginary"}
_MAX_SIGN_BIAS = 0.1  # Bounds the absolute mean sign of I, of Q and of their product.
_BACKSCATTER_DECIBEL_RANGE = -100, -3
_MAX_DECIBELS = 200
_MIN_DECIBEL_SPAN = 5  # Speckle alone spans more.


@dataclass(frozen=True)
class PixelEncoding:
    """The meaning of a raster's samples. It is the same in every window of a scene.

    Attributes:
        band_indices: The bands to use. With `pairing`, consecutive pairs form complex bands.
        pairing: The components in each pair of bands, or None if the bands are not paired.
        intensity_scale: `magnitude`, `power`, `square_root` or `decibels`.
        is_assumed: True if the scale is neither specified nor detected, and defaults to magnitude.
        is_rendering: True if decibels were mapped to grey levels with an unspecified factor.
    """

    band_indices: tuple[int, ...] = (0,)
    pairing: ComplexFormat | None = None
    intensity_scale: str = "magnitude"
    is_assumed: bool = False
    is_rendering: bool = False


def _split_words(description: str) -> set[str]:
    return set(re.findall(r"[a-z0-9]+", description.lower()))


def _parse_intensity_scale(description: str) -> str | None:
    words = _split_words(description)
    for scale, keywords in _SCALE_WORDS.items():
        if words & keywords:
            return scale
    return None


def _is_phase(values: np.ndarray) -> bool:
    """Return whether `values` are uniform over 2π, as the phase of speckle is."""
    low, high = float(values.min()), float(values.max())
    # Phases span [-π, π] or [0, 2π], with a standard deviation of 2π / √12 ≈ 1.81.
    is_in_range = values.dtype.kind == "f" and low > -3.2 and 6 < high - low < 6.3
    return is_in_range and 1.6 < float(values.std()) < 2


def _has_random_signs(first: np.ndarray, second: np.ndarray) -> bool:
    """Return whether the signs of two bands are unbiased and independent, as those of I/Q are."""
    if min(first.min(), second.min()) >= 0:
        return False
    signs = np.sign(first), np.sign(second), np.sign(first) * np.sign(second)
    return all(
        abs(sign.sum(dtype=float)) < _MAX_SIGN_BIAS * np.count_nonzero(sign) for sign in signs
    )


def _is_backscatter_in_decibels(values: np.ndarray) -> bool:
    """Return whether nearly all `values` are negative, within the range of calibrated data."""
    low, high = _BACKSCATTER_DECIBEL_RANGE
    if values.min() >= 0 or values.max() > -low:
        return False
    return bool(
        np.count_nonzero((values >= low) & (values <= high)) >= 0.9 * np.count_nonzero(values)
    )


def _is_grey_level_rendering(values: np.ndarray) -> bool:
    """Return whether `values` are grey levels (integers, 0 to 1 or 0 to 255), not dB values."""
    low, high = float(values.min()), float(values.max())
    is_unsigned_integer = values.dtype.kind != "f" and low >= 0
    return is_unsigned_integer or high > _MAX_DECIBELS or 0 <= low <= high < _MIN_DECIBEL_SPAN


def _find_complex_pairs(
    values: np.ndarray, descriptions: list[str], indices: list[int], *, requires_complex: bool
) -> tuple[ComplexFormat, list[int]] | None:
    """Return how consecutive bands at `indices` form complex bands, and their reordered indices.

    With `requires_complex`, any two bands with negative values are treated as real and imaginary
    parts, unless they look like backscatter in decibels.
    """
    if len(indices) % 2:
        return None
    pairings: set[ComplexFormat] = set()
    ordered_indices: list[int] = []
    for first, second in zip(indices[::2], indices[1::2], strict=True):
        if _split_words(descriptions[first]) & _IMAGINARY_WORDS or _is_phase(values[first]):
            first, second = second, first
        pair = values[[first, second]]
        is_first_real = bool(_split_words(descriptions[first]) & _REAL_WORDS)
        is_second_imaginary = bool(_split_words(descriptions[second]) & _IMAGINARY_WORDS)
        is_named_complex = is_first_real and is_second_imaginary
        is_signed = (pair.min(1) < 0).all() and not _is_backscatter_in_decibels(pair)
        if _is_phase(pair[1]) and pair[0].min() >= 0:
            pairings.add("magnitude_phase")
        elif is_named_complex or _has_random_signs(*pair) or (requires_complex and is_signed):
            pairings.add("real_imaginary")
        else:
            return None
        ordered_indices.extend((first, second))
    return (pairings.pop(), ordered_indices) if len(pairings) == 1 else None


def _select_bands(values: np.ndarray, settings: PixelSettings) -> list[int]:
    band_count = len(values)
    if not isinstance(settings.bands, list):
        is_greyscale_rgb = band_count in (3, 4) and (values[1:3] == values[0]).all()
        return [0] if is_greyscale_rgb else list(range(band_count))
    if band_count == len(settings.bands) == 1:
        return [0]
    if max(settings.bands, default=band_count) >= band_count:
        raise ValueError(f"has {band_count} bands, so data.bands={settings.bands} is out of range")
    return settings.bands


def _pair_selected_bands(
    values: np.ndarray, descriptions: list[str], indices: list[int], settings: PixelSettings
) -> tuple[ComplexFormat, list[int]] | None:
    """Pair the selected bands. Selecting one part of a complex band selects both."""
    requires_complex = settings.channels != "magnitude" or settings.intensity_scale == "complex"
    if pairs := _find_complex_pairs(
        values, descriptions, indices, requires_complex=requires_complex
    ):
        return pairs
    pair_starts = dict.fromkeys(index - index % 2 for index in indices)
    expanded_indices = [index for start in pair_starts for index in (start, start + 1)]
    if expanded_indices == indices or max(expanded_indices) >= len(values):
        return None
    return _find_complex_pairs(
        values, descriptions, expanded_indices, requires_complex=requires_complex
    )


def _check_band_selection(
    band_count: int, descriptions: list[str], settings: PixelSettings
) -> None:
    if band_count > 1 and settings.bands is None:
        names = ", ".join(f"{index}: {text}" for index, text in enumerate(descriptions) if text)
        band_list = f" ({names})" if names else ""
        raise ValueError(
            f"has {len(descriptions)} bands or pages{band_list}; use them all as "
            "channels with data.bands=all, or choose one with data.bands=NUMBER, counting from 0"
        )


def _infer_intensity_scale(
    values: np.ndarray, descriptions: list[str], settings: PixelSettings
) -> str | None:
    """Return the scale of real bands `values` (B, N), or None if it cannot be determined."""
    scales = set(map(_parse_intensity_scale, descriptions))
    if len(scales) > 1:
        raise ValueError(
            f"has bands of different scales ({', '.join(filter(None, descriptions))}); choose "
            "with data.bands=NUMBER, counting from 0"
        )
    configured_scale = None if settings.intensity_scale == "complex" else settings.intensity_scale
    scale = scales.pop() or configured_scale
    # Linear data is never mostly negative, so such values override a declared scale.
    return "decibels" if _is_backscatter_in_decibels(values) else scale


def infer_encoding(
    data: RasterData, metadata: RasterMetadata, settings: PixelSettings
) -> PixelEncoding:
    """Return the encoding of a chip, or of a scene of which `data` is a sample.

    Args:
        data: The samples. At least one pixel must be valid, and all valid pixels finite.
        metadata: The file's metadata.
        settings: The pixel settings, which apply where the metadata specifies nothing.

    Raises:
        ValueError: If the encoding is ambiguous. The message names the setting that decides it.
    """
    band_count = len(data.bands)
    values = data.bands.reshape(band_count, -1) if data.valid is None else data.bands[:, data.valid]
    descriptions = list(metadata.band_descriptions if settings.use_metadata else ())
    descriptions = descriptions or [""] * band_count
    indices = _select_bands(values, settings)
    if data.phases is not None:
        _check_band_selection(len(indices), descriptions, settings)
        return PixelEncoding(tuple(indices))
    if band_count > 1 and (pairs := _pair_selected_bands(values, descriptions, indices, settings)):
        pairing, paired_indices = pairs
        _check_band_selection(len(paired_indices) // 2, descriptions, settings)
        return PixelEncoding(tuple(paired_indices), pairing)
    if settings.channels != "magnitude":
        raise ValueError("has no phase, so it can be read only with data.channels=magnitude")
    is_signed = band_count % 2 == 0 and (values.min(1) < 0).all()
    may_be_complex = is_signed and not _is_backscatter_in_decibels(values)
    if may_be_complex and settings.intensity_scale is None and not any(descriptions):
        raise ValueError(
            "has pairs of bands with negative values; specify their scale with "
            "data.intensity_scale=NAME: complex, decibels, or power with noise subtracted"
        )
    _check_band_selection(len(indices), descriptions, settings)
    values = values[indices]
    if len(indices) > 1 and any(map(_is_phase, values)):
        raise ValueError(
            "has a band of phases; choose the others with data.bands=NUMBER, or a list"
        )
    scale = _infer_intensity_scale(values, [descriptions[index] for index in indices], settings)
    is_rendering = scale == "decibels" and _is_grey_level_rendering(values)
    return PixelEncoding(
        tuple(indices),
        intensity_scale=scale or "magnitude",
        is_assumed=scale is None,
        is_rendering=is_rendering,
    )
