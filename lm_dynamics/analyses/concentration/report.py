"""How concentrated gradients and activations are, and how that goes with word frequency."""

from collections.abc import Iterator
from math import nan

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lm_dynamics.analyses.concentration import tables
from lm_dynamics.analyses.concentration.claims import correlation_signs
from lm_dynamics.analyses.concentration.tables import CLASSES, CORRELATION, SOURCES
from lm_dynamics.core.outputs import WORDS
from lm_dynamics.core.results import Tables
from lm_dynamics.core.sections import Course, Finding, Lead, Plot, Section, plot
from lm_dynamics.pipeline.analysis import Logged
from lm_dynamics.report import look, pools
from lm_dynamics.report.dashboard import ANY_LAYER
from lm_dynamics.report.drawing import at_step, draw_curves, facets, has_steps, step_axis
from lm_dynamics.report.gains import Gain, last_value, peak_step, to_peak
from lm_dynamics.report.layers import layer_axis, which_layers
from lm_dynamics.report.overlays import overlay_plot, overlay_rows, top_panel
from lm_dynamics.report.pools import TRAINING, Compared, Comparison, Headlines
from lm_dynamics.report.probe_curves import by_depth, by_step, curve_rows, name_controls
from lm_dynamics.report.wording import capitalised, count, known, layer_name, number, signed

_COLOURS = {"all": look.INK, "open": look.BLUE, "closed": look.RED}
_PARTS = {"char": "characters", "subword": "tokens"}  # a word's value is a mean over these
_MEAN = "Concentration (L2 / L1)"
_CORRELATIONS = [f"{source}_frequency_correlation" for source in SOURCES]


def findings(results: Tables) -> Iterator[Finding | None]:
    if len(results.top_curve(CORRELATION, "all")):
        yield from (_correlation(results), _classes(results), _mean(results))


def _explained(signs: pd.DataFrame, step: int) -> str:
    return ", which may explain it" * bool(signs["correlated"][step] != signs["clear"][step])


def _correlation(results: Tables) -> Finding:
    rho = results.top_curve(CORRELATION, "all")
    types = results.top_curve(f"{CORRELATION}_types", "all")
    signs, step, peak = correlation_signs(results), rho.index[-1], peak_step(rho)
    verdicts = {1: "rises with", 0: "shows no clear correlation with", -1: "falls with"}
    sentence = (
        f"{capitalised(at_step(results, step))}, gradient concentration "
        f"{verdicts[int(signs['correlated'][step])]} the predicted word's frequency "
        f"({_rho_name(results)} = {signed(rho[step])}, {count(types.get(step))} types"
        + f"; {signed(rho.iloc[0])} at step {count(rho.index[0])}" * (len(rho) > 1)
        + ")"
    )
    control = results.top_curve(CORRELATION, "all", "decoder_row")
    if step in control:
        sentence += f"; the decoder's rows alone give {signed(control[step])}"
        sentence += _explained(signs, step)
    low, high = _interval(rho, types)
    if signs["correlated"][peak] > 0 and low[peak] > high[step]:
        sentence += f". It was highest at step {count(peak)}, at {signed(rho[peak])}"
        if peak in control:
            sentence += f" (decoder rows: {signed(control[peak])}{_explained(signs, peak)})"
    if step in (read := results.top_curve(f"input_{CORRELATION}", "all")):
        verb = "ends at" if has_steps(results) else "is"
        sentence += f". For the word read it {verb} {signed(read[step])}"
    is_run = results.kind == "training"
    return Finding(
        sentence + ".",
        "frequency_correlation",
        *(curve[step] for curve in (rho, low, high)),
        control=control.get(step, nan),
        sample=types.get(step, nan),
        clear=len(rho) > 1 and bool(signs["clear"][step]),
        step=step,
        lead=Lead.USUAL if is_run else Lead.SPARE,
        figure="frequency_correlation_by_class" * is_run,
    )


def _classes(results: Tables) -> Finding | None:
    parts, ends = [], {}
    for group in ("closed", "open"):
        rho = results.top_curve(CORRELATION, group)
        if len(rho) > 1:
            types = results.top_curve(f"{CORRELATION}_types", group).max()
            rows = results.top_curve(CORRELATION, group, "decoder_row").get(rho.index[-1])
            peak, ends[group] = peak_step(rho), rho.iloc[-1]
            course = "never clearly rises"
            if correlation_signs(results, group)["correlated"][peak] > 0:
                course = f"is highest at step {count(peak)} ({signed(rho.max())})"
            parts.append(
                f"among {count(types)} {group}-class types the correlation {course} and ends at "
                f"{signed(rho.iloc[-1])}"
                + ("" if rows is None else f" (decoder rows: {signed(rows)})")
            )
    sentence = capitalised("; ".join(parts)) + "."
    gap = ends.get("closed", nan) - ends.get("open", nan)
    return Finding(sentence, "closed_less_open_correlation", gap) if parts else None


def _mean(results: Tables) -> Finding | None:
    mean = results.top_curve("gradient_concentration", "all")
    if len(mean) < 2:
        return None
    first, last = (f"{number(mean.iloc[i], '.3f')} at step {count(mean.index[i])}" for i in (0, -1))
    sentence = f"Mean gradient concentration went from {first} to {last}"
    rows = results.top_curve("gradient_concentration", "all", "decoder_row").reindex(mean.index)
    if known(*(ends := rows.iloc[[0, -1]])):
        sentence += f" (decoder rows: {' to '.join(number(end, '.3f') for end in ends)})"
    return Finding(sentence + ".", "gradient_concentration", mean.iloc[-1], control=rows.iloc[-1])


def courses(results: Tables) -> Iterator[Course]:
    rho, rows = (results.top_curve(CORRELATION, "all", name) for name in ("", "decoder_row"))
    control = "decoder rows", last_value(rows)
    is_clear = len(to_peak(rho)) > 1 and correlation_signs(results)["clear"][peak_step(rho)] > 0
    yield Course("frequency correlation", rho, Gain(to_peak(rho), is_clear).step, signed, control)


def methods(results: Tables) -> Iterator[str]:
    if about := results.record(tables.ConcentrationSummary):
        vectors = "gradients and " * bool(results.metric_layers("gradient_concentration"))
        yield (
            f"We measured the concentration (L2 norm over L1 norm) of {vectors}activations for "
            f"{count(about.types)} word types ({count(about.occurrences)} occurrences in "
            f"{count(about.tokens)} held-out tokens), and its rank correlation with word frequency "
            f"(Saphra & Lopez, 2018). {_held_fixed(results)}".strip()
        )


def _rho_name(results: Tables) -> str:
    return "partial ρ" if results.about.level in _PARTS else "ρ"


def _held_fixed(results: Tables) -> str:
    parts = _PARTS.get(results.about.level or "")
    return f"The partial ρ holds a word's number of {parts} fixed." if parts else ""


def _rho_label(results: Tables) -> str:
    return f"Spearman's {_rho_name(results)}"


def _interval(rho: pd.Series, types: pd.Series) -> tuple[pd.Series, pd.Series]:
    """95% bounds of Spearman's rho: Fisher's transform, with Bonett and Wright's variance."""
    half = 1.96 * np.sqrt((1 + rho**2 / 2) / (types.reindex(rho.index) - 3).clip(lower=1e-9))
    centre = np.arctanh(rho.clip(-0.999999, 0.999999))
    return np.tanh(centre - half), np.tanh(centre + half)


def _with_intervals(results: Tables, rows: pd.DataFrame) -> pd.DataFrame:
    """Beside each real correlation, its number of word types and its interval."""
    keys = ["step", "metric", "layer", "group", "control"]
    metrics = (f"{metric}_types" for metric in _CORRELATIONS)
    counts = curve_rows(results, *metrics, groups=rows["group"].unique()).query("control == ''")
    counts = counts.assign(metric=counts["metric"].astype(str).str.removesuffix("_types"))
    rows = rows.join(counts.set_index(keys)["value"].rename("types"), keys)
    low, high = _interval(rows["value"], rows["types"])
    return rows.assign(ci_low=low, ci_high=high)


def _draw_classes(ax: Axes, rows: pd.DataFrame, x: str = "step") -> None:
    draw_curves(ax, rows, "group", _COLOURS.__getitem__, CLASSES.__getitem__, x)
    name_controls(ax, rows)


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


def _by_source(rows: pd.DataFrame, labels: Tables) -> Figure:
    """A panel for each kind of vector and each layer."""
    figure, panels = facets(rows, ["metric", "layer"], size=(2.3, 1.6))
    for ax, (metric, layer), part in panels:
        _draw_classes(ax, part)
        source = next(source for source in SOURCES if metric.startswith(source))
        where = f", {layer_name(layer)}" if source == "activation" else ""
        is_mean = metric in tables.FAMILIES["concentration"]
        ax.set(title=SOURCES[source] + where, ylabel=_MEAN if is_mean else _rho_label(labels))
        step_axis(ax, labels)
        if not is_mean:
            look.zero_line(ax)
    return look.with_legend(figure)


frequency_correlation: Plot[Tables] = Plot(
    "frequency_correlation",
    "Concentration against word frequency, over training",
    "Above zero, frequent words have the more concentrated vectors. Bands are 95% intervals over "
    "word types.",
    lambda results: _with_intervals(results, by_step(results, *_CORRELATIONS, groups=CLASSES)),
    _by_source,
    marks={
        "Where a dashed control follows its curve, the decoder's rows alone show the same.": (
            "control != ''"
        )
    },
    remark=lambda results: f"{_held_fixed(results)} {which_layers(results)}".strip(),
)
mean_concentration: Plot[Tables] = Plot(
    "mean_concentration",
    "Mean concentration",
    "Concentration is 1 when one unit carries the whole vector, and 1/√d when all d share it "
    "equally. Each point is a mean over word types.",
    lambda results: by_step(results, *tables.FAMILIES["concentration"], groups=CLASSES),
    _by_source,
    remark=which_layers,
)


def _class_courses(results: Tables) -> pd.DataFrame:
    rows = curve_rows(results, CORRELATION, groups=CLASSES)
    is_course = [len(results.top_curve(CORRELATION, group)) > 1 for group in rows["group"]]
    return _with_intervals(results, rows.loc[is_course])


@plot(
    _class_courses,
    "The gradient's correlation in each word class",
    "The gradient for the word predicted, with the classes apart and the steps linear, to show "
    "what happens late in training.",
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
    "Each dot is a word type, and the most concentrated one is named.",
    marks={
        "The panels run from the first probe to the last.": "step.nunique() > 1",
        "Between is the first half's probe with the highest correlation.": "step.nunique() > 2",
    },
)
def concentration_by_word(rows: pd.DataFrame, labels: Tables) -> Figure:
    figure, panels = facets(rows, "step")
    for ax, step, words in panels:
        _draw_words(ax, words)
        rho = words["correlation"].iloc[0]
        title = f"Step {count(step)}" if _has_steps(rows, labels) else "All words"
        ax.set_title(title + f", {_rho_name(labels)} = {signed(rho)}" * known(rho))
    return look.with_legend(figure)


def _draw_words(ax: Axes, words: pd.DataFrame) -> None:
    for group in ("", "open", "closed"):
        if len(chosen := words[words["word_class"].fillna("") == group]):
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
        fontsize="small",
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

SECTIONS = [
    Section(
        "Concentration",
        PLOTS,
        findings,
        question="Are frequent words' gradients more concentrated?",
        methods=methods,
        references=["Saphra and Lopez (2018). Language Models Learn POS First."],
        courses=courses,
        absent="Concentration was not measured.",
        kinds=("training", "analysis"),
    )
]


def _compared(comparison: Comparison) -> pd.DataFrame | None:
    labels = {CORRELATION: "Spearman's ρ", "gradient_concentration": "Mean concentration"}
    panels = [
        top_panel(title, label, metric, group, "decoder_row")
        for metric, label in labels.items()
        for group, title in CLASSES.items()
    ]
    return overlay_rows(comparison.probed(), panels)


_TITLE = "Gradient concentration against frequency"
_READING = "Where ρ is above zero, concentration rises with frequency."
_HEADLINES: Headlines = {
    "last frequency correlation": (pools.last_value(CORRELATION, "all"), signed),
    "the same, decoder rows": (pools.last_value(CORRELATION, "all", "decoder_row"), signed),
}
_COMPARED = overlay_plot("compared_concentration", _TITLE, _compared, _READING)
COMPARED = [Compared(TRAINING, [_COMPARED], headlines=_HEADLINES)]

_KEYS = {
    "Gradient against frequency, word predicted": "frequency/gradient_frequency_correlation",
    "Gradient against frequency, word read": "frequency/input_gradient_frequency_correlation",
    "Activations against frequency": "frequency/activation_frequency_correlation",
    "Gradient concentration": "concentration/gradient_concentration",
    "Activation concentration": "concentration/activation_concentration",
}
_CURVES = {title: f"{key}/(all|open|closed){ANY_LAYER}" for title, key in _KEYS.items()}
LOGGED = Logged(
    curves={"Concentration": _CURVES}, panels=["figures/frequency_correlation", "tables/words"]
)
