"""Each unit's effect on minimal pairs, and a closer look at the units that are confirmed."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from lm_dynamics.analyses.effects import sweep, tables
from lm_dynamics.analyses.effects.settings import EffectSettings
from lm_dynamics.analyses.pairs.claims import pair_groups
from lm_dynamics.analyses.pairs.stage import Pairs
from lm_dynamics.analyses.pairs.tables import PAIRS
from lm_dynamics.measures.effects import wilson
from lm_dynamics.measures.statistics import estimate
from lm_dynamics.models.contrasts import margins
from lm_dynamics.models.pairs import FURTHEST, ReadPair, find_donors, patched
from lm_dynamics.models.protocol import Network, gathered
from lm_dynamics.models.units import UnitSpace
from lm_dynamics.pipeline.passages import gate_of
from lm_dynamics.pipeline.stages import Job, Stage, StageTables

_MOST_FOLLOWED = 12  # confirmed units, the most harmful first
_MOST_PATCHED = 100  # pairs of a condition
_CONTROL_UNITS = 5
_FEWEST_PAIRS = 20  # of a condition, for its second half to confirm anything


class Effects(Stage):
    """The last snapshot is swept first, so that its confirmed units can be followed from step 0."""

    needs = ("readout",)
    gives = tables.TABLES
    every_snapshot, remembers = True, False

    def __init__(self, pairs: Pairs) -> None:
        """`pairs` is an earlier stage of the same analysis."""
        self._pairs = pairs
        self._table: pd.DataFrame | None = None

    def prepare(self, job: Job) -> None:
        self._last, scorer = job, self._pairs.scorer
        self._whole = sweep.SweptPairs.of(scorer.pairs.scored if scorer else [], job.rng("effects"))
        if scorer and not self._whole.cells:
            job.note("No unit was silenced, as no condition has two pairs that can be scored.")
        with job.timed("effects"):
            self._live = sweep.live_units(job, self._whole) if self._whole.cells else {}
        if self._whole.cells and not self._live:
            job.note("No unit was silenced, as all are dead.")

    def run(self, job: Job) -> StageTables:
        if not self._live:
            return {}
        if self._table is None:
            with self._last.timed("effects"):
                self._table = self._sweep(self._last)
                self._followed = _followed(self._last, self._table)
        rows: dict[Any, Any] = {tables.UNIT_EFFECTS: self._table} if job.is_last else {}
        with job.timed("effects"):
            if self._followed and job.steps:
                rows[tables.EFFECTS_OVER_TRAINING] = list(self._at_step(job))
            if self._followed and job.is_last:
                rows[tables.UNIT_TRACES] = list(self._traces(job))
                rows[tables.UNIT_PATCHES] = list(self._patches(job, self._table))
        return rows

    def _sweep(self, job: Job) -> pd.DataFrame:
        network, settings = job.model.network, job.plan.settings_of(EffectSettings)
        self._sample, counts = sweep.affordable(job, self._whole, self._live)
        hold = sweep.silencing(job, self._sample)
        units = sweep.choose_units(job, self._sample, self._live, counts, hold)
        pairs, offered = len(self._sample.pairs), len(self._whole.pairs)
        swept, existing = sum(counts.values()), sum(map(len, self._live.values()))
        if pairs < offered:
            job.note(
                f"Units were silenced on {pairs:,} of the {offered:,} different pairs, drawn at "
                "random. For more, raise analysis.effect_budget and analysis.effect_pairs."
            )
        if swept < existing:
            job.note(
                f"To keep within analysis.effect_budget={settings.effect_budget:g}, {swept:,} of "
                f"the {existing:,} live units were silenced: in each layer, half for the harm that "
                "a gradient predicts, and half at random. analysis.effect_budget=null sweeps all."
            )
        if small := sum(len(each) < _FEWEST_PAIRS for each in self._sample.cells.values()):
            job.note(
                f"{small:,} of the conditions have under {_FEWEST_PAIRS} different pairs, which "
                "is seldom enough to confirm a unit."
            )
        how = {"held_at": job.held_at, "site": next(iter(units)).site.name}
        job.record(tables.EffectSummary(**how, pairs=pairs, swept_units=swept, units=existing))
        clear = self._clear_tasks(job)
        return sweep.sweep(network, self._sample, units, hold, settings.effect_drop, clear)

    def _clear_tasks(self, job: Job) -> list[str]:
        """Those that are clearly above their control, on all of their pairs."""
        if (rows := job.tables.get(PAIRS.file)) is None:  # the last snapshot, out of turn
            rows = self._pairs.run(job)[PAIRS]
        accuracy, thresholds = pair_groups(rows), pair_groups(rows, "threshold")
        return [task for task, threshold in thresholds.items() if accuracy[task] > threshold]

    def _at_step(self, job: Job) -> Iterator[dict[str, Any]]:
        network, sample = job.model.network, self._sample
        intact = margins(network, sample.rows)[0]
        drop = job.plan.settings_of(EffectSettings).effect_drop
        above_chance = sample.above_chance(intact, drop, self._clear_tasks(job))
        variants = [{space: [unit]} for space, unit in self._followed]
        silenced = margins(network, sample.rows, sweep.silencing(job, sample)(variants))
        for cell, both in sample.split(np.vstack([intact, silenced])).items():
            before, *afters = both[:, both.shape[1] // 2 :]
            for (space, unit), after, whole in zip(self._followed, afters, silenced, strict=True):
                yield sweep.place(space, unit, cell) | {
                    "accuracy": np.mean(after > 0),
                    "change": np.mean(after > 0) - np.mean(before > 0),
                    "margin_change": np.mean(after - before),
                    "above_chance": above_chance[cell],
                    "p": sample.harm_p(cell, intact, whole),
                }

    def _cells(self) -> Iterator[tuple[sweep.Cell, list[ReadPair], list[tuple[UnitSpace, int]]]]:
        """Each condition of a task that depends on some units, with its pairs and those units."""
        for cell, pairs in self._sample.cells.items():
            if units := [unit for unit, tasks in self._followed.items() if cell[0] in tasks]:
                yield cell, pairs, units

    def _traces(self, job: Job) -> Iterator[dict[str, Any]]:
        network = job.model.network
        for cell, pairs, units in self._cells():
            spaces = {space: _with_gates(network, space) for space, _ in units}
            rows = [pair.rows[0] for pair in pairs]
            traced = {space for some in spaces.values() for space in some}
            read = gathered(network.activations(rows, [space.site for space in traced]))
            values = {s: s.by_unit(s.coordinates(read[s.site])).cpu().numpy() for s in traced}
            starts = np.cumsum([0, *map(len, rows)])
            for position, word, having in _positions(pairs, last=0):
                at = [starts[n] + pairs[n].read_by(pairs[n].fork + position) for n in having]
                where = {"position": position, "word": word, "sentences": len(at)}
                for swept, unit in units:
                    for space in spaces[swept]:
                        trace = _interval("mean", estimate(values[space][at, unit]))
                        yield (
                            sweep.place(swept, unit, cell)
                            | where
                            | {"site": space.site.name}
                            | trace
                        )

    def _patches(self, job: Job, table: pd.DataFrame) -> Iterator[dict[str, Any]]:
        confirmed, rng, controls = table[table["confirmed"]], job.rng("patched units"), []
        for space in sorted({space for space, _ in self._followed}, key=lambda s: s.site):
            taken = confirmed.loc[confirmed["layer"] == space.site.layer, "unit"]
            free = np.setdiff1d(self._live[space], taken)
            controls += [(space, int(unit)) for unit in rng.permutation(free)[:_CONTROL_UNITS]]
        for cell, pairs, units in self._cells():
            held_out = pairs[len(pairs) // 2 :]
            among = [pair for pair in self._whole.pairs if pair.pair.task == cell[0]]
            if not (donations := find_donors(job.model, held_out, among)[:_MOST_PATCHED]):
                continue
            variants = [*units, *(each for each in controls if each[0] in dict(units))]
            rows = patched(job.model.network, donations, [{s: [u]} for s, u in variants])
            rows = rows[rows["margin"] > 0]
            for position, word, _ in _positions(pairs, last=-1):
                here = rows[rows["position"] == position]
                for number, (space, unit) in enumerate(units if len(here) else []):
                    trials = here[here["variant"] == number]
                    alike = [n for n in range(len(units), len(variants)) if variants[n][0] == space]
                    yield sweep.place(space, unit, cell) | {
                        "position": position,
                        "word": word,
                        "pairs": len(trials),
                        **_interval("flipped", wilson(trials["flipped"].sum(), len(trials))),
                        "margin_change": (trials["patched"] - trials["margin"]).mean(),
                        "control": here.loc[here["variant"].isin(alike), "flipped"].mean(),
                    }


def _followed(job: Job, table: pd.DataFrame) -> dict[tuple[UnitSpace, int], list[str]]:
    """Some confirmed units, each with the tasks in which it was confirmed."""
    spaces = {space.site.layer: space for space in sweep.swept_spaces(job)}
    followed: dict[tuple[UnitSpace, int], list[str]] = {}
    confirmed = table[table["confirmed"]].sort_values("change", kind="stable")
    for row in confirmed.to_dict("records"):
        followed.setdefault((spaces[row["layer"]], row["unit"]), []).append(row["task"])
    if len(followed) > _MOST_FOLLOWED:
        job.note(
            f"Of the {len(followed):,} confirmed units, the {_MOST_FOLLOWED} with the largest "
            "effects were traced, patched and followed over training."
        )
    return dict(list(followed.items())[:_MOST_FOLLOWED])


def _with_gates(network: Network, swept: UnitSpace) -> list[UnitSpace]:
    """`swept`, and the other sites of its layer that have a value for each of its units."""
    if network.has_positions:
        return [swept, *filter(None, [gate_of(network, swept)])]
    layer = swept.site.layer
    sites = [site for site in network.sites if site.layer == layer and site.name != "projected"]
    spaces = [space for space in map(network.space, sites) if space.count == swept.count]
    return spaces if swept in spaces else [swept]


def _positions(pairs: list[ReadPair], last: int) -> Iterator[tuple[int, str, list[int]]]:
    """Each position at which half of the pairs have a word: an example, and those pairs."""
    latest = max(pairs, key=lambda pair: pair.fork)
    for position in range(-FURTHEST, last + 1):
        having = [n for n, p in enumerate(pairs) if 0 <= p.fork + position < len(p.good.words)]
        if 2 * len(having) >= len(pairs):
            shown = latest if latest.fork + position < len(latest.good.words) else pairs[having[0]]
            yield position, shown.good.words[shown.fork + position], having


def _interval(name: str, values: Iterable[Any]) -> dict[str, float]:
    return dict(zip((name, "ci_low", "ci_high"), map(float, values), strict=True))


def stages(job: Job) -> Iterator[Stage]:
    if job.plan.asks_for("effects", is_usual=False):
        if not (scoring := [stage for stage in job.stages if isinstance(stage, Pairs)]):
            yield from (scoring := [Pairs(None)])
        yield Effects(*scoring)
