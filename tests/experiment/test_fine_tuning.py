"""`transfer=finetune`, and training without a test split."""

import shutil

import numpy as np
import pytest
import torch
from helpers import QUICK_OVERRIDES, REPOSITORY, run_cli, train_run, write_class_directories

import sarmtl
from sarmtl.checkpoints.storage import load_network
from sarmtl.errors import UserError

SHORT_OVERRIDES = (
    "recipe.least_crops=0",
    "trainer.max_epochs=1",
    "trainer.enable_progress_bar=false",
    "trainer.accelerator=cpu",
)
ADD_CLASS_PROTOCOL = """
train: {depressions: [17], serials: {BTR70: [c71]}}
test: {depressions: [15], serials: {BMP2: [9563], BTR70: [c71], T72: [132]}}
"""


@pytest.fixture(scope="module")
def source_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("source")
    write_class_directories(directory / "old", ["BRDM_2", "b"], 6)
    overrides = f"data.root={directory / 'old'}", "protocol=folders", "recipe.exponent=1"
    train_run(directory / "run", *QUICK_OVERRIDES, *overrides, "experiment=fast", "model.width=4")
    shutil.copy(directory / "run" / "model.ckpt", directory / "alone.ckpt")
    return directory


def run_fine_tuning(run, checkpoint, root, *overrides):
    transfer = "transfer=finetune", f"transfer.source={checkpoint}"
    return train_run(run, *SHORT_OVERRIDES, *transfer, f"data.root={root}", *overrides)


def test_heads_are_kept_and_classes_are_matched_by_name(tmp_path, source_directory):
    root = write_class_directories(tmp_path / "new", ["a", "b", "brdm2"], 5)
    overrides = "transfer.lr_factor=1e-9", "transfer.min_class_size=2"
    results = run_fine_tuning(tmp_path / "run", source_directory / "alone.ckpt", root, *overrides)
    assert results.classes == ["BRDM_2", "b", "a"]
    source_network, network = (
        load_network(source_directory / "run")[0],
        load_network(tmp_path / "run")[0],
    )
    assert network.spec.model == source_network.spec.model
    assert (network.spec.crop, network.spec.scaling.exponent) == (32, 1)
    source_weight = source_network.get_output_layer("recognition").weight
    assert torch.allclose(network.get_output_layer("recognition").weight[:2], source_weight)

    old_chips = "--root", source_directory / "old", "--protocol", "folders", "--no-adjust"
    run_cli("evaluate", tmp_path / "run", *old_chips, "--out", tmp_path / "evaluated")
    left_out = (tmp_path / "evaluated" / "left_out.csv").read_text()
    assert left_out.count("that the model was trained on") == 10


def test_one_class_is_added_without_changing_features_or_familiarity(tmp_path, source_directory):
    root = write_class_directories(tmp_path / "new", "c", 5)
    results = run_fine_tuning(tmp_path / "run", source_directory / "alone.ckpt", root)
    assert results.classes == ["BRDM_2", "b", "c"]
    before, after = sarmtl.load(source_directory / "run"), sarmtl.load(tmp_path / "run")
    assert np.array_equal(
        before.features(source_directory / "old"), after.features(source_directory / "old")
    )
    crops = np.random.default_rng(0).random((8, 1, 32, 32), np.float32)
    assert (after.run(crops)["familiarity"] >= before.run(crops)["familiarity"] - 1e-6).all()
    assert after.ood_detector.min_familiarity == before.ood_detector.min_familiarity
    assert set(after.ood_detector.replay_labels.tolist()) == {0, 1, 2}


@pytest.mark.slow
def test_absent_classes_are_retained_while_a_new_one_is_learnt(tmp_path):
    simulated = "data.root=simulated", "data.simulated_chips=80", "recipe.crops_per_class=160"
    schedule = *simulated, *SHORT_OVERRIDES, "trainer.max_epochs=6", "experiment=fast"
    source = train_run(
        tmp_path / "source", *schedule, "protocol=three_class", "data.unknown_classes=BTR70"
    )
    protocol = tmp_path / "add.yaml"
    protocol.write_text(ADD_CLASS_PROTOCOL)
    transfer = "transfer=finetune", f"transfer.source={tmp_path / 'source'}"
    results = train_run(tmp_path / "run", *schedule, *transfer, f"protocol={protocol}")
    for name, scores in source.by_class.items():
        assert results.by_class[name].accuracy > scores.accuracy - 0.15
    assert results.by_class["BTR70"].accuracy > 0.7


def test_test_classes_need_training_chips_unless_the_run_fine_tunes(tmp_path):
    (tmp_path / "add.yaml").write_text(ADD_CLASS_PROTOCOL)
    with pytest.raises(UserError, match=r"no training chips:\s+- BMP2\s+- T72"):
        sarmtl.datamodule(*QUICK_OVERRIDES, f"protocol={tmp_path / 'add.yaml'}")


def test_source_without_stored_features_needs_every_class(tmp_path):
    root = write_class_directories(tmp_path / "new", "cd", 5, shape=(64, 64))
    with pytest.raises(UserError, match="no training chips of BMP2, BTR70, T72"):
        run_fine_tuning(tmp_path / "run", REPOSITORY / "tests/stored/format-2/finished", root)


def test_run_without_test_split_says_that_it_has_no_score(
    tmp_path, source_directory, report_rendering
):
    root = write_class_directories(tmp_path / "new", ["b", "BRDM_2"], 3)
    results = run_fine_tuning(
        tmp_path / "run", source_directory / "run", root, "data.test_fraction=0"
    )
    assert (results.counts.train, results.counts.test, results.accuracy) == (6, 0, None)
    assert "the run has no score" in (tmp_path / "run" / "report.html").read_text()
    assert any("only the output layer was trained" in note for note in results.notes)
    assert len(sarmtl.load(tmp_path / "run").predict(root, adjust=False)) == 6
    run_cli("report", tmp_path / "run", source_directory / "run", "--out", tmp_path / "table.md")
    assert "the run has no score" in (tmp_path / "table.md").read_text()
