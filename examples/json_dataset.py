"""A data set of `.npy` images, each with a JSON sidecar such as {"class": "T72", "heading": 12}.

SARMTL_PLUGINS=examples/json_dataset.py python -m sarmtl.train \
    experiment=custom data.dataset=json data.root=DIR
"""

import json
from collections.abc import Iterator

import numpy as np

from sarmtl.datasets import DATASETS, Chip, Dataset


class JsonLabelled(Dataset):
    """NumPy images with their labels and azimuths in JSON files."""

    def chips(self) -> Iterator[Chip]:
        """Yield one record per image, without reading its pixels."""
        for path in sorted(self.root.rglob("*.npy")):
            sidecar = json.loads(path.with_suffix(".json").read_bytes())
            yield Chip(path, label=sidecar["class"], metadata={"azimuth": sidecar.get("heading")})

    def read(self, chip: Chip) -> np.ndarray:
        """Load the pixels of `chip`."""
        return np.load(chip.path)


DATASETS["json"] = JsonLabelled
