import numpy as np
import pytest

from lm_dynamics.measures.windows import Windows

D = np.arange(33.0)


def exactly(*curves):
    """Sixteen groups of passages that agree."""
    return Windows.of(np.tile(curves, (16, 1, 1)), np.ones((16, len(curves))))


def test_a_power_law_and_an_exponential_are_told_apart_and_give_back_their_parameters():
    power, exponential = exactly(0.5 * D.clip(1) ** -0.8, np.exp(-D / 5)).table().itertuples()
    assert (power.better_fit, exponential.better_fit) == ("power_law", "exponential")
    assert (power.exponent, exponential.time_constant) == pytest.approx((0.8, 5))
    assert exponential.near == pytest.approx((np.exp(-0.2) + np.exp(-0.4)) / 2)
    assert exponential.far == pytest.approx(np.exp(-D[16:] / 5).mean())


def test_the_fits_are_numpys_weighted_ones():
    curve = np.random.default_rng(0).uniform(0.5, 1, 33) / (1 + abs(D - 3))
    [row] = exactly(curve).table().itertuples()
    slope = np.polyfit(np.log(D[1:]), np.log(curve[1:]), 1, w=D[1:] ** -0.5)[0]
    assert row.exponent == pytest.approx(-slope)
    assert row.time_constant == pytest.approx(-1 / np.polyfit(D[4:], np.log(curve[4:]), 1)[0])
    assert row.peak == curve.argmax()


def test_rounding_is_not_fitted_and_a_window_that_does_not_fall_has_no_time_constant():
    table = exactly(np.exp(-D).clip(1e-7), 1.0 * (D == 0), 0.1 + D / 1000).table()
    assert table["time_constant"][0] == pytest.approx(1)
    assert table["time_constant"][1:].isna().all()
    assert table.loc[1, ["peak", "far", "better_fit"]].tolist() == [0, 0, ""]
    assert np.isnan(table["exponent"][1])


def test_a_unit_that_varies_in_one_group_or_none_has_no_window_and_is_in_no_mean():
    spreads = np.ones((16, 3))
    spreads[1:, 1] = spreads[:, 2] = 0
    windows = Windows.of(spreads[..., None] * np.exp(-D / 3), spreads)
    assert windows.table()[1:].drop(columns="better_fit").isna().all(axis=None)
    np.testing.assert_allclose(windows.pooled().curves[0], np.exp(-D / 3))
    assert np.isnan(windows.pooled([1, 2]).curves).all()


def test_the_intervals_hold_the_true_values_95_times_in_100():
    """Each unit is a fresh sample of passages, with heavy-tailed changes that last unequally."""
    rng, shape = np.random.default_rng(0), (16, 16, 1000)

    def drawn(shape):
        rates = rng.uniform(0.05, 0.3, (*shape, 1))
        return rng.exponential(size=(*shape, 1)) * np.exp(-rates * D)

    truth = exactly(drawn((200_000,)).mean(0)).table()
    table = Windows.of(drawn(shape).mean(1), rng.gamma(4, 0.25, shape).mean(1)).table()
    for name in ("near", "far", "exponent", "time_constant"):
        holds = (table[f"{name}_low"] < truth[name][0]) & (truth[name][0] < table[f"{name}_high"])
        assert holds.mean() == pytest.approx(0.95, abs=0.025), name
