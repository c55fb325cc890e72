"""Every file that a command writes. docs/generate_tables.py makes docs/tables.md from these."""

# isort: off
from lm_dynamics.store.outputs.training import *  # noqa: F403
from lm_dynamics.store.outputs.maps import *  # noqa: F403
from lm_dynamics.store.outputs.ablation import *  # noqa: F403
from lm_dynamics.store.outputs.pairs import *  # noqa: F403
from lm_dynamics.store.outputs.features import *  # noqa: F403
from lm_dynamics.store.outputs.context import *  # noqa: F403
from lm_dynamics.store.outputs.claims import *  # noqa: F403
from lm_dynamics.store.schema import Table

ALL = [value for value in list(globals().values()) if isinstance(value, Table)]
