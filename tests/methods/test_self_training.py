"""Tests of label propagation, self-training and the unlabelled pool."""

import shutil
import tracemalloc

import numpy as np
import pytest
import torch
from helpers import (
    QUICK_OVERRIDES,
    have_same_weights,
    read_results_json,
    run_cli,
    run_python,
    save_file,
    train_run,
    write_class_directories,
)
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import sparse
from torch.nn.functional import normalize

import sarmtl
from sarmtl.errors import UserError
from sarmtl.io.storage import read_csv
from sarmtl.methods import label_propagation
from sarmtl.methods.self_training import select_pseudo_labels
from sarmtl.tasks.base import has_target

SELF_TRAINING_OVERRIDES = (
    *QUICK_OVERRIDES,
    "data.per_class=2",
    "data.unlabelled=rest",
    "trainer.max_epochs=4",
)


def create_arc_embeddings(*lengths):
    """Return unit vectors along one arc per class, and their labels.

    The arcs lie in orthogonal planes, and only nearby vectors on an arc are similar.
    """
    arcs = [torch.zeros(length, 2 * len(lengths)) for length in lengths]
    for label, arc in enumerate(arcs):
        angles = torch.linspace(0, 1, len(arc)) ** 1.1 * 3
        arc[:, 2 * label] = angles.cos()
        arc[:, 2 * label + 1] = angles.sin()
    return torch.cat(arcs), np.repeat(range(len(lengths)), lengths)


def test_labels_propagate_only_within_connected_components():
    embeddings, true_labels = create_arc_embeddings(200, 170, 30)
    seed_labels = np.zeros((len(true_labels), 2))
    seed_labels[[0, 200], [0, 1]] = 1
    affinity = label_propagation.build_affinity_matrix(embeddings, 4)
    propagated_scores = label_propagation.propagate_labels(affinity, seed_labels)
    probabilities = np.tile([[0.51, 0.49], [0.49, 0.51]], (200, 1))  # Equal class priors.
    labels = select_pseudo_labels(propagated_scores, probabilities, 1)
    assert (labels[true_labels == 2] == -1).all()
    assert np.array_equal(labels[true_labels < 2], true_labels[true_labels < 2])


@given(st.integers(2, 60), st.integers(1, 70), st.integers(0, 99))
def test_neighbours_exclude_self_and_are_independent_of_block_size(
    chip_count, neighbour_count, seed
):
    generator = torch.Generator().manual_seed(seed)
    embeddings = normalize(torch.randn(chip_count, 5, generator=generator)).double()
    neighbours, distances = label_propagation.find_nearest_neighbours(embeddings, neighbour_count)
    assert np.allclose(distances, 1 - (embeddings[:, None] * embeddings[neighbours]).sum(2))
    assert neighbours.shape == (chip_count, min(neighbour_count, chip_count - 1))
    for row, row_neighbours in enumerate(neighbours):
        assert row not in row_neighbours
        assert len(set(row_neighbours)) == len(row_neighbours)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(label_propagation, "_MAX_BLOCK_ELEMENTS", 3 * chip_count)
        blockwise_neighbours, _ = label_propagation.find_nearest_neighbours(
            embeddings, neighbour_count
        )
        assert np.array_equal(np.sort(blockwise_neighbours), np.sort(neighbours))


def test_similarity_blocks_reuse_one_buffer(monkeypatch):
    monkeypatch.setattr(label_propagation, "_MAX_BLOCK_ELEMENTS", 12)
    queries = torch.arange(20.0).view(10, 2)
    keys = torch.arange(8.0).view(4, 2)
    blocks = [
        (start, block, block.clone())
        for start, block in label_propagation.generate_similarity_blocks(queries, keys)
    ]
    starts, views, copies = zip(*blocks, strict=True)
    assert starts == (0, 3, 6, 9)
    assert len({view.data_ptr() for view in views}) == 1
    assert torch.equal(torch.cat(copies), queries @ keys.T)


def test_propagation_memory_is_linear_in_pool_size():
    affinity = sparse.diags_array([1.0] * 4, offsets=[-2, -1, 1, 2], shape=(20_000, 20_000)).tocsr()
    tracemalloc.start()
    label_propagation.propagate_labels(affinity, np.eye(20_000, 2))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 20_000 * 1000


def test_unlabelled_rest_has_no_targets_for_any_task():
    datamodule = sarmtl.datamodule(
        *SELF_TRAINING_OVERRIDES, "loss.azimuth=1", "data.val_fraction=0.5"
    )
    split = datamodule.split
    assert [len(rows) for rows in (split.train, split.val, split.unlabelled)] == [3, 3, 12]
    assert not {*split.unlabelled} & {*split.train, *split.val, *split.test}
    for name in datamodule.tasks:
        assert not has_target(datamodule.tensors[name][split.unlabelled]).any()
    assert {*torch.cat(datamodule.sample_train_rows(0)).tolist()} == {*split.train}


@pytest.mark.slow
def test_self_training_labels_pool_and_outperforms_supervised_training(tmp_path):
    overrides = (
        "experiment=few",
        *SELF_TRAINING_OVERRIDES,
        "data.simulated_chips=90",
        "data.crop=48",
        "model.width=8",
        "recipe.least_crops=320",
        "trainer.max_epochs=8",
        "recipe.turn=0",
    )
    supervised = train_run(tmp_path / "supervised", *overrides, "data.unlabelled=null")
    results = train_run(tmp_path / "run", *overrides)
    assert results.counts.unlabelled == 264
    assert results.accuracy > supervised.accuracy + 0.05
    rows = read_csv(tmp_path / "run" / "model_labels.csv")
    assert list(rows[0]) == ["path", "model_label", "confidence", "trained_as"]
    pseudo_labelled_rows = [row for row in rows if row["trained_as"]]
    assert len(pseudo_labelled_rows) > 150
    assert (
        np.mean([f"/{row['trained_as']}/" in row["path"] for row in pseudo_labelled_rows])
        > supervised.accuracy
    )
    split_rows = read_csv(tmp_path / "run" / "split.csv")
    assert {row["label"] for row in split_rows if row["part"] == "unlabelled"} == {""}


def test_resumed_self_training_matches_uninterrupted_run(tmp_path, monkeypatch):
    overrides = (
        *SELF_TRAINING_OVERRIDES,
        "+trainer.callbacks=[{_target_:hooks.SigtermCallback,epoch:2}]",
    )
    train_run(tmp_path / "uninterrupted", *overrides)
    with monkeypatch.context() as patch:
        patch.setenv("STOP", "1")
        with pytest.raises(KeyboardInterrupt):
            train_run(tmp_path / "interrupted", *overrides)
    sarmtl.fit(resume=tmp_path / "interrupted")
    assert have_same_weights(tmp_path / "uninterrupted", tmp_path / "interrupted")
    expected_labels = (tmp_path / "uninterrupted" / "model_labels.csv").read_text()
    assert (tmp_path / "interrupted" / "model_labels.csv").read_text() == expected_labels


@pytest.mark.slow
def test_self_training_assigns_pseudo_labels_under_ddp(tmp_path):
    process = run_python(
        "-m",
        "sarmtl.train",
        *SELF_TRAINING_OVERRIDES,
        "trainer.devices=2",
        f"hydra.run.dir={tmp_path}",
    )
    assert process.returncode == 0, process.stderr
    assert any(row["trained_as"] for row in read_csv(tmp_path / "model_labels.csv"))


def test_pool_directory_excludes_test_chips_and_their_copies(tmp_path, mstar_directory):
    pool = tmp_path / "pool"
    chips = mstar_directory / "chips"
    shutil.copytree(chips / "17_DEG", pool / "again")
    test_paths = sorted((chips / "15_DEG" / "T72").rglob("*.png"))
    save_file(pool / "exact.png", np.asarray(Image.open(test_paths[0])))
    Image.open(test_paths[1]).save(pool / "lossy.jpg", quality=85)
    save_file(pool / "mirrored.png", np.asarray(Image.open(test_paths[2]))[:, ::-1])
    save_file(pool / "T72" / test_paths[3].name, 255 - np.asarray(Image.open(test_paths[3])))
    shutil.copy(next((chips / "17_DEG" / "BMP2").rglob("*.png")), pool / "twice.png")
    overrides = (
        *QUICK_OVERRIDES,
        f"data.root={chips}",
        "data.per_class=5",
        f"data.unlabelled={pool}",
    )
    results = train_run(tmp_path / "run", *overrides, "model=lenet")
    assert results.counts.unlabelled == 45
    excluded_names = {
        row["path"].split("/")[-1] for row in read_csv(tmp_path / "run" / "left_out.csv")
    }
    assert excluded_names == {"exact.png", "lossy.jpg", "mirrored.png", test_paths[3].name}
    shutil.copytree(chips / "15_DEG" / "T72", tmp_path / "tested")
    with pytest.raises(UserError, match="Test chips never enter training"):
        train_run(tmp_path / "none", *overrides, f"data.unlabelled={tmp_path / 'tested'}")


def test_pool_excludes_other_polarisations_of_test_objects(tmp_path):
    write_class_directories(tmp_path / "ships" / "train", "ab", 3, "x1{0}_y1{0}_vv.png")
    write_class_directories(tmp_path / "ships" / "test", "ab", 2, "x2{0}_y2{0}_vv.png")
    write_class_directories(tmp_path / "pool", "c", 5, "x2{0}_y2{0}_vh.png")
    data = {"root": tmp_path / "ships", "unlabelled": tmp_path / "pool"}
    split = sarmtl.datamodule(*QUICK_OVERRIDES, "protocol=folders", data=data).split
    name_prefixes = [chip.file.name[:3] for chip in split.records(split.unlabelled)]
    assert name_prefixes == ["x22", "x23", "x24"]


def test_pool_directory_inside_data_root_is_not_treated_as_class(tmp_path):
    write_class_directories(tmp_path, ["a", "b", "more"], 4)
    data = {"root": tmp_path, "unlabelled": tmp_path / "more"}
    split = sarmtl.datamodule(*QUICK_OVERRIDES, "protocol=folders", data=data).split
    assert (split.classes, len(split.unlabelled)) == (["a", "b"], 4)


def test_training_directory_is_usable_as_pool(tmp_path):
    write_class_directories(tmp_path / "train", "ab", 4)
    write_class_directories(tmp_path / "test", "ab", 3)
    data = {"root": tmp_path, "unlabelled": tmp_path / "train", "per_class": 1}
    split = sarmtl.datamodule(*QUICK_OVERRIDES, "protocol=folders", data=data).split
    assert [len(rows) for rows in (split.train, split.unlabelled, split.test)] == [2, 6, 6]


def test_evaluate_excludes_unlabelled_training_chips(tmp_path):
    write_class_directories(tmp_path / "own", "ab", 4)
    write_class_directories(tmp_path / "pool", "ab", 3)
    data = f"data.root={tmp_path / 'own'}", f"data.unlabelled={tmp_path / 'pool'}"
    train_run(tmp_path / "run", *QUICK_OVERRIDES, "protocol=folders", *data)
    write_class_directories(tmp_path / "pool", "ab", 1, "new.png")
    run_cli("evaluate", tmp_path / "run", "--root", tmp_path / "pool", "--out", tmp_path / "out")
    assert read_results_json(tmp_path / "out")["counts"]["test"] == 2


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("data.per_class=null", "needs data.per_class"),
        ("trainer.max_epochs=1", "max_epochs of at least 2"),
        ("baseline=svm", "needs a network"),
        ("data.unlabelled=nowhere", "nowhere does not exist"),
        ("data.per_class=6", "has no chip"),
    ],
)
def test_training_rejects_invalid_pool_settings(tmp_path, setting, message):
    with pytest.raises(UserError, match=message):
        train_run(tmp_path, *SELF_TRAINING_OVERRIDES, setting)


def test_isolated_label_does_not_spread_to_a_dense_class():
    embeddings, _ = create_arc_embeddings(200, 1)
    # The only chip of class 1 is distant from all others, and nearest to the end of class 0's arc.
    embeddings[200] = normalize(embeddings[199] + embeddings[200], dim=0)
    seed_labels = np.zeros((201, 2))
    seed_labels[[0, 200], [0, 1]] = 1
    affinity = label_propagation.build_affinity_matrix(embeddings, 6)
    propagated_scores = label_propagation.propagate_labels(affinity, seed_labels)
    assert propagated_scores.argmax(1).tolist() == [0] * 200 + [1]


def test_predicted_class_counts_prevent_over_assignment_to_rare_class():
    true_labels = np.repeat([0, 1], [180, 20])
    propagated_scores = np.where(
        true_labels[:, None], [0.1, 0.9], np.linspace([0.9, 0.1], [0.3, 0.7], 200)
    )
    probabilities = np.where(true_labels[:, None], [0.4, 0.6], [0.6, 0.4])
    assert (propagated_scores[true_labels == 0].argmax(1) == 1).sum() > 20
    labels = select_pseudo_labels(propagated_scores, probabilities, 1)
    assert np.array_equal(labels[labels >= 0], true_labels[labels >= 0])
    assert (labels == 0).sum() > 140
    assert (labels == 1).sum() == 20


def test_chips_beyond_clusters_of_copies_are_not_selected():
    generator = torch.Generator().manual_seed(0)
    objects = torch.randn(30, 1, 16, generator=generator)
    copies = objects + 0.02 * torch.randn(30, 4, 16, generator=generator)
    affinity = label_propagation.build_affinity_matrix(normalize(copies.flatten(0, 1)), 6)
    seed_labels = np.zeros((120, 2))
    seed_labels[[0, 4], [0, 1]] = 1
    propagated_scores = label_propagation.propagate_labels(affinity, seed_labels)
    labels = select_pseudo_labels(propagated_scores, np.full((120, 2), 0.5), 1)
    assert labels.tolist() == [0] * 4 + [1] * 4 + [-1] * 112


def test_identical_chips_give_finite_scores():
    affinity = label_propagation.build_affinity_matrix(normalize(torch.ones(12, 3)), 6)
    assert np.isfinite(label_propagation.propagate_labels(affinity, np.eye(12, 2))).all()
