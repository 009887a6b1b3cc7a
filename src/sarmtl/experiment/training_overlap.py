"""Identify the chips that a model was trained on, to detect data leakage into a test split."""

from contextlib import suppress
from pathlib import Path

from sarmtl.checkpoints.storage import TrainingProvenance
from sarmtl.data.duplicates.matching import ImageFingerprints
from sarmtl.data.split import Split
from sarmtl.errors import UserError, format_bullets
from sarmtl.loading.leakage import create_counterpart_notes, find_leaked_rows
from sarmtl.loading.splits import load_chips
from sarmtl.models.network import Network
from sarmtl.notes import Note, NoteKind, create_note
from sarmtl.runs import directory as run_directory
from sarmtl.settings import DERIVED_MASKS
from sarmtl.training.transfer import TransferSource, load_source_network

_UNDETECTABLE_LEAKS_BY_FORMAT = {1: "lossy copies of them", 2: "other images of their objects"}


def recover_training_fingerprints(
    run: Path, provenance: TrainingProvenance, split: Split
) -> tuple[ImageFingerprints, list[Note]]:
    """Return the fingerprints of a model's training chips, for comparison with `split`.

    Format 1 stored no perceptual hashes, and format 2 stored neither object identifiers nor hashes
    of the regions around the brightest scatterers. The missing fields are recomputed from the
    run's data if it is still available.

    Args:
        run: The model's run directory.
        provenance: The provenance from the model's checkpoint.
        split: The chips to check for leakage.

    Returns:
        The fingerprints, and a note if the missing fields could not be recomputed.
    """
    version = provenance.format_version
    stored = provenance.trained_images
    split_fingerprints = split.chips.fingerprints
    has_groups = any(key.group for key in split_fingerprints.objects)
    are_names_sufficient = all(split_fingerprints.names) and not has_groups
    if version > 2 or (version == 2 and are_names_sufficient):
        return stored, []
    with suppress(UserError):
        settings = run_directory.read_settings(run)
        data = settings.data.model_copy(update={"masks": DERIVED_MASKS})
        reloaded = load_chips(
            data, settings.protocol, split_names=("train", "val")
        ).chips.fingerprints
        stored_digests = set(stored.digests)
        rows = [row for row, digest in enumerate(reloaded.digests) if digest in stored_digests]
        if rows:
            return reloaded.take(rows) + stored, []
    text = (
        f"The model has format version {version} and its training chips were not found, so "
        f"{_UNDETECTABLE_LEAKS_BY_FORMAT[version]} cannot be detected among the test chips."
    )
    return stored, [create_note(NoteKind.LEAKAGE, text)]


def load_transfer_source(run: Path, split: Split) -> tuple[Network, TransferSource]:
    """Load the network of an earlier run for transfer learning.

    Args:
        run: The earlier run's directory or checkpoint file.
        split: The chips of the new run.

    Raises:
        UserError: If the network was trained on any test chip of `split`.
    """
    network, provenance = load_source_network(run)
    trained_images, notes = recover_training_fingerprints(run, provenance, split)
    leaked_rows = find_leaked_rows(split, split.chips.fingerprints, trained_images)
    leaked_paths = [chip.path for chip in split.records(leaked_rows)]
    if leaked_paths:
        raise UserError(
            f"{run} was trained on {len(leaked_paths)} of this run's test chips, so the score "
            f"would be inflated. Use another source or protocol.{format_bullets(leaked_paths, 3)}"
        )
    summary = {
        "source": str(run),
        "classes": network.spec.classes,
        "simulated": provenance.simulated,
    }
    counterpart_notes = create_counterpart_notes(split, split.chips.fingerprints, trained_images)
    return network, TransferSource(summary, trained_images, (*notes, *counterpart_notes))
