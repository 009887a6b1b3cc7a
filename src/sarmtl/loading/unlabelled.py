"""List chips for prediction, which requires no labels and no specific directory layout."""

from collections.abc import Iterable
from pathlib import Path
from typing import override

from sarmtl.data.chip import Chip
from sarmtl.data.dataset import Dataset, Folder
from sarmtl.data.protocol import FOLDERS_PROTOCOL, PredefinedSplit
from sarmtl.datasets import DATASETS
from sarmtl.datasets.folders import ImageFileDataset, create_chip
from sarmtl.datasets.image_files import CLUTTER_SCENE_REASON, ImageFile, find_image_files
from sarmtl.datasets.mstar.names import parse_depression
from sarmtl.datasets.sentinel import MANIFEST
from sarmtl.loading.splits import open_dataset
from sarmtl.plugins import load_plugins
from sarmtl.settings import Data


class UnlabelledImages(ImageFileDataset):
    """All images in a directory or archive, or a single file regardless of its name."""

    includes_scenes = False
    """True to list MSTAR's clutter scenes instead of skipping them."""

    def _list_image_files(self) -> list[ImageFile]:
        files = self.folder.files
        if self.root.is_file() and self.root.suffix.lower() != ".zip":
            return find_image_files(files, []) or [ImageFile(file) for file in files]
        image_files = find_image_files(files, self.passed_over, keep_arrays=True)
        if self.includes_scenes:
            skipped_files = []
            for file, reason in self.passed_over:
                if reason == CLUTTER_SCENE_REASON:
                    image_files.append(ImageFile(file))
                else:
                    skipped_files.append((file, reason))
            self.passed_over = skipped_files
        return image_files

    @override
    def chips(self) -> Iterable[Chip]:
        for image_file in self._list_image_files():
            chip = create_chip(image_file)
            chip.label = None
            if not chip.metadata:  # Without a header, the path may still give the depression.
                chip.metadata = {"depression": parse_depression(chip.file.parts)}
            yield chip


def open_unlabelled_datasets(
    data: Data, polarisations: list[str] | None, *, includes_scenes: bool = False
) -> list[Dataset]:
    """Open datasets that together cover all chips under `data.root`.

    Each registered dataset reads the files that it selects. The remaining files are read as
    plain images.

    Args:
        data: The data settings, with the root path and any dataset arguments.
        polarisations: The model's polarisations, if known.
        includes_scenes: True to list MSTAR's clutter scenes too.
    """

    def open_named_dataset(name: str, listing: Folder) -> Dataset:
        if name == FOLDERS_PROTOCOL:
            images = UnlabelledImages(listing, data.variable)
            images.includes_scenes = includes_scenes
            return images
        settings = data.model_copy(update={"dataset": name})
        _, dataset = open_dataset(settings, PredefinedSplit(), listing, polarisations)
        dataset.labelled = False
        return dataset

    root = Path(str(data.root))
    full_listing = Folder(root.parent if root.name == MANIFEST else root)
    if data.dataset != "auto":
        return [open_named_dataset(data.dataset, full_listing)]
    load_plugins()
    datasets = []
    remaining = full_listing
    for name in reversed(DATASETS):
        if name in ("mstar", FOLDERS_PROTOCOL) or not remaining.files:
            continue
        if files := DATASETS[name].select_files(remaining):
            datasets.append(open_named_dataset(name, full_listing.restrict(files)))
            selected_files = set(files)
            remaining_files = [file for file in remaining.files if file not in selected_files]
            remaining = full_listing.restrict(remaining_files)
    if remaining.files or not datasets:
        datasets.append(open_named_dataset(FOLDERS_PROTOCOL, remaining))
    datasets[0].folder.errors = full_listing.errors
    return datasets


def list_unlabelled_chips(
    data: Data, polarisations: list[str] | None, *, includes_scenes: bool = False
) -> dict[Dataset, list[Chip]]:
    """Return the chips of each dataset that `open_unlabelled_datasets` opens.

    Raises:
        UserError: If there are no chips.
    """
    datasets = open_unlabelled_datasets(data, polarisations, includes_scenes=includes_scenes)
    chips_by_dataset = {dataset: list(dataset.chips()) for dataset in datasets}
    if any(chips_by_dataset.values()):
        return chips_by_dataset
    return {datasets[0]: datasets[0].records}  # `records` raises the error for an empty dataset.
