"""Tests of SAMPLE, OpenSARShip and `experiment=custom`, with synthetic pixels and real names."""

import shlex
import shutil

import numpy as np
import pytest
import tifffile
from cases import SAMPLE_NAME_PATTERN, SCENE_NAME_PATTERN
from helpers import (
    QUICK_OVERRIDES,
    count_train_test,
    load_split,
    read_results_json,
    render_sample_chip,
    run_cli,
    run_scan,
    run_train_command,
    save_file,
    train_run,
    write_class_directories,
    write_mstar,
)
from PIL import Image
from scipy.io import savemat

import sarmtl
from sarmtl.datasets.sample import EXPECTED_COUNTS
from sarmtl.errors import UserError
from sarmtl.io.storage import read_csv

SHORT_RUN_OVERRIDES = *QUICK_OVERRIDES[3:], "trainer.max_epochs=1"


def run_suggested_command(run, *arguments):
    """Run the training command that `scan` suggests and return its results."""
    command = shlex.split(run_scan(*arguments)["command"])
    run_train_command(*command[3:], *SHORT_RUN_OVERRIDES, f"hydra.run.dir={run}")
    return read_results_json(run)


@pytest.fixture(scope="module")
def sample_root(tmp_path_factory):
    root = tmp_path_factory.mktemp("SAMPLE")
    generator = np.random.default_rng(0)
    for label, (train_count, test_count) in EXPECTED_COUNTS.items():
        # Each view is a (depression, azimuth) pair.
        views = [(14 + index % 3, 10 + index // 3) for index in range(train_count)]
        views += [(17, 10 + index) for index in range(test_count)]
        for source in ("real", "synth"):
            for view in views:
                name = SAMPLE_NAME_PATTERN.format(label, source, *view)
                save_file(
                    root / f"png_images/qpm/{source}/{label}/{name}.png",
                    generator.integers(0, 256, (20, 20), np.uint8),
                )
    return root


@pytest.mark.parametrize(("measured_fraction", "measured"), [(0, 0), (0.25, 203), (1, 806)])
def test_sample_protocol_has_expected_counts_for_each_measured_fraction(
    sample_root, measured_fraction, measured
):
    split = load_split(sample_root, "sample", crop_size=16, measured=measured_fraction)
    train_chips, test_chips = (split.records(rows) for rows in (split.train, split.test))
    assert count_train_test(split) == (806, 539)
    assert split.selection.complete
    assert split.classes == list(EXPECTED_COUNTS)
    assert sum(chip.metadata["source"] == "real" for chip in train_chips) == measured
    assert len({chip.group for chip in train_chips}) == 806
    assert {(chip.metadata["source"], chip.metadata["depression"]) for chip in test_chips} == {
        ("real", 17)
    }
    has_note = f"{806 - measured} train chips are simulated." in map(str, split.selection.notes)
    assert has_note == (measured < 806)


@pytest.mark.slow
def test_scan_detects_sample_and_suggested_command_runs(tmp_path, sample_root):
    results = run_suggested_command(tmp_path, sample_root)
    assert results["name"] == "sample"
    assert results["source"] == "sample"
    assert results["counts"]["test"] == 539


def test_random_split_of_sample_keeps_measured_and_synthetic_pairs_together(sample_root):
    split = load_split(sample_root, "folders", crop_size=16)
    train_groups, test_groups = (
        {chip.group for chip in split.records(rows)} for rows in (split.train, split.test)
    )
    assert train_groups.isdisjoint(test_groups)
    assert len(train_groups | test_groups) == 1345


@pytest.mark.parametrize("rendering", ["qpm", "decibel", "complex"])
def test_each_sample_rendering_matches_mstar_image(tmp_path, trained_run, rendering):
    image = np.maximum(render_sample_chip(12)[0], 1) / 255
    name = SAMPLE_NAME_PATTERN.format("t72", "real", 17, 86)
    if rendering == "complex":
        path = tmp_path / f"{name}.mat"
        savemat(path, {"complex_img": image.T * 1j, "complex_img_unshifted": image})
    else:
        intensities = np.sqrt(image) if rendering == "qpm" else 1 + 20 * np.log10(image) / 64
        path = save_file(
            tmp_path / rendering / f"{name}.png", (intensities.T * 255).round().astype(np.uint8)
        )
    model = sarmtl.load(trained_run)
    (actual,) = model.predict(path)
    (expected,) = model.predict(image)
    assert actual.confidence == pytest.approx(expected.confidence, abs=0.01)
    assert (actual.mask == expected.mask.T).mean() > 0.998 > (actual.mask == expected.mask).mean()


def test_evaluate_excludes_sample_chips_that_overlap_mstar_training(tmp_path, trained_run):
    for index, depression in enumerate((15, 16, 17, 17)):
        name = SAMPLE_NAME_PATTERN.format("bmp2", "real", depression, index).replace("b01", "9563")
        save_file(tmp_path / "qpm" / f"{name}.png", render_sample_chip(9 * index + 1)[0])
    run_cli(
        "evaluate",
        trained_run,
        "--root",
        tmp_path / "qpm",
        "--protocol=folders",
        "--out",
        tmp_path / "out",
    )
    assert [row["depression"] for row in read_csv(tmp_path / "out/predictions.csv")] == ["15", "16"]


def test_sample_renderings_count_once_and_unknown_rendering_requires_setting(tmp_path):
    name = SAMPLE_NAME_PATTERN.format("m1", "real", 15, 10) + ".png"
    for directory in ("all/qpm", "all/decibel", "loose"):
        save_file(tmp_path / directory / name, render_sample_chip()[0])
    assert run_scan(tmp_path / "all")["chips"] == 1
    assert run_scan(tmp_path / "loose", "--data=rendering=qpm")["chips"] == 1
    with pytest.raises(SystemExit, match=r"data\.rendering=qpm or decibel"):
        run_cli("scan", tmp_path / "loose")


def write_scene(root, product, mode, ship_count):
    """Write an OpenSARShip scene and return its directory and (H, W, C) amplitudes by file stem."""
    directory = root / SCENE_NAME_PATTERN.format(product, mode)
    generator = np.random.default_rng([ship_count, len(mode + product)])
    polarisations = ["vh", "vv"] if mode == "DV" else ["vv"]
    amplitudes = {}
    ship_elements = ""
    for index in range(ship_count):
        label = ("Cargo", "Other Type")[index % 2]
        stem = f"{label}_x{ship_count}_y{index}"
        size = 21 + 4 * index
        iq_bands = generator.normal(size=(size, size, 2 * len(polarisations))).astype(np.float32)
        amplitudes[stem] = amplitude = np.hypot(iq_bands[..., ::2], iq_bands[..., 1::2])
        for rendering, bands in (
            ("Patch", iq_bands if "SLC" in product else amplitude),
            ("Patch_Cal", amplitude**2),
        ):
            (directory / rendering).mkdir(parents=True, exist_ok=True)
            layout = "contig" if bands.shape[2] > 1 else None
            tifffile.imwrite(
                directory / rendering / f"{stem}.tif",
                bands.squeeze(),
                photometric="minisblack",
                planarconfig=layout,
            )
        for polarisation, band in zip(polarisations, np.moveaxis(amplitude, 2, 0), strict=True):
            suffix = f"_{polarisation}" if len(polarisations) > 1 else ""
            save_file(
                directory / f"Patch_Uint8/Visual_{stem}{suffix}.tif", (band * 50).astype(np.uint8)
            )
            save_file(directory / f"Patch_RGB/{stem}{suffix}.png", np.zeros((9, 9, 3), np.uint8))
        position_elements = f"<Center_x>{ship_count}</Center_x><Center_y>{index}</Center_y>"
        ship_elements += f"<ship>{position_elements}<MMSI>41333800{index}</MMSI></ship>"
    save_file(directory / "Ship.xml", f"<ShipList>{ship_elements}</ShipList>".encode())
    return directory, amplitudes


@pytest.fixture(scope="module")
def ship_dataset(tmp_path_factory):
    root = tmp_path_factory.mktemp("ships")
    directory, amplitudes = write_scene(root, "GRDH", "DV", 6)
    shutil.make_archive(directory, "zip", directory)
    shutil.rmtree(directory)
    _, slc_amplitudes = write_scene(root, "SLC_", "DV", 4)
    _, single_polarisation_amplitudes = write_scene(root, "GRDH", "SV", 8)
    return root, amplitudes | slc_amplitudes | single_polarisation_amplitudes


@pytest.mark.parametrize("rendering", [None, "Patch_Cal", "Patch_Uint8"])
@pytest.mark.parametrize(("polarisations", "chip_count"), [(None, 18), (["VH", "VV"], 10)])
def test_opensarship_loads_one_chip_per_ship_with_polarisations_as_channels(
    ship_dataset, rendering, polarisations, chip_count
):
    root, amplitudes = ship_dataset
    split = load_split(
        root, "folders", crop_size=20, rendering=rendering, polarisations=polarisations
    )
    assert (sum(count_train_test(split)), split.classes) == (chip_count, ["Cargo", "Other Type"])
    for chip, image in zip(split.chips.chips, split.chips.images, strict=True):
        stem = f"{chip.label}_{chip.name.rpartition('/')[2]}"
        bands = np.moveaxis(amplitudes[stem], 2, 0)
        start = (bands.shape[1] - 20) // 2
        expected = bands[-len(image) :, start : start + 20, start : start + 20]
        actual = image / 50 if rendering == "Patch_Uint8" else image
        assert np.allclose(actual, expected, atol=0.021)
    train_groups, test_groups = (
        {chip.group for chip in split.records(rows)} for rows in (split.train, split.test)
    )
    assert train_groups.isdisjoint(test_groups)
    assert len(train_groups | test_groups) == (8 if chip_count == 18 else 6)


def test_predict_reuses_polarisation_selected_in_training(tmp_path, ship_dataset):
    root, _ = ship_dataset
    scan_result = run_scan(root)
    assert (scan_result["dataset"], scan_result["chips"], scan_result["refused"]) == (
        "opensarship",
        18,
        [],
    )
    run_suggested_command(tmp_path / "run", root, "--data", "polarisations=VH")
    run_cli("predict", tmp_path / "run", root, "--exact", "--out", tmp_path / "out")
    confidence_by_path = {
        row["path"]: row["confidence"] for row in read_csv(tmp_path / "out/predictions.csv")
    }
    assert len(confidence_by_path) == 10
    for row in read_csv(tmp_path / "run/predictions.csv"):
        assert float(confidence_by_path[row["path"]]) == pytest.approx(
            float(row["confidence"]), abs=1e-5
        )


def test_custom_experiment_handles_duplicates_mixed_sizes_and_class_imbalance(tmp_path):
    root = tmp_path / "my chips (v2), é"
    write_class_directories(root, ["jet"], 15, shape=(50, 70))
    write_class_directories(root, ["prop"], 6, shape=(41, 30))
    conflicting_path = save_file(root / "prop/twice.jpg", Image.open(root / "jet/0.png"))
    for path in sorted(root.glob("jet/*.png"))[1:]:
        save_file(path.with_name(f"again {path.stem}.jpg"), Image.open(path))
    results = run_suggested_command(tmp_path / "run", root)
    excluded_paths = {row["path"] for row in read_csv(tmp_path / "run/left_out.csv")}
    assert excluded_paths == {str(conflicting_path), str(root / "jet/0.png")}
    split_by_path = {row["path"]: row["part"] for row in read_csv(tmp_path / "run/split.csv")}
    assert len(split_by_path) == 34
    assert sarmtl.load(tmp_path / "run").crop == 72
    assert all(
        split_by_path[str(root / f"jet/{index}.png")]
        == split_by_path[str(root / f"jet/again {index}.jpg")]
        for index in range(1, 15)
    )
    constant_chips = np.ones((3, 72, 72)) * [[[1]], [[2]], [[3]]]
    assert len(sarmtl.load(tmp_path / "run").predict(constant_chips)) == 3
    recalls = [group["accuracy"] for group in results["by_class"].values()]
    assert results["balanced_accuracy"] == pytest.approx(np.mean(recalls))
    assert "Balanced accuracy" in (tmp_path / "run/train.log").read_text()


def test_custom_experiment_rejects_leakage_across_predefined_splits(tmp_path):
    for split_name in ("train", "test"):
        write_class_directories(tmp_path / split_name, "ab", 3)
    save_file(tmp_path / "test/b/x.jpg", Image.open(tmp_path / "train/a/0.png"))
    assert run_scan(tmp_path)["command"] is None
    with pytest.raises(UserError, match="leak"):
        train_run(tmp_path / "run", "experiment=custom", f"data.root={tmp_path}")


def test_suggested_command_for_mstar_uses_masks(tmp_path):
    root = write_mstar(tmp_path / "chips", masks=tmp_path / "masks")
    results = run_suggested_command(tmp_path / "run", root, "--masks", tmp_path / "masks")
    assert (results["protocol"], results["masks"]["scored"]) == ("three_class", 6)


def test_setting_unsupported_by_dataset_is_rejected(tmp_path):
    with pytest.raises(UserError, match=r"are invalid for class directories.*rendering"):
        load_split(write_class_directories(tmp_path, "ab", 2), "folders", rendering="qpm")
