"""Built-in datasets, with their naming conventions, directory layouts and protocols."""

from sarmtl.data.chip import Chip
from sarmtl.data.dataset import Dataset, Folder
from sarmtl.datasets.folders import ClassFolders
from sarmtl.datasets.image_folder import ImageFolder
from sarmtl.datasets.mstar.dataset import Mstar
from sarmtl.datasets.mstar.names import match_class_name
from sarmtl.datasets.opensarship import OpenSarShip
from sarmtl.datasets.sample import Sample
from sarmtl.datasets.sentinel import Sentinel1
from sarmtl.datasets.stacks import Stacks
from sarmtl.datasets.table import Table

__all__ = ["DATASETS", "Chip", "Dataset", "Folder"]

DATASETS: dict[str, type[Dataset]] = {
    "folders": ClassFolders,
    "mstar": Mstar,
    "stacks": Stacks,
    "image_folder": ImageFolder,
    "sentinel1": Sentinel1,
    "opensarship": OpenSarShip,
    "sample": Sample,
    "table": Table,
}
"""Registry for `data.dataset`. With `auto`, the entries are tried in reverse order."""


def normalise_class_name(label: str) -> str:
    """Return the canonical class name if `label` is a spelling of one, otherwise `label`."""
    return match_class_name(label) or label
