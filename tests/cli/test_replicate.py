import pytest

from lm_dynamics.cli.overrides import Grammar, read_overrides
from lm_dynamics.cli.replicate import ReplicateSettings, plan_jobs
from lm_dynamics.cli.train import TRAIN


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
