"""Device selection and detection of hardware capabilities."""

import os
import platform
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path

import torch

from sarmtl.errors import UserError

_TORCH_INSTALL_HINT = (
    "Install the torch build that matches the GPU and its driver (pytorch.org lists them)"
)
_NVIDIA_DRIVER_PATH = Path("/proc/driver/nvidia/version")


def get_default_device() -> torch.device:
    """Return the current CUDA device if CUDA is available, and otherwise the CPU."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device())


def check_device_usable(device: torch.device) -> None:
    """Raise a UserError if torch cannot run kernels on `device`, such as an unsupported GPU."""
    try:
        torch.ones(2, device=device).sum().item()
    except (AssertionError, RuntimeError) as error:
        raise UserError(
            f"torch {torch.__version__} cannot compute on {device}: {str(error).splitlines()[0]}\n"
            f"{_TORCH_INSTALL_HINT}, or use the CPU by setting CUDA_VISIBLE_DEVICES to an empty "
            "string."
        ) from error


def describe_unusable_gpu() -> str:
    """Return a warning if torch cannot use the installed NVIDIA driver, or an empty string."""
    is_gpu_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if is_gpu_hidden or not _NVIDIA_DRIVER_PATH.exists() or torch.cuda.is_available():
        return ""
    return (
        f"An NVIDIA driver is installed, but torch {torch.__version__} finds no GPU. "
        f"{_TORCH_INSTALL_HINT}."
    )


def has_bfloat16(device: str) -> bool:
    """Return whether a device type has native bfloat16. Emulation is far slower than float32."""
    if device == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return device == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def disable_autocast(device: torch.device) -> AbstractContextManager[object]:
    """Return a context in which `device` computes in float32, even inside `torch.autocast`."""
    if not torch.amp.autocast_mode.is_autocast_available(device.type):
        return nullcontext()
    return torch.autocast(device.type, enabled=False)


@contextmanager
def _set_ieee_precision() -> Iterator[None]:
    backends = torch.backends.cudnn.conv, torch.backends.cuda.matmul  # type: ignore[attr-defined]
    with torch.backends.flags(fp32_precision="ieee"):
        # After an assignment, a backend permanently stops inheriting the global precision. So
        # assign only to backends that already override it.
        overridden_precisions = [
            (backend, backend.fp32_precision)
            for backend in backends
            if backend.fp32_precision != "ieee"
        ]
        for backend, _ in overridden_precisions:
            backend.fp32_precision = "ieee"
        try:
            yield
        finally:
            for backend, precision in overridden_precisions:
                backend.fp32_precision = precision


class _SharedPrecision:
    """Holds the process-wide float32 precision from the first entry to the last exit."""

    def __init__(self) -> None:
        self._counter_lock = threading.Lock()
        self._entry_count = 0
        self._stack = ExitStack()

    def __enter__(self) -> None:
        with self._counter_lock:
            if not self._entry_count:
                self._stack.enter_context(_set_ieee_precision())
            self._entry_count += 1

    def __exit__(self, *_: object) -> None:
        with self._counter_lock:
            self._entry_count -= 1
            if not self._entry_count:
                self._stack.close()


_SHARED_PRECISION = _SharedPrecision()


def disable_tf32() -> AbstractContextManager[None]:
    """Return a context without TF32, which recent GPUs use and which keeps 10 mantissa bits.

    Several threads can be inside it at once.
    """
    return _SHARED_PRECISION


def describe_device(device: torch.device) -> str:
    """Return the name of `device`. For a CPU, include its instruction set and thread count."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type != "cpu":
        return "Apple GPU (MPS)" if device.type == "mps" else str(device)
    architecture = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    return f"CPU ({architecture}, {torch.get_num_threads()} threads)"
