"""The measures of similarity, and the tables of one model's layers against another's."""

from lm_dynamics.core.columns import CONTROL_NAME, LAYER, STEP
from lm_dynamics.core.schema import Column, Table

FIXED_RANK, DIRECTIONS = "fixed_rank_cca", "svcca_directions"
SIMILARITIES = {FIXED_RANK: "fixed-rank CCA", "svcca": "SVCCA", "pwcca": "PWCCA", "cka": "CKA"}
CONTROLS = ("untrained", "misaligned", "shuffled")
FAMILIES = {"similarity": [*SIMILARITIES, DIRECTIONS]}

_SIMILARITY = [
    STEP,
    LAYER,
    Column("other_layer", int, "of the other model; -1 is the embedding, here and in `layer`"),
    Column("metric", str, "`svcca`, `fixed_rank_cca`, `pwcca` or `cka`"),
    CONTROL_NAME,
    Column("value", float, "the similarity"),
]
SIMILARITY = Table(
    "similarity.csv",
    "Each layer of each snapshot against each layer of the model that `compare=` names.",
    _SIMILARITY,
)
SELF_SIMILARITY = Table(
    "self_similarity.csv",
    "Each layer of each snapshot against each layer of the last one. For a large transformer or state-space model, only against the same layer.",
    _SIMILARITY,
)
TABLES = [SIMILARITY, SELF_SIMILARITY]
