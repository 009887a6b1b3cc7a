"""Tests with unusual file systems, console encodings, fonts and interruptions."""

import errno
import os
import warnings

import pytest
import torch
from helpers import (
    QUICK_OVERRIDES,
    render_sample_chip,
    run_cli,
    run_python,
    run_train_command,
    save_file,
    train_run,
    write_class_directories,
)

import sarmtl
from sarmtl import hardware
from sarmtl.config import compose_settings
from sarmtl.errors import UserError
from sarmtl.io.storage import read_csv
from sarmtl.runs import directory as run_directory

FAST_OVERRIDES = *QUICK_OVERRIDES, "experiment=fast", "trainer.max_epochs=1"


@pytest.mark.parametrize("error_number", [errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOSYS])
def test_run_directory_is_locked_without_flock_support(tmp_path, monkeypatch, error_number):
    def raise_os_error(*_):
        raise OSError(error_number, os.strerror(error_number))

    monkeypatch.setattr("fcntl.flock", raise_os_error)
    config = compose_settings(*FAST_OVERRIDES).as_plain_data()
    with (
        run_directory.lock_run_directory(tmp_path, config),
        pytest.raises(UserError, match=r"delete .*\.lock\.soft"),
    ):
        train_run(tmp_path, *FAST_OVERRIDES)
    assert train_run(tmp_path, *FAST_OVERRIDES).counts.test == 18


def test_disable_tf32_preserves_inheritance_of_global_precision():
    convolution_backend = torch.backends.cudnn.conv
    with torch.backends.flags(fp32_precision="ieee"):
        expected = convolution_backend.fp32_precision
    with hardware.disable_tf32():
        assert convolution_backend.fp32_precision == "ieee"
    with torch.backends.flags(fp32_precision="ieee"):
        assert convolution_backend.fp32_precision == expected


@pytest.mark.parametrize("interface", ["command", "python"])
def test_resume_renders_report_of_run_interrupted_after_results(
    tmp_path, monkeypatch, report_rendering, interface
):
    def raise_interrupt(_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("sarmtl.report.run_reports.write_run_report", raise_interrupt)
        with pytest.raises(KeyboardInterrupt):
            train_run(tmp_path, *FAST_OVERRIDES)
    if interface == "command":
        run_train_command(f"resume={tmp_path}")
    else:
        sarmtl.fit(resume=tmp_path)
    assert (tmp_path / "report.html").exists()
    assert not (tmp_path / "last.ckpt").exists()


def test_predict_can_be_retried_after_disk_full_error(tmp_path, trained_run, monkeypatch):
    def raise_os_error(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    chip_path = save_file(tmp_path / "chip.png", render_sample_chip()[0])
    arguments = "predict", trained_run, chip_path, "--out", tmp_path / "out"
    with monkeypatch.context() as patch:
        patch.setattr("sarmtl.commands.predict.draw_overlay", raise_os_error)
        with pytest.raises(SystemExit, match="No space"):
            run_cli(*arguments)
    run_cli(*arguments)
    (row,) = read_csv(tmp_path / "out" / "predictions.csv")
    assert (tmp_path / "out" / row["mask"]).exists()


def test_console_output_escapes_unencodable_characters(tmp_path):
    write_class_directories(tmp_path, ["café", "b"], 3)
    environment = os.environ | {"PYTHONIOENCODING": "cp932"}
    code = "from sarmtl.cli import main; main()"
    process = run_python("-c", code, "scan", tmp_path, env=environment, errors="replace")
    assert process.returncode == 0, process.stderr
    assert r"caf\xe9" in process.stdout


def test_figures_render_chinese_class_names_without_missing_glyphs(tmp_path, report_rendering):
    write_class_directories(tmp_path / "chips", ["坦克", "货船"], 5)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Glyph")
        train_run(
            tmp_path / "run", *FAST_OVERRIDES, "protocol=folders", f"data.root={tmp_path / 'chips'}"
        )
    assert (tmp_path / "run" / "figures" / "confusion.png").exists()


@pytest.mark.parametrize(
    ("overrides", "changes", "expected"),
    [
        (["model.name=compact"], {}, {"name": "compact"}),
        (
            ["experiment=fast", "model.name=tiny", "model.width=16"],
            {},
            {"name": "tiny", "width": 16},
        ),
        ([], {"model": {"name": "tiny", "width": 8}}, {"name": "tiny", "width": 8}),
    ],
)
def test_changing_backbone_name_drops_default_backbone_arguments(overrides, changes, expected):
    assert compose_settings(*overrides, **changes).model == expected
