"""A unit's effect on minimal pairs, on its page of the explorer."""

import pandas as pd

from lm_dynamics.analyses.effects.tables import EFFECTS_OVER_TRAINING, UNIT_EFFECTS
from lm_dynamics.core.results import Tables
from lm_dynamics.report.explorer import UnitView

_CELL = ["task", "condition"]
_EFFECT = ["unit", *_CELL, "pairs", "intact", "accuracy", "change", "above_chance"]


def _with_intact(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.assign(intact=rows["accuracy"] - rows["change"])


def _strongest_first(rows: pd.DataFrame, _: Tables) -> pd.DataFrame:
    rows = rows.sort_values(["unit", "confirmed", "change"], ascending=[True, False, True])
    return _with_intact(rows)[[*_EFFECT, "z", "confirmed"]].round(4)


def _by_step(rows: pd.DataFrame, results: Tables) -> pd.DataFrame:
    """These rest on the second half of the swept pairs."""
    swept = results.rows(UNIT_EFFECTS).drop_duplicates(_CELL)[[*_CELL, "pairs"]]
    rows = _with_intact(rows.merge(swept, "left", _CELL))
    return rows.assign(pairs=rows["pairs"] - rows["pairs"] // 2)[["step", *_EFFECT, "p"]]


VIEW = UnitView(
    __file__,
    {UNIT_EFFECTS: _strongest_first, EFFECTS_OVER_TRAINING: _by_step},
    ranked={UNIT_EFFECTS: "effects"},
)
