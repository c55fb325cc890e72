"""Who learns what when, on planted curves, and what a comparison says of its models."""

from itertools import combinations, product

import pandas as pd
import pytest

from lm_dynamics import Results
from lm_dynamics.core.metrics import Row, rows_table
from lm_dynamics.core.tables import write_tables
from lm_dynamics.report.pools import ahead
from lm_dynamics.study.comparison import read_comparison
from lm_dynamics.study.page import compared_contents, write_comparison
from tests.conftest import ROOT

STORED = ROOT / "tests" / "release" / "v2"


@pytest.fixture
def run(tmp_path):
    """At one step its loss falls and it learns POS. It never learns topic."""

    def write(cell, seed, falls_at, tokens_a_step, perplexity=100):
        def rows(step):
            loss = Row("train_loss", 3.0 if step >= falls_at else 6.0)
            pos = Row("fixed_rank_cca", 0.6 if step >= falls_at else 0.2, 0, "pos")
            flat = [("topic", ""), *product(["pos", "topic"], ["untrained", "misaligned"])]
            return [loss, pos, *(Row("fixed_rank_cca", 0.2, 0, *key) for key in flat)]

        steps = range(0, 101, 10)
        summary = {"cell": cell, "level": "word", "valid_perplexity": perplexity, "widths": [8]}
        tables = {
            "metrics.csv": pd.concat(rows_table(rows(s), s, s * tokens_a_step) for s in steps),
            "summary.json": {"kind": "training", **summary},
            "config.yaml": {"seed": seed, "model": {"cell": cell}},
        }
        write_tables(folder := tmp_path / f"{cell}-{seed}", tables)
        return folder

    return write


def compared(folders):
    contents = compared_contents(read_comparison(folders))
    return {each.measure: each for each in contents.findings}, contents


def test_the_model_that_needs_fewer_tokens_is_first_even_if_it_needs_more_steps(run, legible):
    lstms = [run("lstm", n, step, 100, 90 + n) for n, step in enumerate([40, 50, 50, 70])]
    others = [run("llama", n, step, 1000, 80 + n) for n, step in enumerate([10, 20, 20, 30])]
    findings, contents = compared([*lstms, *others])
    first, best = findings["learns_first"], findings["best_predictor"]
    assert first.clear and first.sentence.startswith("LSTM is first on POS similarity")
    assert "(5k tokens [4k to 7k] against 20k tokens [10k to 30k])" in first.sentence
    assert best.clear and best.value == 81.5 and best.sentence.startswith("Transformer")
    assert not findings["ends_highest"].clear
    drawn = {plot.name: (rows, figure) for plot, rows, figure in contents.figures()}
    rows = drawn["compared_timeline"][0].set_index(["measure", "model"])
    assert rows.loc["training loss", ["median", "low", "high"]].to_numpy().tolist() == [
        *([5000, 4000, 7000], [20_000, 10_000, 30_000])
    ]
    assert rows.loc["topic similarity", "gaining"].tolist() == [0, 0]
    assert drawn["compared_learning"][0].groupby("model")["x"].max().tolist() == [10_000, 100_000]
    legible({name: figure for name, (_, figure) in drawn.items()})


def test_no_model_is_first_if_their_seeds_overlap(run):
    lstms = [run("lstm", n, step, 100) for n, step in enumerate([10, 10, 60])]
    findings, _ = compared([*lstms, *(run("gru", n, 50, 100) for n in range(3))])
    assert findings["learns_first"].value == 0 and not findings["learns_first"].clear


@pytest.mark.parametrize("seeds", [1, 3, 4, 5])
def test_by_chance_a_model_is_clearly_ahead_5_percent_of_the_time_or_less(seeds):
    ranks = range(2 * seeds)
    deals = [{"a": a, "b": [n for n in ranks if n not in a]} for a in combinations(ranks, seeds)]
    verdicts = [verdict for deal in deals if (verdict := ahead(deal))]
    assert len(verdicts) == 2
    assert all(is_enough == (2 / len(deals) <= 0.05) for _, is_enough in verdicts)


def test_a_poor_third_model_does_not_make_a_lead_over_the_second_clear():
    assert ahead({"a": [7, 8, 9], "b": [4, 5, 6], "c": [0] * 20}) == ("a", False)


@pytest.mark.parametrize(("ours", "leader"), [(20.0, "LSTM uses"), (9.0, "overlap")])
def test_effective_contexts_are_compared_in_words(ours, leader, tmp_path):
    for name, reach, per_word in (("analysis", ours, 1), ("transformer_analysis", 24.0, 3)):
        tables = Results.read(STORED / name).tables
        kept = {file: tables[file] for file in ("summary.json", "config.yaml", "context.csv")}
        kept["summary.json"]["tokens_per_word"] = per_word
        planted = {"effective_context": reach, "ci_low": reach - 3, "ci_high": reach + 3}
        kept["effective_context.csv"] = tables["effective_context.csv"].assign(**planted)
        write_tables(tmp_path / name, kept)
    findings, _ = compared([tmp_path / "analysis", tmp_path / "transformer_analysis"])
    assert leader in findings["most_context"].sentence
    assert findings["effective_context"].value == 8


def test_the_page_names_and_sizes_its_models_and_has_their_methods(tmp_path, no_pictures):
    folders = [STORED / "analysis", STORED / "transformer_analysis"]
    page = write_comparison(folders, tmp_path).read_text()
    assert "Comparison of LSTM and recorded_transformer" in page
    assert "2 x 8 gpt2, 300 tokens" in page and "50000" not in page.replace(",", "")
    methods = page.split('<section id="methods">')[1]
    assert "AdamW at a learning rate of 0.006" in methods and "analysis.trials=10" in methods
