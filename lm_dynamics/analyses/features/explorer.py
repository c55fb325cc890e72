"""What a unit tracks, and where it is highest and lowest, on its page of the explorer."""

import pandas as pd

from lm_dynamics.analyses.features import tables
from lm_dynamics.analyses.features.report import CLOSE, ranked
from lm_dynamics.core.results import Tables
from lm_dynamics.report.explorer import UnitView

_SCORES = ["unit", "feature", "score", "control", "selective", "correlation"]


def _strongest_first(rows: pd.DataFrame, _: Tables) -> pd.DataFrame:
    """`tracked` marks a feature that the findings would say that the unit tracks."""
    rows = rows.assign(tracked=rows["selective"].astype(bool) & (rows["strength"] >= CLOSE))
    return ranked(rows)[[*_SCORES, "within_word", "beyond_word", "tracked"]].round(3)


VIEW = UnitView(
    __file__,
    {
        tables.UNIT_FEATURES: _strongest_first,
        tables.UNIT_PASSAGES: lambda rows, _: rows.drop(columns="layer"),
        tables.FEATURES_OVER_TRAINING: lambda rows, _: rows[["step", *_SCORES]].round(3),
    },
    ranked={tables.UNIT_FEATURES: "features"},
)
