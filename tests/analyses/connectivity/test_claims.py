import pytest

from lm_dynamics.analyses.connectivity.claims import PARTS

GRU = {"cell": "gru", "short": 0.85, "projection_r": 0.0, "core_short": 0.4, "slow_distance": 1.0}
FAILURES = {
    "C6a": {"projection_r": 0.0},
    "C6-area": {"projection_r": 0.0},
    "C6b": {"targets_short": 0.7},
    "C7a": {"k": 3},
    "C7-k": {"k": 2},
    "C7b": {"core_short": 0.7},
    "C7c": {"core_distance": 1.0},
    "C7d": {"slow_distance": 1.0},
    "C7e": GRU | {"slow_distance": 0.7},
    "C9e": GRU | {"projection_r": 0.3},
    "C9f": GRU | {"core_short": 0.0},
}


@pytest.mark.parametrize("part", PARTS, ids=lambda part: part.name)
def test_the_published_values_support_a_part_and_contrary_ones_fail_it(claim_rows, part):
    like_the_paper = {} if part.is_about("word lstm") else GRU
    assert claim_rows(part.claim, **like_the_paper)["verdict"][part.name] == "supported"
    assert claim_rows(part.claim, **FAILURES[part.name])["verdict"][part.name] == "not supported"


@pytest.mark.parametrize(
    ("part", "pair"), [("C6b", (0.5, 0.3)), ("C7-k", (3, 2)), ("C7c", (1.5, 1))]
)
def test_the_statistics_are_those_worked_out_by_hand(claim_rows, part, pair):
    row = claim_rows(part[:2]).loc[part]
    assert (row["value"], row["control"]) == pytest.approx(pair, abs=0.006)


def test_without_controllers_their_parts_stay_open(claim_rows):
    rows = claim_rows("C7", core_short=None, core_distance=None).loc[["C7b", "C7c"]]
    assert set(rows["reason"]) == {"no controllers in 3 of 3 runs"}
    assert set(rows["verdict"]) == {"inconclusive"}


def test_the_published_value_is_that_of_the_kind_of_model(claim_rows):
    assert claim_rows("C6")["published"]["C6a"] == "0.31"
    assert claim_rows("C6", level="char")["published"]["C6a"] == "0.24"


def test_seeds_at_different_z_get_no_verdict_on_connections(judged, analysed):
    verdicts = judged([analysed(0, z=3), analysed(1, z=3), analysed(2, z=4)])["verdict"]
    assert verdicts[["C6a", "C8a", "C2a"]].tolist() == ["inconclusive", "inconclusive", "supported"]
