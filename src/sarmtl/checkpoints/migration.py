"""Convert checkpoints of earlier format versions to the current one."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from sarmtl.data.duplicates import perceptual_hash
from sarmtl.data.duplicates.matching import ImageFingerprints
from sarmtl.datasets.mstar.catalogue import PIXEL_SPACING
from sarmtl.ood import image_statistics
from sarmtl.settings import Augment
from sarmtl.transforms.depression import compute_covered_range

_MSTAR_NAME_PATTERN = re.compile(r"/HB\d{5}|^SAMPLE/")
_FORMAT_1_HEAD_PREFIXES = {"head.": "heads.recognition.layers.", "decoder.": "heads.segmentation."}

# These values describe single-look magnitudes at MSTAR's pixel spacing, measured on its training
# chips: the median and tolerance of each statistic of an `ImageProfile`, and the ranges of the
# speckle statistics that format 2 stored (`speckle.measure_spread` and `speckle.measure_grain`).
_SINGLE_LOOK_MEDIANS = [1.93, 1.78, 1.63, -1.28, 1.02, -0.97]
_SINGLE_LOOK_TOLERANCES = [1.4, 0.42, 0.37, 0.3, 0.8, 0.43]
_SINGLE_LOOK_SPREAD_RANGE = (0.3, 0.42)
_SINGLE_LOOK_GRAIN_RANGE = (0.58, 0.8)


def _rename_format_1_weights(weights: Mapping[str, Tensor], prefix: str = "") -> dict[str, Tensor]:
    """Rename the keys of format 1's two fixed heads. Each key of the network has `prefix`."""

    def rename_key(key: str) -> str:
        for old_prefix, new_prefix in _FORMAT_1_HEAD_PREFIXES.items():
            if key.startswith(prefix + old_prefix):
                return key.replace(old_prefix, new_prefix, 1)
        return key

    return {rename_key(key): tensor for key, tensor in weights.items()}


def _convert_format_1_spec(spec: Mapping[str, Any]) -> dict[str, Any]:
    """Convert a format 1 spec, which has one magnitude channel and at most two tasks."""
    tasks: dict[str, Any] = {"recognition": {"classes": spec["classes"]}}
    if spec["mask_labels"]:
        tasks["segmentation"] = {"labels": spec["mask_labels"]}
    unchanged = {key: spec[key] for key in ("model", "crop", "mirror", "turn")}
    scaling = {key: spec[key] for key in ("exponent", "despike", "floor")}
    return unchanged | {"tasks": tasks, "scaling": scaling}


def _build_format_2_profile(detector: Mapping[str, Any], crop_size: int) -> dict[str, Any] | None:
    """Return a nominal `ImageProfile`, if the training chips had shadows and MSTAR's speckle."""
    is_single_look = (
        _SINGLE_LOOK_SPREAD_RANGE[0] < detector["spread"] < _SINGLE_LOOK_SPREAD_RANGE[1]
        and _SINGLE_LOOK_GRAIN_RANGE[0] < detector["grain"] < _SINGLE_LOOK_GRAIN_RANGE[1]
    )
    if not (is_single_look and detector["has_direction"]):
        return None
    template = detector["templates"][0].view(crop_size // image_statistics.CELL_SIZE, -1)
    half_size = len(template) // 2
    # The shadow lies in the darkest half of the template.
    shadow_levels = [
        float(template.rot90(quarter_turns)[:half_size].sum()) for quarter_turns in range(4)
    ]
    return {
        "medians": _SINGLE_LOOK_MEDIANS,
        "tolerances": _SINGLE_LOOK_TOLERANCES,
        "shadow_direction": shadow_levels.index(min(shadow_levels)),
        "min_target_contrast": detector["least_contrast"],
        "target_offset": detector["offset"],
    }


def _create_blank_signatures(count: int) -> Tensor:
    return torch.from_numpy(
        perceptual_hash.pack_signatures(ImageFingerprints.create_blank(count).signatures)
    )


def _migrate_format_1(content: dict[str, Any]) -> dict[str, Any]:
    """Convert a checkpoint from format 1 to format 2."""
    keys = content["seen"]  # Pixel digests and chip names are mixed. Only names contain "/".
    return content | {
        "spec": _convert_format_1_spec(content["spec"]),
        "state_dict": _rename_format_1_weights(content["state_dict"]),
        "answers": None,
        "identity": None,
        "seen": {
            "digests": ["" if "/" in key else key for key in keys],
            "names": [key if "/" in key else "" for key in keys],
            "signatures": _create_blank_signatures(len(keys))[:, 0],
        },
    }


def _migrate_format_2(content: dict[str, Any]) -> dict[str, Any]:
    """Convert a checkpoint from format 2 to format 3.

    Format 2 stored no image profile, object keys or input conventions, and only the centre and
    whole-image grids of each perceptual hash.
    """
    spec = content["spec"]
    names = content["seen"]["names"]
    if depression_range := spec.get("depression"):
        # The recipe was not stored, so that of conf/conditions/extended.yaml is assumed.
        augmentation = Augment(steepen=0.2, steep={"fade": 1} if spec.get("steep") else None)
        spec = spec | {"covered_depression": compute_covered_range(depression_range, augmentation)}

    signatures = _create_blank_signatures(len(names))
    signatures[:, 0] = content["seen"]["signatures"]

    if detector := content.get("reference"):
        profile = _build_format_2_profile(detector, spec["crop"])
        if profile and spec["shrink"] == 1 and all(map(_MSTAR_NAME_PATTERN.search, names)):
            profile["pixel_spacing"] = PIXEL_SPACING
        new_fields = "feature_whitening", "class_means", "replay_features", "replay_labels"
        detector = detector | {"profile": profile} | dict.fromkeys(new_fields)

    if not any(names) and not content["simulated"]:
        # The model was trained on the user's files as stored, without applying their metadata.
        spec = spec | {"channels": spec.get("channels", {}) | {"use_metadata": False}}
    has_synthetic_chips = any(name.startswith("SAMPLE/synth") for name in names)
    return content | {
        "spec": spec | {"transposed": bool(names) and names[0].startswith("SAMPLE/")},
        "simulated": content["simulated"] or has_synthetic_chips,
        "reference": detector,
        "seen": content["seen"] | {"objects": [()] * len(names), "signatures": signatures},
    }


def migrate_training_state(state: dict[str, Any]) -> dict[str, Any]:
    """Convert the content of a `last.ckpt` of any format version to the current one."""
    if self_training := state.get("callbacks", {}).pop("SelfTrainer", None):  # From format 2.
        state["ChipDataModule"] = {"pseudo_labels": self_training["labels"]}
    if state["format_version"] > 1:
        return state
    best = state["best"]
    if best:
        best = best | {"weights": _rename_format_1_weights(best["weights"])}
    return state | {
        "identity": {"split": state["data"]},
        "state_dict": _rename_format_1_weights(state["state_dict"], "network."),
        "best": best,
    }


def migrate_checkpoint(content: dict[str, Any]) -> dict[str, Any]:
    """Convert the content of a `model.ckpt` of any format version to the current one."""
    migrations = (_migrate_format_1, _migrate_format_2)
    for apply_migration in migrations[content["format_version"] - 1 :]:
        content = apply_migration(content)
    return content
