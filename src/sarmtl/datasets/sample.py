"""The SAMPLE dataset (AFRL): paired measured and simulated chips of ten vehicles."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import override

import numpy as np

from sarmtl.data.chip import SPLIT_NAMES, UNLABELLED_SPLIT, UNSPLIT, Chip, Selection
from sarmtl.data.dataset import Dataset, Folder
from sarmtl.data.protocol import Protocol, note_skipped_files
from sarmtl.datasets.mstar import catalogue
from sarmtl.errors import UserError
from sarmtl.io.files import File
from sarmtl.io.formats import open_raster
from sarmtl.io.raster import DecodedRaster, Raster, RasterData, RasterMetadata
from sarmtl.notes import NoteKind, create_note

SAMPLE_ALL_PROTOCOL = "sample_all"
SAMPLE_PROTOCOL = "sample"
# In order of preference. `qpm` is quarter-power magnitude, the square root of the magnitude.
RENDERINGS = ("qpm", "complex", "decibel")

_FILE_NAME_PATTERN = re.compile(
    r"([a-z0-9]+)_(real|synth)_A_elevDeg_(\d+)_azCenter_(\d+)_(\d+)_serial_([a-z0-9]+)\.(?:png|mat)",
    re.IGNORECASE,
)
# Dynamic range of the `decibel` rendering, estimated to ±4 dB from the spread of its clutter.
_DYNAMIC_RANGE_DB = 64
_TRAINING_DEPRESSIONS = (14, 15, 16)
_TEST_DEPRESSION = 17
EXPECTED_COUNTS = {  # (training chip count, test chip count) by class
    "2s1": (116, 58),
    "bmp2": (55, 52),
    "btr70": (43, 49),
    "m1": (78, 51),
    "m2": (75, 53),
    "m35": (76, 53),
    "m548": (75, 53),
    "m60": (116, 60),
    "t72": (56, 52),
    "zsu23": (116, 58),
}


class Sample(Dataset):
    """The SAMPLE dataset.

    PNG renderings are converted to linear magnitudes. All chips are transposed to match the
    orientation of MSTAR.
    """

    title = "SAMPLE"
    cached = True
    transposed = True
    pixel_spacing = catalogue.PIXEL_SPACING

    def __init__(self, folder: Folder, rendering: str | None = None) -> None:
        """Initialise the dataset.

        Args:
            folder: Files under `data.root`: the SAMPLE directory tree or any subtree.
            rendering: Rendering to read. By default, each chip uses the first of `RENDERINGS`
                that exists for it.
        """
        super().__init__(folder)
        if rendering not in (None, *RENDERINGS):
            raise UserError(
                f"data.rendering={rendering} is invalid for SAMPLE. Choose one of "
                f"{', '.join(RENDERINGS)}."
            )
        self.rendering = rendering

    @classmethod
    @override
    def recognises(cls, folder: Folder) -> bool:
        files = folder.sample_files(lambda file: file.suffix in (".png", ".mat"))
        match_count = sum(_FILE_NAME_PATTERN.fullmatch(file.name) is not None for file in files)
        return 2 * match_count > len(files)

    @classmethod
    @override
    def select_files(cls, folder: Folder) -> list[File]:
        return [file for file in folder.files if _FILE_NAME_PATTERN.fullmatch(file.name)]

    def _detect_rendering(self, file: File) -> str | None:
        """Return the rendering of `file`, or None if it cannot be determined.

        Only a parent directory, which may be above the root, identifies a PNG's intensity scale.
        """
        if file.suffix == ".mat":
            return "complex"
        for component in reversed(Path(file.path).absolute().parts):
            if component.lower() in ("qpm", "decibel"):
                return component.lower()
        return None if self.rendering == "complex" else self.rendering

    @cached_property
    def _copies(self) -> list[list[Chip]]:
        """The renderings of each chip, in order of preference."""
        copies_by_name: dict[str, list[Chip]] = defaultdict(list)
        for file in self.folder.files:
            match = _FILE_NAME_PATTERN.fullmatch(file.name)
            rendering = self._detect_rendering(file)
            if not match:
                self.passed_over.append((file, "not named like a SAMPLE chip"))
            elif rendering is None and self.rendering is None:
                raise UserError(
                    f"{file.path} is a SAMPLE chip outside a qpm or decibel directory, so its "
                    "rendering is unknown. Set data.rendering=qpm or decibel (in a command, "
                    "--data rendering=qpm)."
                )
            elif self.rendering in (None, rendering):
                label, source, depression, degrees, hundredths, serial = map(
                    str.lower, match.groups()
                )
                metadata = {
                    "source": source,
                    "depression": int(depression),
                    "azimuth": float(f"{degrees}.{hundredths}"),
                    "serial": serial,
                    "rendering": rendering,
                }
                pair_key = f"{label} {serial} {depression} {degrees}.{hundredths}"
                name = f"SAMPLE/{source} {pair_key}"
                copies_by_name[name].append(Chip(file, label, None, metadata, pair_key, name))
        return [
            sorted(copies, key=lambda chip: RENDERINGS.index(chip.metadata["rendering"]))
            for _, copies in sorted(copies_by_name.items())
        ]

    @override
    def chips(self) -> Iterable[Chip]:
        return (copies[0] for copies in self._copies)

    @override
    def read(self, chip: Chip) -> Raster:
        raster = open_raster(chip.file, variable="complex_img")
        rendering = chip.metadata["rendering"]
        if rendering == "complex":
            return raster
        levels = raster.read_chip().bands.astype(np.float32) / 255
        if rendering == "qpm":
            magnitudes = levels**2
        else:
            magnitudes = 10 ** ((levels - 1) * _DYNAMIC_RANGE_DB / 20)
        return DecodedRaster(RasterData(magnitudes), RasterMetadata(("magnitude",)))

    @override
    def is_simulated(self, chip: Chip) -> bool:
        return bool(chip.metadata["source"] == "synth")

    @override
    def remarks(self, selection: Selection) -> list[str]:
        simulated_counts = Counter(
            split
            for chip, split in zip(selection.chips, selection.parts, strict=True)
            if self.is_simulated(chip)
        )
        messages = []
        for split, count in simulated_counts.items():
            subject = "chips" if split == UNSPLIT else f"{split} chips"
            messages.append(f"{count:,} {subject} are simulated.")
        rendering_counts = Counter(chip.metadata["rendering"] for chip in selection.chips)
        summary = ", ".join(f"{count:,} {name}" for name, count in rendering_counts.items())
        return [*messages, f"Renderings read: {summary}."]


class SyntheticToMeasuredProtocol(Protocol):
    """Training at 14° to 16° and testing on the measured chips at 17° (Inkawhich et al. 2021)."""

    name = SAMPLE_PROTOCOL
    dataset = SAMPLE_PROTOCOL
    has_expected_counts = True

    def __init__(self, measured: float = 0, seed: int = 0, *, includes_rest: bool = False) -> None:
        """Initialise the protocol.

        Args:
            measured: Fraction of each class's training chips that are measured (K in the paper).
                The others are replaced by their simulated counterparts.
            seed: Seed for sampling the measured chips.
            includes_rest: Whether to also select the other measured chips at 14° to 16°, for
                `data.unlabelled=rest`.
        """
        self.measured = measured
        self.seed = seed
        self.includes_rest = includes_rest

    def _sample_training_chips(
        self, pairs: list[dict[str, Chip]], generator: np.random.Generator
    ) -> list[Chip]:
        """Return one chip of each pair. A pair maps `real` and `synth` to their chips."""
        measured_mask = generator.permutation(len(pairs)) < round(self.measured * len(pairs))
        chips = []
        for pair, is_measured in zip(pairs, measured_mask, strict=True):
            source = "real" if is_measured else "synth"
            if source not in pair:
                available_chip = next(iter(pair.values()))
                raise UserError(
                    f"With data.measured={self.measured:g}, the protocol requires the {source} "
                    f"counterpart of {available_chip.path}. Set data.root to the complete SAMPLE "
                    "dataset."
                )
            chips.append(pair[source])
        return chips

    @override
    def select(self, dataset: Dataset, parts: Sequence[str] = SPLIT_NAMES) -> Selection:
        selection = Selection()
        generator = np.random.default_rng(self.seed)
        pairs_by_label: dict[str | None, dict[str | None, dict[str, Chip]]] = defaultdict(dict)
        for chip in dataset.records:
            source = chip.metadata.get("source")
            depression = chip.metadata.get("depression")
            if depression in _TRAINING_DEPRESSIONS and "train" in parts:
                pairs_by_label[chip.label].setdefault(chip.group, {})[str(source)] = chip
            elif source == "real" and depression == _TEST_DEPRESSION and "test" in parts:
                selection.add(chip, "test")
        for pairs in pairs_by_label.values():
            for chip in self._sample_training_chips(list(pairs.values()), generator):
                selection.add(chip, "train")
        _compare_with_expected_counts(selection, parts)
        if self.includes_rest:
            selected_chips = set(selection.chips)
            for pairs in pairs_by_label.values():
                for pair in pairs.values():
                    if "real" in pair and pair["real"] not in selected_chips:
                        selection.add(pair["real"], UNLABELLED_SPLIT)
        note_skipped_files(dataset, selection)
        return selection


def _compare_with_expected_counts(selection: Selection, splits: Sequence[str]) -> None:
    """Record in `selection` how the chip counts of `splits` differ from `EXPECTED_COUNTS`.

    Raises:
        UserError: If a requested split is empty.
    """
    column_by_split = {
        split: column for column, split in enumerate(("train", "test")) if split in splits
    }
    if empty_splits := column_by_split.keys() - set(selection.parts):
        raise UserError(
            f"Protocol sample matches no {' or '.join(sorted(empty_splits))} chips. It trains at "
            "14° to 16° and tests on measured chips at 17°."
        )
    actual_counts = Counter(zip(selection.labels, selection.parts, strict=True))
    expected_counts = {
        (label, split): counts[column]
        for label, counts in EXPECTED_COUNTS.items()
        for split, column in column_by_split.items()
    }
    selection.shortfall = {
        " ".join(key): expected_count - actual_counts[key]
        for key, expected_count in expected_counts.items()
        if expected_count > actual_counts[key]
    }
    selection.complete = actual_counts == expected_counts
    if not selection.complete:
        message = (
            f"{actual_counts.total():,} chips were selected, but the full protocol has "
            f"{sum(expected_counts.values()):,}."
        )
        selection.notes.append(create_note(NoteKind.PROTOCOL, message))
