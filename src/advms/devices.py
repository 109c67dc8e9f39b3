"""Which device does the work, and what it is good at."""

from itertools import chain

import torch

from advms.errors import AdvmsError

Device = str | torch.device | None


def choose_device(name: Device = None, module: torch.nn.Module | None = None) -> torch.device:
    """The named device; otherwise the accelerator that `module` is on; otherwise CUDA, MPS or the CPU."""
    if name is None or name == "auto":
        current = device_of(module) if module is not None else None
        if current is not None and current.type != "cpu":
            return current
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise AdvmsError(
            f"The device {str(name)!r} is not available here. Use auto, cpu, or a cuda, cuda:N or mps "
            "device that this machine has."
        ) from error


def device_of(module: torch.nn.Module) -> torch.device | None:
    return next((tensor.device for tensor in chain(module.parameters(), module.buffers())), None)


def sent(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A CPU tensor on the device. CUDA takes its own copy at once, so the host need not wait for queued work."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def has_native_bfloat16(device: torch.device) -> bool:
    """Emulated bfloat16 is slower than float32, so only real instructions count."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    capabilities = torch.cpu.get_capabilities()
    return device.type == "cpu" and bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
