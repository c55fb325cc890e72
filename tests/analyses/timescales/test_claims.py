from functools import cache

import pytest

from lm_dynamics import Results
from lm_dynamics.analyses.timescales import claims
from lm_dynamics.study.verdicts import run_statistics
from tests.study.conftest import analysed, judged  # noqa: F401

PARTS = [part for part in claims.PARTS if part is not claims.LONG_UNITS]
GRU = {"cell": "gru", "short": 0.85}
FAILURES = {
    "C1a": {"onset": (0.5, 0.6)},
    "C1-learned": {"onset": (0.5, 0.5)},
    "C2a": {"short": 0.4},
    "C2b": {"long": 0.4},
    "C2-learned": {"long": -0.01},
    **dict.fromkeys(["C3a", "C3-a-area"], {"second_text": 0.2}),  # noqa: RUF024
    **dict.fromkeys(["C3b", "C3-b-area"], {"position": 0.2}),  # noqa: RUF024
    "C4a": {"reset": 40, "quick": 10},
    "C4-reset": {"reset": 60, "quick": 60, "slower": 0},
    **dict.fromkeys(["C5a", "C5-a-area"], {"shuffled": 0.2}),  # noqa: RUF024
    "C5b": {"slower": 4, "faster": 4},
    "C9a": GRU | {"onset": (0.5, 0.5)},
    "C9b": GRU | {"short": 0.4},
    "C9c": GRU | {"long": 0.4},
    "C9d": GRU | {"short": 0.7},
}


@pytest.fixture(scope="module")
def rows(judged, analysed):  # noqa: F811
    lstm = [run_statistics(Results(analysed(seed))) for seed in range(3, 6)]

    @cache
    def judge(claim=None, **changes):
        return judged([analysed(seed, **changes) for seed in range(3)], lstm, claim)

    return judge


@pytest.mark.parametrize("part", PARTS, ids=lambda part: part.name)
def test_the_published_values_support_a_part_and_contrary_ones_fail_it(rows, part):
    like_the_paper = {} if part.is_about("word lstm") else GRU
    assert rows(**like_the_paper)["verdict"][part.name] == "supported"
    assert rows(part.claim, **FAILURES[part.name])["verdict"][part.name] == "not supported"


def test_every_case_that_fails_is_of_a_part():
    assert set(FAILURES) == {part.name for part in PARTS}


def test_the_statistics_are_those_worked_out_by_hand(rows):
    expected = {
        "C1a": (0.37, 0),
        "C2a": (0.7, 1),
        "C3b": (0.83, 0),
        "C4a": (0.9, 0.5),
        "C5b": (0.05, 0.01),
    }
    statistics = rows()
    for part, pair in expected.items():
        assert tuple(statistics.loc[part, ["value", "control"]]) == pytest.approx(
            pair, abs=0.006
        ), part
    assert tuple(rows(**GRU).loc["C9d", ["value", "control"]]) == pytest.approx(
        (0.15, 0.7), abs=0.006
    )


def test_many_quick_units_are_no_reset_if_they_are_as_quick_without_a_full_stop(rows):
    row = rows(reset=70, quick=70, slower=0).loc["C4a"]
    assert (row["verdict"], row["reason"]) == (
        "not supported",
        "C4-reset is not supported; not checked against an n-gram model",
    )


def test_long_timescales_are_not_sparse_if_there_are_none(rows):
    assert rows(long=-0.01)["verdict"]["C2b"] == "not testable at this size"


def test_a_unit_too_slow_to_fit_is_slower_than_any_that_is_fitted(judged, analysed):  # noqa: F811
    tables = analysed(0)
    units = tables["conditions.csv"]
    slowest = (units["condition"] == "conjunction") & (units["unit"] == 99)
    units.loc[slowest, ["timescale", "ci_low", "ci_high"]] = None
    assert judged([tables])["value"]["C5b"] == pytest.approx(0.05)
