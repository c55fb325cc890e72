"""Q5 to Q9, on made-up series whose answers are planted."""

from functools import cache
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest

from lm_dynamics.analyses.acquisition import ACQUISITION
from lm_dynamics.analyses.carriers import CARRIERS
from lm_dynamics.analyses.reading.tables import READING
from lm_dynamics.analyses.windows.tables import WINDOW_CURVES, WINDOW_LAYERS
from lm_dynamics.api.results import Results
from lm_dynamics.core.outputs import METRICS, WORDS
from lm_dynamics.core.tables import write_tables
from lm_dynamics.measures.windows import Windows
from lm_dynamics.pipeline.claims import NOT_TESTABLE
from lm_dynamics.study.comparison import claim_tables, read_comparison
from lm_dynamics.study.verdicts import GATES, ONSET, PARTS, judge, run_statistics
from tests.study.conftest import STEPS, whole
from tests.study.test_questions import series

DISTANCES = np.arange(1.0, 33)
FREQUENCIES = np.geomspace(10**5, 10, 400).round().astype(int)
PLANTED = {
    "pos": {30: 0.2, 70: 0.5},
    "phases": (30, 120, 480),  # the steps at which likeness to each n-gram model peaks
    "exponent": {60: 0.1, 140: 1.1},
    "window": 1 / DISTANCES,
    "recall": {700: 0, 900: 3},
    "reading": {0: 0, 200: 0.02, 500: 0.01},
    "quirks": 0,  # the seed of each word's own lag, beyond that of its frequency
    "rare": 0.0,  # bits by which rare words are better predicted
    "gain": 0.1,
    "share": 0.7,
    "overlap": 0.1,
}


def architecture(seed, family=None, timescales=None, **changes):
    m, rng = PLANTED | changes, np.random.default_rng([seed, len(changes)])
    tables = series(seed, **{key: changes[key] for key in changes.keys() - PLANTED.keys()})

    def curve(name):
        return np.interp(STEPS * (1 + 0.002 * seed), list(m[name]), list(m[name].values()))

    def about(value):
        return value + 0.002 * rng.standard_normal()

    curves = {
        ("fixed_rank_cca", 1, "pos", ""): curve("pos"),
        ("fixed_rank_cca", 1, "pos", "untrained"): 0.1,
        ("fixed_rank_cca", 1, "pos", "misaligned"): 0.05,
        ("ngram_lead", None, "0", ""): np.log1p(STEPS),
        ("recall_gain", None, "", ""): curve("recall"),
        ("recall_gain", None, "", "other_tokens"): 0,
        ("recall_standard_error", None, "", ""): 0.05,
    }
    for order, peak in enumerate(m["phases"], 1):
        likeness = 0.9 - 0.01 * np.log(STEPS.clip(1) / peak / about(1)) ** 2
        curves["ngram_correlation", None, str(order), ""] = likeness * (STEPS > 0)
        curves["ngram_correlation", None, str(order), "unigram" if order > 1 else "permuted"] = 0.3
    metrics = [
        pd.DataFrame({"step": STEPS, "value": values}).assign(metric=a, layer=b, group=c, control=d)
        for (a, b, c, d), values in curves.items()
    ]
    metrics = pd.concat([tables[METRICS.file], *metrics]).astype({"layer": float})
    state = "block" if family else "cell"
    key = {"site": state, "layer": 1}
    exponents = np.append(curve("exponent"), curve("exponent")[0])
    layers = key | {"step": [*STEPS, 1000], "control": [""] * len(STEPS) + ["untrained"]}
    layers |= {"exponent": exponents, "exponent_low": exponents - 0.05}
    window = m["window"] * np.exp(0.02 * rng.standard_normal(len(DISTANCES)))
    quirks = np.random.default_rng(m["quirks"]).normal(0, 0.1, 400) + rng.normal(0, 0.03, 400)
    words = {
        "word": [f"word{n}" for n in range(400)],
        "frequency": FREQUENCIES,
        "length": 4,
        "learned_at": np.exp(6.5 - 0.02 * np.log(FREQUENCIES) ** 2 + quirks),
        "outcome": "learned",
        "last": about(8) - m["rare"] * (FREQUENCIES < 200),
    }
    gains = curve("reading") + 0.0001 * rng.standard_normal(len(STEPS))
    fits = {"step": STEPS, "gain": gains, "control": 0.0}
    carried = {"kind": ["heads" if family else "units", "directions"], "random_share": 0.2}
    carried |= {"gain": about(m["gain"]), "share": about(m["share"])}
    model = {"cell": None if family else "lstm", "family": family, "timescales": timescales}
    tables["summary.json"] |= {"state": state, "recurrent": not family, "cell": family or "lstm"}
    tables["summary.json"]["trained_with"]["model"] = model
    return tables | {
        METRICS.file: metrics.assign(tokens=1000 * metrics["step"]),
        **whole(WINDOW_LAYERS, layers | {"exponent_high": exponents + 0.05}),
        **whole(
            WINDOW_CURVES,
            key | {"step": 1000, "control": "", "distance": DISTANCES, "window": window},
        ),
        **whole(ACQUISITION, words),
        WORDS.file: whole(WORDS, {"step": STEPS})[WORDS.file].assign(surprisal=1.0),
        **whole(READING, fits | dict.fromkeys(["ci_low", "lead_low"], gains - 0.004)),
        **whole(CARRIERS, carried | {"overlap": [np.nan, m["overlap"]]}),
    }


def statistics_of(names, **changes):
    """Of three seeds, for these parts alone."""
    parts = {name: PARTS[name] for name in names}
    gates = {gate: GATES[gate] for part in parts.values() for gate in ("gate-ngram", *part.gates)}
    with patch.dict(PARTS, parts, clear=True), patch.dict(GATES, gates, clear=True):
        return pd.concat(run_statistics(Results(architecture(n, **changes))) for n in range(3))


@cache
def plain_lstm():
    return statistics_of(["Q5d", "Q5e", "Q8a", "Q8b"]).assign(model="plain")


def answers(names, **changes):
    both = [statistics_of(names, **changes).assign(model="it"), plain_lstm()]
    return judge(pd.concat(both), {"it": "plain"})["questions.csv"].set_index("part")


def test_planted_answers_are_found_in_a_transformer():
    expected = {
        "Q5a": ("part of speech first", 2),  # step 200 against step 50
        "Q5b": ("the unigram phase first", 2),  # neither 120 nor 480 is a snapshot's step
        "Q5c": ("the bigram phase first", 2),
        "Q6c": ("the window's shape later", -1),
        "Q6d": ("the window's shape first", 3),
        "Q6e": ("the window's shape first", 3),
        "Q7b": ("more than random ones", 0.5),
        "Q7c": ("more than random ones", 0.5),
    }
    worded = {"Q5d": "the same order", "Q5e": "the same order", "Q6b": "a power law"}
    worded |= {"Q6a": "the window's shape first", "Q9a": "it peaks"}
    rows = answers([*expected, *worded, "Q7a", "Q8a"], family="llama")
    assert rows["verdict"].to_dict() == worded | {name: each[0] for name, each in expected.items()}
    for part, (_, value) in expected.items():
        assert rows["value"][part] == pytest.approx(value, abs=0.15), part
    assert rows["value"]["Q9a"] == pytest.approx(-0.01, abs=0.001)
    assert set(rows["reason"]) == {""}  # its seeds are real ones


@pytest.mark.parametrize(
    ("part", "changes", "answer"),
    [
        ("Q5a", {"pos": {700: 0.2, 900: 0.5}}, "part of speech later"),
        ("Q5a", {"readout": {0: 0.2}}, NOT_TESTABLE),
        ("Q5b", {"phases": (120, 30, 480)}, "the unigram phase later"),
        ("Q5c", {"phases": (30, 120, 130)}, "at the same time"),
        ("Q5c", {"phases": (30, 900, 2000)}, NOT_TESTABLE),
        ("Q5d", {"quirks": 1}, "the same order"),  # frequency alone gives that
        ("Q5e", {"quirks": 1}, "another order"),
        ("Q6b", {"window": np.exp(-DISTANCES / 5)}, "an exponential"),
        ("Q6b", {"exponent": {0: 0.1, 1000: 0.2}}, NOT_TESTABLE),
        ("Q6c", {"exponent": {0: 3, 10: 4, 30: 1}}, "the window's shape first"),  # as in an LSTM
        ("Q6e", {"recall": {0: 0, 1000: 0.05}}, NOT_TESTABLE),
        ("Q7a", {"share": 0.22}, "no more than random ones"),
        ("Q7a", {"share": np.nan}, NOT_TESTABLE),
        ("Q7c", {"overlap": 0.8}, "inconclusive"),
        ("Q8a", {"rare": 0.2}, "they help"),
        ("Q8a", {"rare": -0.2}, "they hurt"),
        ("Q8a", {"gain": 0.2}, "they make no difference"),
        ("Q8b", {"gain": 0.2}, "they help"),
        ("Q8b", {"gain": 0.05}, "they hurt"),
        ("Q9a", {"reading": {0: 0, 1000: 0.02}}, "it goes on rising"),
        ("Q9a", {"reading": {0: 0, 200: 0.02}}, "it levels off"),
        ("Q9a", {"reading": {0: 0, 200: 0.003}}, NOT_TESTABLE),
        ("Q9a", {"perplexity": 200, "family": "mamba2"}, NOT_TESTABLE),
    ],
)
def test_other_series_give_other_answers(part, changes, answer):
    assert answers([part], **changes)["verdict"][part] == answer


@pytest.mark.parametrize("time_constant", [2, 6, 12, 40])
def test_the_shape_is_numpys_ratio_of_errors_and_agrees_with_better_fit(time_constant):
    tables = architecture(0, window=np.exp(-DISTANCES / time_constant) / DISTANCES**0.5)
    curves = np.append(1, tables[WINDOW_CURVES.file]["window"])[None]
    (better,) = Windows(curves, np.stack([curves] * 2), curves).table()["better_fit"]
    value = PARTS["Q6b"].measure(Results(tables)).value
    assert (value > 0) == (better == "power_law")
    logs, weights = np.log(curves[0, 1:]), (curves[0, 1:] > 1e-5) * DISTANCES**-0.5
    errors = [
        np.polyfit(x, logs, 1, w=weights, full=True)[1] for x in (DISTANCES, np.log(DISTANCES))
    ]
    assert value == pytest.approx(np.log2(errors[0] / errors[1]).item(), abs=1e-4)


def test_a_pretrained_transformer_is_judged_by_its_heads_and_directions():
    tables = architecture(0, "gpt2")
    tables["summary.json"] |= {"trained_with": None, "trained_to": None}
    rows = run_statistics(Results(tables)).set_index("part").loc[["Q7b", "Q7c"]]
    assert (set(rows["kind"]), set(rows["unmet"])) == ({"not recurrent"}, {""})


def test_an_onset_is_kept_in_steps_and_tokens_unless_its_gate_is_unmet():
    rows = run_statistics(Results(architecture(0, simple={0: 0.5, 100: 0.58})), with_onsets=True)
    onsets = rows[rows["part"] == ONSET].set_index("item")[["value", "control"]]
    assert onsets.loc["recall"].tolist() == pytest.approx([800, 800_000])
    assert onsets.loc["agreement with an adjacent subject"].isna().all()


def test_a_comparison_finds_the_plain_lstm_of_each_other_model(tmp_path):
    models = {"plain": {}, "set": {"timescales": [[3, 4], None]}, "llama": {"family": "llama"}}
    for name, changes in models.items():
        write_tables(tmp_path / name, architecture(0, **changes))
    labels = {tmp_path / name: name for name in models}
    rows = claim_tables(read_comparison(list(labels), labels))["questions.csv"]
    asked = rows.groupby("part")["model"].agg(set)
    assert (asked["Q8a"], asked["Q5d"]) == ({"set"}, {"set", "llama"})


def test_a_question_that_a_run_and_its_analysis_both_answer_has_one_seed(tmp_path):
    analysis = architecture(0)
    run = {METRICS.file: analysis[METRICS.file], "config.yaml": {"seed": 0}}
    run["summary.json"] = {"kind": "training", "level": "word", "cell": "lstm"}
    for name, tables in (("run", run), ("analysis", analysis)):
        write_tables(tmp_path / name, tables)
    labels = dict.fromkeys(tmp_path.iterdir(), "it")
    rows = claim_tables(read_comparison(list(labels), labels))["questions.csv"]
    assert rows.set_index("part")["seeds"]["Q5b"] == 1
