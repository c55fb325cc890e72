"""A `transformers` model that is trained here: its own blocks, under our losses."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any, Self, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lm_dynamics.core.errors import CheckpointError, SettingError
from lm_dynamics.models.arithmetic import FastProducts, measuring
from lm_dynamics.models.huggingface.anatomy import EnoughError
from lm_dynamics.models.huggingface.network import HuggingFaceNetwork
from lm_dynamics.models.huggingface.plain import explained, make_plain
from lm_dynamics.models.huggingface.readout import ModelReadout
from lm_dynamics.models.huggingface.shape import CURE, Shape
from lm_dynamics.models.protocol import Network, readout_of
from lm_dynamics.models.softmax import Candidates
from lm_dynamics.models.trainable import Trainable


class Body(Trainable, HuggingFaceNetwork):
    family, config_class = "transformers", Shape
    architecture: Shape

    def __init__(self, architecture: Shape) -> None:
        name = architecture.config.model_type
        try:
            with explained(f"a {name} of this shape cannot be run", CURE, SettingError):
                model = architecture.build()
                # A mixture of experts may add a term that balances them. `make_plain` turns it off.
                balances = bool(getattr(model.config, "output_router_logits", False))
                make_plain(model)
                super().__init__(architecture, model)
                self._balancing = {"output_router_logits": True} if balances else {}
                self.has_plain_loss = self._has_plain_loss()
        except CheckpointError as error:
            raise SettingError(f"a {name} cannot be trained here: {error}") from error
        self.max_context = architecture.context

    @classmethod
    def adopting(cls, network: HuggingFaceNetwork, context: int) -> Self:
        """A copy of any such network, to be trained on windows of `context` tokens."""
        if isinstance(network, Body):
            shape = Shape(network.architecture.definition, context)
        else:
            shape = Shape.of_model(network.model, context)
        limit = getattr(shape.config, "max_position_embeddings", None) or context
        if 0 < limit < context:
            raise SettingError(
                f"this model reads at most {limit:,} tokens at once.\nLower model.context."
            )
        return cls.from_weights(shape, network.state_dict())

    def copy(self) -> Self:
        return Network.copy(self)

    @property
    def embedding(self) -> nn.Embedding:  # type: ignore[override]
        return self.model.get_input_embeddings()

    def top_states(
        self, ids: Tensor, carried: list[Tensor], dropout: float = 0.0, sparse: bool = False
    ) -> tuple[Tensor, list[Tensor]]:
        tops: list[Tensor] = []

        def keep(block: nn.Module, args: Any, output: Any) -> None:
            tops.append(output if isinstance(output, Tensor) else output[0])
            raise EnoughError

        top = self._blocks[-1]
        with (
            self._training(dropout, sparse),
            top.register_forward_hook(keep),
            suppress(EnoughError),
        ):
            self.model.base_model(input_ids=ids.T, use_cache=False)
        return tops[0].transpose(0, 1), []

    def features(self, top: Tensor) -> Tensor:
        return self._readout.decoder_input(top.flatten(0, -2)).view(*top.shape[:-1], -1)

    def loss(
        self,
        ids: Tensor,
        targets: Tensor,
        candidates: Candidates | None,
        carried: list[Tensor],
        dropout: float = 0.0,
        sparse: bool = False,
    ) -> tuple[Tensor, list[Tensor]]:
        if self.has_plain_loss:
            return super().loss(ids, targets, candidates, carried, dropout, sparse)
        with self._training(dropout, sparse):
            return self._labelled(ids.T, targets.view_as(ids).T.contiguous()).loss, []

    def _labelled(self, ids: Tensor, targets: Tensor) -> Any:
        labels = {"labels": targets, "shift_labels": targets}
        return self.model(input_ids=ids, use_cache=False, **labels, **self._balancing)

    def _has_plain_loss(self) -> bool:
        """Whether it neither scales nor caps its decoder's logits, and adds no term to its loss.

        One that does is trained on its own loss, whose labels must then be the next tokens.
        """
        ids, other = torch.tensor([[[1, 2, 0, 1]], [[2, 0, 1, 2]]])

        def added(targets: Tensor) -> Tensor:
            output = self._labelled(ids, targets)
            return output.loss - F.cross_entropy(output.logits[0], targets[0])

        with measuring(self):
            if self._readout.ends_with_decoder and not self._balancing:
                output = self.train().model(input_ids=ids, labels=ids, use_cache=False)
                if output.loss.isclose(F.cross_entropy(output.logits[0, :-1], ids[0, 1:])):
                    return True
        with measuring(self):
            if not added(ids).isclose(added(other), atol=1e-5):
                raise CheckpointError(f"its loss is not that of the next token.\n{CURE}")
        return False

    @property
    def _readout(self) -> ModelReadout:
        return cast(ModelReadout, readout_of(self))

    @property
    def _blocks(self) -> list[nn.Module]:
        return [self.model.get_submodule(name) for name in self.anatomy.blocks]

    @contextmanager
    def _training(self, dropout: float, sparse: bool) -> Iterator[None]:
        """With dropout on the embedding, and on what each block adds to the residual stream."""

        def thinned(block: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
            before = args[0] if args else kwargs["hidden_states"]
            if isinstance(output, Tensor):
                return before + F.dropout(output - before, dropout)
            return thinned(block, args, kwargs, output[0]), *output[1:]

        self.embedding.sparse = sparse
        with ExitStack() as stack, nullcontext() if torch.is_grad_enabled() else FastProducts():
            if dropout:
                hook = self.embedding.register_forward_hook(lambda *c: F.dropout(c[-1], dropout))
                stack.enter_context(hook)
                for block in self._blocks:
                    stack.enter_context(block.register_forward_hook(thinned, with_kwargs=True))
            yield
