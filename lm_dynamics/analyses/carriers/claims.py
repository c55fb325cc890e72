"""Q7: do the slowest carry the gain from distant context? And Q8b, on the size of that gain."""

from collections.abc import Iterator
from functools import partial
from math import nan

from lm_dynamics.analyses.carriers import CARRIERS
from lm_dynamics.core.results import Tables
from lm_dynamics.measures.control_groups import MOST_OVERLAP
from lm_dynamics.pipeline import claims
from lm_dynamics.pipeline.claims import Above, ClaimPart, Gate, Measured, Sign


def _gain(run: Tables) -> Measured | None:
    return Measured(row["gain"], 0.0) if (row := run.row(CARRIERS)) else None


GAIN = Gate(
    "gate-distant",
    "a gain from distant context that is clearly over 1% in perplexity",
    _gain,
    lambda run, _: bool(run.row(CARRIERS, "share")),
)


def _share(run: Tables, kind: str) -> Measured | None:
    if not (row := run.row(CARRIERS, kind=kind)):
        return None
    return Measured(nan if row["overlap"] > MOST_OVERLAP else row["share"], row["random_share"])


def _parts(name: str, kind: str) -> Iterator[ClaimPart]:
    share, statistic = (
        partial(_share, kind=kind),
        f"share of the gain lost without the slowest {kind}",
    )
    part = partial(
        ClaimPart,
        control="as many random ones",
        gates=(GAIN.name,),
        undefined="the random directions are mostly the slow ones",
    )
    rule = Sign(0.1, "more than random ones", "less than random ones", "no more than random ones")
    yield part(name, f"{statistic}, less the control", claims.less_control(share), rule)
    yield part(f"Q7-most-{kind}", statistic, share, Above(0.5, 0.5))


PARTS = [
    GAIN,
    *_parts("Q7a", "units"),
    *_parts("Q7b", "heads"),
    *_parts("Q7c", "directions"),
    claims.over_plain_lstm("Q8b", "gain from distant context in nats", _gain, 0.01),
]
