"""Concentration in a comparison of folders."""

import pandas as pd

from lm_dynamics.analyses.concentration.tables import CLASSES, CORRELATION
from lm_dynamics.core.sections import Plot
from lm_dynamics.report.overlays import BANDS, overlaid, overlay_rows, top_panel
from lm_dynamics.report.pools import TRAINING, Compared, Comparison, Headlines, last_value
from lm_dynamics.report.wording import signed


def _rows(comparison: Comparison) -> pd.DataFrame | None:
    labels = {CORRELATION: "Spearman's ρ", "gradient_concentration": "Mean concentration"}
    panels = [
        top_panel(title, label, metric, group, "decoder_row")
        for metric, label in labels.items()
        for group, title in CLASSES.items()
    ]
    return overlay_rows(comparison.probed(), panels)


_TITLE = "Gradient concentration against frequency"
_READING = f"Above zero, it rises with frequency. {BANDS}"
_HEADLINES: Headlines = {
    "last frequency correlation": (last_value(CORRELATION, "all"), signed),
    "the same, decoder rows": (last_value(CORRELATION, "all", "decoder_row"), signed),
}
PLOT = Plot("compared_concentration", _TITLE, _READING, _rows, overlaid)
SECTIONS = [Compared(TRAINING, [PLOT], headlines=_HEADLINES)]
