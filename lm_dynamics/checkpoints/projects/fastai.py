"""fastai's AWD-LSTM. Its text conventions follow from its vocabulary; its layout needs one hint."""

import re
from typing import Any

from lm_dynamics.checkpoints.inventory import Inventory
from lm_dynamics.checkpoints.project import Project

_SECOND_NAME = re.compile(r"encoder_(dp\.emb|with_dropout\.embed)\.weight$")


def _settings(found: Inventory) -> dict[str, Any]:
    # Embedding dropout holds the embedding again, which would pass for a tied decoder in a file
    # of the encoder alone. Line breaks are tokens of their text, but end nothing.
    return {"ignore": tuple(filter(_SECOND_NAME.search, found.tensors)), "eos": "none"}


PROJECT = Project("fastai", lambda found: any(map(_SECOND_NAME.search, found.tensors)), _settings)
