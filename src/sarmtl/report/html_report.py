"""Self-contained HTML reports."""

import base64
import io
import re
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from sarmtl.errors import UserError
from sarmtl.io import run_files
from sarmtl.io.images import encode_png
from sarmtl.io.manifest import Manifest
from sarmtl.io.masks import UNLABELLED
from sarmtl.io.storage import encode_text, read_bytes
from sarmtl.report import scores
from sarmtl.report.overlays import draw_overlay
from sarmtl.runs.migration import open_report_manifest
from sarmtl.runs.results import read_audit, read_results
from sarmtl.settings import flatten_settings

_RUN_FIGURE_NAMES = ("confusion", "training", "rejection", "gallery", "mistakes")
_AUDIT_FIGURE_NAMES = ("robustness", "calibration", "coverage", "unknowns", "features", "saliency")
_MASK_VIEW_NAMES = {"true_masks": "true mask", "predicted_masks": "predicted mask"}


def _encode_data_uri(image: Image.Image | bytes) -> str:
    """Return a data URI for a PIL image or for the bytes of a PNG file."""
    png = image if isinstance(image, bytes) else encode_png(image)
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"


def render_template(template: str, **context: Any) -> str:
    """Render the Jinja file `template` from `report/templates`, with HTML escaping enabled."""
    environment = Environment(
        loader=PackageLoader("sarmtl.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
    )
    environment.filters.update(
        data_uri=_encode_data_uri, percent="{:.2%}".format, thousands="{:,}".format
    )
    return environment.get_template(template).render(context)


def _decode_gallery(npz_data: bytes, classes: list[str]) -> list[dict[str, Any]]:
    """Return the images and the caption fields of each chip in a run's gallery file."""
    with np.load(io.BytesIO(npz_data), allow_pickle=False) as archive:
        arrays = dict(archive)
    has_predictions = "predicted" in arrays
    chips = []
    for index, image in enumerate(arrays["images"]):
        views = {"chip": draw_overlay(image)}
        for key, view_name in _MASK_VIEW_NAMES.items():
            if key in arrays and (arrays[key][index] != UNLABELLED).any():
                views[view_name] = draw_overlay(image, arrays[key][index])
        chips.append(
            {
                "views": views,
                "path": arrays["paths"][index],
                "label": classes[arrays["labels"][index]],
                "predicted": classes[arrays["predicted"][index]] if has_predictions else None,
                "confidence": arrays["confidence"][index] if has_predictions else None,
                "mistake": arrays["mistake"][index],
            }
        )
    return chips


def list_audit_paths(run_directory: Path) -> list[Path]:
    """Return the paths of a run's audit files, in order of creation."""
    candidates = run_directory.glob("audit*.json")
    paths = [path for path in candidates if re.fullmatch(r"audit(-\d+)?", path.stem)]
    # Sorting by length first orders the numeric suffixes by value.
    return sorted(paths, key=lambda path: (len(path.name), path.name))


def _get_figures_directory(run_directory: Path, output_path: Path) -> Path:
    """Return the directory for the figures of the report that is saved at `output_path`."""
    if output_path.resolve() == (run_directory / run_files.REPORT).resolve():
        return output_path.with_name(run_files.FIGURES)
    return output_path.with_name(f"{output_path.stem}_figures")


def render_run_report(run_directory: Path, output_path: Path) -> dict[Path, bytes]:
    """Render the HTML report and the figures of a run, without writing them.

    Args:
        run_directory: Directory of a finished run.
        output_path: Destination of the HTML file. The figures' directory is its sibling.

    Returns:
        The content of each file, keyed by destination path.

    Raises:
        UserError: If the run's results, gallery or audit files cannot be read.
    """
    from sarmtl.report import (
        audit_figures,
        figures,  # matplotlib is slow to import.
    )

    results = read_results(run_directory / run_files.RESULTS)
    gallery_path = run_directory / run_files.GALLERY
    gallery_data = read_bytes(gallery_path)
    try:
        gallery = _decode_gallery(gallery_data, results.classes)
    except Exception as error:  # NumPy and zipfile raise many exception types on corrupt files.
        raise UserError(f"{gallery_path} is damaged: {error!r}") from error

    figure_files = figures.render_figures(
        chain(figures.create_run_figures(results), figures.create_galleries(gallery)),
        results.caveat,
    )
    audits = {
        path.stem.removeprefix("audit"): read_audit(path)
        for path in list_audit_paths(run_directory)
    }
    for suffix, audit in audits.items():
        figure_files |= figures.render_figures(
            audit_figures.create_audit_figures(audit, suffix), audit.caveat
        )

    html = render_template(
        "run.html",
        title=results.title,
        results=results,
        caveat=results.caveat,
        notes=[str(note) for note in scores.collect_notes(results)],
        scores=scores.list_score_rows(results),
        figures=figure_files,
        gallery=gallery,
        settings=flatten_settings(results.settings),
        audits=[(suffix, audit, scores.list_audit_rows(audit)) for suffix, audit in audits.items()],
    )
    figures_directory = _get_figures_directory(run_directory, output_path)
    files = {output_path: encode_text(html)}
    for name, content in figure_files.items():
        files[figures_directory / name] = content
    return files


def open_run_report_manifest(run_directory: Path) -> Manifest:
    """Return the manifest of the report in a run's directory."""
    return open_report_manifest(
        run_directory / run_files.REPORT, [run_directory / run_files.FIGURES], [run_directory]
    )


def check_report_writable(run_directory: Path, audit_path: Path) -> None:
    """Check, before an audit starts, that the run's report can be regenerated afterwards.

    Args:
        run_directory: Directory of the run to audit.
        audit_path: Path of the new audit file, which determines the suffix of its figures.

    Raises:
        UserError: If the report or one of its figures cannot be overwritten.
    """
    suffix = audit_path.stem.removeprefix("audit")
    stems = [*_RUN_FIGURE_NAMES, *(name + suffix for name in _AUDIT_FIGURE_NAMES)]
    open_run_report_manifest(run_directory).check_writable(
        run_directory / run_files.FIGURES / f"{stem}.{extension}"
        for stem in stems
        for extension in ("png", "pdf")
    )


def write_run_report(run_directory: Path) -> None:
    """Write a run's HTML report and figures into its directory."""
    manifest = open_run_report_manifest(run_directory)
    manifest.write_files(render_run_report(run_directory, run_directory / run_files.REPORT))
