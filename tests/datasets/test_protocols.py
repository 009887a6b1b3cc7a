"""Tests of evaluation protocols and of split, subset and epoch sampling."""

import numpy as np
import pytest
from cases import CHIP_COUNTS_BY_PROTOCOL
from helpers import load_split
from hypothesis import given
from hypothesis import strategies as st

import sarmtl
from sarmtl.data import sampling
from sarmtl.datasets.mstar.protocol import PROTOCOL_FILES
from sarmtl.datasets.mstar.simulated import create_simulated_chips
from sarmtl.datasets.protocols import load_protocol
from sarmtl.errors import UserError

CUSTOM_PROTOCOL_YAML = (
    "train: {depressions: [17], serials: {t-72: [SN_S7], BMP2: [9566]}}\n"
    "test: {depressions: [15], serials: {T72: [a04]}}\n"
)


@pytest.fixture(scope="module")
def all_chips():
    return create_simulated_chips(
        {group for name in PROTOCOL_FILES for _, group in load_protocol(name).list_groups()}
    )


@pytest.mark.parametrize("name", PROTOCOL_FILES)
def test_protocol_counts_match_published_counts(all_chips, name):
    selection = load_protocol(name).assign_splits(all_chips)
    assert (
        tuple(map(selection.parts.count, ("train", "test", "unknown")))
        == CHIP_COUNTS_BY_PROTOCOL[name]
    )
    assert selection.complete
    assert len(set(selection.chips)) == len(selection.chips)
    assert load_protocol(name).assign_splits(reversed(all_chips)).chips == selection.chips


def test_custom_protocol_loads_from_yaml_file(tmp_path, all_chips):
    (tmp_path / "own.yaml").write_text(CUSTOM_PROTOCOL_YAML)
    split_names = load_protocol(str(tmp_path / "own.yaml")).assign_splits(all_chips).parts
    assert (split_names.count("train"), split_names.count("test")) == (228 + 232, 274)


@pytest.mark.parametrize(
    ("old_text", "new_text", "message"),
    [
        ("[15], serials: {T72: [a04]", "[17], serials: {T72: [s7]", "twice"),
        ("test: {", "test: {count: 3, ", "MSTAR has 274"),
        ("test:", "tests:", "test: Field required"),
        ("}}", "}", "not a YAML protocol"),
    ],
)
def test_invalid_protocol_is_rejected(tmp_path, old_text, new_text, message):
    (tmp_path / "own.yaml").write_text(CUSTOM_PROTOCOL_YAML.replace(old_text, new_text))
    with pytest.raises(UserError, match=message):
        load_protocol(str(tmp_path / "own.yaml"))


CLASS_SIZES = st.lists(st.integers(2, 30), min_size=2, max_size=6)


@given(CLASS_SIZES, st.floats(0.01, 0.99), st.integers(0, 99))
def test_hold_out_is_stratified(sizes, fraction, seed):
    labels = np.random.default_rng(seed).permutation(np.repeat(range(len(sizes)), sizes))
    rows = np.arange(len(labels))
    held_out_rows, remaining_rows = sampling.hold_out_objects(rows, labels, rows, fraction, seed, 0)
    assert sorted([*held_out_rows, *remaining_rows]) == list(range(len(labels)))
    assert set(labels[held_out_rows]) == set(labels[remaining_rows]) == set(labels)
    assert np.abs(np.bincount(labels[held_out_rows]) - fraction * np.array(sizes)).max() < 1


@given(CLASS_SIZES, st.floats(0.01, 0.99), st.integers(0, 99))
def test_hold_out_keeps_objects_together(sizes, fraction, seed):
    generator = np.random.default_rng(seed)
    labels = generator.permutation(np.repeat(range(len(sizes)), sizes))
    rows = np.arange(len(labels))
    objects = generator.integers(0, len(labels), len(labels))
    held_out_rows, remaining_rows = sampling.hold_out_objects(
        rows, labels, objects, fraction, seed, 0
    )
    assert sorted([*held_out_rows, *remaining_rows]) == rows.tolist()
    assert set(objects[held_out_rows]).isdisjoint(objects[remaining_rows])


@given(CLASS_SIZES, st.integers(1, 200), st.integers(0, 99))
def test_epoch_order_balances_classes_and_uses_chips_evenly(sizes, crop_count, seed):
    labels = np.repeat(range(len(sizes)), sizes)
    rows = np.arange(len(labels))
    order = sampling.sample_epoch_order(rows, labels, crop_count, balance=True, seed=seed, epoch=0)
    assert len(order) >= crop_count
    assert np.ptp(np.bincount(labels[order])) == 0
    use_counts = np.bincount(order, minlength=len(labels))
    assert all(np.ptp(use_counts[labels == label]) <= 1 for label in range(len(sizes)))
    unbalanced_order = sampling.sample_epoch_order(
        rows, labels, len(rows), balance=False, seed=seed, epoch=0
    )
    assert sorted(unbalanced_order) == rows.tolist()


def test_training_subsets_are_stratified_nested_and_seeded():
    def load_subset(**options):
        return load_split("simulated", simulated_chips=16, **options)

    three_per_class = load_subset(per_class=3)
    eighth = load_subset(fraction="1/8")
    half = load_subset(fraction=0.5)
    assert np.bincount(three_per_class.labels[three_per_class.train]).tolist() == [3, 3, 3]
    assert set(eighth.train) < set(three_per_class.train) < set(half.train)
    assert len(half.train) == 24
    assert np.array_equal(three_per_class.train, load_subset(per_class=3, crop_size=32).train)
    assert not np.array_equal(three_per_class.train, load_subset(per_class=3, seed=1).train)
    with_validation = load_subset(fraction=0.5, val_fraction=0.25)
    assert sorted([*with_validation.train, *with_validation.val]) == half.train.tolist()
    assert np.array_equal(with_validation.test, three_per_class.test)
    with pytest.raises(UserError, match="more than the 16"):
        load_subset(per_class=17)


def test_protocol_filters_on_any_metadata_field(tmp_path):
    (tmp_path / "own.yaml").write_text(
        "train: {label: [t72, BMP2], serial: [132, 9563], depression: 17.0}\n"
        "test:\n- {label: T72, serial: A64, depression: [30, 45]}\n"
        "- {serial: c21, depression: 15}\n"
    )
    split = load_split("simulated", str(tmp_path / "own.yaml"), simulated_chips=2)
    assert [
        (chip.label, chip.metadata["depression"]) for chip in split.records(split.test)[::2]
    ] == [
        ("BMP2", 15),
        ("T72", 30),
        ("T72", 45),
    ]
    assert (split.classes, len(split.train)) == (["BMP2", "T72"], 4)


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ("train: {depression: 17}\ntest: {label: T72}", "several splits: train and test"),
        ("train: {depresion: 17}\ntest: {depression: 15}", "filters on depresion"),
        ("train: {depression: 17}\ntest: {depression: 16}", "No chip passes .* for test"),
    ],
)
def test_invalid_protocol_filter_is_rejected(tmp_path, rules, message):
    (tmp_path / "own.yaml").write_text(rules)
    with pytest.raises(UserError, match=message):
        load_split("simulated", str(tmp_path / "own.yaml"), simulated_chips=2)


def test_data_seed_fixes_subset_independently_of_run_seed():
    def sample_train_rows(run_seed, **data):
        data_settings = {"per_class": 2, "simulated_chips": 16} | data
        datamodule = sarmtl.datamodule(protocol="three_class", seed=run_seed, data=data_settings)
        return datamodule.split.train.tolist()

    assert (
        sample_train_rows(0)
        != sample_train_rows(1)
        == sample_train_rows(0, seed=1)
        == sample_train_rows(5, seed=1)
    )
