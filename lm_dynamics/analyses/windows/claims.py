"""When the studied layer's window takes its shape, and Q6b: is that shape a power law?"""

from math import log2, nan

import numpy as np
import pandas as pd

from lm_dynamics.analyses.windows.tables import UNTRAINED, WINDOW_CURVES, WINDOW_LAYERS
from lm_dynamics.analyses.windows.verdicts import studied_row
from lm_dynamics.core.results import Tables
from lm_dynamics.measures.windows import FAINTEST, misfits
from lm_dynamics.pipeline.claims import ClaimPart, Followed, Gate, Measured, Sign
from lm_dynamics.report.gains import Gain


def _exponents(run: Tables) -> Measured | None:
    row = studied_row(run) if len(run.rows(WINDOW_LAYERS)) else {}
    return Measured(row["exponent"], row["untrained_exponent"]) if row else None


SHAPE = Gate(
    "gate-window",
    "a window whose exponent clearly differs from an untrained model's",
    _exponents,
    lambda run, _: bool(studied_row(run)["learned"]),
)


def _curve(run: Tables) -> pd.Series:
    where = {"site": run.about.state, "layer": run.studied_layer, "control": ""}
    return run.rows(WINDOW_LAYERS, "exponent", **where).set_index("step")["exponent"].sort_index()


def _onset(run: Tables) -> float:
    """A transformer's window starts flat and an LSTM's steep, so the change has either sign."""
    if len(curve := _curve(run)) < 2:
        return nan
    return Gain(curve * np.sign(curve.iloc[-1] - curve.iloc[0]), True).reached(0.5)


def _better_fit(run: Tables) -> Measured | None:
    """The fits are those of `better_fit` in window_layers.csv."""
    rows = run.rows(WINDOW_CURVES, site=run.about.state, layer=run.studied_layer)

    def log_ratio(control: str) -> float:
        last = rows[(rows["step"] == rows["step"].max()) & (rows["control"] == control)]
        if last.empty:
            return nan
        distances = last["distance"].to_numpy(int)
        curve = np.zeros(distances.max() + 1)  # a distance that is left at 0 is not fitted
        curve[distances] = last["window"]
        power_law, exponential = (each.item() + FAINTEST**2 for each in misfits(curve[None]))
        return log2(exponential / power_law)

    return Measured(log_ratio(""), log_ratio(UNTRAINED)) if len(rows) else None


PARTS = [
    SHAPE,
    Followed("the window's shape", _curve, _onset, SHAPE.name),
    ClaimPart(
        "Q6b",
        "log2 of an exponential's squared error on the layer's mean window, over a power law's",
        _better_fit,
        Sign(1, "a power law", "an exponential", "both fit alike"),
        "an untrained model",
        gates=(SHAPE.name,),
    ),
]
