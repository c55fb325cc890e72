"""The cost of silencing the controllers in a comparison of folders."""

from math import nan

from lm_dynamics.analyses.ablation.tables import ABLATION
from lm_dynamics.report.pools import ANALYSED, Compared, Reading
from lm_dynamics.report.wording import figures


def _points(column: str) -> Reading:
    return lambda run: 100 * run.row(ABLATION, group="controller", tokens="all").get(column, nan)


_HEADLINES = {
    "ΔP without controllers, points": (_points("delta_p"), figures),
    "ΔP without random units, points": (_points("random_delta_p"), figures),
}
SECTIONS = [Compared(ANALYSED, headlines=_HEADLINES)]
