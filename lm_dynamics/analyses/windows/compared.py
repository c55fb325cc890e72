"""Windows in a comparison. They need no shared trials, so any models can stand side by side."""

from collections.abc import Iterator
from functools import partial

import pandas as pd
from matplotlib.figure import Figure

from lm_dynamics.analyses.windows.figures import CHANGE, EXPONENT, log_log
from lm_dynamics.analyses.windows.tables import UNTRAINED, WINDOW_CURVES, WindowSummary
from lm_dynamics.analyses.windows.verdicts import last_rows, studied_row
from lm_dynamics.core.results import Tables
from lm_dynamics.core.sections import Finding, plot
from lm_dynamics.measures.windows import FAINTEST
from lm_dynamics.report import look
from lm_dynamics.report.overlays import MARKS, Panel, overlaid, overlay_rows
from lm_dynamics.report.pools import Compared, Comparison, Reading, runs_of
from lm_dynamics.report.wording import capitalised, number


def _window(run: Tables, control: str = "") -> pd.Series:
    rows = run.last_rows(WINDOW_CURVES, site=run.about.state, control=control)
    curve = rows[rows["layer"] == studied_row(run).get("layer")].set_index("distance")["window"]
    return curve[(curve.index > 0) & (curve > FAINTEST)]


def _by_depth(run: Tables, column: str = "exponent") -> pd.Series:
    rows = last_rows(run)
    return rows.set_index((rows["layer"] + 1) / len(run.about.widths))[column]


def _rows(comparison: Comparison) -> pd.DataFrame | None:
    pools = comparison.of("analysis")
    tokens = " or ".join(sorted({run.token_name for run in runs_of(pools)}))
    controls = partial(_window, control=UNTRAINED), partial(_by_depth, column="untrained_exponent")
    distance = capitalised(f"{tokens} after the swap")
    panels = [
        Panel("Studied layer", CHANGE, _window, (UNTRAINED, controls[0]), distance),
        Panel("All layers", EXPONENT, _by_depth, (UNTRAINED, controls[1]), "Relative depth"),
    ]
    return overlay_rows(pools, panels)


@plot(
    _rows,
    "Word-swap windows",
    "The mean window of the studied layer, on logarithmic axes, and how steeply each layer's "
    "falls. Layer L of n is at depth (L + 1) / n.",
    marks=MARKS,
)
def compared_windows(rows: pd.DataFrame, _: Comparison) -> Figure:
    figure = overlaid(rows)
    for ax, (measure, part) in zip(figure.axes, rows.groupby("measure", sort=False), strict=True):
        if measure == CHANGE:
            log_log(ax, part, "x", "mean")
        else:
            ax.set_xlim(0, 1.04)
            look.zero_line(ax)
    return figure


def _studied(column: str) -> Reading:
    return lambda run: studied_row(run).get(column)


def _exponents(comparison: Comparison) -> Iterator[Finding]:
    real, null = _studied("exponent"), _studied("untrained_exponent")
    for pool in (pool for pool in comparison.of("analysis") if pool.values(real)):
        sentence = (
            f"For {pool.label}, the studied layer's window falls with an exponent of "
            f"{pool.spread(real, number)}, against {pool.spread(null, number)} untrained."
        )
        sample = len(pool.values(real))
        yield Finding(
            sentence, "window_exponent", pool.mean(real), control=pool.mean(null), sample=sample
        )


def _lengths(run: Tables) -> str | None:
    about = run.record(WindowSummary)
    return f"{about.before} and {about.after} {run.token_name}" if about else None


SECTIONS = [
    Compared(
        "Word-swap windows",
        [compared_windows],
        _exponents,
        question="How do their windows differ?",
        must_agree={"read passages of different lengths or levels: their windows": _lengths},
    )
]
