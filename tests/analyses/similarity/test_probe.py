import dataclasses

import pandas as pd
import pytest
import torch

from lm_dynamics.analyses import ProbeSettings
from lm_dynamics.analyses.similarity.probe import ModelComparison, SimilarityProbe
from lm_dynamics.core.errors import DataError
from lm_dynamics.measures.similarity import svcca
from lm_dynamics.pipeline.probes.tagger import Tagger, feature_values
from lm_dynamics.text.reading import parse_text
from lm_dynamics.text.tokenizer import Tokenizer
from lm_dynamics.text.vocabulary import Vocabulary


@pytest.fixture(scope="module")
def suite(prepare):
    """With a warm-up that outlasts the zero state's trace, which misaligned passages share."""
    return prepare(taggers=[], warmup=16, passage_words=64)


@pytest.fixture
def tagger(suite):
    """Its weights are unlike those that it started with."""
    features = feature_values(word for passage in suite.probe_set.passages for word in passage)
    tagger = Tagger(features, ["a", "b"], width=6, seed=0)
    tagger.load_state_dict(Tagger(features, ["a", "b"], width=6, seed=1).state_dict())
    return tagger


def misaligned(view, probe_set):
    return view.roll(max(map(len, probe_set.passages)) - probe_set.warmup, dims=0)


@pytest.fixture
def measure(suite, tagger, make_settings, values, monkeypatch):
    monkeypatch.setattr("lm_dynamics.pipeline.probes.probe_set._BATCH_TOKENS", 500)

    def measure(model):
        taggers, probe_set = {("pos", ""): tagger}, suite.probe_set
        return values(
            SimilarityProbe(taggers, probe_set, make_settings(), model.network)(model, probe_set)
        )

    return measure


def test_a_model_that_is_the_tagger_scores_one_and_its_controls_do_not(tagger, measure, make_model):
    model = make_model(widths=(6,))
    model.network.cells[0].rnn.load_state_dict(tagger.lstm.state_dict())
    model.network.embedding.weight.data = tagger.embed(tagger.encode(model.vocabulary.tokens))
    # The tagger is not shown the ends of paragraphs.
    measured = measure(dataclasses.replace(model, tokenizer=Tokenizer(eos="none")))
    for metric in ("svcca", "fixed_rank_cca", "pwcca", "cka"):
        assert measured[metric, 0, "pos", ""] == pytest.approx(1, abs=1e-5)
        assert measured[metric, 0, "pos", "misaligned"] < 0.1
        assert (
            measured[metric, 0, "pos", "misaligned"] < measured[metric, 0, "pos", "untrained"] < 0.8
        )


@pytest.mark.parametrize("is_limited", [False, True])
def test_scores_summed_over_batches_equal_svcca_of_the_whole(
    suite, tagger, measure, make_model, monkeypatch, is_limited
):
    model, probe_set = make_model(), suite.probe_set
    model.network.has_positions = (
        is_limited  # so that nothing is held, and each layer is read alone
    )
    for limit, value in {"_MOST_HELD": 1, "_FEW_SUMS": 1, "_TAGGED_PASSAGES": 7}.items():
        monkeypatch.setattr(f"lm_dynamics.analyses.similarity.probe.{limit}", value)
    measured = measure(model)
    for control, source in (
        ("", tagger),
        ("untrained", tagger.untrained()),
        ("misaligned", tagger),
    ):
        view = source.states(probe_set.passages, probe_set.warmup)
        view = misaligned(view, probe_set) if control == "misaligned" else view
        for layer, states in probe_set.states(model).items():
            assert measured["svcca", layer, "pos", control] == pytest.approx(svcca(states, view))


def test_misalignment_pairs_no_passage_with_itself_and_loses_no_sample(suite):
    sizes = torch.tensor([len(words) - 16 for words in suite.probe_set.passages])
    passage = torch.arange(len(sizes)).repeat_interleave(sizes)
    moved = misaligned(passage, suite.probe_set)
    assert (moved != passage).all()
    assert torch.equal(moved.sort().values, passage)


def compare_models(a, b, documents, seed):
    return ModelComparison(b, a, documents, seed, *[ProbeSettings()] * 2)(a)


def scores(table, control=""):
    rows = table[table["control"] == control]
    return rows.pivot(index=["layer", "other_layer"], columns="metric", values="value")


def test_a_model_matches_itself_layer_by_layer_under_another_vocabulary(make_model, held_out):
    model, other = make_model(), make_model()
    other.network.embedding.weight.data = model.network.embedding.weight.data.flip(0)
    other = dataclasses.replace(other, vocabulary=Vocabulary(model.vocabulary.tokens[::-1]))
    table = compare_models(model, other, held_out.documents, seed=0)
    measured = scores(table)
    assert measured.shape == (9, 4)
    for (layer, other_layer), row in measured.iterrows():
        assert row.min() == pytest.approx(1) if layer == other_layer else row.max() < 0.99
    assert scores(table, "misaligned").max(axis=None) < 0.06


def test_a_character_model_is_aligned_with_a_word_model_by_word(make_model, held_out):
    table = compare_models(make_model(level="char"), make_model(widths=(5,)), held_out.documents, 0)
    real, chance = (scores(table, control).loc[(0, -1)] for control in ("", "misaligned"))
    assert (real > 5 * chance).all()


def test_a_series_gives_what_single_comparisons_give(make_model, held_out):
    other, documents = make_model(seed=9), held_out.documents[:2]
    comparison = ModelComparison(other, make_model(), documents, 0, *[ProbeSettings()] * 2)
    for model in (make_model(seed=1), make_model(seed=2)):
        measured = comparison(model)
        assert scores(measured).shape == (3 * (1 + len(model.network.cells)), 4)
        pd.testing.assert_frame_equal(measured, compare_models(model, other, documents, 0))


@pytest.mark.parametrize("sentences", [1, 20])
def test_too_short_a_text_is_refused(make_model, sentences):
    model = make_model()
    documents = parse_text("The farmer saw a horse. " * sentences, model.tokenizer)
    with pytest.raises(DataError, match="longer text"):
        compare_models(model, model, documents, seed=0)


@pytest.mark.parametrize("limit", [None, "_MOST_HELD", "_MOST_SUMS"])
def test_streamed_comparisons_equal_svcca_of_whole_views(make_model, held_out, monkeypatch, limit):
    monkeypatch.setattr("lm_dynamics.pipeline.probes.probe_set._BATCH_TOKENS", 700)
    monkeypatch.setattr("lm_dynamics.analyses.similarity.probe.ROWS", 100)  # shorter than a passage
    if limit:
        monkeypatch.setattr(f"lm_dynamics.analyses.similarity.probe.{limit}", 1)
    model, other = make_model(), make_model("gru", widths=(5,), seed=3)
    other.network.has_positions = True
    comparison = ModelComparison(other, model, held_out.documents[:2], 0, *[ProbeSettings()] * 2)
    probe_set, measured = comparison.probe_set, comparison(model).query("metric == 'svcca'")
    mine, theirs = probe_set.states(model), probe_set.states(other)
    assert len(measured) == 3 * 2 * 2
    for row in measured.itertuples():
        y = theirs[row.other_layer]
        expected = svcca(mine[row.layer], misaligned(y, probe_set) if row.control else y)
        assert row.value == pytest.approx(expected, abs=1e-9)


def test_a_large_models_snapshots_are_compared_layer_with_same_layer(
    make_model, held_out, monkeypatch
):
    last, earlier = make_model(), make_model(seed=1)

    def against_last(model):
        return ModelComparison(last, model, held_out.documents[:2], 0, *[ProbeSettings()] * 2)(
            earlier
        )

    whole = against_last(last)
    monkeypatch.setattr("lm_dynamics.analyses.similarity.probe._MOST_PAIRED_UNITS", 1)
    pd.testing.assert_frame_equal(against_last(last), whole)  # a recurrent model has few layers
    last.network.has_positions = True
    expected = whole.query("layer == other_layer").reset_index(drop=True)
    pd.testing.assert_frame_equal(against_last(last), expected)
    pd.testing.assert_frame_equal(against_last(earlier), whole)  # as for `compare=`
