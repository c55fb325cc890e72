"""Forward passes of a `transformers` model: in batches, with hooks, and with shortcuts.

No shortcut is taken on trust. Each must first give what a plain pass gives.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from lm_dynamics.core.errors import SettingError
from lm_dynamics.models.arithmetic import FastProducts
from lm_dynamics.models.cores import own, stop_if_unwanted
from lm_dynamics.models.huggingface.anatomy import Anatomy, EnoughError, bypassed, hooked, thinned
from lm_dynamics.models.protocol import Ids, Rows
from lm_dynamics.models.trees import padded
from lm_dynamics.models.units import EMBEDDING, HEAD, Directions, Interventions, Site

# Tokens in a batch. On a GPU it is halved until it fits.
_CPU_TOKENS, _GPU_TOKENS = 1024, 65_536
_NARROW = 256  # up to this width, a batch on a CPU has twice as many
_FEWEST_SHARING = 8  # fewer rows than this do not repay caching their prefix
_MOST_ROUNDING = 5e-3  # of a vector's length, in any model
PROBE = [2, 3, 4, 5]


class Prefix(NamedTuple):
    fed: list[int]  # before every row
    cached: dict[str, Any]  # the keyword argument that stands for the tokens before those


NO_PREFIX = Prefix([], {})


class Passes:
    def __init__(self, model: Any, anatomy: Anatomy) -> None:
        self._shared, self.anatomy = model, anatomy
        self.outputs = [EMBEDDING, *(Site(layer, "block") for layer in range(len(anatomy.blocks)))]
        self._verdicts: dict[Hashable, bool] = {}

    @property
    def model(self) -> Any:
        """Each worker hooks and runs modules of its own, which share the weights."""
        return own(self._shared, _with_same_weights)

    def in_batches(self, rows: Rows, fed: int, read: Callable[[list[int]], Any]) -> Iterator[Any]:
        """`read` of each batch of rows, after `fed` tokens. Longest first, for little padding."""
        left = sorted(range(len(rows)), key=lambda row: -len(rows[row]))
        on_cpu = _CPU_TOKENS * (2 if self.anatomy.width <= _NARROW else 1)
        tokens = on_cpu if self.model.device.type == "cpu" else _GPU_TOKENS
        while left:
            stop_if_unwanted()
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

    def forward(
        self,
        rows: Rows,
        sites: Sequence[Site],
        start: Prefix,
        interventions: Interventions = (),
        nodes: Tensor | None = None,
    ) -> dict[Site, Tensor]:
        """Each site's (rows, fed prefix + longest row, width), with no later block or decoder run.

        Padding comes after a row's last token, where a causal model needs no mask for it.
        """
        ids, fed = padded([np.concatenate([start.fed, row]) for row in rows], 0), len(start.fed)
        positions = torch.arange(ids.shape[1] - fed, device=self.model.device)
        outputs: dict[Site, Tensor] = {}
        for space in (each.space for each in interventions if each.space.site.name == HEAD):
            if isinstance(space, Directions) and len(self.anatomy.mixers[space.site.layer]) > 1:
                raise SettingError(
                    "this block's heads do not all run at once, so no direction among them can be "
                    "held.\nUse analysis.site=block."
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

    def after(self, prefix: Ids, rows: Rows) -> Prefix:
        """The prefix as a key-value cache, if that saves work and changes no value."""
        whole, longest = Prefix([int(i) for i in prefix], {}), max(map(len, rows))
        if len(rows) < _FEWEST_SHARING or len(prefix) < 2 + longest // 4:
            return whole
        # The last token is fed again, because its output predicts each row's first.
        output = self.model.base_model(input_ids=self._tensor([whole.fed[:-1]]), use_cache=True)
        cached = {key: _shared(cache) for key, cache in output.items() if _is_key_value(cache)}
        if not cached:
            return whole
        short, top = Prefix(whole.fed[-1:], cached), self.outputs[-1]

        def is_exact() -> bool:
            row = self.trial_row(longest)
            return self.ends_as(self.forward([row] * 2, [top], short)[top], [*prefix, *row])

        return short if self.allows((tuple(whole.fed), longest), is_exact) else whole

    def trial_row(self, length: int) -> list[int]:
        """To try a shortcut on. With real rows, the verdict would be that of the first worker's."""
        size = len(self.model.get_input_embeddings().weight)
        return np.random.default_rng(0).integers(size, size=length).tolist()

    def ends_as(self, tops: Tensor, row: Ids) -> bool:
        """Whether these are the top outputs at the end of `row`, but for the model's own rounding.

        A trained model can magnify rounding a thousand times. How much it does shows in a second
        plain pass, whose embeddings differ in their last bit.
        """

        def plain() -> Tensor:
            top = self.outputs[-1]
            return self.forward([row], [top], NO_PREFIX)[top][:, -tops.shape[1] :]

        if is_close(tops, expected := plain()):
            return True
        embedding = self.model.get_input_embeddings()
        with embedding.register_forward_hook(lambda *call: call[-1] * (1 + 2**-23)):
            rounding = _error(plain(), expected)
        return _error(tops, expected) <= min(4 * rounding, _MOST_ROUNDING)

    @torch.no_grad()
    def allows(self, shortcut: Hashable, is_exact: Callable[[], bool]) -> bool:
        """Whether a shortcut suits this architecture. Each is tried once, against a plain pass."""
        if shortcut not in self._verdicts:
            try:
                self._verdicts[shortcut] = is_exact()
            except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError):
                self._verdicts[shortcut] = False
        return self._verdicts[shortcut]

    def skippable(self, held: Site) -> int:
        """How many blocks come before that site, if the rest need only their output. Else 0."""
        blocks, top = held.layer + (held in self.outputs), self.outputs[-1]

        def is_exact() -> bool:
            expected = self.forward([PROBE], [self.outputs[blocks], top], NO_PREFIX)
            with bypassed(self.model, self.anatomy, expected[self.outputs[blocks]], blocks):
                return is_close(self.forward([PROBE], [top], NO_PREFIX)[top], expected[top])

        return blocks if blocks and self.allows(blocks, is_exact) else 0

    def only(self, tokens: Tensor) -> AbstractContextManager[None]:
        """A context in which the top output need be right only at these `tokens` of a batch."""
        return thinned(self.model, self.anatomy, tokens) if self._can_thin() else nullcontext()

    def _can_thin(self) -> bool:
        def is_exact() -> bool:
            rows, top, tokens = [PROBE, PROBE[::-1]], self.outputs[-1], self._tensor([2, 7])
            expected = self.forward(rows, [top], NO_PREFIX)[top].flatten(0, 1)[tokens]
            with thinned(self.model, self.anatomy, tokens):
                outputs = self.forward(rows, [top], NO_PREFIX)[top]
            return is_close(outputs.flatten(0, 1)[tokens], expected)

        return self.allows("thinned", is_exact)

    def branching(self, contexts: Rows, uses: Tensor) -> Prefix:
        """A cache with a row for each of the `uses` of some contexts, which have one length."""
        with self.only(uses[:1]), FastProducts():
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
        return Prefix([], {key: cache})

    def _tensor(self, values: Any) -> Tensor:
        return torch.as_tensor(np.asarray(values), dtype=torch.long, device=self.model.device)


def _with_same_weights(model: Any) -> Any:
    kept = {id(x): x for x in (*model.parameters(), *model.buffers(), model.config)}
    # A training step may have left a module holding a tensor with a history, which has no copy.
    held = (x for module in model.modules() for x in vars(module).values() if isinstance(x, Tensor))
    return deepcopy(model, {id(x): x.detach().clone() for x in held} | kept)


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


def is_close(actual: Tensor, expected: Tensor) -> bool:
    """Whether each vector is within rounding of its expected value."""
    return _error(actual, expected) <= 2e-5


def _error(actual: Tensor, expected: Tensor) -> float:
    """The largest of any vector, over that vector's length."""
    errors = torch.linalg.vector_norm(actual - expected, dim=-1)
    return float((errors / torch.linalg.vector_norm(expected, dim=-1)).where(errors != 0, 0).max())
