"""Chien, Zhang & Honey's claims on timescales: C1 to C5, and C9 as far as it is about them."""

from functools import partial
from math import inf, nan

import pandas as pd

from lm_dynamics.analyses.timescales.maps import layer_row
from lm_dynamics.analyses.timescales.tables import CONDITION_COMPARISON, CONDITIONS, LAYERS
from lm_dynamics.core.results import Tables
from lm_dynamics.pipeline.claims import (
    CHAR_LSTM,
    GRUS,
    LSTMS,
    NOT_RECURRENT,
    WORD_LSTM,
    Above,
    Below,
    ClaimPart,
    Measured,
    less_control,
)
from lm_dynamics.study.gates import LEAST_LONG, LONG_UNITS, NGRAM

_MAPPED = (*LSTMS, NOT_RECURRENT)  # a GRU has a claim of its own
_UNTRAINED = "an untrained model"
_CHANCE_MAP = "an untrained model's map against the main one"


def _onset_gap(run: Tables) -> Measured | None:
    if not (top := max(run.distinct(LAYERS, "layer"), default=0)):
        return None

    def gap(condition: str | None) -> float:
        lowest, highest = (layer_row(run, condition, n).get("onset_r", nan) for n in (0, top))
        return lowest - highest

    return Measured(gap(None), gap("untrained"))


def _share(run: Tables, column: str) -> Measured | None:
    if run.rows(LAYERS).empty:
        return None
    return Measured(*(layer_row(run, name).get(column, nan) for name in (None, "untrained")))


def _long_beyond_untrained(run: Tables) -> Measured | None:
    """An untrained transformer's curves are flat after the onset, so its share is left out."""
    if (found := _share(run, "share_long")) is None:
        return None
    return (
        Measured(found.value - found.control, found.control)
        if run.is_recurrent
        else Measured(found.value)
    )


def _agreement(run: Tables, pairs: list[tuple[str, str | None]], measure: str) -> Measured | None:
    """r between the first pair of conditions that was run. None stands for the main condition."""

    def r(condition: str, reference: str | None) -> float | None:
        where = {"condition": condition, "reference": reference or run.fact("condition")}
        row = run.row(CONDITION_COMPARISON, layer=run.studied_layer, measure=measure, **where)
        return row.get("r")

    found = [value for pair in pairs if (value := r(*pair)) is not None]
    chance = r("untrained", None)
    return Measured(found[0], nan if chance is None else chance) if found else None


def _units(run: Tables, condition: str) -> pd.DataFrame:
    return run.rows(CONDITIONS, condition=condition, layer=run.studied_layer)


def _reset(run: Tables) -> Measured | None:
    both = [_units(run, condition) for condition in ("sentence", run.fact("condition"))]
    if both[0].empty or run.fact("condition") == "sentence":
        return None
    counted = (units[units["speed"] != ""] for units in both)
    return Measured(*((units["timescale"] <= 1).mean() for units in counted))


def _fall_in_area(run: Tables) -> Measured | None:
    if _reset(run) is None:
        return None
    after_stop, main = (_units(run, c)["area"].mean() for c in ("sentence", run.fact("condition")))
    return Measured(1 - after_stop / main)


def _slower_when_replaced(run: Tables) -> Measured | None:
    """Counted both ways, since a unit that is picked for being long in one map is likely to be
    shorter in the other."""
    replaced, shuffled = (_units(run, c) for c in (run.fact("condition"), "shuffled"))
    if shuffled.empty or not run.fact("resamples"):
        return None
    replaced, shuffled = replaced.set_index("unit"), shuffled.set_index("unit")

    def bound(units: pd.DataFrame, side: str) -> pd.Series:
        too_slow_to_fit = (units["speed"] == "long") & units["timescale"].isna()
        return units[side].mask(too_slow_to_fit, inf)

    def slower(one: pd.DataFrame, other: pd.DataFrame) -> float:
        apart = bound(one, "ci_low") > bound(other, "ci_high")
        return float(((one["speed"] == "long") & apart).mean())

    reverse = slower(shuffled, replaced)
    return Measured(slower(replaced, shuffled) - reverse, reverse)


def _same_map(
    name: str, between: str, pairs: list[tuple[str, str | None]], published: str
) -> list[ClaimPart]:
    by_measure = {"half_time": name, "area": f"{name[:2]}-{name[2]}-area"}
    return [
        ClaimPart(
            part,
            f"r of {measure.replace('_', '-')} between {between}",
            partial(_agreement, pairs=pairs, measure=measure),
            Above(0.5, 0.5),
            _CHANCE_MAP,
            {WORD_LSTM: published} if part == name else "",
            _MAPPED,
            gates=() if part == name else (NGRAM.name,),  # an untrained model's map is stable too
        )
        for measure, part in by_measure.items()
    ]


_GAP = "r at the onset, bottom layer less top"
_SHORT, _LONG = (partial(_share, column=f"share_{speed}") for speed in ("short", "long"))
_MOST, _FEW = Above(0.5, 0.5), Below(0.25, 0.25)
PARTS = [
    ClaimPart("C1a", _GAP, _onset_gap, Above(0, 0.05), _UNTRAINED, {WORD_LSTM: "0.37"}, _MAPPED),
    ClaimPart(
        "C1-learned",
        f"{_GAP}, less the control's",
        less_control(_onset_gap),
        Above(0, 0.05),
        _UNTRAINED,
    ),
    ClaimPart(
        "C2a",
        "share of short units",
        _SHORT,
        _MOST,
        _UNTRAINED,
        {WORD_LSTM: "0.70", CHAR_LSTM: "0.63"},
        _MAPPED,
    ),
    ClaimPart(
        "C2b",
        "share of long units",
        _LONG,
        _FEW,
        _UNTRAINED,
        {WORD_LSTM: "0.13", CHAR_LSTM: "under 0.15"},
        _MAPPED,
        rests_on=("C2-learned",),
        gates=(LONG_UNITS.name,),
    ),
    ClaimPart(
        "C2-learned",
        "share of long units, in a recurrent model less the control's",
        _long_beyond_untrained,
        Above(0, LEAST_LONG),
        _UNTRAINED,
    ),
    *_same_map("C3a", "two texts", [("second_text", None)], "0.82"),
    *_same_map(
        "C3b",
        "splits at a conjunction and at a position",
        [("second_text_position", "second_text"), ("position", None)],
        "0.83",
    ),
    ClaimPart(
        "C4a",
        "share of units with a timescale of 0 or 1 after a full stop",
        _reset,
        _MOST,
        "the main condition",
        {WORD_LSTM: "most"},
        _MAPPED,
        rests_on=("C4-reset",),
        gates=(LONG_UNITS.name,),
    ),
    ClaimPart(
        "C4-reset",
        "relative fall in mean area after a full stop, against the main condition",
        _fall_in_area,
        Above(0, 0.1),
        kinds=_MAPPED,
    ),
    *_same_map("C5a", "replaced and shuffled context", [("shuffled", None)], "much the same"),
    ClaimPart(
        "C5b",
        "share of units that are long and clearly slower with replaced context, less the control",
        _slower_when_replaced,
        Above(0, 0.01),
        "the same with shuffled context",
        {WORD_LSTM: "a few"},
        _MAPPED,
        gates=(LONG_UNITS.name,),
    ),
    ClaimPart("C9a", _GAP, _onset_gap, Above(0, 0.05), _UNTRAINED, "as in the LSTM", GRUS),
    ClaimPart("C9b", "share of short units", _SHORT, _MOST, _UNTRAINED, "most", GRUS),
    ClaimPart(
        "C9c",
        "share of long units",
        _LONG,
        _FEW,
        _UNTRAINED,
        "few",
        GRUS,
        rests_on=("C2-learned",),
        gates=(LONG_UNITS.name,),
    ),
    ClaimPart(
        "C9d",
        "share of short units, less the control",
        _SHORT,
        Above(0, 0.05),
        "an LSTM that is otherwise the same",
        "more than the LSTM",
        GRUS,
        against_lstm="C2a",
    ),
]
