"""Tests of reading, pairing, validating and deriving segmentation masks."""

import io
import json

import numpy as np
import pytest
import tifffile
from helpers import load_split, render_sample_chip, save_file, write_class_directories, write_mstar
from PIL import Image

from sarmtl.data.derived_masks import derive_mask
from sarmtl.errors import UserError
from sarmtl.io.files import walk_files
from sarmtl.io.masks import UNLABELLED, read_mask
from sarmtl.report.overlays import draw_mask

MASK = np.zeros((10, 12), np.uint8)
MASK[5:9, 3:8] = 1
MASK[1:5, 3:8] = 2
BINARY_MASK = (MASK == 1).astype(np.uint8)
MASK_WITH_VOID = np.where(MASK == 2, 255, MASK).astype(np.uint8)


def create_voc_image(labels):
    image = Image.fromarray(labels)
    image.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0] + [224, 224, 192] * 253)
    return image


def encode_tiff(array):
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, array)
    return buffer.getvalue()


def encode_csv(separator=",", end="\n", cell_format="{}"):
    return "".join(
        separator.join(map(cell_format.format, row)) + end for row in MASK.tolist()
    ).encode()


def encode_labelme(shape_type="polygon", height=10):
    shapes = [
        {"label": "tank", "shape_type": shape_type, "points": [[3, 5], [7, 5], [7, 8], [3, 8]]},
        {"label": "Shadow", "shape_type": "rectangle", "points": [[7, 4], [3, 1]]},
    ]
    return json.dumps({"shapes": shapes, "imageHeight": height, "imageWidth": 12}).encode()


def save_and_read_mask(tmp_path, name, content):
    return read_mask(next(walk_files(save_file(tmp_path / name, content))), MASK.shape)


ENCODED_MASKS = {
    "sarbake.csv": (encode_csv(), MASK),
    "excel.csv": (b"\xef\xbb\xbf" + encode_csv(";", "\r\n"), MASK),
    "savetxt.csv": (encode_csv(" ", cell_format="{:.18e}"), MASK),
    "quoted.csv": (encode_csv(cell_format='"{}"', end=",\n\n"), MASK),
    "labels.png": (MASK, MASK),
    "deep.png": (MASK.astype(np.uint16), MASK),
    "palette.png": (draw_mask(MASK), MASK),
    "ones.png": (BINARY_MASK, BINARY_MASK),
    "white.png": (BINARY_MASK * 255, BINARY_MASK),
    "bits.png": (BINARY_MASK.astype(bool), BINARY_MASK),
    "rgb.png": (np.dstack([BINARY_MASK * 255] * 3), BINARY_MASK),
    "quantised.png": (Image.fromarray(BINARY_MASK * 255).convert("RGB").quantize(2), BINARY_MASK),
    "array.npy": (MASK.astype(float), MASK),
    "labelme.json": (encode_labelme(), MASK),
    "numbered.json": (encode_labelme().replace(b"tank", b"1").replace(b"Shadow", b"2"), MASK),
    "clutter.json": (encode_labelme().replace(b"Shadow", b"clutter"), BINARY_MASK),
    "ignore.json": (encode_labelme().replace(b"Shadow", b"__ignore__"), MASK_WITH_VOID),
    "long.tif": (encode_tiff(MASK.astype(np.int64)), MASK),
    "double.tif": (encode_tiff(MASK.astype(float)), MASK),
    "voc.png": (create_voc_image(MASK_WITH_VOID), MASK_WITH_VOID),
    "voc colours.png": (np.uint8([[0, 0, 0], [128, 0, 0], [0, 128, 0]])[MASK], MASK),
    "white.jpg": (BINARY_MASK * 255, BINARY_MASK),
}


@pytest.mark.parametrize("name", ENCODED_MASKS)
def test_every_mask_format_gives_expected_labels(tmp_path, name):
    content, expected = ENCODED_MASKS[name]
    assert np.array_equal(save_and_read_mask(tmp_path, name, content), expected)


BAD = {
    "small.png": (MASK[1:], "9×12 pixels"),
    "turned.csv": (MASK.T, "transposed"),
    "seven.csv": (MASK + 5, "values 5, 6, 7"),
    "greys.png": (MASK * 100, "values 0, 100, 200"),
    "colour.png": (draw_mask(MASK).convert("RGB"), "colour"),
    "empty.csv": (b"", "empty"),
    "other.json": (b"{}", "shapes"),
    "resized.json": (encode_labelme(height=20), "20×12"),
    "nan.json": (encode_labelme().replace(b"[3, 5]", b"[NaN, 5]"), "finite"),
    "inverted.png": (255 - BINARY_MASK * 255, "inverted"),
    "reordered.png": (draw_mask((MASK + 2) % 3), "palette is in another order"),
    "labels.jpg": (MASK, "JPEG"),
    "seven.json": (encode_labelme().replace(b"tank", b"7"), "label 7"),
    "line.json": (encode_labelme("line"), "line"),
}


@pytest.mark.parametrize("name", BAD)
def test_invalid_mask_is_named_in_error(tmp_path, name):
    with pytest.raises(UserError, match=f"(?s){name}: .*{BAD[name][1]}"):
        save_and_read_mask(tmp_path, name, BAD[name][0])


def test_chip_without_serial_pairs_only_with_unique_mask(tmp_path):
    mask_directory = tmp_path / "masks"
    root = write_mstar(
        tmp_path / "chips", pattern="{side}/{label}/HB{frame:05}.png", masks=mask_directory
    )
    save_file(mask_directory / "T72" / "HB03787.016.csv", render_sample_chip()[1])
    save_file(mask_directory / "BTR70" / "HB03787.015.csv", MASK)  # Matches no chip.
    decoded = load_split(root, masks=mask_directory).chips
    paths_without_mask = [
        chip.file.parts
        for chip, has_mask in zip(decoded.chips, decoded.has_ground_truth_mask(), strict=True)
        if not has_mask
    ]
    assert paths_without_mask == [("train", "T72", "HB03787.png")]


@pytest.mark.parametrize(
    ("mask_directory", "name"), [("../masks", "0.png"), ("truth", "0.png.csv"), (".", "0_mask.png")]
)
def test_masks_pair_by_class_directory_and_may_be_missing(tmp_path, mask_directory, name):
    root = write_class_directories(tmp_path / "chips", "abc", 2, shape=MASK.shape)
    for label, value in ("a", 1), ("b", 2):
        save_file(root / mask_directory / label / name, np.full_like(MASK, value))
    masks = load_split(root, "folders", root / mask_directory).chips.masks
    assert masks[:, 32, 32].tolist() == [1, UNLABELLED, 2, *[UNLABELLED] * 3]
    assert (masks[:, 0, 0] == UNLABELLED).all()


def test_masks_that_match_no_chip_are_rejected(tmp_path):
    save_file(tmp_path / "masks" / "other.csv", MASK)
    with pytest.raises(UserError, match="No mask"):
        load_split(write_mstar(tmp_path / "chips"), masks=tmp_path / "masks")


@pytest.mark.parametrize("label", [1, 2])
def test_derived_masks_overlap_true_target_and_shadow(label):
    pairs = [
        (derive_mask(image) == label, mask == label)
        for image, mask in map(render_sample_chip, range(0, 50, 5))
    ]
    intersection = sum((derived & expected).sum() for derived, expected in pairs)
    union = sum((derived | expected).sum() for derived, expected in pairs)
    assert intersection / union > 0.5


def test_labelme_circles_are_rasterised(tmp_path):
    circle = {"label": "tank", "shape_type": "circle", "points": [[6, 5], [9, 5]]}
    mask = save_and_read_mask(tmp_path, "a.json", json.dumps({"shapes": [circle]}).encode())
    distance = np.hypot(*(np.indices(MASK.shape) - np.array([5, 6])[:, None, None]))
    assert mask[distance < 3].all()
    assert not mask[distance > 3.8].any()


def test_coco_annotations_are_rejected_as_unsupported(tmp_path):
    save_file(tmp_path / "masks" / "_annotations.coco.json", b'{"images": [], "annotations": []}')
    with pytest.raises(UserError, match="COCO's format, which is not supported"):
        load_split(write_mstar(tmp_path / "chips"), masks=tmp_path / "masks")


def test_swapped_target_and_shadow_labels_are_rejected(tmp_path):
    root = write_mstar(tmp_path / "chips", masks=tmp_path / "masks")
    for path in (tmp_path / "masks").rglob("*.csv"):
        # Negation modulo 3 swaps labels 1 and 2 and keeps label 0.
        save_file(path, -np.loadtxt(path, delimiter=",") % 3)
    with pytest.raises(UserError, match="label 1 is dark and label 2 bright"):
        load_split(root, masks=tmp_path / "masks")
