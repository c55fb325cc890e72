import re

import pytest

from lm_dynamics import Results
from lm_dynamics.analyses.ablation import report
from lm_dynamics.analyses.ablation.report import SECTIONS, UNLEARNED
from lm_dynamics.core.sections import Lead

HURTS, NO_MORE = "hurts more than {} groups", "no more than {} groups"


def ablated(tables, **columns):
    """The finding on each row of ablation.csv, and then any that sums up the ordinary ones."""
    rows = tables["ablation.csv"].assign(**columns)
    return list(SECTIONS[0].findings(Results(tables | {"ablation.csv": rows})))


def test_an_ablation_with_few_groups_is_inconclusive(learned):
    unsettled = dict.fromkeys(["verdict", "matched_verdict"], "inconclusive")
    unranked = ablated(learned, rank=[4, 3, 2, 1], fixed_rank=None, is_matched=True, **unsettled)
    for finding, others in zip(unranked[:4], ["None", 1, 2, 3], strict=True):
        assert f" {others} of 4 groups" in finding.sentence and "needs 99" in finding.sentence
    few = ablated(learned, fixed_groups=9, fixed_rank=1, **unsettled)
    assert re.search("None of 9 groups of that size[^.]*needs 99", few[0].sentence)
    assert not any(finding.clear for finding in unranked + few)


@pytest.mark.parametrize(
    ("random", "matched", "first", "second"),
    [
        (HURTS, HURTS, "stands out: none of 99", "not explain it: 2 of 99"),
        (HURTS, NO_MORE, "stands out: none of 99", "may explain it: 2 of 99"),
        (HURTS, "inconclusive", "stands out: none of 99", "cannot be told apart"),
        (NO_MORE, HURTS, "no unusual harm", "unusual: 2 of 99"),
        (NO_MORE, NO_MORE, "no unusual harm", None),
        (NO_MORE, "inconclusive", "no unusual harm", None),
    ],
)
def test_an_ablation_answers_both_questions(learned, random, matched, first, second):
    verdicts = {"verdict": random.format("random"), "matched_verdict": matched.format("matched")}
    ranks = {"fixed_rank": 1, "fixed_groups": 99, "matched_groups": 99, "rank": 3}
    finding = ablated(learned, is_matched=matched != "inconclusive", **verdicts, **ranks)[0]
    assert finding.clear == (HURTS in (random, matched))
    assert first in finding.sentence and UNLEARNED not in finding.sentence
    assert second in finding.sentence if second else "weight" not in finding.sentence


def test_a_group_that_beats_only_matched_groups_has_those_as_its_control(learned):
    verdicts = {"verdict": NO_MORE.format("random"), "matched_verdict": HURTS.format("matched")}
    means = {"subset_delta_p": -0.04, "fixed_delta_p": -0.05, "matched_delta_p": -0.01}
    finding = ablated(learned, **verdicts, **means)[0]
    assert (finding.clear, finding.value, finding.control) == (True, -0.04, -0.01)
    assert re.findall(r"−\d", finding.sentence) == ["−4", "−1"]
    assert finding.figure == "ablation_matched"


def test_a_harm_is_not_clear_in_a_model_that_has_not_learned(mapped):
    tables = mapped | {"summary.json": mapped["summary.json"] | {"order_gain": 0.0}}
    said = ablated(tables, verdict=HURTS.format("random"))
    assert len(said) == 4
    assert all(not finding.clear and UNLEARNED in finding.sentence for finding in said)


def test_an_ablations_means_are_of_the_tokens_that_gave_its_rank(learned):
    whole = {"delta_p": -0.01, "random_delta_p": -0.02}
    for finding in ablated(learned, subset_delta_p=-0.04, fixed_delta_p=-0.03, **whole)[:4]:
        assert (finding.value, finding.control, finding.sample) == (-0.04, -0.03, 1)
        assert re.findall(r"−\d", finding.sentence) == ["−4", "−3"]


def test_every_positive_or_named_ablation_must_lead_and_the_rest_are_summed_up(learned):
    def leads(*hurts, **columns):
        verdicts = [(HURTS if each else NO_MORE).format("random") for each in hurts]
        said = ablated(learned, matched_verdict="inconclusive", verdict=verdicts, **columns)
        return [finding for finding in said if finding.lead is not None]

    *positive, rest = leads(False, True, True, True)
    assert [(finding.clear, finding.lead) for finding in positive] == [(True, Lead.NEEDED)] * 3
    assert rest.value == 1 and "the controllers on all tokens" in rest.sentence
    assert [finding.lead for finding in leads(*[False] * 4)] == [Lead.USUAL] * 2
    assert [finding.lead for finding in leads(*[False] * 4, group="named")] == [Lead.NEEDED] * 4


def test_the_methods_give_the_folders_own_sizes(mapped):
    paragraph = " ".join(SECTIONS[0].methods(Results(mapped)))
    for phrase in (
        "4 passages of 120",
        "5%",
        "1 passage of 120",
        "Of 99 random",
        "4 groups matched",
    ):
        assert phrase in paragraph
    assert f"{mapped['ablation.csv'].fixed_groups.max()} fixed" in paragraph
    assert f"after {len(mapped['warmup.jsonl'][0])} of warm-up" in paragraph
    assert "of layer 1" in paragraph


@pytest.mark.parametrize("is_matched", [True, False])
def test_a_rank_among_groups_that_are_no_fair_match_is_said_to_decide_nothing(learned, is_matched):
    verdicts = {"verdict": HURTS.format("random"), "matched_verdict": "inconclusive"}
    rows = learned["ablation.csv"].assign(rank=2, is_matched=is_matched, **verdicts)
    ranks = report.ablation_table(Results(learned | {"ablation.csv": rows})).cells["rank, matched"]
    assert set(ranks) == {"2 of 5" if is_matched else "2 of 5 (no fair match)"}
    assert ("decides nothing" in ablated(learned, **rows)[0].sentence) != is_matched


@pytest.mark.parametrize(
    ("plot", "rank"), [(report.ablation_fixed, "fixed_rank"), (report.ablation_matched, "rank")]
)
def test_the_plotted_dots_give_each_groups_rank(mapped, plot, rank):
    tests = plot.table(Results(mapped)).groupby(["group", "tokens"])["delta_p"]
    ranks = tests.agg(lambda changes: (changes <= changes.iloc[0]).sum())
    assert ranks.tolist() == mapped["ablation.csv"][rank].tolist()
