"""Image transforms: input scaling, training augmentation and robustness corruptions."""

from sarmtl.transforms.augmentation import Batch
from sarmtl.transforms.geometric import Warp

__all__ = ["Batch", "Warp"]
