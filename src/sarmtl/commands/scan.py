"""`sarmtl scan`: the contents of a data directory, and the protocols that can run on it."""

import math
import re
import shlex
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sarmtl.data.chip import Chip, ChipSet, Selection
from sarmtl.data.dataset import Dataset
from sarmtl.data.duplicates import perceptual_hash
from sarmtl.data.duplicates.deduplication import select_distinct_rows
from sarmtl.data.duplicates.matching import (
    DuplicateKind,
    ImageFingerprints,
    find_matches,
    label_connected_components,
)
from sarmtl.data.mask_pairing import check_alignment
from sarmtl.data.protocol import Protocol
from sarmtl.datasets.protocols import load_protocol
from sarmtl.errors import UserError
from sarmtl.loading import survey
from sarmtl.loading.decoding import (
    DecodingOptions,
    build_fingerprints,
    check_not_power,
    compute_image_hashes,
    decode_chips,
)
from sarmtl.loading.leakage import create_training_split
from sarmtl.loading.splits import (
    attach_masks,
    create_split,
    get_mask_directory,
    open_data_root,
    resolve_data_paths,
    select_chips,
)
from sarmtl.parallel import map_in_processes
from sarmtl.settings import DERIVED_MASKS, Data, Loss, PixelSettings, validate_data_settings

# Layout of the contact sheet.
_MAX_SAMPLES_PER_CLASS = 8
_SAMPLE_SIZE = 128  # Edge length in pixels.


@dataclass
class ScanResult:
    """The result of scanning a data directory.

    Attributes:
        summary: The content that `--json` prints.
        samples: A few chips of each class with their masks, for the contact sheet.
    """

    summary: dict[str, Any]
    samples: ChipSet


class _Inspection(NamedTuple):
    """The result of decoding one chip.

    Attributes:
        digest: Hash of the pixels, or an empty string if the image cannot be read.
        signature: Perceptual hash of the image.
        channel_count: Number of decoded channels.
        may_be_power: True if the pixel values may be powers instead of magnitudes.
        error: Error message if reading the image or its mask failed, or an empty string.
    """

    digest: str = ""
    signature: np.ndarray = np.zeros(perceptual_hash.SIGNATURE_SHAPE, np.int8)
    channel_count: int = 0
    may_be_power: bool = False
    error: str = ""


def _inspect_chip(dataset: Dataset, pixel_settings: PixelSettings, chip: Chip) -> _Inspection:
    """Decode the image and mask of `chip`, and return its hashes and any error message."""
    inspection = _Inspection()
    try:
        decoded = dataset.read_image(chip, pixel_settings)
        image = decoded.pixels
        digest, signature = compute_image_hashes(image, pixel_settings.channels)
        inspection = _Inspection(digest, signature, len(image), decoded.may_be_power())
        dataset.read_oriented_mask(chip, image.shape[1:])
    except UserError as error:
        return inspection._replace(error=str(error))
    return inspection


class _ChipInspector:
    """Cache of inspections, so that each file is decoded once for all protocols and data sets."""

    def __init__(self, pixel_settings: PixelSettings) -> None:
        self.pixel_settings = pixel_settings
        self.results_by_path: dict[str, _Inspection] = {}

    def inspect_chips(self, dataset: Dataset, chips: Sequence[Chip]) -> list[_Inspection]:
        """Return the inspection of each chip, decoding those that are not cached."""
        new_chips = [chip for chip in chips if chip.path not in self.results_by_path]
        inspections = map_in_processes(
            partial(_inspect_chip, dataset, self.pixel_settings),
            new_chips,
            is_fork_safe=all(map(dataset.is_fork_safe, new_chips)),
        )
        for chip, inspection in zip(new_chips, inspections, strict=True):
            self.results_by_path[chip.path] = inspection
        return [self.results_by_path[chip.path] for chip in chips]

    def compute_fingerprints(self, dataset: Dataset, chips: Sequence[Chip]) -> ImageFingerprints:
        """Return the fingerprints of `chips` for duplicate detection."""
        inspections = self.inspect_chips(dataset, chips)
        digests = [inspection.digest for inspection in inspections]
        signatures = np.array([inspection.signature for inspection in inspections], np.int8)
        signatures = signatures.reshape(-1, *perceptual_hash.SIGNATURE_SHAPE)
        return build_fingerprints(dataset, chips, digests, signatures)


def _dry_run_protocol(
    protocol: Protocol, dataset: Dataset, data: Data, inspector: _ChipInspector
) -> dict[str, Any]:
    """Validate `protocol` as training would, and return the split sizes and notes."""
    try:
        selection = select_chips(dataset, protocol)
        inspections = inspector.inspect_chips(dataset, selection.chips)
        unreadable_count = sum(not inspection.digest for inspection in inspections)
        if unreadable_count:
            raise UserError(f"{unreadable_count} of its files cannot be read.")
        channel_counts = sorted({inspection.channel_count for inspection in inspections})
        if len(channel_counts) > 1:
            raise UserError(
                f"Its chips have {channel_counts} channels. Select bands with data.bands."
            )
        check_not_power(dataset, [inspection.may_be_power for inspection in inspections])
        fingerprints = inspector.compute_fingerprints(dataset, selection.chips)
        distinct_rows, objects = select_distinct_rows(fingerprints, selection, data)
        unused_fields = dict.fromkeys(("chips", "crop", "protocol", "source", "mask_source"))
        split = create_split(selection, distinct_rows, objects=objects, **unused_fields)
        split = create_training_split(split, fingerprints, data, seed=0)
    except UserError as error:
        available_counts = survey.count_available_chips(dataset, protocol)
        return available_counts | {"complete": False, "runs": False, "notes": [str(error)]}
    split_sizes = {name: len(rows) for name, rows in split.parts.items() if len(rows)}
    is_complete = split.selection.complete or not protocol.has_expected_counts
    notes = [str(note) for note in split.selection.notes]
    return split_sizes | {"complete": is_complete, "runs": True, "notes": notes}


def _group_duplicates(
    dataset: Dataset, inspector: _ChipInspector, max_kind: DuplicateKind
) -> list[list[Chip]]:
    """Return the files of each distinct readable image, with the preferred file first."""
    declared_groups = [
        group for group in dataset.copies() if inspector.results_by_path[group[0].path].digest
    ]
    fingerprints = inspector.compute_fingerprints(dataset, [group[0] for group in declared_groups])
    matches = (
        match for match in find_matches(fingerprints, fingerprints) if match.kind <= max_kind
    )
    components = label_connected_components(len(fingerprints), matches).tolist()
    chips_by_component: dict[int, list[Chip]] = defaultdict(list)
    for component, group in zip(components, declared_groups, strict=True):
        chips_by_component[component] += group
    return list(chips_by_component.values())


def _decode_samples(dataset: Dataset, chips: list[Chip], inspector: _ChipInspector) -> ChipSet:
    """Decode evenly spaced chips of each class, preferring those that have masks."""
    chips_by_class: dict[str, list[Chip]] = defaultdict(list)
    for chip in chips:
        inspection = inspector.results_by_path[chip.path]
        expected_channel_count = inspector.results_by_path[chips[0].path].channel_count
        if not inspection.error and inspection.channel_count == expected_channel_count:
            chips_by_class[chip.label or ""].append(chip)
    samples = []
    for _, class_chips in sorted(chips_by_class.items()):
        candidates = [chip for chip in class_chips if chip.mask] or class_chips
        stride = math.ceil(len(candidates) / _MAX_SAMPLES_PER_CLASS)
        samples += candidates[::stride]
    options = DecodingOptions(
        inspector.pixel_settings,
        crop_size=_SAMPLE_SIZE,
        window_size=_SAMPLE_SIZE,
        mask_source="files",
    )
    return decode_chips(dataset, samples, options)


def _format_override(key: str, value: Any) -> str:
    """Format `key=value`, quoted first for Hydra and then for the shell."""
    if isinstance(value, str) and not re.fullmatch(r"[\w/.-]+", value, re.ASCII):
        value = "'{}'".format(value.replace("'", "\\'"))
    return shlex.quote(f"{key}={value}")


def _build_training_command(
    dataset_name: str, protocol: str, data_overrides: dict[str, Any], *, has_valid_masks: bool
) -> str:
    """Return the shell command that trains on the scanned data.

    With valid masks, it enables the segmentation loss of the custom experiment. Without them, it
    omits `data.masks` and keeps the experiment's loss weights.
    """
    experiment = survey.get_suggested_experiment(dataset_name, protocol)
    settings: dict[str, Any] = {"experiment": experiment, "protocol": protocol}
    for key, value in data_overrides.items():
        if key != "options":
            settings[f"data.{key}"] = value
    for key, value in data_overrides.get("options", {}).items():
        settings[f"+data.options.{key}"] = value
    if not has_valid_masks:
        settings.pop("data.masks", None)
    elif experiment == survey.CUSTOM_EXPERIMENT:
        settings["loss.segmentation"] = Loss().segmentation
    overrides = [_format_override(key, value) for key, value in settings.items()]
    return " ".join(["python -m sarmtl.train", *overrides])


def _dry_run_protocols(
    dataset_name: str, dataset: Dataset, user_data: Data, inspector: _ChipInspector
) -> dict[str, Any]:
    """Return the dry-run result of each candidate protocol, by name."""
    results: dict[str, dict[str, Any]] = {}
    for name in survey.list_protocol_names(dataset_name):
        results[name] = {
            "train": 0,
            "test": 0,
            "complete": False,
            "runs": False,
            "applies": load_protocol(name).dataset in (None, dataset_name),
        }
        data = survey.apply_suggested_settings(user_data, dataset_name, name)
        try:
            protocol, protocol_dataset = survey.open_for_protocol(name, dataset_name, dataset, data)
            results[name] |= _dry_run_protocol(protocol, protocol_dataset, data, inspector)
        except UserError as error:
            results[name]["notes"] = [str(error)]
    return results


def scan_data(data_overrides: dict[str, Any]) -> ScanResult:
    """Decode every chip, and check which protocols can run on the data.

    Args:
        data_overrides: Data settings that the user specified, including `root`.
    """
    user_data = resolve_data_paths(
        validate_data_settings({"masks": DERIVED_MASKS} | data_overrides)
    )
    root = open_data_root(user_data, [Path(user_data.unlabelled)] if user_data.unlabelled else [])
    dataset_name, labelled_dataset = survey.open_detected_dataset(user_data, root)
    data = survey.apply_suggested_settings(user_data, dataset_name)
    inspector = _ChipInspector(data.extract_pixel_settings())
    dataset = survey.fall_back_to_unlabelled(labelled_dataset)
    records = dataset.records
    mask_errors = []
    try:
        attach_masks(dataset, Selection(records), data, required=True)
    except UserError as error:
        mask_errors.append(str(error))

    all_files = [chip for group in dataset.copies() for chip in group]
    inspections = inspector.inspect_chips(dataset, all_files)
    max_kind = DuplicateKind.LOSSY if data.near_copies == "once" else DuplicateKind.EXACT
    duplicate_groups = _group_duplicates(dataset, inspector, max_kind)
    chips = [group[0] for group in duplicate_groups]
    samples = _decode_samples(dataset, chips, inspector)
    try:
        check_alignment(samples)
    except UserError as error:
        mask_errors.append(str(error))
    masked_chips = {
        chip for chip in chips if chip.mask and not inspector.results_by_path[chip.path].error
    }
    mask_file_count = sum(chip.mask is not None for chip in chips)
    has_valid_masks = not mask_errors and 0 < len(masked_chips) == mask_file_count

    protocols = _dry_run_protocols(dataset_name, labelled_dataset, user_data, inspector)
    suggested_protocol = next((name for name, result in protocols.items() if result["runs"]), None)
    command = None
    if suggested_protocol:
        command = _build_training_command(
            dataset_name, suggested_protocol, data_overrides, has_valid_masks=has_valid_masks
        )
    decoding_errors = [inspection.error for inspection in inspections if inspection.error]
    summary = {
        "dataset": dataset_name,
        "title": labelled_dataset.title or dataset_name,
        "chips": len(chips),
        "channels": samples.images.shape[1],
        "masks": len(masked_chips) if masked_chips or get_mask_directory(data) else None,
        "groups": survey.count_chip_groups(dataset_name, chips, masked_chips),
        "protocols": protocols,
        "duplicates": [
            [chip.path for chip in group] for group in duplicate_groups if len(group) > 1
        ],
        "passed_over": [
            {"path": file.path, "reason": reason} for file, reason in dataset.passed_over
        ],
        "refused": [*root.errors, *dataset.refused, *decoding_errors, *mask_errors],
        "experiment": survey.get_suggested_experiment(dataset_name, suggested_protocol or ""),
        "command": command,
    }
    return ScanResult(summary, samples)
