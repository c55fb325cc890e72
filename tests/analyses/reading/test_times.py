"""Tables of reading times, in the layouts in which corpora publish them."""

import csv

import numpy as np
import pandas as pd
import pytest

from lm_dynamics.analyses.reading.settings import ReadingColumns
from lm_dynamics.analyses.reading.times import read_times
from lm_dynamics.core.errors import DataError, collected_warnings

TEXTS = {"2": ['"Go,', "NA", 'null,"', "he", "said."], "10": ["None", "of", "it", "is", "TRUE."]}
WORDS = pd.DataFrame(
    [(text, n, word) for text in TEXTS for n, word in enumerate(TEXTS[text], 1)],
    columns=["text", "position", "word"],
).assign(time=[100.5 + 10 * n for n in range(10)])
READERS = pd.concat(
    [
        WORDS.assign(participant=name, time=WORDS["time"] + more)
        for name, more in (("a", -7), ("b", 7))
    ],
    ignore_index=True,
)
BARE_TABS = {"sep": "\t", "quoting": csv.QUOTE_NONE}


@pytest.fixture
def read(tmp_path):
    def run(table, layout=None, **columns):
        path = tmp_path / "times.txt"
        if isinstance(table, str):
            path.write_text(table)
        else:
            table.to_csv(path, index=False, **layout or {})
        with collected_warnings() as run.warnings:
            return read_times(str(path), ReadingColumns(**columns))

    return run


def assert_words(times, expected=WORDS):
    assert times.words[list(expected)].to_numpy().tolist() == expected.to_numpy().tolist()


def renamed(*names):
    return READERS.set_axis(names, axis=1).sample(frac=1, random_state=0)


PUBLISHED = {
    "Natural Stories": renamed("item", "zone", "word", "RT", "WorkerId").assign(meanItemRT=1),
    "Provo": renamed(
        "Text_ID", "IA_ID", "IA_LABEL", "IA_FIRST_RUN_DWELL_TIME", "Participant_ID"
    ).assign(Word="NA", Word_Number="NA", IA_DWELL_TIME=0),
    "MECO": renamed("trialid", "ianum", "ia", "firstrun.dur", "subid").assign(dur=1, sentnum=1),
    "Dundee": renamed("TEXT", "WNUM", "WORD", "FDUR", "SUBJ"),
    "UCL": renamed("sent_nr", "word_pos", "word", "RT", "subj_nr"),
}


@pytest.mark.parametrize("corpus", PUBLISHED)
@pytest.mark.parametrize(
    "layout", [BARE_TABS, {"quoting": csv.QUOTE_NONNUMERIC}, {"sep": ";", "decimal": ","}]
)
def test_participants_are_averaged_whatever_the_layout_and_order(read, corpus, layout):
    assert_words(read(PUBLISHED[corpus], layout))
    assert not read.warnings


def test_other_headings_are_named_by_settings(read):
    table = renamed("passage no", "n", "shown", "ms", "who").assign(time=0, word="x", block="a")
    times = read(table, text=["block", "passage no"], position="n", word="shown", time="ms")
    assert_words(times, WORDS.assign(text="a/" + WORDS["text"]))
    assert times.heading == "ms"


@pytest.mark.parametrize("order", ["participant", ["text", "position"]])
def test_without_positions_each_participants_rows_are_in_order(read, order):
    table = READERS.sort_values(order, kind="stable").drop(columns="position")
    assert_words(read(table), WORDS.assign(position=WORDS["position"] - 1))
    with pytest.raises(DataError, match=r"(?s)several times.*participant=NAME"):
        read(table.drop(columns="participant"))


@pytest.mark.parametrize("missing", ["", "NA", ".", "NaN", "#N/A"])
def test_a_missing_time_is_left_out_of_the_mean_and_its_word_is_kept(read, missing):
    table = READERS.astype({"time": object})
    table.loc[[1, 3, 13], "time"] = missing
    times = read(table).words["time"]
    np.testing.assert_array_equal(times[:5], [100.5, 117.5, 120.5, np.nan, 140.5])


def test_a_rare_misprint_is_outvoted_but_conditions_are_not(read):
    table = pd.concat([READERS] * 10, ignore_index=True)
    table.loc[3, ["word", "time"]] = "she", 9999
    assert read(table).words["word"][3] == "he" and "Line 5" in read.warnings[0]
    assert read(table).words["time"].max() < 200
    with pytest.raises(DataError, match=r"(?s)'she'.*text=\[item,condition\]"):
        read(table[:20])


def test_words_that_the_model_will_not_read_are_warned_of(read):
    table = WORDS.astype({"position": object})
    table.loc[2, "position"] = "NA"
    assert_words(read(table), WORDS.drop(index=2))
    assert "Line 4" in read.warnings[0] and "before 4 in text 2" in read.warnings[1]


@pytest.mark.parametrize(
    ("content", "columns", "said"),
    [
        ("text,word,time\n1,a,fast", {}, r"Line 2 .*'fast'.*reading_columns.time=NAME"),
        ("text,word,time\n1,a,3\n1,b,inf", {}, r"Line 3 .*'inf'"),
        ("text;word;time\n1;a;300\n1;b;1,234", {}, r"Line 3 .*'1,234'.*1234\.5"),
        ("text;word;time\n1;a;980\n1;b;1.450", {}, r"Line 3 .*'1\.450'"),
        ("text,word,time,position\n1,a,3,1.5", {}, r"'1\.5'.*position=NAME"),
        ("text,word,time\n1,a,3\n1,,3", {}, "Line 3 .* no word"),
        ("text,word,time\n1,a,3\n,b,3", {}, "Line 3 .* no text under 'text'"),
        ("text,word,ms\n1,a,3", {}, "text, word, ms.*time=NAME"),
        ("text,word,time\n1,a,3", {"frequency": "zipf"}, "'zipf'.*frequency=NAME"),
        ("text,word,time,time\n1,a,3,4", {}, "2 columns named 'time'"),
        ("text,shown,time\n1,a,3", {}, "word=NAME"),
        ("text,word,time\n", {}, "no rows"),
        ("", {}, "word=NAME"),
    ],
)
def test_a_faulty_table_is_refused_with_its_place_and_cure(read, content, columns, said):
    with pytest.raises(DataError, match=f"(?s){said}"):
        read(content, **columns)
