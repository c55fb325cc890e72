"""Reading times and test suites through training: live, afterwards, resumed and reported."""

import io
import shutil
from itertools import product

import numpy as np
import pandas as pd
import pytest

import lm_dynamics
from lm_dynamics import Results
from lm_dynamics.analyses import ANALYSES
from lm_dynamics.core.errors import SettingError
from lm_dynamics.core.tables import read_table, write_table
from lm_dynamics.report.dashboard import history_rows
from lm_dynamics.report.look import house_style
from lm_dynamics.study.comparison import read_comparison
from lm_dynamics.study.page import compared_contents, incomparable
from tests.analyses import stimuli
from tests.conftest import contents, findings
from tests.report.conftest import legible  # noqa: F401
from tests.training.test_resume import Crash

TABLES = ("reading", "reading_words", "suites", "suite_items", "suite_regions")
RECIPE = ["optimizer=fast", "optimizer.learning_rate=0.05", "probes.taggers=[]"]
RECIPE += ["trainer.max_steps=60", "probes.steps=[0,15,60]"]
pytestmark = pytest.mark.usefixtures("no_report")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    files = stimuli.saved(tmp_path_factory.mktemp("stimuli"))
    table = pd.read_csv(files["reading"]).drop(columns="frequency").rename(columns={"time": "ms"})
    table.to_csv(files["reading"], index=False)
    return files


def probing(files):
    return [
        *RECIPE,
        "probes.reading_columns.time=ms",
        *(f"probes.{k}={v}" for k, v in files.items()),
    ]


@pytest.fixture(scope="module")
def run(train, files, tmp_path_factory):
    return Results.read(train(tmp_path_factory.mktemp("behaviour") / "run", *probing(files)))


def assert_same(ours, theirs):
    for name in TABLES:
        pd.testing.assert_frame_equal(ours[name], theirs[name], check_dtype=False, atol=1e-5)
    for key in [("reading_gain",), ("suite_accuracy", None, "order")]:
        assert ours.curve(*key).index.tolist() == [0, 15, 60]
        pd.testing.assert_series_equal(ours.curve(*key), theirs.curve(*key), atol=1e-5)


def test_the_preset_gives_afterwards_what_was_measured_live_and_no_map(run, tmp_path):
    lm_dynamics.analyze(run.folder, out=tmp_path / "out", preset="behaviour")
    assert_same(results := Results.read(tmp_path / "out"), run)
    assert not {"units", "windows", "trials"} & set(results)
    assert not results.metrics.duplicated(["step", "metric", "layer", "group", "control"]).any()
    assert run.reading["tokens"].tolist() == [0, 15 * 96, 60 * 96]


def test_frequencies_are_those_of_the_training_text(run):
    counts = np.expm1(run.reading_words.groupby("word")["frequency"].first())
    assert run.summary["probes"]["reading"]["frequencies"] == "the training text"
    assert counts["The"] == counts["the"] == pytest.approx(2 * counts["a"], rel=0.1)
    stopped = next(word for word in counts.index if word[-1] == "." and word[:-1] in counts)
    assert counts[stopped] == counts[stopped[:-1]] > 0


def test_a_resumed_run_has_each_step_once_and_refuses_a_changed_file(run, train, files, tmp_path):
    copies = {name: shutil.copy(path, tmp_path) for name, path in files.items()}
    out, overrides = tmp_path / "run", [*probing(copies), "resume=true"]
    with pytest.raises(MemoryError):
        train(out, *overrides, watchers=[Crash(17)])  # step 15's rows are ahead of last.ckpt
    (tmp_path / "order.json").write_text(files["suites"].read_text().replace("horse", "river"))
    with pytest.raises(SettingError, match=r"probes\.suites"):
        train(out, *overrides)
    shutil.copy(files["suites"], tmp_path)
    assert_same(Results.read(train(out, *overrides)), run)
    (tmp_path / "times.csv").unlink()
    results = lm_dynamics.analyze(out, preset="none")
    assert "reading" not in results and "reading=PATH" in " ".join(results.summary["warnings"])


def test_an_interrupted_analysis_resumes(run, files, tmp_path):
    class Interrupted(lm_dynamics.Stage):
        every_snapshot, remembers, is_due = True, False, True

        def run(self, job):
            if job.step == 15 and self.is_due:
                self.is_due = False
                raise KeyboardInterrupt
            return {}

    settings = {"preset": "none", "probes": {"enabled": False}, "custom_stages": [Interrupted()]}
    settings |= files | {"reading_columns": {"time": "ms"}, "out": tmp_path / "out"}
    with pytest.raises(KeyboardInterrupt):
        lm_dynamics.analyze(run.folder, **settings)
    assert_same(lm_dynamics.analyze(run.folder, resume=True, **settings), run)


def test_a_suite_that_is_learned_is_dated_and_logged(run):
    found = findings(run.tables)["suite_accuracy"]
    assert found.clear and found.value == 1 and found.control == pytest.approx(0.5, abs=0.02)
    assert found.step in (15, 60)
    keys = {"reading/reading_gain/control_shuffled", "suites/suite_accuracy/all/control_chance"}
    assert keys < set(history_rows(run.metrics, ANALYSES)[0])


@pytest.mark.parametrize(
    ("gains", "controls", "clear", "step", "peak"),
    [
        ([0, 0.04, 0.02], [0, 0, 0], True, 15, 15),
        ([0, 0.01, 0.04], [0, 0, 0], True, 60, None),
        ([0.04, 0.04, 0.04], [0, 0, 0], True, None, None),
        ([0.035, 0.04, 0.04], [0.035, 0, 0], False, None, None),
        ([0, 0.04, 0.03], [0, 0.04, 0.03], False, None, None),
    ],
)
def test_a_gain_is_dated_only_if_it_beats_its_control_and_step_0(
    run, gains, controls, clear, step, peak
):
    rows = run.reading.assign(gain=gains, control=controls)
    rows = rows.eval("ci_low = gain - 0.01\nci_high = gain + 0.01\nlead_low = ci_low - control")
    found = findings(run.tables | {"reading.csv": rows})
    assert (found["reading_gain"].clear, found["reading_gain"].step) == (clear, step)
    assert getattr(found.get("peak_reading_gain"), "step", None) == peak


def test_the_figures_are_legible_and_follow_from_their_tables(run, legible, tmp_path):  # noqa: F811
    report = contents(run.tables)
    ours = [(name, s) for name, s in report.sections if name in ("reading", "suites")]
    figures = {}
    for plot in (plot for _, section in ours for plot in section.plots):
        write_table(tmp_path / "rows.csv", plot.table(report.subject))
        with house_style():
            figures[plot.name] = plot.draw(read_table(tmp_path / "rows.csv"), report.labels)
    legible(figures)


def test_a_comparison_pools_seeds_and_warns_of_other_times(run, tmp_path):
    other = shutil.copytree(run.folder, tmp_path / "other", ignore=shutil.ignore_patterns("*.ckpt"))
    write_table(other / "config.yaml", run.config | {"seed": 9})
    write_table(other / "reading.csv", run.reading.eval("gain = gain + 0.5\nwords = words - 1"))
    comparison = read_comparison([run.folder, other])
    found = {each.measure: each for each in compared_contents(comparison).findings}
    assert found["reading_gain"].value == pytest.approx(run.reading["gain"].iloc[-1] + 0.25)
    assert found["suite_accuracy"].sample == 2
    assert ["reading times" in warning for warning in incomparable(comparison)] == [True]


def test_a_series_that_brings_no_text_needs_none(files, make_hf, command, tmp_path):
    for step, part in product((0, 5), make_hf()):
        part.save_pretrained(tmp_path / "model" / f"checkpoint-{step}")
    stimuli.saved(tmp_path)
    named = [f"reading={tmp_path}/times.csv", f"suites={files['suites']}", f"out={tmp_path}/out"]
    status, _, said = command(
        "analyze", f"checkpoint={tmp_path}/model", "analysis=behaviour", *named
    )
    assert status == 0, said
    assert {"pairs", *TABLES} <= set(Results.read(tmp_path / "out"))


def test_lm_surprisal_scores_every_snapshot(run, files, command):
    asked = [f"checkpoint={run.folder}", f"text={files['reading']}", "group=text"]

    def table(*more):
        return pd.read_csv(io.StringIO(command("surprisal", *asked, *more)[1]))

    every = table("steps=all")
    expected = run.reading_words[["step", "word", "surprisal"]]
    pd.testing.assert_frame_equal(every[list(expected)], expected, atol=1e-5)
    last = every.query("step == 60").reset_index(drop=True)
    assert table("steps=60").equals(last) and table().equals(last.drop(columns="step"))
    status, _, said = command("surprisal", *asked, "steps=[0,7]")
    assert status == 1 and "0, 15, 60" in said
