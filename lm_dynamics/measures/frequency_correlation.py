"""How a measure of word types goes with their frequency."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.stats import rankdata

Values = NDArray[np.float64]


class FrequencyCorrelation(NamedTuple):
    """NaN where undefined: too few types, or one side does not vary."""

    spearman: float
    pearson: float  # on log frequency
    types: int


def frequency_correlation(
    values: Values, frequencies: Values, lengths: Values | None = None
) -> FrequencyCorrelation:
    """Over the types whose value is defined; given `lengths`, those are partialled out."""
    columns = [values, np.log(frequencies)] + ([] if lengths is None else [lengths])
    table = np.column_stack(columns)[np.isfinite(values)]  # (types, 2 or 3)
    if len(table) <= len(columns):
        return FrequencyCorrelation(math.nan, math.nan, len(table))
    return FrequencyCorrelation(_partial(rankdata(table, axis=0)), _partial(table), len(table))


def _partial(table: Values) -> float:
    """Pearson's r between the first two columns, once any others are regressed out of both."""
    pair = table[:, :2]
    design = np.column_stack([np.ones(len(table)), table[:, 2:]])
    residuals = pair - design @ np.linalg.lstsq(design, pair, rcond=None)[0]
    sizes = np.linalg.norm(residuals, axis=0)
    if (sizes <= 1e-10 * np.linalg.norm(pair, axis=0)).any():  # only rounding error is left
        return math.nan
    return float(np.clip(residuals[:, 0] @ residuals[:, 1] / sizes.prod(), -1, 1))
