"""What the explorer and W&B get of each snapshot's map."""

from collections.abc import Iterator

import pandas as pd

from lm_dynamics.analyses.over_training.tables import OVER_TRAINING, OVER_TRAINING_LAYERS
from lm_dynamics.analyses.timescales.explorer import LISTED, UNIT_MEASURES
from lm_dynamics.core.results import Tables
from lm_dynamics.pipeline.analysis import Logged
from lm_dynamics.report.dashboard import ANY_LAYER, metric_key
from lm_dynamics.report.explorer import UnitView


def _earlier(units: pd.DataFrame, _: Tables) -> pd.DataFrame:
    units = units[units["step"] < units["step"].max()].sort_values(["step", "unit"])
    return units[["step", *LISTED]].dropna(axis=1, how="all")


VIEW = UnitView(
    __file__,
    {OVER_TRAINING: _earlier},
    lambda results: {"steps": sorted(results.distinct(OVER_TRAINING, "step"))},
)


_PANELS = {
    "share_long": "Share of long units",
    "mean_area": "Mean area",
    "final_r_area": "Against the final map",
    "controllers": "Controllers",
}
_CURVES = {title: f"timescales/{measure}{ANY_LAYER}" for measure, title in _PANELS.items()}


def _series(results: Tables) -> Iterator[tuple[int, str, float]]:
    for measure in (*_PANELS, "strong_projections"):
        for row in results.rows(OVER_TRAINING_LAYERS, measure).to_dict("records"):
            yield row["step"], metric_key("timescales", measure, row["layer"]), row[measure]


LOGGED = Logged(
    histograms=[(OVER_TRAINING, "timescales", UNIT_MEASURES)],
    series=_series,
    curves={"Timescales over training": _CURVES},
)
