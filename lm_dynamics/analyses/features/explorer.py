"""What a unit tracks, and where it is highest and lowest, on its page of the explorer."""

import pandas as pd

from lm_dynamics.analyses.features import tables
from lm_dynamics.analyses.features.report import CLOSE, ranked, tracks
from lm_dynamics.core.results import Tables
from lm_dynamics.report.explorer import UnitView

_SCORES = ["unit", "feature", "score", "control", "selective", "correlation"]


def _strongest_first(rows: pd.DataFrame, _: Tables) -> pd.DataFrame:
    """`tracked` marks a feature that the findings would say that the unit tracks, and `said` is
    what they would say of its strongest."""
    rows = ranked(rows).reset_index(drop=True)
    is_selective = rows["selective"].astype(bool)
    strongest = rows[is_selective].drop_duplicates("unit")
    said = pd.Series(map(tracks, strongest.to_dict("records")), strongest.index, object)
    rows = rows.assign(tracked=is_selective & (rows["strength"] >= CLOSE), said=said)
    return rows[[*_SCORES, "within_word", "beyond_word", "tracked", "said"]].round(3)


VIEW = UnitView(
    __file__,
    {
        tables.UNIT_FEATURES: _strongest_first,
        tables.UNIT_PASSAGES: lambda rows, _: rows.drop(columns="layer"),
        tables.FEATURES_OVER_TRAINING: lambda rows, _: rows[["step", *_SCORES]].round(3),
    },
    ranked={tables.UNIT_FEATURES: "features"},
)
