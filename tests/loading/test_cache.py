"""Tests of the cache of decoded chips."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import load_split, render_sample_chip, save_file, write_mstar

from sarmtl.datasets import Dataset


@pytest.fixture
def data_root(tmp_path, monkeypatch):
    monkeypatch.setenv("SARMTL_CACHE", str(tmp_path / "cache"))
    return write_mstar(tmp_path / "chips", pattern="{side}/{label}/HB{frame:05}.bmp")


def test_second_load_uses_cache_and_leaves_data_directory_unchanged(data_root, monkeypatch):
    original_paths = sorted(data_root.rglob("*"))
    first_split = load_split(data_root, shrink=1)
    monkeypatch.delattr(Dataset, "read_image")
    assert np.array_equal(load_split(data_root, shrink=1).chips.images, first_split.chips.images)
    assert sorted(data_root.rglob("*")) == original_paths


def test_cache_detects_changed_file_with_same_size_and_mtime(data_root):
    first_split = load_split(data_root)
    path = data_root / "train/T72/HB03787.bmp"
    file_stat = path.stat()
    save_file(path, render_sample_chip(7)[0])
    os.utime(path, ns=(file_stat.st_atime_ns, file_stat.st_mtime_ns))
    assert load_split(data_root).fingerprint != first_split.fingerprint


@pytest.mark.parametrize(
    "corrupt_bytes",
    [
        lambda content: b"",
        lambda content: content[:-99],
        lambda content: content[:9000] + bytes(50) + content[9050:],
    ],
)
def test_corrupt_cache_is_rebuilt(data_root, tmp_path, corrupt_bytes):
    first_split = load_split(data_root)
    (path,) = (tmp_path / "cache").rglob("*.npz")
    path.write_bytes(corrupt_bytes(path.read_bytes()))
    assert np.array_equal(load_split(data_root).chips.images, first_split.chips.images)


def test_parallel_loads_share_one_cache_file(data_root, tmp_path):
    with ThreadPoolExecutor(4) as executor:
        assert len({split.fingerprint for split in executor.map(load_split, [data_root] * 8)}) == 1
    assert len(list((tmp_path / "cache" / "chips").iterdir())) == 1


def test_unwritable_cache_does_not_prevent_loading(data_root, tmp_path):
    (tmp_path / "cache").write_text("a file in the way")
    assert len(load_split(data_root).train) == 6
