import dataclasses

import pandas as pd
import pytest

from lm_dynamics.errors import DataError
from lm_dynamics.probes.comparison import ModelComparison
from lm_dynamics.probes.settings import ProbeSettings
from lm_dynamics.text.reading import parse_text
from lm_dynamics.text.vocabulary import Vocabulary


def compare_models(a, b, documents, seed):
    return ModelComparison(b, a.network, documents, seed, ProbeSettings())(a)


def scores(table, control=""):
    rows = table[table["control"] == control]
    return rows.pivot(index=["layer", "other_layer"], columns="metric", values="value")


def test_a_model_matches_itself_layer_by_layer_under_another_vocabulary(make_model, held_out):
    model, other = make_model(), make_model()
    other.network.embedding.weight.data = model.network.embedding.weight.data.flip(0)
    other = dataclasses.replace(other, vocabulary=Vocabulary(model.vocabulary.tokens[::-1]))
    table = compare_models(model, other, held_out.documents, seed=0)
    found = scores(table)
    assert found.shape == (9, 4)
    for (layer, other_layer), row in found.iterrows():
        assert row.min() == pytest.approx(1) if layer == other_layer else row.max() < 0.99
    assert scores(table, "misaligned").max(axis=None) < 0.06


def test_a_character_model_is_aligned_with_a_word_model_by_word(make_model, held_out):
    table = compare_models(make_model(level="char"), make_model(widths=(5,)), held_out.documents, 0)
    real, chance = (scores(table, control).loc[(0, -1)] for control in ("", "misaligned"))
    assert (real > 5 * chance).all()


def test_a_series_gives_what_single_comparisons_give(make_model, held_out):
    other, documents = make_model(seed=9), held_out.documents[:2]
    comparison = ModelComparison(other, make_model().network, documents, 0, ProbeSettings())
    for model in (make_model(seed=1), make_model(seed=2)):
        found = comparison(model)
        assert scores(found).shape == (3 * (1 + len(model.network.cells)), 4)
        pd.testing.assert_frame_equal(found, compare_models(model, other, documents, 0))


@pytest.mark.parametrize("sentences", [1, 20])
def test_too_short_a_text_is_refused(make_model, sentences):
    model = make_model()
    documents = parse_text("The farmer saw a horse. " * sentences, model.tokenizer)
    with pytest.raises(DataError, match="longer text"):
        compare_models(model, model, documents, seed=0)
