import csv
import io
import json

import pytest

from lm_dynamics.core.errors import DataError
from lm_dynamics.text.stimuli import Stimulus, read_stimuli

PAIRS = [
    ['"Go; now," she said', ", and he left the café."],
    ["The dog that we saw", "was very old."],
]
EXPECTED = [Stimulus(*PAIRS[0]), Stimulus("The dog that we saw ", "was very old.")]
HEADED = [["context", "shared"], *PAIRS]


def sheet(rows, **options):
    saved = io.StringIO()
    csv.writer(saved, **options).writerows(rows)
    return saved.getvalue()


SAVED = {
    "typed": "\n".join(map("\t".join, HEADED)),
    "without headings": "\n".join(map("\t".join, PAIRS)),
    "tabs": sheet(HEADED, delimiter="\t").encode("utf-16"),
    "commas": sheet(HEADED).encode("utf-8-sig"),
    "all quoted": sheet(HEADED, quoting=csv.QUOTE_ALL),
    "semicolons, title and empty rows": sheet(
        [["My stimuli", ""], ["", ""], [" Context", "SHARED "], PAIRS[0], ["", ""], PAIRS[1], []],
        delimiter=";",
    ).encode("cp1252"),
    "other columns": sheet([["id", "shared", "context"], *([7, b, f"{a} "] for a, b in PAIRS)]),
    "json": json.dumps([{"context": a, "shared": b} for a, b in PAIRS], indent=2),
    "json lines": "\n\n".join(json.dumps({"context": a, "shared": b}) for a, b in PAIRS),
}


@pytest.mark.parametrize("how", SAVED)
def test_the_same_pairs_are_read_however_they_were_saved(how, write):
    assert read_stimuli(write("stimuli.txt", SAVED[how])) == EXPECTED


def test_random_contexts_are_read_from_a_list_or_from_columns(write):
    record = {"context": "a", "shared": "b", "random_contexts": ["c", "d "]}
    columns = "context,shared,random 1,random 2\na,b,c,d"
    for saved in (json.dumps(record), columns):
        assert read_stimuli(write("a", saved)) == [Stimulus("a ", "b", ("c ", "d "))]


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ("", "no stimuli"),
        ("context\tshared\n", "no stimuli"),
        ("before\tafter\na\tb\n", "no columns named"),
        ("context\tshared\na\tb\n\nc\n", "Line 4 of"),
        ("context,shared\nHe came,, and left\n", "more cells"),
        ('{"context": "a", "shared": ["b"]}', "Line 1 of"),
    ],
)
def test_a_faulty_stimuli_file_is_refused_with_its_cause(saved, message, write):
    with pytest.raises(DataError, match=message):
        read_stimuli(write("a.tsv", saved))


def test_a_faulty_json_lines_file_is_told_what_is_wrong_with_its_json(write):
    with pytest.raises(DataError, match=r"Line 1 of .* not JSON"):
        read_stimuli(write("a.jsonl", f"// my pairs\n{SAVED['json lines']}"))


def test_the_published_stimuli_are_77_pairs_joined_by_and(shared_data):
    stimuli = read_stimuli(shared_data / "published" / "anna_karenina_stimuli.tsv")
    assert len(stimuli) == 77
    assert all(stimulus.shared.startswith(", and") for stimulus in stimuli)
