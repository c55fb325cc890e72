"""The finding and the figures on each head's share of the gain from distant context."""

from collections.abc import Iterator
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from lm_dynamics.analyses.context.tables import HEAD_GAINS, HeadGainSummary
from lm_dynamics.core.results import Tables
from lm_dynamics.core.sections import Finding, Lead, Listing, Section, plot
from lm_dynamics.report import look
from lm_dynamics.report.explorer import UnitView
from lm_dynamics.report.gains import UNLEARNED, has_learned
from lm_dynamics.report.layers import draw_head_map
from lm_dynamics.report.wording import count, counted, listed, number

_LEAST_SCALE = 25  # per cent, so that a map of nothing but noise stays pale


def _share(value: Any) -> str:
    return number(value, "z.0%")


def _name(head: dict[Any, Any]) -> str:
    return f"head {head['unit']} of layer {head['layer']}"


def _held(about: HeadGainSummary) -> str:
    return "held at its mean" if about.held_at == "mean" else "held at zero"


def _leaders(results: Tables) -> list[dict[Any, Any]]:
    rows = results.rows(HEAD_GAINS, "share", leader=True)
    return rows.sort_values(["confirmed", "share"], ascending=False).to_dict("records")


def findings(results: Tables) -> Iterator[Finding]:
    if not (about := results.record(HeadGainSummary)):
        return
    cutting = f"Cutting the context to {about.cut[0]} to {about.cut[1]} {results.token_name}"
    if about.median_share is None or not (leaders := _leaders(results)):
        gain = "{} nats (95% interval {} to {})".format(*map(number, about.gain))
        sentence = (
            f"{cutting} costs {gain}, which is too little or too unsure to divide among heads."
        )
        yield Finding(sentence, "head_share", sample=about.screened[1] + about.passages)
        return
    first, confirmed = leaders[0], [head for head in leaders if head["confirmed"]]
    opening = "The gain from distant context is not shown to need any one head. The nearest is"
    opening = "The gain from distant context needs" if confirmed else opening
    sentence = (
        f"{opening} {_name(first)}, whose share was the largest: {_share(first['share'])} (95% "
        f"interval {_share(first['ci_low'])} to {_share(first['ci_high'])}), against "
        f"{_share(about.median_share)} for the median head. {cutting} costs "
        f"{number(first['gain'])} nats, and {number(first['held_gain'])} with that head "
        f"{_held(about)}."
    )
    if others := [f"{_name(head)} ({_share(head['share'])})" for head in confirmed[1:]]:
        sentence += f" Also confirmed: {listed(others)}."
    clear = bool(confirmed) and has_learned(results)
    yield Finding(
        sentence + UNLEARNED * (bool(confirmed) and not clear),
        "head_share",
        *(first[column] for column in ("share", "ci_low", "ci_high")),
        control=about.median_share,
        sample=first["passages"],
        clear=clear,
        units=[(head["layer"], head["unit"]) for head in confirmed[:3] or [first]],
        kind="head",
        lead=Lead.NEEDED if clear else Lead.SPARE,
        terms="A head's share is what is lost without it. Heads work in chains, so one that looks "
        "only a token back can have a large share, and shares need not sum to 100%.",
    )


def _shares(results: Tables) -> pd.DataFrame:
    return results.rows(HEAD_GAINS, "share")[["layer", "unit", "share", "confirmed"]]


@plot(
    _shares,
    "Each head's share of the gain from distant context",
    "How much of the cost of cutting the context is gone while one head is held. Below zero, the "
    "model needs distant context more without that head.",
    marks={
        "A dot marks a head that was confirmed on passages that did not choose it.": "confirmed"
    },
)
def head_gains(rows: pd.DataFrame, _: Tables) -> Figure:
    figure, (ax,) = look.panels(size=(2.2, 2.0), bar=True)
    most = max(_LEAST_SCALE, 100 * rows["share"].abs().max())
    shares = rows.assign(share=100 * rows["share"])
    draw_head_map(
        ax, shares, "share", "Share of the gain (%)", cmap="RdBu_r", vmin=-most, vmax=most
    )
    marked = rows[rows["confirmed"].astype(bool)]
    ax.plot(marked["unit"], marked["layer"], "o", mfc="w", mec=look.INK, mew=0.6, ms=4)
    return figure


def leader_table(results: Tables) -> Listing:
    rows = [
        {
            "layer": str(head["layer"]),
            "head": str(head["unit"]),
            "share": _share(head["share"]),
            "95% interval": f"{_share(head['ci_low'])} to {_share(head['ci_high'])}",
            "rise in loss": number(head["loss_increase"]),
            "confirmed": "yes" if head["confirmed"] else "no",
        }
        for head in _leaders(results)
    ]
    return Listing("The leading heads, on passages that did not choose them", pd.DataFrame(rows))


def methods(results: Tables) -> Iterator[str]:
    if about := results.record(HeadGainSummary):
        leaders = counted(len(results.rows(HEAD_GAINS, leader=True)), "head")
        first, most = about.screened
        further = f"the best quarter (at least ten) on {count(most - first)} more, "
        yield (
            f"The gain from distant context was the rise in loss on the last {about.targets} "
            f"{results.token_name} of a passage when their context was cut from between "
            f"{about.whole[0]} and {about.whole[1]} to between {about.cut[0]} and {about.cut[1]}. "
            f"A head's share was the part of that gain lost with the head {_held(about)} in both "
            f"readings. Every head was screened on {count(first)} passages, "
            f"{further * (most > first)}with the sum of a large softmax estimated from a weighted "
            f"sample of the vocabulary. The {leaders} with the largest shares were then measured "
            f"exactly on {count(about.passages)} others. "
            "One was confirmed if its share there lay above the median head's by 5 points or more, "
            "and by a Bonferroni-corrected 95% interval over passages (delta method)."
        )


SECTION = Section(
    "Heads and distant context",
    [head_gains],
    findings,
    [leader_table],
    question="Which heads does distant context need?",
    methods=methods,
)
VIEW = UnitView(__file__, {HEAD_GAINS: lambda rows, _: rows.drop(columns="layer")})
