"""Convert between pixels and map coordinates. rasterio is imported only when they are used."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

PixelSpacing = tuple[float, float]
"""The metres between adjacent rows, and between adjacent columns."""

_GEOGRAPHIC_CRS = "OGC:CRS84"
_GEOCENTRIC_CRS = "EPSG:4978"


@dataclass(frozen=True)
class Georeference:
    """The position of a raster on the Earth.

    Positions are (row, column), with (0, 0) at the outer corner of the first pixel.

    Attributes:
        crs: The rasterio coordinate reference system of `transform`.
        transform: An affine transform, or a list of ground control points.
        is_precise: True if `transform` is precise enough to measure the pixel spacing.
        origin: This window's (row, column) offset in the full raster that `transform` describes.
    """

    crs: Any
    transform: Any
    is_precise: bool = True
    origin: tuple[int, int] = (0, 0)

    def shift_origin(self, row: int, column: int) -> Self:
        """Return the georeference of the window that starts at `row` and `column`."""
        return replace(self, origin=(self.origin[0] + row, self.origin[1] + column))

    def _convert_to_map(self, positions: ArrayLike) -> np.ndarray:
        """Convert `positions` (N, 2) to x and y (2, N) in `crs`."""
        from rasterio.transform import GCPTransformer

        rows, columns = np.add(positions, self.origin, dtype=float).T
        if not isinstance(self.transform, list):
            a, b, c, d, e, f = tuple(self.transform)[:6]
            return np.array([a * columns + b * rows + c, d * columns + e * rows + f])
        with GCPTransformer(self.transform, tps=True) as transformer:
            return np.array(transformer.xy(rows, columns, offset="ul"))

    def convert_to_longitude_latitude(self, positions: ArrayLike) -> np.ndarray:
        """Convert `positions` (N, 2) to WGS 84 longitudes and latitudes (N, 2), in degrees."""
        from rasterio.warp import transform

        x_coordinates, y_coordinates = self._convert_to_map(positions)
        longitudes, latitudes = transform(self.crs, _GEOGRAPHIC_CRS, x_coordinates, y_coordinates)
        return np.column_stack([(np.add(longitudes, 180) % 360) - 180, latitudes])

    def measure_pixel_spacing(self, shape: tuple[int, ...]) -> PixelSpacing:
        """Return the ground distances between pixels at the centre of a raster of `shape`."""
        from rasterio.warp import transform

        positions = np.divide(shape, 2) + np.array([(0, 0), (1, 0), (0, 1)])
        longitudes, latitudes = self.convert_to_longitude_latitude(positions).T
        points = np.array(
            transform(_GEOGRAPHIC_CRS, _GEOCENTRIC_CRS, longitudes, latitudes, [0] * 3)
        )
        row_spacing, column_spacing = np.linalg.norm(points[:, 1:] - points[:, :1], axis=0)
        return float(row_spacing), float(column_spacing)

    def save_mask(self, path: Path, mask: Image.Image) -> None:
        """Write a palette image that starts at this origin, with label 0 transparent.

        Args:
            path: A `.tif` file, or a `.png` file, whose georeference goes into `.png.aux.xml`.
            mask: A palette image whose indices are the labels.
        """
        import rasterio

        corners = [(0, 0), (mask.height, 0), (0, mask.width)]
        origin, bottom_left, top_right = self._convert_to_map(corners).T
        matrix = np.column_stack(
            [(top_right - origin) / mask.width, (bottom_left - origin) / mask.height, origin]
        )
        colours = np.reshape(mask.getpalette() or [], (-1, 3)).tolist()
        with rasterio.open(
            path,
            "w",
            height=mask.height,
            width=mask.width,
            count=1,
            dtype="uint8",
            crs=self.crs,
            transform=rasterio.Affine(*matrix.ravel()),
            nodata=0,
        ) as dataset:
            dataset.write_colormap(1, dict(enumerate(map(tuple, colours))))
            dataset.write(np.asarray(mask), 1)
