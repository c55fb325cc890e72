import bz2
import gzip
import io
import json
import lzma
import re
import textwrap
import unicodedata
import zipfile

import pytest

from lm_dynamics.core.errors import DataError, collected_warnings
from lm_dynamics.text import files, reading, records, sentences
from lm_dynamics.text.files import read_decoded
from lm_dynamics.text.reading import parse_text, read_text
from lm_dynamics.text.records import prose
from lm_dynamics.text.tokenizer import Tokenizer

PNG = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + bytes(range(256)) * 8


def wrapped(text, width, between="\n\n", **options):
    return between.join(textwrap.fill(p, width, **options) for p in text.split("\n\n"))


def zipped(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    return buffer.getvalue()


def gutenberg(text):
    body = wrapped(text.replace("too much", "_too much_"), 72)
    return (
        "\ufeffThe Project Gutenberg eBook of Tales\n\nIt is for anyone.\n\n"
        "*** START OF THE PROJECT GUTENBERG EBOOK TALES WITH A\nLONG TITLE ***\n\n"
        f"{body}\n\n*** END OF THIS PROJECT GUTENBERG EBOOK TALES ***\n\nThe licence.\n"
    ).replace("\n", "\r\n")


def dump(*pages):
    return (
        f'<mediawiki xmlns="http://www.mediawiki.org/xml/export-0.10/">{"".join(pages)}</mediawiki>'
    )


def page(title, text, extra="<ns>0</ns>"):
    return f"<page><title>{title}</title>{extra}<revision><text>{text}</text></revision></page>"


SAVED_AS = {
    "bom.txt": lambda t: t.encode("utf-8-sig"),
    "utf16.txt": lambda t: t.encode("utf-16"),
    "windows.txt": lambda t: t.encode("cp1252"),
    "crlf.txt": lambda t: t.replace("\n", "\r\n"),
    "stray-nul.txt": lambda t: t.replace("rain", "rain\0", 1),
    "cr.txt": lambda t: t.replace("\n", "\r"),
    "decomposed.txt": lambda t: unicodedata.normalize("NFD", t),
    "straight.txt": lambda t: t.translate(str.maketrans("“”’", '""\'')),
    "paragraph-a-line.txt": lambda t: t.replace("\n\n", "\n"),
    "padded.txt": lambda t: "\n\n" + t.replace("\n\n", "  \n \n\n\t").replace(". ", ".  ") + "\n\n",
    "wrapped-40.txt": lambda t: wrapped(t, 40),
    "wrapped-72.txt": lambda t: wrapped(t, 72),
    "wrapped-120.txt": lambda t: wrapped(t, 120),
    "indented.txt": lambda t: wrapped(t, 72, "\n", initial_indent="    "),
    "gutenberg.txt": gutenberg,
    "old-gutenberg.txt": lambda t: gutenberg(t + "\n\nEnd of Project Gutenberg's Tales, by Nobody"),
    "a.txt.gz": lambda t: gzip.compress(t.encode()),
    "a.txt.bz2": lambda t: bz2.compress(t.encode("utf-16")),
    "a.xz": lambda t: lzma.compress(t.encode()),
    "a.zip": lambda t: zipped({"a.txt": t}),
    "a.jsonl": lambda t: json.dumps({"text": t}),
    "a.xml": lambda t: dump(page("A", t)),
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_the_same_text_gives_the_same_sentences_however_it_was_saved(name, paragraphs, write):
    text = "\n\n".join(paragraphs)
    (clean,) = parse_text(text, Tokenizer())
    (read,) = read_text(write(name, SAVED_AS[name](text)), Tokenizer())
    assert sum(sentence.ends_paragraph for sentence in clean.sentences) == len(paragraphs)
    assert read.sentences == clean.sentences


def test_one_enormous_line_is_read_in_pieces_that_end_with_sentences(
    paragraphs, write, monkeypatch
):
    path = write("line.txt", " ".join(paragraphs))
    whole = read_text(path, Tokenizer())
    monkeypatch.setattr(reading, "PIECE_CHARACTERS", 2000)
    monkeypatch.setattr(records, "_LINE_PART", 301)
    assert read_text(path, Tokenizer()) == whole


def test_short_lines_without_punctuation_are_not_taken_for_wrapping():
    lines = ["the cat sat on a mat all day " * (1 + i % 5) for i in range(50)]
    assert Tokenizer().tokenize("\n".join(lines)).count("<eos>") == 50


def test_a_title_above_a_long_paragraph_stays_a_paragraph_of_its_own(paragraphs):
    text = "The Long Walk to the Harbour at Night\n" + " ".join(paragraphs[:5])
    assert Tokenizer().tokenize(text).count("<eos>") == 2


def test_settings_overrule_what_is_detected(read, write):
    path = write("a.txt", "Don't stop. Go\non, now.\n")
    assert read(path, lines="wrapped") == [["Do n't stop .", "Go on , now ."]]
    assert read(path, lines="sentences", tokenized=True) == [["Don't stop. Go", "on, now."]]


@pytest.mark.parametrize("separator", ["<|endoftext|>", ""])
def test_a_separator_line_divides_documents(separator, read, write):
    path = write("a.txt", f"One.\nTwo.\n{separator} \nThree.\n{separator}\n")
    assert read(path, document_separator=separator) == [["One .", "Two ."], ["Three ."]]


def test_a_separator_that_never_occurs_is_reported(read, write):
    with collected_warnings() as messages:
        read(write("a.txt", "One.\n"), document_separator="---")
    assert "data.document_separator" in messages[0]


def test_a_wikitext_heading_counts_only_between_blank_lines(write):
    text = " \n = A = \n \n x . \n = y = \n z . \n \n = = Part = = \n \n = A = \n \n w . \n"
    documents = read_text(write("a.txt", text), Tokenizer())
    assert [d.name for d in documents] == ["text #1 A", "text #2 A"]


def test_stray_files_in_a_folder_are_skipped_with_a_note(read, write, tmp_path):
    write("b/two.txt", "Two.")
    write("one.txt", "One.")
    strays = {".DS_Store": b"\0\0\0\1Bud1", "a.png": PNG, "blob": PNG, "meta.json": '{"n": 2}'}
    for name, content in strays.items():
        write(name, content)
    with collected_warnings() as messages:
        assert read(tmp_path) == [["One ."], ["Two ."]]
    assert all(name in " ".join(messages) for name in strays)


def test_json_lines_carry_topics(write):
    lines = [{"text": "One.", "topic": "a"}, {"text": None}, {"text": "Two \ud83d.", "topic": 0}]
    documents = read_text(write("a.jsonl", "\n\n".join(map(json.dumps, lines))), Tokenizer())
    assert [(d.topic, d.sentences[0].words) for d in documents] == [
        ("a", ("One", ".")),
        ("0", ("Two", ".")),
    ]


def test_a_dump_gives_articles_but_no_redirects_or_talk_pages(read, write):
    pages = [
        page("A", "One."),
        page("B", "#REDIRECT [[A]]"),
        page("Talk:A", "Chat.", "<ns>1</ns>"),
        page("C", "Two."),
    ]
    assert read(write("dump.bz2", bz2.compress(dump(*pages).encode()))) == [["One ."], ["Two ."]]


def test_prose_has_no_references_tables_captions_or_templates():
    markup = (
        "{{Infobox|a=b}}\n'''Oslo''' ({{IPA|x}}) is a [[city|town]]<ref>Book</ref> in [[Norway]],"
        " {{convert|5|km|mi}} long.<!-- x -->\n[[File:a.jpg|thumb|A [[caption]]]]\n== Past ==\n"
        "{|\n|-\n| cell\n|}\n* Fish &amp; [http://example.org ships]\n[[Category:Towns]]"
    )
    lines = [line.strip() for line in prose(markup).splitlines()]
    assert lines == ["Oslo is a town in Norway, 5 km long.", "Past", "Fish & ships"]


def test_reading_stops_after_the_words_asked_for(write):
    (document,) = read_text(write("a.txt", "Go home now. " * 100), Tokenizer(), max_words=40)
    assert len(document.sentences) == 10


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "", "is empty"),
        ("a.txt", " \n\n", "is empty"),
        ("a.txt", PNG, "binary data"),
        ("a.gz", gzip.compress(b"Some words. " * 99)[:-12], "cut short"),
        ("a.gz", "Not packed.", "damaged"),
        ("a.zip", "Not packed.", "damaged"),
        ("a.tar.gz", "x", "unpacked first"),
        ("a.jsonl", '{"text": "a"}\n{"text": ', "Line 2 of"),
        ("a.jsonl", '{"body": "a"}', "data.text_field"),
        ("a.jsonl", '{"text": 3}', "must be a string"),
        ("a.json", '[\n{"text": "a"}\n]', "not JSON Lines"),
        ("a.xml", "<html></html>", "not a MediaWiki dump"),
        ("a.xml", dump(page("A", "One."))[:-9], "not well-formed"),
        ("a.xml", '<!DOCTYPE mediawiki [<!ENTITY a "b">]>' + dump(page("A", "&a;")), "entities"),
        ("a.txt", "a" * (sentences.WORD_CHARACTERS + 1), "a word of over"),
        ("a.txt", "a" * 2_000_000, "a word of over"),
    ],
    ids=lambda value: repr(value)[:24] if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_is_refused_with_its_cause(name, content, message, read, write):
    with pytest.raises(DataError, match=re.escape(message)):
        read(write(name, content))


def test_a_missing_file_and_an_empty_folder_are_refused(read, tmp_path):
    with pytest.raises(DataError, match="does not exist"):
        read(tmp_path / "absent.txt")
    with pytest.raises(DataError, match="no text files"):
        read(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "no-such-encoding"])
def test_a_decoding_error_names_the_setting(encoding, read, write):
    path = write("a.txt", "Un café.".encode("cp1252"))
    assert read(path, encoding="cp1252") == [["Un café ."]]
    with pytest.raises(DataError, match=r"data\.encoding"):
        read(path, encoding=encoding)
    with pytest.raises(DataError, match=r"data\.encoding"):
        read_decoded(path, encoding)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", json.dumps({"text": "word " * 9000}), "a record of over"),
        ("a.xml", dump(page("A", "word " * 9000)), "a page of over"),
        ("a.bz2", bz2.compress(b"word " * 90_000), "times its size"),
    ],
    ids=["record", "page", "expansion"],
)
def test_a_file_past_a_limit_is_refused(name, content, message, read, write, monkeypatch):
    monkeypatch.setattr(records, "RECORD_CHARACTERS", 20_000)
    monkeypatch.setattr(files, "EXPANSION_FREE_BYTES", 20_000)
    with pytest.raises(DataError, match=message):
        read(write(name, content))


def test_the_novel_reads_the_same_unwrapped_and_without_its_licence(shared_data):
    path = shared_data / "anna_karenina.txt"
    body = read_decoded(path).split("ANNA KARENINA ***")[1].split("*** END")[0]
    body = re.sub(r"(?<=\w-)\n(?=.)|(?<=\S—)\n(?=.)", "", body)
    unwrapped = "\n".join(" ".join(block.split()) for block in re.split(r"\n\s*\n", body))
    documents = read_text(path, Tokenizer())
    assert sum(len(s.words) for d in documents for s in d.sentences) >= len(unwrapped.split())
    assert documents == parse_text(unwrapped, Tokenizer())


def test_an_indent_starts_a_paragraph_after_one_that_fills_a_single_line():
    full, long = "The rain had stopped by the morning.", "and the roads were nearly dry " * 4
    text = "\n\n".join([full, f"Then {long}again."] * 5)
    indented = wrapped(text, 40, "\n", initial_indent="    ")
    assert Tokenizer().tokenize(indented) == Tokenizer().tokenize(text)


def test_a_line_broken_after_a_decomposed_accent_and_a_hyphen_is_joined():
    text = unicodedata.normalize("NFD", "Le soir, nous allions tous au café-\nconcert.")
    assert "café-concert" in Tokenizer(style="gulordava").tokenize(text)


def test_an_enormous_line_in_cyrillic_is_divided_between_sentences(read, write, monkeypatch):
    monkeypatch.setattr(reading, "PIECE_CHARACTERS", 100)
    sentence = "Каждая семья живёт иначе"
    assert read(write("a.txt", f"{sentence}. " * 20)) == [[f"{sentence} ."] * 20]


def test_a_linked_folder_is_read_once(read, write, tmp_path):
    write("corpus/a.txt", "Here it is.")
    write("elsewhere/b.txt", "There it is.")
    for name, target in {"linked": "elsewhere", "loop": "corpus", "up": "."}.items():
        (tmp_path / "corpus" / name).symlink_to(tmp_path / target)
    with collected_warnings() as messages:
        assert read(tmp_path / "corpus") == [["Here it is ."], ["There it is ."]]
    assert len(messages) == 2


def test_the_limit_on_a_small_file_holds_once_it_is_unpacked(write, monkeypatch):
    monkeypatch.setattr(files, "SMALL_FILE_BYTES", 100)
    with pytest.raises(DataError, match="over 100 bytes"):
        read_decoded(write("vocab.txt.gz", gzip.compress(b"word\n" * 100)))
