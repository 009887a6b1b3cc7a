"""The base class of datasets, and the file listing that they read from."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from sarmtl.data.chip import Chip, Selection
from sarmtl.data.conversion import ChipImage, decode_chip
from sarmtl.data.mask_pairing import list_mask_files, pair_by_name
from sarmtl.data.scenes import Scene
from sarmtl.errors import UserError, convert_to_user_error
from sarmtl.io.files import File, walk_files
from sarmtl.io.formats import open_raster
from sarmtl.io.georeference import PixelSpacing
from sarmtl.io.masks import read_mask
from sarmtl.io.raster import Raster, convert_to_raster
from sarmtl.settings import PixelSettings

SkippedFiles = list[tuple[File, str]]  # (file, reason)

_MAX_SAMPLED_FILES = 300
_MAX_WORKER_FILE_BYTES = 2**20  # It bounds the memory of the chips that workers decode ahead.


class Folder:
    """A cached listing of the files under a root path, shared by the datasets that inspect it."""

    def __init__(self, root: Path, without: Sequence[Path] = ()) -> None:
        """Store the paths. The files are listed on first access.

        Args:
            root: A directory, a zip archive or a single file.
            without: Subdirectories to exclude, such as the mask directory.
        """
        self.root = root
        self.without = without
        self.errors: list[str] = []  # One message per archive that cannot be opened.

    @cached_property
    def files(self) -> list[File]:
        """The files in name order, including zip members, without junk files or sarmtl's output."""
        return list(walk_files(self.root, self.without, self.errors.append))

    def restrict(self, files: Iterable[File]) -> "Folder":
        """Return a copy that lists only `files`."""
        subset = Folder(self.root, self.without)
        subset.files = list(files)
        return subset

    def sample_files(self, predicate: Callable[[File], bool]) -> list[File]:
        """Return evenly spaced files that satisfy `predicate`, for dataset detection."""
        files = list(filter(predicate, self.files))
        return files[:: len(files) // _MAX_SAMPLED_FILES + 1]


class Dataset(ABC):
    """A source of chip records that reads pixels on demand. Subclasses must implement `chips`.

    Attributes:
        root: The path given as `data.root`.
        notes: Append caveats here to report them with the results.
        passed_over: Append (file, reason) for each file that is skipped because it is not a
            chip. `sarmtl scan` lists these files.
        refused: Append an error message for each file that should be a chip but is unusable.
    """

    title = ""
    """The dataset's name in messages. Defaults to its registered name."""
    cached = False
    """True if decoded chips may be cached until their files or sarmtl's code change."""
    simulated = False
    """True if all chips are simulated. Every score is then marked as simulated."""

    transposed = False
    """True if range is horizontal, with shadows to the left. Chips are then transposed."""
    polarisations: list[str] | None = None
    """The band names, if known. A model stores them, and requests the same bands later."""
    pixel_spacing: PixelSpacing | None = None
    """The row and column spacing of the original chips in metres, if all chips share it."""
    labelled = True
    """False during prediction, when the dataset need not require labels."""

    # True to parse directory layouts as the releases with checkpoint format 2 did, in order to
    # resume their runs.
    is_format_2 = False
    # True to decode colour images as separate bands. `open_chip` sets it before calling `read`.
    _keep_colour = False
    # True if `read` has already selected the bands.
    _has_selected_bands = False

    def __init__(self, folder: Folder) -> None:
        """Initialise the dataset without reading any file.

        Args:
            folder: The files under `data.root`. Further arguments come from `data.options`.
        """
        self.folder = folder
        self.root = folder.root
        self.notes: list[str] = []
        self.passed_over: SkippedFiles = []
        self.refused: list[str] = []

    @classmethod
    def recognises(cls, folder: Folder) -> bool:
        """Return whether `data.dataset=auto` should select this dataset for `folder`."""
        return False

    @classmethod
    def select_files(cls, folder: Folder) -> list[File]:
        """Return the files in `folder` that belong to this dataset, for prediction.

        The default returns all files if `recognises` is true, and none otherwise.
        """
        return folder.files if cls.recognises(folder) else []

    @abstractmethod
    def chips(self) -> Iterable[Chip]:
        """Yield one record per chip, in a deterministic order and without reading pixels."""

    def read(self, chip: Chip) -> np.ndarray | Raster:
        """Return a chip's linear magnitudes or complex values, of shape (H, W) or (bands, H, W).

        The default decodes `chip.file` as an image. Any exception is reported as an error that
        names the chip.
        """
        return open_raster(chip.file, keep_colour=self._keep_colour)

    def read_mask(self, chip: Chip, shape: tuple[int, ...]) -> np.ndarray | None:
        """Return a chip's ground-truth mask of `shape`, or None if it has none.

        The values are 0 for background, 1 for target, 2 for shadow and 255 for unlabelled. The
        default reads the file `chip.mask`.
        """
        return None if chip.mask is None else read_mask(chip.mask, shape)

    def find_masks(self, chips: Sequence[Chip], folder: Path) -> list[File | None]:
        """Return each chip's mask file in `folder`, the `data.masks` directory, or None.

        The default pairs chips and masks by file name.
        """
        return pair_by_name(chips, list_mask_files(folder, self.records), self.records)

    def remarks(self, selection: Selection) -> list[str]:
        """Return caveats about the chips that a protocol selected, to report with the results."""
        return []

    def is_simulated(self, chip: Chip) -> bool:
        """Return whether `chip` is simulated. Override this if measured chips are present too."""
        return self.simulated

    def copies(self) -> Iterable[list[Chip]]:
        """Yield, for each chip, the records of all its known copies, with the preferred first."""
        return ([chip] for chip in self.records)

    @cached_property
    def records(self) -> list[Chip]:
        """The cached list of the records that `chips` yields."""
        if chips := list(self.chips()):
            return chips
        message = (
            f"{self.root} contains no chips. Specify a directory, zip archive or CSV table of "
            "images."
        )
        if reasons := sorted({reason for _, reason in self.passed_over}):
            message += f" Each file there is {' or '.join(reasons)}."
        errors = self.folder.errors + self.refused
        raise UserError("\n".join([message, *errors[:3]]))

    def resolve_pixel_settings(self, settings: PixelSettings) -> PixelSettings:
        """Return `settings`, with `bands` defaulting to `all` if `read` selects the bands."""
        if self._has_selected_bands and settings.bands is None:
            return settings.model_copy(update={"bands": "all"})
        return settings

    def open_chip(self, chip: Chip, settings: PixelSettings) -> Raster:
        """Return the result of `read` as a raster, in colour if `settings.bands` is a list."""
        self._keep_colour = isinstance(settings.bands, list)
        return convert_to_raster(self.read(chip))

    def read_image(
        self, chip: Chip, settings: PixelSettings, *, is_lenient: bool = False
    ) -> ChipImage:
        """Decode `chip` with `decode_chip`, or raise a UserError that names it."""
        with convert_to_user_error(chip.path):
            raster = self.open_chip(chip, settings)
            image = decode_chip(
                raster, self.resolve_pixel_settings(settings), is_lenient=is_lenient
            )
        return image.transpose() if self.transposed else image

    def open_scene(
        self,
        chip: Chip,
        settings: PixelSettings,
        reference_spread: float,
        depression: float = math.nan,
    ) -> Scene:
        """Open a record as a `Scene`, in the orientation of its file."""
        with convert_to_user_error(chip.path):
            raster = self.open_chip(chip, settings)
        settings = self.resolve_pixel_settings(settings)
        return Scene(raster, settings, chip.path, reference_spread, depression)

    def read_oriented_mask(self, chip: Chip, shape: tuple[int, ...]) -> np.ndarray | None:
        """Return the ground-truth mask for the image that `read_image` returns, of `shape`."""
        if not self.transposed:
            return self.read_mask(chip, shape)
        mask = self.read_mask(chip, shape[::-1])
        return None if mask is None else mask.T

    def needs_transposing(self, chip: Chip, *, model_is_transposed: bool) -> bool:
        """Return whether `chip` must be transposed to match the model's training chips.

        A chip with a `name`, or of a `transposed` dataset, already has a known orientation. Any
        other chip is assumed to be stored like the model's training files.
        """
        return model_is_transposed and not self.transposed and not chip.name

    def is_fork_safe(self, chip: Chip) -> bool:
        """Return whether a forked worker may read `chip`.

        Workers would share the position of an open file, which a stack or a plugin may keep.
        """
        is_built_in = type(self).__module__.startswith(("sarmtl.datasets.", "sarmtl.loading."))
        return is_built_in and chip.index is None and chip.file.size <= _MAX_WORKER_FILE_BYTES
