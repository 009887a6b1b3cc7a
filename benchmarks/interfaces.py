"""Time the readers, an ensemble and the training methods, by command and in Python, at two sizes.

The chips are simulated and the network is trivial, so the times are those of the host's work.
"""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import rasterio
from harness import (
    QUIET_OVERRIDE,
    TRIVIAL_OVERRIDES,
    print_table,
    time_call,
    time_command,
    time_training_command,
)
from PIL import Image

import sarmtl
from sarmtl.allocator import keep_freed_memory

CHIP_COUNTS = (300, 3000)
METHODS = ("supervised", "self_training", "fixmatch", "dann")
TRAINING_OVERRIDES = (
    *TRIVIAL_OVERRIDES,
    QUIET_OVERRIDE,
    "data.root=simulated",
    "protocol=three_class",
)
CLASS_COUNT = 3

type Timer = Callable[[int, Path], float]
"""Maps a chip count and an unused output path to the wall time in seconds."""


def write_chips(directory: Path, chips: np.ndarray) -> None:
    """Write 8-bit `chips` (N, H, W) to one subdirectory of `directory` for each format."""
    for name in "JPEG", "GeoTIFF", "HDF5":
        (directory / name).mkdir(parents=True)
    _, height, width = chips.shape
    transform = rasterio.Affine(0.2, 0, 500_000, 0, -0.2, 4_000_000)
    for index, chip in enumerate(chips):
        Image.fromarray(chip).save(directory / "JPEG" / f"{index}.jpg", quality=95)
        path = directory / "GeoTIFF" / f"{index}.tif"
        with rasterio.open(
            path, "w", "GTiff", width, height, 1, "EPSG:32616", transform, "float32"
        ) as raster:
            raster.write(chip.astype(np.float32), 1)
    with h5py.File(directory / "HDF5" / "chips.h5", "w") as file:
        file["images"] = chips


def create_prediction_timers(run: Path, root: Path, file_format: str) -> tuple[Timer, Timer]:
    """Return timers that predict the files from `write_chips`, by command and in Python."""

    def time_predict_command(chip_count: int, output_path: Path) -> float:
        inputs = root / str(chip_count) / file_format
        return time_command("predict", run, inputs, "--no-masks", "--out", output_path)

    def time_predict_call(chip_count: int, _: Path) -> float:
        inputs = root / str(chip_count) / file_format
        return time_call(partial(sarmtl.load(run).predict, inputs, masks=False))

    return time_predict_command, time_predict_call


def create_training_timers(method: str) -> tuple[Timer, Timer]:
    """Return timers that train for two passes over the chips, by command and in Python."""

    def list_overrides(chip_count: int) -> list[str]:
        class_size = chip_count // CLASS_COUNT
        sizes = f"data.simulated_chips={class_size}", f"recipe.crops_per_class={class_size}"
        pool = "data.per_class=5", "data.unlabelled=rest"
        return [*TRAINING_OVERRIDES, *sizes, *pool, f"method={method}", "trainer.max_epochs=2"]

    def time_train_command(chip_count: int, output_path: Path) -> float:
        overrides = *list_overrides(chip_count), f"hydra.run.dir={output_path}"
        sarmtl.datamodule(*list_overrides(chip_count))  # This fills the cache.
        return time_training_command(*overrides)

    def time_fit_call(chip_count: int, output_path: Path) -> float:
        return time_call(partial(sarmtl.fit, *list_overrides(chip_count), out=output_path))

    return time_train_command, time_fit_call


def main() -> None:
    """Print one table row per workload."""
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as directory_name:
        root = Path(directory_name)
        members = [
            sarmtl.fit(*TRAINING_OVERRIDES, seed=seed, out=root / f"run{seed}").folder
            for seed in range(3)
        ]
        time_command("ensemble", *members, "--out", root / "ensemble")
        chips = sarmtl.datamodule(*TRAINING_OVERRIDES).split.chips.images[:, 0]
        chips = (chips / chips.max((1, 2), keepdims=True) * 255).astype(np.uint8)
        for chip_count in CHIP_COUNTS:
            write_chips(root / str(chip_count), np.resize(chips, (chip_count, *chips.shape[1:])))
        timers_by_name = {
            f"Predict {name}": create_prediction_timers(members[0], root, name)
            for name in ("JPEG", "GeoTIFF", "HDF5")
        }
        timers_by_name["Predict JPEG, ensemble of three"] = create_prediction_timers(
            root / "ensemble", root, "JPEG"
        )
        timers_by_name |= {f"Train `{name}`": create_training_timers(name) for name in METHODS}
        rows = []
        for index, (name, timers) in enumerate(timers_by_name.items()):
            row = {"Seconds": name}
            for interface, measure_seconds in zip(("Command", "Python"), timers, strict=True):
                for chip_count in CHIP_COUNTS:
                    seconds = measure_seconds(chip_count, root / f"{interface}{index}_{chip_count}")
                    row[f"{interface}, {chip_count:,} chips"] = f"{seconds:.1f}"
            rows.append(row)
    print_table(rows)


if __name__ == "__main__":
    main()
