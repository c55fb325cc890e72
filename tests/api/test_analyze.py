import shutil
from dataclasses import replace

import pytest
import torch
import yaml

import lm_dynamics
from lm_dynamics.core.errors import DataError, collected_warnings
from lm_dynamics.text.vocabulary import Vocabulary
from tests.conftest import LITTLE_FUNCTION, LITTLE_MAP

SMALL = LITTLE_MAP | {"connectivity": False, "function": []}


@pytest.fixture
def without_unknown(make_model):
    """It has no unknown token, and does not know the word "farmer"."""
    model = make_model()
    renamed = {"<unk>": "aardvark", "farmer": "zebra"}
    return replace(
        model, vocabulary=Vocabulary([renamed.get(t, t) for t in model.vocabulary.tokens])
    )


def test_a_model_with_no_unknown_token_leaves_out_and_counts_what_it_cannot_spell(
    without_unknown, toy_text, toy_documents
):
    sentences = [sentence for document in toy_documents for sentence in document.sentences]
    lost = sum("farmer" in sentence.words for sentence in sentences)
    results = lm_dynamics.analyze(
        without_unknown, toy_text, **SMALL | LITTLE_FUNCTION | {"function": None}
    )
    assert f"{lost:,} of the {len(sentences):,} sentences" in results.summary["warnings"][0]
    assert results.summary["trials"]["filters"][0] == ["sentences", len(sentences) - lost]
    assert results.summary["model"]["unknown_tokens"] == 0


def test_probes_and_comparisons_leave_them_out_too(without_unknown, make_model, toy_text):
    def farmers(model, probe_set):
        return [lm_dynamics.Row("farmers", probe_set.words.count("farmer"))]

    how = {"preset": "none", "data": {"path": toy_text}, "probes": {"taggers": []}}
    outcome = [
        lm_dynamics.analyze(model, toy_text, compare=other, custom_probes=[farmers], **how)
        for model, other in [(without_unknown, make_model()), (make_model(), without_unknown)]
    ]
    counts = [results.metrics.query("metric == 'farmers'").value.item() for results in outcome]
    assert counts[0] == 0 < counts[1]
    for results in outcome:
        assert len(results.similarity)
        assert any("were left out" in warning for warning in results.summary["warnings"])


def test_a_word_that_the_model_lacks_is_never_scored_unremarked(make_model, without_unknown):
    model = make_model()
    with collected_warnings() as warnings:
        unknown = model.log_probabilities(["The", "<unk>", "saw", "<unk>"])
        assert warnings == []
        assert model.log_probabilities(["The", "zyzzyva", "saw", "yak"]) == pytest.approx(unknown)
    assert "2 of these 4 tokens, such as 'zyzzyva'" in warnings[0]
    with pytest.raises(DataError, match="'farmer' is not in the vocabulary"):
        without_unknown.log_probabilities(["The", "farmer"])


@pytest.mark.parametrize(
    "sentences", [[["The", "river"], ["A", "house"]], ["The river", "A house"]]
)
def test_a_list_of_sentences_is_told_to_pass_one_at_a_time(make_model, sentences):
    with pytest.raises(DataError, match="one text to each call"):
        make_model().log_probabilities(sentences)


def test_each_training_seed_has_an_untrained_control_of_its_own(trained_run, make_model, tmp_path):
    def control(source, text=None):
        results = lm_dynamics.analyze(source, text, **SMALL)
        return results.conditions.query("condition == 'untrained'").area.tolist()

    config = shutil.copytree(trained_run, tmp_path / "other") / "config.yaml"
    config.write_text(yaml.safe_dump(yaml.safe_load(config.read_text()) | {"seed": 1}))
    first, other = (run / "checkpoints" / "best.ckpt" for run in (trained_run, config.parent))
    assert control(first) == control(trained_run) != control(other)


def test_so_has_each_model_outside_a_run(make_model, toy_text):
    a, b = (lm_dynamics.analyze(make_model(seed=s), toy_text, **SMALL).conditions for s in (1, 2))
    untrained = a.condition == "untrained"
    assert (a.area != b.area)[untrained].sum() == untrained.sum() == 16


def test_load_settings_reach_the_model_that_is_compared(make_model, toy_text, tmp_path):
    model = make_model()
    torch.save(model.network.state_dict(), tmp_path / "theirs.pt")
    (tmp_path / "vocab.txt").write_text("\n".join(model.vocabulary.tokens))
    results = lm_dynamics.analyze(
        model,
        toy_text,
        preset="none",
        compare=tmp_path / "theirs.pt",
        compare_vocab=tmp_path / "vocab.txt",
        load={"eos": "sentence"},
    )
    assert results.summary["compare_model"]["tokenizer"]["eos"] == "sentence"
