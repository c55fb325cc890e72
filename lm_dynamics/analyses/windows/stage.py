"""The stage that measures the window of every unit and head, in one reading of each snapshot."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from lm_dynamics.analyses.windows import tables
from lm_dynamics.core.errors import DataError
from lm_dynamics.core.schema import Table
from lm_dynamics.measures.statistics import correlate
from lm_dynamics.measures.windows import Windows, far
from lm_dynamics.models.units import HEAD, UnitSpace
from lm_dynamics.pipeline.passages import spaces_named
from lm_dynamics.pipeline.stages import Job, Stage, StageTables
from lm_dynamics.pipeline.swaps import Swaps, draw_swaps, measure_windows

log = logging.getLogger(__name__)

_CONTROL_PASSAGES = 64  # only its layers' means are used, and they need few
_TOO_SHORT = "the text or the model's context is too short for word-swap windows"


class SwapWindows(Stage):
    name = "windows"
    gives = tables.TABLES
    every_snapshot, remembers = True, False
    _swaps: Swaps | None = None

    def prepare(self, job: Job) -> None:
        settings = job.plan.settings
        self._swaps = swaps = draw_swaps(job.material.text, job.model.network.max_context)
        if swaps is None and settings.function == (self.name,):
            raise DataError(
                f"{_TOO_SHORT}.\nUse a text of at least 600 tokens, or lower "
                "analysis.window_after. The model must read 12 tokens at once."
            )
        if swaps is None:
            job.note(f"No windows were measured: {_TOO_SHORT}.")
        elif (swaps.before, swaps.after) != (settings.window_before, settings.window_after):
            job.note(
                f"Windows have {swaps.before} tokens before the swap and {swaps.after} after it, "
                "since the text or the model's context is too short for more."
            )

    def run(self, job: Job) -> StageTables:
        if (swaps := self._swaps) is None:
            return {}
        if job.is_last:
            log.info("Swapping a token in %d passages", len(swaps))
        network, state = job.model.network, job.plan.state
        units, heads = spaces_named(network, state), spaces_named(network, HEAD)
        with job.timed(self.name):
            windows = measure_windows(network, swaps, [*units, *heads])
            written: dict[Table, Any] = {tables.WINDOWS: _unit_rows(job, windows, units)}
            if heads and state != HEAD:
                written[tables.HEAD_WINDOWS] = _unit_rows(job, windows, heads)
            layers = list(_layer_rows(windows, ""))
            if job.is_last:
                curves = {f"{s.site.name}_{s.site.layer}": windows[s].curves for s in windows}
                written[tables.UNIT_WINDOWS] = curves
                fewer, seed = swaps.first(_CONTROL_PASSAGES), job.plan.untrained_seed(job.model)
                control = measure_windows(network.control(seed), fewer, list(windows))
                layers += _layer_rows(control, tables.UNTRAINED)
                summary = tables.WindowSummary(
                    passages=len(swaps),
                    before=swaps.before,
                    after=swaps.after,
                    groups=swaps.groups,
                    head_reliability=_reliability(*map(windows.__getitem__, heads)),
                    untrained_passages=len(fewer),
                    untrained_seed=seed,
                )
                job.record(summary)
        shapes, means = (pd.concat(rows, ignore_index=True) for rows in zip(*layers, strict=True))
        return written | {tables.WINDOW_LAYERS: shapes, tables.WINDOW_CURVES: means}


def _reliability(*windows: Windows) -> float:
    halves = np.hstack([np.empty((2, 0)), *(far(each.halves) for each in windows)])
    return correlate(*halves).spearman


def _unit_rows(
    job: Job, windows: Mapping[UnitSpace, Windows], spaces: Sequence[UnitSpace]
) -> pd.DataFrame:
    by_layer = {space.site.layer: windows[space].table() for space in spaces}
    rows, network = pd.concat(by_layer, names=["layer", "unit"]).reset_index(), job.model.network
    if network.memory_gate and (network.is_recurrent or spaces[0].site.name == HEAD):
        rows["gate_timescale"] = job.material.text.gate_timescales(network, spaces)
    return rows


def _layer_rows(
    windows: Mapping[UnitSpace, Windows], control: str
) -> Iterator[tuple[pd.DataFrame, pd.DataFrame]]:
    """Each layer's row of window_layers.csv, and its rows of window_curves.csv."""
    for space, units in windows.items():
        layer, site = space.site
        key: dict[str, Any] = {"site": site, "control": control, "layer": layer}
        mean, live = units.pooled(), np.isfinite(units.curves[:, 0]).sum()
        [window], [low], [high] = mean.curves, *mean.band()
        curve = {"distance": range(len(window)), "window": window, "ci_low": low, "ci_high": high}
        shape = mean.table().assign(**key, units=live, reliability=_reliability(units))
        yield shape, pd.DataFrame(key | curve)


def stages(job: Job) -> Iterator[Stage]:
    if job.plan.asks_for("windows"):
        yield SwapWindows()
