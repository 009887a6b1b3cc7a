"""The names of statuses and out-of-distribution scores, which reports use without torch."""

from collections.abc import Mapping

OK = "ok"
UNFAMILIAR = "unfamiliar"
NO_TARGET = "no_target"
STATUSES = (OK, UNFAMILIAR, NO_TARGET)
"""A status is stored and exported as its index in this tuple."""

UNCHECKED = "unchecked"
"""The status reported by a model that has no `OodDetector`."""

# Names of the detector's outputs.
STATUS = "status"
FAMILIARITY = "familiarity"

MAX_SOFTMAX = "max_softmax"
ENERGY = "energy"
MAHALANOBIS = "mahalanobis"

# Expected false alarm rate. `describe_statuses` lists likely causes only for a status above it.
_MAX_FALSE_ALARM_RATE = 0.05


def describe_statuses(counts: Mapping[str, int]) -> list[str]:
    """Return notes with the chip count of each status, and likely causes of frequent flags."""
    if counts.get(UNCHECKED):
        return [
            "This format-1 model cannot check its inputs or calibrate its confidence: it predicts "
            "a class even for clutter without a target. Retrain the model to get a status."
        ]
    expected_flag_count = sum(counts.values()) * _MAX_FALSE_ALARM_RATE
    formatted_counts = ", ".join(f"{counts.get(status, 0):,} {status}" for status in STATUSES)
    notes = [f"Status: {formatted_counts}."]
    if counts.get(NO_TARGET, 0) > expected_flag_count:
        notes.append("no_target: these chips have no target with enough contrast to the clutter.")
    if counts.get(UNFAMILIAR, 0) > expected_flag_count:
        notes.append(
            "unfamiliar: these chips are out of distribution, so their labels are unreliable. "
            "Likely causes are an unknown vehicle; a different variant, depression or radar; too "
            "few training chips; or resized images, whose factor you can specify with --scale."
        )
    return notes
