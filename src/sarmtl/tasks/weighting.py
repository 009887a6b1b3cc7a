"""Multi-task loss weightings, which combine the task losses into one training loss."""

from collections.abc import Callable, Sequence
from typing import override

import torch
from torch import Tensor, nn


class Weighting(nn.Module):
    """Base class of loss weightings. It implements `weighting=fixed`, a fixed weighted sum.

    Override `factors` to rescale the tasks, or `forward` for any other function of their losses.
    Parameters are trained with the network. Parameters and buffers are saved for resuming.

    Attributes:
        tasks: Task names, in the order of every tensor of shape (T,).
        weights: The user's `loss.NAME` weight of each task, (T,).
    """

    tasks: list[str]
    weights: Tensor

    def attach(self, weights: dict[str, float]) -> None:
        """Initialise the state for `weights`, by task name. The framework calls it once."""
        self.tasks = list(weights)
        weight_tensor = torch.tensor([float(weight) for weight in weights.values()])
        self.register_buffer("weights", weight_tensor, persistent=False)
        self.setup(len(weights))

    def setup(self, count: int) -> None:
        """Create any parameters and buffers.

        Args:
            count: Number of tasks.
        """

    def factors(self) -> Tensor:
        """Return the current multiplier of each task's loss, (T,). It is logged every epoch."""
        return self.weights

    def forward(self, losses: Tensor) -> Tensor:
        """Return the scalar training loss.

        Args:
            losses: Unweighted loss of each task on this batch, (T,).
        """
        return (self.factors() * losses).sum()

    def end_epoch(self, losses: Tensor) -> None:
        """Update any state at the end of a training epoch.

        Args:
            losses: Unweighted mean loss of each task over the epoch and all devices, (T,).
        """


class Uncertainty(Weighting):
    """Divide each task's loss by a learned variance (Kendall et al. 2018)."""

    @override
    def setup(self, count: int) -> None:
        self.log_variances = nn.Parameter(torch.zeros(count))

    @override
    def factors(self) -> Tensor:
        return self.weights * (-self.log_variances).exp()

    @override
    def forward(self, losses: Tensor) -> Tensor:
        return super().forward(losses) + (self.weights * self.log_variances).sum() / 2


class DynamicWeightAverage(Weighting):
    """Up-weight the tasks whose loss decreased least over the last two epochs (Liu et al. 2019).

    Attributes:
        previous: Mean loss of each task in the last completed epoch, or 0 before it, (T,).
        shares: Multipliers of the user's weights, which sum to the number of tasks, (T,).
    """

    previous: Tensor
    shares: Tensor

    def __init__(self, temperature: float = 2) -> None:
        """Initialise the weighting.

        Args:
            temperature: Softmax temperature. A higher value gives more uniform weights.

        Raises:
            ValueError: If `temperature` is not positive.
        """
        super().__init__()
        if temperature <= 0:
            raise ValueError(f"temperature must be above 0, but is {temperature}")
        self.temperature = temperature

    @override
    def setup(self, count: int) -> None:
        self.register_buffer("previous", torch.zeros(count))
        self.register_buffer("shares", torch.ones(count))

    @override
    def factors(self) -> Tensor:
        return self.weights * self.shares

    @override
    def end_epoch(self, losses: Tensor) -> None:
        loss_ratios = torch.where(self.previous > 0, losses / self.previous, 1)
        self.shares.copy_(len(losses) * (loss_ratios / self.temperature).softmax(0))
        self.previous.copy_(losses)


class GradientWeighting(Weighting):
    """Aggregate the tasks' conflicting gradients on the backbone. Head gradients are unchanged.

    It runs one backward pass per task, and most aggregators synchronise with the host.
    """

    def __init__(self, aggregator: Callable[[Tensor], Tensor] | None = None) -> None:
        """Initialise the weighting.

        Args:
            aggregator: Maps the weighted task gradients (T, P) to one gradient (P,). It may be any
                TorchJD aggregator or a custom function. Defaults to PCGrad (Yu et al. 2020).
        """
        super().__init__()
        if aggregator is None:
            from torchjd.aggregation import PCGrad

            aggregator = PCGrad()
        self.aggregator = aggregator

    def compute_surrogate_loss(
        self,
        losses: Sequence[Tensor],
        shared_parameters: Sequence[Tensor],
        other_parameters: Sequence[Tensor],
        apply_loss_scale: Callable[[Tensor], Tensor],
        average_over_devices: Callable[[Tensor], Tensor],
    ) -> Tensor:
        """Return a scalar surrogate loss whose gradient is the aggregated gradient.

        Lightning's standard backward pass then handles accumulation, loss scaling and DDP.

        Args:
            losses: Unweighted loss of each task.
            shared_parameters: Trainable parameters of the backbone.
            other_parameters: All other trainable parameters.
            apply_loss_scale: Multiplies by the float16 loss scale, without which small gradients
                underflow.
            average_over_devices: Returns the mean of a tensor over all devices.
        """
        parameters = [*shared_parameters, *other_parameters]
        loss_scale = apply_loss_scale(torch.ones_like(self.weights[0]))
        task_gradients = []
        for loss, factor in zip(losses, self.factors(), strict=True):
            gradients = torch.autograd.grad(
                loss * factor * loss_scale, parameters, retain_graph=True, materialize_grads=True
            )
            task_gradients.append(torch.cat([gradient.flatten() for gradient in gradients]))
        jacobian = torch.stack(task_gradients) / loss_scale

        total_gradient = jacobian.sum(0)
        shared_size = sum(parameter.numel() for parameter in shared_parameters)
        if shared_size:
            shared_jacobian = average_over_devices(jacobian[:, :shared_size].contiguous())
            aggregated = self.aggregator(shared_jacobian.nan_to_num(nan=0, posinf=0, neginf=0))
            # The second term is NaN after an overflow, so that the GradScaler skips the step.
            total_gradient[:shared_size] = aggregated + 0 * shared_jacobian.sum(0)
        flat_parameters = torch.cat([parameter.flatten() for parameter in parameters])
        return (flat_parameters * total_gradient).sum()


WEIGHTINGS = {
    "fixed": Weighting,
    "uncertainty": Uncertainty,
    "dwa": DynamicWeightAverage,
    "pcgrad": GradientWeighting,
}
