"""From any checkpoint or module to a model with its vocabulary and tokeniser."""

import copy
from pathlib import Path
from typing import Any

import torch

from lm_dynamics.checkpoints import native
from lm_dynamics.checkpoints.series import find_series
from lm_dynamics.errors import CheckpointError
from lm_dynamics.models.language_model import LanguageModel


def load(source: str | Path | LanguageModel, vocab: Any = None, **overrides: Any) -> LanguageModel:
    """Open a checkpoint as a copy on the CPU, in eval mode."""
    if isinstance(source, LanguageModel):
        model = copy.deepcopy(source)
        model.network.cpu().eval()
        return model
    path = find_series(source)[-1].path
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        raise CheckpointError(f"{path} is damaged or cut short. Copy it again.") from error
    if not native.is_native(content):
        raise CheckpointError(f"{path} was not written by lm-dynamics.")
    return native.from_content(content, path)
