"""A user's own analysis reaches the folder and the report, and opening that runs no code."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
from matplotlib.figure import Figure

import lm_dynamics
from lm_dynamics import Analysis, Column, Finding, Plot, Results, Section, Stage, Table
from tests.conftest import LITTLE_MAP, typed

EXAMPLE = Path(__file__).parents[2] / "examples" / "custom_stage.py"
COUNTS = Table("counts.csv", "A count.", [Column("count", int, "of documents")])


class Counts(Stage):
    gives = (COUNTS,)

    def __init__(self, needs=()):
        self.needs, self.runs = needs, 0

    def run(self, job):
        self.runs += 1
        return {COUNTS: [{"count": len(job.documents)}]}


def counted(results):
    yield Finding("=1+1 <b>documents</b>", "documents", results.counts["count"][0])


def test_the_example_gives_a_table_a_finding_and_a_figure(command, trained_run, tmp_path):
    script, out = shutil.copy(EXAMPLE, tmp_path / "mine.py"), tmp_path / "out"
    small = ["analysis=timescales", *typed(LITTLE_MAP)]
    best = trained_run / "checkpoints" / "best.ckpt"
    mine = f"analysis.stages={script}:SLOW_COST"
    status, _, errors = command("analyze", f"checkpoint={best}", *small, mine, f"out={out}")
    assert status == 0, errors
    Path(script).unlink()
    assert command("report", out, f"out={tmp_path / 'again'}")[0] == 0

    costs = Results.read(out).slow_costs
    for folder in (out, tmp_path / "again"):
        finding = pd.read_csv(folder / "findings.csv").query("analysis == 'slow_cost'").squeeze()
        plotted = pd.read_csv(folder / "figures" / "slow_costs.csv").squeeze()
        assert [finding["value"], plotted["cost"]] == pytest.approx([costs["cost"].mean()] * 2)
        assert finding["control"] == pytest.approx(costs["control"].mean())
        opening = (folder / "report.html").read_text().partition('id="details"')[0]
        assert finding["sentence"] in opening and 'id="figure-slow_costs"' in opening
        assert (folder / "figures" / "slow_costs.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.usefixtures("no_pictures")
def test_a_section_that_fails_loses_no_stage(make_model, toy_text, tmp_path):
    stage, model = Counts(), make_model()

    def analyze(findings, **more):
        mine = Analysis("mine", [stage], [Section("Mine", findings=findings)])
        settings = {"preset": "none", "custom_stages": [mine], **more}
        return lm_dynamics.analyze(model, toy_text, tmp_path / "out", **settings)

    with pytest.raises(lm_dynamics.LMDynamicsError, match=r"(?s)ZeroDivisionError.*resume=true"):
        analyze(lambda _: 1 / 0)
    assert "=1+1 <b>documents</b>" in analyze(counted, resume=True).findings()
    assert stage.runs == 1
    row = Results.read(tmp_path / "out")["findings"].query("analysis == 'mine'").squeeze()
    assert (row["sentence"], row["value"]) == ("=1+1 <b>documents</b>", 30)
    assert "<b>documents" not in (tmp_path / "out" / "report.html").read_text()


def test_without_a_folder_its_figure_is_in_the_results(make_model, toy_text):
    plot = Plot("mine", "Mine", "", lambda results: results.counts, lambda *_: Figure((2, 1)))
    mine = Analysis("mine", [Counts()], [Section("Mine", [plot])])
    results = lm_dynamics.analyze(make_model(), toy_text, preset="none", custom_stages=[mine])
    assert results.figures()["mine"].get_size_inches().tolist() == [2, 1]


def test_an_analysis_whose_stage_is_left_out_has_no_section(make_model, toy_text):
    mine = Analysis("mine", [Counts(needs=["units.csv"])], [Section("Mine", findings=counted)])
    results = lm_dynamics.analyze(make_model(), toy_text, preset="none", custom_stages=[mine])
    assert "mine" not in set(results["findings"]["analysis"])


def test_a_name_that_is_taken_is_refused(make_model, toy_text):
    plot = Plot("timeline", "Mine", "", lambda results: results.counts, lambda *_: Figure())
    taken = {
        "context": Analysis("context"),
        "timeline": Analysis("mine", [Counts()], [Section("Mine", [plot])]),
    }
    for name, mine in taken.items():
        with pytest.raises(lm_dynamics.LMDynamicsError, match=f"another .* named {name}"):
            lm_dynamics.analyze(make_model(), toy_text, preset="none", custom_stages=[mine])
