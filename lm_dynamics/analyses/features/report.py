"""What each unit tracks."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from lm_dynamics.analyses.features import tables
from lm_dynamics.analyses.features.tables import FEATURES_OVER_TRAINING, UNIT_FEATURES
from lm_dynamics.analyses.timescales.maps import slowest_of_all, studied_units
from lm_dynamics.core.results import Tables
from lm_dynamics.core.sections import WHAT_UNITS_DO, Finding, Lead, Listing, Section, plot
from lm_dynamics.measures.statistics import holds_since
from lm_dynamics.report import look
from lm_dynamics.report.drawing import draw_curve, facets, step_axis
from lm_dynamics.report.gains import doubt_if_unlearned
from lm_dynamics.report.wording import count, counted, listed, number, signed

CLOSE = 0.3
"""A selective unit is said to track a feature from this `strength` on."""
_LEADING, _LISTED, _DRAWN, _MOST_FEATURES = 2, 10, 4, 40
_PAIR = ["layer", "unit", "feature"]
_NAMES = {
    "inside_quotes": "being inside quotes",
    "inside_brackets": "being inside brackets",
    "sentence_position": "position in the sentence",
    "document_position": "position in the document",
    "word_length": "word length",
    "log_frequency": "word frequency",
    "depth": "syntactic depth",
    "subject_number": "the subject's number",
}
_OF_THE_WORD = ("word_length", "log_frequency")


def ranked(rows: pd.DataFrame) -> pd.DataFrame:
    """The selective rows first, and the closest first among them."""
    return rows.sort_values(["selective", "strength"], ascending=False, kind="stable")


def _slowest(results: Tables, n: int) -> pd.DataFrame:
    """The strongest feature of each of the model's slowest units, the slowest first."""
    best = ranked(results.rows(UNIT_FEATURES)).drop_duplicates(["layer", "unit"])
    return slowest_of_all(results, n)[["layer", "unit", "half_time"]].merge(best)


def _leaders(results: Tables) -> pd.DataFrame:
    """Each feature's strongest selective unit, in any layer."""
    return ranked(results.rows(UNIT_FEATURES, selective=True)).drop_duplicates("feature")


def _appears_at(results: Tables, row: dict[Any, Any]) -> int | None:
    """The step from which the unit stays selective, with half of its final correlation or more."""
    course = results.rows(FEATURES_OVER_TRAINING, **{key: row[key] for key in _PAIR})
    holds = course["selective"].astype(bool) & (course["correlation"] / row["correlation"] >= 0.5)
    return holds_since(course["step"], holds)


def _scores(row: dict[Any, Any]) -> str:
    measure = "AUC" if row["measure"] == "auc" else "rank correlation"
    scores = f"{measure} {number(row['score'])}, control {number(row['control'])}"
    is_within_noise = row["score"] > row["control"] and not row["selective"]
    return scores + ", which is within its interval" * is_within_noise


def _scored(row: dict[Any, Any]) -> str:
    name = _NAMES.get(feature := row["feature"], f"the label {feature}")
    if feature.startswith("pos="):
        name = f"the part of speech {feature.removeprefix('pos=')}"
    return f"{name} ({_scores(row)})"


def _word_share(row: dict[Any, Any]) -> str:
    """How much of the score the current word accounts for: `all`, `most`, or empty."""
    chance = 0.5 if row["measure"] == "auc" else 0.0
    if not row["beyond_word"]:
        return "all"
    return "most" if row["within_word"] - chance < (row["score"] - chance) / 3 else ""


def tracks(row: dict[Any, Any]) -> str:
    """The rest of a sentence whose subject is a selective unit, without its full stop."""
    verb = "tracks" if row["strength"] >= CLOSE else "tracks nothing closely, but weakly follows"
    sentence = f"{verb} {_scored(row)}"
    if row["strength"] < CLOSE and row["measure"] == "auc":  # which a rare label leaves high
        sentence += f" at a rank correlation of only {number(row['correlation'])}"
    if row["feature"] in _OF_THE_WORD:
        sentence += ", which only reflects the current word"
    elif share := _word_share(row):
        sentence += (
            f", though that {'mostly' if share == 'most' else 'only'} reflects the current word "
            f"({number(row['within_word'])} without each word's mean)"
        )
    return sentence


def _tracks(results: Tables, row: dict[Any, Any]) -> str:
    sentence = tracks(row)
    if (step := _appears_at(results, row)) is not None:
        is_first = step == results.rows(FEATURES_OVER_TRAINING)["step"].min()
        when = "already does so at" if is_first else "has done so since"
        sentence += f". It {when} step {count(step)}"
    return sentence + "."


def _besides(results: Tables, row: dict[Any, Any]) -> str:
    """The unit's next features that are more than the word. A rare one has little `strength`."""
    rows = results.rows(UNIT_FEATURES, layer=row["layer"], unit=row["unit"], beyond_word=True)
    others = [
        _scored(other)
        for other in ranked(rows).to_dict("records")
        if other["feature"] != row["feature"] and not _word_share(other)
    ]
    return f" It also passes the control for {listed(others[:2])}." if others else ""


def findings(results: Tables) -> Iterator[Finding]:
    for n, finding in enumerate(_findings(results) if len(results.rows(UNIT_FEATURES)) else ()):
        lead = Lead.NEEDED if n < _LEADING else None
        yield replace(
            doubt_if_unlearned(finding, results), lead=lead, figure="features_over_training"
        )


def _findings(results: Tables) -> Iterator[Finding]:
    tried = counted(results.rows(UNIT_FEATURES)["feature"].nunique(), "feature")
    for row in (slowest := _slowest(results, 1).to_dict("records")):
        sentence = f"The slowest unit, unit {row['unit']} of layer {row['layer']}, " + (
            _tracks(results, row) + _besides(results, row)
            if row["selective"]
            else f"passed the control for none of {tried}; its closest is {_scored(row)}."
        )
        yield _of_unit(results, row, sentence, "feature_of_slowest_unit")
    leaders = _leaders(results).to_dict("records")
    beyond = [row for row in leaders[1:] if not _word_share(row) and row["strength"] >= CLOSE]
    for n, row in enumerate(leaders[:1] + beyond[:3]):
        if any(all(row[key] == said[key] for key in _PAIR) for said in slowest):
            continue
        unit = f"unit {row['unit']} of layer {row['layer']}"
        opening = unit.capitalize() if n else f"The most selective unit, {unit},"
        yield _of_unit(results, row, f"{opening} {_tracks(results, row)}", "feature_of_unit")
    yield _totals(results, tried)


def _of_unit(results: Tables, row: dict[Any, Any], sentence: str, measure: str) -> Finding:
    said = partial(Finding, sentence, measure, row["score"], row["score_low"], row["score_high"])
    step, units = _appears_at(results, row), [(row["layer"], row["unit"])]
    return said(control=row["control"], clear=bool(row["selective"]), step=step, units=units)


def _totals(results: Tables, tried: str) -> Finding:
    rows = results.rows(UNIT_FEATURES)
    close = rows["selective"] & (rows["strength"] >= CLOSE)
    every, selective, closely, beyond = (
        len(some.drop_duplicates(["layer", "unit"]))
        for some in (rows, rows[rows["selective"]], rows[close], rows[close & rows["beyond_word"]])
    )
    sentence = (
        f"Of {counted(every, 'unit')}, {count(selective)} pass the control for some feature, "
        f"{count(closely)} with a strength of {CLOSE} or more, and {count(beyond)} of "
        "those also without each word's mean."
    )
    if not selective:
        sentence = f"No unit passed the control for any of {tried}."
    elif about := results.record(tables.FeatureSummary):
        chance = number(about.false_positive_rate, ".1%")
        sentence += f" The chance that even one passes by luck is at most {chance}."
    return Finding(sentence, "selective_units", selective, sample=every, clear=selective > 0)


def _is_model_labelled(results: Tables) -> bool:
    sources = about.measured_on if (about := results.record(tables.FeatureSummary)) else {}
    return any(name.startswith("pos=") and text == "the text" for name, text in sources.items())


def methods(results: Tables) -> Iterator[str]:
    if about := results.record(tables.FeatureSummary):
        yield (
            f"On {counted(about.passages, 'passage')}, with {count(about.words)} scored words in "
            f"all, each unit's {about.state} state was scored against "
            f"{counted(len(about.measured_on), 'feature')} by AUC or rank correlation (Karpathy et "
            "al., 2015). It was selective if the 95% interval of its score lay above what units of "
            "an untrained model of the same shape reach, and above every unit's score with the "
            "labels shifted circularly by whole passages, which keeps the chance of any false "
            f"positive in a snapshot to at most {number(about.false_positive_rate, '.1%')}."
        )
        if about.state == "head":
            yield "The state of a head with several dimensions was the length of its output."
    if _is_model_labelled(results):
        yield "Parts of speech among the features were model-labelled, by HanTa."


def _cells(results: Tables, rows: pd.DataFrame) -> pd.DataFrame:
    records = rows.to_dict("records")
    shares = {"all": "the word only", "most": "mostly the word", "": "more than the word"}
    cells = rows[_PAIR].assign(
        score=list(map(_scores, records)),
        correlation=rows["correlation"].map(signed),
        reflects=[shares[_word_share(r)] if r["selective"] else "not selective" for r in records],
    )
    if FEATURES_OVER_TRAINING in results:
        cells["since step"] = [count(_appears_at(results, row)) for row in records]
    return cells


def slow_table(results: Tables) -> Listing:
    cells = _cells(results, _slowest(results, _LISTED))
    return Listing("The strongest feature of the slowest units, slowest first", cells)


def feature_table(results: Tables) -> Listing:
    rows, features = _leaders(results), results.distinct(UNIT_FEATURES, "feature")
    caption = ["Parts of speech are model-labelled, by HanTa."] * _is_model_labelled(results)
    if lacking := [name for name in features if name not in set(rows["feature"])]:
        caption.insert(0, f"No unit is selective for {listed(lacking)}.")
    return Listing("The strongest selective unit for each feature", _cells(results, rows), caption)


def passage_table(results: Tables) -> Listing:
    shown = slowest if len(slowest := _slowest(results, 3)) else _leaders(results).head(3)
    rows = shown[["layer", "unit"]].drop_duplicates().merge(results.rows(tables.UNIT_PASSAGES))
    cells = rows[["layer", "unit", "end"]].assign(
        value=rows["value"].map(number),
        passage=[f"{r.before}⟦{r.word}⟧{r.after}" for r in rows.itertuples()],
    )
    caption = ["The value is the unit's state after the marked word."] * (not rows.empty)
    return Listing("Where those units are highest and lowest", cells, caption)


def _correlations(results: Tables) -> pd.DataFrame | None:
    """Of the studied layer's units, the slowest first. They are empty where not selective."""
    rows = results.rows(UNIT_FEATURES, layer=results.studied_layer)
    if not rows["selective"].any():
        return None
    ranks = rows["unit"].map(studied_units(results).set_index("unit")["slow_rank"])
    shown = rows["correlation"].where(rows["selective"])
    strongest = shown.abs().groupby(rows["feature"]).max().fillna(0).nlargest(_MOST_FEATURES).index
    rows = rows[["unit", "feature"]].assign(correlation=shown, slow_rank=ranks)
    return rows[rows["feature"].isin(strongest)].sort_values(["slow_rank", "unit"])


@plot(
    _correlations,
    "Each unit against each feature",
    "One column for each unit of the studied layer, slowest first if timescales were mapped. A "
    "square is coloured only where the unit beats shifted labels and an untrained model.",
)
def unit_features(rows: pd.DataFrame, labels: Tables) -> Figure:
    table = rows.pivot(index="feature", columns="unit", values="correlation")
    table = table.loc[rows["feature"].unique(), rows["unit"].unique()]
    figure, (ax,) = look.panels(size=(5.4, max(0.125 * len(table), 1.2)), bar=True)
    figure.subplots_adjust(left=1.5 / figure.get_figwidth())
    extent = (0.5, table.shape[1] + 0.5, len(table) - 0.5, -0.5)
    style: dict[str, Any] = {"aspect": "auto", "interpolation": "none", "vmin": -1, "vmax": 1}
    image = ax.imshow(table.to_numpy(float), "RdBu_r", extent=extent, **style)
    names = [name if len(name) <= 17 else f"{name[:16]}…" for name in table.index]
    ax.set_yticks(range(len(table)), names, fontsize="small")
    ends = ["slow", "fast"] if rows["slow_rank"].count() else list(map(str, table.columns[[0, -1]]))
    ax.set_xticks([1, table.shape[1]], ends)  # ranks would be taken for the units' numbers
    ax.set(title=f"Layer {labels.studied_layer}", xlabel="Units", ylabel="Feature")
    look.colour_bar(ax, image, "Rank correlation")
    return figure


def _over_training(results: Tables) -> pd.DataFrame:
    """Each correlation is turned so that the last snapshot's is positive."""
    slowest = _slowest(results, _DRAWN).assign(panel="The slowest units")
    leaders = _leaders(results).head(_DRAWN).assign(panel="The most selective units")
    units = pd.concat(each[["panel", *_PAIR, "correlation"]] for each in (slowest, leaders))
    steps = results.rows(FEATURES_OVER_TRAINING)[[*_PAIR, "step", "correlation", "selective"]]
    rows = units.merge(steps.sort_values("step"), on=_PAIR, suffixes=("_last", ""))
    rows["correlation"] *= np.sign(rows.pop("correlation_last"))
    return rows


@plot(
    _over_training,
    "When units take on their features",
    "Each unit is followed on the feature that it has at the last snapshot.",
    marks={"At an open dot, it does not beat that snapshot's control.": "selective == False"},
)
def features_over_training(rows: pd.DataFrame, labels: Tables) -> Figure:
    figure, panels = facets(rows.set_index("step"), "panel", size=(2.7, 1.7))
    shades: dict[str, str] = {}
    for ax, title, part in panels:
        for (layer, unit, feature), course in part.groupby(_PAIR, sort=False):
            label = f"layer {layer}, unit {unit}: {feature}"
            shade, curve = shades.setdefault(label, look.colour(len(shades))), course["correlation"]
            draw_curve(ax, curve, shade, label=label)
            ax.plot(curve[~course["selective"]], "o", color=shade, mfc="white", mew=0.6)
        look.zero_line(ax)
        ax.set(title=title, ylabel="Rank correlation, final sign")
        step_axis(ax, labels)
    return look.with_legend(figure)


SECTIONS = [
    Section(
        "What units track",
        [unit_features, features_over_training],
        findings,
        [slow_table, passage_table, feature_table],
        question=WHAT_UNITS_DO,
        methods=methods,
        references=[
            "Karpathy, Johnson and Fei-Fei (2015). Visualizing and Understanding Recurrent "
            "Networks. arXiv:1506.02078."
        ],
    )
]
