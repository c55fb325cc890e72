"""What `save_pretrained` writes is opened by plain `transformers`."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from lm_dynamics import load
from lm_dynamics.core.errors import CheckpointError, StorageError, collected_warnings
from lm_dynamics.models.language_model import LanguageModel
from lm_dynamics.text.tokenizer import Tokenizer
from lm_dynamics.text.vocabulary import Vocabulary
from tests.training.test_bodies import UNPROBED, body

TEXT = "The farmer didn\u2019t see a well-known horse, and the zebra left.\nA river.\n"


@pytest.mark.parametrize(
    ("preset", "level"), [("transformer", "word"), ("mamba", "char"), ("transformer", "subword")]
)
def test_plain_transformers_gives_the_same_log_probabilities(start_run, tmp_path, preset, level):
    chosen = [f"model={preset}", f"model.level={level}", "trainer.sequence_length=80"]
    (run := start_run(tmp_path / "run", *UNPROBED, *chosen)).close()
    ours, folder = load(run.module.model), tmp_path / "new" / "model"
    with collected_warnings() as warnings:
        ours.save_pretrained(folder)
    theirs, tokenizer = (
        kind.from_pretrained(folder) for kind in (AutoModelForCausalLM, AutoTokenizer)
    )
    ids, tokens = tokenizer(TEXT, return_tensors="pt").input_ids, ours.tokenize(TEXT)
    assert ids[0].tolist() == ours.vocabulary.encode(tokens).tolist() and not warnings
    with torch.no_grad():
        scores = theirs(ids).logits[0, :-1].log_softmax(1).gather(1, ids[0, 1:, None])[:, 0]
    assert np.allclose(scores, ours.network.score(ids.numpy())[0, 1:], atol=1e-5)
    ends = tokenizer.bos_token_id, tokenizer.eos_token_id, theirs.generation_config.eos_token_id
    assert {*ends, theirs.config.eos_token_id} == {ids[0, -1].item()}
    again = load(folder)
    assert again.vocabulary.tokens == ours.vocabulary.tokens
    assert again.tokenize(TEXT) == tokens and again.tokenizer.level == level
    assert again.perplexity(TEXT) == pytest.approx(ours.perplexity(TEXT), rel=1e-5)
    # With the library's tokenizer alone, a word is still read without an end token before it.
    live = load(theirs, tokenizer).tokenizer
    assert live.detokenize(live.spell_word("farmer")).strip() == "farmer"


def test_the_words_of_a_tokenised_corpus_stay_whole(tmp_path):
    words = ["<unk>", "<eos>", "the", "@-@", "C++", "1", "@,@", "000", "'s", "U.S", "C", "+"]
    model = LanguageModel(body("llama", len(words)), Vocabulary(words), Tokenizer(style="wikitext"))
    model.save_pretrained(tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    assert tokenizer(" ".join(words)).input_ids == list(range(len(words)))
    assert tokenizer.tokenize("the 1,000 C's") == ["the", "1", "@,@", "000", "C", "'s"]


def test_nothing_is_overwritten_and_a_recurrent_model_is_refused(make_hf, make_model, tmp_path):
    (notes := tmp_path / "config.json").write_text("mine")
    for folder in (tmp_path, notes):
        with pytest.raises(StorageError, match=r"not empty.*\n.*another folder"):
            load(*make_hf()).save_pretrained(folder)
    with pytest.raises(CheckpointError, match=r"LSTM.*\n.*model=transformer"):
        make_model().save_pretrained(tmp_path / "lstm")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
