"""Sentinel-1 products in the SAFE layout, zipped or extracted, as scenes for detection."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import override

from sarmtl.data.chip import Chip
from sarmtl.data.dataset import Dataset, Folder
from sarmtl.errors import UserError
from sarmtl.io.files import File
from sarmtl.io.formats import open_raster
from sarmtl.io.raster import BandStack, Raster, RasterData, intersect_masks, match_nodata

MANIFEST = "manifest.safe"
# The sequence number at the end differs between the polarisations of one swath.
_MEASUREMENT_NAME_PATTERN = re.compile(
    r"(s1[a-d]-\w+-(?:grd|slc))-([hv]{2})\b.*\.tiff?", re.IGNORECASE
)
_WAVE_MODE_MARKER = "-wv"  # Wave mode products have many separate images per swath.


def _get_product_directory(file: File) -> Path | None:
    """Return the product directory of a measurement file, or None for any other file."""
    if not _MEASUREMENT_NAME_PATTERN.fullmatch(file.name):
        return None
    directory = Path(file.path).absolute().parent
    return directory.parent if directory.name == "measurement" else None


class _SwathRaster(BandStack):
    """The polarisations of one swath. The value 0 marks invalid border pixels."""

    @override
    def read_window(self, rows: slice, columns: slice) -> RasterData:
        data = super().read_window(rows, columns)
        return data._replace(valid=intersect_masks(data.valid, ~match_nodata(data.bands, 0)))


class Sentinel1(Dataset):
    """Sentinel-1 products, with one scene per swath and one band per polarisation.

    The samples are uncalibrated amplitudes or complex numbers, and bursts are not merged.
    """

    title = "Sentinel-1 products"

    def __init__(self, folder: Folder, polarisations: list[str] | None = None) -> None:
        """Initialise the dataset.

        Args:
            folder: Files to search for products.
            polarisations: Polarisations to read as bands. By default, all of a product's
                polarisations in alphabetical order.
        """
        super().__init__(folder)
        self.polarisations = polarisations
        if polarisations:
            self.polarisations = [name.upper() for name in polarisations]
        self._has_selected_bands = bool(polarisations)

    @classmethod
    def select_files(cls, folder: Folder) -> list[File]:
        """Return every file of each product, so that previews are not treated as scenes."""
        products = set(filter(None, map(_get_product_directory, folder.files)))
        if not products:
            return []
        return [
            file
            for file in folder.files
            if products.intersection(Path(file.path).absolute().parents)
        ]

    @override
    def chips(self) -> Iterable[Chip]:
        files_by_swath: dict[tuple[Path, str], dict[str, File]] = defaultdict(dict)
        for file in self.folder.files:
            product = _get_product_directory(file)
            match = _MEASUREMENT_NAME_PATTERN.fullmatch(file.name)
            if product and match:
                prefix, polarisation = match.groups()
                swath = file.name if _WAVE_MODE_MARKER in prefix else prefix
                files_by_swath[product, swath][polarisation.upper()] = file
        if files_by_swath and self.labelled:
            raise UserError(f"{self.root} contains unlabelled scenes. Use `sarmtl detect`.")
        for (product, _), files in files_by_swath.items():
            polarisations = self.polarisations or sorted(files)
            if missing := [name for name in polarisations if name not in files]:
                self.refused.append(
                    f"{product}: has no {', '.join(missing)}; choose from its polarisations with "
                    f"data.polarisations=[{','.join(sorted(files))}]"
                )
                continue
            first_file, *companions = (files[name] for name in polarisations)
            yield Chip(first_file, metadata={"polarisations": polarisations}, companions=companions)

    @override
    def read(self, chip: Chip) -> Raster:
        swath = _SwathRaster([open_raster(file) for file in (chip.file, *chip.companions)])
        descriptions = tuple(f"{name} amplitude" for name in chip.metadata["polarisations"])
        swath.metadata = replace(swath.metadata, band_descriptions=descriptions)
        return swath
