"""Transfer learning from the ImageNet Inception-v3 stem, or from the backbone of another run."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from sarmtl.checkpoints.storage import TrainingProvenance, check_finite, load_network
from sarmtl.data.duplicates.matching import ImageFingerprints
from sarmtl.errors import UserError, format_bullets
from sarmtl.fingerprints import compute_file_fingerprint
from sarmtl.models import select_initialisation_options
from sarmtl.models.backbones.tai_sarnet import ShiftNorm
from sarmtl.models.ensemble import Ensemble
from sarmtl.models.layers.adapt import adapt_kernel
from sarmtl.models.network import Network
from sarmtl.notes import Note
from sarmtl.training.weights_file import read_tensors

INCEPTION_REPOSITORY = "timm/inception_v3.tv_in1k"
INCEPTION_REVISION = "393d84cc85c467d8fbc0dc81a65c04e87a32572c"

# Maps each block of the Inception-v3 stem to the matching submodule of the TAI-SARNET backbone.
_STEM_BLOCKS = {
    "Conv2d_1a_3x3": "stages.0.0",
    "Conv2d_2a_3x3": "stages.0.1",
    "Conv2d_2b_3x3": "stages.0.2",
    "Conv2d_3b_1x1": "stages.1.1",
}
_INPUT_BLOCK = "stages.0.0"
# With `adapt`, only these blocks are copied. Copying the other two as well lowers the accuracy of a
# short schedule by two percentage points.
_ADAPTED_BLOCKS = ("stages.0.0", "stages.0.1")
_MIN_FILTER_NORM = 1e-3  # A filter with a smaller norm has decayed to zero.
_FILTER_NORM_RATIO = 0.4  # Norm of an adapted filter, relative to a newly initialised one.


@dataclass(frozen=True)
class TransferSource:
    """The provenance of a run's initial weights.

    Attributes:
        summary: Description of the source, which is stored in the results.
        trained_images: Fingerprints of the images that the weights were trained on.
        notes: Notes to add to the results.
    """

    summary: dict[str, Any]
    trained_images: ImageFingerprints
    notes: tuple[Note, ...] = ()


def _resolve_source_file(source: str) -> Path:
    path = Path(source).expanduser()
    if not path.is_file():
        raise UserError(f"transfer.source={path} is not a file.")
    return path


def compute_inception_fingerprint(source: str | None) -> str:
    """Return the fingerprint of the Inception weights without downloading them.

    Args:
        source: Path of a weights file, or None for the pinned Hugging Face revision.
    """
    return compute_file_fingerprint(_resolve_source_file(source)) if source else INCEPTION_REVISION


def _load_inception_weights(source: str | None) -> dict[str, Tensor]:
    """Load the state dict from the file `source`, or from Hugging Face if it is None."""
    from huggingface_hub import hf_hub_download

    if not source:
        try:
            source = hf_hub_download(
                INCEPTION_REPOSITORY, "model.safetensors", revision=INCEPTION_REVISION
            )
        except Exception as error:  # The Hugging Face client raises many exception types.
            raise UserError(
                f"Could not download {INCEPTION_REPOSITORY} from Hugging Face "
                f"({type(error).__name__}). Download its model.safetensors manually and set "
                "transfer.source=FILE."
            ) from error
    return read_tensors(_resolve_source_file(source))


def _list_shape_mismatches(
    expected: dict[str, Tensor], source_weights: dict[str, Tensor]
) -> list[str]:
    """Describe each tensor that differs in shape between two state dicts, or is in only one."""

    def get_shape(tensors: dict[str, Tensor], name: str) -> object:
        return tuple(tensors[name].shape) if name in tensors else "absent"

    mismatches = []
    for name in sorted(expected | source_weights):
        expected_shape = get_shape(expected, name)
        source_shape = get_shape(source_weights, name)
        if expected_shape != source_shape:
            mismatches.append(f"{name}: {source_shape} in the source, {expected_shape} here")
    return mismatches


def _convert_to_greyscale(kernel: Tensor) -> Tensor:
    """Reduce each RGB filter to one channel: its first singular component over the colour axis.

    Summing over the colours instead would nearly cancel a third of the filters.
    """
    colour_vectors, singular_values, spatial_vectors = torch.linalg.svd(
        kernel.flatten(2), full_matrices=False
    )
    # The sign of a singular vector is arbitrary. Choose it so that the colour weights sum to >= 0.
    signs = torch.where(colour_vectors[..., 0].sum(1, keepdim=True) < 0, -1, 1)
    gain: Tensor = singular_values[:, :1] * signs
    return torch.mul(spatial_vectors[:, 0], gain).view_as(kernel[:, :1])


def _rescale_for_training(conv: nn.Conv2d, norm: nn.BatchNorm2d, initial_kernel: Tensor) -> None:
    """Keep the direction of each pretrained filter, but reset its L2 norm and batch norm layer.

    Batch norm cancels a filter's norm, so the norm only sets the effective learning rate, and
    ImageNet's norms are three times those of newly initialised filters. The pretrained biases suit
    photographs, and on SAR chips leave many units always active or always inactive.
    """
    pretrained_norms = torch.linalg.vector_norm(conv.weight, dim=(1, 2, 3), keepdim=True)
    initial_norms = torch.linalg.vector_norm(initial_kernel, dim=(1, 2, 3), keepdim=True)
    rescaled_kernel = conv.weight * (initial_norms / pretrained_norms)
    is_nonzero = pretrained_norms > _MIN_FILTER_NORM
    conv.weight.copy_(torch.where(is_nonzero, rescaled_kernel, initial_kernel))
    conv.weight.mul_(_FILTER_NORM_RATIO)
    norm.reset_running_stats()
    nn.init.zeros_(norm.get_parameter("bias"))


def _check_stem_block(
    source_name: str, expected: dict[str, Tensor], source_weights: dict[str, Tensor]
) -> None:
    """Raise UserError unless the weights have the expected shapes and batch norm scales of 1."""
    mismatches = _list_shape_mismatches(expected, source_weights)
    scale_key = f"{source_name}.bn.weight"
    if not mismatches and not torch.allclose(
        source_weights[scale_key].float(), expected[scale_key]
    ):
        mismatches = [f"{scale_key}: not all 1, and TAI-SARNET's batch norm has no scale"]
    if mismatches:
        raise UserError(f"These weights are not an Inception-v3 stem:{format_bullets(mismatches)}")


def load_inception_stem(
    network: Network, source: str | None, *, freeze: bool, adapt: bool
) -> TransferSource:
    """Copy the pretrained Inception-v3 stem into a network.

    Args:
        network: A TAI-SARNET with batch norm, which is modified in place.
        source: Path of a weights file, or None to download the weights.
        freeze: Whether to freeze the copied parameters. Batch norm statistics are still updated.
        adapt: Whether to copy only the first two blocks and rescale them for a short schedule,
            instead of copying all four.

    Raises:
        UserError: If the network is of another architecture, or the weights are unavailable or do
            not match it.
    """
    model_settings = network.spec.model
    if model_settings["name"] != "tai_sarnet" or not model_settings.get("batch_norm", True):
        raise UserError("transfer=imagenet requires model=tai_sarnet with batch norm.")
    inception_weights = _load_inception_weights(source)
    for source_name, block_name in _STEM_BLOCKS.items():
        block = network.backbone.get_submodule(block_name)
        conv, norm, _ = block.children()
        assert isinstance(conv, nn.Conv2d)
        assert isinstance(norm, ShiftNorm)

        kernel_key = f"{source_name}.conv.weight"
        destinations = {kernel_key: conv.weight} | {
            f"{source_name}.bn.{name}": getattr(norm, name)
            for name in ("weight", "bias", "running_mean", "running_var")
        }
        source_weights = {
            key: inception_weights[key] for key in destinations if key in inception_weights
        }
        kernel = source_weights.get(kernel_key)
        if block_name == _INPUT_BLOCK and kernel is not None:
            if adapt and kernel.ndim == 4 and kernel.isfinite().all():
                kernel = _convert_to_greyscale(kernel.float())
            source_weights[kernel_key] = adapt_kernel(kernel, conv.in_channels)
        _check_stem_block(source_name, destinations, source_weights)
        check_finite(source_weights, Path(source or INCEPTION_REPOSITORY))

        if adapt and block_name not in _ADAPTED_BLOCKS:
            continue
        with torch.no_grad():
            initial_kernel = conv.weight.clone()
            for key, destination in destinations.items():
                destination.copy_(source_weights[key])
            if adapt:
                _rescale_for_training(conv, norm, initial_kernel)
        block.requires_grad_(not freeze)
    summary = {"source": source or INCEPTION_REPOSITORY, "classes": [], "simulated": False}
    return TransferSource(summary, ImageFingerprints.create_blank())


def load_source_network(source: str | Path) -> tuple[Network, TrainingProvenance]:
    """Load the model of `transfer.source`, or raise UserError if it is an ensemble."""
    network, provenance = load_network(Path(source).expanduser())
    if isinstance(network, Ensemble):
        raise UserError(f"{source} is an ensemble. Set transfer.source to one of its members.")
    return network, provenance


def _get_backbone_settings(network: Network) -> dict[str, Any]:
    """Return the model settings without those that affect only the heads or initial weights."""
    settings = network.spec.model
    ignored_keys = select_initialisation_options(settings)
    return {
        key: value
        for key, value in settings.items()
        if value is not None and key not in ignored_keys and not key.startswith("head_")
    }


def copy_backbone(
    source_network: Network, network: Network, *, freeze: bool, source: object
) -> None:
    """Copy the backbone weights of `source_network` into `network`. The heads are unchanged.

    Args:
        source_network: Trained network to copy from.
        network: Network to modify in place.
        freeze: Whether to freeze the backbone and put it in evaluation mode.
        source: Location of `source_network`, for error messages.

    Raises:
        UserError: If the two backbones differ in their settings or tensor shapes.
    """
    source_weights = source_network.backbone.state_dict()
    mismatches = _list_shape_mismatches(network.backbone.state_dict(), source_weights)
    if mismatches or _get_backbone_settings(source_network) != _get_backbone_settings(network):
        raise UserError(
            f"The weights of {source} are for {source_network.spec.model}, and do not fit "
            f"{network.spec.model}. Use the same model settings.{format_bullets(mismatches, 5)}"
        )
    network.backbone.load_state_dict(source_weights)
    if freeze:
        network.backbone.requires_grad_(requires_grad=False).eval()
