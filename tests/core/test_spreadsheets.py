"""Text stays text in a spreadsheet, and comes back from our readers as it was."""

import csv
import itertools
import json

import pandas as pd
import pytest

from lm_dynamics.api.results import Results
from lm_dynamics.core import tables
from lm_dynamics.core.metrics import History, Row, rows_table
from lm_dynamics.core.schema import Column, Table
from lm_dynamics.core.summary import provenance

FORMULAS = ["=1+1", "@SUM(1)", "+A1", "-2+3", "-ing", '=""', "\t=1+1", " =A1", "-1e3+cmd|'x'!A1"]
ORDINARY = ["'s", "'", "''", "-", "--", "+", "=", "@", "@-@", "@.@", "-1", "-0.5", "+1e-3", "a=b"]


def cells(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


def store(folder, words, heading="word"):
    table = Table("mine.csv", "", [Column(heading, str, ""), Column("value", float, "")])
    summary = provenance("analysis", None).entries() | {"custom_tables": [table.describe()]}
    rows = pd.DataFrame({heading: words, "value": -1.5})
    tables.write_tables(folder, {"summary.json": summary, table.file: rows})
    return rows


def test_formulas_are_marked_and_ordinary_words_and_numbers_are_not(tmp_path):
    store(tmp_path, FORMULAS + ORDINARY, "=B2")
    words = [f"'{formula}" for formula in FORMULAS] + ORDINARY
    assert cells(tmp_path / "mine.csv") == [["'=B2", "value"], *([w, "-1.5"] for w in words)]


@pytest.mark.parametrize("heading", ["word", "=B2", "'=B2"])
def test_every_short_string_comes_back_unchanged(tmp_path, heading):
    words = ["".join(w) for n in range(5) for w in itertools.product("'=-@ 1a\",\n\r", repeat=n)]
    rows = store(tmp_path, words, heading)
    pd.testing.assert_frame_equal(Results.read(tmp_path).mine, rows)


def test_the_metrics_of_a_run_are_marked_and_survive_a_roll_back(tmp_path):
    tables.write_table(tmp_path / "summary.json", provenance("training", None).entries())
    history, groups = History(tmp_path), ["=1+1", "'=1+1", 'two\n"lines"', "-"]
    for step in (1, 2):
        history.add_metrics(rows_table([Row("@m", -1.0, -1, g) for g in groups], step, None))
        history.flush()
    assert cells(tmp_path / "metrics.csv")[1] == ["1", "", "'@m", "-1", "'=1+1", "", "-1.0"]
    history.roll_back(1)
    assert Results.read(tmp_path).metrics["group"].tolist() == groups


def test_a_folder_in_format_1_reads_as_it_was_written_and_can_be_added_to(tmp_path):
    (tmp_path / "summary.json").write_text(json.dumps({"format_version": 1, "kind": "training"}))
    lines = "step,tokens,metric,layer,group,control,value\n1,,m,0,=1+1,,0.1\n1,8,m,,'=1+1,,2.0\n"
    (tmp_path / "metrics.csv").write_text(lines)
    before = Results.read(tmp_path).metrics
    assert before["group"].tolist() == ["=1+1", "'=1+1"]
    for _ in range(2):
        tables.upgrade_folder(tmp_path)
        assert (tmp_path / "metrics.csv").read_text() == lines.replace("=1+1", "'=1+1")
        pd.testing.assert_frame_equal(Results.read(tmp_path).metrics, before)
