"""Write two non-ideal pools for `data.unlabelled` from the training chips of MSTAR's `soc`.

`uneven` is randomly subsampled to a class imbalance of 10 to 1. In `mixed`, one fifth of the images
are out of distribution: half real clutter, and half other serials at 17°.
"""

import argparse
import shutil
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from harness import create_builder, read_clutter_patches
from PIL import Image

from sarmtl.data.chip import Chip
from sarmtl.data.sampling import subsample_evenly


def copy_chips(chips: Iterable[Chip], directory: Path) -> None:
    """Create `directory`, and copy the file of each chip into it."""
    directory.mkdir(parents=True)
    for chip in chips:
        shutil.copy(chip.path, directory)


def main() -> None:
    """Write the pools `uneven` and `mixed`."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="directory with the extracted MSTAR CDs")
    parser.add_argument("clutter", type=Path, help="directory of scenes without targets")
    parser.add_argument("out", type=Path, help="new output directory")
    args = parser.parse_args()
    split = create_builder("few", f"data.root='{args.root}'").split
    generator = np.random.default_rng(0)
    class_fractions = generator.permutation(np.geomspace(1, 0.1, len(split.classes)))
    is_sampled = generator.random(len(split.train)) < class_fractions[split.labels[split.train]]
    copy_chips(split.records(split.train[is_sampled]), args.out / "uneven")

    assert split.dataset
    training_chips = split.records(split.train)
    count_per_outlier_type = len(split.train) // 8  # Two eighths are a fifth of the pool.
    training_serials = {chip.metadata["serial"] for chip in training_chips}
    variant_chips = [
        chip
        for chip in split.dataset.chips()
        if chip.label in split.classes
        and chip.metadata["depression"] == 17
        and chip.metadata["serial"] not in training_serials
    ]
    variants = generator.choice(np.array(variant_chips), count_per_outlier_type, replace=False)
    copy_chips([*training_chips, *variants], args.out / "mixed")
    patches = np.array(read_clutter_patches(args.clutter))
    for index, patch in enumerate(subsample_evenly(patches, count_per_outlier_type)):
        Image.fromarray(patch).save(args.out / "mixed" / f"ground{index}.png")


if __name__ == "__main__":
    main()
