"""Deterministic inputs and weights for networks whose checkpoints are too large to store."""

import zlib

import numpy as np
import torch

PICTURES = np.random.RandomState(0).rayleigh(size=(2, 64, 64)).astype(np.float32)


def named_weights(shapes):
    """Return a state dict with the given shapes, seeding each tensor from its name."""
    weights = {}
    for name, shape in shapes.items():
        generator = np.random.RandomState(zlib.crc32(name.encode()))
        samples = generator.uniform(-1, 1, min(np.prod(shape, dtype=int), 9973))
        values = torch.tensor(np.resize(samples, shape), dtype=torch.float32)
        if len(shape) > 1:
            weights[name] = values * (3 / values[0].numel()) ** 0.5
        elif name.endswith(("weight", "running_var")):
            weights[name] = values / 4 + 1
        else:
            weights[name] = values / 4
    return weights
