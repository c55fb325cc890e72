"""Suites in SyntaxGym's format, and their formulas."""

import json
import random

import pytest

from lm_dynamics.analyses.suites.files import read_suites
from lm_dynamics.analyses.suites.formulas import Formula
from lm_dynamics.core.errors import DataError
from tests.analyses.stimuli import word_order

BITS = {(1, "a"): 1.0, (2, "a"): 2.0, (1, "no-b"): 1.0005, (None, "a"): 3.0}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("(1;%a%) = (1;%no-b%)", True),
        ("(1;%a%) + 0.01 = (1;%no-b%)", False),
        ("(1;%a%) < (1;%a%) | (1;%a%) > (1;%a%)", False),
        ("(*;%a%) - (2;%a%) - (1;%a%) = 0", True),
        ("((1;%a%)-(2;%a%))>-1.5", True),
        ("[( 1 ; %a% ) > 0] & [(2;%a%) > 0] & [(*;%a%) < 0]", False),
        ("(1;%a%) > 0 | (1;%a%) > 5 & (2;%a%) > 5", True),
        (" + ".join(["(1;%a%)"] * 900) + " = 900", True),
    ],
    ids=range(8),
)
def test_a_formula_means_what_it_says(text, expected):
    assert Formula(text).holds(BITS.__getitem__) == expected


def test_random_formulas_agree_with_their_own_trees():
    rng = random.Random(0)

    def number(depth):
        if not depth:
            return rng.choice([("(1;%a%)", 1), ("(2;%a%)", 2), ("-3", -3)])
        (left, a), (right, b) = number(depth - 1), number(rng.randrange(depth))
        return rng.choice([(f"{left} + {right}", a + b), (f"{left} - [{right}]", a - b)])

    def truth(depth):
        if not depth:
            (left, a), (right, b) = number(2), number(2)
            sign, value = rng.choice([("<", a < b), (">", a > b), ("=", a == b)])
            return f"(1;%a%) + {left} {sign} {right} + 1", value
        (left, a), (right, b) = truth(depth - 1), truth(depth - 1)
        return rng.choice([(f"({left}) & [{right}]", a and b), (f"{left} | {right}", a or b)])

    for text, value in (truth(2) for _ in range(100)):
        assert Formula(text).holds(BITS.__getitem__) == value, text


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("(1;%a%)", "does not compare"),
        ("1 < 2", "does not compare"),
        ("(1;%a%) < 2 < 3", "< needs a number"),
        ("(1;%a%) & (2;%a%)", "& needs a comparison"),
        ("[(1;%a%) < 2)", r"\] is needed"),
        ("(1;%a%) <", "at its end"),
        ("(1;%a%) * 2 > 1", "operator"),
        ("max((1;%a%), 2) > 1", "a region or a number"),
        ("[" * 2000, "deep"),
        ("(1;%a%) + " * 2000, "characters"),
    ],
    ids=range(10),
)
def test_anything_else_is_refused(text, said):
    with pytest.raises(ValueError, match=said):
        Formula(text)


def regions(suite):
    return suite["items"][2]["conditions"][1]["regions"]


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda s: s["items"][2]["conditions"].pop(), r"item 3 of .*b\.json.*'bad'"),
        (lambda s: regions(s).pop(1), r"item 3 of .*b\.json.*region 2 .*'bad'"),
        (lambda s: regions(s)[0].pop("content"), r"item 3 of .*b\.json.*`content`"),
        (lambda s: regions(s).append(regions(s)[0]), "item 3 .*region 1 twice"),
        (lambda s: [each.update(content=" ") for each in regions(s)], "item 3 .*words"),
        (lambda s: s["items"][2].update(item_number=1), "item 1 twice"),
        (lambda s: s["items"][2].update(item_number="3b"), "'3b'"),
        (lambda s: s.update(predictions=["(2;%good%) <"]), r"b\.json cannot be read"),
        (lambda s: s.update(predictions=[{"relation": "lessthan"}]), "no `formula`"),
        (lambda s: s.update(predictions=[]), "`predictions`"),
        (lambda s: s.update(items={}), "`items`"),
        (lambda s: s["meta"].update(metric="mean"), "'mean'"),
        (lambda s: s["meta"].update(name="order"), r"b\.json is named 'order'.*a\.json"),
        (lambda s: s["meta"].update(name="all"), "the mean"),
    ],
    ids=range(14),
)
def test_a_faulty_suite_is_refused_with_its_file_and_item(tmp_path, damage, said):
    damage(faulty := word_order(name="other"))
    for name, suite in (("a", word_order()), ("b", faulty)):
        (tmp_path / f"{name}.json").write_text(json.dumps(suite))
    with pytest.raises(DataError, match=f"(?s){said}"):
        read_suites(str(tmp_path), None, "encoding")


def test_a_suite_that_a_script_wrote_loosely_is_the_same_suite(tmp_path):
    (tmp_path / "tidy.json").write_text(json.dumps(suite := word_order(3)))
    suite |= {"meta": None, "predictions": [suite["predictions"][0]["formula"]]}
    for region in regions(suite):
        region.update(region_number=str(region["region_number"]), content=f" {region['content']}")
    regions(suite).reverse()
    (tmp_path / "loose.JSON").write_text(json.dumps(suite, indent=2), "utf-16")
    (tmp_path / "README.md").write_text("Two suites.")
    loose, tidy = read_suites(str(tmp_path), None, "encoding")
    assert (loose.name, tidy.name) == ("loose", "order") and repr(loose.items) == repr(tidy.items)
