import random
import textwrap

import pytest

from lm_dynamics.core.errors import DataError, collected_warnings
from lm_dynamics.text.corpus import prepare_corpus
from lm_dynamics.text.reading import parse_text
from lm_dynamics.text.settings import DataSettings
from lm_dynamics.text.tokenizer import Tokenizer

THAI = "กขคงจชซดตถทนบปผพฟมยรลวสหอาเแโไ"


def lines_of(letters, count, phrases=1, lengths=(110, 126)):
    rng = random.Random(0)
    return [
        " ".join(
            "".join(rng.choices(letters, k=rng.randint(*lengths) // phrases))
            for _ in range(phrases)
        )
        for _ in range(count)
    ]


@pytest.mark.parametrize(
    "lines",
    [
        lines_of(THAI, 1500),
        lines_of(THAI, 200, phrases=8),
        lines_of(THAI, 200, lengths=(20, 190)),
        lines_of("我你他来走了的是", 200, lengths=(30, 30)),
        lines_of("acgt", 200, lengths=(60, 60)),
    ],
    ids=["thai", "thai phrases", "uneven thai", "chinese", "latin"],
)
def test_unspaced_lines_are_split_and_keep_their_ends(lines, write):
    corpus = prepare_corpus(DataSettings(path=str(write("a.txt", "\n".join(lines)))), "char")
    train, valid, test = (
        "".join(corpus.vocabulary.decode(split.ids)).split("<eos>")[:-1]
        for split in (corpus.train, corpus.valid, corpus.test)
    )
    assert sorted(train + valid + test) == sorted(lines)
    assert (len(valid) / len(lines), len(test) / len(lines)) == pytest.approx((0.1, 0.2), abs=0.03)


def test_wrapped_thai_paragraphs_between_blank_lines_are_joined():
    paragraphs = lines_of(THAI, 10, phrases=40, lengths=(300, 400))
    text = "\n\n".join(textwrap.fill(paragraph, 70) for paragraph in paragraphs)
    assert "".join(Tokenizer(level="char").tokenize(text)).split("<eos>")[:-1] == paragraphs


def test_a_long_text_with_nowhere_to_split_is_not_called_short(write):
    path = write("a.txt", " ".join(lines_of(THAI, 300)))
    with pytest.raises(DataError, match=r"too few sentence ends.*data\.lines=paragraphs"):
        prepare_corpus(DataSettings(path=str(path)), "char")


def test_a_run_that_joined_unspaced_lines_gets_its_own_corpus_again(write):
    path = str(write("a.txt", "\n".join(lines_of(THAI, 600, phrases=24))))
    began = prepare_corpus(DataSettings(path=path, lines="wrapped"), "char").fingerprint
    assert prepare_corpus(DataSettings(path=path), "char").fingerprint != began
    with collected_warnings() as messages:
        resumed = prepare_corpus(DataSettings(path=path), "char", data_hash=began)
    assert resumed.fingerprint == began
    assert "loses line ends" in messages[0]


@pytest.mark.parametrize(
    "lines",
    [lines_of(THAI, 400), lines_of(THAI, 400, phrases=12), lines_of("acgt", 400)],
    ids=["thai", "short phrases", "latin"],
)
def test_a_word_model_warns_of_unspaced_text_and_a_character_model_does_not(lines, write):
    text = "\n".join(lines)
    settings = DataSettings(path=str(write("a.txt", text)), lines="paragraphs")
    for level, expected in (("word", 2), ("char", 0)):
        with collected_warnings() as messages:
            prepare_corpus(settings, level)
            parse_text(text, Tokenizer(level=level))
        assert sum("no spaces" in m and "model=char_lstm" in m for m in messages) == expected
        assert len(messages) == expected


def test_ordinary_prose_is_not_taken_for_unspaced_text(paragraphs):
    with collected_warnings() as messages:
        parse_text("\n\n".join(paragraphs), Tokenizer())
        parse_text(
            "Die Donaudampfschifffahrtsgesellschaft fährt heute nicht nach Wien, sagt er.",
            Tokenizer(),
        )
    assert messages == []


THAI_PHRASES = [
    "วันนี้|อากาศ|ดี|มาก",
    "ฉัน|จึง|ไป|ตลาด",
    "กับ|แม่|และ|น้องสาว",
    "เรา|ซื้อ|ผลไม้",
    "แล้ว|กลับ|บ้าน",
    "ตอน|เย็น",
    "พ่อ|อ่าน|หนังสือพิมพ์",
    "อยู่|ที่|มหาวิทยาลัย",
]


@pytest.mark.parametrize(("between_words", "warnings"), [("", 2), (" ", 0)])
def test_thai_with_spaces_only_between_phrases_is_reported(between_words, warnings, write):
    rng = random.Random(0)
    lines = [" ".join(rng.choices(THAI_PHRASES, k=5)) for _ in range(200)]
    text = "\n".join(lines).replace("|", between_words)
    with collected_warnings() as messages:
        prepare_corpus(DataSettings(path=str(write("a.txt", text))), "word")
        parse_text(text, Tokenizer())
    assert sum("no spaces between its words" in message for message in messages) == warnings
