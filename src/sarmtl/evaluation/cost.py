"""Inference cost of a model."""

import statistics
import timeit
from typing import Any

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from sarmtl.inference.runner import Runner

_TIMING_REPEATS = 7


def measure_cost(model: Runner) -> dict[str, Any]:
    """Measure a model's size and speed.

    Returns:
        Three fields of a run's results. `parameters` is the parameter count. `flops` covers all
        heads for one view of one chip, and counts a multiply-add as two operations. `latency` is
        the median time in seconds for a batch of one chip, with all test-time views, in float32.
    """
    shape = (1, model.spec.in_channels, model.crop, model.crop)
    crop = np.random.default_rng(0).rayleigh(size=shape).astype(np.float32)
    with torch.no_grad(), FlopCounterMode(display=False) as flop_counter:
        model.network(torch.from_numpy(crop).to(model.device))
    durations = timeit.repeat(lambda: model.run(crop), number=1, repeat=_TIMING_REPEATS)
    return {
        "parameters": model.parameters,
        "flops": flop_counter.get_total_flops(),
        "latency": statistics.median(durations),
    }
