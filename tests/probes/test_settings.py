import pytest

from lm_dynamics.errors import SettingError
from lm_dynamics.probes.settings import LabelFile, ProbeSettings


def test_short_forms_mean_the_same_as_long_ones_and_survive_being_saved():
    short = ProbeSettings(labels={"ner": "ner.tsv"}, custom="mine.py:probe")
    assert short.labels == {"ner": LabelFile(path="ner.tsv")}
    assert short.custom == ({"_target_": "mine.py:probe"},)
    assert ProbeSettings(**short.model_dump(mode="json")) == short


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"labels": {"pos": "x.tsv"}}, "'pos' cannot name a tagger"),
        ({"labels": {"a/b": "x.tsv"}}, "'a/b' cannot name a tagger"),
        ({"labels": {"ner": {"path": "x", "colum": "y"}}}, "Did you mean .*column"),
        ({"custom": [{"threshold": 1}]}, "needs a _target_"),
        ({"warmup": 128}, "less than probes.passage_words"),
        ({"min_occurrences": 9}, "must not exceed"),
        ({"variance": 99}, "probes.variance=99"),
    ],
)
def test_a_bad_setting_is_named(values, message):
    with pytest.raises(SettingError, match=message):
        ProbeSettings(**values)
