"""When similarity to a tagger has gained, and Saphra & Lopez's claims S3 and S4."""

from functools import partial
from math import nan

import pandas as pd

from lm_dynamics.analyses.readouts.report import TOPIC, readout_gain
from lm_dynamics.analyses.readouts.tables import READOUT
from lm_dynamics.analyses.similarity.tables import FIXED_RANK, SIMILARITIES
from lm_dynamics.core.results import Tables
from lm_dynamics.pipeline import claims
from lm_dynamics.pipeline.claims import Above, ClaimPart, Followed, Gate, Measured, less_control
from lm_dynamics.report import gains
from lm_dynamics.report.gains import LEAST_GAIN, Gain, outgrows, peak_step, rise, to_peak

_OTHER_MEASURES = [metric for metric in SIMILARITIES if metric != FIXED_RANK]
_CONTROLS = ("untrained", "misaligned")
_UNTRAINED = "untrained taggers"
_BEST_CONTROL = "the larger of the untrained and misaligned controls"


def _leads(run: Tables, tagger: str, metric: str, control: str) -> bool:
    """Whether similarity, at its peak, lies above this control."""
    curve = run.top_curve(metric, tagger)
    level = run.top_curve(metric, tagger, control).get(peak_step(curve), nan)
    return bool(curve.max() - level > LEAST_GAIN)


def similarity_rise(run: Tables, tagger: str, metric: str = FIXED_RANK) -> Gain:
    """Whether the curve rises to a peak above chance, and by more than either control does.

    That is all that the paper claims of it. It takes `similarity_gain` to call it learning.
    """
    curve = to_peak(run.top_curve(metric, tagger))
    controls = (run.top_curve(metric, tagger, name) for name in _CONTROLS)
    rises = rise(curve).clear and all(outgrows(curve, control) for control in controls)
    return Gain(curve, rises and _leads(run, tagger, metric, "misaligned"))


def shows_learning(run: Tables) -> bool:
    """In a run that has no curve of its loss, the read-outs tell."""
    groups = run.metric_groups(READOUT)
    if run.kind == "training" and len(run.curve("train_loss")) < 2 and groups:
        return any(readout_gain(run, group).clear for group in groups)
    return gains.has_learned(run)


def similarity_gain(run: Tables, tagger: str) -> Gain:
    """A rise after which the layer is more like the tagger than like an untrained one."""
    risen = similarity_rise(run, tagger)
    leads = risen.clear and _leads(run, tagger, FIXED_RANK, "untrained")
    return Gain(risen.curve, leads and shows_learning(run))


def _has_plateau_rule(run: Tables) -> bool:
    return bool(run.training_config.get("optimizer", {}).get("schedule") == "plateau")


def _first_cut(run: Tables) -> Measured | None:
    """Against the last probed step: a later cut has no curve to be compared with."""
    layered = (curve for key, curve in run.metric_curves.items() if key[1] is not None)
    probed = {step for curve in layered for step in curve.index}
    if not _has_plateau_rule(run) or len(probed) < 2:
        return None
    return Measured(min(run.curve("rate_cut").index, default=nan), max(probed))


RATE_CUT = Gate(
    "gate-cut",
    "a cut of the rate before the last probe",
    _first_cut,
    lambda _, cut: cut.value < cut.control,
)


def _gain_by(curve: pd.Series, step: int) -> float:
    return gains.at(curve, step) - gains.at(curve, 0)


def _peak_before_cut(run: Tables) -> Measured | None:
    curve, cuts = gains.whole_curve(run, FIXED_RANK, "pos"), run.curve("rate_cut")
    if curve is None or (cuts.empty and not _has_plateau_rule(run)):
        return None
    first_slower_step = min(cuts.index, default=nan) + 1
    return Measured((first_slower_step - peak_step(curve)) / curve.index[-1])


def _check(name: str, statistic: str, measure: claims.Statistic, least: float) -> ClaimPart:
    statistic += ", less the control's"
    return ClaimPart(name, statistic, less_control(measure), Above(0, least), _BEST_CONTROL)


def _pos_first(name: str, metric: str, published: str = "") -> list[ClaimPart]:
    check, label = f"S3-gain-{metric}", SIMILARITIES[metric]
    gain = gains.at_peak(_gain_by, metric, "pos", *_CONTROLS)
    return [
        ClaimPart(
            name,
            f"log2 of topic's tokens over POS's, to 90% of the gain in {label}",
            gains.order_of(metric, ("pos", "topic"), "untrained", similarity_rise),
            Above(0, 0.5),
            _UNTRAINED,
            published,
            rests_on=(check,),
            gates=(RATE_CUT.name, TOPIC.name),
        ),
        _check(check, f"POS gain in {label} up to its peak", gain, LEAST_GAIN),
    ]


def _topic_rises(name: str, metric: str, published: str = "") -> list[ClaimPart]:
    check = f"S4-rise-{metric}"
    statistic = f"late rise of {SIMILARITIES[metric]} with the topic tagger"
    against = partial(gains.statistic_of, gains.late_rise, metric, "topic")
    return [
        ClaimPart(
            name,
            statistic,
            against("untrained"),
            Above(0, 0.005),
            _UNTRAINED,
            published,
            rests_on=(check,),
            gates=(TOPIC.name,),
        ),
        _check(check, statistic, against(*_CONTROLS), 0.0025),
    ]


def _followed(name: str, tagger: str, gate: str = "") -> Followed:
    return Followed(
        name,
        lambda run: run.top_curve(FIXED_RANK, tagger),
        lambda run: similarity_rise(run, tagger).reached(0.5),
        gate,
    )


PARTS: list[ClaimPart | Gate | Followed] = [
    RATE_CUT,
    _followed("part of speech", "pos"),
    _followed("topic", "topic", TOPIC.name),
    *_pos_first("S3a", FIXED_RANK, "POS first"),
    ClaimPart(
        "S3b",
        "share of the run by which the POS peak precedes the first cut of the rate",
        _peak_before_cut,
        Above(0, 0),
        published="peaks before the cut",
        rests_on=(f"S3-gain-{FIXED_RANK}",),
        gates=(RATE_CUT.name,),
    ),
    ClaimPart(
        "S3c",
        "fall of fixed-rank CCA with the POS tagger, peak to last",
        gains.statistic_of(
            lambda curve: curve.max() - curve.iloc[-1], FIXED_RANK, "pos", "untrained"
        ),
        Above(0, LEAST_GAIN),
        _UNTRAINED,
        "slips",
        rests_on=(f"S3-gain-{FIXED_RANK}",),
        gates=(RATE_CUT.name,),
    ),
    *(part for m in _OTHER_MEASURES for part in _pos_first(f"S3-{m}", m)),
    *_topic_rises("S4a", FIXED_RANK, "keeps rising"),
    *(part for m in _OTHER_MEASURES for part in _topic_rises(f"S4-{m}", m)),
]
