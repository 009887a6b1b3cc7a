"""Tests of parallel training: DDP within a run, and Hydra launchers across a sweep."""

import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import joblib
import pytest
import torch
from helpers import QUICK_OVERRIDES, have_same_weights, read_results_json, run_python

import sarmtl
from sarmtl.commands import launch
from sarmtl.io.storage import read_csv

DDP_OVERRIDES = (
    *QUICK_OVERRIDES,
    "trainer.devices=2",
    "data.val_fraction=0.3",
    "recipe.least_crops=99",
    "trainer.max_epochs=6",
    "weighting=pcgrad",
)


@pytest.mark.parametrize("rank_count", [2, 3])
def test_ranks_partition_training_chips_in_each_epoch(mstar_directory, rank_count):
    recipe = "recipe.balance=false", "recipe.batch_size=13"
    datamodule = sarmtl.datamodule(
        *QUICK_OVERRIDES, *recipe, data={"root": mstar_directory / "chips"}
    )
    datamodule.world_size = rank_count
    sampled_rows = []
    for rank in range(rank_count):
        datamodule.rank = rank
        sampled_rows += torch.cat(datamodule.sample_train_rows(1)).tolist()
    assert sorted(sampled_rows) == datamodule.split.train.tolist()


@pytest.mark.slow
def test_ddp_writes_one_run_and_resumes_after_sigkill(tmp_path):
    completed = run_python("-m", "sarmtl.train", *DDP_OVERRIDES, cwd=tmp_path)
    assert completed.returncode == 0, completed.stderr
    assert completed.stdout.count("Report:") == 1, completed.stderr
    (uninterrupted_run,) = (tmp_path / "runs").iterdir()
    results = read_results_json(uninterrupted_run)
    assert results["devices"] == 2
    assert {epoch["crops"] for epoch in results["history"]} == {99}
    paths = [row["path"] for row in read_csv(uninterrupted_run / "predictions.csv")]
    assert len(paths) == len(set(paths)) == results["counts"]["test"]
    assert sum(map(sum, results["confusion"])) == len(paths)

    interrupted_run = tmp_path / "interrupted"
    arguments = [
        sys.executable,
        "-m",
        "sarmtl.train",
        *DDP_OVERRIDES,
        f"hydra.run.dir={interrupted_run}",
    ]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE) as process:
        while not (interrupted_run / "last.ckpt").exists() and process.poll() is None:
            time.sleep(0.01)
        process.kill()
        process.stderr.read()  # Blocks until the second rank has also exited.
    assert not (interrupted_run / "results.json").exists()
    assert (
        run_python("-m", "sarmtl.train", f"resume={interrupted_run}", cwd=tmp_path).returncode == 0
    )
    assert have_same_weights(uninterrupted_run, interrupted_run)
    assert list((tmp_path / "runs").iterdir()) == [uninterrupted_run]


def test_multi_device_sweep_fails_and_suggests_launcher(tmp_path):
    completed = run_python(
        "-m", "sarmtl.train", "-m", *DDP_OVERRIDES, "seed=0,1", f"hydra.sweep.dir={tmp_path}"
    )
    assert completed.returncode != 0
    assert "hydra/launcher=joblib" in completed.stderr


@pytest.mark.parametrize("launcher", ["joblib", "submitit_local"])
@pytest.mark.slow
def test_parallel_jobs_use_one_thread_each_and_write_one_table(tmp_path, launcher):
    environment = {key: value for key, value in os.environ.items() if "NUM_THREADS" not in key}
    arguments = "-m", f"hydra/launcher={launcher}", "seed=0,1", f"hydra.sweep.dir={tmp_path}"
    completed = run_python("-m", "sarmtl.train", *arguments, *QUICK_OVERRIDES, env=environment)
    assert completed.returncode == 0, completed.stderr
    assert [row["seeds"] for row in read_csv(tmp_path / "table.csv")] == ["2"]
    assert all(", 1 threads" in read_results_json(tmp_path / job)["hardware"] for job in "01")
    if launcher == "submitit_local":
        # The launcher's default timeout of one hour would include the time spent waiting.
        assert "timeout_min: 525600" in (tmp_path / "multirun.yaml").read_text()


def run_concurrent_jobs(sweep_directory, expected_concurrency, function, **resources):
    """Run three rounds of jobs, and return their results and the maximum concurrency.

    Each job waits until `expected_concurrency` jobs hold resources, and then calls `function`.
    """
    running_jobs = []
    concurrency_samples = []
    barrier = threading.Barrier(expected_concurrency, timeout=20)

    def run_job(index):
        with launch.acquire_job_resources(sweep_directory, **resources):
            running_jobs.append(index)
            barrier.wait()
            time.sleep(0.05)
            concurrency_samples.append(len(running_jobs))
            result = function()
            running_jobs.remove(index)
        return result

    job_count = 3 * expected_concurrency
    with ThreadPoolExecutor(job_count) as pool:
        results = list(pool.map(run_job, range(job_count)))
    return results, max(concurrency_samples)


def test_cpu_count_determines_job_concurrency(tmp_path, monkeypatch):
    monkeypatch.setattr(joblib, "cpu_count", lambda: 5)
    monkeypatch.setattr(torch, "set_num_threads", lambda threads: None)
    _, max_concurrency = run_concurrent_jobs(
        tmp_path, 2, lambda: None, max_jobs=None, thread_count=2, use_gpu=False
    )
    assert max_concurrency == 2


@pytest.mark.parametrize(("jobs", "expected"), [(None, 3), (6, 6)])
def test_jobs_use_all_gpus_when_launcher_clears_visible_devices(
    tmp_path, monkeypatch, jobs, expected
):
    selected_device = threading.local()
    monkeypatch.setattr(os, "environ", os.environ | {"CUDA_VISIBLE_DEVICES": "4,5,7"})
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(
        torch.cuda, "set_device", lambda index: setattr(selected_device, "index", index)
    )
    launch.export_visible_gpus()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

    def get_selected_gpu():
        return os.environ["CUDA_VISIBLE_DEVICES"].split(",")[selected_device.index]

    used_gpus, max_concurrency = run_concurrent_jobs(
        tmp_path, expected, get_selected_gpu, max_jobs=jobs, thread_count=None, use_gpu=True
    )
    assert max_concurrency == expected
    assert sorted(used_gpus) == sorted("457" * expected)
