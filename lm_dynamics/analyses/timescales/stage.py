"""The stage that maps every unit's timescale in each condition."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from math import ceil
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lm_dynamics.analyses.timescales import fits, tables
from lm_dynamics.analyses.timescales.curves import Calibration, Curves, calibrate, measure_curves
from lm_dynamics.analyses.timescales.settings import TimescaleSettings
from lm_dynamics.core.schema import Table
from lm_dynamics.core.tables import plain
from lm_dynamics.measures.logistic import layer_means_by_trial
from lm_dynamics.models.protocol import gathered
from lm_dynamics.pipeline.conditions import SECOND_TEXT
from lm_dynamics.pipeline.plan import Plan
from lm_dynamics.pipeline.stages import Job, Stage, StageTables
from lm_dynamics.pipeline.trials import Trial, joined
from lm_dynamics.text.subwords import SubwordTokenizer

log = logging.getLogger(__name__)

_SHOWN_WINDOWS = 8  # the length of the passage that the report shows, in shared segments
_CONTEXTS = 300  # that the check for counters reads, over all trials
_UNTRAINED_CONTEXTS = 1000  # that the control reads, over all trials
_LEAST_KEPT = 0.5  # the share of a lasting difference that must remain at equal lengths
_LEAST_DIFFERENCE = 0.01  # z-scores before the onset, at equal lengths

Mask = NDArray[np.bool_] | bool  # over all layers' units
Arrays = dict[str, NDArray[Any]]
_Condition = tuple[str, Calibration, Sequence[Trial]]


class Timescales(Stage):
    """The main condition on every snapshot, and the other conditions on the last."""

    needs = ("trials",)
    gives = tables.TABLES
    every_snapshot, remembers = True, False

    def run(self, job: Job) -> StageTables:
        plan, text, name = job.plan, job.material.text, job.material.conditions.name
        if job.is_last:
            log.info("Mapping timescales on %d %s trials", len(job.trials), name)
        with job.timed("normalisation"):
            calibration = calibrate(job.model.network, text, plan.state)
        with job.timed("map"):
            curves, fitted, counting = _map(calibration, job.trials, plan)
        with job.timed("intervals"):
            maps = {name: fits.with_intervals(fitted, curves, plan)}
            layers = {name: fits.layer_rows(maps[name], curves, plan)}
        units = maps[name].assign(gate_timescale=calibration.gate_timescales, role="")
        units = units.reindex(columns=tables.UNITS.names)
        written: dict[Table, Any] = {tables.UNITS: units, tables.LAYERS: _stacked(layers)}
        if not job.is_last:
            n, states = plan.layer, _states(job, calibration)
            (studied,) = (each for each in curves if each.layer == n)
            part = {f"difference_{n}": studied.mean(), f"error_{n}": studied.error()}
            part[f"state_{n}"] = states[f"state_{n}"]
            return written | {tables.CURVES_OVER_TRAINING: part}  # to be stacked with the others

        written |= _main_tables(job, calibration, curves, fitted)
        arrays: Arrays = {}
        del curves  # only one condition's trials are in memory at a time
        with job.timed("conditions"):
            for other, scale, their_trials in _other_conditions(job, calibration):
                is_control = scale.network is not calibration.network
                # A condition of equal lengths would hide a counter that the main one found.
                curves, fitted, _ = _map(
                    scale, their_trials, plan, False if is_control else counting
                )
                maps[other] = fitted if is_control else fits.with_intervals(fitted, curves, plan)
                layers[other] = fits.layer_rows(maps[other], curves, plan)
                arrays |= _arrays(curves, maps[other], plan, f"{other}_")
                del curves
        written[tables.CORRELATIONS] = fits.correlations(units)
        written |= {tables.CONDITIONS: _stacked(maps), tables.LAYERS: _stacked(layers)}
        if arrays:
            written[tables.CONDITION_CURVES] = arrays
            written[tables.CONDITION_COMPARISON] = pd.DataFrame(_comparisons(maps))
        _summarise(job, written[tables.LAYERS])
        return written


def _map(
    calibration: Calibration, trials: Sequence[Trial], plan: Plan, counting: Mask = False
) -> tuple[list[Curves], pd.DataFrame, Mask]:
    """One condition's curves and fits, and the units that count tokens, with those known to."""
    curves = measure_curves(calibration, trials, plan.onset)
    units = fits.fit_units(curves, plan)
    if plan.settings_of(TimescaleSettings).find_counters and (units["speed"] == "long").any():
        counting = counting | _counting(curves, calibration, trials, plan)
    return curves, fits.with_counters(units, counting), counting


def _counting(
    curves: Sequence[Curves], calibration: Calibration, trials: Sequence[Trial], plan: Plan
) -> Mask:
    """The units whose lasting difference comes from the contexts' lengths."""
    equal = curves
    if any(len(other) != len(trial.context) for trial in trials for other in trial.random_contexts):
        count = ceil(_CONTEXTS / len(trials))
        evened = [_of_equal_length(trial, count) for trial in trials[:_CONTEXTS]]
        equal = measure_curves(calibration, evened, plan.onset)
    real, control = (np.vstack([layer.mean() for layer in each]) for each in (curves, equal))
    late = plan.onset + min(fits.long_from(plan), plan.shared - 1)
    fades = control[:, late:].mean(1) < _LEAST_KEPT * real[:, late:].mean(1)
    return fades | (control[:, : plan.onset].mean(1) < _LEAST_DIFFERENCE)


def _of_equal_length(trial: Trial, count: int) -> Trial:
    """The random contexts that are nearest in length, cut or lengthened at their start."""
    length, contexts = len(trial.context), list(trial.random_contexts)
    nearest = sorted(range(len(contexts)), key=lambda n: abs(len(contexts[n]) - length))[:count]
    return trial._replace(random_contexts=tuple(joined(contexts, n, length) for n in nearest))


def _other_conditions(job: Job, main: Calibration) -> Iterator[_Condition]:
    network, text, state = main.network, job.material.text, job.plan.state
    for each, named in job.material.conditions.others:
        scale = main if each is text else calibrate(network, replace(each, lead=text), state)
        yield from ((name, scale, trials) for name, trials in named.items())
    if (seed := _untrained_seed(job)) is not None:
        count = _untrained_contexts(job)
        trials = [t._replace(random_contexts=t.random_contexts[:count]) for t in job.trials]
        yield "untrained", calibrate(network.control(seed), text, state), trials


def _untrained_contexts(job: Job) -> int:
    """For each trial. The control serves for its layers' means and shares, which need fewer."""
    return min(
        ceil(_UNTRAINED_CONTEXTS / len(job.trials)), max(len(t.random_contexts) for t in job.trials)
    )


def _untrained_seed(job: Job) -> int | None:
    is_wanted = job.plan.settings_of(TimescaleSettings).untrained
    return job.plan.untrained_seed(job.model) if is_wanted else None


def _stacked(by_condition: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    return pd.concat(by_condition, names=["condition"]).reset_index(0).reset_index(drop=True)


def _comparisons(maps: Mapping[str, pd.DataFrame]) -> Iterator[dict[str, Any]]:
    main, *others = maps
    pairs = [(name, main) for name in others]
    pairs += [(name, SECOND_TEXT) for name in others if name.startswith(f"{SECOND_TEXT}_")]
    for name, reference in pairs:
        for row in fits.compare_maps(maps[name], maps[reference]):
            yield {"condition": name, "reference": reference, **row}


def _arrays(curves: list[Curves], units: pd.DataFrame, plan: Plan, prefix: str = "") -> Arrays:
    arrays: Arrays = {}
    for layer in curves:
        number = layer.layer
        arrays[f"{prefix}difference_{number}"] = layer.mean()
        arrays[f"{prefix}error_{number}"] = layer.error()
        arrays[f"{prefix}correlation_{number}"] = layer.correlation
        kept = units.loc[units["layer"] == number, "area"].notna().to_numpy()
        area, retained = layer_means_by_trial(layer.difference, plan.onset, kept)
        arrays |= {f"{prefix}area_{number}": area, f"{prefix}retained_{number}": retained}
    return arrays


def _passage(job: Job) -> NDArray[np.int64]:
    return job.material.text.sample[0, : _SHOWN_WINDOWS * job.plan.shared]


def _states(job: Job, scale: Calibration) -> Arrays:
    """Every unit's z-scores on the passage that the report shows. A head has their length."""
    read = scale.network.activations([_passage(job)], list(scale.mean), prefix=scale.warmup)
    states = {s: scale.spaces[s].by_unit(scale.z_scores(s, x)) for s, x in gathered(read).items()}
    return {f"state_{site.layer}": as_half(z.cpu().numpy()) for site, z in states.items()}


def as_half(values: NDArray[Any]) -> NDArray[np.half]:
    largest = np.finfo(np.half).max
    return values.clip(-largest, largest).astype(np.half)


def _main_tables(
    job: Job, calibration: Calibration, curves: list[Curves], units: pd.DataFrame
) -> dict[Table, Any]:
    """The main condition's curves, what was read, and every unit's z-scores on a short passage."""
    plan, text, decode = job.plan, job.material.text, job.model.vocabulary.decode
    arrays = {"positions": np.arange(-plan.onset, plan.shared), **_arrays(curves, units, plan)}
    for site, mean in calibration.mean.items():
        arrays[f"mean_{site.layer}"] = mean.cpu().numpy()
        arrays[f"deviation_{site.layer}"] = calibration.deviation[site].cpu().numpy()
    main, lines = job.material.conditions.main, [decode(_passage(job))]
    if isinstance(job.model.tokenizer, SubwordTokenizer):
        lines.append(job.model.tokenizer.readable(lines[0]))
    trials = _trial_rows([list(map(decode, trial.parts())) for trial in main.trials])
    if job.model.codec.by_subword:
        ids = _trial_rows([list(map(list, trial.parts())) for trial in main.trials])
        trials[["context_ids", "shared_ids", "random_context_ids"]] = ids
        trials["prefix_ids"] = pd.Series([text.warmup.tolist()] * len(trials))
    return {
        tables.CURVES: arrays,
        tables.TRIALS: trials,
        tables.STIMULI: _trial_rows(main.raw_text()),
        tables.WARMUP: [decode(text.warmup)],
        tables.ACTIVATION_TOKENS: lines,
        tables.ACTIVATIONS: _states(job, calibration),
    }


def _trial_rows(trials: Sequence[Sequence[Any]]) -> pd.DataFrame:
    rows = [(context, shared, others) for context, shared, *others in trials]
    return pd.DataFrame(rows, columns=list(Trial._fields))


def _summarise(job: Job, layers: pd.DataFrame) -> None:
    plan, text, name = job.plan, job.material.text, job.material.conditions.name
    main = layers[layers["condition"] == name]
    summary = tables.MapSummary(
        condition=name,
        conditions=layers["condition"].unique().tolist(),
        window=(-plan.onset, plan.shared - 1),
        tokens_per_word=job.material.conditions.main.tokens_per_word(job.model),
        short_below=fits.SHORT_BELOW,
        long_from=fits.long_from(plan),
        warmup_tokens=len(text.warmup),
        normalisation_tokens=text.sample.size,
        resamples=plan.settings_of(TimescaleSettings).resamples,
        untrained_seed=_untrained_seed(job),
        untrained_contexts=_untrained_contexts(job),
        layers=plain(main.to_dict("records")),
    )
    job.record(summary)
    if job.model.network.memory_gate is None and not job.model.network.has_positions:
        job.note("This model has no forget or update gate, so it has no gate timescales.")
    for layer in main.query("fitted == 0")["layer"]:
        job.note(f"No unit of layer {layer} has a timescale: every one was excluded.")
    if (read := text.sample.size) < 0.9 * plan.settings.normalisation_tokens:
        job.note(f"The text is short, so each unit was z-scored over only {read:,} tokens.")


def stages(job: Job) -> Iterator[Stage]:
    if job.plan.settings.enabled:
        yield Timescales()
