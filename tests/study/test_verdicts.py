import numpy as np
import pandas as pd
import pytest
from scipy import stats

from lm_dynamics import Results
from lm_dynamics.core.tables import write_tables
from lm_dynamics.measures.statistics import Estimate, estimate, estimate_difference
from lm_dynamics.pipeline.claims import Above, Below, Sign, Within, seeds_to_settle
from lm_dynamics.study.comparison import claim_tables, read_comparison
from lm_dynamics.study.report import SECTION
from lm_dynamics.study.verdicts import GATES, PARTS, judge_alone

CLAIMS = [f"S{n}" for n in range(1, 5)] + [f"C{n}" for n in range(1, 10)]
COLUMNS = ["claim", "statistic", "value", "ci_low", "ci_high", "control", "published", "verdict"]


@pytest.mark.parametrize(
    ("rule", "interval", "verdict"),
    [
        (Above(0, 0.1), (0.2, 0.01, 0.39), "supported"),
        (Above(0, 0.1), (0.2, -0.01, 0.41), "inconclusive"),
        (Above(0, 0.1), (0.07, 0.02, 0.12), "inconclusive"),
        (Above(0, 0.1), (0.05, 0.04, 0.06), "not supported"),
        (Below(1, 0.95), (0.8, 0.7, 0.9), "supported"),
        (Below(1, 0.95), (0.9, 0.7, 1.1), "inconclusive"),
        (Below(1, 0.95), (1.0, 0.96, 1.04), "not supported"),
        (Within(0.1), (0, -0.05, 0.05), "supported"),
        (Within(0.1), (0, -0.5, 0.5), "inconclusive"),
        (Within(0.1), (-0.3, -0.4, -0.2), "not supported"),
    ],
)
def test_a_rule_reads_the_interval(rule, interval, verdict):
    assert rule(Estimate(*interval)) == verdict


def test_three_seeds_of_noise_seldom_support_a_claim():
    draws = np.random.default_rng(0).normal(size=(2000, 3))
    supported = np.mean([Above(0, 0)(estimate(seeds)) == "supported" for seeds in draws])
    assert 0.015 < supported < 0.035


@pytest.mark.parametrize(
    ("rule", "mean", "deviations"),
    [
        (Above(0, 0.1), 0.3, [0.3]),
        (Above(0, 0.1), 0.0, [0.12]),
        (Below(1, 0.95), 0.9, [0.1]),
        (Within(0.1), 0.03, [0.08]),
        (Within(0.1), -0.2, [0.1]),
        (Sign(0.5, "up", "down", "flat"), -1.0, [1.0]),
        (Sign(0.5, "up", "down", "flat"), 0.1, [0.5]),
        (Sign(0.02, "up", "down", "flat"), 0.05, [0.01, 0.05]),
    ],
)
def test_the_seeds_that_would_settle_it_do_so_in_simulated_studies(rule, mean, deviations):
    def share_settled(seeds):
        shape = len(deviations), 3000, seeds
        draws = np.random.default_rng(0).normal(size=shape) * np.reshape(deviations, (-1, 1, 1))
        if len(draws) == 1:
            test = stats.ttest_1samp(draws[0] + mean, 0, axis=1)
        else:
            test = stats.ttest_ind(draws[0] + mean, draws[1], axis=1, equal_var=False)
        ends = zip(*test.confidence_interval(), strict=True)
        return np.mean([rule(Estimate((a + b) / 2, a, b)) != "inconclusive" for a, b in ends])

    needed = int(seeds_to_settle(rule, mean, deviations, 3))
    assert share_settled(needed - 1) - 0.02 < 0.8 < share_settled(needed) + 0.02


def test_only_an_inconclusive_verdict_has_seeds_to_settle_it(judged, analysed):
    assert seeds_to_settle(Above(0, 0.1), 0.1, [0.2], 3) == np.inf  # it lies on the bound
    rows = judged([analysed(n, k=k) for n, k in enumerate((3, 4, 8))], claim="C7")
    needed = rows["seeds_to_settle"].dropna().to_dict()
    assert list(needed) == rows.index[rows["verdict"] == "inconclusive"].tolist()
    assert needed["C7-k"] == seeds_to_settle(Above(0, 0.5), 3, [7**0.5], 4)


def test_a_part_needs_the_seeds_of_the_check_that_it_rests_on(judged, analysed):
    rows = judged([analysed(n, long=x) for n, x in enumerate((0.02, 0.03, 0.07))], claim="C2")
    assert rows["reason"]["C2b"] == "C2-learned is inconclusive"
    assert rows["seeds_to_settle"]["C2b"] == rows["seeds_to_settle"]["C2-learned"] > 3


def test_a_difference_has_welchs_interval():
    a, b = [0.8, 0.9, 0.85], [0.5, 0.7, 0.65, 0.4]
    expected = stats.ttest_ind(a, b, equal_var=False).confidence_interval()
    assert estimate_difference(a, b) == pytest.approx((0.2875, *expected))


def test_the_interval_is_over_seeds(judged, analysed):
    row = judged([analysed(n, k=k) for n, k in enumerate((3, 4, 8))]).loc["C7-k"]
    margin = 4.302653 * np.sqrt(7 / 3)
    assert tuple(row[["value", "ci_low", "ci_high"]]) == pytest.approx((3, 3 - margin, 3 + margin))
    assert row["verdict"] == "inconclusive"


def test_every_gate_and_part_that_a_part_names_is_declared():
    assert {gate for part in PARTS.values() for gate in part.gates} == set(GATES)
    assert {name for part in PARTS.values() for name in part.rests_on} <= set(PARTS)


def test_the_overview_of_one_folder_has_a_verdict_in_every_row(analysed):
    cells = SECTION.listings[0](Results((tables := analysed(0)) | judge_alone(tables))).cells
    assert list(cells) == ["claim", "what it says", "verdict"]
    assert set(cells["verdict"]) == {"inconclusive", "not measured"}


@pytest.fixture
def saved(tmp_path):
    def save(*runs):
        folders = [tmp_path / f"run-{n}" for n in range(len(runs))]
        for folder, tables in zip(folders, runs, strict=True):
            write_tables(folder, tables)
        return folders

    return save


def test_folders_are_grouped_by_model_and_a_gru_finds_its_lstm(saved, analysed):
    lstm = [analysed(seed) for seed in range(3)]
    gru = [analysed(seed, cell="gru", short=0.9) for seed in range(3)]
    claims = claim_tables(read_comparison(saved(*lstm, *gru)))["claims.csv"].set_index("part")
    assert claims["model"]["C2a"] == "LSTM (3 runs)"
    assert claims["model"]["C9d"] == "GRU (3 runs)"
    assert claims["value"]["C9d"] == pytest.approx(0.2, abs=0.01)


def test_one_model_analysed_three_times_is_one_seed(saved, analysed):
    again = [analysed(0) for _ in range(3)]
    for seed, tables in enumerate(again):
        tables["config.yaml"]["seed"] = seed
    claims = claim_tables(read_comparison(saved(*again)))["claims.csv"].set_index("part")
    assert (claims["seeds"]["C2a"], claims["verdict"]["C2a"]) == (1, "inconclusive")


def test_a_model_that_stopped_short_is_no_seed(saved, analysed):
    runs = [analysed(seed) for seed in range(3)]
    runs[1]["summary.json"]["training_status"] = "interrupted"
    claims = claim_tables(read_comparison(saved(*runs)))["claims.csv"].set_index("part")
    assert claims["seeds"]["C2a"] == 2


def test_probes_that_an_analysis_repeats_are_not_counted_again(saved, trained, analysed):
    runs = []
    for seed in range(3):
        training, analysis = trained(seed), analysed(seed)
        training["summary.json"]["run_id"] = analysis["summary.json"]["training_run_id"] = (
            f"r{seed}"
        )
        runs += [training, analysis | {"metrics.csv": training["metrics.csv"]}]
    folders = saved(*runs)
    for chosen in (folders, folders[1::2]):
        claims = claim_tables(read_comparison(chosen))["claims.csv"]
        assert claims.query("part == 'S1a'")["seeds"].tolist() == [3]


@pytest.mark.parametrize(("seeds", "verdict"), [(1, "inconclusive"), (3, "supported")])
def test_lm_report_writes_every_claim(command, saved, trained, tmp_path, seeds, verdict):
    out = tmp_path / "out"
    assert command("report", *saved(*map(trained, range(seeds))), f"out={out}")[0] == 0
    claims = pd.read_csv(out / "claims.csv")
    assert list(claims.columns[:8]) == COLUMNS
    assert claims["claim"].unique().tolist() == CLAIMS
    by_paper = claims.groupby(claims["claim"].str[0])["verdict"].agg(set).to_dict()
    assert by_paper == {"S": {verdict}, "C": {"not measured"}}
    assert "keeps rising" in (out / "report.html").read_text("utf-8")
    assert (out / "figures" / "claim_verdicts.pdf").exists() == (seeds == 3)
