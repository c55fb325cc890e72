from math import log2

import pytest

from lm_dynamics.analyses.similarity.claims import PARTS
from lm_dynamics.pipeline.claims import ClaimPart

NAMES = [part.name for part in PARTS if isinstance(part, ClaimPart)]
RANK = "fixed_rank_cca"
SLOW, QUICK = {0: 0.2, 1000: 0.5}, {0: 0.1, 30: 0.3}
MEASURES = {"S3a": RANK, "S3-svcca": "svcca", "S3-pwcca": "pwcca", "S3-cka": "cka"}
FAILURES = [
    ("S3b", {(RANK, "pos", ""): {0: 0.2, 700: 0.5, 1000: 0.4}}),
    ("S3c", {(RANK, "pos", ""): {0: 0.2, 100: 0.5}}),
    ("S3c", {(RANK, "pos", ""): {0: 0.5, 1000: 0.2}}),  # it only ever falls
]
for first, metric in MEASURES.items():
    rising = first.replace("S3", "S4")
    FAILURES += [
        (first, {(metric, "pos", ""): SLOW, (metric, "topic", ""): QUICK}),
        (first, {(metric, "pos", ""): {0: 0.2}}),
        (first, {(metric, "pos", "untrained"): {0: 0.2, 100: 0.67, 1000: 0.3}}),
        (f"S3-gain-{metric}", {(metric, "pos", "misaligned"): {0: 0.05, 100: 0.4}}),
        (rising, {(metric, "topic", ""): QUICK}),
        (rising, {(metric, "topic", "misaligned"): {0: 0.05, 1000: 0.3}}),
        (f"S4-rise-{metric}", {(metric, "topic", "untrained"): {0: 0.1, 1000: 0.35}}),
    ]


def test_curves_like_the_papers_support_every_part(judged, trained):
    verdicts = judged([trained(seed) for seed in range(3)])["verdict"]
    assert set(verdicts[NAMES]) == {"supported"}
    assert set(verdicts[verdicts.index.str.startswith("C")]) == {"not measured"}


@pytest.mark.parametrize(("part", "curves"), FAILURES, ids=[part for part, _ in FAILURES])
def test_curves_that_contradict_a_part_fail_it(judged, trained, part, curves):
    rows = judged([trained(seed, curves) for seed in range(3)], claim=part[:2])
    assert rows["verdict"][part] == "not supported"


def test_every_part_has_a_case_that_fails():
    assert {part for part, _ in FAILURES} == set(NAMES)


def test_the_statistics_are_those_worked_out_by_hand(judged, trained):
    values = judged([trained(0, noise=0)])["value"]
    expected = {
        "S3a": log2(900 / 90),
        "S3b": 0.401,
        "S3c": 0.1,
        "S3-gain-svcca": 0.3,
        "S4a": 0.1,
    }
    assert values[list(expected)].to_dict() == pytest.approx(expected)


def test_the_peak_is_not_judged_against_a_cut_that_never_came(judged, trained):
    for schedule, expected in (
        ("warmup_decay", ("not measured", "supported")),
        ("plateau", ("not testable at this size",) * 2),
    ):
        verdicts = judged([trained(s, cut=None, schedule=schedule) for s in range(3)])["verdict"]
        assert (verdicts["S3b"], verdicts["S3a"]) == expected


@pytest.mark.parametrize(
    "topic", [{(RANK, "topic", ""): {0: 0.1}}, {(RANK, "topic", "untrained"): {0: 0.1, 1000: 0.3}}]
)
def test_pos_does_not_come_before_a_topic_that_is_never_learned(judged, trained, topic):
    row = judged([trained(s, topic) for s in range(3)]).loc["S3a"]
    assert (row["verdict"], row["reason"]) == ("inconclusive", "undefined in 3 of 3 runs")


def test_pos_first_is_not_supported_without_its_controls(judged, trained):
    row = judged([trained(s, {(RANK, "pos", "untrained"): None}) for s in range(3)]).loc["S3a"]
    assert (row["verdict"], row["reason"]) == ("inconclusive", "undefined in 3 of 3 runs")
