"""Tests of duplicate image detection in `scan`, training, `evaluate` and transfer learning."""

import io
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from cases import FORMAT_1_DIRECTORY
from helpers import (
    QUICK_OVERRIDES,
    load_split,
    read_results_json,
    render_sample_chip,
    run_cli,
    save_file,
    train_run,
    write_class_directories,
    write_mstar,
)
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from sarmtl.data.duplicates import perceptual_hash
from sarmtl.data.duplicates.matching import ImageFingerprints, compute_pixel_digest, find_matches
from sarmtl.datasets.mstar.simulated import create_simulated_chips, render_chip
from sarmtl.datasets.protocols import load_protocol
from sarmtl.errors import UserError
from sarmtl.io.storage import read_csv

FOLDERS_RUN_OVERRIDES = (
    *QUICK_OVERRIDES,
    "protocol=folders",
    "experiment=fast",
    "trainer.max_epochs=1",
)


def compress_image(image, image_format="JPEG", quality=85):
    buffer = io.BytesIO()
    Image.fromarray(image).save(buffer, image_format, quality=quality)
    return np.asarray(Image.open(buffer).convert("L"))


COPY_TRANSFORMS = {
    "jpeg": compress_image,
    "webp": lambda image: compress_image(image, "WEBP", 92),
    "enhanced": lambda image: compress_image(np.minimum(image * 4.0, 255).astype(np.uint8)),
    "square root": lambda image: (255 * np.sqrt(image / 255)).astype(np.uint8),
    "cropped": lambda image: image[20:-20, 20:-20],
    "padded": lambda image: np.pad(image, 30),
    "mirrored": lambda image: image[:, ::-1],
    "turned": lambda image: compress_image(np.rot90(image).copy(), quality=95),
    "enlarged": lambda image: np.asarray(Image.fromarray(image).resize((224, 224))),
}


def write_transformed_copies(source_directory, output_directory, transform=compress_image):
    """Copy the images of an MSTAR CD layout into class directories, under new names."""
    for index, path in enumerate(sorted(source_directory.rglob("*.png"))):
        label = path.parts[-3]
        save_file(
            output_directory / label / f"{index}.png", transform(np.asarray(Image.open(path)))
        )
    return output_directory


@pytest.mark.parametrize("name", ["0.png", "HB03787.png"])
@pytest.mark.parametrize("transform_name", COPY_TRANSFORMS)
def test_scan_and_training_reject_duplicate_across_splits(tmp_path, capsys, transform_name, name):
    root = write_mstar(tmp_path / "chips", pattern="{side}/{label}/HB{frame:05}.png")
    original = np.asarray(Image.open(root / "train/T72/HB03787.png"))
    save_file(root / "test/T72" / name, COPY_TRANSFORMS[transform_name](original))
    with pytest.raises(UserError, match="leak") as error_info:
        train_run(tmp_path / "run", *FOLDERS_RUN_OVERRIDES, f"data.root={root}")
    assert f"test/T72/{name}" in str(error_info.value)
    run_cli("scan", root, "--json")
    protocol = json.loads(capsys.readouterr().out)["protocols"]["folders"]
    assert not protocol["runs"]
    assert protocol["notes"] == [str(error_info.value)]


def test_different_chips_with_same_frame_number_are_not_leakage(tmp_path):
    for index, name in enumerate(["train/T72", "test/T72", "train/BMP2", "test/BMP2"]):
        save_file(tmp_path / name / "HB03787.png", render_sample_chip(9 * index)[0])
    assert len(load_split(tmp_path, "folders").test) == 2


@pytest.mark.parametrize("transform_name", ["jpeg", "enhanced", "mirrored", "enlarged"])
def test_evaluate_excludes_duplicates_of_training_chips(
    tmp_path, trained_run, mstar_directory, transform_name
):
    class_directories = [
        mstar_directory / "chips" / "17_DEG" / name for name in ("BMP2", "BTR70", "T72")
    ]
    for directory in class_directories:
        write_transformed_copies(directory, tmp_path / "chips", COPY_TRANSFORMS[transform_name])
    save_file(tmp_path / "chips" / "T72" / "new.png", render_sample_chip(1)[0])
    # Evaluation must need only the checkpoint, not the rest of the run directory.
    checkpoint = shutil.copy(trained_run / "model.ckpt", tmp_path)
    run_cli(
        "evaluate",
        checkpoint,
        "--root",
        tmp_path / "chips",
        "--out",
        tmp_path / "out",
        "--protocol=folders",
    )
    results = read_results_json(tmp_path / "out")
    assert results["counts"]["test"] == 1
    assert "60 chips that the model was trained on were left out." in results["notes"]


def test_format_1_model_detects_recompressed_training_and_validation_chips(tmp_path):
    groups = [group for _, group in load_protocol("three_class").list_groups(["train"])]
    for index, chip in enumerate(create_simulated_chips(groups, 16)):
        save_file(
            tmp_path / "chips" / chip.label / f"{index}.png", compress_image(render_chip(chip)[0])
        )
    data_arguments = "--root", tmp_path / "chips", "--protocol=folders"
    with pytest.raises(SystemExit, match="was trained on all of these chips"):
        run_cli(
            "evaluate", FORMAT_1_DIRECTORY / "finished", *data_arguments, "--out", tmp_path / "out"
        )


def test_transfer_source_trained_on_duplicates_of_test_chips_is_rejected(tmp_path):
    root = write_mstar(tmp_path / "chips", count=4)
    train_run(
        tmp_path / "source",
        *QUICK_OVERRIDES,
        "experiment=fast",
        f"data.root={root}",
        "data.val_fraction=0.5",
    )
    write_transformed_copies(root / "15_DEG", tmp_path / "own" / "train")
    write_transformed_copies(root / "17_DEG", tmp_path / "own" / "test")
    transfer_options = "transfer=run", f"transfer.source={tmp_path / 'source'}"
    with pytest.raises(UserError, match="was trained on 12 of this run's test chips"):
        train_run(
            tmp_path / "run",
            *FOLDERS_RUN_OVERRIDES,
            f"data.root={tmp_path / 'own'}",
            *transfer_options,
        )


@pytest.mark.parametrize(
    "names",
    [
        ("x{}_y7_vh.tif", "x{}_y7_vv.tif"),
        ("HH/{}.png", "HV/{}.png"),
        ("{}.png", "{}_aug1.png", "{}_rot15.jpg"),
        ("{}_png.rf." + "a" * 32 + ".jpg", "{}_png.rf." + "b" * 32 + ".jpg"),
    ],
)
def test_random_split_keeps_images_of_one_object_together(tmp_path, names):
    for name in names:
        write_class_directories(tmp_path / "chips", ["cargo", "tanker"], 10, name)
    train_run(
        tmp_path / "run",
        *FOLDERS_RUN_OVERRIDES,
        f"data.root={tmp_path / 'chips'}",
        "data.val_fraction=0.25",
    )
    split_by_path = {row["path"]: row["part"] for row in read_csv(tmp_path / "run" / "split.csv")}
    splits_per_object = [
        {split_by_path[str(tmp_path / "chips" / label / name.format(index))] for name in names}
        for label in ("cargo", "tanker")
        for index in range(10)
    ]
    assert (
        sorted(map(sorted, splits_per_object)) == [["test"]] * 4 + [["train"]] * 12 + [["val"]] * 4
    )


def test_name_shared_by_whole_class_does_not_identify_object(tmp_path):
    split = load_split(write_class_directories(tmp_path, "ab", 10, "tank_rot{}.png"), "folders")
    assert len(split.test) == 4


def test_mirrored_copies_are_kept_in_same_random_split(tmp_path):
    for index, path in enumerate(list(write_class_directories(tmp_path, "ab", 10).rglob("*.png"))):
        save_file(path.with_name(f"other{index}.png"), np.asarray(Image.open(path))[:, ::-1])
    split = load_split(tmp_path, "folders")
    assert (len(split.train), len(split.test), len(set(split.objects[split.test]))) == (32, 8, 4)


def test_object_in_two_predefined_splits_is_rejected_unless_numbering_restarts(tmp_path):
    for split_name, name in ("train", "{}_vh.png"), ("test", "{}_vv.png"):
        write_class_directories(tmp_path / split_name, "ab", 2, name)
    with pytest.raises(UserError, match="objects, identified by their file names"):
        load_split(tmp_path, "folders")
    write_class_directories(tmp_path / "test", "ab", 2, "{}_vh.png")
    assert len(load_split(tmp_path, "folders").test) == 8


def compute_fingerprints(images):
    signatures = np.array([perceptual_hash.compute_signature(image) for image in images])
    digests = [compute_pixel_digest(image) for image in images]
    return replace(
        ImageFingerprints.create_blank(len(images)), digests=digests, signatures=signatures
    )


def test_adjacent_views_of_one_vehicle_are_not_duplicates():
    groups = [group for _, group in load_protocol("three_class").list_groups()][-1:]
    fingerprints = compute_fingerprints(
        [render_chip(chip)[0] for chip in create_simulated_chips(groups)]
    )
    assert find_matches(fingerprints, fingerprints) == []


@given(st.integers(1, 70), st.integers(1, 70), st.integers(0, 99))
def test_noise_image_of_any_size_matches_only_its_scaled_copy(rows, columns, seed):
    images = list(np.random.default_rng(seed).rayleigh(size=(6, rows + 3, columns + 3)))
    fingerprints = compute_fingerprints([*images, images[2] * 7])
    assert {frozenset(match[:2]) for match in find_matches(fingerprints, fingerprints)} == {
        frozenset((2, 6))
    }
    assert np.array_equal(
        perceptual_hash.unpack_signatures(perceptual_hash.pack_signatures(fingerprints.signatures)),
        fingerprints.signatures,
    )


@pytest.mark.parametrize("max_pending_count", [0, 50, 10**9])
def test_search_finds_each_pair_once_at_any_memory_limit(monkeypatch, max_pending_count):
    monkeypatch.setattr(perceptual_hash, "_MAX_PENDING_PAIR_COUNT", max_pending_count)
    grids = np.random.default_rng(0).integers(-4, 5, (40, 16, 16), np.int8)
    grids[3] = 0  # An uninformative grid matches nothing.
    pairs, correlations = perceptual_hash.SignatureIndex(grids, 16).search(grids[::-2], 0.65, 16)
    assert pairs.tolist() == [[row, 39 - 2 * row] for row in range(20) if row != 18]
    assert correlations == pytest.approx(1)
