"""Execute one training run, from validated settings to a finished run directory."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from lightning import Trainer

from sarmtl.checkpoints.storage import (
    TrainingProvenance,
    check_not_diverged,
    compute_model_fingerprint,
    save_network,
)
from sarmtl.errors import UserError
from sarmtl.evaluation.cost import measure_cost
from sarmtl.experiment.baseline import load_baseline_split, run_baseline
from sarmtl.experiment.builder import ExperimentBuilder
from sarmtl.experiment.fine_tuning import copy_heads
from sarmtl.experiment.migration import restore_format_1_settings, restore_format_2_split
from sarmtl.experiment.ood_fitting import extend_ood_detector, fit_ood_detector
from sarmtl.experiment.pretraining import build_pretraining_experiment, ensure_pretrained_run
from sarmtl.experiment.recording import count_training_data, record_pseudo_labels, record_results
from sarmtl.experiment.training_overlap import load_transfer_source
from sarmtl.inference.model import Model
from sarmtl.io import run_files
from sarmtl.loading.splits import load_chips
from sarmtl.models.network import Network
from sarmtl.notes import Note, NoteKind, create_note
from sarmtl.ood.detector import OodDetector
from sarmtl.runs import directory as run_directory
from sarmtl.runs.identity import Identity
from sarmtl.runs.results import Results, TrainingSummary
from sarmtl.settings import Settings, flatten_settings
from sarmtl.task_names import RECOGNITION
from sarmtl.tasks.tta import create_depression_notes
from sarmtl.training.fit import fit_module, log_test_scores, read_progress
from sarmtl.training.global_state import preserve_global_state
from sarmtl.training.trainer import create_trainer, describe_trainer
from sarmtl.training.transfer import (
    TransferSource,
    compute_inception_fingerprint,
    copy_backbone,
    load_inception_stem,
)
from sarmtl.transforms.depression import get_depressions

log = logging.getLogger(__name__)

_MIN_BATCH_SIZE_PER_DEVICE = 4  # Batch normalisation needs several crops on each device.


def _compute_training_identity(builder: ExperimentBuilder) -> Identity:
    """Return the run's identity, including the fingerprint of its transfer source."""
    transfer = builder.settings.transfer
    if transfer.name == "none":
        source_fingerprint = ""
    elif transfer.name == "imagenet":
        source_fingerprint = compute_inception_fingerprint(transfer.source)
    elif transfer.source:
        source_fingerprint = compute_model_fingerprint(Path(transfer.source))
    else:
        pretraining = build_pretraining_experiment(builder.settings, builder.split.crop)
        source_fingerprint = pretraining.split.fingerprint
    return builder.compute_identity(source_fingerprint)


def _build_initial_network(builder: ExperimentBuilder) -> tuple[Network, TransferSource | None]:
    """Return the network with its initial weights, and their transfer source if there is one."""
    transfer = builder.settings.transfer
    if transfer.name == "none":
        network = builder.build_network()
        if transfer.freeze:
            network.backbone.requires_grad_(requires_grad=False)
        return network, None
    if transfer.name == "imagenet":
        network = builder.build_network()
        adapt = builder.settings.recipe.name != "paper" and not transfer.freeze
        source = load_inception_stem(network, transfer.source, freeze=transfer.freeze, adapt=adapt)
        return network, source
    source_path = transfer.source or ensure_pretrained_run(
        build_pretraining_experiment(builder.settings, builder.split.crop)
    )
    source_network, source = load_transfer_source(Path(source_path), builder.split)
    network = builder.build_network()
    copy_backbone(source_network, network, freeze=transfer.freeze, source=source_path)
    if builder.fine_tuning:
        copy_heads(source_network, network)
        if dropped_tasks := sorted(source_network.spec.tasks.keys() - network.spec.tasks.keys()):
            text = f"The source's {', '.join(dropped_tasks)} head has no loss, and was dropped."
            source = replace(source, notes=(*source.notes, create_note(NoteKind.TRAINING, text)))
    return network, source


def _train_network(
    builder: ExperimentBuilder, trainer: Trainer, network: Network, identity: Identity, run: Path
) -> tuple[TrainingSummary, list[Note]]:
    """Train `network` in place, and return the training summary and notes."""
    for note in builder.weight_notes:
        log.info(note)
    module = builder.build_module(network, identity)
    summary = fit_module(trainer, module, builder.data, run)
    notes = module.method.create_notes() if trainer.is_global_zero else []
    return summary, builder.weight_notes + notes + builder.create_missing_target_notes()


def _fit_run_ood_detector(builder: ExperimentBuilder, model: Model) -> OodDetector:
    """Fit the out-of-distribution detector to the labelled and pseudo-labelled training chips."""
    split = builder.split
    labels = np.full(len(split.labels), -1)
    labels[split.train] = split.labels[split.train]
    labels[split.unlabelled] = builder.data.model_labels
    if builder.fine_tuning and builder.fine_tuning.replays_features:
        source_detector = builder.fine_tuning.source_detector
        assert source_detector
        return extend_ood_detector(source_detector, model, split, labels)
    rotation = builder.settings.augment.rotate
    return fit_ood_detector(model, split, labels, builder.clutter_bank, rotation)


def _score_clutter_swap(
    builder: ExperimentBuilder, model: Model
) -> tuple[float | None, list[Note]]:
    """Reload the chips with a larger window, and measure the accuracy with swapped clutter."""
    from sarmtl.evaluation.audit import score_with_swapped_clutter  # SciPy is slow to import.
    from sarmtl.transforms.corruptions import CORRUPTION_WINDOW_SIZE

    settings, split = builder.settings, builder.split
    data = settings.data.model_copy(update={"shrink": split.shrink})
    reloaded = load_chips(data, settings.protocol, lambda crop: max(crop, CORRUPTION_WINDOW_SIZE))
    return score_with_swapped_clutter(model, replace(split, chips=reloaded.chips))


def _score_model(
    builder: ExperimentBuilder,
    config: dict[str, Any],
    model: Model,
    run: Path,
    identity: Identity,
    source: TransferSource | None,
    training_summary: TrainingSummary,
    training_notes: list[Note],
) -> Results:
    """Score the trained `model` on the test split, and write the run's results."""
    settings, split = builder.settings, builder.split
    notes = list(source.notes) if source else []
    notes += training_notes
    if not settings.loss.recognition:
        text = "The classifier is untrained: loss.recognition is 0."
        notes.append(create_note(NoteKind.TRAINING, text))
    notes += create_depression_notes(model.spec, get_depressions(split.records(split.test)))
    if len(split.unlabelled):
        classify = partial(model.run, tasks=[RECOGNITION])
        notes.append(record_pseudo_labels(run, split, classify, builder.data.model_labels))
    elif settings.data.unlabelled:
        text = "The method uses no unlabelled chips, so data.unlabelled was ignored."
        notes.append(create_note(NoteKind.TRAINING, text))
    swapped_accuracy = None
    if settings.swap_clutter and len(split.test):
        swapped_accuracy, swap_notes = _score_clutter_swap(builder, model)
        notes += swap_notes
    return record_results(
        run,
        split.add_notes(*notes),
        model.tasks,
        model.run,
        identity,
        compute_ood_scores=model.compute_ood_scores,
        training_data=count_training_data(split),
        name=settings.name,
        seed=settings.seed,
        settings=config,
        trained_on_simulated=model.origin.simulated,
        transfer=source.summary if source else None,
        clutter_swapped=swapped_accuracy,
        **measure_cost(model),
        **dict(training_summary),
    )


def _check_batch_size(batch_size: int, device_count: int) -> None:
    """Raise UserError if a batch is too small to be divided among the devices."""
    min_batch_size = _MIN_BATCH_SIZE_PER_DEVICE * device_count
    if device_count > 1 and batch_size < min_batch_size:
        raise UserError(
            f"recipe.batch_size={batch_size} is too small to divide among {device_count} devices. "
            f"Set recipe.batch_size to {min_batch_size} or more."
        )


@preserve_global_state()
def compute_identity(settings: Settings) -> Identity:
    """Compute the identity that a run with `settings` would have if it started now."""
    if settings.baseline:
        return load_baseline_split(settings).identity
    return _compute_training_identity(ExperimentBuilder(settings))


@preserve_global_state()
def run_experiment(settings: Settings, run: Path, siblings: Iterable[Path] = ()) -> Results | None:
    """Train a model, score it once on the test split, and write the run directory.

    Args:
        settings: The validated settings.
        run: The run directory. An unfinished run in it is resumed.
        siblings: The finished runs of the same sweep, whose identity this run must match.

    Returns:
        The results, or None in a distributed process whose rank is not 0.
    """
    config = settings.as_plain_data()
    if settings.baseline:
        with run_directory.lock_run_directory(run, config):
            split = load_baseline_split(settings)
            run_directory.check_sweep_consistency(siblings, config, split.identity)
            return run_baseline(settings, split, run)

    progress = read_progress(run)
    settings = restore_format_1_settings(settings, progress)
    builder = ExperimentBuilder(settings)
    trainer = create_trainer(settings.trainer, run)
    builder.check_model()
    _check_batch_size(settings.recipe.batch_size, trainer.world_size)

    if not trainer.is_global_zero:  # Only rank 0 writes the run directory and scores the model.
        logging.getLogger("sarmtl").setLevel(logging.WARNING)
        builder, _ = restore_format_2_split(builder, progress)
        network, _ = _build_initial_network(builder)
        _train_network(builder, trainer, network, builder.split.identity, run)
        return None

    with run_directory.lock_run_directory(run, config):
        log.info(describe_trainer(trainer))
        builder, initial_split_fingerprint = restore_format_2_split(builder, progress)
        log.info(builder.split.describe())
        identity = _compute_training_identity(builder)
        resume_identity = identity.model_copy(update={"split": initial_split_fingerprint})
        run_directory.check_sweep_consistency(siblings, config, identity)
        if progress:
            run_directory.check_identity(run, progress.identity, resume_identity)
            log.info("Resuming after epoch %d.", progress.epoch_count)

        network, source = _build_initial_network(builder)
        for logger in trainer.loggers:
            logger.log_hyperparams(flatten_settings(config))
        summary, notes = _train_network(builder, trainer, network, resume_identity, run)
        check_not_diverged(network)

        provenance = TrainingProvenance.from_split(
            builder.split, identity, source.trained_images if source else None
        )
        model = Model(network, provenance, trainer.strategy.root_device)
        model.attach_ood_detector(_fit_run_ood_detector(builder, model))
        save_network(run / run_files.MODEL, network, model.origin)

        results = _score_model(builder, config, model, run, identity, source, summary, notes)
        (run / run_files.TRAINING_STATE).unlink(missing_ok=True)
        scores = {f"test_{score.task}_{score.metric}": score.value for score in results.metrics}
        log_test_scores(trainer, flatten_settings(config), scores)
        return results
