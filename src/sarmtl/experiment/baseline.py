"""Run a classical method instead of a network, for `sarmtl baseline` and `baseline=`."""

import logging
import time
from pathlib import Path

from sarmtl.data.split import Split
from sarmtl.experiment.recording import count_training_data, record_results
from sarmtl.loading.leakage import create_training_split
from sarmtl.loading.splits import load_chips
from sarmtl.runs.results import Results
from sarmtl.settings import Settings

log = logging.getLogger(__name__)


def load_baseline_split(settings: Settings) -> Split:
    """Load the split for a baseline, with masks if it is a segmentation method."""
    needs_masks = settings.baseline in ("otsu", "canny")
    split = load_chips(settings.data, settings.protocol, masks=needs_masks)
    return create_training_split(split, split.chips.fingerprints, settings.data, settings.seed)


def run_baseline(settings: Settings, split: Split, output_directory: Path) -> Results:
    """Tune, fit and score the baseline, and write its results to `output_directory`."""
    from sarmtl.evaluation.baselines import fit_baseline  # scikit-learn is slow to import.

    assert settings.baseline
    log.info(split.describe())
    start_time = time.perf_counter()
    method = fit_baseline(settings.baseline, split, settings.seed, shadow=settings.data.shadow)
    return record_results(
        output_directory,
        split,
        method.tasks,
        lambda crops, depressions: method.run(crops),
        split.identity,
        name=settings.baseline,
        seed=settings.seed,
        settings=settings.as_plain_data(),
        training_data=count_training_data(split),
        tuned=method.tuned,
        train_seconds=time.perf_counter() - start_time,
    )
