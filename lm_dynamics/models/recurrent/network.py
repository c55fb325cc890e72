"""An embedding, a stack of cells and an optional decoder. Inside, time is the first axis."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import zip_longest
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lm_dynamics.models.arithmetic import has_bfloat16, measured, measuring, strict_float32
from lm_dynamics.models.protocol import Chunk, Ids, Positions, Readout, Rows, Take
from lm_dynamics.models.recurrent import timescales
from lm_dynamics.models.recurrent.cells import (
    CELLS,
    PROJECTED,
    Cell,
    FusedCell,
    State,
    VariantGRU,
    VariantLSTM,
    held_state,
    unroll,
)
from lm_dynamics.models.settings import GateActivation, ModelSettings, Timescales
from lm_dynamics.models.trainable import Config, Trainable
from lm_dynamics.models.trees import Tree, chosen_positions, copies_of, padded
from lm_dynamics.models.units import EMBEDDING, Interventions, Site

# How many tokens are in memory at once.
_FUSED_TOKENS = 16_384  # with their layers' outputs
_STEPPED_TOKENS = 1000  # with their states and gates
_ABLATED_TOKENS = 2048  # with their input to the lowest ablated layer
_WIDE, _MOST_PROJECTED = 384, 2**22  # units; and those times the tokens that are projected once


@dataclass(frozen=True)
class Architecture(Config):
    """The shape of a recurrent network, as checkpoints store it."""

    cell: str
    vocabulary_size: int
    embedding_size: int | None  # None: the first layer reads one-hot vectors
    widths: tuple[int, ...]
    tied: bool = False
    projection_size: int | None = None  # a linear map between the top layer and the decoder
    decoder: bool = True
    proj_sizes: tuple[int, ...] = ()  # of each LSTM layer, or 0, if any layer has a `proj_size`
    gate_activation: GateActivation = "sigmoid"
    reset_after: bool = True  # whether a GRU's reset gate comes after its recurrent matrix
    timescales: tuple[Timescales | None, ...] | None = None  # by layer, as they were set

    @staticmethod
    def kinds() -> Collection[str]:
        return CELLS

    @classmethod
    def of(cls, settings: ModelSettings, vocabulary_size: int) -> Self:
        top, tied = settings.widths[-1], settings.tied
        embedding = settings.embedding_size or top
        projection = embedding if tied and embedding != top else None
        cell = settings.cell or "lstm"
        shape = cell, vocabulary_size, embedding, settings.widths, tied, projection
        if settings.timescales:
            timescales.check_cell(cell)
        return cls(*shape, timescales=settings.timescales)

    def settings(self) -> dict[str, Any]:
        size = self.widths[0] if len(set(self.widths)) == 1 else self.widths
        layers = {"cell": self.cell, "hidden_size": size, "num_layers": len(self.widths)}
        ends = {"embedding_size": self.embedding_size, "tied": self.tied}
        return {**layers, **ends, "timescales": self.timescales}

    @property
    def kept_per_token(self) -> int:
        return sum(self.widths) * (len(getattr(CELLS[self.cell], "blocks", ())) + 2)

    @property
    def output_sizes(self) -> tuple[int, ...]:
        """The width of what each layer passes on."""
        return tuple(size or width for width, size in zip_longest(self.widths, self.proj_sizes))

    @property
    def input_sizes(self) -> tuple[int, ...]:
        return (self.embedding_size or self.vocabulary_size, *self.output_sizes[:-1])

    @property
    def feature_size(self) -> int:
        """The width of what the decoder reads."""
        return self.projection_size or self.output_sizes[-1]

    @property
    def parameters(self) -> int:
        cells = sum(map(CELLS[self.cell].count_parameters, self.input_sizes, self.widths))
        for width, size in zip(self.widths, self.proj_sizes, strict=False):
            cells += width * (size + 4 * (size - width)) if size else 0
        projection = (self.projection_size or 0) * (self.output_sizes[-1] + 1)
        decoder = self.decoder * ((0 if self.tied else self.feature_size) + 1)
        return cells + projection + self.vocabulary_size * ((self.embedding_size or 0) + decoder)

    def make_cells(self) -> Iterator[Cell]:
        gates, is_plain = self.gate_activation, self.gate_activation == "sigmoid"
        for inputs, width, size in zip_longest(self.input_sizes, self.widths, self.proj_sizes):
            if self.cell == "lstm" and (size or not is_plain):
                yield VariantLSTM(inputs, width, gates, size or 0)
            elif self.cell == "gru" and not (is_plain and self.reset_after):
                yield VariantGRU(inputs, width, gates, self.reset_after)
            else:
                yield CELLS[self.cell](inputs, width)

    def describe(self) -> str:
        gates = self.gate_activation
        widths, sizes = ([*map(str, each)] for each in (self.widths, self.proj_sizes))
        shape = f"{len(widths)} x {widths[0]}" if len(set(widths)) == 1 else "-".join(widths)
        parts = [
            f"{shape} {self.cell.upper().replace('_', '-')}",
            f"{self.vocabulary_size:,} tokens",
            f"embedding {self.embedding_size}" if self.embedding_size else "one-hot input",
            f"proj_size {sizes[0] if len(set(sizes)) == 1 else '-'.join(sizes)}" if sizes else "",
            "" if gates == "sigmoid" else f"Keras {gates[-1]}'s hard sigmoid",
            "" if self.reset_after else "reset before the recurrent matrix",
            "set timescales" if any(self.timescales or ()) else "",
            f"projection to {self.projection_size}" if self.projection_size else "",
            "no decoder" if not self.decoder else "tied" if self.tied else "untied",
        ]
        return ", ".join(filter(None, parts))


class Pass(NamedTuple):
    """What some layers made of a stretch of tokens."""

    top: Tensor  # the highest one's output: (time, batch, width)
    states: list[State]  # of each, after the last token
    kept: dict[Site, Tensor]  # (time, batch, width)


class RecurrentNetwork(Trainable):
    family, config_class = "recurrent", Architecture
    architecture: Architecture
    cells: Sequence[Cell]

    def __init__(self, architecture: Architecture) -> None:
        super().__init__(shape := architecture)
        size, embedded, top = shape.vocabulary_size, shape.embedding_size, shape.output_sizes[-1]
        cell = CELLS[shape.cell]
        self.embedding = nn.Embedding(size, embedded) if embedded else None
        self.cells = nn.ModuleList(shape.make_cells())  # type: ignore[assignment]
        self.projection = nn.Linear(top, shape.projection_size) if shape.projection_size else None
        self.decoder = nn.Linear(shape.feature_size, size) if shape.decoder else None
        # The classic recipe's initial weights. The cells keep their own.
        if self.embedding is not None:
            nn.init.uniform_(self.embedding.weight, -0.1, 0.1)
        if self.decoder is not None:
            nn.init.uniform_(self.decoder.weight, -0.1, 0.1)
            nn.init.zeros_(self.decoder.bias)
            if shape.tied and self.embedding is not None:
                self.decoder.weight = self.embedding.weight
        for layer, entry in zip(self.cells, shape.timescales or (), strict=False):
            if entry:
                timescales.set_timescales(layer, entry)
        self.kind, self.state_names = cell.kind, cell.state_names
        self.memory_gate = cell.memory_gate
        self.outputs = [EMBEDDING] if embedded else []
        self.outputs += [Site(layer, cell.state_names[0]) for layer in range(len(self.cells))]

    def set_weights(self) -> list[tuple[Tensor, slice]]:
        layers = zip(self.cells, self.architecture.timescales or (), strict=False)
        return [b[:2] for cell, entry in layers if entry for b in timescales.gate_biases(cell)]

    # Running the layers.

    def zero_state(self, batch: int) -> list[State]:
        weight = next(self.parameters())
        return [tuple(weight.new_zeros(batch, c.width) for _ in c.state_names) for c in self.cells]

    def embed(self, ids: Tensor, sparse: bool = False) -> Tensor:
        """`sparse` asks for a gradient that holds only the rows of `ids`."""
        if self.embedding is None:
            return F.one_hot(ids, self.architecture.vocabulary_size).float()
        return F.embedding(ids, self.embedding.weight, sparse=sparse)

    def features(self, top: Tensor) -> Tensor:
        """What the decoder reads, or would read, given the top layer's output."""
        top = self.cells[-1].passed_on(top)
        return top if self.projection is None else self.projection(top)

    def forward(
        self, ids: Tensor, states: Sequence[State] | None = None
    ) -> tuple[Tensor, list[State]]:
        """(time, batch) -> the top layer's output (time, batch, width), and every layer's state."""
        return self.run_layers(self.embed(ids), states or self.zero_state(ids.shape[1]))[:2]

    def top_states(
        self, ids: Tensor, carried: list[Tensor], dropout: float = 0.0, sparse: bool = False
    ) -> tuple[Tensor, list[Tensor]]:
        parts = len(self.state_names)
        states = [tuple(carried[n : n + parts]) for n in range(0, len(carried), parts)]
        x = F.dropout(self.embed(ids, sparse), dropout)
        with _cell_precision(ids.device):
            done = self.run_layers(x, states or self.zero_state(ids.shape[1]), dropout=dropout)
        return done.top, [part for state in done.states for part in state]

    def run_layers(
        self,
        x: Tensor,
        states: Sequence[State],
        first: int = 0,
        *,
        projected: bool = False,
        stepwise: bool = False,
        keep: Collection[Site] = (),
        interventions: Interventions = (),
        position: int = 0,
        dropout: float = 0.0,
    ) -> Pass:
        """Run one layer for each of `states`, from layer `first` up, on (time, batch, input).

        `projected` says that `x` has already been through that layer's `project`. Only `stepwise`
        can `keep` other sites than the outputs. `position` is where in its row `x` begins.
        """
        last, kept = [], dict[Site, Tensor]()
        for layer, state in enumerate(states, first):
            cell = self.cells[layer]
            here = [each for each in interventions if each.space.site.layer == layer]
            output, is_projected = cell.state_names[0], projected and layer == first
            names = {site.name for site in keep if site.layer == layer}
            is_fused = isinstance(cell, FusedCell) and cell.is_fused
            if is_fused and not (stepwise or is_projected) and not here:
                x, state = cell(x, state)
                trace = {output: x}
            else:
                x = x if is_projected else cell.project(x)
                trace, state = unroll(cell, x, state, {output, *names}, here, position)
            kept |= {Site(layer, name): trace[name] for name in names}
            is_top = layer == len(self.cells) - 1  # whose output is passed on by `features`
            x = F.dropout(trace[output] if is_top else cell.passed_on(trace[output]), dropout)
            last.append(state)
        return Pass(x, last, kept)

    # What analyses ask of a network.

    @cached_property
    def sites(self) -> dict[Site, int]:  # type: ignore[override]
        sites = {} if self.embedding is None else {EMBEDDING: self.embedding.embedding_dim}
        with measuring(self):  # one step shows which gates the cell has
            cell, token = self.cells[0], torch.zeros(1, dtype=torch.long, device=self.device)
            gates = cell.step(cell.project(self.embed(token)), self.zero_state(1)[0])[1]
        for layer, cell in enumerate(self.cells):
            sites |= {Site(layer, name): cell.width for name in (*self.state_names, *gates)}
            if cell.narrowing is not None:
                sites[Site(layer, PROJECTED)] = len(cell.narrowing)
        return sites

    @property
    def readout(self) -> Readout | None:
        if self.decoder is None:
            return None
        narrowing = self.cells[-1].narrowing
        projection = self.projection if narrowing is None else _joined(narrowing, self.projection)
        return Readout(self.outputs[-1], projection, self.decoder)

    def control(self, seed: int) -> Self:
        twin = super().control(seed)
        twin.decoder = None
        return twin

    def gate_weights(self, layer: int) -> dict[str, Tensor]:
        return self.cells[layer].gate_weights()

    def gate_factors(self, layer: int) -> tuple[Tensor, Tensor] | None:
        cell = self.cells[layer]
        return cell.gate_factors() if isinstance(cell, VariantLSTM) else None

    @measured
    def activations(
        self, rows: Rows, sites: Sequence[Site], at: Positions = None, prefix: Ids = ()
    ) -> Iterator[Chunk]:
        ids, wanted = self._padded(rows), chosen_positions(rows, at, 0).to(self.device)
        stepwise = not set(sites) <= set(self.outputs)
        states, start = _repeated(self._after(prefix), len(rows)), 0
        read, most = self._first_layer(ids)
        tokens = min(most, _STEPPED_TOKENS if stepwise else _FUSED_TOKENS)
        for window in ids.split(max(1, tokens // len(rows))):
            _, states, kept = read(window, states, stepwise=stepwise, keep=sites)
            if EMBEDDING in sites:
                kept[EMBEDDING] = self.embed(window)
            row, time = wanted[:, start : start + len(window)].nonzero(as_tuple=True)
            index = time * len(rows) + row
            values = {site: kept[site].flatten(0, 1).index_select(0, index) for site in sites}
            yield Chunk(row, time + start, values)
            start += len(window)

    @measured
    def continuations(
        self, contexts: Rows, shared: Rows, sites: Sequence[Site], onset: int, prefix: Ids = ()
    ) -> Iterator[Chunk]:
        """A token at a time, so that no activation is held for longer than one step."""
        tokens = sorted({token for part in (*contexts, *shared) for token in part})
        place = {token: number for number, token in enumerate(tokens)}
        projections, start = self._projected(self._tensor(tokens)), self._after(prefix)

        def read(ids: list[int], states: Sequence[State]) -> Pass:
            x = projections.index_select(0, self._tensor([place[token] for token in ids]))
            return self.run_layers(x[None], states, projected=True, stepwise=True, keep=sites)

        # Longest first, so that like lengths share a batch, and so do the uses of one context.
        texts = [tuple(context) for context in contexts]
        order = sorted(range(len(texts)), key=lambda row: (-len(texts[row]), texts[row]))
        size = 512 if self.device.type == "cpu" else 8192
        for batch in (order[n : n + size] for n in range(0, len(order), size)):
            distinct = {text: n for n, text in enumerate(dict.fromkeys(texts[r] for r in batch))}
            rows, uses = self._tensor(batch), self._tensor([distinct[texts[row]] for row in batch])
            states = _repeated(start, 0)
            # The contexts all end together. A shorter one joins later, so there is no padding.
            for position in range(-len(texts[batch[0]]), 0):
                ids = [context[position] for context in distinct if len(context) >= -position]
                if joining := len(ids) - len(states[0][0]):
                    pairs = zip(states, _repeated(start, joining), strict=True)
                    states = [tuple(map(torch.cat, zip(*pair, strict=True))) for pair in pairs]
                _, states, kept = read(ids, states)
                if position >= -onset:
                    values = {site: x[0].index_select(0, uses) for site, x in kept.items()}
                    yield Chunk(rows, torch.full_like(rows, position), values)
            states = [tuple(part.index_select(0, uses) for part in state) for state in states]
            for position in range(len(shared[0])):
                _, states, kept = read([shared[row][position] for row in batch], states)
                values = {site: x[0] for site, x in kept.items()}
                yield Chunk(rows, torch.full_like(rows, position), values)

    def predict(
        self, rows: Rows, wanted: Tensor, prefix: Ids, interventions: Interventions, take: Take
    ) -> None:
        copies, uses, position = copies_of(rows), np.empty(len(rows), np.int64), 0
        for number, some in enumerate(copies):
            uses[some] = number
        ids, start = self._padded([rows[some[0]] for some in copies]), self._after(prefix)
        for top in self._predicting(ids, self._tensor(uses), start, interventions):
            row, time = wanted[:, position : position + len(top)].nonzero(as_tuple=True)
            if len(row):
                take(row, position + time, top[time, row])
            position += len(top)

    def read_tree(
        self, tree: Tree, wanted: Tensor, interventions: Interventions = ()
    ) -> Iterator[Tensor]:
        """A level at a time. All that comes before the lowest held layer's step is done once."""
        cells, device = self.cells, self.device
        nodes = torch.arange(len(tree), device=device)
        parents, depths = self._tensor(tree.parents), self._tensor(tree.depths)

        def through(layers: range, projected: Tensor, variants: Tensor) -> Tensor:
            """The first layer's projected input -> the last one's output in each variant."""
            states: dict[
                int, State
            ] = {}  # each part is (variants, nodes of the level above, width)
            outputs, start, chosen = [], 0, [each.of(variants) for each in interventions]
            for level in tree.levels:
                above, shape = parents[level] - start, (len(variants), level.stop - level.start)
                x = projected[level].expand(*shape, -1).flatten(0, 1)
                for layer in layers:
                    cell = cells[layer]
                    if layer in states:
                        before = [
                            part.index_select(1, above).flatten(0, 1) for part in states[layer]
                        ]
                    else:
                        before = [x.new_zeros(len(x), cell.width) for _ in cell.state_names]
                    after = [part.unflatten(0, shape) for part in cell.step(x, tuple(before))[0]]
                    for each in (each for each in chosen if each.space.site.layer == layer):
                        part = cell.state_names.index(each.space.site.name)
                        after[part] = each.applied(after[part], depths[level], nodes[level])
                    states[layer] = tuple(after)
                    if layer + 1 in layers:
                        x = cells[layer + 1].project(cell.passed_on(after[0].flatten(0, 1)))
                outputs.append(after[0])
                start = level.start
            return torch.cat(outputs, 1)

        tokens, uses = self._tensor(tree.tokens).unique(return_inverse=True)
        x = self._projected(tokens)[uses]
        if lowest := min((each.space.site.layer for each in interventions), default=0):
            below = through(range(lowest), x, nodes[:1])[0]
            x = cells[lowest].project(cells[lowest - 1].passed_on(below))
        for variants in tree.variants(len(interventions[0].units) if interventions else 1, device):
            yield through(range(lowest, len(cells)), x, variants).index_select(1, wanted)

    def patched_sites(self, ablated: Site) -> list[Site]:
        return [Site(ablated.layer, name) for name in self.state_names]

    def reader(self, prefix: Ids = ()) -> Callable[[Ids], Tensor]:
        with measuring(self):
            states = self._after(prefix)

        def top_after(ids: Ids) -> Tensor:
            if len(ids):
                with measuring(self):
                    states[:] = self.forward(self._padded([ids]), states)[1]
            return states[-1][0]

        return top_after

    def _predicting(
        self, ids: Tensor, uses: Tensor, start: list[State], interventions: Interventions
    ) -> Iterator[Tensor]:
        """The top outputs that predict `ids[:, uses]`, some steps at a time: (time, uses, width).

        What lies below the lowest ablated layer is the same for all uses of a row, and runs once.
        Units that are held alike at every position are held in the starting state too.
        """
        lowest = min((each.space.site.layer for each in interventions), default=len(self.cells))
        states = _repeated(start, len(uses))
        for each in (each for each in interventions if each.is_uniform):
            layer = each.space.site.layer
            states[layer] = held_state(self.cells[layer], states[layer], each, self._tensor([0]))
        yield states[-1][0][None]
        below, above, position = _repeated(start[:lowest], ids.shape[1]), states[lowest:], 0
        read, most = self._first_layer(ids, lowest > 0)
        window = max(1, (_ABLATED_TOKENS if interventions else most) // ids.shape[1])
        steps = max(1, _STEPPED_TOKENS // len(uses))
        run = partial(self.run_layers, projected=True, interventions=interventions)
        for first in range(0, len(ids) - 1, window):
            x, below, _ = read(ids[:-1][first : first + window], below)
            for some in (self.cells[lowest].project(x) if interventions else x).split(steps):
                top, above, _ = run(some[:, uses], above, lowest, position=position)
                position += len(some)
                yield top

    def _first_layer(self, ids: Tensor, runs: bool = True) -> tuple[Callable[..., Pass], int]:
        """`run_layers` for a window of these `ids`, and the most tokens that a window should have.

        On a CPU, a wide layer that `runs` gains more from projecting each distinct token once than
        it loses by being stepped.
        """
        width = self.cells[0].width
        if runs and ids.is_cpu and min(width, self.architecture.input_sizes[0]) >= _WIDE:
            tokens = ids.unique()
            if 2 * len(tokens) <= ids.numel() and len(tokens) * width <= _MOST_PROJECTED:
                table = self._projected(tokens)

                def looked_up(window: Tensor, *arguments: Any, **options: Any) -> Pass:
                    places = torch.searchsorted(tokens, window).flatten()
                    x = table.index_select(0, places).unflatten(0, window.shape)
                    return self.run_layers(x, *arguments, projected=True, **options)

                return looked_up, _ABLATED_TOKENS
        return lambda window, *a, **k: self.run_layers(self.embed(window), *a, **k), _FUSED_TOKENS

    def _projected(self, tokens: Tensor) -> Tensor:
        """The first layer's input depends on the token alone, so it is projected once for each."""
        return torch.cat([self.cells[0].project(self.embed(some)) for some in tokens.split(512)])

    def _after(self, prefix: Ids) -> list[State]:
        """The states of a batch of one."""
        return self.forward(self._padded([prefix]))[1] if len(prefix) else self.zero_state(1)

    def _padded(self, rows: Rows) -> Tensor:
        """(longest, rows). Padding comes after a row's last token, so it affects nothing kept."""
        return self._tensor(padded(rows, 0)).T.contiguous()


def _cell_precision(device: torch.device) -> AbstractContextManager[Any]:
    """Keep the cells out of mixed precision where it would harm them.

    oneDNN's LSTM fails on a CPU that lacks the format. cuDNN's runs in float16 whichever format is
    asked for, and small gradients vanish there unless the loss is scaled, as it is for float16.
    """
    if not torch.is_autocast_enabled(device.type):
        return nullcontext()
    scaled = torch.get_autocast_dtype(device.type) == torch.float16
    suits = scaled if device.type == "cuda" else has_bfloat16(device) and not scaled
    return nullcontext() if suits else torch.autocast(device.type, enabled=False)


def _joined(first: Tensor, then: nn.Linear | None) -> nn.Linear:
    """The one linear map that does both."""
    joined = nn.Linear(first.shape[1], len(first if then is None else then.weight), device="meta")
    with strict_float32(first.device):
        weight = first if then is None else then.weight @ first
    joined.weight = nn.Parameter(weight.detach(), requires_grad=False)
    joined.register_parameter("bias", None if then is None else then.bias)
    return joined


def _repeated(states: Sequence[State], batch: int) -> list[State]:
    return [tuple(part.expand(batch, -1) for part in state) for state in states]
