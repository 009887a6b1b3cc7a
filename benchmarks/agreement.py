"""Compare default predictions with `exact=True` on all test chips, over several seeds."""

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
from sarmtl.data.cropping import crop_centre
from sarmtl.evaluation.scoring import score_task
from sarmtl.experiment.builder import ExperimentBuilder
from sarmtl.runs.directory import read_settings
from sarmtl.transforms.depression import get_depressions

IOU_HEADINGS = {"iou_target": "IoU target", "iou_shadow": "IoU shadow"}


def measure_differences(run: Path) -> tuple[dict[str, int], dict[str, float]]:
    """Return chip counts and mask differences, by heading. IoUs are default minus exact."""
    model = sarmtl.load(run)
    split = ExperimentBuilder(read_settings(run)).split
    crops = split.crops(split.test)
    depressions = get_depressions(split.records(split.test))
    default_predictions = model.predict(crops, depression=depressions, exact=False)
    exact_predictions = model.predict(crops, depression=depressions, exact=True)
    pairs = list(zip(default_predictions, exact_predictions, strict=True))
    counts = {
        "Chips": len(pairs),
        "Label mismatches": sum(default.label != exact.label for default, exact in pairs),
        "Status mismatches": sum(default.status != exact.status for default, exact in pairs),
    }
    mask_differences = {}
    if task := model.tasks.get("segmentation"):
        default_masks = np.array([prediction.mask for prediction in default_predictions])
        exact_masks = np.array([prediction.mask for prediction in exact_predictions])
        mask_differences["Mask pixel mismatches (%)"] = 100 * np.mean(default_masks != exact_masks)
        if task.is_ground_truth(split):
            targets = crop_centre(task.targets(split)[split.test], split.crop)
            default_scores = score_task(task, default_masks, targets)
            exact_scores = score_task(task, exact_masks, targets)
            for name in exact_scores:
                if name in IOU_HEADINGS:
                    ious = np.array([default_scores[name][0], exact_scores[name][0]], float)
                    mask_differences[IOU_HEADINGS[name]] = ious[0] - ious[1]
    return counts, mask_differences


def main() -> None:
    """Print one table row per experiment."""
    parser = argparse.ArgumentParser(description=__doc__)
    add_experiment_arguments(parser)
    keep_freed_memory()
    rows = []
    for experiment, runs in find_experiment_runs(parser.parse_args()).items():
        counts_by_run, differences_by_run = zip(*map(measure_differences, runs), strict=True)
        row = {"Experiment": experiment}
        for heading in counts_by_run[0]:
            row[heading] = f"{sum(counts[heading] for counts in counts_by_run):,}"
        for heading in differences_by_run[0]:
            values = [differences[heading] for differences in differences_by_run]
            row[heading] = str(format_mean_and_deviation(values, 3))
        rows.append(row)
    print_table(rows)


if __name__ == "__main__":
    main()
