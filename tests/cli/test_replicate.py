from itertools import groupby

import pytest
import yaml

from lm_dynamics.api.composing import Grammar
from lm_dynamics.cli.overrides import read_overrides
from lm_dynamics.cli.replicate import Replication
from lm_dynamics.cli.replicate_plan import ReplicateSettings, plan_grid, plan_jobs
from lm_dynamics.cli.runs import TRAIN
from lm_dynamics.core.tables import write_table
from lm_dynamics.study.designs import RATES, chosen_rate


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("models.other=model.hiden_size=3", "Did you mean model.hidden_size?"),
        ("analyze=analysis.trials=2", "analysis.trials=2 cannot be used"),
        ("text=no-such-novel.txt", "text=no-such-novel.txt does not exist"),
        ("reading=no-such-times.tsv", "reading=no-such-times.tsv does not exist"),
        ("only=[yours]", "Choose from: mine"),
        ("variants.mine=optimizer=fast", "both a model and a variant"),
        ("pretrained.mine=hf:some/model", "both trained here and pretrained"),
        ("train=experiment=paper_word_lstm", "add corpus=gulordava"),
        ("train=data.path=it's", "Pair its quotes"),
    ],
)
def test_a_mistake_is_refused_before_any_training(command, study, tmp_path, mistake, message):
    status, _, error = command("replicate", *study, mistake)
    assert status == 1
    assert message in error
    assert not (tmp_path / "study").exists()


def test_the_default_study_runs_one_model_after_another_at_the_rates_of_its_grid(tmp_path):
    jobs = plan_jobs(ReplicateSettings(), tmp_path, {"mamba": 0.006})
    seeds = [(model, len(list(runs))) for model, runs in groupby(job.model for job in jobs)]
    assert seeds[:8] == [
        *((model, 5) for model in ("lstm_matched", "transformer", "mamba", "lstm_timescales")),
        *((model, 3) for model in ("lstm", "gru", "char_lstm")),
        ("lstm_long", 1),
    ]
    training, analysis = jobs[10].calls
    assert "optimizer.learning_rate=0.006" in training.arguments
    assert analysis.values["reading"] == "provo"


def test_a_corpus_of_your_own_gets_no_english_reading_times_and_your_rate_no_grid(tmp_path):
    settings = ReplicateSettings(corpus="wiki/", seeds=[0], train="optimizer.learning_rate=0.1")
    assert "reading" not in plan_jobs(settings, tmp_path)[0].calls[1].values
    assert plan_grid(settings, tmp_path) == []


def test_the_lowest_rate_within_a_hundredth_of_the_best_is_chosen():
    assert chosen_rate(dict(zip(RATES, [120, 100.9, 100, 130], strict=True))) == RATES[1]


def test_the_full_study_follows_four_models_through_training_and_maps_three_others(tmp_path):
    (tmp_path / "runs" / "lstm-7").mkdir(parents=True)  # the last release's default
    jobs = plan_jobs(ReplicateSettings(seeds=[7]), tmp_path)
    settings = [TRAIN.settings(**job.calls[0].values) for job in jobs[:4]]
    assert [(s.model.level, s.model.cell, s.model.widths, s.optimizer.name) for s in settings] == [
        ("word", "lstm", (200, 200), "classic"),
        ("word", "gru", (200, 200), "classic"),
        ("word", "lstm", (200, 200), "fast"),
        ("char", "lstm", (256, 256), "fast"),
    ]
    assert all(s.trainer.shuffle for s in settings)
    assert f"checkpoint={tmp_path / 'runs' / 'lstm-7'}" in jobs[0].calls[1].arguments
    assert [
        (call.values["checkpoint"], call.values["seed"]) for j in jobs[4:] for call in j.calls
    ] == [
        ("hf:EleutherAI/pythia-14m", 7),
        ("hf:EleutherAI/pythia-70m", 7),
        ("hf:distilbert/distilgpt2", 7),
    ]


@pytest.mark.parametrize(("study", "source"), [(None, "best.ckpt"), ("full", "mine-0")])
def test_models_of_your_own_replace_all_of_a_studys(tmp_path, study, source):
    [job] = plan_jobs(ReplicateSettings(study=study, models={"mine": ""}, seeds=[0]), tmp_path)
    assert job.calls[1].arguments[-2].endswith(source)


def test_the_study_of_recipes_has_four_models_and_varies_one_part_at_a_time(tmp_path):
    jobs = plan_jobs(ReplicateSettings(study="recipes", seeds=[0]), tmp_path)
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


def test_a_folder_of_the_first_releases_study_goes_on_as_that_study(tmp_path):
    (tmp_path / "runs" / "lstm_classic-0-analysis").mkdir(parents=True)
    jobs = plan_jobs(ReplicateSettings(seeds=[0]), tmp_path)
    conditions = ["conjunction", "position", "sentence", "shuffled"]
    released = {"conditions": conditions, "matched_groups": 100, "passage_tokens": 500, "z": 3.0}
    released |= {"resamples": 100, "compare_text": "held_out", "ablation_text": "held_out"}
    ledger = {"lstm_classic-0-analysis": {"text": "anna_karenina", "analysis": released}}
    write_table(tmp_path / "study.json", ledger)
    assert jobs[0].name == "lstm_classic-0"
    assert Replication(tmp_path, jobs, 1).done == ledger


@pytest.mark.parametrize(
    ("typed", "left"),
    [
        ("study=full pretrained={}", "char_lstm gru lstm lstm_fast"),
        ("study=recipes variants={}", "char_lstm_fast gru_fast lstm_classic lstm_fast"),
        ("models={} pretrained.mine=hf:some/model", "mine"),
    ],
)
def test_an_empty_group_of_models_leaves_them_out(command, tmp_path, typed, left):
    values = yaml.safe_load(command("replicate", "--cfg", "seeds=[0]", *typed.split())[1])
    jobs = plan_jobs(ReplicateSettings(**values), tmp_path)
    assert sorted(job.model for job in jobs) == left.split()
