"""Tests of per-chip input adjustment, both automatic and set by explicit options."""

import re

import numpy as np
import pytest
from cases import ALTERED_COPIES, apply_colour_map, convert_to_decibels, resize_image
from helpers import QUICK_OVERRIDES, read_results_json, run_cli, save_file, train_run, write_mstar
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import sarmtl
from sarmtl.errors import UserError
from sarmtl.inference.adjustment.corrections import Adjustment
from sarmtl.io.storage import read_csv

ORIENTATIONS = {
    "unchanged": np.asarray,
    "mirrored": np.fliplr,
    "upside_down": np.flipud,
    "rotated_180": lambda image: np.rot90(image, 2),
    "transposed": np.transpose,
    "rotated_anticlockwise": np.rot90,
    "rotated_clockwise": lambda image: np.rot90(image, -1),
    "anti_transposed": lambda image: np.rot90(image, 2).T,
}


@pytest.fixture(scope="module")
def trained_model(trained_run):
    return sarmtl.load(trained_run)


@pytest.fixture(scope="module")
def unaltered_chips(trained_run):
    return [
        np.asarray(Image.open(row["path"]))
        for row in read_csv(trained_run / "predictions.csv")[::5]
    ]


@pytest.fixture(scope="module")
def mixed_inputs(tmp_path_factory, trained_model, unaltered_chips):
    """Return the (label, status, adjustment) of separately predicted files, by path."""
    images = [
        *unaltered_chips[:6],
        resize_image(unaltered_chips[0], 56),
        np.zeros((128, 128), np.uint8),
    ]
    images += [
        transform_chip(chip)
        for (transform_chip, _, _), chip in zip(
            ALTERED_COPIES.values(), unaltered_chips, strict=False
        )
    ]
    images += list(np.random.default_rng(0).rayleigh(20, (2, 128, 128)).astype(np.uint8))
    directory = tmp_path_factory.mktemp("mixture")
    paths = [save_file(directory / f"{index}.png", image) for index, image in enumerate(images)]
    predictions = (trained_model.predict(path)[0] for path in paths)
    return {
        prediction.path: (prediction.label, prediction.status, prediction.adjusted)
        for prediction in predictions
    }


@settings(max_examples=15)
@given(st.data())
def test_prediction_is_independent_of_other_inputs(trained_model, mixed_inputs, data):
    paths = data.draw(
        st.lists(st.sampled_from(list(mixed_inputs)), min_size=2, max_size=12, unique=True)
    )
    for prediction in trained_model.predict(paths, masks=False):
        assert (prediction.label, prediction.status, prediction.adjusted) == mixed_inputs[
            prediction.path
        ]


@settings(max_examples=4)
@given(st.data())
def test_predict_command_row_is_independent_of_other_inputs(
    tmp_path_factory, trained_run, mixed_inputs, data
):
    shuffled_paths = data.draw(st.permutations(list(mixed_inputs)))
    path_count = data.draw(st.integers(2, len(mixed_inputs)))
    paths = shuffled_paths[:path_count]
    output_directory = tmp_path_factory.mktemp("predicted")
    run_cli("predict", trained_run, *paths, "--no-masks", "--out", output_directory)
    rows = read_csv(output_directory / "predictions.csv")
    actual = [(row["path"], (row["predicted"], row["status"], row["adjusted"])) for row in rows]
    assert actual == [(path, mixed_inputs[path]) for path in paths]


@pytest.mark.parametrize("name", ALTERED_COPIES)
def test_transformed_copy_gives_original_label_and_mask(
    tmp_path, trained_model, unaltered_chips, name
):
    transform_chip, transform_mask, expected_word = ALTERED_COPIES[name]
    paths = [
        save_file(tmp_path / f"{index:02}.png", transform_chip(chip))
        for index, chip in enumerate(unaltered_chips)
    ]
    for altered, original in zip(
        trained_model.predict(paths), trained_model.predict(unaltered_chips), strict=True
    ):
        assert expected_word in altered.adjusted
        assert altered.label == original.label
        actual = altered.mask == 1
        expected = transform_mask(original.mask) == 1
        assert (actual & expected).sum() > 0.6 * (actual | expected).sum()
    assert not any(prediction.adjusted for prediction in trained_model.predict(paths, adjust=False))


def test_colour_mapped_array_and_file_give_same_probabilities(
    tmp_path, trained_model, unaltered_chips
):
    image = apply_colour_map(unaltered_chips[0])
    from_array, from_file = trained_model.predict([image, save_file(tmp_path / "chip.png", image)])
    assert from_array.probabilities == pytest.approx(from_file.probabilities, abs=1e-5)


@pytest.mark.parametrize("orientation", ORIENTATIONS)
def test_explicit_orientation_is_inverted_exactly(trained_model, unaltered_chips, orientation):
    transform = ORIENTATIONS[orientation]
    (original,) = trained_model.predict(unaltered_chips[0], exact=True)
    (altered,) = trained_model.predict(
        transform(unaltered_chips[0]), adjust=False, exact=True, orientation=orientation
    )
    assert altered.probabilities == pytest.approx(original.probabilities, abs=1e-5)
    assert np.array_equal(altered.mask, transform(original.mask))


@pytest.mark.parametrize(
    ("transform", "input_options"),
    [
        (np.square, {"intensity_scale": "power"}),
        (np.sqrt, {"intensity_scale": "square_root"}),
        (lambda magnitudes: 20 * np.log10(magnitudes / 300), {"intensity_scale": "decibels"}),
        (
            lambda magnitudes: np.log(magnitudes) * 9,
            {"intensity_scale": "decibels", "decibel_range": 48.165},
        ),
    ],
)
def test_explicit_intensity_scale_is_inverted_exactly(
    trained_model, unaltered_chips, transform, input_options
):
    chip = unaltered_chips[0] + 1.0  # Values from 1 to 256 span 48.165 dB.
    (original,) = trained_model.predict(chip, exact=True)
    (altered,) = trained_model.predict(transform(chip), adjust=False, exact=True, **input_options)
    assert altered.probabilities == pytest.approx(original.probabilities, abs=1e-3)


@pytest.mark.parametrize(
    "input_options", [{"scale": 0}, {"scale": "big"}, {"orientation": "up"}, {"decibel_range": 50}]
)
def test_invalid_input_option_is_named_in_error(trained_model, unaltered_chips, input_options):
    with pytest.raises(UserError, match=next(iter(input_options))):
        trained_model.predict(unaltered_chips[0], **input_options)


def test_downscaled_chips_are_rejected_until_scale_is_set(
    tmp_path, trained_run, trained_model, unaltered_chips
):
    for index, chip in enumerate(unaltered_chips):
        save_file(tmp_path / "in" / f"{index:02}.png", resize_image(chip, 64))
    arguments = "predict", trained_run, tmp_path / "in", "--out"
    with pytest.raises(SystemExit, match="--scale NUMBER") as error_info:
        run_cli(*arguments, tmp_path / "stated")
    measured_scale = float(re.search(r"median scale is ([\d.]+)", str(error_info.value))[1])
    assert measured_scale == pytest.approx(0.5, 0.2)
    with pytest.raises(UserError, match="were resized"):
        trained_model.predict(tmp_path / "in")
    assert trained_model.predict(tmp_path / "in" / "00.png")[0].status == "unfamiliar"

    run_cli(*arguments, tmp_path / "stated", "--scale", 0.5)
    labels = [row["predicted"] for row in read_csv(tmp_path / "stated" / "predictions.csv")]
    expected_labels = [prediction.label for prediction in trained_model.predict(unaltered_chips)]
    assert np.mean(np.array(labels) == expected_labels) > 0.8
    run_cli(*arguments, tmp_path / "estimated", "--scale", "estimate")
    rows = read_csv(tmp_path / "estimated" / "predictions.csv")
    assert np.mean(["resized" in row["adjusted"] for row in rows]) > 0.5


def test_azimuth_of_reoriented_chip_requires_explicit_orientation(tmp_path):
    root = write_mstar(
        tmp_path / "chips", count=8, pattern="{side}/{label}/HB{frame:05}.{extension:03}"
    )
    train_run(
        tmp_path / "run", "experiment=pose", *QUICK_OVERRIDES, f"data.root={root}", "data.crop=64"
    )
    model = sarmtl.load(tmp_path / "run")
    originals = model.predict(root / "test" / "T72")
    transposed = [prediction.image.T for prediction in originals]
    assert [prediction.values["azimuth"] for prediction in model.predict(transposed)] == [None] * 8
    azimuths = [
        prediction.values["azimuth"]
        for prediction in model.predict(transposed, orientation="transposed")
    ]
    assert azimuths == pytest.approx(
        [prediction.values["azimuth"] for prediction in originals], abs=0.1
    )

    lines = ["path,label,azimuth"]
    lines += [
        f"{save_file(tmp_path / f'{index}.npy', image)},T72,10"
        for index, image in enumerate(transposed)
    ]
    table = save_file(tmp_path / "transposed.csv", "\n".join(lines).encode())
    run_cli("predict", tmp_path / "run", table, "--out", tmp_path / "predicted")
    assert {row["azimuth"] for row in read_csv(tmp_path / "predicted" / "predictions.csv")} == {""}
    run_cli(
        "evaluate",
        tmp_path / "run",
        "--root",
        table,
        "--protocol=folders",
        "--out",
        tmp_path / "out",
    )
    assert read_results_json(tmp_path / "out")["azimuth"]["mean_error"] is None


@pytest.mark.parametrize(
    "transform",
    [np.transpose, convert_to_decibels, apply_colour_map, lambda chip: resize_image(chip, 150)],
)
def test_model_trained_on_transformed_chips_does_not_adjust_them(tmp_path, transform):
    for path in write_mstar(tmp_path / "chips", count=6).rglob("*.png"):
        save_file(path, transform(np.asarray(Image.open(path))))
    train_run(
        tmp_path / "run", *QUICK_OVERRIDES, "experiment=fast", f"data.root={tmp_path / 'chips'}"
    )
    predictions = sarmtl.load(tmp_path / "run").predict(tmp_path / "chips" / "15_DEG")
    assert [prediction.adjusted for prediction in predictions] == [""] * 18


@given(
    orientation=st.sampled_from(list(ORIENTATIONS)),
    centre=st.tuples(st.integers(-9, 9), st.integers(-9, 9)),
    shape=st.tuples(st.integers(40, 61), st.integers(40, 61)),
)
def test_restore_mask_inverts_extract_crop(orientation, centre, shape):
    image = np.random.default_rng(0).integers(1, 256, (1, *shape), np.uint8)
    adjustment = Adjustment(centre=centre, orientation=orientation)
    crop = adjustment.extract_crop(image, 16, interpolate=False)[0]
    restored = adjustment.restore_mask(crop, image.shape)
    assert (restored > 0).sum() == 16**2
    assert np.array_equal(restored[restored > 0], image[0][restored > 0])


def test_evaluate_adjusts_transposed_chips_and_masks_and_adds_note(
    tmp_path, trained_run, mstar_directory
):
    for row in read_csv(trained_run / "predictions.csv")[::3]:
        (mask_path,) = (mstar_directory / "masks").rglob(
            row["path"].rsplit("/")[-1].replace("png", "csv")
        )
        name = f"{row['label']}/{mask_path.stem}"
        save_file(tmp_path / "in" / f"{name}.png", np.asarray(Image.open(row["path"])).T)
        save_file(tmp_path / "masks" / f"{name}.csv", np.loadtxt(mask_path, delimiter=",").T)
    data_arguments = "--root", tmp_path / "in", "--masks", tmp_path / "masks"
    run_cli("evaluate", trained_run, *data_arguments, "--out", tmp_path / "out")
    results = read_results_json(tmp_path / "out")
    assert results["accuracy"] > 0.9
    assert results["iou"]["shadow"] > 0.8
    assert any("20 chips were adjusted" in note for note in results["notes"])
    run_cli("evaluate", trained_run, *data_arguments, "--no-adjust", "--out", tmp_path / "plain")
    assert read_results_json(tmp_path / "plain")["status"]["ok"] < 0.1
