import shlex

import pandas as pd
import pytest

from lm_dynamics.cli.overrides import Grammar, read_overrides
from lm_dynamics.cli.replicate import ReplicateSettings, plan_jobs
from lm_dynamics.cli.train import TRAIN
from lm_dynamics.store.tables import read_table

ANALYSIS = """analysis.trials=10 analysis.random_contexts=2 analysis.normalisation_tokens=300
analysis.resamples=5 analysis.passages=3 analysis.passage_tokens=60 analysis.matched_groups=2
analysis.conditions=[shuffled] analysis.untrained=false"""


@pytest.fixture
def study(tiny, toy_text, tmp_path):
    return [
        f"corpus={toy_text}",
        f"text={toy_text / 'story-00.txt'}",
        "treebank=null",
        "seeds=[4]",
        "models.mine=model=word_gru",
        f"train={shlex.join(tiny[1:])} probes.taggers=[topic]",
        f"analyze={ANALYSIS}",
        f"out={tmp_path / 'study'}",
    ]


def test_a_study_goes_on_from_where_it_stopped(command, study, tmp_path):
    out = tmp_path / "study"
    status, _, error = command("replicate", *study, f"analyze={ANALYSIS} analysis.layer=7")
    assert status == 1
    assert "mine-4-analysis ended with status 1" in error
    assert "the top layer is 1" in error
    weights = out / "runs" / "mine-4" / "checkpoints" / "last.ckpt"
    trained_at = weights.stat().st_mtime_ns

    assert command("replicate", *study)[0] == 0
    assert weights.stat().st_mtime_ns == trained_at
    own = pd.read_csv(out / "statistics" / "mine-4.csv").set_index("part")["value"]
    claims = pd.read_csv(out / "report" / "claims.csv").query("model == 'mine'").set_index("part")
    assert {"S1a", "C9b"} <= set(claims["value"].dropna().index)
    pd.testing.assert_series_equal(claims["value"], own[claims.index])
    summary = read_table(out / "runs" / "mine-4-analysis" / "summary.json")
    assert (summary["z"], "second_text" in summary["conditions"]) == (3, True)

    status, _, error = command("replicate", *study, "z=4")
    assert status == 1
    assert "was made with analysis.z=3.0, and this replication has 4.0" in error


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("models.other=model.hiden_size=3", "Did you mean model.hidden_size?"),
        ("analyze=analysis.trials=2", "analysis.trials=2 cannot be used"),
        ("text=no-such-novel.txt", "text=no-such-novel.txt does not exist"),
        ("variants.mine=optimizer=fast", "both a model and a variant"),
        ("train=experiment=paper_word_lstm", "add corpus=gulordava"),
        ("train=data.path=it's", "Pair its quotes"),
    ],
)
def test_a_mistake_is_refused_before_any_training(command, study, tmp_path, mistake, message):
    status, _, error = command("replicate", *study, mistake)
    assert status == 1
    assert message in error
    assert not (tmp_path / "study").exists()


def test_the_default_study_has_four_models_and_varies_the_recipe_one_part_at_a_time(tmp_path):
    jobs = plan_jobs(ReplicateSettings(seeds=[0]), tmp_path)
    settings = [TRAIN.settings(**job.calls[0].values) for job in jobs]
    assert [(s.model.level, s.model.cell, s.optimizer.name) for s in settings[:4]] == [
        ("word", "lstm", "classic"),
        ("word", "lstm", "fast"),
        ("word", "gru", "fast"),
        ("char", "lstm", "fast"),
    ]
    recipes = {(o.algorithm, o.decoder_bias, o.loss) for o in (s.optimizer for s in settings[4:])}
    assert recipes == {
        ("adamw", "zero", "exact"),
        ("sgd", "unigram", "exact"),
        ("sgd", "zero", "sampled"),
    }


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("paper_pos_topic", ("word", "lstm", 2, 200, True)),
        ("paper_word_lstm", ("word", "lstm", 2, 650, False)),
        ("paper_word_gru", ("word", "gru", 2, 650, False)),
        ("paper_char_lstm", ("char", "lstm", 3, 1024, False)),
    ],
)
def test_the_paper_presets_have_the_papers_shapes(name, shape):
    values = read_overrides(Grammar("train", TRAIN.settings), [f"experiment={name}"])
    model = TRAIN.settings(**values).model
    assert (model.level, model.cell, model.num_layers, model.hidden_size, model.tied) == shape
