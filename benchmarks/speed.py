"""Compare the throughput of sarmtl and plain PyTorch, on MSTAR_ROOT or else on simulated chips.

The two implementations alternate in separate processes, and the median over repeats is reported.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple, override

import numpy as np
import plain
import torch
from harness import (
    RUNS_DIRECTORY,
    create_builder,
    create_worker_process,
    describe_setup,
    ensure_trained_run,
)
from lightning.pytorch.callbacks import Checkpoint
from tabulate import tabulate

import sarmtl
from sarmtl import hardware
from sarmtl.allocator import keep_freed_memory
from sarmtl.checkpoints.storage import load_network
from sarmtl.data.sampling import subsample_evenly
from sarmtl.experiment.builder import ExperimentBuilder
from sarmtl.inference.batching import choose_batch_size
from sarmtl.training.fit import fit_module
from sarmtl.training.global_state import preserve_global_state
from sarmtl.training.trainer import create_trainer

EXPERIMENTS = ("soc_mtl", "soc_tai", "best")
IS_CPU = hardware.get_default_device().type == "cpu"
EPOCH_COUNT = 3 if IS_CPU else 4
CHIPS_PER_CLASS = 64 if IS_CPU else 274
HEADINGS = (
    "Chips per second",
    "Experiment",
    "Plain",
    "sarmtl",
    "Ratio",
    "Label agreement",
    "Pixel agreement",
)

Outputs = dict[str, np.ndarray]  # Predicted labels and masks, by task name.


class Measurement(NamedTuple):
    """Throughput in chips per second, with the outputs if the workload is prediction."""

    throughput: float
    outputs: Outputs


class EpochTimer(Checkpoint):
    """Callback that times whole epochs, including logging and checkpointing.

    It subclasses `Checkpoint`, because other custom callbacks disable CUDA graphs.
    """

    def __init__(self) -> None:
        """Start with no recorded epochs."""
        self.end_times: list[float] = []

    @override
    def on_train_epoch_end(self, *_: Any) -> None:
        self.end_times.append(time.perf_counter())


def create_short_experiment(experiment: str, overrides: tuple[str, ...]) -> ExperimentBuilder:
    """Return the builder of `experiment` on `soc`, with the benchmark's epoch count and size."""
    return create_builder(
        experiment,
        f"trainer.max_epochs={EPOCH_COUNT}",
        f"recipe.crops_per_class={CHIPS_PER_CLASS}",
        f"data.simulated_chips={CHIPS_PER_CLASS}",
        "protocol=soc",
        *overrides,
    )


@preserve_global_state()
def train_with_callback(builder: ExperimentBuilder, callback: Checkpoint) -> None:
    """Train the experiment of `builder` with an additional `callback`, without scoring it."""
    with tempfile.TemporaryDirectory() as directory:
        trainer = create_trainer(builder.settings.trainer, Path(directory))
        trainer.callbacks.append(callback)  # type: ignore[attr-defined]
        module = builder.build_module(builder.build_network(), builder.split.identity)
        fit_module(trainer, module, builder.data, Path(directory))


def measure_sarmtl_training(run: Path, overrides: tuple[str, ...]) -> Measurement:
    """Measure sarmtl's training of the experiment `run.name`, excluding one warm-up epoch."""
    builder = create_short_experiment(run.name, overrides)
    timer = EpochTimer()
    train_with_callback(builder, timer)
    seconds = timer.end_times[-1] - timer.end_times[0]
    return Measurement(builder.data.crops_per_epoch * (EPOCH_COUNT - 1) / seconds, {})


def measure_plain_training(run: Path, overrides: tuple[str, ...]) -> Measurement:
    """Measure plain PyTorch's training of the experiment `run.name`."""
    builder = create_short_experiment(run.name, overrides)
    batch_size = builder.settings.recipe.batch_size
    crops_per_epoch = builder.data.crops_per_epoch
    throughput = plain.measure_training_throughput(
        builder.build_network(), builder.split, batch_size, crops_per_epoch, EPOCH_COUNT
    )
    return Measurement(throughput, {})


@cache
def load_test_crops(experiment: str) -> np.ndarray:
    """Return evenly spaced test crops (N, C, S, S) of `experiment`."""
    split = create_short_experiment(experiment, ()).split
    return split.crops(subsample_evenly(split.test, 16 * CHIPS_PER_CLASS))


def time_prediction(predict: Callable[[np.ndarray], Outputs], crops: np.ndarray) -> Measurement:
    """Time `predict(crops)` after a warm-up on a quarter of `crops`."""
    predict(crops[: len(crops) // 4])
    start_time = time.perf_counter()
    outputs = predict(crops)
    return Measurement(len(crops) / (time.perf_counter() - start_time), outputs)


def measure_sarmtl_prediction(run: Path, _: tuple[str, ...]) -> Measurement:
    """Measure `Model.predict` with the model of `run`."""
    model = sarmtl.load(run)

    def predict_labels(crops: np.ndarray) -> Outputs:
        predictions = model.predict(crops)
        probabilities = [list(prediction.probabilities.values()) for prediction in predictions]
        masks = np.array([prediction.mask for prediction in predictions])
        return {"recognition": np.argmax(probabilities, 1), "segmentation": masks}

    return time_prediction(predict_labels, load_test_crops(run.name))


def measure_sarmtl_pipeline(run: Path, _: tuple[str, ...]) -> Measurement:
    """Measure `Model.pipeline` with `exact=False`, with the model of `run`."""
    model = sarmtl.load(run)

    @torch.inference_mode()
    def predict_labels(crops: np.ndarray) -> Outputs:
        chips = torch.from_numpy(crops).to(model.device)
        outputs = model.pipeline(chips, exact=False, preprocessed=True)
        outputs["recognition"] = outputs["class_index"]
        return {task: outputs[task].numpy(force=True) for task in model.tasks}

    return time_prediction(predict_labels, load_test_crops(run.name))


def measure_plain_prediction(run: Path, _: tuple[str, ...]) -> Measurement:
    """Measure plain PyTorch at sarmtl's batch size and a quarter of it, and return the faster."""
    network = plain.convert_to_plain_network(load_network(run)[0]).eval()
    sarmtl_batch_size = choose_batch_size(network.spec.crop, hardware.get_default_device())
    measurements = []
    for batch_size in (sarmtl_batch_size, sarmtl_batch_size // 4):
        predict = partial(plain.predict_labels, network, batch_size=batch_size)
        measurements.append(time_prediction(predict, load_test_crops(run.name)))
    return max(measurements, key=lambda measurement: measurement.throughput)


WORKLOADS = {
    "training": (measure_plain_training, measure_sarmtl_training),
    "prediction": (measure_plain_prediction, measure_sarmtl_prediction),
    "pipeline": (measure_plain_prediction, measure_sarmtl_pipeline),
}


def format_cells(plain_results: list[Measurement], sarmtl_results: list[Measurement]) -> list[str]:
    """Return the cells for both throughputs, their ratio, and the label and pixel agreement."""
    cells = [
        f"{median(result.throughput for result in results):,.0f}"
        for results in (plain_results, sarmtl_results)
    ]
    ratios = [
        sarmtl_result.throughput / plain_result.throughput
        for plain_result, sarmtl_result in zip(plain_results, sarmtl_results, strict=True)
    ]
    cells.append(f"{median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})")
    expected = plain_results[0].outputs
    actual = sarmtl_results[0].outputs
    agreements = [f"{np.mean(actual[task] == expected[task]):.2%}" for task in expected]
    agreements += ["", ""]  # Training has no outputs, and some models have no masks.
    return cells + agreements[:2]


def main() -> None:
    """Print one table row per workload and experiment."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="additional Hydra overrides for training")
    parser.add_argument(
        "--runs", type=Path, default=RUNS_DIRECTORY, help="directory that caches trained runs"
    )
    parser.add_argument("--turns", type=int, default=5, help="number of repeats")
    parser.add_argument("--only", choices=WORKLOADS, help="measure only this workload")
    parser.add_argument("--experiment", choices=EXPERIMENTS, help="measure only this experiment")
    args = parser.parse_args()
    workloads = [args.only] if args.only else list(WORKLOADS)
    experiments = [args.experiment] if args.experiment else list(EXPERIMENTS)
    overrides = tuple(args.overrides)
    rows = []
    with create_worker_process() as plain_worker, create_worker_process() as sarmtl_worker:
        sarmtl_worker.submit(keep_freed_memory)
        for workload in workloads:
            measure_plain, measure_sarmtl = WORKLOADS[workload]
            for experiment in experiments:
                run = ensure_trained_run(args.runs / experiment)
                plain_results = []
                sarmtl_results = []
                for _ in range(args.turns):
                    future = plain_worker.submit(measure_plain, run, overrides)
                    plain_results.append(future.result())
                    future = sarmtl_worker.submit(measure_sarmtl, run, overrides)
                    sarmtl_results.append(future.result())
                rows.append([workload, experiment, *format_cells(plain_results, sarmtl_results)])
    source = create_short_experiment(EXPERIMENTS[0], ()).split.source
    print(describe_setup(source), *overrides, sep=", ")
    print(tabulate(rows, HEADINGS, "github", disable_numparse=True))


if __name__ == "__main__":
    main()
