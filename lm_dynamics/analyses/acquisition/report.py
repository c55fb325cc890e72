"""How many words are learned and when, what decides their order, and each word's curve."""

from collections.abc import Iterator
from math import nan
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from lm_dynamics.analyses.acquisition import ACQUISITION
from lm_dynamics.analyses.acquisition.curves import (
    FEWEST_SNAPSHOTS,
    KNOWN,
    LEARNED,
    LEAST_FALL,
    LEAST_SAVING,
    UNFITTED,
    learning_curves,
)
from lm_dynamics.core.outputs import WORDS
from lm_dynamics.core.results import Tables
from lm_dynamics.core.sections import Course, Finding, Section, Widget, plot
from lm_dynamics.core.tables import plain
from lm_dynamics.pipeline.analysis import Logged
from lm_dynamics.report import look
from lm_dynamics.report.drawing import at_step
from lm_dynamics.report.gains import Gain, over_control, prominence
from lm_dynamics.report.pools import TRAINING, Compared, Headlines
from lm_dynamics.report.wording import count, counted, listed, number, percent

_FEWEST_WORDS, _FEWEST_OF_A_CLASS = 10, 3  # for a regression
_MOST_WORDS, _MOST_STEPS, _LONGEST_WORD = 3000, 40, 60  # that the page carries
_CLASSES = {
    "": ("no class", look.GREY),
    "open": ("open class", look.BLUE),
    "closed": ("closed class", look.RED),
}


def _steps(results: Tables) -> list[int]:
    return sorted(results.distinct(WORDS, "step", "surprisal"))


def _learned(results: Tables) -> pd.DataFrame:
    return results.rows(ACQUISITION, "learned_at")


def words_gain(results: Tables) -> Gain:
    """The share of the words that are learned by each step. A guess would learn none."""
    words = results.rows(ACQUISITION)
    steps = _steps(results) if len(words) and UNFITTED not in set(words["outcome"]) else []
    since = words["learned_at"].mask(words["outcome"] == KNOWN, -1)
    return over_control(pd.Series({step: (since < step).mean() for step in steps}, dtype=float), 0)


def _median_step(results: Tables) -> float:
    return float(_learned(results)["learned_at"].median()) if words_gain(results).clear else nan


def regression(words: pd.DataFrame) -> pd.DataFrame:
    """Of log(step + 1): each predictor's slope and standard error, and R² with all of them."""
    predictors = {"frequency": np.log10(words["frequency"]), "length": words["length"]}
    classes = words["word_class"].value_counts()
    if min(classes.get("open", 0), classes.get("closed", 0)) >= _FEWEST_OF_A_CLASS:
        predictors |= {"closed": words["word_class"] == "closed", "": words["word_class"] == ""}
    x = pd.DataFrame(predictors).astype(float)
    x, y = (x - x.mean()).loc[:, x.nunique() > 1], np.log1p(words["learned_at"].to_numpy(float))
    y, inverse = y - y.mean(), np.linalg.pinv(x.to_numpy())
    residuals = y - x.to_numpy() @ (slopes := inverse @ y)
    variance = residuals @ residuals / (len(y) - x.shape[1] - 1)
    errors = np.sqrt(variance * (inverse**2).sum(1))
    explained = 1 - residuals @ residuals / (y @ y)
    return pd.DataFrame({"slope": slopes, "error": errors, "r_squared": explained}, x.columns)


def _frequency_r(results: Tables) -> float:
    words = _learned(results)
    if len(words) < _FEWEST_WORDS or words[["frequency", "learned_at"]].nunique().min() < 2:
        return nan
    return float(np.corrcoef(np.log(words["frequency"]), np.log1p(words["learned_at"]))[0, 1])


def _how_many(results: Tables) -> Finding:
    words, learned, steps = results.rows(ACQUISITION), _learned(results), _steps(results)
    if UNFITTED in set(words["outcome"]):
        mean, chance = words["last"].mean(), words["chance"].mean()
        sentence = (
            f"The mean surprisal of {counted(len(words), 'word type')} is {mean:.1f} bits "
            f"{at_step(results, steps[-1])}, against {chance:.1f} for a uniform guess. "
            f"To say when each is learned takes {FEWEST_SNAPSHOTS} snapshots or more."
        )
        size, lead = len(words), prominence(results, False)
        return Finding(sentence, "word_surprisal", mean, control=chance, sample=size, lead=lead)
    clear, known = words_gain(results).clear, int((words["outcome"] == KNOWN).sum())
    step = round(_median_step(results)) if clear else None
    sentence = f"Of {counted(len(words), 'word type')}, {count(len(learned))} are learned"
    sentence += f", half of them by step {count(step)}." if clear else " between the snapshots."
    if known:
        sentence += f" Another {count(known)} had come over halfway by step {count(steps[0])}."
    if rest := len(words) - len(learned) - known:
        sentence += f" The surprisal of {count(rest)} does not clearly fall below chance."
    return Finding(
        sentence,
        "words_learned",
        len(learned),
        control=0,
        sample=len(words),
        clear=clear,
        step=step,
        lead=prominence(results, clear),
        terms="A word is learned when its surprisal is halfway from a uniform guess to its least.",
    )


def _order(results: Tables) -> Iterator[Finding]:
    if np.isnan(r := _frequency_r(results)):
        return
    words, is_dated = _learned(results), words_gain(results).clear
    clear = is_dated and abs(np.arctanh(np.clip(r, -0.999, 0.999))) > 2 / np.sqrt(len(words) - 3)
    trend = f"Commoner words are learned {'earlier' if r < 0 else 'later'}: log" if clear else "Log"
    yield Finding(
        f"{trend} frequency explains {percent(r**2)} of the variance in log step among the "
        f"{count(len(words))} learned words (r = {number(r)}).",
        "acquisition_frequency_r_squared",
        r**2,
        control=1 / (len(words) - 1),
        sample=len(words),
        clear=bool(clear),
        lead=prominence(results, bool(clear)),
    )
    fit, unit = regression(words), "token" if results.about.level == "subword" else "character"
    names = {
        "frequency": "ten times the frequency",
        "length": f"one more {unit}",
        "closed": "a closed class instead of an open one",
    }
    effects = []
    for name, slope, error, _ in fit.drop("", errors="ignore").itertuples():
        factor, low, high = map(number, np.exp(slope + np.array([0, -2, 2]) * error))
        effects.append(f"{factor} ({low} to {high}) for {names[name]}")
    explained = fit["r_squared"].iloc[0]
    yield Finding(
        f"With the rest held equal, a word's step is multiplied by {listed(effects)}. The ranges "
        f"are two standard errors, and together these explain {percent(explained)}.",
        "acquisition_r_squared",
        explained,
        control=r**2,
        sample=len(words),
    )


def findings(results: Tables) -> Iterator[Finding]:
    if len(results.rows(ACQUISITION)) and _steps(results):
        yield _how_many(results)
        yield from _order(results)


def courses(results: Tables) -> Iterator[Course]:
    if 0 in (gain := words_gain(results)).curve:
        yield Course("words learned", gain.curve, gain.step, percent)


def methods(results: Tables) -> Iterator[str]:
    if len(words_gain(results).curve):
        yield (
            "For the words whose concentration was measured, we fitted a four-parameter sigmoid on "
            "log(step + 1) to each type's mean surprisal, summed over its tokens. It was learned "
            "where the fit was halfway from a uniform guess to its least surprisal (Chang & "
            f"Bergen, 2022), if it ended {LEAST_FALL:g} bit below both that guess and its first "
            "value, and if the words together, weighted by frequency, beat both by two standard "
            f"errors and {percent(LEAST_SAVING)} of the guess's surprisal."
        )


def _dots(results: Tables) -> pd.DataFrame:
    return _learned(results)[["frequency", "word_class", "learned_at"]]


@plot(
    _dots,
    "When each word is learned",
    "Each dot is a word type that was learned between the first snapshot and the last.",
)
def word_acquisition(rows: pd.DataFrame, _: Tables) -> Figure:
    figure, (ax,) = look.panels(size=(2.5, 1.9))
    for name, (label, shade) in _CLASSES.items():
        if len(words := rows[rows["word_class"].fillna("") == name]):
            x, y = words["frequency"], words["learned_at"]
            ax.plot(x, y, "o", color=shade, ms=2.2, mew=0, alpha=0.6, label=label)
    ax.set(xlabel="Frequency in the training text", ylabel="Step at which it is learned")
    look.log_scale(ax, "x")
    look.log_scale(ax, "y")
    return look.with_legend(figure)


def lookup(results: Tables) -> Widget | None:
    words = results.rows(ACQUISITION)
    # In a copy that leaves out the corpus's text, all words are alike.
    if len(_steps(results)) < 2 or words.empty or not words["word"].is_unique:
        return None
    shown = words[words["word"].str.len() <= _LONGEST_WORD]
    shown = shown.iloc[_evenly(len(shown), _MOST_WORDS)]
    curves = learning_curves(results).loc[shown["word"]]
    curves = curves.iloc[:, _evenly(curves.shape[1], _MOST_STEPS)]
    facts = shown[["word", "frequency", "tag", "outcome", "learned_at", "chance", "least"]].round(1)
    data = {
        "steps": curves.columns.tolist(),
        "words": facts.to_numpy(object).tolist(),
        "curves": curves.round(1).to_numpy().tolist(),
        "learned": LEARNED,
    }
    caption = (
        f"The mean surprisal of any of {counted(len(shown), 'word type')}, sampled across the "
        "range of frequency. A ring marks where the fitted curve is halfway. To measure more "
        "words, raise probes.types."
    )
    return Widget("Look up a word", caption, Path(__file__).with_name("lookup.js"), plain(data))


def _evenly(size: int, most: int) -> np.ndarray:
    return np.linspace(0, size - 1, min(size, most)).round().astype(int)


SECTIONS = [
    Section(
        "Word acquisition",
        [word_acquisition],
        findings,
        question="When is each word learned?",
        methods=methods,
        references=["Chang and Bergen (2022). Word Acquisition in Neural Language Models."],
        courses=courses,
        widget=lookup,
        kinds=("training", "analysis"),
    )
]
_HEADLINES: Headlines = {
    "median step at which a word is learned": (_median_step, count),
    "its R² with log frequency": (lambda run: _frequency_r(run) ** 2, number),
}
COMPARED = [Compared(TRAINING, headlines=_HEADLINES)]
LOGGED = Logged(
    [ACQUISITION],
    curves={"Word acquisition": {"Mean surprisal of a word (bits)": "words/word_surprisal/.*"}},
    panels=["figures/word_acquisition", "tables/acquisition"],
)
