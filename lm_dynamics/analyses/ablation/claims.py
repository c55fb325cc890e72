"""Chien, Zhang & Honey's claim on ablation, C8, and the numbers by which folders are compared."""

from collections.abc import Callable
from math import nan
from typing import Any

from lm_dynamics.analyses.ablation.tables import ABLATION, AblationSummary
from lm_dynamics.analyses.connectivity.claims import NO_CORE, OUTRANKS, part_at_z
from lm_dynamics.analyses.connectivity.tables import ConnectivitySummary
from lm_dynamics.core.results import Tables
from lm_dynamics.measures.control_groups import INCONCLUSIVE, ROUND
from lm_dynamics.pipeline.claims import WORD_LSTM, Above, Below, ClaimPart, Measured, Statistic
from lm_dynamics.report.pools import ANALYSED, Compared, Reading
from lm_dynamics.report.wording import figures

_GROUPS = {"controllers": ("controller",), "slow": ("integrator", "slowest")}
_RANKED = {"controllers": ("all", "controllers"), "slow": ("final", "integrators or slowest")}
_COLUMNS = {"random": ("fixed_rank", "fixed_groups"), "matched": ("rank", "matched_groups")}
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


def _ranked(name: str, kind: str, units: str, **more: Any) -> ClaimPart:
    """The share of `random` or `matched` groups that such `units` outrank."""
    tokens, who = _RANKED[units]
    rank, groups = _COLUMNS[kind]

    def share(row: dict[Any, Any]) -> Measured:
        is_open = kind == "matched" and row["matched_verdict"] == INCONCLUSIVE
        # Less than a round of groups can only fail a group, which would bias the runs with a value.
        if is_open or not row[groups] >= ROUND:
            return Measured()
        return Measured(1 - (row[rank] - 1) / row[groups], 0.5)

    statistic = f"share of {kind} groups that hurt {tokens} tokens less than the {who} do"
    return part_at_z(name, statistic, _of_row(share, units, tokens), OUTRANKS, "chance", **more)


_NO_RANK = f"{NO_CORE}, or too few random groups,"
PARTS = [
    _ranked("C8a", "random", "controllers", published={WORD_LSTM: "d = −4.85"}, undefined=_NO_RANK),
    _ranked("C8b", "random", "slow", published={WORD_LSTM: "d = −0.34"}, gates=("gate-long",)),
    _ranked("C8-controllers", "matched", "controllers"),
    _ranked("C8-slow", "matched", "slow"),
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
