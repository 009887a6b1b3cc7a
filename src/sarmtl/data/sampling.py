"""Seeded, stratified sampling of rows. It depends on the seed and the data, never on the model."""

import math
from collections.abc import Callable

import numpy as np

# Each use of the seed has an independent random stream.
TEST_STREAM = 0
SUBSET_STREAM = 1
VALIDATION_STREAM = 2
EPOCH_STREAM = 3
CALIBRATION_STREAM = 4


def group_by_class(rows: np.ndarray, labels: np.ndarray) -> list[np.ndarray]:
    """Split `rows` into one array per class, in label order."""
    sorted_rows = rows[np.argsort(labels[rows], kind="stable")]
    return np.split(sorted_rows, np.flatnonzero(np.diff(labels[sorted_rows])) + 1)


def sample_per_class(
    rows: np.ndarray,
    labels: np.ndarray,
    get_sample_size: Callable[[int], int],
    seed: int,
    stream: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Sample rows from each class. For a fixed seed, a larger sample contains a smaller one.

    Args:
        rows: The row indices to sample from.
        labels: The class index of every row.
        get_sample_size: Maps the row count of a class to the number of rows to sample.
        seed: The random seed.
        stream: One of the `*_STREAM` constants.

    Returns:
        The sampled rows and the remaining rows, both sorted.
    """
    generator = np.random.default_rng([seed, stream])
    sampled_rows = np.concatenate(
        [
            generator.permutation(class_rows)[: get_sample_size(len(class_rows))]
            for class_rows in group_by_class(rows, labels)
        ]
    )
    return np.sort(sampled_rows), np.setdiff1d(rows, sampled_rows)


def hold_out_objects(
    rows: np.ndarray,
    labels: np.ndarray,
    objects: np.ndarray,
    fraction: float,
    seed: int,
    stream: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Hold out a random `fraction` of the objects of each class.

    All images of one object stay together. A class with at least two objects is in both subsets.

    Returns:
        The held-out rows and the remaining rows.
    """

    def get_sample_size(object_count: int) -> int:
        return min(max(round(object_count * fraction), 1), object_count - 1)

    _, first_indices = np.unique(objects[rows], return_index=True)
    first_rows = np.sort(rows[first_indices])
    sampled_rows, _ = sample_per_class(first_rows, labels, get_sample_size, seed, stream)
    is_held_out = np.isin(objects[rows], objects[sampled_rows])
    return rows[is_held_out], rows[~is_held_out]


def sample_epoch_order(
    rows: np.ndarray, labels: np.ndarray, crop_count: int, *, balance: bool, seed: int, epoch: int
) -> np.ndarray:
    """Return at least `crop_count` shuffled rows, equally many per class if `balance` is true.

    No chip is sampled twice until every chip of its class has been sampled.
    """
    generator = np.random.default_rng([seed, EPOCH_STREAM, epoch])
    pools = group_by_class(rows, labels) if balance else [rows]
    crops_per_pool = math.ceil(crop_count / len(pools))
    samples = [np.resize(generator.permutation(pool), crops_per_pool) for pool in pools]
    return generator.permutation(np.concatenate(samples))


def subsample_evenly(rows: np.ndarray, max_count: int) -> np.ndarray:
    """Return at most `max_count` evenly spaced elements of `rows`."""
    count = min(max_count, len(rows))
    indices = ((np.arange(count) + 0.5) * len(rows) / max(count, 1)).astype(int)
    return np.asarray(rows[indices])
