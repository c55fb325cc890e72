"""What the explorer and W&B get of the windows."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from lm_dynamics.analyses.windows import tables
from lm_dynamics.analyses.windows.tables import HEAD_WINDOWS, WINDOW_LAYERS, WINDOWS
from lm_dynamics.analyses.windows.verdicts import studied_row
from lm_dynamics.core.results import Tables
from lm_dynamics.measures.windows import FAINTEST
from lm_dynamics.pipeline.analysis import Logged
from lm_dynamics.report.dashboard import ANY_LAYER, metric_key
from lm_dynamics.report.explorer import LayerData, UnitView

_SHOWN = ["step", "unit", "peak", "better_fit", "time_constant"]
_SHOWN += [f"{name}{end}" for name in ("far", "exponent") for end in ("", "_low", "_high")]


def _shown(rows: pd.DataFrame, _: Tables) -> pd.DataFrame:
    return rows[_SHOWN].round(4)


def _arrays(results: Tables, layer: int, _: bool, kind: str) -> LayerData:
    """As logarithms, since a value is packed into one byte."""
    site = "head" if kind == "head" else results.about.state
    if (curves := results.array(tables.UNIT_WINDOWS, f"{site}_{layer}")) is None:
        return {}
    means = results.last_rows(tables.WINDOW_CURVES)
    means = means[(means["site"] == site) & (means["layer"] == layer)].sort_values("distance")
    means = means[["control"]].assign(logarithm=np.log10(means["window"].clip(lower=FAINTEST)))
    return {"window": np.log10(curves.clip(FAINTEST)), "window_means": means}


VIEW = UnitView(
    __file__,
    {WINDOWS: _shown, HEAD_WINDOWS: _shown},
    lambda results: {"windowTokens": results.token_name, "windowFloor": np.log10(FAINTEST)},
    _arrays,
)

_PANELS = {"exponent": "Exponent of the window", "far": "Far window"}


def _series(results: Tables) -> Iterator[tuple[int, str, float]]:
    for measure in _PANELS:
        for row in results.rows(WINDOW_LAYERS, measure).to_dict("records"):
            key = metric_key("windows", measure, row["layer"], row["site"], row["control"])
            yield row["step"], key, row[measure]


LOGGED = Logged(
    [WINDOW_LAYERS, HEAD_WINDOWS],
    histograms=[(WINDOWS, "windows", list(_PANELS))],
    series=_series,
    numbers=lambda results: {"studied_window": studied_row(results)},
    curves={"Windows": {title: rf"windows/{m}/\w+{ANY_LAYER}" for m, title in _PANELS.items()}},
    panels=["figures/swap_windows"],
)
