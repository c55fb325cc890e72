"""`experiment=architectures`."""

import pytest

from lm_dynamics import Results, load
from lm_dynamics.cli.overrides import Grammar, read_overrides
from lm_dynamics.cli.runs import TRAIN
from lm_dynamics.models.families import family_of
from lm_dynamics.study.comparison import read_comparison

MODELS = ("word_lstm", "transformer", "mamba")


@pytest.fixture(scope="module")
def presets():
    grammar = Grammar("train", TRAIN.settings)
    asked = (["experiment=architectures", f"model={model}"] for model in MODELS)
    return [TRAIN.settings(**read_overrides(grammar, each)).for_family() for each in asked]


def test_the_bodies_are_within_a_tenth_of_each_other(presets):
    def parameters(model, tokens):
        return family_of(model).config_class.of(model, tokens).parameters

    # What does not grow with the vocabulary.
    bodies = [2 * parameters(each.model, 1000) - parameters(each.model, 2000) for each in presets]
    assert min(bodies) > 300_000 and max(bodies) < 1.1 * min(bodies)


def test_only_the_model_and_its_learning_rate_differ(presets):
    left_out = {"model": True, "optimizer": {"learning_rate"}}
    first, *others = (each.model_dump(exclude=left_out) for each in presets)
    assert others == [first, first] and first["probes"]["words"]
    assert len({(each.model.level, each.model.dropout) for each in presets}) == 1


def test_the_runs_share_tokens_and_probes_and_pool_over_seeds(train, toy_text, tmp_path):
    asked = ["experiment=architectures", "model.hidden_size=16", "model.num_layers=1"]
    asked += [f"data.path={toy_text}/story-00.txt", "trainer.max_steps=2", "probes.steps=[2]"]
    asked += ["probes.taggers=[]", "trainer.sequence_length=32"]
    jobs = [(model, 1) for model in MODELS] + [("word_lstm", 2)]
    runs = [train(tmp_path / f"{m}{s}", *asked, f"model={m}", f"seed={s}") for m, s in jobs]
    summaries = [Results.read(run).summary for run in runs]
    assert len({(s["data_hash"], s["tokens"], s["probes"]["fingerprint"]) for s in summaries}) == 1
    assert len({load(run).tokenizer for run in runs}) == 1
    labels = [pool.label for pool in read_comparison(runs).pools]
    assert labels == ["LSTM (2 runs)", "Transformer", "Mamba"]
