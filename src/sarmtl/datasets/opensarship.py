"""OpenSARShip (Shanghai Jiao Tong University): Sentinel-1 ship chips, one archive per scene."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import override

from sarmtl.data.chip import Chip
from sarmtl.data.dataset import Dataset, Folder
from sarmtl.data.intensity import convert_to_magnitudes
from sarmtl.errors import UserError
from sarmtl.io.files import File
from sarmtl.io.formats import open_raster
from sarmtl.io.raster import BandStack, DecodedRaster, Raster, RasterData, RasterMetadata

RENDERINGS = ("Patch", "Patch_Cal", "Patch_Uint8")  # in order of preference

_FILE_NAME_PATTERN = re.compile(
    r"(?:Visual_)?(.+)_x(\d+)_y(\d+)(?:_([hv]{2}))?\.(?:tif|png)", re.IGNORECASE
)
_SCENE_NAME_PATTERN = re.compile(r"S1[A-D]_\w\w_(GRD|SLC)._1S(DV|SV|DH|SH)_\w+")
_POLARISATIONS_BY_MODE = {"DV": ("VH", "VV"), "SV": ("VV",), "DH": ("HH", "HV"), "SH": ("HH",)}
_MMSI_DIGIT_COUNT = 9

_ShipKey = tuple[str, str, str]  # scene name, x, y


@dataclass
class _Ship:
    """One ship in one scene.

    Attributes:
        label: Ship type.
        files: Files by rendering and polarisation. The key None is a file with all polarisations.
    """

    label: str
    files: dict[str, dict[str | None, File]] = field(default_factory=dict)

    def get_first_file(self) -> File:
        """Return the first file of the first rendering."""
        files_by_polarisation = next(iter(self.files.values()))
        return next(iter(files_by_polarisation.values()))


def _list_parent_directories(file: File) -> tuple[str, ...]:
    """Return all parent names, because the root may itself be a scene or rendering directory."""
    return Path(file.path.replace("\\", "/")).absolute().parts[:-1]


def _is_ship_file(file: File) -> bool:
    if not _FILE_NAME_PATTERN.fullmatch(file.name):
        return False
    return _list_parent_directories(file)[-1].startswith("Patch")


def _find_scene_name(directories: tuple[str, ...]) -> str:
    """Return the innermost Sentinel-1 product name in `directories`, or else their joined path."""
    for directory in reversed(directories):
        if match := _SCENE_NAME_PATTERN.match(directory):
            return match[0]
    return "/".join(directories)


def _read_mmsis(ship_list: File) -> dict[tuple[str, str], str]:
    """Return each ship's MMSI (its AIS transponder identifier) by (x, y) position in the scene.

    Regular expressions are used because some of the distributed files are not well-formed XML.
    """
    mmsi_by_position = {}
    for ship_xml in ship_list.read().decode("latin-1").split("<ship>"):
        fields = dict(re.findall(r"<(Center_x|Center_y|MMSI)>\s*(\d+)\s*<", ship_xml))
        if len(fields) == 3 and len(fields["MMSI"]) == _MMSI_DIGIT_COUNT:
            mmsi_by_position[fields["Center_x"], fields["Center_y"]] = fields["MMSI"]
    return mmsi_by_position


def _list_polarisations(scene: str, ship: _Ship) -> tuple[str, ...]:
    """Return the polarisations of `ship`, in the band order of its files."""
    if match := _SCENE_NAME_PATTERN.match(scene):
        return _POLARISATIONS_BY_MODE[match[2]]
    if polarisations := {name for files in ship.files.values() for name in files if name}:
        return tuple(sorted(polarisations))
    raise UserError(
        f"The polarisations of {scene} are unknown. Restore the directory's Sentinel-1 product "
        "name, such as S1A_IW_GRDH_1SDV_..."
    )


class OpenSarShip(Dataset):
    """The OpenSARShip dataset, with one chip per ship and scene and one channel per polarisation.

    Chips of the same ship in different scenes form a group, identified by the ship's MMSI.
    """

    title = "OpenSARShip"
    cached = True
    _has_selected_bands = True

    def __init__(
        self, folder: Folder, rendering: str | None = None, polarisations: list[str] | None = None
    ) -> None:
        """Initialise the dataset.

        Args:
            folder: Files under `data.root`: scene archives or their extracted directories.
            rendering: Rendering to read. By default, the one that the most ships have, with ties
                resolved in the order of `RENDERINGS`.
            polarisations: Polarisations to read as channels. Ships that lack any are skipped. By
                default, those that every ship has, or else the most common one.
        """
        super().__init__(folder)
        if rendering not in (None, *RENDERINGS):
            raise UserError(
                f"data.rendering={rendering} is invalid for OpenSARShip. Choose one of "
                f"{', '.join(RENDERINGS)}."
            )
        self.rendering = rendering
        self.polarisations = polarisations
        if polarisations:
            self.polarisations = [name.upper() for name in polarisations]

    @classmethod
    @override
    def recognises(cls, folder: Folder) -> bool:
        files = folder.sample_files(lambda file: file.suffix in (".tif", ".png"))
        return 2 * sum(map(_is_ship_file, files)) > len(files)

    @classmethod
    @override
    def select_files(cls, folder: Folder) -> list[File]:
        ship_files = list(filter(_is_ship_file, folder.files))
        if not ship_files:
            return []
        return ship_files + [file for file in folder.files if file.name.lower() == "ship.xml"]

    def _index_files(self) -> tuple[dict[_ShipKey, _Ship], dict[_ShipKey, str]]:
        """Return the ships and their MMSIs, both keyed by scene and position."""
        ships: dict[_ShipKey, _Ship] = {}
        mmsis: dict[_ShipKey, str] = {}
        for file in self.folder.files:
            directories = _list_parent_directories(file)
            match = _FILE_NAME_PATTERN.fullmatch(file.name)
            if match and directories[-1].startswith("Patch"):
                scene = _find_scene_name(directories[:-1])
                rendering = directories[-1]
                label, x, y, polarisation = match.groups()
                ship = ships.setdefault((scene, x, y), _Ship(label))
                key = polarisation.upper() if polarisation else None
                ship.files.setdefault(rendering, {}).setdefault(key, file)
            elif file.name.lower() == "ship.xml":
                scene = _find_scene_name(directories)
                mmsis |= {(scene, x, y): mmsi for (x, y), mmsi in _read_mmsis(file).items()}
            elif file.suffix not in (".xml", ".pdf"):
                self.passed_over.append((file, "not named like an OpenSARShip chip"))
        return ships, mmsis

    def _resolve_defaults(
        self, ships: Iterable[_Ship], ship_polarisations: list[tuple[str, ...]]
    ) -> None:
        """Set `rendering` and `polarisations` from the data, unless they were specified."""
        rendering_counts = Counter(
            name for ship in ships for name in ship.files if name in RENDERINGS
        )
        self.rendering = self.rendering or max(RENDERINGS, key=rendering_counts.__getitem__)
        counts = Counter(name for names in ship_polarisations for name in names)
        if not self.polarisations:
            shared = [name for name in sorted(counts) if counts[name] == len(ship_polarisations)]
            self.polarisations = shared or [name for name, _ in counts.most_common(1)]
            if unused := sorted(counts.keys() - set(self.polarisations)):
                self.notes.append(
                    f"Not every ship has {' or '.join(unused)}. To use the ships that do, set "
                    f"data.polarisations=[{','.join(sorted(counts))}]."
                )
        self.notes.append(
            f"The channels are {', '.join(self.polarisations)}, from {self.rendering}."
        )

    @override
    def chips(self) -> Iterable[Chip]:
        ships, mmsis = self._index_files()
        polarisations = {key: _list_polarisations(key[0], ship) for key, ship in ships.items()}
        self._resolve_defaults(ships.values(), list(polarisations.values()))
        requested = self.polarisations or []
        for (scene, x, y), ship in sorted(ships.items(), key=lambda item: item[0]):
            available = polarisations[scene, x, y]
            files = ship.files.get(self.rendering or "", {})
            has_multiband_file = None in files
            has_files = has_multiband_file or set(requested) <= files.keys()
            if not (set(requested) <= set(available) and has_files):
                reason = f"a ship without {', '.join(requested)} in {self.rendering}"
                self.passed_over.append((ship.get_first_file(), reason))
                continue
            scene_match = _SCENE_NAME_PATTERN.match(scene)
            product = scene_match[1] if scene_match else None
            metadata = {"scene_name": scene, "product": product, "bands": available}
            band_files = (
                [files[None]] if has_multiband_file else [files[name] for name in requested]
            )
            yield Chip(
                band_files[0],
                ship.label,
                metadata=metadata,
                group=mmsis.get((scene, x, y), f"{scene} {x} {y}"),
                name=f"OpenSARShip/{scene}/x{x}_y{y}" if scene_match else "",
                companions=band_files[1:],
            )

    @override
    def read(self, chip: Chip) -> Raster:
        rasters = [open_raster(file, keep_colour=True) for file in (chip.file, *chip.companions)]
        data = BandStack(rasters).read_chip()
        available = chip.metadata["bands"]
        if self.rendering != "Patch_Uint8":
            bands = data.bands
            if len(bands) not in (len(available), 2 * len(available)):
                raise ValueError(
                    f"has {len(bands)} bands, but its scene has the polarisations "
                    f"{', '.join(available)}"
                )
            if len(bands) > len(available):  # Single-look complex: real and imaginary alternate.
                bands = bands[::2] + 1j * bands[1::2]
            indices = [available.index(name) for name in self.polarisations or []]
            data = RasterData.from_samples(bands[indices], data.valid)
        if self.rendering == "Patch_Cal" and data.phases is None:
            data = data._replace(bands=convert_to_magnitudes(data.bands, "power"))
        metadata = RasterMetadata(("magnitude",) * len(data.bands))
        return DecodedRaster(data, metadata)
