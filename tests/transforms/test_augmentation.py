"""Tests of geometric and radiometric augmentation."""

import math

import pytest
import torch
from helpers import render_sample_chip
from hypothesis import given
from hypothesis import strategies as st

from sarmtl.data.channels import convert_from_complex, convert_to_complex
from sarmtl.data.cropping import crop_centre
from sarmtl.settings import Augment
from sarmtl.tasks.azimuth import Azimuth, compute_angle_difference
from sarmtl.tasks.segmentation import Segmentation
from sarmtl.transforms import Warp, augmentation, radiometric
from sarmtl.transforms.geometric import compute_window_size, sample_warp

AUGMENT_SETTINGS = st.builds(
    Augment,
    extra=st.just([]),
    shift=st.integers(0, 20),
    rotate=st.floats(0, 180),
    stretch=st.floats(0, 0.5),
    steepen=st.floats(0, 0.5),
    shorten_shadow=st.floats(0, 3),
    flip=st.booleans(),
    saturate=st.floats(1, 8),
    gamma=st.floats(0, 0.5),
)


def create_generator(seed=0):
    return torch.Generator().manual_seed(seed)


def sample_positions(*arguments):
    return sample_warp(*arguments).positions


def augment_images_and_masks(images, masks, crop_size, settings, generator):
    targets = {} if masks is None else {"masks": Segmentation().warp_target}
    batch = augmentation.augment_batch(
        {"image": images[:, None], "masks": masks}, crop_size, settings, generator, targets
    )
    return batch["image"], batch.get("masks")


@given(AUGMENT_SETTINGS, st.floats(0, 360), st.integers(0, 99))
def test_azimuth_target_follows_rotation_and_mirroring(settings, azimuth, seed):
    """Check that a step along the warped heading maps to the original heading in the source."""
    settings = settings.model_copy(update={"steepen": 0})
    window_size = compute_window_size(48, settings)
    radians = math.radians(azimuth)
    warp = sample_warp(6, window_size, 48, settings, create_generator(seed))
    heading = Azimuth().warp_target(torch.full((6,), azimuth), warp).deg2rad()
    start = warp.positions[:, 24, 24]
    rows, columns = (
        24 + (20 * component).round().long() for component in (-heading.cos(), heading.sin())
    )
    end = warp.positions[range(6), rows, columns]
    source_heading = torch.atan2(
        end % window_size - start % window_size, start // window_size - end // window_size
    )
    errors = compute_angle_difference(source_heading.rad2deg(), torch.tensor(math.degrees(radians)))
    assert errors.abs().max() < 7


@pytest.mark.parametrize("target_top", [50, 60, 68])
def test_shorten_shadow_leaves_target_unchanged(target_top):
    masks = torch.zeros(16, 128, 128, dtype=torch.uint8)
    masks[:, target_top:78, 52:76] = 1
    masks[:, target_top - 30 : target_top, 52:76] = 2
    images = torch.tensor([20, 200, 2], dtype=torch.uint8)[masks.long()]
    _, labels = augment_images_and_masks(
        images, masks, 128, Augment(shorten_shadow=1), create_generator()
    )
    assert ((labels == 1) != (masks == 1)).sum((1, 2)).max() < 0.01 * (masks[0] == 1).sum()
    shadow_lengths = (labels[:, :, 64] == 2).sum(1)
    assert shadow_lengths.max() == 30
    assert 15 <= shadow_lengths.min() < 20


def test_vary_echoes_leaves_clutter_and_shadow_unchanged():
    images = torch.ones(64, 1, 32, 32)
    images[..., 12:20, 12:20] = 20
    images[..., :12, 12:20] = 0.1
    faded = radiometric.apply_random_target_gains(images, 0, 2, create_generator())
    varied = radiometric.apply_random_target_gains(images, 0.4, 0, create_generator())
    for augmented in faded, varied:
        assert torch.equal(augmented[images < 20], images[images < 20])
    assert faded.amax() == 20
    assert 4 < faded[..., 16, 16].min() < 8
    assert (varied[..., 12:20, 12:20].std((2, 3)) > 1).all()


def test_clutter_grain_adds_correlation_and_preserves_power():
    white_power, correlated_power = (
        radiometric.add_clutter(
            torch.ones(8, 1, 96, 96), 2, create_generator(), correlated=grain
        ).square()
        - 1
        for grain in (False, True)
    )
    torch.testing.assert_close(
        correlated_power.mean((2, 3)), white_power.mean((2, 3)), atol=1e-3, rtol=0.08
    )
    for power, expected_correlation in (white_power, 0), (correlated_power, 0.25):
        max_power_chip = power[power.mean((1, 2, 3)).argmax(), 0]
        adjacent_pixels = torch.stack([max_power_chip[1:].flatten(), max_power_chip[:-1].flatten()])
        assert adjacent_pixels.corrcoef()[0, 1].item() == pytest.approx(
            expected_correlation, abs=0.05
        )


def test_custom_warp_transforms_masks_and_azimuths():
    images = torch.rand(3, 2, 8, 8, generator=create_generator())
    batch = {
        "image": images,
        "masks": (images[:, 0] > 0.5).long(),
        "azimuth": torch.tensor([10.0, 100, torch.nan]),
    }
    targets = {"masks": Segmentation().warp_target, "azimuth": Azimuth().warp_target}
    warped = augmentation.warp_batch(batch, Warp(8, 8, angle=math.pi / 2), targets)
    assert torch.equal(warped["image"], images.rot90(1, (2, 3)))
    assert torch.equal(warped["masks"], batch["masks"].rot90(1, (1, 2)))
    torch.testing.assert_close(
        warped["azimuth"], torch.tensor([280, 10, torch.nan]), equal_nan=True
    )


@pytest.mark.parametrize("channel_format", ["magnitude_phase", "real_imaginary"])
def test_augmentation_is_independent_of_channel_format_and_preserves_phase(channel_format):
    settings = Augment(occlude=8, clutter=1, shade=0.5, saturate=4, gamma=0.3)
    complex_chips = torch.randn(4, 1, 16, 16, dtype=torch.cfloat, generator=create_generator())
    chips = torch.tensor(convert_from_complex(complex_chips.numpy(), channel_format))
    magnitudes = augmentation.augment_batch(
        {"image": complex_chips.abs()}, 16, settings, create_generator(), {}, "magnitude"
    )["image"]
    channels = augmentation.augment_batch(
        {"image": chips}, 16, settings, create_generator(), {}, channel_format
    )["image"]
    augmented = torch.tensor(convert_to_complex(channels.numpy(), channel_format))
    torch.testing.assert_close(augmented, magnitudes * complex_chips.sgn(), atol=1e-4, rtol=0)


@given(AUGMENT_SETTINGS, st.integers(0, 99))
def test_images_and_masks_stay_aligned(settings, seed):
    """Derive each pixel's brightness from a random label, so that any misalignment is detected."""
    window_size = compute_window_size(24, settings)
    masks = torch.randint(
        3, (6, window_size, window_size), generator=create_generator(seed), dtype=torch.uint8
    )
    images = torch.tensor([1, 8, 255], dtype=torch.uint8)[masks.long()]
    crops, labels = augment_images_and_masks(images, masks, 24, settings, create_generator(seed))
    assert crops.shape == (6, 1, 24, 24)
    for crop, mask in zip(crops[:, 0], labels, strict=True):
        assert torch.equal(torch.bucketize(crop, crop.unique()), mask)


@given(AUGMENT_SETTINGS, st.floats(0, 2), st.floats(0, 1))
def test_radiometric_augmentation_preserves_alignment_and_ignores_mask(settings, clutter, shade):
    settings = settings.model_copy(update={"clutter": clutter, "shade": shade, "saturate": 1})
    window_size = compute_window_size(64, settings)
    masks = torch.zeros(6, window_size, window_size, dtype=torch.uint8)
    masks[:, window_size // 2 - 3 : window_size // 2, window_size // 2 : window_size // 2 + 3] = 1
    crops, labels = augment_images_and_masks(
        masks * 1e6 + 1, masks, 64, settings, create_generator()
    )
    assert torch.equal(crops[:, 0] > 0.4 ** (1 + 2 * settings.gamma), labels == 1)
    assert torch.equal(
        crops, augment_images_and_masks(masks * 1e6 + 1, None, 64, settings, create_generator())[0]
    )


@given(AUGMENT_SETTINGS)
def test_window_contains_all_sampled_positions(settings):
    # steepen is disabled because it fills from the edge of the window.
    settings = settings.model_copy(update={"steepen": 0})
    window_size = compute_window_size(24, settings)
    positions = sample_positions(20, window_size + 20, 24, settings, create_generator())
    for coordinates in (positions // (window_size + 20), positions % (window_size + 20)):
        assert coordinates.min() >= 10
        assert coordinates.max() < window_size + 10


def test_occlusion_neither_changes_nor_depends_on_masks():
    settings = Augment(occlude=16)
    image, mask = (
        torch.tensor(crop_centre(array, 88)).expand(20, -1, -1) for array in render_sample_chip()
    )
    crops, labels = augment_images_and_masks(image, mask, 88, settings, create_generator())
    unoccluded = augment_images_and_masks(image, None, 88, Augment(), create_generator())[0]
    assert torch.equal(labels, mask.long())
    assert not torch.allclose(crops, unoccluded)
    assert torch.equal(
        crops, augment_images_and_masks(image, None, 88, settings, create_generator())[0]
    )
    assert torch.cosine_similarity(crops.flatten(1), unoccluded.flatten(1)).median() > 0.9


def test_steepen_shortens_shadow_more_than_target():
    masks = torch.zeros(200, 96, 96, dtype=torch.uint8)
    masks[:, 16:40] = 2
    masks[:, 40:60] = 1
    labels = augment_images_and_masks(masks, masks, 88, Augment(steepen=0.2), create_generator())[
        1
    ][..., 0]
    target_ratios = (labels == 1).sum(1) / 20
    shadow_ratios = (labels == 2).sum(1) / 24
    assert 0.75 <= target_ratios.min() < 0.9
    assert 0.45 < shadow_ratios.min() < 0.6
    assert target_ratios.max() == shadow_ratios.max() == 1


def test_shift_is_per_sample_and_covers_all_offsets():
    corners = sample_positions(600, 92, 88, Augment(shift=2), create_generator())[:, 0, 0]
    assert set(corners.tolist()) == {92 * row + column for row in range(5) for column in range(5)}


def test_default_augmentation_is_centre_crop():
    images = torch.rand(2, 12, 12, generator=create_generator())
    images[:, 6, 6] = 1
    crops, _ = augment_images_and_masks(images, None, 8, Augment(), create_generator())
    assert torch.equal(crops[:, 0], images[:, 2:10, 2:10])


def test_flip_is_in_cross_range_only():
    positions = sample_positions(50, 4, 4, Augment(flip=True), create_generator())
    assert set(positions[:, 0, 0].tolist()) == {0, 3}


def test_clipping_flattens_only_the_brightest_fraction():
    images = torch.arange(200.0).view(2, 1, 10, 10)
    clipped = radiometric.clip_brightest_pixels(images, 0.1)
    assert torch.equal(clipped[0], images[0].clamp(max=90))
    assert torch.equal(clipped[1], images[1].clamp(max=190))


def test_gaussian_noise_has_the_stated_deviation_on_square_roots():
    images = torch.full((200, 1, 32, 32), 0.25)
    noisy = radiometric.add_gaussian_noise(images, 0.09, create_generator())
    deviations = (noisy.sqrt() - 0.5).std((1, 2, 3))
    assert (deviations.min(), deviations.max()) == pytest.approx((0.03, 0.09), abs=0.005)
