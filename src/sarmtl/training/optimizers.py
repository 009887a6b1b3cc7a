"""Weight initialisation and optimisers."""

import re
from collections.abc import Callable
from functools import partial
from itertools import groupby

import torch
from torch import nn

from sarmtl import components
from sarmtl.errors import UserError
from sarmtl.models.network import Network
from sarmtl.settings import Optimisation
from sarmtl.training.muon import Muon

_MIN_MUON_MATRIX_SIZE = 16


def set_norm_momentum(network: nn.Module, momentum: float) -> None:
    """Set the momentum of the running statistics in every batch norm layer of `network`."""
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
            layer.momentum = momentum


def initialise_weights(network: nn.Module, scheme: str) -> None:
    """Reinitialise the convolutional and linear layers according to `scheme`.

    Args:
        network: Module to modify in place.
        scheme: `default` keeps each layer's initialisation. `gaussian` uses a standard deviation
            of 0.01 and biases of 0.1. Any other value selects Xavier uniform with biases of 0.
    """
    if scheme == "default":
        return
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d | nn.Linear):
            if scheme == "gaussian":
                nn.init.normal_(layer.weight, std=0.01)
            else:
                nn.init.xavier_uniform_(layer.weight)
            if layer.bias is not None:
                nn.init.constant_(layer.bias, 0.1 if scheme == "gaussian" else 0)


def _select_muon_kernels(network: Network) -> list[nn.Parameter]:
    """Return the kernels that are at least 16×16 as matrices, except those of output layers."""
    output_layers = filter(None, map(network.get_output_layer, network.heads))
    output_parameters = {parameter for layer in output_layers for parameter in layer.parameters()}
    return [
        parameter
        for parameter in network.parameters()
        if parameter.ndim == 4
        and min(len(parameter), parameter[0].numel()) >= _MIN_MUON_MATRIX_SIZE
        and parameter not in output_parameters
    ]


def _compute_rate_factors(backbone: nn.Module, layer_decay: float) -> dict[nn.Parameter, float]:
    """Return the learning-rate factor of each parameter of `backbone`. The last block's is 1.

    A block is a run of parameters whose names are equal up to the first index, as `blocks.3` or
    `layer1.0`. A run without an index, such as a stem, is one block too.
    """

    def get_block_name(item: tuple[str, nn.Parameter]) -> list[str]:
        return re.findall(r"^.*?\.\d+\.", item[0])

    blocks = [list(items) for _, items in groupby(backbone.named_parameters(), get_block_name)]
    return {
        parameter: layer_decay**depth
        for depth, block in enumerate(reversed(blocks))
        for _, parameter in block
    }


def _create_built_in_factories(
    network: Network, precision: str, *, use_cuda_graph: bool
) -> dict[str, Callable[..., torch.optim.Optimizer]]:
    """Return a factory for each built-in optimiser, by name."""
    # With float16's GradScaler, Lightning unscales gradients only for optimisers that are not
    # fused. Gradient clipping and Muon both need unscaled gradients.
    fused = precision != "16-mixed"
    kernels = _select_muon_kernels(network)
    dtype = torch.bfloat16 if precision == "bf16-mixed" else torch.float32
    return {
        "muon": partial(
            Muon, kernels=kernels, dtype=dtype, fused=fused, use_cuda_graph=use_cuda_graph
        ),
        "adamw": partial(torch.optim.AdamW, fused=fused),
        "adam": partial(torch.optim.Adam, fused=fused),
        "rmsprop": partial(torch.optim.RMSprop, alpha=0.9, eps=1e-7, foreach=True),
        "sgd": partial(torch.optim.SGD, momentum=0.9, fused=fused),
    }


def create_optimizer(
    module: nn.Module,
    network: Network,
    settings: Optimisation,
    precision: str,
    *,
    use_cuda_graph: bool = False,
) -> torch.optim.Optimizer:
    """Create the optimiser. Biases and batch norm parameters get no weight decay.

    Args:
        module: Module whose trainable parameters are optimised.
        network: The network inside `module`, from which Muon's kernels are selected.
        settings: Optimisation settings. An `lr` or `weight_decay` set on `settings.optimizer`
            overrides the recipe's value.
        precision: The trainer's precision, such as `bf16-mixed`.
        use_cuda_graph: Whether Muon orthogonalises in a CUDA graph.

    Raises:
        UserError: If the optimiser cannot be created, or is fused under `16-mixed`.
    """
    built_in_factories = _create_built_in_factories(
        network, precision, use_cuda_graph=use_cuda_graph
    )
    factory = components.create_factory("recipe.optimizer", settings.optimizer, built_in_factories)
    factory = factory or settings.optimizer  # The setting may already be a Python callable.
    overrides = getattr(factory, "keywords", {})
    learning_rate = overrides.get("lr", settings.lr)
    weight_decay = overrides.get("weight_decay", settings.weight_decay)

    trainable = [parameter for parameter in module.parameters() if parameter.requires_grad]
    rate_factors = _compute_rate_factors(network.backbone, settings.layer_decay)
    parameter_groups = []
    for factor in sorted({1, *rate_factors.values()}, reverse=True):
        parameters = [tensor for tensor in trainable if rate_factors.get(tensor, 1) == factor]
        rate = {} if factor == 1 else {"lr": learning_rate * factor}
        decayed = [parameter for parameter in parameters if parameter.ndim > 1]
        undecayed = [parameter for parameter in parameters if parameter.ndim <= 1]
        parameter_groups += [
            {"params": decayed, "weight_decay": weight_decay, **rate},
            {"params": undecayed, "weight_decay": 0.0, **rate},
        ]
    try:
        optimizer: torch.optim.Optimizer = factory(parameter_groups, lr=learning_rate)
    except (TypeError, ValueError) as error:
        raise UserError(
            f"recipe.optimizer must create an optimiser from parameters and lr: {error}"
        ) from error
    if precision == "16-mixed" and optimizer.defaults.get("fused"):
        raise UserError("trainer.precision=16-mixed needs a recipe.optimizer that is not fused.")
    return optimizer
