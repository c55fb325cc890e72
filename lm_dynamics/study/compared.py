"""The sections of a comparison, with curves and numbers pooled over seeds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lm_dynamics.analyses.ablation.tables import ABLATION
from lm_dynamics.analyses.concentration.tables import CLASSES, CORRELATION
from lm_dynamics.analyses.over_training.report import layer_course
from lm_dynamics.analyses.timescales.maps import (
    correlation_row,
    layer_row,
    studied_units,
    window_of,
)
from lm_dynamics.analyses.timescales.tables import CURVES
from lm_dynamics.core.results import Tables
from lm_dynamics.core.sections import Listing, Section, plot
from lm_dynamics.report import look
from lm_dynamics.report.custom import curve_name, own_curves
from lm_dynamics.report.drawing import control_keys, draw_curve, drawn_times
from lm_dynamics.report.training import AXIS_LABELS
from lm_dynamics.report.wording import (
    MISSING,
    SIMILARITIES,
    capitalised,
    figures,
    known,
    listed,
    number,
    percent,
    signed,
    tagger_name,
)
from lm_dynamics.study.comparison import (
    KINDS,
    Comparison,
    Pool,
    differing,
    enough_to_tell_apart,
    runs_of,
)

CurveOf = Callable[[Tables], pd.Series]
STEPS = "Training step"


@dataclass(frozen=True)
class Panel:
    """One quantity, to be drawn for every pool."""

    title: str
    label: str
    curve: CurveOf
    control: tuple[str, CurveOf] | None = None
    x_label: str = STEPS
    linear_steps: bool = False


def pooled(curves: Sequence[pd.Series]) -> pd.DataFrame:
    """`mean`, `low` and `high` at the points that all the curves have.

    A mean over whichever seeds have a point would jump where one of them drops out.
    """
    if not (measured := [curve for curve in curves if not curve.empty]):
        return pd.DataFrame(columns=["mean", "low", "high"])
    seeds = pd.concat(measured, axis=1).dropna().sort_index()
    return pd.DataFrame(
        {"mean": seeds.mean(axis=1), "low": seeds.min(axis=1), "high": seeds.max(axis=1)}
    )


def overlaid(pools: Sequence[Pool], wanted: Sequence[Panel]) -> Figure | None:
    """The panels that some pool has data for, with a colour for each pool."""
    found = [(panel, [_over_seeds(pool, panel.curve) for pool in pools]) for panel in wanted]
    found = [(panel, curves) for panel, curves in found if any(len(curve) for curve in curves)]
    if not found:
        return None
    size = (1.9, 1.6) if len(found) > 2 else (3.0, 1.8)
    figure, axes = look.panels(len(found), size=size)
    for ax, (panel, curves) in zip(axes, found, strict=True):
        for i, (pool, curve) in enumerate(zip(pools, curves, strict=True)):
            draw_curve(ax, curve["mean"], look.colour(i), label=pool.label)
            if len(pool.runs) > 1 and len(curve):
                look.band(ax, curve.index, curve["low"], curve["high"], look.colour(i))
            if panel.control:
                control = _over_seeds(pool, panel.control[1])["mean"]
                draw_curve(ax, control, look.colour(i), panel.control[0])
        _label(ax, panel)
    return look.with_legend(figure)


def _over_seeds(pool: Pool, curve: CurveOf) -> pd.DataFrame:
    return pooled([curve(run) for run in pool.runs.values()])


def _label(ax: Axes, panel: Panel) -> None:
    ax.set(title=panel.title, xlabel=panel.x_label, ylabel=panel.label)
    if panel.x_label == STEPS:
        look.time_axis(ax, drawn_times(ax), panel.linear_steps)
    if "perplexity" in panel.label:
        look.log_scale(ax, "y")
    if panel.control:
        control_keys(ax, [panel.control[0]])


def spread(pool: Pool, value: Callable[[Tables], Any], form: Callable[[Any], str]) -> str:
    """The mean over a pool's seeds, with their range."""
    values = [found for run in pool.runs.values() if known(found := value(run))]
    if not values:
        return MISSING
    remarks = [f"{form(min(values))} to {form(max(values))}"] if len(set(values)) > 1 else []
    if len(values) < len(pool.runs):
        remarks.append(f"{len(values)} of {len(pool.runs)} runs")
    return form(sum(values) / len(values)) + (f" ({'; '.join(remarks)})" if remarks else "")


Headlines = dict[str, tuple[Callable[[Tables], Any], Callable[[Any], str]]]
BANDS = "A line is the mean over seeds, at the points that they all have; a band is their range."


def top_panel(title: str, label: str, metric: str, group: str, control: str) -> Panel:
    curve = partial(Tables.top_curve, metric=metric, group=group)
    return Panel(capitalised(title), label, curve, (control, partial(curve, control=control)))


def _probed(comparison: Comparison) -> list[Pool]:
    """The training pools if any run was probed. Otherwise all, since an analysis may probe."""
    trained = comparison.of("training")
    probed = any(run.metric_layers("activation_concentration") for run in runs_of(trained))
    return trained if probed else comparison.pools


@plot("Loss and perplexity", BANDS)
def compared_learning(comparison: Comparison) -> Figure | None:
    panels = [
        Panel("", label, partial(Tables.top_curve, metric=metric), linear_steps=True)
        for metric, label in AXIS_LABELS.items()
    ]
    return overlaid(comparison.of("training"), panels)


@plot("Gradient concentration against frequency", f"Above zero, it rises with frequency. {BANDS}")
def compared_concentration(comparison: Comparison) -> Figure | None:
    panels = [
        top_panel(title, label, metric, group, "decoder_row")
        for metric, label in (
            (CORRELATION, "Spearman's ρ"),
            ("gradient_concentration", "Mean concentration"),
        )
        for group, title in CLASSES.items()
    ]
    return overlaid(_probed(comparison), panels)


@plot("The top layer against each tagger", f"Read each curve against its own control. {BANDS}")
def compared_similarity(comparison: Comparison) -> Figure | None:
    pools = _probed(comparison)
    panels = [
        top_panel(f"{tagger_name(t)} tagger", capitalised(SIMILARITIES[m]), m, t, "untrained")
        for m in ("fixed_rank_cca", "svcca")
        for t in dict.fromkeys(tagger for run in runs_of(pools) for tagger in run.metric_groups(m))
    ]
    return overlaid(pools, panels)


@plot("Your probes", BANDS)
def compared_own_probes(comparison: Comparison) -> Figure | None:
    pools = _probed(comparison)
    keys = dict.fromkeys(k for run in runs_of(pools) for ks in own_curves(run).values() for k in ks)
    panels = [
        Panel(
            curve_name((m, n, g, c)),
            m,
            partial(Tables.curve, metric=m, layer=n, group=g, control=c),
        )
        for m, n, g, c in keys
    ]
    return overlaid(pools, panels)


def _share_at_least(run: Tables) -> pd.Series:
    """The percentage of counted units with at least each timescale; unfitted ones are slowest."""
    units = studied_units(run, "slow_rank")
    if units.empty or CURVES not in run:
        return pd.Series(dtype=float)
    timescales, bounds = units["timescale"].fillna(np.inf), np.arange(window_of(run)[-1] + 1)
    return pd.Series([100 * (timescales >= bound).mean() for bound in bounds], bounds)


def _layer_curve(run: Tables) -> pd.Series:
    r = run.array(CURVES, f"correlation_{run.studied_layer}")
    return pd.Series(dtype=float) if r is None else pd.DataFrame(r, columns=window_of(run)).mean()


@plot(
    "Timescales of the studied layer", f"The higher the left curve, the slower the units. {BANDS}"
)
def compared_timescales(comparison: Comparison) -> Figure | None:
    pools = comparison.of("analysis")
    time = " or ".join(sorted({run.token_name for run in runs_of(pools)}))
    panels = [
        Panel("", "Units at least this slow (%)", _share_at_least, x_label=f"Timescale ({time})"),
        Panel("", "Intact against random context (r)", _layer_curve, x_label=f"Position ({time})"),
    ]
    return overlaid(pools, panels)


def _course(run: Tables, column: str) -> pd.Series:
    return layer_course(run, column, run.studied_layer) * (100 if column == "share_long" else 1)


@plot("Timescales over training", BANDS)
def compared_over_training(comparison: Comparison) -> Figure | None:
    labels = {"share_long": "Long units (%)", "mean_area": "Mean area", "core_k": "Core's k"}
    panels = [Panel("", label, partial(_course, column=c)) for c, label in labels.items()]
    return overlaid(comparison.of("analysis"), panels)


def _last(run: Tables, metric: str, group: str, control: str = "") -> float | None:
    curve = run.top_curve(metric, group, control)
    return None if curve.empty else curve.iloc[-1]


def _size(run: Tables, role: str) -> int | None:
    units = run.fact("connectivity", role)
    return None if units is None else len(units)


def _ablated(run: Tables, column: str) -> float:
    return 100 * run.row(ABLATION, group="controller", tokens="all").get(column, np.nan)


_TRAINED: Headlines = {
    "validation perplexity": (lambda run: run.fact("valid_perplexity"), figures),
    "test perplexity": (lambda run: run.fact("test_perplexity"), figures),
    "steps": (lambda run: run.fact("steps"), figures),
    "tokens trained on": (lambda run: run.fact("tokens"), figures),
    "last frequency correlation": (lambda run: _last(run, CORRELATION, "all"), signed),
    "the same, decoder rows": (lambda run: _last(run, CORRELATION, "all", "decoder_row"), signed),
    **{
        f"last fixed-rank CCA, {tagger_name(tagger)}{control and ', untrained control'}": (
            partial(_last, metric="fixed_rank_cca", group=tagger, control=control),
            number,
        )
        for tagger in ("pos", "topic")
        for control in ("", "untrained")
    },
}
_ANALYSED: Headlines = {
    "the share of long units": (lambda run: layer_row(run).get("share_long"), percent),
    "the share of short units": (lambda run: layer_row(run).get("share_short"), percent),
    "median half-time": (lambda run: layer_row(run).get("median_half_time"), number),
    "r at the onset": (lambda run: layer_row(run).get("onset_r"), number),
    "z": (lambda run: run.fact("z"), figures),
    "strong projections": (lambda run: run.fact("connectivity", "strong_projections"), figures),
    "their r with timescale": (
        lambda run: correlation_row(run, "strong_projections", "timescale").get("r"),
        signed,
    ),
    "controllers": (partial(_size, role="controllers"), figures),
    "integrators": (partial(_size, role="integrators"), figures),
    "ΔP without controllers, points": (partial(_ablated, column="delta_p"), figures),
    "ΔP without random units, points": (partial(_ablated, column="random_delta_p"), figures),
}


def _headlines(comparison: Comparison, kind: str, headlines: Headlines) -> Listing:
    pools = comparison.of(kind)
    rows = [
        [name.removeprefix("the share of "), *cells]
        for name, (value, form) in headlines.items()
        if set(cells := [spread(pool, value, form) for pool in pools]) - {MISSING}
    ]
    columns = ["measure", *(pool.label for pool in pools)]
    return Listing("The mean over seeds, and their range", pd.DataFrame(rows, columns=columns))


def _findings(comparison: Comparison, kind: str, headlines: Headlines) -> list[str]:
    """The first headline number of each pool. So few seeds allow no ranking of pools."""
    name, (value, form) = next(iter(headlines.items()))
    return [
        f"For {pool.label}, {name} is {found}."
        for pool in comparison.of(kind)
        if (found := spread(pool, value, form)) != MISSING
    ]


def _conflicting(settings: list[dict[str, str]]) -> list[str]:
    """Those that have two values, and are not merely unknown for someone else's model."""
    return [key for key in differing(settings) if len({s[key] for s in settings if key in s}) > 1]


def _differences(comparison: Comparison, kind: str) -> Listing:
    pools = comparison.of(kind)
    rows = [["folders", *(", ".join(pool.runs) for pool in pools)]] if pools else []
    for key in _conflicting([pool.settings for pool in pools]):
        rows.append([key, *(pool.settings.get(key, MISSING) for pool in pools)])
    columns = ["setting", *(pool.label for pool in pools)]
    return Listing(f"{kind.capitalize()} settings", pd.DataFrame(rows, columns=columns))


def _unlabelled(comparison: Comparison) -> list[str]:
    """Sentences on the settings that differ but that no label names."""
    sentences = []
    for kind, noun in KINDS.items():
        settings = [pool.settings for pool in comparison.of(kind)]
        named = enough_to_tell_apart(settings)
        if others := [key for key in _conflicting(settings) if key not in named]:
            sentences.append(
                f"The {noun} are labelled by {listed(named)}, but also differ in {listed(others)}."
            )
    return sentences


def _section(title: str, kind: str, headlines: Headlines, plots: list[Any]) -> Section[Comparison]:
    table = partial(_headlines, kind=kind, headlines=headlines)
    return Section(title, plots, partial(_findings, kind=kind, headlines=headlines), [table])


RUNS: Section[Comparison] = Section(
    "What differs",
    findings=_unlabelled,
    listings=[partial(_differences, kind=k) for k in KINDS],
)
TRAINING = _section(
    "Training",
    "training",
    _TRAINED,
    [compared_learning, compared_concentration, compared_similarity, compared_own_probes],
)
ANALYSES = _section(
    "Analyses", "analysis", _ANALYSED, [compared_timescales, compared_over_training]
)
