"""Read segmentation masks from CSV, LabelMe, image and array files."""

import base64
import json
import math
import re
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, UnidentifiedImageError
from pydantic import BaseModel, FiniteFloat, ValidationError

from sarmtl.errors import UserError, format_validation_error
from sarmtl.io.files import File, walk_files
from sarmtl.io.formats import open_raster
from sarmtl.io.images import open_small_image

BACKGROUND, TARGET, SHADOW = 0, 1, 2
UNLABELLED = 255  # Losses and metrics ignore these pixels.
MASK_SUFFIXES = {".csv", ".json", ".png", ".bmp", ".tif", ".tiff", ".npy", ".jpg", ".jpeg"}
MASK_NAME_PATTERN = re.compile(r"[\W_](?:mask|overlay|label|seg|gt)s?(?=\.\w+$)", re.IGNORECASE)

_LABELS_BY_VOC_COLOUR = {
    (0, 0, 0): BACKGROUND,
    (128, 0, 0): TARGET,
    (0, 128, 0): SHADOW,
    (224, 224, 192): UNLABELLED,
}
_LABELS_BY_LABELME_PATTERN = {
    r"^_*(ignored?|void|unlabell?ed)_*$|^255$": UNLABELLED,
    r"shadow|^2$": SHADOW,
    r"background|clutter|^(bg|0)$": BACKGROUND,
}


def _parse_csv_mask(data: bytes, shape: tuple[int, ...]) -> np.ndarray:
    rows, columns = shape
    row_separators = b"," * (columns - 1) + b"\n"
    if len(data) == 2 * rows * columns and data[1::2] == row_separators * rows:
        # SARBake has one digit per cell. Slicing the bytes is 20 times faster than parsing them.
        return np.frombuffer(data[::2], np.uint8).reshape(shape) - ord("0")
    text = data.decode("utf-8-sig").translate(str.maketrans(',;"', "   "))
    if not text.strip():
        raise ValueError("is empty")
    return np.loadtxt(text.splitlines(), ndmin=2)


class _LabelMeShape(BaseModel):
    label: str
    points: list[tuple[FiniteFloat, FiniteFloat]]
    shape_type: str | None = None
    mask: str | None = None


class _LabelMeFile(BaseModel):
    shapes: list[_LabelMeShape]
    imageHeight: int | None = None  # noqa: N815  LabelMe defines this key.
    imageWidth: int | None = None  # noqa: N815  LabelMe defines this key.


def _parse_labelme_label(label: str) -> int:
    """Return the mask value of a LabelMe label. A name that matches no pattern is a target."""
    name = label.strip().lower()
    value = TARGET
    for pattern, pattern_value in _LABELS_BY_LABELME_PATTERN.items():
        if re.search(pattern, name):
            value = pattern_value
            break
    if name.isdigit() and int(name) != value:
        raise ValueError(
            f"has the label {label}; a numeric label must be 0, 1 (target), 2 (shadow) or 255"
        )
    return value


def _draw_labelme_shape(canvas: ImageDraw.ImageDraw, shape: _LabelMeShape) -> None:
    points = shape.points
    shape_type = shape.shape_type or "polygon"
    value = _parse_labelme_label(shape.label)
    if shape_type == "rectangle" and len(points) == 2:
        (left, top), (right, bottom) = points
        canvas.polygon([(left, top), (right, top), (right, bottom), (left, bottom)], fill=value)
    elif shape_type in ("polygon", "rectangle", "oriented_rectangle"):
        canvas.polygon(points, fill=value)
    elif shape_type == "circle":
        canvas.circle(points[0], math.dist(*points), fill=value)
    elif shape_type == "mask" and shape.mask:
        region = Image.fromarray(np.asarray(open_small_image(base64.b64decode(shape.mask))) > 0)
        canvas.bitmap((int(points[0][0]), int(points[0][1])), region, fill=value)
    else:
        raise ValueError(f"has a LabelMe {shape_type}, which encloses no area")


def _rasterise_labelme_mask(data: bytes, shape: tuple[int, ...]) -> np.ndarray:
    content = _LabelMeFile.model_validate(json.loads(data))
    size = (content.imageHeight or shape[0], content.imageWidth or shape[1])
    if size != shape:
        raise ValueError(
            f"was drawn on {size[0]}×{size[1]} pixels, but its chip has {shape[0]}×{shape[1]}"
        )
    image = Image.new("L", (shape[1], shape[0]))
    for annotation in content.shapes:
        _draw_labelme_shape(ImageDraw.Draw(image), annotation)
    return np.asarray(image)


def _has_valid_labels(values: np.ndarray) -> bool:
    if values.dtype == np.uint8 and values.max() <= SHADOW:  # This is faster than `np.isin`.
        return True
    return bool(np.isin(values, (BACKGROUND, TARGET, SHADOW, UNLABELLED)).all())


def _convert_binary_mask(values: np.ndarray) -> np.ndarray:
    """Map 255 to the target if `values` has only 0 and 255. Otherwise 255 means unlabelled."""
    is_white = values == UNLABELLED
    is_binary = is_white.any() and (is_white | (values == 0)).all()
    return is_white if is_binary else values


def _decode_colour_mask(image: Image.Image) -> np.ndarray:
    """Return the labels of an RGB or palette image, from grey levels, indices or VOC colours."""
    colours = np.asarray(image.convert("RGB"))
    is_grey = (colours == colours[..., :1]).all()
    if is_grey and _has_valid_labels(colours[..., 0]):
        return _convert_binary_mask(colours[..., 0])
    if image.mode == "P":  # The palette indices are the labels, whatever their colours.
        return np.asarray(image)
    colour_matches = [(colours == colour).all(2) for colour in _LABELS_BY_VOC_COLOUR]
    if not np.any(colour_matches, 0).all():
        raise ValueError(
            "is in colour or has unknown values; save the labels 0, 1 and 2 as greyscale"
        )
    return np.select(colour_matches, list(_LABELS_BY_VOC_COLOUR.values()))


def _decode_image_mask(file: File, data: bytes) -> np.ndarray:
    is_jpeg = data.startswith(b"\xff\xd8")
    if is_jpeg:
        grey = open_raster(file).read_chip().bands[0]
        # A binary mask has almost no mid-grey pixels, and is either all black or contains white.
        mid_grey_fraction = ((grey > 64) & (grey < 192)).mean()
        if mid_grey_fraction > 0.002 or 0 < grey.max() < 192:
            raise ValueError("is a JPEG, which preserves only black-and-white masks; use PNG")
        return np.asarray(grey > 127)
    with suppress(UnidentifiedImageError):  # Pillow cannot open arrays or high-bit-depth TIFFs.
        image = open_small_image(data)
        if image.mode.startswith(("P", "R")):  # The palette and RGB modes.
            return _decode_colour_mask(image)
    bands = open_raster(file).read_chip().bands
    return _convert_binary_mask(bands[0] if len(bands) == 1 else bands)


def _check_shape(mask_shape: tuple[int, ...], chip_shape: tuple[int, ...]) -> None:
    if mask_shape == chip_shape:
        return
    mask_size = "×".join(map(str, mask_shape))
    chip_size = "×".join(map(str, chip_shape))
    message = f"has {mask_size} pixels, but its chip has {chip_size}, so they are not aligned"
    if mask_shape == chip_shape[::-1]:
        message += "; the chip is transposed"
    raise ValueError(message)


def _check_background(labels: np.ndarray) -> None:
    """Raise ValueError if the border is mostly target or shadow, which implies wrong labels."""
    border = np.concatenate([labels[0], labels[-1], labels[:, 0], labels[:, -1]])
    for label in (TARGET, SHADOW):
        if (border == label).mean() > 0.75 and (labels == BACKGROUND).any():
            raise ValueError(
                f"has label {label} along its border and 0 inside, so it is inverted or its "
                "palette is in another order; 0 (black) is background, 1 target and 2 shadow"
            )


def read_mask(file: File, shape: tuple[int, ...]) -> np.ndarray:
    """Read and validate the mask of one chip.

    Args:
        file: A CSV, LabelMe JSON, image or array file.
        shape: The chip's (H, W).

    Returns:
        The uint8 labels (H, W): 0 is background, 1 target, 2 shadow and 255 unlabelled.

    Raises:
        UserError: If the file cannot be decoded, or its shape or labels are invalid.
    """
    data = file.read()
    try:
        if file.suffix == ".csv":
            values = _convert_binary_mask(_parse_csv_mask(data, shape))
        elif file.suffix == ".json":
            values = _rasterise_labelme_mask(data, shape)
        else:
            values = _decode_image_mask(file, data)
        _check_shape(values.shape, shape)
        if not _has_valid_labels(values):
            value_list = ", ".join(f"{value:g}" for value in np.unique(values)[:8])
            raise ValueError(
                f"has the values {value_list}; a mask must contain 0, 1 and 2, or 0 and 255"
            )
        _check_background(values)
    except ValidationError as error:
        raise UserError(
            f"{file.path}: not a valid LabelMe file:{format_validation_error(error)}"
        ) from error
    except Exception as error:  # Decoders raise many exception types on damaged input.
        reason = str(error).partition("; use `usecols`")[0]  # Users cannot apply NumPy's advice.
        raise UserError(f"{file.path}: {reason}") from error
    return values.astype(np.uint8)


def explain_missing_masks(directory: Path) -> str:
    """Return the most likely reason why no file in `directory` pairs with a chip."""
    for file in islice(walk_files(directory), 100):
        if file.suffix == ".json" and b'"annotations"' in file.read():
            return (
                f"{file.name} is in COCO's format, which is not supported: export a PNG or LabelMe "
                "file for each chip."
            )
        if file.suffix in (".xml", ".txt") and "readme" not in file.name.lower():
            return f"Files such as {file.name} are not supported: use a PNG for each chip."
    return "A mask must be named like its chip; check the directory."
