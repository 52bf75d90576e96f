"""Settings of the process and the device that make training fast."""

import ctypes
import platform

import torch

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def usable_gpus() -> int:
    """torch counts a card even if its driver is too old to use."""
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def device_called(name: str | None) -> torch.device:
    """By default the best. Raises ValueError."""
    known = ["cpu"]
    if gpus := usable_gpus():
        known += ["cuda", *(f"cuda:{n}" for n in range(gpus))]
    if name and name.lower() not in known:
        raise ValueError(f"this machine has {', '.join(known)}")
    return torch.device(name.lower()) if name else best_device()


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return str(torch.cuda.get_device_name(device))
    return str(torch.cpu.get_capabilities().get("cpu_name") or platform.machine()).strip() + " (CPU)"


def configure_process(threads: int) -> None:
    torch.set_num_threads(threads)
    if platform.libc_ver()[0] == "glibc":
        # By default glibc hands activations back to the system after each step, and faults them in again.
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 1 << 30)
        libc.mallopt(M_TRIM_THRESHOLD, (1 << 31) - 1)


def fast_half(device: torch.device) -> torch.dtype | None:
    """The half-precision type whose products this device has instructions for."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return torch.bfloat16 if device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16") else None


def use_precision(device: torch.device, precision: str) -> torch.dtype:
    """The type to compute in. Allows TF32 unless the recipe asks for fp32."""
    if device.type != "cuda":
        return torch.float32
    torch.set_float32_matmul_precision("highest" if precision == "fp32" else "high")
    torch.backends.cudnn.allow_tf32 = precision != "fp32"  # convolutions have a switch of their own
    return torch.float32 if precision == "fp32" else fast_half(device) or torch.float32
