"""Convert the results and reports of earlier formats to the current one."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from sarmtl.io import run_files
from sarmtl.io.manifest import Manifest
from sarmtl.io.storage import check_paths_available, read_json
from sarmtl.notes import NoteKind
from sarmtl.settings import Settings, merge_settings


def migrate_results(stored: dict[str, Any]) -> dict[str, Any]:
    """Convert the content of a `results.json` of any format version to the current one."""
    if stored["format_version"] == 1:
        stored = stored | {"identity": {"split": stored.get("fingerprint")}}
    if "note_records" not in stored and isinstance(stored.get("notes"), list):
        records = [{"kind": NoteKind.DATA, "segments": [text]} for text in stored["notes"]]
        stored = stored | {"note_records": records}
    settings = stored.get("settings")
    if isinstance(settings, dict) and "model" in settings:
        stored = stored | {"settings": merge_settings(Settings().as_plain_data(), settings)}
    return stored


def open_report_manifest(page: Path, paths: Iterable[Path], runs: Iterable[Path]) -> Manifest:
    """Return a report's manifest, after moving any format 1 report to the directory `format-1`.

    Format 1 wrote no manifest, so edits to its files cannot be detected.

    Args:
        page: The report's main file.
        paths: The report's other files and directories.
        runs: The finished runs that it describes.
    """
    manifest = Manifest(page)
    backup_directory = page.with_name(run_files.FORMAT_1_REPORTS)
    versions = (read_json(run / run_files.RESULTS)["format_version"] for run in runs)
    if page.exists() and not manifest.path.exists() and 1 in versions:
        existing_paths = [path for path in dict.fromkeys([page, *paths]) if path.exists()]
        check_paths_available(*(backup_directory / path.name for path in existing_paths))
        backup_directory.mkdir(exist_ok=True)
        for path in existing_paths:
            path.rename(backup_directory / path.name)
    return manifest
