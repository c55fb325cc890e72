"""The explorer's list at each earlier step, and a unit's course over training."""

import pandas as pd

from lm_dynamics.analyses.over_training.tables import OVER_TRAINING
from lm_dynamics.analyses.timescales.explorer import LISTED
from lm_dynamics.core.results import Tables
from lm_dynamics.report.explorer import UnitView


def _earlier(units: pd.DataFrame, _: Tables) -> pd.DataFrame:
    units = units[units["step"] < units["step"].max()].sort_values(["step", "unit"])
    return units[["step", *LISTED]].dropna(axis=1, how="all")


VIEW = UnitView(
    __file__,
    {OVER_TRAINING: _earlier},
    lambda results: {"steps": sorted(results.distinct(OVER_TRAINING, "step"))},
)
