"""Compare the training time to 99.13% on `soc` of `experiment=fast` and of A-ConvNets' recipe.

Data loading and evaluation are not timed for either. A-ConvNets is evaluated after each multiple of
sarmtl's training time, and its best accuracy counts, which favours it.
"""

import tempfile
import time
from statistics import mean, stdev

import plain
import torch
from harness import QUIET_OVERRIDE, create_builder, describe_setup, run_in_subprocess
from torch import nn

import sarmtl
from sarmtl.allocator import keep_freed_memory

TARGET_ACCURACY = 0.9913
SEEDS = (0, 1, 2)
MAX_EVALUATIONS = 20
BATCH_SIZE = 100
ACONVNETS_OVERRIDES = "model=aconvnets", "data.crop=88", "augment.shift=3", "recipe.exponent=1"


def train_fast_experiment(seed: int) -> tuple[float | None, float | None, str]:
    """Train `experiment=fast`, and return its training seconds, accuracy and data source."""
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as directory:
        results = sarmtl.fit(QUIET_OVERRIDE, experiment="fast", seed=seed, out=directory).results
    return results.train_seconds, results.accuracy, results.source


def train_aconvnets(interval_seconds: float) -> tuple[list[float], int]:
    """Return the test accuracy after each training interval, and the total number of crops."""
    builder = create_builder("fast", *ACONVNETS_OVERRIDES)
    split = builder.split
    network = plain.convert_to_plain_network(builder.build_network())
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d):  # The paper's N(0, 0.01) converges more slowly at first.
            nn.init.kaiming_uniform_(layer.weight)
    optimizer = torch.optim.SGD(network.parameters(), 1e-3, momentum=0.9, weight_decay=4e-3)
    steps = plain.run_training_steps(network, optimizer, split, BATCH_SIZE, crop_count=10**9)
    test_crops = split.crops(split.test)
    accuracies: list[float] = []
    elapsed_seconds = 0.0
    crop_count = 0
    while len(accuracies) < MAX_EVALUATIONS and max(accuracies, default=0) < TARGET_ACCURACY:
        network.train()
        while elapsed_seconds < interval_seconds * (len(accuracies) + 1):
            start_time = time.perf_counter()
            next(steps).item()
            elapsed_seconds += time.perf_counter() - start_time
            crop_count += BATCH_SIZE
        predicted = plain.predict_labels(network.eval(), test_crops, BATCH_SIZE)["recognition"]
        accuracies.append((predicted == split.labels[split.test]).mean())
    return accuracies, crop_count


def main() -> None:
    """Train both models, and print the ratio of their times to the target accuracy."""
    results = [run_in_subprocess(train_fast_experiment, seed) for seed in SEEDS]
    durations, accuracies, sources = zip(*results, strict=True)
    seconds = mean(durations)
    print(describe_setup(sources[0]))
    print(
        f"experiment=fast: {mean(accuracies):.2%} ± {stdev(accuracies):.2%} over {len(SEEDS)} "
        f"seeds, in {seconds:.1f} s of training"
    )
    if mean(accuracies) < TARGET_ACCURACY:
        print(f"The mean accuracy is below {TARGET_ACCURACY:.2%}, so the comparison is skipped.")
        return
    baseline_accuracies, crop_count = run_in_subprocess(train_aconvnets, seconds)
    interval_count = len(baseline_accuracies)
    best_accuracy = max(baseline_accuracies)
    print(
        f"A-ConvNets: best accuracy {best_accuracy:.2%} in {interval_count * seconds:.0f} s, "
        f"{crop_count:,} crops"
    )
    if best_accuracy < TARGET_ACCURACY:
        speedup = f"more than {interval_count}"
    else:
        speedup = f"{interval_count - 1} to {interval_count}"
    print(f"sarmtl reaches {TARGET_ACCURACY:.2%} {speedup} times faster")


if __name__ == "__main__":
    main()
