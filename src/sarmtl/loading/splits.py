"""Load the chips that the data settings and a protocol select."""

import inspect
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sarmtl.data.chip import SPLIT_NAMES, UNLABELLED_SPLIT, UNSPLIT, Selection
from sarmtl.data.dataset import Dataset, Folder
from sarmtl.data.duplicates.deduplication import select_distinct_rows
from sarmtl.data.duplicates.matching import DuplicateKind
from sarmtl.data.mask_pairing import check_alignment
from sarmtl.data.protocol import FOLDERS_PROTOCOL, Protocol
from sarmtl.data.split import Split
from sarmtl.data.split_names import parse_split_name
from sarmtl.data.unknown_classes import hold_out_classes
from sarmtl.datasets import DATASETS
from sarmtl.datasets.mstar import location
from sarmtl.datasets.mstar.names import is_cdrom_layout_directory
from sarmtl.datasets.mstar.simulated import SimulatedMstar
from sarmtl.datasets.protocols import load_protocol
from sarmtl.datasets.sample import Sample
from sarmtl.errors import UserError
from sarmtl.io.masks import explain_missing_masks
from sarmtl.loading.auto_sizes import choose_crop_size, choose_shrink_factor
from sarmtl.loading.decoding import DecodingOptions, decode_chips
from sarmtl.notes import NoteKind, create_note
from sarmtl.plugins import get_registered, load_plugins
from sarmtl.settings import DERIVED_MASKS, SIMULATED, UNLABELLED_REST, Data, DatasetOptions


class _DatasetSelection(NamedTuple):
    """An open dataset, its registered name and the chips that a protocol selects from it."""

    name: str
    dataset: Dataset
    selection: Selection


def _resolve_existing_path(description: str, path: str) -> str:
    if not Path(path).expanduser().exists():
        raise UserError(f"{path} does not exist. Check the path given for the {description}.")
    return os.path.abspath(os.path.expanduser(path))


def resolve_data_paths(data: Data) -> Data:
    """Return `data` with the default directories filled in and all paths made absolute.

    Raises:
        UserError: If a path does not exist, or if `data.masks` is a path but there is no root.
    """
    if data.unlabelled not in (None, UNLABELLED_REST):
        unlabelled_path = _resolve_existing_path("unlabelled chips", str(data.unlabelled))
        data = data.model_copy(update={"unlabelled": unlabelled_path})
    if data.clutter:
        data = data.model_copy(update={"clutter": _resolve_existing_path("clutter", data.clutter)})
    root = data.root or location.find_default_root()
    if root is None and data.masks not in (None, DERIVED_MASKS):
        raise UserError(f"data.masks={data.masks} is set, but data.root is not. Set data.root too.")
    if root in (None, SIMULATED):
        masks = DERIVED_MASKS if data.masks == DERIVED_MASKS else None
        return data.model_copy(update={"root": SIMULATED, "masks": masks})
    masks = data.masks or location.find_default_masks() or DERIVED_MASKS
    if masks != DERIVED_MASKS:
        masks = _resolve_existing_path("masks", masks)
    root = _resolve_existing_path("chips", root or "")
    return data.model_copy(update={"root": root, "masks": masks})


def get_mask_directory(data: Data) -> Path | None:
    """Return `data.masks` as a path, or None if it is unset or `derived`."""
    return None if data.masks in (None, DERIVED_MASKS) else Path(str(data.masks))


def open_data_root(data: Data, excluded_directories: Sequence[Path] = ()) -> Folder:
    """Open `data.root` without the mask and clutter directories or `excluded_directories`."""
    clutter_directory = Path(data.clutter) if data.clutter else None
    directories = [get_mask_directory(data), clutter_directory, *excluded_directories]
    return Folder(Path(str(data.root)), [path for path in directories if path is not None])


def get_dataset_arguments(data: Data) -> dict[str, Any]:
    """Return the keyword arguments of the dataset's constructor."""
    arguments = data.model_dump(include=set(DatasetOptions.model_fields), exclude_none=True)
    return arguments | data.options


def detect_dataset(listing: Folder, *, skip_mstar: bool) -> str:
    """Return the name of the registered dataset that recognises the files.

    Args:
        listing: The files under `data.root`.
        skip_mstar: True to treat MSTAR files as ordinary class directories.
    """
    load_plugins()
    for name in reversed(DATASETS):
        if skip_mstar and name == "mstar":
            continue
        if DATASETS[name].recognises(listing):
            return name
    return FOLDERS_PROTOCOL  # `ClassFolders` is registered under the name of this protocol.


def open_dataset(
    data: Data,
    protocol: Protocol,
    listing: Folder | None = None,
    polarisations: list[str] | None = None,
) -> tuple[str, Dataset]:
    """Open the dataset that the settings specify, and return its name and the dataset.

    Args:
        data: The data settings, with resolved paths.
        protocol: The protocol, which may require a specific dataset.
        listing: The files under `data.root`, if they are already listed.
        polarisations: The model's polarisations, for a dataset that can select them.

    Raises:
        UserError: If the dataset's constructor does not accept the settings.
    """
    if data.root == SIMULATED:
        return SIMULATED, SimulatedMstar.from_protocol(protocol, data.simulated_chips)
    listing = listing or open_data_root(data)
    name = data.dataset
    if name == "auto":
        skip_mstar = protocol.name == FOLDERS_PROTOCOL
        name = protocol.dataset or detect_dataset(listing, skip_mstar=skip_mstar)
    dataset_class = get_registered("data set", DATASETS, name)
    arguments = get_dataset_arguments(data)
    if dataset_class is Sample and data.channels != "magnitude":
        arguments.setdefault("rendering", "complex")  # Only SAMPLE's `.mat` files have phase.
    signature = inspect.signature(dataset_class)
    if polarisations and "polarisations" in signature.parameters:
        arguments.setdefault("polarisations", polarisations)
    try:
        signature.bind(listing, **arguments)
    except TypeError as error:
        raise UserError(
            f"The data settings are invalid for {dataset_class.title or name}: {error}."
        ) from error
    return name, dataset_class(listing, **arguments)


def select_chips(
    dataset: Dataset, protocol: Protocol, parts: Sequence[str] = SPLIT_NAMES
) -> Selection:
    """Apply `protocol` to `dataset`, and add the dataset's notes and polarisations."""
    selection = protocol.select(dataset, parts)
    read_errors = [f"Failed to read: {error}" for error in dataset.folder.errors]
    texts = dataset.notes + dataset.remarks(selection) + read_errors
    selection.notes += [create_note(NoteKind.DATA, text) for text in texts]
    selection.polarisations = dataset.polarisations
    return selection


def _load_selection(
    data: Data,
    protocol: Protocol,
    split_names: Sequence[str],
    polarisations: list[str] | None,
    *,
    as_format_2: bool,
) -> _DatasetSelection:
    """Open the dataset and apply the protocol.

    A `data.unlabelled` directory inside `data.root` is excluded, so that its labels are not used
    in training. It is included if it is a split directory, or if the protocol requires it or
    tests on it.
    """

    def build_selection(*excluded_directories: Path) -> _DatasetSelection:
        listing = None if data.root == SIMULATED else open_data_root(data, excluded_directories)
        name, dataset = open_dataset(data, protocol, listing, polarisations)
        dataset.is_format_2 = as_format_2
        selection = select_chips(dataset, protocol, split_names)
        return _DatasetSelection(name, dataset, hold_out_classes(selection, data.unknown_classes))

    # `pool` is absolute if `data.unlabelled` is a path, and relative if it is unset or `rest`.
    pool = Path(data.unlabelled or UNLABELLED_REST)
    is_inside = pool.is_absolute() and pool.resolve().is_relative_to(Path(str(data.root)).resolve())
    if not is_inside or parse_split_name(pool.name) or is_cdrom_layout_directory(pool.name):
        return build_selection()
    try:
        without_pool = build_selection(pool)
    except UserError:
        return build_selection()
    with suppress(UserError):
        with_pool = build_selection()
        if with_pool.selection.list_paths("test") != without_pool.selection.list_paths("test"):
            return with_pool
    return without_pool


def attach_masks(dataset: Dataset, selection: Selection, data: Data, *, required: bool) -> str:
    """Set `Chip.mask` for the chips of `selection` that have a file in `data.masks`.

    Returns:
        The mask source: `files`, `derived` or `simulated`.

    Raises:
        UserError: If `required` is true and no file in `data.masks` matches a chip.
    """
    mask_directory = get_mask_directory(data)
    if mask_directory:
        mask_files = dataset.find_masks(selection.chips, mask_directory)
        for chip, mask_file in zip(selection.chips, mask_files, strict=True):
            chip.mask = chip.mask or mask_file
    if dataset.simulated:
        return DERIVED_MASKS if data.masks == DERIVED_MASKS else SIMULATED
    has_custom_mask_reader = type(dataset).read_mask is not Dataset.read_mask
    if has_custom_mask_reader or any(chip.mask for chip in selection.chips):
        return "files"
    if mask_directory and required:
        raise UserError(
            f"No mask in {mask_directory} matches any of the chips. "
            f"{explain_missing_masks(mask_directory)} "
            "Or set data.masks=derived to derive masks from the images."
        )
    return "files" if mask_directory else DERIVED_MASKS


def create_split(selection: Selection, rows: np.ndarray, **fields: Any) -> Split:
    """Create a `Split` from `rows` of `selection`. Chips that are `UNSPLIT` all go into `test`.

    Args:
        selection: The chips and their split names.
        rows: The row indices to use.
        **fields: The remaining fields of `Split`.
    """
    split_names = np.array(selection.parts)[rows]
    labels = selection.labels
    classes = sorted({labels[row] for row in rows[split_names != "unknown"]})
    class_indices = {name: index for index, name in enumerate(classes)}
    return Split(
        classes=classes,
        labels=np.array([class_indices.get(label, -1) for label in labels]),
        train=rows[split_names == "train"],
        val=rows[split_names == "val"],
        test=rows[(split_names == "test") | (split_names == UNSPLIT)],
        unknown=rows[split_names == "unknown"],
        undrawn=rows[split_names == UNLABELLED_SPLIT],
        selection=selection,
        **fields,
    )


def load_chips(
    data: Data,
    protocol: str,
    get_window_size: Callable[[int], int] = lambda crop_size: crop_size,
    *,
    masks: bool = False,
    split_names: Sequence[str] = SPLIT_NAMES,
    polarisations: list[str] | None = None,
    is_lenient: bool = False,
    transposed: bool = False,
    as_format_2: bool = False,
) -> Split:
    """Select, decode and deduplicate a protocol's chips, without any random splitting.

    Args:
        data: The data settings.
        protocol: The protocol's name or file path.
        get_window_size: Maps the crop size to the size of the centred window stored per chip.
        masks: True to load masks.
        split_names: The names of the required splits. A protocol may return others too.
        polarisations: The model's polarisations, for a dataset that can select them.
        is_lenient: True if an unknown intensity scale is estimated later; see `decode_chip`.
        transposed: The model's `NetworkSpec.transposed`.
        as_format_2: True to parse directory layouts and detect duplicates as the releases with
            checkpoint format 2 did.
    """
    resolved_data = resolve_data_paths(data)
    loaded_protocol = load_protocol(protocol, data)
    data = resolved_data
    name, dataset, selection = _load_selection(
        data, loaded_protocol, split_names, polarisations, as_format_2=as_format_2
    )
    if data.depression:
        for chip in selection.chips:
            if chip.metadata.get("depression") is None:
                chip.metadata = {**chip.metadata, "depression": data.depression}
    is_training = "train" in split_names
    mask_source = None
    if masks:
        mask_source = attach_masks(dataset, selection, data, required=is_training)

    pixel_settings = data.extract_pixel_settings()
    if data.shrink == "auto":
        shrink = choose_shrink_factor(dataset, selection, pixel_settings, data.crop)
    else:
        shrink = data.shrink
    if data.crop == "auto":
        crop_size, max_window_size = choose_crop_size(dataset, selection, pixel_settings, shrink)
    else:
        crop_size = data.crop
        max_window_size = sys.maxsize
    options = DecodingOptions(
        pixel_settings=pixel_settings,
        crop_size=crop_size,
        window_size=min(get_window_size(crop_size), max_window_size),
        mask_source=mask_source,
        shrink=shrink,
        is_lenient=is_lenient,
        transposed=transposed,
        rejects_power=is_training and not as_format_2,
    )
    cache_key = name, get_dataset_arguments(data), dataset.polarisations
    chips = decode_chips(dataset, selection.chips, options, cache_key)
    if mask_source == "files":
        check_alignment(chips)

    max_kind = DuplicateKind.ALTERED if as_format_2 else DuplicateKind.SIMILAR
    distinct_rows, object_ids = select_distinct_rows(chips.fingerprints, selection, data, max_kind)
    return create_split(
        selection,
        distinct_rows,
        chips=chips,
        crop=crop_size,
        objects=object_ids,
        protocol=protocol,
        source=SIMULATED if dataset.simulated else name,
        mask_source=mask_source,
        shrink=shrink,
        dataset=dataset,
    )
