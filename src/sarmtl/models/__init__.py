"""Network architectures: a registered backbone with one head per task."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from sarmtl.errors import UserError
from sarmtl.models.backbones.aconvnets import AConvNets
from sarmtl.models.backbones.base import Backbone, Staged
from sarmtl.models.backbones.compact import Compact
from sarmtl.models.backbones.lenet import LeNet
from sarmtl.models.backbones.multi_task import MultiTaskEncoder
from sarmtl.models.backbones.optical import AlexNet, MobileNet, ResNet50, Vgg16
from sarmtl.models.backbones.tai_sarnet import TaiSarnet
from sarmtl.models.backbones.timm_model import Timm
from sarmtl.models.layers.adapt import adapt_first_convolution
from sarmtl.plugins import get_registered

__all__ = ["BACKBONES", "Backbone", "Staged", "Timm", "build_backbone"]

BACKBONES: dict[str, Callable[..., Backbone]] = {
    "multi_task": MultiTaskEncoder,
    "tai_sarnet": TaiSarnet,
    "compact": Compact,
    "lenet": LeNet,
    "aconvnets": AConvNets,
    "alexnet": AlexNet,
    "vgg16": Vgg16,
    "resnet50": ResNet50,
    "mobilenet": MobileNet,
    "timm": Timm,
}
"""Registry of backbone factories, by `model.name`."""


def select_initialisation_options(model_settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings `pretrained` and `weights`, except those that the factory accepts.

    They are applied only before training, so loading a checkpoint needs no other weights.
    """
    factory = get_registered("backbone", BACKBONES, model_settings["name"])
    parameters = inspect.signature(factory).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return {}
    return {
        key: model_settings[key]
        for key in ("pretrained", "weights")
        if key in model_settings and key not in parameters
    }


def build_backbone(
    name: str, in_channels: int = 1, network_crop_size: int = 88, **options: Any
) -> Backbone:
    """Build a registered backbone.

    Args:
        name: Key in `BACKBONES`.
        in_channels: Number of input channels. If the factory has no such parameter, the first
            convolution is adapted instead.
        network_crop_size: Edge length of the input, for a factory with a required `crop_size`.
        **options: Further arguments of the factory.

    Raises:
        UserError: If `name` is not registered or the factory rejects `options`.
    """
    factory = get_registered("backbone", BACKBONES, name)
    parameters = inspect.signature(factory).parameters
    for key in select_initialisation_options({"name": name, **options}):
        del options[key]
    if "crop_size" in parameters and parameters["crop_size"].default is inspect.Parameter.empty:
        options.setdefault("crop_size", network_crop_size)
    try:
        if "in_channels" in parameters:
            backbone = factory(in_channels=in_channels, **options)
        else:
            backbone = factory(**options)
            if in_channels > 1:
                adapt_first_convolution(backbone, in_channels)
    except (RuntimeError, TypeError, ValueError) as error:
        raise UserError(f"The model settings {options} are invalid for {name}: {error}") from error
    backbone.in_channels = in_channels
    return backbone
