"""Define the fingerprints of a run's inputs, which resuming, sweeps and comparisons check."""

from collections.abc import Collection
from typing import override

from pydantic import BaseModel

from sarmtl.settings import DatasetOptions, PixelSettings

# Tolerances for probe outputs, which are a network's outputs for a fixed test input. They are far
# above the rounding differences between processors, and far below the effect of a changed layer.
_RELATIVE_TOLERANCE = 2e-3
_ABSOLUTE_TOLERANCE = 1e-6

_FIELD_DESCRIPTIONS = {
    "split": "the chips, their classes or their splits",
    "chips": "the chips, their classes or their splits",
    "masks": "the masks",
    "network": "the network that the model's code builds",
    "targets": "the targets of a task, or the scenes of data.clutter",
    "source": "the source of the initial weights",
}

ProbeOutputs = list[list[float]]


def are_probe_outputs_close(first: ProbeOutputs, second: ProbeOutputs) -> bool:
    """Return whether two results of `compute_probe_outputs` are equal up to rounding errors."""
    if list(map(len, first)) != list(map(len, second)):
        return False
    for first_output, second_output in zip(first, second, strict=True):
        scale = max(map(abs, first_output), default=0)
        tolerance = _RELATIVE_TOLERANCE * scale + _ABSOLUTE_TOLERANCE
        pairs = zip(first_output, second_output, strict=True)
        if not all(abs(expected - actual) <= tolerance for expected, actual in pairs):
            return False
    return True


class ArchitectureFingerprint(BaseModel):
    """The fingerprint of an untrained network, which changes when the network's code does.

    Attributes:
        layers: A hash of the layers.
        answers: The outputs for a fixed probe input. They are compared with a tolerance.
    """

    layers: str
    answers: ProbeOutputs

    @override
    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, ArchitectureFingerprint)
            and self.layers == other.layers
            and are_probe_outputs_close(self.answers, other.answers)
        )


class Identity(BaseModel):
    """The fingerprints of a run's inputs. None means unknown: format 1 recorded only `split`.

    Attributes:
        split: The chips of each split, after the seed-dependent sampling.
        chips: The chips before any sampling, which are the same for all seeds.
        masks: The ground-truth masks.
        network: The network's architecture.
        targets: The targets of tasks other than recognition and segmentation, and clutter patches.
        source: The transfer source or, for an evaluation, the model's training data.
        code: sarmtl's source code. An upgrade changes it, so a difference is only reported.
    """

    split: str
    chips: str | None = None
    masks: str | None = None
    network: ArchitectureFingerprint | None = None
    targets: str | None = None
    source: str | None = None
    code: str | None = None

    def list_changed_fields(
        self, other: "Identity", fields: Collection[str] = tuple(_FIELD_DESCRIPTIONS)
    ) -> list[str]:
        """Return the names in `fields` whose values are known in both identities and differ."""
        changed_fields = []
        for field in dict.fromkeys(fields):
            value, other_value = getattr(self, field), getattr(other, field)
            if value is not None and other_value is not None and value != other_value:
                changed_fields.append(field)
        return changed_fields


_DATA_PREFIXES = (
    "protocol",
    "trained_on",
    "data.root",
    "data.simulated_chips",
    "data.measured",
    "data.unknown_classes",
    "data.unlabelled",
    "data.shrink",
    *(f"data.{name}" for name in ("dataset", "options", *DatasetOptions.model_fields)),
    *(f"data.{name}" for name in PixelSettings.model_fields if name != "channels"),
)
SETTING_PREFIXES_BY_FIELD = {
    "chips": _DATA_PREFIXES,
    "masks": (*_DATA_PREFIXES, "data.masks", "loss.", "baseline"),
    "network": (*_DATA_PREFIXES, "model.", "data.crop", "data.channels", "recipe.", "loss."),
    "targets": (*_DATA_PREFIXES, "loss.", "tasks.", "data.clutter", "data.crop"),
    "source": (*_DATA_PREFIXES, "data.masks", "loss.", "transfer."),
}
"""For each seed-independent field of `Identity`, the prefixes of the settings that affect it."""
SEED_INDEPENDENT_FIELDS = tuple(SETTING_PREFIXES_BY_FIELD)


def describe_changes(fields: Collection[str]) -> list[str]:
    """Return the distinct descriptions of `fields` of `Identity`, for use in messages."""
    return list(dict.fromkeys(_FIELD_DESCRIPTIONS[field] for field in fields))
