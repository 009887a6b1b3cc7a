"""Heads, which map the scaled chips and the backbone's feature maps to one task's output."""

import copy
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn


class _InputRecorder:
    """Stands in for a layer during one forward pass, and keeps the layer's first input."""

    def __init__(self, layer: nn.Module) -> None:
        self.layer = layer
        self.inputs: list[Tensor] = []

    def __call__(self, *arguments: Tensor, **options: object) -> object:
        self.inputs.append(arguments[0])
        return self.layer(*arguments, **options)

    def __getattr__(self, name: str) -> object:
        return getattr(self.layer, name)


def _substitute_layer(module: nn.Module, path: Sequence[str], substitute: Any) -> Any:
    """Return a shallow copy of `module` in which `substitute` replaces the layer at `path`."""
    if not path:
        return substitute
    module_copy = copy.copy(module)
    child = _substitute_layer(module.get_submodule(path[0]), path[1:], substitute)
    module_copy._modules = module._modules | {path[0]: child}
    return module_copy


class LastFeatureHead(nn.Module):
    """A head that uses only the last feature map."""

    def __init__(self, layers: nn.Module) -> None:
        """Initialise the head.

        Args:
            layers: Maps the last feature map to the output, like a backbone's `recognition_head`.
        """
        super().__init__()
        self.layers = layers

    def forward(self, image: Tensor, maps: list[Tensor]) -> Tensor:
        """Apply the layers to the last of `maps`. `image` is unused."""
        return self.layers(maps[-1])  # type: ignore[no-any-return]

    def _find_output_layer_name(self) -> str | None:
        names = [name for name, tensor in self.named_parameters() if tensor.ndim > 1]
        layer_names = {name.rpartition(".")[0] for name in names}
        return next(
            (name for name, _ in reversed(list(self.named_modules())) if name in layer_names), None
        )

    @property
    def output_layer(self) -> nn.Module | None:
        """The last layer with a weight matrix or kernel. Its input is the penultimate features."""
        name = self._find_output_layer_name()
        return self.get_submodule(name) if name else None

    def compute_output_and_features(
        self, image: Tensor, maps: list[Tensor]
    ) -> tuple[Tensor, Tensor | None]:
        """Return the output of `forward`, and the input (N, F) of any `output_layer`.

        Unlike a forward hook, this leaves the layers unmodified, so threads can share them.
        """
        name = self._find_output_layer_name()
        if not name:
            return self(image, maps), None
        recorder = _InputRecorder(self.get_submodule(name))
        output = _substitute_layer(self, name.split("."), recorder)(image, maps)
        return output, recorder.inputs[0].flatten(1)
