"""What W&B gets of the map."""

from lm_dynamics.analyses.timescales import tables
from lm_dynamics.analyses.timescales.maps import layer_row
from lm_dynamics.pipeline.analysis import Logged

UNIT_MEASURES = ("half_time", "area", "strong_projections")
LOGGED = Logged(
    [tables.UNITS, tables.LAYERS, tables.CORRELATIONS, tables.CONDITION_COMPARISON],
    histograms=[(tables.UNITS, "histograms", UNIT_MEASURES)],
    numbers=lambda results: {"studied_layer": layer_row(results)},
    panels=["figures/timescale_distribution", "tables/units"],
)
