"""Where weights go, in which type, and how much room they take there."""

from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from pytest_tokcheck.core.errors import Skip

_HEADROOM = 0.8  # The rest of a device's free memory is for activations and the cache.
_OUT_OF_MEMORY = ("out of memory", "allocate memory", "ALLOC_FAILED")


@dataclass(frozen=True)
class Placement:
    device: str  # of the inputs
    room: dict[int, int] | None = None  # in bytes, for each GPU that the weights are spread over

    def __str__(self) -> str:
        return f"{len(self.room)} GPUs" if self.room else self.device


def choose_device(wanted: str) -> str:
    import torch

    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if wanted == "auto":
        return next(name for name, there in available.items() if there)
    kind, _, index = wanted.partition(":")
    if not available[kind] or (index and int(index) >= torch.cuda.device_count()):
        raise Skip(f"torch finds no device {wanted}: pass --tokcheck-device auto")
    return wanted


def place(device: str, size: int) -> Placement:
    """On one device if that is enough. `cuda` without a number stands for all GPUs. Raises Skip."""
    import torch

    if size <= (room := room_on(device)):
        return Placement(device)
    placement = Placement(device)
    if device == "cuda" and torch.cuda.device_count() > 1:
        placement = Placement(device, {n: room_on(f"cuda:{n}") for n in range(torch.cuda.device_count())})
        if size <= (room := sum((placement.room or {}).values())):
            return placement
    raise Skip(f"{size / 2**30:.1f} GiB of weights do not fit on {placement}, with room for {room / 2**30:.1f}")


def room_on(device: str) -> int:
    import psutil
    import torch

    if device == "cpu":
        return int(psutil.virtual_memory().available * _HEADROOM)
    free = torch.mps.recommended_max_memory() if device == "mps" else torch.cuda.mem_get_info(_index(device))[0]
    return int(free * _HEADROOM)


def size_when_loaded(device: str, file_bytes: int, config: dict[str, Any]) -> int:
    """transformers unpacks a quantized model to 16 bits where it has no kernels for it, and a CPU gets 32."""
    quantization = config.get("quantization_config") or {}
    method, capability = quantization.get("quant_method"), _capability(device)
    bits = 32 if (config.get("dtype") or config.get("torch_dtype")) == "float32" and not method else 16
    if method == "fp8" and capability < (8, 9):
        bits = 8
    elif method == "mxfp4" and not (capability >= (7, 5) and find_spec("triton") and find_spec("kernels")):
        bits = 4
    elif method == "compressed-tensors":
        groups = (quantization.get("config_groups") or {}).values()
        bits = min(((group.get("weights") or {}).get("num_bits") or 16 for group in groups), default=16)
    return file_bytes * (32 if device == "cpu" else max(16, bits)) // bits


def choose_dtype(device: str, saved_as: str | None) -> str:
    """Half precision is slow on most CPUs. On a GPU, the type that the weights were saved in is the safe one."""
    import torch

    if device == "cpu":
        return "float32"
    # is_bf16_supported() also says yes where bfloat16 is only emulated, and asks the current GPU alone.
    is_emulated = device.startswith("cuda") and not torch.version.hip and _capability(device) < (8, 0)
    return "float16" if saved_as == "bfloat16" and is_emulated else "auto"


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA's own allocator has a class for it. cuBLAS and cuDNN report a status."""
    return isinstance(error, MemoryError) or any(words in str(error) for words in _OUT_OF_MEMORY)


def _capability(device: str) -> tuple[int, int]:
    import torch

    return torch.cuda.get_device_capability(_index(device)) if device.startswith("cuda") else (0, 0)


def _index(device: str) -> int | None:
    return int(index) if (index := device.partition(":")[2]) else None
