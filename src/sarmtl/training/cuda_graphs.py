"""CUDA graphs: the hundreds of small kernels in a step are captured once and launched together.

The networks are so small that a GPU otherwise spends most of a step waiting for Python.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import cycle

import torch
from torch import Tensor, nn

_WARM_UP_CALL_COUNT = 2  # Libraries select their kernels and allocate memory during these calls.
_STREAM_COUNT = 4
_GRAPH_SAFE_PACKAGES = ("sarmtl", "torch", "torchvision")
_GRAPH_SAFE_FUNCTIONS: set[Callable[..., object]] = set()

TensorFunction = Callable[[Sequence[Tensor]], Sequence[Tensor]]


def mark_graph_safe[Function: Callable[..., object]](function: Function) -> Function:
    """Declare that `function` runs the same operations at every step, so that it can be replayed.

    An override in a subclass does not inherit the mark.
    """
    _GRAPH_SAFE_FUNCTIONS.add(function)
    return function


def is_marked_graph_safe(function: Callable[..., object]) -> bool:
    """Return whether `function` was decorated with `mark_graph_safe`."""
    return function in _GRAPH_SAFE_FUNCTIONS


def _has_forward_hooks(component: object) -> bool:
    if not isinstance(component, nn.Module):
        return False
    return bool(component._forward_hooks or component._forward_pre_hooks)


def list_unverified_components(components: Iterable[object]) -> list[str]:
    """Return the distinct names of the components that are not known to be safe in a CUDA graph.

    Replaying a graph runs no Python, so a counter or a random branch in user code would silently
    keep the value that it had during capture.
    """
    names = []
    for component in components:
        owner = getattr(component, "__self__", component)  # For a bound method, check its object.
        package = type(owner).__module__.partition(".")[0]
        if _has_forward_hooks(owner) or package not in _GRAPH_SAFE_PACKAGES:
            names.append(getattr(owner, "__name__", type(owner).__name__))
    return list(dict.fromkeys(names))


class CudaGraphRunner:
    """Run a function through one CUDA graph per combination of input shapes."""

    def __init__(self, function: TensorFunction, device: torch.device) -> None:
        """Initialise the runner. Each graph is captured after a few warm-up calls.

        Args:
            function: Maps input tensors to output tensors. It may modify other tensors in place.
            device: GPU on which the function runs.
        """
        self._function = function
        self._stream = torch.cuda.Stream(device)
        self._call_counts: dict[tuple[torch.Size, ...], int] = {}
        self._replay_functions: dict[tuple[torch.Size, ...], TensorFunction] = {}

    def _run_warm_up(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        torch.cuda.synchronize(self._stream.device)
        with torch.cuda.stream(self._stream):
            outputs = self._function(inputs)
        self._stream.synchronize()
        return outputs

    def _capture_graph(self, inputs: Sequence[Tensor]) -> TensorFunction:
        graph = torch.cuda.CUDAGraph()
        static_inputs = [tensor.clone() for tensor in inputs]
        with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
            static_outputs = self._function(static_inputs)

        def replay_graph(new_inputs: Sequence[Tensor]) -> Sequence[Tensor]:
            torch._foreach_copy_(static_inputs, list(new_inputs))
            graph.replay()
            return static_outputs

        return replay_graph

    def __call__(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """Return the function's outputs for `inputs`. The next call overwrites them."""
        shapes = tuple(tensor.shape for tensor in inputs)
        if shapes not in self._replay_functions:
            self._call_counts[shapes] = self._call_counts.get(shapes, 0) + 1
            if self._call_counts[shapes] <= _WARM_UP_CALL_COUNT:
                return self._run_warm_up(inputs)
            self._replay_functions[shapes] = self._capture_graph(inputs)
        return self._replay_functions[shapes](inputs)


class CudaStreamPool:
    """Run independent computations concurrently when none of them saturates the GPU."""

    def __init__(self, device: torch.device) -> None:
        """Create the streams on `device`."""
        self._streams = [torch.cuda.Stream(device) for _ in range(_STREAM_COUNT)]

    def map(self, function: Callable[..., Tensor], *sequences: Sequence[Tensor]) -> list[Tensor]:
        """Apply `function` like the built-in `map`, distributing the calls over the streams.

        The calls run after earlier work on the current stream, and before later work on it.
        """
        main_stream = torch.cuda.current_stream()
        for stream in self._streams:
            stream.wait_stream(main_stream)
        outputs = []
        for stream, arguments in zip(cycle(self._streams), zip(*sequences, strict=True)):
            with torch.cuda.stream(stream):
                outputs.append(function(*arguments))
        for stream in self._streams:
            main_stream.wait_stream(stream)
        return outputs
