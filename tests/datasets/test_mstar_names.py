"""Tests of parsing MSTAR metadata from file and directory names."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sarmtl.datasets.mstar.catalogue import PASSES, VEHICLES, get_vehicles_by_extension
from sarmtl.datasets.mstar.names import match_class_name, parse_path


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        *((f"{name}/HB14931.JPG", ("BRDM2", "E-71", 15)) for name in ("BRDM_2", "BRDM-2", "brdm2")),
        *(
            (f"{name}/HB19377.jpg", ("ZSU23-4", "d08", 17))
            for name in ("ZSU_23_4", "ZSU234", "ZSU_23-4")
        ),
        ("T-72/HB15269.jpeg", ("T72", "A64", 30)),
        ("2s1_gun/hb14931.jpeg", ("2S1", "b01", 15)),
        ("2S1/Copy of HB14931.jpeg", ("2S1", "b01", 15)),
        ("2S1/HB14931 (copy).JPG", ("2S1", "b01", 15)),
        ("BMP2(SN_9566)/HB03787.jpeg", ("BMP2", "9566", 17)),
        ("BTR70(SN-C71)/HB03333.jpeg", ("BTR70", "c71", 15)),
        ("T72/SN_132/17DEG/a.png", ("T72", "132", 17)),
        ("TRAIN_17/T72/132/a.png", ("T72", "132", 17)),
        ("SN_S7/15_DEG/T72/a.png", ("T72", "s7", 15)),
        ("TEST_30/A64/a.png", ("T72", "A64", 30)),
        ("ALL/HB14931.000.jpeg", ("2S1", "b01", 15)),
        ("ALL/HB03333.000.jpeg", ("BMP2", "9563", 15)),
        ("BMP2_HB03787.000", ("BMP2", "9563", 17)),
        ("train/T72/HB03787.jpeg", ("T72", None, 17)),
        ("train/T72/812.png", ("T72", None, None)),
        ("15_DEG/T72/HB03787.015.jpeg", ("T72", "132", 17)),
        ("31_DEG/SLICY/HB19482.JPG", ("SLICY", "1", 31)),
        ("T72_BMP2_BTR70/132/1.png", (None, None, None)),
        ("sd70/T720/1.png", (None, None, None)),
    ],
)
def test_parse_path_returns_class_serial_and_depression(path, expected):
    assert parse_path(tuple(path.split("/")))[:3] == expected


@pytest.mark.parametrize(
    "path", ["ZIL131/HB19377.026.csv", "BMP2/SN_9563/HB03787.001.png", "T62/D7_HB19377.png"]
)
def test_parse_path_rejects_contradictory_names(path):
    with pytest.raises(ValueError, match="but its path specifies"):
        parse_path(tuple(path.split("/")))


@given(
    st.sampled_from(VEHICLES[:-1]), st.sampled_from(["", "_", "-", " "]), st.booleans(), st.data()
)
def test_parse_path_accepts_any_separator_case_and_directory_order(
    vehicle, separator, is_lowercase, data
):
    directories = [
        separator.join(vehicle.label.replace("-", "")),
        f"SN{separator}{vehicle.serial}",
        f"17{separator}DEG",
    ]
    directories = data.draw(
        st.permutations([name.lower() if is_lowercase else name for name in directories])
    )
    assert parse_path((*directories, "chip.png"))[:3] == (vehicle.label, vehicle.serial, 17)


def test_frame_number_and_extension_identify_every_vehicle():
    for flight_pass in PASSES:
        for extension, vehicle in get_vehicles_by_extension(flight_pass).items():
            metadata = parse_path((f"HB{flight_pass.last_frame:05}.{extension:03}.png",))
            assert metadata[:4] == (
                vehicle.label,
                vehicle.serial,
                flight_pass.depression,
                flight_pass.scene,
            )


@pytest.mark.parametrize(
    "digest", ["d7ec1fd9aeeb2e2fca45eae82ad045fa", "a04b1fd9-aeeb-2e2f-ca45-eae82ad045fa"]
)
def test_hash_in_file_name_is_not_parsed_as_vehicle(digest):
    assert parse_path(("test", "2S1", f"HB15001_jpg.rf.{digest}.jpg"))[:2] == ("2S1", "b01")


def test_match_class_name_accepts_only_spelling_variants():
    assert set(map(match_class_name, ["t-72", "T72_tank", "T72(SN_132)", "T72 A64"])) == {"T72"}
    assert set(map(match_class_name, ["T72_decoy", "not_t72", "T72B", "ship"])) == {None}
