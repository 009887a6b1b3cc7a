"""`model.pipeline`, and prediction on whole stacks of arrays."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pytest
import torch
from helpers import render_sample_chip
from torch import nn

import sarmtl
from sarmtl import hardware
from sarmtl.data.cropping import crop_centre
from sarmtl.errors import UserError
from sarmtl.inference import image_batches
from sarmtl.models.heads import LastFeatureHead


@pytest.fixture(name="model")
def load_cpu_model(trained_run):
    return sarmtl.load(trained_run, "cpu")


@pytest.fixture(scope="module")
def chip_stack():
    return np.stack([render_sample_chip(index)[0] for index in range(8)])


def create_crop_tensor(model, chip_stack):
    return torch.tensor(crop_centre(chip_stack, model.crop)[:, None]).float()


def assert_predictions_equal(actual_predictions, expected_predictions):
    for actual, expected in zip(actual_predictions, expected_predictions, strict=True):
        assert (actual.label, actual.status) == (expected.label, expected.status)
        assert actual.adjusted == expected.adjusted
        assert actual.probabilities == pytest.approx(expected.probabilities, abs=1e-4)
        assert actual.image.dtype == expected.image.dtype
        np.testing.assert_array_equal(actual.image, expected.image)
        assert np.mean(actual.mask != expected.mask) < 1e-3


@pytest.mark.parametrize("is_transposed", [False, True])
def test_pipeline_equals_exact_prediction(model, chip_stack, is_transposed):
    model.spec = model.network.spec = model.spec.model_copy(update={"transposed": is_transposed})
    crops = create_crop_tensor(model, chip_stack)
    with torch.inference_mode():
        outputs = model.pipeline(crops)
    for row, prediction in enumerate(model.predict(crops, adjust=False, exact=True)):
        assert outputs["recognition"][row].max() == pytest.approx(prediction.confidence, abs=1e-5)
        assert prediction.label in ("", model.classes[outputs["class_index"][row]])
        assert ("ok", "unfamiliar", "no_target")[outputs["status"][row]] == prediction.status
        if prediction.label:
            np.testing.assert_array_equal(outputs["segmentation"][row], prediction.mask)


def test_pipeline_runs_on_the_meta_device_and_leaves_no_hook(model):
    pipeline = model.pipeline.to("meta")
    crops = torch.empty(3, 1, model.crop, model.crop, device="meta")
    outputs = pipeline(crops, torch.empty(3, device="meta"))
    assert outputs.keys() == {"class_index", "recognition", "segmentation", "status", "familiarity"}
    assert all(output.is_meta and len(output) == 3 for output in outputs.values())
    assert not any(layer._forward_hooks or layer._forward_pre_hooks for layer in pipeline.modules())


@pytest.mark.slow
def test_pipeline_is_exportable(model, chip_stack):
    crops = create_crop_tensor(model, chip_stack)
    batch_axis = {0: torch.export.Dim.DYNAMIC}
    program = torch.export.export(model.pipeline, (crops[:3],), dynamic_shapes=(batch_axis,))
    torch.testing.assert_close(program.module()(crops), model.pipeline(crops))


def test_threshold_buffers_determine_the_status(model, chip_stack):
    assert "status_head.min_familiarity" in model.pipeline.state_dict()
    assert "ok" in {prediction.status for prediction in model.predict(chip_stack)}
    model.pipeline.status_head.min_familiarity.fill_(2)
    assert "ok" not in {prediction.status for prediction in model.predict(chip_stack)}


def test_pipeline_rejects_other_sizes(model):
    with pytest.raises(UserError, match=r"must have the shape \(N, 1, "):
        model.pipeline(torch.ones(2, 1, 200, 200))


@pytest.mark.parametrize("has_bfloat16", [False, True])
def test_uncertain_chips_get_the_exact_probabilities(model, chip_stack, monkeypatch, has_bfloat16):
    monkeypatch.setattr(hardware, "has_bfloat16", lambda _: has_bfloat16)
    model.pipeline.status_head.temperature.fill_(20)  # Every chip becomes uncertain.
    model.pipeline.status_head.min_contrast.zero_()
    crops = create_crop_tensor(model, chip_stack)
    with torch.inference_mode():
        actual, expected = model.pipeline(crops, exact=False), model.pipeline(crops)
    for name in "recognition", "class_index", "status":
        torch.testing.assert_close(actual[name], expected[name])


def test_threads_run_the_network_simultaneously(model, chip_stack):
    barrier = Barrier(2, timeout=30)

    def wait_for_other_thread(*_):
        barrier.wait()

    expected = [model.features(chip) for chip in chip_stack[:2]]
    precision = torch.backends.cudnn.conv.fp32_precision
    model.network.backbone.register_forward_hook(wait_for_other_thread)
    with ThreadPoolExecutor(2) as executor:
        actual = list(executor.map(model.features, chip_stack[:2]))
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert torch.backends.cudnn.conv.fp32_precision == precision


def test_features_are_the_input_of_a_nested_output_layer():
    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.stages = nn.ModuleList([nn.Linear(4, 5), nn.Linear(5, 2)])

        def forward(self, feature_map):
            hidden = self.stages[0](feature_map.mean((2, 3)))
            return 2 * self.stages[1](hidden.to(self.stages[1].weight.dtype))

    head = LastFeatureHead(Classifier())
    maps = [torch.rand(3, 4, 2, 2)]
    output, features = head.compute_output_and_features(None, maps)
    torch.testing.assert_close(output, head(None, maps))
    torch.testing.assert_close(output, 2 * head.output_layer(features))


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float64])
@pytest.mark.parametrize("has_nodata_edge", [False, True])
def test_stack_equals_chips_decoded_separately(
    model, chip_stack, monkeypatch, dtype, has_nodata_edge
):
    stack = (chip_stack / chip_stack.max() * 255).astype(dtype)
    stack[1] = np.roll(stack[1], (25, -30), (0, 1))  # It needs an adjustment.
    if has_nodata_edge:
        stack[2, :, :5] = 255 if dtype == np.uint8 else 65535
    from_stack, from_list = model.predict(stack), model.predict(list(stack))
    monkeypatch.setattr(image_batches, "convert_plain_stack", lambda *_: None)
    expected = model.predict(stack)
    assert "centred" in expected[1].adjusted
    assert_predictions_equal(from_stack, expected)
    assert_predictions_equal(from_list, expected)


def test_plain_stack_is_not_decoded_per_chip(model, chip_stack, monkeypatch):
    monkeypatch.delattr(image_batches, "read_image")
    assert len(model.predict(torch.tensor(chip_stack))) == len(chip_stack)


def test_generator_may_reuse_its_buffer(model, chip_stack):
    def generate_chips():
        buffer = np.empty_like(chip_stack[0])
        for chip in chip_stack:
            buffer[:] = chip
            yield buffer

    assert_predictions_equal(model.predict(generate_chips()), model.predict(chip_stack))
