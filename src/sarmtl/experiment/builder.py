"""Build the data, tasks, network and Lightning module of a run from its settings."""

import copy
import inspect
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from sarmtl import components
from sarmtl.checkpoints.storage import TrainingProvenance
from sarmtl.data.split import Split
from sarmtl.errors import UserError
from sarmtl.experiment.fine_tuning import FineTuning
from sarmtl.fingerprints import compute_array_fingerprint, compute_fingerprint
from sarmtl.inference.pipeline import CLASS_INDEX
from sarmtl.io.storage import FORMAT_VERSION
from sarmtl.loading.class_matching import prepend_classes
from sarmtl.loading.leakage import create_training_split
from sarmtl.loading.splits import load_chips
from sarmtl.loading.unlabelled_pool import add_unlabelled_pool
from sarmtl.methods import Method
from sarmtl.methods.registry import create_method
from sarmtl.models.ensemble import ENSEMBLE
from sarmtl.models.network import EMBEDDING, FEATURE_OUTPUTS, Network, NetworkSpec
from sarmtl.models.probe import compute_architecture_fingerprint
from sarmtl.notes import Note, NoteKind, create_note
from sarmtl.ood.scores import OOD_SCORE_SIGNS
from sarmtl.ood.statuses import FAMILIARITY, STATUS
from sarmtl.plugins import get_registered, load_plugins
from sarmtl.runs.identity import Identity
from sarmtl.runs.results import Results
from sarmtl.settings import Scaling, Settings
from sarmtl.sharing import SHARED_RESULTS
from sarmtl.task_names import RECOGNITION, SEGMENTATION
from sarmtl.tasks import TASKS, CrossEntropyLoss, Task, Weighting, build_network, build_tasks
from sarmtl.tasks.base import LossFunction, has_target
from sarmtl.tasks.losses import LOSSES
from sarmtl.tasks.presence import PRESENCE
from sarmtl.tasks.tta import convert_depressions
from sarmtl.tasks.weighting import WEIGHTINGS
from sarmtl.training.clutter import load_clutter_patches
from sarmtl.training.datamodule import DEPRESSION, STEEP, ChipDataModule
from sarmtl.training.module import MultiTaskModule
from sarmtl.training.optimizers import initialise_weights, set_norm_momentum
from sarmtl.training.transfer import load_source_network
from sarmtl.training.weights_file import load_initial_weights
from sarmtl.transforms.augmentation import IMAGE
from sarmtl.transforms.clutter_patches import ClutterPatchBank
from sarmtl.transforms.depression import (
    compute_covered_range,
    compute_depression_range,
    get_depressions,
)
from sarmtl.transforms.geometric import compute_window_size

_PLACEHOLDER_RECOGNITION_ARGUMENTS = {"classes": ["", ""]}
_PLACEHOLDER_CROP_SIZE = 128


def _check_task_names(names: Iterable[str]) -> None:
    """Raise UserError if a task's name is also a key of batches, predictions or results."""
    reserved = {
        IMAGE,
        *FEATURE_OUTPUTS,
        DEPRESSION,
        STEEP,
        CLASS_INDEX,
        STATUS,
        FAMILIARITY,
        *OOD_SCORE_SIGNS,
        *dir(Results),
        *Results.model_fields,
    }
    if conflicts := reserved.intersection(names):
        raise UserError(
            f"The task name {conflicts.pop()} is reserved. Register the task under another name."
        )


def _check_augmentation_signature(augmentation: Any) -> None:
    """Raise UserError unless `augmentation` accepts a batch and a random number generator."""
    try:
        inspect.signature(getattr(augmentation, "forward", augmentation)).bind("batch", "generator")
    except TypeError as error:
        raise UserError(
            f"The augmentation {augmentation} must take a batch and a generator. Wrap an image "
            "transform in a function that applies it to batch['image']."
        ) from error


class ExperimentBuilder:
    """Builds the objects of one training run. Those that depend on the data are built lazily.

    Attributes:
        settings: The run's settings.
        weights: The loss weight of each task, by name.
        task_classes: The class of each task, by name.
        weighting: Combines the losses of the tasks.
        augmentations: The augmentations from `augment.extra`.
        loss_overrides: The loss functions from `tasks.NAME.loss`, by task name.
        weight_notes: The notes from loading `model.weights` in `build_network`.
    """

    def __init__(self, settings: Settings, split: Split | None = None) -> None:
        """Create and validate the components that do not depend on the data.

        Args:
            settings: The run's settings.
            split: The run's chips. By default they are loaded according to `settings`.

        Raises:
            UserError: If a task, the weighting, an augmentation or a loss is invalid.
        """
        load_plugins()
        self.settings = settings
        self._split = split
        self.weight_notes: list[Note] = []
        torch.manual_seed(settings.seed)
        self._method = create_method(settings)
        method_weights = dict(self._method.loss_weights)
        self.weights = settings.loss.weights
        if conflicts := method_weights.keys() & self.weights.keys() & TASKS.keys():
            raise UserError(
                f"The method's loss {conflicts.pop()} has the name of a task. Rename the loss."
            )
        for name in method_weights:
            self.weights.pop(name, None)
            method_weights[name] = getattr(settings.loss, name, method_weights[name])
        if settings.data.clutter:
            self.weights.setdefault(PRESENCE, 1)
        self.task_classes = {name: get_registered("task", TASKS, name) for name in self.weights}
        _check_task_names(self.weights)

        torch.manual_seed(settings.seed)  # User-defined components may have random initial weights.
        self.weighting = components.create_component("weighting", settings.weighting, WEIGHTINGS)
        if not isinstance(self.weighting, Weighting):
            raise UserError("weighting must be a subclass of sarmtl.tasks.Weighting.")
        self.weighting.attach(self.weights | method_weights)

        self.augmentations = [
            components.create_component("augment.extra", config)
            for config in components.list_components(settings.augment.extra)
        ]
        for augmentation in self.augmentations:
            _check_augmentation_signature(augmentation)
        self.loss_overrides = {
            name: components.create_component(f"tasks.{name}.loss", task.loss, LOSSES)
            for name, task in settings.tasks.items()
            if name in self.weights and task.loss is not None
        }

    def check_model(self) -> None:
        """Validate the model settings before any data is read, by building a placeholder."""
        if self.settings.model.get("name") == ENSEMBLE:
            raise UserError("An ensemble cannot be trained. Create it with sarmtl ensemble.")
        crop = self.settings.data.crop
        crop_size = _PLACEHOLDER_CROP_SIZE if crop == "auto" else crop
        task_arguments = {RECOGNITION: _PLACEHOLDER_RECOGNITION_ARGUMENTS}
        build_network(self._create_spec(task_arguments, crop_size, in_channels=1))

    @cached_property
    def _fine_tuning_source(self) -> tuple[Network, TrainingProvenance] | None:
        transfer = self.settings.transfer
        return load_source_network(str(transfer.source)) if transfer.name == "finetune" else None

    @cached_property
    def fine_tuning(self) -> FineTuning | None:
        """What `transfer=finetune` trains, or None for any other run."""
        if not self._fine_tuning_source:
            return None
        min_class_size = self.settings.transfer.min_class_size
        return FineTuning(*self._fine_tuning_source, self.split, min_class_size)

    @cached_property
    def split(self) -> Split:
        """The chips, after the seed-dependent sampling."""
        if self._split:
            return self._split
        settings = self.settings
        get_window_size = partial(compute_window_size, settings=settings.augment)
        source_spec = self._fine_tuning_source[0].spec if self._fine_tuning_source else None
        options: dict[str, Any] = {
            "masks": SEGMENTATION in self.weights,
            "polarisations": source_spec.polarisations if source_spec else None,
            "transposed": bool(source_spec and source_spec.transposed),
        }
        data = settings.data
        window_key = settings.augment if data.crop == "auto" else get_window_size(data.crop)
        # `per_class` and `fraction` apply only later, in `create_training_split`.
        data_key = data.model_dump(exclude={"per_class", "fraction"})
        split = SHARED_RESULTS.get_or_compute(
            "chips",
            partial(load_chips, data, settings.protocol, get_window_size, **options),
            (data_key, settings.protocol, window_key, options),
        )
        known_classes = source_spec.classes if source_spec else []
        split = prepend_classes(split, known_classes)
        split = create_training_split(
            split, split.chips.fingerprints, settings.data, settings.seed, known_classes
        )
        # The pool is always loaded, so that all methods of a sweep have the same identity.
        split = add_unlabelled_pool(split, settings.data)
        if self._method.uses_unlabelled_chips:
            return split
        return replace(split, unlabelled=split.unlabelled[:0])

    def _create_spec(
        self, task_arguments: dict[str, dict[str, Any]], crop_size: int, in_channels: int
    ) -> NetworkSpec:
        settings = self.settings
        return NetworkSpec(
            model=components.convert_to_plain_data(settings.model),
            tasks=components.convert_to_plain_data(task_arguments),
            crop=crop_size,
            in_channels=in_channels,
            channels=settings.data.extract_pixel_settings(),
            scaling=Scaling(**settings.recipe.model_dump(include=set(Scaling.model_fields))),
            mirror=settings.augment.flip,
            turn=settings.recipe.turn,
            shift_turned=settings.recipe.shift_turned,
            steep=bool(settings.augment.steep),
        )

    @cached_property
    def spec(self) -> NetworkSpec:
        """The specification of the run's network."""
        settings = self.settings
        task_options = {name: dict(task.model_extra or {}) for name, task in settings.tasks.items()}
        if not settings.data.shadow:
            task_options.setdefault(SEGMENTATION, {})["labels"] = 2  # Background and target.
        split = self.split
        task_arguments = {
            name: task_class.arguments_for(split, **task_options.get(name, {}))
            for name, task_class in self.task_classes.items()
        }
        spec = self._create_spec(task_arguments, split.crop, split.chips.images.shape[1])

        depression_range = compute_depression_range(
            split.records(split.train), split.records(split.unlabelled)
        )
        if not settings.recipe.match_depression:
            depression_range = None
        covered_range = None
        if depression_range:
            covered_range = compute_covered_range(depression_range, settings.augment)
        spec = spec.model_copy(
            update={
                "shrink": split.shrink,
                "transposed": bool(split.dataset and split.dataset.transposed),
                "polarisations": split.selection.polarisations,
                "depression": depression_range,
                "covered_depression": covered_range,
            }
        )
        return self.fine_tuning.adapt_spec(spec) if self.fine_tuning else spec

    @cached_property
    def tasks(self) -> dict[str, Task]:
        """The run's tasks, by name."""
        return build_tasks(self.spec.tasks)

    @cached_property
    def clutter_bank(self) -> ClutterPatchBank | None:
        """The clutter patches from `data.clutter`, or None if it is not set."""
        data, spec = self.settings.data, self.spec
        return load_clutter_patches(data, spec.crop, spec.in_channels) if data.clutter else None

    @cached_property
    def data(self) -> ChipDataModule:
        """The data module that produces the run's batches."""
        settings = self.settings
        return ChipDataModule(
            self.split,
            self.tasks,
            settings.recipe,
            settings.augment,
            self.augmentations,
            settings.seed,
            convert_depressions(self.spec, get_depressions(self.split.chips.chips)),
            self.clutter_bank,
        )

    def build_network(self, spec: NetworkSpec | None = None, seed: int | None = None) -> Network:
        """Build a network with its initial weights. `spec` and `seed` default to the run's."""
        torch.manual_seed(self.settings.seed if seed is None else seed)
        network = build_network(spec or self.spec)
        initialise_weights(network, self.settings.recipe.init)
        self.weight_notes = load_initial_weights(network.backbone, self.settings.model)
        if self.settings.recipe.norm_momentum:
            set_norm_momentum(network, self.settings.recipe.norm_momentum)
        return network

    def compute_identity(self, source_fingerprint: str) -> Identity:
        """Compute the run's identity. Only its `split` field depends on the seed.

        Args:
            source_fingerprint: The fingerprint of the transfer source, or empty without one.
        """
        # Fixed task arguments and a fixed seed give all seeds the same architecture fingerprint.
        fixed_tasks: dict[str, dict[str, Any]] = {RECOGNITION: _PLACEHOLDER_RECOGNITION_ARGUMENTS}
        if SEGMENTATION in self.tasks:
            fixed_tasks[SEGMENTATION] = {}
        network = self.build_network(self.spec.model_copy(update={"tasks": fixed_tasks}), seed=0)
        architecture_fingerprint = compute_architecture_fingerprint(network)

        target_fingerprints = [
            compute_array_fingerprint(task.targets(self.split))
            for name, task in self.tasks.items()
            if name not in fixed_tasks
        ]
        if self.clutter_bank:
            patches = self.clutter_bank.patches.numpy(force=True)
            target_fingerprints.append(compute_array_fingerprint(patches))
        return self.split.identity.model_copy(
            update={
                "network": architecture_fingerprint,
                "targets": compute_fingerprint(target_fingerprints),
                "source": source_fingerprint,
            }
        )

    @cached_property
    def _has_targets(self) -> dict[str, np.ndarray]:
        """For each task, a boolean array that is true for the chips that have a target.

        Raises:
            UserError: If no training chip has a target for one of the tasks.
        """
        has_targets = {
            name: has_target(self.data.tensors[name]).numpy(force=True) for name in self.tasks
        }
        for name, has_task_target in has_targets.items():
            if not has_task_target[self.split.train].any():
                raise UserError(
                    f"No training chip has a target for the task {name}. Use data that provides "
                    f"one (azimuths come from Phoenix headers or a table), or set loss.{name}=0."
                )
        return has_targets

    def create_missing_target_notes(self) -> list[Note]:
        """Return a note for each task whose target only some training chips have."""
        train_rows = self.split.train
        notes = []
        for name, has_task_target in self._has_targets.items():
            target_count = has_task_target[train_rows].sum()
            if target_count < len(train_rows) and name != SEGMENTATION:
                text = f" training chips have targets for {name}."
                notes.append(
                    create_note(NoteKind.TRAINING, target_count, " of the ", len(train_rows), text)
                )
        return notes

    def _list_partially_labelled_tasks(self) -> list[str]:
        """Return the tasks for which a batch can contain chips without a target."""
        rows = np.concatenate([self.split.train, self.split.val])
        has_unlabelled_chips = len(self.split.unlabelled) > 0
        return [
            name
            for name, has_task_target in self._has_targets.items()
            if (has_unlabelled_chips and name != RECOGNITION)
            or self.clutter_bank
            or not has_task_target[rows].all()
        ]

    def _set_up_method(self, network: Network) -> Method:
        """Return the run's method, with its modules created and its streams requested."""
        if self.fine_tuning:
            self._method = self.fine_tuning.select_method(self._method)
        if type(self._method).setup is not Method.setup:
            torch.manual_seed(self.settings.seed)
            blank = torch.zeros(1, self.spec.in_channels, self.spec.crop, self.spec.crop)
            with torch.no_grad():
                embedding = copy.deepcopy(network).eval()(blank, with_embedding=True)[EMBEDDING]
            self._method.setup(network, embedding.shape[1])
        self.data.streams = self._method.streams
        return self._method

    def build_module(self, network: Network, identity: Identity) -> MultiTaskModule:
        """Build the Lightning module that trains `network` and stores `identity` in checkpoints."""
        settings = self.settings
        losses: dict[str, LossFunction] = {name: task.loss for name, task in self.tasks.items()}
        losses[RECOGNITION] = CrossEntropyLoss(settings.recipe.label_smoothing)
        tasks_without_ground_truth = [
            name for name, task in self.tasks.items() if not task.is_ground_truth(self.split)
        ]
        recipe = settings.recipe
        if self.fine_tuning and not self.fine_tuning.replays_features:
            recipe = recipe.model_copy(update={"lr": recipe.lr * settings.transfer.lr_factor})
        return MultiTaskModule(
            network,
            self.tasks,
            losses | self.loss_overrides,
            self.weighting,
            recipe,
            settings.seed,
            self._list_partially_labelled_tasks(),
            tasks_without_ground_truth,
            settings.compile,
            {"format_version": FORMAT_VERSION, "identity": identity.model_dump()},
            cuda_graphs=settings.cuda_graphs,
            method=self._set_up_method(network),
        )
