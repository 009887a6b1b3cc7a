"""Measure the prediction statuses of MSTAR models on their test chips and on SAMPLE's chips."""

import argparse
from pathlib import Path

import numpy as np
from harness import (
    add_experiment_arguments,
    find_experiment_runs,
    format_mean_and_deviation,
    print_table,
)

import sarmtl
from sarmtl.allocator import keep_freed_memory
from sarmtl.io.storage import read_csv

# SAMPLE's class directories, with the MSTAR class name for those that both data sets have.
SHARED_CLASSES = {"2s1": "2S1", "bmp2": "BMP2", "btr70": "BTR70", "t72": "T72", "zsu23": "ZSU23-4"}
SAMPLE_ONLY_CLASSES = "m1", "m2", "m35", "m548", "m60"


def measure_statuses(run: Path, sample_root: Path) -> dict[str, float]:
    """Return the percentages of `run` by heading. Test chips are limited to `soc`'s serials."""
    model = sarmtl.load(run)
    rows = read_csv(run / "predictions.csv")
    soc_serials = {row["serial"] for row in rows if row["label"] not in ("BMP2", "T72")}
    soc_serials |= {"9563", "132"}  # The only BMP2 and T72 serials in `soc`.
    test_paths = [row["path"] for row in rows if row["serial"] in soc_serials]
    test_predictions = model.predict(test_paths, masks=False)
    unknown_paths = [sample_root / "real" / name for name in SAMPLE_ONLY_CLASSES]
    unknown_predictions = model.predict(unknown_paths, masks=False)
    is_incorrect_and_ok = [
        prediction.status == "ok" and prediction.label != label
        for name, label in SHARED_CLASSES.items()
        for prediction in model.predict(sample_root / "synth" / name, masks=False)
    ]
    flags_by_heading = {
        "`soc`: adjusted": [bool(prediction.adjusted) for prediction in test_predictions],
        "`soc`: ok": [prediction.status == "ok" for prediction in test_predictions],
        "Unknown vehicles: ok": [prediction.status == "ok" for prediction in unknown_predictions],
        "Synthetic chips: incorrect and ok": is_incorrect_and_ok,
    }
    return {heading: 100 * float(np.mean(flags)) for heading, flags in flags_by_heading.items()}


def main() -> None:
    """Print the per-seed values, and one table row per experiment."""
    parser = argparse.ArgumentParser(description=__doc__)
    add_experiment_arguments(parser)
    parser.add_argument(
        "--sample", type=Path, required=True, help="SAMPLE's png_images/qpm directory"
    )
    args = parser.parse_args()
    keep_freed_memory()
    rows = []
    for name, runs in find_experiment_runs(args).items():
        results = [measure_statuses(run, args.sample) for run in runs]
        values_by_seed = [list(result.values()) for result in results]
        print(name, "by seed:", np.round(values_by_seed, 2).tolist())
        cells = format_mean_and_deviation(values_by_seed, 2)
        rows.append({"Model": name} | dict(zip(results[0], cells, strict=True)))
    print_table(rows)


if __name__ == "__main__":
    main()
