"""Pre-train and cache the source networks of `transfer=sar` and `transfer=hybrid`."""

import logging
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import yaml

from sarmtl.checkpoints.storage import TrainingProvenance, load_network, save_network
from sarmtl.data.chip import Chip, Selection
from sarmtl.data.protocol import FOLDERS_PROTOCOL
from sarmtl.data.split import Split
from sarmtl.errors import UserError
from sarmtl.experiment.builder import ExperimentBuilder
from sarmtl.fingerprints import compute_code_fingerprint, compute_fingerprint
from sarmtl.io import run_files
from sarmtl.io.cache import get_cache_directory
from sarmtl.io.locks import hold_lock
from sarmtl.loading.splits import create_split, load_chips
from sarmtl.runs import directory as run_directory
from sarmtl.settings import (
    CONFIG_DIRECTORY,
    Data,
    PixelSettings,
    Scaling,
    Settings,
    flatten_settings,
    merge_settings,
    validate_settings,
)
from sarmtl.training.fit import fit_module, read_progress
from sarmtl.training.trainer import create_trainer
from sarmtl.transforms.geometric import compute_window_size

log = logging.getLogger(__name__)


def _build_pretraining_settings(settings: Settings, crop: int) -> Settings:
    """Return `experiment=pretrain` with the data directory, model and scaling of `settings`.

    All other settings are fixed, including the seed, so a sweep shares one pre-trained network.
    """
    defaults = yaml.safe_load((CONFIG_DIRECTORY / "experiment" / "pretrain.yaml").read_bytes())

    data = settings.data.model_dump(
        include={"root", "simulated_chips", "shrink", *PixelSettings.model_fields}
    )
    data["crop"] = crop

    recipe = settings.recipe.model_dump(include=set(Scaling.model_fields))
    if settings.data.simulated_chips:
        recipe["least_crops"] = 0

    trainer = settings.trainer.model_dump(
        include={"accelerator", "precision", "enable_progress_bar"}
    )
    devices = settings.trainer.devices
    trainer["devices"] = devices[:1] if isinstance(devices, list) else 1
    trainer["max_epochs"] = settings.transfer.epochs

    overrides = {"data": data, "model": settings.model, "recipe": recipe, "trainer": trainer}
    return validate_settings(merge_settings(defaults, overrides))


def _add_optical_images(sar: Split, optical: Split) -> Split:
    """Merge `sar` and `optical` into one training set, and prefix each optical class name."""
    sar_channel_count = sar.chips.images.shape[1]
    optical_channel_count = optical.chips.images.shape[1]
    if sar_channel_count != optical_channel_count:
        raise UserError(
            "transfer=hybrid adds greyscale optical scenes, so it requires chips of one channel, "
            f"but these have {sar_channel_count}."
        )
    optical_records = [Chip(chip.file, f"optical {chip.label}") for chip in optical.chips.chips]
    chips = sar.chips + replace(optical.chips, chips=optical_records)
    records = list(chips.chips)
    optical_rows = np.concatenate([optical.train, optical.val, optical.test]) + len(sar.chips.chips)
    return create_split(
        Selection(records, ["train"] * len(records)),
        np.concatenate([sar.train, optical_rows]),
        chips=chips,
        crop=sar.crop,
        objects=np.arange(len(records)),
        protocol=sar.protocol,
        source=sar.source,
        mask_source=None,
    )


def build_pretraining_experiment(settings: Settings, crop: int) -> ExperimentBuilder:
    """Return the builder of the pre-training run that `settings.transfer` selects.

    Args:
        settings: The settings of the run that is fine-tuned from the pre-trained network.
        crop: The edge length of the network's input, in pixels.
    """
    pretraining = _build_pretraining_settings(settings, crop)
    get_window_size = partial(compute_window_size, settings=pretraining.augment)
    split = load_chips(
        pretraining.data, pretraining.protocol, get_window_size, split_names=("train",)
    )
    if settings.transfer.name == "hybrid":
        optical_data = Data(root=settings.transfer.optical, crop=crop, shrink=1)
        optical_split = load_chips(optical_data, FOLDERS_PROTOCOL, get_window_size)
        split = _add_optical_images(split, optical_split)
    return ExperimentBuilder(pretraining, split)


def ensure_pretrained_run(builder: ExperimentBuilder) -> Path:
    """Return the cache directory of a pre-trained network, after training it on a cache miss."""
    split = builder.split
    identity = builder.compute_identity("")
    flat_settings = flatten_settings(builder.settings.as_plain_data()) | {"data.root": None}
    cache_key = compute_fingerprint((flat_settings, identity.split, compute_code_fingerprint()))
    directory = get_cache_directory() / "sources" / cache_key
    directory.mkdir(parents=True, exist_ok=True)
    with hold_lock(directory / ".lock"):
        with suppress(UserError):  # The checkpoint is missing, damaged, or built by other code.
            _, cached = load_network(directory)
            if cached.identity and not cached.identity.list_changed_fields(identity):
                return directory
        try:
            if progress := read_progress(directory):
                run_directory.check_identity(directory, progress.identity, identity)
        except UserError:  # The interrupted run cannot be resumed, so training restarts.
            (directory / run_files.TRAINING_STATE).unlink()
        log.info("Pre-training on %d chips of %d classes.", len(split.train), len(split.classes))
        network = builder.build_network()
        trainer = create_trainer(builder.settings.trainer, directory)
        fit_module(trainer, builder.build_module(network, identity), builder.data, directory)
        provenance = TrainingProvenance.from_split(split, identity)
        save_network(directory / run_files.MODEL, network, provenance)
        (directory / run_files.TRAINING_STATE).unlink()
    return directory
