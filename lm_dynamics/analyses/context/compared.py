"""Which of several models uses the most context."""

from collections.abc import Iterator
from functools import partial
from math import inf

import pandas as pd
from matplotlib.figure import Figure

from lm_dynamics.analyses.context.tables import CONTEXT, EFFECTIVE_CONTEXT
from lm_dynamics.core.results import Tables
from lm_dynamics.core.sections import Finding, Lead, plot
from lm_dynamics.report import look
from lm_dynamics.report.overlays import MARKS, Panel, overlaid, overlay_rows
from lm_dynamics.report.pools import Compared, Comparison, Pool, runs_of
from lm_dynamics.report.wording import count, counted, listed

_TERMS = (
    "Effective context is the distance beyond which context is worth under 1% in perplexity. "
    "Brackets span the 95% intervals of all of a model's seeds."
)


def _pools(comparison: Comparison) -> tuple[list[Pool], str]:
    """Those whose distances can be put in one unit, and that unit."""
    pools = [
        pool
        for pool in comparison.of("analysis")
        if all(
            len(run.rows(EFFECTIVE_CONTEXT)) and len(run.rows(CONTEXT))
            for run in pool.runs.values()
        )
    ]
    if all(run.tokens_per_word for run in runs_of(pools)):
        return pools, "words"
    names = {run.token_name for run in runs_of(pools)}
    return (pools, names.pop()) if len(names) == 1 else ([], "")


def _length(run: Tables, unit: str) -> float:
    """The tokens in one `unit`."""
    return (unit == "words" and run.tokens_per_word) or 1.0


def _reach(pool: Pool, unit: str) -> tuple[float, float, float]:
    """The mean over seeds, and the ends of their intervals. Beyond all that was tried is infinite,
    but for the lower end."""
    seeds = []
    for run in pool.runs.values():
        last = run.rows(EFFECTIVE_CONTEXT).sort_values("step").iloc[-1]
        beyond = {"effective_context": inf, "ci_low": run.rows(CONTEXT)["distance"].max()}
        seeds.append(
            last[[*beyond, "ci_high"]].astype(float).fillna(beyond).fillna(inf) / _length(run, unit)
        )
    rows = pd.DataFrame(seeds)
    return rows["effective_context"].mean(), rows["ci_low"].min(), rows["ci_high"].max()


def _findings(comparison: Comparison) -> Iterator[Finding]:
    pools, unit = _pools(comparison)
    reaches = {pool.name: _reach(pool, unit) for pool in pools}
    if len(reaches) > 1:
        most = max(reaches, key=lambda name: reaches[name][1])
        unclear = [
            name for name in reaches if name != most and reaches[name][2] >= reaches[most][1]
        ]
        sentence = f"{most} uses the most context."
        if unclear:
            named = listed([most, *unclear])
            sentence = f"The intervals of {named} overlap, so none clearly uses the most context."
        bound, clear = reaches[most][1], not unclear
        yield Finding(sentence, "most_context", bound, clear=clear, lead=Lead.NEEDED, terms=_TERMS)
    for name, (mean, low, high) in reaches.items():
        least = counted(round(mean if mean < inf else low), unit[:-1])
        end = f"to {count(high)}" if high < inf else "or more"
        reach = f"{least} ({count(low)} {end})" if mean < inf else f"at least {least}"
        sentence = f"For {name}, the effective context is {reach}."
        numbers = (value if value < inf else float("nan") for value in (mean, low, high))
        yield Finding(sentence, "effective_context", *numbers)


def _cost(unit: str, run: Tables) -> pd.Series:
    rows = run.last_rows(CONTEXT, "loss_increase", manipulation="cut", group="all")
    length = _length(run, unit)
    return pd.Series(
        rows["loss_increase"].to_numpy() * length, rows["distance"].to_numpy() / length
    )


def _rows(comparison: Comparison) -> pd.DataFrame | None:
    pools, unit = _pools(comparison)
    axes = (
        f"Rise in loss (nats a {unit[:-1]})",
        partial(_cost, unit),
        None,
        f"Intact context ({unit})",
    )
    return overlay_rows(pools, [Panel("", *axes)])


@plot(
    _rows,
    "The cost of cutting the context",
    "The further right a curve stays above zero, the more context the model uses.",
    marks=MARKS,
)
def compared_context(rows: pd.DataFrame, _: Comparison) -> Figure:
    (ax,) = (figure := overlaid(rows)).axes
    look.log_scale(ax, "x")
    look.zero_line(ax)
    return figure


SECTIONS = [
    Compared("Context use", [compared_context], _findings, question="Which uses more context?")
]
