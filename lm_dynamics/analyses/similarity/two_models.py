"""A model's layers against another model's, and against their own final selves."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage

from lm_dynamics.analyses.similarity import tables
from lm_dynamics.analyses.similarity.tables import FIXED_RANK, SIMILARITIES, SIMILARITY
from lm_dynamics.core.metrics import EMBEDDING
from lm_dynamics.core.results import Tables
from lm_dynamics.core.schema import Table
from lm_dynamics.core.sections import Finding, Lead, Plot, Section, plot
from lm_dynamics.report import look
from lm_dynamics.report.drawing import control_keys, facets
from lm_dynamics.report.gains import LEAST_GAIN, rise
from lm_dynamics.report.layers import drawn_layers, which_layers
from lm_dynamics.report.probe_curves import draw_layers
from lm_dynamics.report.wording import capitalised, count, layer_name, listed, number

_MOST_NUMBERED = 8  # rows or columns of a matrix whose cells show their numbers


def _rows(results: Tables, table: Table) -> pd.DataFrame:
    rows = results.rows(table, "value").sort_values("step", kind="stable")
    places = {metric: n for n, metric in enumerate(SIMILARITIES)}
    return rows.sort_values("metric", key=lambda names: names.map(places), kind="stable")


def _at_last(results: Tables) -> pd.DataFrame:
    rows = _rows(results, SIMILARITY)
    return rows[rows["step"].isna() | (rows["step"] == rows["step"].max())]


def _matrices(rows: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """This model's layers (rows) against the other's (columns), and the same by chance."""
    real, chance = (
        rows[rows["control"] == name].pivot(index="layer", columns="other_layer", values="value")
        for name in ("", "misaligned")
    )
    return real, chance.reindex_like(real)


@plot(
    _at_last,
    "Layer against layer",
    "Both models read the same words. In brackets is chance: the same measure with the passages "
    "paired wrongly.",
)
def model_similarity(rows: pd.DataFrame, labels: Tables) -> Figure:
    height, width = rows["layer"].nunique(), rows["other_layer"].nunique()
    is_large = max(height, width) > _MOST_NUMBERED
    # A small matrix needs room for the numbers in each cell.
    size = (2.5, 2.2) if is_large else (max(2.1, 0.42 * width), max(1.7, 0.3 * height))
    figure, panels = facets(rows, "metric", columns=2, size=size, bar=True)
    for ax, metric, part in panels:
        matrix, chance = _matrices(part)
        image = _draw_matrix(ax, matrix, chance)
        remark = f" (chance: at most {number(chance.max(axis=None))})" * is_large
        ax.set_title(capitalised(SIMILARITIES[metric]) + remark)
    look.colour_bar(figure.axes[:2][-1], image, "Similarity")
    return figure


def _draw_matrix(ax: Axes, matrix: pd.DataFrame, chance: pd.DataFrame) -> AxesImage:
    values, control = matrix.to_numpy(float), chance.to_numpy(float)
    image = ax.imshow(values, cmap="Blues", vmin=0, vmax=1, aspect="auto", origin="lower")
    for (y, x), value in np.ndenumerate(values) if max(values.shape) <= _MOST_NUMBERED else ():
        text = f"{number(value)}\n({number(control[y, x])})"
        shade = "white" if value > 0.6 else look.INK
        ax.text(x, y, text, ha="center", va="center", fontsize="small", color=shade)
    for axis, layers in ((ax.xaxis, matrix.columns), (ax.yaxis, matrix.index)):
        names = ["emb." if layer == EMBEDDING else str(layer) for layer in layers]
        every = -(-len(layers) // _MOST_NUMBERED)
        axis.set_ticks(range(0, len(layers), every), names[::every])
    ax.set(xlabel="Layer of the other model", ylabel="Layer of this model")
    return image


def _by_step(results: Tables, table: Table) -> pd.DataFrame:
    """Each drawn layer against the other model's top layer, or against its final self."""
    rows = _rows(results, table)
    other = rows["other_layer"].max() if table is SIMILARITY else rows["layer"]
    drawn = list(drawn_layers(results, rows["layer"].unique()))
    rows = rows[(rows["other_layer"] == other) & rows["layer"].isin(drawn)]
    return rows if rows["step"].nunique() > 1 else rows[:0]


def _over_steps(rows: pd.DataFrame, labels: Tables) -> Figure:
    figure, panels = facets(rows, "metric", columns=2, size=(2.5, 1.5))
    for ax, metric, part in panels:
        draw_layers(ax, part, labels, capitalised(SIMILARITIES[metric]))
        control_keys(ax, ["misaligned"])
    return look.with_legend(figure)


model_similarity_over_training = Plot(
    "model_similarity_over_training",
    "Against the other model, over training",
    "Each layer against the other model's top layer.",
    partial(_by_step, table=SIMILARITY),
    _over_steps,
    remark=which_layers,
)
self_similarity = Plot(
    "self_similarity",
    "Each layer against its final self",
    "Every curve ends at 1 by construction; the earlier it rises, the sooner that layer settled.",
    partial(_by_step, table=tables.SELF_SIMILARITY),
    _over_steps,
    remark=which_layers,
)


def _closest(results: Tables) -> Iterator[Finding]:
    rows, about = _at_last(results), results.about
    matrix, by_chance = _matrices(rows[rows["metric"] == FIXED_RANK])
    if matrix.empty:
        return
    closest = int(matrix.columns[int(matrix.iloc[-1].argmax())])
    value, chance = matrix[closest].iloc[-1], by_chance[closest].iloc[-1]
    is_alike = value - chance > LEAST_GAIN
    likeness = "most like" if is_alike else "not clearly like any layer, not even"
    sentence = (
        f"This model's top layer is {likeness} the other's {layer_name(closest)}: "
        f"fixed-rank CCA is {number(value)}, against {number(chance)} by chance."
    )
    names = [about.compare, about.compare_model.architecture if about.compare_model else None]
    if other := "; ".join(filter(None, names)):
        sentence += f" The other model is {other}."
    # It is never `clear`: untrained models are alike too, since they read the same words.
    yield Finding(sentence, "model_similarity", value, control=chance, lead=Lead.NEEDED)


def _settling(results: Tables) -> Iterator[Finding]:
    """Every layer is its final self at the last step, so only an earlier step is a finding."""
    rows = _by_step(results, tables.SELF_SIMILARITY)
    rows = rows[(rows["metric"] == FIXED_RANK) & (rows["control"] == "")]
    rows = rows.set_index("step")
    curves = {layer_name(n): rows["value"][rows["layer"] == n] for n in sorted(set(rows["layer"]))}
    steps = {name: rise(curve).step for name, curve in curves.items() if len(curve) > 1}
    unchanged = [name for name, step in steps.items() if step is None]
    unsettled = [name for name, step in steps.items() if step == curves[name].index[-1]]
    if settled := {name: step for name, step in steps.items() if step and name not in unsettled}:
        sentence = (
            "In fixed-rank CCA, the layers have come 90% of the way from the first checkpoint to "
            "their final selves by step {}."
        ).format(listed(f"{count(step)} ({name})" for name, step in settled.items()))
        yield Finding(sentence, "settled_layers", len(settled), step=max(settled.values()))
    late = "had not come 90% of the way to their final selves before the last"
    for measure, names, state in (
        ("unsettled_layers", unsettled, late),
        ("unchanged_layers", unchanged, "were already their final selves at the first"),
    ):
        if names:
            sentence = f"In fixed-rank CCA, these {state} checkpoint: {listed(names)}."
            yield Finding(sentence, measure, len(names))


SECTIONS = [
    Section(
        "How the layers settle", [self_similarity], _settling, question="When do the layers settle?"
    ),
    Section(
        "Similarity between models",
        [model_similarity, model_similarity_over_training],
        _closest,
        question="How alike are the two models?",
    ),
]
