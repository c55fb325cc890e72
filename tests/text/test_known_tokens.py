import random
import unicodedata
from dataclasses import asdict

import pytest
import torch

import lm_dynamics
from lm_dynamics.checkpoints import native
from lm_dynamics.core.errors import DataError
from lm_dynamics.pipeline.conditions import cut_stimuli
from lm_dynamics.pipeline.probes.tagger import Tagger, feature_values
from lm_dynamics.text.corpus import prepare_corpus
from lm_dynamics.text.labelled import read_labelled
from lm_dynamics.text.reading import parse_text, read_text
from lm_dynamics.text.settings import DataSettings
from lm_dynamics.text.stimuli import read_stimuli
from lm_dynamics.text.tokenizer import Tokenizer
from lm_dynamics.text.vocabulary import Vocabulary


def foreign(tokens, **settings):
    """Somebody else's model of these tokens."""
    vocabulary = ["<unk>", *dict.fromkeys(tokens)]
    torch.manual_seed(0)
    modules = {
        "encoder": torch.nn.Embedding(len(vocabulary), 3),
        "rnn": torch.nn.LSTM(3, 2),
        "decoder": torch.nn.Linear(2, len(vocabulary)),
    }
    return lm_dynamics.load(torch.nn.ModuleDict(modules), vocabulary, verify=False, **settings)


def fed(model, documents):
    return model.vocabulary.decode(model.codec.encode(documents).ids)


WRITTEN = {
    "spaced quotes": ("“ the boy ”", "“|the|boy|”", {}),
    "attached quotes": ("“Go,” ‘he’ said „so“.", "“|Go|,|”|‘|he|’|said|„|so|“|.", {}),
    "ellipses": ("wait… no……", "wait|…|no|…|…", {}),
    "hyphen": ("well\u2010known", "well|\u2010|known", {}),
    "dash": ("yes—no", "yes|—|no", {"style": "gulordava"}),
    "two hyphens": ("yes--no well-known", "yes|--|no|well|-|known", {"style": "wikitext"}),
    "three stops": ("www so...", "www|so|...", {"style": "fastai"}),
    "clitics": ("(don't, it’s)", "(|don't|,|it’s|)", {}),
    "compounds": ("a mother-in-law, km/h :-)", "a|mother-in-law|,|km/h|:-)", {}),
    "underscores": ("the _NUM_ one", "the|_NUM_|one", {}),
    "soft hyphen": ("the co\u00adop!", "the|co\u00adop|!", {}),
    "no-break space": ("got 10\u00a0000, a\u00a0lot", "got|10\u00a0000|,|a|lot", {}),
    "tokenised no-break space": ("got 10\u00a0000 , so .", "got|10\u00a0000|,|so|.", {}),
    "number mark": ("rock n roll in N days", "rock|n|roll|in|N|days", {}),
    "capital marker": ("the <URL> [SEP] one", "the|<URL>|[SEP]|one", {}),
    "letters": ("“Né’s”… ‘a’", "“|N|é|’|s|”|…| |‘|a|’", {"level": "char"}),
    "accents": ("cafe\u0301.", "c|a|f|e|\u0301|.", {"level": "char"}),
    "tokenised accents": ("e\u0301 .", "e|\u0301| |.", {"level": "char"}),
    "capital letter": ("a N", "a| |N", {"level": "char"}),
}


@pytest.mark.parametrize("kind", WRITTEN)
def test_a_known_token_reaches_the_model_by_every_route(kind, write):
    text, tokens, settings = WRITTEN[kind]
    tokens = tokens.split("|")
    model = foreign(["xxbos", *tokens], **{"level": "word"} | settings)
    sheet = write("pairs.tsv", f"context\tshared\nunused\t{text}\n")
    (pair,) = cut_stimuli(read_stimuli(sheet), model.tokenizer)
    routes = [
        model.tokenize(text),
        fed(model, parse_text(text, model.tokenizer)),
        fed(model, read_text(write("a.txt", text), model.tokenizer)),
        model.tokenizer.tokens(pair.shared),
    ]
    for read in routes:
        decoded = model.vocabulary.decode(model.vocabulary.encode(read))
        start = read[0] == "xxbos"
        assert decoded[start : -1 if decoded[-1] == " " else None] == tokens


def test_a_saved_model_and_the_text_of_its_probes_keep_curly_quotes(write, tmp_path):
    tokens = ["“", "the", "boy", "”", "left", "."]
    native.save(foreign(tokens), tmp_path / "ours.ckpt")
    model = lm_dynamics.load(tmp_path / "ours.ckpt")
    assert model.tokenize("“the boy” left.") == tokens
    settings = DataSettings(path=str(write("a.txt", "“the boy” left.\n" * 50)))
    corpus = prepare_corpus(settings, "word", model.vocabulary, model.tokenizer)
    assert model.vocabulary.decode(corpus.valid.ids[:6]) == tokens
    assert fed(model, corpus.held_out().documents)[:6] == tokens


def test_compared_models_each_read_their_own_quotes_in_text_cut_for_the_other():
    text, words = "“Go,” he said—“go.”", ["Go", "go", ",", ".", "he", "said", "—"]
    curly, straight = foreign([*words, "“", "”"]), foreign([*words, '"'])
    expected = "“ Go , ” he said — “ go . ”"
    assert fed(curly, parse_text(text, straight.tokenizer)) == expected.split()
    expected = expected.replace("“", '"').replace("”", '"')
    assert fed(straight, parse_text(text, curly.tokenizer)) == expected.split()


def test_a_tagger_knows_the_curly_quotes_of_its_treebank(write):
    ((sentence, labels),) = read_labelled(write("a.tsv", "“\tPUNCT\nit\tPRON\n’s\tAUX\n"))
    tagger = Tagger(feature_values(sentence.words), list(labels), 2, 0)
    assert tagger.encode(["“", "it", "’s"]).tolist() == tagger.encode(sentence.words).tolist()


def test_tokens_are_found_in_the_spelling_of_the_vocabulary_file():
    decomposed = unicodedata.normalize("NFD", "café")
    model = foreign([decomposed, "<space>", "tea"])
    assert model.vocabulary.encode([decomposed, "café", "<space>"]).tolist() == [1, 1, 2]


def test_a_model_that_knows_the_usual_spelling_reads_that(paragraphs):
    text, plain = "\n\n".join(paragraphs), Tokenizer()
    usual = plain.tokenize(text)
    model = foreign([*usual, "“", "”", "well-known", "Don’t"], style="plain", eos="paragraph")
    assert model.tokenize(text) == usual
    assert (model.tokenizer, asdict(model.tokenizer)) == (plain, asdict(plain))


@pytest.mark.parametrize("style", ["plain", "wikitext", "gulordava", "fastai"])
def test_no_token_of_a_random_vocabulary_becomes_unknown(style):
    rng = random.Random(0)
    letters = "aeNnst1'’“\"-‐—….,_/\u0301\u00ad\u200d我"
    tokens = ["".join(rng.choices(letters, k=rng.randint(1, 6))) for _ in range(600)]
    model = foreign(sorted({unicodedata.normalize("NFC", t) for t in tokens}), style=style)
    for token in tokens:
        read = model.tokenizer.tokens(model.tokenizer.sentence(token))
        assert model.vocabulary.unknown_id not in model.vocabulary.encode(read), token


def test_a_recording_that_began_with_straightened_quotes_gets_its_own_corpus_again(write):
    model = foreign(["“", "the", "boy", "”", "left", "."])

    def fingerprint(line, *began):
        settings = DataSettings(path=str(write("a.txt", line * 50)))
        return prepare_corpus(
            settings, "word", model.vocabulary, model.tokenizer, *began
        ).fingerprint

    began = fingerprint('"the boy" left.\n')
    assert fingerprint("“the boy” left.\n") != began
    assert fingerprint("“the boy” left.\n", began) == began


@pytest.mark.parametrize("text", [["the", "boy"], b"the boy", None])
def test_tokenize_refuses_anything_but_a_string(text):
    with pytest.raises(DataError, match=f"one string.*{type(text).__name__}"):
        foreign(["the", "boy"]).tokenize(text)


def test_reading_looks_a_repeated_word_up_once_however_many_documents_hold_it(write, monkeypatch):
    tokenizer = foreign(["the", "boy", ","]).tokenizer
    lists, asked = Vocabulary.lists, []
    monkeypatch.setattr(Vocabulary, "lists", lambda *args: asked.append(args[1]) or lists(*args))
    documents = read_text(write("a.jsonl", '{"text": "Levin, the boy"}\n' * 50), tokenizer)
    assert (len(documents), asked.count("Levin")) == (50, 1)
