"""Generate `format-2`. Run it in an empty directory, with commit bb45cbd installed.

Every chip and clutter scene is simulated, and the networks are narrow to keep the files small.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import sarmtl
from sarmtl.config import compose_settings
from sarmtl.datasets.mstar.simulated import render, simulated_chips
from sarmtl.datasets.protocols import load_protocol
from sarmtl.settings import CONF

SMALL = (
    "protocol=three_class data.root=simulated data.simulated_chips=16 data.crop=64 "
    "recipe.least_crops=192 recipe.batch_size=16 trainer.max_epochs=8 trainer.precision=32 "
    "trainer.accelerator=cpu trainer.enable_progress_bar=false"
)
NARROW = f"{SMALL} model.widths=[8,16,16] model.head_width=16"
SELF_TRAINING = f"experiment=few_unlabelled {SMALL} model.width=4 data.per_class=4"
EPOCHS_BEFORE_KILL = 4


def build_train_command(arguments):
    return [sys.executable, "-m", "sarmtl.train", *arguments.split()]


def run_cli(arguments):
    code = "from sarmtl.cli import main; main()"
    subprocess.run([sys.executable, "-c", code, *arguments.split()], check=True)


def count_saved_epochs(checkpoint):
    return len(torch.load(checkpoint)["history"]) if checkpoint.exists() else 0


def simulate_clutter(seed):
    """Return Rayleigh speckle with a few brighter patches that are not targets."""
    generator = np.random.default_rng(seed)
    scene = generator.rayleigh(12, (192, 192))
    for row, column in generator.integers(0, 160, (3, 2)):
        scene[row : row + 24, column : column + 24] *= 2
    return scene.clip(0, 255).astype(np.uint8)


Path("clutter-scenes").mkdir()
Image.fromarray(simulate_clutter(0)).save("clutter-scenes/0.png")

os.environ["SARMTL_PLUGINS"] = str(CONF.parent / "examples" / "tracked_task.py")
for arguments in (
    f"{NARROW} data.val_fraction=0.25 hydra.run.dir=finished",
    f"{SELF_TRAINING} hydra.run.dir=self-trained",
    f"experiment=best {SMALL} model.width=4 data.clutter=clutter-scenes hydra.run.dir=clutter",
    f"experiment=pose {SMALL} model.width=4 +loss.tracked=0.5 hydra.run.dir=plugin",
    f"-m experiment=fast {SMALL} model.width=4 seed=0,1 hydra.sweep.dir=sweep",
):
    subprocess.run(build_train_command(arguments), check=True)
run_cli("audit finished")
run_cli("evaluate finished --protocol confusers --out evaluated")

# It has the settings of `self-trained`, so resuming must reproduce that run.
with subprocess.Popen(build_train_command(f"{SELF_TRAINING} hydra.run.dir=killed")) as process:
    while count_saved_epochs(Path("killed/last.ckpt")) < EPOCHS_BEFORE_KILL:
        time.sleep(0.02)
    process.kill()

chips = simulated_chips((group for _, group in load_protocol("three_class").groups(["test"])), 2)
images = np.stack([render(chip)[0] for chip in chips])
expected = {"pictures": images}
for run in ("finished", "self-trained", "clutter", "plugin", "sweep/0"):
    predictions = sarmtl.load(run).predict(images, adjust=False, exact=True)
    expected[f"{run} probabilities"] = [list(one.probabilities.values()) for one in predictions]
    expected[f"{run} statuses"] = [one.status for one in predictions]
    if predictions[0].mask is not None:
        expected[f"{run} masks"] = [one.mask for one in predictions]
    for task in predictions[0].values:
        expected[f"{run} {task}"] = [one.values[task] for one in predictions]
np.savez_compressed("expected.npz", **expected)

# Figures and event files are large or contain the host name.
for pattern in ("**/tensorboard", "**/figures", "**/table_figures"):
    for directory in list(Path().glob(pattern)):
        shutil.rmtree(directory)
for pattern in ("**/.lock", "**/report.html", "**/.report.*", "sweep/multirun.yaml"):
    for path in list(Path().glob(pattern)):
        path.unlink()

# The settings that each choice on the command line stood for.
choices = {}
for group in ("experiment", "model", "recipe"):
    for path in sorted((CONF / group).glob("*.yaml")):
        choice = f"{group}={path.stem}"
        required = ["data.per_class=2"] if path.stem == "few_unlabelled" else []
        settings = compose_settings(choice, *required, "data.root=simulated", "name=any")
        choices[" ".join([choice, *required])] = settings.as_plain_data()
Path("choices.json").write_text(json.dumps(choices) + "\n")
