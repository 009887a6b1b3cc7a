"""Runs stored with each released format can still be reported, compared and audited."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import REPOSITORY, read_results_json, run_cli

from sarmtl.io.storage import read_csv

PLUGINS_BY_FORMAT = {1: "tiny.py", 2: "tracked_task.py"}
REPORTED_RUNS_BY_FORMAT = {
    1: ["finished", "baseline", "evaluated"],
    2: ["finished", "self-trained", "clutter", "plugin", "evaluated"],
}


@pytest.fixture
def stored_directory(tmp_path, monkeypatch, format_version):
    plugin = REPOSITORY / "examples" / PLUGINS_BY_FORMAT[format_version]
    monkeypatch.setenv("SARMTL_PLUGINS", str(plugin))
    source = Path(__file__).parents[1] / "stored" / f"format-{format_version}"
    return shutil.copytree(source, tmp_path / "stored")


@pytest.mark.parametrize(
    ("format_version", "run"),
    [(version, run) for version, runs in REPORTED_RUNS_BY_FORMAT.items() for run in runs],
)
@pytest.mark.slow
def test_report_renders_stored_run(tmp_path, stored_directory, run):
    run_cli("report", stored_directory / run, "--out", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert f"<td>{read_results_json(stored_directory / run)['accuracy']:.2%}</td>" in page
    assert ("Audit on 48 test chips" in page) == (run == "finished")


@pytest.mark.parametrize("format_version", PLUGINS_BY_FORMAT)
def test_report_compares_all_stored_runs(tmp_path, stored_directory):
    run_cli("report", stored_directory, "--out", tmp_path / "table.html")
    assert sorted(row["seeds"] for row in read_csv(tmp_path / "table.csv")) == ["1"] * 5 + ["2"]


@pytest.mark.parametrize("format_version", PLUGINS_BY_FORMAT)
@pytest.mark.slow
def test_audit_reproduces_stored_accuracy(stored_directory):
    stored_audit = json.loads((stored_directory / "finished" / "audit.json").read_text())
    run_cli("audit", stored_directory / "finished")
    new_audit = json.loads((stored_directory / "finished" / "audit.json").read_text())
    assert new_audit["accuracy"] == stored_audit["accuracy"]
