"""The figures on concentration, and on how it goes with word frequency."""

from functools import partial

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lm_dynamics.analyses.concentration.tables import CLASSES, CORRELATION, SOURCES
from lm_dynamics.core.outputs import WORDS
from lm_dynamics.core.results import Tables
from lm_dynamics.core.sections import plot
from lm_dynamics.report import look
from lm_dynamics.report.drawing import control_keys, draw_curves, facets, metric_rows, step_axis
from lm_dynamics.report.layers import layer_axis, which_layers
from lm_dynamics.report.probe_curves import by_depth, by_step, curve_rows
from lm_dynamics.report.wording import capitalised, count, known, layer_name, signed

_COLOURS = {"all": look.INK, "open": look.BLUE, "closed": look.RED}
_PARTS = {"char": "characters", "subword": "tokens"}  # a word's value is a mean over these
_MEAN = "Concentration (L2 / L1)"


def rho_name(results: Tables) -> str:
    return "partial ρ" if results.about.level in _PARTS else "ρ"


def _held_fixed(results: Tables) -> str:
    parts = _PARTS.get(results.about.level or "")
    return f"The partial ρ holds a word's number of {parts} fixed." if parts else ""


def _rho_label(results: Tables) -> str:
    return f"Spearman's {rho_name(results)}"


def interval(rho: pd.Series, types: pd.Series) -> tuple[pd.Series, pd.Series]:
    """95% bounds of Spearman's rho: Fisher's transform, with Bonett and Wright's variance."""
    half = 1.96 * np.sqrt((1 + rho**2 / 2) / (types.reindex(rho.index) - 3).clip(lower=1e-9))
    centre = np.arctanh(rho.clip(-0.999999, 0.999999))
    return np.tanh(centre - half), np.tanh(centre + half)


def _with_intervals(results: Tables, rows: pd.DataFrame) -> pd.DataFrame:
    """Beside each real correlation, its number of word types and its interval."""
    keys = ["step", "metric", "layer", "group", "control"]
    counts = metric_rows(
        results, *(f"{s}_frequency_correlation_types" for s in SOURCES), control=""
    )
    counts = counts.assign(metric=counts["metric"].astype(str).str.removesuffix("_types"))
    rows = rows.join(counts.set_index(keys)["value"].rename("types"), keys)
    low, high = interval(rows["value"], rows["types"])
    return rows.assign(ci_low=low, ci_high=high)


def _of_sources(results: Tables, measure: str) -> pd.DataFrame:
    rows = by_step(results, *(f"{source}_{measure}" for source in SOURCES), groups=CLASSES)
    return rows if measure == "concentration" else _with_intervals(results, rows)


def _draw_classes(ax: Axes, rows: pd.DataFrame, x: str = "step") -> None:
    draw_curves(ax, rows, "group", _COLOURS.__getitem__, CLASSES.__getitem__, x)
    control_keys(ax, list(filter(None, rows["control"].unique())))


def _by_source(rows: pd.DataFrame, labels: Tables, measure: str, ylabel: str) -> Figure:
    """A panel for each kind of vector and each layer."""
    figure, panels = facets(rows, ["metric", "layer"], size=(2.3, 1.6))
    for ax, (metric, layer), part in panels:
        _draw_classes(ax, part)
        source = metric.removesuffix(f"_{measure}")
        where = f", {layer_name(layer)}" if source == "activation" else ""
        ax.set(title=SOURCES[source] + where, ylabel=ylabel)
        step_axis(ax, labels)
    return figure


def _activations_by_depth(results: Tables) -> pd.DataFrame:
    metrics = "activation_concentration", "activation_frequency_correlation"
    return _with_intervals(results, by_depth(results, *metrics, groups=CLASSES))


@plot(
    _activations_by_depth,
    "Concentration of activations, by depth",
    "Every layer at the last step that was probed. On the right, above zero, frequent words have "
    "the more concentrated activations; bands are 95% intervals over word types.",
    remark=_held_fixed,
)
def concentration_by_depth(rows: pd.DataFrame, labels: Tables) -> Figure:
    figure, (left, right) = look.panels(2, size=(2.6, 1.7))
    is_mean = rows["metric"] == "activation_concentration"
    for ax, chosen, label in ((left, is_mean, _MEAN), (right, ~is_mean, _rho_label(labels))):
        _draw_classes(ax, rows[chosen], "layer")
        ax.set_ylabel(label)
        layer_axis(ax)
    look.from_zero(left)
    look.zero_line(right)
    return look.with_legend(figure)


@plot(
    partial(_of_sources, measure="frequency_correlation"),
    "Concentration against word frequency, over training",
    "Above zero, frequent words have the more concentrated vectors. Bands are 95% intervals over "
    "word types. Where a dashed control follows its curve, the decoder's rows alone show the same.",
    remark=lambda results: f"{_held_fixed(results)} {which_layers(results)}".strip(),
)
def frequency_correlation(rows: pd.DataFrame, labels: Tables) -> Figure:
    figure = _by_source(rows, labels, "frequency_correlation", _rho_label(labels))
    for ax in figure.axes:
        look.zero_line(ax)
    return look.with_legend(figure)


def _class_courses(results: Tables) -> pd.DataFrame:
    rows = curve_rows(results, CORRELATION, groups=CLASSES)
    is_course = [len(results.top_curve(CORRELATION, group)) > 1 for group in rows["group"]]
    return _with_intervals(results, rows.loc[is_course])


@plot(
    _class_courses,
    "The gradient's correlation in each word class",
    "The gradient for the word predicted, with the classes apart and the steps linear, to show "
    "what happens late in training and at each cut of the rate.",
)
def frequency_correlation_by_class(rows: pd.DataFrame, labels: Tables) -> Figure:
    figure, panels = facets(rows, "group")
    for ax, group, part in panels:
        ax.sharey(figure.axes[0])
        _draw_classes(ax, part)
        ax.set(title=capitalised(CLASSES[group]), ylabel=_rho_label(labels))
        step_axis(ax, labels, linear=True)
        look.zero_line(ax)
    return look.with_legend(figure)


@plot(
    partial(_of_sources, measure="concentration"),
    "Mean concentration",
    "Concentration is 1 when one unit carries the whole vector, and 1/√d when all d share it "
    "equally. Each point is a mean over word types.",
    remark=which_layers,
)
def mean_concentration(rows: pd.DataFrame, labels: Tables) -> Figure:
    return look.with_legend(_by_source(rows, labels, "concentration", _MEAN))


def _tags(results: Tables) -> pd.DataFrame:
    rows = curve_rows(results, CORRELATION).query("control == ''")
    rows = _with_intervals(results, rows[~rows["group"].isin(list(CLASSES))])
    return rows[["step", "group", "value", "types"]]


def _has_steps(rows: pd.DataFrame, labels: Tables) -> bool:
    return labels.kind != "analysis" or bool(rows["step"].any())


@plot(
    _tags,
    "The correlation by part of speech",
    "Gradient concentration against frequency within each tag that has enough word types. "
    "A column is one probe, so time is not to scale.",
)
def frequency_correlation_by_tag(rows: pd.DataFrame, labels: Tables) -> Figure:
    table = rows.pivot(index="group", columns="step", values="value")
    figure, (ax,) = look.panels(size=(4.4, max(1.2, 0.2 * len(table))), bar=True)
    figure.subplots_adjust(left=0.2)
    image = ax.pcolormesh(table.to_numpy(), cmap="RdBu_r", vmin=-1, vmax=1)
    ax.set_xticks([])
    if _has_steps(rows, labels):
        look.column_ticks(ax, table.columns, most=10)
    names = [f"{tag} ({count(n)})" for tag, n in rows.groupby("group")["types"].max().items()]
    ax.set_yticks(np.arange(len(table)) + 0.5, names)
    ax.invert_yaxis()
    ax.set(ylabel="Tag (word types)", facecolor="#BBBBBB")  # white is 0, not a missing value
    look.colour_bar(ax, image, _rho_label(labels))
    return figure


def _words(results: Tables) -> pd.DataFrame | None:
    words = results.rows(WORDS, "gradient_concentration", "frequency")
    if (words := words[words["frequency"] > 0]).empty:
        return None
    first, last = words["step"].min(), words["step"].max()
    rho = results.top_curve(CORRELATION, "all")
    between = rho[rho.index.isin(words["step"]) & (rho.index > first) & (rho.index <= last / 2)]
    words = words[words["step"].isin([first, last, *between.nlargest(1).index])]
    words = words[["step", "word", "word_class", "frequency", "gradient_concentration"]]
    return words.assign(correlation=words["step"].map(rho)).sort_values("step", kind="stable")


@plot(
    _words,
    "Word by word",
    "Each dot is a word type, at the first probe, the last, and the one in the first half of the "
    "run with the highest correlation. Each panel names its most concentrated word.",
)
def concentration_by_word(rows: pd.DataFrame, labels: Tables) -> Figure:
    figure, panels = facets(rows, "step")
    for ax, step, words in panels:
        _draw_words(ax, words)
        rho = words["correlation"].iloc[0]
        title = f"Step {count(step)}" if _has_steps(rows, labels) else "All words"
        ax.set_title(title + f", {rho_name(labels)} = {signed(rho)}" * known(rho))
    return look.with_legend(figure)


def _draw_words(ax: Axes, words: pd.DataFrame) -> None:
    for group in ("", "open", "closed"):
        chosen = words[words["word_class"].fillna("") == group]
        if not chosen.empty:
            x, y = chosen["frequency"], chosen["gradient_concentration"]
            shade, label = _COLOURS.get(group, look.GREY), CLASSES.get(group, "no class")
            ax.plot(x, y, "o", color=shade, ms=2, mew=0, alpha=0.6, label=label)
    top = words.nlargest(1, "gradient_concentration").iloc[0]
    leftwards = top["frequency"] ** 2 > words["frequency"].min() * words["frequency"].max()
    ax.annotate(
        top["word"][:16],
        (top["frequency"], top["gradient_concentration"]),
        xytext=(-3 if leftwards else 3, 0),
        textcoords="offset points",
        ha="right" if leftwards else "left",
        va="center",
        fontsize=7,
    )
    ax.set(xlabel="Frequency in the training text", ylabel="Gradient concentration")
    look.log_scale(ax, "x")


PLOTS = [
    concentration_by_depth,
    frequency_correlation,
    frequency_correlation_by_class,
    mean_concentration,
    frequency_correlation_by_tag,
    concentration_by_word,
]
