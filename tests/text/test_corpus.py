import gzip
import os
import shutil
import subprocess
import sys
from collections import Counter
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

from lm_dynamics.core.errors import DataError, collected_warnings
from lm_dynamics.text import reading, sources
from lm_dynamics.text.codec import Codec
from lm_dynamics.text.corpus import HeldOut, blocks, prepare_corpus, preparing
from lm_dynamics.text.corpus.splits import HELD_OUT_TOKENS, TEST, VALID, plan_splits
from lm_dynamics.text.settings import DataSettings
from lm_dynamics.text.tokenizer import Tokenizer
from lm_dynamics.text.vocabulary import Vocabulary


def prepare(path, level="word", **settings):
    return prepare_corpus(DataSettings(path=str(path), **settings), level)


def splits(corpus):
    return corpus.train, corpus.valid, corpus.test


def stretches(corpus, split):
    return [
        tuple(corpus.vocabulary.decode(split.ids[a:b])) for a, b in pairwise(split.document_offsets)
    ]


@pytest.fixture
def small_blocks(monkeypatch, tmp_path_factory):
    """Many blocks from a small text, in this process, with nothing cached."""
    monkeypatch.setenv("LM_DYNAMICS_CACHE", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setattr(reading, "PIECE_CHARACTERS", 700)
    monkeypatch.setattr(blocks, "BATCH_CHARACTERS", 2000)
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")


@pytest.fixture
def book(paragraphs, write):
    return write("book.txt", "\n\n".join(paragraphs))


def test_wikitext_2_has_its_published_counts(shared_data):
    corpus = prepare(shared_data / "wikitext-2")
    assert [len(split.ids) for split in splits(corpus)] == [2_088_628, 217_646, 245_569]
    assert [len(split.document_offsets) - 1 for split in splits(corpus)] == [600, 60, 60]
    assert len(corpus.vocabulary) == 33_278
    assert corpus.tokenizer.style == "wikitext"
    with (shared_data / "wikitext-2" / "valid.txt").open(encoding="utf-8") as lines:
        expected = [token for line in lines for token in [*line.split(), "<eos>"]]
    assert corpus.vocabulary.decode(corpus.valid.ids) == expected


@pytest.mark.parametrize(
    "tokenizer",
    [
        Tokenizer(),
        Tokenizer(style="gulordava", eos="sentence", lowercase=True),
        Tokenizer(style="fastai", eos="none"),
        Tokenizer(level="char"),
        Tokenizer(level="char", eos="none"),
        Tokenizer(level="char", spaces="between_words", style="wikitext"),
        Tokenizer(level="char", spaces="none", eos="none", lowercase=True),
    ],
)
def test_the_cached_ids_equal_those_of_a_sentence_at_a_time(
    tokenizer, paragraphs, write, tmp_path, small_blocks
):
    texts = {name: "\n\n".join(paragraphs[i::3]) for i, name in enumerate(["train", "dev", "test"])}
    for name, text in texts.items():
        write(f"en.{name}.txt", text)
    expected = [tokenizer.tokenize(text) for text in texts.values()]
    vocabulary = Vocabulary(sorted({token for tokens in expected for token in tokens}))
    corpus = prepare_corpus(
        DataSettings(path=str(tmp_path)), tokenizer.level, vocabulary, tokenizer
    )

    assert [vocabulary.decode(split.ids) for split in splits(corpus)] == expected
    assert corpus.token_counts.tolist() == [expected[0].count(t) for t in vocabulary.tokens]
    valid = Codec(tokenizer, vocabulary).encode(corpus.held_out().documents[:1])
    assert valid.ids.tolist() == corpus.valid.ids.tolist()


def test_documents_are_dealt_out_whole_and_each_once(toy_text):
    corpus = prepare(toy_text)
    dealt = [stretches(corpus, split) for split in splits(corpus)]
    documents = [tuple(Tokenizer().tokenize(path.read_text())) for path in toy_text.iterdir()]
    assert sorted(stretch for split in dealt for stretch in split) == sorted(documents)
    sizes = np.array([len(split.ids) for split in splits(corpus)])
    assert sizes / sizes.sum() == pytest.approx([0.7, 0.1, 0.2], abs=0.04)
    assert prepare(toy_text, seed=1).fingerprint != corpus.fingerprint


def test_one_document_is_cut_into_contiguous_parts(book):
    corpus = prepare(book)
    tokens = Tokenizer().tokenize(book.read_text(encoding="utf-8"))
    assert sum(len(split.ids) for split in splits(corpus)) == len(tokens)
    (valid,), (test,) = stretches(corpus, corpus.valid), stretches(corpus, corpus.test)
    assert list(test) == tokens[-len(test) :]
    assert " ".join(valid) in " ".join(tokens[int(0.7 * len(tokens)) - 2 : -len(test)])
    assert (len(valid) / len(tokens), len(test) / len(tokens)) == pytest.approx(
        (0.1, 0.2), abs=0.02
    )
    assert {document.name for document in corpus.held_out().documents} == {"text"}


def test_held_out_paragraphs_form_a_document_only_where_they_are_neighbours(write, small_blocks):
    path = write("a.txt", "\n".join(f"Line n{i} is here. It ends." for i in range(400)))
    corpus = prepare(path, split="paragraph")
    documents = corpus.held_out().documents
    numbers = [[int(s.words[1][1:]) for s in d.sentences[::2]] for d in documents]
    assert all(run == list(range(run[0], run[0] + len(run))) for run in numbers)
    assert max(map(len, numbers)) > 1
    assert sum(map(len, numbers)) == pytest.approx(120, abs=3)
    assert (
        len(documents) == len(corpus.valid.document_offsets) + len(corpus.test.document_offsets) - 2
    )


@pytest.mark.parametrize("sizes", [[3000] * 4000, [9_000_000], [4_000_000] * 3])
def test_held_out_splits_stop_at_their_cap(sizes):
    plan = plan_splits(np.array(sizes), np.zeros(len(sizes), np.int8), seed=0)
    lengths = np.diff([*plan.starts, sum(sizes)])
    for split in (VALID, TEST):
        assert 0.98 * HELD_OUT_TOKENS <= lengths[plan.splits == split].sum() <= HELD_OUT_TOKENS


def test_a_missing_split_is_taken_from_the_training_text(paragraphs, write, tmp_path):
    write("train.txt", "\n".join(paragraphs))
    write("test.txt", "Only this is tested.")
    with collected_warnings() as messages:
        corpus = prepare(tmp_path)
    assert "without valid text" in messages[0]
    assert len(corpus.test.ids) == 6
    assert len(corpus.valid.ids) > 100


def test_two_documents_named_train_and_test_among_many_are_no_split(write, tmp_path):
    for name in ["train", "test", "bus", "boat", "plane"]:
        write(f"{name}.txt", "Words.")
    assert {part.split for part in sources.find_source(tmp_path).parts} == {None}


@pytest.mark.parametrize("names", [("train", "valid", "test"), ("train", "test")])
def test_stray_files_neither_cancel_a_given_split_nor_join_it(names, paragraphs, write, tmp_path):
    for number, name in enumerate(names):
        write(f"{name}.txt", "\n".join(paragraphs[number::3]))
    clean = prepare(tmp_path).fingerprint
    strays = ["prepare.py", "train.py", "val.bin", "stats.csv", "old/a.txt"]
    for name in [*strays, "notes.txt", "todo.txt", "sources.txt"]:
        write(name, f"This is {name}, and no part of the text.")
    assert prepare(tmp_path).fingerprint == clean


def test_articles_on_trains_tests_and_devs_among_many_are_no_split(write, tmp_path):
    for name in ["train", "test", "dev", *range(40)]:
        write(f"{name}.txt", "Words.")
    assert {part.split for part in sources.find_source(tmp_path).parts} == {None}


def test_a_text_that_comes_split_is_read_without_its_training_text(
    read, write, tmp_path, make_model
):
    for name, noun in {"train": "farmer", "test": "river", "valid": "house"}.items():
        write(f"corpus/{name}.txt", f"The {noun} left.")
    assert read(tmp_path / "corpus") == [["The house left ."], ["The river left ."]]
    model = make_model()
    expected = model.perplexity("The house left.\n\nThe river left.")
    assert model.perplexity(tmp_path / "corpus") == pytest.approx(expected)


@pytest.fixture
def twins(toy_text, write, tmp_path):
    """Twelve documents, each also compressed and with other line ends."""
    for path in sorted(toy_text.iterdir())[:12]:
        text = path.read_bytes()[:2500]
        write(f"twins/{path.name}", text)
        write(f"twins/{path.name}.gz", gzip.compress(text.replace(b"\n", b"\r\n")))
    return tmp_path / "twins"


def test_a_document_is_trained_on_with_its_copies_or_held_out_once(twins, small_blocks):
    corpus = prepare(twins)
    train, valid, test = (Counter(stretches(corpus, split)) for split in splits(corpus))
    assert len(train) + len(valid) + len(test) == len(train | valid | test) == 12
    assert set(train.values()) == {2}
    assert set((valid + test).values()) == {1}


def test_held_out_paragraphs_are_not_trained_on_in_a_copy_of_their_document(twins):
    corpus = prepare(twins, split="paragraph")
    trained = " ".join(corpus.vocabulary.decode(corpus.train.ids))
    held_out = [s.words for d in corpus.held_out().documents for s in d.sentences]
    long = [" ".join(words) for words in held_out if len(words) > 20]
    assert long and not any(sentence in trained for sentence in long)


def test_a_given_split_keeps_its_held_out_text_and_loses_the_training_copy(
    paragraphs, write, tmp_path
):
    texts = ["\n".join(paragraphs[i::4]) for i in range(4)]
    for name, number in {"train/a": 0, "train/b": 1, "valid/a": 2, "test/a": 3}.items():
        write(f"{name}.txt", texts[number])
    clean = prepare(tmp_path).fingerprint
    write("train/c.txt", texts[3])
    write("valid/b.txt", texts[2])
    assert prepare(tmp_path).fingerprint == clean


def test_a_training_file_that_is_the_validation_file_is_refused(book, tmp_path):
    for name in ("train", "valid"):
        shutil.copy(book, tmp_path / f"{name}.txt")
    with pytest.raises(DataError, match="same as its held-out text"):
        prepare(tmp_path)


def test_runs_that_began_with_copies_or_strays_get_their_own_corpus_again(twins, write):
    def resumed(began):
        with collected_warnings() as warnings:
            corpus = prepare_corpus(DataSettings(path=str(twins)), "word", data_hash=began)
        return corpus.fingerprint == began and "copies" in warnings[-1]

    # The hashes are those that the release gave these corpora.
    assert resumed("26ba7cd55f0b57fb")
    for name in ("train", "valid", "test"):
        write(f"twins/{name}.txt", f"The {name} text. " * 2000)
    assert resumed("b8a0b8c988fa030c")


def test_a_corpus_with_its_own_end_tokens_gets_no_more(write, tmp_path):
    line = "He did n't go . She is well-known . <eos>\n"
    for name, lines in {"train": 20, "valid": 3, "test": 4}.items():
        write(f"{name}.txt", line * lines)
    write("vocab.txt", "He\nShe\n")
    corpus = prepare(tmp_path)
    assert corpus.vocabulary.decode(corpus.train.ids) == line.split() * 20
    assert (corpus.tokenizer.style, corpus.tokenizer.eos) == ("gulordava", "sentence")


def test_the_vocabulary_and_the_word_counts_come_from_the_training_text_alone(book, small_blocks):
    uncapped = prepare(book, lowercase=True, vocab_size=None)
    counts = Counter(uncapped.vocabulary.decode(uncapped.train.ids))
    capped = prepare(book, lowercase=True, vocab_size=10)
    words = sorted(counts.keys() - {"<eos>"}, key=lambda word: (-counts[word], word))
    assert capped.vocabulary.tokens == ("<unk>", "<eos>", *words[:8])
    word_counts = capped.held_out().word_counts
    assert len(word_counts) > 10
    assert word_counts == {word: counts[word] for word in word_counts}


def test_the_model_of_a_lower_case_corpus_reads_other_text_in_lower_case(write, book):
    corpus = prepare(write("ptb.txt", "the house cost N dollars .\n" * 200))
    tokenizer = corpus.tokenizer.for_vocabulary(corpus.vocabulary)
    assert tokenizer.tokenize("The House cost N dollars.") == corpus.vocabulary.decode(
        corpus.train.ids[:7]
    )
    assert not prepare(book, vocab_size=4).tokenizer.lowercase


def test_counting_in_bounded_memory_finds_the_same_vocabulary(write, small_blocks, monkeypatch):
    path = write("a.txt", "\n".join(f"The cat saw rare{i}." for i in range(2000)))
    monkeypatch.setattr(preparing, "COUNTED_TYPES", 200)
    assert prepare(path, vocab_size=6).vocabulary.tokens[2:] == (".", "The", "cat", "saw")
    with pytest.raises(DataError, match=r"data\.vocab_size"):
        prepare(path, vocab_size=None)


def test_the_fingerprint_follows_the_text_and_not_the_file(book, write):
    text = book.read_text(encoding="utf-8")
    first = prepare(book).fingerprint
    assert prepare(write("else/where.txt", text.encode("utf-16"))).fingerprint == first
    book.write_text(text.replace("rain", "snow"), encoding="utf-8")
    assert prepare(book).fingerprint != first


def test_a_second_run_reads_no_text_and_repeats_the_warnings(book, write, tmp_path, monkeypatch):
    write("blob", bytes(range(256)) * 9)
    with collected_warnings() as first:
        corpus = prepare(tmp_path)
    monkeypatch.delattr(preparing, "build_corpus")
    moved = shutil.copytree(tmp_path, f"{tmp_path}-moved")
    assert prepare(moved).folder == corpus.folder
    monkeypatch.delattr(sources, "_sha256")
    with collected_warnings() as second:
        assert prepare(tmp_path).folder == corpus.folder
    assert first == second == ["Skipped blob: not text."]


def test_unguarded_scripts_with_workers_share_a_cache_and_match_one_process(book, write, tmp_path):
    script = write(
        "script.py",
        "import sys\n"
        "from lm_dynamics.text import corpus, reading, settings\n"
        "corpus.blocks.BATCH_CHARACTERS = reading.PIECE_CHARACTERS = 700\n"
        "data = settings.DataSettings(path=sys.argv[1])\n"
        "print(corpus.prepare_corpus(data, 'word').fingerprint)\n",
    )
    environment = os.environ | {
        "LM_DYNAMICS_CACHE": str(tmp_path / "cache"),
        "LOKY_MAX_CPU_COUNT": "2",
        "PYTHONPATH": str(Path(__file__).parents[2]),
    }
    command = [sys.executable, script, book]
    runs = [subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) for _ in range(2)]
    printed = [run.communicate(timeout=120)[0].decode().split() for run in runs]
    assert printed == [[prepare(book).fingerprint]] * 2


def test_held_out_text_is_read_back_as_it_was_saved(book, tmp_path):
    held_out = prepare(book, seed=3).held_out()
    held_out.save(tmp_path / "probes")
    assert HeldOut.load(tmp_path / "probes") == held_out
    assert held_out.seed == 3
    with pytest.raises(DataError, match="text=PATH"):
        HeldOut.load(tmp_path)


@pytest.mark.parametrize(
    ("text", "message"),
    [("", "is empty"), ("Hi", "too short"), ("Too few words. " * 9, "too short")],
)
def test_an_empty_or_short_corpus_is_refused(text, message, write):
    with pytest.raises(DataError, match=message):
        prepare(write("a.txt", text))
