"""Deep CORAL (Sun and Saenko 2016): match the embedding covariances of two domains.

python -m sarmtl.train method=coral data.unlabelled=DIR
"""

from types import MappingProxyType
from typing import override

from torch import Tensor, nn

from sarmtl.methods import Batches, Method, Stream, run_on_batches


class Coral(Method):
    """Penalise the difference between the covariances of labelled and unlabelled embeddings."""

    streams = MappingProxyType({"labelled": Stream(), "unlabelled": Stream()})
    loss_weights = MappingProxyType({"coral": 1.0})

    @override
    def compute_losses(self, network: nn.Module, batches: Batches) -> dict[str, Tensor]:
        (labelled,) = batches["labelled"]
        (unlabelled,) = batches["unlabelled"]
        source, target = run_on_batches(network, labelled, unlabelled)
        source_covariance = source["embedding"].float().T.cov(correction=0)
        target_covariance = target["embedding"].float().T.cov(correction=0)
        coral = (source_covariance - target_covariance).float().square().mean() / 4
        return self.compute_task_losses(source, labelled) | {"coral": coral}
