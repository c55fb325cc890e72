"""Models that cannot be analysed, refused by what they are."""

import re
from collections.abc import Mapping

from torch import Tensor

from lm_dynamics.checkpoints.inventory import Inventory, listed
from lm_dynamics.errors import CheckpointError

_ONLY = "Only left-to-right LSTMs, GRUs and plain RNNs can be analysed."
_ATTENTION = re.compile(r"attn|attention|in_proj_weight|transformer|\b[qkv]_proj", re.IGNORECASE)
_BACKWARD_PART = re.compile(r"_reverse$|(^|[._])(backward|bwd)[._].*weight_hh", re.IGNORECASE)
_QRNN = re.compile(r"rnns\.\d+\.(layers\.\d+\.)?linear\.weight|qrnn", re.IGNORECASE)


def refuse_other_kinds(found: Inventory) -> None:
    """Raise for a transformer, a QRNN, or recurrent layers with options that we do not compute."""
    names = list(found.tensors)
    if not any("weight_hh" in name for name in names):
        if attention := list(filter(_ATTENTION.search, names)):
            raise CheckpointError(f"it is a transformer (it has {attention[0]}).\n{_ONLY}")
        if quasi := list(filter(_QRNN.search, [*names, *found.modules.values()])):
            raise CheckpointError(
                f"it is a QRNN (it has {quasi[0]}), which has no recurrent weights.\n{_ONLY}"
            )
    if backward := list(filter(_BACKWARD_PART.search, names)):
        raise CheckpointError(
            f"it is bidirectional (it has {backward[0]}), so its states see the future.\n{_ONLY}"
        )
    if projections := [name for name in names if "weight_hr_l" in name]:
        raise CheckpointError(
            f"its LSTM projects the state that it feeds back (proj_size: {listed(projections)}), "
            "so its units have no direct connections.\nOnly an LSTM without one can be analysed."
        )
    for module, kind in found.modules.items():
        if ".quantized." in kind:
            raise CheckpointError(f"{module} is quantised.\nPass the model as it was before that.")
        if found.values.get(f"{module}.max_norm") and "Embedding" in kind:
            raise CheckpointError(
                f"{module} rescales its rows as it is used (max_norm), which we do not.\n"
                "Renormalise the weights once, and pass the state dict."
            )


def refuse_nan(weights: Mapping[str, Tensor]) -> None:
    if broken := [name for name, weight in weights.items() if not weight.float().isfinite().all()]:
        raise CheckpointError(
            f"there are NaN or infinite weights in {listed(broken)}: training diverged, or the "
            "file is damaged.\nUse an earlier checkpoint."
        )
