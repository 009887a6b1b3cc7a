"""Match the classes of a data set to those of a trained model, by name."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sarmtl.data.split import Split
from sarmtl.datasets import normalise_class_name


def find_class_indices(classes: Sequence[str], names: Sequence[str]) -> np.ndarray:
    """Return the index of each name in `classes`, or -1. Spellings like BRDM_2 and BRDM2 match."""
    normalised_classes = [normalise_class_name(name) for name in classes]
    indices = {
        name: index
        for index, name in enumerate(normalised_classes)
        if normalised_classes.count(name) == 1
    }
    indices |= {name: index for index, name in enumerate(classes)}
    return np.array(
        [indices.get(name, indices.get(normalise_class_name(name), -1)) for name in names]
    )


def prepend_classes(split: Split, classes: Sequence[str]) -> Split:
    """Return `split` relabelled with `classes`, followed by its classes that match none of them."""
    indices = find_class_indices(classes, split.classes)
    new_classes = [name for name, index in zip(split.classes, indices, strict=True) if index < 0]
    indices[indices < 0] = len(classes) + np.arange(len(new_classes))
    labels = np.where(split.labels < 0, -1, indices[split.labels])
    return replace(split, classes=[*classes, *new_classes], labels=labels)
