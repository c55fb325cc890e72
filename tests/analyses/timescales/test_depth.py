"""The report of a deep transformer, and of several architectures side by side."""

import copy
import re

import numpy as np
import pytest

from lm_dynamics import Results, load
from lm_dynamics.analyses.timescales import depth, side_by_side
from lm_dynamics.core.tables import write_tables
from lm_dynamics.report import explorer
from lm_dynamics.report.page import Frame, render_page
from lm_dynamics.report.saving import Picture
from lm_dynamics.report.writing import draw_figures, findings, sections_of
from lm_dynamics.study.comparison import read_comparison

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
    )


@pytest.fixture(scope="module")
def figures(transformer):
    return draw_figures(transformer)


def test_the_summary_by_depth_comes_first_and_holds_the_tables_means(transformer, figures):
    assert next(iter(figures)) == "memory_by_depth"
    assert findings(transformer)[0].startswith("Mean area goes from")
    means = transformer["conditions.csv"].groupby(["condition", "layer"])
    for ax, measure in zip(figures["memory_by_depth"].axes, ("area", "retained"), strict=True):
        for line, condition in zip(ax.lines, ("conjunction", "untrained"), strict=True):
            np.testing.assert_allclose(line.get_ydata(), means[measure].mean()[condition])


def test_four_layers_are_drawn_with_the_studied_one_among_them(figures, legible):
    titles = [ax.get_title("left") for ax in figures["sorted_curves"].axes]
    assert titles == ["Layer 0", "Layer 4", "Layer 5", "Layer 8"]
    assert max(figure.get_figwidth() for figure in figures.values()) < 9
    assert "fixed_rank_cca" not in figures  # one step would be drawn as single dots
    legible(figures)


def test_every_layers_similarity_is_drawn_by_depth(transformer, figures):
    rows = transformer["metrics.csv"].query("metric == 'fixed_rank_cca' and control == ''")
    line = figures["similarity_by_depth"].axes[0].lines[0]
    assert line.get_xydata().tolist() == rows[["layer", "value"]].values.tolist()
    assert len(rows) == LAYERS + 1


def test_the_page_speaks_of_nothing_that_a_transformer_lacks(transformer, figures, tmp_path, prose):
    results, picture = Results(transformer), Picture(b"", b"", (1, 1))
    page = render_page(
        Frame("", "", [], []), sections_of(results), results, dict.fromkeys(figures, picture)
    )
    (tmp_path / "page.html").write_text(page, "utf-8")
    text = prose(tmp_path / "page.html")
    assert not re.findall(
        r"\b(?:gate|cell|controller|integrator|projection|connection|nan|None)", text
    )
    assert "Of the 9 layers, only 0, 4, 5 and 8 are drawn." in text and "at the mean" in text
    assert "it needs recurrent weights" in text and "step 0" not in text.lower()
    assert (
        {"C1", "C2"} <= set(results.claims.query("seeds > 0").claim) <= {f"C{n}" for n in "12345"}
    )


@pytest.mark.parametrize(
    ("slope", "noise", "rise", "gaps"),
    [
        (0.03, 0.01, "no sign of learning", "In no layer"),
        (
            0.05,
            0.01,
            "is greater than the control's (difference +0.16",
            "larger in layers 2 to 8.",
        ),
        (
            0.01,
            0.01,
            "is smaller than the control's (difference −0.16",
            "smaller in layers 2 to 8.",
        ),
        (0.05, 1.0, "no sign of learning", "In no layer"),
    ],
)
def test_a_rise_with_depth_is_a_finding_only_if_the_control_lacks_it(
    transformer, slope, noise, rise, gaps
):
    tables, signs = copy.deepcopy(transformer), np.resize([1, -1], 10)
    for n in range(LAYERS):
        own = 0.1 + slope * n + noise * signs * (-1) ** (n == 0) - 0.001 * np.sign(slope - 0.03)
        tables["curves.npz"][f"area_{n}"] = own
        tables["condition_curves.npz"][f"untrained_area_{n}"] = np.full(10, 0.1 + 0.03 * n)
    assert "no sign of learning" in depth.findings(Results(tables))[0]  # its weights are random
    tables["summary.json"]["order_gain"] = 1
    first, second, _ = depth.findings(Results(tables))
    assert rise in first and gaps in second
    del tables["condition_curves.npz"]
    assert "says nothing of what was learned" in depth.findings(Results(tables))[0]


def test_the_explorer_shows_subwords_as_text_and_leaves_out_layers_of_a_large_model(
    transformer, toy_text, monkeypatch
):
    data = explorer.explorer_data(Results(transformer))
    tokens = transformer["activation_tokens.jsonl"][0]
    assert "Ġthe" in tokens and len(data["tokens"]) == len(tokens) and len(data["layers"]) == LAYERS
    story = (toy_text / "story-00.txt").read_text().replace("\n\n", "\n")
    assert data["tokenGap"].join(data["tokens"]).strip() in story
    monkeypatch.setattr(explorer, "_MOST_UNITS", 100)
    data = explorer.explorer_data(Results(transformer))
    assert list(data["layers"]) == ["0", "4", "5", "8"] and "only layers 0, 4, 5" in data["limits"]


def test_a_character_in_several_tokens_is_shown_once(make_hf):
    model = load(*make_hf())
    pieces = model.tokenizer.readable(model.tokenize("the 時é"))
    assert pieces[-6:] == [" ", "", "", "時", "", "é"]


@pytest.fixture
def compare(tmp_path):
    def write(**analyses):
        for name, tables in analyses.items():
            config = tables["config.yaml"] | {"checkpoint": name}
            write_tables(tmp_path / name, tables | {"config.yaml": config})
        return read_comparison([tmp_path / name for name in analyses])

    return write


def test_one_memory_in_words_is_one_curve_whatever_the_tokens(
    compare, mapped, transformer, legible
):
    """Every unit's difference falls by 3% of its start with each word that is read."""

    def planted(tables, per_word):
        tables = copy.deepcopy(tables)
        tables["summary.json"]["tokens_per_word"] = per_word
        curves = tables["curves.npz"]
        words = np.maximum(curves["positions"] + 1, 0) / per_word
        for name in (name for name in curves if name.startswith("difference")):
            curves[name] = np.outer(1 + np.arange(len(curves[name])), 1 - 0.03 * words)
        return tables

    comparison = compare(lstm=planted(mapped, 1), llama=planted(transformer, 2.4))
    by_depth, by_distance = (plot.draw(comparison) for plot in side_by_side.SECTION.plots)
    for ax, expected in zip(by_depth.axes, (1 - 0.03 * 5.5, 1 - 0.03 * 10), strict=True):
        lstm, _, llama, *_ = ax.lines  # 25 tokens of 2.4 to a word hold 10 whole words
        assert list(lstm.get_xdata()) == [0.5, 1] and llama.get_xdata()[0] == 1 / LAYERS
        np.testing.assert_allclose([*lstm.get_ydata(), *llama.get_ydata()], expected)
    for line in by_distance.axes[0].lines[0:3:2]:
        np.testing.assert_allclose(line.get_ydata(), 1 - 0.03 * np.arange(1, 11))
    assert "mean area over 10 words is 0.8" in side_by_side.findings(comparison)[0]
    legible({"depth": by_depth, "distance": by_distance})


@pytest.mark.parametrize("untrained", [False, True])
def test_over_its_own_window_a_word_models_area_is_that_of_its_table(mapped, untrained):
    table = mapped["layers.csv"].set_index("condition")["mean_area"]
    found = side_by_side.remaining(Results(mapped), 25, untrained).mean()
    np.testing.assert_allclose(found, table["untrained" if untrained else "conjunction"])


def test_only_different_architectures_are_put_side_by_side(compare, mapped, transformer):
    assert side_by_side.findings(compare(a=mapped, b=mapped)) == []
    trained = {"trained_with": {"seed": 0, "model": {"cell": "lstm"}}}
    ours = mapped | {"summary.json": mapped["summary.json"] | trained}
    labels = [pool.label for pool in compare(ours=ours, theirs=transformer).pools]
    assert labels == ["model.cell=lstm", "checkpoint=theirs"]
