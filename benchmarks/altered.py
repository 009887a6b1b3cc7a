"""Measure statuses and accuracy on transformed test chips, and on images without targets."""

import argparse
import io
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from harness import (
    add_experiment_arguments,
    find_experiment_runs,
    format_mean_and_deviation,
    print_table,
    read_clutter_patches,
    read_test_chips,
    read_test_depressions,
)
from matplotlib import colormaps
from PIL import Image

import sarmtl
from sarmtl.allocator import keep_freed_memory
from sarmtl.errors import UserError
from sarmtl.inference.prediction import Prediction

HEADINGS = "correct", "incorrect and ok", "no_target"
SETS_WITHOUT_TARGETS = "Corners of chips", "Black", "Real clutter"


def resize_chip(chip: np.ndarray, size: int) -> np.ndarray:
    """Resize `chip` bilinearly to `size`×`size` pixels."""
    return np.asarray(Image.fromarray(chip).resize((size, size), Image.Resampling.BILINEAR))


def convert_to_decibels(chip: np.ndarray) -> np.ndarray:
    """Quantise the top 50 dB of `chip` to 8 bits."""
    levels = 20 * np.log10((chip + 0.5) / (float(chip.max()) + 0.5))
    return np.asarray(np.clip(levels / 50 + 1, 0, 1) * 255, np.uint8)


def apply_jet(chip: np.ndarray) -> np.ndarray:
    """Convert `chip` to RGB with the jet colour map."""
    return np.asarray(colormaps["jet"](chip, bytes=True))[..., :3]


def enhance_contrast(chip: np.ndarray) -> np.ndarray:
    """Imitate the contrast-enhanced copies with a gain of 3 to 8 that clips 0.3% of the pixels."""
    levels = chip / chip.max()
    gain = np.clip(1 / np.quantile(levels, 0.997), 3, 8)
    return np.asarray(np.minimum(levels * gain, 1) * 255 + 0.5, np.uint8)


def paste_off_centre(chip: np.ndarray) -> np.ndarray:
    """Paste `chip` at a random position in a 256×256 background tiled from its own clutter."""
    image = np.pad(chip[-32:], ((0, 224), (0, 256 - chip.shape[1])), "symmetric")
    top, left = np.random.default_rng(int(chip.sum())).integers(0, 257 - np.array(chip.shape))
    image[top : top + chip.shape[0], left : left + chip.shape[1]] = chip
    return image


def compress_jpeg(chip: np.ndarray) -> np.ndarray:
    """Return `chip` after a JPEG round trip at quality 75."""
    buffer = io.BytesIO()
    Image.fromarray(chip).save(buffer, "JPEG", quality=75)
    return np.asarray(Image.open(buffer))


TRANSFORMS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "Unchanged": lambda chip: chip,
    **{f"Resized to {size}": partial(resize_chip, size=size) for size in (368, 224, 128)},
    "Transposed": np.transpose,
    "Flipped vertically": lambda chip: chip[::-1],
    "Square root": lambda chip: (np.sqrt(chip / chip.max()) * 255).astype(np.uint8),
    "Contrast enhanced (simulated)": enhance_contrast,
    "Decibels": convert_to_decibels,
    "Decibels in jet": lambda chip: apply_jet(convert_to_decibels(chip)),
    "Off centre": paste_off_centre,
    "Transposed, decibels, 224, JPEG": lambda chip: compress_jpeg(
        resize_chip(convert_to_decibels(chip.T), 224)
    ),
    "Transposed, decibels, 368, jet": lambda chip: apply_jet(
        resize_chip(convert_to_decibels(chip.T), 368)
    ),
    "Resized to 128, JPEG": lambda chip: compress_jpeg(resize_chip(chip, 128)),
    "Resized to 64": partial(resize_chip, size=64),
    "Negative": lambda chip: 255 - chip,
    "Corners of chips": lambda chip: np.pad(chip[-40:, :40], 44, "symmetric"),
    "Black": np.zeros_like,
}


def compute_percentages(predictions: list[Prediction], labels: np.ndarray | None) -> list[float]:
    """Return one percentage per entry of `HEADINGS`.

    If `labels` is None, the images have no targets, and every prediction counts as incorrect.
    """
    statuses = np.array([prediction.status for prediction in predictions])
    if labels is None:
        is_correct = np.zeros(len(predictions), bool)
    else:
        is_correct = labels == [prediction.label for prediction in predictions]
    is_incorrect_and_ok = (statuses == "ok") & ~is_correct
    is_no_target = statuses == "no_target"
    return [100 * np.mean(flags) for flags in (is_correct, is_incorrect_and_ok, is_no_target)]


def measure_transforms(runs: list[Path], args: argparse.Namespace) -> dict[str, np.ndarray]:
    """Return the formatted percentages over `runs` for each image set, by name."""
    models = [sarmtl.load(run) for run in runs]
    chips, labels = read_test_chips(runs[0], args.every)
    depressions = read_test_depressions(runs[0], args.every)
    image_sets = {
        name: [transform(chip) for chip in chips]
        for name, transform in TRANSFORMS.items()
        if name.startswith(tuple(args.only))
    }
    if args.clutter:
        image_sets["Real clutter"] = read_clutter_patches(args.clutter)
    rows = {}
    for name, images in image_sets.items():
        has_targets = name not in SETS_WITHOUT_TARGETS
        expected_labels = labels if has_targets else None
        image_depressions = depressions if has_targets else None
        with tempfile.TemporaryDirectory() as directory:
            for index, image in enumerate(images):
                Image.fromarray(image).save(f"{directory}/{index:05}.png", compress_level=0)
            try:
                predictions_by_model = [
                    model.predict(directory, masks=False, depression=image_depressions)
                    for model in models
                ]
            except UserError:
                name += ": stops; with `scale=estimate`"
                predictions_by_model = [
                    model.predict(
                        directory, masks=False, depression=image_depressions, scale="estimate"
                    )
                    for model in models
                ]
        percentages = [
            compute_percentages(predictions, expected_labels)
            for predictions in predictions_by_model
        ]
        rows[name] = format_mean_and_deviation(percentages)
    return rows


def main() -> None:
    """Print one table row per image set, with columns for each experiment."""
    parser = argparse.ArgumentParser(description=__doc__)
    add_experiment_arguments(parser)
    parser.add_argument("--clutter", type=Path, help="directory of scenes without targets")
    parser.add_argument("--every", type=int, default=1, help="stride over the test chips")
    parser.add_argument("--only", nargs="+", default=[""], help="name prefixes of the transforms")
    args = parser.parse_args()
    keep_freed_memory()
    rows: dict[str, dict[str, str]] = {}
    for experiment, runs in find_experiment_runs(args).items():
        headings = [f"{experiment}: {heading}" for heading in HEADINGS]
        for name, cells in measure_transforms(runs, args).items():
            rows.setdefault(name, {"Copy": name}).update(zip(headings, cells, strict=True))
    print_table(list(rows.values()))


if __name__ == "__main__":
    main()
