import pandas as pd
import pytest

from lm_dynamics.report.gains import over_control, to_peak

CURVE = pd.Series({0: 0.1, 10: 0.2, 100: 0.9, 1000: 1.0, 2000: 0.5})


def test_a_curve_that_beats_step_0_and_its_control_is_dated():
    assert over_control(CURVE[:4], 0.3).step == 1000
    assert over_control(CURVE, CURVE * 0 + 0.6).step is None
    assert over_control(to_peak(CURVE), CURVE * 0 + 0.6).step == 1000


@pytest.mark.parametrize(
    "arguments",
    [
        (CURVE, 0.49),
        (CURVE, 0.0, 0.41),
        (CURVE, 0.0, 0.0, 0.41),
        (CURVE, CURVE[:2]),
        (CURVE, 0.0, CURVE[:2]),
        (CURVE[1:], 0.0),
        (CURVE[:1], 0.0),
        (CURVE[:0], 0.0),
    ],
)
def test_no_step_is_given_within_a_margin_or_without_a_control_or_step_0(arguments):
    assert over_control(*arguments).step is None
