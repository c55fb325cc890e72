"""Different architectures on common axes, from the stored analyses of an LSTM and a transformer."""

import numpy as np
import pytest

from lm_dynamics import Results
from lm_dynamics.analyses.timescales.compared import remaining
from lm_dynamics.core.tables import write_tables
from lm_dynamics.study.comparison import read_comparison
from lm_dynamics.study.page import compared_contents
from tests.conftest import ROOT

STORED = ROOT / "tests" / "release" / "v2"
KEPT = ("summary.json", "config.yaml", "curves.npz", "conditions.csv", "condition_curves.npz")


@pytest.fixture
def compare(tmp_path):
    def contents(**analyses):
        for name, tables in analyses.items():
            tables["config.yaml"]["checkpoint"] = name
            write_tables(tmp_path / name, tables)
        return compared_contents(read_comparison([tmp_path / name for name in analyses]))

    return contents


def planted(folder, per_word=1):
    """Every unit's difference falls by 3% of its start with each word that is read."""
    stored = Results.read(STORED / folder)
    tables = {name: stored.tables[name] for name in KEPT}
    tables["summary.json"]["tokens_per_word"] = per_word
    curves = tables["curves.npz"]
    words = np.maximum(curves["positions"] + 1, 0) / per_word
    for name in (name for name in curves if name.startswith("difference")):
        curves[name] = np.outer(1 + np.arange(len(curves[name])), 1 - 0.03 * words)
    return tables


def top_areas(contents):
    return [finding for finding in contents.findings if finding.measure == "top_area"]


def test_one_memory_in_words_is_one_curve_whatever_the_tokens(compare, legible):
    contents = compare(lstm=planted("analysis"), gpt=planted("transformer_analysis", 2.4))
    drawn = {plot.name: (rows.query("control == ''"), f) for plot, rows, f in contents.figures()}
    by_depth, by_distance = (drawn[f"side_by_side_{name}"][0] for name in ("depth", "distance"))
    # 12 tokens of 2.4 to a word hold 5 whole words.
    expected = by_depth["measure"].map({"Mean area": 1 - 0.03 * 3, "Mean retained": 1 - 0.03 * 5})
    np.testing.assert_allclose(by_depth["mean"], expected)
    assert by_depth["x"].tolist() == [0.5, 1] * 4
    assert by_distance["x"].tolist() == list(range(1, 6)) * 4
    np.testing.assert_allclose(by_distance["mean"], 1 - 0.03 * by_distance["x"])
    assert [each.value for each in top_areas(contents)] == pytest.approx([0.91] * 2)
    assert all(f"{each.control:.2f}" in each.sentence for each in top_areas(contents))
    assert "cell states in LSTM and block outputs in gpt" in contents.findings[0].sentence
    legible({name: figure for name, (_, figure) in drawn.items()})


@pytest.mark.parametrize("untrained", [False, True])
def test_over_its_own_window_a_word_models_area_is_that_of_its_table(untrained):
    run = Results.read(STORED / "analysis")
    areas = run.layers.set_index("condition")["mean_area"]
    expected = areas["untrained" if untrained else run.summary["condition"]]
    np.testing.assert_allclose(remaining(run, 12, untrained).mean(), expected, rtol=1e-4)


def test_only_different_architectures_are_put_side_by_side(compare):
    assert not top_areas(compare(a=planted("analysis"), b=planted("analysis")))


def test_a_model_that_was_trained_elsewhere_is_labelled_by_its_checkpoint(compare):
    contents = compare(ours=planted("analysis"), theirs=planted("transformer_analysis"))
    labels = [pool.label for pool in contents.subject.pools]
    assert labels == ["LSTM", "theirs"]
