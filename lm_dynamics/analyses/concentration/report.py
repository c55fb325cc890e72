"""How concentrated gradients and activations are, and how that goes with word frequency."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lm_dynamics.core.outputs import WORDS
from lm_dynamics.core.results import Tables
from lm_dynamics.core.sections import Section, plot
from lm_dynamics.report import look
from lm_dynamics.report.drawing import (
    across_layers,
    at_step,
    control_keys,
    draw_curve,
    has_steps,
    step_axis,
)
from lm_dynamics.report.gains import CORRELATION, correlation_signs, peak_step
from lm_dynamics.report.layers import drawn_layers, is_deep, layer_axis, which_layers
from lm_dynamics.report.wording import capitalised, count, known, layer_name, number, signed

CLASSES = {"all": "all words", "open": "open class", "closed": "closed class"}
_COLOURS = {"all": look.INK, "open": look.BLUE, "closed": look.RED}
_PARTS = {"char": "characters", "subword": "tokens"}  # a word's value is a mean over these
_SOURCES = {
    "gradient": "Gradient, word predicted",
    "input_gradient": "Gradient, word read",
    "activation": "Activations",
}


def _rho(results: Tables) -> str:
    return "partial ρ" if results.fact("level") in _PARTS else "ρ"


def _held_fixed(results: Tables) -> str:
    parts = _PARTS.get(results.fact("level"))
    return f"The partial ρ holds a word's number of {parts} fixed." if parts else ""


def _rho_label(results: Tables) -> str:
    return f"Spearman's {_rho(results)}"


def _interval(rho: pd.Series, types: pd.Series) -> tuple[pd.Series, pd.Series]:
    """95% bounds of Spearman's rho: Fisher's transform, with Bonett and Wright's variance."""
    half = 1.96 * np.sqrt((1 + rho**2 / 2) / (types.reindex(rho.index) - 3).clip(lower=1e-9))
    centre = np.arctanh(rho.clip(-0.999999, 0.999999))
    return np.tanh(centre - half), np.tanh(centre + half)


def _draw_classes(
    ax: Axes, results: Tables, metric: str, layer: int, groups: Iterable[str] = CLASSES
) -> None:
    for group in groups:
        curve = results.curve(metric, layer, group)
        draw_curve(ax, curve, _COLOURS[group], label=CLASSES[group])
        types = results.curve(f"{metric}_types", layer, group)
        if not curve.empty and not types.empty:
            look.band(ax, curve.index, *_interval(curve, types), _COLOURS[group])
        draw_curve(ax, results.curve(metric, layer, group, "decoder_row"), _COLOURS[group], "row")
    if not results.curve(metric, layer, "all", "decoder_row").empty:
        control_keys(ax, ["decoder_row"])


def _by_source(results: Tables, measure: str, label: str) -> Figure | None:
    """A panel for each kind of vector and each layer on which `measure` was taken."""
    found = [
        (s, layer)
        for s in _SOURCES
        for layer in drawn_layers(results, results.metric_layers(f"{s}_{measure}"))
    ]
    if not found:
        return None
    figure, axes = look.panels(len(found), size=(2.3, 1.6))
    for ax, (source, layer) in zip(axes, found, strict=True):
        _draw_classes(ax, results, f"{source}_{measure}", layer)
        where = f", {layer_name(layer)}" if source == "activation" else ""
        ax.set(title=_SOURCES[source] + where, ylabel=label)
        step_axis(ax, results)
    return figure


@plot(
    "Concentration of activations, by depth",
    "Every layer at the last step that was probed. On the right, above zero, frequent words have "
    "the more concentrated activations; bands are 95% intervals over word types.",
    remark=_held_fixed,
)
def concentration_by_depth(results: Tables) -> Figure | None:
    if not results.metric_layers("activation_concentration") or not is_deep(results):
        return None
    figure, (left, right) = look.panels(2, size=(2.6, 1.7))
    for group, name in CLASSES.items():
        mean, rho, types = (
            across_layers(results, f"activation_{metric}", group)
            for metric in ("concentration", "frequency_correlation", "frequency_correlation_types")
        )
        draw_curve(left, mean, _COLOURS[group], label=name)
        draw_curve(right, rho, _COLOURS[group])
        look.band(right, rho.index, *_interval(rho, types), _COLOURS[group])
    for ax, label in ((left, "Concentration (L2 / L1)"), (right, _rho_label(results))):
        ax.set_ylabel(label)
        layer_axis(ax)
    look.from_zero(left)
    look.zero_line(right)
    return look.with_legend(figure)


@plot(
    "Concentration against word frequency, over training",
    "Above zero, frequent words have the more concentrated vectors. Bands are 95% intervals over "
    "word types. Where a dashed control follows its curve, the decoder's rows alone show the same.",
    remark=lambda results: f"{_held_fixed(results)} {which_layers(results)}".strip(),
)
def frequency_correlation(results: Tables) -> Figure | None:
    figure = _by_source(results, "frequency_correlation", _rho_label(results))
    if figure is None:
        return None
    for ax in figure.axes:
        look.zero_line(ax)
    return look.with_legend(figure)


@plot(
    "The gradient's correlation in each word class",
    "The gradient for the word predicted, with the classes apart and the steps linear, to show "
    "what happens late in training and at each cut of the rate.",
)
def frequency_correlation_by_class(results: Tables) -> Figure | None:
    layer = results.top_layer(CORRELATION)
    groups = [group for group in CLASSES if len(results.curve(CORRELATION, layer, group)) > 1]
    if layer is None or not groups:
        return None
    figure, axes = look.panels(len(groups))
    for ax, group in zip(axes, groups, strict=True):
        ax.sharey(axes[0])
        _draw_classes(ax, results, CORRELATION, layer, [group])
        ax.set(title=capitalised(CLASSES[group]), ylabel=_rho_label(results))
        step_axis(ax, results, linear=True)
        look.zero_line(ax)
    return look.with_legend(figure)


@plot(
    "Mean concentration",
    "Concentration is 1 when one unit carries the whole vector, and 1/√d when all d share it "
    "equally. Each point is a mean over word types.",
    remark=which_layers,
)
def mean_concentration(results: Tables) -> Figure | None:
    figure = _by_source(results, "concentration", "Concentration (L2 / L1)")
    return figure and look.with_legend(figure)


@plot(
    "The correlation by part of speech",
    "Gradient concentration against frequency within each tag that has enough word types. "
    "A column is one probe, so time is not to scale.",
)
def frequency_correlation_by_tag(results: Tables) -> Figure | None:
    layer = results.top_layer(CORRELATION)
    tags = [group for group in results.metric_groups(CORRELATION) if group not in CLASSES]
    if not tags:
        return None
    table = pd.DataFrame({tag: results.curve(CORRELATION, layer, tag) for tag in tags}).sort_index()
    types = [results.curve(f"{CORRELATION}_types", layer, tag).max() for tag in tags]
    figure, (ax,) = look.panels(size=(4.4, max(1.2, 0.2 * len(tags))), bar=True)
    figure.subplots_adjust(left=0.2)
    image = ax.pcolormesh(table.T.to_numpy(), cmap="RdBu_r", vmin=-1, vmax=1)
    ax.set_xticks([])
    if has_steps(results):
        look.column_ticks(ax, table.index, most=10)
    labels = [f"{tag} ({count(n)})" for tag, n in zip(tags, types, strict=True)]
    ax.set_yticks(np.arange(len(tags)) + 0.5, labels)
    ax.invert_yaxis()
    ax.set(ylabel="Tag (word types)", facecolor="#BBBBBB")  # white is 0, not a missing value
    look.colour_bar(ax, image, _rho_label(results))
    return figure


@plot(
    "Word by word",
    "Each dot is a word type, at the first probe, the last, and the one in the first half of the "
    "run with the highest correlation. Each panel names its most concentrated word.",
)
def concentration_by_word(results: Tables) -> Figure | None:
    words = results.rows(WORDS, "gradient_concentration", "frequency")
    if (words := words[words["frequency"] > 0]).empty:
        return None
    first, last = words["step"].min(), words["step"].max()
    rho = results.top_curve(CORRELATION, "all")
    between = rho[rho.index.isin(words["step"]) & (rho.index > first) & (rho.index <= last / 2)]
    steps = sorted({first, last, *between.nlargest(1).index})
    figure, axes = look.panels(len(steps))
    for ax, step in zip(axes, steps, strict=True):
        _draw_words(ax, words[words["step"] == step])
        ax.set_title(
            (f"Step {count(step)}" if has_steps(results) else "All words")
            + (f", {_rho(results)} = {signed(rho[step])}" if step in rho else "")
        )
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


def findings(results: Tables) -> list[str]:
    layer = results.top_layer(CORRELATION)
    if layer is None or results.curve(CORRELATION, layer, "all").empty:
        return []
    sentences = [say(results, layer) for say in (_correlation, _classes, _mean)]
    return [sentence for sentence in sentences if sentence]


def _explained(signs: pd.DataFrame, step: int) -> str:
    return ", which may explain it" * bool(signs["correlated"][step] != signs["clear"][step])


def _correlation(results: Tables, layer: int) -> str:
    rho = results.curve(CORRELATION, layer, "all")
    types = results.curve(f"{CORRELATION}_types", layer, "all")
    signs, step, peak = correlation_signs(results), rho.index[-1], peak_step(rho)
    verdicts = {1: "rises with", 0: "shows no clear correlation with", -1: "falls with"}
    sentence = (
        f"{capitalised(at_step(results, step))}, gradient concentration "
        f"{verdicts[int(signs['correlated'][step])]} the predicted word's frequency "
        f"({_rho(results)} = {signed(rho[step])}, {count(types.get(step))} types"
        + f"; {signed(rho.iloc[0])} at step {count(rho.index[0])}" * (len(rho) > 1)
        + ")"
    )
    control = results.curve(CORRELATION, layer, "all", "decoder_row")
    if step in control:
        sentence += f"; the decoder's rows alone give {signed(control[step])}"
        sentence += _explained(signs, step)
    low, high = _interval(rho, types)
    if signs["correlated"][peak] > 0 and low[peak] > high[step]:
        sentence += f". It was highest at step {count(peak)}, at {signed(rho[peak])}"
        if peak in control:
            sentence += f" (decoder rows: {signed(control[peak])}{_explained(signs, peak)})"
    if step in (read := results.curve(f"input_{CORRELATION}", layer, "all")):
        verb = "ends at" if has_steps(results) else "is"
        sentence += f". For the word read it {verb} {signed(read[step])}"
    return sentence + "."


def _classes(results: Tables, layer: int) -> str:
    parts = []
    for group in ("closed", "open"):
        rho = results.curve(CORRELATION, layer, group)
        if len(rho) > 1:
            types = results.curve(f"{CORRELATION}_types", layer, group).max()
            rows = results.curve(CORRELATION, layer, group, "decoder_row").get(rho.index[-1])
            peak = peak_step(rho)
            course = "never clearly rises"
            if correlation_signs(results, group)["correlated"][peak] > 0:
                course = f"is highest at step {count(peak)} ({signed(rho.max())})"
            parts.append(
                f"among {count(types)} {group}-class types the correlation {course} and ends at "
                f"{signed(rho.iloc[-1])}"
                + ("" if rows is None else f" (decoder rows: {signed(rows)})")
            )
    return capitalised("; ".join(parts)) + "." if parts else ""


def _mean(results: Tables, layer: int) -> str:
    mean = results.curve("gradient_concentration", layer, "all")
    if len(mean) < 2:
        return ""
    first, last = (f"{number(mean.iloc[i], '.3f')} at step {count(mean.index[i])}" for i in (0, -1))
    sentence = f"Mean gradient concentration went from {first} to {last}"
    rows = results.curve("gradient_concentration", layer, "all", "decoder_row").reindex(mean.index)
    if known(*(ends := rows.iloc[[0, -1]])):
        sentence += f" (decoder rows: {' to '.join(number(end, '.3f') for end in ends)})"
    return sentence + "."


SECTION = Section(
    "Concentration",
    [
        concentration_by_depth,
        frequency_correlation,
        frequency_correlation_by_class,
        mean_concentration,
        frequency_correlation_by_tag,
        concentration_by_word,
    ],
    findings,
    absent="Concentration was not measured.",
    kinds=("training", "analysis"),
)
SECTIONS = [SECTION]
