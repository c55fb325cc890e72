"""A `transformers` model as a `Network`. Hooks read and ablate its own forward pass."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, Self
from unittest.mock import patch

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers.activations import NewGELUActivation
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from lm_dynamics.core.errors import CheckpointError, DataError
from lm_dynamics.core.randomness import random_streams_kept
from lm_dynamics.models.arithmetic import FastProducts, measured, measuring
from lm_dynamics.models.huggingface import heads
from lm_dynamics.models.huggingface.anatomy import GATE, Anatomy, bypassed, find_anatomy, hooked
from lm_dynamics.models.huggingface.plain import float_copy
from lm_dynamics.models.protocol import (
    Chunk,
    Ids,
    Network,
    Patterns,
    Positions,
    Readout,
    Rows,
    readout_of,
)
from lm_dynamics.models.trees import Tree, chosen_positions, padded
from lm_dynamics.models.units import EMBEDDING, HEAD, Interventions, Site, UnitSpace

# Tokens in a batch. On a GPU it is halved until it fits.
_CPU_TOKENS, _GPU_TOKENS = 1024, 65_536
_FEWEST_SHARING = 8  # fewer rows than this do not repay caching their prefix


class _EnoughError(Exception):
    """Ends a forward pass once the highest site that was asked for has been read."""


class _Prefix(NamedTuple):
    fed: list[int]  # before every row
    cached: dict[str, Any]  # the keyword argument that stands for the tokens before those


_NO_PREFIX = _Prefix([], {})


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


class HuggingFaceNetwork(Network):
    """Layer L is the output of block L, before any final norm. Layer -1 is what block 0 reads."""

    is_recurrent = False
    has_positions = True  # a state-space model has none, but equal lengths do it no harm
    ablates_to = "mean"
    sites: dict[Site, int]

    def __init__(self, model: Any, anatomy: Anatomy | None = None) -> None:
        """It takes over `model`, which must be plain and in float32."""
        super().__init__()
        self.model = model
        self.eval()
        for module in list(model.modules()):
            for name, child in module.named_children():
                if type(child) is NewGELUActivation:  # the same function, in one pass and not eight
                    setattr(module, name, nn.GELU("tanh"))
        with measuring(self):
            self.anatomy = shape = anatomy or find_anatomy(model)
        config = model.config.get_text_config()
        self.kind = model.config.model_type
        limits = [getattr(config, key, None) for key in ("max_position_embeddings", "max_seq_len")]
        self.max_context = next((n for n in limits if isinstance(n, int) and n > 0), None)
        self.outputs = [EMBEDDING, *(Site(layer, "block") for layer in range(len(shape.blocks)))]
        self.sites = dict.fromkeys(self.outputs, shape.width) | {
            Site(layer, "mlp"): neurons for layer, neurons in enumerate(shape.mlps.values())
        }
        for layer, mixers in shape.mixers.items():
            count = sum(mixer.count for mixer in mixers)
            self.sites[Site(layer, HEAD)] = count * max(mixer.size for mixer in mixers)
            if any(mixer.scan for mixer in mixers):
                self.sites[Site(layer, GATE)], self.memory_gate = count, GATE
        self.state_names = (*[HEAD] * bool(shape.mixers), *["mlp"] * bool(shape.mlps), "block")
        if anatomy is None and self.readout is not None:
            self._check_readout()

    @property
    def vocabulary_size(self) -> int:
        return len(self.model.get_input_embeddings().weight)

    def describe(self) -> str:
        millions = sum(weight.numel() for weight in self.parameters()) / 1e6
        return (
            f"{len(self.anatomy.blocks)} x {self.anatomy.width} {self.kind}, "
            f"{self.vocabulary_size:,} tokens, {millions:,.3g} million parameters"
        )

    def untrained(self, seed: int) -> Self:
        with random_streams_kept(), torch.device("cpu"), torch.inference_mode(False):
            torch.default_generator.manual_seed(seed)
            fresh = type(self.model)(copy.deepcopy(self.model.config)).float()
        return type(self)(fresh, self.anatomy).to(self.device)

    def copy(self) -> Self:
        return type(self)(float_copy(self.model), self.anatomy)

    @property
    def readout(self) -> Readout | None:
        if (decoder := self.model.get_output_embeddings()) is None:
            return None
        return ModelReadout(self.outputs[-1], None, decoder, self.model, self.anatomy)

    def ablated_site(self, mapped: Site) -> Site:
        return mapped

    def space(self, site: Site) -> UnitSpace:
        if site.name != HEAD:
            return super().space(site)
        count = sum(mixer.count for mixer in self.anatomy.mixers[site.layer])
        return UnitSpace(site, count, self.sites[site] // count)

    def outgoing_norms(self, site: Site) -> NDArray[np.float64] | None:
        if site.name != HEAD:
            return None
        mixers = heads.numbered(self.anatomy.mixers[site.layer])
        return torch.cat([heads.outgoing_norms(self.model, m) for m in mixers]).cpu().numpy()

    @measured
    def attention(self, rows: Rows) -> Iterator[Patterns]:
        mixers = [(n, m) for n, some in self.anatomy.mixers.items() for m in some if not m.scan]

        def read(batch: list[int]) -> list[Patterns]:
            lengths, layers = self._tensor([len(rows[row]) for row in batch]), {}
            is_token = torch.arange(len(rows[batch[0]]), device=self.device) < lengths[:, None]

            def keep(layer: int, x: Tensor) -> Tensor:
                weights = attending.pattern()
                weights = weights.reshape(len(batch), -1, *weights.shape[-2:])
                layers.setdefault(layer, []).append(weights * is_token[:, None, :, None])
                return x

            with ExitStack() as stack, heads.Attending() as attending:
                for layer, mixer in mixers:
                    projection = self.model.get_submodule(mixer.projection)
                    stack.enter_context(heads.hooked_input(projection, partial(keep, layer)))
                self._forward([rows[row] for row in batch], [Site(mixers[-1][0], HEAD)], _NO_PREFIX)
            return [Patterns(n, self._tensor(batch), torch.cat(w, 1)) for n, w in layers.items()]

        if mixers:
            self._check_length(max(map(len, rows)))
            yield from chain.from_iterable(self._in_batches(rows, 0, read))

    @measured
    def activations(
        self, rows: Rows, sites: Sequence[Site], at: Positions = None, prefix: Ids = ()
    ) -> Iterator[Chunk]:
        wanted, start = chosen_positions(rows, at, 0).to(self.device), self._after(prefix, rows)

        def read(batch: list[int]) -> Chunk:
            outputs = self._forward([rows[row] for row in batch], sites, start)
            numbers, length = self._tensor(batch), max(len(rows[row]) for row in batch)
            row, time = wanted[numbers, :length].nonzero(as_tuple=True)
            index = row * (len(start.fed) + length) + len(start.fed) + time
            values = {site: outputs[site].flatten(0, 1).index_select(0, index) for site in sites}
            return Chunk(numbers[row], time, values)

        yield from self._in_batches(rows, len(start.fed), read)

    def score(
        self, rows: Rows, at: Positions = None, prefix: Ids = (), interventions: Interventions = ()
    ) -> Tensor:
        readout, wanted = readout_of(self), chosen_positions(rows, at, 1).to(self.device)
        # Rows that differ only in what is held at the top block's output are read once.
        at_top = [each for each in interventions if each.space.site == readout.site]
        below = [each for each in interventions if each.space.site != readout.site]
        copies: dict[Any, list[int]] = {}
        for n, row in enumerate(rows):
            held = (each.units[n].numpy().tobytes() if each.is_uniform else n for each in below)
            copies.setdefault((np.asarray(row, np.int64).tobytes(), *held), []).append(n)
        groups, ids = list(copies.values()), self._tensor(padded(rows))
        distinct = [rows[group[0]] for group in groups]
        scores = torch.full(wanted.shape, torch.nan, dtype=torch.float32, device=self.device)

        def read(batch: list[int]) -> None:
            firsts, fed = self._tensor([groups[n][0] for n in batch]), len(start.fed)
            chosen = [each.of(firsts) for each in below]
            tops = self._forward([distinct[n] for n in batch], [readout.site], start, chosen)
            uses = [(row, place) for place, n in enumerate(batch) for row in groups[n]]
            numbers, places = self._tensor(uses).T
            asked = wanted[numbers].nonzero()
            asked = asked[asked[:, 1] + fed > 0]  # nothing predicts the very first token
            for use, time in (some.T for some in asked.split(_CPU_TOKENS) if len(some)):
                row, top = numbers[use], tops[readout.site][places[use], time + fed - 1]
                after = time > 0  # the prefix predicts a row's first token, and stays intact
                for each in (each.of(row[after]) for each in at_top):
                    top[after] = each.applied(top[after, None], time[after, None] - 1)[:, 0]
                scores[row, time] = readout.log_probabilities(top, ids[row, time])

        with measuring(self):
            start = self._after(prefix, distinct)
            list(self._in_batches(distinct, len(start.fed), read))
        return scores

    def read_tree(
        self, tree: Tree, wanted: Tensor, interventions: Interventions = ()
    ) -> Iterator[Tensor]:
        """Each branch is a row for each variant. The blocks below all interventions run once."""
        if not interventions:
            yield from super().read_tree(tree, wanted)
            return
        top, (paths, owned) = self.outputs[-1], tree.branches
        sites = [each.space.site for each in interventions]
        skipped = min(site.layer + (site in self.outputs) for site in sites)
        skipped *= self._can_skip(skipped)
        below = self.at_nodes(tree, self.outputs[skipped])

        def read(variants: Tensor, tops: Tensor, batch: list[int]) -> None:
            variant = self._tensor(batch) // len(paths)
            branches = [n % len(paths) for n in batch]
            nodes = self._tensor(padded([paths[n] for n in branches], 0))
            chosen = [each.of(variants[variant]) for each in interventions]
            with bypassed(self.model, self.anatomy, below[nodes], skipped):
                rows = [tree.tokens[paths[n]] for n in branches]
                outputs = self._forward(rows, [top], _NO_PREFIX, chosen, nodes)[top]
            row, time = self._tensor(padded([owned[n] for n in branches], 0).nonzero())
            tops[variant[row], nodes[row, time]] = outputs[row, time]

        for variants in tree.variants(len(interventions[0].units), self.device):
            if sites == [top] and skipped:
                depths = self._tensor(tree.depths)[wanted]
                yield interventions[0].of(variants).applied(below[wanted], depths, wanted)
                continue
            tops = below.new_zeros(len(variants), *below.shape)
            list(self._in_batches(paths * len(variants), 0, partial(read, variants, tops)))
            yield tops[:, wanted]

    @torch.no_grad()
    def _can_skip(self, blocks: int) -> bool:
        """Whether the later blocks need nothing from the first `blocks` but their output."""
        rows, last, top = [[2, 3, 4, 5]], self.outputs[blocks], self.outputs[-1]
        expected = self._forward(rows, [last, top], _NO_PREFIX)
        skipping = bypassed(self.model, self.anatomy, expected[last], blocks)
        with suppress(AttributeError, KeyError, RuntimeError, TypeError), skipping:
            return _close(self._forward(rows, [top], _NO_PREFIX)[top], expected[top])
        return False

    def _in_batches(self, rows: Rows, fed: int, read: Callable[[list[int]], Any]) -> Iterator[Any]:
        """`read` of each batch of rows, after `fed` tokens. Longest first, for little padding."""
        left = sorted(range(len(rows)), key=lambda row: -len(rows[row]))
        tokens = _CPU_TOKENS if self.device.type == "cpu" else _GPU_TOKENS
        while left:
            length = max(1, fed + len(rows[left[0]]))
            batch = left[: max(1, tokens // length)]
            try:
                result = read(batch)
            except torch.OutOfMemoryError:
                if len(batch) == 1:
                    raise
                tokens = len(batch) // 2 * length
            else:
                left = left[len(batch) :]
                yield result

    def _forward(
        self,
        rows: Rows,
        sites: Sequence[Site],
        start: _Prefix,
        interventions: Interventions = (),
        nodes: Tensor | None = None,
    ) -> dict[Site, Tensor]:
        """Each site's (rows, fed prefix + longest row, width), with no later block or decoder run.

        Padding comes after a row's last token, where a causal model needs no mask for it.
        """
        ids, fed = padded([np.concatenate([start.fed, row]) for row in rows], 0), len(start.fed)
        positions = torch.arange(ids.shape[1] - fed, device=self.device)
        outputs: dict[Site, Tensor] = {}

        def hold(site: Site, x: Tensor) -> Tensor:
            values = x.reshape(*ids.shape, -1)  # some MLPs work on the tokens of all rows as one
            for each in (each for each in interventions if each.space.site == site):
                held = each.applied(values[:, fed:], positions, nodes)
                values = torch.cat([values[:, :fed], held], 1) if fed else held
            return values.reshape(x.shape)

        def read(site: Site, x: Tensor) -> Tensor:
            if site in sites:
                outputs[site] = x.reshape(*ids.shape, -1)
                if len(outputs) == len(set(sites)):
                    raise _EnoughError
            return x

        with ExitStack() as stack, suppress(_EnoughError), FastProducts():
            for site in {*sites, *(each.space.site for each in interventions)}:
                visits = partial(hold, site), partial(read, site)
                stack.enter_context(hooked(self.model, self.anatomy, site, *visits))
            self.model.base_model(
                input_ids=self._tensor(ids), use_cache=bool(start.cached), **start.cached
            )
        return outputs

    def _after(self, prefix: Ids, rows: Rows) -> _Prefix:
        """The prefix as a key-value cache, if that saves work and changes no value."""
        whole, longest = _Prefix([int(i) for i in prefix], {}), max(rows, key=len)
        self._check_length(len(prefix) + len(longest))
        if len(rows) < _FEWEST_SHARING or len(prefix) < 2 + len(longest) // 4:
            return whole
        # The last token is fed again, because its output predicts each row's first.
        output = self.model.base_model(input_ids=self._tensor([whole.fed[:-1]]), use_cache=True)
        cached = {key: _shared(cache) for key, cache in output.items() if _is_key_value(cache)}
        if not cached:
            return whole
        short, top = _Prefix(whole.fed[-1:], cached), self.outputs[-1]
        expected = self._forward([longest], [top], whole)[top][:, len(prefix) - 1 :]
        with suppress(RuntimeError):  # a model may keep more in its cache than `_shared` provides
            if _close(self._forward([longest, longest], [top], short)[top], expected):
                return short
        return whole

    def _check_length(self, tokens: int) -> None:
        if self.max_context and tokens > self.max_context:
            raise DataError(
                f"this model reads at most {self.max_context:,} tokens at once, and was given "
                f"{tokens:,}.\nPass a shorter text."
            )

    def _check_readout(self) -> None:
        ids, readout = [2, 3, 4, 5], readout_of(self)
        with measuring(self):
            with FastProducts():  # two back ends round Pythia's logits too differently
                expected = self.model(input_ids=self._tensor([ids]), use_cache=False).logits[0]
            top = self._forward([ids], [readout.site], _NO_PREFIX)[readout.site][0]
            if not _close(readout.logits(top), expected):
                raise CheckpointError(
                    "its logits do not follow from the output of its top block alone, so its "
                    "blocks are not a plain stack.\nUse a model of another architecture."
                )


def _is_key_value(cache: Any) -> bool:
    plain = (DynamicLayer, DynamicSlidingWindowLayer)
    return type(cache) is DynamicCache and all(type(layer) in plain for layer in cache.layers)


def _shared(cache: Any) -> Any:
    """A cache of one row, changed so that any batch can read it and none adds to it."""

    def update(keys: Tensor, values: Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:
        kept = cache.layers[layer_idx]
        pairs = (kept.keys, keys), (kept.values, values)
        return tuple(torch.cat([old.expand(len(new), -1, -1, -1), new], 2) for old, new in pairs)

    cache.update = update
    return cache


def _close(actual: Tensor, expected: Tensor) -> bool:
    """Whether each vector is within rounding of its expected value."""
    errors = torch.linalg.vector_norm(actual - expected, dim=-1)
    return bool((errors <= 2e-5 * torch.linalg.vector_norm(expected, dim=-1)).all())
