import pytest

from lm_dynamics.core.errors import DataError
from lm_dynamics.text import english
from lm_dynamics.text.labelled import read_labelled
from lm_dynamics.text.reading import parse_text
from lm_dynamics.text.tokenizer import Tokenizer

TREEBANK = """# text = Zoë’s gone.
1-2 Zoë’s _ _ _ _ _ _ _ _
1 Zoë Zoë PROPN NNP Number=Sing 3 nsubj _ _
2 ’s be AUX VBZ Number=Sing|Person=3 3 aux _ _
3 gone go VERB VBN _ 0 root _ SpaceAfter=No
3.1 gone go VERB VBN _ _ _ _ _
4 . . PUNCT . _ 3 punct _ _

1-2 du _ _ _ _ _ _ _ _
1 de de ADP _ _ 3 case _ _
2 le le DET _ _ 3 det _ _
3 café café NOUN _ _ 0 root _ _
""".replace(" ", "\t")


def pairs(path, *column):
    return [list(zip(s.words, labels, strict=True)) for s, labels in read_labelled(path, *column)]


@pytest.mark.parametrize(
    "saved",
    [
        TREEBANK,
        TREEBANK.replace("\n", "\r\n").encode("utf-16"),
        TREEBANK.encode("cp1252"),
        TREEBANK.replace("\t", " "),
        TREEBANK.replace("\n", "\t\n"),
    ],
    ids=["clean", "utf-16", "windows", "spaces", "trailing tabs"],
)
def test_a_treebank_gives_its_written_words_without_ranges_or_empty_nodes(saved, write):
    assert pairs(write("a.conllu", saved)) == [
        [("Zoë", "PROPN"), ("'s", "AUX"), ("gone", "VERB"), (".", "PUNCT")],
        [("du", "ADP"), ("café", "NOUN")],
    ]


@pytest.mark.parametrize(
    ("column", "expected"),
    [("deprel", ("nsubj", "aux", "root", "punct")), ("Number", ("Sing", "Sing", "_", "_"))],
)
def test_any_column_or_feature_can_be_the_label(column, expected, write):
    sentence, labels = read_labelled(write("a.conllu", TREEBANK), column)[0]
    assert labels == expected
    assert sentence.text == "Zoë's gone. "


@pytest.mark.parametrize(
    "saved",
    [
        'Ann\tPER\n"\tO\n,\tO\n\n#\tO\n',
        '-DOCSTART- -X- O\n\nAnn NNP PER\n" " O\n, , O\n\n\n# # O',
        'My names;\nWord;Label\nAnn;PER\n"""";O\n,;O\n;\n#;O\n',
        'id\tlabel\tword\tnote\n\tPER\tAnn\tx\n2\tO\t"\n3\tO\t,\n\n4\tO\t#\n',
        'token,tag\nAnn,PER\n"""",O\n",",O\n,\n#,O\n',
    ],
)
def test_a_word_and_its_label_on_each_line_are_read_however_they_are_divided(saved, write):
    assert pairs(write("a.txt", saved)) == [[("Ann", "PER"), ('"', "O"), (",", "O")], [("#", "O")]]


@pytest.mark.parametrize(
    ("name", "saved", "column", "message"),
    [
        ("a.conllu", TREEBANK, "Case", "Number, Person"),
        ("a.conllu", TREEBANK[:-12], "upos", "Line 12 of"),
        ("a.conllu", "", "upos", "no labelled words"),
        ("a.tsv", "a\tX\nb\nc\tY\n", "upos", "Line 2 of"),
    ],
    ids=["absent feature", "cut short", "empty", "missing label"],
)
def test_a_faulty_label_file_is_refused_with_its_cause(name, saved, column, message, write):
    with pytest.raises(DataError, match=message):
        read_labelled(write(name, saved), column)


@pytest.mark.parametrize("form", [" ", "   ", "\u00a0", ""])
def test_a_row_of_white_space_is_a_space_and_no_word(form, write):
    row = "{}\t{}\t{}\t{}\t_\t_\t0\tdep\t_\tSpaceAfter=No\n".format
    space = row(2, form, form, "SPACE")
    saved = row(1, "Go", "go", "VERB") + space + row(3, "home", "home", "ADV") + "\n" + space
    ((sentence, labels),) = read_labelled(write("a.conllu", saved))
    assert (sentence.text, labels) == ("Go home", ("VERB", "ADV"))


def test_hanta_tags_89_percent_of_the_english_web_treebank_rightly(shared_data):
    sentences = read_labelled(shared_data / "ud" / "en_ewt-ud-test.conllu")
    gold = [label for _, labels in sentences for label in labels]
    tags = [label for labels in english.tag(s for s, _ in sentences) for label in labels]
    assert len(gold) == 25_094
    assert sum(a == b for a, b in zip(tags, gold, strict=True)) / len(gold) > 0.885


def test_wikitext_conventions_do_not_confuse_the_tagger():
    sentence = Tokenizer(style="wikitext").sentence("They don't like the sea-dogs of <unk>.")
    expected = "PRON AUX PART VERB DET NOUN PUNCT NOUN ADP X PUNCT"
    assert english.tag([sentence]) == [tuple(expected.split())]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("The rain had stopped by morning, and the roads were dry.", True),
        ("Was er in der Stadt sah, war so still, dass er an Land blieb.", False),
        ("Het is een huis in de stad, of was het een boot in de haven?", False),
        ("Il a vu la mer, et on a marché le long du port.", False),
        ("1 2 3", False),
    ],
)
def test_english_is_told_from_its_neighbours(text, expected):
    assert english.is_english(parse_text(text, Tokenizer())) is expected
