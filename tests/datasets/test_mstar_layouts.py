"""Tests of loading MSTAR from common directory layouts."""

import shutil

import numpy as np
import pytest
from helpers import (
    CD_PATH_PATTERN,
    count_train_test,
    load_split,
    render_sample_chip,
    save_file,
    write_mstar,
)
from PIL import Image

from sarmtl.errors import UserError
from sarmtl.loading.splits import resolve_data_paths
from sarmtl.settings import Data

PHOENIX_PATH_PATTERN = "{depression}_DEG/{label}/HB{frame:05}.{extension:03}"
SPLIT_PATH_PATTERN = "{side}/{label}/HB{frame:05}.png"


@pytest.fixture(scope="module")
def expected_fingerprint(tmp_path_factory):
    return load_split(write_mstar(tmp_path_factory.mktemp("clean"))).fingerprint


@pytest.mark.parametrize(
    "pattern",
    [
        PHOENIX_PATH_PATTERN,
        SPLIT_PATH_PATTERN,
        "{label}_HB{frame:05}.{extension:03}",
        "HB{frame:05}.{extension:03}.png",
        "{label}/{serial}/{depression}DEG/hb{frame:05}.PNG",
        "{side}_{depression}/{label}(SN-{serial})/Copy of HB{frame:05}.bmp",
        "my data [é] (1)/{side}ing set/{label}/{frame}.npy",
    ],
)
def test_every_layout_gives_same_split(tmp_path, expected_fingerprint, pattern):
    assert load_split(write_mstar(tmp_path, pattern=pattern)).fingerprint == expected_fingerprint


@pytest.mark.parametrize("pattern", [CD_PATH_PATTERN, PHOENIX_PATH_PATTERN])
def test_zip_archives_load_without_extraction(tmp_path, expected_fingerprint, pattern):
    archive = shutil.make_archive(
        tmp_path / "zipped" / "cd", "zip", write_mstar(tmp_path / "cd", pattern=pattern)
    )
    assert (
        load_split(archive).fingerprint
        == load_split(tmp_path / "zipped").fingerprint
        == expected_fingerprint
    )


def test_previews_mosaics_html_and_system_files_are_ignored(tmp_path, expected_fingerprint):
    write_mstar(tmp_path, pattern=PHOENIX_PATH_PATTERN)
    directory = tmp_path / "17_DEG" / "T72"
    for name in ("HB03787.JPG", "MOSAIC.JPG", "../../PHOTOS/T72.JPG"):
        save_file(directory / name, render_sample_chip(9)[0])
    for name in (
        ".DS_Store",
        "._HB03787.015",
        "__MACOSX/HB03790.015",
        "Thumbs.db",
        "HB03791.JPG.lnk",
        "HB03787.HTM",
    ):
        save_file(directory / name, b"litter")
    assert load_split(tmp_path).fingerprint == expected_fingerprint


def test_directory_symlinks_are_followed_and_cycles_terminate(tmp_path, expected_fingerprint):
    write_mstar(tmp_path / "real")
    (tmp_path / "root").mkdir()
    (tmp_path / "root" / "link").symlink_to(tmp_path / "real")
    (tmp_path / "real" / "loop").symlink_to(tmp_path / "root")
    assert load_split(tmp_path / "root").fingerprint == expected_fingerprint


def test_duplicates_and_alternative_renderings_count_once(tmp_path, expected_fingerprint):
    write_mstar(tmp_path, pattern=PHOENIX_PATH_PATTERN)
    write_mstar(tmp_path, pattern="ALL/HB{frame:05}.{extension:03}.jpeg")
    write_mstar(tmp_path, pattern="enhanced/{side}/{label}/HB{frame:05} (copy).JPG")
    assert load_split(tmp_path).fingerprint == expected_fingerprint


@pytest.mark.parametrize("name", ["HB03787.png", "HB03340.png"])
def test_image_in_train_and_test_is_rejected_as_leakage(tmp_path, name):
    write_mstar(tmp_path, pattern=SPLIT_PATH_PATTERN)
    shutil.copy(tmp_path / "train/T72/HB03787.png", tmp_path / "test/T72" / name)
    with pytest.raises(UserError, match="leak") as error_info:
        load_split(tmp_path)
    assert "train/T72/HB03787.png" in str(error_info.value)
    assert f"test/T72/{name}" in str(error_info.value)


def test_unverified_serials_and_shortfalls_are_recorded(tmp_path):
    split = load_split(write_mstar(tmp_path, pattern=SPLIT_PATH_PATTERN))
    assert count_train_test(split) == (6, 6)
    assert "unverified: BMP2 9563 and T72 132" in " ".join(map(str, split.selection.notes))
    assert split.selection.shortfall["T72 132 at 17°"] == 230
    assert not split.selection.complete


def test_missing_download_is_named_in_error(tmp_path):
    with pytest.raises(UserError, match="T72 A04 at 15°, in the download MSTAR/IU T-72 Variants"):
        load_split(write_mstar(tmp_path), "eoc_c")


def test_wrong_serial_fails_protocol_but_loads_as_class_directories(tmp_path):
    write_mstar(tmp_path, pattern="{side}/{label}(SN_{serial})/HB{frame:05}.png")
    for directory in tmp_path.glob("*/BMP2*"):
        directory.rename(directory.with_name("BMP2(SN_9566)"))
    with pytest.raises(UserError, match=r"(?s)BMP2 9563.*this copy has 9566.*protocol=folders"):
        load_split(tmp_path)
    assert load_split(tmp_path, "folders").classes[0] == "BMP2(SN_9566)"


@pytest.mark.parametrize("pattern", [CD_PATH_PATTERN, PHOENIX_PATH_PATTERN])
@pytest.mark.parametrize("byte_count", [0, 40, 700])
def test_truncated_chip_is_rejected(tmp_path, pattern, byte_count):
    path = next(write_mstar(tmp_path, pattern=pattern).rglob("HB03788.015*"))
    path.write_bytes(path.read_bytes()[:byte_count])
    with pytest.raises(UserError, match=r"HB03788\.015"):
        load_split(tmp_path)


def test_chip_in_wrong_class_directory_is_rejected(tmp_path):
    save_file(write_mstar(tmp_path) / "17_DEG/T72/HB03790.000.png", render_sample_chip()[0])
    with pytest.raises(UserError, match=r"HB03790.000.png.*BMP2 9563.*path specifies T72"):
        load_split(tmp_path)


def test_transposed_chips_are_rejected_only_for_segmentation(tmp_path):
    root = write_mstar(tmp_path / "chips", masks=tmp_path / "masks")
    assert load_split(root, masks=tmp_path / "masks").chips.has_ground_truth_mask().all()
    for path in root.rglob("*.png"):
        save_file(path, np.asarray(Image.open(path)).T)
    with pytest.raises(UserError, match=r"are not aligned.*transposed"):
        load_split(root, masks=tmp_path / "masks")
    assert count_train_test(load_split(root)) == (6, 6)


def test_invalid_data_root_does_not_fall_back_to_simulator(tmp_path, monkeypatch):
    with pytest.raises(UserError, match="does not exist"):
        load_split(tmp_path / "absent")
    with pytest.raises(UserError, match="contains no chips"):
        load_split(tmp_path)
    with pytest.raises(UserError, match=r"data\.root"):
        resolve_data_paths(Data(masks=str(tmp_path)))
    monkeypatch.setenv("MSTAR_ROOT", str(tmp_path / "absent"))
    with pytest.raises(UserError, match="does not exist"):
        resolve_data_paths(Data())


def test_resolve_data_paths_uses_default_directories(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert resolve_data_paths(Data()).root == "simulated"
    write_mstar(tmp_path / "data" / "mstar")
    resolved = resolve_data_paths(Data())
    assert resolved.root == str(tmp_path / "data/mstar")
    assert resolved.masks == "derived"
    monkeypatch.setenv("MSTAR_MASKS", str(tmp_path))
    assert resolve_data_paths(Data()).masks == str(tmp_path)
    assert resolve_data_paths(Data(root="simulated")).masks is None


def test_chips_extracted_directly_into_data_directory_are_detected(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_file(tmp_path / "data" / "README.md", b"")
    write_mstar(tmp_path / "data" / "MSTAR_PUBLIC_TARGETS")
    assert resolve_data_paths(Data()).root == str(tmp_path / "data")
