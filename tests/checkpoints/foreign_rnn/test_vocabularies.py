import csv
import gzip
import io
import json
import pickle
from collections import Counter
from types import SimpleNamespace

import pytest
from torch import nn

from lm_dynamics import analyze
from lm_dynamics.checkpoints.loading import load
from lm_dynamics.core.errors import CheckpointError, SettingError

WORDS = ["[", "<unk>", "<eos>", "the", ",", '"', "1", "1,000", ";", "café", "naïve", "Zoë", "3.5"]
CHARACTERS = ["<unk>", *'ab1 2\xa0,"é\x85\u2028c']


def weights(size):
    return nn.ModuleList([nn.Embedding(size, 3), nn.GRU(3, 2), nn.Linear(2, size)]).state_dict()


@pytest.fixture
def read(saved, tmp_path):
    def tokens(data, size, name="tokens.txt", **overrides):
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return list(load(saved(weights(size)), tmp_path / name, **overrides).vocabulary.tokens)

    return tokens


def lines(tokens, form="{token}"):
    return "".join(
        form.format(token=t, id=i, count=900 // (i + 1)) + "\n" for i, t in enumerate(tokens)
    )


def sheet(rows, delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(rows)
    return text.getvalue()


FORMS = {
    "lines": lines,
    "no last newline": "\n".join,
    "CRLF": lambda t: lines(t).replace("\n", "\r\n"),
    "BOM": lambda t: lines(t).encode("utf-8-sig"),
    "UTF-16": lambda t: lines(t).encode("utf-16"),
    "blank lines around": lambda t: f"\n{lines(t)}\n\n",
    "decomposed accents": lambda t: lines(t).replace("é", "e\u0301"),
    "counts after a tab": lambda t: lines(t, "{token}\t{count}"),
    "counts after a space": lambda t: lines(t, "{token} {count}"),
    "ids and counts": lambda t: lines(t, "{id}\t{token}\t{count}"),
    "counts and shares": lambda t: lines(t, "{token}\t{count}\t0.5"),
    "ids first": lambda t: lines(t, "{id}\t{token}"),
    "ids out of order": lambda t: "".join(f"{t[i]}\t{i}\n" for i in reversed(range(len(t)))),
    "ids from one": lambda t: "".join(f"{i + 1} {token}\n" for i, token in enumerate(t)),
    "one column of a sheet": lambda t: sheet([token] for token in t),
    "a sheet with a header": lambda t: sheet([("token", "count"), *((x, 7) for x in t)]),
    "a sheet with more columns": lambda t: sheet((x, "9,000", 5, "a note", "") for x in t),
    "commas without quoting": lambda t: lines(t, "{token},{count}"),
    "thousands apart": lambda t: lines(t, "{token}\t{count}\xa0000"),
    "semicolons, a title, empty rows": lambda t: sheet(
        [("Vocabulary", ""), ("", ""), ("token", "count"), *((x, 7) for x in t), ("", "")], ";"
    ),
    "JSON list": json.dumps,
    "JSON map": lambda t: json.dumps({x: i for i, x in enumerate(t)}, sort_keys=True),
    "JSON ids": lambda t: json.dumps({str(i): x for i, x in enumerate(t)}, sort_keys=True),
    "JSON nested": lambda t: json.dumps({"special": ["<unk>"], "model": {"itos": t}}),
    "pickled list": pickle.dumps,
    "pickled object": lambda t: pickle.dumps(SimpleNamespace(counts=Counter(t), idx2word=t), 2),
}


@pytest.mark.parametrize("tokens", [WORDS, CHARACTERS], ids=["words", "characters"])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_vocabulary_gives_the_same_tokens(read, form, tokens):
    assert read(FORMS[form](tokens), len(tokens)) == tokens


@pytest.mark.parametrize(
    "text",
    [
        lines(WORDS, "{token}  ") + " \n",
        lines(WORDS, "{count:7} {token}"),
        lines(WORDS, "{token}\n"),
        " ".join(WORDS),
        gzip.compress(lines(WORDS).encode()),
    ],
    ids=["trailing spaces", "uniq -c", "double spaced", "one line", "gzip"],
)
def test_words_survive_stray_spaces_and_compression(read, text):
    assert read(text, len(WORDS), "v.txt.gz" if isinstance(text, bytes) else "v.txt") == WORDS


@pytest.mark.parametrize("tokens", [list("\n !ab"), list("ab\n !"), list("ab !\n"), list("01234")])
def test_the_newline_the_space_and_digits_are_tokens(read, tokens):
    assert read(lines(tokens), 5) == tokens


def test_an_empty_line_keeps_its_id_if_the_model_has_one_for_it(read):
    assert read("the\n\nof\n", 3) == ["the", "", "of"]
    assert read("the\n\nof\n", 2) == ["the", "of"]


def test_ids_from_one_leave_zero_to_padding(read):
    assert read('{"of": 2, "the": 1}', 3) == read("of\t2\nthe\t1\nand\t3", 4)[:3]
    assert read('{"of": 2, "the": 1}', 3) == ["<pad>", "the", "of"]


@pytest.mark.parametrize(("form", "first"), [("{}.0", 0), ("{:,}", 0), ("{}", 2)])
def test_ids_set_the_order_however_a_spreadsheet_writes_them(read, form, first):
    tokens = [f"w{i}" for i in range(1100)]
    text = sheet(sorted((token, form.format(i)) for i, token in enumerate(tokens, first)))
    assert read(text, 1100) == tokens
    assert read(text, 1100 + first)[first:] == tokens


def test_shuffled_ids_with_a_gap_are_not_taken_for_counts(read):
    with pytest.raises(CheckpointError, match="repeat or leave gaps"):
        read(sheet(sorted((f"w{i}", i) for i in range(31) if i != 7)), 30)


@pytest.mark.parametrize("tokens", [list("\nabcdef"), list('abc,"d\n')])
def test_a_quoted_line_break_in_a_sheet_is_a_token(read, tokens):
    assert read(sheet([("token", "count"), *((token, 7) for token in tokens)]), 7) == tokens


FAIRSEQ = ["<s>", "<pad>", "</s>", "<unk>"]


def test_a_fairseq_dictionary_follows_its_four_implied_tokens(read, warnings):
    words = ["the", ",", "1", "café", "#"]
    text = lines(words, "{token} {count}")
    assert read(text, 9, "dict.txt") == read(text, 9, "dict.en.txt") == [*FAIRSEQ, *words]
    assert read(f"{text}madeupword0000 0\n", 10)[:9] == [*FAIRSEQ, *words]
    assert not warnings
    assert read(text, 9, "counts.txt") == [*FAIRSEQ, *words]
    assert "read as fairseq's dict.txt" in warnings[0]


def test_a_fairseq_row_that_overwrites_takes_an_id_and_leaves_the_specials_theirs(read):
    text = "<unk> 9 #fairseq:overwrite\n</s> 9 #fairseq:overwrite\nthe 7\nof 3\n"
    assert read(text, 8) == [*FAIRSEQ, "<unused 4>", "<unused 5>", "the", "of"]


@pytest.mark.parametrize("text", ["the 9\n<unk> 7\nof 2\n", "of 8\nthe 7\na 9\n", "the\nof\na\n"])
def test_other_files_that_are_four_tokens_short_are_refused(read, text):
    with pytest.raises(CheckpointError, match="has 3 entries"):
        read(text, 7)


WORD_INDEX = {"OOV": 1, "the": 2, "of": 3, "café": 4, "cat": 5}


def keras_tokenizer(form, num_words):
    fields = {"num_words": num_words, "filters": "!?", "oov_token": "OOV", "split": " "}
    maps = {
        "word_counts": {"cat": 1, "the": 4, "of": 3, "café": 2},
        "index_word": {i: word for word, i in WORD_INDEX.items()},
        "word_index": WORD_INDEX,
    }
    if form == "pickle":
        return pickle.dumps(SimpleNamespace(**fields, **maps))
    config = fields | {name: json.dumps(value) for name, value in maps.items()}
    text = json.dumps({"class_name": "Tokenizer", "config": config})
    return {"to_json": text, "dumped again": json.dumps(text), "config": json.dumps(config)}[form]


@pytest.mark.parametrize("form", ["to_json", "dumped again", "config", "pickle"])
@pytest.mark.parametrize(
    ("num_words", "size", "ids"),
    [
        (None, 6, [2, 3, 4, 5, 1]),
        (4, 4, [2, 3, 1, 1, 1]),
        (4, 5, [2, 3, 1, 1, 1]),
        (4, 6, [2, 3, 1, 1, 1]),
        (9, 9, [2, 3, 4, 5, 1]),
    ],
)
def test_a_keras_tokenizer_gives_the_ids_that_keras_gives(
    saved, tmp_path, warnings, form, num_words, size, ids
):
    data = keras_tokenizer(form, num_words)
    (tmp_path / "tokenizer").write_bytes(data if form == "pickle" else data.encode())
    vocabulary = load(saved(weights(size)), tmp_path / "tokenizer").vocabulary
    assert vocabulary.encode(["the", "of", "café", "cat", "dog"]).tolist() == ids
    assert len(vocabulary) == size
    assert not warnings


@pytest.mark.parametrize(
    "index", [WORD_INDEX, WORD_INDEX | {"<pad>": 0}, {"<pad>": 0} | WORD_INDEX]
)
def test_a_word_index_longer_than_the_embedding_is_cut_with_a_warning(saved, warnings, index):
    given = load(saved(weights(4)), index)
    stored = load(saved({"model": weights(4), "word_index": index}))
    assert given.vocabulary.tokens == stored.vocabulary.tokens == ("<pad>", "OOV", "the", "of")
    assert "ids from 4 on were dropped" in warnings[0]


@pytest.mark.parametrize(
    "text",
    [keras_tokenizer("to_json", 5), json.dumps({w: i for i, w in enumerate("abcdef")})],
    ids=["num_words", "from 0"],
)
def test_no_other_vocabulary_is_cut_to_fit(read, text):
    with pytest.raises(CheckpointError, match="has 6 entries"):
        read(text, 3)


def test_a_keras_tokenizer_drops_its_own_filters_from_the_text(saved, tmp_path):
    (tmp_path / "tokenizer.json").write_text(keras_tokenizer("to_json", None))
    path, vocab = saved(weights(6)), tmp_path / "tokenizer.json"
    assert load(path, vocab).tokenize("The cat, of Café?!") == ["the", "cat", ",", "of", "café"]
    assert load(path, vocab, punctuation=True).tokenize("The cat!") == ["the", "cat", "!"]


@pytest.mark.parametrize("lowercase", [False, True])
def test_a_keras_model_reads_apostrophes_as_parts_of_words(saved, lowercase):
    index = {"the": 1, "man": 2, "'": 3}
    model = load(saved(weights(4)), index, punctuation=False, lowercase=lowercase)
    expected = ["the", "man's", "sons'", "'work", "'", "is", "done"]
    assert model.tokenize("the man's sons' 'work,' is done.") == expected


def test_a_model_that_never_saw_punctuation_is_mapped(saved, toy_text, make_model):
    words = dict.fromkeys(t.lower() for t in make_model().vocabulary.tokens if t.isalpha())
    word_index = {word: i for i, word in enumerate(words, 1)}
    model = load(saved(weights(len(words) + 1)), word_index, punctuation=False)
    assert load(saved(weights(len(words) + 1)), word_index).tokenizer == model.tokenizer
    assert model.tokenize('"The old-tower, and a baker."') == [
        *["the", "old", "tower", "and", "a", "baker"]
    ]
    results = analyze(model, toy_text, preset="timescales", trials=10, compare=model)
    assert len(results.units) == 2
    assert not any("left out" in warning for warning in results.summary["warnings"])


def test_settings_that_suit_only_one_of_two_compared_models_get_a_cure(saved, toy_text):
    first = saved({"model": weights(3), "vocab": ["OOV", "the", "of"]}, "first.pt")
    second = saved({"model": weights(3), "vocab": ["<unk>", "the", "of"]}, "second.pt")
    with pytest.raises(SettingError, match="apply to both checkpoint= and compare="):
        analyze(first, toy_text, compare=second, load={"unknown_token": "OOV"})


def test_a_named_encoding_is_used_and_a_wrong_one_is_named(read):
    data = lines(WORDS).encode("cp1252")
    assert read(data, len(WORDS), vocab_encoding="cp1252") == WORDS
    with pytest.raises(CheckpointError, match=r"load\.vocab_encoding"):
        read(data, len(WORDS), vocab_encoding="utf-8")


@pytest.mark.parametrize(
    ("text", "name", "cause"),
    [
        (lines(WORDS), "v.txt", r"v\.txt has 13 entries, but .*model\.pt embeds 1,200 tokens"),
        ('{"the": 90, "of": 40}', "v.json", "counts do not give the order"),
        ('["the", "of"', "v.json", "not valid JSON"),
        ('[\n"the",\n"of"', "v.txt", "not valid JSON"),
        ("<html><body>Sign in</body></html>", "v.txt", "HTML page"),
        ("", "v.txt", "is empty"),
        ("a,9\nb,8\nc,N/A\nd,6\n", "v.csv", "but not on 'c,N/A'"),
        (lines(f"▁w{i}" for i in range(1200)), "v.txt", "subword"),
        (lines(f"w{i}" + "@@" * (i % 4 == 0) for i in range(1200)), "v.txt", "subword"),
    ],
    ids=range(9),
)
def test_an_unusable_vocabulary_is_refused_by_its_cause(read, text, name, cause):
    with pytest.raises(CheckpointError, match=cause):
        read(text, 1200, name)


def test_a_repeated_token_keeps_its_last_id(saved, warnings):
    model = load(saved(weights(3)), ["the", "of", "the"])
    assert model.vocabulary.encode(["the", "of"]).tolist() == [2, 1]
    assert "repeats 1" in warnings[0]


@pytest.mark.parametrize(
    "stored",
    [
        {"vocab": WORDS, "labels": ["a", "b"]},
        {"config": {"word2idx": {token: i for i, token in reversed(list(enumerate(WORDS)))}}},
        {"corpus": SimpleNamespace(dictionary=SimpleNamespace(idx2word=WORDS))},
    ],
)
def test_a_vocabulary_inside_the_checkpoint_is_found(saved, stored):
    model = load(saved({"model": weights(len(WORDS)), **stored}))
    assert list(model.vocabulary.tokens) == WORDS


def test_an_alphabet_in_one_string_is_a_vocabulary_and_a_path_is_not(saved):
    content = {"model": weights(9), "vocab_file": "vocab.txt", "chars": "abcdefgh "}
    assert load(saved(content)).vocabulary.tokens == tuple("abcdefgh ")


def test_a_missing_or_doubtful_vocabulary_is_asked_for(saved, tmp_path):
    with pytest.raises(CheckpointError, match="does not say which"):
        load(saved(weights(2)))
    with pytest.raises(CheckpointError, match="2 different lists"):
        load(saved({"model": weights(2), "source": ["a", "b"], "target": ["b", "a"]}))
    with pytest.raises(CheckpointError, match="no vocabulary at"):
        load(saved(weights(2)), tmp_path / "absent.txt")
    with pytest.raises(CheckpointError, match=r"neither vocab\.txt nor train\.txt"):
        load(saved(weights(2)), tmp_path)
    (tmp_path / "vocab.txt").write_text("the\nof\n")
    assert load(saved(weights(2))).vocabulary.tokens == ("the", "of")


@pytest.mark.parametrize(
    ("tokens", "overrides", "expected"),
    [
        ("<unk> <eos> The cat", {}, "The|cat|sat|.|It|did|.|<eos>"),
        ("<UNK> </s> the cat N", {}, "the|cat|sat|.|it|did|.|</s>"),
        ("<unk> <eos> The the n't", {}, "The|cat|sat|.|<eos>|It|did|.|<eos>"),
        ("<unk> <eos> The the n't", {"eos": "none", "lowercase": True}, "the|cat|sat|.|it|did|."),
        ("<unk> END The cat", {"eos_token": "END"}, "The|cat|sat|.|It|did|.|END"),
        ("<unk> a b c _", {}, "|".join("thecatsat.itdid.")),
        ("<unk> a b c _", {"space_token": "_"}, "|".join("the cat sat. it did. ")),
        ("<unk> \n A b <space>", {}, "|".join("The cat sat. It did.\n")),
        ("<unk> a b c", {"level": "word"}, "the|cat|sat|.|it|did|."),
    ],
)
def test_conventions_follow_the_vocabulary_unless_overridden(saved, tokens, overrides, expected):
    tokens = tokens.split(" ")
    model = load(saved(weights(len(tokens))), tokens, **overrides)
    assert "|".join(model.tokenize("The cat sat. It did.")) == expected
    assert model.vocabulary.unknown == tokens[0]


@pytest.mark.parametrize("overrides", [{"unknown_token": "?"}, {"eos": "sentence"}])
def test_an_override_that_needs_an_absent_token_is_refused(saved, overrides):
    with pytest.raises(SettingError, match=rf"load\.{next(iter(overrides))}=.* vocabulary"):
        load(saved(weights(2)), ["the", "of"], **overrides)
