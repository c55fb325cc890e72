import pickle
import shutil
from pathlib import Path

import pandas as pd
import pytest

from lm_dynamics import Column, Results, Table
from lm_dynamics.analyses.timescales.tables import UNITS
from lm_dynamics.api.results import TABLES as ALL
from lm_dynamics.core.errors import DataError
from lm_dynamics.core.outputs import WORDS
from lm_dynamics.core.tables import write_tables

RELEASED = Path(__file__).parents[1] / "release" / "v1" / "analysis"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(RELEASED, tmp_path / "copy")


def test_each_table_is_an_attribute_and_an_item_by_name_file_or_declaration():
    results = pickle.loads(pickle.dumps(Results.read(RELEASED)))
    declared = {table.name: table for table in ALL}
    assert {"curves", "layers", "config", "words"} < set(results) <= set(declared)
    for name, content in results.items():
        assert getattr(results, name) is content
        assert results[declared[name]] is results[declared[name].file] is content


@pytest.mark.parametrize("order", [1, -1])
def test_arrays_do_not_hide_the_table_of_the_same_name(order):
    results = Results(dict([("a.csv", "rows"), ("a.npz", "arrays")][::order]))
    assert dict(results) == {"a": "rows", "a.npz": "arrays"}


def test_no_member_of_results_hides_a_declared_table():
    assert {table.name for table in ALL} & set(dir(Results)) == {"config", "findings"}


def test_control_is_a_name_in_the_metrics_and_a_number_in_the_claims():
    results = Results.read(RELEASED)
    assert {"", "untrained"} < set(results.metrics["control"])
    assert results.claims["control"].dtype == float and results.claims["control"].isna().any()


def test_text_that_looks_like_a_number_or_is_all_empty_stays_text(folder):
    results = Results.read(folder)
    changed = {
        "ablation_draws.csv": results.ablation_draws.assign(units="3"),
        "units.csv": results.units.assign(speed=""),
    }
    write_tables(folder, changed)
    results = Results.read(folder)
    assert set(results.ablation_draws["units"]) == {"3"} and set(results.units["speed"]) == {""}


def test_a_table_without_rows_has_its_declared_types(folder):
    write_tables(folder, {"edges.csv": Results.read(folder).edges.iloc[:0]})
    edges = Results.read(folder).edges
    assert [edges[name].dtype.kind for name in ("source", "weight", "in_core")] == ["i", "f", "b"]


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("units.csv", lambda t: t.drop(columns="area"), "units.csv lacks the column 'area'"),
        ("units.csv", lambda t: t.drop(columns="area")[:0], "units.csv lacks the column 'area'"),
        ("units.csv", lambda t: t.assign(area="wide"), "'area' of .*units.csv must hold numbers"),
        ("probes/words.jsonl", lambda t: t.drop(columns="tag"), "jsonl lacks the column 'tag'"),
    ],
)
def test_a_damaged_table_is_refused_by_file_and_column(folder, file, damage, message):
    write_tables(folder, {file: damage(Results.read(folder)[file])})
    with pytest.raises(DataError, match=message):
        Results.read(folder)


def test_a_missing_column_in_memory_is_an_error_and_a_missing_table_has_no_rows():
    results = Results.read(RELEASED)
    damaged = Results(results.tables | {"layers.csv": results.layers.drop(columns="share_long")})
    with pytest.raises(DataError, match=r"layers\.csv lacks the column 'share_long'"):
        damaged.findings()
    with pytest.raises(DataError, match="lacks the column 'misspelt'"):
        results.rows(UNITS, "misspelt")
    assert Results({}).rows(UNITS, layer=0)["area"].tolist() == []


def test_an_optional_column_that_is_absent_matches_no_row():
    words = Results.read(RELEASED).words.drop(columns="gradient_concentration")
    results = Results({WORDS.file: words})
    assert results.rows(WORDS, "gradient_concentration").empty
    assert len(results.rows(WORDS)) == len(words) > 0


def test_a_users_table_is_read_by_the_declaration_in_the_summary(tmp_path):
    table = Table("probes/codes.csv", "", [Column("code", str, ""), Column("control", float, "")])
    summary = {"custom_tables": [table.describe()]}
    rows = pd.DataFrame({"code": ["007", "1e3"], "control": [1, 2]})
    write_tables(tmp_path, {"summary.json": summary, table.file: rows})
    codes = Results.read(tmp_path).codes
    assert codes["code"].tolist() == ["007", "1e3"] and codes["control"].dtype == float
    write_tables(tmp_path, {"summary.json": {"custom_tables": [{"file": "codes.csv"}]}})
    with pytest.raises(DataError, match="does not declare a table"):
        Results.read(tmp_path)


def test_a_table_that_a_user_put_in_the_folder_is_read_too(folder):
    (folder / "mine.csv").write_text("unit,remark\n3,slow\n4,\n")
    assert Results.read(folder).mine.to_dict("list") == {"unit": [3, 4], "remark": ["slow", ""]}


@pytest.mark.parametrize(
    ("level", "name"), [("word", "words"), ("char", "characters"), ("subword", "tokens")]
)
def test_time_is_counted_in_the_models_own_tokens(level, name):
    tables = Results.read(RELEASED).tables
    tables["summary.json"]["level"] = level
    assert f"a timescale under 3 {name} " in " ".join(Results(tables).findings())
