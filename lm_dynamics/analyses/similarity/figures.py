"""How much each layer resembles the taggers, over training and against the controls."""

from collections.abc import Callable

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lm_dynamics.analyses.readouts.tables import tagger_name
from lm_dynamics.analyses.similarity.tables import CONTROLS, DIRECTIONS, FIXED_RANK, SIMILARITIES
from lm_dynamics.core.metrics import EMBEDDING
from lm_dynamics.core.results import Tables
from lm_dynamics.core.sections import Plot, plot
from lm_dynamics.report import look
from lm_dynamics.report.drawing import control_keys, draw_curves, facets, step_axis
from lm_dynamics.report.layers import layer_axis, which_layers
from lm_dynamics.report.probe_curves import by_depth, by_step, draw_layers
from lm_dynamics.report.wording import capitalised, layer_name


def _with_controls(*metrics: str) -> Callable[[Tables], pd.DataFrame]:
    return lambda results: by_step(results, *metrics).query(f"layer != {EMBEDDING}")


def _svcca(results: Tables) -> pd.DataFrame:
    return by_step(results, "svcca").query("control == ''")


def _scaled(results: Tables) -> pd.DataFrame:
    rows = _svcca(results).query(f"layer != {EMBEDDING}").sort_values("layer", kind="stable")
    return rows.assign(
        scaled=rows["value"] / rows.groupby(["layer", "group"])["value"].transform("max")
    )


def _directions(results: Tables) -> pd.DataFrame:
    return by_step(results, DIRECTIONS)


def _by_depth(results: Tables) -> pd.DataFrame:
    return by_depth(results, *SIMILARITIES)


def _name_controls(ax: Axes, rows: pd.DataFrame) -> None:
    control_keys(ax, [name for name in CONTROLS if name in set(rows["control"])])


def _by_tagger(rows: pd.DataFrame, labels: Tables) -> Figure:
    figure, panels = facets(rows, ["metric", "group"], columns=min(4, rows["group"].nunique()))
    for ax, (metric, tagger), part in panels:
        draw_layers(ax, part, labels, capitalised(SIMILARITIES[metric]))
        _name_controls(ax, part)
        ax.set_title(capitalised(f"{tagger_name(tagger)} tagger"))
    return look.with_legend(figure)


def _draw_taggers(ax: Axes, rows: pd.DataFrame, taggers: pd.Series, x: str, y: str) -> None:
    shades = {tagger: look.colour(n + 2) for n, tagger in enumerate(taggers.unique())}
    draw_curves(ax, rows, "group", shades.__getitem__, lambda t: f"{tagger_name(t)} tagger", x, y)


@plot(
    _by_depth,
    "Similarity by depth",
    "The embedding and every layer, at the last probe. Misaligned passages give chance, and an "
    "untrained tagger shows what word identity alone gives. A few large units can decide SVCCA and "
    "CKA, so trust a pattern more if all the measures show it.",
)
def similarity_by_depth(rows: pd.DataFrame, labels: Tables) -> Figure:
    figure, panels = facets(rows, "metric", size=(2.6, 1.6))
    for ax, metric, part in panels:
        _draw_taggers(ax, part, rows["group"], "layer", "value")
        ax.set_ylabel(capitalised(SIMILARITIES[metric]))
        look.from_zero(ax)
        layer_axis(ax)
    _name_controls(figure.axes[-1], rows)
    return look.with_legend(figure)


@plot(
    _scaled,
    "SVCCA divided by its maximum",
    "As Saphra and Lopez plot it: the curve that reaches 1 first is the one that peaks first. "
    "Steps are linear here, to show the later part of training.",
    remark=which_layers,
)
def svcca_normalised(rows: pd.DataFrame, labels: Tables) -> Figure:
    figure, panels = facets(rows, "layer", size=(2.3, 1.6))
    for ax, layer, part in panels:
        _draw_taggers(ax, part, rows["group"], "step", "scaled")
        ax.set(title=capitalised(layer_name(layer)), ylabel="SVCCA / its maximum")
        step_axis(ax, labels, linear=True)
    return look.with_legend(figure)


@plot(
    _directions,
    "Directions that SVCCA keeps",
    "When activations collapse to a few directions, SVCCA rises against any tagger.",
    remark=which_layers,
)
def svcca_directions(rows: pd.DataFrame, labels: Tables) -> Figure:
    figure, (ax,) = look.panels(size=(3.0, 1.6))
    draw_layers(ax, rows, labels, "Principal directions kept")
    return look.with_legend(figure)


def _plot(
    name: str, table: Callable[[Tables], pd.DataFrame], title: str, reading: str
) -> Plot[Tables]:
    return Plot(name, title, reading, table, _by_tagger, remark=which_layers)


PLOTS = [
    similarity_by_depth,
    _plot(
        "fixed_rank_cca",
        _with_controls(FIXED_RANK),
        "Fixed-rank CCA against its controls",
        "Similarity over the same number of directions at every step. Misaligned passages give "
        "chance. An untrained tagger shows what word identity alone gives: a rise that it shares "
        "need not be about the labels.",
    ),
    _plot(
        "svcca",
        _svcca,
        "SVCCA",
        "The mean canonical correlation between a layer and each tagger's hidden state. It depends "
        "on how many directions are kept, so read it with its controls below.",
    ),
    svcca_normalised,
    _plot(
        "svcca_controls",
        _with_controls("svcca"),
        "SVCCA against its controls",
        "A jump that the untrained control shares comes from the layer's activations, not from the "
        "labels.",
    ),
    svcca_directions,
    _plot(
        "pwcca_and_cka",
        _with_controls("pwcca", "cka"),
        "PWCCA and CKA",
        "Two more measures of the same states. Both give most weight to the directions of most "
        "variance; trust a pattern more if all the measures show it.",
    ),
]
