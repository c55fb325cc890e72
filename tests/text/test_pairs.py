import gzip
import json

import pandas as pd
import pytest

from lm_dynamics.core.errors import DataError, collected_warnings
from lm_dynamics.text.agreement import agreement_pairs
from lm_dynamics.text.codec import Codec
from lm_dynamics.text.items import read_items
from lm_dynamics.text.pairs import Pair, read_pairs
from lm_dynamics.text.tokenizer import Tokenizer
from lm_dynamics.text.vocabulary import Vocabulary

A, B, C, D = "The café, too, is", "The café, too, are", "The boys run", "The boys runs"
EXPECTED = [Pair("own", "sg", "007", A, B), Pair("own", "pl", "8", C, D)]
FILES = {
    "own.csv": f'condition,id,good,bad\nsg,007,"{A}","{B}"\npl,8,{C},{D}\n',
    "own.CSV": f"My pairs;;;\r\n\r\nBad sentence;Good sentence;Item;Condition;;\r\n"
    f"{B}; {A};007;sg;;\r\n;;;\r\n{D};{C};8;pl",
    "own.txt": f"{A}\tsg\tcorrect\t007\n{B}\tsg\twrong\t007\n"
    f"{D}\tpl\twrong\t8\n{C}\tpl\tcorrect\t8",
    "own.tsv": f"sentence\tnumber\tlabel\tid\n{A}\tsg\tcorrect\t007\n{C}\tpl\tCorrect\t8\n"
    f"{B}\tsg\twrong\t007\n{D}\tpl\twrong\t8\n",
    "other.jsonl": "".join(
        json.dumps({"sentence_good": g, "sentence_bad": b, "UID": t, "pairID": n, "condition": c})
        + "\n"
        for t, c, n, g, b, _ in EXPECTED
    ),
}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_pairs(tmp_path, name, encoding):
    (tmp_path / name).write_bytes(FILES[name].encode(encoding))
    assert read_pairs(tmp_path / name) == EXPECTED


def test_objects_give_the_same_pairs():
    assert read_pairs(pd.DataFrame(EXPECTED).assign(donor=float("nan"))) == EXPECTED
    assert read_pairs([(A, B)]) == [Pair("pairs", "all", "0", A, B)]


def test_a_folder_gives_a_task_for_each_file_and_names_what_it_passes_over(tmp_path):
    for name in ("a/own.csv", "b/own.csv", "README.txt", ".hidden.csv", "sheet.xlsx"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(FILES["own.csv"], "utf-8")
    (tmp_path / "c.v2.txt.gz").write_bytes(gzip.compress(FILES["own.txt"].encode()))
    with collected_warnings() as warnings:
        tasks = [pair.task for pair in read_pairs(tmp_path)]
    assert tasks[::2] == ["a/own.csv", "b/own.csv", "c.v2"]
    assert ["sheet.xlsx" in warning for warning in warnings] == [True]


def test_two_columns_without_headings_are_good_and_bad_with_a_warning(tmp_path):
    (tmp_path / "own.tsv").write_text(f"{C}\t{D}\n")
    with collected_warnings() as warnings:
        assert read_pairs(tmp_path / "own.tsv") == [Pair("own", "all", "0", C, D)]
    assert "first column" in warnings[0]


@pytest.mark.parametrize(
    ("text", "doubt"),
    [
        (f"condition,good,bad\npl,{C},{D}\n,{C},{D}", "only some pairs name their condition"),
        (f"task,condition,good,bad\na,pl,{C},{D}\nb,,{C},{D}", None),
    ],
)
def test_a_likely_slip_in_a_sheet_is_warned_of(tmp_path, text, doubt):
    (tmp_path / "own.csv").write_text(text)
    with collected_warnings() as warnings:
        read_pairs(tmp_path / "own.csv")
    assert [doubt in warning for warning in warnings] == [True] * bool(doubt)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("from_pandas.csv", f',sentence\n0,"{A}"\n1,{C}\n'),
        ("empty_columns.csv", f"sentence;;\n{A};;\n{C};;\n"),
        ("one_column.csv", f"sentence\n{A}\n{C}\n"),
        ("one_quoted.csv", f'sentence\n"{A}"\n{C}\n'),
        ("from_excel.txt", f"item\tsentence\n1\t{A}\n2\t{C}\n"),
        ("lines.txt", f"{A}\n\n{C}\n"),
        ("commas.txt", f'item,sentence\n1,"{A}"\n2,{C}\n'),
        ("semicolon.csv", f'sentence,rt (ms; raw; all)\n"{A}",1\n{C},2\n'),
        ("comma.csv", f"rt, raw, ms;sentence\n1;{A}\n2;{C}\n"),
        ("padded.csv", f'sentence, id\n"{A}" , 1\n{C}, 2\n'),
        ("numbered.tsv", f"sentence\ttext\n1\t{A}\n2\t{C}\n"),
        ("a.jsonl", "\n".join(json.dumps({"id": [1], "sentence": s}) for s in (A, C))),
        ("a.json", json.dumps([{"text": A}, {"text": C, "n": None}], indent=1)),
    ],
)
def test_sentences_for_surprisal_take_nothing_from_other_columns(tmp_path, name, text):
    (tmp_path / name).write_text(text, "utf-8")
    assert read_items(tmp_path / name).sentences == [A, C]


@pytest.mark.parametrize(
    ("text", "sentences"),
    [
        ('id\tsentence\n1\t"Go on.\n2\tI will."\n', ['"Go on.', 'I will."']),
        ('sentence\tid\n"Go on.\t1\nI will."\t2\n', ['"Go on.', 'I will."']),
        ('id\tsentence\n1\t"Go on."\n2\tI said "no".\n', ['"Go on."', 'I said "no".']),
        ('id\tsentence\n1\t"A:\tGo."\n', ["A:\tGo."]),
        ('id\tsentence\n1\t"A: Go.\nB:  ""No"""\n', ['A: Go.\nB:  "No"']),
        ("id\tstimulus\tlist\n1\t猫が寝た。\ta\n2\t犬が来た。\ta\n", ["猫が寝た。", "犬が来た。"]),
    ],
)
def test_each_row_of_a_file_with_tabs_is_read_as_it_was_written(write, text, sentences):
    column = "stimulus" if "stimulus" in text else None
    assert read_items(write("a.tsv", text), column).sentences == sentences


@pytest.mark.parametrize("delimiter", ",;|")
def test_a_cell_with_text_after_its_quotation_keeps_the_marks(write, delimiter):
    text = 'sentence,id\n"Go" he said.,1\n"Go," I said "now".,2\n"A,""B"" c",3\n'
    sentences = ['"Go" he said.', '"Go," I said "now".', 'A,"B" c']
    items = read_items(write("a.csv", text.replace(",", delimiter)))
    assert items.sentences == [sentence.replace(",", delimiter) for sentence in sentences]


@pytest.mark.parametrize(
    ("text", "options", "cure"),
    [
        ("sentence\tword\n1\tThe\n1\tboys", {}, "group="),
        ("sentence\tword\ns1\tThe\ns1\tboys", {}, "group="),
        ("item\ttext\n1\tThe\n1\tboys", {}, "group="),
        ("sentence\trt\n1\t300\n2\t250", {}, "holds numbers.*column="),
        ("item\tword\n1\tThe\n\tboys", {"group": ["item"]}, "Line 3 .*Fill it in"),
        ("item\tword\n1\tThe", {"group": ["story"]}, "item, word.*group="),
        ("item\tword\n" + "1\tThe\n1\tboys\n1\trun\n" * 2, {"group": ["item"]}, "several times"),
        ('sentence\n"Go on.\nI will."', {}, "Line 2 .* one row or several"),
        ('{"sentence": ["The", "boys"]}', {}, "one string"),
        ('{"line": "The boys"}', {}, "line.*column="),
    ],
)
def test_a_table_that_would_be_scored_as_something_else_is_refused(write, text, options, cure):
    with pytest.raises(DataError, match=f"(?s){cure}"):
        read_items(write("a.tsv", text), **options)


def test_a_group_that_is_typed_in_two_widths_is_one_text(write):
    table = write("a.tsv", "item\tword\n\uff11\tThe\n1\tboys\n2\tGo")
    assert read_items(table, group=["item"]).sentences == ["The boys", "Go"]


KEYS = [("The keys are here .", "The keys is here ."), ("The key is here .", "The key are here .")]
(E, F), (G, H) = KEYS
LAYOUTS = {
    "CLAMS": f"True\t{E}\nFalse\t{F}\nTrue\t{G}\nFalse\t{H}\n",
    "labels": f"Sentence,Grammatical\n{F},0\n{E},1\n{G},1\n{H},0\n",
    "labels and ids": f"item;label;text\n1;good;{E}\n2;good;{G}\n1;bad;{F}\n2;bad;{H}\n",
    "Gulordava": "form\tclass\ttype\tprefix\tsent\n"
    "are here .\tcorrect\toriginal\tThe keys\tx y\nis here .\twrong\toriginal\tThe keys\tx y\n"
    "is here .\tcorrect\toriginal\tThe key\tx y\nare here .\twrong\toriginal\tThe key\tx y\n",
    "Zorro": f"{F}\n{E}\n{H}\n{G}\n",
    "good first": f"good\nbad\n{E}\n{F}\n\n{G}\n{H}\n",
    "starred lines": f"{E}\n*{F}\n{G}\n*{H}\n",
    "starred cells": f"good,bad\n{E},*{F}\n{G},*{H}\n",
    "prefix": "prefix,good,bad,suffix\nThe keys,are,is,here .\nThe key,is,are,here .\n",
    "prefix again": f"prefix,good,bad\nThe keys,{E},{F}\nThe key,{G},{H}\n",
    "beginning": "sentence,correct,wrong\nThe keys,are here .,is here .\n"
    "The key,is here .,are here .\n",
    "blank": "sentence,correct,wrong\nThe keys ___ here .,are,is\nThe key [MASK] here .,is,are\n",
    "numbered": f"sentence,good,bad\n1,{E},{F}\ns2,{G},{H}\n",
    "padded": json.dumps([{"good": f" {g} ", "bad": b} for g, b in KEYS]),
    "indented": json.dumps([{"good": g, "bad": b} for g, b in KEYS], indent=2),
    "indented lines": "\n".join(json.dumps({"good": g, "bad": b}, indent=2) for g, b in KEYS),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_common_layout_gives_whole_sentences(write, layout):
    assert [(p.good, p.bad) for p in read_pairs(write("a.txt", LAYOUTS[layout]))] == KEYS


def test_one_condition_in_two_spellings_is_one_condition():
    rows = [{"condition": name, "good": C, "bad": D} for name in ("Plural", "plural.", "Aa", "aa")]
    assert [pair.condition for pair in read_pairs(rows)] == ["Plural", "Plural", "Aa", "aa"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "holds no pairs"),
        ("first,second\na,b\n", "no columns named `good` and `bad`"),
        (f"good,bad\n{C},{D}\n{C},\n", "Line 3 .* lacks its `good` or its `bad`"),
        (f"good,bad\n{A},{B}\n", "Line 2 .* more cells"),
        ("good,bad,good\na,b,c\n", "two columns of one name"),
        (FILES["own.txt"].replace("wrong\t007", "wrong\t7"), "Line 1 .* one `wrong` line"),
        (f"{C}\tpl\tcorrect\t1\n{D}\tpl\twrog\t1\n", "Line 2 .* neither"),
        ("good\tbad\nTrue\tthe cook sings\nFalse\tthe cook sing", "labels.*`label` and `sentence`"),
        (f"True\t{C}\nTrue\t{A}\nFalse\t{D}\nFalse\t{B}", "Line 1 .* one `wrong` line"),
        (f"{C}\n{D}\n", "take turns"),
        ("start,good,bad\nThe boys,run,runs", "'start'.*`prefix`"),
        ("sentence,good,bad\nThe boys run home.,run,runs", "Line 2 .*___"),
        (f"context,good,bad\nlong,{C},{D}", "context 'long'.*`condition`"),
        (f"suffix,good,bad\n-s,{E},{F}", "suffix '-s'.*`condition`"),
        (f"frame,good,bad\nintransitive,{C},{D}", "`note`"),
        ('good\tbad\n"The boys run\tThe boys runs"', "Line 2 .*closes it in another"),
        (f"good\tbad\n{C}\t{D}\tx", "Line 2 .*every column a heading"),
        (f'good,bad\n"Go "on" now",{D}', "Line 2 .*double each"),
        (f'good,bad\n"Go on,{D}\n"Go" on,{D}', "Line 2 .*double each"),
        ('{"first": "a b", "second": "a c"}', "first, second.*Rename"),
        ('{"sentence_good": "a", "sentence_bad": 3}', "Line 1 .* lacks"),
    ],
)
def test_a_faulty_file_is_refused_with_its_line(tmp_path, text, cause):
    (tmp_path / "own.txt").write_text(text, "utf-8")
    with pytest.raises(DataError, match=f"(?s){cause}"):
        read_pairs(tmp_path / "own.txt")


def test_the_published_sets_are_read_whole(shared_data):
    tasks = pd.DataFrame(read_pairs(shared_data / "pairs")).groupby("task")
    assert sorted(tasks.size()) == [600, *[1000] * 12, 1800, 2400, 2400]
    assert tasks.get_group("nounpp").condition.value_counts().tolist() == [600] * 4


def test_the_built_in_pairs_use_known_words_and_mirror_every_frame():
    words = "the boy boys dog dogs girl is are was has have often near car cars".split()  # noqa: SIM905
    pairs = agreement_pairs(Codec(Tokenizer(lowercase=True), Vocabulary(["<unk>", *words])))
    assert len({pair[:2] for pair in pairs}) == 8
    assert {w for p in pairs for w in f"{p.good} {p.bad}".lower().split()} == set(words) - {
        "girl",
        "was",
    }
    for pair in pairs:
        _, subject, *between, verb = pair.good.split()
        assert subject.endswith("s") == (verb in ("are", "have")) == pair.condition.startswith("p")
        assert "".join(between).endswith("s") == pair.condition.endswith("_plural")
    verbs = [sorted(p[side].split()[-1] for p in pairs) for side in (3, 4)]
    assert verbs[0] == verbs[1]
