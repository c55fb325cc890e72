"""Regions' surprisals, items' verdicts, and what chance gives."""

import json

import numpy as np
import pandas as pd
import pytest

import lm_dynamics
from lm_dynamics.core.errors import DataError
from tests.analyses.stimuli import suite, word_order
from tests.conftest import NOUNS, findings

pytestmark = pytest.mark.usefixtures("no_report")


@pytest.fixture
def scored(tmp_path):
    def run(model, *suites):
        (tmp_path / "suites.json").write_text(json.dumps(suites))
        text = "The farmer saw the river, and the horse left the garden. " * 30
        return lm_dynamics.analyze(model, text, preset="none", suites=tmp_path / "suites.json")

    return run


@pytest.mark.parametrize("level", ["word", "char", "subword"])
def test_a_region_has_the_surprisal_of_its_own_tokens(lively, make_hf, scored, level):
    model = lm_dynamics.load(*make_hf()) if level == "subword" else lively(level=level)
    items = [
        {"a": ["The " + noun, ",", "", " the horse", "."], "b": ["", "The", noun, "saw", "a river"]}
        for noun in NOUNS[:8]
    ]
    results = scored(model, suite(items, "(4;%a%) > (4;%b%) + 5 | (*;%a%) > (*;%b%)"))
    start = model.vocabulary.decode(lm_dynamics.models.prediction.sentence_start(model.codec))

    def bits(text):
        if level == "subword":
            tokens = model.tokenize(text.strip())
        else:
            tokens = (
                list(text)
                if level == "char"
                else text.replace(",", " ,").replace(".", " .").split()
            )
        return -model.log_probabilities([*start, *tokens]).sum() / np.log(2) if tokens else 0

    expected = []
    for noun in NOUNS[:8]:
        a = [f"The {noun}", ", ", "", "the horse", "."]
        for parts in (a, ["", "The ", f"{noun} ", "saw ", "a river "]):
            expected.append(np.diff([bits("".join(parts[:n])) for n in range(6)]))
    np.testing.assert_allclose(results.suite_regions["surprisal"], np.ravel(expected), atol=1e-3)
    pairs = zip(expected[::2], expected[1::2], strict=True)
    verdicts = [a[3] > b[3] + 5 or a.sum() > b.sum() for a, b in pairs]
    assert results.suite_items["correct"].tolist() == verdicts
    assert results.curve("suite_accuracy", group="all")[0] == np.mean(verdicts)


def test_chance_follows_from_the_formulas_and_a_tie_is_wrong(make_model, scored):
    items = [
        {name: [f"The {noun}", name, "left"] for name in ("saw", "found", "built")}
        for noun in NOUNS
    ]
    formulas = {
        "one": ["(2;%saw%) < (2;%found%)"],
        "least of three": ["(2;%saw%) < (2;%found%)", "(2;%saw%) < (2;%built%)"],
        "shorter": ["(2;%saw%) < (2;%found%) + (3;%found%)"],
        "tie": ["(1;%saw%) < (1;%found%) | (1;%saw%) > (1;%found%)"],
    }
    results = scored(make_model(), *(suite(items, *each, name=n) for n, each in formulas.items()))
    assert results.suites["control"].tolist() == pytest.approx([1 / 2, 1 / 3, 1, 0], abs=0.02)
    assert results.suites["accuracy"].tolist()[2:] == [1, 0]
    assert results.curve("suite_accuracy", group="all", control="chance")[0] == pytest.approx(
        11 / 24, abs=0.01
    )


def test_an_item_that_turns_on_an_unknown_word_is_skipped(make_model, scored):
    items = [
        {"a": ["The zebra", "saw"], "b": ["A zebra", "saw"]},
        {"a": ["The zebra", "saw"], "b": ["The zebras", "saw"]},
        {"a": ["The horse", "neighed"], "b": ["A horse", "neighed"]},
    ]
    formula = "(2;%a%) < (2;%b%)"
    results = scored(make_model(), suite(items, formula), suite(items[1:], formula, name="none"))
    assert results.suites[["items", "skipped"]].to_numpy().tolist() == [[1, 2], [0, 2]]
    assert results.suite_items["item"].tolist() == [1]
    assert results.suite_regions["surprisal"].isna().tolist() == [True, False] * 2
    assert results.summary["suites"]["with_unknown_words"] == 1
    assert "4 of the 5 items" in " ".join(results.summary["warnings"])
    with pytest.raises(DataError, match="'zebra'"):
        scored(make_model(), suite(items[1:], formula))


def test_an_untrained_model_that_passes_by_luck_is_no_finding(make_model, scored):
    each = [scored(make_model(seed=seed), word_order()) for seed in range(4)]
    assert max(results.suites["accuracy"][0] for results in each) == 1
    assert not any(findings(results.tables)["suite_accuracy"].clear for results in each)


@pytest.mark.slow
def test_gpt2_has_its_published_verdicts(shared_data):
    gpt2, bare = "hf:openai-community/gpt2", {"start_token": "none"}
    results = lm_dynamics.analyze(gpt2, preset="none", suites=shared_data / "syntaxgym", load=bare)
    ours = results.suite_items.assign(item=results.suite_items.groupby("suite").cumcount())
    both = ours.merge(
        pd.read_csv(shared_data / "published" / "syntaxgym_gpt2.csv"), on=["suite", "item"]
    )
    assert len(both) == 267 and (both["correct_x"] == both["correct_y"]).sum() >= 266
    assert findings(results.tables)["suite_accuracy"].clear
