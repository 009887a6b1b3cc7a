"""`sarmtl ensemble`: combine finished runs into one run that averages their networks."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sarmtl.checkpoints.storage import (
    TrainingProvenance,
    compute_model_fingerprint,
    load_network,
    save_network,
)
from sarmtl.data.duplicates.matching import ImageFingerprints
from sarmtl.data.split import Split
from sarmtl.errors import UserError
from sarmtl.evaluation.cost import measure_cost
from sarmtl.experiment.ood_fitting import fit_ood_detector
from sarmtl.experiment.recording import record_results
from sarmtl.experiment.training_overlap import recover_training_fingerprints
from sarmtl.fingerprints import compute_fingerprint
from sarmtl.inference.model import Model
from sarmtl.io import run_files
from sarmtl.loading.class_matching import prepend_classes
from sarmtl.loading.leakage import create_training_split, exclude_leaked_rows
from sarmtl.loading.splits import load_chips
from sarmtl.models.ensemble import ENSEMBLE, Ensemble, create_ensemble_spec
from sarmtl.models.network import NetworkSpec
from sarmtl.notes import NoteKind, create_note
from sarmtl.report.run_groups import read_runs
from sarmtl.runs import directory as run_directory
from sarmtl.runs.results import Results
from sarmtl.settings import Settings
from sarmtl.task_names import SEGMENTATION
from sarmtl.tasks.presence import PRESENCE
from sarmtl.tasks.tta import create_depression_notes
from sarmtl.training.clutter import load_clutter_patches
from sarmtl.training.global_state import preserve_global_state
from sarmtl.transforms.depression import get_depressions
from sarmtl.transforms.geometric import compute_window_size

log = logging.getLogger(__name__)


def _create_settings(runs: Sequence[Path], spec: NetworkSpec) -> Settings:
    """Return the first member's settings, with the ensemble as the model."""
    member_settings = [run_directory.read_settings(run) for run in runs]
    first = member_settings[0]
    names = " + ".join(dict.fromkeys(settings.name for settings in member_settings))
    return first.model_copy(
        update={
            "name": f"ensemble of {len(runs)}: {names}",
            "model": {"name": ENSEMBLE, "members": [str(run) for run in runs]},
            "data": first.data.model_copy(update={"crop": spec.crop, "shrink": spec.shrink}),
        }
    )


def _load_split(settings: Settings, spec: NetworkSpec) -> Split:
    """Load the first member's split, with the ensemble's crop."""
    split = load_chips(
        settings.data,
        settings.protocol,
        lambda crop_size: compute_window_size(crop_size, settings.augment),
        masks=SEGMENTATION in spec.tasks,
    )
    split = prepend_classes(split, spec.classes)
    fingerprints = split.chips.fingerprints
    return create_training_split(split, fingerprints, settings.data, settings.seed, spec.classes)


def _exclude_trained_chips(split: Split, trained_images: ImageFingerprints) -> Split:
    """Remove the test chips that any member was trained on."""
    fingerprints = split.chips.fingerprints
    has_test_chips = len(split.test) > 0
    split = exclude_leaked_rows(split, fingerprints, trained_images, "that a member was trained on")
    if has_test_chips and not len(split.test):
        raise UserError(
            "Every test chip of the first member was trained on by another member. Train the "
            "members with the same protocol and data.seed."
        )
    return split


def _summarise_training(member_results: Sequence[Results]) -> dict[str, Any]:
    """Return the fields of `Results` for the members' total training time and common data."""
    training_data = member_results[0].training_data
    has_same_data = all(results.training_data == training_data for results in member_results)
    return {
        "train_seconds": sum(results.train_seconds or 0 for results in member_results),
        "training_data": training_data if has_same_data else None,
    }


@preserve_global_state()
def create_ensemble_run(directories: Sequence[Path], output_directory: Path) -> Results:
    """Average the runs at or below `directories`, fit the status, and score the result.

    The first run provides the protocol and the data, which must still be available.

    Raises:
        UserError: If the runs are fewer than two, repeated or incompatible, or leave no test chip.
    """
    run_directory.check_unused(output_directory, run_files.RUN_FILES)
    results_by_run = read_runs(directories)
    runs = list(results_by_run)
    fingerprints = list(map(compute_model_fingerprint, runs))
    if len(runs) < 2 or len(set(fingerprints)) < len(runs):
        raise UserError("An ensemble needs at least two runs, and each must be a different model.")
    members, provenances = zip(*map(load_network, runs), strict=True)
    network = Ensemble(create_ensemble_spec([member.spec for member in members]), members).eval()
    spec = network.spec
    settings = _create_settings(runs, spec)

    split = _load_split(settings, spec)
    if split.classes != spec.classes or len(set(split.labels[split.train])) < len(spec.classes):
        raise UserError(
            f"The first run's data, {settings.data.root}, must have training chips of exactly the "
            f"classes {', '.join(spec.classes)}, from which the ensemble's status is fitted."
        )
    trained_images = ImageFingerprints.create_blank()
    for run, provenance in zip(runs, provenances, strict=True):
        member_images, notes = recover_training_fingerprints(run, provenance, split)
        trained_images += member_images
        split = split.add_notes(*notes)
    split = _exclude_trained_chips(split, trained_images)
    split = split.add_notes(
        *create_depression_notes(spec, get_depressions(split.records(split.test)))
    )
    task_names = {name for member in members for name in member.spec.tasks}
    if dropped_tasks := sorted(task_names - spec.tasks.keys()):
        text = (
            f"The members differ in their tasks or crops, so it omits {', '.join(dropped_tasks)}."
        )
        split = split.add_notes(create_note(NoteKind.TRAINING, text))

    identity = split.identity.model_copy(update={"source": compute_fingerprint(fingerprints)})
    is_simulated = any(provenance.simulated for provenance in provenances)
    model = Model(
        network, TrainingProvenance(split.protocol, is_simulated, trained_images, identity)
    )
    labels = np.full(len(split.labels), -1)
    labels[split.train] = split.labels[split.train]
    clutter_bank = None
    if PRESENCE in spec.tasks:
        clutter_bank = load_clutter_patches(settings.data, spec.crop, spec.in_channels)

    config = settings.as_plain_data()
    with run_directory.lock_run_directory(output_directory, config):
        log.info(split.describe())
        model.attach_ood_detector(
            fit_ood_detector(model, split, labels, clutter_bank, settings.augment.rotate)
        )
        save_network(output_directory / run_files.MODEL, network, model.origin)
        return record_results(
            output_directory,
            split,
            model.tasks,
            model.run,
            identity,
            compute_ood_scores=model.compute_ood_scores,
            name=settings.name,
            seed=settings.seed,
            settings=config,
            trained_on_simulated=is_simulated,
            **_summarise_training(list(results_by_run.values())),
            **measure_cost(model),
        )
