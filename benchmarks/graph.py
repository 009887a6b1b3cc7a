"""Measure the time and memory of label propagation for several sizes of the unlabelled pool.

The chips are 106×106 noise, the window size of `experiment=few`, with 192 random features each.
"""

import resource
import sys
import time

import numpy as np
import torch
from harness import run_in_subprocess
from torch.nn.functional import normalize

from sarmtl.methods.label_propagation import (
    build_affinity_matrix,
    compute_pixel_descriptors,
    propagate_labels,
)

CHIP_COUNTS = (5_000, 50_000)
CLASS_COUNT = 10


def measure_propagation(chip_count: int) -> str:
    """Return a line with the descriptor time, the time per round and the peak memory."""
    torch.manual_seed(0)
    chips = torch.randint(256, (chip_count, 1, 106, 106), dtype=torch.uint8)
    start_time = time.perf_counter()
    descriptors = compute_pixel_descriptors(chips)
    round_start_time = time.perf_counter()
    vectors = normalize(torch.cat([descriptors, normalize(torch.randn(chip_count, 192))], 1))
    affinity = build_affinity_matrix(vectors, neighbour_count=6)
    propagate_labels(affinity, np.eye(chip_count, CLASS_COUNT))  # One labelled chip per class.
    round_seconds = time.perf_counter() - round_start_time
    max_rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak_gigabytes = max_rss / (1e9 if sys.platform == "darwin" else 1e6)
    return (
        f"{chip_count:,} chips: {round_start_time - start_time:.1f} s for descriptors, "
        f"{round_seconds:.1f} s per round, {peak_gigabytes:.1f} GB"
    )


if __name__ == "__main__":
    for chip_count in CHIP_COUNTS:
        print(run_in_subprocess(measure_propagation, chip_count))
