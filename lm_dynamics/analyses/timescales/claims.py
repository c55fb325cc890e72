"""Chien, Zhang & Honey's claims on timescales: C1 to C5, and C9 as far as it is about them."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import inf, nan

import pandas as pd

from lm_dynamics.analyses.timescales import maps
from lm_dynamics.analyses.timescales.maps import layer_row, main_condition, too_slow
from lm_dynamics.analyses.timescales.tables import CONDITION_COMPARISON, LAYERS, MapSummary
from lm_dynamics.core.results import Tables
from lm_dynamics.pipeline import claims
from lm_dynamics.pipeline.claims import GRUS, WORD_LSTM, Above, Below, ClaimPart, Gate, Measured

_MAPPED = (*claims.LSTMS, claims.TRAINED_HERE, claims.PRETRAINED)  # a GRU has a claim of its own
LEAST_LONG = 0.01  # a share of a layer's units
_UNTRAINED = "an untrained model"
_Pairs = list[tuple[str, str | None]]  # of conditions; None stands for the main one


def _with_control(run: Tables, column: str, layer: int | None = None) -> Measured:
    return Measured(*(layer_row(run, name, layer).get(column, nan) for name in (None, "untrained")))


def _onset_gap(run: Tables) -> Measured | None:
    if not (top := max(run.distinct(LAYERS, "layer"), default=0)):
        return None
    bottom, highest = (_with_control(run, "onset_r", layer) for layer in (0, top))
    return Measured(bottom.value - highest.value, bottom.control - highest.control)


def _share(run: Tables, column: str) -> Measured | None:
    return _with_control(run, column) if len(run.rows(LAYERS)) else None


def _long_beyond_untrained(run: Tables) -> Measured | None:
    """An untrained transformer's curves are flat after the onset, so its share is no floor."""
    if run.is_recurrent:
        return claims.less_control(_LONG)(run)
    return (share := _LONG(run)) and Measured(share.value)


def _is_gated(run: Tables) -> bool:
    """If a published transformer has no long units, that is not for lack of training."""
    return claims.kind_of(run) != claims.PRETRAINED


def _agreement(run: Tables, pairs: _Pairs, measure: str) -> Measured | None:
    """r between the first pair of conditions that was run."""
    layer = run.studied_layer

    def r(condition: str, reference: str | None) -> float | None:
        where = {"condition": condition, "reference": reference or main_condition(run)}
        return run.row(CONDITION_COMPARISON, layer=layer, measure=measure, **where).get("r")

    values = [value for pair in pairs if (value := r(*pair)) is not None]
    chance = r("untrained", None)
    return Measured(values[0], nan if chance is None else chance) if values else None


def _after_stop(run: Tables, statistic: Callable[[pd.DataFrame], float]) -> Measured | None:
    """The control is the same statistic in the main condition."""
    after, main = (maps.condition_units(run, name) for name in ("sentence", main_condition(run)))
    if after.empty or main_condition(run) == "sentence":
        return None
    return Measured(statistic(after), statistic(main))


def _reset(run: Tables) -> Measured | None:
    return _after_stop(run, lambda units: (units.query("speed != ''")["timescale"] <= 1).mean())


def _fall_in_area(run: Tables) -> Measured | None:
    area = _after_stop(run, lambda units: units["area"].mean())
    return area and Measured(1 - area.value / area.control)


def _slower_when_replaced(run: Tables) -> Measured | None:
    """Counted both ways, since a unit that is picked for being long in one map is likely to be
    shorter in the other."""
    names, about = (main_condition(run), "shuffled"), run.record(MapSummary)
    replaced, shuffled = (maps.condition_units(run, name).set_index("unit") for name in names)
    if shuffled.empty or not (about and about.resamples):
        return None

    def slower(one: pd.DataFrame, other: pd.DataFrame) -> float:
        apart = one["ci_low"].mask(too_slow(one), inf) > other["ci_high"].mask(too_slow(other), inf)
        return float(((one["speed"] == "long") & apart).mean())

    reverse = slower(shuffled, replaced)
    return Measured(slower(replaced, shuffled) - reverse, reverse)


def _same_map(name: str, between: str, pairs: _Pairs, published: str) -> list[ClaimPart]:
    by_measure = {"half_time": name, "area": f"{name[:2]}-{name[2]}-area"}
    return [
        ClaimPart(
            part,
            f"r of {measure.replace('_', '-')} between {between}",
            partial(_agreement, pairs=pairs, measure=measure),
            Above(0.5, 0.5),
            "an untrained model's map against the main one",
            {WORD_LSTM: published} if part == name else "",
            _MAPPED,
            gates=() if part == name else (claims.NGRAM.name,),  # an untrained map is stable too
        )
        for measure, part in by_measure.items()
    ]


_GAP = "r at the onset, bottom layer less top"
_SHORT, _LONG = (partial(_share, column=f"share_{speed}") for speed in ("short", "long"))
_excess_gap = claims.less_control(_onset_gap)
_MOST, _FEW = Above(0.5, 0.5), Below(0.25, 0.25)
_PUBLISHED_SHORT = {WORD_LSTM: "0.70", claims.CHAR_LSTM: "0.63"}
_PUBLISHED_LONG = {WORD_LSTM: "0.13", claims.CHAR_LSTM: "under 0.15"}
LONG_UNITS = Gate(
    "gate-long",
    f"a share of long units {LEAST_LONG:g} above an untrained model's",
    lambda run: _LONG(run) if _is_gated(run) and layer_row(run, "untrained") else None,
    lambda _, share: share.value - share.control >= LEAST_LONG - 1e-9,  # 2 of 200 units is enough
)
_on_long_units = partial(ClaimPart, kinds=_MAPPED, gates=(LONG_UNITS.name,))
_HIERARCHY = ClaimPart(
    "C1a", _GAP, _onset_gap, Above(0, 0.05), _UNTRAINED, {WORD_LSTM: "0.37"}, _MAPPED
)
_MOST_ARE_SHORT = ClaimPart(
    "C2a", "share of short units", _SHORT, _MOST, _UNTRAINED, _PUBLISHED_SHORT, _MAPPED
)
_FEW_ARE_LONG = _on_long_units(
    "C2b", "share of long units", _LONG, _FEW, _UNTRAINED, _PUBLISHED_LONG, rests_on=("C2-learned",)
)
PARTS: list[ClaimPart | Gate] = [
    LONG_UNITS,
    _HIERARCHY,
    ClaimPart("C1-learned", f"{_GAP}, less the control's", _excess_gap, Above(0, 0.05), _UNTRAINED),
    _MOST_ARE_SHORT,
    _FEW_ARE_LONG,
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
    _on_long_units(
        "C4a",
        "share of units with a timescale of 0 or 1 after a full stop",
        _reset,
        _MOST,
        "the main condition",
        {WORD_LSTM: "most"},
        rests_on=("C4-reset",),
    ),
    ClaimPart(
        "C4-reset",
        "relative fall in mean area after a full stop, against the main condition",
        _fall_in_area,
        Above(0, 0.1),
        kinds=_MAPPED,
    ),
    *_same_map("C5a", "replaced and shuffled context", [("shuffled", None)], "much the same"),
    _on_long_units(
        "C5b",
        "share of units that are long and clearly slower with replaced context, less the control",
        _slower_when_replaced,
        Above(0, 0.01),
        "the same with shuffled context",
        {WORD_LSTM: "a few"},
    ),
    replace(_HIERARCHY, name="C9a", published="as in the LSTM", kinds=GRUS),
    replace(_MOST_ARE_SHORT, name="C9b", published="most", kinds=GRUS),
    replace(_FEW_ARE_LONG, name="C9c", published="few", kinds=GRUS),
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
