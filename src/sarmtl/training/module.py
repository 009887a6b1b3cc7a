"""The LightningModule that trains any combination of tasks with any loss weighting."""

import logging
import math
import time
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, override

import torch
from lightning import LightningModule
from lightning.pytorch import callbacks
from torch import Tensor, nn
from torchmetrics import Metric

from sarmtl.errors import UserError
from sarmtl.models.layers.pooling import make_average_pool_inputs_contiguous
from sarmtl.models.network import Network, Outputs
from sarmtl.settings import Optimisation
from sarmtl.task_names import RECOGNITION
from sarmtl.tasks import GradientWeighting, Task, Weighting
from sarmtl.tasks.base import (
    LossFunction,
    compute_mean_loss,
    compute_metric,
    compute_metric_ratios,
    update_metrics,
)
from sarmtl.tasks.tta import average_views, get_default_views
from sarmtl.training.cuda_graphs import (
    CudaGraphRunner,
    is_marked_graph_safe,
    list_unverified_components,
)
from sarmtl.training.datamodule import DEPRESSION, ChipDataModule, derive_seed
from sarmtl.training.method import Method
from sarmtl.training.metric_accumulator import MetricAccumulator
from sarmtl.training.optimizers import create_optimizer
from sarmtl.training.schedules import LearningRateSchedule
from sarmtl.training.streams import separate_streams
from sarmtl.transforms.augmentation import IMAGE, Batch

log = logging.getLogger(__name__)

# These callbacks take no part in the forward or backward pass.
_GRAPH_SAFE_CALLBACKS = (
    callbacks.Checkpoint,
    callbacks.EarlyStopping,
    callbacks.LearningRateMonitor,
    callbacks.ProgressBar,
)


class MultiTaskModule(LightningModule):
    """Train a network on all of its tasks.

    Each epoch logs `SPLIT_loss`, `SPLIT_TASK_loss`, `SPLIT_TASK_METRIC` and `weight_TASK`, where
    SPLIT is `train` or `val`. `SPLIT_loss` is the sum of the task losses under the user's fixed
    weights, so it is comparable across epochs and weightings.

    Attributes:
        history: Losses, metrics, task weights and timing of each completed epoch.
        best: The `epoch` with the lowest validation loss and its `weights`, or an empty dict.
    """

    def __init__(
        self,
        network: Network,
        tasks: Mapping[str, Task],
        losses: Mapping[str, LossFunction],
        weighting: Weighting,
        optimisation: Optimisation,
        seed: int = 0,
        partially_labelled_tasks: Collection[str] = (),
        unscored_tasks: Collection[str] = (),
        compile_mode: str | None = None,
        checkpoint_metadata: Mapping[str, Any] | None = None,
        *,
        cuda_graphs: bool | Literal["auto"] = "auto",
        method: Method | None = None,
    ) -> None:
        """Initialise the module.

        Args:
            network: Network with one head per task.
            tasks: Tasks by name.
            losses: Loss function of each task, by task name.
            weighting: Loss weighting, already attached to `tasks` and then to the method's losses.
            optimisation: Settings of the optimiser and the learning-rate schedule.
            seed: Seed of torch's global generator, which dropout uses.
            partially_labelled_tasks: Names of the tasks for which some chips have no target.
            unscored_tasks: Names of the tasks whose targets are not ground truth. They get no
                metrics.
            compile_mode: Mode for `torch.compile`, or None to run eagerly.
            checkpoint_metadata: Plain data to add to each checkpoint.
            cuda_graphs: Whether to run training steps as CUDA graphs where possible. `auto` does
                so only if all components are known to be safe to capture.
            method: The training step, already set up. Defaults to supervised training.

        Raises:
            UserError: If `compile_mode` is combined with a `GradientWeighting`.
        """
        super().__init__()
        if compile_mode and isinstance(weighting, GradientWeighting):
            raise UserError(
                f"compile={compile_mode} is incompatible with this weighting, which runs one "
                "backward pass per task; leave compile off."
            )
        self.network = network.to(memory_format=torch.channels_last)
        self.tasks = tasks
        self.losses = losses
        self.weighting = weighting
        self.loss_modules = nn.ModuleDict(
            {name: loss for name, loss in losses.items() if isinstance(loss, nn.Module)}
        )
        self.optimisation = optimisation
        self.seed = seed
        self.checkpoint_metadata = checkpoint_metadata or {}
        self.partially_labelled_tasks = partially_labelled_tasks
        self.unscored_tasks = unscored_tasks
        self.method = method or Method()
        self.method.attach(self._compute_and_record_task_losses)
        self.method.label_smoothing = getattr(losses.get(RECOGNITION), "label_smoothing", 0)
        self._scored_batch: tuple[Outputs, Batch] | None = None
        # A tuple keeps the compiled wrapper from being registered as a second submodule.
        self._training_network: tuple[Any] = (
            torch.compile(network, mode=compile_mode, dynamic=False) if compile_mode else network,
        )
        self.cuda_graphs = False if compile_mode else cuda_graphs
        self._graph_runner: CudaGraphRunner | None = None
        self._accumulators = {"train": MetricAccumulator(), "val": MetricAccumulator()}
        self._torchmetrics: dict[str, dict[str, Mapping[str, Metric]]] = {}  # By split and task.
        self._validation_metrics: dict[str, float] = {}
        self.history: list[dict[str, float]] = []
        self.best: dict[str, Any] = {}

    def _compute_and_record_task_losses(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        """Return each task's loss. The first call of a step records its arguments for metrics."""
        self._scored_batch = self._scored_batch or (outputs, batch)
        return {
            name: compute_mean_loss(
                self.losses[name],
                outputs[name],
                batch[name],
                has_missing_targets=name in self.partially_labelled_tasks,
            )
            for name in self.tasks
        }

    def _run_shared_step(self, batch: Batch, split_name: str) -> list[Tensor]:
        """Return the losses in the weighting's order, and accumulate the metrics of the split."""
        self._scored_batch = None
        if split_name == "train":
            batches = separate_streams(batch, self.method.streams)
            losses = self.method.compute_losses(self._training_network[0], batches)
            names = self.weighting.tasks
            if losses.keys() != set(names) or any(loss.ndim for loss in losses.values()):
                raise UserError(
                    f"The method's compute_losses must return one scalar for each of {names}, but "
                    f"returned {list(losses)}. Declare each added loss in its loss_weights."
                )
        else:  # Validation uses the same test-time augmentation as testing.
            views = get_default_views(self.network.spec)
            outputs = average_views(
                self.network, self.tasks, batch[IMAGE], views, batch.get(DEPRESSION)
            )
            losses = self._compute_and_record_task_losses(outputs, batch)
            names = list(self.tasks)
        losses = {name: losses[name].float() for name in names}
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            self._accumulate_metrics(losses, len(batch[IMAGE]), split_name)
        self._scored_batch = None
        return list(losses.values())

    def _accumulate_metrics(
        self, losses: dict[str, Tensor], batch_size: int, split_name: str
    ) -> None:
        outputs, batch = self._scored_batch or ({}, {})
        # Each chip contributes the batch's mean loss, which weights batches by their size.
        ones = torch.ones(len(batch[IMAGE]) if batch else batch_size, device=self.device)
        weights = self.weighting.weights[: len(losses)]
        ratios = {"loss": (ones * (weights * torch.stack(list(losses.values()))).sum(), ones)}
        for name, loss in losses.items():
            ratios[f"{name}_loss"] = (ones * loss, ones)
            if name not in self.tasks or name not in outputs or name in self.unscored_tasks:
                continue
            task, target = self.tasks[name], batch[name]
            if name == RECOGNITION and target.is_floating_point():  # Soft targets.
                target = target.argmax(1)
            prediction = task.predict(outputs[name].float())
            update_metrics(self._torchmetrics[split_name][name].values(), prediction, target)
            for metric_name, ratio in compute_metric_ratios(task, prediction, target).items():
                ratios[f"{name}_{metric_name}"] = ratio
        self._accumulators[split_name].update(ratios)

    def _compute_training_loss(self, batch: Batch) -> Tensor:
        losses = self._run_shared_step(batch, "train")
        with torch.autocast(self.device.type, enabled=False):
            if not isinstance(self.weighting, GradientWeighting):
                return self.weighting(torch.stack(losses))  # type: ignore[no-any-return]
            trainable = [parameter for parameter in self.parameters() if parameter.requires_grad]
            backbone_parameters = set(self.network.backbone.parameters())
            scaler = getattr(self.trainer.precision_plugin, "scaler", None)
            return self.weighting.compute_surrogate_loss(
                losses,
                [parameter for parameter in trainable if parameter in backbone_parameters],
                [parameter for parameter in trainable if parameter not in backbone_parameters],
                scaler.scale if scaler else lambda loss: loss,
                self.trainer.strategy.reduce,
            )

    def _compute_loss_and_gradients(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Run the forward and backward pass. This is the function that a CUDA graph captures.

        Args:
            tensors: Values of a batch, in the order of `_graph_input_keys`.

        Returns:
            The loss, followed by the gradient of each of `_graph_parameters`.
        """
        self.zero_grad()
        batch = dict(zip(self._graph_input_keys, tensors, strict=True))
        loss = self._compute_training_loss(batch)
        with torch.autocast(self.device.type, enabled=False):
            loss.backward()
        gradients = {
            parameter: parameter.grad
            for parameter in self.parameters()
            if parameter.grad is not None
        }
        self._graph_parameters = list(gradients)
        return [loss.detach(), *gradients.values()]

    @override
    def training_step(self, batch: Batch) -> Tensor:
        self._epoch_crop_count += len(batch[IMAGE])
        if self._graph_runner is None:
            return self._compute_training_loss(batch)
        self._graph_input_keys = list(batch)
        loss, *self._graph_gradients = self._graph_runner(list(batch.values()))
        return loss

    @override
    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        if self._graph_runner is None:
            super().backward(loss, *args, **kwargs)
            return
        # The CUDA graph has already run the backward pass.
        for parameter, gradient in zip(self._graph_parameters, self._graph_gradients, strict=True):
            parameter.grad = gradient

    @override
    def validation_step(self, batch: Batch) -> None:
        self._run_shared_step(batch, "val")

    def configure_metrics(self, device: torch.device) -> dict[str, Mapping[str, Metric]]:
        """Return new torchmetrics objects on `device`, by task name and metric name."""
        return {
            task_name: {name: metric.to(device) for name, metric in task.create_metrics().items()}
            for task_name, task in self.tasks.items()
        }

    def _supports_cuda_graphs(self) -> bool:
        """Return whether the device, trainer, weighting and metrics allow capturing a step."""
        trainer = self.trainer
        return (
            trainer.strategy.root_device.type == "cuda"
            and trainer.world_size <= 1
            # A custom step may depend on Python state, such as `progress`.
            and is_marked_graph_safe(type(self.method).compute_losses)
            and trainer.accumulate_grad_batches <= 1
            and trainer.precision != "16-mixed"
            and not isinstance(self.weighting, GradientWeighting)
            and not any(self._torchmetrics["train"].values())
        )

    def _list_unverified_components(self) -> list[str]:
        """Return the names of the modules, tasks, losses and callbacks that may be graph-unsafe."""
        unsafe_callbacks = [
            callback
            for callback in self.trainer.callbacks  # type: ignore[attr-defined]
            if not isinstance(callback, _GRAPH_SAFE_CALLBACKS)
        ]
        return list_unverified_components(
            [*self.modules(), *self.tasks.values(), *self.losses.values(), *unsafe_callbacks]
        )

    @override
    def setup(self, stage: str) -> None:
        device = self.trainer.strategy.root_device
        self._torchmetrics = {
            split_name: self.configure_metrics(device) for split_name in self._accumulators
        }
        if not self.cuda_graphs or not self._supports_cuda_graphs():
            return
        if self.cuda_graphs == "auto":
            unverified_names = self._list_unverified_components()
            if unverified_names:
                log.info(
                    "CUDA graphs are disabled because of %s. If that Python code runs the same "
                    "operations at every step, add cuda_graphs=true to enable them.",
                    ", ".join(unverified_names),
                )
                return
        self._graph_runner = CudaGraphRunner(self._compute_loss_and_gradients, device)

    @override
    def teardown(self, stage: str) -> None:
        self._graph_runner = None

    @override
    def configure_optimizers(self) -> torch.optim.Optimizer:
        step_count = self._step_count = int(self.trainer.estimated_stepping_batches)
        optimizer = create_optimizer(
            self,
            self.network,
            self.optimisation,
            self.trainer.precision,
            use_cuda_graph=self._graph_runner is not None,
        )
        epoch_count = self.trainer.max_epochs or 1
        self._schedule = LearningRateSchedule(optimizer, self.optimisation, step_count, epoch_count)
        return optimizer

    @override
    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        super().optimizer_step(*args, **kwargs)
        with torch.no_grad():
            self.method.on_optimizer_step(self.network)

    @override
    def configure_gradient_clipping(
        self,
        optimizer: torch.optim.Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        # Lightning refuses to clip for fused optimisers, whose gradients may still be scaled.
        # Here a fused optimiser is never combined with a GradScaler, so clipping is safe.
        if not gradient_clip_val:
            return
        if gradient_clip_algorithm == "value":
            nn.utils.clip_grad_value_(self.parameters(), gradient_clip_val)
        else:
            nn.utils.clip_grad_norm_(self.parameters(), gradient_clip_val)

    @override
    def on_fit_start(self) -> None:
        if self.device.type != "cpu":
            make_average_pool_inputs_contiguous(self.network)

    @override
    def on_train_epoch_start(self) -> None:
        torch.manual_seed(derive_seed(self.seed, self.current_epoch, self.global_rank))
        if not any(parameter.requires_grad for parameter in self.network.backbone.parameters()):
            self.network.backbone.eval()  # A frozen backbone keeps its batch norm statistics.
        self.method.epoch = self.current_epoch
        self.method.epoch_count = self.trainer.max_epochs or 1
        self._previous_val_losses = [
            epoch["val_loss"] for epoch in self.history if "val_loss" in epoch
        ]
        self._epoch_start_time = time.perf_counter()
        self._epoch_crop_count = 0
        self._validation_metrics = {}

    @override
    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        self.method.progress = self.global_step / self._step_count
        self.method.on_step_start()
        self._schedule.advance_to(self.global_step, self.current_epoch, self._previous_val_losses)
        self._learning_rate = self.trainer.optimizers[0].param_groups[0]["lr"]

    def _log_epoch_metrics(self, split_name: str) -> dict[str, float]:
        """Compute, log, reset and return this epoch's metrics for `split_name`."""
        accumulated = self._accumulators[split_name].compute_and_reset(self)
        values = {f"{split_name}_{name}": value for name, value in accumulated.items()}
        for task_name, metrics in self._torchmetrics[split_name].items():
            for name, metric in metrics.items():
                value = compute_metric(name, metric)
                if value is not None:
                    values[f"{split_name}_{task_name}_{name}"] = value
        loss_key = f"{split_name}_loss"
        accuracy_key = f"{split_name}_accuracy"
        if not math.isfinite(values.get(loss_key, 0)):
            raise UserError(
                f"The loss became NaN or infinite in epoch {self.current_epoch + 1}. "
                "Lower recipe.lr or the loss weights."
            )
        accuracy = values.get(f"{split_name}_recognition_accuracy")
        if accuracy is not None:
            values[accuracy_key] = accuracy
        for name, value in values.items():
            self.log(name, value, prog_bar=name in (loss_key, accuracy_key))
        return values

    @override
    def on_validation_epoch_end(self) -> None:
        self._validation_metrics = self._log_epoch_metrics("val")

    def _update_best_weights(self, epoch_number: int) -> None:
        """Copy the weights if `scored_epoch` is `best` and the validation loss has improved."""
        val_loss = self._validation_metrics.get("val_loss", math.inf)
        has_improved = val_loss < min([math.inf, *self._previous_val_losses])
        if has_improved and self.optimisation.scored_epoch == "best":
            weights = {name: tensor.clone() for name, tensor in self.network.state_dict().items()}
            self.best = {"epoch": epoch_number, "weights": weights}

    def _update_pseudo_labels(self) -> None:
        """Compute the method's pseudo-labels on rank 0, and pass them to every data module."""
        data: ChipDataModule = self.trainer.datamodule  # type: ignore[attr-defined]
        pseudo_labels = data.model_labels
        if self.trainer.is_global_zero:
            with self.trainer.precision_plugin.forward_context():
                pseudo_labels = self.method.compute_pseudo_labels(
                    self.network, data.collect_training_chips()
                )
        data.take_model_labels(self.trainer.strategy.broadcast(pseudo_labels))

    @override
    def on_train_epoch_end(self) -> None:
        with torch.no_grad():
            self.method.on_epoch_end(self.network)
            if self.method.assigns_pseudo_labels:
                self._update_pseudo_labels()
        epoch_number = self.current_epoch + 1
        train_metrics = self._log_epoch_metrics("train")
        factors = self.weighting.factors().tolist()
        task_weights = {
            f"weight_{name}": factor
            for name, factor in zip(self.weighting.tasks, factors, strict=True)
        }
        self.log_dict(task_weights | {"learning_rate": self._learning_rate})

        mean_losses = [train_metrics[f"train_{name}_loss"] for name in self.weighting.tasks]
        self.weighting.end_epoch(torch.tensor(mean_losses, device=self.device))
        self._update_best_weights(epoch_number)

        local_crop_count = torch.tensor(self._epoch_crop_count, device=self.device)
        crop_count = int(self.trainer.strategy.reduce(local_crop_count, reduce_op="sum"))
        seconds = time.perf_counter() - self._epoch_start_time
        progress = {"epoch": epoch_number, "crops": crop_count, "seconds": seconds}
        self.history.append(progress | train_metrics | self._validation_metrics | task_weights)

    @override
    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint.update(self.checkpoint_metadata, history=self.history, best=self.best)

    @override
    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.history = checkpoint["history"]
        self.best = checkpoint["best"]
