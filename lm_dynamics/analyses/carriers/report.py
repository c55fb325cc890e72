"""The findings on the slowest groups. Ten random groups describe a run, and test nothing."""

from collections.abc import Iterator

from lm_dynamics.analyses.carriers import CARRIERS, DISTANT, KEPT, RANDOM_GROUPS, TARGETS
from lm_dynamics.core.results import Tables
from lm_dynamics.core.sections import Finding, Section
from lm_dynamics.report.wording import count, known, number


def findings(results: Tables) -> Iterator[Finding]:
    if not (first := results.row(CARRIERS)):
        return
    gain = [first[column] for column in ("gain", "gain_low", "gain_high")]
    sentence = "Replacing the distant context costs {:z.3f} nats (95% interval {:z.3f} to {:z.3f})"
    doubt = "" if known(first["share"]) else ", which is too little or too unsure to divide"
    sentence = sentence.format(*gain).replace("-", "−")
    yield Finding(f"{sentence}{doubt}.", "distant_gain", *gain, sample=first["passages"])
    for row in results.rows(CARRIERS, "share").to_dict("records"):
        share = [row[column] for column in ("share", "share_low", "share_high")]
        lost, low, high, random = (number(x, "z.0%") for x in (*share, row["random_share"]))
        yield Finding(
            f"Holding the slowest {row['kind']}, {count(row['size'])} in all, loses {lost} of "
            f"that gain (95% interval {low} to {high}), and holding as many random ones {random}.",
            f"slow_{row['kind']}_share",
            *share,
            control=row["random_share"],
            sample=row["passages"],
        )


def methods(results: Tables) -> Iterator[str]:
    if row := results.row(CARRIERS):
        yield (
            f"On {count(row['passages'])} passages of {DISTANT + KEPT + TARGETS} "
            f"{results.token_name}, we took the rise in loss on the last {TARGETS} when the first "
            f"{DISTANT} were another passage's. We took it again while holding the tenth of the "
            "units or heads whose swap windows reached furthest (at most half of a layer), or the "
            f"slow directions, and while holding each of {RANDOM_GROUPS} random groups of the same "
            "size and layers."
        )


_QUESTION = "Do the slowest units, heads or directions carry distant context?"
SECTIONS = [
    Section("What carries distant context", [], findings, question=_QUESTION, methods=methods)
]
