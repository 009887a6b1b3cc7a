"""Label propagation over a k-nearest-neighbour graph of chips.

Memory use is linear, not quadratic, in the number of chips.
"""

from collections.abc import Iterator

import numpy as np
import torch
from scipy import sparse
from scipy.sparse.linalg import cg
from torch import Tensor
from torch.nn import functional

_MAX_BLOCK_ELEMENTS = 2**23  # Maximum number of similarities held in memory at once.
_HUBNESS_NEIGHBOUR_COUNT = 10
_NON_MUTUAL_EDGE_WEIGHT = 0.1  # Relative weight of an edge that exists in only one direction.
_DISTANCE_EXPONENT = 5  # An edge's weight falls with this power of its cosine distance.
_ABSORPTION_RATE = 2e-4  # Fraction of the label mass that a chip of mean degree absorbs per step.

_MAX_DESCRIPTOR_IMAGE_SIZE = 56
_MAX_PCA_COMPONENTS = 128
_MAX_PCA_SAMPLES = 4096
_DESCRIPTOR_BATCH_SIZE = 256


def compute_pixel_descriptors(magnitudes: Tensor) -> Tensor:
    """Compute descriptors that are similar for chips of one vehicle at nearby azimuths.

    The descriptors are the leading principal components of the downsampled fourth root of the
    magnitudes. They include shadow and clutter, which successive frames of a flight pass share.

    Args:
        magnitudes: Uncropped windows of shape (N, bands, W, W).

    Returns:
        Unit vectors of shape (N, components).
    """
    image_size = min(magnitudes.shape[-1] // 2, _MAX_DESCRIPTOR_IMAGE_SIZE)

    def preprocess_windows(windows: Tensor) -> Tensor:
        fourth_roots = windows.float().sqrt().sqrt_()
        resized = functional.interpolate(fourth_roots, image_size, mode="bilinear", antialias=True)
        vectors = resized.flatten(1)
        return functional.normalize(vectors - vectors.mean(1, keepdim=True))

    stride = len(magnitudes) // _MAX_PCA_SAMPLES + 1
    sample_batches = magnitudes[::stride].split(_DESCRIPTOR_BATCH_SIZE)
    sample = torch.cat([preprocess_windows(batch) for batch in sample_batches])
    mean = sample.mean(0)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        rank = min(_MAX_PCA_COMPONENTS, *sample.shape)
        _, _, right_singular_vectors = torch.svd_lowrank((sample - mean).cpu(), rank, niter=3)
    components = right_singular_vectors.to(mean.device)
    projections = [
        (preprocess_windows(batch) - mean) @ components
        for batch in magnitudes.split(_DESCRIPTOR_BATCH_SIZE)
    ]
    return functional.normalize(torch.cat(projections))


def generate_similarity_blocks(queries: Tensor, keys: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Compute `queries @ keys.T` in blocks of rows.

    All blocks share one buffer, so each overwrites the previous one. Allocating a new block each
    time, with small results retained in between, can fragment the heap until it is as large as the
    full matrix.

    Yields:
        The index of the block's first row, and the block.
    """
    rows_per_block = min(max(_MAX_BLOCK_ELEMENTS // len(keys), 1), len(queries))
    buffer = queries.new_empty(rows_per_block, len(keys))
    for start in range(0, len(queries), rows_per_block):
        batch = queries[start : start + rows_per_block]
        yield start, torch.mm(batch, keys.T, out=buffer[: len(batch)])


def find_nearest_neighbours(vectors: Tensor, neighbour_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Find the nearest neighbours of each vector, excluding the vector itself.

    Hubs, which are similar to many vectors, are penalised by cross-domain similarity local scaling
    (CSLS, Conneau et al. 2018).

    Args:
        vectors: Unit vectors of shape (N, D).
        neighbour_count: Number of neighbours per vector, capped at N - 1.

    Returns:
        The neighbours' row indices and cosine distances, each (N, neighbour_count), nearest first.
    """
    # CSLS re-ranks only the most similar candidates, four per requested neighbour.
    candidate_count = min(max(4 * neighbour_count, _HUBNESS_NEIGHBOUR_COUNT), len(vectors) - 1)
    block_results = []
    for start, block in generate_similarity_blocks(vectors, vectors):
        block.diagonal(start).fill_(-torch.inf)
        block_results.append(block.topk(candidate_count))
    similarities = torch.cat([result.values for result in block_results])
    candidates = torch.cat([result.indices for result in block_results])
    hubness = similarities[:, :_HUBNESS_NEIGHBOUR_COUNT].mean(1)
    scores = 2 * similarities - hubness[candidates]
    best_columns = scores.topk(min(neighbour_count, candidate_count)).indices
    distances = 1 - similarities.gather(1, best_columns)
    return candidates.gather(1, best_columns).numpy(force=True), distances.numpy(force=True)


def build_affinity_matrix(vectors: Tensor, neighbour_count: int) -> sparse.csr_array:
    """Return the symmetric edge weights (N, N) of the graph of the unit `vectors` (N, D).

    Edges that are longer than the median distance to a nearest neighbour are weak, so the label of
    an isolated chip, such as one of a rare class, hardly spreads to the chips of other classes.
    """
    neighbours, distances = find_nearest_neighbours(vectors, neighbour_count)
    chip_count, neighbour_count = neighbours.shape
    distances = distances.astype(float).clip(1e-6)
    closeness = (np.median(distances[:, 0]) / distances).clip(max=1) ** _DISTANCE_EXPONENT
    weights = closeness / np.arange(1, neighbour_count + 1)
    row_starts = np.arange(chip_count + 1) * neighbour_count
    edges = sparse.csr_array(
        (weights.ravel(), neighbours.ravel(), row_starts), (chip_count, chip_count)
    )
    return (
        _NON_MUTUAL_EDGE_WEIGHT * (edges + edges.T)
        + (1 - _NON_MUTUAL_EDGE_WEIGHT) * (edges * edges.T).sqrt()
    )


def propagate_labels(affinity: sparse.csr_array, seeds: np.ndarray) -> np.ndarray:
    """Propagate label mass by a partially absorbing random walk (Wu et al. 2012).

    Args:
        affinity: Result of `build_affinity_matrix`.
        seeds: Initial label mass of each chip, (N, classes).

    Returns:
        The fraction of each class's mass that each chip absorbs, (N, classes).
    """
    degrees = affinity.sum(1)
    diagonal = degrees + _ABSORPTION_RATE * degrees.mean()
    system = sparse.diags_array(diagonal, format="csr") - affinity
    preconditioner = sparse.diags_array(1 / diagonal)
    solutions = [cg(system, class_seeds, rtol=1e-6, M=preconditioner)[0] for class_seeds in seeds.T]
    scores = np.stack(solutions, 1).clip(0)
    return np.asarray(scores / scores.sum(0))
