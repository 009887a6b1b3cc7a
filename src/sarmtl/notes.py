"""Typed warnings and caveats that accompany the results of a run."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import SupportsIndex, override


class NoteKind(StrEnum):
    """The category of a note."""

    DATA = "data"
    PROTOCOL = "protocol"
    SPLIT = "split"
    LEAKAGE = "leakage"
    TRAINING = "training"
    DEPRESSION = "depression"
    ADJUSTMENT = "adjustment"
    STATUS = "status"
    SCORING = "scoring"


@dataclass(frozen=True)
class Note:
    """One warning or caveat. `str(note)` returns its text.

    Attributes:
        kind: Category of the note.
        segments: Fragments of the text. Counts are integers, so that the notes of different
            seeds can be merged.
    """

    kind: NoteKind
    segments: tuple[str | int, ...]

    @override
    def __str__(self) -> str:
        return "".join(_format_range([segment]) for segment in self.segments)


def create_note(kind: NoteKind, *segments: str | SupportsIndex) -> Note:
    """Return a note whose text is the concatenation of `segments`, which are strings or counts."""
    return Note(
        kind, tuple(segment if isinstance(segment, str) else int(segment) for segment in segments)
    )


def _format_range(segments: Sequence[str | int]) -> str:
    """Format corresponding segments of similar notes as their text or the range of their counts."""
    if isinstance(segments[0], str):
        return segments[0]
    min_count, max_count = min(segments), max(segments)
    if min_count == max_count:
        return f"{min_count:,}"
    return f"{min_count:,} to {max_count:,}"


def merge_notes(notes_by_seed: Iterable[Sequence[Note]]) -> list[str]:
    """Return the note texts of several seeds, merging notes that differ only in their counts."""
    groups: dict[object, list[Note]] = {}
    for notes in notes_by_seed:
        occurrences = Counter[object]()  # Similar notes of one seed stay separate.
        for note in notes:
            key = tuple(segment if isinstance(segment, str) else None for segment in note.segments)
            occurrences[key] += 1
            groups.setdefault((key, occurrences[key]), []).append(note)
    texts = []
    for similar_notes in groups.values():
        aligned_segments = zip(*(note.segments for note in similar_notes), strict=True)
        texts.append("".join(map(_format_range, aligned_segments)))
    return texts
