"""Similarity to the taggers in a comparison of folders."""

import pandas as pd

from lm_dynamics.analyses.readouts.tables import tagger_name
from lm_dynamics.analyses.similarity.tables import FIXED_RANK, SIMILARITIES
from lm_dynamics.core.sections import Plot
from lm_dynamics.report.overlays import BANDS, overlaid, overlay_rows, top_panel
from lm_dynamics.report.pools import TRAINING, Compared, Comparison, last_value, runs_of
from lm_dynamics.report.wording import capitalised, number


def _rows(comparison: Comparison) -> pd.DataFrame | None:
    pools = comparison.probed()
    panels = [
        top_panel(f"{tagger_name(t)} tagger", capitalised(SIMILARITIES[m]), m, t, "untrained")
        for m in (FIXED_RANK, "svcca")
        for t in dict.fromkeys(tagger for run in runs_of(pools) for tagger in run.metric_groups(m))
    ]
    return overlay_rows(pools, panels)


_READING = f"Read each curve against its own control. {BANDS}"
_HEADLINES = {
    f"last fixed-rank CCA, {name}": (last_value(FIXED_RANK, tagger, control), number)
    for tagger in ("pos", "topic")
    for control in ("", "untrained")
    for name in [tagger_name(tagger) + (control and ", untrained control")]
}
PLOT = Plot("compared_similarity", "The top layer against each tagger", _READING, _rows, overlaid)
SECTIONS = [Compared(TRAINING, [PLOT], headlines=_HEADLINES)]
