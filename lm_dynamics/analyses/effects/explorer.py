"""A unit's effect on minimal pairs, on its page of the explorer."""

import pandas as pd

from lm_dynamics.analyses.effects.tables import EFFECTS_OVER_TRAINING, UNIT_EFFECTS
from lm_dynamics.core.results import Tables
from lm_dynamics.report.explorer import UnitView

_EFFECT = ["unit", "task", "condition", "accuracy", "change", "above_chance"]


def _strongest_first(rows: pd.DataFrame, _: Tables) -> pd.DataFrame:
    rows = rows.sort_values(["unit", "confirmed", "change"], ascending=[True, False, True])
    return rows[[*_EFFECT, "z", "confirmed"]].round(3)


VIEW = UnitView(
    __file__,
    {
        UNIT_EFFECTS: _strongest_first,
        EFFECTS_OVER_TRAINING: lambda rows, _: rows[["step", *_EFFECT, "p"]],
    },
    ranked={UNIT_EFFECTS: "effects"},
)
