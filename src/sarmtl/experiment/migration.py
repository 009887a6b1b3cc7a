"""Restore the settings and split of an unfinished run that has an earlier format version."""

from contextlib import suppress
from functools import partial

from sarmtl.data.split import apply_random_splits
from sarmtl.errors import UserError
from sarmtl.experiment.builder import ExperimentBuilder
from sarmtl.loading.leakage import exclude_training_objects
from sarmtl.loading.splits import load_chips
from sarmtl.loading.unlabelled_pool import add_unlabelled_pool
from sarmtl.settings import Settings
from sarmtl.training.fit import Progress
from sarmtl.transforms.geometric import compute_window_size

# Format 2 read pixel values as stored, without applying file metadata, and rejected NaN.
_FORMAT_2_DECODING_SETTINGS = {"use_metadata": False, "nodata": "nan"}


def restore_format_1_settings(settings: Settings, progress: Progress | None) -> Settings:
    """Return `settings` with `data.shrink=1` for a format 1 run, which never downscaled chips."""
    if progress is None or progress.format_version > 1:
        return settings
    data = settings.data.model_copy(update={"shrink": 1})
    return settings.model_copy(update={"data": data})


def restore_format_2_split(
    builder: ExperimentBuilder, progress: Progress | None
) -> tuple[ExperimentBuilder, str]:
    """Restore the split of an unfinished format 2 run, whose data leakage check was different.

    If the saved fingerprint matches format 2's split of the same data, training continues on the
    same chips, and leaked test chips are excluded from scoring. Otherwise `builder` is unchanged.

    Args:
        builder: The builder for the current settings.
        progress: The state of the unfinished run, or None for a new run.

    Returns:
        The builder to train with, and the fingerprint of the split that training started on.
    """
    if progress is None:
        return builder, builder.split.fingerprint
    saved_fingerprint = progress.identity.split
    with suppress(UserError):  # The current readers reject some layouts that format 2 accepted.
        if saved_fingerprint == builder.split.fingerprint:
            return builder, saved_fingerprint

    data = builder.settings.data.model_copy(update=_FORMAT_2_DECODING_SETTINGS)
    settings = builder.settings.model_copy(update={"data": data})
    get_window_size = partial(compute_window_size, settings=settings.augment)
    needs_masks = "segmentation" in builder.weights
    split = load_chips(
        data, settings.protocol, get_window_size, masks=needs_masks, as_format_2=True
    )
    split = apply_random_splits(split, data, settings.seed)
    split = add_unlabelled_pool(split, data)
    if split.fingerprint != saved_fingerprint:
        return builder, builder.split.fingerprint
    split = exclude_training_objects(split, split.chips.fingerprints)
    return ExperimentBuilder(settings, split), saved_fingerprint
