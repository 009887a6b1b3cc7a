"""Tests of datasets that are listed in a CSV table or stacked in arrays."""

import csv
import io

import numpy as np
import pytest
from helpers import (
    QUICK_OVERRIDES,
    count_train_test,
    load_split,
    run_cli,
    save_file,
    train_run,
    write_class_directories,
)
from hypothesis import given
from hypothesis import strategies as st
from scipy.io import savemat

import sarmtl
from sarmtl.datasets import Folder
from sarmtl.datasets.table import Table
from sarmtl.errors import UserError
from sarmtl.io.storage import read_csv

HEADER = ["path", "label", "part", "group", "depression", "azimuth"]
ROWS = [
    ["x/0.png", "Cargo, é", "train", "g0", "15", "10.5"],
    ["x/1.png", "007", "train", "g1", "15", ""],
    ["x/2.png", "Cargo, é", "test", "g2", "17", "359.25"],
    ["x/3.png", "007", "test", "", "17", "0"],
]
EXPECTED_RECORDS = [
    ("0.png", "Cargo, é", "train", "g0", {"depression": 15, "azimuth": 10.5}),
    ("1.png", "007", "train", "g1", {"depression": 15}),
    ("2.png", "Cargo, é", "test", "g2", {"depression": 17, "azimuth": 359.25}),
    ("3.png", "007", "test", None, {"depression": 17, "azimuth": 0}),
]


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    return write_class_directories(tmp_path_factory.mktemp("table"), "x", 12)


def write_table(data_directory, rows, encoding="utf-8", **dialect):
    buffer = io.StringIO()
    csv.writer(buffer, **dialect).writerows(rows)
    return save_file(data_directory / "chips.csv", buffer.getvalue().encode(encoding))


@given(
    delimiter=st.sampled_from(",;\t"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    line_ending=st.sampled_from(["\n", "\r\n", "\r"]),
    preamble=st.sampled_from([[], [["sep=;"]], [["My chips", "", ""], []]]),
    header=st.sampled_from(
        [HEADER, ["File name", " Class", "Split", "GROUP", "Depression (°)", "Azimuth "]]
    ),
    localised=st.booleans(),
    column_order=st.permutations(range(6)),
)
def test_table_parses_spreadsheet_dialects(
    data_directory,
    delimiter,
    encoding,
    quoting,
    line_ending,
    preamble,
    header,
    localised,
    column_order,
):
    def localise_row(row):
        path, label, split_name, group, depression, azimuth = row
        angles = f"{depression},0°", azimuth.replace(".", ",") or "N/A"
        return [
            ".\\" + path.replace("/", "\\"),
            f"{label} ".replace(" ", "\xa0"),
            f"{split_name.title()}ing",
            group,
            *angles,
        ]

    data_rows = [localise_row(row) for row in ROWS] if localised else ROWS
    rows = [[row[index] for index in column_order] + [""] for row in [header, *data_rows]]
    path = write_table(
        data_directory,
        [*preamble, *rows, [""] * 7],
        encoding,
        delimiter=delimiter,
        quoting=quoting,
        lineterminator=line_ending,
    )
    chips = Table(Folder(path)).records
    records = [(chip.file.name, chip.label, chip.part, chip.group, chip.metadata) for chip in chips]
    assert records == EXPECTED_RECORDS


@pytest.mark.parametrize(
    ("column", "cell", "message"),
    [
        (0, "x/absent.png", "line 3: there is no file"),
        (1, "", "line 3: has no label"),
        (1, "cargo, é", "line 3: the label cargo, é is Cargo, é elsewhere"),
        (2, "both", "line 3: the split both"),
        (2, "", "Some chips are assigned to a split"),
        (3, "g2", "groups are in more than one split"),
        (5, "1,234.5", "line 3: the azimuth 1,234.5"),
        (5, "04-May", "line 3: the azimuth 04-May"),
        (6, "more", "line 3: has more cells"),
    ],
)
def test_table_rejects_invalid_row(data_directory, column, cell, message):
    invalid_row = [*ROWS[1][:column], cell, *ROWS[1][column + 1 :]]
    with pytest.raises(UserError, match=message):
        load_split(
            write_table(data_directory, [HEADER, ROWS[0], invalid_row, *ROWS[2:]]), "folders"
        )


def test_table_rejects_unsupported_encoding_and_missing_header(data_directory):
    with pytest.raises(UserError, match="Save it as CSV UTF-8"):
        load_split(write_table(data_directory, [HEADER, *ROWS], "cp1252"), "folders")
    with pytest.raises(UserError, match="header with the columns path and label"):
        load_split(write_table(data_directory, ROWS), "folders")


def test_training_uses_groups_masks_and_azimuths_from_table(tmp_path, data_directory):
    mask = save_file(tmp_path / "mask.png", np.pad(np.ones((20, 20), np.uint8), 10))
    rows = [
        [
            f"x/{index}.png",
            "ab"[index % 2],
            f"ship {index % 6}",
            mask if index > 0 else "",
            30 * index,
        ]
        for index in range(12)
    ]
    path = write_table(data_directory, [["path", "label", "group", "mask", "azimuth"], *rows])
    tasks = "loss.segmentation=1", "loss.azimuth=1"
    results = train_run(
        tmp_path / "run", "experiment=custom", f"data.root={path}", *tasks, *QUICK_OVERRIDES[3:]
    )
    assert (results.counts.test, results.masks.train + results.masks.scored) == (4, 11)
    assert results.azimuth["mean_error"] > 0
    assert results.iou["target"] is not None
    # The split.csv of a run is itself a valid input table.
    reloaded_split = load_split(tmp_path / "run" / "split.csv", "folders")
    assert reloaded_split.fingerprint == results.fingerprint


CHIPS = np.random.default_rng(0).rayleigh(size=(10, 24, 20)).astype(np.float32)
LABELS = np.arange(10) % 2
CLASS_NAMES = np.array(["jet", "prop"])
ROWS_BY_SPLIT = {"train": slice(6), "test": slice(6, None)}


def write_npz_stack(root):
    arrays = {}
    for split_name, rows in ROWS_BY_SPLIT.items():
        arrays[f"X_{split_name}"] = CHIPS[rows]
        arrays[f"y_{split_name}"] = CLASS_NAMES[LABELS[rows]]
    np.savez(root / "a.npz", **arrays)


def write_npy_stack(root):
    for split_name, rows in ROWS_BY_SPLIT.items():
        save_file(root / split_name / "images.npy", CHIPS[rows, ..., None])
        save_file(root / split_name / "labels.npy", CLASS_NAMES[LABELS[rows]])


def write_one_hot_stack(root):
    np.savez(
        root / "a.npz",
        data=CHIPS[:, None] * 1j,
        targets=np.eye(2)[LABELS],
        classes=CLASS_NAMES,
        split=["train"] * 6 + ["test"] * 4,
    )


def write_matlab_stack(root):
    variables = {}
    for split_name, rows in ROWS_BY_SPLIT.items():
        variables[f"{split_name}Data"] = CHIPS[rows].transpose(1, 2, 0)
        variables[f"{split_name}Label"] = LABELS[rows] + 1.0
    variables["classNames"] = CLASS_NAMES.astype(object)
    savemat(root / "a.mat", variables)


STACK_WRITERS = {
    "npz": write_npz_stack,
    "npy": write_npy_stack,
    "one-hot": write_one_hot_stack,
    "matlab": write_matlab_stack,
}


@pytest.mark.parametrize("stack_format", STACK_WRITERS)
def test_stacked_arrays_provide_chips_labels_and_splits(tmp_path, stack_format):
    STACK_WRITERS[stack_format](tmp_path)
    split = load_split(tmp_path, "folders", crop_size=20)
    rows = np.concatenate([split.train, split.test])
    assert split.source == "stacks"
    assert split.classes == ["jet", "prop"]
    assert count_train_test(split) == (6, 4)
    assert np.allclose(split.crops(rows)[:, 0], CHIPS[:, 2:22])
    assert np.array_equal(split.labels[rows], LABELS)


def test_ambiguous_arrays_require_variable_and_labels_settings(tmp_path):
    path = tmp_path / "a.npz"
    np.savez(path, raw=CHIPS, filtered=CHIPS + 1, kind=LABELS, site=1 - LABELS)
    with pytest.raises(UserError, match=r"could be the chips.*data\.variable=NAME"):
        load_split(path, "folders")
    with pytest.raises(UserError, match=r"could be the labels.*data\.labels=NAME"):
        load_split(path, "folders", variable="raw")
    assert np.array_equal(load_split(path, "folders", variable="raw", labels="kind").labels, LABELS)


def test_predict_returns_one_result_per_chip_of_unlabelled_stack(tmp_path, trained_run):
    stack = np.tile(CHIPS[:, 4:], (4, 2, 2)).transpose(1, 2, 0)[..., :37]  # (H, W, N)
    savemat(tmp_path / "last.mat", {"chips": stack})
    assert len(sarmtl.load(trained_run).predict(tmp_path / "last.mat")) == 37
    run_cli(
        "predict",
        trained_run,
        save_file(tmp_path / "a.npy", CHIPS[:, None]),
        "--out",
        tmp_path / "out",
    )
    rows = read_csv(tmp_path / "out" / "predictions.csv")
    assert [row["path"] for row in rows] == [f"{tmp_path}/a.npy[{index}]" for index in range(10)]
    assert len({row["mask"] for row in rows}) == 10
