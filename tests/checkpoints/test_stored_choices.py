"""Each released config choice composes its released settings, with upgrade overrides if needed.

Otherwise a resumed sweep would reject the jobs that it had already started.
"""

import json
from pathlib import Path

import pytest

from sarmtl.config import compose_settings
from sarmtl.settings import validate_settings

STORED = Path(__file__).parents[1] / "stored"

FAST_UPGRADE_OVERRIDES = "experiment=fast augment.clutter=0 augment.shade=0"
# For each format, the overrides that restore the settings of a choice that has since changed.
UPGRADE_OVERRIDES = {
    1: {
        "experiment=fast": FAST_UPGRADE_OVERRIDES,
        "model=lenet": "model=lenet ~model.widths ~model.dense",
        "model=resnet50": "model=resnet50 recipe.lr=2e-3",
        "table=networks": "table=networks data.val_fraction=0 trainer.max_epochs=12",
        "experiment=best": (
            "experiment=eoc_d_mtl protocol=soc name=best model=compact recipe.turn=8 "
            "recipe.least_crops=1536 augment.rotate=10 augment.occlude=26 trainer.max_epochs=32"
        ),
    },
    2: {
        "experiment=fast": FAST_UPGRADE_OVERRIDES,
        "experiment=custom": "experiment=custom data.calibration_fraction=0",
        "experiment=sample": (
            "experiment=sample "
            "data.crop=64 recipe.exponent=0.5 recipe.label_smoothing=0.1 recipe.lr=5e-3 "
            "recipe.crops_per_class=null trainer.max_epochs=20 augment.shift=4 augment.rotate=5 "
            "augment.flip=true augment.clutter=2.5 augment.shade=0.6 augment.saturate=8 "
            "augment.gamma=0.3 augment.scatterers=0 augment.clip=0 augment.noise=0"
        ),
    },
}


@pytest.mark.parametrize("version", UPGRADE_OVERRIDES)
def test_config_choices_compose_released_settings(version):
    choices = json.loads((STORED / f"format-{version}" / "choices.json").read_text())
    for choice, settings in choices.items():
        overrides = UPGRADE_OVERRIDES[version].get(choice, choice).split()
        composed = compose_settings(*overrides, "data.root=simulated")
        assert composed == validate_settings(settings | {"name": composed.name}), choice
