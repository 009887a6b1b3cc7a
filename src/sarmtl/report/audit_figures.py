"""Figures of an audit."""

import base64
import io

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from PIL import Image

from sarmtl.report.figures import NamedFigures, create_panels, plot_image_grid, plot_roc_curve
from sarmtl.runs.results import Audit, Coverage, Saliency, TsneProjection

_MAX_LEGEND_CLASSES = 20
_CLASS_MARKERS = "o^sD"


def _plot_robustness(audit: Audit) -> Figure:
    """Plot accuracy against corruption level, with a panel per corruption."""
    figure, panels = create_panels(len(audit.curves), 2.5, 2.5)
    for axes, curve in zip(panels, audit.curves.values(), strict=True):
        axes.plot([0, *curve.levels], np.array([audit.accuracy, *curve.accuracy]) * 100, "o-")
        axes.set(xlabel=curve.unit, ylim=(0, 103))
    panels[0].set_ylabel("Accuracy (%)")
    return figure


def _plot_calibration(audit: Audit) -> Figure:
    """Plot the reliability diagram, before and after temperature scaling."""
    figure, (axes,) = create_panels(1, 3.4, 3.2)
    bins = audit.calibration
    axes.plot([0, 1], [0, 1], ":", color="grey")
    axes.plot(bins.confidence, bins.accuracy, "o-", label=f"Calibrated: ECE {bins.error:.1%}")
    for x, y, count in zip(bins.confidence, bins.accuracy, bins.count, strict=True):
        axes.annotate(str(count), (x, y), (0, 5), textcoords="offset points", ha="center", size=6)
    if uncalibrated := audit.uncalibrated:
        label = f"Uncalibrated: ECE {uncalibrated.error:.1%}"
        axes.plot(uncalibrated.confidence, uncalibrated.accuracy, ".--", label=label, zorder=1)
        axes.legend(frameon=False, loc="lower right", fontsize=8)
    axes.set(xlabel="Confidence (labels: chips per bin)", ylabel="Accuracy", ylim=(-0.03, 1.1))
    return figure


def _plot_coverage(coverage: Coverage) -> Figure:
    """Plot selective accuracy against coverage, with a curve per ranking score."""
    figure, (axes,) = create_panels(1, 3.4, 3.2)
    for name, accuracy in coverage.accuracy.items():
        coverage_percent, accuracy_percent = np.multiply([coverage.answered, accuracy], 100)
        axes.plot(coverage_percent, accuracy_percent, ".-", label=f"Ranked by {name}")
    axes.set(xlabel="Coverage (% of chips)", ylabel="Selective accuracy (%)")
    axes.legend(frameon=False, loc="lower left", fontsize=8)
    return figure


def _plot_tsne_projection(feature_map: TsneProjection) -> Figure:
    """Plot the t-SNE embedding, coloured by class."""
    figure, (axes,) = create_panels(1, 5, 3.8)
    points = np.array(feature_map.points)
    labels = np.array(feature_map.labels)
    class_labels = sorted(set(feature_map.labels) - {-1})  # Unknown chips have the label -1.
    for index, label in enumerate(class_labels):
        x, y = points[labels == label].T
        # The leading space stops matplotlib from omitting a label that starts with an underscore.
        legend_label = f" {feature_map.classes[label][:20]}"
        # The colour cycle repeats after ten classes, so the marker changes then.
        marker = _CLASS_MARKERS[index // 10 % len(_CLASS_MARKERS)]
        axes.scatter(x, y, 7, f"C{index}", marker=marker, lw=0, label=legend_label)
    is_unknown = labels < 0
    if is_unknown.any():
        x, y = points[is_unknown].T
        axes.scatter(x, y, 8, "black", marker="x", lw=0.5, label=" unknown")
    if len(class_labels) <= _MAX_LEGEND_CLASSES:
        figure.legend(loc="outside right center", frameon=False, fontsize=7, markerscale=2)
    axes.set(xticks=[], yticks=[], xlabel=f"t-SNE of the features of {len(points):,} chips")
    return figure


def _plot_saliency(saliency: Saliency) -> Figure:
    """Plot sample chips above their saliency maps."""

    def decode_tiles(base64_png: str, colour_map: str) -> list[Image.Image | None]:
        strip = np.asarray(Image.open(io.BytesIO(base64.b64decode(base64_png)), formats=["PNG"]))
        arrays = np.split(colormaps[colour_map](strip, bytes=True), len(saliency.labels), 1)
        return [Image.fromarray(array) for array in arrays]

    tiles = [decode_tiles(saliency.chips, "gray"), decode_tiles(saliency.maps, "inferno")]
    figure = plot_image_grid(tiles, ["chip", "saliency"], saliency.labels)
    fractions = ", ".join(
        f"{fraction:.0%} on {region}" for region, fraction in saliency.share.items()
    )
    mask_source = "true" if saliency.masks == "files" else saliency.masks
    title = f"Mean of {saliency.count} chips, {mask_source} masks: {fractions}"
    figure.axes[0].set_title(title, size=8)
    return figure


def create_audit_figures(audit: Audit, suffix: str) -> NamedFigures:
    """Yield each figure for which `audit` has data, with `suffix` appended to its name."""
    yield f"robustness{suffix}", _plot_robustness(audit)
    yield f"calibration{suffix}", _plot_calibration(audit)
    if audit.coverage:
        yield f"coverage{suffix}", _plot_coverage(audit.coverage)
    if audit.rejection:
        yield f"unknowns{suffix}", plot_roc_curve(audit.rejection)
    if audit.feature_map:
        yield f"features{suffix}", _plot_tsne_projection(audit.feature_map)
    if audit.saliency:
        yield f"saliency{suffix}", _plot_saliency(audit.saliency)
