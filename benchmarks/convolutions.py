"""Measure the share of the training time on a CPU that forward and backward convolutions take."""

from typing import Any, override

from harness import print_table
from speed import EPOCH_COUNT, EXPERIMENTS, EpochTimer, create_short_experiment, train_with_callback
from torch.profiler import ProfilerActivity, profile

from sarmtl.allocator import keep_freed_memory

CONVOLUTION_OPERATORS = ("aten::_convolution", "aten::convolution_backward")


class LastEpochProfiler(EpochTimer):
    """Callback that profiles the last epoch."""

    def __init__(self) -> None:
        """Create a profiler, without starting it."""
        super().__init__()
        self.profiler = profile(activities=[ProfilerActivity.CPU])

    @override
    def on_train_epoch_end(self, *_: Any) -> None:
        if len(self.end_times) == EPOCH_COUNT - 2:
            self.profiler.start()
        super().on_train_epoch_end()
        if len(self.end_times) == EPOCH_COUNT:
            self.profiler.stop()


def measure_convolution_share(experiment: str) -> float:
    """Return the fraction of an epoch's wall time that `experiment` spends in convolutions."""
    callback = LastEpochProfiler()
    train_with_callback(create_short_experiment(experiment, ("trainer.accelerator=cpu",)), callback)
    events = callback.profiler.key_averages()
    microseconds = sum(item.cpu_time_total for item in events if item.key in CONVOLUTION_OPERATORS)
    return float(microseconds / 1e6 / (callback.end_times[-1] - callback.end_times[-2]))


def main() -> None:
    """Print one table row per experiment."""
    keep_freed_memory()
    print_table(
        [
            {"Experiment": name, "Convolutions": f"{measure_convolution_share(name):.0%}"}
            for name in EXPERIMENTS
        ]
    )


if __name__ == "__main__":
    main()
