from functools import cache

import pytest

from lm_dynamics.analyses.connectivity import claims as connections
from lm_dynamics.analyses.timescales import claims as timescales
from lm_dynamics.api.results import Results
from lm_dynamics.study.verdicts import run_statistics

PARTS = [*timescales.PARTS, *connections.PARTS]
GRU = {
    "cell": "gru",
    "short": 0.85,
    "projection_r": 0.0,
    "core_short": 0.4,
    "slow_distance": 1.0,
}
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
    **dict.fromkeys(["C6a", "C6-area"], {"projection_r": 0.0}),  # noqa: RUF024
    "C6b": {"targets_short": 0.7},
    "C7a": {"k": 3},
    "C7-k": {"k": 2},
    "C7b": {"core_short": 0.7},
    "C7c": {"core_distance": 1.0},
    "C7d": {"slow_distance": 1.0},
    "C7e": GRU | {"slow_distance": 0.7},
    "C8a": {"controller_rank": 30},
    "C8-controllers": {"controller_rank": 30},
    "C8b": {"slow_rank": 30},
    "C8-slow": {"slow_rank": 30, "slow_group": "slowest"},
    **{p.name: {"d": -1} for p in PARTS if p.name.startswith("C8-d")},
    "C9a": GRU | {"onset": (0.5, 0.5)},
    "C9b": GRU | {"short": 0.4},
    "C9c": GRU | {"long": 0.4},
    "C9d": GRU | {"short": 0.7},
    "C9e": GRU | {"projection_r": 0.3},
    "C9f": GRU | {"core_short": 0.0},
}


@pytest.fixture(scope="module")
def rows(judged, analysed):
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
        "C6b": (0.5, 0.3),
        "C7-k": (3, 2),
        "C7c": (1.5, 1),
        "C8a": (1, 0.5),
        "C8b": (0.99, 0.5),
    }
    found = rows()
    for part, pair in expected.items():
        assert tuple(found.loc[part, ["value", "control"]]) == pytest.approx(pair, abs=0.006), part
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


def test_a_unit_too_slow_to_fit_is_slower_than_any_that_is_fitted(judged, analysed):
    tables = analysed(0)
    units = tables["conditions.csv"]
    slowest = (units["condition"] == "conjunction") & (units["unit"] == 99)
    units.loc[slowest, ["timescale", "ci_low", "ci_high"]] = None
    assert judged([tables])["value"]["C5b"] == pytest.approx(0.05)


def test_an_ablation_without_a_close_match_is_still_ranked_among_random_groups(rows):
    verdicts = rows("C8", ablation_verdict="inconclusive")["verdict"]
    assert (verdicts["C8a"], verdicts["C8-controllers"]) == ("supported", "inconclusive")


@pytest.mark.parametrize(("part", "kind"), [("C8a", "fixed"), ("C8-controllers", "matched")])
def test_groups_too_few_to_pass_a_group_do_not_fail_its_claim(rows, part, kind):
    failed = {"ablation_verdict": "no more than matched groups", "controller_rank": 9}
    found = [rows("C8", **failed, **{f"{kind}_groups": n})["verdict"][part] for n in (10, 20)]
    assert found == ["inconclusive", "not supported"]


def test_without_controllers_their_parts_stay_open_and_the_slowest_stand_in_for_integrators(rows):
    found = rows(core_short=None, core_distance=None, slow_group="slowest")
    assert set(found.loc[["C7b", "C7c"], "reason"]) == {"no controllers in 3 of 3 runs"}
    assert found["verdict"][["C7b", "C7c", "C8b"]].tolist() == [*["inconclusive"] * 2, "supported"]


def test_the_published_value_is_that_of_the_kind_of_model(rows):
    assert rows()["published"]["C6a"] == "0.31"
    assert rows(level="char")["published"]["C6a"] == "0.24"


def test_seeds_at_different_z_get_no_verdict_on_connections(judged, analysed):
    verdicts = judged([analysed(0, z=3), analysed(1, z=3), analysed(2, z=4)])["verdict"]
    assert (verdicts["C6a"], verdicts["C2a"]) == ("inconclusive", "supported")
