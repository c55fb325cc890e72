"""All that analyses and probes may ask of a network, whatever its kind.

A network reads *rows* of token ids. Each row is read on its own, after a `prefix` that all share,
and its positions count from 0. Rows may differ in length. Results are float32, on the network's
device, and carry no gradient.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, Self, TypeVar
from zlib import crc32

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from lm_dynamics.core.errors import CheckpointError, SettingError
from lm_dynamics.models import softmax
from lm_dynamics.models.arithmetic import chunks, linear, measuring, release_memory
from lm_dynamics.models.cores import in_turn, side_by_side, threads_for, workers
from lm_dynamics.models.softmax import Candidates
from lm_dynamics.models.trees import Tree, batches_of, chosen_positions, padded
from lm_dynamics.models.units import HEAD, Interventions, Site, Units, UnitSpace

Result = TypeVar("Result")
Ids = Sequence[int] | NDArray[np.int64]
Rows = Sequence[Ids] | NDArray[np.int64]
Positions = Rows | None  # of each row
Take = Callable[[Tensor, Tensor, Tensor], None]
"""Is given some rows' numbers, a position in each, and the top outputs that predict those."""

_DECODED = 1024  # tokens whose probabilities are worked out together


class Chunk(NamedTuple):
    """Some activations: entry n of each site's values is that of `rows[n]` at `positions[n]`."""

    rows: Tensor  # (n,)
    positions: Tensor  # (n,)
    values: dict[Site, Tensor]  # (n, width)


class Patterns(NamedTuple):
    """One layer's attention in some rows, as long as the longest. Past a row's end it is 0."""

    layer: int
    rows: Tensor  # (n,)
    weights: Tensor  # (n, heads, the position that attends, the position that it attends to)


@dataclass(frozen=True)
class Readout:
    """The way from the activations at `site` to the next token's logits."""

    site: Site
    projection: nn.Linear | None
    decoder: nn.Linear
    is_linear: ClassVar[bool] = True
    """Whether `logits` is those two maps and nothing more."""

    def features(self, top: Tensor) -> Tensor:
        """What the decoder reads."""
        return top if self.projection is None else self.projection(top)

    def logits(self, top: Tensor) -> Tensor:
        """(tokens, width) -> (tokens, vocabulary). Gradients pass through it."""
        return linear(self.features(top), self.decoder.weight, self.decoder.bias)

    def chosen_logits(self, top: Tensor, targets: Tensor) -> Tensor:
        """One logit for each token, and no others. (tokens, width), (tokens,) -> (tokens,)."""
        logits = (self.features(top) * self.decoder.weight[targets]).sum(1)
        return logits if self.decoder.bias is None else logits + self.decoder.bias[targets]

    @property
    def ends_with_decoder(self) -> bool:
        """Whether the decoder is a plain map, whose logits are not capped, scaled or cut."""
        return True

    def decoder_input(self, top: Tensor) -> Tensor:
        """(tokens, width) -> (tokens, the decoder's width). Gradients pass through it."""
        return self.features(top)

    @torch.no_grad()
    def log_probabilities(
        self, top: Tensor, targets: Tensor, candidates: Candidates | None = None
    ) -> Tensor:
        """The softmax at `targets`. (..., width), (...) -> (...).

        Its sum is the full one, or is estimated from `candidates` that include the targets.
        """
        tokens, wanted = top.flatten(0, -2), targets.flatten()
        weight: Tensor = self.decoder.weight
        bias: Tensor | None = self.decoder.bias
        if not self.ends_with_decoder:
            parts = chunks(len(tokens), len(weight), top.device)
            pairs = zip(tokens.chunk(parts), wanted[:, None].chunk(parts), strict=True)
            scores = [self.logits(x).log_softmax(1).gather(1, target) for x, target in pairs]
            return torch.cat(scores).view(targets.shape)
        if candidates is not None:
            ids, log_inclusion = candidates
            weight, bias = weight[ids], (0 if bias is None else bias[ids]) - log_inclusion
            wanted = torch.searchsorted(ids, wanted)
        x = self.decoder_input(tokens)
        return softmax.log_probabilities(x, weight, bias, wanted).view(targets.shape)


def log_softmax_at(logits: Tensor, rows: Tensor, targets: Tensor) -> Tensor:
    """Some entries of the log-softmax. `logits` may be overwritten.

    PyTorch's own kernel loses the smallest terms of its sum, which over a large vocabulary makes
    each token about 1e-5 too likely. That adds up over a sentence.
    """
    chosen = logits[rows, targets]
    if logits.requires_grad:
        return chosen - logits.logsumexp(1)[rows]
    peaks = logits.amax(1)
    return chosen - peaks[rows] - logits.sub_(peaks[:, None]).exp_().sum(1).log()[rows]


class Network(nn.Module, ABC):
    """A kind of model sets the attributes and writes the abstract methods. The rest is optional."""

    kind: str
    """A short name, such as `lstm`."""
    sites: Mapping[Site, int]
    """Every site, with its width."""
    outputs: Sequence[Site]
    """What each layer passes on, from the bottom up. The embedding comes first if there is one."""
    state_names: Sequence[str]
    """The sites whose timescales can be mapped. The last is the default. Every layer has them
    all, except that a hybrid's layer may have no `head`."""
    memory_gate: str | None = None
    """The site that gives the share of its old state that a unit keeps. In a state-space
    model the unit is a head, and a layer with no scan has no such site."""
    max_context: int | None = None
    """The most tokens that a row and its prefix may have together."""
    is_recurrent: bool = True
    """Whether it is an RNN. A transformer or a state-space model is not."""
    has_positions: bool = False
    """Whether a token's place in its row may change its activations, whatever came before it."""
    ablates_to: Literal["zero", "mean"] = "zero"
    """The value at which an analysis holds ablated units, unless it is told otherwise."""

    @abstractmethod
    def describe(self) -> str:
        """The shape in a few words, such as `2 x 650 LSTM, 50,001 tokens`."""

    @abstractmethod
    def untrained(self, seed: int) -> Self:
        """The same shape on the same device, with fresh weights that depend on `seed` alone."""

    @abstractmethod
    def activations(
        self, rows: Rows, sites: Sequence[Site], at: Positions = None, prefix: Ids = ()
    ) -> Iterator[Chunk]:
        """The activations after each token, or at the rising positions `at` of each row.

        They come in chunks, in any order, so that a caller who only sums them holds few at once.
        """

    @abstractmethod
    def predict(
        self, rows: Rows, wanted: Tensor, prefix: Ids, interventions: Interventions, take: Take
    ) -> None:
        """Give `take` the top outputs that predict the `wanted` tokens: (rows, longest row).

        `score` calls it through `side_by_side`. Its rows are of like lengths, and copies of a row
        lie together.
        """

    def score(
        self,
        rows: Rows,
        at: Positions = None,
        prefix: Ids = (),
        interventions: Interventions = (),
        candidates: Candidates | None = None,
    ) -> Tensor:
        """Each token's natural log-probability given those before it: (rows, longest row).

        The positions `at` of each row are scored, by default all but the first. The rest are NaN.
        Each of the `interventions` has a variant for each row. The prefix is read intact.
        """
        wanted, ids = chosen_positions(rows, at, 1).to(self.device), self._tensor(padded(rows))
        scores = torch.full(wanted.shape, torch.nan, dtype=torch.float32, device=self.device)

        def read(batch: list[int]) -> None:
            readout, numbers, some = readout_of(self), self._tensor(batch), [rows[n] for n in batch]
            waiting: list[tuple[Tensor, Tensor, Tensor]] = []

            def decode(least: int) -> None:
                if sum(len(top) for *_, top in waiting) >= least:
                    row, time, top = map(torch.cat, zip(*waiting, strict=True))
                    scores[row, time] = readout.log_probabilities(top, ids[row, time], candidates)
                    waiting.clear()

            def take(row: Tensor, time: Tensor, top: Tensor) -> None:
                waiting.append((numbers[row], time, top))
                decode(_DECODED)

            chosen = [each.of(numbers) for each in interventions]
            self.predict(some, wanted[numbers, : len(some[0])], prefix, chosen, take)
            decode(1)

        batches = batches_of(rows, workers(self.device))
        self.side_by_side(read, [batch for batch in batches if len(rows[batch[0]])])
        return scores

    def side_by_side(
        self, work: Callable[[Any], Result], items: Iterable[Any], name: str = ""
    ) -> list[Result]:
        """`work` of each item, under `measuring`, on as many of the CPU's cores as there are.

        A user's own cells, modules and hooks may keep values between calls, and so run in turn.
        """
        with measuring(self):
            if any(map(_runs_users_code, self.modules())):
                return in_turn(work, items, name)
            return side_by_side(work, items, self.device, name)

    def continuations(
        self, contexts: Rows, shared: Rows, sites: Sequence[Site], onset: int, prefix: Ids = ()
    ) -> Iterator[Chunk]:
        """The activations from `onset` tokens before each context ends, through its continuation.

        Position 0 is the first token of `shared`, whose rows have one length. Many contexts recur,
        so a kind of model may override this to read each of them once.
        """
        rows = [[*context, *rest] for context, rest in zip(contexts, shared, strict=True)]
        at = [range(len(context) - onset, len(context) + len(shared[0])) for context in contexts]
        lengths = self._tensor([len(context) for context in contexts])
        for chunk in self.activations(rows, sites, at, prefix):
            yield chunk._replace(positions=chunk.positions - lengths[chunk.rows])

    def attention(self, rows: Rows) -> Iterator[Patterns]:
        """Of every layer that has attention, in any order. Head n is unit n of its `head` site."""
        return iter(())

    def read_tree(
        self, tree: Tree, wanted: Tensor, interventions: Interventions = ()
    ) -> Iterator[Tensor]:
        """The top output at the `wanted` nodes, a few variants at a time: (variants, nodes, width).

        With no `interventions` there is one variant. The caller turns on `measuring`, and may want
        gradients. This one reads whole rows and holds nothing; a kind of model may do better.
        """
        if interventions:
            raise CheckpointError(
                f"a {self.kind} cannot hold its units while it reads minimal pairs.\n"
                "Give its class a `read_tree` method that can."
            )
        yield self.at_nodes(tree, self.outputs[-1])[wanted][None]

    def at_nodes(self, tree: Tree, site: Site) -> Tensor:
        """A site's intact activations at every node: (nodes, width)."""
        paths, owned = tree.branches
        at = [np.flatnonzero(mask) for mask in owned]
        values = gathered(self.activations([tree.tokens[path] for path in paths], [site], at))
        nodes = np.concatenate([path[places] for path, places in zip(paths, at, strict=True)])
        return values[site][torch.as_tensor(nodes.argsort(), device=self.device)]

    def reader(self, prefix: Ids = ()) -> Callable[[Ids], Tensor]:
        """A function that reads some more ids, and gives the top output after them: (1, width).

        This one reads again all that fits in the context. A kind of model may keep a state.
        """
        read: list[int] = []

        def top_after(ids: Ids) -> Tensor:
            read.extend(ids)
            room = self.max_context - len(prefix) if self.max_context else len(read)
            row, site = [*prefix, *read[max(len(read) - room, 0) :]], self.outputs[-1]
            return gathered(self.activations([row], [site], [[len(row) - 1]]))[site]

        return top_after

    def control(self, seed: int) -> Self:
        """`untrained`, for one who reads only its activations. It may have no decoder."""
        release_memory(self)  # before a second network is made
        return self.untrained(seed)

    def copy(self) -> Self:
        """The same weights on the CPU, sharing nothing with this network."""
        copied = self.untrained(seed=0).cpu()
        copied.load_state_dict(self.state_dict())
        return copied

    def space(self, site: Site) -> UnitSpace:
        """The units of a site: by default, one for each dimension."""
        return UnitSpace(site, self.sites[site])

    def ablated_site(self, mapped: Site) -> Site:
        """Where the units of a mapped site are ablated: by default, at their layer's output."""
        return next(site for site in self.outputs if site.layer == mapped.layer)

    def patched_sites(self, ablated: Site) -> list[Site]:
        """The sites that make up all that a unit of the `ablated` site holds after a token."""
        return [ablated]

    @property
    def readout(self) -> Readout | None:
        """None for a model that gives no probabilities."""
        return None

    def gate_weights(self, layer: int) -> dict[str, Tensor]:
        """By gate, the (target, source) weights from the layer's units to its own gates, if any."""
        return {}

    def gate_factors(self, layer: int) -> tuple[Tensor, Tensor] | None:
        """If `gate_weights` are a product, its factors: (gates, target, n) and (n, source)."""
        return None

    def outgoing_norms(self, site: Site) -> NDArray[np.float64] | None:
        """The size of each unit's outgoing weights. Ablation matches control groups on it."""
        if not (gates := self.gate_weights(site.layer)):
            return None
        return np.linalg.norm(torch.stack([*gates.values()]).cpu().double().numpy(), axis=(0, 1))

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def widths(self) -> list[int]:
        """Of each layer's output, from layer 0 up."""
        return [self.sites[site] for site in self.outputs if site.layer >= 0]

    def threads_for(self, tokens: int) -> AbstractContextManager[None]:
        """A context with the CPU threads that suit batches of so many tokens."""
        tables: list[nn.Module] = [m for m in self.modules() if isinstance(m, nn.Embedding)]
        tables += [readout.decoder] if (readout := self.readout) else []
        body = set(self.parameters()).difference(*(table.parameters() for table in tables))
        is_cpu = self.device.type == "cpu"
        return threads_for(tokens * sum(w.numel() for w in body)) if is_cpu else nullcontext()

    def _tensor(self, values: Any) -> Tensor:
        return torch.as_tensor(np.asarray(values), dtype=torch.long, device=self.device)


def _runs_users_code(module: nn.Module) -> bool:
    is_changed = module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
    package = type(module).__module__.partition(".")[0]
    return bool(is_changed) or package not in ("lm_dynamics", "torch", "transformers")


def readout_of(network: Network) -> Readout:
    if (readout := network.readout) is None:
        raise CheckpointError(
            "this model has no decoder, so it gives no probabilities.\n"
            "Load a checkpoint that includes the output layer."
        )
    return readout


def checksum_of_weights(network: Network, start: int = 0) -> int:
    for weight in network.parameters():
        start = crc32(weight.detach().cpu().contiguous().numpy().data, start)
    return start


def checked_units(
    network: Network, units: Mapping[int, Iterable[int]] | None, site: str | None = None
) -> Units:
    """A user's units by layer, if they all exist: those of `site`, or of the layers' outputs."""
    names = [n for n in network.state_names if network.ablated_site(Site(0, n)).name == n]
    spaces = {each.layer: network.space(each) for each in named_sites(network, site, names)}
    try:
        listed = {layer: list(some) for layer, some in (units or {}).items()}
    except (AttributeError, TypeError):
        raise SettingError(
            f"{units!r:.60} does not list units by layer.\nWrite them as {{1: [3, 17]}}."
        ) from None
    for layer, some in listed.items():
        if layer not in spaces or any(u not in range(spaces[layer].count) for u in some):
            counts = [spaces[n].count if n in spaces else 0 for n in range(len(network.widths))]
            raise SettingError(
                f"units {some} of layer {layer} do not all exist: the "
                f"{'numbers of heads' if site == HEAD else 'widths'} are {counts}.\n"
                "Count layers and units from 0."
            )
    return {space: listed[layer] for layer, space in spaces.items() if listed.get(layer)}


def named_sites(network: Network, name: str | None, choices: Sequence[str]) -> list[Site]:
    """Every layer's site of a name that a user chose. With no name, the layers' outputs."""
    if name is None:
        return [site for site in network.outputs if site.layer >= 0]
    if name not in choices:
        lacks = "no heads were found in" if name == HEAD else "it is no such site of"
        raise SettingError(
            f"site={name!r:.60} cannot be used here: {lacks} this {network.kind}.\n"
            f"Leave it out, or choose from: {', '.join(choices)}."
        )
    return [site for site in network.sites if site.name == name]


def gathered(parts: Iterable[Chunk]) -> dict[Site, Tensor]:
    """The chunks' values in one piece for each site, ordered by row and then by position."""
    rows, positions, values = zip(*parts, strict=True)
    order = np.lexsort([torch.cat(index).cpu().numpy() for index in (positions, rows)])
    if len(values) == 1 and (np.diff(order) == 1).all():
        return values[0]
    index = torch.as_tensor(order, device=rows[0].device)
    return {site: torch.cat([part[site] for part in values])[index] for site in values[0]}
