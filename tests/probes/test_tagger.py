import pytest

from lm_dynamics.probes.tagger import Tagger, feature_values, spelling_features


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
