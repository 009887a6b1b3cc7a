"""A perceptual hash (signature) of an image's texture, and a similarity search over signatures.

Speckle is unique to each image. Other images of a vehicle share its bright returns, but not the
pattern of cells that are brighter than their neighbours. That pattern is robust to lossy
compression and to any change of gain or contrast.

A signature has six grids. One covers the centre, and is robust to centre cropping and padding.
One covers the whole image, and is robust to resizing. The other four, called echo grids, are each
centred on one of the brightest scatterers (echoes), and are robust to shifts and to other crops of
the same scene.
"""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np
from PIL import Image

from sarmtl.data.cropping import compute_crop_slices

SIGNATURE_SHAPE = (6, 16, 16)
# Indices into the first axis of a signature.
CENTRE_GRID = 0
WHOLE_IMAGE_GRID = 1
ECHO_GRIDS = slice(2, None)

_CELL_COUNT = SIGNATURE_SHAPE[1] * SIGNATURE_SHAPE[2]
_PADDED_GRID_SIZE = SIGNATURE_SHAPE[1] + 2  # Includes a border of one cell.

# Lengths in pixels.
_CENTRE_SIZE = 64
_ECHO_WINDOW_SIZE = 256
_ECHO_CELL_SIZE = 2
_ECHO_BLUR_SIGMA = 2
_ECHO_SUPPRESSION_RADIUS = 10
_MIN_IMAGE_SIZE = 12  # Smaller images match by chance.
_MAX_IMAGE_SIZE = 4096

_MAX_CONTRAST = 4  # Clipping gives a bright target no more weight than the clutter.
_FLAT_CONTRAST_THRESHOLD = 1e-4  # A cell with less absolute contrast counts as flat.
_MAX_CANDIDATES_PER_BUCKET = 8
_MAX_DIFFERING_SIGN_FRACTION = 0.33
_CHUNK_SIZE = 8192
_CORRELATION_CHUNK_SIZE = 256  # The grids of this many pairs fit in the CPU cache.
_MAX_PENDING_PAIR_COUNT = 2**22  # Limits the memory of the candidates that await verification.


@lru_cache(maxsize=4096)
def _build_pooling_matrices(size: int) -> np.ndarray:
    """Return the weights (2, 18, size) that pool an axis into the centre and whole-image grids."""
    identity = Image.fromarray(np.eye(size, dtype=np.float32))
    centre_size = min(size, _CENTRE_SIZE)
    output_size = size, _PADDED_GRID_SIZE
    top = (size - centre_size) // 2
    centre = identity.resize(output_size, Image.Resampling.BOX, (0, top, size, top + centre_size))
    return np.array([centre, identity.resize(output_size, Image.Resampling.BILINEAR)])


@lru_cache(maxsize=_ECHO_WINDOW_SIZE)
def _build_blur_matrix(size: int) -> np.ndarray:
    """Return the weights (size, size) of a Gaussian blur along one axis."""
    offsets = np.arange(size)[:, None] - np.arange(size)
    weights = np.exp(-((offsets / _ECHO_BLUR_SIGMA) ** 2) / 2)
    weights[weights < 1e-4] = 0  # Denormal numbers would slow down the matrix product.
    return np.asarray(weights / weights.sum(1, keepdims=True), np.float32)


def _extract_echo_grids(image: np.ndarray) -> np.ndarray:
    """Return the grids (4, 18, 18) centred on the brightest echoes, with NaN outside the image."""
    window_slices, _ = compute_crop_slices(image.shape, _ECHO_WINDOW_SIZE)
    window = image[window_slices].astype(np.float32)
    levels = np.sqrt(window / (window.mean() or 1))
    blurred = _build_blur_matrix(len(levels)) @ levels @ _build_blur_matrix(levels.shape[1]).T
    patch_size = _PADDED_GRID_SIZE * _ECHO_CELL_SIZE
    margin = patch_size // 2
    padded = np.full(np.add(levels.shape, patch_size), np.nan, np.float32)
    padded[margin:-margin, margin:-margin] = levels
    radius = _ECHO_SUPPRESSION_RADIUS
    patches = []
    for _ in range(SIGNATURE_SHAPE[0] - ECHO_GRIDS.start):
        row, column = divmod(int(blurred.argmax()), blurred.shape[1])
        top = max(row - radius, 0)
        left = max(column - radius, 0)
        blurred[top : row + radius + 1, left : column + radius + 1] = -1  # Non-maximum suppression.
        patches.append(padded[row : row + patch_size, column : column + patch_size])
    cells = np.reshape(
        patches, (len(patches), _PADDED_GRID_SIZE, _ECHO_CELL_SIZE, -1, _ECHO_CELL_SIZE)
    )
    return np.asarray(cells.sum(2).sum(3) / _ECHO_CELL_SIZE**2)


def compute_signature(image: np.ndarray) -> np.ndarray:
    """Compute the quantised contrast between each grid cell and its four neighbours.

    Args:
        image: Magnitudes of shape (H, W).

    Returns:
        An int8 array of shape `SIGNATURE_SHAPE`. A mostly flat grid is uninformative, and is
        all zeros.
    """
    signature = np.zeros(SIGNATURE_SHAPE, np.int8)
    if min(image.shape) < _MIN_IMAGE_SIZE or max(image.shape) > _MAX_IMAGE_SIZE:
        return signature
    row_weights, column_weights = map(_build_pooling_matrices, image.shape)
    grids = row_weights @ image.astype(np.float32) @ column_weights.transpose(0, 2, 1)
    grids = np.concatenate([np.sqrt(grids / (grids.mean() or 1)), _extract_echo_grids(image)])
    neighbour_sums = (
        grids[:, :-2, 1:-1] + grids[:, 2:, 1:-1] + grids[:, 1:-1, :-2] + grids[:, 1:-1, 2:]
    )
    contrasts = grids[:, 1:-1, 1:-1] - neighbour_sums / 4
    contrasts[np.isnan(contrasts)] = 0
    for grid, contrast in zip(signature, contrasts, strict=True):
        sorted_contrasts = np.sort(np.abs(contrast), axis=None)
        flat_count = int(sorted_contrasts.searchsorted(_FLAT_CONTRAST_THRESHOLD))
        if flat_count < _CELL_COUNT * 2 / 3:
            # Scale the median absolute contrast of the non-flat cells to 2 quantisation levels.
            median = sorted_contrasts[(flat_count + _CELL_COUNT) // 2]
            grid[:] = np.rint(contrast * (2 / median)).clip(-_MAX_CONTRAST, _MAX_CONTRAST)
    return signature


def pack_signatures(signatures: np.ndarray) -> np.ndarray:
    """Pack `signatures` into two cells per byte, for storage in a checkpoint."""
    levels = (signatures + _MAX_CONTRAST).astype(np.uint8)
    return np.asarray(levels[:, ::2] << 4 | levels[:, 1::2])


def unpack_signatures(packed: np.ndarray) -> np.ndarray:
    """Restore signatures from the output of `pack_signatures`."""
    levels = np.stack([packed >> 4, packed & 15], 2).reshape(len(packed), *SIGNATURE_SHAPE)
    return levels.astype(np.int8) - np.int8(_MAX_CONTRAST)


def generate_orientations(grids: np.ndarray) -> Iterator[np.ndarray]:
    """Yield `grids` (N, 16, 16) unchanged, then in the seven other rotations and reflections."""
    for reflection in grids, grids[:, :, ::-1]:
        for rotation in range(4):
            yield np.rot90(reflection, rotation, (1, 2))


def compute_correlations(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the cosine similarity of corresponding grids, or 0 where either is all zeros."""
    a = first.reshape(-1, _CELL_COUNT).astype(np.float32)
    b = second.reshape(-1, _CELL_COUNT).astype(np.float32)
    return np.asarray(np.vecdot(a, b) / np.sqrt(np.vecdot(a, a) * np.vecdot(b, b)).clip(1))


def _merge_pair_codes(code_arrays: list[np.ndarray]) -> np.ndarray:
    """Return the distinct values of `code_arrays` in increasing order."""
    # Sorting is much faster here than np.unique, which hashes.
    sorted_codes = np.sort(np.concatenate([np.empty(0, np.int64), *code_arrays]))
    return np.asarray(sorted_codes[np.diff(sorted_codes, prepend=-1) > 0])


class SignatureIndex:
    """A locality-sensitive hash index that finds similar grids without comparing all pairs.

    Each round assigns the grids to buckets by the signs of a few cells, and compares only grids
    in the same bucket. Duplicates agree in nearly all signs, so they collide in some round.
    """

    def __init__(self, grids: np.ndarray, round_count: int) -> None:
        """Hash the grids that are not all zeros.

        Args:
            grids: The grids to index, of shape (N, 16, 16).
            round_count: The number of hash functions. More rounds miss fewer weak matches.
        """
        self.grids = grids
        self.rows = np.flatnonzero(grids.any((1, 2)))
        # Use about four buckets per grid, within 2**10 to 2**21 buckets.
        bit_count = int(np.clip(np.log2(len(self.rows) + 1) + 2, 10, 21))
        generator = np.random.default_rng(0)
        self.weights = np.zeros((round_count, _CELL_COUNT), np.float32)
        for round_weights in self.weights:
            cell_indices = generator.choice(_CELL_COUNT, bit_count, replace=False)
            round_weights[cell_indices] = 2 ** np.arange(bit_count)
        self.signs, self.buckets = self._hash_grids(grids[self.rows], round_count)
        self.bucket_count = 1 << bit_count

    def _hash_grids(self, grids: np.ndarray, round_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the sign bits as uint64 (4, N), and the bucket indices (round_count, N)."""
        is_positive = grids.reshape(-1, _CELL_COUNT) > 0
        buckets = [
            (self.weights[:round_count] @ chunk.T.astype(np.float32)).astype(np.int32)
            for chunk in np.array_split(is_positive, len(grids) // _CHUNK_SIZE + 1)
        ]
        signs = np.packbits(is_positive, 1).view(np.uint64).T.copy()
        return signs, np.concatenate(buckets, 1)

    def _find_collisions(
        self, query_buckets: np.ndarray, stored_buckets: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the query indices and stored indices of the candidate pairs of one round."""
        bucket_sizes = np.bincount(stored_buckets, minlength=self.bucket_count)
        bucket_starts = bucket_sizes.cumsum() - bucket_sizes
        candidate_counts = np.minimum(bucket_sizes[query_buckets], _MAX_CANDIDATES_PER_BUCKET)
        candidate_starts = candidate_counts.cumsum() - candidate_counts
        query_indices = np.repeat(np.arange(len(query_buckets)), candidate_counts)
        offsets = bucket_starts[query_buckets] - candidate_starts
        sorted_indices = offsets[query_indices] + np.arange(len(query_indices))
        return query_indices, np.argsort(stored_buckets)[sorted_indices]

    def _generate_candidates(
        self, grids: np.ndarray, min_correlation: float, round_count: int
    ) -> Iterator[np.ndarray]:
        """Yield arrays of candidate pairs, coded as query row × grid count + indexed row."""
        query_rows = np.flatnonzero(grids.any((1, 2)))
        signs, buckets = self._hash_grids(grids[query_rows], round_count)
        # Prefilter by Hamming distance. A higher `min_correlation` allows fewer differing signs.
        max_distance = _CELL_COUNT * min(_MAX_DIFFERING_SIGN_FRACTION, 1.08 - min_correlation)
        pending_codes = []
        for query_buckets, stored_buckets in zip(buckets, self.buckets, strict=False):
            query_indices, stored_indices = self._find_collisions(query_buckets, stored_buckets)
            hamming_distances = np.zeros(len(query_indices), np.uint16)
            for query_words, stored_words in zip(signs, self.signs, strict=True):
                hamming_distances += np.bitwise_count(
                    query_words[query_indices] ^ stored_words[stored_indices]
                )
            is_close = hamming_distances < max_distance
            query_codes = query_rows[query_indices[is_close]] * len(self.grids)
            pending_codes.append(query_codes + self.rows[stored_indices[is_close]])
            if sum(map(len, pending_codes)) > _MAX_PENDING_PAIR_COUNT:
                yield _merge_pair_codes(pending_codes)
                pending_codes = []
        yield _merge_pair_codes(pending_codes)

    def _correlate_pairs(
        self, grids: np.ndarray, codes: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the pairs (M, 2) that `codes` stand for, and their correlations (M,)."""
        pairs = np.stack(np.divmod(codes, max(len(self.grids), 1)), 1)
        correlations = [
            compute_correlations(grids[chunk[:, 0]], self.grids[chunk[:, 1]])
            for chunk in np.array_split(pairs, len(pairs) // _CORRELATION_CHUNK_SIZE + 1)
        ]
        return pairs, np.concatenate(correlations)

    def search(
        self, grids: np.ndarray, min_correlation: float, round_count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Find the indexed grids that correlate with the query `grids`.

        Args:
            grids: The query grids, of shape (N, 16, 16).
            min_correlation: The minimum correlation of a match.
            round_count: The number of the index's rounds to use.

        Returns:
            The pairs (query row, indexed row) of shape (M, 2), and their correlations (M,).
        """
        matching_codes = []
        for codes in self._generate_candidates(grids, min_correlation, round_count):
            _, correlations = self._correlate_pairs(grids, codes)
            matching_codes.append(codes[correlations >= min_correlation])
        return self._correlate_pairs(grids, _merge_pair_codes(matching_codes))
