"""A unit's connections, and the graph on the explorer's map."""

import pandas as pd

from lm_dynamics.analyses.connectivity import tables
from lm_dynamics.analyses.connectivity.claims import threshold
from lm_dynamics.core.results import Tables
from lm_dynamics.report.explorer import UnitView

_PROJECTION = ["source", "target", "gate", "z"]


def _not_strong(weights: pd.DataFrame, results: Tables) -> pd.DataFrame:
    weaker = weights[weights["z"].abs() <= (threshold(results) or 0)]
    return weaker[["unit", "direction", "other", "gate", "z"]].round(2)


VIEW = UnitView(
    __file__,
    {
        tables.PROJECTIONS: lambda rows, _: rows[_PROJECTION].round(2),
        tables.PROJECTIONS_OVER_TRAINING: lambda rows, _: rows[["step", *_PROJECTION]].round(2),
        tables.CONNECTIONS: _not_strong,
        tables.EDGES: lambda rows, _: rows[["source", "target"]],
    },
    lambda results: {"z": threshold(results)},
)
