"""LaTeX tables that can be included in a paper without editing."""

import re
from collections.abc import Sequence

from sarmtl.report.table import Table

_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"}
    | {"±": r"$\pm$", "–": "--", "°": r"\textdegree{}", "\n": " "}
)
# A number with an optional standard deviation, or the dash of a missing value.
_NUMBER_PATTERN = re.compile(r"(?P<mean>[-+<]?\d+(?:\.\d+)?|–)(?: ± (?P<deviation>[\d.]+))?")


def _escape_text(text: str) -> str:
    return text.translate(_ESCAPES)


def _format_row(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"


def _align_numbers(matches: Sequence[re.Match[str]], bold_rows: set[int]) -> list[str]:
    """Format a right-aligned column, padded so that its decimal points and ± signs line up."""
    decimal_counts = [len("".join(match["mean"].partition(".")[1:])) for match in matches]
    widest_deviation = max((match["deviation"] or "" for match in matches), key=len)
    cells = []
    for row, match in enumerate(matches):
        cell = re.sub(r"[-<]", r"$\g<0>$", match["mean"]).replace("–", "--")
        if row in bold_rows:  # Unlike \textbf, this series keeps the width of the digits.
            cell = rf"{{\fontseries{{b}}\selectfont {cell}}}"
        padding = ("." + "0" * (max(decimal_counts) - 1))[decimal_counts[row] : max(decimal_counts)]
        if padding:
            cell += rf"\phantom{{{padding}}}"
        if deviation := match["deviation"]:
            missing_digits = "0" * (len(widest_deviation) - len(deviation))
            cell += r" $\pm$ " + (rf"\phantom{{{missing_digits}}}" if missing_digits else "")
            cell += deviation
        elif widest_deviation:
            cell += rf"\phantom{{ $\pm$ {widest_deviation}}}"
        cells.append(cell)
    return cells


def format_latex_table(table: Table) -> str:
    """Format `table` with its footnotes, but not its notes. The document must load `booktabs`."""
    columns = []
    alignments = ""
    for index, texts in enumerate(zip(*table.cells, strict=True)):
        matches = [match for text in texts if (match := _NUMBER_PATTERN.fullmatch(text))]
        if len(matches) == len(texts):
            bold_rows = {row for row, column in table.best_cells if column == index}
            columns.append(_align_numbers(matches, bold_rows))
            alignments += "r"
        else:
            columns.append(list(map(_escape_text, texts)))
            alignments += "l"
    # A footnote has no width, so that it cannot stretch the last column.
    footnotes = [
        rf"\multicolumn{{{len(columns)}}}{{l}}{{\rlap{{\footnotesize {_escape_text(text)}}}}} \\"
        for text in table.footnotes
    ]
    lines = [
        r"% Needs \usepackage{booktabs}",
        rf"\begin{{tabular}}{{{alignments}}}",
        r"\toprule",
        _format_row(list(map(_escape_text, table.header))),
        r"\midrule",
        *map(_format_row, zip(*columns, strict=True)),
        r"\bottomrule",
        *footnotes,
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"
