from math import log2

import pytest

from lm_dynamics.analyses.concentration.claims import PARTS
from lm_dynamics.pipeline.claims import ClaimPart

NAMES = [part.name for part in PARTS if isinstance(part, ClaimPart)]
RHO = "gradient_frequency_correlation"
FLAT, FADING = {0: 0.0}, {0: 0, 100: 0.7, 1000: 0.05}
FAILURES = [
    ("S1a", {(RHO, "all", ""): FLAT}),
    ("S1a", {(RHO, "all", ""): {0: 0, 10: 0.8, 60: 0.8, 100: 0}}),  # many probes, but few steps
    ("S1b", {("gradient_concentration", "all", ""): {0: 0.11, 100: 0.2, 1000: 0.1}}),
    ("S1-last", {(RHO, "all", ""): FADING}),
    ("S2a", {(RHO, "closed", ""): {0: 0, 500: 0, 1000: 0.6}}),
    ("S2b", {(RHO, "closed", ""): FADING}),
    ("S2b", {(RHO, "closed", ""): {0: 0, 60: 0.3, 1000: 0.7}}),
    ("S2b", {(RHO, "closed", ""): FLAT}),  # level, but it never rose
    ("S2c", {(RHO, "open", ""): {0: 0, 400: 0.6}}),
    ("S2-order", {(RHO, "open", ""): {0: 0, 30: 0.6}}),
    ("S2-order", {(RHO, "open", ""): FLAT}),
]
for claim, group in (("S1", "all"), ("S2", "closed"), ("S2", "open")):
    FAILURES += [
        (f"{claim}-peak-{group}", {(RHO, group, ""): {0: 0, 100: 0.1}}),
        (f"{claim}-rows-{group}", {(RHO, group, ""): FLAT, (RHO, group, "decoder_row"): {0: -0.3}}),
        (f"{claim}-rows-{group}", {(RHO, group, "decoder_row"): {0: 0, 30: 0.6}}),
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
        "S1a": 0.3,
        "S1b": 0.13 / 0.11 - 1,
        "S2a": 0.5 - (0.5 - 0.5 * 55 / 60) * 10 / 200,  # steps 50 to 250; the first ten are lower
        "S2b": (0.5 - 0.5 * 55 / 60) * 10 / 200,
        "S2c": 0.3,
        "S2-order": log2(900 / 54),
    }
    assert values[list(expected)].to_dict() == pytest.approx(expected)


def test_an_unfinished_run_is_not_measured(judged, trained):
    rows = judged([trained(0), trained(1), trained(2, status="interrupted")])
    assert (rows["seeds"]["S1a"], rows["verdict"]["S1a"]) == (2, "inconclusive")
