"""Silencing each unit in turn: on which pairs, which units if not all, and with what result."""

import logging
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from lm_dynamics.analyses.effects.settings import EffectSettings
from lm_dynamics.analyses.pairs.stage import design_of
from lm_dynamics.measures import effects
from lm_dynamics.measures.effects import Design
from lm_dynamics.measures.statistics import ALPHA
from lm_dynamics.models.arithmetic import measuring
from lm_dynamics.models.contrasts import PairTree, Rows, batches, margins
from lm_dynamics.models.pairs import ReadPair, holding_at_means
from lm_dynamics.models.protocol import Network, readout_of
from lm_dynamics.models.trees import Index
from lm_dynamics.models.units import HEAD, Holding, UnitSpace, holding
from lm_dynamics.pipeline.passages import spaces_named
from lm_dynamics.pipeline.stages import Job

log = logging.getLogger(__name__)

_FEWEST_PAIRS = 80  # of a condition: the budget takes units away before it goes below this
_FEWEST_UNITS = 8  # of a layer
_FAINTEST_DIFFERENCE = 1e-3  # between two sentences, in a unit that is not dead
_SCREENED_TOKENS = 1024  # at once, since all their activations are kept for the backward pass

Cell = tuple[str, str]
"""A task and one of its conditions."""
SweptUnits = dict[UnitSpace, list[int]]
Counts = dict[UnitSpace, int]


@dataclass(frozen=True)
class SweptPairs:
    """Different pairs of each condition, in random order. The first half of each chooses units."""

    cells: dict[Cell, list[ReadPair]]

    @classmethod
    def of(cls, pairs: Sequence[ReadPair], rng: np.random.Generator) -> Self:
        distinct: defaultdict[Cell, dict[Any, ReadPair]] = defaultdict(dict)
        for pair in pairs:  # one that came twice could be in both halves
            key = tuple(row.tobytes() for row in pair.rows)
            distinct[pair.pair.task, pair.pair.condition].setdefault(key, pair)
        cells = {cell: list(some.values()) for cell, some in distinct.items() if len(some) > 1}
        return cls({c: [some[n] for n in rng.permutation(len(some))] for c, some in cells.items()})

    def first(self, count: int) -> Self:
        return type(self)({cell: pairs[:count] for cell, pairs in self.cells.items()})

    @property
    def pairs(self) -> list[ReadPair]:
        return [pair for pairs in self.cells.values() for pair in pairs]

    @property
    def rows(self) -> list[Rows]:
        return [pair.rows for pair in self.pairs]

    def split(self, values: NDArray[Any]) -> dict[Cell, NDArray[Any]]:
        """(..., pairs), by condition."""
        ends = np.cumsum([len(pairs) for pairs in self.cells.values()])
        return dict(zip(self.cells, np.split(values, ends[:-1], axis=-1), strict=True))

    def above_chance(
        self, intact: NDArray[np.float64], by: float, clear: Collection[str]
    ) -> dict[Cell, bool]:
        """Given the intact model's margins, and the tasks that are clearly above their control."""
        right, verdicts = self.split(intact > 0), dict.fromkeys(self.cells, False)
        for task in clear:
            if cells := [cell for cell in right if cell[0] == task]:
                beaten = effects.beats_chance([right[cell] for cell in cells], by)
                verdicts |= zip(cells, beaten, strict=True)
        return verdicts

    def harm_p(self, cell: Cell, before: NDArray[np.float64], after: NDArray[np.float64]) -> float:
        """From all pairs' margins without and with a unit silenced, on the halves that confirm.

        The condition must lose more pairs than it gains. And the task's margins must fall by more
        than a shift of preference, which harms one form of a word as much as it helps the other.
        """
        half = self._halves[cell]
        lost = effects.harm_p(before[half] > 0, after[None, half] > 0)[0]
        held_out = [n for (task, _), some in self._halves.items() if task == cell[0] for n in some]
        return max(float(lost), self._designs[cell[0]].lead((before - after)[held_out]).p)

    @cached_property
    def _halves(self) -> dict[Cell, list[int]]:
        """The places of the pairs that confirm."""
        places = self.split(np.arange(len(self.pairs)))
        return {cell: some[len(some) // 2 :].tolist() for cell, some in places.items()}

    @cached_property
    def _designs(self) -> dict[str, Design]:
        """Of those pairs, by task."""
        held_out = defaultdict[str, list[ReadPair]](list)
        for (task, _), pairs in self.cells.items():
            held_out[task] += pairs[len(pairs) // 2 :]
        return {task: design_of(pairs) for task, pairs in held_out.items()}


def swept_spaces(job: Job) -> list[UnitSpace]:
    network = job.model.network
    mapped = spaces_named(network, job.plan.state)
    return [network.space(network.ablated_site(space.site)) for space in mapped]


def live_units(job: Job, sample: SweptPairs) -> SweptUnits:
    """Of each swept space that has any. Dead units would make any live one stand out.

    A unit that the text leaves dead may still answer to the words of the pairs.
    """
    network, live = job.model.network, SweptUnits()
    rows = [pair.rows[0] for pair in sample.first(_FEWEST_PAIRS).pairs]
    for space in swept_spaces(job):
        if (dead := job.material.text.activity(network, [space])[space].dead).any():
            dead = dead & ~_tells_apart(network, rows, space)
        if not dead.all():
            live[space] = np.flatnonzero(~dead).tolist()
    return live


def _tells_apart(network: Network, rows: list[Index], space: UnitSpace) -> NDArray[np.bool_]:
    """Whether each unit differs between the rows after as many tokens."""
    low = torch.full((max(map(len, rows)), space.count * space.size), torch.inf)
    high = -low
    for first in range(0, len(rows), _FEWEST_PAIRS):
        for chunk in network.activations(rows[first : first + _FEWEST_PAIRS], [space.site]):
            values = space.coordinates(chunk.values[space.site]).cpu()
            at = chunk.positions.cpu()[:, None].expand_as(values)
            low = low.scatter_reduce(0, at, values, "amin")
            high = high.scatter_reduce(0, at, values, "amax")
    return (space.by_unit((high - low).amax(0)) > _FAINTEST_DIFFERENCE).numpy()


def silencing(job: Job, sample: SweptPairs) -> Holding:
    if job.held_at == "zero":
        return holding
    return holding_at_means(job.model, sample.pairs, swept_spaces(job))


def affordable(job: Job, whole: SweptPairs, live: SweptUnits) -> tuple[SweptPairs, Counts]:
    """The pairs that are swept, and how many units of each space."""
    settings, network = job.plan.settings_of(EffectSettings), job.model.network
    widths = {space: len(units) for space, units in live.items()}
    left = 1e12 * (settings.effect_budget or np.inf)
    count = min(settings.effect_pairs, max(map(len, whole.cells.values())))
    while True:
        sample = whole.first(count)
        costs = _costs(network, sample.rows, list(widths))
        excess = sum(costs[space] * width for space, width in widths.items()) / left
        if excess <= 1:
            return sample, widths
        if count <= _FEWEST_PAIRS:
            break
        count = max(_FEWEST_PAIRS, int(0.95 * count / excess))
    counts: Counts = {}
    # What a cheap layer leaves goes to the rest.
    for space in sorted(widths, key=costs.__getitem__):
        share = left / (len(widths) - len(counts))
        counts[space] = min(widths[space], max(_FEWEST_UNITS, int(share / costs[space])))
        left -= counts[space] * costs[space]
    return sample, {space: counts[space] for space in widths}


def _costs(network: Network, rows: list[Rows], spaces: list[UnitSpace]) -> dict[UnitSpace, float]:
    """About how many operations it takes to silence one unit of each space: two for each weight."""
    decoder, layers = readout_of(network).decoder.weight, len(network.widths)
    inner = sum(w.numel() for w in network.parameters() if w.ndim and len(w) != len(decoder))
    tokens = softmaxes = 0
    for batch in batches(rows):
        some = PairTree([rows[number] for number in batch])
        tree, softmaxes = some.tree, softmaxes + some.softmaxes
        tokens += sum(map(len, tree.branches[0])) if network.has_positions else len(tree)
    decoding = softmaxes * decoder.numel() + 100 * len(rows) * decoder.shape[1]
    # A recurrent layer's own step is run again, and so is a block whose MLP is silenced.
    rerun = {s: s.site not in network.outputs if network.has_positions else 0.5 for s in spaces}
    above = {space: (layers - 1 - space.site.layer + rerun[space]) / layers for space in spaces}
    return {space: 2 * (tokens * inner * above[space] + decoding) for space in spaces}


def choose_units(
    job: Job, sample: SweptPairs, live: SweptUnits, counts: Counts, hold: Holding
) -> SweptUnits:
    """All units if they can be afforded. If not, half by their likely harm and half at random."""
    if all(count == len(live[space]) for space, count in counts.items()):
        return live
    rng, chosen = job.rng("swept units"), {}
    for space, harm in likely_harm(job.model.network, sample, list(counts), hold).items():
        order = np.array(live[space])[np.argsort(-harm[live[space]], kind="stable")]
        likeliest = counts[space] // 2
        others = rng.choice(order[likeliest:], counts[space] - likeliest, replace=False)
        chosen[space] = sorted([*order[:likeliest].tolist(), *others.tolist()])
    return chosen


def likely_harm(
    network: Network, sample: SweptPairs, spaces: list[UnitSpace], hold: Holding
) -> dict[UnitSpace, NDArray[np.float64]]:
    """To first order, how far silencing each unit lowers the mean margin of its worst condition.

    Only the pairs that choose units are read, so that the others can still confirm them.
    """
    worst = {space: np.full(space.count, -np.inf) for space in spaces}
    with torch.inference_mode(False), measuring(network), torch.enable_grad():
        probe = hold([dict.fromkeys(spaces, ())])
        shares = [each.units.requires_grad_() for each in probe]
        for pairs in sample.cells.values():
            rows = [pair.rows for pair in pairs[: len(pairs) // 2]]
            harm = {space: np.zeros(space.count) for space in spaces}
            for batch in batches(rows, _SCREENED_TOKENS):
                good, bad = PairTree([rows[n] for n in batch]).scores(network, probe).sum((0, 1))
                if good.requires_grad:  # not if each pair's sentences are read alike
                    slopes = torch.autograd.grad((bad - good) / len(rows), shares)
                    for space, slope in zip(spaces, slopes, strict=True):
                        harm[space] += slope[0].numpy()
            worst = {space: np.maximum(worst[space], harm[space]) for space in spaces}
    return worst


def sweep(
    network: Network,
    sample: SweptPairs,
    units: SweptUnits,
    hold: Holding,
    drop: float,
    clear: Collection[str],
) -> pd.DataFrame:
    """The rows of unit_effects.csv. Units are chosen only in the `clear` tasks.

    A unit must stand out in its layer. A layer has too few heads for that, so a head must stand out
    among all heads.
    """
    intact = margins(network, sample.rows)[0]
    above_chance = sample.above_chance(intact, drop, clear)
    before, tables = sample.split(intact), []

    def read(space: UnitSpace) -> NDArray[np.float64]:
        count, layer = len(units[space]), space.site.layer
        log.info("Silencing %d units of layer %d on %d pairs", count, layer, len(intact))
        return margins(network, sample.rows, hold([{space: [u]} for u in units[space]]))

    are_heads = all(space.site.name == HEAD for space in units)
    for peers in [list(units)] if are_heads else [[space] for space in units]:
        silenced = np.vstack([read(space) for space in peers])
        layers, numbers = zip(*((s.site.layer, u) for s in peers for u in units[s]), strict=True)
        for cell, after in sample.split(silenced).items():  # (units, pairs)
            half, gains = after.shape[1] // 2, (after > 0).astype(int) - (before[cell] > 0)
            chosen = effects.stand_out(gains[:, :half].mean(1), drop) & above_chance[cell]
            change, margin_change = gains.mean(1), (after - before[cell]).mean(1)
            p = np.full(len(numbers), np.nan)
            p[chosen] = [sample.harm_p(cell, intact, x) for x in silenced[chosen]]
            columns = {
                "accuracy": (after > 0).mean(1),
                "change": change,
                "z": effects.z_scores(change),
                "margin_change": margin_change,
                "margin_z": effects.z_scores(margin_change),
                "pairs": after.shape[1],
                "above_chance": above_chance[cell],
                "chosen": chosen,
                "held_out_change": gains[:, half:].mean(1),
                "p": p,
            }
            tables.append(
                pd.DataFrame(place(peers[0], list(numbers), cell) | columns | {"layer": layers})
            )
    table = pd.concat(tables).sort_values(["layer", "unit"], kind="stable", ignore_index=True)
    table.loc[table["chosen"], "p"] = effects.holm(table.loc[table["chosen"], "p"].to_numpy())
    return table.assign(confirmed=table["p"] <= ALPHA)


def place(space: UnitSpace, units: int | list[int], cell: Cell) -> dict[str, Any]:
    """The columns that open each table of effects."""
    return {"layer": space.site.layer, "unit": units, "task": cell[0], "condition": cell[1]}
