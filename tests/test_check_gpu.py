"""`make check-gpu` fails where it should. CI runs the check itself, on a simulated GPU."""

import copy
from contextlib import closing

import numpy as np
import pandas as pd
import pytest
import torch

from benchmarks.gpu.check import TINY, Check, Failure
from benchmarks.gpu.numbers import COMPARED, Rows, largest_error
from benchmarks.gpu.simulated import simulated_cuda
from lm_dynamics import Results
from lm_dynamics.analyses import ANALYSES
from lm_dynamics.api.results import TABLES


@pytest.fixture
def check(tmp_path):
    with closing(Check(tmp_path, TINY, is_simulated=True)) as check:
        yield check


@pytest.fixture
def tables(trained_run):
    curves = {"difference_0": np.random.default_rng(0).random((8, 35), np.float32)}
    return Results.read(trained_run).tables | {"curves.npz": curves}


def test_every_analysis_has_numbers_to_compare_in_declared_columns():
    declared = {table.file: {column.name for column in table.columns} for table in TABLES}
    for analysis in ANALYSES:
        for part in COMPARED[analysis.name]:
            named = f"{part.keys} {part.columns}".split() if isinstance(part, Rows) else []
            assert set(named) <= declared[part.file]
    with pytest.raises(AssertionError, match=r"numbers\.py"):
        largest_error("a new one", {}, {})


def test_one_wrong_number_fails_its_own_row_and_no_other(check, tables):
    found = copy.deepcopy(tables)
    found["curves.npz"]["difference_0"][3, 20] += 3e-3
    found["probes/words.jsonl"].loc[7, "surprisal"] *= 1.001
    found["metrics.csv"]["value"] *= 1 + 1e-6
    check.compare("mamba", tables, found)
    assert set(check.failures) == {("timescales", "mamba"), ("concentration", "mamba")}
    assert "surprisal" in check.failures["concentration", "mamba"]
    assert check.cells["similarity"]["mamba"].startswith("ok")
    assert check.table().count("FAILED") == 2


@pytest.mark.parametrize("spoil", [lambda rows: rows[1:], lambda rows: rows.assign(surprisal=None)])
def test_a_number_that_one_device_lacks_is_a_failure(tables, spoil):
    found = tables | {"probes/words.jsonl": spoil(tables["probes/words.jsonl"])}
    with pytest.raises(AssertionError, match="one device"):
        largest_error("concentration", tables, found)


def test_a_verdict_that_rounding_tips_raises_no_alarm():
    def ablation(*groups, rank):
        rows = pd.DataFrame({"group": ["named", *groups], "tokens": "all", "rank": rank})
        return {"ablation.csv": rows.assign(delta_p=-0.01, delta_log_p=-0.1)}

    assert largest_error("ablation", ablation(rank=5), ablation("long", rank=6)) == 0


def test_rows_that_a_verdict_chooses_may_differ_but_not_all_be_lacking():
    rows = pd.DataFrame({"layer": 0, "unit": [0, 1], "leader": True, "held_gain": 0.5})
    assert largest_error("context", {"head_gains.csv": rows}, {"head_gains.csv": rows[1:]}) == 0
    with pytest.raises(AssertionError, match="one device"):
        largest_error("context", {"head_gains.csv": rows}, {})


def test_an_analysis_that_crashes_is_left_out_and_the_others_are_run(check, trained_run):
    def call(job, name, overrides, without, reports, **_):
        if "windows" not in without:
            raise Failure("two devices", 'File "/lm_dynamics/analyses/windows/stage.py", line 1')
        check.folder.joinpath(overrides[-1].removeprefix("out=")).symlink_to(trained_run)

    check.call, broken = call, []
    assert len(check.command("analyze", "mamba", [], broken).metrics)
    assert broken == ["windows"] and "two devices" in check.failures["windows", "mamba"]


def test_the_simulation_refuses_what_cuda_refuses_and_nothing_else():
    here, index = torch.ones(3), torch.tensor([0, 2])
    with simulated_cuda():
        there = torch.as_tensor(here, device="cuda")
        for refused in (
            there.numpy,
            lambda: np.asarray(there),
            lambda: here * there.sum(),
            lambda: here[index.cuda()],
            lambda: there.index_select(0, index),
            lambda: there.__setitem__(index, here[:2]),
            lambda: there.multinomial(1, generator=torch.Generator()),
            lambda: there.long() @ there.long(),
        ):
            with pytest.raises(RuntimeError, match=r"^CUDA: "):
                refused()
        there[:2] = here[:2] * 2
        assert (there[index] * here.sum()).double().is_cuda and not here.copy_(there).is_cuda
    assert here.tolist() == [2, 2, 1] and not torch.cuda.is_initialized()


@pytest.mark.slow
def test_every_test_that_needs_a_gpu_passes_on_a_simulated_one(check):
    assert check.call("marked_tests", "gpu") > 15
