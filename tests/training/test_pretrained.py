"""timm backbones, weights files, frozen backbones and layer-wise learning rates."""

import argparse
import shutil

import pytest
import timm
import torch
from helpers import QUICK_OVERRIDES, render_sample_chip, run_cli, train_run
from safetensors.torch import save_file

import sarmtl
from sarmtl.checkpoints.storage import load_network
from sarmtl.config import compose_settings
from sarmtl.errors import UserError
from sarmtl.experiment.builder import ExperimentBuilder
from sarmtl.models import BACKBONES
from sarmtl.models.backbones.compact import Compact
from sarmtl.training.optimizers import create_optimizer

TIMM_OVERRIDES = *QUICK_OVERRIDES, "model=timm", "trainer.max_epochs=1"
RESNET = "model.architecture=test_resnet"
VIT = "model.architecture=test_vit", "model.input_size=64"


def build_network(*overrides):
    builder = ExperimentBuilder(compose_settings(*TIMM_OVERRIDES, *overrides))
    return builder.build_network(), list(map(str, builder.weight_notes))


def test_probe_keeps_the_backbone_and_its_checkpoint_stands_alone(tmp_path):
    weights = timm.create_model("test_resnet").state_dict()
    weights["layer1.0.bn1.running_mean"] += 0.5
    save_file(weights, tmp_path / "weights.safetensors")
    results = train_run(
        tmp_path / "run",
        *TIMM_OVERRIDES,
        RESNET,
        f"model.weights={tmp_path / 'weights.safetensors'}",
        "transfer.freeze=true",
        "recipe.init=gaussian",
        "data.val_fraction=0.34",
        "trainer.max_epochs=2",
    )
    assert "2 unexpected keys of model.weights were ignored: fc.bias, fc.weight." in results.notes
    (tmp_path / "weights.safetensors").unlink()
    shutil.move(tmp_path / "run" / "model.ckpt", tmp_path / "sent.ckpt")
    trained = load_network(tmp_path / "sent.ckpt")[0].backbone.net.state_dict()
    first_kernel = "conv1.0.weight"
    assert torch.allclose(trained.pop(first_kernel), weights[first_kernel].sum(1, keepdim=True))
    assert all(torch.equal(tensor, weights[name]) for name, tensor in trained.items())


def test_vit_trains_with_every_task(tmp_path):
    results = train_run(tmp_path, *TIMM_OVERRIDES, *VIT, "loss.azimuth=1", "data.crop=44")
    assert results.iou["target"] is not None
    assert results.azimuth["mean_error"] is not None
    chip = render_sample_chip()[0]
    assert sarmtl.load(tmp_path).predict(chip)[0].mask.shape == chip.shape


@pytest.mark.slow
def test_vit_is_exported(tmp_path):
    train_run(tmp_path / "run", *TIMM_OVERRIDES, *VIT)
    run_cli("export", tmp_path / "run", "--out", tmp_path / "vit.onnx")
    assert (tmp_path / "vit.onnx").stat().st_size > 1e6


def test_wrapped_vit_weights_are_matched_resized_and_reported(tmp_path):
    source = timm.create_model("test_vit", num_classes=0).state_dict()
    del source["norm.bias"]
    source["pos_embed"][:, 1:] = 0.25
    wrapped = {f"module.encoder.{name}": tensor for name, tensor in source.items()}
    wrapped["module.decoder.weight"] = torch.zeros(2)
    torch.save({"model": wrapped, "args": argparse.Namespace(lr=1)}, tmp_path / "mae.pth")
    network, notes = build_network(*VIT, f"model.weights={tmp_path / 'mae.pth'}")
    transformer = network.backbone.net
    assert torch.equal(transformer.blocks[2].mlp.fc1.weight, source["blocks.2.mlp.fc1.weight"])
    assert torch.allclose(transformer.pos_embed[0, 1:], torch.full((16, 64), 0.25))
    assert notes == [
        "1 keys are missing from model.weights, and start random: net.norm.bias.",
        "1 unexpected keys of model.weights were ignored: model.module.decoder.weight.",
    ]


@pytest.mark.parametrize(
    ("create_content", "message"),
    [
        (lambda _: timm.create_model("test_vit").state_dict(), "has only 0 of the backbone's"),
        (lambda weights: {"teacher": weights, "student": weights}, "several networks"),
        (lambda weights: weights | {"bn1.bias": torch.zeros(3)}, r"bn1.bias has the shape \(3,\)"),
        (lambda weights: weights | {"bn1.bias": weights["bn1.bias"] / 0}, "NaN"),
        (lambda _: torch.nn.Linear(1, 1), "objects other than weights"),
    ],
)
def test_unsuitable_weights_file_is_rejected(tmp_path, create_content, message):
    torch.save(create_content(timm.create_model("test_resnet").state_dict()), tmp_path / "w.pth")
    with pytest.raises(UserError, match=message):
        build_network(RESNET, f"model.weights={tmp_path / 'w.pth'}")


def test_layer_decay_scales_the_rate_of_each_block():
    network, _ = build_network(*VIT)
    recipe = compose_settings(*TIMM_OVERRIDES, "recipe.layer_decay=0.5").recipe
    optimizer = create_optimizer(network, network, recipe, "32-true")
    rates = {tensor: group["lr"] for group in optimizer.param_groups for tensor in group["params"]}
    transformer = network.backbone.net
    assert len(rates) == len(list(network.parameters()))
    assert rates[network.get_output_layer("recognition").weight] == recipe.lr
    block_rates = [rates[block.mlp.fc1.weight] / recipe.lr for block in transformer.blocks]
    assert block_rates == [2**-6, 2**-5, 2**-4, 2**-3, 2**-2, 2**-1]
    assert rates[transformer.pos_embed] == recipe.lr * 2**-7


@pytest.mark.parametrize(("overrides", "expected_size"), [((), 7), (("+model.crop_size=9",), 9)])
def test_backbone_keeps_its_own_crop_size(monkeypatch, overrides, expected_size):
    def create_backbone(crop_size=7, **_options):
        return Compact(width=crop_size)

    monkeypatch.setitem(BACKBONES, "timm", create_backbone)
    network, _ = build_network(*overrides)
    assert network.backbone.channels[0] == 2 * expected_size
