"""Input listing and output images for `sarmtl predict` and `sarmtl detect`."""

import logging
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import Any

from PIL import Image

from sarmtl.data.chip import Chip
from sarmtl.data.dataset import Dataset
from sarmtl.errors import UserError, format_bullets
from sarmtl.inference.inputs import check_depression, merge_data_settings
from sarmtl.io.georeference import Georeference
from sarmtl.io.run_files import FAILURES
from sarmtl.io.storage import strip_common_directory, write_csv
from sarmtl.loading.unlabelled import open_unlabelled_datasets
from sarmtl.models.network import NetworkSpec

log = logging.getLogger(__name__)


def _build_unique_path(chip: Chip) -> Path:
    """Return the absolute path of `chip`, extended by its archive member and its index."""
    member_components = chip.file.parts if chip.file.member else ()
    index_components = () if chip.index is None else (str(chip.index),)
    return Path(os.path.abspath(chip.file.location), *member_components, *index_components)


class InputFiles:
    """The images in a list of files, directories and zip archives, each listed once.

    Attributes:
        data: The network's data settings, updated with the overrides.
        chips: The record of each image, with the data set that reads it.
        errors: One message per unusable file. Callers append their decoding errors.
    """

    def __init__(
        self,
        inputs: Sequence[Path],
        spec: NetworkSpec,
        data_overrides: dict[str, Any] | None,
        *,
        includes_scenes: bool = False,
    ) -> None:
        """List the images without decoding them.

        Args:
            inputs: Files, directories and zip archives.
            spec: Specification of the network that will process the images.
            data_overrides: Data settings for reading `inputs`, such as `bands`.
            includes_scenes: Whether to include MSTAR's clutter scenes.

        Raises:
            UserError: If `inputs` contain no image.
        """
        self.data = merge_data_settings(spec, data_overrides)
        check_depression(spec, self.data.depression)
        self.errors: list[str] = []
        self._skip_counts: Counter[str] = Counter()
        chips_by_path: dict[str, tuple[Dataset, Chip]] = {}
        for path in inputs:
            try:
                data = self.data.model_copy(update={"root": str(path)})
                for dataset in open_unlabelled_datasets(
                    data, spec.polarisations, includes_scenes=includes_scenes
                ):
                    # If listing fails, none of this data set's chips are added.
                    chips_by_path |= {
                        os.path.abspath(chip.path): (dataset, chip) for chip in dataset.chips()
                    }
                    self.errors += dataset.folder.errors + dataset.refused
                    self._skip_counts.update(reason for _, reason in dataset.passed_over)
            except UserError as error:
                self.errors.append(str(error))
        if not chips_by_path:
            skip_messages = [
                f"{count:,} skipped as {reason}" for reason, count in self._skip_counts.items()
            ]
            raise UserError(
                f"No chips were found in {', '.join(map(str, inputs))}."
                f"{format_bullets(self.errors + skip_messages)}"
            )
        self.chips = list(chips_by_path.values())

    def create_output_names(self) -> dict[str, PurePath]:
        """Return a unique relative name for the output images of each chip, by chip path."""
        names = strip_common_directory([_build_unique_path(chip) for _, chip in self.chips])
        return {chip.path: name for (_, chip), name in zip(self.chips, names, strict=True)}

    def report_skipped_and_failed_files(self, output_directory: Path) -> None:
        """Log the number of skipped files, and write any errors to `output_directory`.

        Raises:
            UserError: If any file could not be read.
        """
        for reason, count in self._skip_counts.items():
            log.info("%s skipped as %s.", f"{count:,}", reason)
        if self.errors:
            failures_path = output_directory / FAILURES
            write_csv(failures_path, ["failure"], ([message] for message in self.errors))
            raise UserError(
                f"These files could not be read. {failures_path} lists them all:"
                + format_bullets(self.errors)
            )


def save_output_image(
    output_directory: Path,
    image_type: str,
    name: PurePath | str,
    image: Image.Image,
    georeference: Georeference | None = None,
    suffix: str = ".png",
) -> str:
    """Write a mask or an overlay, and return its path relative to `output_directory`.

    Args:
        output_directory: Root directory of the outputs.
        image_type: `mask` or `overlay`. It determines the subdirectory and part of the file name.
        name: Relative name of the input, from `InputFiles.create_output_names`.
        image: Image to write.
        georeference: Georeference to store with a mask, if any.
        suffix: File extension, which selects the format.
    """
    relative_path = Path(f"{image_type}s", f"{name}.{image_type}{suffix}")
    path = output_directory / relative_path
    path.parent.mkdir(parents=True, exist_ok=True)
    if georeference:
        georeference.save_mask(path, image)
    else:
        image.save(path, compress_level=1)
    return relative_path.as_posix()
