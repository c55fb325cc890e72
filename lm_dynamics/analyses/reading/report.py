"""How well surprisal predicts reading times, at the end and over training."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from lm_dynamics.analyses.reading.claims import by_step, rise_of
from lm_dynamics.analyses.reading.tables import (
    FOLDS,
    READING,
    READING_WORDS,
    ProbedReading,
    ReadingSummary,
)
from lm_dynamics.core.results import Tables
from lm_dynamics.core.sections import Course, Finding, Lead, Listing, Section, plot
from lm_dynamics.report import look
from lm_dynamics.report.drawing import draw_curve
from lm_dynamics.report.gains import last_value, peak_step, to_peak
from lm_dynamics.report.pools import Compared, Comparison, for_each_pool
from lm_dynamics.report.wording import count, counted, figures, known, number

_BINS = 10
_QUESTION = "Does its surprisal predict reading times?"
_UNSHOWN = "its use of context is not shown to predict them"
_nats = partial(number, form="z.3f")


def _about(results: Tables) -> ReadingSummary | None:
    return results.record(ReadingSummary) or results.record(ProbedReading)


def courses(results: Tables) -> Iterator[Course]:
    if len(rows := by_step(results)):
        control = "shuffled", rows["control"].iloc[-1]
        yield Course("reading times", rows["gain"], rise_of(rows).step, _nats, control)


def _gained(row: Any) -> str:
    gain, low, high = map(_nats, row[["gain", "ci_low", "ci_high"]])
    return f"{gain} nats a word (95% interval {low} to {high})"


def findings(results: Tables) -> Iterator[Finding]:
    if (rows := by_step(results)).empty:
        return
    last, step = rows.iloc[-1], rise_of(rows).step
    sentence = (
        f"Surprisal changes the held-out log-likelihood of {count(last['words'])} reading times by "
        f"{_gained(last)}, against {_nats(last['control'])} when the model reads the words shuffled"
    )
    if len(rows) > 1:
        sentence += f" and {_nats(rows['gain'].iloc[0])} at step {count(rows.index[0])}"
    if step is not None:
        sentence += f"; nine tenths of its rise came by step {count(step)}"
    # A run that began from a trained model need not improve on it.
    is_clear = bool(last["clear"] and (step is not None or rows["clear"].get(0, True)))
    doubt = "training is not shown to have raised it" if last["clear"] else _UNSHOWN
    sentence += "." if is_clear else f", so {doubt}."
    said = partial(Finding, sample=last["words"])
    numbers = last[["gain", "ci_low", "ci_high"]]
    more = {"control": last["control"], "clear": is_clear, "step": step}
    yield said(sentence, "reading_gain", *numbers, lead=Lead.NEEDED, **more)
    peak = peak_step(rows["gain"])
    if peak != rows.index[-1] and rise_of(rows.loc[to_peak(rows["gain"]).index]).clear:
        best = rows.iloc[int(rows["gain"].argmax())]
        tokens = f"{count(best['tokens'])} tokens and " * known(best["tokens"])
        sentence = (
            f"The gain is highest at step {count(peak)}, at {tokens}a perplexity of "
            f"{figures(best['perplexity'])} on those words: {_gained(best)}. The last snapshot's "
            f"lies {'below' if last['gain'] < best['ci_low'] else 'within'} that interval."
        )
        numbers, more = best[["gain", "ci_low", "ci_high"]], {"control": best["control"]}
        yield said(
            sentence, "peak_reading_gain", *numbers, clear=True, step=peak, lead=Lead.USUAL, **more
        )
    if is_clear:
        sentence = (
            f"A bit of surprisal adds {figures(last['slope'])} to a word's time, and "
            f"{figures(last['spillover'])} to the next three together, in the table's unit."
        )
        yield said(sentence, "reading_slope", last["slope"])


def _over_training(results: Tables) -> pd.DataFrame | None:
    rows = results.rows(READING, "gain").sort_values("step")
    columns = ["step", "tokens", "perplexity", "gain", "ci_low", "ci_high", "control"]
    return rows[columns] if len(rows) > 1 else None


@plot(
    _over_training,
    "The fit to reading times over training",
    "The held-out log-likelihood that surprisal adds to length, frequency and the number of "
    "tokens, with its 95% interval. Perplexity is the fitted words', and falls to the right.",
)
def reading_over_training(rows: pd.DataFrame, labels: Tables) -> Figure:
    figure, (timed, scored) = look.panels(2)
    time = "tokens" if rows["tokens"].notna().all() else "step"
    for ax, x in ((timed, time), (scored, "perplexity")):
        curves = rows.astype({x: float}).set_index(x)
        draw_curve(ax, curves["control"], look.GREY, "shuffled", label="control: shuffled words")
        draw_curve(ax, curves["gain"], look.BLUE, label="gain")
        ax.vlines(curves.index, curves["ci_low"], curves["ci_high"], color=look.BLUE, alpha=0.35)
        ax.set_ylabel("Gain (nats a word)")
    look.time_axis(timed)
    look.log_scale(scored, "x")
    timed.set_xlabel("Tokens trained on" if time == "tokens" else "Training step")
    scored.set_xlabel("Perplexity (words)")
    scored.invert_xaxis()
    for ax in (timed, scored):
        look.zero_line(ax)
    return look.with_legend(figure)


def _binned(results: Tables) -> pd.DataFrame | None:
    if (words := results.last_rows(READING_WORDS, "surprisal", fitted=True)).empty:
        return None
    # Long and rare words are slow to read, and surprising even to an untrained model.
    lexical = words[["length", "frequency", "tokens"]].astype(float)
    lexical = lexical.assign(product=lexical["length"] * lexical["frequency"])
    x, both = (lexical - lexical.mean()).to_numpy(), words[["surprisal", "time"]].astype(float)
    ranked = (both - x @ np.linalg.lstsq(x, both, 1e-9)[0]).sort_values("surprisal")
    tenths = ranked.groupby(np.arange(len(words)) * _BINS // len(words))
    return tenths[["surprisal", "time"]].mean().assign(standard_error=tenths["time"].sem())


@plot(
    _binned,
    "Reading time by surprisal",
    "The mean time of each tenth of the words, with two standard errors, at the last snapshot. "
    "Time and surprisal are both adjusted for the word's length, frequency and number of tokens.",
)
def reading_by_surprisal(rows: pd.DataFrame, labels: Tables) -> Figure:
    figure, (ax,) = look.panels(size=(2.4, 1.6))
    ax.errorbar(rows["surprisal"], rows["time"], 2 * rows["standard_error"], fmt="o", c=look.BLUE)
    ax.set(xlabel="Adjusted surprisal (bits)", ylabel="Adjusted reading time")
    return figure


def fits(results: Tables) -> Listing:
    rows = by_step(results)
    cells = {
        "step": list(map(count, rows.index)),
        "gain": rows["gain"].map(_nats),
        "95% interval": [
            f"{_nats(a)} to {_nats(b)}" for a, b in rows[["ci_low", "ci_high"]].values
        ],
        "shuffled": rows["control"].map(_nats),
        "without tokens in the baseline": rows["gain_without_tokens"].map(_nats),
        "perplexity": rows["perplexity"].map(figures),
    }
    return Listing("The gain at each snapshot", pd.DataFrame(cells))


def methods(results: Tables) -> Iterator[str]:
    if not (about := _about(results)) or not (row := results.row(READING)):
        return
    boundary = " with its boundary (Pimentel & Meister, 2024)" * (results.about.level == "subword")
    parts = "whole texts" if about.texts >= FOLDS else "contiguous blocks"
    yield (
        f"We fitted the mean reading times ({about.time}) of {count(row['words'])} of the "
        f"{count(about.words)} words of {counted(about.texts, 'text')} by least squares. The "
        f"baseline had the length, the log frequency (from {about.frequencies}), their product and "
        "the number of tokens of a word and of the three before it. The gain was the Gaussian "
        f"log-likelihood a word that the surprisal of each of the four{boundary} added in ten "
        f"folds of {parts}, with an interval from resampling those. The control was the gain when "
        "the model read each text's words in a random order."
    )
    if about.unknown_words:
        yield (
            f"We left out {counted(about.unknown_words, 'word')} that the model lacked, and the "
            "three after each."
        )


SECTIONS = [
    Section(
        "Reading times",
        [reading_over_training, reading_by_surprisal],
        findings,
        [fits],
        question=_QUESTION,
        methods=methods,
        references=[
            "Pimentel and Meister (2024). How to Compute the Probability of a Word. EMNLP."
        ],
        courses=courses,
        kinds=("training", "analysis"),
    )
]


def _last_gain(results: Tables) -> float:
    return last_value(by_step(results)["gain"])


def _last_gains(comparison: Comparison) -> Iterator[Finding]:
    name = "the last snapshot's gain on reading times, in nats a word,"
    return for_each_pool(comparison.pools, "reading_gain", name, _last_gain, _nats)


def _basis(results: Tables) -> tuple[Any, ...] | None:
    about = _about(results)
    return (about.digest, about.frequencies, results.row(READING).get("words")) if about else None


_DIFFER = "were fitted to different words, times or frequencies: their gains on reading times"
COMPARED = [
    Compared(
        "Reading times", findings=_last_gains, question=_QUESTION, must_agree={_DIFFER: _basis}
    )
]
