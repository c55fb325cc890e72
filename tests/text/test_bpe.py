"""Subword corpora for models that are trained here."""

import sys

import numpy as np
import pytest
from tokenizers import Tokenizer as Library
from tokenizers import models, pre_tokenizers

from lm_dynamics.core.errors import SettingError
from lm_dynamics.text.bpe import cutting_steps
from lm_dynamics.text.codec import Codec
from lm_dynamics.text.corpus import prepare_corpus
from lm_dynamics.text.cutting import cut
from lm_dynamics.text.settings import DataSettings
from lm_dynamics.text.subwords import SubwordTokenizer

RAW = "The naïve farmer's horse, well-fed, left.\nA hunter saw 3.5 towers. It was old!\n"
TOKENISED = "The <unk> didn 't see a well @-@ fed horse , <unk> .\n\nIt was <unk> .\n"


def comes_split(folder, train, valid=None, **settings):
    folder.mkdir(exist_ok=True)
    valid = valid or train * 3
    for name, text in {"train": train * 40, "valid": valid, "test": train * 2}.items():
        (folder / f"{name}.txt").write_text(text, encoding="utf-8")
    return DataSettings(path=str(folder), lines="paragraphs", **settings)


def written(corpus, split):
    return corpus.tokenizer.detokenize(corpus.vocabulary.decode(split.ids))


@pytest.mark.parametrize("split", ["document", "paragraph"])
def test_subwords_hold_out_the_same_text_as_words(toy_text, split):
    path = toy_text / "story-00.txt" if split == "paragraph" else toy_text
    data = DataSettings(path=str(path), vocab_size=300, split=split, seed=3)
    words, subwords = prepare_corpus(data, "word"), prepare_corpus(data, "subword")
    assert len(subwords.vocabulary) == 300 and len(subwords.train.ids) > len(words.train.ids)
    assert subwords.held_out().documents == words.held_out().documents
    assert subwords.held_out().word_counts == words.held_out().word_counts
    held_out = Codec(subwords.tokenizer, subwords.vocabulary).encode(words.held_out().documents)
    assert held_out.ids.tolist() == [*subwords.valid.ids, *subwords.test.ids]


def test_the_bpe_learns_nothing_from_held_out_text_and_still_spells_it(tmp_path):
    valid = "Zzyzx qqq 日本語, zzyzx.\n" * 50
    one = prepare_corpus(comes_split(tmp_path / "a", RAW, valid), "subword")
    other = prepare_corpus(comes_split(tmp_path / "b", RAW), "subword")
    assert one.tokenizer == other.tokenizer
    assert written(one, one.valid) == valid and one.vocabulary.unknown is None
    assert list(one.valid.ids) == Library.from_str(one.tokenizer.definition).encode(valid).ids


def test_raw_text_is_read_with_the_quotation_marks_and_case_of_the_corpus(tmp_path):
    corpus = prepare_corpus(comes_split(tmp_path, RAW, lowercase=True), "subword")
    tokens = corpus.tokenizer.tokenize("The Nai\u0308ve farmer\u2019s horse")
    assert corpus.tokenizer.detokenize(tokens) == "the naïve farmer's horse"
    assert corpus.token_counts[corpus.vocabulary.encode(tokens)].all()
    assert corpus.held_out().word_counts["the"] == 40


def test_a_tokenised_corpus_keeps_its_unknown_word_and_gives_raw_text_its_spacing(tmp_path):
    corpus = prepare_corpus(comes_split(tmp_path, TOKENISED), "subword")
    assert np.count_nonzero(corpus.valid.ids == corpus.vocabulary.unknown_id) == 9
    raw = "The <unk> didn\u2019t see a well-fed horse, <unk>.\n\nIt was <unk>.\n"
    assert corpus.tokenizer.tokenize(raw * 3) == corpus.vocabulary.decode(corpus.valid.ids)


def test_a_corpus_s_own_end_token_is_one_end_token(tmp_path):
    corpus = prepare_corpus(comes_split(tmp_path, "The horse left . <eos>\n"), "subword")
    assert written(corpus, corpus.valid) == " The horse left . \n" * 3


@pytest.mark.parametrize("style", ["plain", "wikitext", "gulordava"])
def test_the_librarys_steps_cut_words_as_we_do(style):
    text = "“Don’t,” said Mr. J. O'Neil's well-to-do l'homme--U.S.—1,000.5… 你好 <unk> @-@ 's (n't)"
    normalizer, cutter = cutting_steps(style, lowercase=False)
    theirs = [word for word, _ in cutter.pre_tokenize_str(normalizer.normalize_str(text))]
    assert theirs == [word for run in text.split() for word in cut(run, style)]


@pytest.mark.parametrize(
    ("text", "level", "settings", "counted"),
    [
        (RAW, "subword", {"vocab_size": 260}, True),
        (RAW, "subword", {}, True),
        (RAW, "char", {}, True),
        (TOKENISED, "subword", {}, True),
        (TOKENISED, "word", {}, True),
        (TOKENISED, "word", {"vocab_size": 6}, False),
        (RAW, "word", {}, False),
        (RAW, "char", {"spaces": "none"}, False),
        (RAW, "subword", {"spaces": "between_words"}, False),
    ],
)
def test_bytes_are_the_files_own_unless_the_tokens_leave_text_out(
    tmp_path, text, level, settings, counted
):
    corpus = prepare_corpus(comes_split(tmp_path, text, **settings), level)
    assert corpus.valid.text_bytes == ((tmp_path / "valid.txt").stat().st_size if counted else None)


def test_subwords_that_drop_spaces_have_no_bits_per_byte(tmp_path):
    settings = comes_split(tmp_path, "A a, a a. A a, a.\n")
    pieces = Library(models.WordPiece({t: i for i, t in enumerate(["[UNK]", *"Aa,."])}))
    pieces.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer = SubwordTokenizer(definition=pieces.to_str())
    assert prepare_corpus(settings, "subword").valid.text_bytes
    assert prepare_corpus(settings, "subword", tokenizer=tokenizer).valid.text_bytes is None


def test_without_the_extra_subwords_ask_for_it(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(SettingError, match=r"lm-dynamics\[hf\]"):
        prepare_corpus(comes_split(tmp_path, RAW), "subword")


def test_a_corpus_of_many_blocks_gives_the_same_subwords(toy_text, tmp_path, monkeypatch):
    data = DataSettings(path=str(toy_text), vocab_size=300, split="document", seed=3)
    whole = prepare_corpus(data, "subword")
    monkeypatch.setenv("LM_DYNAMICS_CACHE", str(tmp_path))
    monkeypatch.setattr("lm_dynamics.text.corpus.blocks.BATCH_CHARACTERS", 60_000)
    monkeypatch.setattr("lm_dynamics.text.bpe._SENTENCES_AT_ONCE", 100)
    again = prepare_corpus(data, "subword")
    assert again.fingerprint == whole.fingerprint and again.folder != whole.folder
    assert again.train.text_bytes == whole.train.text_bytes
