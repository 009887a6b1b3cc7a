"""Inputs and expected values that several test modules share."""

import tracemalloc
from pathlib import Path

import numpy as np
from matplotlib import colormaps
from PIL import Image


def measure_peak_memory(function):
    """Call `function` and return its peak traced memory in bytes."""
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


SAMPLE_NAME_PATTERN = "{}_{}_A_elevDeg_{:03}_azCenter_{:03}_22_serial_b01"


SCENE_NAME_PATTERN = "S1A_IW_{}_1S{}_20160518T084127_20160518T084152_011311_011260_84AB"


FORMAT_1_DIRECTORY = Path(__file__).with_name("stored") / "format-1"


def resize_image(image, size, method=Image.Resampling.BILINEAR):
    return np.asarray(Image.fromarray(image).resize((size, size), method))


def convert_to_decibels(image):
    decibels = 20 * np.log10((image + 0.5) / (float(image.max()) + 0.5))
    return (np.clip(decibels / 50 + 1, 0, 1) * 255).astype(np.uint8)


def apply_colour_map(image, name="jet"):
    return colormaps[name](image, bytes=True)[..., :3]


def shift_off_centre(image):
    return np.roll(image, (26, -30), (0, 1))


# Altered copies of a chip: (image transform, mask transform, expected text of the adjustment).
ALTERED_COPIES = {
    "transposed": (np.transpose, np.transpose, "reoriented"),
    "upside down": (np.flipud, np.flipud, "reoriented"),
    "enlarged": (
        lambda image: resize_image(image, 368),
        lambda mask: resize_image(mask, 368, 0),
        "resized by 0.35",
    ),
    "slightly enlarged": (
        lambda image: resize_image(image, 160),
        lambda mask: resize_image(mask, 160, 0),
        "resized",
    ),
    "off centre": (shift_off_centre, shift_off_centre, "centred"),
    "decibels": (convert_to_decibels, np.asarray, "converted"),
    "power": (lambda image: image.astype(np.uint16) ** 2, np.asarray, "power"),
    "jet": (apply_colour_map, np.asarray, "jet"),
    "combined": (
        lambda image: apply_colour_map(resize_image(convert_to_decibels(image.T), 368), "viridis"),
        lambda mask: resize_image(mask.T, 368, 0),
        "viridis",
    ),
}


# The numbers of training, test and unknown-class chips in each complete MSTAR protocol.
CHIP_COUNTS_BY_PROTOCOL = {
    "soc": (2747, 2425, 0),
    "soc_variants": (2747, 3203, 0),
    "eoc_d": (1128, 1151, 0),
    "eoc_d_same_serial": (1195, 1151, 0),
    "eoc_d_45": (1195, 1212, 0),
    "eoc_d_30_three": (896, 863, 0),
    "eoc_d_45_three": (896, 909, 0),
    "articulation": (1195, 384, 0),
    "eoc_c": (996, 3569, 0),
    "eoc_v": (996, 2710, 0),
    "three_class": (698, 587, 0),
    "confusers": (698, 587, 548),
}
