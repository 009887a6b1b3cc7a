"""Rendering of a scene and its detections as one image of bounded size."""

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from sarmtl.inference.detection import Detection
from sarmtl.ood.statuses import OK
from sarmtl.report.overlays import draw_overlay

_MAX_OVERVIEW_SIZE = 4096  # Maximum edge length of the overview, in pixels.
_BOX_HALF_SIZE = 30  # In scene pixels.
_OK_COLOUR = (90, 255, 120)
_UNFAMILIAR_COLOUR = (255, 220, 60)


class SceneOverview:
    """A mosaic of a scene's tiles, downscaled by a power of two if the scene is large.

    Attributes:
        downscale_factor: Scene pixels per overview pixel, along each axis.
        pixels: Downscaled magnitudes (H, W).
    """

    def __init__(self, shape: tuple[int, ...]) -> None:
        """Allocate an empty overview.

        Args:
            shape: Height and width of the scene, in pixels.
        """
        exponent = max(math.ceil(math.log2(max(shape) / _MAX_OVERVIEW_SIZE)), 0)
        self.downscale_factor = 2**exponent
        overview_shape = [math.ceil(size / self.downscale_factor) for size in shape]
        self.pixels = np.zeros(overview_shape, np.float32)

    def _get_region(self, top: int, left: int, shape: tuple[int, ...]) -> tuple[slice, slice]:
        """Return the overview slices for a downscaled `shape` at scene position (top, left)."""
        row = top // self.downscale_factor
        column = left // self.downscale_factor
        return slice(row, row + shape[0]), slice(column, column + shape[1])

    def add_tile(self, magnitudes: np.ndarray, top: int, left: int) -> None:
        """Insert the tile `magnitudes` (H, W), which starts at scene position (top, left)."""
        image = Image.fromarray(magnitudes.astype(np.float32))
        tile = np.asarray(image.reduce(self.downscale_factor))
        self.pixels[self._get_region(top, left, tile.shape)] = tile

    def draw_detections(self, detections: Sequence[Detection]) -> Image.Image:
        """Render the scene with the mask, box and label of each detection.

        A box is green if the status is `ok`, and yellow if it is `unfamiliar`.
        """
        factor = self.downscale_factor
        scene_mask = np.zeros(self.pixels.shape, np.uint8)
        for detection in detections:
            if detection.mask is not None:
                top, left = detection.corner
                mask = detection.mask[::factor, ::factor]
                region = scene_mask[self._get_region(top, left, mask.shape)]
                np.maximum(region, mask, out=region)

        image = draw_overlay(self.pixels, scene_mask).convert("RGB")
        canvas = ImageDraw.Draw(image)
        font = ImageFont.load_default(13)
        half_size = max(_BOX_HALF_SIZE / factor, 4)
        for detection in detections:
            if detection.status == OK:
                text = f"{detection.label} {detection.confidence:.2f}"
                colour = _OK_COLOUR
            else:
                text = f"{detection.label}?"
                colour = _UNFAMILIAR_COLOUR
            x = detection.column / factor
            y = detection.row / factor
            box = (x - half_size, y - half_size, x + half_size, y + half_size)
            canvas.rectangle(box, outline=colour)
            # The text is about 16 pixels high. It is drawn below the box if it fits, else above.
            fits_below = y + half_size + 18 < image.height
            text_y = y + half_size + 2 if fits_below else y - half_size - 17
            text_x = max(min(x - half_size, image.width - canvas.textlength(text, font)), 0)
            canvas.text((text_x, text_y), text, colour, font, stroke_width=2, stroke_fill="black")
        return image
