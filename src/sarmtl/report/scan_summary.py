"""Output of `sarmtl scan`: a text summary and a contact sheet."""

import textwrap
from collections import defaultdict
from typing import Any

from PIL import Image, ImageDraw
from tabulate import tabulate

from sarmtl.data.channels import compute_mean_magnitude
from sarmtl.data.chip import ChipSet
from sarmtl.errors import format_bullets
from sarmtl.io.images import encode_png
from sarmtl.report.overlays import draw_overlay

# Keyed by (the protocol can run, its data is complete).
_PROTOCOL_STATES = {
    (True, True): "complete",
    (True, False): "runs, but incomplete",
    (False, False): "cannot run",
}
_LABEL_COLUMN_WIDTH = 90  # In pixels, for the class names of the contact sheet.


def _format_group_table(summary: dict[str, Any]) -> str:
    """Format the chip counts of each group, omitting empty columns."""
    groups = summary["groups"]
    columns = [
        key
        for key in ("class", "serial", "depression", "scene", "found", "expected")
        if any(group[key] is not None for group in groups)
    ]
    if "scene" in columns and "expected" not in columns:
        columns.remove("scene")
    if summary["masks"] is not None:
        columns.append("masks")
    rows = [[group[column] for column in columns] for group in groups]
    header = [column.capitalize() for column in columns]
    return tabulate(rows, header, missingval="–", disable_numparse=True)


def _format_protocol_sections(summary: dict[str, Any]) -> list[str]:
    """Format the table of applicable protocols, followed by the notes of each."""
    protocols = {
        name: protocol for name, protocol in summary["protocols"].items() if protocol["applies"]
    }
    rows = []
    for name, protocol in protocols.items():
        state = _PROTOCOL_STATES[protocol["runs"], protocol["complete"]]
        rows.append([name, protocol["train"], protocol["test"], state])
    state_heading = f"State, with experiment={summary['experiment']}"
    sections = [tabulate(rows, ["Protocol", "Train", "Test", state_heading])]
    for name, protocol in protocols.items():
        if protocol["notes"]:
            sections.append(f"{name}:\n" + textwrap.indent("\n".join(protocol["notes"]), "  "))
    return sections


def describe_scan(summary: dict[str, Any]) -> str:
    """Format a scan summary for the terminal, ending with the command that trains on the data."""
    chip_counts = f"{summary['chips']:,} chips"
    if summary["channels"] > 1:
        chip_counts += f" of {summary['channels']} channels"
    if summary["masks"] is not None:
        chip_counts += f", {summary['masks']:,} with a mask"
    sections = [
        f"Data set: {summary['title']}",
        _format_group_table(summary),
        f"{chip_counts}.",
        *_format_protocol_sections(summary),
    ]

    if duplicates := summary["duplicates"]:
        duplicate_list = format_bullets((" = ".join(paths) for paths in duplicates), 5)
        sections.append(f"{len(duplicates):,} chips have duplicates:{duplicate_list}")
    skipped_paths_by_reason = defaultdict(list)
    for entry in summary["passed_over"]:
        skipped_paths_by_reason[entry["reason"]].append(entry["path"])
    for reason, paths in skipped_paths_by_reason.items():
        sections.append(f"{len(paths):,} skipped as {reason}:{format_bullets(paths, 3)}")
    if summary["refused"]:
        sections.append(f"Rejected files:{format_bullets(summary['refused'], 20)}")
    if summary["command"]:
        sections.append(f"To train:\n{summary['command']}")
    else:
        sections.append("No protocol can train on this data in its current state.")
    return "\n\n".join(filter(None, sections))


def render_contact_sheet(chips: ChipSet) -> bytes:
    """Render a PNG file with one row of chips per class, with masks overlaid."""
    tile_size = chips.images.shape[-1] + 2
    tiles_by_label = defaultdict(list)
    for index, chip in enumerate(chips.chips):
        mask = None if chips.masks is None else chips.masks[index]
        magnitude = compute_mean_magnitude(chips.images[index], chips.channel_format)
        tiles_by_label[chip.label or ""].append(draw_overlay(magnitude, mask))

    column_count = max(map(len, tiles_by_label.values()), default=0)
    width = _LABEL_COLUMN_WIDTH + tile_size * column_count
    height = max(tile_size * len(tiles_by_label), 1)
    sheet = Image.new("RGB", (width, height), "white")
    for row, (label, tiles) in enumerate(tiles_by_label.items()):
        top = row * tile_size
        ImageDraw.Draw(sheet).text((4, top + 50), textwrap.fill(label, 11), "black", font_size=13)
        for column, tile in enumerate(tiles):
            sheet.paste(tile, (_LABEL_COLUMN_WIDTH + column * tile_size, top))
    return encode_png(sheet)
