"""Compare `experiment=custom` with an ImageNet ResNet-18 given the same split and twice the time.

    python benchmarks/custom.py DIR [OVERRIDE...]

The ResNet is fine-tuned in plain PyTorch with AdamW, on the same augmented crops and input scaling.
Its one-cycle learning-rate schedule spans its time budget. Without a GPU, times are CPU times.
"""

import sys
import tempfile
import time
from typing import override

import numpy as np
import timm
import torch
from harness import (
    QUIET_OVERRIDE,
    create_builder,
    describe_setup,
    format_mean_and_deviation,
    print_table,
    run_in_subprocess,
)
from lightning import Callback
from torch.nn import functional

import sarmtl
from sarmtl import hardware
from sarmtl.allocator import keep_freed_memory
from sarmtl.tasks import build_tasks
from sarmtl.transforms.scaling import InputScaling

SEEDS = (100, 101, 102)
PEAK_LEARNING_RATE = 1e-3
WARMUP_FRACTION = 0.15
HEADINGS = "Training (s)", "Accuracy (%)", "Balanced accuracy (%)", "Calibration error (%)"

get_time = time.perf_counter if torch.cuda.is_available() else time.process_time


class TrainingTimer(Callback):
    """Callback that stores the duration of training in `seconds`."""

    start_time = 0.0
    seconds = 0.0

    @override
    def on_train_start(self, *_: object) -> None:
        self.start_time = get_time()

    @override
    def on_train_end(self, *_: object) -> None:
        self.seconds = get_time() - self.start_time


def build_overrides(seed: int) -> list[str]:
    """Return the Hydra overrides for `seed` and the command-line arguments."""
    return [f"data.root='{sys.argv[1]}'", f"seed={seed}", *sys.argv[2:]]


def train_custom(seed: int) -> tuple[float | None, ...]:
    """Train `experiment=custom`, and return one value per heading, with metrics as fractions."""
    keep_freed_memory()
    timer = TrainingTimer()
    with tempfile.TemporaryDirectory() as directory:
        results = sarmtl.fit(
            QUIET_OVERRIDE,
            *build_overrides(seed),
            experiment="custom",
            trainer={"callbacks": [timer]},
            out=directory,
        ).results
    return timer.seconds, results.accuracy, results.balanced_accuracy, results.calibration_error


def train_resnet(seed: int, seconds: float) -> tuple[float | None, ...]:
    """Fine-tune a ResNet-18 for `seconds`, and return the same values as `train_custom`."""
    keep_freed_memory()
    builder = create_builder("custom", *build_overrides(seed))
    device = hardware.get_default_device()
    data = builder.data.to(device)
    spec = builder.spec
    resnet = timm.create_model(
        "resnet18.a1_in1k",
        pretrained=True,
        in_chans=spec.in_channels,
        num_classes=len(spec.classes),
    )
    network = torch.nn.Sequential(InputScaling(spec.scaling, spec.channels.channels), resnet)
    network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimizer = torch.optim.AdamW(network.parameters(), fused=True)
    start_time = get_time()
    while get_time() - start_time < seconds:
        for batch in data.train_dataloader():
            progress = (get_time() - start_time) / seconds
            if progress >= 1:
                break
            lr_factor = min(progress / WARMUP_FRACTION, (1 - progress) / (1 - WARMUP_FRACTION))
            optimizer.param_groups[0]["lr"] = PEAK_LEARNING_RATE * lr_factor
            optimizer.zero_grad()
            with torch.autocast(device.type, torch.bfloat16, hardware.has_bfloat16(device.type)):
                logits = network(batch["image"]).float()
            functional.cross_entropy(logits, batch["recognition"], label_smoothing=0.1).backward()
            optimizer.step()
    network.eval()
    with torch.no_grad():
        batches = (batch["image"] for batch in data.test_dataloader())
        logits = torch.cat([network(images) + network(images.flip(3)) for images in batches])
    targets = {"recognition": data.split.labels[data.split.test]}
    predictions = {"recognition": logits.softmax(1).numpy(force=True)}
    scores = sarmtl.score(build_tasks(spec.tasks), predictions, targets, spec.classes)
    return seconds, scores.accuracy, scores.balanced_accuracy, scores.calibration_error


def main() -> None:
    """Train both models with each seed, and print the comparison."""
    custom_results = [run_in_subprocess(train_custom, seed) for seed in SEEDS]
    resnet_results = [
        run_in_subprocess(train_resnet, seed, 2 * seconds)
        for seed, (seconds, *_) in zip(SEEDS, custom_results, strict=True)
    ]
    print(describe_setup(sys.argv[1]))
    rows = []
    for name, results in ("experiment=custom", custom_results), ("ResNet-18", resnet_results):
        print(name, "by seed:", ", ".join(f"{accuracy:.2%}" for _, accuracy, *_ in results))
        # The training time stays in seconds, and the three metrics become percentages.
        cells = format_mean_and_deviation(np.array(results, float) * (1, 100, 100, 100))
        rows.append({"Model": name} | dict(zip(HEADINGS, cells, strict=True)))
    print_table(rows)


if __name__ == "__main__":
    main()
