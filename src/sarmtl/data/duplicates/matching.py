"""Duplicate image detection, shared by scanning, training, evaluation and transfer learning."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple, Self

import numpy as np

from sarmtl.data.duplicates import perceptual_hash
from sarmtl.data.duplicates.object_keys import ObjectKey
from sarmtl.data.duplicates.perceptual_hash import CENTRE_GRID, ECHO_GRIDS, WHOLE_IMAGE_GRID
from sarmtl.fingerprints import compute_array_fingerprint
from sarmtl.io.cache import Arrays, load_or_build_arrays

# Marks a chip name whose vehicle serial number is a default, so the name may not be unique.
ASSUMED_SERIAL_SUFFIX = "?"

# Distinct MSTAR chips correlate by up to 0.80 on the centre grid and 0.90 on the whole-image grid.
_MIN_DUPLICATE_CORRELATIONS = {CENTRE_GRID: 0.84, WHOLE_IMAGE_GRID: 0.94}
_MIN_CORRELATION_WITH_DIFFERENT_NAMES = 0.95
# Applies to the centre and echo grids. This is the lowest correlation between crops and renderings
# of one SAR-ACD aircraft. It is reached by 1 in 500,000 pairs of distinct MSTAR chips.
_MIN_SIMILAR_CORRELATION = 0.65

# The number of hashing rounds in each search; see `SignatureIndex`.
_CENTRE_ROUND_COUNT = 128
_ECHO_ROUND_COUNT = 64
_ALTERED_ROUND_COUNT = 24
_MIN_CACHED_IMAGE_COUNT = 1000


def compute_pixel_digest(image: np.ndarray) -> str:
    """Hash `image` independently of its gain, bit depth and lossless file format."""
    peak = float(image.max())
    if image.dtype != np.uint8 or peak != 255:
        # With an offset of 0.5, floating-point error would decide how values such as 127.5 round.
        image = (image * np.float64(255 / (peak or 1)) + 0.4871).astype(np.uint8)
    return hashlib.sha256(image.tobytes()).hexdigest()[:20]


@dataclass(frozen=True)
class ImageFingerprints:
    """The identifiers of a set of images. A checkpoint stores those of its training chips.

    Attributes:
        digests: The hash of each image's pixels, or "" if it is unknown.
        names: The dataset's name for each chip, which is the same in every rendering, or "".
        signatures: The perceptual hashes; see `perceptual_hash.compute_signature`.
        objects: The key of the object that each image shows.
    """

    digests: Sequence[str]
    names: Sequence[str]
    signatures: np.ndarray
    objects: Sequence[ObjectKey]

    def __len__(self) -> int:
        """Return the number of images."""
        return len(self.digests)

    def __add__(self, other: "ImageFingerprints") -> "ImageFingerprints":
        """Concatenate two sets of fingerprints."""
        return ImageFingerprints(
            [*self.digests, *other.digests],
            [*self.names, *other.names],
            np.concatenate([self.signatures, other.signatures]),
            [*self.objects, *other.objects],
        )

    @classmethod
    def create_blank(cls, count: int = 0) -> Self:
        """Return `count` fingerprints that match nothing."""
        blank_signatures = np.zeros((count, *perceptual_hash.SIGNATURE_SHAPE), np.int8)
        return cls([""] * count, [""] * count, blank_signatures, [ObjectKey()] * count)

    def take(self, rows: Iterable[int]) -> "ImageFingerprints":
        """Return the fingerprints at the indices `rows`."""
        rows = list(rows)
        return ImageFingerprints(
            [self.digests[row] for row in rows],
            [self.names[row] for row in rows],
            self.signatures[rows],
            [self.objects[row] for row in rows],
        )


class DuplicateKind(IntEnum):
    """The degree to which a duplicate differs from its original, in increasing order."""

    EXACT = 0  # The same pixel digest or chip name.
    LOSSY = 1  # Compressed, cropped or changed in contrast.
    ALTERED = 2  # Rotated, mirrored or resized.
    SIMILAR = 3  # Correlated speckle: another rendering or crop of the same pixels.


class Match(NamedTuple):
    """A query row and a reference row that show the same image."""

    query_row: int
    reference_row: int
    kind: DuplicateKind


def _match_keys(
    query_keys: Sequence[str], reference_keys: Sequence[str]
) -> Iterator[tuple[int, int]]:
    """Yield each query row with the first reference row that has the same non-empty key."""
    first_row_by_key: dict[str, int] = {}
    for row, key in enumerate(reference_keys):
        if key:
            first_row_by_key.setdefault(key, row)
    for row, key in enumerate(query_keys):
        if key in first_row_by_key:
            yield row, first_row_by_key[key]


def _strip_assumed_suffix(name: str) -> str:
    return name.removesuffix(ASSUMED_SERIAL_SUFFIX)


def _find_exact_matches(
    queries: ImageFingerprints, references: ImageFingerprints
) -> Iterator[Match]:
    """Yield the matches by digest or name.

    If a name contains an assumed serial, the centre grids of the signatures must also correlate.
    """
    for query_row, reference_row in _match_keys(queries.digests, references.digests):
        yield Match(query_row, reference_row, DuplicateKind.EXACT)
    query_names = [_strip_assumed_suffix(name) for name in queries.names]
    reference_names = [_strip_assumed_suffix(name) for name in references.names]
    for query_row, reference_row in _match_keys(query_names, reference_names):
        query_grid = queries.signatures[query_row, CENTRE_GRID]
        reference_grid = references.signatures[reference_row, CENTRE_GRID]
        has_assumed_serial = (
            ASSUMED_SERIAL_SUFFIX in queries.names[query_row]
            or ASSUMED_SERIAL_SUFFIX in references.names[reference_row]
        )
        if has_assumed_serial and query_grid.any() and reference_grid.any():
            correlation = perceptual_hash.compute_correlations(query_grid, reference_grid)
            if correlation < _MIN_SIMILAR_CORRELATION:
                continue
        yield Match(query_row, reference_row, DuplicateKind.EXACT)


def _search_orientations(
    queries: ImageFingerprints, references: ImageFingerprints, grid_index: int
) -> Iterator[tuple[Match, float]]:
    """Yield the matches on one grid in all eight orientations, with their correlations."""
    is_centre = grid_index == CENTRE_GRID
    duplicate_threshold = _MIN_DUPLICATE_CORRELATIONS[grid_index]
    index = perceptual_hash.SignatureIndex(
        references.signatures[:, grid_index],
        _CENTRE_ROUND_COUNT if is_centre else _ALTERED_ROUND_COUNT,
    )
    orientations = perceptual_hash.generate_orientations(queries.signatures[:, grid_index])
    for orientation_index, grids in enumerate(orientations):
        if is_centre and orientation_index == 0:
            duplicate_kind = DuplicateKind.LOSSY
            pairs, correlations = index.search(grids, _MIN_SIMILAR_CORRELATION, _CENTRE_ROUND_COUNT)
        else:
            duplicate_kind = DuplicateKind.ALTERED
            pairs, correlations = index.search(grids, duplicate_threshold, _ALTERED_ROUND_COUNT)
        for pair, correlation in zip(pairs.tolist(), correlations.tolist(), strict=True):
            kind = duplicate_kind if correlation >= duplicate_threshold else DuplicateKind.SIMILAR
            yield Match(pair[0], pair[1], kind), correlation


def _search_echo_grids(
    queries: ImageFingerprints, references: ImageFingerprints
) -> Iterator[tuple[Match, float]]:
    """Yield the matches between scatterer-centred (echo) grids, with their correlations."""
    query_grids = queries.signatures[:, ECHO_GRIDS]
    reference_grids = references.signatures[:, ECHO_GRIDS]
    _, grids_per_image, *grid_shape = query_grids.shape
    index = perceptual_hash.SignatureIndex(
        reference_grids.reshape(-1, *grid_shape), _ECHO_ROUND_COUNT
    )
    grid_pairs, correlations = index.search(
        query_grids.reshape(-1, *grid_shape), _MIN_SIMILAR_CORRELATION, _ECHO_ROUND_COUNT
    )
    pairs = grid_pairs // grids_per_image
    for pair, correlation in zip(pairs.tolist(), correlations.tolist(), strict=True):
        yield Match(pair[0], pair[1], DuplicateKind.SIMILAR), correlation


def _search_signatures(
    queries: ImageFingerprints, references: ImageFingerprints
) -> Iterator[tuple[Match, float]]:
    """Yield the candidate matches by perceptual hash, with their correlations."""
    yield from _search_orientations(queries, references, CENTRE_GRID)
    yield from _search_orientations(queries, references, WHOLE_IMAGE_GRID)
    # If every chip has a name, the names already identify shifted crops.
    if not (all(queries.names) and all(references.names)):
        yield from _search_echo_grids(queries, references)


def _find_signature_matches(
    queries: ImageFingerprints, references: ImageFingerprints
) -> Iterator[Match]:
    for match, correlation in _search_signatures(queries, references):
        query_name = _strip_assumed_suffix(queries.names[match.query_row])
        reference_name = _strip_assumed_suffix(references.names[match.reference_row])
        has_compatible_names = not query_name or not reference_name or query_name == reference_name
        if has_compatible_names or correlation >= _MIN_CORRELATION_WITH_DIFFERENT_NAMES:
            yield match


def _load_or_find_signature_matches(
    queries: ImageFingerprints, references: ImageFingerprints
) -> Iterable[Match]:
    """Return the matches by perceptual hash. Those of a large search are cached by its content."""
    if min(len(queries), len(references)) < _MIN_CACHED_IMAGE_COUNT:
        return _find_signature_matches(queries, references)

    def build_arrays() -> Arrays:
        return {"matches": np.array(list(_find_signature_matches(queries, references)), int)}

    key = [
        (compute_array_fingerprint(images.signatures), list(images.names))
        for images in (queries, references)
    ]
    rows = load_or_build_arrays(key, None, build_arrays)["matches"].tolist()
    return [Match(query, reference, DuplicateKind(kind)) for query, reference, kind in rows]


def find_matches(queries: ImageFingerprints, references: ImageFingerprints) -> list[Match]:
    """Find the pairs of rows that show the same image, by pixel digest, chip name or signature.

    An image with many copies is matched with only some of them, enough to connect them all. If
    `queries` is `references`, no row is matched with itself.
    """
    matches = [
        *_find_exact_matches(queries, references),
        *_load_or_find_signature_matches(queries, references),
    ]
    if queries is references:
        return [match for match in matches if match.query_row != match.reference_row]
    return matches


def flag_duplicates(
    queries: ImageFingerprints,
    references: ImageFingerprints,
    max_kind: DuplicateKind = DuplicateKind.SIMILAR,
) -> np.ndarray:
    """Return, for each query, whether it has a match in `references` of at most `max_kind`."""
    matches = find_matches(queries, references)
    duplicate_rows = [match.query_row for match in matches if match.kind <= max_kind]
    is_duplicate = np.zeros(len(queries), bool)
    is_duplicate[duplicate_rows] = True
    return is_duplicate


def label_connected_components(row_count: int, pairs: Iterable[Sequence[int]]) -> np.ndarray:
    """Return the component ID of each of `row_count` rows, in the graph whose edges are `pairs`."""
    edges = np.array([pair[:2] for pair in pairs], int).reshape(-1, 2)
    if not len(edges):
        return np.arange(row_count)
    # SciPy is slow to import, and most data has no duplicates.
    from scipy.sparse import coo_array, csgraph

    graph = coo_array((np.ones(len(edges), bool), tuple(edges.T)), (row_count, row_count))
    _, component_ids = csgraph.connected_components(graph, directed=False)
    return np.asarray(component_ids)
