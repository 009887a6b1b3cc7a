"""Audit results of a comparison's rows, aggregated over seeds."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sarmtl.io.storage import generate_csv_lines
from sarmtl.report.html_report import list_audit_paths
from sarmtl.report.measures import PERCENT
from sarmtl.report.run_groups import ComparisonRow, compute_mean_and_deviation
from sarmtl.report.scores import CORRUPTION_NAMES
from sarmtl.report.table import Table
from sarmtl.runs.results import Audit, Results, read_audit
from sarmtl.settings import SIMULATED


class Corruption(NamedTuple):
    """One modification that an audit applies to the test chips.

    Attributes:
        key: Its key in `audit.json`.
        level: Its severity, or None if it has no levels.
        label: Its description in tables.
    """

    key: str
    level: float | None
    label: str


def _extract_accuracies(audit: Audit) -> dict[Corruption, float | None]:
    """Return the audit's accuracy under each corruption."""
    accuracies = {
        Corruption(key, None, label.capitalize()): getattr(audit, key)
        for key, label in CORRUPTION_NAMES.items()
    }
    for key, curve in audit.curves.items():
        for level, accuracy in zip(curve.levels, curve.accuracy, strict=True):
            accuracies[Corruption(key, level, f"{curve.unit}: {level:g}")] = accuracy
    return accuracies


class AuditGroup(NamedTuple):
    """The audits of one row's seeds on one copy of the data.

    Attributes:
        row: Comparison row of the audited runs.
        alternative_root: Root of the audited data, or "" if the runs were scored on that data.
        audits: One audit for each seed that was audited.
    """

    row: ComparisonRow
    alternative_root: str
    audits: list[Audit]

    @property
    def label(self) -> str:
        """Legend entry or column heading."""
        label = self.row.format_label()
        if self.alternative_root == SIMULATED:
            label += " on simulated chips"
        elif self.alternative_root:
            label += f" on {self.alternative_root}"
        seed_count = len(self.audits)
        noun = "seeds" if seed_count > 1 else "seed"
        return f"{label} ({seed_count} {noun})"

    def summarise_accuracies(self) -> dict[Corruption, tuple[float | None, float | None]]:
        """Return the mean and standard deviation of the accuracy under each corruption."""
        accuracies_by_seed = [_extract_accuracies(audit) for audit in self.audits]
        return {
            corruption: compute_mean_and_deviation(
                accuracies.get(corruption) for accuracies in accuracies_by_seed
            )
            for corruption in accuracies_by_seed[0]
        }

    def compute_curve(self, key: str) -> list[tuple[float | None, ...]]:
        """Return (level, mean, standard deviation) for each level of the corruption `key`.

        The first point, at level 0, is the accuracy on uncorrupted chips.
        """
        return [
            (corruption.level or 0, *summary)
            for corruption, summary in self.summarise_accuracies().items()
            if corruption.key in ("accuracy", key)
        ]


def _get_alternative_root(audit: Audit, results: Results) -> str:
    """Return the audit's data root, or "" if it equals the run's."""
    if audit.root is None:  # Version 1 of the audit format stored only the source's name.
        return "" if audit.source == results.source else audit.source
    run_root = results.settings.get("data", {}).get("root")
    return "" if audit.root == run_root else audit.root


def group_audits(rows: Sequence[ComparisonRow]) -> Iterator[AuditGroup]:
    """Yield each row's audits on the row's protocol, in one group per data root.

    If a run has several audits on the same root, only the first is used.
    """
    for row in rows:
        audits_by_root: dict[str, list[Audit]] = {}
        for directory, results in zip(row.directories, row.runs, strict=True):
            first_audit_by_root: dict[str, Audit] = {}
            for path in list_audit_paths(directory):
                audit = read_audit(path)
                if audit.protocol == results.protocol:
                    first_audit_by_root.setdefault(_get_alternative_root(audit, results), audit)
            for root, audit in first_audit_by_root.items():
                audits_by_root.setdefault(root, []).append(audit)
        for root in sorted(audits_by_root):
            yield AuditGroup(row, root, audits_by_root[root])


def build_robustness_table(groups: Sequence[AuditGroup], notes: list[str]) -> Table:
    """Build a table of accuracies, with a row per corruption and a column per audit group.

    Args:
        groups: Audit groups, in column order.
        notes: Notes to display before those that the audits recorded.
    """
    summaries_by_group = [group.summarise_accuracies() for group in groups]
    corruptions = dict.fromkeys(
        corruption for summaries in summaries_by_group for corruption in summaries
    )
    cells = []
    for corruption in corruptions:
        accuracy_cells = [
            PERCENT.format_cell(summaries.get(corruption, (None, None)))
            for summaries in summaries_by_group
        ]
        cells.append([corruption.label, *accuracy_cells])
    audit_notes = dict.fromkeys(
        f"{group.label}: {note}"
        for group in groups
        for audit in group.audits
        for note in audit.notes
    )
    header = ["Accuracy (%) with", *(group.label for group in groups)]
    return Table(header, cells, [*notes, *audit_notes])


def build_robustness_csv(groups: Sequence[AuditGroup], setting_keys: Sequence[str]) -> bytes:
    """Build a CSV file of accuracies as full-precision fractions.

    Args:
        groups: Audit groups. The file has a row for each group and corruption.
        setting_keys: Names of the comparison's settings columns.
    """
    header = [*setting_keys, "source", "root", "seeds"]
    header += ["change", "level", "accuracy_mean", "accuracy_std"]
    csv_rows = []
    for group in groups:
        first_audit = group.audits[0]
        source = first_audit.caveat or first_audit.source
        group_cells = [*group.row.settings.values(), source, first_audit.root, len(group.audits)]
        for corruption, summary in group.summarise_accuracies().items():
            csv_rows.append([*group_cells, corruption.key, corruption.level, *summary])
    return b"".join(generate_csv_lines(header, csv_rows))
