"""Published MSTAR results, for comparison with a run."""

from pathlib import Path
from typing import Any, cast

import yaml

from sarmtl.datasets.mstar.protocol import PROTOCOL_FILES, MstarProtocol
from sarmtl.datasets.protocols import load_protocol
from sarmtl.settings import flatten_settings

# The TAI-SARNET paper reports its few-shot results as percentage points gained over training from
# scratch. The keys are `transfer.name` and the reciprocal of `data.fraction`.
_TRANSFER_GAINS = {
    "imagenet": {2: 1.12, 3: 3.43, 4: 2.34, 8: 8.58, 16: 8.91, 32: 12.23},
    "sar": {2: 2.84, 3: 6.25, 4: 5.40, 8: 12.10, 16: 13.27, 32: 19.01},
}


def _have_same_training_set(first_name: str, second_name: str) -> bool:
    """Return whether the two named protocols train on the same chips."""
    if first_name == second_name:
        return True
    if first_name not in PROTOCOL_FILES or second_name not in PROTOCOL_FILES:
        return False
    first_protocol = cast(MstarProtocol, load_protocol(first_name))
    second_protocol = cast(MstarProtocol, load_protocol(second_name))
    return set(first_protocol.list_groups(["train"])) == set(second_protocol.list_groups(["train"]))


def _find_transfer_gain(protocol: str, transfer: str, fraction: float) -> dict[str, Any] | None:
    denominator = round(1 / fraction)
    gain = _TRANSFER_GAINS.get(transfer, {}).get(denominator)
    if gain and protocol == "soc_variants" and abs(1 / fraction - denominator) < 0.05:
        return {"gain": gain / 100, "of": "gain over scratch"}
    return None


def find_published_result(protocol: str, settings: dict[str, Any]) -> dict[str, Any] | None:
    """Find the published result that is comparable to a run.

    Args:
        protocol: Name of the protocol that the run was tested on.
        settings: Nested settings of the run.

    Returns:
        A dictionary with `accuracy` or `gain` as a fraction and `of`, a description of the
        result's source or configuration. None if there is no comparable result.
    """
    flat_settings = flatten_settings(settings)
    training_protocol = flat_settings.get("trained_on", protocol)
    if flat_settings.get("baseline") or not _have_same_training_set(protocol, training_protocol):
        return None
    fraction = flat_settings.get("data.fraction", 1)
    if fraction < 1 or flat_settings.get("data.per_class"):
        return _find_transfer_gain(protocol, flat_settings.get("transfer.name", ""), fraction)
    results_by_protocol = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_bytes())
    for entry in results_by_protocol.get(protocol, []):
        conditions = entry.get("when", {})
        if not conditions or any(flat_settings.get(key) == conditions[key] for key in conditions):
            return {"accuracy": round(entry["accuracy"] / 100, 4), "of": entry["of"]}
    return None
