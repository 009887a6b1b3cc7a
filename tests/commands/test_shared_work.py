"""Start-up imports, worker processes, and the work that the jobs of a sweep share."""

import os
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import QUICK_OVERRIDES, run_train_command, train_run, write_class_directories
from threadpoolctl import ThreadpoolController

import sarmtl
from sarmtl import parallel
from sarmtl.checkpoints.storage import load_network
from sarmtl.errors import UserError
from sarmtl.experiment import builder
from sarmtl.report import run_reports

needs_workers = pytest.mark.skipif(parallel.count_usable_cores() < 2, reason="cannot fork workers")


@needs_workers
def test_workers_use_one_blas_thread_and_leave_the_parent_unchanged():
    blas = ThreadpoolController().select(user_api="blas")

    def get_thread_counts():
        return {library["num_threads"] for library in blas.info()}

    with blas.limit(limits=2), parallel.WorkerPool(get_thread_counts, 1) as pool:
        assert pool.submit().result() == {1}
        assert get_thread_counts() == {2}


@pytest.mark.parametrize("arguments", [["--cfg", "job"], ["recipe.lr=-1"]])
def test_command_answers_without_importing_numpy_or_torch(tmp_path, arguments):
    command = [sys.executable, "-X", "importtime", "-m", "sarmtl.train", *arguments]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert "lr: " in process.stdout or "recipe.lr: Input should be greater" in process.stderr
    modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "hydra" in modules
    assert not modules & {"numpy", "torch"}


@pytest.mark.slow
def test_sweep_loads_chips_once_and_equals_single_runs(tmp_path):
    sweep_arguments = "loss.segmentation=1,2", f"hydra.sweep.dir={tmp_path / 'sweep'}"
    with mock.patch.object(builder, "load_chips", wraps=builder.load_chips) as load_chips:
        run_train_command("-m", *QUICK_OVERRIDES, *sweep_arguments)
        assert load_chips.call_count == 1
        train_run(tmp_path / "alone", *QUICK_OVERRIDES, "loss.segmentation=2")
        assert load_chips.call_count == 2
    runs = tmp_path / "sweep" / "1", tmp_path / "alone"
    assert len({(run / "predictions.csv").read_text() for run in runs}) == 1
    shared, alone = (load_network(run)[1].ood_detector.as_plain_data() for run in runs)
    assert shared.pop("profile") == alone.pop("profile")
    torch.testing.assert_close(shared, alone, rtol=0, atol=0)


@needs_workers
@pytest.mark.parametrize("is_worker_killed", [False, True])
def test_reports_are_written_by_a_worker_or_else_by_the_sweep(
    tmp_path, monkeypatch, is_worker_killed
):
    parent_id = os.getpid()

    def write_process_id(run):
        if is_worker_killed and os.getpid() != parent_id:
            os._exit(1)
        (run / "report.html").write_text(str(os.getpid()))

    monkeypatch.setattr(run_reports, "write_run_report", write_process_id)
    with run_reports.RUN_REPORTS.use_worker_process():
        run_reports.RUN_REPORTS.write_report(tmp_path)
    assert ((tmp_path / "report.html").read_text() == str(parent_id)) == is_worker_killed


@needs_workers
def test_workers_decode_like_one_process(tmp_path, trained_run, monkeypatch):
    root = write_class_directories(tmp_path / "chips", "ab", 6)
    model = sarmtl.load(trained_run)

    def decode_and_predict(cache_name):
        monkeypatch.setenv("SARMTL_CACHE", str(tmp_path / cache_name))
        chips = sarmtl.datamodule("protocol=folders", f"data.root={root}").split.chips
        predictions = model.predict(root, adjust=False)
        return chips.images, chips.masks, [prediction.confidence for prediction in predictions]

    expected = decode_and_predict("serial")
    monkeypatch.setattr(parallel, "_MIN_ITEMS_PER_WORKER", 2)
    monkeypatch.setattr(parallel, "_ITEMS_PER_TASK", 5)
    with mock.patch.object(parallel, "WorkerPool", wraps=parallel.WorkerPool) as create_pool:
        np.testing.assert_equal(decode_and_predict("parallel"), expected)
        assert create_pool.call_count == 2
    damaged_path = next(root.glob("b/*"))
    damaged_path.write_bytes(damaged_path.read_bytes()[:100])
    with pytest.raises(UserError, match=damaged_path.name):
        model.predict(root)
