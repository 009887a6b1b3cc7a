"""A small deterministic SAR chip simulator for the demo and the tests.

Each vehicle consists of boxes with point scatterers. The vehicles use MSTAR's class names, serials
and chip counts so that every protocol runs, but they are not physical models of the real vehicles.
"""

import zlib
from collections.abc import Iterable
from functools import cache, lru_cache
from itertools import product
from pathlib import Path
from typing import NamedTuple, override

import numpy as np
from PIL import Image, ImageDraw

from sarmtl.data.chip import Chip
from sarmtl.data.dataset import Dataset, Folder
from sarmtl.data.protocol import FOLDERS_PROTOCOL, Protocol
from sarmtl.datasets.mstar.catalogue import VEHICLES, get_expected_count
from sarmtl.datasets.mstar.protocol import ChipGroup, MstarProtocol
from sarmtl.errors import UserError
from sarmtl.io.files import File
from sarmtl.io.masks import SHADOW, TARGET
from sarmtl.io.raster import DecodedRaster, Raster, RasterData
from sarmtl.settings import SIMULATED

CHIP_SIZE = 128
_PIXEL_SPACING = 0.2  # metres
_DEFAULT_CHIP_COUNT = 274  # for a group that is not in the MSTAR catalogue
_CLASS_SCATTERER_COUNT = 24
_SERIAL_SCATTERER_COUNT = 4

# In metres: hull length, width and height; turret (or superstructure) offset along the hull,
# length, width and height; barrel length.
_VEHICLE_DIMENSIONS = {
    "2S1": (7.4, 2.8, 1.6, -1.8, 2.8, 2.4, 1.0, 3.6),
    "BMP2": (6.4, 3.0, 1.4, 0.0, 1.6, 1.6, 0.6, 2.0),
    "BRDM2": (4.8, 2.2, 1.6, -0.2, 1.0, 1.0, 0.5, 0.0),
    "BTR60": (7.0, 2.4, 2.1, 2.0, 1.2, 1.6, 0.3, 0.0),
    "BTR70": (8.4, 2.6, 1.5, 1.2, 1.0, 1.0, 0.7, 1.2),
    "D7": (4.0, 3.2, 1.7, -1.0, 1.6, 1.8, 1.4, 0.0),
    "T62": (5.8, 3.4, 1.2, 0.6, 2.4, 2.4, 1.1, 3.4),
    "T72": (7.2, 3.9, 1.3, 0.0, 2.8, 2.8, 0.8, 4.8),
    "ZIL131": (7.0, 2.1, 1.2, -1.2, 4.4, 2.1, 1.8, 0.0),
    "ZSU23-4": (5.6, 2.9, 1.6, 0.2, 3.2, 2.9, 1.5, 1.4),
}
_UNIT_CUBE_CORNERS = np.array(list(product((-0.5, 0.5), repeat=3)))
_CUBE_FACES = [(0, 1, 3, 2), (4, 5, 7, 6), (0, 1, 5, 4), (2, 3, 7, 6), (0, 2, 6, 4), (1, 3, 7, 5)]


class _VehicleModel(NamedTuple):
    """The geometry of a vehicle with B boxes and S scatterers.

    Attributes:
        box_corners: Corner coordinates in metres, shape (B, 8, 3).
        scatterer_positions: Coordinates in metres, shape (S, 3).
        scatterer_amplitudes: Peak amplitudes, shape (S,).
        scatterer_azimuths: Azimuths of peak amplitude in radians, shape (S,).
    """

    box_corners: np.ndarray
    scatterer_positions: np.ndarray
    scatterer_amplitudes: np.ndarray
    scatterer_azimuths: np.ndarray


def _create_generator(seed_text: str) -> np.random.Generator:
    return np.random.default_rng(zlib.crc32(seed_text.encode()))


def _build_boxes(label: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the centres and sizes, both (B, 3), of the hull, the turret and any barrel."""
    dimensions = _VEHICLE_DIMENSIONS[label]
    hull_length, hull_width, hull_height = dimensions[:3]
    turret_x, turret_length, turret_width, turret_height, barrel_length = dimensions[3:]
    turret_z = hull_height + turret_height / 2
    centres = [(0, 0, hull_height / 2), (turret_x, 0, turret_z)]
    sizes = [(hull_length, hull_width, hull_height), (turret_length, turret_width, turret_height)]
    if barrel_length:
        centres.append((turret_x + (turret_length + barrel_length) / 2, 0, turret_z))
        sizes.append((barrel_length, 0.2, 0.2))
    return np.array(centres), np.array(sizes)


@cache
def _build_vehicle_model(label: str, serial: str) -> _VehicleModel:
    box_centres, box_sizes = _build_boxes(label)
    class_generator = _create_generator(label)
    serial_generator = _create_generator(label + serial)
    # The serials of a class share most scatterers. Each rescales their amplitudes and adds a few.
    scatterer_count = _CLASS_SCATTERER_COUNT + _SERIAL_SCATTERER_COUNT
    class_offsets = class_generator.uniform(-0.5, 0.5, (_CLASS_SCATTERER_COUNT, 3))
    serial_offsets = serial_generator.uniform(-0.5, 0.5, (_SERIAL_SCATTERER_COUNT, 3))
    offsets = np.vstack([class_offsets, serial_offsets])
    # Every third scatterer is on the turret (box 1), and the others are on the hull (box 0).
    box_indices = np.where(np.arange(scatterer_count) % 3 == 0, 1, 0)
    class_amplitudes = class_generator.lognormal(3.4, 0.5, scatterer_count)
    serial_gains = serial_generator.uniform(0.75, 1.25, scatterer_count)
    return _VehicleModel(
        box_corners=box_centres[:, None] + _UNIT_CUBE_CORNERS * box_sizes[:, None],
        scatterer_positions=box_centres[box_indices] + offsets * box_sizes[box_indices],
        scatterer_amplitudes=class_amplitudes * serial_gains,
        scatterer_azimuths=class_generator.uniform(0, 7, scatterer_count),  # Covers 0 to 2π.
    )


def create_simulated_chips(groups: Iterable[ChipGroup], max_count: int | None = None) -> list[Chip]:
    """Create chip records whose azimuths cover 360° in each group.

    Args:
        groups: Vehicles and depressions to simulate.
        max_count: Maximum number of chips per group. By default, a group has as many as in MSTAR.

    Raises:
        UserError: If the simulator has no model of a group's class.
    """
    chips = []
    for group in groups:
        if group.label not in _VEHICLE_DIMENSIONS:
            raise UserError(
                f"The simulator has no model of class {group.label}. Set data.root to real chips."
            )
        count = get_expected_count(*group) or _DEFAULT_CHIP_COUNT
        if max_count:
            count = min(count, max_count)
        directories = (
            "simulated",
            f"{group.depression}_DEG",
            f"SCENE{group.scene}",
            group.label,
            str(group.serial),
        )
        jitter = _create_generator(str(group)).random(count)
        azimuths = (np.arange(count) + jitter) * 360 / count
        for azimuth in azimuths.round(3).tolist():
            path_parts = (*directories, f"{azimuth:07.3f}")
            metadata = {
                "serial": group.serial,
                "depression": group.depression,
                "scene": group.scene,
                "azimuth": azimuth,
            }
            file = File("/".join(path_parts), "", path_parts, 0, (0, 0))
            chips.append(Chip(file, group.label, metadata=metadata))
    return chips


@lru_cache(maxsize=1)  # A chip's mask is requested immediately after its image.
def _simulate_chip(chip: Chip) -> tuple[np.ndarray, np.ndarray]:
    """Return the complex image and the exact mask of `chip`, with the radar at the bottom."""
    generator = _create_generator(chip.file.location)
    vehicle = _build_vehicle_model(chip.label, str(chip.metadata["serial"]))
    azimuth, depression = np.radians([chip.metadata["azimuth"], chip.metadata["depression"]])
    origin = CHIP_SIZE / 2 + generator.uniform(-2, 2, 2)

    def project_points(points: np.ndarray, range_per_height: float) -> np.ndarray:
        """Project (x, y, z) in metres to (column, row), shifting the range in proportion to z."""
        x, y, z = np.moveaxis(points, -1, 0)
        cross_range = x * np.sin(azimuth) + y * np.cos(azimuth)
        ground_range = x * np.cos(azimuth) - y * np.sin(azimuth)
        slant_range = ground_range * np.cos(depression) + z * range_per_height
        return np.asarray(np.stack([cross_range, -slant_range], -1) / _PIXEL_SPACING + origin)

    # Height shifts an echo towards the radar (layover) and its shadow away from the radar.
    layover_factor = -np.sin(depression)
    shadow_factor = np.cos(depression) / np.tan(depression) * 0.7
    mask_image = Image.new("L", (CHIP_SIZE, CHIP_SIZE))
    draw = ImageDraw.Draw(mask_image)
    for mask_value, range_per_height in ((SHADOW, shadow_factor), (TARGET, layover_factor)):
        corners = project_points(vehicle.box_corners, range_per_height)
        for face in corners[:, _CUBE_FACES].reshape(-1, 8).tolist():
            draw.polygon(face, fill=mask_value)
    mask = np.asarray(mask_image)

    # Indexed by mask value: background, target, shadow.
    reflectivities = np.array([generator.uniform(0.8, 1.4), 3.5, 0.25], np.float32)
    speckle = generator.standard_normal((CHIP_SIZE, 2 * CHIP_SIZE), np.float32).view(np.complex64)
    image = speckle * reflectivities[mask]
    columns, rows = project_points(vehicle.scatterer_positions, layover_factor).astype(int).T
    angular_gains = 0.65 + 0.35 * np.cos(azimuth - vehicle.scatterer_azimuths)
    amplitudes = vehicle.scatterer_amplitudes * angular_gains
    echoes = amplitudes * np.exp(2j * np.pi * generator.random(len(amplitudes)))
    np.add.at(image, (rows, columns), echoes)
    for axis in (0, 1):  # Convolve with the point spread function.
        image = image + 0.45 * (np.roll(image, 1, axis) + np.roll(image, -1, axis))
    return image, mask


def render_chip(chip: Chip) -> tuple[np.ndarray, np.ndarray]:
    """Return the linear magnitude image and the exact mask, both uint8 (CHIP_SIZE, CHIP_SIZE)."""
    complex_image, mask = _simulate_chip(chip)
    magnitude = np.abs(complex_image)
    return (magnitude * (255 / magnitude.max()) + 0.5).astype(np.uint8), mask


class SimulatedMstar(Dataset):
    """Simulated chips with the classes, serials and depressions of MSTAR."""

    cached = True
    simulated = True

    def __init__(self, groups: Iterable[ChipGroup], max_count: int | None = None) -> None:
        """Initialise the dataset.

        Args:
            groups: Vehicles and depressions to simulate.
            max_count: Maximum number of chips per group. By default, as many as in MSTAR.
        """
        super().__init__(Folder(Path(SIMULATED)))
        self.groups = list(groups)
        self.max_count = max_count

    @classmethod
    def from_protocol(cls, protocol: Protocol | None, max_count: int | None) -> "SimulatedMstar":
        """Create a dataset with the groups of an MSTAR `protocol`, or else with all groups.

        Raises:
            UserError: If `protocol` requires real data.
        """
        if isinstance(protocol, MstarProtocol):
            return cls((group for _, group in protocol.list_groups()), max_count)
        if protocol and (
            protocol.name == FOLDERS_PROTOCOL or protocol.dataset not in (None, "mstar")
        ):
            raise UserError(f"protocol={protocol.name} requires real chips. Set data.root.")
        groups = [
            ChipGroup(vehicle.label, vehicle.serial, depression, scene=1)
            for vehicle in VEHICLES
            if vehicle.label in _VEHICLE_DIMENSIONS
            for depression in vehicle.counts
        ]
        return cls(groups, max_count)

    @override
    def chips(self) -> Iterable[Chip]:
        return create_simulated_chips(self.groups, self.max_count)

    @override
    def read(self, chip: Chip) -> Raster:
        magnitudes, _ = render_chip(chip)
        complex_image, _ = _simulate_chip(chip)
        return DecodedRaster(RasterData(magnitudes[None], np.angle(complex_image)[None]))

    @override
    def read_mask(self, chip: Chip, shape: tuple[int, ...]) -> np.ndarray:
        _, mask = _simulate_chip(chip)
        return mask
