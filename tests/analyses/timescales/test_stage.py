import numpy as np
import pandas as pd
import pytest

from lm_dynamics.analyses.timescales.curves import Curves
from lm_dynamics.analyses.timescales.fits import fit_units, layer_rows, with_counters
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


def test_only_long_units_become_counters_and_the_ranks_close_up():
    speeds, ranks = ["long", "long", "short"] * 2, [1.0, 2.0, 3.0] * 2
    units = pd.DataFrame({"layer": np.repeat([0, 1], 3), "speed": speeds, "slow_rank": ranks})
    units = units.assign(excluded="", slower_than_window=True, area=0.9)
    marked = with_counters(units, np.array([True, False, True, False, False, False]))
    assert marked["speed"].tolist() == ["counter", *speeds[1:]]
    np.testing.assert_array_equal(marked["slow_rank"], [np.nan, 1, 2, 1, 2, 3])
    assert marked["area"].isna().tolist() == (~marked["slower_than_window"]).tolist()
    assert marked["area"].isna().tolist() == [True] + [False] * 5
