"""The Muon optimiser (Jordan et al. 2024): momentum with orthogonalised convolution updates.

`torch.optim.Muon` accepts only matrices, and uses bfloat16 even on CPUs without support for it.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, override

import torch
from torch import Tensor

from sarmtl.training.cuda_graphs import CudaGraphRunner, CudaStreamPool

_MOMENTUM = 0.9
_LEARNING_RATE_MULTIPLIER = 5  # Applies to the orthogonalised updates only.
# Iterating the polynomial a·s + b·s³ + c·s⁵ moves each singular value s towards 1.
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
_NEWTON_SCHULZ_STEPS = 4


def orthogonalise_matrix(matrix: Tensor) -> Tensor:
    """Return `matrix` with its singular values moved towards 1 by Newton–Schulz iteration."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalise_matrix(matrix.T).T
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    x: Tensor = matrix / (matrix.norm() + 1e-7)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = x @ x.T
        polynomial = torch.addmm(gram, gram, gram, beta=b, alpha=c)  # b·gram + c·gram²
        x = torch.addmm(x, polynomial, x, beta=a)  # a·x + polynomial @ x
    return x


def _compute_update(gradient: Tensor, momentum: Tensor, dtype: torch.dtype) -> Tensor:
    """Update `momentum` in place, and return the orthogonalised Nesterov update of one kernel."""
    momentum.lerp_(gradient, 1 - _MOMENTUM)
    # In the channels-last memory format, flattening this permutation needs no copy.
    nesterov = gradient.lerp(momentum, _MOMENTUM).permute(0, 2, 3, 1)
    update = orthogonalise_matrix(nesterov.flatten(1).to(dtype)).float()
    return update.reshape(nesterov.shape).permute(0, 3, 1, 2)


class Muon(torch.optim.AdamW):
    """Apply Muon to selected convolution kernels, and AdamW to all other parameters."""

    def __init__(
        self,
        params: Iterable[Any],
        kernels: Iterable[Tensor],
        lr: float,
        dtype: torch.dtype = torch.float32,
        *,
        fused: bool = False,
        use_cuda_graph: bool = False,
    ) -> None:
        """Initialise the optimiser.

        Args:
            params: Parameters or parameter groups, as for any optimiser.
            kernels: The convolution kernels among `params` that Muon updates.
            lr: Learning rate of both Muon and AdamW.
            dtype: Precision of the orthogonalisation, which need not be exact.
            fused: Whether to use the fused AdamW. It must be False with a GradScaler, which would
                otherwise leave unscaling and overflow checks to `step`.
            use_cuda_graph: Whether to orthogonalise in a CUDA graph. The same kernels must then
                have a gradient at every step.
        """
        super().__init__(params, lr, fused=fused)
        self.kernels = set(kernels)
        self.use_cuda_graph = use_cuda_graph
        self._compute_update = partial(_compute_update, dtype=dtype)
        self._graph_runners: dict[int, CudaGraphRunner] = {}  # By index of the parameter group.

    def _uses_muon(self, parameter: Tensor) -> bool:
        # In a resumed run, a parameter that already has Muon state continues to use Muon.
        return parameter in self.kernels or "momentum" in self.state.get(parameter, ())

    @override
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        for group_index, group in enumerate(self.param_groups):
            kernels = [
                parameter
                for parameter in group["params"]
                if self._uses_muon(parameter) and parameter.grad is not None
            ]
            if kernels:
                self._update_kernels(group_index, kernels, group["lr"], group["weight_decay"])
        super().step()
        return loss

    def _compute_group_updates(
        self, group_index: int, gradients: Sequence[Tensor], momenta: Sequence[Tensor]
    ) -> Sequence[Tensor]:
        if not self.use_cuda_graph:
            return list(map(self._compute_update, gradients, momenta))
        if group_index not in self._graph_runners:
            device = momenta[0].device
            stream_pool = CudaStreamPool(device)
            self._graph_runners[group_index] = CudaGraphRunner(
                lambda inputs: stream_pool.map(self._compute_update, inputs, momenta), device
            )
        return self._graph_runners[group_index](gradients)

    @torch.no_grad()
    def _update_kernels(
        self, group_index: int, kernels: list[Any], learning_rate: float, weight_decay: float
    ) -> None:
        for kernel in kernels:
            if not self.state[kernel]:  # AdamW expects a step count in any state that it loads.
                self.state[kernel].update(momentum=torch.zeros_like(kernel), step=torch.zeros(()))
        momenta = [self.state[kernel]["momentum"] for kernel in kernels]
        gradients = [kernel.grad for kernel in kernels]
        updates = self._compute_group_updates(group_index, gradients, momenta)
        step_size = _LEARNING_RATE_MULTIPLIER * learning_rate
        torch._foreach_mul_(kernels, 1 - learning_rate * weight_decay)
        torch._foreach_add_(kernels, list(updates), alpha=-step_size)
        for kernel in kernels:
            kernel.grad = None  # AdamW skips parameters without a gradient.
