"""Counters: units that seem to remember a context only because they count its tokens."""

from collections.abc import Sequence
from dataclasses import replace
from math import ceil

from lm_dynamics.analyses.timescales.curves import Calibration, Curves, measure_curves
from lm_dynamics.analyses.timescales.fits import long_from
from lm_dynamics.pipeline.plan import Plan
from lm_dynamics.pipeline.trials import Trial, joined

_CONTEXTS = 300  # that the check reads, over all trials
_LEAST_KEPT = 0.5  # the share of a lasting difference that must remain at equal lengths
_LEAST_DIFFERENCE = 0.01  # z-scores before the onset, at equal lengths


def with_counting(
    curves: Sequence[Curves], calibration: Calibration, trials: Sequence[Trial], plan: Plan
) -> list[Curves]:
    """`curves`, with the units marked whose lasting difference comes from the contexts' lengths."""
    equal = curves
    if any(len(other) != len(trial.context) for trial in trials for other in trial.random_contexts):
        count = ceil(_CONTEXTS / len(trials))
        evened = [_of_equal_length(trial, count) for trial in trials[:_CONTEXTS]]
        equal = measure_curves(calibration, evened, plan.onset)
    late, marked = slice(plan.onset + min(long_from(plan), plan.shared - 1), None), []
    for layer, control in zip(curves, (each.mean() for each in equal), strict=True):
        fades = control[:, late].mean(1) < _LEAST_KEPT * layer.mean()[:, late].mean(1)
        ignores_words = control[:, : plan.onset].mean(1) < _LEAST_DIFFERENCE
        marked.append(replace(layer, counts=fades | ignores_words))
    return marked


def _of_equal_length(trial: Trial, count: int) -> Trial:
    """The random contexts that are nearest in length, cut or lengthened at their start."""
    length, contexts = len(trial.context), list(trial.random_contexts)
    nearest = sorted(range(len(contexts)), key=lambda n: abs(len(contexts[n]) - length))[:count]
    return trial._replace(random_contexts=tuple(joined(contexts, n, length) for n in nearest))
