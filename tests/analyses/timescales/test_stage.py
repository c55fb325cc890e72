import numpy as np
import pytest

from lm_dynamics.analyses.timescales.curves import Curves
from lm_dynamics.analyses.timescales.fits import fit_units, layer_rows
from lm_dynamics.pipeline.plan import make_plan

X = np.arange(-10, 25)
FALLS = [1 / (1 + np.exp(3 * (X - midpoint))) for midpoint in (2.5, 3.5, 6.5, 7.5)]
RISES, DEAD = 1 + X / 100, 0 * X


@pytest.mark.parametrize(
    ("counted", "speeds", "ranks", "share_long"),
    [
        (True, ["short", "medium", "medium", "long", "long", ""], [5, 4, 3, 2, 1, 0], 2 / 5),
        (False, ["short", "medium", "medium", "long", "", ""], [4, 3, 2, 1, 0, 0], 1 / 4),
    ],
)
def test_an_excluded_unit_slower_than_the_window_is_the_slowest_except_in_the_paper(
    make_model, small, counted, speeds, ranks, share_long
):
    plan = make_plan(make_model(), small(count_slower_than_window=counted), seed=0)
    curves = [Curves(np.array([[*FALLS, RISES, DEAD]] * 10), np.ones((10, 35)))]
    units = fit_units(curves, plan)
    assert units.speed.tolist() == speeds
    assert units.slow_rank.fillna(0).tolist() == ranks
    assert layer_rows(units, curves, plan).share_long[0] == pytest.approx(share_long)
