"""Tests of the `sarmtl scan` command."""

import shutil

import pytest
from helpers import run_python, run_scan, save_file, write_class_directories, write_mstar
from PIL import Image

from sarmtl.cli import main


def test_scan_reports_protocols_masks_duplicates_and_skipped_files(tmp_path):
    chips = write_mstar(tmp_path / "chips", masks=tmp_path / "masks")
    (tmp_path / "masks/T72/HB03787.015.csv").unlink()
    shutil.copy(next(chips.rglob("HB03787.015.png")), chips)
    save_file(chips / "START.HTM", b"<html>")
    summary = run_scan(chips, "--masks", tmp_path / "masks", "--sheet", tmp_path / "sheet.png")
    assert (summary["chips"], summary["masks"], len(summary["duplicates"])) == (12, 11, 1)
    assert summary["groups"][-1] == {
        "class": "T72",
        "serial": "132",
        "depression": 17,
        "scene": 1,
        "found": 2,
        "expected": 232,
        "masks": 1,
    }
    three_class = summary["protocols"]["three_class"]
    assert (three_class["train"], three_class["test"]) == (6, 6)
    assert (three_class["runs"], three_class["complete"]) == (True, False)
    soc = summary["protocols"]["soc"]
    assert not soc["runs"]
    assert "Mixed Targets" in soc["notes"][0]
    assert [entry["path"] for entry in summary["passed_over"]] == [str(chips / "START.HTM")]
    assert Image.open(tmp_path / "sheet.png").height == 3 * 130


def test_scan_groups_custom_data_by_directory(tmp_path):
    summary = run_scan(write_class_directories(tmp_path, ["ship", "tanker"], 3))
    assert [(group["class"], group["found"]) for group in summary["groups"]] == [
        ("ship", 3),
        ("tanker", 3),
    ]
    runnable_protocols = [
        name for name, protocol in summary["protocols"].items() if protocol["runs"]
    ]
    assert runnable_protocols == ["folders"]


def test_scan_prints_summary_and_fails_on_corrupt_file(tmp_path, capsys):
    save_file(write_mstar(tmp_path) / "17_DEG/T72/HB03799.015", b"stub")
    with pytest.raises(SystemExit, match=r"HB03799\.015"):
        main(["scan", str(tmp_path)])
    assert "12 chips" in capsys.readouterr().out


def test_cli_import_avoids_numpy_and_scan_avoids_torch(mstar_directory):
    code = (
        "import sys; from sarmtl.cli import main; assert 'numpy' not in sys.modules; "
        "main(sys.argv[1:]); assert 'torch' not in sys.modules"
    )
    process = run_python(
        "-c", code, "scan", mstar_directory / "chips", "--masks", mstar_directory / "masks"
    )
    assert process.returncode == 0
    assert "160 chips, 160 with a mask" in process.stdout
