"""Text tables with notes, formatted as plain text or Markdown."""

import re
from dataclasses import dataclass, field

from tabulate import tabulate


def format_setting(value: object) -> str:
    """Format a setting's value for a table cell or a tick label."""
    if value is None:
        return "–"
    if isinstance(value, float):
        return f"{value:.4g}"
    return str(value)


def _escape_markdown(text: str) -> str:
    """Escape Markdown syntax, except underscores between two alphanumeric characters."""
    return re.sub(r"[\\`*\[\]<>&|$~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)


@dataclass
class Table:
    """A table of formatted cells.

    Attributes:
        header: Column headings.
        cells: Text of each cell, indexed by row and column.
        notes: Paragraphs to display below the table.
        best_cells: (row, column) indices of the cells that are bold in LaTeX and HTML.
        footnotes: Short lines that replace the notes in LaTeX.
    """

    header: list[str]
    cells: list[list[str]]
    notes: list[str] = field(default_factory=list)
    best_cells: set[tuple[int, int]] = field(default_factory=set)
    footnotes: list[str] = field(default_factory=list)

    def format_plain_text(self) -> str:
        """Format the table and its notes as plain text."""
        return "\n".join([tabulate(self.cells, self.header, disable_numparse=True), *self.notes])

    def format_markdown(self) -> str:
        """Format the table and its notes as GitHub Markdown."""
        header = [_escape_markdown(heading) for heading in self.header]
        cells = [[_escape_markdown(cell) for cell in row] for row in self.cells]
        table = tabulate(cells, header, "github", disable_numparse=True)
        return "\n\n".join([table, *map(_escape_markdown, self.notes)]) + "\n"
