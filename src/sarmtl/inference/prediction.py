"""Convert batched network outputs into one `Prediction` per chip."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from sarmtl.data.cropping import compute_crop_slices, resize_planes
from sarmtl.inference.adjustment.corrections import UNADJUSTED, Adjustment, Adjustments
from sarmtl.inference.image_batches import ImageBatch, StackBatch
from sarmtl.inference.inputs import InputImage
from sarmtl.inference.runner import Arrays
from sarmtl.ood.statuses import FAMILIARITY, NO_TARGET, STATUS, STATUSES, UNCHECKED
from sarmtl.task_names import RECOGNITION, SEGMENTATION
from sarmtl.tasks.tta import is_spatial_shape


@dataclass(frozen=True)
class Prediction:
    """The prediction of a model for one chip.

    Attributes:
        path: Path of the source file, or None for an array.
        label: Name of the most probable class, or an empty string if the status is `no_target`.
        confidence: Calibrated probability of the most probable class.
        probabilities: Calibrated probability of each class, by name.
        image: The decoded chip, of shape (H, W), or (C, H, W) if it has several channels. It
            may share memory with a stack that was passed as the input.
        mask: Segmentation mask of shape (H, W), with background outside the crop. None if no mask
            was predicted.
        values: Predictions of the other tasks by task name, such as `azimuth` in degrees. A value
            is None if an adjustment makes it undefined.
        status: `ok`, `unfamiliar` or `no_target`. A format-1 model returns `unchecked`.
        familiarity: Cosine similarity to the nearest training embedding, at most 1.
        adjusted: Description of the adjustments applied to the image, or an empty string.
        is_scene: Whether the image is a scene and should be passed to `detect`. A scene with
            several targets has the status `unfamiliar`.
    """

    path: str | None
    label: str
    confidence: float
    probabilities: dict[str, float]
    image: np.ndarray
    mask: np.ndarray | None
    values: dict[str, Any]
    status: str = UNCHECKED
    familiarity: float | None = None
    adjusted: str = ""
    is_scene: bool = False


def _pad_masks(crop_masks: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return `crop_masks` (..., S, S) centred in backgrounds of the height and width in `shape`."""
    masks = np.zeros((*crop_masks.shape[:-2], *shape[-2:]), np.uint8)
    (rows, columns), (crop_rows, crop_columns) = compute_crop_slices(shape, crop_masks.shape[-1])
    masks[..., rows, columns] = crop_masks[..., crop_rows, crop_columns]
    return masks


def _restore_mask(crop_mask: np.ndarray, image: InputImage, adjustment: Adjustment) -> np.ndarray:
    """Map the mask of a crop back to the coordinates of the input image."""
    if adjustment.is_geometric:
        mask = adjustment.restore_mask(crop_mask, image.pixels.shape)
    else:
        mask = _pad_masks(crop_mask, image.pixels.shape)
    decoded_shape = image.decoded.pixels.shape[1:]
    if mask.shape != decoded_shape:
        mask = resize_planes(mask[None], decoded_shape, smooth=False)[0].astype(np.uint8)
    if image.decoded.valid is not None:
        mask = np.where(image.decoded.valid, mask, 0)
    return mask.T if image.transposed else mask


def _list_masks(
    crop_masks: np.ndarray, batch: ImageBatch, adjustments: Adjustments
) -> list[np.ndarray]:
    """Return the mask of each chip, in the coordinates of its input image."""
    remaining_rows: Iterable[int] = range(len(batch))
    masks = list(crop_masks)
    if isinstance(batch, StackBatch):
        stacked_masks = _pad_masks(crop_masks, batch.pixels[0].shape)
        masks = list(stacked_masks.mT if batch.transposed else stacked_masks)
        remaining_rows = adjustments
    for row in remaining_rows:
        adjustment = adjustments.get(row, UNADJUSTED)
        masks[row] = _restore_mask(crop_masks[row], batch.get_image(row), adjustment)
    return masks


def _list_input_images(batch: ImageBatch) -> list[np.ndarray]:
    """Return each decoded chip in the orientation of its input, without a single band's axis."""
    if isinstance(batch, StackBatch):
        return list(batch.stack[:, 0])
    images = map(batch.get_image, range(len(batch)))
    arrays = [
        image.decoded.pixels.mT if image.transposed else image.decoded.pixels for image in images
    ]
    return [pixels[0] if len(pixels) == 1 else pixels for pixels in arrays]


def _list_values(values: np.ndarray, batch: ImageBatch) -> list[Any]:
    """Return each chip's output for a task: None if it is all NaN, a scalar, or an array."""
    flat_values = values.reshape(len(values), -1)
    chip_values = flat_values[:, 0].tolist() if flat_values.shape[1] == 1 else list(values)
    if is_spatial_shape(values.shape[1:]):
        chip_values = [
            value.mT if batch.get_image(row).transposed else value
            for row, value in enumerate(values)
        ]
    for row in np.flatnonzero(np.isnan(flat_values).all(1)):
        chip_values[row] = None
    return chip_values


def _list_mappings(keys: Iterable[str], rows: Iterable[Iterable[Any]]) -> Iterator[dict[str, Any]]:
    return map(dict, map(partial(zip, list(keys)), rows))


def build_predictions(
    classes: Sequence[str],
    batch: ImageBatch,
    outputs: Arrays,
    adjustments: Adjustments,
    is_scene: np.ndarray,
) -> list[Prediction]:
    """Return one prediction for each chip of `batch`. Each field is computed for all at once.

    Args:
        classes: Class names, in the order of the probabilities.
        batch: The decoded chips.
        outputs: Outputs of `Runner.run` for their crops. Modified in place.
        adjustments: The adjustments applied to the chips.
        is_scene: Whether each image is a scene.
    """
    chip_count = len(batch)
    probabilities = outputs.pop(RECOGNITION)
    statuses = np.full(chip_count, UNCHECKED, object)
    familiarities = [None] * chip_count
    if STATUS in outputs:
        statuses = np.array(STATUSES, object)[outputs.pop(STATUS)]
        familiarities = outputs.pop(FAMILIARITY).tolist()
    is_empty = statuses == NO_TARGET
    masks: Sequence[np.ndarray | None] = [None] * chip_count
    if (crop_masks := outputs.pop(SEGMENTATION, None)) is not None:
        crop_masks[is_empty] = 0
        masks = _list_masks(crop_masks, batch, adjustments)
    value_columns = [_list_values(values, batch) for values in outputs.values()]
    value_rows = zip(*value_columns, strict=True) if value_columns else [()] * chip_count
    adjustment_texts = [""] * chip_count
    for row, steps in batch.describe_steps(adjustments).items():
        adjustment_texts[row] = "; ".join(steps)
    columns = (  # In the order of the fields of `Prediction`.
        batch.paths,
        np.where(is_empty, "", np.array(classes, object)[probabilities.argmax(1)]).tolist(),
        probabilities.max(1).tolist(),
        _list_mappings(classes, probabilities.tolist()),
        _list_input_images(batch),
        masks,
        _list_mappings(outputs, value_rows),
        statuses.tolist(),
        familiarities,
        adjustment_texts,
        is_scene.tolist(),
    )
    return list(map(Prediction, *columns))
