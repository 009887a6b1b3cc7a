"""Catalogue of the public MSTAR release: its vehicles, flight passes and chip counts."""

from functools import cache
from typing import NamedTuple

_TARGETS_DOWNLOAD = "MSTAR Target Chips (T72 BMP2 BTR70 SLICY)"
_MIXED_DOWNLOAD = "MSTAR/IU Mixed Targets"
_VARIANTS_DOWNLOAD = "MSTAR/IU T-72 Variants"

PIXEL_SPACING = 0.202148, 0.203125  # metres in range and in cross-range, in the slant plane


class Vehicle(NamedTuple):
    """One physical target.

    Attributes:
        label: Class name.
        serial: Serial number.
        collection: Number of the data collection that imaged it.
        extension: Numeric extension of its Phoenix files, such as 15 in `HB03787.015`.
        download: Name of the public download that contains it.
        counts: Number of chips in scene 1, by depression in degrees.
    """

    label: str
    serial: str
    collection: int
    extension: int
    download: str
    counts: dict[int, int]


VEHICLES = (
    Vehicle("2S1", "b01", 2, 0, _MIXED_DOWNLOAD, {15: 274, 17: 299, 30: 288, 45: 303}),
    Vehicle("BMP2", "9563", 1, 0, _TARGETS_DOWNLOAD, {15: 195, 17: 233}),
    Vehicle("BMP2", "9566", 1, 1, _TARGETS_DOWNLOAD, {15: 196, 17: 232}),
    Vehicle("BMP2", "c21", 1, 2, _TARGETS_DOWNLOAD, {15: 196, 17: 233}),
    Vehicle("BRDM2", "E-71", 2, 1, _MIXED_DOWNLOAD, {15: 274, 17: 298, 30: 287, 45: 303}),
    Vehicle("BTR60", "k10yt7532", 1, 3, _MIXED_DOWNLOAD, {15: 195, 17: 256}),
    Vehicle("BTR70", "c71", 1, 4, _TARGETS_DOWNLOAD, {15: 196, 17: 233}),
    Vehicle("D7", "92v13015", 2, 5, _MIXED_DOWNLOAD, {15: 274, 17: 299}),
    Vehicle("T62", "A51", 2, 16, _MIXED_DOWNLOAD, {15: 273, 17: 299}),
    Vehicle("T72", "132", 1, 15, _TARGETS_DOWNLOAD, {15: 196, 17: 232}),
    Vehicle("T72", "812", 1, 16, _TARGETS_DOWNLOAD, {15: 195, 17: 231}),
    Vehicle("T72", "s7", 1, 17, _TARGETS_DOWNLOAD, {15: 191, 17: 228}),
    Vehicle("T72", "A04", 2, 17, _VARIANTS_DOWNLOAD, {15: 274, 17: 299}),
    Vehicle("T72", "A05", 2, 18, _VARIANTS_DOWNLOAD, {15: 274, 17: 299}),
    Vehicle("T72", "A07", 2, 19, _VARIANTS_DOWNLOAD, {15: 274, 17: 299}),
    Vehicle("T72", "A10", 2, 20, _VARIANTS_DOWNLOAD, {15: 271, 17: 296}),
    Vehicle("T72", "A32", 2, 21, _VARIANTS_DOWNLOAD, {15: 274, 17: 298}),
    Vehicle("T72", "A62", 2, 22, _VARIANTS_DOWNLOAD, {15: 274, 17: 299}),
    Vehicle("T72", "A63", 2, 23, _VARIANTS_DOWNLOAD, {15: 274, 17: 299}),
    Vehicle("T72", "A64", 2, 24, _VARIANTS_DOWNLOAD, {15: 274, 17: 299, 30: 288, 45: 303}),
    Vehicle("ZIL131", "E12", 2, 25, _MIXED_DOWNLOAD, {15: 274, 17: 299}),
    Vehicle("ZSU23-4", "d08", 2, 26, _MIXED_DOWNLOAD, {15: 274, 17: 299, 30: 288, 45: 303}),
    Vehicle("SLICY", "1", 2, 15, _MIXED_DOWNLOAD, {15: 274, 17: 298, 30: 288, 45: 303}),
)
VEHICLES_BY_SERIAL = {(vehicle.label, vehicle.serial): vehicle for vehicle in VEHICLES}

# The serial to assume if a class has several and a chip's path and header specify none.
STANDARD_SERIALS = {"BMP2": "9563", "T72": "132"}

# Scenes 2 and 3 contain three articulated vehicles, with different file extensions from scene 1.
# The keys are the scene and the extension.
_ARTICULATED_VEHICLES = {
    2: {23: VEHICLES_BY_SERIAL["ZSU23-4", "d08"]},
    3: {1: VEHICLES_BY_SERIAL["BRDM2", "E-71"], 21: VEHICLES_BY_SERIAL["T72", "A64"]},
}
_ARTICULATED_COUNTS = {  # by (label, depression, scene)
    ("ZSU23-4", 30, 2): 118,
    ("ZSU23-4", 45, 2): 119,
    ("BRDM2", 30, 3): 133,
    ("BRDM2", 45, 3): 120,
    ("T72", 30, 3): 133,
    ("T72", 45, 3): 120,
}


class FlightPass(NamedTuple):
    """The frames `first_frame` to `last_frame` inclusive, at one depression over one scene."""

    first_frame: int
    last_frame: int
    collection: int
    depression: int
    scene: int


PASSES = (
    FlightPass(3333, 3446, 1, 15, 1),
    FlightPass(3787, 4067, 1, 17, 1),
    FlightPass(4933, 5684, 1, 15, 1),
    FlightPass(14931, 15267, 2, 15, 1),
    FlightPass(15269, 15616, 2, 30, 1),
    FlightPass(15696, 15867, 2, 45, 3),
    FlightPass(15868, 16043, 2, 30, 3),
    FlightPass(16226, 16386, 2, 30, 2),
    FlightPass(16387, 16559, 2, 45, 2),
    FlightPass(16942, 17518, 2, 45, 1),
    FlightPass(19377, 20013, 2, 17, 1),
)


@cache
def find_pass(frame: int) -> FlightPass | None:
    """Return the flight pass that contains `frame`, or None."""
    for flight_pass in PASSES:
        if flight_pass.first_frame <= frame <= flight_pass.last_frame:
            return flight_pass
    return None


@cache
def get_vehicles_by_extension(flight_pass: FlightPass) -> dict[int, Vehicle]:
    """Return the vehicles that `flight_pass` imaged, by numeric file extension."""
    if flight_pass.scene in _ARTICULATED_VEHICLES:
        return _ARTICULATED_VEHICLES[flight_pass.scene]
    return {
        vehicle.extension: vehicle
        for vehicle in VEHICLES
        if vehicle.collection == flight_pass.collection and flight_pass.depression in vehicle.counts
    }


def get_expected_count(
    label: str, serial: str | None, depression: int | None, scene: int
) -> int | None:
    """Return the number of chips that MSTAR has for a group, or None if it is not listed."""
    if serial is None or depression is None or (label, serial) not in VEHICLES_BY_SERIAL:
        return None
    if scene > 1:
        return _ARTICULATED_COUNTS.get((label, depression, scene))
    return VEHICLES_BY_SERIAL[label, serial].counts.get(depression)
