"""The data module, which stores chips on the device and builds batches from them.

A row is the index of a chip in the arrays of a `Split`. A window is the stored central region of a
chip, from which the crops are extracted.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import override

import numpy as np
import torch
from lightning import LightningDataModule
from torch import Tensor

from sarmtl.data.sampling import sample_epoch_order
from sarmtl.data.split import Split
from sarmtl.errors import UserError
from sarmtl.settings import MAX_CROPS_PER_EPOCH, Augment, Batching
from sarmtl.sharing import SHARED_RESULTS
from sarmtl.task_names import RECOGNITION, SEGMENTATION
from sarmtl.tasks import Task
from sarmtl.tasks.base import IGNORE
from sarmtl.tasks.presence import PRESENCE
from sarmtl.training.streams import (
    LABELLED,
    UNLABELLED,
    Stream,
    TrainingChips,
    prefix_keys,
    select_augmentation,
)
from sarmtl.transforms.augmentation import IMAGE, Augmentation, Batch, augment_batch, warp_batch
from sarmtl.transforms.clutter_patches import ClutterPatchBank
from sarmtl.transforms.geometric import Warp

# Keys of the optional entries of a batch.
DEPRESSION = "depression_degrees"
STEEP = "steep"

_STREAM_SEED_KEY = 2**31  # Separates the draws of further views from those of the first.
_MIN_EVALUATION_BATCH_SIZE = 64
_MAX_EVALUATION_BATCH_SIZE = 256
# Pixels per augmentation call. On a GPU, a call of this size is about as fast as one small batch.
_GPU_CHUNK_PIXELS = 2**23


def derive_seed(*keys: int) -> int:
    """Return a seed that is independent for each combination of `keys`."""
    return int(np.random.SeedSequence(keys).generate_state(1)[0])


def _get_missing_value(targets: Tensor) -> float:
    """Return the value that marks a missing target of this dtype."""
    return math.nan if targets.is_floating_point() else IGNORE


def _mask_targets(targets: Tensor, rows: np.ndarray) -> Tensor:
    """Return `targets` with the targets of `rows` marked as missing."""
    if not len(rows):
        return targets
    if targets.dtype in (torch.bool, torch.uint8):
        targets = targets.short()  # These dtypes cannot represent IGNORE.
    return targets.index_fill(0, torch.from_numpy(rows), _get_missing_value(targets))


def _split_batch(combined_batch: Batch, rows_by_step: Sequence[Tensor]) -> list[Batch]:
    """Divide the batch of the concatenated `rows_by_step` into one batch per step."""
    if len(rows_by_step) == 1:
        return [combined_batch]
    batch_sizes = [len(rows) for rows in rows_by_step]
    chunks_by_key = [tensor.split(batch_sizes) for tensor in combined_batch.values()]
    return [
        dict(zip(combined_batch, tensors, strict=True))
        for tensors in zip(*chunks_by_key, strict=True)
    ]


class BatchLoader:
    """An iterable of batches with a known length, used in place of a `DataLoader`."""

    def __init__(self, generate_batches: Callable[[], Iterator[Batch]], batch_count: int) -> None:
        """Initialise the loader.

        Args:
            generate_batches: Called once per iteration over the loader.
            batch_count: Number of batches that each call yields.
        """
        self._generate_batches = generate_batches
        self._batch_count = batch_count

    def __iter__(self) -> Iterator[Batch]:
        """Start a new pass over the batches."""
        return self._generate_batches()

    def __len__(self) -> int:
        """Return the number of batches in one pass."""
        return self._batch_count


class ChipDataModule(LightningDataModule):
    """Batches of chips, gathered and augmented on the device, for Lightning or a custom loop.

    A batch is a dict with crops (N, C, S, S) under `image` and each task's targets under the task's
    name. It depends only on the seed, the epoch and the batch index, so a resumed run gets the same
    batches as an uninterrupted one. With several devices, each gets a shard of every training
    batch. With `augment.steep`, training batches also hold a boolean tensor (N,) under `steep` that
    flags the crops with steep-depression augmentation. Pass it to the network.

    Attributes:
        epoch: Epoch of the next pass over `train_dataloader()`. Under a Trainer, the Trainer's
            current epoch is used.
        model_labels: Pseudo-label of each unlabelled chip, or -1 if the chip is not trained on.
    """

    def __init__(
        self,
        split: Split,
        tasks: Mapping[str, Task],
        batching: Batching,
        augmentation: Augment,
        extra: Sequence[Augmentation] = (),
        seed: int = 0,
        depressions: Tensor | None = None,
        ground: ClutterPatchBank | None = None,
    ) -> None:
        """Initialise the data module.

        Args:
            split: Decoded chips and their assignment to training, validation and test.
            tasks: Tasks by name. Batches hold the targets of each.
            batching: Batch size, epoch length and class balancing.
            augmentation: Settings of the built-in training augmentations.
            extra: Custom augmentations, applied after the built-in ones.
            seed: Seed of the sampling order and the augmentations.
            depressions: Depression angle of each row, in degrees. Validation and test batches hold
                it under `depression_degrees`. `average_views` applies the range stretch later.
            ground: Real clutter patches. Some training crops are pasted into them, and target-free
                patches are appended to each training batch.

        Raises:
            UserError: If an epoch would exceed the maximum number of crops.
        """
        super().__init__()
        self.split = split
        self.tasks = tasks
        self.batching = batching
        self.augmentation = augmentation
        self.extra = extra
        self.seed = seed
        self.depressions = depressions
        self.ground = ground
        self.model_labels = np.full(len(split.unlabelled), -1)
        self.streams: Mapping[str, Stream] = {LABELLED: Stream()}
        self.epoch = 0
        self.rank = 0
        self.world_size = 1

        if batching.crops_per_class:
            self.crops_per_epoch = batching.crops_per_class * len(split.classes)
        else:
            chip_count = len(split.train) + len(split.unlabelled)
            self.crops_per_epoch = max(chip_count, batching.least_crops)
        if self.crops_per_epoch > MAX_CROPS_PER_EPOCH:
            raise UserError(
                f"An epoch has at most {MAX_CROPS_PER_EPOCH:,} crops, but these settings give "
                f"{self.crops_per_epoch:,}. Lower recipe.crops_per_class."
            )
        self.steps_per_epoch = math.ceil(len(self._sample_epoch_rows(0)) / batching.batch_size)

        self.tensors = {IMAGE: torch.from_numpy(np.require(split.chips.images, requirements="W"))}
        for name, task in tasks.items():
            targets = torch.from_numpy(np.require(task.targets(split), requirements="W"))
            if name != PRESENCE:  # Unlabelled chips contain a target too.
                targets = _mask_targets(targets, split.unlabelled)
            self.tensors[name] = targets
        self._target_warps = {name: task.warp_target for name, task in tasks.items()}

    @property
    def classes(self) -> list[str]:
        """Class names of the recognition task."""
        return self.split.classes

    def to(self, device: torch.device | str) -> "ChipDataModule":
        """Move the chips and targets to `device`, where batches are then built, and return self."""
        images = SHARED_RESULTS.get_or_compute(
            "device images", partial(self.tensors[IMAGE].to, device), device, self.split.chips
        )
        tensors = self.tensors | {IMAGE: images}
        self.tensors = {name: tensor.to(device) for name, tensor in tensors.items()}
        return self

    @override
    def setup(self, stage: str) -> None:
        if self.trainer:
            self.rank = self.trainer.global_rank
            self.world_size = self.trainer.world_size
            self.to(self.trainer.strategy.root_device)

    def take_model_labels(self, labels: np.ndarray) -> None:
        """Set the pseudo-labels of the unlabelled chips, with effect from the next epoch.

        Args:
            labels: Class index of each unlabelled chip, or -1 to exclude it from training.
        """
        labels = labels.astype(np.int64)
        self.model_labels = labels
        targets = self._move_to_device(np.where(labels < 0, IGNORE, labels))
        self.tensors[RECOGNITION][self._move_to_device(self.split.unlabelled)] = targets

    def collect_training_chips(self) -> TrainingChips:
        """Return a copy of the labelled and unlabelled training chips."""
        split = self.split
        windows = split.chips.images[np.concatenate([split.train, split.unlabelled])]
        return TrainingChips(windows, split.labels[split.train], self.model_labels.copy())

    @override
    def state_dict(self) -> dict[str, Tensor]:
        return {"pseudo_labels": torch.from_numpy(self.model_labels)}

    @override
    def load_state_dict(self, state_dict: dict[str, Tensor]) -> None:
        self.take_model_labels(state_dict["pseudo_labels"].numpy(force=True))

    def _sample_epoch_rows(self, epoch: int) -> np.ndarray:
        """Return the labelled and pseudo-labelled rows of `epoch`, in training order."""
        split = self.split
        labels = split.labels.copy()
        labels[split.unlabelled] = self.model_labels
        rows = np.concatenate([split.train, split.unlabelled[self.model_labels >= 0]])
        return sample_epoch_order(
            rows,
            labels,
            self.crops_per_epoch,
            balance=self.batching.balance,
            seed=self.seed,
            epoch=epoch,
        )

    def _move_to_device(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.tensors[IMAGE].device)

    def _gather_windows(self, rows: Tensor) -> Batch:
        """Return the uncropped images and the targets of `rows`."""
        return {name: tensor.index_select(0, rows) for name, tensor in self.tensors.items()}

    def sample_train_rows(self, epoch: int) -> list[Tensor]:
        """Return this device's row indices for each step of `epoch`."""
        epoch_rows = self._move_to_device(self._sample_epoch_rows(epoch))
        rows_by_step = epoch_rows.tensor_split(self.steps_per_epoch)
        return [rows.tensor_split(self.world_size)[self.rank] for rows in rows_by_step]

    def _mix_with_clutter(self, batch: Batch, generator: torch.Generator) -> Batch:
        """Paste some crops into clutter, and append target-free crops with their targets."""
        assert self.ground
        images = self.ground.mix_into_batch(batch.pop(IMAGE), generator)
        for name, targets in batch.items():
            shape = len(images) - len(targets), *targets.shape[1:]
            # Label 0 is the negative class of presence, and the background of segmentation.
            fill_value = 0 if name in (PRESENCE, SEGMENTATION) else _get_missing_value(targets)
            batch[name] = torch.cat([targets, targets.new_full(shape, fill_value)])
        return batch | {IMAGE: images}

    def _build_augmented_batches(
        self, rows_by_step: Sequence[Tensor], settings: Augment, generator: torch.Generator
    ) -> list[Batch]:
        """Augment the rows of several steps in one call, and return one batch per step."""
        combined_batch = augment_batch(
            self._gather_windows(torch.cat(list(rows_by_step))),
            self.split.crop,
            settings,
            generator,
            self._target_warps,
            self.split.chips.channel_format,
            self.extra,
            self._mix_with_clutter if self.ground else None,
        )
        return _split_batch(combined_batch, rows_by_step)

    def _generate_mixed_depression_batches(
        self, rows_by_step: Sequence[Tensor], generator: torch.Generator
    ) -> Iterator[Batch]:
        """Yield one batch per step, whose second half has the steep-depression augmentation."""
        regular_rows = [rows[::2] for rows in rows_by_step]
        # A step with one row uses it in both halves, so that neither half is empty.
        steep_rows = [rows[1::2] if len(rows) > 1 else rows for rows in rows_by_step]
        regular_halves = self._build_augmented_batches(regular_rows, self.augmentation, generator)
        steep_halves = self._build_augmented_batches(
            steep_rows, self.augmentation.create_steep_settings(), generator
        )
        for regular, steep in zip(regular_halves, steep_halves, strict=True):
            batch = {name: torch.cat([regular[name], steep[name]]) for name in regular}
            indices = torch.arange(len(batch[IMAGE]), device=generator.device)
            yield batch | {STEEP: indices >= len(regular[IMAGE])}

    def _sample_unlabelled_rows(self, epoch: int, row_count: int) -> Tensor:
        """Return `row_count` unlabelled rows. None repeats before all have been drawn."""
        generator = np.random.default_rng(
            derive_seed(self.seed, epoch, self.rank, _STREAM_SEED_KEY)
        )
        pool = self.split.unlabelled
        permutations = [
            generator.permutation(pool) for _ in range(math.ceil(row_count / len(pool)))
        ]
        return self._move_to_device(np.concatenate(permutations)[:row_count])

    def _create_further_views(
        self, rows_by_stream: Mapping[str, Tensor], generator: torch.Generator
    ) -> Batch:
        """Return every view except the first labelled one, with the keys of `prefix_keys`."""
        merged_batch: Batch = {}
        for stream_name, stream in self.streams.items():
            windows = self._gather_windows(rows_by_stream[stream_name])
            for view_index, view in enumerate(stream.views):
                if (stream_name, view_index) == (LABELLED, 0):
                    continue
                batch = augment_batch(
                    windows,
                    self.split.crop,
                    select_augmentation(view, self.augmentation),
                    generator,
                    self._target_warps,
                    self.split.chips.channel_format,
                    self.extra if view == "strong" else (),
                )
                if stream_name == UNLABELLED:  # Its targets are all marked as missing.
                    batch = {IMAGE: batch[IMAGE]}
                merged_batch |= prefix_keys(batch, stream_name, view_index)
        return merged_batch

    def _generate_train_batches(self) -> Iterator[Batch]:
        epoch = self.trainer.current_epoch if self.trainer else self.epoch
        self.epoch = epoch + 1
        rows_by_step = self.sample_train_rows(epoch)
        batches = self._generate_labelled_batches(rows_by_step, epoch)
        if self.streams == {LABELLED: Stream()}:
            yield from batches
            return
        if self.augmentation.steep:  # Such batches hold the even rows, and then the odd ones.
            rows_by_step = [torch.cat([rows[::2], rows[1::2]]) for rows in rows_by_step]
        rows_by_stream: dict[str, list[Tensor]] = {LABELLED: rows_by_step}
        if UNLABELLED in self.streams:
            batch_sizes = [len(rows) for rows in rows_by_step]
            unlabelled_rows = self._sample_unlabelled_rows(epoch, sum(batch_sizes))
            rows_by_stream[UNLABELLED] = list(unlabelled_rows.split(batch_sizes))
        generator = torch.Generator(self.tensors[IMAGE].device)
        for steps in self._list_step_chunks(rows_by_step):
            generator.manual_seed(
                derive_seed(self.seed, epoch, steps.start, self.rank, _STREAM_SEED_KEY)
            )
            chunk_rows = {name: torch.cat(rows[steps]) for name, rows in rows_by_stream.items()}
            further_views = self._create_further_views(chunk_rows, generator)
            for views in _split_batch(further_views, rows_by_step[steps]):
                yield next(batches) | views

    def _list_step_chunks(self, rows_by_step: Sequence[Tensor]) -> list[slice]:
        """Return the ranges of steps whose crops are augmented in one call."""
        batch_size = len(rows_by_step[0])
        step_count = self._choose_chunk_size(batch_size) // batch_size
        if self.extra or self.ground:  # These may mix crops, so they get one batch at a time.
            step_count = 1
        return [
            slice(start, start + step_count) for start in range(0, len(rows_by_step), step_count)
        ]

    def _generate_labelled_batches(self, rows_by_step: list[Tensor], epoch: int) -> Iterator[Batch]:
        generator = torch.Generator(self.tensors[IMAGE].device)
        for steps in self._list_step_chunks(rows_by_step):
            generator.manual_seed(derive_seed(self.seed, epoch, steps.start, self.rank))
            chunk = rows_by_step[steps]
            if self.augmentation.steep:
                yield from self._generate_mixed_depression_batches(chunk, generator)
            else:
                yield from self._build_augmented_batches(chunk, self.augmentation, generator)

    def _choose_chunk_size(self, min_size: int) -> int:
        """Return the number of chips to process in one call, which is `min_size` except on CUDA."""
        windows = self.tensors[IMAGE]
        if not windows.is_cuda:
            return min_size
        return max(_GPU_CHUNK_PIXELS // windows[0].numel(), min_size)

    def _create_evaluation_loader(self, rows: np.ndarray) -> BatchLoader:
        chunk_size = self._choose_chunk_size(_MIN_EVALUATION_BATCH_SIZE)
        batch_size = min(chunk_size, _MAX_EVALUATION_BATCH_SIZE)

        def generate_batches() -> Iterator[Batch]:
            if not len(rows):
                return
            centre_crop = Warp(self.tensors[IMAGE].shape[-1], self.split.crop)
            for batch_rows in self._move_to_device(rows).split(batch_size):
                windows = self._gather_windows(batch_rows)
                batch = warp_batch(windows, centre_crop, self._target_warps)
                if self.depressions is not None:
                    batch[DEPRESSION] = self.depressions.to(batch_rows.device)[batch_rows]
                yield batch

        return BatchLoader(generate_batches, math.ceil(len(rows) / batch_size))

    @override
    def train_dataloader(self) -> BatchLoader:
        """Return a loader of augmented training crops. Each pass over it is a new epoch."""
        return BatchLoader(self._generate_train_batches, self.steps_per_epoch)

    @override
    def val_dataloader(self) -> BatchLoader:
        """Return a loader of centre crops of the validation chips, empty if there are none."""
        return self._create_evaluation_loader(self.split.val)

    @override
    def test_dataloader(self) -> BatchLoader:
        """Return a loader of centre crops of the test chips."""
        return self._create_evaluation_loader(self.split.test)
