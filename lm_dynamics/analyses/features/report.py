"""What each unit tracks."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from lm_dynamics.analyses.features.tables import (
    FEATURES_OVER_TRAINING,
    UNIT_FEATURES,
    UNIT_PASSAGES,
)
from lm_dynamics.analyses.timescales.maps import studied_units
from lm_dynamics.core.results import Tables
from lm_dynamics.core.sections import Listing, Section, plot
from lm_dynamics.measures.statistics import holds_since
from lm_dynamics.report import look
from lm_dynamics.report.drawing import draw_curve, step_axis
from lm_dynamics.report.wording import count, counted, layer_name, listed, number, signed

CLOSE = 0.3
"""A selective unit is said to track a feature from this `strength` on."""
_LISTED, _DRAWN, _MOST_FEATURES = 10, 4, 40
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


def feature_name(feature: str) -> str:
    if feature.startswith("pos="):
        return f"the part of speech {feature.removeprefix('pos=')}"
    return _NAMES.get(feature, f"the label {feature}")


def _ranked(rows: pd.DataFrame) -> pd.DataFrame:
    """The selective rows first, and the closest first among them."""
    strength = rows["strength"] + rows["selective"].astype(float)
    return rows.iloc[np.argsort(-strength.to_numpy(), kind="stable")]


def _slowest(results: Tables, n: int) -> pd.DataFrame:
    """The strongest feature of each of the studied layer's slowest units, the slowest first."""
    units = studied_units(results, "slow_rank").nsmallest(n, "slow_rank")
    best = _ranked(results.rows(UNIT_FEATURES, layer=results.studied_layer)).drop_duplicates("unit")
    return units[["unit", "half_time"]].merge(best, on="unit")


def _leaders(results: Tables) -> pd.DataFrame:
    """Each feature's strongest selective unit, in any layer."""
    return _ranked(results.rows(UNIT_FEATURES, selective=True)).drop_duplicates("feature")


def _course(results: Tables, row: dict[Any, Any]) -> pd.DataFrame:
    same = {name: row[name] for name in ("layer", "unit", "feature")}
    return results.rows(FEATURES_OVER_TRAINING, **same).set_index("step").sort_index()


def appears_at(results: Tables, row: dict[Any, Any]) -> int | None:
    """The step from which the unit stays selective, with half of its final correlation or more."""
    course = _course(results, row)
    holds = course["selective"].astype(bool) & (course["correlation"] / row["correlation"] >= 0.5)
    return holds_since(course.index, holds)


def _scores(row: dict[Any, Any]) -> str:
    measure = "AUC" if row["measure"] == "auc" else "rank correlation"
    scores = f"{measure} {number(row['score'])}, control {number(row['control'])}"
    is_within_noise = row["score"] > row["control"] and not row["selective"]
    return scores + ", which is within its interval" * is_within_noise


def _word_share(row: dict[Any, Any]) -> str:
    """How much of the score the current word accounts for: `all`, `most`, or empty."""
    chance = 0.5 if row["measure"] == "auc" else 0.0
    if not row["beyond_word"]:
        return "all"
    return "most" if row["within_word"] - chance < (row["score"] - chance) / 3 else ""


def _tracks(results: Tables, row: dict[Any, Any]) -> str:
    """The rest of a sentence whose subject is a selective unit."""
    what = f"{feature_name(row['feature'])} ({_scores(row)})"
    is_close = row["strength"] >= CLOSE
    sentence = (
        f"tracks {what}" if is_close else f"tracks nothing closely, but weakly follows {what}"
    )
    if row["feature"] in _OF_THE_WORD:
        sentence += ", which only reflects the current word"
    elif share := _word_share(row):
        sentence += (
            f", though that {'mostly' if share == 'most' else 'only'} reflects the current word "
            f"({number(row['within_word'])} without each word's mean)"
        )
    if (step := appears_at(results, row)) is not None:
        is_first = step == _course(results, row).index[0]
        sentence += (
            f". It {'already does so at' if is_first else 'has done so since'} step {count(step)}"
        )
    return sentence + "."


def _besides(results: Tables, row: dict[Any, Any]) -> str:
    """The unit's next features that are more than the word. A rare one has little `strength`."""
    rows = results.rows(UNIT_FEATURES, layer=row["layer"], unit=row["unit"], beyond_word=True)
    others = [
        f"{feature_name(other['feature'])} ({_scores(other)})"
        for other in _ranked(rows).to_dict("records")
        if other["feature"] != row["feature"] and not _word_share(other)
    ]
    return f" It also passes the control for {listed(others[:2])}." if others else ""


def findings(results: Tables) -> list[str]:
    rows = results.rows(UNIT_FEATURES)
    if rows.empty:
        return []
    sentences, tried = [], counted(rows["feature"].nunique(), "feature")
    for row in _slowest(results, 1).to_dict("records"):
        opening = f"The slowest unit of {layer_name(row['layer'])}, unit {row['unit']},"
        if row["selective"]:
            sentences.append(f"{opening} {_tracks(results, row)}{_besides(results, row)}")
        else:
            sentences.append(
                f"{opening} passed the control for none of {tried}; its closest is "
                f"{feature_name(row['feature'])} ({_scores(row)})."
            )
    if (leaders := _leaders(results).to_dict("records")) == []:
        return [*sentences, f"No unit passed the control for any of {tried}."]
    beyond = [row for row in leaders if not _word_share(row) and row["strength"] >= CLOSE]
    for n, row in enumerate([leaders[0], *[each for each in beyond if each != leaders[0]][:3]]):
        unit = f"nit {row['unit']} of {layer_name(row['layer'])}"
        opening = f"U{unit}" if n else f"The most selective unit, u{unit},"
        sentences.append(f"{opening} {_tracks(results, row)}")
    return [*sentences, _totals(results)]


def _totals(results: Tables) -> str:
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
    if rate := results.fact("features", "false_positive_rate"):
        chance = number(rate, ".1%")
        sentence += f" If none followed any feature, any would pass at most {chance} of the time."
    return sentence


def _cells(results: Tables, rows: pd.DataFrame) -> pd.DataFrame:
    cells = []
    for row in rows.to_dict("records"):
        share = {"all": "the word only", "most": "mostly the word", "": "more than the word"}
        cells.append(
            {
                "layer": row["layer"],
                "unit": row["unit"],
                "feature": row["feature"],
                "score": _scores(row),
                "correlation": signed(row["correlation"]),
                "reflects": share[_word_share(row)] if row["selective"] else "not selective",
            }
        )
        if FEATURES_OVER_TRAINING.name in results:
            cells[-1]["since step"] = count(appears_at(results, row))
    return pd.DataFrame(cells)


def slow_table(results: Tables) -> Listing:
    rows = _slowest(results, _LISTED)
    return Listing(
        "The strongest feature of the slowest units, slowest first", _cells(results, rows)
    )


def feature_table(results: Tables) -> Listing:
    rows, sources = _leaders(results), results.fact("features", "measured_on") or {}
    caption = []
    if lacking := [
        f for f in results.distinct(UNIT_FEATURES, "feature") if f not in set(rows["feature"])
    ]:
        caption.append(f"No unit is selective for {listed(lacking)}.")
    if any(name.startswith("pos=") and source == "the text" for name, source in sources.items()):
        caption.append("Parts of speech are model-labelled, by HanTa.")
    return Listing("The strongest selective unit for each feature", _cells(results, rows), caption)


def passage_table(results: Tables) -> Listing:
    shown = _slowest(results, 3) if len(_slowest(results, 1)) else _leaders(results).head(3)
    rows = shown[["layer", "unit"]].drop_duplicates().merge(results.rows(UNIT_PASSAGES))
    cells = rows[["layer", "unit", "end"]].assign(
        value=rows["value"].map(number),
        passage=[f"{r.before}⟦{r.word}⟧{r.after}" for r in rows.itertuples()],
    )
    caption = ["The value is the unit's state after the marked word."] * (not rows.empty)
    return Listing("Where those units are highest and lowest", cells, caption)


@plot(
    "Each unit against each feature",
    "One column for each unit of the studied layer, slowest first if timescales were mapped. A "
    "square is coloured only where the unit beats shifted labels and an untrained model.",
)
def unit_features(results: Tables) -> Figure | None:
    rows = results.rows(UNIT_FEATURES, layer=results.studied_layer)
    if rows.empty or not rows["selective"].any():
        return None
    rows = rows.assign(shown=rows["correlation"].where(rows["selective"]))
    table = rows.pivot(index="feature", columns="unit", values="shown")
    strongest = table.abs().max(axis=1).fillna(0).nlargest(_MOST_FEATURES).index
    ranks = studied_units(results).set_index("unit")["slow_rank"].reindex(table.columns)
    table = table.loc[
        [name for name in rows["feature"].unique() if name in strongest],
        ranks.sort_values(kind="stable").index,
    ]
    figure, (ax,) = look.panels(size=(5.4, max(0.125 * len(table), 1.2)), bar=True)
    figure.subplots_adjust(left=1.5 / figure.get_figwidth())
    extent = (0.5, table.shape[1] + 0.5, len(table) - 0.5, -0.5)
    image = ax.imshow(
        table.to_numpy(float),
        "RdBu_r",
        aspect="auto",
        interpolation="none",
        vmin=-1,
        vmax=1,
        extent=extent,
    )
    names = [name if len(name) <= 17 else f"{name[:16]}…" for name in table.index]
    ax.set_yticks(range(len(table)), names, fontsize=6.5)
    ends = ["slow", "fast"] if ranks.notna().any() else list(map(str, table.columns[[0, -1]]))
    ax.set_xticks([1, table.shape[1]], ends)  # ranks would be taken for the units' numbers
    ax.set(title=f"Layer {results.studied_layer}", xlabel="Units", ylabel="Feature")
    look.colour_bar(ax, image, "Rank correlation")
    return figure


@plot(
    "When units take on their features",
    "Each unit is followed on the feature that it has at the last snapshot. A filled dot beats "
    "that snapshot's control, and an open one does not.",
)
def features_over_training(results: Tables) -> Figure | None:
    panels = {
        "The slowest units": _slowest(results, _DRAWN),
        "The most selective units": _leaders(results).head(_DRAWN),
    }
    panels = {title: rows for title, rows in panels.items() if len(rows)}
    if not panels or results.rows(FEATURES_OVER_TRAINING).empty:
        return None
    figure, axes = look.panels(len(panels), size=(2.7, 1.7))
    shades: dict[str, str] = {}
    for ax, (title, rows) in zip(axes, panels.items(), strict=True):
        for row in rows.to_dict("records"):
            label = f"{layer_name(row['layer'])}, unit {row['unit']}: {row['feature']}"
            shade, course = (
                shades.setdefault(label, look.colour(len(shades))),
                _course(results, row),
            )
            curve = course["correlation"] * np.sign(row["correlation"])
            draw_curve(ax, curve, shade, label=label)
            ax.plot(
                curve[~course["selective"].astype(bool)], "o", color=shade, mfc="white", mew=0.6
            )
        look.zero_line(ax)
        ax.set(title=title, ylabel="Rank correlation, final sign")
        step_axis(ax, results)
    return look.with_legend(figure)


SECTION = Section(
    "What units track",
    [unit_features, features_over_training],
    findings,
    [slow_table, passage_table, feature_table],
)
SECTIONS = [SECTION]
