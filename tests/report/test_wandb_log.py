"""The real client, offline. What it would upload is read back from its own log."""

import base64
import gzip
import json
import logging
import os
import re
import struct
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import wandb
from matplotlib.text import Text
from wandb.proto.wandb_internal_pb2 import Record

from lm_dynamics import Results
from lm_dynamics.api.results import REPORTED
from lm_dynamics.core.errors import StorageError, collected_warnings
from lm_dynamics.core.metrics import Row, rows_table
from lm_dynamics.core.tables import write_tables
from lm_dynamics.pipeline.analysis import metric_families
from lm_dynamics.report import dashboard, writing
from lm_dynamics.report.wandb_log import LoggerSettings, WandbLog
from lm_dynamics.study.page import write_comparison
from tests.conftest import LITTLE_FUNCTION, LITTLE_MAP, NOUNS, ROOT, typed

BLOCK, HEADER = 32768, 7


@pytest.fixture(scope="module", autouse=True)
def requests(tmp_path_factory):
    """No login, and in place of the service a local server that notes whatever reaches it."""
    seen, home = [], tmp_path_factory.mktemp("wandb")

    class Handler(BaseHTTPRequestHandler):
        def handle(self):
            seen.append(self.rfile.readline())

    with HTTPServer(("127.0.0.1", 0), Handler) as server, pytest.MonkeyPatch.context() as patch:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        wandb.teardown()
        for name in [name for name in os.environ if name.startswith("WANDB_")]:
            patch.delenv(name)
        for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR", "NETRC"):
            patch.setenv(name, str(home / name))
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        patch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        yield seen
        wandb.teardown()
        server.shutdown()
    assert seen == []


def start(folder, kind="training", run_id="abc", **settings):
    settings = LoggerSettings(name="wandb", **settings)
    return WandbLog(settings, folder, {"model": {"cell": "gru"}}, kind, run_id, "family", REPORTED)


def key_of(row):
    family = metric_families(REPORTED)[row.metric]
    return dashboard.metric_key(family, row.metric, row.layer, row.group, row.control)


def records(path):
    """A .wandb file is a LevelDB log: records cut into chunks that never cross a block."""
    data, at, record = path.read_bytes(), HEADER, b""
    while at + HEADER <= len(data):
        if (left := BLOCK - at % BLOCK) < HEADER:
            at += left
            continue
        _, length, part = struct.unpack_from("<IHB", data, at)
        record += data[at + HEADER : at + HEADER + length]
        at += HEADER + length
        if part in (1, 4):  # whole, or the last chunk
            yield Record.FromString(record)
            record = b""


def read_back(folder, kind):
    logs = sorted(folder.glob("wandb/offline-run-*/*.wandb"), key=os.path.getmtime)
    return [getattr(r, kind) for log in logs for r in records(log) if r.HasField(kind)]


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def history(folder):
    return [values(record.item) for record in read_back(folder, "history")]


def log_folder(folder, tables, kind, **settings):
    write_tables(folder, tables)
    with collected_warnings() as warnings:
        run = start(folder, kind, **settings)
        if kind == "training":
            run.log_metrics(tables["metrics.csv"])
        run.finish()
    assert warnings == []
    return folder


@pytest.fixture(scope="module")
def logged_training(training, tmp_path_factory):
    return log_folder(tmp_path_factory.mktemp("training"), training, "training")


@pytest.fixture(scope="module")
def logged_analysis(series, mapped_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("analysis")
    for name in ("figures", "report.html"):
        (folder / name).symlink_to(mapped_folder / name)
    return log_folder(folder, series, "analysis", log_text=True)


@pytest.fixture(scope="module")
def logged_pairs(needed, tmp_path_factory):
    return log_folder(tmp_path_factory.mktemp("pairs"), needed, "analysis")


def test_a_series_logs_its_accuracies_and_the_effects_of_the_chosen_units(logged_pairs, needed):
    *steps, last = history(logged_pairs)
    accuracies = {row["step"]: row["pairs/pair_accuracy/simple/plural"] for row in steps}
    rows = needed["pairs.csv"].query("task == 'simple' and condition == 'plural'")
    assert accuracies == dict(zip(rows["step"], rows["accuracy"], strict=True))
    effects = needed["unit_effects.csv"]
    assert 0 < last["tables/unit_effects.nrows"] == effects["chosen"].sum() < len(effects)


def test_every_metric_is_logged_in_its_section_against_the_training_step(logged_training, training):
    logged = {(row.get("step"), k): v for row in history(logged_training) for k, v in row.items()}
    for row in training["metrics.csv"].itertuples():
        assert logged[row.step, key_of(row)] == row.value
    assert (30, "similarity/svcca/pos/layer_1/control_untrained") in logged
    axes = {metric.glob_name: metric.step_metric for metric in read_back(logged_training, "metric")}
    assert axes["*"] == "step"


def test_the_config_and_the_headline_numbers_are_logged(logged_training, training):
    run = read_back(logged_training, "run")[0]
    assert values(run.config.update)["model"] == {"cell": "gru"}
    summary = values(item for r in read_back(logged_training, "summary") for item in r.update)
    assert summary["results/test_perplexity"] == training["summary.json"]["test_perplexity"]


def test_an_analysis_logs_its_group_tables_histograms_figures_and_report(logged_analysis, series):
    run = read_back(logged_analysis, "run")[0]
    assert (run.run_group, run.job_type) == ("family", "analysis")
    *steps, last = history(logged_analysis)
    areas = series["over_training_layers.csv"].query("layer == 1")["mean_area"]
    assert [row["timescales/mean_area/layer_1"] for row in steps] == pytest.approx(list(areas))
    assert sum(last["histograms/area_histogram/layer_1.values"]) == 12
    (files,) = logged_analysis.glob("wandb/offline-run-*/files")
    table = json.loads((files / last["tables/units.path"]).read_text())
    assert (table["columns"], len(table["data"])) == (list(series["units.csv"]), 24)
    for key, name in (("figures/mds_map", "figures/mds_map.png"), ("report/page", "report.html")):
        assert (files / last[f"{key}.path"]).read_bytes() == (logged_analysis / name).read_bytes()


def test_without_a_login_it_goes_offline_and_says_only_how_to_sync(
    made_up, tmp_path, caplog, capfd
):
    with caplog.at_level(logging.INFO, "lm_dynamics"):
        log_folder(tmp_path, made_up({("train_loss",): {1: 5.0}}), "training")
    (line,) = [r.getMessage() for r in caplog.records if r.name.startswith("lm_dynamics")]
    assert f"wandb sync {tmp_path}/wandb/offline-run-*" in line
    assert capfd.readouterr() == ("", "")


def test_a_resumed_run_continues_its_curves_and_another_job_is_another_run(made_up, tmp_path):
    write_tables(tmp_path, made_up({}))
    for run_id, losses, code in (("abc", {1: 5.0, 2: 4.0}, 1), ("abc", {2: 4.0, 3: 3.0}, 0)):
        run = start(tmp_path, run_id=run_id)
        run.log_metrics(made_up({("train_loss",): losses})["metrics.csv"])
        run.finish(code)
    start(tmp_path, run_id="xyz").finish()
    assert [run.run_id for run in read_back(tmp_path, "run")] == ["abc", "abc", "xyz"]
    assert [stop.exit_code for stop in read_back(tmp_path, "exit")] == [1, 0, 0]
    curve = {row["step"]: row["training/train_loss"] for row in history(tmp_path) if "step" in row}
    assert curve == {1: 5, 2: 4, 3: 3}


@pytest.mark.parametrize("asked", [False, True])
def test_checkpoints_are_artifacts_on_request(made_up, tmp_path, asked):
    write_tables(tmp_path, made_up({}))
    (tmp_path / "best.ckpt").write_bytes(b"weights")
    run = start(tmp_path, log_checkpoints=asked)
    run.log_checkpoint(tmp_path / "best.ckpt")
    run.finish()
    logged = [(a.type, a.manifest.contents[0].path) for a in read_back(tmp_path, "artifact")]
    assert logged == [("model", "best.ckpt")] * asked


def refuse(*_, **__):
    raise ConnectionError("it is down")


def test_a_failure_is_one_warning_and_never_an_error(made_up, tmp_path, monkeypatch):
    tables = made_up({("train_loss",): {1: 5.0}})
    write_tables(tmp_path, tables)
    with collected_warnings() as warnings:
        run = start(tmp_path)
        monkeypatch.setattr(wandb.Run, "log", refuse)
        monkeypatch.setattr(wandb, "init", refuse)
        for each in (run, start(tmp_path)):
            each.log_metrics(tables["metrics.csv"])
            each.log_metrics(tables["metrics.csv"])
            each.finish()
    actions = [re.search("could not (.*?):", warning)[1] for warning in warnings]
    assert actions == ["start", "log metrics", "log the results"]
    assert len(read_back(tmp_path, "exit")) == 1


def test_with_a_login_but_no_service_it_falls_back_to_offline(made_up, tmp_path, monkeypatch):
    real = wandb.init
    monkeypatch.setattr(wandb, "login", lambda **_: True)
    monkeypatch.setattr(
        wandb, "init", lambda **k: (real if k["mode"] == "offline" else refuse)(**k)
    )
    write_tables(tmp_path, made_up({}))
    with collected_warnings() as warnings:
        start(tmp_path).finish()
    assert "logs offline" in warnings[0]
    assert len(read_back(tmp_path, "exit")) == 1


def test_without_the_logger_nothing_is_written(tmp_path):
    WandbLog(LoggerSettings(), tmp_path, {}, "training", "abc", "abc", REPORTED).finish()
    assert list(tmp_path.iterdir()) == []


def test_every_curve_of_the_dashboard_is_one_that_gets_logged(
    logged_training, logged_analysis, logged_pairs
):
    folders = (logged_training, logged_analysis, logged_pairs)
    keys = {key for folder in folders for row in history(folder) for key in row}
    # These two need the user's files, so their keys come from rows such as their probes give.
    rows = rows_table([Row("reading_gain", 0.1), Row("suite_accuracy", 0.5, group="npi")], 0, 0)
    keys.update(*dashboard.history_rows(rows, REPORTED))
    workspace = dashboard.build_dashboard("team", "project", REPORTED)
    patterns = [getattr(p, "metric_regex", "") for s in workspace.sections for p in s.panels]
    assert sum(map(bool, patterns)) > 20
    for pattern in patterns:
        assert any(re.match(pattern, key) for key in [*keys, "custom/mine"]), pattern
    assert "svcca/pos" in workspace._to_model().model_dump_json()  # what saving would send


def test_a_dashboard_that_cannot_be_saved_says_how_to_log_in(monkeypatch):
    monkeypatch.setattr("wandb_workspaces.workspaces.Workspace.save", refuse)
    with pytest.raises(StorageError, match="wandb login"):
        dashboard.create_dashboard("team", "project", REPORTED)


def uploaded(folder):
    """All that `wandb sync` would send, with the explorer's data unpacked."""
    (run,) = folder.glob("wandb/offline-run-*")
    sent = [record.SerializeToString() for record in records(next(run.glob("*.wandb")))]
    sent += [path.read_bytes() for path in run.glob("files/**/*.*") if path.suffix != ".png"]
    packed = re.compile(rb'"(H4sI[\w+/=]+)"')  # left in, it would hold any three letters by chance
    return packed.sub(lambda each: gzip.decompress(base64.b64decode(each[1])), b"".join(sent))


QUOTING = """
from lm_dynamics import Analysis, Column, Finding, Section, Stage, Table

class Quote(Stage):
    columns = [Column("layer", int, ""), Column("unit", int, ""), Column("text", str, "")]
    gives = (Table("quotes.csv", "It holds zqx.", columns),)

    def run(self, job):
        return {self.gives[0]: {"layer": [0], "unit": [0], "text": ["zqx"]}}

section = Section("On zqx", findings=lambda _: [Finding("zqx is quoted.")])
ANALYSIS = Analysis("quoting", [Quote()], [section])
"""


def test_no_word_of_the_corpus_is_uploaded_and_no_page_holds_a_path(
    command, tiny, toy_text, tmp_path, monkeypatch
):
    labels = []

    def read_labels(figures, _):
        labels.clear()  # so that those of the last report, the uploaded one, remain
        labels.extend(text.get_text() for _, figure in figures for text in figure.findobj(Text))
        return {}

    monkeypatch.setattr(writing, "save_figures", read_labels)
    home = tmp_path / "ann lee"
    (corpus := home / "corpus").mkdir(parents=True)
    for path in toy_text.iterdir():
        marked = re.sub("|".join(NOUNS), r"zqx\g<0>", path.read_text())
        (corpus / path.name).write_text(marked)
    run, out = home / "run", home / "analysis"
    small = typed(LITTLE_MAP | LITTLE_FUNCTION | {"passages": 0, "resamples": 5})
    (home / "quoting.py").write_text(QUOTING)
    small += [f"analysis.stages='{home}/quoting.py:ANALYSIS'"]
    best = run / "checkpoints" / "best.ckpt"
    for folder, name, settings in (
        (run, "train", [*tiny, f"data.path={corpus}", "probes.taggers=[]"]),
        (out, "analyze", [f"checkpoint={best}", f"text={corpus}", f"compare={best}", *small]),
    ):
        status, _, said = command(name, *settings, "logger=wandb", f"out={folder}")
        assert status == 0 and "W&B could not" not in said
        sent, page = uploaded(folder), (folder / "report.html").read_text()
        assert b"<!doctype html>" in sent and b"zqx" not in sent
        assert labels and "zqx" not in "".join(labels)
        assert "zqx" in page and str(tmp_path) not in page and "ann lee" not in page
    assert "zqx is quoted" in page and "zqx is quoted" in (out / "findings.csv").read_text()
    page = write_comparison([run, out], home / "both").read_text() + "".join(labels)
    assert str(tmp_path) not in page and "ann lee" not in page
    trained, analysed = (read_back(folder, "run")[0] for folder in (run, out))
    assert analysed.run_group == trained.run_group == trained.run_id != analysed.run_id
    assert any("train_loss" in key for row in read_back(run, "history") for key in values(row.item))


@pytest.mark.parametrize("ending", ["crash", pytest.param("kill", marks=pytest.mark.slow)])
def test_a_run_that_is_cut_off_and_resumed_holds_each_step_once(
    command, tiny, tmp_path, monkeypatch, ending
):
    monkeypatch.setattr("lm_dynamics.api.reports.write_report", lambda folder: folder)
    (tmp_path / "end.py").write_text(
        "import os, pytorch_lightning as pl\n"
        "class End(pl.Callback):\n"
        "    def on_train_batch_end(self, trainer, *_):\n"
        "        if trainer.global_step == 18:\n"
        f"            {'os.kill(os.getpid(), 9)' if ending == 'kill' else 'raise MemoryError'}\n"
    )
    out, end = tmp_path / "run", f"+callbacks.end._target_={tmp_path}/end.py:End"
    overrides = [*tiny, "probes.taggers=[]", "trainer.log_every=1", "logger=wandb", f"out={out}"]
    if ending == "kill":
        alone = {name: value for name, value in os.environ.items() if name != "WANDB_SERVICE"}
        killed = subprocess.run([sys.executable, ROOT / "train.py", *overrides, end], env=alone)
        assert killed.returncode == -9
    else:
        with pytest.raises(MemoryError):
            command("train", *overrides, end)
    assert command("train", f"out={out}", "resume=true", "~callbacks.end")[0] == 0
    entries = [entry for entry in history(out) if "step" in entry]
    assert [entry["step"] for entry in entries] == list(range(31))
    for row in Results.read(out).metrics.dropna(subset="value").itertuples():
        assert entries[row.step][key_of(row)] == pytest.approx(row.value)
