"""How `format-1` was made. Run it in an empty folder, with commit ab8ecb8 installed.

Every chip is simulated, and the networks are narrow so that the files stay small.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import hydra
import numpy as np
import torch
from probes import PICTURES, named_weights
from sarmtl.data.simulator import render, simulated_chips

import sarmtl.train
from sarmtl.data.protocol import load_protocol
from sarmtl.models import BACKBONES
from sarmtl.models.network import Network, Spec

SMALL = (
    "protocol=three_class data.root=simulated data.simulated_chips=16 data.crop=48 "
    "recipe.least_crops=192 recipe.batch_size=16 trainer.max_epochs=8 trainer.precision=32 "
    "trainer.accelerator=cpu trainer.enable_progress_bar=false"
)
NARROW = f"{SMALL} model.widths=[8,16,16] model.head_width=16"
SWEEP = f"-m experiment=fast {SMALL} model.width=4 seed=0,1 hydra.sweep.dir=sweep"
EXAMPLES = sarmtl.train.CONF.parent / "examples"


def train(arguments):
    return [sys.executable, "-m", "sarmtl.train", *arguments.split()]


def command(arguments):
    code = "from sarmtl.cli import main; main()"
    subprocess.run([sys.executable, "-c", code, *arguments.split()], check=True)


def layout_and_answers(network):
    """Return the shape of each weight, and the network's outputs with `named_weights`."""
    shapes = {name: list(tensor.shape) for name, tensor in network.state_dict().items()}
    network.load_state_dict(named_weights(shapes))
    with torch.no_grad():
        classes, masks = network.eval()(torch.from_numpy(PICTURES)[:, None])
    return {
        "shapes": shapes,
        "probabilities": classes.softmax(1).tolist(),
        "mask_areas": np.bincount(masks.argmax(1).flatten(), minlength=3).tolist(),
    }


os.environ["SARMTL_PLUGINS"] = str(EXAMPLES / "tiny.py")
for arguments in (
    f"{NARROW} data.val_fraction=0.25 hydra.run.dir=finished",
    f"experiment=best {SMALL} model.width=4 hydra.run.dir=best",
    f"--config-dir {EXAMPLES}/conf experiment=mine {SMALL} model.width=8 hydra.run.dir=plugin",
    f"baseline=svm {SMALL} hydra.run.dir=baseline",
    SWEEP,
):
    subprocess.run(train(arguments), check=True)
command("audit finished")
command("evaluate finished --protocol confusers --out evaluated")

# The settings of `finished`, so that resuming must end where that run did.
with subprocess.Popen(train(f"{NARROW} data.val_fraction=0.25 hydra.run.dir=killed")) as process:
    while (
        not Path("killed/last.ckpt").exists() or len(torch.load("killed/last.ckpt")["history"]) < 6
    ):
        time.sleep(0.02)
    process.kill()

chips = simulated_chips((group for _, group in load_protocol("three_class").groups(["test"])), 2)
pictures = np.stack([render(chip)[0] for chip in chips])
expected = {"pictures": pictures}
for run in ("finished", "best", "plugin", "sweep/0"):
    found = sarmtl.load(run).predict(pictures)
    expected[f"{run} probabilities"] = [list(one.probabilities.values()) for one in found]
    if found[0].mask is not None:
        expected[f"{run} masks"] = [one.mask for one in found]
np.savez_compressed("expected.npz", **expected)

backbones = {
    name: layout_and_answers(Network(Spec({"name": name}, list("abc"), 64, 3)))
    for name in BACKBONES
    if name != "tiny"
}
Path("backbones.json").write_text(json.dumps(backbones) + "\n")

# Pictures and logs are bulky or name the computer. One run keeps its pictures.
for pattern in ("**/tensorboard", "*/[01]/figures", "[!fs]*/figures"):
    for folder in list(Path().glob(pattern)):
        shutil.rmtree(folder)
for pattern in ("**/.lock", "*/[01]/report.html", "[!fs]*/report.html", "sweep/multirun.yaml"):
    for path in list(Path().glob(pattern)):
        path.unlink()

# The settings that each choice on the command line stood for.
choices = {}
for group in ("experiment", "model", "recipe", "table"):
    for path in sorted((sarmtl.train.CONF / group).glob("*.yaml")):
        with hydra.initialize_config_dir(str(sarmtl.train.CONF), version_base="1.3"):
            given = [f"{group}={path.stem}", "data.root=simulated", "name=any"]
            settings = sarmtl.train.settings_from(hydra.compose("config", given))
        choices[given[0]] = settings.model_dump(mode="json")
Path("choices.json").write_text(json.dumps(choices) + "\n")
