"""A model's layers against another model's, and against their own final selves."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage

from lm_dynamics.analyses.similarity.tables import SELF_SIMILARITY, SIMILARITY
from lm_dynamics.core.metrics import EMBEDDING
from lm_dynamics.core.results import Tables
from lm_dynamics.core.schema import Table
from lm_dynamics.core.sections import Section, plot
from lm_dynamics.report import look
from lm_dynamics.report.drawing import control_keys, draw_curve, step_axis
from lm_dynamics.report.gains import FIXED_RANK, LEAST_GAIN, rise
from lm_dynamics.report.layers import drawn_layers, which_layers
from lm_dynamics.report.wording import (
    SIMILARITIES,
    capitalised,
    count,
    layer_name,
    listed,
    number,
)

_MOST_NUMBERED = 8  # rows or columns of a matrix whose cells show their numbers


def _metrics(results: Tables, table: Table) -> list[str]:
    return [metric for metric in SIMILARITIES if metric in results.distinct(table, "metric")]


def _matrix(results: Tables, metric: str, control: str = "") -> pd.DataFrame:
    """The last checkpoint's layers (rows) against the other model's (columns)."""
    rows = results.rows(SIMILARITY, "value", metric=metric, control=control)
    if rows["step"].notna().any():
        rows = rows[rows["step"] == rows["step"].max()]
    return rows.pivot(index="layer", columns="other_layer", values="value")


def _course(results: Tables, table: Table, metric: str, layers: tuple[int, int]) -> pd.DataFrame:
    """One pair of layers: a row for each step, a column for each control."""
    where = {"metric": metric, "layer": layers[0], "other_layer": layers[1]}
    rows = results.rows(table, "step", "value", **where)
    return rows.pivot(index="step", columns="control", values="value")


@plot(
    "Layer against layer",
    "Both models read the same words. In brackets is chance: the same measure with the passages "
    "paired wrongly.",
)
def model_similarity(results: Tables) -> Figure | None:
    if not (metrics := _metrics(results, SIMILARITY)):
        return None
    rows, columns = _matrix(results, metrics[0]).shape
    size = (max(2.1, 0.42 * columns), max(1.7, 0.3 * rows))  # room for the numbers in each cell
    if max(rows, columns) > _MOST_NUMBERED:
        size = (2.5, 2.2)
    figure, axes = look.panels(len(metrics), columns=2, size=size, bar=True)
    for ax, metric in zip(axes, metrics, strict=True):
        image = _draw_matrix(ax, _matrix(results, metric), _matrix(results, metric, "misaligned"))
        most = number(_matrix(results, metric, "misaligned").max(axis=None))
        remark = f" (chance: at most {most})" * (max(rows, columns) > _MOST_NUMBERED)
        ax.set_title(capitalised(SIMILARITIES[metric]) + remark)
    look.colour_bar(axes[min(1, len(axes) - 1)], image, "Similarity")
    return figure


def _draw_matrix(ax: Axes, matrix: pd.DataFrame, chance: pd.DataFrame) -> AxesImage:
    values, control = matrix.to_numpy(float), chance.reindex_like(matrix).to_numpy(float)
    image = ax.imshow(values, cmap="Blues", vmin=0, vmax=1, aspect="auto", origin="lower")
    for (y, x), value in np.ndenumerate(values) if max(values.shape) <= _MOST_NUMBERED else ():
        text = f"{number(value)}\n({number(control[y, x])})"
        shade = "white" if value > 0.6 else look.INK
        ax.text(x, y, text, ha="center", va="center", fontsize=7, color=shade)
    for axis, layers in ((ax.xaxis, matrix.columns), (ax.yaxis, matrix.index)):
        names = ["emb." if layer == EMBEDDING else str(layer) for layer in layers]
        every = -(-len(layers) // _MOST_NUMBERED)
        axis.set_ticks(range(0, len(layers), every), names[::every])
    ax.set(xlabel="Layer of the other model", ylabel="Layer of this model")
    return image


def _over_steps(results: Tables, table: Table, pairs: list[tuple[int, int]]) -> Figure | None:
    metrics = _metrics(results, table)
    if not metrics or len(results.distinct(table, "step")) < 2:
        return None
    figure, axes = look.panels(len(metrics), columns=2, size=(2.5, 1.5))
    shades = drawn_layers(results, [layer for layer, _ in pairs])
    for ax, metric in zip(axes, metrics, strict=True):
        for pair in (pair for pair in pairs if pair[0] in shades):
            for control, curve in _course(results, table, metric, pair).items():
                label = "" if control else layer_name(pair[0])
                draw_curve(ax, curve.dropna(), shades[pair[0]], str(control), label=label)
        control_keys(ax, ["misaligned"])
        ax.set(ylabel=capitalised(SIMILARITIES[metric]))
        look.from_zero(ax)
        step_axis(ax, results)
    return look.with_legend(figure)


@plot(
    "Against the other model, over training",
    "Each layer against the other model's top layer.",
    remark=which_layers,
)
def model_similarity_over_training(results: Tables) -> Figure | None:
    top = max(results.distinct(SIMILARITY, "other_layer"), default=0)
    return _over_steps(
        results, SIMILARITY, [(n, top) for n in results.distinct(SIMILARITY, "layer")]
    )


@plot(
    "Each layer against its final self",
    "Every curve ends at 1 by construction; the earlier it rises, the sooner that layer settled.",
    remark=which_layers,
)
def self_similarity(results: Tables) -> Figure | None:
    return _over_steps(
        results, SELF_SIMILARITY, [(n, n) for n in results.distinct(SELF_SIMILARITY, "layer")]
    )


def _closest(results: Tables) -> list[str]:
    matrix = _matrix(results, FIXED_RANK)
    if matrix.empty:
        return []
    top = matrix.iloc[-1]
    chance = _matrix(results, FIXED_RANK, "misaligned").reindex_like(matrix).iloc[-1]
    closest = int(matrix.columns[int(top.argmax())])
    about = [results.fact("compare"), results.fact("compare_model", "architecture")]
    other = "; ".join(part for part in about if part)
    is_clear = top.max() - chance[closest] > LEAST_GAIN
    likeness = "most like" if is_clear else "not clearly like any layer, not even"
    return [
        f"This model's top layer is {likeness} the other's {layer_name(closest)}: "
        f"fixed-rank CCA is {number(top.max())}, against {number(chance[closest])} by chance."
        + f" The other model is {other}."
        * bool(other)
    ]


def _settling(results: Tables) -> list[str]:
    """Every layer is its final self at the last step, so only an earlier step is a finding."""
    settled, unchanged, unsettled = [], [], []
    for layer in drawn_layers(results, results.distinct(SELF_SIMILARITY, "layer")):
        course = _course(results, SELF_SIMILARITY, FIXED_RANK, (layer, layer))
        if "" not in course or len(curve := course[""].dropna()) < 2:
            continue
        if (step := rise(curve).step) is None:
            unchanged.append(layer_name(layer))
        elif step == curve.index[-1]:
            unsettled.append(layer_name(layer))
        else:
            settled.append(f"{count(step)} ({layer_name(layer)})")
    sentences = {
        "In fixed-rank CCA, the layers have come 90% of the way from the first checkpoint to "
        "their final selves by step {}.": settled,
        "In fixed-rank CCA, these had not come 90% of the way to their final selves before the "
        "last checkpoint: {}.": unsettled,
        "In fixed-rank CCA, these were already their final selves at the first "
        "checkpoint: {}.": unchanged,
    }
    return [sentence.format(listed(parts)) for sentence, parts in sentences.items() if parts]


SETTLING = Section("How the layers settle", [self_similarity], _settling)
SECTION = Section(
    "Similarity between models", [model_similarity, model_similarity_over_training], _closest
)
