"""What the explorer gets of each direction."""

import numpy as np
import pandas as pd

from lm_dynamics.analyses.directions import tables
from lm_dynamics.analyses.directions.report import GROUP_NAMES, group_curves
from lm_dynamics.analyses.features import explorer as features
from lm_dynamics.analyses.features.tables import UNIT_FEATURES, UNIT_PASSAGES
from lm_dynamics.core.results import Tables
from lm_dynamics.report.explorer import LayerData, UnitView


def _curves(results: Tables, layer: int, *_: object) -> LayerData:
    """A row for each direction, and then the mean of each group that they are compared with."""
    data: LayerData = {}
    for measure in ("difference", "window"):
        if curves := group_curves(results, measure, layer):
            own = [row for kind in ("slow", "fast") for row in curves.pop(kind, ())]
            names = [*range(len(own)), *(GROUP_NAMES[group] for group in curves)]
            rows = np.array([*own, *(each.mean(0) for each in curves.values())]).tolist()
            data[f"direction_{measure}"] = pd.DataFrame({"name": names, "values": rows})
    return data


VIEW = UnitView(
    __file__,
    {
        tables.DIRECTIONS: lambda rows, _: rows,
        tables.COSTS: lambda rows, _: rows,
        tables.FEATURES: features.VIEW.tables[UNIT_FEATURES],
        tables.PASSAGES: features.VIEW.tables[UNIT_PASSAGES],
    },
    lambda results: {
        "directionPositions": results.array(tables.ARRAYS, "positions"),
        "tokenName": results.token_name,
    },
    _curves,
)
