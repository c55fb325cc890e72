"""When a model passes through each n-gram phase, for Q5b and Q5c."""

from functools import partial
from math import nan

import numpy as np
import pandas as pd

from lm_dynamics.analyses.ngrams.report import approach
from lm_dynamics.analyses.ngrams.tables import CORRELATION
from lm_dynamics.core.results import Tables
from lm_dynamics.pipeline.claims import Followed, Gate, Measured

_LEAST_FALL = 0.01  # in r


def _curve(run: Tables, order: int) -> pd.Series:
    return run.curve(CORRELATION, None, str(order))


def _peak(run: Tables, order: int) -> float:
    """The top of a parabola in log step, since two phases can peak between the same snapshots."""
    if not approach(run, order).clear:
        return nan
    curve = _curve(run, order)
    around = curve.iloc[(top := int(curve.argmax())) - 1 : top + 2]
    if len(around) < 3 or around.index[0] == 0:
        return float(curve.index[top])
    square, slope, _ = np.polyfit(np.log(around.index), around, 2)
    return float(np.exp(-slope / (2 * square)))


def _passed(name: str, order: int) -> Gate:
    def fall(run: Tables) -> Measured | None:
        curve = _curve(run, order)
        return Measured(curve.max(), curve.iloc[-1]) if len(curve) > 2 and 0 in curve else None

    return Gate(
        f"gate-{name}",
        f"a clear peak in likeness to the {name} model, {_LEAST_FALL:g} above its last value",
        fall,
        lambda run, r: approach(run, order).clear and r.value - r.control >= _LEAST_FALL,
    )


PARTS = [
    _passed("unigram", 1),
    _passed("bigram", 2),
    *(
        Followed(f"the {name} phase", partial(_curve, order=n), partial(_peak, order=n))
        for n, name in enumerate(["unigram", "bigram", "trigram"], 1)
    ),
]
