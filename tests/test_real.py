"""Tests on real data.

SARMTL_TEST_DATA is the path of a directory with the layout that docs/development.md describes.
"""

import json
import os
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from cases import ALTERED_COPIES, CHIP_COUNTS_BY_PROTOCOL, resize_image
from helpers import (
    count_train_test,
    load_split,
    read_pixels,
    read_results_json,
    run_cli,
    run_scan,
    run_train_command,
    train_run,
)

import sarmtl
from sarmtl.datasets import Folder
from sarmtl.datasets.mstar.dataset import Mstar
from sarmtl.datasets.mstar.names import parse_path
from sarmtl.errors import UserError
from sarmtl.io.storage import read_csv

pytestmark = pytest.mark.real

SCENE_CELL_SIZE = 128  # Detections are matched to targets on a grid with this spacing, in pixels.


@pytest.fixture(scope="module")
def data_root():
    return Path(os.environ["SARMTL_TEST_DATA"])


@pytest.fixture(scope="module")
def soc_run(data_root, tmp_path_factory):
    """Train `experiment=soc_mtl` for five epochs, and return the run directory."""
    run = tmp_path_factory.mktemp("soc")
    train_run(
        run,
        "experiment=soc_mtl",
        f"data.root={data_root / 'mstar'}",
        f"data.masks={data_root / 'sarbake'}",
        "trainer.max_epochs=5",
    )
    return run


@pytest.fixture(scope="module")
def soc_model(soc_run):
    return sarmtl.load(soc_run)


@pytest.fixture(scope="module")
def soc_test_predictions(soc_run, soc_model):
    """Return the predictions of `soc_model` for the files of its test chips."""
    rows = read_csv(soc_run / "predictions.csv")
    return soc_model.predict([row["path"] for row in rows], masks=False)


@pytest.fixture(scope="module")
def three_class_model(data_root, tmp_path_factory):
    run = tmp_path_factory.mktemp("fast")
    train_run(run, "experiment=fast", "protocol=three_class", f"data.root={data_root / 'mstar'}")
    return sarmtl.load(run)


def list_mstar_chips(directory):
    """Return every MSTAR chip under `directory`, including duplicates."""
    return [chip for copies in Mstar(Folder(directory)).copies() for chip in copies]


def get_directory_name(prediction):
    """Return the name of the directory that contains the input file of `prediction`."""
    return Path(prediction.path).parent.name


def compute_correlation(first_image, second_image):
    return np.corrcoef(first_image.ravel(), second_image.ravel())[0, 1]


def test_scan_reports_the_expected_chip_counts_for_every_protocol(data_root):
    summary = run_scan(data_root / "mstar", "--masks", data_root / "sarbake")
    assert summary["chips"] == 13846
    assert summary["masks"] == 6874
    assert summary["refused"] == []
    assert summary["duplicates"] == []
    for group in summary["groups"]:
        assert group["found"] == group["expected"], group

    summary_45_degrees = run_scan(data_root / "mstar-45")
    for name, expected_counts in CHIP_COUNTS_BY_PROTOCOL.items():
        protocol_summary = summary_45_degrees if "45" in name else summary
        protocol = protocol_summary["protocols"][name]
        counts = protocol["train"], protocol["test"], protocol.get("unknown", 0)
        assert counts == expected_counts, name
        assert protocol["complete"], name


def test_phoenix_files_match_their_paths_and_jpeg_conversions(data_root):
    jpeg_chips_by_name = {chip.name: chip for chip in list_mstar_chips(data_root / "mstar")}
    raw_chips = list_mstar_chips(data_root / "mstar-raw")
    assert len(raw_chips) == 84
    for chip in raw_chips:
        assert chip.metadata["raw"]
        assert 0 <= chip.metadata["azimuth"] < 360
        label, serial, depression = parse_path(chip.file.parts)[:3]
        assert chip.label == label
        assert chip.metadata["serial"] == serial
        assert chip.metadata["depression"] == depression

        magnitudes = read_pixels(chip.path)
        if chip.label != "SLICY":
            grey_levels = (magnitudes - magnitudes.min()) * 255 / np.ptp(magnitudes)
            jpeg_pixels = read_pixels(jpeg_chips_by_name[chip.name].path)
            # JPEG compression alone causes a mean error of up to 4.2 grey levels.
            assert np.abs(grey_levels - jpeg_pixels).mean() < 5
            assert compute_correlation(grey_levels, jpeg_pixels) > 0.9


def test_renderings_of_one_chip_are_deduplicated(data_root, tmp_path):
    for name in ("mstar", "mstar-enhanced"):
        (tmp_path / name).symlink_to(data_root / name)
    shutil.make_archive(tmp_path / "raw", "zip", data_root / "mstar-raw")
    split = load_split(tmp_path, "soc", data_root / "sarbake")
    assert count_train_test(split) == (2747, 2425)
    assert split.chips.has_ground_truth_mask().all()
    assert sum(chip.metadata["raw"] for chip in split.chips.chips) == 66


def test_third_party_mstar_layouts_have_the_expected_chip_counts(data_root):
    layouts = data_root / "layouts"
    assert count_train_test(load_split(layouts / "numbered-and-resized", "folders")) == (30, 30)
    assert count_train_test(load_split(layouts / "serial-in-folder-name", "folders")) == (30, 30)
    assert run_scan(layouts / "cd-previews")["chips"] == 81
    assert count_train_test(load_split(layouts / "transposed", "soc")) == (60, 60)


def test_soc_rejects_a_layout_with_a_different_serial(data_root):
    with pytest.raises(UserError, match=r"(?s)this copy has 9566.*protocol=folders"):
        load_split(data_root / "layouts" / "serial-in-folder-name", "soc")


@pytest.mark.parametrize("protocol", ["soc", "three_class"])  # `three_class` has only square chips.
def test_masks_are_rejected_as_misaligned_with_transposed_chips(data_root, protocol):
    root = data_root / "layouts" / "transposed"
    with pytest.raises(UserError, match=r"are not aligned.*transposed"):
        load_split(root, protocol, data_root / "sarbake", crop_size=96)


def test_short_run_reaches_the_minimum_accuracy_and_iou(soc_run):
    results = read_results_json(soc_run)
    assert results["accuracy"] > 0.95
    assert min(results["iou"].values()) > 0.65
    assert results["published"]["accuracy"] == 0.9913


def test_model_keeps_its_accuracy_on_contrast_enhanced_chips(data_root, soc_run, tmp_path):
    run_cli("evaluate", soc_run, "--root", data_root / "mstar-enhanced", "--out", tmp_path / "out")
    original_accuracy = read_results_json(soc_run)["accuracy"]
    assert read_results_json(tmp_path / "out")["accuracy"] > original_accuracy - 0.02


def test_model_classifies_phoenix_files(data_root, soc_model):
    chips = [
        chip
        for chip in list_mstar_chips(data_root / "mstar-raw")
        if chip.metadata["depression"] == 15 and chip.label != "SLICY"
    ]
    predictions = soc_model.predict(chip.file.path for chip in chips)
    is_correct = [
        prediction.label == chip.label for prediction, chip in zip(predictions, chips, strict=True)
    ]
    assert np.mean(is_correct) > 0.85


def test_model_classifies_the_transposed_decibel_chips_of_sample(data_root, soc_model):
    is_correct = [
        prediction.label.lower() == get_directory_name(prediction)
        for prediction in soc_model.predict(data_root / "sample")
    ]
    assert np.mean(is_correct) > 0.8


def test_black_images_have_status_no_target(data_root, soc_model):
    predictions = soc_model.predict(data_root / "cases" / "picture-forms/black_png")
    assert {prediction.status for prediction in predictions} == {"no_target"}


def test_model_classifies_transposed_chips(data_root, soc_model):
    is_correct = [
        prediction.label[:3] == get_directory_name(prediction)[:3]
        for prediction in soc_model.predict(data_root / "cases" / "transposed")
    ]
    assert np.mean(is_correct) >= 0.8


def test_enlarged_chips_are_resized_or_have_a_status_other_than_ok(data_root, soc_model):
    # A field boundary prevents scale estimation for one of the five chips.
    predictions = soc_model.predict(data_root / "cases" / "kaggle-368/Padded_imgs")
    resized_predictions = [
        prediction for prediction in predictions if "resized" in prediction.adjusted
    ]
    assert len(resized_predictions) >= 4
    for prediction in resized_predictions:
        assert prediction.label == get_directory_name(prediction).replace("_", "")
    for prediction in predictions:
        if not prediction.adjusted:
            assert prediction.status != "ok"


def test_unaltered_test_chips_are_rarely_adjusted(soc_test_predictions):
    assert np.mean([bool(prediction.adjusted) for prediction in soc_test_predictions]) <= 0.002


@pytest.mark.parametrize("alteration", ["transposed", "enlarged", "decibels", "combined"])
def test_altered_chips_keep_their_predicted_labels(soc_model, soc_test_predictions, alteration):
    originals = soc_test_predictions[::20]
    alter_image = ALTERED_COPIES[alteration][0]
    altered_images = (alter_image(original.image) for original in originals)
    labels = [prediction.label for prediction in soc_model.predict(altered_images, masks=False)]
    expected_labels = [original.label for original in originals]
    assert np.mean(np.array(labels) == expected_labels) >= 0.93


def test_slightly_resized_chips_require_an_explicit_scale(soc_model, soc_test_predictions):
    images = [resize_image(prediction.image, 128) for prediction in soc_test_predictions[::20]]
    with pytest.raises(UserError, match="--scale"):
        soc_model.predict(images, masks=False)


def test_predict_accepts_a_directory_with_an_unrelated_file(data_root, soc_model):
    assert len(soc_model.predict(data_root / "cases-2" / "stray-file")) > 9


@pytest.mark.parametrize("case", ["renamed", "same-name"])
def test_jpeg_copies_of_training_chips_are_rejected_as_data_leakage(data_root, case):
    with pytest.raises(UserError, match="leak"):
        load_split(data_root / "cases" / "framed-copy-leak" / case, "folders")


def test_polarisations_of_one_ship_are_in_the_same_split(data_root):
    split = load_split(data_root / "cases" / "opensarship-pairs", "folders")

    def get_ship_names(rows):
        return {split.chips.chips[row].file.name[: -len("_vv.tif")] for row in rows}

    test_ships = get_ship_names(split.test)
    assert test_ships
    assert get_ship_names(split.train).isdisjoint(test_ships)


def test_other_data_sets_are_read_in_their_download_layouts(data_root, tmp_path):
    summaries = {}
    for directory_name, expected_dataset, expected_count in [
        ("opensarship", "opensarship", 170),
        ("sample", "sample", 93),
        ("sar-acd", "folders", 3010),
    ]:
        summary = run_scan(data_root / directory_name)
        assert summary["dataset"] == expected_dataset
        assert summary["chips"] == expected_count
        assert summary["refused"] == []
        summaries[directory_name] = summary
    assert "experiment=custom" in summaries["sar-acd"]["command"]

    # The overrides follow `python -m sarmtl.train` in the suggested command.
    overrides = shlex.split(summaries["opensarship"]["command"])[3:]
    run_train_command(*overrides, "trainer.max_epochs=1", f"hydra.run.dir={tmp_path}")
    assert sum(read_results_json(tmp_path)["counts"].values()) == 170


@pytest.mark.parametrize(
    ("relative_root", "experiment"),
    [
        ("sar-acd", "custom"),
        ("opensarship", "custom"),
        ("cases-2/fusar-layout", "custom"),
        ("sample-full", "sample"),
    ],
)
def test_evaluate_reproduces_the_test_results_of_a_run(
    data_root, tmp_path, relative_root, experiment
):
    overrides = f"experiment={experiment}", "model.width=4", "trainer.max_epochs=1"
    results = train_run(tmp_path / "run", *overrides, f"data.root={data_root / relative_root}")
    run_cli("evaluate", tmp_path / "run", "--out", tmp_path / "out")
    evaluation = read_results_json(tmp_path / "out")
    assert evaluation["counts"]["test"] == results.counts.test
    assert evaluation["accuracy"] == results.accuracy


def test_crops_and_renderings_of_one_aircraft_share_an_object_id(data_root):
    split = load_split(
        data_root / "sar-acd", "folders", near_copies="together", conflicts="leave_out"
    )
    object_ids = {
        "/".join(chip.file.parts[-2:]): object_id
        for chip, object_id in zip(split.chips.chips, split.objects, strict=True)
    }
    assert object_ids["Boeing787/143.jpg"] == object_ids["Boeing787/221.jpg"]
    assert object_ids["Boeing787/424.jpg"] == object_ids["Boeing787/482.jpg"]


@pytest.mark.parametrize(
    "encoding", ["rgb16_10bit_png", "rgb16_low_png", "exif6_jpg", "f16_tif", "cint16_tif"]
)
def test_decoded_images_correlate_with_the_reference_png(data_root, encoding):
    directory = data_root / "cases" / "picture-forms"
    for path in (directory / encoding).rglob("*.*"):
        (reference_path,) = (directory / "plain_png").rglob(f"{path.stem}.png")
        assert compute_correlation(read_pixels(path), read_pixels(reference_path)) > 0.98


@pytest.mark.parametrize(
    ("case", "expected_classes"),
    [
        ("sides-as-classes", "a b c"),
        ("class-named-targets", "clutter decoys targets"),
        ("sample-tree", "2s1 m1 m60"),
        ("stray-zip", "2S1 T72"),
    ],
)
def test_classes_are_inferred_from_ambiguous_directory_layouts(data_root, case, expected_classes):
    assert load_split(data_root / "cases" / case, "folders").classes == expected_classes.split()


def test_pose_experiment_estimates_real_azimuths_within_five_degrees(data_root, tmp_path):
    overrides = f"data.root={data_root / 'mstar-raw-three'}", "trainer.max_epochs=10"
    results = train_run(tmp_path, "experiment=pose", *overrides)
    assert results.azimuth["within_5_degrees"] > 0.95
    assert results.accuracy > 0.98


@pytest.mark.parametrize(
    "case",
    ["alpha-band", "dual-pol-decibels", "envi", "iq-bands", "mat-struct", "nitf", "nodata-chips"],
)
def test_chips_in_raster_formats_are_classified_correctly(data_root, three_class_model, case):
    bands = 0 if "dual" in case else None
    predictions = three_class_model.predict(data_root / "cases-2" / case, bands=bands)
    assert len(predictions) == 9
    for prediction in predictions:
        assert Path(prediction.path).name.startswith(prediction.label + "-")


@pytest.mark.parametrize("case", ["nodata-scene", "phoenix-scene", "power-scene"])
def test_detections_match_the_ground_truth_cells_and_labels(data_root, three_class_model, case):
    intensity_scale = "power" if "power" in case else None
    detections = three_class_model.detect(
        data_root / "cases-2" / case, intensity_scale=intensity_scale
    )
    cells = [
        (detection.row // SCENE_CELL_SIZE, detection.column // SCENE_CELL_SIZE, detection.label)
        for detection in detections
    ]
    expected_cells = [
        (
            int(target["row"]) // SCENE_CELL_SIZE,
            int(target["column"]) // SCENE_CELL_SIZE,
            target["label"],
        )
        for target in read_csv(data_root / "cases-2" / "scene-truth.csv")
    ]
    assert sorted(cells) == expected_cells


def test_detection_count_in_a_large_tiff_matches_the_ground_truth(data_root, three_class_model):
    targets = read_csv(data_root / "cases-2" / "scene-truth.csv")
    assert len(three_class_model.detect(data_root / "cases-2" / "large-tiff")) == len(targets)


def test_power_scene_requires_an_explicit_intensity_scale(data_root, three_class_model):
    with pytest.raises(UserError, match="intensity_scale=power"):
        three_class_model.detect(data_root / "cases-2" / "power-scene")


def test_image_folder_layout_has_the_expected_chip_counts(data_root):
    split = load_split(data_root / "cases-2" / "image-folder", "folders")
    assert count_train_test(split) == (24, 12)


def test_sample_pool_is_the_measured_training_chips():
    root = Path(os.environ["SARMTL_TEST_DATA"]) / "sample-full"
    overrides = "experiment=sample", f"data.root={root}"
    split = sarmtl.datamodule(*overrides, "data.unlabelled=rest").split
    pool = split.records(split.unlabelled)
    assert (len(split.train), len(pool), len(split.test)) == (806, 806, 539)
    assert {chip.metadata["source"] for chip in pool} == {"real"}
    assert {chip.metadata["depression"] for chip in pool} == {14, 15, 16}
    split = sarmtl.datamodule(*overrides, "protocol=sample_all").split
    assert (len(split.train), len(split.test)) == (1345, 1345)


def test_sample_adaptation_is_accurate_without_measured_labels(tmp_path):
    root = Path(os.environ["SARMTL_TEST_DATA"]) / "sample-full"
    results = sarmtl.fit("experiment=sample_adapt", f"data.root={root}", out=tmp_path).results
    assert results.accuracy > 0.95
    assert dict(results.training_data) == {
        "labelled_measured": 0,
        "labelled_simulated": 806,
        "unlabelled_measured": 806,
        "unlabelled_simulated": 0,
    }


def test_scan_counts_every_chip_of_sample_all(capsys):
    run_cli("scan", Path(os.environ["SARMTL_TEST_DATA"]) / "sample-full", "--json")
    counts = json.loads(capsys.readouterr().out)["protocols"]["sample_all"]
    assert (counts["train"], counts["test"]) == (1345, 1345)
