"""A `transformers` model as a `Network`. Hooks read and ablate its own forward pass."""

import copy
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers.activations import NewGELUActivation
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from lm_dynamics.core.errors import CheckpointError, DataError, SettingError
from lm_dynamics.core.randomness import random_streams_kept
from lm_dynamics.models.arithmetic import FastProducts, measured, measuring
from lm_dynamics.models.huggingface import heads
from lm_dynamics.models.huggingface.anatomy import (
    GATE,
    Anatomy,
    EnoughError,
    bypassed,
    find_anatomy,
    hooked,
    thinned,
)
from lm_dynamics.models.huggingface.plain import float_copy
from lm_dynamics.models.huggingface.readout import ModelReadout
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
_DECODED = 1024  # tokens whose probabilities are worked out together
_PROBE = [2, 3, 4, 5]


class _Prefix(NamedTuple):
    fed: list[int]  # before every row
    cached: dict[str, Any]  # the keyword argument that stands for the tokens before those


_NO_PREFIX = _Prefix([], {})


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
        self._verdicts: dict[Hashable, bool] = {}
        self.eval()
        for module in list(model.modules()):
            for name, child in module.named_children():
                if type(child) is NewGELUActivation:  # the same function, in one pass and not eight
                    setattr(module, name, nn.GELU("tanh"))
            if hasattr(module, "A_log") and hasattr(module, "chunk_size"):
                module.chunk_size = min(module.chunk_size, 64)  # a scan pads each row to a chunk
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

    @measured
    def continuations(
        self, contexts: Rows, shared: Rows, sites: Sequence[Site], onset: int, prefix: Ids = ()
    ) -> Iterator[Chunk]:
        """Contexts of one length that recur are read once each, into a cache, if that is exact."""
        uses, length = _copies(contexts), len(shared[0])
        distinct = [[*prefix, *contexts[rows[0]]] for rows in uses]

        def read(batch: list[int]) -> Chunk:
            pairs = [(row, place) for place, n in enumerate(batch) for row in uses[n]]
            rows, places = self._tensor(pairs).T
            start = self._branching([distinct[n] for n in batch], places)
            outputs = self._forward([shared[row] for row, _ in pairs], sites, start)
            positions = torch.arange(length, device=self.device).repeat(len(rows))
            values = {site: outputs[site].flatten(0, 1) for site in sites}
            return Chunk(rows.repeat_interleave(length), positions, values)

        def is_exact() -> bool:
            top, first = self.outputs[-1], distinct[0]
            expected = self._forward([[*first, *shared[0]]], [top], _NO_PREFIX)[top][:, -length:]
            start = self._branching([first], self._tensor([0, 0]))
            return _close(self._forward([shared[0]] * 2, [top], start)[top], expected)

        self._check_length(max(map(len, distinct)) + length)
        is_even = len(set(map(len, distinct))) == 1 and len(distinct[0]) > 0 and not onset
        tokens = max(len(distinct[0]), length * max(map(len, uses)))  # of one context, in one pass
        repays = len(uses) <= len(contexts) / 2 and len(prefix) <= len(contexts[0])
        if is_even and repays and self._allows((len(distinct[0]), length), is_exact):
            yield from self._in_batches(distinct, tokens - len(distinct[0]), read)
        else:
            yield from super().continuations(contexts, shared, sites, onset, prefix)

    def score(
        self, rows: Rows, at: Positions = None, prefix: Ids = (), interventions: Interventions = ()
    ) -> Tensor:
        """Copies of a row share one reading of the blocks below each one's lowest held site."""
        readout, wanted = readout_of(self), chosen_positions(rows, at, 1).to(self.device)
        wanted[:, :1] &= len(prefix) > 0  # nothing predicts the very first token
        ids, copies = self._tensor(padded(rows)), _copies(rows)
        distinct = [rows[numbers[0]] for numbers in copies]
        scores = torch.full(wanted.shape, torch.nan, dtype=torch.float32, device=self.device)
        waiting: list[tuple[Tensor, Tensor, Tensor]] = []  # rows, positions and the tops before

        def decode(least: int) -> None:
            if sum(len(top) for *_, top in waiting) >= least:
                row, time, top = map(torch.cat, zip(*waiting, strict=True))
                scores[row, time] = readout.log_probabilities(top, ids[row, time])
                waiting.clear()

        def finish(
            blocks: int, below: Tensor, uses: list[tuple[int, int]], some: list[int]
        ) -> None:
            """Each use is a row, and its place in `below`: the output of its first `blocks`."""
            numbers, places = self._tensor([uses[n] for n in some]).T
            batch = [rows[uses[n][0]] for n in some]
            length = len(start.fed) + max(map(len, batch))
            row, time = wanted[numbers].nonzero(as_tuple=True)
            tokens, top = row * length + len(start.fed) + time - 1, below[places, :length]
            chosen = [each.of(numbers) for each in interventions]
            if held := [each for each in chosen if each.units.any()]:
                with self._only(tokens), bypassed(self.model, self.anatomy, top, blocks):
                    top = self._forward(batch, [readout.site], start, held)[readout.site]
            waiting.append((numbers[row], time, top.flatten(0, 1)[tokens]))
            decode(_DECODED)

        def read(batch: list[int]) -> None:
            by_blocks: dict[int, list[tuple[int, int]]] = {}
            for place, row in ((p, row) for p, n in enumerate(batch) for row in copies[n]):
                by_blocks.setdefault(intact[row], []).append((row, place))
            sites = [self.outputs[blocks] for blocks in by_blocks]
            below = self._forward([distinct[n] for n in batch], sites, start)
            for blocks, uses in by_blocks.items():
                rest = partial(finish, blocks, below[self.outputs[blocks]], uses)
                list(self._in_batches([rows[row] for row, _ in uses], len(start.fed), rest))

        with measuring(self):
            intact = [len(self.anatomy.blocks)] * len(rows)  # how many blocks each row can share
            for each in interventions:
                blocks = self._skippable(each.space.site)
                for row in each.units.any(1).nonzero()[:, 0].tolist():
                    intact[row] = min(intact[row], blocks)
            is_deep = min(intact) < len(self.anatomy.blocks)
            start = self._after(prefix, rows if is_deep else distinct)
            list(self._in_batches(distinct, len(start.fed), read))
            decode(1)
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
        skipped = min(map(self._skippable, sites))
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
    def _allows(self, shortcut: Hashable, is_exact: Callable[[], bool]) -> bool:
        """Whether a shortcut suits this architecture. Each is tried once, against a plain pass."""
        if shortcut not in self._verdicts:
            try:
                self._verdicts[shortcut] = is_exact()
            except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError):
                self._verdicts[shortcut] = False
        return self._verdicts[shortcut]

    def _skippable(self, held: Site) -> int:
        """How many blocks come before that site, if the rest need only their output. Else 0."""
        blocks, top = held.layer + (held in self.outputs), self.outputs[-1]

        def is_exact() -> bool:
            expected = self._forward([_PROBE], [self.outputs[blocks], top], _NO_PREFIX)
            with bypassed(self.model, self.anatomy, expected[self.outputs[blocks]], blocks):
                return _close(self._forward([_PROBE], [top], _NO_PREFIX)[top], expected[top])

        return blocks if blocks and self._allows(blocks, is_exact) else 0

    def _only(self, tokens: Tensor) -> AbstractContextManager[None]:
        """A context in which the top output need be right only at these `tokens` of a batch."""
        return thinned(self.model, self.anatomy, tokens) if self._can_thin() else nullcontext()

    def _can_thin(self) -> bool:
        def is_exact() -> bool:
            rows, top, tokens = [_PROBE, _PROBE[::-1]], self.outputs[-1], self._tensor([2, 7])
            expected = self._forward(rows, [top], _NO_PREFIX)[top].flatten(0, 1)[tokens]
            with thinned(self.model, self.anatomy, tokens):
                outputs = self._forward(rows, [top], _NO_PREFIX)[top]
            return _close(outputs.flatten(0, 1)[tokens], expected)

        return self._allows("thinned", is_exact)

    def _branching(self, contexts: Rows, uses: Tensor) -> _Prefix:
        """A cache with a row for each of the `uses` of some contexts, which have one length."""
        with self._only(uses[:1]), FastProducts():
            output = self.model.base_model(input_ids=self._tensor(contexts), use_cache=True)
        # Mamba-1 forgets its state when it is given several tokens, and may do so unnoticed.
        scans = [m for mixers in self.anatomy.mixers.values() for m in mixers if m.scan]
        resumes = bool(scans) and all(mixer.size > 1 for mixer in scans)
        ((key, cache),) = (
            (key, cache)
            for key, cache in output.items()
            if _is_key_value(cache) or (resumes and type(cache) is DynamicCache)
        )
        cache.reorder_cache(uses)
        return _Prefix([], {key: cache})

    def _in_batches(self, rows: Rows, fed: int, read: Callable[[list[int]], Any]) -> Iterator[Any]:
        """`read` of each batch of rows, after `fed` tokens. Longest first, for little padding."""
        left = sorted(range(len(rows)), key=lambda row: -len(rows[row]))
        tokens = _CPU_TOKENS if self.device.type == "cpu" else _GPU_TOKENS
        while left:
            length = max(1, fed + len(rows[left[0]]))
            batch = left if len(left) * length < 1.25 * tokens else left[: max(1, tokens // length)]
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
        for site in (
            each.space.site for each in interventions if type(each.space) is not UnitSpace
        ):
            if site.name == HEAD and len(self.anatomy.mixers[site.layer]) > 1:
                raise SettingError(
                    f"the heads of a {self.kind}'s block do not all run at once, so no direction "
                    "among them can be held.\nUse analysis.site=block."
                )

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
                    raise EnoughError
            return x

        with ExitStack() as stack, suppress(EnoughError), FastProducts():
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
        ids, readout = _PROBE, readout_of(self)
        with measuring(self):
            with FastProducts():  # two back ends round Pythia's logits too differently
                expected = self.model(input_ids=self._tensor([ids]), use_cache=False).logits[0]
            top = self._forward([ids], [readout.site], _NO_PREFIX)[readout.site][0]
            if not _close(readout.logits(top), expected):
                raise CheckpointError(
                    "its logits do not follow from the output of its top block alone, so its "
                    "blocks are not a plain stack.\nUse a model of another architecture."
                )


def _copies(rows: Rows) -> list[list[int]]:
    """The numbers of the rows, with those of equal rows together."""
    copies: dict[bytes, list[int]] = {}
    for number, row in enumerate(rows):
        copies.setdefault(np.asarray(row, np.int64).tobytes(), []).append(number)
    return list(copies.values())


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
