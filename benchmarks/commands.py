"""Time each `sarmtl` command from start to exit. MSTAR_ROOT must contain 8-bit images."""

import argparse
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
from harness import RUNS_DIRECTORY, ensure_trained_run, read_test_chips, time_command
from PIL import Image
from scenes import paste_chips
from tabulate import tabulate

SCENE_SIZE = 8192
SCENE_TARGET_COUNT = 400


def create_scene(chips: list[np.ndarray]) -> np.ndarray:
    """Return an 8-bit scene of Rayleigh speckle with `chips` pasted into it."""
    generator = np.random.default_rng(0)
    # Indexing a table of 65,536 speckle values avoids a scene-sized float64 array.
    indices = generator.integers(0, 1 << 16, (SCENE_SIZE, SCENE_SIZE), np.uint16)
    background = generator.rayleigh(12, 1 << 16).astype(np.uint8)[indices]
    scene, _ = paste_chips(background, chips, generator)
    return scene


def main() -> None:
    """Print the wall time of each command."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--runs", type=Path, default=RUNS_DIRECTORY, help="directory that caches trained runs"
    )
    source_run = ensure_trained_run(parser.parse_args().runs / "soc_mtl")
    with tempfile.TemporaryDirectory() as directory_name:
        root = Path(directory_name)
        chips, _ = read_test_chips(source_run)
        run = shutil.copytree(source_run, root / "run")
        inputs = root / "in"
        inputs.mkdir()
        for index, chip in enumerate(chips):
            Image.fromarray(chip).save(inputs / f"{index}.jpg", quality=95)
        scene = root / "s.npy"
        np.save(scene, create_scene(chips[:SCENE_TARGET_COUNT]))
        predict_all_name = f"predict, {len(chips):,} files"
        detect_name = f"detect, pasted, {SCENE_SIZE:,} × {SCENE_SIZE:,}"
        commands: dict[str, list[object]] = {
            "scan": ["scan", os.environ["MSTAR_ROOT"]],
            "predict, one file": ["predict", run, inputs / "0.jpg", "--out", root / "a"],
            predict_all_name: ["predict", run, inputs, "--out", root / "b"],
            f"{predict_all_name}, --no-masks": [
                "predict",
                run,
                inputs,
                "--no-masks",
                "--out",
                root / "c",
            ],
            detect_name: ["detect", run, scene, "--out", root / "d"],
            "evaluate": ["evaluate", run, "--out", root / "e"],
            "audit": ["audit", run],
            "report": ["report", run, root / "e", "--out", root / "table.html"],
            "export": ["export", run, "--out", root / "model.onnx"],
        }
        rows = [(name, time_command(*arguments)) for name, arguments in commands.items()]
    print(tabulate(rows, ["sarmtl", "Seconds"], "github", floatfmt=".1f"))


if __name__ == "__main__":
    main()
