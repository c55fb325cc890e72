"""The report of a deep transformer."""

import copy
import re

import numpy as np
import pytest

from lm_dynamics import Results, load
from lm_dynamics.analyses import ANALYSES
from lm_dynamics.analyses.timescales.depth import memory_by_depth
from lm_dynamics.analyses.timescales.figures import sorted_curves
from lm_dynamics.report import explorer
from lm_dynamics.report.page import Frame, render_page
from lm_dynamics.report.saving import Picture
from tests.conftest import LITTLE_FUNCTION, contents, drawn, findings

LAYERS = 9


@pytest.fixture(scope="module")
def transformer(analysed_files, make_hf, toy_text, wired_model):
    probes = {"tagger_steps": 5, "tagger_width": 8, "words": 800, "taggers": ["topic"]}
    return analysed_files(
        load(*make_hf("llama", num_hidden_layers=LAYERS, tokens=300)),
        layer=4,
        resamples=0,
        compare=wired_model,
        passages=2,
        data={"path": toy_text},
        probes=probes | {"concentration_tokens": 2000},
        **LITTLE_FUNCTION,
    )


@pytest.fixture(scope="module")
def figures(transformer):
    return {plot.name: figure for plot, _, figure in contents(transformer).figures()}


def test_the_summary_by_depth_follows_the_windows_and_holds_the_tables_means(transformer):
    said = contents(transformer).findings
    assert said[0].measure == "window_exponent"
    assert next(f.measure for f in said if f.analysis != "windows") == "excess_gain_with_depth"
    _, rows = drawn(transformer, memory_by_depth)
    means = (
        transformer["conditions.csv"].groupby(["condition", "layer"])[["area", "retained"]].mean()
    )
    np.testing.assert_allclose(rows["mean"], means.melt()["value"])


def test_four_layers_are_drawn_with_the_studied_one_among_them(figures, legible):
    titles = [ax.get_title("left") for ax in figures["sorted_curves"].axes]
    assert titles == ["Layer 0", "Layer 4", "Layer 5", "Layer 8"]
    assert not [name for name, figure in figures.items() if figure.get_figwidth() >= 9]
    assert "fixed_rank_cca" not in figures  # one step would be drawn as single dots
    legible(figures)


def test_every_layers_similarity_is_drawn_by_depth(transformer, figures):
    rows = transformer["metrics.csv"].query("metric == 'fixed_rank_cca' and control == ''")
    line = figures["similarity_by_depth"].axes[0].lines[0]
    assert line.get_xydata().tolist() == rows[["layer", "value"]].values.tolist()
    assert len(rows) == LAYERS + 1


def test_the_page_speaks_of_nothing_that_a_transformer_lacks(transformer, tmp_path, prose):
    results = Results(transformer)
    pictures = {
        plot.name: Picture(b"", b"", (1, 1), caption=plot.caption(rows, results))
        for plot, rows, _ in contents(transformer).figures()
    }
    page = render_page(Frame("", "", [], []), contents(transformer), pictures)
    (tmp_path / "page.html").write_text(page, "utf-8")
    text = prose(tmp_path / "page.html")
    lacks = r".{0,50}\b(?:gate|cell|controller|integrator|projection|connection|nan|None)"
    reason = results.about.left_out["connectivity"]
    assert not re.findall(lacks, text.replace(reason, ""))
    assert "Of the 9 layers, only 0, 4, 5 and 8 are drawn." in text and "at the mean" in text
    assert reason in text and "step 0" not in text.lower()
    assert (
        {"C1", "C2"} <= set(results.claims.query("seeds > 0").claim) <= {f"C{n}" for n in "12345"}
    )


@pytest.mark.parametrize(
    ("slope", "noise", "side"),
    [(0.03, 0.01, ""), (0.05, 0.01, "larger"), (0.01, 0.01, "smaller"), (0.05, 1.0, "")],
)
def test_a_rise_with_depth_is_clear_only_if_the_control_lacks_it(transformer, slope, noise, side):
    tables, signs = copy.deepcopy(transformer), np.resize([1, -1], 10)
    for n in range(LAYERS):
        areas = 0.1 + slope * n + noise * signs * (-1) ** (n == 0) - 0.001 * np.sign(slope - 0.03)
        tables["curves.npz"][f"area_{n}"] = areas
        tables["condition_curves.npz"][f"untrained_area_{n}"] = np.full(10, 0.1 + 0.03 * n)

    def rise_and_gaps():
        said = findings(tables, "timescales")
        return said["excess_gain_with_depth"], said.get("layers_unlike_untrained")

    assert not any(each.clear for each in rise_and_gaps())  # its weights are random
    assert all(("may be chance" in each.sentence) == bool(side) for each in rise_and_gaps())
    tables["summary.json"]["order_gain"] = 1
    rise, gaps = rise_and_gaps()
    assert rise.value == pytest.approx(8 * (slope - 0.03)) and gaps.value == 7 * bool(side)
    assert rise.clear == gaps.clear == bool(side) == (f"{side} in layers 2 to 8" in gaps.sentence)
    del tables["condition_curves.npz"]
    rise, gaps = rise_and_gaps()
    assert not rise.clear and gaps is None and "analysis.untrained=true" in rise.sentence


def test_a_deep_recurrent_model_is_also_summed_up_by_depth(analysed_files, make_model):
    settings = {"untrained": False, "connectivity": False, "passages": 0, "function": ()}
    tables = analysed_files(make_model("rnn_relu", widths=(4,) * 6), **settings)
    assert "retained_in_top_layer" in findings(tables) and "onset_gap" not in findings(tables)
    assert drawn(tables, sorted_curves)[1]["layer"].nunique() == 4


def test_the_explorer_shows_subwords_as_text_and_leaves_out_layers_of_a_large_model(
    transformer, toy_text, monkeypatch
):
    data = explorer.explorer_data(Results(transformer), ANALYSES)
    tokens = transformer["activation_tokens.jsonl"][0]
    assert "Ġthe" in tokens and len(data["tokens"]) == len(tokens)
    assert len(data["layers"]["unit"]) == LAYERS
    story = (toy_text / "story-00.txt").read_text().replace("\n\n", "\n")
    assert data["tokenGap"].join(data["tokens"]).strip() in story
    monkeypatch.setattr(explorer, "_MOST_UNITS", 100)
    data = explorer.explorer_data(Results(transformer), ANALYSES)
    assert list(data["layers"]["unit"]) == ["0", "4", "5", "8"]
    assert "only layers 0, 4, 5" in data["limits"]


def test_a_character_in_several_tokens_is_shown_once(make_hf):
    model = load(*make_hf())
    pieces = model.tokenizer.readable(model.tokenize("the 時é"))
    assert pieces[-6:] == [" ", "", "", "時", "", "é"]
