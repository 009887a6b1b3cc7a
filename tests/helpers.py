"""Shared test helpers that run commands and write simulated data in the supported formats."""

import hashlib
import io
import json
import logging
import subprocess
import sys
import zlib
from contextlib import redirect_stdout, suppress
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from hydra import compose, initialize_config_dir
from hydra.core.hydra_config import HydraConfig
from omegaconf import open_dict
from PIL import Image

from sarmtl import train as train_module
from sarmtl.cli import main
from sarmtl.commands import training_job
from sarmtl.config import convert_to_settings
from sarmtl.data.scenes import TILE_SIZE
from sarmtl.datasets.mstar import catalogue
from sarmtl.datasets.mstar.protocol import ChipGroup
from sarmtl.datasets.mstar.simulated import create_simulated_chips, render_chip
from sarmtl.datasets.protocols import load_protocol
from sarmtl.loading.leakage import create_training_split
from sarmtl.loading.splits import load_chips
from sarmtl.loading.unlabelled import open_unlabelled_datasets
from sarmtl.models.network import NetworkSpec
from sarmtl.settings import Data, PixelSettings
from sarmtl.tasks import build_network

REPOSITORY = Path(__file__).parents[1]
QUICK_OVERRIDES = (
    "protocol=three_class",
    "data.simulated_chips=6",
    "data.crop=32",
    "recipe.least_crops=0",
    "recipe.batch_size=16",
    "trainer.max_epochs=2",
    "trainer.enable_progress_bar=false",
    "trainer.accelerator=cpu",
)
CD_PATH_PATTERN = "{depression}_DEG/{label}/SN_{serial}/HB{frame:05}.{extension:03}.png"


def compose_config(*overrides):
    with initialize_config_dir(str(train_module.CONFIG_DIRECTORY), version_base="1.3"):
        config = compose("config", list(overrides), return_hydra_config=True)
    HydraConfig.instance().set_config(config)
    with open_dict(config):
        del config["hydra"]
    return config


def train_run(run, *overrides):
    config = compose_config(*overrides)
    if config.resume:
        return training_job.resume_run(Path(config.resume))
    return training_job.train_run(convert_to_settings(config, HydraConfig.get()), run)


def run_train_command(*arguments):
    """Run `python -m sarmtl.train` in this process and return its standard output.

    Running in this process avoids the cost of importing torch again.
    """
    logger = logging.getLogger("sarmtl")
    original_handlers = logger.handlers[:]
    original_propagate = logger.propagate
    try:
        with (
            mock.patch.object(sys, "argv", ["train", *map(str, arguments)]),
            redirect_stdout(io.StringIO()) as stdout,
        ):
            train_module.main()
    finally:
        logger.handlers[:] = original_handlers
        logger.propagate = original_propagate
    return stdout.getvalue()


def read_all_files(directory):
    """Return the bytes of every file under `directory` by path, excluding lock files."""
    files = (path for path in directory.rglob("*") if path.is_file() and path.suffix != ".lock")
    return {path: path.read_bytes() for path in files if path.name != ".lock"}


def run_cli(*arguments):
    logger = logging.getLogger("sarmtl")
    with mock.patch.object(logger, "handlers", []):
        main(list(map(str, arguments)))


def read_results_json(directory):
    return json.loads((directory / "results.json").read_text())


def run_python(*arguments, **options):
    return subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, **options
    )


def load_split(root, protocol="three_class", masks=None, crop_size=64, seed=0, **data):
    settings = Data(root=str(root), masks=masks and str(masks), crop=crop_size, **data)
    split = load_chips(settings, protocol, masks=masks is not None)
    return create_training_split(split, split.chips.fingerprints, settings, seed)


def read_pixels(path, **pixel_settings):
    """Decode a file as the commands do, to shape (H, W), or (C, H, W) for several channels."""
    (dataset,) = open_unlabelled_datasets(Data(root=str(path)), None)
    chip = next(iter(dataset.chips()))
    image = dataset.read_image(chip, PixelSettings(**pixel_settings)).pixels
    return image[0] if len(image) == 1 else image


def build_test_network(name, crop=64, mask_label_count=0, classes="0123456789", spec=(), **options):
    torch.manual_seed(0)
    tasks = {"recognition": {"classes": list(classes)}}
    if mask_label_count:
        tasks["segmentation"] = {"labels": mask_label_count}
    return build_network(
        NetworkSpec(model={"name": name, **options}, tasks=tasks, crop=crop, **dict(spec))
    )


def have_same_weights(first_run, second_run):
    first_weights = torch.load(first_run / "model.ckpt")["state_dict"]
    second_weights = torch.load(second_run / "model.ckpt")["state_dict"]
    if first_weights.keys() != second_weights.keys():
        return False
    return all(torch.equal(first_weights[name], second_weights[name]) for name in first_weights)


def run_scan(*arguments):
    """Run `sarmtl scan --json` and return its parsed output, ignoring the exit status."""
    with redirect_stdout(io.StringIO()) as stdout, suppress(SystemExit):
        run_cli("scan", *arguments, "--json")
    return json.loads(stdout.getvalue())


def count_train_test(split):
    return len(split.train), len(split.test)


def save_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, bytes):
        path.write_bytes(content)
    elif path.suffix == ".npy":
        np.save(path, content)
    elif path.suffix == ".csv":
        np.savetxt(path, content, "%d", ",")
    elif isinstance(content, Image.Image):
        content.save(path)
    else:
        Image.fromarray(content).save(path)
    return path


def render_sample_chip(index=0):
    """Return the image and the mask of a simulated T72 chip."""
    return render_chip(create_simulated_chips([ChipGroup("T72", "132", 17, 1)], 50)[index])


def encode_phoenix(image, native_header=b"", phase=None, **fields):
    """Return the bytes of a Phoenix file with the native header `native_header`.

    `fields` add to or override the default header fields.
    """
    if phase is None:
        phase = np.ones_like(image)
    body = np.concatenate([image, phase]).astype(">f4").tobytes()
    header = {
        "PhoenixHeaderLength": "#####",
        "native_header_length": len(native_header),
        "Chip_MD5_CheckSum": hashlib.md5(body).hexdigest(),
        "NumberOfRows": image.shape[0],
        "NumberOfColumns": image.shape[1],
        "TargetType": "t72_tank",
        "TargetSerNum": "132",
        "DesiredDepression": 17,
        "Empty": "",
    } | fields
    lines = "".join(f"{key}= {value}\n" for key, value in header.items())
    text = f"\n[PhoenixHeaderVer01.04]\n{lines}[EndofPhoenixHeader]\n"
    return text.replace("#####", f"{len(text):05}").encode() + native_header + body


def write_mstar(root, protocol="three_class", count=2, pattern=CD_PATH_PATTERN, masks=None):
    """Write `count` simulated chips for each group of `protocol`, and return `root`.

    If `pattern` ends in the numeric extension, the files are in Phoenix format. If `masks` is
    set, the masks are written to that directory as CSV files.
    """
    for split_name, group in load_protocol(protocol).list_groups():
        vehicle = catalogue.VEHICLES_BY_SERIAL[group.label, group.serial]
        first_frame = next(
            flight_pass.first_frame
            for flight_pass in catalogue.PASSES
            if flight_pass[2:] == (vehicle.collection, group.depression, 1)
        )
        split_directory = "train" if split_name == "train" else "test"
        for frame, chip in enumerate(create_simulated_chips([group], count), first_frame):
            image, mask = render_chip(chip)
            name = pattern.format(
                **group._asdict(), frame=frame, extension=vehicle.extension, side=split_directory
            )
            if name[-3:].isdigit():
                image = encode_phoenix(
                    image / 64,
                    TargetType=f"{group.label.lower()}_tank",
                    TargetSerNum=group.serial,
                    DesiredDepression=group.depression,
                    TargetAz=chip.metadata["azimuth"],
                )
            save_file(root / name, image)
            if masks:
                save_file(masks / group.label / f"HB{frame:05}.{vehicle.extension:03}.csv", mask)
    return root


def write_class_directories(root, classes, count, name="{}.png", shape=(40, 40)):
    """Write a directory of `count` distinct noise images for each class, and return `root`."""
    for label in classes:
        generator = np.random.default_rng(zlib.crc32(f"{root.name}/{label}/{name}".encode()))
        for index in range(count):
            image = generator.integers(0, 256, shape, np.uint8)
            save_file(root / label / name.format(index), image)
    return root


# The (row, column) of each target in the `scene` fixture. The second lies on a tile boundary.
TARGET_POSITIONS = (
    (70, 300),
    (200, TILE_SIZE),
    (330, 90),
    (420, TILE_SIZE + 150),
)


def simulate_clutter(shape, level=12, seed=0):
    return np.random.default_rng(seed).rayleigh(level, shape).astype(np.uint8)
