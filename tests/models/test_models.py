"""Tests of backbones, heads, layers and model cost."""

import pytest
import torch
from helpers import build_test_network, compose_config
from torch import nn

from sarmtl.checkpoints.storage import TrainingProvenance
from sarmtl.data.duplicates.matching import ImageFingerprints
from sarmtl.errors import UserError
from sarmtl.evaluation.cost import measure_cost
from sarmtl.inference.model import Model
from sarmtl.inference.runner import fold_batch_norm
from sarmtl.models import BACKBONES
from sarmtl.models.backbones.tai_sarnet import MERGES, AtrousInception
from sarmtl.models.heads.decoder import _pad_or_crop_centred
from sarmtl.models.layers.pooling import MaxPool, make_average_pool_inputs_contiguous
from sarmtl.tasks import View, build_tasks
from sarmtl.tasks.tta import average_views


def count_parameters_and_buffers(module):
    """Count as the TAI-SARNet paper does, including batch normalisation statistics."""
    state = module.state_dict()
    return sum(tensor.numel() for name, tensor in state.items() if "num_batches" not in name)


@pytest.mark.parametrize("name", BACKBONES)
def test_every_backbone_supports_both_heads(name):
    network = build_test_network(
        crop=88, mask_label_count=3, **compose_config(f"model={name}").model
    )
    chips = torch.rand(2, 1, 88, 88)
    class_logits, mask_logits = network(chips).values()
    assert (class_logits.shape, mask_logits.shape) == ((2, 10), (2, 3, 88, 88))
    (class_logits.square().sum() + mask_logits.square().sum()).backward()
    assert all(parameter.grad is not None for parameter in network.parameters())
    with torch.no_grad():
        assert (
            tuple(feature_map.shape[1] for feature_map in network.backbone(chips))
            == network.backbone.channels
        )
        assert torch.allclose(
            fold_batch_norm(network)(chips)["recognition"],
            network.eval()(chips)["recognition"],
            atol=1e-3,
        )
        assert network.backbone(chips[..., :64, :64])[-1].numel()


@pytest.mark.parametrize(
    ("options", "expected_count"),
    [
        ({"modules": 0}, 221_338),
        ({}, 653_818),
        ({"modules": 2}, 1_077_082),
        ({"modules": 3}, 1_500_346),
        ({"merge": "concatenate"}, 1_317_370),
    ],
)
def test_tai_sarnet_parameter_counts_match_paper(options, expected_count):
    assert (
        count_parameters_and_buffers(build_test_network("tai_sarnet", **options)) == expected_count
    )


def test_tai_sarnet_module_and_trainable_parameter_counts():
    network = build_test_network("tai_sarnet")
    (module,) = (layer for layer in network.modules() if isinstance(layer, AtrousInception))
    assert count_parameters_and_buffers(module) == 395_616
    assert sum(parameter.numel() for parameter in network.parameters()) == 651_290


@pytest.mark.parametrize(
    ("merge", "reduce"),
    {
        "add": torch.sum,
        "multiply": torch.prod,
        "average": torch.mean,
        "minimum": torch.amin,
        "maximum": torch.amax,
    }.items(),
)
def test_merge_matches_torch_reduction(merge, reduce):
    feature_maps = torch.rand(4, 2, 3, 5, 5)
    assert torch.allclose(MERGES[merge](list(feature_maps)), reduce(feature_maps, 0), atol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"dilation": 8}, "leaves no output"), ({"merge": "max"}, "maximum"), ({"depth": 2}, "depth")],
)
def test_invalid_tai_sarnet_options_are_rejected(options, message):
    with pytest.raises(UserError, match=message):
        build_test_network("tai_sarnet", **options)


@pytest.mark.parametrize("name", ["multi_task", "tai_sarnet", "compact", "lenet", "aconvnets"])
def test_skip_connections_are_spatially_aligned(name):
    """Check that each cell's receptive field is centred on the pixels decoded from that cell."""
    backbone = build_test_network(name, 88).backbone.eval()
    for module in backbone.modules():
        for key, child in module.named_children():
            if isinstance(child, nn.MaxPool2d):
                setattr(module, key, nn.AvgPool2d(child.kernel_size, child.stride))
            elif isinstance(child, nn.Conv2d):
                nn.init.constant_(child.weight, 1 / child.weight[0].numel())
                child.bias = None
    chip = torch.ones(1, 1, 88, 88, requires_grad=True)
    for feature_map, stride in zip(backbone(chip), backbone.strides, strict=True):
        cell_index = 44 // stride
        (gradient,) = torch.autograd.grad(
            _pad_or_crop_centred(feature_map, 88 // stride)[..., cell_index, cell_index].sum(),
            chip,
            retain_graph=True,
        )
        receptive_field_centre = (
            gradient.sum((0, 1, 2)) * torch.arange(0.5, 88)
        ).sum() / gradient.sum()
        assert abs(receptive_field_centre - (cell_index + 0.5) * stride) <= stride / 2


@pytest.mark.parametrize("kernel_size", [2, 3])
@pytest.mark.parametrize("size", [8, 11])
def test_max_pool_matches_torch_max_pool(kernel_size, size):
    inputs = torch.randn(2, 3, size, size)
    assert torch.equal(MaxPool(kernel_size)(inputs), nn.MaxPool2d(kernel_size, 2)(inputs))


@pytest.mark.parametrize("crop_size", [32, 50, 70, 100])
def test_compact_masks_match_crop_size(crop_size):
    network = build_test_network("compact", crop_size, 3)
    mask_logits = network(torch.rand(2, 1, crop_size, crop_size))["segmentation"]
    assert mask_logits.shape[2:] == (crop_size, crop_size)


@pytest.mark.parametrize("scaling_options", [{}, {"despike": True, "floor": 0.5}])
def test_output_is_gain_invariant_and_finite_for_zero_input(scaling_options):
    network = build_test_network("multi_task", spec={"scaling": scaling_options}).eval()
    chips = torch.rand(2, 1, 64, 64)
    assert torch.allclose(
        network(chips * 1e-6)["recognition"], network(chips * 1e4)["recognition"], atol=1e-4
    )
    assert network(chips * 0)["recognition"].isfinite().all()


def test_mirror_averaging_is_mean_of_both_views():
    network = build_test_network("multi_task", mask_label_count=3).eval()
    chips = torch.rand(2, 1, 64, 64)
    outputs = network(chips)
    mirrored_outputs = network(chips.flip(3))
    mean_outputs = average_views(
        network, build_tasks(network.spec.tasks), chips, [View(), View(mirrored=True)]
    )
    assert not torch.allclose(outputs["recognition"], mirrored_outputs["recognition"], atol=1e-4)
    mirrored_outputs["segmentation"] = mirrored_outputs["segmentation"].flip(3)
    torch.testing.assert_close(
        mean_outputs, {task: (outputs[task] + mirrored_outputs[task]) / 2 for task in outputs}
    )


@pytest.mark.parametrize(
    "name", ["multi_task", "tai_sarnet", "compact", "lenet", "aconvnets", "mobilenet"]
)
def test_every_input_channel_affects_both_heads(name):
    network = build_test_network(name, mask_label_count=3, spec={"in_channels": 4}).eval()
    chips = torch.rand(2, 4, 64, 64, requires_grad=True)
    for output in network(chips).values():
        (gradient,) = torch.autograd.grad(output.square().sum(), chips, retain_graph=True)
        assert gradient.abs().sum((0, 2, 3)).all()


def test_guarded_average_pools_receive_contiguous_input():
    network = build_test_network("tai_sarnet").to(memory_format=torch.channels_last).eval()
    chips = torch.rand(2, 1, 64, 64)
    expected_logits = network(chips)["recognition"]
    contiguity_flags = []
    make_average_pool_inputs_contiguous(network)
    (pool,) = (layer for layer in network.modules() if isinstance(layer, nn.AvgPool2d))
    pool.register_forward_hook(
        lambda _, inputs, output: contiguity_flags.append(inputs[0].is_contiguous())
    )
    assert torch.allclose(network(chips)["recognition"], expected_logits, atol=1e-5)
    assert contiguity_flags == [True]


def wrap_in_model(module):
    provenance = TrainingProvenance(
        "soc", simulated=True, trained_images=ImageFingerprints.create_blank()
    )
    return Model(module, provenance, "cpu")


def test_lenet_parameters_and_flops_match_paper():
    lenet = build_test_network("lenet", widths=[32, 64], dense=[100])
    cost = measure_cost(wrap_in_model(lenet))
    multiplication_count = 60**2 * 25 * 32 + 26**2 * 25 * 32 * 64 + 13**2 * 64 * 100 + 100 * 10
    assert (cost["parameters"], cost["flops"]) == (1_134_806, 2 * multiplication_count)


def test_flops_include_dilated_convolutions():
    model = wrap_in_model(build_test_network("tai_sarnet"))
    stem_multiplications = 9 * 32 * (31**2 + 29**2 * (32 + 64)) + 14**2 * 64 * 80
    module_multiplications = 14**2 * (9 * (80 * 192 + 2 * 64 * 96 + 96 * 96) + 192 * 2 * (96 + 64))
    head_multiplications = 6**2 * 9 * 96 * 256 + 256 * 10
    multiplication_count = stem_multiplications + module_multiplications + head_multiplications
    assert measure_cost(model)["flops"] == 2 * multiplication_count
