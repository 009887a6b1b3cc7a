"""Test sets whose chips receive the same input adjustments as in prediction."""

from dataclasses import replace

import numpy as np

from sarmtl.data.cropping import resize_planes
from sarmtl.data.split import Split
from sarmtl.inference.adjustment.corrections import UNADJUSTED, Adjustment, Adjustments
from sarmtl.inference.adjustment.estimation import AdjustmentEstimator
from sarmtl.inference.adjustment.outputs import AdjustmentSummary, postprocess_outputs
from sarmtl.inference.image_batches import read_batches
from sarmtl.inference.inputs import InputImage, read_mask
from sarmtl.inference.runner import Arrays, Runner
from sarmtl.io.masks import UNLABELLED
from sarmtl.notes import Note, NoteKind, create_note
from sarmtl.ood.statuses import STATUS
from sarmtl.settings import PixelSettings
from sarmtl.task_names import RECOGNITION, SEGMENTATION
from sarmtl.tasks.base import IGNORE
from sarmtl.transforms.depression import get_depressions


class AdjustedTestSet:
    """A split whose test and unknown chips are adjusted, together with their ground-truth masks.

    Attributes:
        split: The adjusted split.
        adjustments: The adjustments, by index in the test chips followed by the unknown chips.
        notes: Notes that summarise the adjustments. They are set by `revise_predictions`.
    """

    def __init__(
        self,
        model: Runner,
        split: Split,
        pixel_settings: PixelSettings,
        estimator: AdjustmentEstimator,
    ) -> None:
        """Estimate and apply the adjustment of each test and unknown chip.

        Args:
            model: Model to evaluate.
            split: Data split whose window size equals the model's crop size.
            pixel_settings: Settings, such as the bands, with which the chips were read.
            estimator: Estimator of each chip's adjustment.
        """
        assert split.dataset
        self._model = model
        self._estimator = estimator
        self.split = split
        self._rows = np.concatenate([split.test, split.unknown])
        self.notes: list[Note] = []
        self.adjustments: Adjustments = {}
        self._steps_by_index: dict[int, list[str]] = {}

        sources = [(split.dataset, chip) for chip in split.records(self._rows)]
        batches = read_batches(
            sources, model.spec, pixel_settings, conversions=estimator.conversions
        )
        start = 0
        for batch in batches:
            adjustments = estimator.estimate_adjustments(batch)
            self.adjustments |= {start + row: value for row, value in adjustments.items()}
            for row, steps in batch.describe_steps(adjustments).items():
                self._steps_by_index[start + row] = steps
                adjustment = adjustments.get(row, UNADJUSTED)
                self._replace_chip(self._rows[start + row], batch.get_image(row), adjustment)
            start += len(batch)

    def _replace_chip(self, row: int, image: InputImage, adjustment: Adjustment) -> None:
        """Replace the image and mask at `row` of `split` with their adjusted crops."""
        split = self.split
        chips = replace(split.chips, images=split.chips.images.astype(np.float32, copy=False))
        chips.images[row] = self._estimator.extract_crop(image, adjustment)
        chips.cropped_pixel_counts[row] = 0
        if chips.masks is not None and chips.mask_digests[row]:
            assert split.dataset
            mask = read_mask(split.dataset, chips.chips[row], image)[None]
            mask = resize_planes(mask, image.pixels.shape[1:], smooth=False)
            chips.masks[row] = adjustment.extract_crop(
                mask, split.crop, interpolate=False, fill=UNLABELLED
            )[0]
        # With a modified chip, the test set is no longer the published one.
        self.split = replace(split, chips=chips).replace_selection(complete=False)

    def describe_adjustments(self) -> list[str]:
        """Return a description of each chip's adjustment, which is "" for an unmodified one."""
        return ["; ".join(self._steps_by_index.get(index, ())) for index in range(len(self._rows))]

    def revise_predictions(self, predictions: Arrays, targets: Arrays) -> None:
        """Update the model's outputs for the adjustments, and set `notes`.

        Args:
            predictions: Outputs for the test and unknown chips. They are modified in place.
            targets: Targets of the test chips. If an adjustment makes a prediction undefined
                (NaN), its target is marked as missing in place, so that it is not scored.

        Raises:
            UserError: If the estimated scale of the images is unreliable.
        """
        crops = self.split.crops(self._rows)
        depressions = get_depressions(self.split.records(self._rows))
        postprocess_outputs(self._model, predictions, crops, depressions, self.adjustments)
        summary = AdjustmentSummary(self._estimator.stated)
        summary.add_batch(self.adjustments, self._steps_by_index, predictions.get(STATUS))
        summary.check_scales()
        self.notes = [create_note(NoteKind.ADJUSTMENT, text) for text in summary.build_notes()]
        for name in targets.keys() - {RECOGNITION, SEGMENTATION}:
            values = predictions[name][: len(self.split.test)]
            is_output_undefined = np.isnan(values).reshape(len(values), -1).all(1)
            missing_value = np.nan if targets[name].dtype.kind == "f" else IGNORE
            targets[name][is_output_undefined] = missing_value
