"""Tests of transfer learning from Inception-v3 weights, pre-training and earlier runs."""

import pytest
import torch
from helpers import QUICK_OVERRIDES, build_test_network, run_cli, train_run, write_class_directories
from safetensors.torch import save_file
from torch.nn.functional import cosine_similarity

from sarmtl.checkpoints.storage import load_network
from sarmtl.errors import UserError
from sarmtl.io.storage import read_csv
from sarmtl.training.transfer import load_inception_stem

TAI_SARNET_OVERRIDES = (
    *QUICK_OVERRIDES,
    "experiment=soc_tai",
    "data.crop=48",
    "trainer.max_epochs=1",
)
INCEPTION_STEM_SHAPES = {
    "1a_3x3": (32, 3, 3, 3),
    "2a_3x3": (32, 32, 3, 3),
    "2b_3x3": (64, 32, 3, 3),
    "3b_1x1": (80, 64, 1, 1),
}


def create_stem_weights():
    """Return random weights with the shapes of the Inception-v3 stem."""
    weights = {}
    for layer, shape in INCEPTION_STEM_SHAPES.items():
        weights[f"Conv2d_{layer}.conv.weight"] = torch.randn(shape)
        for name in ("weight", "bias", "running_mean", "running_var"):
            weights[f"Conv2d_{layer}.bn.{name}"] = torch.ones(shape[0])
    return weights


def test_frozen_inception_stem_copies_weights_and_updates_batch_norm_statistics(tmp_path):
    weights = create_stem_weights()
    save_file(weights, tmp_path / "stem.safetensors")
    train_run(
        tmp_path / "run",
        *TAI_SARNET_OVERRIDES,
        "transfer=imagenet",
        f"transfer.source={tmp_path / 'stem.safetensors'}",
        "transfer.freeze=true",
    )
    first_stage, second_stage = load_network(tmp_path / "run")[0].backbone.stages
    assert torch.equal(
        first_stage[0][0].weight, weights["Conv2d_1a_3x3.conv.weight"].sum(1, keepdim=True)
    )
    assert torch.equal(second_stage[1][0].weight, weights["Conv2d_3b_1x1.conv.weight"])
    assert (first_stage[0][1].running_mean != 1).all()


def test_adapted_stem_keeps_filter_directions_and_rescales_norms(tmp_path):
    weights = create_stem_weights()
    pattern = torch.randn(3, 3)
    weights["Conv2d_1a_3x3.conv.weight"][0] = torch.stack([pattern, -pattern, 0 * pattern])
    weights["Conv2d_2a_3x3.conv.weight"][0] = 0
    save_file(weights, tmp_path / "stem.safetensors")
    network = build_test_network("tai_sarnet")
    initial_network = build_test_network("tai_sarnet")
    load_inception_stem(network, str(tmp_path / "stem.safetensors"), freeze=False, adapt=True)
    first_filters, second_filters = (
        block[0].weight.flatten(1) for block in network.backbone.stages[0][:2]
    )
    # The RGB channels of filter 0 sum to zero, so summing them would lose the pattern.
    assert abs(cosine_similarity(first_filters[0], pattern.flatten(), 0)) > 0.999
    source_filters = weights["Conv2d_2a_3x3.conv.weight"].flatten(1)
    assert (cosine_similarity(second_filters[1:], source_filters[1:]) > 0.999).all()
    initial_filters = initial_network.backbone.stages[0][1][0].weight.flatten(1)
    torch.testing.assert_close(second_filters.norm(dim=1), 0.4 * initial_filters.norm(dim=1))
    assert not network.backbone.stages[0][1][1].bias.any()
    third_filters = network.backbone.stages[0][2][0].weight
    assert torch.equal(third_filters, initial_network.backbone.stages[0][2][0].weight)


def test_pretrain_experiment_on_custom_data_is_valid_transfer_source(tmp_path):
    data_options = (
        f"data.root={write_class_directories(tmp_path / 'own', 'abcd', 3)}",
        "protocol=folders",
    )
    train_run(
        tmp_path / "source",
        "experiment=pretrain",
        *QUICK_OVERRIDES,
        *data_options,
        "model=compact_small",
    )
    transfer_options = "transfer=run", f"transfer.source={tmp_path / 'source'}"
    results = train_run(tmp_path / "run", *QUICK_OVERRIDES, "experiment=fast", *transfer_options)
    assert results.transfer["classes"] == list("abcd")


@pytest.mark.parametrize("invalid_bias", [None, torch.zeros(3)])
def test_missing_or_misshapen_stem_weight_is_rejected(tmp_path, invalid_bias):
    weights = create_stem_weights() | {"Conv2d_2b_3x3.bn.bias": invalid_bias}
    torch.save(
        {name: tensor for name, tensor in weights.items() if tensor is not None},
        tmp_path / "stem.pth",
    )
    with pytest.raises(UserError, match=r"Conv2d_2b_3x3\.bn\.bias"):
        train_run(
            tmp_path / "run",
            *TAI_SARNET_OVERRIDES,
            "transfer=imagenet",
            f"transfer.source={tmp_path / 'stem.pth'}",
        )


def test_sar_source_is_pretrained_once_and_other_classes_are_scored_separately(tmp_path, caplog):
    options = (
        *QUICK_OVERRIDES,
        "protocol=soc",
        "data.simulated_chips=3",
        "transfer=sar",
        "transfer.epochs=1",
    )
    first = train_run(tmp_path / "a", *options)
    second = train_run(tmp_path / "b", *options, "seed=1", "data.per_class=1")
    assert first["transfer"] == second["transfer"]
    assert caplog.text.count("Pre-training") == 1
    outside_accuracies = [
        group["accuracy"]
        for name, group in first["by_class"].items()
        if name not in ("BMP2", "BTR70", "T72")
    ]
    assert first["accuracy_outside_source"] == pytest.approx(sum(outside_accuracies) / 7)
    scratch = train_run(tmp_path / "c", *options, "transfer=none")
    run_cli("report", tmp_path / "a", tmp_path / "c", "--out", tmp_path / "t.csv")
    outside_rows = [
        row
        for row in read_csv(tmp_path / "c" / "predictions.csv")
        if row["label"] not in first["transfer"]["classes"]
    ]
    expected = sum(row["predicted"] == row["label"] for row in outside_rows) / len(outside_rows)
    reported_accuracies = [
        float(row["accuracy_outside_source_mean"]) for row in read_csv(tmp_path / "t.csv")
    ]
    assert reported_accuracies == pytest.approx([sum(outside_accuracies) / 7, expected])
    assert scratch["accuracy_outside_source"] is None


def test_hybrid_source_includes_optical_classes(tmp_path):
    optical_root = write_class_directories(
        tmp_path / "optical", ["lake", "forest"], 3, shape=(80, 80, 3)
    )
    results = train_run(
        tmp_path / "run",
        *QUICK_OVERRIDES,
        "transfer=hybrid",
        f"transfer.optical={optical_root}",
        "transfer.epochs=1",
    )
    assert results["transfer"]["classes"] == [
        "BMP2",
        "BTR70",
        "T72",
        "optical forest",
        "optical lake",
    ]


def test_transfer_from_run_reuses_backbone_with_new_head(tmp_path, trained_run):
    options = *QUICK_OVERRIDES, "protocol=eoc_d", "transfer=run", f"transfer.source={trained_run}"
    train_run(tmp_path / "frozen", *options, "transfer.freeze=true")
    source_network, tuned_network = (
        load_network(run)[0] for run in (trained_run, tmp_path / "frozen")
    )
    torch.testing.assert_close(
        tuned_network.backbone.state_dict(), source_network.backbone.state_dict(), atol=0, rtol=0
    )
    assert len(tuned_network.spec.classes) == 4
    with pytest.raises(UserError, match="do not fit"):
        train_run(tmp_path / "wider", *options, "model.widths=[16,32,48]")


def test_source_trained_on_test_chips_is_rejected(tmp_path, trained_run, mstar_directory):
    split_template = "{depressions: [%d], serials: {BMP2: [9563], T72: [132]}}"
    (tmp_path / "swapped.yaml").write_text(
        f"train: {split_template % 15}\ntest: {split_template % 17}\n"
    )
    with pytest.raises(UserError, match="40 of this run's test chips"):
        train_run(
            tmp_path / "run",
            *QUICK_OVERRIDES,
            f"protocol={tmp_path / 'swapped.yaml'}",
            f"data.root={mstar_directory / 'chips'}",
            "transfer=run",
            f"transfer.source={trained_run}",
        )
