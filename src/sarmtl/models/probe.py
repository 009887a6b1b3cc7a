"""Fingerprints of a network's layers and outputs.

A checkpoint stores no source code, so these detect whether the network's implementation changed.
"""

import numpy as np
import torch
from torch import Tensor, nn

from sarmtl.fingerprints import compute_fingerprint
from sarmtl.models.network import Network
from sarmtl.runs.identity import ArchitectureFingerprint, ProbeOutputs

_MAX_CHUNKS_PER_OUTPUT = 12


def _summarise_output(output: Tensor) -> list[float]:
    """Return the RMS plus the mean of each chunk of `output`, to 6 significant digits."""
    chunks = output.flatten().tensor_split(min(_MAX_CHUNKS_PER_OUTPUT, output.numel()))
    return [float(f"{chunk.square().mean().sqrt() + chunk.mean():.6g}") for chunk in chunks]


@torch.no_grad()
def compute_probe_outputs(network: Network) -> ProbeOutputs:
    """Summarise the feature maps and outputs of a network on the CPU for three fixed images."""
    crop_size = network.spec.crop
    generator = np.random.RandomState(0)  # Its stream is the same in every NumPy version.
    images = generator.rayleigh(size=(3, network.spec.in_channels, crop_size, crop_size))
    centre = slice(crop_size // 3, -crop_size // 3)
    images[..., centre, centre] *= 6  # Simulate a bright target.
    inputs = torch.tensor(images, dtype=torch.float32)
    outputs = [
        *network.compute_feature_maps(network.scale_input(inputs)),
        *network(inputs).values(),
    ]
    return [_summarise_output(output) for output in outputs]


def compute_architecture_fingerprint(network: Network) -> ArchitectureFingerprint:
    """Compute the fingerprint of a newly built network. This alters its batch norm statistics."""
    network.eval()
    layer_properties: list[object] = [tuple(weight.shape) for weight in network.parameters()]
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            # Without batch statistics, an untrained network's output barely depends on its input.
            layer.train()
            layer_properties.append(layer.momentum)
        elif isinstance(layer, nn.Dropout | nn.Dropout2d):
            layer_properties.append(layer.p)
    return ArchitectureFingerprint(
        layers=compute_fingerprint(layer_properties), answers=compute_probe_outputs(network)
    )
