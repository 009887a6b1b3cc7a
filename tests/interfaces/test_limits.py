"""Resource limits and invalid files cause short errors, without hangs or excessive memory use."""

import json
import os
import resource
import shutil
import signal
from pathlib import PureWindowsPath

import numpy as np
import pytest
import tifffile
from cases import measure_peak_memory
from helpers import (
    QUICK_OVERRIDES,
    read_results_json,
    run_cli,
    run_python,
    run_train_command,
    save_file,
    train_run,
    write_class_directories,
)

from sarmtl.errors import UserError
from sarmtl.io.storage import strip_common_directory


def test_write_failure_names_file_and_run_can_resume(tmp_path):
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    original_handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (900_000, original_limits[1]))
    try:
        with pytest.raises(SystemExit, match=r"Cannot write .*last\.ckpt"):
            run_train_command(*QUICK_OVERRIDES, f"hydra.run.dir={tmp_path}")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
        signal.signal(signal.SIGXFSZ, original_handler)
    run_train_command(f"resume={tmp_path}")
    assert len(read_results_json(tmp_path)["history"]) == 2
    assert not list(tmp_path.glob(".*partial*"))


def test_commands_reject_unwritable_output_directory(tmp_path, trained_run, monkeypatch):
    unwritable_directory = save_file(tmp_path / "file", b"") / "run"
    for arguments in (
        [f"hydra.run.dir={unwritable_directory}"],
        ["-m", f"hydra.sweep.dir={unwritable_directory}"],
    ):
        with pytest.raises(SystemExit, match=r"^Error: .*file"):
            run_train_command(*arguments, *QUICK_OVERRIDES)
    # File permissions do not restrict the root user, so the access check is mocked.
    monkeypatch.setattr(os, "access", lambda path, mode: False)
    for arguments in ["evaluate", trained_run, "--out", tmp_path / "out"], ["audit", trained_run]:
        with pytest.raises(SystemExit, match="not a writable directory"):
            run_cli(*arguments)


def create_key_remover(key):
    def remove_key(data):
        content = json.loads(data)
        content.pop(key, None)
        return json.dumps(content).encode()

    return remove_key


@pytest.mark.parametrize(
    ("name", "corrupt_bytes"),
    [
        ("gallery.npz", lambda data: data[:2000]),
        ("results.json", lambda data: data[:200]),
        ("results.json", lambda data: b"[" * 100_000),
        ("results.json", create_key_remover("iou")),
        ("results.json", create_key_remover("settings")),
        ("results.json", create_key_remover("hardware")),
    ],
)
def test_report_names_corrupt_run_file(tmp_path, trained_run, name, corrupt_bytes):
    run = shutil.copytree(trained_run, tmp_path / "run")
    save_file(run / name, corrupt_bytes((run / name).read_bytes()))
    with pytest.raises(SystemExit, match=f"{name} is damaged"):
        run_cli("report", run, "--out", tmp_path / "page.html")
    assert not list(tmp_path.glob("page*"))


def test_deeply_nested_directories_and_yaml_are_rejected(tmp_path):
    (tmp_path / "deep").joinpath(*"d" * 101).mkdir(parents=True)
    for arguments in ["scan"], ["report", "--out", tmp_path / "page.html"]:
        with pytest.raises(SystemExit, match="more than 100 deep"):
            run_cli(*arguments, tmp_path / "deep")
    nested_yaml = save_file(tmp_path / "config.yaml", b"[" * 1200 + b"]" * 1200)
    for setting in f"protocol={nested_yaml}", f"resume={tmp_path}":
        with pytest.raises(UserError, match=r"config\.yaml"):
            train_run(tmp_path / "run", setting)


@pytest.mark.parametrize("name", ["a/pipe.png", "a/HB03787.015"])
def test_scan_rejects_named_pipe_without_opening_it(tmp_path, name):
    os.mkfifo(write_class_directories(tmp_path, "ab", 2) / name)
    os.mkfifo(tmp_path / "pipe.zip")
    with pytest.raises(SystemExit, match=f"{name}: .*pipe"):
        run_cli("scan", tmp_path)


def test_inputs_on_different_drives_get_distinct_names():
    paths = [PureWindowsPath(drive, "chips/1.png") for drive in ("C:/", "D:/", "//host/share/")]
    assert [name.as_posix() for name in strip_common_directory(paths)] == [
        f"{drive}/chips/1.png" for drive in ("C", "D", "host_share")
    ]


def test_scan_rejects_tiff_with_many_bands_before_decoding(tmp_path):
    bands = np.zeros((1024, 1024, 40), np.uint8)
    tifffile.imwrite(
        tmp_path / "a.tif",
        bands,
        photometric="minisblack",
        planarconfig="contig",
        compression="zlib",
    )

    def assert_scan_fails():
        with pytest.raises(SystemExit, match="40 bands"):
            run_cli("scan", tmp_path)

    assert measure_peak_memory(assert_scan_fails) < bands.nbytes / 2


@pytest.mark.slow
def test_predict_bounds_memory_for_large_images(tmp_path, trained_run):
    first_path = save_file(tmp_path / "in" / "0.png", np.zeros((3000, 3000), np.uint8))
    for index in range(1, 16):
        shutil.copy(first_path, first_path.with_stem(str(index)))
    arguments = "predict", trained_run, first_path.parent, "--no-masks", "--out", tmp_path / "out"
    assert measure_peak_memory(lambda: run_cli(*arguments)) < 9 * 3000**2


@pytest.mark.slow
def test_rejected_or_resumed_run_leaves_no_empty_directory(tmp_path, trained_run):
    assert run_python("-m", "sarmtl.train", "seed=-1", cwd=tmp_path).returncode == 1
    assert run_python("-m", "sarmtl.train", f"resume={trained_run}", cwd=tmp_path).returncode == 0
    assert not list(tmp_path.iterdir())
