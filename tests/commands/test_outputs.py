"""Commands never overwrite or delete user files or earlier results."""

import json
import shutil

import pytest
from helpers import (
    QUICK_OVERRIDES,
    read_all_files,
    read_results_json,
    render_sample_chip,
    run_cli,
    run_train_command,
    save_file,
    write_mstar,
)

from sarmtl.io.storage import read_csv
from sarmtl.report import figures

FAST_OVERRIDES = *QUICK_OVERRIDES, "experiment=fast", "trainer.max_epochs=1"


@pytest.fixture
def run(tmp_path, trained_run):
    return shutil.copytree(trained_run, tmp_path / "run")


def create_command_runners(run, chips, output_directory):
    return {
        "report": lambda: run_cli("report", run, "--out", output_directory / "paper.html"),
        "predict": lambda: run_cli("predict", run, chips, "--out", output_directory),
        "evaluate": lambda: run_cli("evaluate", run, "--out", output_directory),
        "baseline": lambda: run_cli("baseline", "svm", "--root", chips, "--out", output_directory),
        "export": lambda: run_cli("export", run, "--out", output_directory / "model.onnx"),
        "scan": lambda: run_cli("scan", chips, "--sheet", output_directory / "sheet.png"),
        "train": lambda: run_train_command(*FAST_OVERRIDES, f"hydra.run.dir={output_directory}"),
        "sweep": lambda: run_train_command(
            "-m", *FAST_OVERRIDES, "seed=0,1", f"hydra.sweep.dir={output_directory}"
        ),
    }


OUTPUT_FILES_BY_COMMAND = {
    "report": "paper.tex paper.md paper.csv paper.html paper_figures/confusion.png",
    "predict": "predictions.csv failures.csv masks/mine.png",
    "evaluate": "predictions.csv split.csv report.html figures/confusion.pdf",
    "baseline": "predictions.csv",
    "export": "model.onnx",
    "scan": "sheet.png",
    "train": "predictions.csv config.yaml train.log model.ckpt last.ckpt gallery.npz",
    "sweep": "table.tex multirun.yaml",
}


@pytest.mark.parametrize(
    ("command", "name"),
    [
        (command, name)
        for command, names in OUTPUT_FILES_BY_COMMAND.items()
        for name in names.split()
    ],
)
def test_command_writes_nothing_if_output_file_exists(
    tmp_path, trained_run, mstar_directory, command, name
):
    user_file = save_file(tmp_path / name, b"mine")
    run_command = create_command_runners(trained_run, mstar_directory / "chips", tmp_path)[command]
    with pytest.raises(SystemExit, match="never overwritten"):
        run_command()
    assert read_all_files(tmp_path) == {user_file: b"mine"}


def test_training_preserves_unrelated_user_files(tmp_path):
    user_files = {
        save_file(tmp_path / name, b"mine"): b"mine" for name in ("error.txt", "failures.csv")
    }
    run_train_command(*FAST_OVERRIDES, f"hydra.run.dir={tmp_path}")
    assert user_files.items() < read_all_files(tmp_path).items()


def test_predict_rejects_output_directory_of_earlier_prediction(tmp_path, trained_run):
    first_path, second_path = (
        save_file(tmp_path / f"{index}.png", render_sample_chip(index)[0]) for index in range(2)
    )
    run_cli("predict", trained_run, first_path, "--out", tmp_path / "out")
    original_files = read_all_files(tmp_path)
    with pytest.raises(SystemExit, match="never overwritten"):
        run_cli("predict", trained_run, second_path, "--out", tmp_path / "out")
    assert read_all_files(tmp_path) == original_files


def test_report_is_regenerated_only_if_unedited(tmp_path, run, special_names_directory):
    report_path = tmp_path / "table.html"
    run_cli("report", run, "--out", report_path)
    run_cli("report", run, special_names_directory / "run", "--out", report_path)
    assert len(read_csv(tmp_path / "table.csv")) == 2
    assert {path.stem for path in (tmp_path / "table_figures").iterdir()} == {"scores"}
    save_file(tmp_path / "table.tex", b"edited")
    with pytest.raises(SystemExit, match=r"table\.tex"):
        run_cli("report", run, special_names_directory / "run", "--out", report_path)


@pytest.mark.slow
def test_audit_keeps_one_file_per_data_root(tmp_path, run):
    first_root = write_mstar(tmp_path / "a", count=2)
    second_root = write_mstar(tmp_path / "b", count=3)
    for root in first_root, second_root, first_root:
        run_cli("audit", run, "--root", root)
    audits = {path.name: json.loads(path.read_text()) for path in run.glob("audit*.json")}
    assert {name: (audit["root"], audit["count"]) for name, audit in audits.items()} == {
        "audit.json": (str(first_root), 6),
        "audit-2.json": (str(second_root), 9),
    }
    page = (run / "report.html").read_text()
    assert str(first_root) in page
    assert str(second_root) in page
    save_file(run / "report.html", b"annotated")
    with pytest.raises(SystemExit, match=r"report\.html"):
        run_cli("audit", run)
    assert not (run / "audit-3.json").exists()


def test_plotting_error_preserves_results(
    tmp_path, monkeypatch, report_rendering, rendering_errors
):
    def raise_plotting_error(*_):
        raise ZeroDivisionError("division by zero")

    with monkeypatch.context() as patch:
        patch.setattr(figures, "render_figures", raise_plotting_error)
        output = run_train_command(*FAST_OVERRIDES, f"hydra.run.dir={tmp_path}")
    assert read_results_json(tmp_path)["counts"]["test"] == 18
    assert "ZeroDivisionError" in output
    assert isinstance(rendering_errors.pop(), ZeroDivisionError)
    retry_command = output.split("Retry with:")[1].split()
    run_cli(*retry_command[1:])
    assert (tmp_path / "figures" / "confusion.pdf").exists()
