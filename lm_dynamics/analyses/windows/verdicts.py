"""Whether a layer's window was learned, and since when. Findings, figures and comparisons use this.

Only its shape counts. An untrained transformer's window is flat, at a height that depends on the
length of the context and the size of the first weights.
"""

from typing import Any

import numpy as np
import pandas as pd

from lm_dynamics.analyses.windows.tables import UNTRAINED, WINDOW_LAYERS
from lm_dynamics.core.results import Tables
from lm_dynamics.measures.statistics import holds_since
from lm_dynamics.report.gains import has_learned

LEAST_GAP = 0.25  # in exponent, and as a share of the larger: small untrained Mambas come close
FLAT = 0.3  # a smaller exponent is called flat


def layer_rows(results: Tables, site: str | None = None) -> pd.DataFrame:
    """Each layer's row at each step, by default for the studied site, beside the control's.

    It is `learned` if its exponent clearly differs from the untrained model's, and from its own at
    step 0 of a series. `since` is the step from which it has differed as it does in the end: early
    in training an LSTM's window grows steeper for a while, before it lengthens.
    """
    rows = results.rows(WINDOW_LAYERS, site=site or results.about.state)
    real = rows[rows["control"] == ""].sort_values(["step", "layer"])
    controls = [rows[rows["control"] == UNTRAINED].set_index("layer")]
    if real["step"].nunique() > 1 and real["step"].iloc[0] == 0:
        controls.append(real[real["step"] == 0].set_index("layer"))
    controls = [each.reindex(real["layer"]).set_axis(real.index) for each in controls]
    learned = np.all([_differs(real, each) for each in controls], 0) & has_learned(results)
    real = real.join(controls[0].add_prefix("untrained_")).assign(learned=learned)
    side = np.sign(real["exponent"] - real["untrained_exponent"]).where(learned, 0)
    holds = learned & (side == side.groupby(real["layer"]).transform("last"))
    since = {n: holds_since(s, holds[s.index]) for n, s in real.groupby("layer")["step"]}
    return real.assign(since=real["layer"].map(since).astype(float))


def last_rows(results: Tables, site: str | None = None) -> pd.DataFrame:
    """The last snapshot's, of the layers that have a window."""
    rows = layer_rows(results, site)
    return rows[(rows["step"] == rows["step"].max()) & rows["exponent"].notna()]


def studied_row(results: Tables) -> dict[Any, Any]:
    """The studied layer's last row, or that of the highest layer that has a window, or {}."""
    rows = {row["layer"]: row for row in last_rows(results).to_dict("records")}
    return rows.get(results.studied_layer) or rows.get(max(rows, default=0), {})


def _differs(rows: pd.DataFrame, control: pd.DataFrame) -> "pd.Series[bool]":
    above = rows["exponent_low"] > control["exponent_high"]
    below = rows["exponent_high"] < control["exponent_low"]
    gap = (rows["exponent"] - control["exponent"]).abs()
    larger = np.maximum(rows["exponent"], control["exponent"]).clip(1)
    return (above | below) & (gap >= LEAST_GAP * larger)
