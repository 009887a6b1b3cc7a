"""Tests that training and inference put each tensor on the right device, without a GPU."""

from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pytest
import torch
from helpers import QUICK_OVERRIDES, render_sample_chip
from simulated_cuda import SimulatedCudaError, SimulatedGraphRunner, install_simulated_cuda

import sarmtl

pytestmark = pytest.mark.slow

OVERRIDES = (*QUICK_OVERRIDES, "trainer.accelerator=cuda", "recipe.crops_per_class=16")
UNLABELLED_OVERRIDES = "experiment=few_unlabelled model.width=8 data.per_class=2"


@pytest.fixture(scope="module", name="simulated_cuda_worker")
def start_simulated_cuda_worker():
    """Return a process in which the simulated device is installed."""
    with ProcessPoolExecutor(1, get_context("spawn"), install_simulated_cuda) as executor:
        yield executor


def train_and_predict(overrides, run_directory):
    """Return the hardware's name, the number of captured calls, and the labels on each device."""
    SimulatedGraphRunner.capture_count = 0
    run = sarmtl.fit(*OVERRIDES, *overrides.split(), out=run_directory)
    chips = np.array([render_sample_chip(index)[0] for index in range(6)])
    labels = {}
    for model in run.model, sarmtl.load(run_directory, "cpu"):
        model.predict(chips)
        model.detect(np.hstack(chips))
        labels[model.device.type] = [item.label for item in model.predict(chips, exact=True)]
    return run.results.hardware, SimulatedGraphRunner.capture_count, labels


def add_tensors_on_two_devices():
    return torch.ones(2, device="cuda") + torch.ones(2)


def convert_device_tensor_to_array():
    return torch.ones(2).to("cuda").numpy()


def read_value_during_capture():
    runner = SimulatedGraphRunner(float, "cuda")
    return [runner(torch.ones((), device="cuda")) for _ in range(3)]


@pytest.mark.parametrize(
    "function",
    [add_tensors_on_two_devices, convert_device_tensor_to_array, read_value_during_capture],
)
def test_simulated_device_rejects_what_cuda_rejects(simulated_cuda_worker, function):
    with pytest.raises(SimulatedCudaError):
        simulated_cuda_worker.submit(function).result()


@pytest.mark.parametrize(
    ("overrides", "uses_graphs"),
    [
        ("experiment=soc_mtl data.val_fraction=0.3 weighting=uncertainty", True),
        ("experiment=soc_tai data.crop=64", True),
        ("experiment=best model.width=8 data.crop=64 protocol=eoc_d_45", True),
        ("experiment=pose protocol=confusers weighting=pcgrad", False),
        (UNLABELLED_OVERRIDES, True),
        (f"{UNLABELLED_OVERRIDES} method=fixmatch", True),
        (f"{UNLABELLED_OVERRIDES} method=dann", True),
        (f"{UNLABELLED_OVERRIDES} method=mean_teacher cuda_graphs=true", False),
    ],
)
def test_run_trains_and_predicts_on_the_device(
    simulated_cuda_worker, tmp_path, overrides, uses_graphs
):
    hardware, capture_count, labels = simulated_cuda_worker.submit(
        train_and_predict, overrides, tmp_path
    ).result()
    assert hardware == "Simulated GPU"
    assert bool(capture_count) == uses_graphs
    assert labels["cuda"] == labels["cpu"]
