"""`sarmtl report`: a comparison of runs as HTML, Markdown, LaTeX and CSV."""

import logging
from dataclasses import replace
from pathlib import Path

from sarmtl.errors import UserError
from sarmtl.io import run_files
from sarmtl.io.manifest import Manifest
from sarmtl.io.storage import encode_text
from sarmtl.report import figures
from sarmtl.report.comparison import Comparison, ComparisonLayout
from sarmtl.report.html_report import open_run_report_manifest, render_run_report, render_template
from sarmtl.report.latex import format_latex_table
from sarmtl.report.paper_table import build_paper_table
from sarmtl.report.run_groups import find_runs, read_runs
from sarmtl.report.table import Table
from sarmtl.runs.migration import open_report_manifest

log = logging.getLogger(__name__)

REPORT_SUFFIXES = (".html", ".md", ".tex", ".csv")


def _render_table_files(output_path: Path, table: Table, csv: bytes) -> dict[Path, bytes]:
    """Return the contents of the Markdown, LaTeX and CSV files of `table`, by path."""
    return {
        output_path.with_suffix(".md"): encode_text(table.format_markdown()),
        output_path.with_suffix(".tex"): encode_text(format_latex_table(table)),
        output_path.with_suffix(".csv"): csv,
    }


def _render_comparison_page(
    page_path: Path, comparison: Comparison, tables: dict[str, Table]
) -> dict[Path, bytes]:
    """Return the contents of the HTML page and its figure files, by path."""
    caveat = comparison.caveat
    run_count = sum(len(row.runs) for row in comparison.rows)
    figure_files = figures.render_figures(comparison.create_figures(), caveat)
    title = f"{run_count} runs compared"
    if caveat:
        title += f" ({caveat})"
    html = render_template(
        "comparison.html", title=title, caveat=caveat, tables=tables, figures=figure_files
    )
    figure_directory = page_path.with_name(f"{page_path.stem}_figures")
    files = {page_path: encode_text(html)}
    for name, content in figure_files.items():
        files[figure_directory / name] = content
    return files


def _check_writable(manifest: Manifest) -> None:
    manifest.check_writable(manifest.main_file.with_suffix(suffix) for suffix in REPORT_SUFFIXES)


def open_sweep_table_manifest(sweep_directory: Path) -> Manifest:
    """Return the manifest of a sweep's table, after checking that it may be regenerated."""
    page_path = sweep_directory / "table.html"
    paths = [*map(page_path.with_suffix, REPORT_SUFFIXES), *sweep_directory.glob("table_*")]
    manifest = open_report_manifest(page_path, paths, find_runs(sweep_directory))
    _check_writable(manifest)
    return manifest


def write_report(
    directories: list[Path],
    output_path: Path,
    manifest: Manifest | None = None,
    layout: ComparisonLayout | None = None,
) -> None:
    """Write a comparison of runs. For a single run, the HTML page is the report of that run.

    Args:
        directories: Run directories, or directories that contain runs.
        output_path: File with one of `REPORT_SUFFIXES`. The other formats are written next to it.
        manifest: Manifest of the report, if it is already open.
        layout: Row names, headings and the selection of columns.

    Raises:
        UserError: If `output_path` has another suffix or would overwrite a run's files.
    """
    if output_path.suffix not in REPORT_SUFFIXES:
        raise UserError(f"--out must end in one of {', '.join(REPORT_SUFFIXES)}.")
    if output_path.with_suffix(".csv").name in (run_files.PREDICTIONS, run_files.SPLIT):
        raise UserError(
            f"The name {output_path.stem} is reserved for a table in run directories. Choose "
            "another name for --out."
        )
    runs = read_runs(directories)
    page_path = output_path.with_suffix(".html")
    if page_path.name == run_files.REPORT and (page_path.parent / run_files.RESULTS).exists():
        if list(runs) != [page_path.parent.resolve()]:
            raise UserError(
                f"{page_path} is the report of the run in that directory. Choose another name for "
                "--out."
            )
        manifest = open_run_report_manifest(page_path.parent)
    manifest = manifest or Manifest(page_path)
    _check_writable(manifest)
    comparison = Comparison(runs, replace(layout or ComparisonLayout(), sources=directories))
    score_table = comparison.build_table()
    tables = {"scores": score_table}
    files = _render_table_files(output_path, score_table, comparison.build_csv())
    paper_table = format_latex_table(build_paper_table(comparison))
    files[output_path.with_suffix(".tex")] = encode_text(paper_table)
    for name, (table, csv) in (
        ("classes", comparison.build_class_table()),
        ("audit", comparison.build_robustness_table()),
    ):
        if table.cells:
            tables[name] = table
            table_path = output_path.with_stem(f"{output_path.stem}_{name}")
            files |= _render_table_files(table_path, table, csv)
    if len(runs) == 1:
        files |= render_run_report(next(iter(runs)), page_path)
    else:
        files |= _render_comparison_page(page_path, comparison, tables)
    manifest.write_files(files)
    other_suffixes = ", ".join(suffix for suffix in REPORT_SUFFIXES if suffix != output_path.suffix)
    log.info(
        "\n%s\nTable: %s, also written as %s",
        score_table.format_plain_text(),
        output_path.resolve(),
        other_suffixes,
    )
