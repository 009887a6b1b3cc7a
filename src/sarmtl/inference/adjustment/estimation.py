"""Estimate each image's `Adjustment` from its pixels and the user-specified corrections."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
import torch

from sarmtl.data.channels import compute_mean_magnitude
from sarmtl.data.cropping import crop_centre, downscale_planes, stack_centre_crops
from sarmtl.errors import UserError
from sarmtl.inference.adjustment import intensity, scale
from sarmtl.inference.adjustment.corrections import (
    ESTIMATE,
    UNADJUSTED,
    Adjustment,
    Adjustments,
    UserCorrections,
)
from sarmtl.inference.image_batches import ImageBatch, Images, list_image_shapes
from sarmtl.inference.inputs import Conversions, InputImage
from sarmtl.models.network import NetworkSpec
from sarmtl.ood.image_profile import ImageProfile
from sarmtl.ood.speckle_statistics import MIN_EDGE_LENGTH, measure_planes
from sarmtl.ood.target_layout import measure_layout

_CENTRAL_WINDOW_SIZE = 128  # Edge length of the smallest MSTAR vehicle chip, in pixels.
# Orientations, indexed by the quarter turns from the shadow direction of the training chips. A
# rotation moves the shadow in the same way as these reflections, so mirroring remains unknown.
_ORIENTATIONS_BY_QUARTER_TURNS = ("unchanged", "anti_transposed", "upside_down", "transposed")


@dataclass
class _Candidate:
    """A chip that may need an adjustment. Each step of the estimation updates it in place.

    Attributes:
        image: The decoded chip.
        plane: Its magnitudes (H, W), with the scale and intensity corrections so far applied.
        adjustment: The corrections so far.
    """

    image: InputImage
    plane: np.ndarray
    adjustment: Adjustment

    def update_adjustment(self, **fields: Any) -> None:
        self.adjustment = replace(self.adjustment, **fields)


def _list_planes(candidates: list[_Candidate]) -> list[np.ndarray]:
    return [candidate.plane for candidate in candidates]


def _centre_planes(
    planes: list[np.ndarray], profile: ImageProfile
) -> tuple[list[np.ndarray], dict[int, np.ndarray]]:
    """Replace each plane whose target is off centre with the window around that target.

    Returns:
        One plane or window for each of `planes`, and the offset of each such target by index.
    """
    targets = profile.find_off_centre_targets(planes)
    windows = [targets[row][1] if row in targets else plane for row, plane in enumerate(planes)]
    return windows, {row: offset for row, (offset, _) in targets.items()}


class AdjustmentEstimator:
    """Estimator of the corrections to apply to each image before inference.

    Attributes:
        conversions: Conversions that must be applied when the images are decoded.
    """

    def __init__(
        self,
        spec: NetworkSpec,
        profile: ImageProfile | None,
        stated: UserCorrections,
        *,
        is_intensity_stated: bool,
        device: torch.device,
    ) -> None:
        """Initialise the estimator.

        Args:
            spec: Specification of the network.
            profile: Statistics of the training chips. If None, only `stated` is applied.
            stated: User-specified corrections. These properties are not estimated.
            is_intensity_stated: Whether the user specified the intensity scale, in which case
                decoding converts it.
            device: Device on which batches of images are measured.
        """
        self.spec = spec
        self.profile = profile
        self.stated = stated
        self.device = device
        self.is_magnitude = spec.channels.channels == "magnitude"
        self.estimates_intensity_scale = self.is_magnitude and not is_intensity_stated
        self.conversions = Conversions(
            allows_unknown_intensity_scale=profile is not None,
            colour_maps=profile is not None and not profile.has_colour,
            pixel_spacing=profile.pixel_spacing if profile and stated.scale is None else None,
        )
        self.stated_adjustment = Adjustment(
            scale=stated.scale if isinstance(stated.scale, float) else 1,
            orientation=stated.orientation or "unchanged",
        )

    @property
    def is_active(self) -> bool:
        """True if the estimator can adjust any image."""
        return self.profile is not None or self.stated_adjustment != UNADJUSTED

    def _screen_planes(self, planes: Images, profile: ImageProfile) -> np.ndarray:
        """Return the rows of the `planes` (H, W) that differ from the training chips."""
        rows = np.flatnonzero(list_image_shapes(planes).min(1) >= MIN_EDGE_LENGTH)
        if not len(rows):
            return rows
        if len(rows) < len(planes):
            planes = [planes[row] for row in rows]
        statistics = measure_planes(planes, device=self.device)
        layout = measure_layout(planes, self.device)
        is_atypical = (
            scale.may_be_resized(statistics, profile)
            | profile.has_atypical_contrast(statistics)
            | profile.may_be_off_centre(layout)
            | (profile.count_quarter_turns(layout) > 0)
        )
        is_constant = layout.contrasts == 0
        return np.asarray(rows[is_atypical & ~is_constant])

    def estimate_adjustments(self, batch: ImageBatch) -> Adjustments:
        """Return the adjustment of each chip that needs one.

        Most chips need none, so a screening pass on the device selects those to analyse further.

        Raises:
            UserError: If an image is in decibels and its range cannot be estimated.
        """
        compute_planes = partial(compute_mean_magnitude, channel_format=self.spec.channels.channels)
        pixels = batch.pixels
        planes = list(map(compute_planes, pixels)) if isinstance(pixels, list) else pixels[:, 0]
        rows = {
            row
            for row, image in batch.converted_images.items()
            if image.colour_map or image.needs_decibel_range
        }
        if self.stated_adjustment != UNADJUSTED:
            rows = set(range(len(batch)))
        elif self.profile:
            rows.update(self._screen_planes(planes, self.profile).tolist())
        candidates = {
            row: self._create_candidate(batch.get_image(row), planes[row]) for row in sorted(rows)
        }
        if self.profile:
            self._estimate_corrections(list(candidates.values()), self.profile)
        adjustments = {}
        for row, candidate in candidates.items():
            adjustment = candidate.adjustment
            if adjustment.intensity_scale == "decibels" and not adjustment.decibel_range:
                raise UserError(
                    f"{candidate.image.path or 'An array'}: the decibel range from black to white "
                    "cannot be estimated. Set data.intensity_scale=decibels "
                    "data.decibel_range=NUMBER."
                )
            if adjustment != UNADJUSTED:
                adjustments[row] = adjustment
        return adjustments

    def extract_crops(self, batch: ImageBatch, adjustments: Adjustments) -> np.ndarray:
        """Return the network input (N, C, crop, crop) for `batch`, with `adjustments` applied."""
        crops = stack_centre_crops(batch.pixels, self.spec.crop)
        if adjustments:
            crops = crops.astype(np.float32)
        for row, adjustment in adjustments.items():
            crops[row] = self.extract_crop(batch.get_image(row), adjustment)
        return crops

    def extract_crop(self, image: InputImage, adjustment: Adjustment) -> np.ndarray:
        """Apply `adjustment` to `image`, and return the network input (C, crop, crop)."""
        if adjustment is UNADJUSTED:
            return crop_centre(image.pixels, self.spec.crop)
        pixels = intensity.convert_intensity(image.pixels, adjustment)
        return adjustment.extract_crop(pixels, self.spec.crop, interpolate=self.is_magnitude)

    def _create_candidate(self, image: InputImage, plane: np.ndarray) -> _Candidate:
        """Return a candidate with the corrections that the user and the file specify."""
        adjustment = replace(
            self.stated_adjustment,
            colour_map=image.colour_map,
            intensity_scale="decibels" if image.needs_decibel_range else "magnitude",
        )
        return _Candidate(image, plane, adjustment)

    def _estimate_corrections(self, candidates: list[_Candidate], profile: ImageProfile) -> None:
        """Estimate scale, intensity scale, then centre and orientation, applying each in turn."""
        min_edge_length = MIN_EDGE_LENGTH * max(self.stated_adjustment.scale, 1)
        candidates = [
            candidate for candidate in candidates if min(candidate.plane.shape) >= min_edge_length
        ]
        if not isinstance(self.stated.scale, float):
            self._estimate_scales(
                [candidate for candidate in candidates if not candidate.image.is_resampled], profile
            )
        for candidate in candidates:
            candidate.plane = downscale_planes(
                candidate.plane[None], candidate.adjustment.scale, smooth=True
            )[0]
        candidates = [
            candidate for candidate in candidates if min(candidate.plane.shape) >= MIN_EDGE_LENGTH
        ]
        if candidates:
            self._estimate_intensity_scales(candidates, profile)
            self._estimate_centres_and_orientations(candidates, profile)

    def _estimate_scales(self, candidates: list[_Candidate], profile: ImageProfile) -> None:
        """Estimate the scale of the candidates that show evidence of resizing."""
        statistics = measure_planes(_list_planes(candidates))
        may_be_resized = scale.may_be_resized(statistics, profile)
        candidates = list(compress(candidates, may_be_resized))
        if not candidates:
            return
        windows, _ = _centre_planes(_list_planes(candidates), profile)
        scales, is_uncertain = scale.estimate_scales(windows, profile)
        # Reflection padding also leaves a periodic pattern, but not in the centre.
        is_confirmed = ~is_uncertain & (scales >= 1)
        unconfirmed_windows = list(compress(windows, ~is_confirmed))
        central_statistics = measure_planes(unconfirmed_windows, _CENTRAL_WINDOW_SIZE)
        is_confirmed[~is_confirmed] = scale.may_be_resized(central_statistics, profile)

        is_clearly_resized = scale.has_atypical_size(statistics[may_be_resized], profile)
        if not (profile.has_native_pixels or self.stated.scale == ESTIMATE):
            # The training chips may have been resized in the same way.
            is_uncertain |= ~is_clearly_resized
        applied_scales = np.where(is_clearly_resized | ~is_uncertain, scales, 1)
        for row in np.flatnonzero(is_confirmed):
            candidates[row].update_adjustment(
                scale=float(applied_scales[row]),
                measured_scale=float(scales[row]),
                is_scale_uncertain=bool(is_uncertain[row]),
            )

    def _estimate_intensity_scales(
        self, candidates: list[_Candidate], profile: ImageProfile
    ) -> None:
        """Estimate the intensity scales and decibel ranges, and convert the planes."""
        if self.estimates_intensity_scale:
            unknown = [
                candidate for candidate in candidates if not candidate.image.needs_decibel_range
            ]
            scale_names = intensity.estimate_intensity_scales(_list_planes(unknown), profile)
            for candidate, scale_name in zip(unknown, scale_names, strict=True):
                candidate.update_adjustment(intensity_scale=scale_name)
        in_decibels = [
            candidate
            for candidate in candidates
            if candidate.adjustment.intensity_scale == "decibels"
        ]
        decibel_ranges = intensity.estimate_decibel_ranges(_list_planes(in_decibels), profile)
        for candidate, decibel_range in zip(in_decibels, decibel_ranges.tolist(), strict=True):
            candidate.update_adjustment(decibel_range=decibel_range)
        for candidate in candidates:
            candidate.plane = intensity.convert_intensity(candidate.plane, candidate.adjustment)

    def _estimate_centres_and_orientations(
        self, candidates: list[_Candidate], profile: ImageProfile
    ) -> None:
        """Centre each crop on its target, and align its shadow with that of the training chips.

        If an image has no target, the corrections whose estimates assume one are reverted.
        """
        windows, offsets = _centre_planes(_list_planes(candidates), profile)
        layout = measure_layout(windows)
        quarter_turns = profile.count_quarter_turns(layout)
        for row, candidate in enumerate(candidates):
            if layout.contrasts[row] < profile.min_target_contrast:
                if not candidate.image.needs_decibel_range:
                    candidate.update_adjustment(intensity_scale="magnitude", decibel_range=0)
                if candidate.adjustment.is_scale_uncertain:
                    candidate.update_adjustment(scale=1)
                continue
            if quarter_turns[row] and self.stated.orientation is None:
                orientation = _ORIENTATIONS_BY_QUARTER_TURNS[quarter_turns[row]]
                candidate.update_adjustment(orientation=orientation, is_mirror_unknown=True)
            if row in offsets:
                usual_offset = candidate.adjustment.map_offset(profile.target_offset)
                centre = offsets[row] * candidate.adjustment.scale - usual_offset
                candidate.update_adjustment(centre=(round(centre[0]), round(centre[1])))
