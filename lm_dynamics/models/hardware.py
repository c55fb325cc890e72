"""Which device and number format to use."""

import torch

from lm_dynamics.core.errors import SettingError, warn


def choose_device(accelerator: str = "auto", card: int = 0, fall_back: bool = True) -> torch.device:
    """`card` is the GPU to try. If it cannot compute, `auto` may `fall_back` on the CPU."""
    if accelerator == "cuda" and not torch.cuda.is_available():
        raise SettingError(
            "CUDA was asked for, and PyTorch finds no GPU.\n"
            "Check the driver and that PyTorch is a CUDA build, or leave the choice at auto."
        )
    if accelerator == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    try:
        # is_available() is also true of a card that this build has no kernels for.
        torch.ones(2, device=f"cuda:{card}").sum().item()
    except Exception as error:  # CUDA's start-up raises several kinds
        reason = str(error).strip().partition("\n")[0]
        fault = f"PyTorch {torch.__version__} finds a GPU but cannot compute on it ({reason})"
        cure = (
            "Unless the card is busy or full, install a PyTorch build whose CUDA version supports "
            "it (https://pytorch.org/get-started/locally/)"
        )
        if accelerator == "cuda" or not fall_back:
            raise SettingError(f"{fault}.\n{cure}, or set the accelerator to cpu.") from error
        warn(f"{fault}, so the CPU is used. {cure}.")
        return torch.device("cpu")
    return torch.device("cuda")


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
