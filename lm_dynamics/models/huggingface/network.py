"""A `transformers` model as a `Network`. Hooks read and ablate its own forward pass."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers.activations import NewGELUActivation

from lm_dynamics.core.errors import CheckpointError, DataError
from lm_dynamics.core.randomness import random_streams_kept
from lm_dynamics.models.arithmetic import FastProducts, measured, measuring
from lm_dynamics.models.cores import drawing_weights
from lm_dynamics.models.huggingface import heads
from lm_dynamics.models.huggingface.anatomy import GATE, Anatomy, bypassed, find_anatomy
from lm_dynamics.models.huggingface.passes import NO_PREFIX, PROBE, Passes, is_close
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
    Take,
    readout_of,
)
from lm_dynamics.models.trees import Tree, chosen_positions, copies_of, padded
from lm_dynamics.models.units import HEAD, Interventions, Site, UnitSpace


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
            if hasattr(module, "A_log") and hasattr(module, "chunk_size"):
                module.chunk_size = min(module.chunk_size, 64)  # a scan pads each row to a chunk
            if hasattr(module, "load_hook"):
                # Mamba's renames old files' keys, and is a cycle that keeps dropped weights alive.
                module._load_state_dict_pre_hooks.clear()
        with measuring(self):
            self.anatomy = shape = anatomy or find_anatomy(model)
        config = model.config.get_text_config()
        self.kind = model.config.model_type
        limits = [getattr(config, key, None) for key in ("max_position_embeddings", "max_seq_len")]
        self.max_context = next((n for n in limits if isinstance(n, int) and n > 0), None)
        self._passes = Passes(model, shape)
        self.outputs = self._passes.outputs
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
        with random_streams_kept(), drawing_weights(seed):
            fresh = type(self.model)(copy.deepcopy(self.model.config)).float()
        return type(self)(fresh, self.anatomy).to(self.device)

    def copy(self) -> Self:
        return type(self)(float_copy(self.model), self.anatomy)

    @property
    def readout(self) -> Readout | None:
        if (decoder := (model := self._passes.model).get_output_embeddings()) is None:
            return None
        return ModelReadout(self.outputs[-1], None, decoder, model, self.anatomy)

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
            layers: dict[int, list[Tensor]] = {}
            lengths = self._tensor([len(rows[row]) for row in batch])
            is_token = torch.arange(len(rows[batch[0]]), device=self.device) < lengths[:, None]

            def keep(layer: int, x: Tensor) -> Tensor:
                weights = attending.pattern()
                weights = weights.reshape(len(batch), -1, *weights.shape[-2:])
                layers.setdefault(layer, []).append(weights * is_token[:, None, :, None])
                return x

            with ExitStack() as stack, heads.Attending() as attending:
                for layer, mixer in mixers:
                    projection = self._passes.model.get_submodule(mixer.projection)
                    stack.enter_context(heads.hooked_input(projection, partial(keep, layer)))
                self._passes.forward(
                    [rows[row] for row in batch], [Site(mixers[-1][0], HEAD)], NO_PREFIX
                )
            return [Patterns(n, self._tensor(batch), torch.cat(w, 1)) for n, w in layers.items()]

        if mixers:
            self._check_length(max(map(len, rows)))
            yield from chain.from_iterable(self._passes.in_batches(rows, 0, read))

    @measured
    def activations(
        self, rows: Rows, sites: Sequence[Site], at: Positions = None, prefix: Ids = ()
    ) -> Iterator[Chunk]:
        self._check_length(len(prefix) + max(map(len, rows)))
        wanted = chosen_positions(rows, at, 0).to(self.device)
        start = self._passes.after(prefix, rows)

        def read(batch: list[int]) -> Chunk:
            outputs = self._passes.forward([rows[row] for row in batch], sites, start)
            numbers, length = self._tensor(batch), max(len(rows[row]) for row in batch)
            row, time = wanted[numbers, :length].nonzero(as_tuple=True)
            index = row * (len(start.fed) + length) + len(start.fed) + time
            values = {site: outputs[site].flatten(0, 1).index_select(0, index) for site in sites}
            return Chunk(numbers[row], time, values)

        yield from self._passes.in_batches(rows, len(start.fed), read)

    @measured
    def continuations(
        self, contexts: Rows, shared: Rows, sites: Sequence[Site], onset: int, prefix: Ids = ()
    ) -> Iterator[Chunk]:
        """Contexts of one length that recur are read once each, into a cache, if that is exact."""
        uses, length = copies_of(contexts), len(shared[0])
        distinct = [[*prefix, *contexts[rows[0]]] for rows in uses]

        def read(batch: list[int]) -> Chunk:
            pairs = [(row, place) for place, n in enumerate(batch) for row in uses[n]]
            rows, places = self._tensor(pairs).T
            start = self._passes.branching([distinct[n] for n in batch], places)
            outputs = self._passes.forward([shared[row] for row, _ in pairs], sites, start)
            positions = torch.arange(length, device=self.device).repeat(len(rows))
            values = {site: outputs[site].flatten(0, 1) for site in sites}
            return Chunk(rows.repeat_interleave(length), positions, values)

        def is_exact() -> bool:
            top, row = self.outputs[-1], self._passes.trial_row(len(distinct[0]) + length)
            start = self._passes.branching([row[:-length]], self._tensor([0, 0]))
            tops = self._passes.forward([row[-length:]] * 2, [top], start)[top]
            return self._passes.ends_as(tops, row)

        self._check_length(max(map(len, distinct)) + length)
        is_even = len(set(map(len, distinct))) == 1 and len(distinct[0]) > 0 and not onset
        tokens = max(len(distinct[0]), length * max(map(len, uses)))  # of one context, in one pass
        repays = len(uses) <= len(contexts) / 2 and len(prefix) <= len(contexts[0])
        if is_even and repays and self._passes.allows((len(distinct[0]), length), is_exact):
            yield from self._passes.in_batches(distinct, tokens - len(distinct[0]), read)
        else:
            yield from super().continuations(contexts, shared, sites, onset, prefix)

    def predict(
        self, rows: Rows, wanted: Tensor, prefix: Ids, interventions: Interventions, take: Take
    ) -> None:
        """Copies of a row share one reading of the blocks below each one's lowest held site."""
        self._check_length(len(prefix) + wanted.shape[1])
        wanted[:, :1] &= len(prefix) > 0  # nothing predicts the very first token
        passes, site, copies = self._passes, self.outputs[-1], copies_of(rows)
        distinct = [rows[numbers[0]] for numbers in copies]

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
                with passes.only(tokens), bypassed(passes.model, self.anatomy, top, blocks):
                    top = passes.forward(batch, [site], start, held)[site]
            take(numbers[row], time, top.flatten(0, 1)[tokens])

        def read(batch: list[int]) -> None:
            by_blocks: dict[int, list[tuple[int, int]]] = {}
            for place, row in ((p, row) for p, n in enumerate(batch) for row in copies[n]):
                by_blocks.setdefault(intact[row], []).append((row, place))
            sites = [self.outputs[blocks] for blocks in by_blocks]
            row, place = self._tensor([*chain(*by_blocks.values())]).T
            use, time = wanted[row].nonzero(as_tuple=True)
            length = len(start.fed) + len(distinct[batch[0]])
            with passes.only((place[use] * length + len(start.fed) + time - 1).unique()):
                below = passes.forward([distinct[n] for n in batch], sites, start)
            for blocks, uses in by_blocks.items():
                rest = partial(finish, blocks, below[self.outputs[blocks]], uses)
                list(passes.in_batches([rows[row] for row, _ in uses], len(start.fed), rest))

        intact = [len(self.anatomy.blocks)] * len(rows)  # how many blocks each row can share
        for each in interventions:
            blocks = passes.skippable(each.space.site)
            for row in each.units.any(1).nonzero()[:, 0].tolist():
                intact[row] = min(intact[row], blocks)
        is_deep = min(intact) < len(self.anatomy.blocks)
        start = passes.after(prefix, rows if is_deep else distinct)
        list(passes.in_batches(distinct, len(start.fed), read))

    def read_tree(
        self, tree: Tree, wanted: Tensor, interventions: Interventions = ()
    ) -> Iterator[Tensor]:
        """Each branch is a row for each variant. The blocks below all interventions run once."""
        if not interventions:
            yield from super().read_tree(tree, wanted)
            return
        top, (paths, owned) = self.outputs[-1], tree.branches
        sites = [each.space.site for each in interventions]
        skipped = min(map(self._passes.skippable, sites))
        below = self.at_nodes(tree, self.outputs[skipped])

        def read(variants: Tensor, tops: Tensor, batch: list[int]) -> None:
            variant = self._tensor(batch) // len(paths)
            branches = [n % len(paths) for n in batch]
            nodes = self._tensor(padded([paths[n] for n in branches], 0))
            chosen = [each.of(variants[variant]) for each in interventions]
            with bypassed(self._passes.model, self.anatomy, below[nodes], skipped):
                rows = [tree.tokens[paths[n]] for n in branches]
                outputs = self._passes.forward(rows, [top], NO_PREFIX, chosen, nodes)[top]
            row, time = self._tensor(padded([owned[n] for n in branches], 0).nonzero())
            tops[variant[row], nodes[row, time]] = outputs[row, time]

        for variants in tree.variants(len(interventions[0].units), self.device):
            if sites == [top] and skipped:
                depths = self._tensor(tree.depths)[wanted]
                yield interventions[0].of(variants).applied(below[wanted], depths, wanted)
                continue
            tops = below.new_zeros(len(variants), *below.shape)
            list(self._passes.in_batches(paths * len(variants), 0, partial(read, variants, tops)))
            yield tops[:, wanted]

    def _check_length(self, tokens: int) -> None:
        if self.max_context and tokens > self.max_context:
            raise DataError(
                f"this model reads at most {self.max_context:,} tokens at once, and was given "
                f"{tokens:,}.\nPass a shorter text."
            )

    def _check_readout(self) -> None:
        ids, readout = PROBE, readout_of(self)
        with measuring(self):
            with FastProducts():  # two back ends round Pythia's logits too differently
                expected = self.model(input_ids=self._tensor([ids]), use_cache=False).logits[0]
            top = self._passes.forward([ids], [readout.site], NO_PREFIX)[readout.site][0]
            if not is_close(readout.logits(top), expected):
                raise CheckpointError(
                    "its logits do not follow from the output of its top block alone, so its "
                    "blocks are not a plain stack.\nUse a model of another architecture."
                )
