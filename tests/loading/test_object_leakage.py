"""Tests that splitting, evaluation, transfer and unlabelled pools agree on object identity."""

import shutil
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from cases import SAMPLE_NAME_PATTERN
from helpers import (
    QUICK_OVERRIDES,
    load_split,
    read_results_json,
    render_sample_chip,
    run_cli,
    save_file,
    train_run,
    write_class_directories,
)

import sarmtl
from sarmtl.errors import UserError
from sarmtl.evaluation.scoring import compute_wilson_interval, score_task
from sarmtl.io.storage import read_csv
from sarmtl.loading.splits import load_chips
from sarmtl.tasks import build_tasks

FOLDERS_RUN_OVERRIDES = (
    *QUICK_OVERRIDES,
    "protocol=folders",
    "experiment=fast",
    "trainer.max_epochs=1",
)


def write_correlated_images(root, names=("{}.png", "1{}.png"), count=10):
    """Write each object twice, with speckle that correlates by about 0.75."""
    generator = np.random.default_rng(0)
    for label in "ab":
        for number in range(count):
            shared_speckle = generator.normal(size=(64, 64))
            for name in names:
                image = 128 + 25 * (shared_speckle + 0.5 * generator.normal(size=(64, 64)))
                save_file(
                    root / name.format(f"{label}/{number + 10}"),
                    image.clip(0, 255).astype(np.uint8),
                )
    return root


def write_table(path, chips, groups):
    rows = (f"{chip},{chip.parent.name},{group}" for chip, group in zip(chips, groups, strict=True))
    return save_file(path, "\n".join(["path,label,group", *rows]).encode())


def run_evaluate_command(run, output_directory, *arguments):
    run_cli("evaluate", run, *arguments, "--out", output_directory)
    return read_results_json(output_directory)


@pytest.mark.parametrize("options", [(), ("data.per_class=3",), ("data.val_fraction=0.3",)])
def test_evaluate_reproduces_random_split_of_correlated_images(tmp_path, options):
    root = write_correlated_images(tmp_path / "chips", ("{}.png", "{}0.png"))
    results = train_run(tmp_path / "run", *FOLDERS_RUN_OVERRIDES, f"data.root={root}", *options)
    test_paths = [row["path"] for row in read_csv(tmp_path / "run" / "predictions.csv")]
    assert len(test_paths) == 8
    assert len({path.removeprefix(str(root))[:5] for path in test_paths}) == 4
    evaluation_results = run_evaluate_command(tmp_path / "run", tmp_path / "out")
    assert (evaluation_results["counts"]["test"], evaluation_results["accuracy"]) == (
        8,
        results.accuracy,
    )
    assert evaluation_results["accuracy_interval"] == list(results.accuracy_interval)


def test_shifted_crops_of_one_scene_share_split_and_do_not_leak(tmp_path):
    for index in range(20):
        scene = render_sample_chip(2 * index)[0]
        label = "ab"[index % 2]
        save_file(tmp_path / "chips" / label / f"{index}.png", scene[20:100, 25:110])
        save_file(tmp_path / "chips" / label / f"{100 + index}.png", scene[27:111, 14:96])
        save_file(tmp_path / "cuts" / label / f"{200 + index}.png", scene[11:98, 31:115])
    train_run(tmp_path / "run", *FOLDERS_RUN_OVERRIDES, f"data.root={tmp_path / 'chips'}")
    run_evaluate_command(tmp_path / "run", tmp_path / "out", "--root", tmp_path / "cuts")
    test_scenes, evaluated_scenes = (
        sorted(int(Path(row["path"]).stem) % 100 for row in read_csv(run / "predictions.csv"))
        for run in (tmp_path / "run", tmp_path / "out")
    )
    assert len(evaluated_scenes) == 4
    assert test_scenes == sorted(2 * evaluated_scenes)


def test_correlated_image_across_splits_is_excluded_in_training_and_evaluation(tmp_path):
    root = write_correlated_images(tmp_path / "chips", ("train/{}.png", "test/{}0.png"), 3)
    write_class_directories(root / "test", "ab", 2, shape=(64, 64))
    results = train_run(tmp_path / "run", *FOLDERS_RUN_OVERRIDES, f"data.root={root}")
    evaluation_results = run_evaluate_command(tmp_path / "run", tmp_path / "out")
    assert results.counts.test == evaluation_results["counts"]["test"] == 4
    assert len(read_csv(tmp_path / "run" / "left_out.csv")) == 6


def test_format_2_run_with_leaking_split_resumes_without_leakage(tmp_path, monkeypatch):
    root = write_correlated_images(tmp_path / "chips", ("{}.png", "{}0.png"))
    write_class_directories(root, "ab", 10, "9{}.png", (64, 64))
    options = *FOLDERS_RUN_OVERRIDES, f"data.root={root}", "trainer.max_epochs=3"
    with monkeypatch.context() as patch:
        patch.setenv("STOP", "1")
        patch.setattr("sarmtl.experiment.builder.load_chips", partial(load_chips, as_format_2=True))
        patch.setattr("sarmtl.loading.leakage.exclude_training_objects", lambda split, _: split)
        with pytest.raises(KeyboardInterrupt):
            train_run(
                tmp_path / "run", *options, "+trainer.callbacks=[{_target_:hooks.SigtermCallback}]"
            )
    results = sarmtl.fit(resume=tmp_path / "run").results
    assert (results.counts.train, len(results.history)) == (48, 3)
    assert 0 < results.counts.test < 12
    split_by_object = {}
    for row in read_csv(tmp_path / "run" / "split.csv"):
        object_key = row["path"].removeprefix(str(root))[:5]
        split_by_object.setdefault(object_key, row["part"])
        assert split_by_object[object_key] == row["part"]


@pytest.mark.parametrize("format_version", [2, 3])
def test_checkpoint_identifies_training_objects_by_group(tmp_path, format_version):
    tables = {}
    for day, first_group in ("monday", 0), ("tuesday", 1):
        paths = sorted(write_class_directories(tmp_path / day, "ab", 5).rglob("*.png"))
        groups = [f"vehicle {first_group + index}" for index in range(10)]
        tables[day] = write_table(tmp_path / f"{day}.csv", paths, groups)
    run = tmp_path / "run"
    train_run(run, *FOLDERS_RUN_OVERRIDES, f"data.root={tables['monday']}")
    if format_version == 2:  # Format 2 stores no objects, so they are read from the run's data.
        checkpoint = torch.load(run / "model.ckpt")
        del checkpoint["seen"]["objects"]
        checkpoint["seen"]["signatures"] = checkpoint["seen"]["signatures"][:, 0]
        checkpoint["reference"] |= {"grain": 1, "has_direction": False}
        torch.save(checkpoint | {"format_version": 2}, run / "model.ckpt")
    train_paths = {row["path"] for row in read_csv(run / "split.csv") if row["part"] == "train"}
    train_groups = {
        row["group"] for row in read_csv(tables["monday"]) if row["path"] in train_paths
    }
    expected = [
        row["path"] for row in read_csv(tables["tuesday"]) if row["group"] not in train_groups
    ]
    run_evaluate_command(run, tmp_path / "out", "--root", tables["tuesday"])
    assert [row["path"] for row in read_csv(tmp_path / "out" / "predictions.csv")] == expected
    transfer_options = "transfer=run", f"transfer.source={run}", "data.test_fraction=0.6"
    with pytest.raises(UserError, match="was trained on"):
        train_run(
            tmp_path / "transfer",
            *FOLDERS_RUN_OVERRIDES,
            f"data.root={tables['tuesday']}",
            *transfer_options,
        )


@pytest.mark.parametrize(
    ("train_layout", "test_layout", "expected_count"),
    [
        (("one", "{}_vv.png"), ("two", "{}_vh.png"), 2),
        (("VV", "{}.png"), ("VH", "{}.png"), 2),
        (("one", "{}_vv.png"), ("two", "{}_vv.png"), 10),  # File numbering restarts per directory.
        (("one", "{}.png"), ("two", "{}.png"), 10),
    ],
)
def test_checkpoint_identifies_training_objects_by_file_name(
    tmp_path, train_layout, test_layout, expected_count
):
    roots = [
        write_class_directories(tmp_path / root, "ab", 5, name)
        for root, name in (train_layout, test_layout)
    ]
    train_run(tmp_path / "run", *FOLDERS_RUN_OVERRIDES, f"data.root={roots[0]}")
    checkpoint = shutil.copy(tmp_path / "run" / "model.ckpt", tmp_path)
    results = run_evaluate_command(checkpoint, tmp_path / "out", "--root", roots[1])
    assert results["counts"]["test"] == expected_count


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("id,mmsi,path", r"{label}{number},{vessel},{label}\Other"),
        ("File;Group", "{label}/Other/{label}{number}.png;{vessel}"),
    ],
)
def test_table_beside_class_directories_defines_groups(tmp_path, header, row):
    rows = [header]
    for offset, label in enumerate("ab"):
        write_class_directories(tmp_path, [label], 20, f"Other/{label}{{}}.png")
        vessels = 100_000_000 + 10 * offset + np.arange(20) // 4
        rows += [
            row.format(label=label, number=index, vessel=vessels[index]) for index in range(20)
        ]
    save_file(tmp_path / "meta.csv", "\n".join(rows).encode())
    split = load_split(tmp_path, "folders")
    train_groups = {chip.group for chip in split.records(split.train)}
    test_groups = {chip.group for chip in split.records(split.test)}
    assert (len(train_groups), len(test_groups), len(train_groups | test_groups)) == (8, 2, 10)


def test_unusable_table_beside_class_directories_is_reported(tmp_path):
    write_class_directories(tmp_path, "ab", 5)
    save_file(tmp_path / "meta.csv", b"id,length\n0,100\n")
    notes = load_split(tmp_path, "folders").selection.notes
    assert any("meta.csv was not used" in str(note) for note in notes)
    save_file(tmp_path / "meta.csv", b"id,mmsi\n0,100000000\n")
    with pytest.raises(UserError, match=r"meta\.csv, line 2: matches both"):
        load_split(tmp_path, "folders")
    save_file(tmp_path / "meta.csv", b"id,mmsi\nabsent,100000000\n")
    with pytest.raises(UserError, match="no row names a chip"):
        load_split(tmp_path, "folders")


@pytest.fixture
def sample_root(tmp_path):
    generator = np.random.default_rng(0)
    combinations = product(("m1", "m2"), ("real", "synth"), (16, 17), range(3))
    for label, source, depression, azimuth in combinations:
        name = SAMPLE_NAME_PATTERN.format(label, source, depression, azimuth)
        for rendering in "qpm", "decibel":
            image = generator.integers(0, 256, (32, 32), np.uint8)
            save_file(tmp_path / "sample" / rendering / source / label / f"{name}.png", image)
    return tmp_path / "sample"


def test_unlabelled_pool_inside_root_does_not_change_test_set(sample_root):
    test_sets = []
    for pool in None, sample_root / "qpm" / "real":
        data = {"root": sample_root, "unlabelled": pool}
        split = sarmtl.datamodule(*QUICK_OVERRIDES, "protocol=sample", data=data).split
        test_sets.append([chip.path for chip in split.records(split.test)])
    assert test_sets[0] == test_sets[1]
    assert [chip.metadata["depression"] for chip in split.records(split.unlabelled)] == [16] * 6


def test_training_on_simulated_counterparts_of_test_chips_adds_note(tmp_path, sample_root):
    protocol = save_file(tmp_path / "all.yaml", b"train: {source: synth}\ntest: {source: real}")
    results = train_run(
        tmp_path / "run", *FOLDERS_RUN_OVERRIDES, f"protocol={protocol}", f"data.root={sample_root}"
    )
    evaluation_results = run_evaluate_command(tmp_path / "run", tmp_path / "out")
    note = "12 test chips have a simulated or measured twin that was trained on."
    assert note in results.notes
    assert note in evaluation_results["notes"]
    assert results.counts.test == evaluation_results["counts"]["test"] == 12
    assert results.trained_on_simulated


@pytest.mark.parametrize("correct_count", [14, 20])
def test_confidence_intervals_count_objects_not_chips(correct_count):
    task = build_tasks({"recognition": {"classes": ["a", "b"]}})["recognition"]
    predicted_classes = np.where(np.arange(20) < correct_count, 0, 1)
    probabilities = np.eye(2)[predicted_classes].repeat(5, 0)
    labels = np.zeros(100, int)
    objects = np.arange(20).repeat(5)
    _, chip_interval = score_task(task, probabilities, labels)["accuracy"]
    _, object_interval = score_task(task, probabilities, labels, objects)["accuracy"]
    assert chip_interval == pytest.approx(compute_wilson_interval(5 * correct_count, 100))
    assert object_interval == pytest.approx(compute_wilson_interval(correct_count, 20))
