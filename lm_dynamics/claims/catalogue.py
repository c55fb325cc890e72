"""Every claim and its parts, and one run's number for each."""

import pandas as pd

from lm_dynamics.claims import connections, learning, timescales
from lm_dynamics.claims.parts import kind_of
from lm_dynamics.store.results import Results

CLAIMS = {
    "S1": "Gradient concentration correlates with word frequency, and rises over training",
    "S2": "That correlation levels off early for closed classes, and keeps rising for open ones",
    "S3": "Similarity to the POS tagger comes first, peaks before the rate is cut, and slips",
    "S4": "Similarity to the topic tagger keeps rising",
    "C1": "Higher layers converge more slowly",
    "C2": "Long timescales are sparse",
    "C3": "Timescales hold across texts and split points",
    "C4": "A full stop resets context",
    "C5": "Shuffled context gives much the same timescales, but for a few long units",
    "C6": "Slower units project more, and the most projecting unit targets slower ones",
    "C7": "A dense core of slower units lies at the map's edge, and integrators at its centre",
    "C8": "Ablating controllers hurts all tokens, and ablating integrators the final ones",
    "C9": "A GRU is like the LSTM but for more short units, no C6, and a mixed core",
}
PARTS = {
    part.name: part
    for claim in CLAIMS
    for part in (*learning.PARTS, *timescales.PARTS, *connections.PARTS)
    if part.claim == claim
}


def run_statistics(run: Results) -> pd.DataFrame:
    """`kind, part, value, control, z`, for each part that this folder can speak to."""
    kind = kind_of(run)
    rows = [
        (kind, part.name, *found, run.fact("z") if part.needs_z else None)
        for part in PARTS.values()
        if part.is_about(kind) and (found := part.measure(run)) is not None
    ]
    table = pd.DataFrame(rows, columns=["kind", "part", "value", "control", "z"])
    return table.astype(dict.fromkeys(["value", "control", "z"], float))
