"""Training methods that extend supervised training."""

from sarmtl.methods.batching import run_on_batches
from sarmtl.methods.dann import Dann
from sarmtl.methods.fixmatch import FixMatch
from sarmtl.training.method import Method
from sarmtl.training.streams import Batches, Stream, TrainingChips

__all__ = ["Batches", "Dann", "FixMatch", "Method", "Stream", "TrainingChips", "run_on_batches"]
