"""Tests of resuming, overwrite protection, sweeps and checkpoint loading."""

import os
import pickle
import signal
import subprocess
import sys
import time

import pytest
import torch
from filelock import FileLock
from helpers import (
    QUICK_OVERRIDES,
    REPOSITORY,
    have_same_weights,
    read_results_json,
    render_sample_chip,
    run_python,
    run_train_command,
    save_file,
    train_run,
    write_mstar,
)

import sarmtl
from sarmtl.errors import UserError
from sarmtl.io.storage import read_csv, write_atomically
from sarmtl.training.module import MultiTaskModule

# Dropout and validation both carry state across epochs.
LONG_OVERRIDES = (
    *QUICK_OVERRIDES,
    "model=aconvnets",
    "data.crop=48",
    "data.val_fraction=0.3",
    "recipe.least_crops=48",
    "trainer.max_epochs=10",
)


@pytest.fixture(scope="module")
def uninterrupted_run(tmp_path_factory):
    run = tmp_path_factory.mktemp("uninterrupted_run")
    train_run(run, *LONG_OVERRIDES)
    return run


def train_until_signal(monkeypatch, run, *overrides, signal_number=signal.SIGINT):
    """Start a run, and send `signal_number` to this process halfway through the second epoch."""
    original_hook = MultiTaskModule.on_train_batch_start

    def send_signal_at_batch_start(self, batch, batch_index):
        if self.current_epoch == 1 and batch_index == len(self.trainer.train_dataloader) // 2:
            os.kill(os.getpid(), signal_number)
        original_hook(self, batch, batch_index)

    with monkeypatch.context() as patch:
        patch.setattr(MultiTaskModule, "on_train_batch_start", send_signal_at_batch_start)
        with pytest.raises(KeyboardInterrupt):
            train_run(run, *overrides)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_resume_after_signal_matches_uninterrupted_run(
    tmp_path, monkeypatch, uninterrupted_run, signal_number
):
    original_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    train_until_signal(monkeypatch, tmp_path, *LONG_OVERRIDES, signal_number=signal_number)
    signal.signal(signal.SIGINT, original_handler)
    assert not (tmp_path / "results.json").exists()
    with pytest.raises(UserError, match="seed was 0, and is now 1"):
        train_run(tmp_path, *LONG_OVERRIDES, "seed=1")
    results = train_run(tmp_path / "unused", f"resume={tmp_path}")
    assert have_same_weights(tmp_path, uninterrupted_run)
    expected_history = read_results_json(uninterrupted_run)["history"]
    expected_losses = [epoch["train_loss"] for epoch in expected_history]
    assert [epoch["train_loss"] for epoch in results["history"]] == expected_losses


@pytest.mark.slow
def test_resume_after_sigkill_matches_uninterrupted_run(tmp_path, uninterrupted_run):
    with subprocess.Popen(
        [sys.executable, "-m", "sarmtl.train", *LONG_OVERRIDES, f"hydra.run.dir={tmp_path}"]
    ) as process:
        while not (tmp_path / "last.ckpt").exists() and process.poll() is None:
            time.sleep(0.01)
        process.kill()
    assert not (tmp_path / "results.json").exists()
    train_run(tmp_path / "unused", f"resume={tmp_path}")
    assert have_same_weights(tmp_path, uninterrupted_run)


def test_resume_rejects_changed_chips(tmp_path, monkeypatch):
    chips = write_mstar(tmp_path / "chips")
    train_until_signal(
        monkeypatch,
        tmp_path / "run",
        *QUICK_OVERRIDES,
        "recipe.least_crops=48",
        f"data.root={chips}",
        signal_number=signal.SIGTERM,
    )
    save_file(next(chips.rglob("*.png")), render_sample_chip(5)[0])
    with pytest.raises(UserError, match=r"(?s)have changed.*the chips"):
        train_run(tmp_path / "unused", f"resume={tmp_path / 'run'}")


def test_finished_run_is_not_overwritten(uninterrupted_run):
    def read_run_files():
        return {path: path.read_bytes() for path in uninterrupted_run.rglob("*") if path.is_file()}

    original_files = read_run_files()
    process = run_python("-m", "sarmtl.train", "seed=3", f"hydra.run.dir={uninterrupted_run}")
    assert process.returncode != 0
    assert "never overwritten" in process.stderr
    assert "Traceback" not in process.stderr
    assert (
        "already finished" in run_python("-m", "sarmtl.train", f"resume={uninterrupted_run}").stdout
    )
    assert read_run_files() == original_files


def test_training_rejects_locked_run_directory(tmp_path):
    with FileLock(tmp_path / ".lock"), pytest.raises(UserError, match="Another process"):
        train_run(tmp_path, *QUICK_OVERRIDES)


@pytest.mark.slow
def test_sweep_with_failing_job_writes_table_and_can_be_rerun(tmp_path):
    arguments = (
        "-m",
        *QUICK_OVERRIDES,
        "loss.segmentation=0,-1,10",
        f"hydra.sweep.dir={tmp_path}",
    )
    process = run_python("-m", "sarmtl.train", *arguments)
    assert process.returncode != 0
    assert "loss.segmentation" in process.stderr
    assert "Traceback" not in process.stderr
    assert "Scores from simulated chips" in process.stdout
    assert "glyf" not in process.stdout
    rows = read_csv(tmp_path / "table.csv")
    assert [(row["loss.segmentation"], bool(row["iou_target_mean"])) for row in rows] == [
        ("0.0", False),
        ("10.0", True),
    ]
    with pytest.raises(SystemExit, match="These jobs failed"):
        run_train_command(*arguments)
    assert read_csv(tmp_path / "table.csv") == rows


@pytest.mark.slow
def test_external_backbone_and_experiment_train_and_require_plugin_to_load(tmp_path):
    examples = REPOSITORY / "examples"
    environment = os.environ | {"SARMTL_PLUGINS": str(examples / "tiny.py")}
    arguments = (
        "--config-dir",
        examples / "conf",
        "experiment=mine",
        "data.simulated_chips=4",
        "recipe.least_crops=0",
    )
    process = run_python(
        "-m", "sarmtl.train", *arguments, f"hydra.run.dir={tmp_path}", env=environment
    )
    assert "mine on three_class (simulated chips)" in process.stdout, process.stderr
    with pytest.raises(UserError, match="SARMTL_PLUGINS"):
        sarmtl.load(tmp_path)


def test_failed_atomic_write_preserves_existing_file(tmp_path):
    destination = save_file(tmp_path / "kept.txt", b"old")

    def write_partially():
        with write_atomically(destination, replace=True) as temporary_path:
            temporary_path.write_text("half")
            raise OSError("disk full")

    with pytest.raises(OSError, match="disk full"):
        write_partially()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_load_does_not_execute_pickled_code(tmp_path):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save(
        {"format_version": 1, "spec": DirectoryCreator()},
        tmp_path / "model.ckpt",
        pickle_module=pickle,
    )
    with pytest.raises(UserError, match="objects other than weights"):
        sarmtl.load(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_load_rejects_newer_checkpoint_format(tmp_path):
    torch.save({"format_version": 99}, tmp_path / "model.ckpt")
    with pytest.raises(UserError, match="Upgrade"):
        sarmtl.load(tmp_path)
