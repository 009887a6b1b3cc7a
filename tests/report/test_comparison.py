"""Tests of comparison tables: significance tests, layout, audits and per-class scores."""

import csv
import json
import shutil
from itertools import product

import numpy as np
import pytest
from helpers import read_results_json, run_cli
from scipy import stats
from sklearn.metrics import f1_score, precision_recall_fscore_support

import sarmtl
from sarmtl.evaluation.significance import (
    apply_holm_correction,
    compute_chip_p_value,
    compute_seed_p_value,
)
from sarmtl.io.storage import read_csv
from sarmtl.notes import NoteKind, create_note, merge_notes
from sarmtl.tasks.recognition import Recognition

# The number of misclassified chips of each method, for each seed.
ERROR_COUNTS = {"a": (0, 1, 1), "b": (9, 12, 11)}


@pytest.fixture
def method_directories(tmp_path, trained_run):
    """Return the directories of two methods with three seeds each.

    Each seed is a copy of one run, edited so that its first chips are misclassified.
    """
    for name, error_counts in ERROR_COUNTS.items():
        for seed, error_count in enumerate(error_counts):
            run = shutil.copytree(trained_run, tmp_path / name / str(seed))
            rows = read_csv(run / "predictions.csv")
            results = read_results_json(run)
            for index, row in enumerate(rows):
                row["predicted"] = "T72" if index < error_count else row["label"]
                row["path"] = f"/{name}{row['path']}"
            with (run / "predictions.csv").open("w", newline="") as file:
                csv.writer(file).writerows([rows[0].keys(), *(row.values() for row in rows)])
            results |= {"seed": seed, "accuracy": 1 - error_count / len(rows)}
            results["settings"]["data"]["crop"] = 64 if name == "a" else 88
            (run / "results.json").write_text(json.dumps(results))
    return tmp_path / "a", tmp_path / "b"


def test_p_values_and_holm_correction_match_exact_values():
    assert compute_chip_p_value([1] * 12 + [-1] * 3 + [0] * 50) == pytest.approx(
        stats.binomtest(3, 15).pvalue
    )
    differences = np.array([3, 1, -1, 2, 2, -2, 3, 1, 1])  # In units of 1/3.
    sign_assignments = np.array(list(product((1, -1), repeat=len(differences))))
    sums = np.abs(sign_assignments @ differences)
    assert compute_chip_p_value(differences / 3) == pytest.approx(
        (sums >= differences.sum()).mean()
    )
    assert compute_chip_p_value([0, 0]) == 1
    assert compute_seed_p_value([0.1, 0.1]) is None
    assert compute_seed_p_value([0.1]) is None
    assert apply_holm_correction([0.04, None, 0.01, 0.03]) == pytest.approx(
        [0.06, None, 0.03, 0.06]
    )


def test_table_compares_named_rows_with_reference_and_bolds_best(tmp_path, method_directories):
    layout = "--names", "Ours_1", "Theirs", "--against", "Theirs", "--heading", "accuracy=Right"
    run_cli("report", *method_directories, *layout, "--out", tmp_path / "t.html")
    method_row, reference_row = read_csv(tmp_path / "t.csv")
    assert (method_row["method"], method_row["seeds"], reference_row["gain"]) == ("Ours_1", "3", "")
    assert float(method_row["gain"]) == pytest.approx(10 / 60)
    # The methods differ on 12 chips, and the first method is better on all of them.
    assert float(method_row["p_chips"]) == pytest.approx(2 / 2**12)
    assert float(method_row["p_seeds"]) == pytest.approx(
        stats.ttest_rel(*ERROR_COUNTS.values()).pvalue
    )
    latex = (tmp_path / "t.tex").read_text()
    assert r"\toprule" in latex
    assert "Method & Right & IoU target & IoU shadow & Gain" in latex
    assert r"Ours\_1 & {\fontseries{b}\selectfont 98.89} $\pm$ 0.96" in latex
    assert latex.count("fontseries") == 1
    assert "different crops cannot be compared" in latex
    assert "crop of 88 pixels" in (tmp_path / "t.md").read_text()
    assert len(read_csv(tmp_path / "t_classes.csv")) == 2 * 3


@pytest.mark.parametrize(
    "invalid_option",
    ["--against 3", "--names x y z", "--scores nothing", "--across seed", "--heading what=x"],
)
def test_report_rejects_layout_option_matching_no_row_or_column(
    tmp_path, method_directories, invalid_option
):
    with pytest.raises(SystemExit, match=invalid_option.split()[0]):
        run_cli(
            "report", *method_directories, *invalid_option.split(), "--out", tmp_path / "t.html"
        )
    assert not (tmp_path / "t.html").exists()


@pytest.fixture(scope="module")
def audit_path(trained_run, tmp_path_factory):
    run = shutil.copytree(trained_run, tmp_path_factory.mktemp("audited") / "run")
    run_cli("audit", run)
    return run / "audit.json"


def test_report_plots_audits_in_one_robustness_figure(tmp_path, method_directories, audit_path):
    for run in (
        method_directories[0] / "0",
        method_directories[0] / "1",
        method_directories[1] / "0",
    ):
        shutil.copy(audit_path, run)
    run_cli("report", *method_directories, "--scores", "flops", "--out", tmp_path / "t.html")
    assert {path.stem for path in (tmp_path / "t_figures").iterdir()} == {"robustness"}
    audit = json.loads((method_directories[0] / "0" / "audit.json").read_text())
    assert audit["ground_rejected"] > 0.95
    assert audit["coverage"]["answered"][-1] == 1
    assert audit["calibration"]["error"] < audit["uncalibrated"]["error"]
    saliency_fractions = audit["saliency"]["share"]
    area_fractions = audit["saliency"]["area"]
    assert sum(saliency_fractions.values()) == pytest.approx(1, abs=1e-3)
    assert saliency_fractions["target"] > area_fractions["target"]


def test_audits_are_pooled_over_seeds_but_not_data_roots(
    tmp_path, method_directories, audit_path, mstar_directory
):
    original_root = mstar_directory / "chips"
    copy_root = tmp_path / "=copy"
    audits = [
        ("0/audit", copy_root, 0.1),
        ("0/audit-2", original_root, 0.8),
        ("1/audit", original_root, 0.6),
    ]
    for name, root, accuracy in audits:
        audit = json.loads(audit_path.read_text())
        assert audit["root"] == str(original_root)
        audit["root"] = str(root)
        audit["curves"]["shift"]["accuracy"][1] = accuracy
        (method_directories[0] / f"{name}.json").write_text(json.dumps(audit))
    run_cli("report", *method_directories, "--names", "A", "B", "--out", tmp_path / "t.html")
    rows = read_csv(tmp_path / "t_audit.csv")
    original_row, copy_row = (
        row for row in rows if (row["change"], row["level"]) == ("shift", "8")
    )
    assert (original_row["root"], original_row["seeds"]) == (str(original_root), "2")
    assert float(original_row["accuracy_mean"]) == pytest.approx(0.7)
    assert (copy_row["root"], copy_row["seeds"], copy_row["accuracy_mean"]) == (
        str(copy_root),
        "1",
        "0.1",
    )
    latex = (tmp_path / "t_audit.tex").read_text()
    assert r"Shift (pixels): 8 & 70.00 $\pm$ 14.14 & 10.00" in latex
    assert "B has no audit" in (tmp_path / "t_audit.md").read_text()
    assert f"A on {copy_root} (1 seed)" in (tmp_path / "t.html").read_text()


def test_per_class_scores_agree_with_scikit_learn():
    generator = np.random.default_rng(0)
    tasks = {"recognition": Recognition(list("abc"))}
    labels = generator.integers(0, 3, 90)
    probabilities = generator.dirichlet([1, 2, 3], 90)
    scores = sarmtl.score(
        tasks, {"recognition": probabilities}, {"recognition": labels}, list("abc")
    )
    actual = [
        (class_scores.precision, class_scores.recall, class_scores.f1)
        for class_scores in scores.by_class.values()
    ]
    expected = precision_recall_fscore_support(labels, probabilities.argmax(1), average=None)[:3]
    assert np.allclose(actual, np.transpose(expected))
    assert scores.macro_f1 == pytest.approx(
        f1_score(labels, probabilities.argmax(1), average="macro")
    )


def test_merge_notes_combines_notes_differing_only_in_count():
    def create_notes(*sentences):
        return [create_note(NoteKind.DATA, *segments) for segments in sentences]

    notes_by_seed = [
        create_notes(("Used ", count, " of ", 2737, " chips."), ("T72 is rare.",))
        for count in (1002, 998)
    ]
    assert merge_notes(notes_by_seed) == ["Used 998 to 1,002 of 2,737 chips.", "T72 is rare."]
    distinct_notes = [
        create_notes((1, " skipped."), (2, " skipped.")),
        create_notes(("T62 is rare.",)),
    ]
    assert merge_notes(distinct_notes) == ["1 skipped.", "2 skipped.", "T62 is rare."]
