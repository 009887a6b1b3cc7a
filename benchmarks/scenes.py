"""Measure detection on synthetic scenes: a run's test chips blended into held-out real clutter."""

import argparse
import time
from collections import Counter
from pathlib import Path

import numpy as np
from harness import (
    add_experiment_arguments,
    find_experiment_runs,
    format_mean_and_deviation,
    print_table,
    read_grey_image,
    read_test_chips,
)
from PIL import Image

import sarmtl
from sarmtl.allocator import keep_freed_memory
from sarmtl.data.cropping import crop_centre
from sarmtl.inference.detection import Detection

PASTE_SIZE = 96  # Edge length of a pasted chip, in pixels.
TARGETS_PER_SCENE = 6
MAX_MATCH_DISTANCE = 20  # Pixels between a detection and its target.
KM2_PER_PIXEL = 0.2e-3**2  # MSTAR's pixel spacing is 0.2 m.


def paste_chips(
    background: np.ndarray, chips: list[np.ndarray], generator: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Blend `chips` into `background`, each scaled to the local median of the background.

    Returns:
        The 8-bit scene, and the (row, column) centre of each pasted chip.
    """
    scene = background.astype(np.float32)
    offsets = np.arange(PASTE_SIZE) - (PASTE_SIZE - 1) / 2
    # The circular blending mask fades to zero over its outer 12 pixels.
    alpha = np.clip((PASTE_SIZE / 2 - np.hypot(offsets[:, None], offsets)) / 12, 0, 1)
    # Each chip is placed in a separate grid cell, at a random offset of up to 32 pixels.
    grid_shape = np.array(background.shape) // (PASTE_SIZE + 32)
    cell_indices = generator.permutation(grid_shape.prod())[: len(chips)]
    cells = np.argwhere(np.ones(grid_shape))[cell_indices]
    corners = cells * (background.shape // grid_shape) + generator.integers(0, 33, cells.shape)
    for (top, left), chip in zip(corners, chips, strict=False):
        region = scene[top : top + PASTE_SIZE, left : left + PASTE_SIZE]
        crop = crop_centre(chip, PASTE_SIZE)
        region += alpha * (crop * np.median(region) / max(np.median(crop), 1) - region)
    return scene.clip(0, 255).astype(np.uint8), corners + PASTE_SIZE // 2


def find_matching_detection(detections: list[Detection], centre: np.ndarray) -> Detection | None:
    """Return the first detection within `MAX_MATCH_DISTANCE` of `centre`, if any."""
    for detection in detections:
        if np.hypot(*(centre - (detection.row, detection.column))) <= MAX_MATCH_DISTANCE:
            return detection
    return None


def measure_detection(run: Path, args: argparse.Namespace) -> dict[str, float]:
    """Print the throughput of `run`, and return its detection metrics by table heading."""
    model = sarmtl.load(run)
    generator = np.random.default_rng(0)
    chips, labels = read_test_chips(run)
    counts = Counter[str]()
    seconds = 0.0
    for scene_index, path in enumerate(sorted(args.clutter.iterdir()) * args.rounds):
        rows = generator.choice(len(chips), TARGETS_PER_SCENE, replace=False)
        background = read_grey_image(path)
        scene, centres = paste_chips(background, [chips[row] for row in rows], generator)
        if args.save and not (args.save / f"{path.stem}.png").exists():
            Image.fromarray(scene).save(args.save / f"{path.stem}.png")
        start_time = time.perf_counter()
        detections = model.detect(scene)
        if scene_index > 0:  # The first scene is a warm-up.
            seconds += time.perf_counter() - start_time
            counts["timed_pixels"] += scene.size
        counts.update(pixels=scene.size, targets=len(centres))
        for centre, label in zip(centres, labels[rows], strict=False):
            if match := find_matching_detection(detections, centre):
                detections.remove(match)
                counts.update(detected=1, correct=match.label == label, ok=match.status == "ok")
        counts["false_alarms"] += len(detections)
    area = counts["pixels"] * KM2_PER_PIXEL
    detected_count = counts["detected"]
    throughput = f"{counts['timed_pixels'] / seconds / 1e6:.1f} million pixels per second"
    print(f"{run}: {counts['targets']} targets pasted into {area:.2f} km², at {throughput}")
    return {
        "Detected (%)": 100 * detected_count / counts["targets"],
        "Of those, correctly classified (%)": 100 * counts["correct"] / max(detected_count, 1),
        "Of those, ok (%)": 100 * counts["ok"] / max(detected_count, 1),
        "False alarms per km²": counts["false_alarms"] / area,
        "Precision (%)": 100 * detected_count / max(detected_count + counts["false_alarms"], 1),
    }


def main() -> None:
    """Print one table row per experiment."""
    parser = argparse.ArgumentParser(description=__doc__)
    add_experiment_arguments(parser)
    parser.add_argument(
        "--clutter", type=Path, required=True, help="directory of scenes without targets"
    )
    parser.add_argument("--rounds", type=int, default=5, help="number of passes over the scenes")
    parser.add_argument("--save", type=Path, help="output directory for the first round's scenes")
    args = parser.parse_args()
    keep_freed_memory()
    rows = []
    for name, runs in find_experiment_runs(args).items():
        results = [measure_detection(run, args) for run in runs]
        cells = format_mean_and_deviation([list(result.values()) for result in results])
        rows.append({"Model": name} | dict(zip(results[0], cells, strict=True)))
    print_table(rows)


if __name__ == "__main__":
    main()
