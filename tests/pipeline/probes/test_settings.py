import pytest

from lm_dynamics.analyses import ProbeSettings
from lm_dynamics.core.errors import SettingError
from lm_dynamics.pipeline.probes.settings import LabelFile, probe_steps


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


def test_steps_are_log_spaced_through_the_first_tenth_and_then_every_tenth():
    early = [0, 1, 2, 4, 8, 16, 32, 64, 128, 256]
    assert probe_steps(5120, ProbeSettings()) == [*early, *range(512, 5121, 512)]


@pytest.mark.parametrize("max_steps", [0, 1, 3, 10])
def test_a_very_short_run_is_probed_at_every_step(max_steps):
    assert probe_steps(max_steps, ProbeSettings()) == list(range(max_steps + 1))


def test_given_steps_are_taken_as_far_as_the_run_goes():
    assert probe_steps(50, ProbeSettings(steps=[40, 5, 5, 900])) == [5, 40]


def test_fewer_snapshots_still_crowd_at_the_start_and_reach_the_end():
    assert probe_steps(4000, ProbeSettings(snapshots=8)) == [0, 1, 10, 100, 1000, 2000, 3000, 4000]
    assert probe_steps(4000, ProbeSettings(snapshots=2)) == [0, 4000]
