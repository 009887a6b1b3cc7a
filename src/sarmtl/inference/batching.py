"""Division of a tensor of crops into batches of the size that suits its device."""

from collections.abc import Callable

import torch
from torch import Tensor

from sarmtl.models.network import Outputs

# Maps a batch of crops and their depression angles to named outputs.
BatchFunction = Callable[[Tensor, Tensor | None], Outputs]

# Pixels per batch: enough to saturate each CPU thread or a GPU, while still fitting in CPU cache.
_BATCH_PIXELS_PER_THREAD = 2**18
_GPU_BATCH_PIXELS = 2**22
_MAX_BATCH_SIZE = 512
_MIN_GPU_BATCH_SIZE = 16


def choose_batch_size(crop_size: int, device: torch.device) -> int:
    """Return the inference batch size for crops with an edge length of `crop_size` pixels."""
    pixel_count = _GPU_BATCH_PIXELS
    if device.type == "cpu":
        pixel_count = min(_BATCH_PIXELS_PER_THREAD * torch.get_num_threads(), pixel_count)
    return min(max(pixel_count // crop_size**2, 1), _MAX_BATCH_SIZE)


def compute_padded_batch_size(chip_count: int, device: torch.device) -> int:
    """Return the size to which a batch of `chip_count` crops is padded on `device`.

    A GPU selects convolution algorithms again for each new batch size, so batches are padded to a
    power of two. CPU batches and single crops are not padded.
    """
    if device.type == "cpu" or chip_count == 1:
        return chip_count
    next_power_of_two = 1 << (chip_count - 1).bit_length()
    return max(next_power_of_two, _MIN_GPU_BATCH_SIZE)


def apply_in_batches(function: BatchFunction, chips: Tensor, depressions: Tensor | None) -> Outputs:
    """Apply `function` to `chips` (N, C, S, S) in batches, and concatenate its outputs."""
    batch_size = choose_batch_size(chips.shape[-1], chips.device)
    batch_outputs = []
    for start in range(0, len(chips), batch_size):
        chip_count = min(batch_size, len(chips) - start)
        padded_size = min(compute_padded_batch_size(chip_count, chips.device), batch_size)
        rows: slice | Tensor = slice(start, start + chip_count)
        if padded_size > chip_count:  # The padding repeats crops.
            rows = start + torch.arange(padded_size, device=chips.device) % chip_count
        outputs = function(chips[rows].float(), None if depressions is None else depressions[rows])
        batch_outputs.append({name: output[:chip_count] for name, output in outputs.items()})
    return {name: torch.cat([batch[name] for batch in batch_outputs]) for name in batch_outputs[0]}
