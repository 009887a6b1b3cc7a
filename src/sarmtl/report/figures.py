"""Figures of a run, and shared plotting utilities. Each figure is saved as PNG and PDF."""

import io
import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from PIL import Image

from sarmtl.report.fonts import apply_font_fallbacks
from sarmtl.report.scores import format_metric_name
from sarmtl.runs.results import Rejection, Results
from sarmtl.task_names import RECOGNITION

logging.getLogger("fontTools").setLevel(logging.WARNING)  # It logs at INFO level for every PDF.

STYLE: Any = {
    "text.parse_math": False,  # Dollar signs in user-supplied names are literal text.
    "pdf.fonttype": 42,  # Embed TrueType fonts, which journals accept.
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_RESOLUTION_DPI = 150
_MAX_TICK_LABELS = 40  # Per axis.

NamedFigures = Iterator[tuple[str, Figure]]


def create_panels(count: int, width: float = 3.6, height: float = 2.8) -> tuple[Figure, list[Axes]]:
    """Create a figure with `count` panels of `width` × `height` inches, at most four per row."""
    row_count = math.ceil(count / 4)
    column_count = math.ceil(count / row_count)
    figure = Figure((width * column_count, height * row_count), layout="constrained")
    panels = [figure.add_subplot(row_count, column_count, index + 1) for index in range(count)]
    return figure, panels


def render_figures(figures: NamedFigures, caveat: str) -> dict[str, bytes]:
    """Render figures as PNG and PDF.

    Args:
        figures: Lazy iterator of (name, figure), so that figures are created under `STYLE`.
        caveat: Warning to print above every figure, or "" for none.

    Returns:
        The content of each file, keyed by `NAME.png` or `NAME.pdf`.
    """
    with rc_context(STYLE):
        files = {}
        for name, figure in figures:
            if caveat:
                figure.suptitle(caveat.capitalize(), color="firebrick", fontsize=9)
            apply_font_fallbacks(figure)
            # While a figure has a layout engine, each `savefig` lays it out and draws it twice.
            if layout_engine := figure.get_layout_engine():
                figure.set_dpi(_RESOLUTION_DPI)
                layout_engine.execute(figure)
                figure.set_layout_engine(None)
            for extension in ("png", "pdf"):
                buffer = io.BytesIO()
                figure.savefig(buffer, format=extension, dpi=_RESOLUTION_DPI)
                files[f"{name}.{extension}"] = buffer.getvalue()
        return files


def _plot_confusion_matrix(counts: np.ndarray, classes: list[str]) -> Figure:
    """Plot `counts` (true, predicted), shaded by the square root of the row-normalised values."""
    figure_size = float(np.clip(1.8 + 0.33 * len(classes), 3, 9))
    figure, (axes,) = create_panels(1, figure_size, figure_size)
    fractions = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    axes.imshow(np.sqrt(fractions), cmap="Blues", vmin=0, vmax=1, interpolation="none")
    axes.set(xlabel="Predicted", ylabel="True")
    if len(classes) <= _MAX_TICK_LABELS:
        names = [name if len(name) < 20 else f"{name[:18]}…" for name in classes]
        axes.set_xticks(range(len(names)), names, rotation=45, ha="right", rotation_mode="anchor")
        axes.set_yticks(range(len(names)), names)
    if len(classes) <= _MAX_TICK_LABELS // 2:
        for row, column in np.argwhere(counts).tolist():
            colour = "white" if fractions[row, column] > 0.3 else "black"
            axes.text(
                column, row, counts[row, column], ha="center", va="center", color=colour, size=8
            )
    return figure


def _list_history_metrics(results: Results, tasks: list[str]) -> dict[str, tuple[str, int]]:
    """Return the axis label and the scale factor of each loss and metric to plot by epoch."""
    if len(tasks) > 1:
        metrics = {"loss": ("Weighted loss", 1)}
        for task in tasks:
            metrics[f"{task}_loss"] = (format_metric_name(task, "loss"), 1)
    else:
        metrics = {"loss": ("Loss", 1)}
    metrics["accuracy"] = ("Accuracy (%)", 100)
    for task, metric, _, _, unit in results.metrics:
        if task != RECOGNITION and f"train_{task}_{metric}" in results.history[-1]:
            axis_label = format_metric_name(task, metric)
            if unit:
                axis_label += f" ({unit})"
            scale = 100 if unit == "%" else 1
            metrics[f"{task}_{metric}"] = (axis_label, scale)
    return metrics


def _plot_training_curves(results: Results) -> Figure:
    """Plot each task's loss and metrics by epoch, and the task weights if they changed."""
    history = results.history
    last_epoch = history[-1]
    tasks = [key.removeprefix("weight_") for key in last_epoch if key.startswith("weight_")]

    # Each panel is (axis label, scale factor, legend label by history key).
    panel_specs = [
        (axis_label, scale, {f"train_{name}": "Training crops", f"val_{name}": "Validation"})
        for name, (axis_label, scale) in _list_history_metrics(results, tasks).items()
    ]
    weight_labels = {f"weight_{task}": task for task in tasks}
    weights_changed = any(
        key in epoch and epoch[key] != last_epoch[key] for epoch in history for key in weight_labels
    )
    if weights_changed:
        panel_specs.append(("Weight", 1, weight_labels))

    figure, panels = create_panels(len(panel_specs), 3.2, 2.4)
    for axes, (axis_label, scale, line_labels) in zip(panels, panel_specs, strict=True):
        for key, line_label in line_labels.items():
            epochs = [epoch for epoch in history if key in epoch]
            if epochs:
                epoch_numbers = [epoch["epoch"] for epoch in epochs]
                values = [epoch[key] * scale for epoch in epochs]
                axes.plot(epoch_numbers, values, ".-", ms=3, label=line_label)
        axes.set(xlabel="Epoch", ylabel=axis_label)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        if axes is panels[0] or line_labels is weight_labels:
            axes.legend(frameon=False)
    return figure


def plot_roc_curve(roc: Rejection) -> Figure:
    """Plot the ROC curve for accepting known classes and rejecting unknown ones."""
    figure, (axes,) = create_panels(1, 3.4, 3.2)
    axes.plot(roc.unknown_accepted, roc.known_accepted, label=f"By {roc.by}: AUC {roc.area:.3f}")
    axes.plot([0, 1], [0, 1], ":", color="grey")
    axes.set(xlabel="Unknown vehicles accepted", ylabel="Known vehicles accepted")
    axes.legend(frameon=False, loc="lower right")
    return figure


def plot_image_grid(
    tiles: Sequence[Sequence[Image.Image | None]], row_labels: list[str], column_labels: list[str]
) -> Figure:
    """Plot images in a labelled grid.

    Args:
        tiles: Square images of equal size, indexed by row and column. None leaves a cell blank.
        row_labels: Label of each row.
        column_labels: Label of each column. Its lines are truncated to 13 characters.
    """
    row_count = len(row_labels)
    column_count = len(column_labels)
    tile_size = next(tile.width for row in tiles for tile in row if tile)
    stride = tile_size + tile_size // 24 + 1
    mosaic = Image.new("RGB", (stride * column_count, stride * row_count), "white")
    for row_index, row in enumerate(tiles):
        for column_index, tile in enumerate(row):
            if tile:
                mosaic.paste(tile, (column_index * stride, row_index * stride))

    figure, (axes,) = create_panels(1, 0.9 * column_count + 0.6, 0.9 * row_count + 0.8)
    axes.imshow(mosaic, interpolation="none")
    short_labels = ["\n".join(line[:13] for line in label.splitlines()) for label in column_labels]
    column_centres = np.arange(column_count) * stride + tile_size / 2
    row_centres = np.arange(row_count) * stride + tile_size / 2
    axes.set_xticks(column_centres, short_labels, size=7)
    axes.set_yticks(row_centres, row_labels, size=7, rotation=90, va="center")
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    return figure


def create_run_figures(results: Results) -> NamedFigures:
    """Yield the confusion matrix, training curves and ROC curve, if `results` has their data."""
    if results.confusion:
        yield "confusion", _plot_confusion_matrix(np.array(results.confusion), results.classes)
    if results.history:
        yield "training", _plot_training_curves(results)
    if results.rejection:
        yield "rejection", plot_roc_curve(results.rejection)


def create_galleries(chips: list[dict[str, Any]]) -> NamedFigures:
    """Yield one image grid of sample test chips and one of misclassified chips.

    Args:
        chips: Decoded entries of a run's gallery file. Each chip is a column, and each of its
            `views` (chip, true mask, predicted mask) is a row.
    """
    for name, is_mistake in (("gallery", False), ("mistakes", True)):
        selected_chips = [chip for chip in chips if chip["mistake"] == is_mistake]
        if not selected_chips:
            continue
        view_names = list(max((chip["views"] for chip in selected_chips), key=len))
        tiles = [[chip["views"].get(view) for chip in selected_chips] for view in view_names]
        captions = [
            "\n→ ".join(filter(None, (chip["label"], chip["predicted"]))) for chip in selected_chips
        ]
        yield name, plot_image_grid(tiles, view_names, captions)
