"""Chip records, selections of records, and decoded chips."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sarmtl.data.duplicates.matching import ImageFingerprints
from sarmtl.io.files import File
from sarmtl.io.masks import UNLABELLED
from sarmtl.notes import Note
from sarmtl.settings import ChannelFormat

SPLIT_NAMES = ("train", "val", "test", "unknown")
UNSPLIT = "any"  # The split name of chips that a run splits at random.
UNLABELLED_SPLIT = "unlabelled"


@dataclass(slots=True, eq=False, init=False)
class Chip:
    """The location, label and metadata of one image. Its dataset reads the pixels on demand."""

    file: File
    label: str | None
    part: str | None
    metadata: Mapping[str, Any]
    group: str | None
    name: str
    mask: File | None
    index: int | None
    companions: Sequence[File]

    def __init__(
        self,
        file: File | str | os.PathLike[str],
        label: str | None = None,
        part: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        group: str | None = None,
        name: str = "",
        mask: File | str | os.PathLike[str] | None = None,
        index: int | None = None,
        companions: Sequence[File] = (),
    ) -> None:
        """Create a record.

        Args:
            file: The file that stores the image.
            label: The class name.
            part: `train`, `val` or `test`, if the dataset has a predefined split.
            metadata: Values that protocols may filter on or tasks may learn. Reports use `serial`,
                and `depression` and `azimuth` in degrees.
            group: An object identifier. Chips of one group are always in the same split.
            name: An identifier that is the same in every copy and rendering of this chip, and
                unique across datasets.
            mask: The ground-truth mask file, if the dataset specifies one.
            index: The chip's index within a file that stores several chips.
            companions: Additional files that store some of the bands, or the header.
        """
        self.file = File.from_path(file)
        self.label = None if label is None else str(label)
        self.part = part
        self.metadata = metadata or {}
        self.group = group
        self.name = name
        self.mask = None if mask is None else File.from_path(mask)
        self.index = index
        self.companions = companions

    @property
    def path(self) -> str:
        """The file path, followed by `[index]` if there is one, as shown in tables and messages."""
        return self.file.path if self.index is None else f"{self.file.path}[{self.index}]"

    @property
    def preference(self) -> tuple[object, ...]:
        """A sort key for the copies of an image that puts the most likely original first."""
        # Prefer a Phoenix file, then a known serial, a predefined split and a short file name.
        return (
            not self.metadata.get("raw"),
            self.metadata.get("serial") is None,
            self.part is None,
            len(self.file.name),
            self.file.parts,
            self.index or 0,
        )


@dataclass(frozen=True)
class ChipSet:
    """Decoded chips, each centre-cropped or padded to a square window of size W.

    Attributes:
        chips: The records.
        images: The pixels, of shape (N, C, W, W) and dtype uint8 or float32.
        channel_format: The channel format of `images`.
        masks: The uint8 masks, of shape (N, W, W). A missing mask is filled with `UNLABELLED`.
        fingerprints: The identifiers that duplicate detection compares.
        mask_digests: A hash of each uncropped ground-truth mask, or "" if there is none.
        cropped_pixel_counts: Pixel counts of shape (N, 2, 2). Axis 1 is (bright pixels, masked
            pixels), and axis 2 is (count outside the centre crop, total count).
    """

    chips: Sequence[Chip]
    images: np.ndarray
    channel_format: ChannelFormat
    masks: np.ndarray | None
    fingerprints: ImageFingerprints
    mask_digests: Sequence[str]
    cropped_pixel_counts: np.ndarray

    def __add__(self, other: "ChipSet") -> "ChipSet":
        """Concatenate two sets of chips."""
        masks = None
        if self.masks is not None or other.masks is not None:
            masks = np.concatenate(
                [self._get_masks_or_unlabelled(), other._get_masks_or_unlabelled()]
            )
        return ChipSet(
            [*self.chips, *other.chips],
            np.concatenate([self.images, other.images]),
            self.channel_format,
            masks,
            self.fingerprints + other.fingerprints,
            [*self.mask_digests, *other.mask_digests],
            np.concatenate([self.cropped_pixel_counts, other.cropped_pixel_counts]),
        )

    def _get_masks_or_unlabelled(self) -> np.ndarray:
        if self.masks is not None:
            return self.masks
        return np.broadcast_to(np.uint8(UNLABELLED), self.images[:, 0].shape)

    def has_ground_truth_mask(self) -> np.ndarray:
        """Return, for each chip, whether it has a ground-truth mask rather than a derived one."""
        return np.array([bool(digest) for digest in self.mask_digests], bool)


@dataclass
class Selection:
    """The chip records that a protocol selects, before decoding.

    Attributes:
        chips: The records, in a deterministic order.
        parts: The split name of each chip: an element of `SPLIT_NAMES`, or `UNSPLIT`.
        kind: The origin of the test set: `protocol`, `folders` or `random`.
        notes: Caveats about the data, to report with the results.
        shortfall: The number of chips below the expected count, by vehicle group or class.
        complete: True if these are exactly the chips of a published protocol.
        left_out: The (path, reason) of each excluded chip.
        polarisations: The band names, if the dataset defines them.
    """

    chips: list[Chip] = field(default_factory=list)
    parts: list[str] = field(default_factory=list)
    kind: str = "protocol"
    notes: list[Note] = field(default_factory=list)
    shortfall: dict[str, int] = field(default_factory=dict)
    complete: bool = False
    left_out: list[tuple[str, str]] = field(default_factory=list)
    polarisations: list[str] | None = None

    @property
    def labels(self) -> list[str]:
        """The class name of each chip, or "" if it is unlabelled."""
        return [chip.label or "" for chip in self.chips]

    def list_paths(self, split_name: str) -> list[str]:
        """Return the paths of the chips in the split `split_name`."""
        assignments = zip(self.chips, self.parts, strict=True)
        return [chip.path for chip, name in assignments if name == split_name]

    def add(self, chip: Chip, split_name: str) -> None:
        """Append `chip` to the split `split_name`."""
        self.chips.append(chip)
        self.parts.append(split_name)
