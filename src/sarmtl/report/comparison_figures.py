"""Figures of a comparison: metrics against a setting, and the robustness curves of audits."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from sarmtl.report.figures import create_panels
from sarmtl.report.measures import Measure
from sarmtl.report.robustness import AuditGroup
from sarmtl.report.run_groups import METHOD_KEY, ComparisonRow
from sarmtl.report.table import format_setting

_ACCURACY_METRICS = ("accuracy", "clutter_swapped")


def _list_setting_values(rows: list[ComparisonRow], key: str) -> list[Any]:
    """Return a setting's distinct values: sorted if all are numbers, else as text in row order."""
    values = [row.settings[key] for row in rows]
    if all(type(value) in (int, float) for value in values):
        return sorted(set(values))
    return list(dict.fromkeys(map(format_setting, values)))


def choose_default_axis(rows: list[ComparisonRow]) -> str:
    """Return the key of the setting with the most distinct values, preferring numeric settings."""

    def compute_priority(key: str) -> tuple[bool, int]:
        values = _list_setting_values(rows, key)
        is_numeric = not isinstance(values[0], str)
        return is_numeric, len(values)

    return max(rows[0].settings, key=compute_priority)


def _add_legend(figure: Figure, labels: list[str]) -> None:
    """Add a legend below the figure for the error bar series of its first panel."""
    max_label_length = max(map(len, labels))
    # About 16 characters fit per inch, and an entry's marker and padding are as wide as 8.
    column_count = int(np.clip(figure.get_figwidth() * 16 // (max_label_length + 8), 1, 4))
    style: Any = {"loc": "outside lower center", "frameon": False, "fontsize": 8}
    # Labels are passed explicitly, or matplotlib would omit any that starts with an underscore.
    handles: Any = figure.axes[0].containers
    figure.legend(handles, labels, ncols=column_count, **style)


def _group_into_series(
    rows: list[ComparisonRow], axis_key: str, tick_labels: list[str]
) -> dict[str, list[ComparisonRow]]:
    """Group the rows that differ only in `axis_key`, in tick order, keyed by legend label."""
    rows_by_label: dict[str, list[ComparisonRow]] = {}
    for row in sorted(rows, key=lambda row: _get_tick_index(row, axis_key, tick_labels)):
        rows_by_label.setdefault(row.format_label(excluded_key=axis_key), []).append(row)

    # If each series has a distinct experiment name, use it as the label, unless --names was given.
    names_by_series = [{row.runs[0].name for row in series} for series in rows_by_label.values()]
    has_one_name_each = all(len(names) == 1 for names in names_by_series)
    names_are_distinct = len(set().union(*names_by_series)) == len(rows_by_label)
    if has_one_name_each and names_are_distinct and METHOD_KEY not in rows[0].settings:
        return {series[0].runs[0].name: series for series in rows_by_label.values()}
    return rows_by_label


def _get_tick_index(row: ComparisonRow, axis_key: str, tick_labels: list[str]) -> int:
    return tick_labels.index(format_setting(row.settings[axis_key]))


def plot_scores(
    rows: list[ComparisonRow],
    measures: Mapping[str, Measure],
    axis_key: str,
    headings: Mapping[str, str],
) -> Figure:
    """Plot metrics against a setting, with a panel per metric and a series per method.

    Args:
        rows: Rows of the comparison.
        measures: Metrics to plot, keyed by CSV column.
        axis_key: Key of the setting on the x-axis.
        headings: Axis label for each setting and metric, by key.
    """
    axis_values = _list_setting_values(rows, axis_key)
    tick_labels = [format_setting(value) for value in axis_values]
    short_labels = [label[-24:] for label in tick_labels]
    rows_by_label = _group_into_series(rows, axis_key, tick_labels)
    is_categorical = isinstance(axis_values[0], str)
    line_format = "o" if is_categorical else "o-"
    tick_style: dict[str, Any] = {}
    if is_categorical:
        tick_style = {"rotation": 30, "ha": "right", "rotation_mode": "anchor"}

    figure, panels = create_panels(len(measures), 4.2, 3.2)
    for axes, (name, measure) in zip(panels, measures.items(), strict=True):
        for series in rows_by_label.values():
            summaries = np.array([row.summarise_metric(name) for row in series], float)
            means, deviations = summaries.T * measure.scale
            positions = [_get_tick_index(row, axis_key, tick_labels) for row in series]
            axes.errorbar(positions, means, np.nan_to_num(deviations), fmt=line_format)
        axes.set_xticks(range(len(tick_labels)), short_labels, **tick_style)
        axes.set(
            xlabel=headings[axis_key], ylabel=headings[name], xlim=(-0.4, len(tick_labels) - 0.6)
        )

    # The accuracy panels use the same y-range, so that they can be compared.
    accuracy_panels = [
        axes for axes, name in zip(panels, measures, strict=True) if name in _ACCURACY_METRICS
    ]
    limits = [limit for axes in accuracy_panels for limit in axes.get_ylim()]
    for axes in accuracy_panels:
        axes.set_ylim(min(limits), max(limits))
    if len(rows_by_label) > 1:
        _add_legend(figure, list(rows_by_label))
    return figure


def plot_robustness(groups: Sequence[AuditGroup], headings: Mapping[str, str]) -> Figure:
    """Plot each group's mean accuracy and standard deviation, with a panel per corruption."""
    curves = groups[0].audits[0].curves
    figure, panels = create_panels(len(curves), 2.5, 2.9)
    for axes, (name, curve) in zip(panels, curves.items(), strict=True):
        for group in groups:
            levels, means, deviations = np.array(group.compute_curve(name), float).T
            axes.errorbar(levels, means * 100, np.nan_to_num(deviations) * 100, fmt=".-")
        axes.set(xlabel=curve.unit, ylim=(0, 103))
    panels[0].set_ylabel(headings.get("accuracy", "Accuracy (%)"))
    _add_legend(figure, [group.label for group in groups])
    return figure
