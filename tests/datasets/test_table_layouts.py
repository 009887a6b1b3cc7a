"""Tests of bounding-box tables, metadata tables and array stacks with splits and class names."""

import json
import shutil

import h5py
import numpy as np
import pytest
from helpers import load_split, run_scan, save_file, write_class_directories
from scipy.io import savemat

from sarmtl.errors import UserError

CHIPS = np.random.default_rng(0).integers(0, 256, (12, 32, 32), np.uint8)
LABELS = np.arange(12) % 2


def load_directories(root, **data):
    return load_split(root, "folders", crop_size=32, **data)


def list_chip_indices(split, rows):
    """Return the index in `CHIPS` of the pixels of each of `rows`."""
    return [
        next(index for index, chip in enumerate(CHIPS) if np.array_equal(chip, image[0]))
        for image in split.chips.images[rows]
    ]


@pytest.mark.parametrize("header", ["xmin,ymin,xmax,ymax", "X1,Y1,X2,Y2"])
@pytest.mark.parametrize("name", ["scene.png", "scene.tif"])
def test_bounding_box_table_gives_one_chip_per_box(tmp_path, header, name):
    save_file(tmp_path / name, np.pad(np.hstack(CHIPS), ((7, 0), (0, 0))))
    rows = []
    for index in range(12):
        label = "ab"[index % 2]
        split_name = "train" if index < 8 else "test"
        left = 32 * index
        rows.append(f"{name},{label},{split_name},{left},7,{left + 32},39")
    table = save_file(
        tmp_path / "boxes.csv", "\n".join([f"path,label,split,{header}", *rows]).encode()
    )
    split = load_directories(table)
    assert list_chip_indices(split, split.train) == list(range(8))
    assert list_chip_indices(split, split.test) == list(range(8, 12))


@pytest.mark.parametrize(
    ("columns", "cells", "reason"),
    [
        ("xmin,ymin,xmax,ymax", "0.1,0.1,0.5,0.5", "normalised"),
        ("xmin,ymin,xmax,ymax", "50,0,90,20", "outside"),
        ("xmin,ymin", "1,1", "has only xmin, ymin"),
        ("x,y,width,height", "1,1,20,20", "several conventions"),
    ],
)
def test_invalid_bounding_box_is_rejected(tmp_path, columns, cells, reason):
    save_file(tmp_path / "a.png", CHIPS[0])
    table = save_file(tmp_path / "boxes.csv", f"path,label,{columns}\na.png,a,{cells}".encode())
    with pytest.raises(UserError, match=reason):
        load_directories(table)


@pytest.mark.parametrize("table_name", ["metadata.csv", "metadata.jsonl"])
@pytest.mark.parametrize("is_zipped", [False, True])
def test_image_directories_with_metadata_tables_keep_their_splits(tmp_path, table_name, is_zipped):
    root = tmp_path / "data"
    for split_name, indices in {"train": range(8), "test": range(8, 12)}.items():
        rows = [{"file_name": f"{index:02}.png", "label": "ab"[index % 2]} for index in indices]
        if table_name.endswith("csv"):
            lines = ["file_name,label", *(",".join(row.values()) for row in rows)]
        else:
            lines = [json.dumps(row) for row in rows]
        save_file(root / split_name / table_name, "\n".join(lines).encode())
        for index, row in zip(indices, rows, strict=True):
            save_file(root / split_name / row["file_name"], CHIPS[index])
    if is_zipped:
        root = shutil.make_archive(root, "zip", root)
    split = load_directories(root)
    assert list_chip_indices(split, split.test) == list(range(8, 12))
    assert split.labels[split.test].tolist() == [0, 1, 0, 1]
    assert split.classes == ["a", "b"]


@pytest.mark.parametrize("splits", [("train", "val", "test", "detecttest"), ("train", "extra")])
@pytest.mark.parametrize("root", ["", "images"])
def test_yolo_split_directories_are_not_loaded_as_classes(tmp_path, splits, root):
    write_class_directories(tmp_path / "images", splits, 3)
    with pytest.raises(UserError, match="YOLO"):
        load_directories(tmp_path / root)


def test_columns_of_table_beside_class_directories_become_metadata(tmp_path):
    write_class_directories(tmp_path, "ab", 4)
    rows = [f"{number},{label}{number},VV,{label}" for label in "ab" for number in range(4)]
    save_file(tmp_path / "meta.csv", "\n".join(["id,mmsi,polarMode,path", *rows]).encode())
    assert {chip.metadata["polarmode"] for chip in load_directories(tmp_path).chips.chips} == {"VV"}


def write_hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)


@pytest.mark.parametrize(
    "split_arrays",
    [
        {"train_idx": np.arange(4, 12), "test_idx": np.arange(4)},
        {"trainInd": np.arange(5.0, 13), "testInd": np.arange(1.0, 5)},
        {"is_train": np.arange(12) >= 4},
        {"test_indices": np.arange(4)},
    ],
)
@pytest.mark.parametrize("suffix", [".npz", ".mat", ".h5"])
def test_stack_keeps_its_stored_split(tmp_path, split_arrays, suffix):
    writers = {".npz": lambda path, arrays: np.savez(path, **arrays), ".mat": savemat}
    path = tmp_path / f"set{suffix}"
    write_arrays = writers.get(suffix, write_hdf5)
    write_arrays(path, {"images": CHIPS, "labels": LABELS, **split_arrays})
    split = load_directories(path)
    assert list_chip_indices(split, split.test) == [0, 1, 2, 3]
    assert len(split.train) == 8


def test_chip_in_two_splits_is_rejected(tmp_path):
    np.savez(tmp_path / "a.npz", x=CHIPS, y=LABELS, train_idx=np.arange(9), test_idx=[8, 9, 11])
    with pytest.raises(UserError, match=r"chip 8 .* both train and test"):
        load_directories(tmp_path / "a.npz")


def test_one_based_labels_map_to_class_names(tmp_path):
    arrays = {"images": CHIPS, "labels": LABELS + 1, "class_names": ["a", "b", "c", "d"]}
    savemat(tmp_path / "a.mat", arrays | {"class_names": np.array(list("abcd"), object)})
    assert load_directories(tmp_path / "a.mat").classes == ["a", "b"]
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(UserError, match=r"data\.index_base=0 or data\.index_base=1"):
        load_directories(tmp_path / "a.npz")
    assert load_directories(tmp_path / "a.npz", index_base=1).classes == ["a", "b"]
    assert load_directories(tmp_path / "a.npz", index_base=0).classes == ["b", "c"]


def test_ambiguous_chip_axis_requires_setting(tmp_path):
    cube = np.random.default_rng(0).integers(0, 256, (32, 32, 32), np.uint8)
    path = tmp_path / "a.npz"
    np.savez(path, images=cube, labels=np.arange(32) % 2)
    with pytest.raises(UserError, match=r"data\.chip_axis=first or data\.chip_axis=last"):
        load_directories(path)
    assert np.array_equal(load_directories(path, chip_axis="last").chips.images[5, 0], cube[..., 5])
    assert run_scan(path, "--data", "chip_axis=first")["chips"] == 32
