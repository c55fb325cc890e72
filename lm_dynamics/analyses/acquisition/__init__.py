"""When each word is learned, after Chang & Bergen (2022).

It measures nothing itself: the concentration probe records each word's surprisal at each step.
"""

from lm_dynamics.core.schema import Column, Table
from lm_dynamics.pipeline.analysis import Analysis

ACQUISITION = Table(
    "acquisition.csv",
    "The step at which each word type of probes/words.jsonl is learned.",
    [
        Column("word", str, "the type, lower-cased if the model is"),
        Column("frequency", int, "its count in the training text"),
        Column("tag", str, "its commonest Universal tag, or empty"),
        Column(
            "learned_at",
            float,
            "where its fitted curve is halfway from `chance` to `least`; empty unless `learned`",
        ),
        Column(
            "outcome",
            str,
            "`learned`, `known at the start`, `does not fall` or `too few snapshots`",
        ),
        Column("word_class", str, "`open`, `closed` or empty"),
        Column("length", int, "its number of characters; for a subword model, of tokens"),
        Column("chance", float, "its surprisal in bits if each of its tokens is a uniform guess"),
        Column("least", float, "its lowest surprisal at any snapshot"),
        Column("last", float, "its surprisal at the last one"),
        Column("r_squared", float, "of the sigmoid, if it is `learned`"),
    ],
)

ANALYSIS = Analysis(
    "acquisition",
    stages=f"{__name__}.curves:stages",
    sections=f"{__name__}.report:SECTIONS",
    claims=f"{__name__}.claims:PARTS",
    logged=f"{__name__}.report:LOGGED",
    tables=[ACQUISITION],
    derived=f"{__name__}.curves:derived",
    compared=f"{__name__}.report:COMPARED",
)
