import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

from lm_dynamics.core.cache import cached_folder
from lm_dynamics.core.errors import DataError, StorageError
from lm_dynamics.core.folders import FolderLock, new_folder
from lm_dynamics.core.schema import Column, Table
from lm_dynamics.core.tables import read_table, read_tables, write_table, write_tables


def declared(**types):
    return [Table("t.csv", "", [Column(name, kind, "") for name, kind in types.items()])]


def test_tokens_that_look_like_values_stay_text(tmp_path):
    table = pd.DataFrame({"word": ["null", "NaN", "1e3", "007", "<unk>", "\u2028", '"', ""]})
    write_table(tmp_path / "words.jsonl", table)
    assert read_table(tmp_path / "words.jsonl")["word"].tolist() == table["word"].tolist()


def test_numbers_come_back_from_csv_to_the_last_bit(tmp_path):
    values = [*np.random.default_rng(0).random(200), np.nan]
    write_table(tmp_path / "t.csv", pd.DataFrame({"value": values, "role": ""}))
    table = read_table(tmp_path / "t.csv", declared(value=float, role=str))
    assert np.array_equal(table["value"], values, equal_nan=True) and set(table["role"]) == {""}


@pytest.mark.filterwarnings("ignore:The .future.infer_string. option is deprecated")
@pytest.mark.parametrize("string_dtype", [False, True], ids=["as in pandas 2", "as in pandas 3"])
def test_empty_cells_of_text_stay_text_and_other_gaps_stay_missing(tmp_path, string_dtype):
    (tmp_path / "t.csv").write_text("control,note,flag,value,gap\n,,,1,\n,b,True,,\n")
    if string_dtype and pd.__version__ < "3":
        pytest.skip("pandas 2 has no string dtype by default")
    with pd.option_context("future.infer_string", string_dtype):
        table = read_table(tmp_path / "t.csv", declared(control=str))
    assert table.groupby(["control", "note"]).size().to_dict() == {("", ""): 1, ("", "b"): 1}
    assert table[["flag", "value", "gap"]].isna().sum().tolist() == [1, 1, 2]


def test_a_folder_from_a_newer_release_asks_for_an_upgrade(tmp_path):
    write_tables(tmp_path, {"summary.json": {"format_version": 99}})
    with pytest.raises(DataError, match="Upgrade"):
        read_tables(tmp_path)


def test_runs_that_share_the_cache_build_an_entry_once_and_see_it_whole():
    builds = []

    def build(folder):
        builds.append(folder)
        time.sleep(0.2)
        (folder / "done").touch()

    def fetch(_):
        return (cached_folder("test", {"shared": 1}, build) / "done").exists()

    assert all(ThreadPoolExecutor(4).map(fetch, range(4))) and len(builds) == 1


def test_a_build_that_fails_is_not_cached():
    with pytest.raises(ZeroDivisionError):
        cached_folder("test", {"fails": 1}, lambda folder: (folder / "half").touch() or 1 / 0)
    assert not list(cached_folder("test", {"fails": 1}, lambda _: None).iterdir())


def test_a_folder_has_one_writer_and_is_never_overwritten(tmp_path):
    (tmp_path / "slurm-1.out").touch()
    first = FolderLock(tmp_path)
    with pytest.raises(StorageError, match="another process"):
        FolderLock(tmp_path, reuse=True)
    (tmp_path / "metrics.csv").touch()
    first.close()
    with pytest.raises(StorageError, match="not empty"):
        FolderLock(tmp_path)


def test_runs_begun_in_the_same_second_get_different_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert len({new_folder("x") for _ in range(3)}) == 3
