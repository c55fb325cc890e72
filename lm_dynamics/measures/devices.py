"""Where sums in float64 are taken."""

import torch


def float64_device(device: torch.device) -> torch.device:
    """A CUDA device itself, and the CPU for any other: Apple's MPS has no float64."""
    return device if device.type == "cuda" else torch.device("cpu")
