import os

import numpy as np
import pytest
from helpers import (
    QUICK_OVERRIDES,
    TARGET_POSITIONS,
    simulate_clutter,
    train_run,
    write_class_directories,
    write_mstar,
)
from hypothesis import settings
from PIL import Image

from sarmtl.data.scenes import TILE_SIZE
from sarmtl.io.storage import read_csv
from sarmtl.report import run_reports

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _isolate_environment(tmp_path_factory):
    """Isolate the tests from the user's data, cache and working directory."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("MSTAR_ROOT", "MSTAR_MASKS", "SARMTL_PLUGINS"):
            patch.delenv(name, raising=False)
        if "SARMTL_TEST_DATA" in os.environ:
            patch.setenv("SARMTL_TEST_DATA", os.path.abspath(os.environ["SARMTL_TEST_DATA"]))
        patch.setenv("SARMTL_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.chdir(tmp_path_factory.mktemp("cwd"))
        yield


@pytest.fixture(scope="session")
def mstar_directory(tmp_path_factory):
    """Write simulated chips and masks of the confusers protocol, laid out like a converted CD."""
    root = tmp_path_factory.mktemp("mstar")
    write_mstar(root / "chips", "confusers", 20, masks=root / "masks")
    return root


@pytest.fixture(scope="session")
def trained_run(mstar_directory, tmp_path_factory):
    """Train recognition and segmentation to above-chance accuracy; return the run directory."""
    run = tmp_path_factory.mktemp("trained")
    data_overrides = (
        f"data.root={mstar_directory / 'chips'}",
        f"data.masks={mstar_directory / 'masks'}",
    )
    train_run(
        run,
        *QUICK_OVERRIDES,
        *data_overrides,
        "data.crop=64",
        "recipe.least_crops=256",
        "trainer.max_epochs=8",
    )
    return run


@pytest.fixture(scope="session")
def scene_and_labels(trained_run):
    """Return a scene of simulated test chips pasted into clutter, and the labels of the chips."""
    rows = read_csv(trained_run / "predictions.csv")[::17]
    chips = [np.asarray(Image.open(row["path"])) for row in rows]
    pixels = simulate_clutter((500, TILE_SIZE + 250), np.median(chips[0][-20:]) / 1.18)
    for (row, column), chip in zip(TARGET_POSITIONS, chips, strict=True):
        pixels[row - 64 : row + 64, column - 64 : column + 64] = chip
    return pixels, [row["label"] for row in rows]


@pytest.fixture(scope="session")
def special_names_directory(tmp_path_factory):
    """Train a run whose class and file names contain markup and spreadsheet formulas."""
    root = tmp_path_factory.mktemp("awkward")
    write_class_directories(root / "chips", ["<b>", "=1+1", "a_b&c", "$x_$"], 5, name="=<i>{}.png")
    train_run(
        root / "run",
        *QUICK_OVERRIDES,
        f"data.root={root / 'chips'}",
        "protocol=folders",
        "name='<b>=a_b&c'",
    )
    return root


@pytest.fixture
def report_rendering():
    """Enable report rendering, which is off by default because it dominates a short run's time."""


@pytest.fixture(autouse=True)
def _disable_report_rendering(request, monkeypatch):
    if "report_rendering" not in request.fixturenames:
        monkeypatch.setattr("sarmtl.report.run_reports.write_run_report", lambda run: None)


@pytest.fixture(scope="session", autouse=True)
def _collected_rendering_errors(_isolate_environment):
    """Collect the exceptions from report rendering, which a run logs but does not raise."""
    errors = []
    write_run_report = run_reports.write_run_report

    def write_page_and_collect_errors(run):
        try:
            write_run_report(run)
        except Exception as error:
            errors.append(error)
            raise

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(run_reports, "write_run_report", write_page_and_collect_errors)
        yield errors


@pytest.fixture(autouse=True)
def rendering_errors(_collected_rendering_errors):
    """Fail the test if report rendering raised an exception.

    A test that expects such an exception must remove it from the yielded list.
    """
    yield _collected_rendering_errors
    unexpected_errors = _collected_rendering_errors[:]
    _collected_rendering_errors.clear()
    assert not unexpected_errors
