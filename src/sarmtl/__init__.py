"""Joint recognition and segmentation of SAR chips."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sarmtl.api import datamodule, fit
    from sarmtl.evaluation.scoring import score
    from sarmtl.inference.model import load

__all__ = ["datamodule", "fit", "load", "score"]
__version__ = "0.3.0"

_MODULES_BY_EXPORT = {
    "datamodule": "api",
    "fit": "api",
    "load": "inference.model",
    "score": "evaluation.scoring",
}


def __getattr__(name: str) -> Any:
    """Import `name` lazily, so that importing the package does not import torch."""
    if name not in _MODULES_BY_EXPORT:
        raise AttributeError(f"module 'sarmtl' has no attribute {name!r}")
    return getattr(import_module(f"sarmtl.{_MODULES_BY_EXPORT[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
