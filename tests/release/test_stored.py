"""What each release stored opens, resumes, and gives the numbers that it gave then.

freeze.py made the files in v1/ and v2/. They are never made again.
The tolerances allow for another CPU.
"""

import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml

import lm_dynamics
from lm_dynamics import Results
from lm_dynamics.checkpoints.check import model_facts
from lm_dynamics.core.summary import FORMAT_VERSION
from lm_dynamics.pipeline.claims import INCONCLUSIVE, NOT_TESTABLE
from tests.conftest import LITTLE_FUNCTION, findings, typed
from tests.release.conftest import RELEASES, frozen
from tests.release.freeze import flattened, output_surface

pytestmark = pytest.mark.usefixtures("stored")

MODELS = [(r, path) for r in RELEASES for path in frozen(r, "numbers")["models"]]
FOLDERS = [(r, folder) for r in RELEASES for folder in frozen(r, "numbers")["figures"]]
each_release = pytest.mark.parametrize("release", RELEASES)
RENAMED = {"verdict": "matched_verdict", "fixed_verdict": "verdict"}  # in ablation.csv
# A curve that falls within one token fixes its half time only to some hundredths of a token, and
# the logistic's own parameters not at all.
SUDDEN = 0.1
# MDS fixes distances, but not orientation.
UNDETERMINED = ["fit_L", "fit_k", "fit_x0", "fit_d", "map_x", "map_y"]
# Sentences may be reworded, and these entries describe the machine and the moment.
NOT_NUMBERS = {
    "rule",
    "reason",
    "control_is",
    "statistic",
    "published",
    "notes",
    "warnings",
    "asks",
}
OF_THE_MACHINE = {
    "run_id",
    "command",
    "versions",
    "seconds",
    "device",
    "out",
    "format_version",
    "working_folder",
}


def assert_holds(new, old, where):
    """All that `old` held is in `new`, which may have gained columns, keys and arrays."""
    if isinstance(old, pd.DataFrame):
        if "metric" in old:  # later releases add read-outs and controls
            stored = new["metric"].isin(old["metric"]) & new["control"].isin([*old["control"], ""])
            new = new[stored].reset_index(drop=True)
        if "part" in old:  # and gates: one seed was inconclusive, however little it had learned
            new = new[new["part"].isin(old["part"])].reset_index(drop=True)
            new, old = (x.replace({"verdict": {NOT_TESTABLE: INCONCLUSIVE}}) for x in (new, old))
        if "half_time" in old:
            new, old = (x.assign(half_time=x["half_time"].clip(SUDDEN)) for x in (new, old))
        columns = old.dropna(axis=1, how="all").columns.drop(
            [*UNDETERMINED, *NOT_NUMBERS], errors="ignore"
        )
        pd.testing.assert_frame_equal(
            new[columns], old[columns], check_dtype=False, rtol=5e-3, atol=2e-3, obj=where
        )
    elif isinstance(old, dict):
        for key in old.keys() - NOT_NUMBERS - OF_THE_MACHINE:
            assert_holds(new[key], old[key], f"{where}.{key}")
    elif isinstance(old, list):
        assert len(new) == len(old), where
        for number, (ours, theirs) in enumerate(zip(new, old, strict=True)):
            assert_holds(ours, theirs, f"{where}[{number}]")
    elif isinstance(old, np.ndarray | float):
        np.testing.assert_allclose(new, old, rtol=5e-3, atol=2e-3, err_msg=where)
    else:
        assert new == old, where


def assert_same_weights(path, old):
    new = torch.load(path)["state_dict"]
    assert new.keys() == old.keys()
    for name in old:
        np.testing.assert_allclose(new[name], old[name], atol=1e-4, err_msg=name)


@pytest.mark.parametrize(("release", "path"), MODELS)
def test_a_stored_checkpoint_gives_its_probabilities_and_states(numbers, path):
    model, old = lm_dynamics.load(path), numbers["models"][path]
    tokens = model.tokenize(numbers["sentence"])
    assert tokens == old["tokens"]
    assert model.log_probabilities(tokens) == pytest.approx(old["log_probabilities"], abs=1e-5)
    units = {0: [1], 1: [0, 5]} if len(old["last_states"]) > 1 else {0: [1]}
    silenced = model.log_probabilities(tokens, silenced=units)
    assert silenced == pytest.approx(old["silenced"], abs=1e-5)
    for states, last in zip(model.states(tokens), old["last_states"], strict=True):
        assert states.keys() - {"head"} == last.keys()
        for name in last:
            assert states[name][-1] == pytest.approx(last[name], abs=1e-5)


@pytest.mark.parametrize(("release", "folder"), FOLDERS)
def test_a_stored_folder_opens_with_every_table_and_cell(surface, folder):
    opened, results = output_surface(folder), Results.read(folder)
    for table, columns in surface["outputs"].get(folder, {}).items():
        assert set(columns) - {"fixed_verdict"} <= set(opened[table])
    for path in Path(folder).glob("*.csv"):
        cells = pd.read_csv(path, keep_default_na=False, na_values=[""])
        cells = cells.rename(columns=RENAMED) if path.stem == "ablation" else cells
        rows = results[path.stem][cells.columns].replace("", np.nan)
        pd.testing.assert_frame_equal(rows, cells, check_dtype=False, obj=path.name)


@pytest.mark.parametrize(("release", "folder"), FOLDERS)
def test_a_stored_folder_still_gives_each_of_its_figures(numbers, folder):
    results, stored = Results.read(folder), set(numbers["figures"][folder])
    gains = findings(results.tables, "timeline").get("measures_that_gain")
    if not (gains and gains.clear):  # these tiny models gained only by the release's looser rule
        stored.discard("timeline")
    assert stored <= set(results.figures())


@pytest.mark.parametrize(("release", "folder"), FOLDERS)
def test_a_stored_folder_states_the_facts_of_its_model(folder):
    about, config = Results.read(folder).about, Results.read(folder).config
    model = lm_dynamics.load(config["checkpoint"] if about.kind == "analysis" else folder)
    facts = {"architecture", "level", "cell", "recurrent", "state", "widths"}
    assert about.model_dump(include=facts) == model_facts(model).model_dump(include=facts)
    assert about.recurrent == ("transformer" not in folder)


@pytest.mark.parametrize(("name", "folder"), [("analyze", "analysis"), ("train", "finished")])
@each_release
def test_stored_settings_are_replayed(command, name, folder):
    path = Path(folder, "config.yaml")
    path.write_text(path.read_text().replace("  state: null", "  state: hidden"))
    stored = dict(flattened(yaml.safe_load(path.read_text())))
    status, printed, errors = command(name, "-cp", folder, "--config-name", "config", "--cfg")
    assert status == 0, errors
    replayed = dict(flattened(yaml.safe_load(printed)))
    if name == "analyze":
        assert stored.pop("analysis.state") == "hidden"
        stored["analysis.site"] = "hidden"
    assert {key: replayed[key] for key in stored} == stored | {"out": None}


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize("release", ["v2"])
def test_a_stored_interrupted_analysis_is_finished(command, monkeypatch):
    class Interrupt(lm_dynamics.Stage):
        def run(self, job):
            return {}

    monkeypatch.setattr(sys.modules["__main__"], "Interrupt", Interrupt, raising=False)
    folder = Path("interrupted_analysis")
    before = Results.read(folder)
    named = "analysis.stages=__main__.Interrupt"
    status, _, errors = command("analyze", f"out={folder}", "resume=true", named)
    assert status == 0, errors
    after = Results.read(folder)
    assert (before.about.status, after.about.status) == ("interrupted", None)
    assert json.loads((folder / "summary.json").read_text())["format_version"] == FORMAT_VERSION
    assert not (folder / "unfinished").exists()
    for name in ("trials", "curves", "metrics", "self_similarity"):
        assert_holds(after[name], before[name], name)


@each_release
def test_stored_folders_are_reported_and_compared(command, surface):
    assert command("report", "unfinished")[0] == 0
    assert "learning_curves" in Path("unfinished/report.html").read_text()
    assert command("report", "finished", "analysis", "out=both")[0] == 0
    for name, columns in surface["comparison"].items():
        table = pd.read_csv(Path("both", name))
        assert len(table) and set(columns) <= set(table.columns)


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize("repeated", [True, False], ids=["overrides", "folder alone"])
@each_release
def test_a_stored_unfinished_run_resumes_to_the_same_weights(command, numbers, repeated):
    overrides = numbers["commands"]["train"]["unfinished"].split() * repeated
    status, _, errors = command("train", *overrides, "out=unfinished", "resume=true")
    assert status == 0, errors
    assert_same_weights("unfinished/checkpoints/last.ckpt", dict(np.load("resumed_weights.npz")))
    metrics = pd.read_csv("unfinished/metrics.csv")
    assert_holds(metrics, pd.read_csv("resumed_metrics.csv"), "metrics")


@pytest.mark.usefixtures("no_pictures")
@each_release
def test_a_seeded_run_gives_the_stored_weights_and_tables(command, numbers):
    status, _, errors = command(
        "train", *numbers["commands"]["train"]["finished"].split(), "out=new"
    )
    assert status == 0, errors
    old = torch.load("finished/checkpoints/last.ckpt")["state_dict"]
    assert_same_weights("new/checkpoints/last.ckpt", old)
    stored = {name: table for name, table in Results.read("finished").items() if name != "gates"}
    assert_holds(dict(Results.read("new")), stored, "finished")  # the topic gate is stricter


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize("folder", ["analysis", "character_analysis"])
@each_release
def test_an_analysis_of_stored_models_gives_the_stored_tables(command, numbers, release, folder):
    overrides = numbers["commands"]["analyze"][folder].split()
    overrides += typed(LITTLE_FUNCTION)
    overrides += ["analysis.scored_share=1"] * (release == "v1")
    overrides += ["analysis.head_passages=0", "analysis.require_map=true"]
    overrides += ["analysis.ranking_tokens=null"]
    status, _, errors = command("analyze", *overrides, "analysis.find_counters=false", "out=new")
    assert status == 0, errors
    if (release, folder) == ("v2", "analysis"):
        assert Results.read("new").summary["probes"]["recorded_steps"] == []
    assert_holds(*(uncorrected(Results.read(each), release) for each in ("new", folder)), folder)


def uncorrected(results, release):
    """The tables, less the numbers that the changelog says are measured in another way."""
    tables = {name: table for name, table in results.items() if "context" not in name}
    tables["summary"] = {key: value for key, value in results.summary.items() if key != "context"}
    config = results["config"]
    tables["config"] = config | {"analysis": config["analysis"] | {"ranking_tokens": None}}
    units = tables["conditions"] = results.conditions.copy()
    units.loc[units.condition == "untrained", ["ci_low", "ci_high", "failed_refits"]] = np.nan
    if release == "v2":
        if probes := tables["summary"].get("probes"):  # its run lacks the pairs' controls
            tables["summary"]["probes"] = probes | {"recorded_steps": []}
        for name in {"unit_features", "features_over_training"} & tables.keys():
            tables[name] = tables[name][["layer", "unit", "feature", "score"]]
        del tables["questions"], tables["gates"]
        tables.pop("features_over_training", None)  # it follows the selective units
    rows, draws = results.ablation.drop(columns=["verdict"]), results.ablation_draws
    if results.summary["level"] == "char":  # the final token was the space before a full stop
        rows, draws = (each.query("tokens == 'all'") for each in (rows, draws))
    if release == "v1":  # its matched groups called too many groups significant
        drawn = ["matched_delta_p", "rank", "rank_p", "norm_ratio", "norm_gap", "is_matched"]
        rows = rows.drop(columns=[*drawn, "fixed_groups"])
        draws = draws.query("kind in ['group', 'random']").reset_index(drop=True)
    return tables | {"ablation": rows, "ablation_draws": draws}
