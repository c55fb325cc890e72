"""Analyses of different architectures on common axes: relative depth, and distance in words."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from lm_dynamics.analyses.timescales.maps import window_of
from lm_dynamics.analyses.timescales.tables import CONDITION_CURVES, CONDITIONS, CURVES
from lm_dynamics.core.results import Tables
from lm_dynamics.core.sections import Listing, Section, plot
from lm_dynamics.report import look
from lm_dynamics.report.wording import count, figures, number
from lm_dynamics.study.compared import Panel, overlaid, spread
from lm_dynamics.study.comparison import Comparison, Pool, runs_of

_DEPTH = "Relative depth"
_MEASURES: dict[str, Callable[[pd.DataFrame], pd.Series]] = {
    "area": lambda table: table.mean(),
    "retained": lambda table: table.iloc[-1],
}


def _tokens_per_word(run: Tables) -> float | None:
    return run.fact("tokens_per_word") or (1.0 if run.fact("level") == "word" else None)


def _pools(comparison: Comparison) -> list[Pool]:
    """Those with a map that can be put in words, unless all are of one architecture."""
    pools = [
        pool
        for pool in comparison.of("analysis")
        if all(
            CURVES in run and CONDITIONS in run and _tokens_per_word(run)
            for run in pool.runs.values()
        )
    ]
    shapes = {(r.fact("cell"), r.fact("level"), len(r.fact("widths"))) for r in runs_of(pools)}
    return pools if len(shapes) > 1 else []


def common_window(pools: list[Pool]) -> int:
    """The most whole words that every model's shared segment holds."""
    lengths = [(window_of(run)[-1] + 1) / (_tokens_per_word(run) or 1) for run in runs_of(pools)]
    return max(1, int(min(lengths)))


def remaining(run: Tables, words: int, untrained: bool = False) -> pd.DataFrame:
    """The share of its difference that a unit has left, on average: by words read, and by depth.

    It is interpolated between tokens, at the text's mean number of tokens to a word.
    """
    table, prefix = (CONDITION_CURVES, "untrained_") if untrained else (CURVES, "")
    condition, x = "untrained" if untrained else run.fact("condition"), window_of(run)
    read, depth, columns = np.arange(1, words + 1), len(run.fact("widths")), {}
    ends = np.maximum(read * (_tokens_per_word(run) or 1) - 1, 0)  # the position of a word's end
    for layer, units in run.rows(CONDITIONS, "area", condition=condition).groupby("layer"):
        curves = run[table][f"{prefix}difference_{layer}"][units["unit"]]
        mean = (curves / curves[:, x < 0].mean(1, keepdims=True)).mean(0)
        columns[(units["layer"].iloc[0] + 1) / depth] = np.interp(ends, x, mean)
    return pd.DataFrame(columns, index=read, dtype=float)


def _by_depth(run: Tables, words: int, measure: str, untrained: bool = False) -> pd.Series:
    return _MEASURES[measure](remaining(run, words, untrained))


def _by_distance(run: Tables, words: int, end: int, untrained: bool = False) -> pd.Series:
    """Of the bottom layer (0) or the top one (-1)."""
    table = remaining(run, words, untrained)
    return pd.Series(dtype=float) if table.empty else table.iloc[:, end]


def _panel(title: str, label: str, curve: Callable[..., pd.Series], x_label: str) -> Panel:
    return Panel(title, label, curve, ("untrained", partial(curve, untrained=True)), x_label)


@plot(
    "Memory against relative depth",
    "Layer L of n is at depth (L + 1) / n. Area and retained are taken over the same number of "
    "words for every model, whatever its tokens. Read each line against its own untrained control.",
)
def side_by_side_depth(comparison: Comparison) -> Figure | None:
    if not (pools := _pools(comparison)):
        return None
    words = common_window(pools)
    panels = [
        _panel(title, f"Mean {measure}", partial(_by_depth, words=words, measure=measure), _DEPTH)
        for measure, title in (
            ("area", f"Over {words} words"),
            ("retained", f"After {words} words"),
        )
    ]
    if figure := overlaid(pools, panels):
        for ax in figure.axes:
            ax.set_xlim(0, 1.04)
            look.from_zero(ax)
    return figure


@plot(
    "Memory against distance",
    "The share of its difference that a unit has left, on average. Tokens are turned into words "
    "at each model's mean number of tokens to a word.",
)
def side_by_side_distance(comparison: Comparison) -> Figure | None:
    if not (pools := _pools(comparison)):
        return None
    curve = partial(_by_distance, words=common_window(pools))
    panels = [
        _panel(title, "Share of the difference left", partial(curve, end=end), "Shared words read")
        for end, title in ((0, "Bottom layer"), (-1, "Top layer"))
    ]
    if figure := overlaid(pools, panels):
        for ax in figure.axes:
            ax.locator_params("x", integer=True)
            look.from_zero(ax)
    return figure


def _top(pool: Pool, words: int, measure: str, untrained: bool = False) -> str:
    return spread(pool, lambda run: _by_depth(run, words, measure, untrained).get(1.0), number)


def findings(comparison: Comparison) -> list[str]:
    if not (pools := _pools(comparison)):
        return []
    words = common_window(pools)
    sentences = [
        f"For {pool.label}, the top layer's mean area over {words} words is "
        f"{_top(pool, words, 'area')}"
        + (
            f", against {_top(pool, words, 'area', untrained=True)} untrained."
            if any("untrained" in run.fact("conditions") for run in pool.runs.values())
            else ". It has no untrained control."
        )
        for pool in pools
    ]
    if len({run.fact("trials", "fingerprint") for run in runs_of(pools)}) > 1:
        sentences.append(
            "The trials or their windows differ. To read the same sentences, give every analysis "
            "one stimuli.jsonl: analysis.condition=stimuli analysis.stimuli=FILE"
        )
    return sentences


def side_table(comparison: Comparison) -> Listing:
    if not (pools := _pools(comparison)):
        return Listing("", pd.DataFrame())
    words = common_window(pools)

    def row(pool: Pool) -> dict[str, Any]:
        return {
            "": pool.label,
            "layers": spread(pool, lambda run: len(run.fact("widths")), count),
            "trials": spread(pool, lambda run: run.fact("trials", "count"), count),
            "tokens to a word": spread(pool, _tokens_per_word, figures),
            **{
                f"{measure}{', untrained' * untrained}": _top(pool, words, measure, untrained)
                for measure in _MEASURES
                for untrained in (False, True)
            },
        }

    return Listing(f"The top layer, over {words} words", pd.DataFrame(map(row, pools)))


SECTION: Section[Comparison] = Section(
    "Side by side", [side_by_side_depth, side_by_side_distance], findings, [side_table]
)
