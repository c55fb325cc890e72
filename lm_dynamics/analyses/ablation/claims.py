"""Chien, Zhang & Honey's claim on ablation, C8, and the numbers by which folders are compared."""

from collections.abc import Callable
from functools import partial
from math import nan
from typing import Any

from lm_dynamics.analyses.ablation.tables import ABLATION, AblationSummary
from lm_dynamics.analyses.connectivity.claims import NO_CORE, OUTRANKS, part_at_z
from lm_dynamics.analyses.connectivity.tables import ConnectivitySummary
from lm_dynamics.core.results import Tables
from lm_dynamics.measures.control_groups import INCONCLUSIVE, ROUND
from lm_dynamics.pipeline.claims import WORD_LSTM, Above, Below, Measured, Statistic
from lm_dynamics.report.pools import ANALYSED, Compared, Reading
from lm_dynamics.report.wording import figures

_GROUPS = {"controllers": ("controller",), "slow": ("integrator", "slowest")}
_PUBLISHED_D = {
    ("controllers", "all"): -4.85,
    ("controllers", "final"): 0.67,
    ("slow", "all"): 2.5,
    ("slow", "final"): -0.34,
}


def _of_row(measure: Callable[[dict[Any, Any]], Measured], units: str, tokens: str) -> Statistic:
    """From the row of the first group of such `units` that was ablated."""

    def statistic(run: Tables) -> Measured | None:
        if not (run.record(ConnectivitySummary) and run.record(AblationSummary)):
            return None
        rows = (run.row(ABLATION, group=group, tokens=tokens) for group in _GROUPS[units])
        return next(map(measure, filter(None, rows)), Measured())

    return statistic


def _outranked(rank: float, groups: float) -> Measured:
    # Less than a round of groups can only fail a group, so the runs with a value would be biased.
    return Measured(1 - (rank - 1) / groups, 0.5) if groups >= ROUND else Measured()


def _among_random(row: dict[Any, Any]) -> Measured:
    return _outranked(row["fixed_rank"], row["fixed_groups"])


def _among_matched(row: dict[Any, Any]) -> Measured:
    is_open = row["matched_verdict"] == INCONCLUSIVE
    return Measured() if is_open else _outranked(row["rank"], row["matched_groups"])


_ranked = partial(part_at_z, rule=OUTRANKS, control="chance")
PARTS = [
    _ranked(
        "C8a",
        "share of random groups that hurt all tokens less than the controllers do",
        _of_row(_among_random, "controllers", "all"),
        published={WORD_LSTM: "d = −4.85"},
        undefined=f"{NO_CORE}, or too few random groups,",
    ),
    _ranked(
        "C8b",
        "share of random groups that hurt final tokens less than the integrators or slowest do",
        _of_row(_among_random, "slow", "final"),
        published={WORD_LSTM: "d = −0.34"},
        gates=("gate-long",),
    ),
    _ranked(
        "C8-controllers",
        "share of matched groups that hurt all tokens less than the controllers do",
        _of_row(_among_matched, "controllers", "all"),
    ),
    _ranked(
        "C8-slow",
        "share of matched groups that hurt final tokens less than the integrators or slowest do",
        _of_row(_among_matched, "slow", "final"),
    ),
    *(
        part_at_z(
            f"C8-d-{units}-{tokens}",
            f"Cohen's d against fresh random groups: {' or '.join(_GROUPS[units])} units, "
            f"{tokens} tokens",
            _of_row(lambda row: Measured(row["cohens_d"]), units, tokens),
            Above(0, 0.2) if published > 0 else Below(0, -0.2),
            published={WORD_LSTM: f"{published:+.2f}".replace("-", "−")},
        )
        for (units, tokens), published in _PUBLISHED_D.items()
    ),
]


def _points(column: str) -> Reading:
    return lambda run: 100 * run.row(ABLATION, group="controller", tokens="all").get(column, nan)


_HEADLINES = {
    "ΔP without controllers, points": (_points("delta_p"), figures),
    "ΔP without random units, points": (_points("random_delta_p"), figures),
}
COMPARED = [Compared(ANALYSED, headlines=_HEADLINES)]
