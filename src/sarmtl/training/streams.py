"""The data that a training method receives: streams of batches with their views, and chips."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from sarmtl.settings import Augment
from sarmtl.transforms.augmentation import Batch

LABELLED = "labelled"
UNLABELLED = "unlabelled"

ViewName = Literal["strong", "weak", "plain"]
Batches = Mapping[str, list[Batch]]
"""For each stream's name, one batch per view. All views of a stream show the same chips."""

_KEY_SEPARATOR = "/"


@dataclass(frozen=True)
class Stream:
    """A request for batches of labelled or of unlabelled chips.

    Attributes:
        views: The augmentation of each view. `strong` is all of the run's augmentation, `weak` is
            only its shift and flip, and `plain` is the centre crop. The first view of the labelled
            stream must be `strong`.
    """

    views: tuple[ViewName, ...] = ("strong",)


@dataclass(frozen=True)
class TrainingChips:
    """All training chips, without augmentation and without the labels of the unlabelled ones.

    Attributes:
        windows: The labelled chips followed by the unlabelled chips, (N, C, W, W). The network's
            input is the centre crop of a window.
        labels: The class index of each labelled chip.
        pseudo_labels: The class index that each unlabelled chip is trained with, or -1.
    """

    windows: np.ndarray
    labels: np.ndarray
    pseudo_labels: np.ndarray


def select_augmentation(view: ViewName, settings: Augment) -> Augment:
    """Return the part of the run's augmentation `settings` that `view` applies."""
    if view == "strong":
        return settings
    if view == "weak":
        return Augment(shift=settings.shift, flip=settings.flip)
    return Augment()


def prefix_keys(batch: Batch, stream_name: str, view_index: int) -> Batch:
    """Return `batch` with keys that identify its stream and view, for merging into one batch."""
    return {
        _KEY_SEPARATOR.join([stream_name, str(view_index), key]): tensor
        for key, tensor in batch.items()
    }


def separate_streams(merged_batch: Batch, streams: Mapping[str, Stream]) -> Batches:
    """Undo `prefix_keys`. Keys without a prefix belong to the first labelled view."""
    batches: dict[str, list[Batch]] = {
        name: [{} for _ in stream.views] for name, stream in streams.items()
    }
    for merged_key, tensor in merged_batch.items():
        if _KEY_SEPARATOR in merged_key:
            stream_name, view_index, key = merged_key.split(_KEY_SEPARATOR, 2)
            batches[stream_name][int(view_index)][key] = tensor
        else:
            batches[LABELLED][0][merged_key] = tensor
    return batches
