"""Measure the time and memory of a training command for data sets up to ATRNet-STAR's size.

The chips are 128×128 TIFF files of noise with two 8-bit bands, in 40 classes, and take up to
6.6 GB. Each run reads them with an empty cache, checks for duplicates, trains for 20 steps and
tests on 1% of them.
"""

import io
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import tifffile

CHIP_COUNTS = (20_000, 200_000)
CLASS_COUNT = 40
CHIP_SHAPE = (2, 128, 128)


def write_chips(root: Path, indices: range) -> None:
    """Write one TIFF file of noise per index, in class directories under `root`."""
    template = np.zeros(CHIP_SHAPE, np.uint8)
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, template, photometric="minisblack", planarconfig="separate")
    header = buffer.getvalue()[: -template.size]
    generator = np.random.default_rng(indices.start)
    for index in indices:
        path = root / f"class{index % CLASS_COUNT}" / f"{index}.tif"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(header + generator.bytes(template.size))


def main() -> None:
    """Print the CPU time and peak memory for each of `CHIP_COUNTS`."""
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        written_count = 0
        for chip_count in CHIP_COUNTS:
            write_chips(directory / "chips", range(written_count, chip_count))
            written_count = chip_count
            overrides = (
                "experiment=custom",
                "trainer.max_steps=20",
                "data.test_fraction=0.01",
                f"data.root={directory / 'chips'}",
                f"hydra.run.dir={directory / str(chip_count)}",
            )
            process = subprocess.Popen(
                [sys.executable, "-m", "sarmtl.train", *overrides],
                env=os.environ | {"SARMTL_CACHE": str(directory / "cache")},
                stdout=subprocess.DEVNULL,
            )
            _, status, usage = os.wait4(process.pid, 0)
            assert status == 0
            cpu_seconds = usage.ru_utime + usage.ru_stime
            peak_gigabytes = usage.ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)
            print(f"{chip_count:,} chips: {cpu_seconds:.0f} s of CPU, {peak_gigabytes:.1f} GB")


if __name__ == "__main__":
    main()
