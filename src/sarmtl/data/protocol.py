"""Protocols, which assign the chips of a dataset to splits."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, override

from sarmtl.data.chip import SPLIT_NAMES, UNSPLIT, Chip, Selection
from sarmtl.data.dataset import Dataset
from sarmtl.errors import UserError, format_bullets
from sarmtl.notes import NoteKind, create_note

FOLDERS_PROTOCOL = "folders"

Filter = Mapping[str, Sequence[Any]]


class Protocol(ABC):
    """A rule that selects chips by their records, before any pixel is read.

    Attributes:
        name: The value of the `protocol` setting.
        dataset: The name of the registered dataset that the protocol requires, if any.
        has_expected_counts: True if the protocol defines the expected chip counts.
    """

    name: str
    dataset: str | None = None
    has_expected_counts = False

    @abstractmethod
    def select(self, dataset: Dataset, parts: Sequence[str] = SPLIT_NAMES) -> Selection:
        """Select the chips of the splits named in `parts`. Other splits may be included too."""


def note_skipped_files(dataset: Dataset, selection: Selection) -> None:
    """Add a note to `selection` for each reason why `dataset` skipped files.

    Without expected chip counts, nothing else reveals that files are missing from a run.

    Raises:
        UserError: If `dataset` has unusable files.
    """
    if dataset.refused:
        raise UserError(f"Fix or remove these files:{format_bullets(dataset.refused)}")
    for reason, file_count in Counter(reason for _, reason in dataset.passed_over).items():
        text = f"{file_count:,} skipped as {reason}; sarmtl scan lists them."
        selection.notes.append(create_note(NoteKind.DATA, text))


class PredefinedSplit(Protocol):
    """`protocol=folders`: use the dataset's predefined split, or a random split if it has none."""

    name = FOLDERS_PROTOCOL

    @override
    def select(self, dataset: Dataset, parts: Sequence[str] = SPLIT_NAMES) -> Selection:
        chips = dataset.records
        split_names = {chip.part for chip in chips}
        if invalid_names := split_names - {*SPLIT_NAMES, None}:
            raise UserError(
                f"A chip's part must be train, val or test, but got {invalid_names.pop()}."
            )
        if unlabelled_paths := [chip.path for chip in chips if chip.label is None]:
            raise UserError(f"These chips have no class label:{format_bullets(unlabelled_paths)}")

        selection = Selection(kind=FOLDERS_PROTOCOL)
        assigned_splits = {name: name or "train" for name in split_names}
        if "train" not in split_names or len(split_names) == 1:
            assigned_splits = dict.fromkeys(split_names, UNSPLIT)
            selection.kind = "random"
        elif None in split_names:
            unassigned_paths = (chip.path for chip in chips if chip.part is None)
            raise UserError(
                "Some chips are assigned to a split, but these are not:"
                + format_bullets(unassigned_paths)
            )
        elif "test" not in split_names:
            assigned_splits["val"] = "test"
            text = "There is no test set, so the validation set is used as the test set."
            selection.notes.append(create_note(NoteKind.DATA, text))
        for chip in chips:
            selection.add(chip, assigned_splits[chip.part])
        note_skipped_files(dataset, selection)
        return selection


def _normalise_value(value: Any) -> Any:
    """Normalise `value` so that 17, 17.0 and "017" compare equal, as do "HH" and "hh"."""
    try:
        return float(value)
    except (TypeError, ValueError):
        return str(value).casefold()


def _normalise_filter(chip_filter: Filter) -> dict[str, set[Any]]:
    return {key: set(map(_normalise_value, values)) for key, values in chip_filter.items()}


def _matches_filter(fields: Mapping[str, Any], chip_filter: Mapping[str, set[Any]]) -> bool:
    return all(_normalise_value(fields.get(key)) in values for key, values in chip_filter.items())


class FilterProtocol(Protocol):
    """A protocol that filters chips by `label`, `part` and any metadata key."""

    def __init__(
        self, name: str, filters: Mapping[str, Sequence[Filter]], dataset: str | None = None
    ) -> None:
        """Normalise and store the filters.

        Args:
            name: The value of the `protocol` setting.
            filters: For each split, the filters of which a chip must match at least one. A filter
                maps each key to its allowed values.
            dataset: The name of the registered dataset that the protocol requires, if any.
        """
        self.name = name
        self.dataset = dataset
        self.filters = {
            split_name: [_normalise_filter(chip_filter) for chip_filter in split_filters]
            for split_name, split_filters in filters.items()
        }

    def _find_matching_splits(self, chip: Chip) -> list[str]:
        fields = {"label": chip.label, "part": chip.part, **chip.metadata}
        return [
            split_name
            for split_name, split_filters in self.filters.items()
            if any(_matches_filter(fields, chip_filter) for chip_filter in split_filters)
        ]

    def _check_filter_keys(self, chips: Sequence[Chip]) -> None:
        available_keys = {"label", "part"}.union(*(chip.metadata for chip in chips))
        filter_keys: set[str] = set()
        for split_filters in self.filters.values():
            filter_keys.update(*split_filters)
        if unknown_keys := sorted(filter_keys - available_keys):
            raise UserError(
                f"Protocol {self.name} filters on {', '.join(unknown_keys)}, but the chips have "
                f"only the keys {', '.join(sorted(available_keys))}."
            )

    @override
    def select(self, dataset: Dataset, parts: Sequence[str] = SPLIT_NAMES) -> Selection:
        self._check_filter_keys(dataset.records)
        selection = Selection()
        for chip in dataset.records:
            split_names = self._find_matching_splits(chip)
            if len(split_names) > 1:
                raise UserError(
                    f"Protocol {self.name} assigns {chip.path} to several splits: "
                    f"{' and '.join(split_names)}."
                )
            if split_names and split_names[0] in parts:
                selection.add(chip, split_names[0])
        unmatched_splits = self.filters.keys() - set(selection.parts)
        if empty_splits := [name for name in parts if name in unmatched_splits]:
            raise UserError(
                f"No chip passes the filters of {self.name} for {' or '.join(empty_splits)}."
            )
        note_skipped_files(dataset, selection)
        return selection
