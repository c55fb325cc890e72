"""Timescales over training in a comparison of folders."""

from functools import partial

import pandas as pd

from lm_dynamics.analyses.over_training.report import layer_course
from lm_dynamics.core.results import Tables
from lm_dynamics.core.sections import Plot
from lm_dynamics.report.overlays import BANDS, Panel, overlaid, overlay_rows
from lm_dynamics.report.pools import ANALYSED, Compared, Comparison


def _course(run: Tables, column: str) -> pd.Series:
    return layer_course(run, column, run.studied_layer) * (100 if column == "share_long" else 1)


def _rows(comparison: Comparison) -> pd.DataFrame | None:
    labels = {"share_long": "Long units (%)", "mean_area": "Mean area", "core_k": "Core's k"}
    panels = [Panel("", label, partial(_course, column=c)) for c, label in labels.items()]
    return overlay_rows(comparison.of("analysis"), panels)


PLOT = Plot("compared_over_training", "Timescales over training", BANDS, _rows, overlaid)
SECTIONS = [Compared(ANALYSED, [PLOT])]
