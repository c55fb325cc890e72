"""The sections of a comparison that belong to no analysis: training, and what differs."""

from collections.abc import Iterator
from functools import partial
from operator import attrgetter

import pandas as pd

from lm_dynamics.analyses import ANALYSES
from lm_dynamics.core.findings import Finding
from lm_dynamics.core.results import CurveKey, Tables
from lm_dynamics.core.sections import Listing, Plot
from lm_dynamics.pipeline.analysis import metric_families
from lm_dynamics.pipeline.probes.summary import ProbeSummary
from lm_dynamics.report.custom import curve_name, own_curves
from lm_dynamics.report.overlays import BANDS, Panel, overlaid, overlay_rows
from lm_dynamics.report.pools import (
    TRAINING,
    Compared,
    Comparison,
    Headlines,
    Reading,
    for_each_pool,
    runs_of,
)
from lm_dynamics.report.training import AXIS_LABELS
from lm_dynamics.report.wording import MISSING, figures, listed
from lm_dynamics.study.comparison import KINDS, differing, enough_to_tell_apart


def _learning_rows(comparison: Comparison) -> pd.DataFrame | None:
    panels = [Panel("", y, partial(Tables.top_curve, metric=m)) for m, y in AXIS_LABELS.items()]
    return overlay_rows(comparison.of("training"), panels)


def _probe_rows(comparison: Comparison) -> pd.DataFrame | None:
    pools, built_in = comparison.probed(), metric_families(ANALYSES)
    metrics = (each for run in runs_of(pools) for each in own_curves(run, built_in).values())
    keys = dict.fromkeys(key for each in metrics for key in each)
    panels = [Panel(curve_name(key), key[0], partial(_curve, key)) for key in keys]
    return overlay_rows(pools, panels)


def _curve(key: CurveKey, run: Tables) -> pd.Series:
    return run.curve(*key)


def _perplexities(comparison: Comparison) -> Iterator[Finding]:
    name = "validation perplexity"
    return for_each_pool(comparison.of("training"), "valid_perplexity", name, *_HEADLINES[name])


def _conflicting(settings: list[dict[str, str]]) -> list[str]:
    """Those that have two values, and are not merely unknown for someone else's model."""
    return [key for key in differing(settings) if len({s[key] for s in settings if key in s}) > 1]


def _differences(comparison: Comparison, kind: str) -> Listing:
    pools = comparison.of(kind)
    rows = [["folders", *(", ".join(pool.runs) for pool in pools)]] if pools else []
    for key in _conflicting([pool.settings for pool in pools]):
        rows.append([key, *(pool.settings.get(key, MISSING) for pool in pools)])
    columns = ["setting", *(pool.label for pool in pools)]
    return Listing(f"{kind.capitalize()} settings", pd.DataFrame(rows, columns=columns))


def _unlabelled(comparison: Comparison) -> Iterator[Finding]:
    """The settings that differ but that no label names."""
    for kind, noun in KINDS.items():
        settings = [pool.settings for pool in comparison.of(kind)]
        named = enough_to_tell_apart(settings)
        if others := [key for key in _conflicting(settings) if key not in named]:
            sentence = f"The {noun} are labelled by {listed(named)}, but also differ in "
            yield Finding(f"{sentence}{listed(others)}.", "other_differences", len(others))


def _probed(entry: str) -> Reading:
    return lambda run: getattr(run.record(ProbeSummary), entry, None)


_HEADLINES: Headlines = {
    "validation perplexity": (lambda run: run.about.valid_perplexity, figures),
    "test perplexity": (lambda run: run.about.test_perplexity, figures),
    "steps": (lambda run: run.about.steps, figures),
    "tokens trained on": (lambda run: run.about.tokens, figures),
}
_MUST_AGREE: dict[str, Reading] = {
    "were trained on different text or vocabularies: their perplexities": attrgetter(
        "about.data_hash"
    ),
    "were measured on different probe text: their probes": _probed("fingerprint"),
    "took their POS labels from different sources: their POS curves": _probed("pos_source"),
    "differ in level (words, characters or subwords): their numbers in tokens": attrgetter(
        "about.level"
    ),
}
_LINEAR = partial(overlaid, linear_steps=True)
LEARNING = Compared(
    TRAINING,
    [Plot("compared_learning", "Loss and perplexity", BANDS, _learning_rows, _LINEAR)],
    _perplexities,
    question="How well did each model learn?",
    headlines=_HEADLINES,
    must_agree=_MUST_AGREE,
)
PROBES = Compared(
    TRAINING, [Plot("compared_own_probes", "Your probes", BANDS, _probe_rows, overlaid)]
)
DIFFERENCES = Compared(
    "What differs",
    findings=_unlabelled,
    listings=[partial(_differences, kind=kind) for kind in KINDS],
    question="What else differs between them?",
)
