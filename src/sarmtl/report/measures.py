"""The metrics that a comparison can display, keyed by the name of their CSV column."""

from typing import NamedTuple

from sarmtl.ood.statuses import OK, UNFAMILIAR
from sarmtl.report.scores import OOD_SCORE_NAMES, format_metric_name, has_unequal_classes
from sarmtl.runs.results import Results
from sarmtl.task_names import RECOGNITION, SEGMENTATION

HIGHER_IS_BETTER = 1
LOWER_IS_BETTER = -1
NO_DIRECTION = 0

_SHORT_HEADINGS = {
    "iou_target": "IoU target",
    "iou_shadow": "IoU shadow",
    "pixel_accuracy": "Pixels",
}
# Maps (name, display unit) to the factor that converts a stored value to that unit.
_COST_SCALES = {("Parameters", "M"): 1e-6, ("FLOPs", "G"): 1e-9, ("Latency", "ms"): 1e3}


class Measure(NamedTuple):
    """One metric of one run, with its display options.

    Attributes:
        name: Display name, used in the column heading.
        value: Unscaled value, as written to the CSV file.
        unit: Unit in which tables display the value.
        is_plotted: Whether the metric is plotted against the swept setting.
        direction: `HIGHER_IS_BETTER`, `LOWER_IS_BETTER`, or `NO_DIRECTION` if neither is known.
        column_order: Sort key of the metric's column.
        is_optional: Whether the metric is displayed only when `--scores` requests it.
    """

    name: str
    value: float
    unit: str
    is_plotted: bool = False
    direction: int = HIGHER_IS_BETTER
    column_order: int = 0
    is_optional: bool = False

    @property
    def heading(self) -> str:
        """Column heading: the name, followed by the unit if there is one."""
        return f"{self.name} ({self.unit})" if self.unit else self.name

    @property
    def scale(self) -> float:
        """Factor that converts `value` to `unit`."""
        if self.unit == "%":
            return 100
        return _COST_SCALES.get((self.name, self.unit), 1)

    def format_value(self, value: float) -> str:
        """Format an unscaled value of this metric in `unit`."""
        decimals = 2 if self.unit in ("%", "ms") else 3
        return f"{value * self.scale:.{decimals}f}"

    def format_cell(self, summary: tuple[float | None, float | None]) -> str:
        """Format a (mean, standard deviation) pair as a table cell, in `unit`."""
        mean, deviation = summary
        if self.unit in ("M", "G"):
            deviation = None  # All seeds have the same parameter and FLOP counts.
        texts = [self.format_value(value) for value in (mean, deviation) if value is not None]
        return " ± ".join(texts) or "–"


PERCENT = Measure("", 0, "%")
"""Formatter that displays any fraction as a percentage."""


def _list_task_measures(results: Results) -> dict[str, Measure]:
    """Return the metrics that the run's tasks define, keyed by CSV column."""
    measures = {}
    for task, metric, value, _, unit in results.metrics:
        if task in (RECOGNITION, SEGMENTATION):
            column = metric
            direction = HIGHER_IS_BETTER
        else:
            column = f"{task}_{metric}"
            direction = LOWER_IS_BETTER if metric.endswith("error") else NO_DIRECTION
        name = _SHORT_HEADINGS.get(column) or format_metric_name(task, metric)
        measures[column] = Measure(
            name, value, unit, is_plotted=column != "pixel_accuracy", direction=direction
        )
    return measures


def _list_uncertainty_measures(results: Results) -> dict[str, Measure]:
    """Return the run's status, calibration and rejection metrics, which are all optional."""
    # Each entry is (column, name, value, unit, direction).
    entries = [
        ("ok", "Status ok", results.status.get(OK), "%", NO_DIRECTION),
        ("unfamiliar", "Unfamiliar", results.status.get(UNFAMILIAR), "%", NO_DIRECTION),
        ("accuracy_when_ok", "Accuracy when ok", results.accuracy_when_ok, "%", HIGHER_IS_BETTER),
        ("calibration_error", "Calibration error", results.calibration_error, "%", LOWER_IS_BETTER),
    ]
    if roc := results.rejection:
        unfamiliar_fraction = roc.unknown_status.get(UNFAMILIAR)
        entries += [
            ("roc_area", "ROC area", roc.area, "", HIGHER_IS_BETTER),
            ("unknown_rejected", "Unknowns rejected", roc.unknown_rejected, "%", HIGHER_IS_BETTER),
            ("unknown_unfamiliar", "Unknowns unfamiliar", unfamiliar_fraction, "%", NO_DIRECTION),
        ]
        entries += [
            (f"roc_area_{name}", f"ROC area, {OOD_SCORE_NAMES[name]}", area, "", HIGHER_IS_BETTER)
            for name, area in roc.area_by_score.items()
        ]
    return {
        column: Measure(name, value, unit, direction=direction, is_optional=True)
        for column, name, value, unit, direction in entries
        if value is not None
    }


def list_measures(results: Results) -> dict[str, Measure]:
    """Return every metric that a run recorded, keyed by CSV column."""
    measures = _list_task_measures(results)

    balanced_accuracy = results.balanced_accuracy if has_unequal_classes(results) else None
    recognition_metrics = {
        "balanced_accuracy": ("Balanced", balanced_accuracy),
        "macro_f1": ("Macro F1", results.macro_f1),
        "accuracy_outside_source": ("Outside source", results.accuracy_outside_source),
        "clutter_swapped": ("Clutter swapped", results.clutter_swapped),
        "val_accuracy": ("Validation", results.validation.get("val_accuracy")),
    }
    for column, (name, value) in recognition_metrics.items():
        if value is not None:
            measures[column] = Measure(name, value, "%", is_plotted=column == "clutter_swapped")
    if results.accuracy is not None:
        measures["majority_accuracy"] = Measure(
            "Majority", results.majority_accuracy, "%", direction=NO_DIRECTION, column_order=1
        )

    for name, unit in _COST_SCALES:
        column = name.lower()
        cost = getattr(results, column)
        if cost is not None:
            measures[column] = Measure(name, cost, unit, direction=LOWER_IS_BETTER, column_order=2)
    return measures | _list_uncertainty_measures(results)
