"""Draw the README's figure of SAMPLE's embeddings before and after adaptation."""

import argparse
from pathlib import Path

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from sklearn.manifold import TSNE

import sarmtl
from sarmtl.data.split import Split
from sarmtl.report.figures import STYLE, create_panels


def plot_embeddings(axes: Axes, run: Path, split: Split, title: str) -> None:
    """Plot a t-SNE projection of the synthetic training chips and the measured test chips."""
    rows = np.concatenate([split.train, split.test])
    features, logits = sarmtl.load(run).extract_features_and_logits(split.crops(rows), None)
    tsne = TSNE(metric="cosine", random_state=0)
    points = tsne.fit_transform((features - features.mean(0)).numpy())
    is_measured = np.isin(rows, split.test)
    labels = split.labels[rows]
    colours = colormaps["tab10"](labels)
    axes.scatter(*points[~is_measured].T, s=90, c=colours[~is_measured], alpha=0.08, linewidths=0)
    axes.scatter(
        *points[is_measured].T, s=9, c=colours[is_measured], edgecolors="k", linewidths=0.4
    )
    accuracy = (logits.argmax(1).numpy() == labels)[is_measured].mean()
    axes.set(title=f"{title}: {accuracy:.1%} correct", xticks=[], yticks=[])
    axes.spines[:].set(visible=True, color="lightgrey")


def main() -> None:
    """Save the figure of two finished runs."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="directory of SAMPLE")
    parser.add_argument("before", type=Path, help="run of experiment=sample")
    parser.add_argument("after", type=Path, help="run of experiment=sample_adapt")
    args = parser.parse_args()
    split = sarmtl.datamodule(experiment="sample", data={"root": str(args.root)}).split
    with rc_context(STYLE):
        figure, (left, right) = create_panels(2, 4.2, 3.8)
        plot_embeddings(left, args.before, split, "Before adaptation")
        plot_embeddings(right, args.after, split, "After adaptation")
        left.scatter([], [], s=90, c="grey", alpha=0.3, linewidths=0, label="synthetic, training")
        left.scatter([], [], s=9, c="grey", edgecolors="k", linewidths=0.4, label="measured, test")
        for index, name in enumerate(split.classes):
            left.scatter([], [], color=colormaps["tab10"](index), marker="s", label=name.upper())
        figure.legend(loc="outside right center", frameon=False)
        figure.savefig(Path(__file__).with_name("images") / "sample_embeddings.png", dpi=110)


if __name__ == "__main__":
    main()
