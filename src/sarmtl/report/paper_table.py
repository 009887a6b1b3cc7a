"""The short form of a comparison, with only the columns that a paper would show."""

import os
from collections.abc import Mapping, Sequence
from pathlib import PurePath

from sarmtl.io.storage import strip_common_directory
from sarmtl.report.comparison import Comparison
from sarmtl.report.table import Table, format_setting

_CONSTRUCTOR_KEYS = ("name", "_target_", "_object_")


def _format_heading(key: str) -> str:
    """Convert a setting's key to words: `model.name` to "Model", `data.crop` to "Data crop"."""
    section, _, last_component = key.rpartition(".")
    words = section if section and last_component in _CONSTRUCTOR_KEYS else key
    return words.replace(".", " ").replace("_", " ").capitalize()


def _format_value(key: str, value: object) -> str:
    """Format a setting's value without import paths or Python syntax."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, Mapping):
        return " ".join(_format_value(name, item) for name, item in value.items())
    if isinstance(value, list):
        return ", ".join(_format_value(key, item) for item in value) or "–"
    if isinstance(value, str) and key.endswith(("_target_", "_object_")):
        return value.rpartition(".")[2]
    return format_setting(value)


def _format_setting_column(key: str, values: Sequence[object]) -> list[str]:
    """Format a setting's values, with absolute paths shortened to the part that differs."""
    texts = [_format_value(key, value) for value in values]
    paths = sorted({text for text in texts if os.path.isabs(text)})
    short_paths = dict(zip(paths, strip_common_directory(list(map(PurePath, paths))), strict=True))
    return [str(short_paths.get(text, text)) for text in texts]


def build_paper_table(comparison: Comparison) -> Table:
    """Build the table of the settings that differ, the headline scores and any contrasts."""
    header = [
        _format_heading(key) if comparison.headings[key] == key else comparison.headings[key]
        for key in comparison.setting_keys
    ]
    columns = [
        _format_setting_column(key, [row.settings[key] for row in comparison.rows])
        for key in comparison.setting_keys
    ]
    cells = [list(row_cells) for row_cells in zip(*columns, strict=True)]
    table = Table(header, cells, footnotes=comparison.list_footnotes(comparison.headline_names))
    comparison.append_score_columns(table, comparison.headline_names)
    return table
