"""How few cells carry a vector (Saphra & Lopez)."""

from typing import overload

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor


@overload
def concentration(x: Tensor) -> Tensor: ...
@overload
def concentration(x: ArrayLike) -> NDArray[np.float64]: ...
def concentration(x: Tensor | ArrayLike) -> Tensor | NDArray[np.float64]:
    """How few cells carry each vector, ‖x‖₂ / ‖x‖₁: 1/sqrt(d) if all alike, 1 if only one.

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
