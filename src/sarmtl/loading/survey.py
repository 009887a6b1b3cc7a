"""The dataset-specific queries of `sarmtl scan`."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any

import yaml

from sarmtl.data.chip import Chip
from sarmtl.data.dataset import Dataset, Folder
from sarmtl.data.protocol import FOLDERS_PROTOCOL, PredefinedSplit, Protocol
from sarmtl.datasets import sample
from sarmtl.datasets.folders import ClassFolders
from sarmtl.datasets.mstar import catalogue
from sarmtl.datasets.mstar.protocol import PROTOCOL_FILES, MstarProtocol, get_chip_group
from sarmtl.datasets.protocols import load_protocol
from sarmtl.errors import UserError
from sarmtl.loading.splits import detect_dataset, open_dataset
from sarmtl.loading.unlabelled import UnlabelledImages
from sarmtl.settings import CONFIG_DIRECTORY, Data, validate_data_settings

CUSTOM_EXPERIMENT = "custom"
_MSTAR = "mstar"


def open_detected_dataset(data: Data, listing: Folder) -> tuple[str, Dataset]:
    """Open the dataset that `listing` contains, and return its name and the dataset."""
    name = detect_dataset(listing, skip_mstar=False) if data.dataset == "auto" else data.dataset
    if name == _MSTAR and data.class_level:
        name = FOLDERS_PROTOCOL
    return open_dataset(data.model_copy(update={"dataset": name}), PredefinedSplit(), listing)


def fall_back_to_unlabelled(dataset: Dataset) -> Dataset:
    """Return `dataset`, or its images without labels if its class directories are invalid."""
    if not isinstance(dataset, ClassFolders):
        return dataset
    with suppress(UserError):
        if dataset.records:
            return dataset
    images = UnlabelledImages(dataset.folder, dataset.variable)
    images.includes_scenes = True
    return images


def apply_suggested_settings(data: Data, dataset_name: str, protocol_name: str = "") -> Data:
    """Return `data` with the suggested experiment's values for the settings that are not set."""
    if get_suggested_experiment(dataset_name, protocol_name) != CUSTOM_EXPERIMENT:
        return data
    config_path = CONFIG_DIRECTORY / "experiment" / f"{CUSTOM_EXPERIMENT}.yaml"
    suggested_settings = yaml.safe_load(config_path.read_bytes())["data"]
    return validate_data_settings(suggested_settings | data.model_dump(exclude_unset=True))


def get_suggested_experiment(dataset_name: str, protocol_name: str) -> str:
    """Return the name of the experiment to suggest for a dataset and a protocol."""
    if dataset_name == _MSTAR:
        return "soc_mtl"
    if protocol_name in (sample.SAMPLE_PROTOCOL, sample.SAMPLE_ALL_PROTOCOL):
        return sample.SAMPLE_PROTOCOL
    return CUSTOM_EXPERIMENT


def list_protocol_names(dataset_name: str) -> list[str]:
    """List the built-in protocols, with the most relevant ones for the dataset first."""
    # Sort `soc` first and `confusers` last.
    mstar_protocols = sorted(PROTOCOL_FILES, key=lambda name: (name != "soc", name == "confusers"))
    if dataset_name == _MSTAR:
        return [*mstar_protocols, FOLDERS_PROTOCOL]
    if dataset_name == sample.SAMPLE_PROTOCOL:
        return [
            sample.SAMPLE_PROTOCOL,
            sample.SAMPLE_ALL_PROTOCOL,
            FOLDERS_PROTOCOL,
            *mstar_protocols,
        ]
    return [FOLDERS_PROTOCOL, *mstar_protocols]


def open_for_protocol(
    protocol_name: str, dataset_name: str, dataset: Dataset, data: Data
) -> tuple[Protocol, Dataset]:
    """Return the protocol, and `dataset` as a training run with that protocol would open it.

    Raises:
        UserError: If the protocol requires another dataset.
    """
    protocol = load_protocol(protocol_name, data)
    if protocol.dataset not in (None, dataset_name):
        raise UserError(
            f"The protocol requires a dataset other than {dataset.title or dataset_name}."
        )
    if protocol_name == FOLDERS_PROTOCOL and dataset_name == _MSTAR:
        _, dataset = open_dataset(data, protocol, dataset.folder)
    return protocol, dataset


def count_available_chips(dataset: Dataset, protocol: Protocol) -> dict[str, int]:
    """Count the training and test chips that are present for a protocol that cannot run."""
    split_sizes: Counter[str] = Counter()
    if isinstance(protocol, MstarProtocol):
        group_sizes = Counter(map(get_chip_group, dataset.records))
        for split_name, group in protocol.list_groups():
            split_sizes[split_name] += group_sizes[group]
    return {"train": split_sizes["train"], "test": split_sizes["test"]}


def _get_group_key(dataset_name: str, chip: Chip) -> tuple[Any, ...]:
    """Return the (class, serial, depression, scene) of `chip`."""
    if dataset_name == _MSTAR:
        return get_chip_group(chip)._replace(serial=chip.metadata["serial"])
    if dataset_name == sample.SAMPLE_PROTOCOL:
        return chip.label, chip.metadata["serial"], chip.metadata["depression"], 1
    return chip.label or "(no class)", None, None, 1


def count_chip_groups(
    dataset_name: str, chips: Iterable[Chip], chips_with_masks: Collection[Chip]
) -> list[dict[str, Any]]:
    """Count the chips by class and, for MSTAR and SAMPLE, by serial, depression and scene.

    Returns:
        One table row per group, with its key and the counts `found`, `expected` and `masks`.
    """
    chips_by_group: dict[tuple[Any, ...], list[Chip]] = defaultdict(list)
    for chip in chips:
        chips_by_group[_get_group_key(dataset_name, chip)].append(chip)
    table = []
    for key in sorted(chips_by_group, key=lambda key: tuple(map(str, key))):
        row = dict(zip(("class", "serial", "depression", "scene"), key, strict=True))
        row["found"] = len(chips_by_group[key])
        row["expected"] = catalogue.get_expected_count(*key) if dataset_name == _MSTAR else None
        row["masks"] = sum(chip in chips_with_masks for chip in chips_by_group[key])
        table.append(row)
    return table
