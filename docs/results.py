"""Regenerate the manual's tables from run directories.

A table lies between `<!-- KIND: ARGUMENTS -->` and `<!-- end -->`. KIND is `report` for the table
of `sarmtl report`, `audit` for its table of audits, or `benchmark` for the output of a script in
`benchmarks`. A table is skipped if its directories are not below RUNS. A benchmark is also skipped
without MSTAR_ROOT, because it would then measure simulated chips.
"""

import argparse
import os
import re
import shlex
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

from sarmtl import cli
from sarmtl.report.comparison import Comparison
from sarmtl.report.run_groups import read_runs

DOCS_DIRECTORY = Path(__file__).resolve().parent
TABLE_START = re.compile(r"(<!-- (report|audit|benchmark): (.*) -->\n)")
TABLE_END = "<!-- end -->"


def render_report_table(arguments: list[str], runs_directory: Path, kind: str) -> str | None:
    """Return the Markdown table of `sarmtl report ARGUMENTS`, or None if a run is missing."""
    options = cli.create_parser().parse_args(["report", *arguments, "--out", "unused"])
    directories = [runs_directory / name for name in options.runs]
    if not all(directory.exists() for directory in directories):
        return None
    layout = replace(cli.create_comparison_layout(options), sources=directories)
    comparison = Comparison(read_runs(directories), layout)
    table = comparison.build_robustness_table()[0] if kind == "audit" else comparison.build_table()
    print(f"\n{table.format_plain_text()}")
    caveats = [f"Scores from {comparison.caveat}."] if comparison.caveat else []
    return replace(table, notes=caveats).format_markdown()


def run_benchmark(arguments: list[str], runs_directory: Path) -> str | None:
    """Return the Markdown table that a benchmark prints, or None if its inputs are missing."""
    script, *options = arguments
    directory = next(option for option in options if not option.startswith("-"))
    if not (runs_directory / directory).exists() or "MSTAR_ROOT" not in os.environ:
        return None
    command = [sys.executable, str(DOCS_DIRECTORY.parent / "benchmarks" / script), *options]
    output = subprocess.check_output(command, cwd=runs_directory, encoding="utf-8")
    print(f"\n{output}")
    return "".join(line for line in output.splitlines(keepends=True) if line.startswith("|"))


def update_tables(page: Path, runs_directory: Path, comment_filter: str = "") -> None:
    """Rewrite each table of `page` whose comment contains `comment_filter`."""
    for comment, kind, argument_text in TABLE_START.findall(page.read_text("utf-8")):
        if comment_filter not in comment:
            continue
        arguments = shlex.split(argument_text)
        if kind == "benchmark":
            table = run_benchmark(arguments, runs_directory)
        else:
            table = render_report_table(arguments, runs_directory, kind)
        if table is None:
            print(f"Skipped, because its runs or data are missing: {argument_text}")
            continue
        before, _, after = page.read_text("utf-8").partition(comment)
        page.write_text(f"{before}{comment}\n{table}\n{after[after.index(TABLE_END) :]}", "utf-8")


def main() -> None:
    """Update every page of the manual."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, metavar="RUNS")
    parser.add_argument("--only", default="", help="only tables whose comments contain this text")
    options = parser.parse_args()
    for page in sorted(DOCS_DIRECTORY.glob("*.md")):
        update_tables(page, options.runs, options.only)


if __name__ == "__main__":
    main()
