import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

import lm_dynamics
from lm_dynamics.analyses.ablation.stage import Ablation, Scorer
from lm_dynamics.analyses.connectivity.stage import Connectivity
from lm_dynamics.analyses.pairs.stage import Pairs
from lm_dynamics.analyses.timescales.stage import Timescales
from lm_dynamics.api import reports
from lm_dynamics.api.results import TABLES
from lm_dynamics.core.errors import DataError, SettingError, StorageError
from lm_dynamics.core.tables import write_table, write_tables
from lm_dynamics.pipeline.journal import Journal
from tests.conftest import LITTLE_FUNCTION, ROOT

SMALL = {"trials": 10, "random_contexts": 2, "normalisation_tokens": 200, "resamples": 3}
SMALL |= {"passages": 2, "passage_tokens": 30, "matched_groups": 2, "random_groups": 2}
SMALL |= LITTLE_FUNCTION


@pytest.fixture
def mapped_steps(monkeypatch):
    """The steps that were mapped. A step in `mapped_steps.stop` is interrupted instead, once."""

    class Steps(list):
        stop = None

    steps, run = Steps(), Timescales.run

    def watched(stage, job):
        if job.step == steps.stop:
            steps.stop = None
            raise KeyboardInterrupt
        steps.append(job.step)
        return run(stage, job)

    monkeypatch.setattr(Timescales, "run", watched)
    return steps


def interrupt(*_):
    raise KeyboardInterrupt


def test_a_series_interrupted_twice_ends_with_the_same_files(
    trained_run, tmp_path, mapped_steps, monkeypatch, no_report
):
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    lm_dynamics.analyze(trained_run, out=whole, **SMALL)
    mapped_steps.clear()
    mapped_steps.stop = 5
    with pytest.raises(KeyboardInterrupt, match="resume=true"):
        lm_dynamics.analyze(trained_run, out=parts, **SMALL)
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(Scorer, "read", interrupt)
        lm_dynamics.analyze(trained_run, out=parts, resume=True)
    # Stopped before it is as far as the last attempt, it leaves that attempt's tables alone.
    written = {path: path.read_bytes() for path in parts.glob("*.*")}
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt, match="resume=true"):
        patched.setattr(Connectivity, "prepare", interrupt)
        lm_dynamics.analyze(trained_run, out=parts, resume=True)
    assert written == {path: path.read_bytes() for path in parts.glob("*.*")}
    assert {"units", "edges"} <= set(kept := lm_dynamics.Results.read(parts)) - {"ablation"}
    assert kept.summary["status"] == "interrupted"
    assert "ablation" not in kept.summary and "curves_over_training" not in kept
    resumed = lm_dynamics.analyze(trained_run, out=parts, resume=True, **SMALL)
    assert mapped_steps == [0, 5, 30]

    assert_same_tables(whole, parts)
    expected = lm_dynamics.Results.read(whole)
    np.testing.assert_equal(resumed.curves, expected.curves)
    users = {"run_id": None, "seconds": None}
    assert lm_dynamics.Results.read(parts).summary | users == expected.summary | users


@pytest.mark.usefixtures("no_pictures")
def test_the_command_reports_what_had_finished_and_says_how_to_go_on(
    command, trained_run, tmp_path, monkeypatch
):
    checkpoint = shutil.copytree(trained_run, tmp_path / "run") / "checkpoints" / "best.ckpt"
    settings, out = [f"analysis.{k}={v}" for k, v in SMALL.items()], tmp_path / "out"
    with monkeypatch.context() as patched:
        patched.setattr(Ablation, "run", interrupt)
        status, _, said = command("analyze", f"checkpoint={checkpoint}", *settings, f"out={out}")
    assert status == 130 and f"out={out} resume=true" in said
    assert "This analysis was interrupted" in (out / "report.html").read_text()
    monkeypatch.setattr(reports, "draw_report", lambda *_: None)

    with pytest.raises(StorageError, match="finish that analysis with resume=true"):
        lm_dynamics.analyze(checkpoint, out=out)
    with pytest.raises(SettingError, match=r"began with analysis\.trials=10, not 11"):
        lm_dynamics.analyze(checkpoint, out=out, resume=True, trials=11)
    weights = checkpoint.read_bytes()
    shutil.copyfile(min(checkpoint.parent.glob("step*")), checkpoint)
    with pytest.raises(SettingError, match="the model is not the one"):
        lm_dynamics.analyze(checkpoint, out=out, resume=True)
    checkpoint.write_bytes(weights)

    assert command("analyze", f"out={out}", "resume=true")[0] == 0
    finished = lm_dynamics.Results.read(out)
    assert "ablation" in finished and "status" not in finished.summary

    written = {path: path.stat().st_mtime_ns for path in out.rglob("*")}
    for again in ([], [f"checkpoint={checkpoint}", *settings]):
        status, printed, _ = command("analyze", *again, f"out={out}", "resume=true")
        assert status == 0 and "report.html" in printed
        said = command("analyze", *again[:1], "analysis.trials=11", f"out={out}", "resume=true")[2]
        assert "began with analysis.trials=10, not 11" in said
    shutil.copyfile(min(checkpoint.parent.glob("step*")), checkpoint)
    with pytest.raises(SettingError, match="the model is not the one"):
        lm_dynamics.analyze(checkpoint, out=out, resume=True)
    assert written == {path: path.stat().st_mtime_ns for path in out.rglob("*")}
    with pytest.raises(StorageError, match="holds no interrupted analysis"):
        lm_dynamics.analyze(checkpoint, out=tmp_path / "run", resume=True)


def assert_same_tables(first, second):
    files = [sorted(p.relative_to(each) for p in each.rglob("*")) for each in (first, second)]
    assert files[0] == files[1]
    for name in (name for name in files[0] if name.suffix in (".csv", ".jsonl")):
        assert (first / name).read_text() == (second / name).read_text(), name


@pytest.mark.usefixtures("no_report")
def test_a_killed_series_keeps_each_snapshot_and_writes_it_once(
    trained_run, tmp_path, mapped_steps, monkeypatch
):
    whole, killed, run, kept = tmp_path / "whole", tmp_path / "killed", Timescales.run, []

    def copying(stage, job):
        kept.append({p: p.stat().st_ino for p in whole.rglob("*") if p.is_file()})
        if job.is_last:  # what a kill at this moment would leave
            shutil.copytree(whole, killed)
        return run(stage, job)

    with monkeypatch.context() as patched:
        patched.setattr(Timescales, "run", copying)
        lm_dynamics.analyze(trained_run, out=whole, preset="timescales", **SMALL)
    mapped_steps.clear()
    lm_dynamics.analyze(trained_run, out=killed, preset="timescales", resume=True, **SMALL)
    assert mapped_steps == [30]
    assert kept[1].items() < kept[2].items()
    assert_same_tables(whole, killed)


@pytest.mark.slow
def test_the_command_resumes_after_sigkill(command, trained_run, tmp_path):
    (tmp_path / "kill.py").write_text(KILL)
    asked = [f"checkpoint={trained_run}", f"analysis.stages={tmp_path / 'kill.py'}:Kill"]
    asked += [f"analysis.{name}={value}" for name, value in SMALL.items()]
    call = [sys.executable, ROOT / "analyze.py", *asked, f"out={tmp_path / 'parts'}"]
    assert subprocess.run(call, env=os.environ | {"KILL": "1"}).returncode == -signal.SIGKILL
    assert command("analyze", *asked, f"out={tmp_path / 'parts'}", "resume=true")[0] == 0
    assert command("analyze", *asked, f"out={tmp_path / 'whole'}")[0] == 0
    assert_same_tables(tmp_path / "whole", tmp_path / "parts")


KILL = """import os, lm_dynamics
class Kill(lm_dynamics.Stage):
    every_snapshot = True
    def run(self, job):
        if job.step == 5 and "KILL" in os.environ:
            os.kill(os.getpid(), 9)
        return {}
"""


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize("error", [DataError, MemoryError])
def test_bad_input_leaves_nothing_and_any_other_failure_keeps_the_work(
    trained_run, tmp_path, monkeypatch, error
):
    out, run = tmp_path / "new" / "out", Timescales.run
    asked = {"out": out, "preset": "timescales", "probes": {"enabled": False}, **SMALL}

    def failing(stage, job):
        if job.is_last:
            raise error
        return run(stage, job)

    with monkeypatch.context() as patched, pytest.raises(error):
        patched.setattr(Timescales, "run", failing)
        lm_dynamics.analyze(trained_run, **asked)
    if error is DataError:
        assert not out.parent.exists()
    else:
        assert len(list(out.glob("unfinished/*/layers.csv"))) == 2


@pytest.mark.usefixtures("no_report")
def test_an_analysis_interrupted_in_format_1_is_finished_with_its_settings(trained_run, tmp_path):
    settings = {"checkpoint": str(trained_run), "probes": {"enabled": False}}
    settings["analysis"] = {"enabled": False}
    about = {"settings": settings, "command": "first", "inputs": {"version of lm-dynamics": "0"}}
    write_table(tmp_path / "unfinished" / "journal.json", {"about": about, "entries": {}})
    results = lm_dynamics.analyze(trained_run, out=tmp_path, resume=True)
    assert results.summary["command"] == "first" and "units" not in results
    assert results.self_similarity["step"].unique().tolist() == [0, 5, 30]


PAIRS = "good\tbad\nThe farmer saw the {} .\tThe farmer the saw house .\n"
STAGE = """import lm_dynamics
class Stop(lm_dynamics.Stage):
    def run(self, job):
        raise KeyboardInterrupt
"""


@pytest.mark.usefixtures("no_report")
def test_a_resumed_analysis_refuses_any_input_that_has_changed(trained_run, tmp_path, monkeypatch):
    run, out = shutil.copytree(trained_run, tmp_path / "run"), tmp_path / "out"
    first, second, *_ = sorted((run / "checkpoints").glob("step*"))
    other = shutil.copyfile(first, tmp_path / "other.ckpt")
    (pairs := tmp_path / "pairs.tsv").write_text(PAIRS.format("house"))
    (text := tmp_path / "text.txt").write_text("The farmer saw the river.\n" * 20)
    asked = {"compare": other, "pairs": pairs, "ablate": [1], "ablation_text": text}
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(Pairs, "run", interrupt)
        lm_dynamics.analyze(run, out=out, preset="none", probes={"enabled": False}, **asked)
    for name, path, changed in (
        ("second model", other, second.read_bytes()),
        ("snapshot of step 0", first, second.read_bytes()),
        ("set of minimal pairs", pairs, PAIRS.format("river").encode()),
        ("text.txt", text, b"The doctor saw the river.\n" * 20),
    ):
        original = path.read_bytes()
        path.write_bytes(changed)
        with pytest.raises(SettingError, match=f"{name} is not the one"):
            lm_dynamics.analyze(run, out=out, resume=True)
        path.write_bytes(original)
    with pytest.raises(SettingError, match="list of stages and probes is not the one"):
        lm_dynamics.analyze(run, out=out, resume=True, custom_stages=[lm_dynamics.Stage()])


@pytest.mark.usefixtures("no_report")
def test_a_second_signal_loses_nothing_and_the_folder_does_not_choose_code_to_run(
    make_model, toy_text, tmp_path, monkeypatch
):
    (tmp_path / "own.py").write_text(STAGE)
    typed = {"model": make_model(), "text": toy_text / "story-00.txt", "out": tmp_path / "out"}
    users = {"preset": "none", "stages": f"{tmp_path / 'own.py'}:Stop", "function": "pairs"}

    def signalled(folder, tables):
        signal.raise_signal(signal.SIGINT)
        write_tables(folder, tables)

    monkeypatch.setattr("lm_dynamics.api.analysis_folder.write_tables", signalled)
    with pytest.raises(KeyboardInterrupt, match="resume=true"):
        lm_dynamics.analyze(**typed, **users, accelerator="cpu")
    journal = Journal.read(typed["out"] / "unfinished", TABLES)
    assert journal.asked["settings"]["accelerator"] == "cpu"
    assert lm_dynamics.Results.read(typed["out"]).summary["status"] == "interrupted"
    with pytest.raises(SettingError, match=r"If you trust them, add .*analysis\.stages="):
        lm_dynamics.analyze(**typed, resume=True)
    with pytest.raises(KeyboardInterrupt, match="resume=true"):
        lm_dynamics.analyze(**typed, **users, resume=True)


@pytest.mark.usefixtures("no_report")
def test_a_late_fault_in_a_users_stage_keeps_the_rest_and_its_mended_form_runs_anew(
    trained_run, tmp_path, mapped_steps
):
    columns = [lm_dynamics.Column(name, int, "") for name in ("step", "version")]

    class Mine(lm_dynamics.Stage):
        gives = (lm_dynamics.Table("mine.csv", "", columns),)
        every_snapshot, remembers, version = True, False, 1

        def run(self, job):
            if job.is_last and self.version == 1:
                raise ZeroDivisionError
            return {self.gives[0]: [{"version": self.version}]}

    asked = {"out": tmp_path / "out", "preset": "timescales", "probes": {"enabled": False}, **SMALL}
    with pytest.raises(SettingError, match="ZeroDivisionError"):
        lm_dynamics.analyze(trained_run, custom_stages=[Mine()], **asked)
    Mine.version = 2
    results = lm_dynamics.analyze(trained_run, custom_stages=[Mine()], resume=True, **asked)
    assert mapped_steps == [0, 5, 30]
    assert results.mine.values.tolist() == [[0, 2], [5, 2], [30, 2]]
