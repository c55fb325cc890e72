"""From the output of a `transformers` model's top block to its predictions."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lm_dynamics.models.arithmetic import FastProducts
from lm_dynamics.models.huggingface.anatomy import EnoughError, bypassed
from lm_dynamics.models.protocol import Readout

_TILE = 512  # tokens, and entries of the vocabulary: so many logits stay in a CPU's cache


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

    @torch.no_grad()
    def log_probabilities(self, top: Tensor, targets: Tensor) -> Tensor:
        """On a CPU, logits that are just the decoder's are made and summed a tile at a time."""
        is_large = top.is_cpu and targets.numel() >= _TILE // 8 and len(self.decoder.weight) > _TILE
        if not (is_large and self.ends_with_decoder):
            return Readout.log_probabilities(self, top, targets)
        features = self.decoder_input(top.flatten(0, -2))
        parts = -(-len(features) // _TILE)
        tiles = map(self._tiled, features.chunk(parts), targets.flatten().chunk(parts))
        return torch.cat(list(tiles)).view(targets.shape)

    def decoder_input(self, top: Tensor) -> Tensor:
        """(tokens, width) -> (tokens, the decoder's width). Gradients pass through it."""
        inputs: list[Tensor] = []

        def stop(decoder: nn.Module, args: Any) -> None:
            inputs.append(args[0])
            raise EnoughError

        with self.decoder.register_forward_pre_hook(stop), suppress(EnoughError):
            self.logits(top)
        return inputs[0].flatten(0, -2)

    @cached_property
    def ends_with_decoder(self) -> bool:
        """Whether the decoder is a plain map, whose logits the model does not cap, scale or cut."""
        if getattr(self.decoder.forward, "__func__", None) is not nn.Linear.forward:
            return False
        weight = self.decoder.weight
        logits = torch.linspace(-1e4, 1e4, len(weight), device=weight.device)
        with patch.object(self.decoder, "forward", lambda x: logits[None, None].clone()):
            return torch.equal(self.logits(weight.new_zeros(1, self.anatomy.width))[0], logits)

    def _tiled(self, features: Tensor, targets: Tensor) -> Tensor:
        weight, bias = self.decoder.weight, self.decoder.bias
        peaks, sums, chosen = [], [], []
        within = (targets % _TILE)[:, None]
        for first in range(0, len(weight), _TILE):
            tile = slice(first, first + _TILE)
            with FastProducts():
                logits = F.linear(features, weight[tile], None if bias is None else bias[tile])
            chosen.append(logits.gather(1, within.clamp(max=logits.shape[1] - 1)))
            peaks.append(logits.amax(1, keepdim=True))
            sums.append(logits.sub_(peaks[-1]).exp_().sum(1, keepdim=True))
        own = torch.cat(chosen, 1).gather(1, targets[:, None] // _TILE)
        return -(torch.cat(peaks, 1) - own + torch.cat(sums, 1).log()).logsumexp(1)
