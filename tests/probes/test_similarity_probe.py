import dataclasses

import pytest
import torch

from lm_dynamics.measures.similarity import svcca
from lm_dynamics.probes import reading
from lm_dynamics.probes.references import misaligned
from lm_dynamics.probes.similarity_probe import SimilarityProbe
from lm_dynamics.probes.tagger import Tagger, feature_values
from lm_dynamics.text.tokenizer import Tokenizer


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


@pytest.fixture
def measure(suite, tagger, make_settings, values, monkeypatch):
    monkeypatch.setattr(reading, "_BATCH_TOKENS", 500)
    probe = SimilarityProbe({("pos", ""): tagger}, suite.probe_set, make_settings())
    return lambda model: values(probe(model, suite.probe_set))


def test_a_model_that_is_the_tagger_scores_one_and_its_controls_do_not(tagger, measure, make_model):
    model = make_model(widths=(6,))
    model.network.cells[0].rnn.load_state_dict(tagger.lstm.state_dict())
    model.network.embedding.weight.data = tagger.embed(tagger.encode(model.vocabulary.tokens))
    # The tagger is not shown the ends of paragraphs.
    found = measure(dataclasses.replace(model, tokenizer=Tokenizer(eos="none")))
    for metric in ("svcca", "fixed_rank_cca", "pwcca", "cka"):
        assert found[metric, 0, "pos", ""] == pytest.approx(1, abs=1e-5)
        assert found[metric, 0, "pos", "misaligned"] < 0.1
        assert found[metric, 0, "pos", "misaligned"] < found[metric, 0, "pos", "untrained"] < 0.8


def test_scores_summed_over_batches_equal_svcca_of_the_whole(suite, tagger, measure, make_model):
    model, probe_set = make_model(), suite.probe_set
    found = measure(model)
    for control, source in (("", tagger), ("untrained", tagger.untrained())):
        view = source.states(probe_set.passages, probe_set.warmup)
        for layer, states in probe_set.states(model).items():
            assert found["svcca", layer, "pos", control] == pytest.approx(svcca(states, view))


def test_misalignment_pairs_no_passage_with_itself_and_loses_no_sample(suite):
    sizes = torch.tensor([len(words) - 16 for words in suite.probe_set.passages])
    passage = torch.arange(len(sizes)).repeat_interleave(sizes)
    moved = misaligned(passage, suite.probe_set)
    assert (moved != passage).all()
    assert torch.equal(moved.sort().values, passage)
