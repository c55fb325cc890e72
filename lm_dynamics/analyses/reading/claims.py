"""When the fit to reading times is clear, and Q9: does it go on rising, or does it peak?"""

import pandas as pd

from lm_dynamics.analyses.reading.tables import READING
from lm_dynamics.core.results import Tables
from lm_dynamics.pipeline.claims import ClaimPart, Followed, Gate, Measured, Sign
from lm_dynamics.report.gains import LATE, Gain, over_control, to_peak

_LEAST = 0.002  # nats a word; GPT-2 gains about twenty times that


def by_step(results: Tables) -> pd.DataFrame:
    """With whether each gain is `clear`: above nothing, and above its control."""
    rows = results.rows(READING, "gain").set_index("step").sort_index()
    is_large = rows["gain"] - rows["control"].clip(lower=0) > _LEAST
    return rows.assign(clear=is_large & (rows["ci_low"] > 0) & (rows["lead_low"] > 0))


def rise_of(rows: pd.DataFrame) -> Gain:
    margin = rows["gain"] - rows["control"] - rows["lead_low"]
    gain = over_control(rows["gain"], rows["control"], margin, _LEAST)
    return Gain(gain.curve, gain.clear and bool(rows["clear"].iloc[-1]))


def _series(run: Tables) -> pd.DataFrame | None:
    rows = by_step(run)
    return rows if run.training_finished and len(rows) > 2 and rows.index[0] == 0 else None


def _to_peak(run: Tables) -> Gain:
    rows = by_step(run)
    return rise_of(rows.loc[to_peak(rows["gain"]).index])


def _highest(run: Tables) -> Measured | None:
    if (rows := _series(run)) is None:
        return None
    return Measured(*rows[["gain", "control"]].iloc[int(rows["gain"].argmax())])


def _late_change(run: Tables) -> Measured | None:
    """The highest of noisy values is too high. The control shows by about how much."""
    if (rows := _series(run)) is None:
        return None
    gains, is_late = rows[["gain", "control"]], rows.index > LATE[0] * rows.index[-1]
    return Measured(*(gains[is_late].mean() - gains[~is_late].max()))


FIT = Gate(
    "gate-reading",
    "a clear gain on reading times where that gain is highest",
    _highest,
    lambda run, _: _to_peak(run).clear,
)
PARTS = [
    FIT,
    Followed(
        "reading times",
        lambda run: by_step(run)["gain"],
        lambda run: _to_peak(run).reached(0.5),
        FIT.name,
    ),
    ClaimPart(
        "Q9a",
        "mean gain on reading times in the second half of training, less the highest in the first",
        _late_change,
        Sign(_LEAST, "it goes on rising", "it peaks", "it levels off"),
        "the same with shuffled words",
        gates=(FIT.name,),
    ),
]
