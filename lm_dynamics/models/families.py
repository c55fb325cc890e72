"""The families of networks that are trained here, by the names that checkpoints give them."""

from typing import TYPE_CHECKING, Any

from lm_dynamics.core.errors import SettingError
from lm_dynamics.models.huggingface.plain import imported
from lm_dynamics.models.protocol import Network
from lm_dynamics.models.recurrent.cells import CELLS
from lm_dynamics.models.recurrent.network import RecurrentNetwork
from lm_dynamics.models.settings import CONTEXT, ModelSettings
from lm_dynamics.models.trainable import Trainable

if TYPE_CHECKING:
    from lm_dynamics.models.huggingface.body import Body

FAMILIES: dict[str, type[Trainable]] = {RecurrentNetwork.family: RecurrentNetwork}
REGISTRIES: tuple[dict[str, Any], ...] = FAMILIES, CELLS
"""A user's script may add classes to these, which the other training processes then need."""


def family_named(name: str) -> type[Trainable] | None:
    return _body() if name == "transformers" else FAMILIES.get(name)


def family_of(settings: ModelSettings) -> type[Trainable]:
    if settings.family:
        return _body()
    kinds = {each: family for family in FAMILIES.values() for each in family.config_class.kinds()}
    if settings.cell not in kinds:
        raise SettingError(
            f"model.cell={settings.cell} is not a kind of cell.\n"
            f"Choose from: {', '.join(kinds)}. Or train model=transformer or model=mamba."
        )
    return kinds[settings.cell]


def to_fine_tune(network: Network, context: int | None) -> Network:
    """A `transformers` model as a `Trainable` that reads `context` tokens. Any other as it is."""
    if not hasattr(network, "anatomy"):
        return network
    own = network.max_context or CONTEXT
    usual = own if isinstance(network, Trainable) else min(own, CONTEXT)
    return _body().adopting(network, context or usual)  # type: ignore[arg-type]


def _body() -> "type[Body]":
    """Imported when it is needed, since `transformers` is an extra and takes seconds to load."""
    imported("A transformer or Mamba")
    from lm_dynamics.models.huggingface.body import Body

    return Body
