"""Tests of run reports, sweep tables and published reference results."""

import csv
import json
import re
from statistics import mean, stdev

import pytest
from helpers import QUICK_OVERRIDES, compose_config, train_run
from hypothesis import given
from hypothesis import strategies as st

from sarmtl.cli import main
from sarmtl.config import compose_settings
from sarmtl.datasets.mstar.published import find_published_result
from sarmtl.io.storage import read_csv, write_csv
from sarmtl.report.latex import format_latex_table
from sarmtl.report.table import Table
from sarmtl.settings import CONFIG_DIRECTORY


def write_results_variant(directory, run, accuracy, seed=0, **settings):
    """Write the results of `run` to `directory` with a different accuracy, seed and settings."""
    results = json.loads((run / "results.json").read_text()) | {"accuracy": accuracy, "seed": seed}
    results["settings"] |= {"seed": seed, **settings}
    directory.mkdir(parents=True)
    (directory / "results.json").write_text(json.dumps(results))


def test_run_report_is_self_contained(trained_run):
    page = (trained_run / "report.html").read_text()
    assert {source[:5] for source in re.findall(r'(?:src|href)="([^"]*)"', page)} == {"data:"}
    assert all(text in page for text in ("95% interval", "majority class", "true mask", "T72 132"))
    assert "BMP2 9563 at 17° has 20 of 233" in page
    assert "Published" not in page
    assert (trained_run / "figures" / "confusion.pdf").exists()


def test_all_outputs_label_simulated_scores(tmp_path, capsys, report_rendering):
    train_run(tmp_path / "run", *QUICK_OVERRIDES, "protocol=soc", "data.simulated_chips=2")
    main(["report", str(tmp_path / "run"), "--out", str(tmp_path / "table.md")])
    assert "simulated" in capsys.readouterr().out
    for name in (
        "run/report.html",
        "run/train.log",
        "table.html",
        "table.md",
        "table.tex",
        "table.csv",
    ):
        text = (tmp_path / name).read_text()
        assert "simulated" in text
        assert "99.13" not in text


def test_names_are_escaped_in_every_output_format(tmp_path, special_names_directory):
    page = (special_names_directory / "run/report.html").read_text()
    assert "&lt;b&gt;" in page
    assert "a_b&amp;c" in page
    assert not re.search("<[bi]>", page)
    main(
        [
            "predict",
            str(special_names_directory / "run"),
            str(special_names_directory / "chips"),
            "--out",
            str(tmp_path / "p"),
        ]
    )
    for index, name in enumerate(["<b>", "=1+1", "a_b&c|"]):
        write_results_variant(
            tmp_path / "sweep" / str(index), special_names_directory / "run", 0.5, name=name
        )
    main(["report", str(tmp_path / "sweep"), "--out", str(tmp_path / "table.html")])
    for path in (*special_names_directory.rglob("*.csv"), *tmp_path.rglob("*.csv")):
        assert not any(
            cell.startswith("=")
            for row in csv.reader(path.read_text().splitlines())
            for cell in row
        )
    assert "<b>" not in (tmp_path / "table.html").read_text()
    assert all(
        text in (tmp_path / "table.tex").read_text()
        for text in (r"a\_b\&c", r"\textless{}b\textgreater{}")
    )
    assert all(text in (tmp_path / "table.md").read_text() for text in (r"\<b\>", r"a_b\&c\|"))


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0")))
def test_csv_round_trip_preserves_text(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "text.csv"
    write_csv(path, ["a", "b"], [[text, -1]], replace=True)
    assert read_csv(path) == [{"a": text, "b": "-1"}]


def test_latex_table_has_no_paths_reprs_or_costs(tmp_path, trained_run):
    for index, (pool, classes) in enumerate([("/data/pools/even", []), ("/data/pools/odd", ["a"])]):
        data = {"unlabelled": pool, "unknown_classes": classes}
        method = {"_target_": f"my.methods.Method{index}"}
        write_results_variant(tmp_path / "runs" / str(index), trained_run, 0.5, data=data)
        write_results_variant(tmp_path / "runs" / f"m{index}", trained_run, 0.5, method=method)
    main(["report", str(tmp_path / "runs"), "--out", str(tmp_path / "table.tex")])
    latex = (tmp_path / "table.tex").read_text()
    assert all(text in latex for text in ("Method0", "& even &", "Data unlabelled", "Accuracy"))
    assert not any(text in latex for text in ("/data", "my.methods", "['", "Latency", "Row "))
    assert "Latency" in (tmp_path / "table.md").read_text()


def test_latex_numbers_are_padded_to_align():
    table = Table(
        ["K", "Score"], [["0.25", "9.50 ± 10.00"], ["1", "100.00 ± 0.10"], ["–", "-1.00"]]
    )
    assert format_latex_table(table).splitlines()[5:8] == [
        r"0.25 & 9.50 $\pm$ 10.00 \\",
        r"1\phantom{.00} & 100.00 $\pm$ \phantom{0}0.10 \\",
        r"--\phantom{.00} & $-$1.00\phantom{ $\pm$ 10.00} \\",
    ]


def test_predictions_have_each_class_probability(trained_run):
    for row in read_csv(trained_run / "predictions.csv"):
        probabilities = [float(row[key]) for key in row if key.startswith("probability_")]
        assert sum(probabilities) == pytest.approx(1, abs=1e-4)
        assert row[f"probability_{row['predicted']}"] == row["confidence"]


def test_report_pools_only_runs_differing_in_seed(tmp_path, trained_run):
    accuracies = [0.9, 0.8, 0.95]
    seeds_and_accuracies = [*enumerate(accuracies), (0, 0.9)]  # The last run repeats seed 0.
    for index, (seed, accuracy) in enumerate(seeds_and_accuracies):
        write_results_variant(tmp_path / "sweep" / str(index), trained_run, accuracy, seed)
    write_results_variant(
        tmp_path / "sweep" / "10", trained_run, 0.5, loss={"recognition": 1.0, "segmentation": 0.1}
    )
    main(["report", str(tmp_path / "sweep"), "--out", str(tmp_path / "table.csv")])
    pooled_row, single_row = read_csv(tmp_path / "table.csv")
    assert pooled_row["seeds"] == "3"
    assert single_row["loss.segmentation"] == "0.1"
    assert single_row["accuracy_std"] == ""
    assert float(pooled_row["accuracy_mean"]) == mean(accuracies)
    assert float(pooled_row["accuracy_std"]) == stdev(accuracies)
    assert (tmp_path / "table_figures" / "scores.pdf").exists()


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("experiment=soc_mtl", 0.9913),
        ("experiment=soc_tai", 0.9797),
        ("experiment=soc_tai model.merge=add", 0.9632),
        ("experiment=soc_tai model=vgg16", 0.9015),
        ("experiment=soc_tai transfer=sar data.fraction=1/32", 0.1901),
        ("experiment=soc_tai data.fraction=1/2", None),
        ("experiment=soc_mtl data.per_class=9", None),
        ("protocol=three_class", None),
        ("baseline=svm", None),
    ],
)
def test_published_result_matches_settings(overrides, expected):
    settings = compose_settings(*overrides.split())
    published = find_published_result(settings.protocol, settings.as_plain_data()) or {}
    assert published.get("accuracy", published.get("gain")) == pytest.approx(expected)


@pytest.mark.parametrize(
    "path", sorted((CONFIG_DIRECTORY / "table").glob("*.yaml")), ids=lambda path: path.stem
)
def test_table_jobs_have_valid_and_distinct_settings(path):
    from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
    from hydra.core.hydra_config import HydraConfig
    from hydra.core.override_parser.overrides_parser import OverridesParser

    fixed_overrides = f"table={path.stem}", "transfer.optical=.", "seed=0"
    compose_config(*fixed_overrides)
    swept_overrides = [
        f"{key}={values}"
        for key, values in HydraConfig.get().sweeper.params.items()
        if key != "seed"
    ]
    (jobs,) = BasicSweeper.split_arguments(
        OverridesParser.create().parse_overrides(swept_overrides), None
    )
    assert len({repr(compose_settings(*fixed_overrides, *job)) for job in jobs}) == len(jobs) > 1
