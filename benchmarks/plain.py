"""The speed baseline: the same networks in plain float32 PyTorch, with a per-sample DataLoader."""

import time
from collections.abc import Iterator
from typing import override

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset, RandomSampler

from sarmtl import hardware
from sarmtl.data.split import Split
from sarmtl.inference.runner import concatenate_outputs
from sarmtl.io.masks import UNLABELLED
from sarmtl.models.layers.pooling import MaxPool
from sarmtl.models.network import Network
from sarmtl.tasks import build_tasks
from sarmtl.tasks.tta import average_views, get_default_views


def convert_to_plain_network(network: Network) -> Network:
    """Return `network` on the default device, with torch's standard pooling and memory format."""
    for module in network.modules():
        if isinstance(module, MaxPool):
            module.__class__ = nn.MaxPool2d  # type: ignore[assignment]
    return network.to(hardware.get_default_device())


class RandomCropDataset(Dataset[tuple[Tensor, ...]]):
    """Random crops of decoded chips as (image, label, mask), with no other augmentation."""

    def __init__(self, split: Split, crop_size: int) -> None:
        """Store `split`, whose training rows are cropped to `crop_size` pixels."""
        self.split = split
        self.crop_size = crop_size

    def __len__(self) -> int:
        """Return the number of training chips."""
        return len(self.split.train)

    @override
    def __getitem__(self, index: int) -> tuple[Tensor, ...]:
        chips = self.split.chips
        row = self.split.train[index]
        top, left = np.random.randint(chips.images.shape[-1] - self.crop_size + 1, size=2)
        window = row, ..., slice(top, top + self.crop_size), slice(left, left + self.crop_size)
        if chips.masks is None:
            mask = torch.zeros(())
        else:
            mask = torch.from_numpy(chips.masks[window]).long()
        image = torch.from_numpy(chips.images[window]).float()
        return image, torch.tensor(self.split.labels[row]), mask


def run_training_steps(
    network: Network,
    optimizer: torch.optim.Optimizer,
    split: Split,
    batch_size: int,
    crop_count: int,
) -> Iterator[Tensor]:
    """Train on `crop_count` random crops, and yield the loss after each step."""
    dataset = RandomCropDataset(split, network.spec.crop)
    sampler = RandomSampler(dataset, num_samples=crop_count)
    for batch in DataLoader(dataset, batch_size, sampler=sampler):
        images, labels, masks = (tensor.to(hardware.get_default_device()) for tensor in batch)
        logits = network(images)
        loss = functional.cross_entropy(logits["recognition"], labels)
        if "segmentation" in logits:
            loss = loss + functional.cross_entropy(
                logits["segmentation"], masks, ignore_index=UNLABELLED
            )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.detach()


def measure_training_throughput(
    network: Network, split: Split, batch_size: int, crops_per_epoch: int, epoch_count: int
) -> float:
    """Return the training throughput in crops per second, excluding one warm-up epoch."""
    optimizer = torch.optim.AdamW(convert_to_plain_network(network).parameters())
    end_times = []
    for _ in range(epoch_count):
        *_, last_loss = run_training_steps(network, optimizer, split, batch_size, crops_per_epoch)
        last_loss.item()  # Synchronises with the device.
        end_times.append(time.perf_counter())
    return crops_per_epoch * (epoch_count - 1) / (end_times[-1] - end_times[0])


@torch.no_grad()
def predict_labels(network: Network, crops: np.ndarray, batch_size: int) -> dict[str, np.ndarray]:
    """Return the class index of each crop and, with segmentation, of each pixel, by task."""
    tasks = build_tasks(network.spec.tasks)
    views = get_default_views(network.spec)
    outputs = []
    for batch in torch.from_numpy(crops).split(batch_size):
        images = batch.to(hardware.get_default_device()).float()
        logits_by_task = average_views(network, tasks, images, views)
        outputs.append(
            {task: logits.argmax(1).cpu().numpy() for task, logits in logits_by_task.items()}
        )
    return concatenate_outputs(outputs)
