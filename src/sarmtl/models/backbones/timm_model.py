"""Any convolutional network or vision transformer of the timm library."""

import math
from functools import partial
from typing import Any, override

import torch
from torch import Tensor
from torch.nn import functional

from sarmtl.errors import UserError
from sarmtl.models.backbones.base import Backbone

_MAX_DEFAULT_INPUT_SIZE = 224  # A multiple of the common patch sizes.
_TRANSFORMER_MAP_COUNT = 3


class Timm(Backbone):
    """A timm model as a feature extractor. Its classifier is average pooling and a linear layer."""

    def __init__(
        self, architecture: str, crop_size: int, input_size: int | None = None, in_channels: int = 1
    ) -> None:
        """Build the model with random weights.

        Args:
            architecture: A timm model name, optionally with the tag of its pretrained weights.
            crop_size: Edge length of the crops.
            input_size: Edge length to which the crops are resized. By default, a model with a
                fixed input size, such as a ViT, gets its pretraining size up to 224 pixels, and
                any other model gets the crops unchanged.
            in_channels: Number of input channels.
        """
        import timm  # It is slow to import.

        super().__init__()
        self.architecture = architecture
        self.in_channels = in_channels
        config = timm.models.get_pretrained_cfg(architecture)
        fixed_size = config.input_size[-1] if config and config.fixed_input_size else None
        self.input_size = input_size or crop_size
        if not input_size and fixed_size and fixed_size != crop_size:
            self.input_size = min(fixed_size, _MAX_DEFAULT_INPUT_SIZE)
        # timm's feature extractor serves every model that accepts the crops as they are.
        self._is_resized_transformer = bool(fixed_size) and {crop_size, self.input_size} != {
            fixed_size
        }
        self.net = self._create_network(pretrained=False)
        if self._is_resized_transformer:
            stages = self.net.feature_info[-_TRANSFORMER_MAP_COUNT:]
        else:
            stages = self.net.feature_info.get_dicts()
        self.channels = tuple(stage["num_chs"] for stage in stages)
        self.strides = tuple(stage["reduction"] for stage in stages)
        self._map_sizes: list[int] = []
        if self.input_size != crop_size:
            # Decoders need whole strides, so each map is resized to the nearest power of two.
            exponents = (math.log2(stride * crop_size / self.input_size) for stride in self.strides)
            self.strides = tuple(2 ** max(round(exponent), 0) for exponent in exponents)
            self._map_sizes = [math.ceil(crop_size / stride) for stride in self.strides]

    def _create_network(self, *, pretrained: bool) -> Any:
        import timm

        create_model = partial(
            timm.create_model, self.architecture, pretrained, in_chans=self.in_channels
        )
        if not self._is_resized_transformer:
            return create_model(features_only=True)
        transformer: Any = create_model(img_size=self.input_size, num_classes=0)
        transformer.prune_intermediate_layers(_TRANSFORMER_MAP_COUNT)  # Removes the classifier.
        return transformer

    @override
    def load_pretrained_weights(self) -> None:
        try:
            with torch.random.fork_rng(devices=[]):
                pretrained_network = self._create_network(pretrained=True)
        except Exception as error:  # The Hugging Face client raises many exception types.
            raise UserError(
                f"Failed to load the pretrained weights of {self.architecture} ({error}). Download "
                "them manually, and set model.pretrained=false model.weights=FILE."
            ) from error
        self.net.load_state_dict(pretrained_network.state_dict())

    @override
    def adapt_weights(self, name: str, source: Tensor, expected: Tensor) -> Tensor:
        if name.endswith("pos_embed") and source.ndim == expected.ndim == 3:
            from timm.layers.pos_embed import resample_abs_pos_embed

            transformer = getattr(self.net, "model", self.net)
            grid_size = list(transformer.patch_embed.grid_size)
            prefix_count = expected.shape[1] - math.prod(grid_size)
            source = resample_abs_pos_embed(source, grid_size, num_prefix_tokens=prefix_count)
        return super().adapt_weights(name, source, expected)

    def forward(self, x: Tensor) -> list[Tensor]:
        """Return the feature maps of `x` (N, C, S, S), from fine to coarse."""
        if self._map_sizes:
            x = functional.interpolate(x, self.input_size, mode="bilinear")
        if self._is_resized_transformer:
            feature_maps = self.net.forward_intermediates(
                x, indices=_TRANSFORMER_MAP_COUNT, norm=True, intermediates_only=True
            )
        else:
            feature_maps = self.net(x)
            if getattr(self.net, "output_fmt", None) == "NHWC":
                feature_maps = [feature_map.movedim(3, 1) for feature_map in feature_maps]
        if not self._map_sizes:
            return list(feature_maps)
        return [
            functional.interpolate(feature_map, size, mode="bilinear")
            for feature_map, size in zip(feature_maps, self._map_sizes, strict=True)
        ]
