"""Accuracy gain and statistical significance of each comparison row against a reference row."""

from collections import defaultdict
from pathlib import PurePath
from statistics import mean
from typing import NamedTuple

from sarmtl.datasets import normalise_class_name
from sarmtl.errors import UserError, format_bullets
from sarmtl.io import run_files
from sarmtl.io.storage import read_csv, strip_common_directory
from sarmtl.report.run_groups import METHOD_KEY, ComparisonRow

_SIGNIFICANCE_NOTE = (
    "Gains are in percentage points of accuracy. p (chips) is an exact paired test over the test "
    "chips (McNemar's test for one seed), which treats these runs as fixed. p (seeds) is a paired "
    "t-test over the seeds that both rows have. Both tests are two-sided, with Holm's correction "
    "applied to each column."
)


def _format_p_value(p_value: float | None) -> str:
    if p_value is None:
        return "–"
    if p_value < 0.001:
        return "<0.001"
    return f"{p_value:.3f}"


class Contrast(NamedTuple):
    """Comparison of one row with its reference row. The field names are also the CSV columns.

    Attributes:
        gain: Mean accuracy of the row minus that of the reference, as a fraction.
        p_chips: p-value of the paired test over test chips.
        p_seeds: p-value of the paired t-test over seeds.
    """

    gain: float | None = None
    p_chips: float | None = None
    p_seeds: float | None = None

    def format_cells(self) -> list[str]:
        """Format the fields as table cells, with the gain in percentage points."""
        gain = "–" if self.gain is None else f"{self.gain * 100:+z.2f}"
        return [gain, _format_p_value(self.p_chips), _format_p_value(self.p_seeds)]


def _compute_chip_accuracies(row: ComparisonRow) -> dict[tuple[PurePath, str], float]:
    """Compute the fraction of a row's runs that classified each test chip correctly.

    Chips are keyed by relative path and label, so keys do not depend on the data directory.
    """
    outcomes_by_chip = defaultdict(list)
    for directory, results in zip(row.directories, row.runs, strict=True):
        records = read_csv(directory / run_files.PREDICTIONS)[: results.counts.test]
        paths = strip_common_directory([PurePath(record["path"]) for record in records])
        class_by_label = _map_labels_to_classes(records, results.classes)
        for path, record in zip(paths, records, strict=True):
            label = record["label"]
            outcomes_by_chip[path, label].append(record["predicted"] == class_by_label[label])
    return {chip: sum(outcomes) / len(outcomes) for chip, outcomes in outcomes_by_chip.items()}


def _map_labels_to_classes(records: list[dict[str, str]], classes: list[str]) -> dict[str, str]:
    """Map each label in `records` to the model's spelling of that class."""
    class_by_name = {normalise_class_name(name): name for name in classes}
    class_by_name |= {name: name for name in classes}
    labels = {record["label"] for record in records}
    return {
        label: class_by_name.get(label) or class_by_name.get(normalise_class_name(label), label)
        for label in labels
    }


def _find_reference_rows(rows: list[ComparisonRow], against: str) -> list[ComparisonRow]:
    """Return the rows that match `against` by method name, else by number, else by run name."""
    references = [row for row in rows if row.settings.get(METHOD_KEY) == against]
    if not references:
        references = [row for number, row in enumerate(rows, 1) if str(number) == against]
    if not references:
        references = [row for row in rows if row.runs[0].name == against]
    if not references:
        row_list = format_bullets(
            f"{number}: {row.format_label()}" for number, row in enumerate(rows, 1)
        )
        raise UserError(
            f"--against {against} matches no row. Pass the name or number of one of these:"
            f"{row_list}"
        )
    return references


def _select_reference(row: ComparisonRow, references: list[ComparisonRow]) -> ComparisonRow | None:
    """Return the first reference that matches `row` in all settings that vary in `references`."""
    varying_keys = [
        key
        for key in row.settings
        if len({repr(reference.settings[key]) for reference in references}) > 1
    ]
    for reference in references:
        if all(reference.settings[key] == row.settings[key] for key in varying_keys):
            return reference
    return None


def _compare_rows(row: ComparisonRow, reference: ComparisonRow | None) -> Contrast | None:
    """Return the uncorrected contrast, or None without a reference that has the same test chips."""
    from sarmtl.evaluation import significance  # SciPy is slow to import.

    chip_accuracies = _compute_chip_accuracies(row)
    reference_chip_accuracies = {}
    if reference and reference.runs[0].confusion:
        reference_chip_accuracies = _compute_chip_accuracies(reference)
    if reference is None or chip_accuracies.keys() != reference_chip_accuracies.keys():
        return None

    seed_accuracies = {run.seed: run.accuracy or 0 for run in row.runs}
    reference_seed_accuracies = {run.seed: run.accuracy or 0 for run in reference.runs}
    chip_differences = [
        accuracy - reference_chip_accuracies[chip] for chip, accuracy in chip_accuracies.items()
    ]
    seed_differences = [
        accuracy - reference_seed_accuracies[seed]
        for seed, accuracy in seed_accuracies.items()
        if seed in reference_seed_accuracies
    ]
    return Contrast(
        gain=mean(seed_accuracies.values()) - mean(reference_seed_accuracies.values()),
        p_chips=significance.compute_chip_p_value(chip_differences),
        p_seeds=significance.compute_seed_p_value(seed_differences),
    )


def compute_contrasts(rows: list[ComparisonRow], against: str) -> tuple[list[Contrast], list[str]]:
    """Compare the accuracy of each row with that of a reference row.

    Args:
        rows: Rows of a comparison.
        against: Name or 1-based number of the reference row. If several rows have that name,
            each other row is compared with the one whose settings match.

    Returns:
        One contrast per row, with Holm-corrected p-values, and the notes that explain them.
        The fields are None for a reference row and for a row that cannot be compared.

    Raises:
        UserError: If `against` matches no row.
    """
    from sarmtl.evaluation import significance  # SciPy is slow to import.

    references = _find_reference_rows(rows, against)
    contrasts = []
    unpaired_row_numbers = []
    for row_number, row in enumerate(rows, 1):
        reference = _select_reference(row, references)
        if row is reference or row.runs[0].accuracy is None:
            contrasts.append(Contrast())
            continue
        contrast = _compare_rows(row, reference)
        if contrast is None:
            unpaired_row_numbers.append(str(row_number))
            contrast = Contrast()
        contrasts.append(contrast)

    reference_name = f"row {against}" if against.isdigit() else against
    notes = [f"Compared with {reference_name}. {_SIGNIFICANCE_NOTE}"]
    if unpaired_row_numbers:
        notes.append(
            f"Row {', '.join(unpaired_row_numbers)}: not compared, because no reference row was "
            "tested on the same chips."
        )
    gains = [contrast.gain for contrast in contrasts]
    chip_p_values = significance.apply_holm_correction([contrast.p_chips for contrast in contrasts])
    seed_p_values = significance.apply_holm_correction([contrast.p_seeds for contrast in contrasts])
    return list(map(Contrast, gains, chip_p_values, seed_p_values)), notes
