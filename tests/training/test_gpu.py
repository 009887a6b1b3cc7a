"""Tests of training and inference on CUDA against CPU results. Run them with `make gpu`."""

import copy

import numpy as np
import pytest
import torch
from helpers import (
    QUICK_OVERRIDES,
    build_test_network,
    compose_config,
    have_same_weights,
    read_results_json,
    render_sample_chip,
    run_python,
    run_train_command,
    train_run,
)

import sarmtl
from sarmtl import hardware
from sarmtl.models import BACKBONES
from sarmtl.models.layers.pooling import make_average_pool_inputs_contiguous
from sarmtl.training.module import MultiTaskModule

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

CUDA_OVERRIDES = (
    *QUICK_OVERRIDES,
    "trainer.accelerator=cuda",
    "recipe.least_crops=256",
    "data.crop=48",
)
EXPERIMENTS = ["experiment=soc_mtl", "experiment=soc_tai", "experiment=best"]


@pytest.mark.parametrize(
    "option", [*EXPERIMENTS, "experiment=pose", "weighting=pcgrad", "compile=reduce-overhead"]
)
def test_gpu_training_learns_and_predictions_match_cpu(tmp_path, option):
    options = option, "protocol=three_class", "trainer.max_epochs=8"
    stdout = run_train_command(*options, f"hydra.run.dir={tmp_path}")
    assert stdout.startswith(f"Training on {torch.cuda.get_device_name()}")
    assert read_results_json(tmp_path)["accuracy"] > 0.8
    chips = [render_sample_chip(index)[0] for index in range(50)]
    models = [sarmtl.load(tmp_path, device) for device in ("cuda", "cpu")]
    gpu_predictions, cpu_predictions = (model.predict(chips, exact=True) for model in models)
    # Without exact=True, high-confidence chips are only evaluated in bfloat16.
    for predictions in gpu_predictions, models[0].predict(chips):
        assert [prediction.label for prediction in predictions] == [
            prediction.label for prediction in cpu_predictions
        ]
    confidences = (
        [prediction.confidence for prediction in predictions]
        for predictions in (gpu_predictions, cpu_predictions)
    )
    np.testing.assert_allclose(*confidences, atol=5e-5)  # TF32 would exceed this tolerance.


@pytest.mark.parametrize("name", sorted(BACKBONES))
def test_backbone_gradients_match_cpu(name):
    """Use float64, so that rounding cannot change a ReLU's sign or a max pool's argmax."""
    cpu_network = build_test_network(
        mask_label_count=3, **compose_config(f"model={name}").model
    ).eval()
    gpu_network = copy.deepcopy(cpu_network).to("cuda", memory_format=torch.channels_last)
    make_average_pool_inputs_contiguous(gpu_network)
    chips = torch.rand(4, 1, 64, 64, dtype=torch.float64)
    for network, inputs in (cpu_network, chips), (gpu_network, chips.cuda()):
        sum(logits.square().mean() for logits in network.double()(inputs).values()).backward()
    for cpu_parameter, gpu_parameter in zip(
        cpu_network.parameters(), gpu_network.parameters(), strict=True
    ):
        error = (cpu_parameter.grad - gpu_parameter.grad.cpu()).norm()
        assert error <= 1e-6 * cpu_parameter.grad.norm() + 1e-12


@pytest.mark.parametrize("precision", ["32", "bf16-mixed", "16-mixed"])
@pytest.mark.parametrize("optimiser", ["muon", "adamw", "adam", "rmsprop", "sgd"])
def test_optimiser_trains_with_gradient_clipping_and_accumulation(tmp_path, optimiser, precision):
    if precision == "bf16-mixed" and not hardware.has_bfloat16("cuda"):
        pytest.skip("needs bfloat16")
    options = "trainer.gradient_clip_val=1", "trainer.accumulate_grad_batches=2"
    case_options = f"recipe.optimizer={optimiser}", f"trainer.precision={precision}"
    history = train_run(tmp_path, *CUDA_OVERRIDES, *options, *case_options, "trainer.max_epochs=4")[
        "history"
    ]
    assert history[-1]["train_loss"] < history[0]["train_loss"]


@pytest.mark.parametrize("experiment", EXPERIMENTS)
def test_deterministic_runs_give_identical_weights(tmp_path, experiment):
    for name in "ab":  # cuBLAS reads its workspace setting once per process.
        options = (
            *CUDA_OVERRIDES,
            experiment,
            "+trainer.deterministic=true",
            f"hydra.run.dir={tmp_path / name}",
        )
        run_python("-m", "sarmtl.train", *options, check=True)
    assert have_same_weights(tmp_path / "a", tmp_path / "b")


@pytest.mark.parametrize(
    "options",
    [
        *map(str.split, EXPERIMENTS),
        ["experiment=pose", "weighting=dwa", "trainer.gradient_clip_val=0.5"],
        ["weighting=uncertainty", "recipe.floor=0.5", "data.val_fraction=0.3"],
        ["model=aconvnets", "loss.segmentation=0", "data.crop=64"],  # Uses dropout.
        ["experiment=few_unlabelled", "data.per_class=2"],
        ["experiment=few_unlabelled", "data.per_class=2", "method=fixmatch"],
        ["experiment=few_unlabelled", "data.per_class=2", "method=dann"],
    ],
    ids=" ".join,
)
def test_cuda_graphs_do_not_change_weights_or_metrics(tmp_path, monkeypatch, options):
    replays = []
    original_replay = torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(
        torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(original_replay(graph))
    )
    deterministic_options = (
        "+trainer.deterministic=true",
        "recipe.batch_size=15",
        "trainer.max_epochs=3",
    )
    eager = train_run(
        tmp_path / "eager", *CUDA_OVERRIDES, *options, *deterministic_options, "cuda_graphs=false"
    )
    assert not replays
    replayed = train_run(tmp_path / "replayed", *CUDA_OVERRIDES, *options, *deterministic_options)
    assert len(replays) > 40
    assert have_same_weights(tmp_path / "eager", tmp_path / "replayed")
    for eager_epoch, replayed_epoch in zip(eager["history"], replayed["history"], strict=True):
        assert eager_epoch | {"seconds": 0} == replayed_epoch | {"seconds": 0}


def test_cuda_graph_run_resumes_exactly(tmp_path, monkeypatch):
    options = (
        *CUDA_OVERRIDES,
        "experiment=best",
        "+trainer.deterministic=true",
        "trainer.max_epochs=4",
    )
    train_run(tmp_path / "whole", *options)

    def fail_in_epoch_2(module, *_):
        if module.current_epoch == 2:
            raise ZeroDivisionError

    with monkeypatch.context() as patch:
        patch.setattr(MultiTaskModule, "on_train_batch_end", fail_in_epoch_2)
        with pytest.raises(ZeroDivisionError):
            train_run(tmp_path / "broken", *options)
    assert (tmp_path / "broken" / "last.ckpt").exists()
    train_run(tmp_path / "broken", *options)
    assert have_same_weights(tmp_path / "whole", tmp_path / "broken")


@pytest.mark.parametrize(("cuda_graphs", "expected_call_count"), [("auto", 32), (True, 3)])
def test_custom_loss_runs_every_step_unless_cuda_graphs_are_forced(
    tmp_path, cuda_graphs, expected_call_count
):
    def compute_loss(output, target):
        batch_sizes.append(len(target))
        return torch.nn.functional.cross_entropy(output, target)

    batch_sizes = []
    tasks = {"recognition": {"loss": compute_loss}}
    sarmtl.fit(
        *CUDA_OVERRIDES, "recipe.balance=false", tasks=tasks, cuda_graphs=cuda_graphs, out=tmp_path
    )
    assert len(batch_sizes) == expected_call_count


def test_compiled_training_accumulates_without_cuda_graphs(tmp_path):
    results = train_run(
        tmp_path, *CUDA_OVERRIDES, "compile=default", "trainer.accumulate_grad_batches=2"
    )
    history = results["history"]
    assert history[-1]["train_loss"] < history[0]["train_loss"]


@pytest.mark.parametrize("launcher", ["joblib", "submitit_local"])
def test_sweep_uses_every_gpu(tmp_path, launcher):
    gpu_count = min(torch.cuda.device_count(), 2)
    sweep_arguments = "-m", f"hydra/launcher={launcher}", "seed=0,1", f"hydra.sweep.dir={tmp_path}"
    run_python(
        "-m", "sarmtl.train", *sweep_arguments, *CUDA_OVERRIDES, "trainer.max_epochs=20", check=True
    )
    logs = "".join(path.read_text() for path in tmp_path.glob("*/train.log"))
    assert all(f"(cuda:{index})" in logs for index in range(gpu_count))
    assert "CPU" not in logs


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_train_one_run(tmp_path):
    run_python(
        "-m",
        "sarmtl.train",
        *CUDA_OVERRIDES,
        "trainer.devices=2",
        f"hydra.run.dir={tmp_path}",
        check=True,
    )
    assert read_results_json(tmp_path)["devices"] == 2
