"""Runs that differ in chips, masks or network code are never treated as the same run."""

import shutil

import numpy as np
import pytest
import torch
from helpers import (
    QUICK_OVERRIDES,
    REPOSITORY,
    read_results_json,
    render_sample_chip,
    run_cli,
    run_train_command,
    save_file,
    train_run,
    write_mstar,
)

import sarmtl
from sarmtl import fingerprints
from sarmtl.errors import UserError
from sarmtl.io.storage import read_csv
from sarmtl.models import BACKBONES

TINY_ARGUMENTS = (
    "--config-dir",
    REPOSITORY / "examples" / "conf",
    "experiment=mine",
    *QUICK_OVERRIDES,
    "model.width=8",
)
STOP_CALLBACK_OVERRIDE = "+trainer.callbacks=[{_target_: hooks.SigtermCallback}]"


class Project:
    """A user's chips, masks and backbone, each of which can be edited."""

    def __init__(self, directory):
        self.chips = write_mstar(directory / "chips", count=3, masks=directory / "masks")
        self.masks = directory / "masks"
        self.plugin = directory / "tiny.py"
        shutil.copy(REPOSITORY / "examples" / "tiny.py", self.plugin)
        self.arguments = *TINY_ARGUMENTS, f"data.root={self.chips}", f"data.masks={self.masks}"

    def edit_component(self, component):
        if component == "chips":
            save_file(self.chips / "17_DEG/T72/SN_132/HB03787.015.png", render_sample_chip(5)[0])
        elif component == "masks":
            path = self.masks / "T72" / "HB03787.015.csv"
            save_file(path, np.roll(np.loadtxt(path, delimiter=","), 1))
        else:
            self.replace_activation("nn.LeakyReLU(0.1)")

    def replace_activation(self, code):
        self.plugin.write_text(self.plugin.read_text().replace("nn.ReLU()", code))


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setenv("SARMTL_PLUGINS", str(tmp_path / "tiny.py"))
    BACKBONES.pop("tiny", None)
    yield Project(tmp_path)
    BACKBONES.pop("tiny", None)


@pytest.mark.parametrize("component", ["chips", "masks", "network"])
@pytest.mark.slow
def test_sweep_rejects_changed_chips_masks_or_network(tmp_path, project, component):
    sweep_override = f"hydra.sweep.dir={tmp_path / 'sweep'}"
    run_train_command("-m", *project.arguments, "seed=0", sweep_override)
    project.edit_component(component)
    with pytest.raises(SystemExit) as error:
        run_train_command("-m", *project.arguments, "seed=0,1", sweep_override)
    assert str(error.value).count(f"- the {component}") == 2
    assert [row["seeds"] for row in read_csv(tmp_path / "sweep" / "table.csv")] == ["1"]


def test_sweep_continues_after_equivalent_code_change(tmp_path, project):
    arguments = (
        "-m",
        *project.arguments,
        "data.per_class=2",
        f"hydra.sweep.dir={tmp_path / 'sweep'}",
    )
    run_train_command(*arguments, "seed=0")
    project.replace_activation("nn.ReLU(inplace=True)")
    assert run_train_command(*arguments, "seed=0,1").count("already finished") == 1
    assert [row["seeds"] for row in read_csv(tmp_path / "sweep" / "table.csv")] == ["2"]


@pytest.mark.parametrize("component", ["masks", "network"])
def test_resume_rejects_changed_masks_or_network(tmp_path, project, monkeypatch, component):
    monkeypatch.setenv("STOP", "1")
    with pytest.raises(SystemExit, match="130"):
        run_train_command(
            *project.arguments, STOP_CALLBACK_OVERRIDE, f"hydra.run.dir={tmp_path / 'run'}"
        )
    project.edit_component(component)
    with pytest.raises(SystemExit, match=f"(?s)have changed.*- the {component}"):
        run_train_command(f"resume={tmp_path / 'run'}")


@pytest.mark.parametrize(("component", "seed"), [("chips", 0), ("masks", 1), ("network", 0)])
def test_report_separates_runs_with_different_identities(tmp_path, project, component, seed):
    run_train_command(*project.arguments, f"hydra.run.dir={tmp_path / 'runs/a'}")
    project.edit_component(component)
    run_train_command(*project.arguments, f"seed={seed}", f"hydra.run.dir={tmp_path / 'runs/b'}")
    run_cli("report", tmp_path / "runs", "--out", tmp_path / "table.md")
    assert [row["run"] for row in read_csv(tmp_path / "table.csv")] == ["a", "b"]
    assert f"Row 2 differs from row 1 in: the {component}" in (tmp_path / "table.md").read_text()
    if component == "network":
        with pytest.raises(SystemExit, match="code of the backbone tiny has changed"):
            run_cli("evaluate", tmp_path / "runs/a", "--out", tmp_path / "out")


def test_report_lists_differing_settings(tmp_path, trained_run):
    train_run(tmp_path / "other", *QUICK_OVERRIDES, "experiment=fast")
    run_cli("report", trained_run, tmp_path / "other", "--out", tmp_path / "table.md")
    text = (tmp_path / "table.md").read_text()
    for setting in (
        "trainer.max_epochs=8",
        "data.crop=32",
        "loss.segmentation=0.0",
        "model.width=16",
    ):
        assert setting in text


def test_code_change_invalidates_pretraining_cache(tmp_path, project, monkeypatch):
    def train_and_detect_pretraining(name):
        arguments = *project.arguments, "transfer=sar", "transfer.epochs=1", "trainer.max_epochs=1"
        return "Pre-training" in run_train_command(*arguments, f"hydra.run.dir={tmp_path / name}")

    assert train_and_detect_pretraining("a")
    assert not train_and_detect_pretraining("b")
    project.edit_component("network")
    assert train_and_detect_pretraining("c")
    monkeypatch.setattr(fingerprints, "compute_file_fingerprint", lambda path: "edited")
    monkeypatch.setattr(
        "sarmtl.experiment.pretraining.compute_code_fingerprint",
        fingerprints.compute_code_fingerprint.__wrapped__,
    )
    assert train_and_detect_pretraining("d")


def zero_middle_bytes(path):
    data = bytearray(path.read_bytes())
    middle = len(data) // 2
    data[middle : middle + 16384] = bytes(16384)
    path.write_bytes(data)


def create_weight_overwriter(value):
    def overwrite_weights(path):
        checkpoint = torch.load(path)
        largest_tensor = max(checkpoint["state_dict"].values(), key=torch.numel)
        largest_tensor[::2] = value
        torch.save(checkpoint, path)

    return overwrite_weights


@pytest.mark.parametrize(
    "corrupt_file",
    [zero_middle_bytes, create_weight_overwriter(torch.nan), create_weight_overwriter(0)],
)
def test_load_rejects_corrupt_weights(tmp_path, trained_run, corrupt_file):
    shutil.copy(trained_run / "model.ckpt", tmp_path)
    corrupt_file(tmp_path / "model.ckpt")
    with pytest.raises(UserError, match="damaged"):
        sarmtl.load(tmp_path)


@pytest.mark.parametrize("corrupt_file", [zero_middle_bytes, create_weight_overwriter(torch.nan)])
@pytest.mark.parametrize("name", ["finished/model.ckpt", "killed/last.ckpt"])
def test_corrupt_format_1_checkpoints_are_rejected(tmp_path, name, corrupt_file):
    run = (tmp_path / name).parent
    shutil.copytree(REPOSITORY / "tests/stored/format-1" / run.name, run)
    corrupt_file(tmp_path / name)
    if run.name == "finished":
        with pytest.raises(UserError, match="damaged"):
            sarmtl.load(run)
    else:
        with pytest.raises(UserError, match="damaged"):
            train_run(tmp_path, f"resume={run}")


def test_run_with_user_callbacks_can_resume(tmp_path, monkeypatch):
    monkeypatch.setenv("STOP", "1")
    with pytest.raises(KeyboardInterrupt):
        train_run(tmp_path, *QUICK_OVERRIDES, STOP_CALLBACK_OVERRIDE)
    monkeypatch.delenv("STOP")
    assert "Resuming after epoch 1" in run_train_command(f"resume={tmp_path}")
    assert len(read_results_json(tmp_path)["history"]) == 2
