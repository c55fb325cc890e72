import pytest

from lm_dynamics.analyses.ablation.claims import PARTS

FAILURES = {
    "C8a": {"controller_rank": 30},
    "C8-controllers": {"controller_rank": 30},
    "C8b": {"slow_rank": 30},
    "C8-slow": {"slow_rank": 30, "slow_group": "slowest"},
    **{part.name: {"d": -1} for part in PARTS if part.name.startswith("C8-d")},
}


@pytest.mark.parametrize("name", [part.name for part in PARTS])
def test_the_published_values_support_a_part_and_contrary_ones_fail_it(claim_rows, name):
    assert claim_rows("C8")["verdict"][name] == "supported"
    assert claim_rows("C8", **FAILURES[name])["verdict"][name] == "not supported"


def test_the_statistics_are_those_worked_out_by_hand(claim_rows):
    rows = claim_rows("C8").loc[["C8a", "C8b"]]
    assert rows["value"].tolist() == pytest.approx([1, 0.99], abs=0.006)
    assert set(rows["control"]) == {0.5}


def test_an_ablation_without_a_close_match_is_still_ranked_among_random_groups(claim_rows):
    verdicts = claim_rows("C8", ablation_verdict="inconclusive")["verdict"]
    assert (verdicts["C8a"], verdicts["C8-controllers"]) == ("supported", "inconclusive")


@pytest.mark.parametrize(("part", "kind"), [("C8a", "fixed"), ("C8-controllers", "matched")])
def test_groups_too_few_to_pass_a_group_do_not_fail_its_claim(claim_rows, part, kind):
    failed = {"ablation_verdict": "no more than matched groups", "controller_rank": 9}
    rows = [claim_rows("C8", **failed, **{f"{kind}_groups": n}) for n in (10, 20)]
    assert [each["verdict"][part] for each in rows] == ["inconclusive", "not supported"]


def test_the_slowest_stand_in_for_integrators(claim_rows):
    assert claim_rows("C8", slow_group="slowest")["verdict"]["C8b"] == "supported"
