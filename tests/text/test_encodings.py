import gzip
import json
import re

import pytest

from lm_dynamics.analyses import ProbeSettings
from lm_dynamics.checkpoints.foreign_rnn.vocabulary_files import read_vocabularies
from lm_dynamics.core.errors import DataError, collected_warnings
from lm_dynamics.pipeline.probes.settings import LabelFile
from lm_dynamics.pipeline.probes.tagger_tasks import file_task
from lm_dynamics.text import corpus
from lm_dynamics.text.files import read_decoded
from lm_dynamics.text.labelled import read_labelled
from lm_dynamics.text.reading import read_text
from lm_dynamics.text.settings import DataSettings
from lm_dynamics.text.stimuli import read_stimuli
from lm_dynamics.text.tokenizer import Tokenizer

LINE = "It was five o’clock, and the rain had stopped."
LABELS = LINE.replace(" ", "\tX\n") + "\tX\n"
STRAY = ("It\0s late.\n" + f"{LINE}\n" * 400).encode().replace(b"\0", b"\x92")

READERS = {
    "text": (f"{LINE}\n", "data.encoding", lambda path: read_text(path, Tokenizer())),
    "json lines": (
        json.dumps({"text": LINE}, ensure_ascii=False) + "\n",
        "data.encoding",
        lambda path: read_text(path, Tokenizer()),
    ),
    "stimuli": (f"{LINE}\tso we went out\n", "data.encoding", read_stimuli),
    "labels": (LABELS, "probes.encoding", read_labelled),
    "a cached tagger's labels": (
        LABELS,
        "probes.encoding",
        lambda path: file_task(LabelFile(path=str(path)), "labels", ProbeSettings(), 0),
    ),
    "vocabulary": (
        "five\no’clock\nand\nthe\nrain\n",
        "load.vocab_encoding",
        lambda path: next(read_vocabularies(path, None)),
    ),
}


@pytest.mark.parametrize("reader", READERS)
def test_every_reader_names_a_guessed_encoding_and_its_own_setting(reader, write):
    text, setting, read = READERS[reader]
    with collected_warnings() as messages:
        for encoding in ("utf-8", "utf-8-sig", "utf-16"):
            read(write("a.txt", (text * 20).encode(encoding)))
        assert messages == []
        read(write("a.txt", (text * 20).encode("cp1252")))
    (message,) = messages
    assert re.search(rf"a\.txt as Windows-125\d.* {setting}=NAME", message)


def test_a_stray_byte_is_reported_from_the_cache_too(write, monkeypatch):
    settings = DataSettings(path=str(write("a.txt", STRAY)))
    for _ in range(2):
        with collected_warnings() as messages:
            corpus.prepare_corpus(settings, "word")
        (message,) = messages
        assert re.search(r"a\.txt as .* data\.encoding=utf-8 shows where", message)
        monkeypatch.setattr(corpus.preparing, "build_corpus", None)


def test_a_named_encoding_gives_no_warning_or_shows_the_stray_byte(read, write):
    path = write("a.txt", STRAY)
    with collected_warnings() as messages:
        read(path, encoding="cp1252")
    assert messages == []
    with pytest.raises(DataError, match="invalid start byte in 'It\ufffds late"):
        read(path, encoding="utf-8")


def test_a_folder_of_many_guesses_gives_one_warning(read, write, tmp_path):
    for number in range(9):
        write(f"{number}.txt", LINE.encode("cp1252"))
    with collected_warnings() as messages:
        read(tmp_path)
    (message,) = messages
    assert re.findall(r"(\d)\.txt as ", message) == list("01234")
    assert "and 4 more" in message


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_file_that_ends_in_mid_character_is_refused_as_possibly_cut_short(encoding, read, write):
    path = write("a.txt", (f"{LINE}\n" * 20 + "café").encode(encoding)[:-1])
    for reader in (read, read_stimuli):
        with pytest.raises(DataError, match=r"(end of|truncated) data .* cut short"):
            reader(path)


def test_a_guess_is_reported_when_only_the_start_of_a_text_is_read(write):
    path = write("a.txt", (f"{LINE}\n" * 20).encode("cp1252"))
    with collected_warnings() as messages:
        read_text(path, Tokenizer(), max_words=5)
    assert "a.txt as Windows-125" in messages[0]


def test_an_accent_far_into_a_compressed_file_decides_its_encoding(write):
    text = "word\n" * 500_000 + "café\n"
    assert read_decoded(write("a.txt.gz", gzip.compress(text.encode()))) == text
