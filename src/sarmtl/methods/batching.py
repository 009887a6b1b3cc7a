"""Run several batches through a network in one forward pass."""

import torch

from sarmtl.models.network import Network, Outputs
from sarmtl.training.datamodule import STEEP
from sarmtl.transforms.augmentation import IMAGE, Batch


def run_on_batches(network: Network, *batches: Batch) -> list[Outputs]:
    """Return the outputs, with `embedding`, of each batch from one concatenated forward pass.

    Batch norm then sees all the batches together, as its running statistics will. Separate passes
    would normalise each domain on its own during training, but not during prediction.

    Args:
        network: The network being trained.
        batches: Labelled or unlabelled batches.
    """
    images = [batch[IMAGE] for batch in batches]
    steep = None
    if any(STEEP in batch for batch in batches):
        steep = torch.cat(
            [
                batch.get(STEEP, batch[IMAGE].new_zeros(len(batch[IMAGE]), dtype=torch.bool))
                for batch in batches
            ]
        )
    outputs = network(torch.cat(images), steep=steep, with_embedding=True)
    chunks = {name: output.split(list(map(len, images))) for name, output in outputs.items()}
    return [{name: chunks[name][index] for name in chunks} for index in range(len(batches))]
