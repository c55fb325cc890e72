"""Made-up folders, as plain numbers, in which every claim holds until a test changes one."""

from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest

from lm_dynamics.analyses.ablation.tables import ABLATION
from lm_dynamics.analyses.timescales.tables import (
    CONDITION_COMPARISON,
    CONDITIONS,
    CORRELATIONS,
    LAYERS,
)
from lm_dynamics.api.results import Results
from lm_dynamics.core.outputs import METRICS
from lm_dynamics.study.verdicts import PARTS, judge, run_statistics
from tests.report.conftest import legible, prose  # noqa: F401

STEPS = np.array([0, 10, 30, 60, 100, 200, 300, 400, 500, 600, 700, 800, 900, 1000])
RHO = "gradient_frequency_correlation"
# Each curve is given by its corners: {step: value}.
CURVES = {
    (RHO, "all", ""): {0: 0, 1000: 0.6},
    (RHO, "closed", ""): {0: 0, 60: 0.5},
    (RHO, "open", ""): {0: 0, 1000: 0.6},
    **{(RHO, group, "decoder_row"): {0: 0} for group in ("all", "closed", "open")},
    ("gradient_concentration", "all", ""): {0: 0.11, 1000: 0.13},
    **{
        (metric, tagger, control): corners
        for metric in ("fixed_rank_cca", "svcca", "pwcca", "cka")
        for tagger, real in (("pos", {0: 0.2, 100: 0.5, 1000: 0.4}), ("topic", {0: 0.1, 1000: 0.3}))
        for control, corners in (("", real), ("untrained", {0: 0.2}), ("misaligned", {0: 0.05}))
    },
}
MAP = {
    "cell": "lstm",
    "level": "word",
    "z": 3,
    "onset": (0.74, 0.37),
    "short": 0.7,
    "long": 0.13,
    "second_text": 0.82,
    "position": 0.83,
    "shuffled": 0.9,
    "reset": 90,  # of 100 units, those with timescale 0 after a full stop
    "quick": 50,  # and in the main condition
    "slower": 6,  # long units that are slower with replaced context
    "faster": 1,
    "projection_r": 0.31,
    "targets_short": 0.2,
    "k": 5,
    "core_short": 0.0,
    "core_long": 0.6,
    "core_distance": 1.5,
    "slow_distance": 0.7,
    "slow_group": "integrator",
    "controller_rank": 1,
    "slow_rank": 2,
    "matched_groups": 100,
    "fixed_groups": 100,
    "ablation_verdict": "hurts more than matched groups",
    "d": 1,  # times the published value
}


def whole(table, rows):
    """`rows` with every column that `table` declares. Those that no claim reads are empty."""
    return {table.file: pd.DataFrame(rows).reindex(columns=table.names)}


def training_tables(seed, curves=None, cut=500, schedule="plateau", status="finished", noise=0.001):
    rng, rows = np.random.default_rng(seed), []
    for (metric, group, control), corners in (CURVES | (curves or {})).items():
        if corners is not None:
            values = np.interp(STEPS, list(corners), list(corners.values()))
            values *= 1 + noise * rng.standard_normal(len(STEPS))
            for layer, curve in ((1, values), (0, values[::-1])):  # only the top one counts
                rows += [
                    (s, metric, layer, group, control, v) for s, v in zip(STEPS, curve, strict=True)
                ]
    rows += [(step, "rate_cut", None, "", "", 5.0) for step in ([cut, 900] if cut else [])]
    columns = ["step", "metric", "layer", "group", "control", "value"]
    return {
        **whole(METRICS, pd.DataFrame(rows, columns=columns)),
        "summary.json": {
            "kind": "training",
            "status": status,
            "level": "word",
            "widths": [100, 100],
            "probes": {"words": 1},
        },
        "config.yaml": {
            "seed": seed,
            "model": {"cell": "lstm"},
            "optimizer": {"schedule": schedule},
        },
    }


def _units(condition, quick, long=()):
    """A hundred units: `quick` have timescale 0, and the others 4, but for `long`."""
    half_time = np.where(np.arange(100) < quick, 0.5, 4.5)
    half_time[list(long)] = 9.5
    return pd.DataFrame(
        {
            "condition": condition,
            "layer": 1,
            "unit": range(100),
            "timescale": np.floor(half_time),
            "area": half_time / 25,
            "ci_low": half_time - 1,
            "ci_high": half_time + 1,
            "speed": np.select([half_time < 3, half_time < 7], ["short", "medium"], "long"),
            "slow_rank": 1.0,
        }
    )


def analysis_tables(seed, **changes):
    m, rng = MAP | changes, np.random.default_rng(seed)

    def about(value):
        return value + 0.002 * rng.standard_normal()

    def shares(short, long=0.1):
        return None if short is None else {"share_short": about(short), "share_long": about(long)}

    def distance(ratio):
        test = {"units": [1, 2], "chance_distance": 2, "p": 0.5}
        return ratio and test | {"mean_distance": 2 * about(ratio)}

    def group(short, long=0.1):
        sizes = {"units": 0 if short is None else 5, "mean_half_time": 1, "mean_area": 0.1}
        return sizes | (shares(short, long) or {"share_short": None, "share_long": None})

    layers = [
        {"condition": "conjunction", "layer": 0, "onset_r": about(m["onset"][0]), **shares(1, 0)},
        {"condition": "conjunction", "layer": 1, "onset_r": about(m["onset"][1])}
        | shares(m["short"], m["long"]),
        *({"condition": "untrained", "layer": n, "onset_r": 0.5, **shares(1, 0)} for n in (0, 1)),
    ]
    agreements = [
        {"condition": name, "reference": reference, "layer": 1, "measure": measure, "r": about(r)}
        for name, reference, r in (
            ("second_text", "conjunction", m["second_text"]),
            ("position", "conjunction", 0.0),  # the claim is about the second text
            ("second_text_position", "second_text", m["position"]),
            ("shuffled", "conjunction", m["shuffled"]),
            ("untrained", "conjunction", 0.0),
        )
        for measure in ("half_time", "area")
    ]
    conditions = [
        _units("conjunction", m["quick"], range(100 - m["slower"], 100)),
        _units("shuffled", m["quick"], range(80 - m["faster"], 80)),
        _units("sentence", m["reset"]),
    ]
    correlations = [
        {"layer": 1, "x": "strong_projections", "y": y, "r": about(m["projection_r"])}
        for y in ("timescale", "area")
    ]
    ablations = [
        {"group": group, "tokens": tokens}
        | dict.fromkeys(["rank", "fixed_rank"], rank if tokens == hurt else 50)
        | {"matched_groups": m["matched_groups"], "matched_verdict": m["ablation_verdict"]}
        | {"cohens_d": about(m["d"] * d)}
        for group, rank, hurt, ds in (
            ("controller", m["controller_rank"], "all", (-4.85, 0.67)),
            (m["slow_group"], m["slow_rank"], "final", (2.5, -0.34)),
        )
        for tokens, d in zip(("all", "final"), ds, strict=True)
    ]
    connectivity = {
        **dict.fromkeys(["layer", "strong_projections", "pairs", "edges"], 1),
        **{key: [] for key in ("gates", "counts", "controllers", "integrators", "slowest")},
        "z": m["z"],
        "z_chosen": False,
        "core": {"k": m["k"], "null_k": [1, 2, 2, 3], "size": 5, "p": 0.2},
        "layer_timescales": group(m["short"], m["long"]),
        "controller_timescales": group(m["core_short"], m["core_long"]),
        "most_projecting": {"unit": 0, "count": 5, "targets": []}
        | {"target_timescales": group(m["targets_short"])},
        "periphery_test": distance(m["core_distance"]),
        "integrator_test": distance(m["slow_distance"]),
    }
    summary = {key: m[key] for key in ("cell", "level", "z")} | {
        "kind": "analysis",
        "condition": "conjunction",
        "conditions": ["conjunction", "untrained"],
        "window": [-10, 24],
        "short_below": 3,
        "long_from": 7,
        "warmup_tokens": 100,
        "normalisation_tokens": 2000,
        "layers": [],
        "widths": [100, 100],
        "layer": 1,
        "resamples": 200,
        "connectivity": connectivity,
        "ablation": {"layer": 1, "passages": 4, "passage_tokens": 100, "groups": {}},
        "trained_with": {"seed": seed, "model": {"cell": m["cell"]}},
    }
    return {
        "summary.json": summary,
        "config.yaml": {"seed": 0, "checkpoint": f"run-{seed}/checkpoints/best.ckpt"},
        **whole(LAYERS, layers),
        **whole(CONDITION_COMPARISON, agreements),
        **whole(CONDITIONS, pd.concat(conditions)),
        **whole(CORRELATIONS, correlations),
        ABLATION.file: pd.DataFrame(ablations)
        .reindex(columns=ABLATION.names)
        .assign(fixed_groups=m["fixed_groups"]),
    }


@pytest.fixture
def trained():
    return training_tables


@pytest.fixture(scope="session")
def analysed():
    return analysis_tables


@pytest.fixture(scope="session")
def judged():
    """The rows of claims, checks and questions by part, for these runs as the seeds of one model.

    `lstm` holds the statistics of the runs that a GRU is compared with.
    """

    def run(runs, lstm=(), claim=None):
        """With a `claim`, only its parts are measured, and those that they rest on."""
        parts = [part for part in PARTS.values() if claim in (None, part.claim)]
        names = {"C2a", *(name for part in parts for name in (part.name, *part.rests_on))}
        with patch.dict(PARTS, {n: part for n, part in PARTS.items() if n in names}, clear=True):
            tables = [run_statistics(Results(each)).assign(model="it") for each in runs]
        tables += [each.assign(model="other") for each in lstm]
        verdicts = judge(pd.concat(tables), {"it": "other"})
        rows = pd.concat(table for table in verdicts.values() if "part" in table)
        return rows[rows["model"] != "other"].set_index("part")

    return run
