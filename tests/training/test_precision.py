"""Tests of precision, gradient clipping, gradient accumulation and the Muon optimiser."""

import hooks
import numpy as np
import pytest
import torch
from helpers import QUICK_OVERRIDES, train_run, write_class_directories
from torch.utils._python_dispatch import TorchDispatchMode

import sarmtl
from sarmtl.errors import UserError
from sarmtl.training.muon import Muon, orthogonalise_matrix

OPTIMISERS = ["muon", "adamw", "adam", "rmsprop", "sgd"]
SMALL_MODEL_OVERRIDES = (
    *QUICK_OVERRIDES,
    "model.widths=[16,16,16]",
    "model.head_width=16",
    "recipe.batch_size=6",
)
RECORD_GRADIENTS_OVERRIDE = "+trainer.callbacks=[{_target_: hooks.GradientNormRecorder}]"
PRECISION_OVERRIDES = {
    "32-true": "trainer.precision=32",
    "bf16-mixed": "trainer.precision=bf16-mixed",
    "16-mixed": "+trainer.plugins=[{_target_: hooks.create_cpu_float16_plugin}]",
}


@pytest.mark.parametrize("precision", PRECISION_OVERRIDES)
@pytest.mark.parametrize("optimiser", OPTIMISERS)
@pytest.mark.slow
def test_optimiser_trains_with_gradient_clipping_and_accumulation(tmp_path, optimiser, precision):
    options = (
        "trainer.gradient_clip_val=0.5",
        "trainer.accumulate_grad_batches=2",
        RECORD_GRADIENTS_OVERRIDE,
    )
    results = train_run(
        tmp_path,
        *SMALL_MODEL_OVERRIDES,
        *options,
        f"recipe.optimizer={optimiser}",
        PRECISION_OVERRIDES[precision],
        "trainer.max_epochs=5",
    )
    assert results["precision"] == precision
    if precision == "16-mixed":  # The gradient scaler skips steps that overflow.
        assert len(hooks.GRADIENT_NORMS) < 10
    else:
        assert len(hooks.GRADIENT_NORMS) == 10
    assert max(hooks.GRADIENT_NORMS) == pytest.approx(0.5, rel=1e-3)
    assert results["history"][-1]["train_loss"] < results["history"][0]["train_loss"]


def test_float16_passes_unscaled_gradients_to_muon(tmp_path):
    gradient_norms = []
    for precision in ("32-true", "16-mixed"):
        train_run(
            tmp_path / precision,
            *SMALL_MODEL_OVERRIDES,
            "recipe.lr=1e-9",
            "trainer.max_epochs=4",
            PRECISION_OVERRIDES[precision],
            RECORD_GRADIENTS_OVERRIDE,
        )
        gradient_norms.append(hooks.GRADIENT_NORMS[-1])
    assert gradient_norms[1] == pytest.approx(gradient_norms[0], rel=0.1)


def test_clipping_by_value_bounds_gradient_norm(tmp_path):
    options = "trainer.gradient_clip_val=1e-6", "+trainer.gradient_clip_algorithm=value"
    results = train_run(
        tmp_path,
        *SMALL_MODEL_OVERRIDES,
        *options,
        "trainer.precision=bf16-mixed",
        RECORD_GRADIENTS_OVERRIDE,
    )
    assert 1e-5 < max(hooks.GRADIENT_NORMS) <= 1e-6 * results["parameters"] ** 0.5


@pytest.mark.parametrize(
    "overrides",
    [
        "trainer.precision=64",
        "trainer.precision=bf16-true",
        "trainer.precision=16-true",
        "trainer.precision=transformer-engine",
        "trainer.gradient_clip_val=-1",
        "trainer.accumulate_grad_batches=0",
        "trainer.accumulate_grad_batches=2 compile=reduce-overhead",
        "trainer.accumulate_grad_batches=2 compile=max-autotune",
        "trainer.accelerator=tpu",
        "recipe.least_crops=100000000000",
        "recipe.crops_per_class=9000000",
    ],
)
def test_unsupported_training_setting_is_named_in_error(tmp_path, overrides):
    with pytest.raises(UserError, match=overrides.partition("=")[0]):
        train_run(tmp_path, *QUICK_OVERRIDES, *overrides.split())


def test_deterministic_mask_loss_avoids_nondeterministic_cuda_reduction(tmp_path):
    reductions = set()

    class ReductionRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            if operation.__name__.startswith("nll_loss2d_forward"):
                reductions.add(args[3])
            return operation(*args, **(kwargs or {}))

    with ReductionRecorder():
        train_run(
            tmp_path, *SMALL_MODEL_OVERRIDES, "+trainer.deterministic=true", "trainer.max_epochs=1"
        )
    assert reductions == {0}
    assert not torch.are_deterministic_algorithms_enabled()


def test_inference_disables_tf32_and_restores_it(trained_run):
    model = sarmtl.load(trained_run)
    recorded_precisions = []
    original_precision = torch.backends.cudnn.conv.fp32_precision
    model.network.backbone.register_forward_hook(
        lambda *_: recorded_precisions.append(torch.backends.cudnn.conv.fp32_precision)
    )
    model.predict(np.ones((64, 64)))
    assert set(recorded_precisions) == {"ieee"}
    assert torch.backends.cudnn.conv.fp32_precision == original_precision


@pytest.mark.parametrize("model", ["multi_task", "aconvnets"])
def test_muon_parameter_assignment_is_independent_of_class_count(tmp_path, monkeypatch, model):
    monkeypatch.setenv("STOP", "1")
    uses_muon = []
    for class_count in (2, 17):
        root = write_class_directories(
            tmp_path / f"chips{class_count}", map(str, range(class_count)), 2
        )
        options = f"model={model}", "recipe.optimizer=muon", "protocol=folders", "data.crop=48"
        stop_override = "+trainer.callbacks=[{_target_: hooks.SigtermCallback}]"
        with pytest.raises(KeyboardInterrupt):
            train_run(
                tmp_path / str(class_count),
                *QUICK_OVERRIDES,
                *options,
                stop_override,
                f"data.root={root}",
            )
        (optimiser_state,) = torch.load(tmp_path / str(class_count) / "last.ckpt")[
            "optimizer_states"
        ]
        uses_muon.append(
            {index: "momentum" in state for index, state in optimiser_state["state"].items()}
        )
    assert uses_muon[0] == uses_muon[1]
    assert any(uses_muon[0].values())


def test_orthogonalise_matrix_keeps_singular_vectors_and_equalises_values():
    torch.manual_seed(0)
    left, right = (torch.linalg.qr(torch.randn(row_count, 16)).Q for row_count in (40, 16))
    singular_values = torch.linspace(0.1, 1, 16)
    projected = left.T @ orthogonalise_matrix(left * singular_values @ right.T) @ right
    assert torch.allclose(projected, projected.diag().diag(), atol=1e-4)
    assert projected.diag().min() > 0.65
    assert projected.diag().max() < 1.25


def test_muon_orthogonalises_kernel_updates_and_uses_adamw_for_other_parameters():
    torch.manual_seed(0)
    kernel, adamw_parameter = (torch.nn.Parameter(torch.randn(16, 4, 3, 3)) for _ in range(2))
    reference_parameter = torch.nn.Parameter(adamw_parameter.detach().clone())
    initial_kernel = kernel.detach().clone()
    gradient = torch.randn_like(kernel)
    kernel.grad, adamw_parameter.grad, reference_parameter.grad = (
        gradient.clone() for _ in range(3)
    )
    Muon([{"params": [kernel, adamw_parameter], "weight_decay": 0.5}], [kernel], lr=0.1).step()
    torch.optim.AdamW([reference_parameter], lr=0.1, weight_decay=0.5).step()
    update = orthogonalise_matrix(gradient.flatten(1)).view_as(kernel)
    assert torch.allclose(kernel, 0.95 * initial_kernel - 0.5 * update, atol=1e-4)
    assert torch.allclose(adamw_parameter, reference_parameter)
