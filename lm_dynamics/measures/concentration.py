"""The concentration of a vector (Saphra & Lopez), and its correlation with word frequency."""

import math
from typing import NamedTuple, overload

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from scipy.stats import rankdata
from torch import Tensor


@overload
def concentration(x: Tensor) -> Tensor: ...
@overload
def concentration(x: ArrayLike) -> NDArray[np.float64]: ...
def concentration(x: Tensor | ArrayLike) -> Tensor | NDArray[np.float64]:
    """‖x‖₂ / ‖x‖₁: 1/sqrt(d) if all d entries have one size, and 1 if all but one are zero.

    (..., d) -> (...), a tensor for a tensor and a NumPy array otherwise. NaN for a zero vector.

    >>> concentration([[1, 1, 1, 1], [0, 3, 0, 0]]).tolist()
    [0.5, 1.0]
    """
    if not isinstance(x, Tensor):
        # The empty index makes one vector's answer a number, which `round` and JSON accept.
        return concentration(torch.from_numpy(np.array(x, dtype=np.float64))).numpy()[()]
    size = x.to(torch.promote_types(x.dtype, torch.float32)).abs()
    # Scaled first: the squares of a well-predicted word's gradient would underflow.
    size = size / size.amax(dim=-1, keepdim=True)
    return size.square().sum(dim=-1).sqrt() / size.sum(dim=-1)


Values = NDArray[np.float64]


class FrequencyCorrelation(NamedTuple):
    """NaN where undefined: too few types, or one side does not vary."""

    spearman: float
    pearson: float  # on log frequency
    types: int


def frequency_correlation(
    values: Values, frequencies: Values, lengths: Values | None = None
) -> FrequencyCorrelation:
    """Correlate the types whose value is defined. Word `lengths`, if given, are partialled out."""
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
