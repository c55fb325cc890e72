"""The stage that fits directions on half of the trials, and judges them on all else."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import ceil
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lm_dynamics.analyses.directions import tables
from lm_dynamics.analyses.directions.holding import PASSAGE_TOKENS, Holder, scored_places
from lm_dynamics.analyses.directions.search import Search, curves_of, search
from lm_dynamics.analyses.directions.settings import DirectionSettings
from lm_dynamics.analyses.directions.tables import CHANCE_MARGIN, FIRST_TEXT, SECOND_TEXT
from lm_dynamics.analyses.features.stage import Features
from lm_dynamics.core.errors import SettingError
from lm_dynamics.core.outputs import SUMMARY
from lm_dynamics.core.results import Tables
from lm_dynamics.measures.directions import BAND, SHRINKAGE, area_by_trial
from lm_dynamics.measures.statistics import estimate
from lm_dynamics.measures.windows import FAINTEST, Windows
from lm_dynamics.models.protocol import Network
from lm_dynamics.models.units import Site
from lm_dynamics.pipeline import conditions
from lm_dynamics.pipeline.passages import spaces_named
from lm_dynamics.pipeline.stages import Job, Stage, StageTables
from lm_dynamics.pipeline.swaps import Swaps, draw_swaps, measure_windows
from lm_dynamics.pipeline.trials import Trial
from lm_dynamics.report.gains import has_learned
from lm_dynamics.report.wording import listed

log = logging.getLogger(__name__)

_UNTRAINED = 16  # of each kind, since the control of features needs a fair sample
_WIDE, _MOST_MODELS = 256, 8  # narrower untrained models differ more, so there are several
_FLAT = 0.3  # an untrained transformer's exponent is under this, and an untrained LSTM's far over
_STATES_PER_DIMENSION = 5  # with fewer before the onset, a fit is mostly noise
_OF_WINDOWS = ["near", "far", "far_low", "far_high", "exponent", "exponent_low", "exponent_high"]
_BESIDE = ["area", "second_text_area", "far", "exponent"]


@dataclass(frozen=True)
class Layer:
    """One network's directions and slowest dimensions at one site, as they were measured."""

    found: Search
    curves: Mapping[str, NDArray[np.float64]]  # by text: (trials, units, positions)
    windows: Windows | None
    onset: int

    def areas(self, text: str) -> NDArray[np.float64]:
        return area_by_trial(self.curves[text], self.onset)

    def rows(self) -> pd.DataFrame:
        areas = map(estimate, self.areas(FIRST_TEXT).T)
        rows = pd.DataFrame(areas, columns=["area", "area_low", "area_high"])
        second = self.areas(SECOND_TEXT).mean(0) if SECOND_TEXT in self.curves else np.nan
        rows[_OF_WINDOWS] = self.windows.table()[_OF_WINDOWS] if self.windows else np.nan
        return rows.assign(kind=self.found.kinds, second_text_area=second)


class SlowDirections(Stage):
    name = "directions"
    needs = ("trials",)
    gives = tables.TABLES

    def run(self, job: Job) -> StageTables:
        with job.timed("directions"):
            return _measure(job, job.plan.settings_of(DirectionSettings))


def _measure(job: Job, settings: DirectionSettings) -> StageTables:
    network, count, fitted = job.model.network, settings.directions, job.trials[::2]
    tested = {FIRST_TEXT: job.trials[1::2]}
    for _, named in job.material.conditions.others[1:]:
        tested[SECOND_TEXT] = named[conditions.SECOND_TEXT]
    log.info("Fitting slow directions on %d trials", len(fitted))
    swaps = draw_swaps(job.material.text, network.max_context)
    twin = network.untrained(seed := job.plan.untrained_seed(job.model))
    sites = [space.site for space in spaces_named(network, job.plan.state)]
    real = _layers(job, network, sites, count, fitted, tested, swaps)
    untrained = _layers(job, twin, sites, max(count, _UNTRAINED), fitted, tested, swaps)
    real = {site: layer for site, layer in real.items() if site in untrained}
    _note_limits(job, sites, real, fitted, swaps)
    if not real:
        return {tables.DIRECTIONS: []}
    so_far = Tables({SUMMARY.file: job.summary})
    is_trained = so_far.about.order_gain is not None and has_learned(so_far)
    about = tables.DirectionSummary(
        fitted_trials=len(fitted),
        held_out_trials=len(tested[FIRST_TEXT]),
        second_text_trials=len(tested.get(SECOND_TEXT, ())) or None,
        shrinkage=SHRINKAGE,
        band=BAND,
        untrained_seed=seed,
        untrained_models=min(_MOST_MODELS, ceil(_WIDE / min(network.sites[s] for s in real))),
        margin=1 if is_trained else CHANCE_MARGIN,
        swaps=len(swaps) if swaps else None,
        swap_tokens=(swaps.contexts.shape[1], swaps.endings.shape[2] - 1) if swaps else None,
    )
    rows = {s: _rows(real[s], untrained[s], about.margin).assign(layer=s.layer) for s in real}
    for further in range(1, about.untrained_models):
        if sites := [site for site in rows if rows[site]["learned"].any()]:
            other, trials = network.untrained(seed + further), {FIRST_TEXT: tested[FIRST_TEXT]}
            for site, layer in _layers(job, other, sites, count, fitted, trials, None).items():
                bar = about.margin * layer.rows().query("kind == 'slow'")["area"].max()
                rows[site]["learned"] &= rows[site]["area_low"] > bar
    written: dict[Any, Any] = {tables.DIRECTIONS: pd.concat(rows.values(), ignore_index=True)}
    written |= _groups(job, real, untrained)
    if any(isinstance(stage, Features) for stage in job.stages):
        spaces = [layer.found.part("slow", "fast") for layer in real.values()]
        control = twin, [untrained[site].found.space for site in real]
        tracked = job.stage(Features).of_spaces(job, spaces, control)
        for table, part in zip((tables.FEATURES, tables.PASSAGES), tracked, strict=False):
            written[table] = part.rename(columns={"unit": "direction"})
    if settings.direction_passages:
        written |= _costs(job, real, settings.direction_passages, about)
    job.record(about)
    return written


def _costs(
    job: Job, real: Mapping[Site, Layer], count: int, about: tables.DirectionSummary
) -> StageTables:
    """Directions are held where they were found: in an LSTM's cell, and not in its output."""
    site = Site(job.plan.layer, job.plan.state)
    passages = job.material.text.passages(count, PASSAGE_TOKENS, "passages for directions")
    passages = passages[[len(places) > 0 for places in scored_places(job, passages)]]
    if not (job.model.network.readout and site in real and len(passages)):
        job.note(
            f"No direction was held: that needs a decoder, directions in layer {site.layer}, and "
            "passages with tokens that the model knows."
        )
        return {}
    try:
        costs = list(Holder(job, site, passages).rows(real[site].found.part("slow")))
    except SettingError as refusal:  # the directions themselves still stand
        job.note(f"No cost was measured: {' '.join(str(refusal).split())}")
        return {}
    about.passages, about.passage_tokens = passages.shape
    return {tables.COSTS: costs}


def _layers(
    job: Job,
    network: Network,
    sites: Sequence[Site],
    count: int,
    fitted: Sequence[Trial],
    tested: Mapping[str, Sequence[Trial]],
    swaps: Swaps | None,
) -> dict[Site, Layer]:
    text = job.material.text
    if not (found := search(network, text, fitted, sites, count)):
        return {}
    curves = {name: curves_of(network, text, trials, found) for name, trials in tested.items()}
    spaces = [each.space for each in found.values()]
    windows = measure_windows(network, swaps, spaces) if swaps else {}
    return {
        site: Layer(
            each, {n: curves[n][site] for n in curves}, windows.get(each.space), job.plan.onset
        )
        for site, each in found.items()
    }


def _rows(real: Layer, untrained: Layer, margin: float) -> pd.DataFrame:
    """One layer's rows of directions.csv."""
    rows, theirs = real.rows().query("kind != 'dimension'"), untrained.rows()
    is_slow = rows["kind"] == "slow"
    slow, fast = theirs.query("kind == 'slow'").head(is_slow.sum()), theirs.query("kind == 'fast'")
    fast = fast.set_axis(range(len(rows) - len(fast), len(rows))).tail((~is_slow).sum())
    rows = rows.join(pd.concat([slow, fast])[_BESIDE].add_prefix("untrained_"))
    # A flat window slopes a little too, so where the untrained model's is flat, that is the bar.
    flat = np.max(slow["exponent_high"][slow["exponent"] < _FLAT].to_numpy(), initial=0)
    falls = rows["exponent_low"] > flat
    is_above = rows["far_low"] > (margin * rows["untrained_far"]).clip(FAINTEST)
    lasts = rows["area_low"] > margin * slow["area"].max()
    return rows.assign(direction=rows.index, learned=is_slow & lasts & falls & is_above)


def _groups(job: Job, real: Mapping[Site, Layer], untrained: Mapping[Site, Layer]) -> StageTables:
    """direction_groups.csv and directions.npz."""
    rows = []
    arrays: dict[str, np.ndarray] = {"positions": np.arange(-job.plan.onset, job.plan.shared)}
    for site, layer in real.items():
        n, kinds, space = site.layer, layer.found.kinds, layer.found.part("slow", "fast")
        arrays[f"vectors_{n}"] = space.vectors.cpu().numpy()
        arrays[f"writes_{n}"] = space.writes.cpu().numpy()
        arrays[f"dimensions_{n}"] = layer.found.part("dimension").vectors.argmax(1).cpu().numpy()
        groups = {kind: (layer, np.flatnonzero(kinds == kind)) for kind in dict.fromkeys(kinds)}
        theirs = np.flatnonzero(untrained[site].found.kinds == "slow")
        groups["untrained"] = untrained[site], theirs[: len(groups["slow"][1])]
        for group, (each, members) in groups.items():
            curves = each.curves[FIRST_TEXT][:, members].mean(0)
            before = curves[:, : job.plan.onset].mean(1, keepdims=True)
            arrays[f"{group}_difference_{n}"] = curves / np.where(before > 0, before, np.nan)
            if each.windows:
                arrays[f"{group}_window_{n}"] = each.windows.curves[members]
            for text in each.curves:
                area = estimate(each.areas(text)[:, members].mean(1))
                rows.append((n, str(group), text, len(members), *area))
    return {tables.GROUPS: pd.DataFrame(rows, columns=tables.GROUPS.names), tables.ARRAYS: arrays}


def _note_limits(
    job: Job,
    sites: Sequence[Site],
    real: Mapping[Site, Layer],
    fitted: Sequence[Trial],
    swaps: Swaps | None,
) -> None:
    if empty := [site.layer for site in sites if site not in real]:
        job.note(
            f"Layer {listed(empty)} has no directions: nothing in it, or in the untrained model's, "
            "differs between contexts."
        )
    contexts = {each for trial in fitted for each in (trial.context, *trial.random_contexts)}
    states = len(contexts) * job.plan.onset
    if states < _STATES_PER_DIMENSION * (width := max(job.model.network.sites[s] for s in sites)):
        job.note(
            f"Directions among {width:,} dimensions were fitted on only {states:,} states before "
            "the onset. Their areas are still held out, but slower directions may have been "
            "missed. Raise analysis.trials or analysis.random_contexts, or use a longer text."
        )
    if real and not swaps:
        job.note(
            "No direction is called learned: that needs its word-swap window, for which the text "
            "or the model's context is too short."
        )


def stages(job: Job) -> Iterator[Stage]:
    if job.plan.settings_of(DirectionSettings).directions:
        yield SlowDirections()
