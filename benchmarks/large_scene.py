"""Measure the time and memory of `sarmtl detect` on a GeoTIFF the size of a Sentinel-1 product.

The scene is simulated: 16-bit speckle with simulated chips pasted into it, and a no-data border.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

import numpy as np
import rasterio
from rasterio.windows import Window

from sarmtl.datasets.mstar.protocol import ChipGroup
from sarmtl.datasets.mstar.simulated import create_simulated_chips, render_chip

ROW_COUNT = 16_000
COLUMN_COUNT = 25_000
STRIP_HEIGHT = 1000
BORDER_WIDTH = 300


def write_scene(path: Path) -> None:
    """Write the scene as DEFLATE-compressed strips, with one chip per million pixels."""
    generator = np.random.default_rng(0)
    record = create_simulated_chips([ChipGroup("T72", "132", 17, 1)], 1)[0]
    # Adding 1 keeps valid pixels distinct from the no-data value 0.
    chip = render_chip(record)[0].astype(np.uint16) * 8 + 1
    with rasterio.open(
        path,
        "w",
        height=ROW_COUNT,
        width=COLUMN_COUNT,
        count=1,
        dtype="uint16",
        nodata=0,
        compress="deflate",
        zlevel=1,
        crs="EPSG:32616",
        transform=rasterio.Affine(0.2, 0, 530_000, 0, -0.2, 3_840_000),
    ) as dataset:
        for top in range(0, ROW_COUNT, STRIP_HEIGHT):
            # The median of a Rayleigh distribution is 1.18 times its scale.
            speckle = generator.rayleigh(np.median(chip) / 1.18, (STRIP_HEIGHT, COLUMN_COUNT))
            strip = speckle.astype(np.uint16) + 1
            for left in range(500, COLUMN_COUNT, 1000):
                strip[400 : 400 + len(chip), left : left + len(chip)] = chip
            strip[:, :BORDER_WIDTH] = 0
            dataset.write(strip, 1, window=Window(0, top, COLUMN_COUNT, STRIP_HEIGHT))


def measure_detection(run: Path, scene: Path) -> str:
    """Run `sarmtl detect` on `scene`, and return a line with its throughput and peak memory."""
    command = "from sarmtl.cli import main; main()"
    arguments = "detect", run, scene, "--out", f"{scene}.detections"
    start_time = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-c", command, *arguments])
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    rate = ROW_COUNT * COLUMN_COUNT / (time.perf_counter() - start_time) / 1e6
    peak_gigabytes = usage.ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)
    return f"{scene.name}: {rate:.1f} million pixels per second, {peak_gigabytes:.2f} GB"


def main() -> None:
    """Measure the scene as a file and inside a zip archive."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="the directory of a finished MSTAR run")
    run = parser.parse_args().run
    with tempfile.TemporaryDirectory() as directory:
        scene = Path(directory, "scene.tif")
        archive_path = Path(directory, "scene.zip")
        # Limit the cache, because a child process inherits its parent's peak memory.
        with rasterio.Env(GDAL_CACHEMAX=64 << 20):
            write_scene(scene)
        with zipfile.ZipFile(archive_path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            archive.write(scene, scene.name)
        for path in scene, archive_path:
            print(measure_detection(run, path))


if __name__ == "__main__":
    main()
