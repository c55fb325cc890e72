"""The gates and the questions, on made-up series whose answers are planted."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest

from lm_dynamics.analyses.context.tables import EFFECTIVE_CONTEXT
from lm_dynamics.analyses.effects.tables import UNIT_EFFECTS
from lm_dynamics.analyses.over_training.tables import OVER_TRAINING_LAYERS
from lm_dynamics.analyses.pairs.tables import PAIRS
from lm_dynamics.analyses.readouts.tables import READOUT, READOUT_ERROR
from lm_dynamics.analyses.timescales.tables import UNITS
from lm_dynamics.api.results import Results
from lm_dynamics.core.outputs import METRICS
from lm_dynamics.core.tables import write_tables
from lm_dynamics.measures.statistics import Estimate
from lm_dynamics.pipeline.claims import NOT_TESTABLE, Sign, jointly
from lm_dynamics.report.gains import rise
from lm_dynamics.study import questions
from lm_dynamics.study.comparison import claim_tables, read_comparison
from lm_dynamics.study.page import compared_contents
from lm_dynamics.study.questions import course
from lm_dynamics.study.verdicts import GATES, judge, run_statistics
from tests.conftest import findings
from tests.study.conftest import STEPS, analysis_tables, training_tables, whole

# Each curve is given by its corners, and makes half of its gain midway between them.
SERIES = {
    "slow": {100: 0, 300: 0.1},
    "simple": {0: 0.5, 100: 0.9},
    "distracted": {0: 0.5, 700: 0.5, 900: 0.8},
    "readout": {0: 0.2, 100: 0.1, 300: 0.2, 500: 0.3},
    "similarity": {100: 0.1, 300: 0.3},
    "preference": 0.5,  # what the pairs score without their context
    "permuted": {0: 0.1},
    "error": {0: 0.005},
    "untrained": {0: 0.35},
    "misaligned": {0: 0.05},
    "context": {100: 1, 300: 50},
    "harmful": range(90, 100),  # of 100 units, whose area rises with their number
    "perplexity": 100,
}


def series(seed, **changes):
    m, rng = SERIES | changes, np.random.default_rng(seed)

    def curve(name):
        return np.interp(STEPS * (1 + 0.002 * seed), list(m[name]), list(m[name].values()))

    pairs = [
        {"step": step, "task": task, "condition": condition, "accuracy": accuracy}
        | {"control": m["preference"], "threshold": m["preference"] + 0.05}
        for task, condition, accuracies in (
            ("simple", "singular", curve("simple") + 0.05),
            ("simple", "plural", curve("simple") - 0.05),
            ("attractor", "singular_plural", curve("distracted")),
            ("attractor", "plural_singular", curve("distracted")),
            ("attractor", "plural_plural", np.ones(len(STEPS))),  # no distractor
        )
        for step, accuracy in zip(STEPS, accuracies, strict=True)
    ]
    metrics = [
        {"step": step, "metric": metric, "layer": 1, "group": "topic", "control": c, "value": v}
        for metric, c, name in (
            (READOUT, "", "readout"),
            (READOUT, "permuted", "permuted"),
            (READOUT_ERROR, "", "error"),
            ("fixed_rank_cca", "", "similarity"),
            ("fixed_rank_cca", "untrained", "untrained"),
            ("fixed_rank_cca", "misaligned", "misaligned"),
        )
        for step, v in zip(STEPS, curve(name), strict=True)
    ]
    units = pd.DataFrame({"layer": 1, "unit": range(100), "area": np.arange(100) / 100})
    is_harmful = units["unit"].isin(m["harmful"])
    cell = units.assign(task="attractor", above_chance=True, confirmed=is_harmful)
    effects = [
        cell.assign(margin_change=rng.normal(0, 0.01, 100) - is_harmful),
        # Where the model is at chance, the fastest units seem to matter most.
        cell.assign(above_chance=False, confirmed=False, margin_change=9 * (units["area"] - 1)),
    ]
    tables = analysis_tables(seed, long=m.get("long", 0.13))
    scores = {"test_perplexity": m["perplexity"], "ngram": {"test_perplexity": 150}}
    tables["summary.json"]["trained_to"] = scores
    return tables | {
        **whole(PAIRS, pairs),
        **whole(METRICS, metrics),
        **whole(UNITS, units),
        **whole(UNIT_EFFECTS, pd.concat(effects)),
        **whole(OVER_TRAINING_LAYERS, {"step": STEPS, "layer": 1, "share_long": curve("slow")}),
        **whole(EFFECTIVE_CONTEXT, {"step": STEPS, "effective_context": curve("context")}),
    }


def test_planted_answers_are_found(judged):
    rows = judged([series(seed) for seed in range(3)])
    expected = {
        "Q1a": ("slow units first", 2),  # step 800 against step 200
        "Q1b": ("slow units later", -2),
        "Q2a": ("slow units first", 1),
        "Q2b": ("at the same time", 0),
        **dict.fromkeys(["Q3a", "Q3b", "Q3c"], ("slower", 0.45)),
        **dict.fromkeys(["Q4a", "Q4b"], ("yes", 1)),
    }
    for part, (answer, value) in expected.items():
        assert rows["verdict"][part] == answer, part
        assert rows["value"][part] == pytest.approx(value, abs=0.02), part
    assert rows["control"]["Q1a"] == pytest.approx(200, abs=1)


def test_a_comparison_gives_the_answers_as_findings_and_draws_what_they_rest_on(tmp_path):
    folders = [tmp_path / str(seed) for seed in range(3)]
    for seed, folder in enumerate(folders):
        write_tables(folder, series(seed))
    comparison = read_comparison(folders)
    contents = compared_contents(replace(comparison, tables=claim_tables(comparison)))
    said = {finding.measure: finding for finding in contents.findings}
    assert said["Q3a"].value == pytest.approx(0.45) and "+0.45" in said["Q3a"].sentence
    assert (said["claims_supported"].value, said["claims_supported"].sample) == (8, 9)
    drawn = {plot.name: rows for plot, rows, _ in contents.figures()}
    last = drawn["compared_onsets"].query("x == 1000")["mean"]
    assert last.tolist() == pytest.approx([10, 90, 80, 30, 0.3, 50])
    harmful = drawn["compared_dependence"].query("most_harmful")
    assert sorted(harmful["unit"]) == sorted([*SERIES["harmful"]] * 3)
    np.testing.assert_allclose(100 * harmful["percentile"], harmful["unit"] + 0.5)
    assert drawn["claim_verdicts"].set_index("part")["verdict"]["C2a"] == "supported"


def test_a_part_is_not_measured_if_no_analysis_declares_its_gate():
    with patch.dict(GATES):
        del GATES["gate-topic"]
        parts = set(run_statistics(Results(series(0)))["part"])
    assert "Q1a" in parts and not parts & {"Q2a", "Q2b", "S4a"}


@pytest.mark.parametrize(
    ("part", "changes", "answer"),
    [
        ("Q3a", {"harmful": range(10)}, "faster"),
        ("Q3a", {"harmful": range(4, 100, 10)}, "no different"),
        ("Q4a", {"context": {100: 50, 300: 1}}, "it shrinks"),
        ("Q2b", {"similarity": {0: 0.1, 1000: 0.11}}, "inconclusive"),
        ("Q2b", {"untrained": {100: 0.1, 300: 0.3}}, "inconclusive"),
    ],
)
def test_contrary_series_give_other_answers(judged, part, changes, answer):
    rows = judged([series(seed, **changes) for seed in range(3)], claim=part[:2])
    assert rows["verdict"][part] == answer


def test_two_things_that_grow_at_different_times_do_not_change_together(judged):
    rows = judged([series(seed, context={500: 1, 800: 50}) for seed in range(3)], claim="Q4")
    assert rows["value"]["Q4a"] > 0.6
    assert rows["value"]["Q4b"] < 0


def test_an_early_peak_that_passes_is_no_onset():
    curve = pd.Series([0, 0.9, 0.1, 0.1, 0.5], [0, 10, 20, 100, 200])
    assert (rise(curve).reached(0.5), rise(curve).step) == (pytest.approx(137.5), 200)


def test_a_context_beyond_every_distance_is_the_longest():
    rows = whole(EFFECTIVE_CONTEXT, {"step": [9, 0], "effective_context": [np.nan, 5]})
    assert questions.effective_context(Results(rows)).to_dict() == {0: 5, 9: np.inf}


@pytest.mark.parametrize(
    ("interval", "answer"),
    [((1, 0.1, 1.9), "up"), ((-1, -1.9, -0.1), "down"), ((0.2, 0.1, 0.3), "flat")],
)
def test_a_question_favours_no_direction(interval, answer):
    rule = Sign(0.5, "up", "down", "flat")
    assert (rule(Estimate(*interval)), rule(Estimate(0, -2, 2))) == (answer, "inconclusive")


@pytest.mark.parametrize(
    ("short", "untestable"),
    [
        ({"distracted": {0: 0.5, 1000: 0.59}}, "Q1a Q3b"),
        ({"preference": 0.9}, "Q1a Q1b Q3a Q3b Q3c"),
        ({"simple": {0: 0.5, 1000: 0.59}}, "Q1b Q3a Q3c"),
        ({"readout": {0: 0.2, 100: 0.1, 1000: 0.19}}, "Q2a Q2b S4a"),
        ({"long": 0.0}, "C2b C4a C5b C6a C6b C7b C7d C8b Q1a Q1b Q2a Q2b Q4a Q4b"),
    ],
)
def test_one_seed_short_of_a_gate_makes_only_its_parts_untestable(judged, short, untestable):
    rows = judged([series(0), series(1, **short), series(2)]).query("verdict == @NOT_TESTABLE")
    assert sorted(rows.index) == untestable.split()
    assert rows["reason"].str.endswith("which 1 of 3 runs did not reach").all()


@pytest.mark.parametrize(
    ("changes", "is_learned"),
    [
        ({}, True),
        ({"readout": {0: 0.054, 1000: 0.06}}, False),
        ({"error": {0: 0.05}}, False),
        ({"permuted": {0: 0.1, 1000: 0.2}}, False),
        ({"permuted": {0: 0.4}}, False),
    ],
)
def test_the_topic_gate_and_the_runs_own_report_give_one_answer(changes, is_learned):
    run = Results(series(0, **changes))
    gate = run_statistics(run).set_index("part").loc["gate-topic"]
    step = course("readouts", "topic read-out", run).step
    said = any(
        each.clear and each.step == 500 for each in findings(run.tables, "readouts").values()
    )
    assert (gate["unmet"] == "", step == 500, said) == (is_learned,) * 3


def test_nothing_is_tested_on_a_model_that_an_ngram_model_beats():
    runs = [series(seed, perplexity=p) for seed, p in enumerate((140, 151, 160))]
    tables = judge(pd.concat(run_statistics(Results(r)).assign(model="it") for r in runs), {})
    verdicts = {name: set(tables[f"{name}.csv"]["verdict"]) for name in ("claims", "questions")}
    assert verdicts == {"claims": {NOT_TESTABLE, "not measured"}, "questions": {NOT_TESTABLE}}
    untested = tables["checks.csv"].query("verdict == @NOT_TESTABLE")["part"]
    assert set(untested) == {"C3-a-area", "C3-b-area", "C5-a-area"}  # true of untrained maps too
    gate = tables["gates.csv"].set_index("gate").loc["gate-ngram"]
    assert gate[["low", "high", "control", "seeds", "reached"]].tolist() == [140, 160, 150, 3, 1]


@pytest.mark.parametrize(
    ("cut", "perplexity", "verdict"),
    [(500, 100, "supported"), (500, 200, NOT_TESTABLE), (None, 100, NOT_TESTABLE)],
)
def test_a_training_run_is_gated_by_its_own_folder(judged, cut, perplexity, verdict):
    runs = [training_tables(seed, cut=cut) for seed in range(3)]
    for tables in runs:
        tables["summary.json"] |= {"test_perplexity": perplexity, "ngram": {"test_perplexity": 150}}
    assert judged(runs, claim="S3")["verdict"]["S3a"] == verdict


def test_a_claim_fails_on_one_part_but_holds_only_if_all_can_be_tested():
    assert jointly(["not supported", NOT_TESTABLE]) == "not supported"
    assert jointly(["supported", NOT_TESTABLE]) == NOT_TESTABLE
    assert jointly(["inconclusive", NOT_TESTABLE]) == "inconclusive"


def test_a_transformers_seeds_are_those_of_its_analyses(tmp_path):
    folders = [tmp_path / str(seed) for seed in range(3)]
    for seed, folder in enumerate(folders):
        tables = analysis_tables(seed)
        tables["summary.json"] |= {"recurrent": False, "level": "subword", "trained_with": None}
        tables["config.yaml"] = {"seed": seed, "checkpoint": "hf:some/model"}
        layers = tables["layers.csv"]
        layers.loc[layers["condition"] == "untrained", "share_long"] = 1  # attention never forgets
        write_tables(folder, tables)
    claims = claim_tables(read_comparison(folders))["claims.csv"].query("seeds > 0")
    assert claims["claim"].unique().tolist() == ["C1", "C2", "C3", "C4", "C5"]
    assert set(claims["verdict"]) == {"supported"}
    assert set(claims["reason"]) == {"seeds vary the sentences, not the model"}


@pytest.mark.parametrize(
    ("last", "reached"), [(100, {"it": 3}), (200, {"it": 0, "it (as analysed)": 3})]
)
def test_a_run_and_its_analysis_are_one_seed_of_a_gate(tmp_path, last, reached):
    runs = {}
    for seed in range(3):
        training = training_tables(seed)
        training["summary.json"] |= series(seed)["summary.json"]["trained_to"] | {
            "test_perplexity": last
        }
        runs |= {tmp_path / f"run-{seed}": training, tmp_path / f"analysis-{seed}": series(seed)}
    for folder, tables in runs.items():
        write_tables(folder, tables)
    tables = claim_tables(read_comparison(list(runs), dict.fromkeys(runs, "it")))
    gates = tables["gates.csv"].query("gate == 'gate-ngram'").set_index("model")
    assert (gates["reached"].to_dict(), set(gates["seeds"])) == (reached, {3})


def test_a_verdict_says_if_the_model_was_never_set_against_an_ngram_model(judged):
    rows = [
        judged(map(tables, range(3)), claim="C2").loc["C2a"] for tables in (analysis_tables, series)
    ]
    assert [row["reason"] for row in rows] == ["not checked against an n-gram model", ""]


def test_a_cut_after_the_last_probe_is_none(judged):
    runs = [training_tables(seed, cut=None) for seed in range(3)]
    for tables in runs:
        cut = {"step": 1200, "metric": "rate_cut", "group": "", "control": "", "value": 5}
        later = cut | {"step": 2000, "metric": "train_loss"}
        tables["metrics.csv"] = pd.concat([tables["metrics.csv"], pd.DataFrame([cut, later])])
    assert judged(runs, claim="S3")["verdict"]["S3b"] == NOT_TESTABLE


def test_a_sweep_of_some_units_is_ranked_among_all_of_them():
    tables = series(0)
    tables["unit_effects.csv"] = tables["unit_effects.csv"].query("unit >= 85")
    values = run_statistics(Results(tables)).set_index("part")["value"]
    assert values["Q3a"] == pytest.approx(0.45)
