from collections import Counter
from pathlib import Path

import pandas as pd
import pytest

import lm_dynamics
from lm_dynamics import Column, Stage, Table
from lm_dynamics.api import analysis
from lm_dynamics.pipeline.suite import ProbeSuite
from tests.conftest import LITTLE_FUNCTION, LITTLE_MAP, typed

EXAMPLE = Path(__file__).parents[2] / "examples" / "custom_stage.py"
COUNTS = Table("counts.csv", "A count.", [Column("count", int, "of documents")])


class Counts(Stage):
    gives = (COUNTS,)

    def __init__(self, rows=({"count": 1},), needs=()):
        self.rows, self.needs = list(rows), needs

    def run(self, job):
        job.model.network.decoder.weight.data.zero_()
        return {COUNTS: self.rows}


@pytest.mark.usefixtures("no_pictures")
def test_a_stage_named_by_target_reaches_the_folder_the_results_and_the_report(
    command, trained_run, tmp_path
):
    stage = f"analysis.stages=[{{_target_:'{EXAMPLE}:SlowCost',count:2}}]"
    quick = typed(LITTLE_MAP)
    arguments = [f"checkpoint={trained_run}", "analysis=timescales", "probes=none", stage, *quick]
    status, _, error = command("analyze", *arguments, f"out={tmp_path / 'out'}")
    assert status == 0, error
    results = lm_dynamics.Results.read(tmp_path / "out")
    costs = results.slow_costs
    assert costs.step.tolist() == [0, 0, 5, 5, 30, 30]
    assert costs.area.iloc[-2:].tolist() == pytest.approx(results.units.area.nlargest(2).tolist())
    page = (tmp_path / "out" / "report.html").read_text()
    assert "What silencing each of the slowest units costs." in page


def test_each_snapshot_is_loaded_once(trained_run, monkeypatch):
    loaded, load = Counter(), analysis.load
    monkeypatch.setattr(
        analysis, "load", lambda source, *a, **k: loaded.update([source]) or load(source, *a, **k)
    )
    small = LITTLE_MAP | LITTLE_FUNCTION
    lm_dynamics.analyze(trained_run, passages=1, passage_tokens=20, matched_groups=1, **small)
    assert list(loaded.values()) == [1, 1, 1]


def test_what_the_run_recorded_is_not_measured_again(trained_run, monkeypatch):
    def probe(model, probe_set):
        return [lm_dynamics.Row("answer", 42.0)]

    again = lm_dynamics.analyze(trained_run, preset="none", probes={"rank": 4})
    assert again.summary["probes"]["recorded_steps"] == []
    given, measure = [], ProbeSuite.measure
    monkeypatch.setattr(
        ProbeSuite, "measure", lambda *a: given.append(a[-1] is not None) or measure(*a)
    )
    reused = lm_dynamics.analyze(trained_run, preset="none", custom_probes=[probe])
    assert given == [True] * 3
    assert reused.metrics.query("metric == 'answer'").step.tolist() == [0, 5, 30]
    keys = ["step", "metric", "layer", "group", "control"]
    tables = (r.metrics.query("metric != 'answer'") for r in (reused, again))
    first, second = (t.sort_values(keys).reset_index(drop=True) for t in tables)
    pd.testing.assert_frame_equal(first, second, check_dtype=False, rtol=1e-4)


def test_ablation_alone_needs_no_trials(make_model):
    text = "The farmer saw the river. " * 100
    results = lm_dynamics.analyze(make_model(), text, preset="none", ablate=[1], passages=2)
    assert set(results.ablation.group) == {"named"}
    assert "units" not in results


def test_a_stage_cannot_change_the_model_of_the_others(make_model, toy_text):
    class Looks(Stage):
        def run(self, job):
            seen.append(bool(job.model.network.decoder.weight.any()))
            return {}

    seen = []
    lm_dynamics.analyze(make_model(), toy_text, preset="none", custom_stages=[Counts(), Looks()])
    assert seen == [True]


def test_a_stage_whose_table_nobody_gives_is_left_out_with_a_sentence(make_model, toy_text):
    stages = [Counts(needs=["units.csv"])]
    results = lm_dynamics.analyze(make_model(), toy_text, preset="none", custom_stages=stages)
    assert "counts" not in results
    assert "counts stage was left out: it needs units.csv" in " ".join(results.summary["notes"])


@pytest.mark.parametrize(
    ("row", "cause"),
    [({"other": 1}, "lacks the column 'count'"), ({"count": 1, "more": 2}, "does not declare")],
)
def test_a_table_that_differs_from_its_declaration_is_refused(make_model, toy_text, row, cause):
    with pytest.raises(lm_dynamics.LMDynamicsError, match=cause):
        lm_dynamics.analyze(make_model(), toy_text, preset="none", custom_stages=[Counts([row])])
