"""Which device and number format to use."""

import torch

from lm_dynamics.errors import SettingError


def choose_device(accelerator: str = "auto") -> torch.device:
    present = torch.cuda.is_available()
    if accelerator == "cuda" and not present:
        raise SettingError(
            "CUDA was asked for, and PyTorch finds no GPU.\n"
            "Check the driver and that PyTorch is a CUDA build, or leave the choice at auto."
        )
    return torch.device("cuda" if present and accelerator != "cpu" else "cpu")


def has_bfloat16(device: torch.device) -> bool:
    """By the hardware's flags, never by a timing. Emulating it is far slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    flags = torch.cpu.get_capabilities()
    return bool(flags.get("avx512_bf16") or flags.get("amx_bf16"))


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type != "cpu":
        return device.type
    name = torch.cpu.get_capabilities().get("cpu_name") or "CPU"
    return f"{name}, threads: {torch.get_num_threads()}"
