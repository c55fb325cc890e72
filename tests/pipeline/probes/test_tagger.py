import numpy as np
import pytest

from lm_dynamics.analyses import ProbeSettings
from lm_dynamics.pipeline.probes.tagger import (
    Example,
    Examples,
    Tagger,
    feature_values,
    spelling_features,
    train_tagger,
)


@pytest.mark.parametrize(
    ("word", "features"),
    [
        ("Walking", ("walking", "ing", "Xx")),
        ("12,500", ("12,500", "500", "9,9")),
        ("ÉTÉ", ("été", "été", "X")),
        ("@-@", ("-", "-", "-")),
    ],
)
def test_a_word_is_read_as_its_lower_case_its_ending_and_its_shape(word, features):
    assert spelling_features(word) == features


def test_a_word_is_unknown_only_if_no_spelling_of_it_was_in_training():
    tagger = Tagger(feature_values(["the", "well", "-"]), ["a", "b"], width=4, seed=0)
    assert tagger.unknown_rate(["The", "well", "@-@", "bell"]) == 1 / 4


SETTINGS = ProbeSettings(warmup=1, tagger_width=16, tagger_steps=150)


def test_a_tagger_learns_a_label_that_only_context_gives():
    passages = np.random.default_rng(0).choice(["x", "y"], size=(200, 20)).tolist()
    examples = [Example(words, [None, *words[:-1]]) for words in passages]
    scores = train_tagger(Examples(examples[:160], examples[160:]), SETTINGS, 0).scores
    assert scores["accuracy"] > 0.97
    assert scores["per_word_baseline"] == pytest.approx(0.5, abs=0.06)


def test_an_unknown_word_is_labelled_by_its_ending_and_shape():
    rng = np.random.default_rng(0)

    def word(label):
        stem = "".join(rng.choice(list("bcdfghklmnprst"), size=7))
        return {"ADV": f"{stem}ally", "VERB": f"{stem}ing", "PROPN": stem.title()}[label]

    labels = rng.choice(["ADV", "VERB", "PROPN"], size=(90, 10)).tolist()
    examples = [Example(list(map(word, row)), row) for row in labels]
    trained = train_tagger(Examples(examples[:80], examples[80:]), SETTINGS, 0)
    assert trained.unknown_rate(examples[-1].words) == 1
    assert trained.scores["accuracy"] > 0.95


def test_baselines_learn_from_training_and_are_scored_beyond_the_warm_up():
    training = [Example(["a", "a", "a", "b"], ["A", "A", "A", "B"])]
    test = [Example(["a", "a", "b", "b", "new", "b"], ["B", "A", "B", "B", "B", None])]
    scores = train_tagger(Examples(training, test), SETTINGS, 0).scores
    assert (scores["majority_baseline"], scores["per_word_baseline"]) == (1 / 4, 3 / 4)
    assert (scores["training_words"], scores["test_words"]) == (4, 4)
