"""What W&B gets of similarity."""

from lm_dynamics.analyses.readouts.tables import tagger_name
from lm_dynamics.analyses.similarity.tables import SELF_SIMILARITY, SIMILARITIES, SIMILARITY
from lm_dynamics.pipeline.analysis import Logged
from lm_dynamics.report.dashboard import ANY_LAYER
from lm_dynamics.report.wording import capitalised

_CURVES = {
    capitalised(f"{name}, {tagger_name(tagger)}"): f"similarity/{metric}/{tagger}{ANY_LAYER}"
    for metric, name in SIMILARITIES.items()
    for tagger in ("pos", "next_pos", "topic")
}
LOGGED = Logged(
    [SIMILARITY, SELF_SIMILARITY],
    curves={"Similarity to the taggers": _CURVES},
    panels=["figures/fixed_rank_cca"],
)
