"""From the output of a `transformers` model's top block to its predictions."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from lm_dynamics.models.arithmetic import FastProducts
from lm_dynamics.models.huggingface.anatomy import EnoughError, bypassed
from lm_dynamics.models.protocol import Readout


@dataclass(frozen=True)
class ModelReadout(Readout):
    """All that the model does after its top block, such as a final norm or a cap on logits."""

    model: Any = None
    anatomy: Any = None
    is_linear = False

    def logits(self, top: Tensor) -> Tensor:
        ids = torch.zeros(len(top), 1, dtype=torch.long, device=top.device)
        with bypassed(self.model, self.anatomy, top[:, None]), FastProducts():
            return self.model(input_ids=ids, use_cache=False).logits[:, 0]

    def chosen_logits(self, top: Tensor, targets: Tensor) -> Tensor:
        """The decoder gives one logit, and whatever the model does to its logits is still done."""

        def decode(x: Tensor) -> Tensor:
            return Readout.chosen_logits(self, x[:, 0], targets)[:, None, None]

        if getattr(self.decoder.forward, "__func__", None) is nn.Linear.forward:
            # It fails in a model that treats some tokens apart.
            with suppress(IndexError, RuntimeError), patch.object(self.decoder, "forward", decode):
                if (logits := self.logits(top)).shape[1] == 1:
                    return logits[:, 0]
        return self.logits(top).gather(1, targets[:, None])[:, 0]

    def decoder_input(self, top: Tensor) -> Tensor:
        inputs: list[Tensor] = []

        def stop(decoder: nn.Module, args: Any) -> None:
            inputs.append(args[0])
            raise EnoughError

        with self.decoder.register_forward_pre_hook(stop), suppress(EnoughError):
            self.logits(top)
        return inputs[0].flatten(0, -2)

    @cached_property
    def ends_with_decoder(self) -> bool:
        if getattr(self.decoder.forward, "__func__", None) is not nn.Linear.forward:
            return False
        weight = self.decoder.weight
        logits = torch.linspace(-1e4, 1e4, len(weight), device=weight.device)
        with patch.object(self.decoder, "forward", lambda x: logits[None, None].clone()):
            return torch.equal(self.logits(weight.new_zeros(1, self.anatomy.width))[0], logits)
