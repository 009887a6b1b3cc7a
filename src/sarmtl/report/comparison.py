"""Tables and figures that compare several runs."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from statistics import fmean

from sarmtl.errors import UserError
from sarmtl.io.storage import generate_csv_lines
from sarmtl.notes import merge_notes
from sarmtl.report import comparison_figures, robustness
from sarmtl.report.contrasts import Contrast, compute_contrasts
from sarmtl.report.figures import NamedFigures
from sarmtl.report.measures import NO_DIRECTION, PERCENT, list_measures
from sarmtl.report.run_groups import (
    METHOD_KEY,
    ComparisonRow,
    compute_mean_and_deviation,
    tabulate_runs,
)
from sarmtl.report.scores import collect_notes, describe_published_result, has_unequal_classes
from sarmtl.report.table import Table, format_setting
from sarmtl.runs.results import Results

_CLASS_METRIC_HEADINGS = {"precision": "Precision (%)", "recall": "Recall (%)", "f1": "F1 (%)"}
_MASK_METRIC_PREFIXES = ("iou_", "pixel_accuracy")


@dataclass(frozen=True)
class ComparisonLayout:
    """Display options of a comparison.

    A key is the name of a setting or a metric, as it appears in the header of the CSV file.

    Attributes:
        names: One name per row, or one per item of `sources`.
        sources: Directories that were searched for the runs.
        against: Name or number of the reference row for significance tests.
        scores: Keys of the metrics to display, in order. By default, all that are not optional.
        across: Key of the setting on the x-axis of the plot.
        headings: Custom column headings and axis labels, by key.
    """

    names: Sequence[str] = ()
    sources: Sequence[Path] = ()
    against: str | None = None
    scores: Sequence[str] = ()
    across: str | None = None
    headings: Mapping[str, str] = field(default_factory=dict)


def _validate_keys(option: str, keys: Sequence[str], valid_keys: Sequence[str]) -> None:
    """Raise UserError if any of the `keys` passed to `option` is not in `valid_keys`."""
    for key in keys:
        if key not in valid_keys:
            raise UserError(
                f"{option} has the invalid key {key}. "
                f"Valid keys for these runs: {', '.join(valid_keys)}."
            )


def _get_crop_size(row: ComparisonRow) -> object:
    return row.runs[0].settings.get("data", {}).get("crop")


def _get_data_source(row: ComparisonRow) -> str:
    return row.runs[0].caveat or row.runs[0].source


def _format_setting_cells(row: ComparisonRow) -> list[str]:
    return [format_setting(value) for value in row.settings.values()]


def _list_summary_columns(metric_names: Iterable[str]) -> list[str]:
    return [f"{name}_{statistic}" for name in metric_names for statistic in ("mean", "std")]


def _fill_accuracy_outside_source(runs: dict[Path, Results]) -> dict[Path, Results]:
    """Compute `accuracy_outside_source` for runs that lack it, from the others' source classes.

    The source classes are those on which a transfer run's source model was pre-trained, and the
    metric is the accuracy on all other classes. The runs are returned unchanged unless all transfer
    runs have the same source classes.
    """
    source_class_sets = {
        frozenset(run.by_class) & frozenset(run.transfer["classes"])
        for run in runs.values()
        if run.transfer and run.accuracy_outside_source is not None
    }
    if len(source_class_sets) != 1:
        return runs
    (source_classes,) = source_class_sets

    def fill_accuracy(run: Results) -> Results:
        is_proper_subset = source_classes < run.by_class.keys()
        if run.accuracy_outside_source is not None or not is_proper_subset:
            return run
        groups = [group for name, group in run.by_class.items() if name not in source_classes]
        accuracy = fmean([group.accuracy for group in groups], [group.count for group in groups])
        return run.model_copy(update={"accuracy_outside_source": accuracy})

    return {directory: fill_accuracy(run) for directory, run in runs.items()}


class Comparison:
    """A comparison of finished runs, in which runs that differ only in their seed share a row.

    Attributes:
        rows: Rows of the comparison.
        notes: Notes on the significance tests, and on differences that have no column.
        setting_keys: Keys of the settings that have a column.
        measures: Metrics to display, keyed by CSV column, in column order.
        headline_names: Keys of the metrics in the table for a paper.
        headings: Heading of each setting and metric, by key.
        axis_key: Key of the setting on the x-axis of the plot.
        caveat: Warning about simulated data, or "" if no run used any.
        audit_groups: Audits of the rows, grouped by data root.
        contrasts: One contrast per row if `layout.against` is set, otherwise empty.
    """

    def __init__(self, runs: dict[Path, Results], layout: ComparisonLayout) -> None:
        """Group the runs into rows and select the columns.

        Args:
            runs: Results of finished runs, keyed by run directory.
            layout: Display options.

        Raises:
            UserError: If `layout` refers to a row, setting or metric that does not exist.
        """
        runs = _fill_accuracy_outside_source(runs)
        self.rows, self.notes = tabulate_runs(runs, layout.names, layout.sources)
        self.setting_keys = list(self.rows[0].settings)
        all_measures = {
            name: measure for run in runs.values() for name, measure in list_measures(run).items()
        }
        _validate_keys("--scores", layout.scores, list(all_measures))
        _validate_keys("--heading", list(layout.headings), [*self.setting_keys, *all_measures])
        _validate_keys("--across", [layout.across or self.setting_keys[0]], self.setting_keys)

        default_names = [name for name, measure in all_measures.items() if not measure.is_optional]
        default_names.sort(key=lambda name: all_measures[name].column_order)
        metric_names = layout.scores or default_names
        self.measures = {name: all_measures[name] for name in metric_names}
        is_imbalanced = all(map(has_unequal_classes, runs.values()))
        self.headline_names = layout.scores or [
            name
            for name, measure in self.measures.items()
            if measure.is_plotted or (name == "balanced_accuracy" and is_imbalanced)
        ]

        self.headings = {key: "Method" if key == METHOD_KEY else key for key in self.setting_keys}
        self.headings.update({name: measure.heading for name, measure in all_measures.items()})
        self.headings.update(layout.headings)
        self.axis_key = layout.across or comparison_figures.choose_default_axis(self.rows)
        self.caveat = " and ".join(sorted({row.runs[0].caveat for row in self.rows} - {""}))
        self.audit_groups = list(robustness.group_audits(self.rows))
        self.contrasts: list[Contrast] = []
        if layout.against:
            self.contrasts, contrast_notes = compute_contrasts(self.rows, layout.against)
            self.notes = contrast_notes + self.notes

    def _merge_row_notes(self, notes_by_row: Sequence[Sequence[str]]) -> list[str]:
        """Return each distinct note once, prefixed with its row numbers unless all rows have it."""
        row_numbers_by_note: dict[str, list[str]] = {}
        for row_number, notes in enumerate(notes_by_row, 1):
            for note in dict.fromkeys(notes):
                row_numbers_by_note.setdefault(note, []).append(str(row_number))
        return [
            note if len(row_numbers) == len(self.rows) else f"Row {', '.join(row_numbers)}: {note}"
            for note, row_numbers in row_numbers_by_note.items()
        ]

    def _has_different_mask_crops(self) -> bool:
        return len(set(chain.from_iterable(map(self._list_crop_notes, self.rows)))) > 1

    def _list_comparability_notes(self) -> list[str]:
        """Return the reasons why values within a column may not be comparable."""
        notes = []
        if self._has_different_mask_crops():
            notes.append("IoU and pixel accuracy from different crops cannot be compared.")
            notes += self._merge_row_notes(list(map(self._list_crop_notes, self.rows)))
        hardware_names = {run.hardware for row in self.rows for run in row.runs if run.latency}
        if "latency" in self.measures and len(hardware_names) > 1:
            notes.append("Latency was measured on different hardware.")
        notes += self._merge_row_notes([self._list_missing_seed_notes(row) for row in self.rows])
        return notes

    def _list_crop_notes(self, row: ComparisonRow) -> list[str]:
        """Return a note with the row's crop size if it displays a mask metric, otherwise none."""
        mask_metrics = [name for name in self.measures if name.startswith(_MASK_METRIC_PREFIXES)]
        means = [row.summarise_metric(name)[0] for name in mask_metrics]
        if all(mean is None for mean in means):
            return []
        return [f"masks are scored within a crop of {_get_crop_size(row)} pixels."]

    def _list_missing_seed_notes(self, row: ComparisonRow) -> list[str]:
        """Return a note for each displayed metric that only some of the row's seeds recorded."""
        seed_counts = Counter(name for run in row.runs for name in list_measures(run))
        return [
            f"Only {seed_counts[name]} of the {len(row.runs)} seeds recorded {measure.name}."
            for name, measure in self.measures.items()
            if 0 < seed_counts[name] < len(row.runs)
        ]

    def _list_common_notes(self) -> list[str]:
        """Return the notes that apply to every table of the comparison."""
        notes = []
        if self.caveat:
            notes.append(f"Scores from {self.caveat}.")
        if any(len(row.runs) > 1 for row in self.rows):
            notes.append("Mean ± sample standard deviation over seeds.")
        return notes

    def _get_test_condition(self, row: ComparisonRow, metric_name: str) -> str:
        """Return a key that is equal for rows whose values of a metric are ranked together."""
        run = row.runs[0]
        condition: list[object] = [run.protocol, run.source, run.counts.test]
        if metric_name.startswith(_MASK_METRIC_PREFIXES):
            condition.append(_get_crop_size(row))
        if METHOD_KEY in self.setting_keys:
            condition.append(row.format_label(excluded_key=METHOD_KEY))
        return repr(condition)

    def _find_best_rows(self, metric_name: str) -> list[int]:
        """Return the indices of the rows with the best displayed value of a metric.

        Rows are ranked within each test condition and, if the methods are named, only against
        rows that differ in nothing but the method. If all of those tie, none is the best.
        """
        measure = self.measures[metric_name]
        if measure.direction == NO_DIRECTION or metric_name == "latency":  # Timings are noisy.
            return []
        values_by_condition: dict[str, dict[int, float]] = {}
        for index, row in enumerate(self.rows):
            mean, _ = row.summarise_metric(metric_name)
            if mean is not None:
                condition = self._get_test_condition(row, metric_name)
                signed_value = measure.direction * float(measure.format_value(mean))
                values_by_condition.setdefault(condition, {})[index] = signed_value

        best_indices = []
        for value_by_index in values_by_condition.values():
            best_value = max(value_by_index.values())
            if min(value_by_index.values()) < best_value:
                best_indices += [
                    index for index, value in value_by_index.items() if value == best_value
                ]
        return best_indices

    def list_footnotes(self, metric_names: Sequence[str] = ()) -> list[str]:
        """Return the short caveats without which a table of `metric_names` would mislead."""
        footnotes = [f"Scores from {self.caveat}."] if self.caveat else []
        seed_counts = sorted({len(row.runs) for row in self.rows})
        if seed_counts != [1]:
            footnotes.append(f"Mean ± SD over {' or '.join(map(str, seed_counts))} seeds.")
        has_mask_metric = any(name.startswith(_MASK_METRIC_PREFIXES) for name in metric_names)
        if has_mask_metric and self._has_different_mask_crops():
            footnotes.append("IoU from different crops cannot be compared.")
        return footnotes

    def append_score_columns(self, table: Table, metric_names: Sequence[str]) -> None:
        """Append a column to `table` for each of `metric_names`, and those of any contrasts."""
        for name in metric_names:
            table.best_cells |= {(row, len(table.header)) for row in self._find_best_rows(name)}
            table.header.append(self.headings[name])
            for row_cells, row in zip(table.cells, self.rows, strict=True):
                row_cells.append(self.measures[name].format_cell(row.summarise_metric(name)))
        if self.contrasts:
            table.header += ["Gain", "p (chips)", "p (seeds)"]
            for row_cells, contrast in zip(table.cells, self.contrasts, strict=True):
                row_cells.extend(contrast.format_cells())

    def build_table(self) -> Table:
        """Build the main table, with each metric's mean and standard deviation over seeds."""
        table = Table(
            [self.headings[key] for key in self.setting_keys] + ["Seeds"],
            [[*_format_setting_cells(row), str(len(row.runs))] for row in self.rows],
        )
        self.append_score_columns(table, list(self.measures))
        published_cells = [describe_published_result(row.runs[0].published) for row in self.rows]
        if any(published_cells) and "accuracy" in self.measures:
            table.header.append("Published")
            for row_cells, published_cell in zip(table.cells, published_cells, strict=True):
                row_cells.append(published_cell or "–")

        run_notes_by_row = [merge_notes(map(collect_notes, row.runs)) for row in self.rows]
        table.notes = [
            *self._list_common_notes(),
            *self._merge_row_notes(run_notes_by_row),
            *self._list_comparability_notes(),
            *self.notes,
        ]
        return table

    def build_csv(self) -> bytes:
        """Build the main table as a CSV file, with unscaled values at full precision."""
        header = [*self.setting_keys, "source", "seeds", *_list_summary_columns(self.measures)]
        header += ["published", "published_gain"]
        if self.contrasts:
            header.extend(Contrast._fields)
        csv_rows = []
        for index, row in enumerate(self.rows):
            csv_row = [*row.settings.values(), _get_data_source(row), len(row.runs)]
            for name in self.measures:
                csv_row.extend(row.summarise_metric(name))
            published = row.runs[0].published or {}
            csv_row += [published.get("accuracy"), published.get("gain")]
            if self.contrasts:
                csv_row.extend(self.contrasts[index])
            csv_rows.append(csv_row)
        return b"".join(generate_csv_lines(header, csv_rows))

    def build_class_table(self) -> tuple[Table, bytes]:
        """Build the table of per-class precision, recall and F1, and its full-precision CSV."""
        cells = []
        csv_rows = []
        for row in self.rows:
            class_names = dict.fromkeys(name for run in row.runs for name in run.by_class)
            for name in class_names:
                scores_by_seed = [run.by_class[name] for run in row.runs if name in run.by_class]
                summaries = [
                    compute_mean_and_deviation(getattr(scores, key) for scores in scores_by_seed)
                    for key in _CLASS_METRIC_HEADINGS
                ]
                metric_cells = [PERCENT.format_cell(summary) for summary in summaries]
                cells.append([*_format_setting_cells(row), name, *metric_cells])
                values = chain.from_iterable(summaries)
                csv_rows.append([*row.settings.values(), _get_data_source(row), name, *values])

        header = [self.headings[key] for key in self.setting_keys]
        header += ["Class", *_CLASS_METRIC_HEADINGS.values()]
        csv_header = [*self.setting_keys, "source", "class"]
        csv_header += _list_summary_columns(_CLASS_METRIC_HEADINGS)
        csv_data = b"".join(generate_csv_lines(csv_header, csv_rows))
        table = Table(header, cells, self._list_common_notes(), footnotes=self.list_footnotes())
        return table, csv_data

    def build_robustness_table(self) -> tuple[Table, bytes]:
        """Build the table of audit accuracy under each corruption, and its full-precision CSV."""
        notes = self._list_common_notes()
        for row in self.rows:
            if not any(group.row is row for group in self.audit_groups):
                notes.append(f"{row.format_label()} has no audit on its protocol.")
        table = robustness.build_robustness_table(self.audit_groups, notes)
        table.footnotes = self.list_footnotes()
        return table, robustness.build_robustness_csv(self.audit_groups, self.setting_keys)

    def create_figures(self) -> NamedFigures:
        """Yield the plot of metrics against a setting, and the audited rows' robustness curves."""
        plotted_measures = {
            name: measure for name, measure in self.measures.items() if measure.is_plotted
        }
        if len(self.rows) > 1 and plotted_measures:
            figure = comparison_figures.plot_scores(
                self.rows, plotted_measures, self.axis_key, self.headings
            )
            yield "scores", figure
        if self.audit_groups:
            yield "robustness", comparison_figures.plot_robustness(self.audit_groups, self.headings)
