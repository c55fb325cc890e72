"""Whether the units that agreement depends on are slow, in a comparison of folders."""

import pandas as pd
from matplotlib.figure import Figure

from lm_dynamics.analyses.effects.claims import most_harmful, unit_dependence
from lm_dynamics.core.sections import plot
from lm_dynamics.report import look
from lm_dynamics.report.drawing import facets
from lm_dynamics.report.overlays import panel_size
from lm_dynamics.report.pools import BEYOND, Compared, Comparison


def _rows(comparison: Comparison) -> pd.DataFrame | None:
    seeds = [
        units.assign(model=pool.label, folder=folder, most_harmful=units.index.isin(harmful.index))
        for pool in comparison.asked("Q3")
        for folder, run in pool.runs.items()
        if len(units := unit_dependence(run)) and len(harmful := most_harmful(units))
    ]
    columns = ["model", "folder", "layer", "unit", "percentile", "margin_change", "most_harmful"]
    return pd.concat(seeds)[columns] if seeds else None


@plot(
    _rows,
    "What agreement depends on",
    "A dot is one unit of one seed. The lower it lies, the more silencing it lowers the margin of "
    "the good sentence, in the conditions where the model beats chance. Further right is slower.",
)
def compared_dependence(rows: pd.DataFrame, _: Comparison) -> Figure:
    figure, panels = facets(rows, "model", size=panel_size(rows["model"].nunique()))
    for ax, model, units in panels:
        for dots, name, shade, size in (
            (units, "all units", look.GREY, 2),
            (units[units["most_harmful"]], "each seed's most harmful to silence", look.RED, 3.2),
        ):
            x, y = 100 * dots["percentile"], dots["margin_change"]
            ax.plot(x, y, "o", color=shade, ms=size, mew=0, label=name)
        ax.set(
            title=model, xlabel="Percentile of area in its layer", ylabel="Change in margin (nats)"
        )
        look.zero_line(ax)
    return look.with_legend(figure)


SECTIONS = [Compared(BEYOND, [compared_dependence])]
