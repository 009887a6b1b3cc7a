"""Save and load checkpoints, which hold only plain data and are verified when read."""

import copy
import io
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from sarmtl.checkpoints.migration import migrate_checkpoint, migrate_training_state
from sarmtl.data.duplicates import perceptual_hash
from sarmtl.data.duplicates.matching import ImageFingerprints
from sarmtl.data.duplicates.object_keys import ObjectKey
from sarmtl.data.split import Split
from sarmtl.errors import UserError
from sarmtl.fingerprints import compute_file_fingerprint
from sarmtl.io.run_files import MODEL
from sarmtl.io.storage import FORMAT_VERSION, check_format_version, write_bytes
from sarmtl.models.network import Network, NetworkSpec
from sarmtl.models.probe import compute_probe_outputs
from sarmtl.ood.detector import OodDetector
from sarmtl.runs.identity import Identity, are_probe_outputs_close
from sarmtl.tasks import build_network


@dataclass(frozen=True)
class TrainingProvenance:
    """The record of how a network was trained.

    Attributes:
        protocol: The name of the training protocol.
        simulated: True if any training chip was simulated.
        trained_images: The fingerprints of the chips that the network or its transfer source was
            trained on, including validation and unlabelled chips.
        identity: The identity of the training run. It is None for format 1.
        ood_detector: The out-of-distribution detector fitted to the training chips. It is None
            for format 1.
        format_version: The format version of the checkpoint that this record was read from.
    """

    protocol: str
    simulated: bool
    trained_images: ImageFingerprints
    identity: Identity | None = None
    ood_detector: OodDetector | None = None
    format_version: int = FORMAT_VERSION

    @classmethod
    def from_split(
        cls, split: Split, identity: Identity, source_images: ImageFingerprints | None = None
    ) -> "TrainingProvenance":
        """Create the provenance of a network that was trained on `split`.

        Args:
            split: The run's chips.
            identity: The run's identity.
            source_images: The fingerprints of the transfer source's training chips, if any.
        """
        rows = [*split.train, *split.val, *split.calibration, *split.unlabelled]
        fingerprints = split.chips.fingerprints.take(rows)
        trained_images = fingerprints + (source_images or ImageFingerprints.create_blank())
        is_simulated = any(key.is_simulated for key in trained_images.objects)
        return cls(split.protocol, is_simulated, trained_images, identity)


def write_weights_file(path: Path, content: dict[str, Any]) -> None:
    """Serialise `content` with `torch.save`, and replace `path` atomically."""
    # torch's file writer would report a full disk as an assertion failure, so a buffer is used.
    buffer = io.BytesIO()
    torch.save(content, buffer)
    write_bytes(path, buffer.getvalue(), replace=True)


def read_weights_file(path: Path) -> Any:
    """Load a torch file without executing code, after verifying the checksums that torch ignores.

    Raises:
        UserError: If the file is damaged, or contains objects other than tensors and plain data.
    """
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                if corrupt_member := archive.testzip():
                    raise ValueError(f"checksum mismatch in {corrupt_member}")
        return torch.load(path, "cpu", weights_only=True)
    except Exception as error:  # torch raises many exception types on damaged files.
        raise UserError(
            f"{path} is damaged, or contains objects other than weights and plain data. "
            "Restore it from a backup."
        ) from error


def check_finite(weights: Mapping[str, torch.Tensor], path: Path) -> None:
    """Raise UserError if `weights`, which were read from `path`, contain NaN or infinity."""
    for name, tensor in weights.items():
        if not tensor.isfinite().all():
            raise UserError(f"{path} is damaged: {name} contains NaN or infinite weights.")


def read_training_state(path: Path) -> dict[str, Any]:
    """Return the verified content of an unfinished run's `last.ckpt`, in the current format."""
    state = read_weights_file(path)
    check_format_version(state, path)
    try:
        check_finite(state["state_dict"], path)
        return migrate_training_state(state)
    except KeyError as error:
        raise UserError(f"{path} is damaged: {error!r}") from error


def check_not_diverged(network: Network) -> None:
    """Raise UserError if training diverged, leaving NaN or infinite weights in `network`."""
    if not all(tensor.isfinite().all() for tensor in network.state_dict().values()):
        raise UserError("The weights became NaN or infinite. Lower recipe.lr or the loss weights.")


def save_network(path: Path, network: Network, provenance: TrainingProvenance) -> None:
    """Write `network` and `provenance` to `path`, with probe outputs for `load_network` to verify.

    The probe outputs are the network's outputs for a fixed test input.

    Raises:
        UserError: If any weight is NaN or infinite.
    """
    check_not_diverged(network)
    network = copy.deepcopy(network).cpu().eval()
    weights = {name: tensor.contiguous() for name, tensor in network.state_dict().items()}
    identity = provenance.identity
    detector = provenance.ood_detector
    images = provenance.trained_images
    # The file format fixes these keys: "answers" holds the probe outputs, "reference" the
    # out-of-distribution detector, and "seen" the fingerprints of the training images.
    content = {
        "format_version": FORMAT_VERSION,
        "spec": network.spec.model_dump(),
        "state_dict": weights,
        "answers": compute_probe_outputs(network),
        "protocol": provenance.protocol,
        "simulated": provenance.simulated,
        "identity": identity.model_dump() if identity else None,
        "reference": detector.as_plain_data() if detector else None,
        "seen": {
            "digests": list(images.digests),
            "names": list(images.names),
            "signatures": torch.from_numpy(perceptual_hash.pack_signatures(images.signatures)),
            "objects": list(map(tuple, images.objects)),
        },
    }
    write_weights_file(path, content)


def _parse_provenance(content: dict[str, Any]) -> TrainingProvenance:
    images = content["seen"]
    signatures = perceptual_hash.unpack_signatures(images["signatures"].numpy())
    object_keys = [ObjectKey(*key) for key in images["objects"]]
    identity = content["identity"]
    detector = content["reference"]
    return TrainingProvenance(
        protocol=content["protocol"],
        simulated=content["simulated"],
        trained_images=ImageFingerprints(
            images["digests"], images["names"], signatures, object_keys
        ),
        identity=Identity.model_validate(identity) if identity else None,
        ood_detector=OodDetector.from_plain_data(detector) if detector else None,
        format_version=content["format_version"],
    )


def find_checkpoint(run: Path) -> Path:
    """Return the checkpoint in the run directory `run`, or `run` itself if it is a file."""
    path = run / MODEL if run.is_dir() else run
    if not path.is_file():
        raise UserError(f"{path} does not exist. Specify the directory of a finished training run.")
    return path


def compute_model_fingerprint(run: Path) -> str:
    """Compute the fingerprint of a checkpoint file, or of the checkpoint in a run directory."""
    return compute_file_fingerprint(find_checkpoint(run))


def load_network(run: Path) -> tuple[Network, TrainingProvenance]:
    """Load and verify a trained network.

    Args:
        run: A run directory or a checkpoint file.

    Returns:
        The network, on the CPU in evaluation mode, and its provenance.

    Raises:
        UserError: If the checkpoint is missing, damaged or unfinished, or if the network's outputs
            for the probe input differ from the stored outputs.
    """
    path = find_checkpoint(run)
    content = read_weights_file(path)
    check_format_version(content, path)
    if "optimizer_states" in content:
        raise UserError(f"{path} is the state of an unfinished run. Finish it with resume=RUN.")
    try:
        content = migrate_checkpoint(content)
        weights = content["state_dict"]
        expected_outputs = content["answers"]
        spec = NetworkSpec.model_validate(content["spec"])
        provenance = _parse_provenance(content)
        check_finite(weights, path)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"{path} is damaged: {error!r}") from error
    with torch.random.fork_rng(devices=[]):
        network = build_network(spec).eval()
    try:
        network.load_state_dict(weights)
    except RuntimeError as error:
        raise UserError(f"The weights in {path} do not match their backbone: {error}") from error
    if expected_outputs is not None:
        actual_outputs = compute_probe_outputs(network)
        if not are_probe_outputs_close(expected_outputs, actual_outputs):
            raise UserError(
                f"The outputs of the network in {path} differ from those stored when it was "
                f"saved. Either the code of the backbone {spec.model['name']} has changed, or the "
                "code of a head, or the weights are damaged. Restore the original, or retrain."
            )
    return network, provenance
