"""Grouping of runs into comparison rows. Runs that differ only in their seed share a row."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import mean, stdev
from typing import Any

from sarmtl.datasets.sample import SAMPLE_ALL_PROTOCOL, SAMPLE_PROTOCOL
from sarmtl.errors import UserError, format_bullets
from sarmtl.io import run_files
from sarmtl.io.files import walk_files
from sarmtl.io.storage import strip_common_directory
from sarmtl.report.measures import list_measures
from sarmtl.report.table import format_setting
from sarmtl.runs.identity import (
    SEED_INDEPENDENT_FIELDS,
    SETTING_PREFIXES_BY_FIELD,
    describe_changes,
)
from sarmtl.runs.results import Results, read_results
from sarmtl.settings import flatten_settings

METHOD_KEY = "method"
"""Key of the column that holds the row names from `--names`."""

# These settings are preferred as columns, because each identifies a row more clearly than the
# dependent settings that change with it.
_PRIMARY_KEYS = (
    "protocol",
    "baseline",
    "model.name",
    "method.name",
    "recipe.name",
    "transfer.name",
    "weighting.name",
    "weighting._target_",
    "weighting._object_",
    "data",
)


def compute_mean_and_deviation(scores: Iterable[float | None]) -> tuple[float | None, float | None]:
    """Compute the mean and sample standard deviation of the `scores` that are not None.

    The mean is None if there are no values, and the deviation if there are fewer than two.
    """
    values = [score for score in scores if score is not None]
    if not values:
        return None, None
    deviation = stdev(values) if len(values) > 1 else None
    return mean(values), deviation


@dataclass
class ComparisonRow:
    """One row of a comparison table.

    Attributes:
        settings: Values of the settings that distinguish the table's rows.
        runs: Results of each seed.
        directories: Run directory of each item of `runs`.
    """

    settings: dict[str, Any]
    runs: list[Results]
    directories: list[Path]

    def summarise_metric(self, name: str) -> tuple[float | None, float | None]:
        """Return the mean and standard deviation over seeds of the metric in column `name`."""
        measures_by_run = [list_measures(run) for run in self.runs]
        return compute_mean_and_deviation(
            measures[name].value for measures in measures_by_run if name in measures
        )

    def format_label(self, excluded_key: str = "") -> str:
        """Format the row's settings, except `excluded_key`, as a label for legends and notes."""
        return ", ".join(
            value if key == METHOD_KEY else f"{key}={format_setting(value)}"
            for key, value in self.settings.items()
            if key != excluded_key
        )


def _get_natural_sort_key(path: Path) -> str:
    """Zero-pad the numbers in `path`, so that 2 sorts before 10."""
    return re.sub(r"\d+", lambda match: match[0].zfill(12), str(path))


def find_runs(directory: Path, file_name: str = run_files.RESULTS) -> list[Path]:
    """Return the directories at or below `directory` that contain `file_name`, in natural order.

    If `directory` is itself a finished run, it is the only result.
    """
    if (directory / run_files.RESULTS).exists():
        return [directory]
    if not directory.is_dir():
        return []
    files = walk_files(directory, is_dataset=False)
    run_directories = {Path(file.location).parent for file in files if file.name == file_name}
    return sorted(run_directories, key=_get_natural_sort_key)


def read_runs(directories: Iterable[Path]) -> dict[Path, Results]:
    """Read the results of all finished runs at or below `directories`.

    Returns:
        The results of each run, keyed by its resolved directory.

    Raises:
        UserError: If one of `directories` contains no finished run.
    """
    runs: dict[Path, Results] = {}
    for directory in directories:
        run_directories = find_runs(directory)
        if not run_directories:
            raise UserError(
                f"{directory} contains no finished run: no {run_files.RESULTS} was found in it."
            )
        for run_directory in run_directories:
            runs[run_directory.resolve()] = read_results(run_directory / run_files.RESULTS)
    return runs


@dataclass
class _SeedGroup:
    """Runs that differ only in their seed, keyed by directory, with their flattened settings."""

    settings: dict[str, Any]
    runs: dict[Path, Results]

    def is_compatible(self, settings: dict[str, Any], results: Results) -> bool:
        """Return whether a run has the same settings and identity as every run in the group."""
        if settings != self.settings:
            return False
        return not any(_list_identity_changes(results, other) for other in self.runs.values())

    def find_run(self, seed: int | None) -> Path | None:
        """Return the directory of the group's run with `seed`, or None if there is none."""
        return next((path for path, results in self.runs.items() if results.seed == seed), None)


def _list_identity_changes(first: Results, second: Results) -> list[str]:
    """Return the identity fields that differ between two runs with equal settings."""
    data_settings = first.settings.get("data", {})
    split_depends_on_seed = (
        first.split == "random"
        or "trained_on" in first.settings
        or bool(data_settings.get("per_class"))
        or bool(data_settings.get("val_fraction"))
        or data_settings.get("fraction", 1) < 1
    )
    splits_are_comparable = first.seed == second.seed or not split_depends_on_seed
    # Version 1 of the results format stored only the split's fingerprint.
    lacks_chips_fingerprint = first.identity.chips is None or second.identity.chips is None
    if splits_are_comparable and lacks_chips_fingerprint:
        return first.identity.list_changed_fields(second.identity, ["split"])
    return first.identity.list_changed_fields(second.identity, SEED_INDEPENDENT_FIELDS)


def _extract_comparison_settings(results: Results) -> dict[str, Any]:
    """Return a run's flattened settings without `seed`, and with its data source as `data`."""
    data_source = results.caveat or results.source
    training_protocol = results.settings.get("trained_on", results.protocol)
    if training_protocol in (SAMPLE_PROTOCOL, SAMPLE_ALL_PROTOCOL):
        data_source = results.source  # `data.measured` states the fraction of simulated chips.
    settings = flatten_settings(results.settings) | {"data": data_source}
    # A method is identified in one column, whether it was set by name, import path or object.
    for key in "method", "method._target_", "method._object_":
        if key in settings:
            settings["method.name"] = settings.pop(key).rpartition(".")[2]
    return {key: value for key, value in settings.items() if key != "seed"}


def _is_duplicate_run(first: Results, second: Results) -> bool:
    """Return whether two runs have the same code fingerprint and the same metrics."""
    return first.identity.code == second.identity.code and first.metrics == second.metrics


def _group_runs(runs: dict[Path, Results]) -> tuple[list[_SeedGroup], list[str]]:
    """Group the runs that differ only in their seed, and return a note for each duplicate.

    A second run of the same seed is dropped if it duplicates the first, and otherwise goes into
    a separate group.
    """
    groups: list[_SeedGroup] = []
    notes = []
    for directory, results in runs.items():
        settings = _extract_comparison_settings(results)
        for group in groups:
            if not group.is_compatible(settings, results):
                continue
            same_seed_directory = group.find_run(results.seed)
            if same_seed_directory is None:
                group.runs[directory] = results
                break
            if _is_duplicate_run(runs[same_seed_directory], results):
                notes.append(f"{directory} duplicates {same_seed_directory} and is counted once.")
                break
        else:
            groups.append(_SeedGroup(settings, {directory: results}))
    return groups, notes


def _select_columns(settings_by_row: list[dict[str, Any]]) -> tuple[list[str], list[str]]:
    """Select a small set of settings that distinguishes the rows.

    Returns:
        The selected keys, and the remaining keys whose values also differ between rows.
    """

    def count_distinct_rows(keys: Sequence[str]) -> int:
        return len({repr([settings.get(key) for key in keys]) for settings in settings_by_row})

    setting_keys = [key for settings in settings_by_row for key in settings]
    all_keys = list(dict.fromkeys([*_PRIMARY_KEYS, *setting_keys]))
    if METHOD_KEY in all_keys:
        selected_keys = [METHOD_KEY]
        preferred_keys = ["protocol", "data"]
    else:
        selected_keys = []
        preferred_keys = list(_PRIMARY_KEYS)
    selected_keys += [key for key in preferred_keys if count_distinct_rows([key]) > 1]

    # Greedily add each key that distinguishes more rows, trying `name` last.
    for key in sorted(all_keys, key=lambda key: key == "name"):
        if count_distinct_rows([*selected_keys, key]) > count_distinct_rows(selected_keys):
            selected_keys.append(key)
    hidden_keys = [
        key for key in all_keys if key not in selected_keys and count_distinct_rows([key]) > 1
    ]
    return selected_keys, hidden_keys


def _resolve_row_names(
    groups: list[_SeedGroup], names: Sequence[str], sources: Sequence[Path]
) -> Sequence[str]:
    """Return one name per group, from `names` that has either one per group or one per source."""
    if len(names) == len(groups):
        return names
    if len(names) != len(sources):
        row_list = format_bullets(", ".join(map(str, group.runs)) for group in groups)
        raise UserError(
            f"--names has {len(names)} values. Pass one for each of the {len(sources)} "
            f"directories, or one for each of these {len(groups)} rows:{row_list}"
        )
    name_by_directory = {
        directory.resolve(): name
        for source, name in zip(sources, names, strict=True)
        for directory in find_runs(source)
    }
    return [
        " or ".join(dict.fromkeys(name_by_directory[directory] for directory in group.runs))
        for group in groups
    ]


def _describe_hidden_settings(
    settings_by_row: list[dict[str, Any]], hidden_keys: list[str]
) -> list[str]:
    """Return notes that list the rows' values of the settings that differ but have no column."""
    row_numbers_by_text: dict[str, list[str]] = {}
    for row_number, settings in enumerate(settings_by_row, 1):
        text = ", ".join(f"{key}={settings[key]}" for key in hidden_keys if key in settings)
        if text:
            row_numbers_by_text.setdefault(text, []).append(str(row_number))
    return [
        f"Row {', '.join(row_numbers)} also has {text}."
        for text, row_numbers in row_numbers_by_text.items()
    ]


def _describe_identity_changes(groups: list[_SeedGroup]) -> list[str]:
    """Return notes on identity fields that differ between rows although their settings are equal.

    Each field of a row is compared with the first earlier row that has equal values for all the
    settings that affect the field (`SETTING_PREFIXES_BY_FIELD`).
    """
    notes = []
    first_runs = [(group.settings, next(iter(group.runs.values()))) for group in groups]
    for index, (settings, results) in enumerate(first_runs):
        unchecked_fields = set(SETTING_PREFIXES_BY_FIELD)
        for earlier_index, (earlier_settings, earlier_results) in enumerate(first_runs[:index]):
            differing_keys = [
                key
                for key in settings | earlier_settings
                if settings.get(key) != earlier_settings.get(key)
            ]
            comparable_fields = [
                field
                for field in unchecked_fields
                if not any(
                    key.startswith(SETTING_PREFIXES_BY_FIELD[field]) for key in differing_keys
                )
            ]
            if differing_keys:
                changes = results.identity.list_changed_fields(
                    earlier_results.identity, comparable_fields
                )
            else:
                changes = _list_identity_changes(results, earlier_results)
            if changes:
                details = "; ".join(describe_changes(sorted(changes)))
                notes.append(f"Row {index + 1} differs from row {earlier_index + 1} in: {details}.")
            unchecked_fields -= set(comparable_fields)
            if not unchecked_fields:
                break
    return notes


def tabulate_runs(
    runs: dict[Path, Results], names: Sequence[str] = (), sources: Sequence[Path] = ()
) -> tuple[list[ComparisonRow], list[str]]:
    """Group runs into table rows, one for each set of runs that differ only in their seed.

    Args:
        runs: Results of finished runs, keyed by run directory.
        names: One name per row, or one per item of `sources`. The names replace the columns of
            the settings that they imply.
        sources: Directories that were searched for `runs`.

    Returns:
        The rows, and notes on every difference between them that has no column.

    Raises:
        UserError: If the number of `names` matches neither the rows nor `sources`.
    """
    groups, notes = _group_runs(runs)
    settings_by_row = [group.settings for group in groups]
    if names:
        row_names = _resolve_row_names(groups, names, sources)
        settings_by_row = [
            settings | {METHOD_KEY: name}
            for settings, name in zip(settings_by_row, row_names, strict=True)
        ]
    selected_keys, hidden_keys = _select_columns(settings_by_row)
    column_keys = selected_keys or ["protocol"]
    rows = [
        ComparisonRow(
            settings={key: settings.get(key) for key in column_keys},
            runs=list(group.runs.values()),
            directories=list(group.runs),
        )
        for settings, group in zip(settings_by_row, groups, strict=True)
    ]

    # If the settings do not distinguish all rows, add a column of run directories.
    if len({repr(row.settings) for row in rows}) < len(rows):
        relative_paths = dict(zip(runs, strip_common_directory(list(runs)), strict=True))
        for row in rows:
            row.settings["run"] = ", ".join(
                relative_paths[directory].as_posix() for directory in row.directories
            )

    notes += _describe_hidden_settings(settings_by_row, hidden_keys)
    notes += _describe_identity_changes(groups)
    if len({results.identity.code for results in runs.values()}) > 1:
        notes.append("These runs were produced by different versions of sarmtl's code.")
    return rows, notes
