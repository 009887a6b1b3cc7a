"""A simulated CUDA device, which finds device errors on a machine without a GPU.

All tensors stay in CPU memory, and the storage of a "CUDA" tensor carries a mark. Operations that
CUDA rejects raise `SimulatedCudaError`. It simulates neither kernels nor the replay of a graph.

`install_simulated_cuda` patches torch permanently, so call it only in a subprocess.
"""

from contextlib import suppress

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from sarmtl.training import cuda_graphs

CPU = torch.device("cpu")
CUDA = torch.device("cuda", 0)
CUDA_PROPERTIES = {"device": CUDA, "is_cuda": True, "is_cpu": False}
# These read a value on the host, so they wait for the device.
SYNCHRONISING_FUNCTIONS = {
    "item",
    "tolist",
    "nonzero",
    "unique",
    "__bool__",
    "__int__",
    "__float__",
}
# These accept tensors on different devices.
DEVICE_AGNOSTIC_FUNCTIONS = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "_parse_to"}
CUDA_QUERY_RESULTS = {
    "is_available": True,
    "is_bf16_supported": True,
    "is_current_stream_capturing": False,
    "device_count": 1,
    "current_device": 0,
    "get_device_name": "Simulated GPU",
    "get_device_capability": (7, 0),
    "get_rng_state_all": [],
    **dict.fromkeys(["set_device", "empty_cache", "set_rng_state_all", "_lazy_init"]),
}
CpuGenerator = torch.Generator


class SimulatedCudaError(RuntimeError):
    """An operation that would fail on CUDA."""


class SimulatedGenerator(CpuGenerator):
    def __new__(cls, device=CPU):
        return CpuGenerator.__new__(cls)

    def __init__(self, device=CPU):
        self.simulated_device = torch.device(device)

    @property
    def device(self):
        return self.simulated_device


class SimulatedGraphRunner:
    """Calls the function every time, and forbids synchronisation once a graph would be captured."""

    is_capturing = False
    capture_count = 0

    def __init__(self, function, device):
        self.function = function
        self.call_count = 0

    def __call__(self, inputs):
        self.call_count += 1
        SimulatedGraphRunner.is_capturing = self.call_count > cuda_graphs._WARM_UP_CALL_COUNT
        SimulatedGraphRunner.capture_count += SimulatedGraphRunner.is_capturing
        try:
            return self.function(inputs)
        finally:
            SimulatedGraphRunner.is_capturing = False


def list_tensors(values):
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


def is_on_device(tensor):
    return hasattr(tensor.untyped_storage(), "is_simulated_cuda")


def mark_tensors(values):
    for tensor in list_tensors(values):
        tensor.untyped_storage().is_simulated_cuda = True
    return values


def is_cuda(device):
    return torch.device(device).type == "cuda"


def check_not_capturing(operation):
    if SimulatedGraphRunner.is_capturing:
        raise SimulatedCudaError(f"{operation} synchronises while a CUDA graph is captured")


def check_same_device(name, arguments, options):
    if name in ("__getitem__", "__setitem__") and is_on_device(arguments[0]):
        arguments = arguments[0], arguments[2:]  # A CUDA tensor accepts indices on the CPU.
    # A CPU scalar combines with any tensor.
    tensors = list_tensors((arguments, options))
    if any(tensor.ndim and tensor.numel() and not is_on_device(tensor) for tensor in tensors):
        raise SimulatedCudaError(f"{name} received tensors on two devices")


def transfer_tensor(tensor, *arguments, **options):
    """Implement `Tensor.to`."""
    is_target_cuda = is_on_device(tensor)
    targets = [*arguments, options.pop("device", None)]
    for target in targets:
        if isinstance(target, torch.Tensor):
            is_target_cuda = is_on_device(target)
        elif isinstance(target, str | torch.device):
            is_target_cuda = is_cuda(target)
    arguments = [CPU if isinstance(value, str | torch.device) else value for value in arguments]
    result = tensor.to(*arguments, **options)
    if is_target_cuda != is_on_device(tensor):
        check_not_capturing("A transfer")
        result = result.clone()
    return mark_tensors(result) if is_target_cuda else result


def convert_to_array(tensor, *, force=False):
    """Implement `Tensor.numpy` for a CUDA tensor."""
    if not force:
        raise SimulatedCudaError("a CUDA tensor cannot be converted to NumPy")
    return transfer_tensor(tensor, CPU).numpy(force=True)


def call_operator(function, arguments, options):
    """Call a function that computes on the device of its inputs, or on its `device` argument."""
    name = function.__name__
    uses_device = any(map(is_on_device, list_tensors((arguments, options))))
    if options.get("device") is not None:
        uses_device = is_cuda(options["device"])
        options = options | {"device": CPU}
        if name in ("tensor", "as_tensor"):
            return transfer_tensor(function(*arguments, **options), CUDA if uses_device else CPU)
    elif uses_device:
        check_same_device(name, arguments, options)
    if uses_device and name in SYNCHRONISING_FUNCTIONS:
        check_not_capturing(name)
    generator = options.get("generator")
    if generator is not None and is_cuda(generator.device) != uses_device:
        raise SimulatedCudaError(f"{name} received a generator on another device")
    result = function(*arguments, **options)
    return mark_tensors(result) if uses_device else result


class SimulatedCudaMode(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        options = dict(options or {})
        name = function.__name__
        if name == "__get__" and is_on_device(arguments[0]):
            with suppress(KeyError):
                return CUDA_PROPERTIES[function.__self__.__name__]
        if name in DEVICE_AGNOSTIC_FUNCTIONS:
            return function(*arguments, **options)
        if name == "to":
            return transfer_tensor(*arguments, **options)
        if name == "cpu":
            return transfer_tensor(*arguments, CPU)
        if name in ("numpy", "__array__") and is_on_device(arguments[0]):
            return convert_to_array(arguments[0], force=options.get("force", False))
        if name == "__deepcopy__":  # Its second argument holds every object copied so far.
            result = function(*arguments)
            return mark_tensors(result) if is_on_device(arguments[0]) else result
        return call_operator(function, arguments, options)


def install_simulated_cuda():
    """Make torch report one CUDA device with bfloat16, in the calling thread."""
    for name, result in CUDA_QUERY_RESULTS.items():
        setattr(torch.cuda, name, lambda *_, result=result, **__: result)
    torch._C._cuda_clearCublasWorkspaces = lambda: None
    torch.accelerator.is_available = lambda: False
    torch.Generator = SimulatedGenerator
    initialise_autocast = torch.autocast.__init__
    torch.autocast.__init__ = lambda self, device_type, *arguments, **options: initialise_autocast(
        self, "cpu", *arguments, **options
    )
    cuda_graphs.CudaGraphRunner.__init__ = SimulatedGraphRunner.__init__
    cuda_graphs.CudaGraphRunner.__call__ = SimulatedGraphRunner.__call__
    cuda_graphs.CudaStreamPool.__init__ = lambda self, device: None
    cuda_graphs.CudaStreamPool.map = lambda self, *arguments: list(map(*arguments))
    SimulatedCudaMode().__enter__()
