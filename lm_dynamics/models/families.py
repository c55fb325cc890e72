"""The families of networks that are trained here, by the names that checkpoints give them."""

from typing import Any

from lm_dynamics.core.errors import SettingError
from lm_dynamics.models.recurrent.cells import CELLS
from lm_dynamics.models.recurrent.network import RecurrentNetwork
from lm_dynamics.models.trainable import Trainable

FAMILIES: dict[str, type[Trainable]] = {RecurrentNetwork.family: RecurrentNetwork}
REGISTRIES: tuple[dict[str, Any], ...] = FAMILIES, CELLS
"""A user's script may add classes to these, which the other training processes then need."""


def family_of(kind: str) -> type[Trainable]:
    kinds = {each: family for family in FAMILIES.values() for each in family.config_class.kinds()}
    if kind not in kinds:
        raise SettingError(
            f"model.cell={kind} is not a kind of cell.\nChoose from: {', '.join(kinds)}."
        )
    return kinds[kind]
