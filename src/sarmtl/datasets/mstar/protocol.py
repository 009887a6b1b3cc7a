"""MSTAR protocols, which select chips by serial and depression and validate their counts."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple, override

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator

from sarmtl.data.chip import SPLIT_NAMES, Chip, Selection
from sarmtl.data.dataset import Dataset
from sarmtl.data.duplicates.deduplication import check_copies
from sarmtl.data.protocol import Protocol
from sarmtl.datasets.mstar import catalogue, names
from sarmtl.datasets.mstar.dataset import infer_serial
from sarmtl.errors import UserError, format_bullets
from sarmtl.notes import NoteKind, create_note

PROTOCOL_FILES = {
    path.stem: path for path in sorted(Path(__file__).with_name("protocols").glob("*.yaml"))
}

_DEFAULT_DEPRESSIONS = {"train": 17, "val": 15, "test": 15}


class ChipGroup(NamedTuple):
    """All chips of one vehicle at one depression in one scene."""

    label: str
    serial: str | None
    depression: int | None
    scene: int

    def __str__(self) -> str:
        """Describe the group. The simulator seeds from this text, so it must not change."""
        angle = "an unknown depression" if self.depression is None else f"{self.depression}°"
        scene = f" in scene {self.scene}" if self.scene > 1 else ""
        return f"{self.label} {self.serial or '(serial unknown)'} at {angle}{scene}"


def get_chip_group(chip: Chip) -> ChipGroup:
    """Return the group of `chip`, assuming the standard serial and depression if it has none."""
    metadata = chip.metadata
    depression = metadata.get("depression") or _DEFAULT_DEPRESSIONS.get(chip.part or "")
    serial = infer_serial(chip.label, metadata.get("serial"), metadata.get("frame"))
    return ChipGroup(chip.label or "", serial, depression, metadata.get("scene", 1))


def _get_frame_sort_key(chip: Chip) -> tuple[object, ...]:
    return chip.metadata.get("frame") or 0, chip.file.parts


class SplitBlock(BaseModel):
    """One entry of a split in a protocol file.

    Attributes:
        serials: Serials to select, by class.
        depressions: Depressions to select, in degrees.
        scene: Scene number.
        count: Expected number of chips, which is validated against the catalogue.
    """

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    serials: dict[str, list[str]] = Field(min_length=1)
    depressions: list[int] = Field(min_length=1)
    scene: int = 1
    count: int | None = None

    @field_validator("serials")
    @classmethod
    def _normalise_serials(cls, serials: dict[str, list[str]]) -> dict[str, list[str]]:
        """Convert class names and serials to their spellings in the catalogue."""
        normalised: dict[str, list[str]] = {}
        for class_name, class_serials in serials.items():
            label = names.find_class_mention(class_name) or class_name
            normalised.setdefault(label, []).extend(
                names.parse_vehicle(serial, label)[1] or serial for serial in class_serials
            )
        return normalised

    def generate_groups(self) -> Iterator[ChipGroup]:
        """Yield a group for each combination of serial and depression."""
        for label, serials in self.serials.items():
            for serial in serials:
                for depression in self.depressions:
                    yield ChipGroup(label, serial, depression, self.scene)


def wrap_in_list(value: Any) -> Any:
    """Return `value` as a list. Protocol files accept a single entry instead of a list."""
    return value if isinstance(value, list) else [value]


_SplitBlocks = Annotated[list[SplitBlock], BeforeValidator(wrap_in_list), Field(min_length=1)]


class _MstarProtocolSchema(BaseModel):
    """Schema of a protocol file that selects each split by serial and depression."""

    model_config = ConfigDict(extra="forbid")

    train: _SplitBlocks | None = None  # Optional, because evaluation does not use it.
    test: _SplitBlocks
    unknown: _SplitBlocks | None = None  # out-of-distribution vehicles that a model should reject


def _describe_assumptions(chips: Sequence[Chip]) -> list[str]:
    """Return a message for each type of metadata that was assumed for any of `chips`."""
    messages = []
    assumed_vehicles = {
        f"{chip.label} {get_chip_group(chip).serial}"
        for chip in chips
        if not chip.metadata.get("serial")
    }
    if assumed_vehicles:
        messages.append(
            f"Serials are unverified: {' and '.join(sorted(assumed_vehicles))} assumed."
        )
    if any(chip.metadata.get("depression") is None for chip in chips):
        messages.append("Depressions are unverified: 17° assumed for train and 15° for test.")
    return messages


class MstarProtocol(Protocol):
    """A protocol that selects MSTAR chips by serial and depression."""

    dataset = "mstar"
    has_expected_counts = True

    def __init__(self, name: str, content: Mapping[str, Any]) -> None:
        """Parse and validate the protocol.

        Args:
            name: Value of the `protocol` setting.
            content: Parsed YAML file.

        Raises:
            UserError: If a group is selected twice, a test class is missing from the training
                split, or a `count` differs from the catalogue.
        """
        self.name = name
        self.blocks: list[tuple[str, SplitBlock]] = []
        for split, blocks in _MstarProtocolSchema.model_validate(content):
            if blocks is not None:
                self.blocks += [(split, block) for block in blocks]
        self._validate_blocks()

    def list_groups(self, parts: Sequence[str] = SPLIT_NAMES) -> list[tuple[str, ChipGroup]]:
        """Return (split, group) for every group of the splits in `parts`."""
        return [
            (split, group)
            for split, block in self.blocks
            if split in parts
            for group in block.generate_groups()
        ]

    def _validate_blocks(self) -> None:
        group_counts = Counter(group for _, group in self.list_groups())
        if duplicates := [str(group) for group, count in group_counts.items() if count > 1]:
            raise UserError(
                f"Protocol {self.name} selects these chips twice:{format_bullets(duplicates)}"
            )
        for split, block in self.blocks:
            if block.count is None:
                continue
            catalogue_count = sum(
                catalogue.get_expected_count(*group) or 0 for group in block.generate_groups()
            )
            if catalogue_count != block.count:
                raise UserError(
                    f"Protocol {self.name} expects {block.count} {split} chips, but MSTAR has "
                    f"{catalogue_count} with those serials and depressions."
                )

    @override
    def select(self, dataset: Dataset, parts: Sequence[str] = SPLIT_NAMES) -> Selection:
        copy_lists = list(dataset.copies())
        if dataset.refused:
            raise UserError(f"Move or rename these files:{format_bullets(dataset.refused)}")
        if not copy_lists and not any("MSTAR" in reason for _, reason in dataset.passed_over):
            # Without chips, `records` raises an error that describes the directory's contents.
            copy_lists = [dataset.records]
        selection = self.assign_splits((copies[0] for copies in copy_lists), parts)
        selected_chips = set(selection.chips)
        check_copies(copies for copies in copy_lists if copies[0] in selected_chips)
        if dataset.simulated:
            selection.notes = []
            selection.shortfall = {}
            selection.complete = False
        return selection

    def assign_splits(self, chips: Iterable[Chip], parts: Sequence[str] = SPLIT_NAMES) -> Selection:
        """Assign chips to splits, in an order that is independent of the directory layout.

        Args:
            chips: Available chips, without duplicates.
            parts: Splits to select.

        Raises:
            UserError: If a required group has no chips.
        """
        chips_by_group: dict[ChipGroup, list[Chip]] = defaultdict(list)
        for chip in chips:
            chips_by_group[get_chip_group(chip)].append(chip)
        missing_groups = [
            group for _, group in self.list_groups(parts) if group not in chips_by_group
        ]
        if missing_groups:
            raise UserError(self._describe_missing_groups(missing_groups, chips_by_group))
        selection = Selection()
        mismatches = []
        for split, group in self.list_groups(parts):
            for chip in sorted(chips_by_group[group], key=_get_frame_sort_key):
                selection.add(chip, split)
            actual_count = len(chips_by_group[group])
            expected_count = catalogue.get_expected_count(*group)
            if expected_count is not None and actual_count != expected_count:
                mismatches.append(f"{group} has {actual_count} of {expected_count}")
                if actual_count < expected_count:
                    selection.shortfall[str(group)] = expected_count - actual_count
        selection.complete = not mismatches
        if mismatches:
            message = f"Chip counts differ from the full protocol: {'; '.join(mismatches)}."
            selection.notes.append(create_note(NoteKind.PROTOCOL, message))
        for message in _describe_assumptions(selection.chips):
            selection.notes.append(create_note(NoteKind.PROTOCOL, message))
        return selection

    def _describe_missing_groups(
        self, missing_groups: list[ChipGroup], available_groups: Iterable[ChipGroup]
    ) -> str:
        """Return an error message with each group's download and the serials available instead."""
        lines = []
        for group in missing_groups:
            line = str(group)
            if vehicle := catalogue.VEHICLES_BY_SERIAL.get((group.label, group.serial or "")):
                line += f", in the download {vehicle.download}"
            other_serials = [
                available.serial or "an unknown serial"
                for available in available_groups
                if available._replace(serial=group.serial) == group
            ]
            if other_serials:
                line += f" (this copy has {', '.join(other_serials)})"
            lines.append(line)
        return (
            f"Protocol {self.name} requires chips that are missing:{format_bullets(lines, 30)}\n"
            "Add them, or set protocol=folders to use the directory layout as it is."
        )
