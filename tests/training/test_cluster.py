"""Tests of Slurm jobs, simulated by environment variables and signals, and of unusable GPUs."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import QUICK_OVERRIDES, read_results_json, run_python, run_train_command, train_run
from lightning.fabric.plugins.environments.lightning import find_free_network_port

from sarmtl import hardware
from sarmtl.errors import UserError

SLURM_JOB_VARIABLES = {"SLURM_JOB_NAME": "job", "SLURM_JOB_ID": "7", "SLURM_NODEID": "0"}
SHORT_RUN_OVERRIDES = *QUICK_OVERRIDES, "experiment=fast", "trainer.max_epochs=1"


def build_slurm_environment(task_count, rank=0, *, srun=False):
    environment = SLURM_JOB_VARIABLES | {
        "SLURM_PROCID": str(rank),
        "SLURM_LOCALID": str(rank),
        "SLURM_NTASKS": str(task_count),
    }
    if srun:
        environment["SLURM_STEP_ID"] = "0"
    return environment


def test_multi_task_slurm_job_uses_one_device_unless_launched_by_srun(tmp_path, monkeypatch):
    for name, value in build_slurm_environment(8).items():
        monkeypatch.setenv(name, value)
    assert train_run(tmp_path / "a", *SHORT_RUN_OVERRIDES)["devices"] == 1
    monkeypatch.setenv("SLURM_STEP_ID", "0")
    with pytest.raises(UserError, match="in 8 tasks"):
        train_run(tmp_path / "b", *SHORT_RUN_OVERRIDES)


@pytest.mark.parametrize(("task_count", "weighting"), [(1, "uncertainty"), (2, "dwa")])
@pytest.mark.slow
def test_two_devices_train_in_one_or_two_slurm_tasks(tmp_path, task_count, weighting):
    overrides = *QUICK_OVERRIDES, "trainer.max_epochs=3", f"weighting={weighting}"
    arguments = "-m", "sarmtl.train", *overrides, "trainer.devices=2", f"hydra.run.dir={tmp_path}"
    rendezvous_variables = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(find_free_network_port()),
    }
    processes = [
        subprocess.Popen(
            [sys.executable, *arguments],
            env=os.environ
            | rendezvous_variables
            | build_slurm_environment(task_count, rank, srun=True),
        )
        for rank in range(task_count)
    ]
    assert [process.wait(120) for process in processes] == [0] * task_count
    results = read_results_json(tmp_path)
    assert results["devices"] == 2
    assert results["history"][-1]["weight_segmentation"] != 3


@pytest.mark.slow
def test_preempted_job_is_requeued_and_resumes(tmp_path):
    sweep_arguments = "-m", "hydra/launcher=submitit_local", f"hydra.sweep.dir={tmp_path}"
    options = (
        *SHORT_RUN_OVERRIDES,
        "trainer.max_epochs=4",
        "+trainer.callbacks=[{_target_: hooks.PreemptionCallback}]",
    )
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    }
    process = run_python("-m", "sarmtl.train", *sweep_arguments, *options, env=environment)
    assert process.returncode == 0, process.stderr
    assert "Resuming after epoch 2" in (tmp_path / "0" / "train.log").read_text()


def test_device_is_logged_first_and_piped_output_has_no_progress_bar(tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(hardware, "_NVIDIA_DRIVER_PATH", tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    stdout = run_train_command(
        *SHORT_RUN_OVERRIDES, "trainer.enable_progress_bar=true", f"hydra.run.dir={tmp_path}"
    )
    first_line = stdout.splitlines()[0]
    assert first_line.startswith("Training on CPU")
    assert "NVIDIA driver" in first_line
    assert "\nEpoch 1/1\n" in stdout
    assert "\r" not in stdout
    assert hardware.describe_device(torch.device("mps")) == "Apple GPU (MPS)"


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_unusable_gpu_is_rejected_before_training(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    with pytest.raises(UserError, match=r"(?s)cannot compute on cuda:0.*Install the torch build"):
        train_run(tmp_path, *SHORT_RUN_OVERRIDES, "trainer.accelerator=gpu")
