import random

import pytest

from lm_dynamics.core.errors import DataError
from lm_dynamics.text.codec import Codec
from lm_dynamics.text.cutting import STYLES
from lm_dynamics.text.reading import parse_text, read_text
from lm_dynamics.text.tokenizer import Tokenizer
from lm_dynamics.text.vocabulary import Vocabulary

RAW = "“I don’t,” said Anna’s well-known DOG—1,250.5 times..."


@pytest.mark.parametrize(
    ("style", "expected"),
    [
        ("plain", "\" I do n't , \" said Anna 's well - known DOG — 1,250.5 times ..."),
        ("gulordava", "\" I do n't , \" said Anna 's well-known DOG -- 1,250.5 times ..."),
        (
            "wikitext",
            "\" I don 't , \" said Anna 's well @-@ known DOG — 1 @,@ 250 @.@ 5 times ...",
        ),
        (
            "fastai",
            "xxbos \" i do n't , \" said xxmaj anna 's well - known xxup dog — 1,250.5 times …",
        ),
    ],
)
def test_each_style_cuts_raw_text_as_its_corpus_was_cut(style, expected):
    assert Tokenizer(style=style, eos="none").tokenize(RAW) == expected.split()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("_Il mio_—not snake_case", "Il mio — not snake_case"),
        ("the U.S. and Mrs. J. Lee", "the U.S. and Mrs. J. Lee"),
        ("so did I.", "so did I ."),
        ("the Lees' 'big' house", "the Lees ' ' big ' house"),
        ("qu’il aime l’école", "qu' il aime l' école"),
        ("यह किताब है।", "यह किताब है ।"),
        ("我爱你。", "我 爱 你 。"),
        ("a <unk> </script> null", "a <unk> </script> null"),
        ("soft\u00adhyphen\u00a0here", "softhyphen here"),
    ],
)
def test_words_are_cut_where_a_reader_would_cut_them(text, expected):
    assert Tokenizer().sentence(text).words == tuple(expected.split())


def test_fastai_counts_a_repeated_character():
    assert Tokenizer(style="fastai").spell_word("sooo") == ["s", "xxrep", "3", "o"]


@pytest.mark.parametrize(
    "sentences",
    [
        ["Mr. Lee met Dr. J. K. Smith in St. Paul.", "They ate."],
        ['"Go home."', '"Why?" he asked.', "(Nobody knew.)", "It cost 3.5 dollars!"],
        ["See No. 5, e.g. this one.", "Well... maybe.", "So did I.", "'Yes.'", "Fine."],
        ['He said , " Go . "', '" No , " she said .', "Mr . Lee left ."],
        ["all is lower case .", "it still has sentences ."],
        ["« Bonjour, Marie. »", "Élise sourit."],
    ],
)
def test_sentences_survive_titles_initials_and_closing_quotes(sentences):
    (document,) = parse_text(" ".join(sentences), Tokenizer())
    assert [s.text.strip() for s in document.sentences] == sentences


def test_sentences_need_no_spaces_in_chinese():
    (document,) = parse_text("我来了。他走了！", Tokenizer())
    assert [s.text for s in document.sentences] == ["我来了。", "他走了！"]


def test_tokenised_text_is_left_as_it_is_with_an_end_token_after_every_line():
    text = " \n A well-known lit. “ x ” , <unk> 's . \n \n"
    assert Tokenizer().tokenize(text) == ["<eos>", *text.split(), "<eos>", "<eos>"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"eos_token": "\n"}, "Hi, Jo. Go.\nNo.\n"),
        ({"eos": "none"}, "Hi, Jo. Go. No. "),
        ({"eos": "none", "spaces": "none", "lowercase": True}, "hi,jo.go.no."),
        ({"spaces": "between_words", "eos_token": "|"}, "Hi , Jo . Go . |No . |"),
    ],
)
def test_a_character_model_reads_spaces_and_endings_as_it_was_trained(options, expected):
    assert Tokenizer(level="char", **options).tokenize("Hi,  Jo. Go.\n\nNo.") == list(expected)


def test_a_hidden_word_is_one_token_to_a_character_model():
    assert Tokenizer(level="char").tokenize("a <unk> .") == ["a", " ", "<unk>", " ", ".", "<eos>"]


@pytest.mark.parametrize("style", STYLES)
def test_the_text_of_a_sentence_or_a_slice_gives_its_words_again(style, paragraphs):
    tokenizer = Tokenizer(style=style)
    tokenised = "O 'Brien 's high-speed var. “ km/h ” is 3 @.@ 5 , <unk> ."
    for text in ("\n\n".join(paragraphs[:8]), tokenised):
        for sentence in parse_text(text, tokenizer)[0].sentences:
            middle = random.Random(len(sentence.words)).randrange(len(sentence.words))
            for part in (sentence, sentence.slice(0, middle), sentence.slice(middle)):
                again = tokenizer.sentence(part.text)
                assert (again.words, again.spaces) == (part.words, part.spaces)


def test_cutting_loses_no_visible_character():
    rng = random.Random(0)
    for _ in range(500):
        text = "".join(rng.choices("ab N't s.,-1é\"()<>@ ", k=30))
        assert "".join(Tokenizer().sentence(text).words) == text.replace(" ", "")


def test_offsets_locate_every_word_sentence_and_document():
    tokenizer = Tokenizer(level="char")
    documents = parse_text("Hi, Jo. Go.", tokenizer) + parse_text("No.", tokenizer)
    text = Codec(tokenizer, Vocabulary(["<unk>", "<eos>", *"HiJoG,. "])).encode(documents)
    assert text.words == ["Hi", ",", "Jo", ".", "Go", ".", "No", "."]
    assert text.word_starts.tolist() == [0, 2, 4, 6, 8, 10, 12, 14]
    assert text.word_ends.tolist() == [2, 4, 6, 8, 10, 11, 14, 15]
    assert text.sentence_offsets.tolist() == [0, 8, 12, 16]
    assert text.unknown_rate == 1 / 16


def test_a_tokenizer_is_stored_as_plain_values():
    assert {type(value) for value in Tokenizer().stored().values()} == {str, bool}


def test_a_vocabulary_keeps_the_commonest_tokens_within_its_cap():
    counts = {"b": 2, "c": 9, "a": 2, "<unk>": 1, "d": 1}
    vocabulary = Vocabulary.from_counts(counts, ["<unk>", "<eos>"], 4)
    assert vocabulary.tokens == ("<unk>", "<eos>", "c", "a")
    assert vocabulary.decode(vocabulary.encode(["a", "b"])) == ["a", "<unk>"]
    assert vocabulary.special_ids == {0, 1}


def test_a_vocabulary_without_an_unknown_token_names_the_word_it_lacks():
    with pytest.raises(DataError, match="'b' is not in the vocabulary"):
        Vocabulary(["a"]).encode(["a", "b"])


def test_the_published_stimuli_hold_no_word_unknown_to_gulordavas_model(shared_data):
    published = shared_data / "published"
    known = (published / "gulordava_vocab.txt").read_text(encoding="utf-8").split()
    pairs = (published / "anna_karenina_stimuli.tsv").read_text(encoding="utf-8")
    words = Tokenizer(style="gulordava").sentence(pairs).words
    assert len(words) >= len(pairs.split()) and set(words) <= set(known)


def test_every_sentence_of_wikitext_survives_being_written_as_raw_text(shared_data):
    tokenizer = Tokenizer(style="wikitext")
    documents = read_text(shared_data / "wikitext-2", tokenizer, max_words=100_000)
    assert documents[0].name == "valid.txt #1 Homarus gammarus"
    sentences = [sentence for document in documents for sentence in document.sentences]
    assert [tokenizer.sentence(s.text).words for s in sentences] == [s.words for s in sentences]


def test_a_vocabulary_with_only_curly_apostrophes_knows_the_straight_ones():
    vocabulary = Vocabulary(["<unk>", "\u2019s", "n\u2019t", "n't"])
    assert vocabulary.encode(["'s", "\u2019s", "n't", "n\u2019t"]).tolist() == [1, 1, 3, 2]
