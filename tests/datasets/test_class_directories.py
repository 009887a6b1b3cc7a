"""Tests of datasets with one directory per class (`protocol=folders`)."""

import shutil

import numpy as np
import pytest
from helpers import (
    QUICK_OVERRIDES,
    count_train_test,
    load_split,
    run_cli,
    run_scan,
    run_train_command,
    save_file,
    write_class_directories,
    write_mstar,
)
from PIL import Image

from sarmtl.errors import UserError


def test_numeric_class_directories_load_from_train_and_val(tmp_path):
    for split_name, count in ("train", 3), ("val", 2):
        write_class_directories(tmp_path / "my_test" / split_name, "0123456789", count)
    split = load_split(tmp_path, "folders")
    assert split.classes == list("0123456789")
    assert count_train_test(split) == (30, 20)
    assert split.selection.kind == "folders"


def test_val_directory_beside_test_directory_is_validation_split(tmp_path):
    for split_name, count in ("train", 3), ("val", 1), ("test", 2):
        write_class_directories(tmp_path / split_name, ["car", "train"], count)
    split = load_split(tmp_path, "folders")
    assert (split.classes, count_train_test(split), len(split.val)) == (["car", "train"], (6, 4), 2)


def test_split_without_split_directories_is_random_seeded_and_stratified(tmp_path):
    write_class_directories(
        tmp_path, [f"class {index}" for index in range(120)] + ["train"], 5, shape=(8, 8)
    )
    first, repeated, reseeded = (load_split(tmp_path, "folders", seed=seed) for seed in (0, 0, 1))
    assert first.selection.kind == "random"
    assert "random" in str(first.selection.notes[-1])
    assert np.bincount(first.labels[first.test]).tolist() == [1] * 121
    assert first.fingerprint == repeated.fingerprint != reseeded.fingerprint


def test_mixed_sizes_and_dtypes_are_centred_without_resizing(tmp_path):
    write_class_directories(tmp_path, "ab", 2, shape=(20, 90))
    spot = np.ones((31, 31), np.float32)
    spot[15, 15] = 1000.5
    save_file(tmp_path / "b" / "spot.npy", spot)
    images = load_split(tmp_path, "folders").chips.images[:, 0]
    assert np.array_equal(images[0, 22:42], np.asarray(Image.open(tmp_path / "a/0.png"))[:, 13:77])
    assert images[-1, 32, 32] == 1000.5
    assert images[-1].sum() == 1000.5 + 64 * 64 - 1


def test_skipped_files_are_noted(tmp_path):
    write_class_directories(tmp_path, "ab", 2)
    save_file(tmp_path / "a" / "chip.mat", b"MATLAB")
    notes = load_split(tmp_path, "folders").selection.notes
    assert "1 skipped as not a Phoenix" in str(notes[0])


def test_duplicate_images_count_once(tmp_path):
    write_class_directories(tmp_path, "abc", 5)
    (tmp_path / "ALL").mkdir()
    for path in tmp_path.glob("?/*.png"):
        shutil.copy(path, tmp_path / "ALL" / f"{path.parent.name}{path.name}")
    save_file(tmp_path / "a" / "0 (copy).tif", Image.open(tmp_path / "a/0.png").convert("RGB"))
    split = load_split(tmp_path, "folders")
    assert (split.classes, count_train_test(split)) == (list("abc"), (12, 3))


def test_renderings_of_one_mstar_chip_count_once_in_random_split(tmp_path):
    for suffix in ("png", "jpeg"):
        write_mstar(tmp_path, pattern="{depression}_DEG/{label}/HB{frame:05}." + suffix)
    assert sum(count_train_test(load_split(tmp_path, "folders"))) == 12


@pytest.mark.parametrize(
    ("duplicate_path", "message"),
    [("test/a/x.bmp", "leak"), ("test/a/x.jpg", "leak"), ("train/b/x.bmp", "two classes")],
)
def test_duplicate_across_splits_or_classes_is_rejected(tmp_path, duplicate_path, message):
    for split_name in ("train", "test"):
        write_class_directories(tmp_path / split_name, "ab", 3)
    save_file(tmp_path / duplicate_path, Image.open(tmp_path / "train/a/0.png"))
    with pytest.raises(UserError, match=message) as error_info:
        load_split(tmp_path, "folders")
    assert duplicate_path in str(error_info.value)
    assert "train/a/0.png" in str(error_info.value)


@pytest.mark.parametrize(
    ("directories", "message"),
    [
        (["train/a", "train/b", "test/c"], "no training chips"),
        (["a"], "two classes"),
        (["."], "directory for each class"),
    ],
)
def test_unusable_class_directories_are_rejected(tmp_path, directories, message):
    write_class_directories(tmp_path, directories, 3)
    with pytest.raises(UserError, match=message):
        load_split(tmp_path, "folders")


@pytest.mark.parametrize(
    "split_names",
    [("train_soc", "test_soc"), ("Training (17)", "Testing (15)"), ("soc-train-v2", "soc-test-v2")],
)
def test_decorated_split_names_are_not_classes(tmp_path, split_names):
    for split_name, count in zip(split_names, (3, 2), strict=True):
        write_class_directories(tmp_path / split_name, "ab", count)
    split = load_split(tmp_path, "folders")
    assert (split.classes, count_train_test(split)) == (["a", "b"], (6, 4))


def test_ambiguous_class_level_requires_setting(tmp_path):
    for source in ("real", "synth"):
        write_class_directories(tmp_path / "qpm" / source, ["m1", "m60"], 3)
    with pytest.raises(
        UserError, match=r"class_level=2 for real, synth\n.*class_level=3 for m1, m60"
    ):
        load_split(tmp_path, "folders")
    assert load_split(tmp_path, "folders", class_level=3).classes == ["m1", "m60"]


@pytest.mark.parametrize(
    "layout", [["images/train", "images/val"], ["train/images", "valid/images"], ["train", "test"]]
)
def test_tree_without_class_directories_is_rejected(tmp_path, layout):
    write_class_directories(tmp_path, layout, 3)
    with pytest.raises(UserError, match=r"no class directories.*CSV table"):
        load_split(tmp_path, "folders")


def test_mstar_directory_names_are_plain_classes_in_other_datasets(tmp_path):
    for split_name in ("train", "test"):
        write_class_directories(tmp_path / split_name, ["targets", "scene1", "col2", "30_deg"], 2)
    split = load_split(tmp_path, "folders")
    assert split.classes == ["30_deg", "col2", "scene1", "targets"]
    assert not split.selection.notes


def test_command_outputs_are_not_loaded_as_data(tmp_path, monkeypatch, report_rendering):
    monkeypatch.chdir(write_class_directories(tmp_path, "ab", 5))
    options = *QUICK_OVERRIDES, "protocol=folders", "data.root=.", "trainer.max_epochs=1"
    run_train_command("-m", *options, "seed=0,1", "hydra.sweep.dir=runs/sweep")
    run_cli("predict", "runs/sweep/0", "a", "--out", "predicted")
    run_cli("scan", ".", "--sheet", "a/sheet.png")
    split = load_split(tmp_path, "folders")
    assert split.classes == ["a", "b"]
    assert sum(count_train_test(split)) == 10
    assert len(split.selection.notes) == 1


def test_corrupt_archive_is_reported_and_other_files_load(tmp_path):
    save_file(write_class_directories(tmp_path, "ab", 3) / "data" / "parameters.zip", b"PK stub")
    scan_result = run_scan(tmp_path)
    assert scan_result["chips"] == 6
    assert "parameters.zip: damaged" in scan_result["refused"][0]
    notes = load_split(tmp_path, "folders").selection.notes
    assert any("parameters.zip" in str(note) for note in notes)


def test_atrnet_star_file_names_are_parsed_as_metadata(tmp_path):
    for split_name, depression in ("train", 15), ("test", 30):
        write_class_directories(
            tmp_path / "EOC" / split_name,
            ["Bus", "Van"],
            2,
            f"KU_HH_{depression}_5_25{depression}{{}}.tif",
        )
    split = load_split(tmp_path, "folders")
    expected_metadata = {"band": "KU", "polarisation": "HH", "depression": 30, "azimuth": 5}
    assert [chip.metadata for chip in split.records(split.test)] == [expected_metadata] * 4
