import copy
import subprocess
import sys
from dataclasses import replace

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib.text import Text
from pandas.api.types import infer_dtype

from lm_dynamics.api.results import Results
from lm_dynamics.core.errors import SettingError
from lm_dynamics.core.tables import read_table, write_table
from lm_dynamics.report.look import house_style, rendered
from tests.conftest import contents
from tests.report.captions import broken_promises


def draw_figures(tables):
    return Results(tables).figures()


@pytest.fixture(scope="module")
def drawn(training, mapped, series, needed):
    """By name, each figure with its table and its report, from the first folder that has it."""
    figures = {}
    for tables in (mapped, needed, training, series):
        report = contents(tables)
        rest = [
            (n, replace(s, plots=[p for p in s.plots if p.name not in figures]))
            for n, s in report.sections
        ]
        for plot, rows, figure in replace(report, sections=rest).figures():
            figures[plot.name] = plot, rows, figure, report
    return figures


def test_the_pipelines_tables_support_every_figure(drawn, training, mapped):
    planned = {plot.name for tables in (training, mapped) for plot in contents(tables).plots}
    # The tiny run has no probe of its own and no strong projection; both are tested elsewhere.
    # Verdicts need several seeds, and test_depth.py has the figures by depth.
    lacking = {name for name in planned - set(drawn) if not name.endswith("_by_depth")}
    lacking -= {name for name in lacking if name.startswith("direction_")}  # in their own tests
    lacking -= {name for name in lacking if "head" in name or name == "word_acquisition"}  # too
    lacking -= {name for name in lacking if name.startswith(("reading_", "suite"))}  # and these
    assert lacking == {"own_probes", "core_over_training", "claim_verdicts"}


def points(figure):
    lines = [np.asarray(line.get_xydata(), float) for ax in figure.axes for line in ax.lines]
    shapes = [
        path.vertices for ax in figure.axes for each in ax.collections for path in each.get_paths()
    ]
    bars = [
        patch.get_bbox().get_points()
        for ax in figure.axes
        for patch in ax.patches
        if hasattr(patch, "get_bbox")
    ]
    return np.concatenate([np.zeros((0, 2)), *lines, *shapes, *bars])


def test_every_figure_can_be_drawn_again_from_its_csv(drawn, tmp_path):
    for name, (plot, rows, figure, report) in drawn.items():
        write_table(tmp_path / f"{name}.csv", rows)
        stored = read_table(tmp_path / f"{name}.csv")
        text = [column for column in rows if infer_dtype(rows[column]) == "string"]
        stored[text] = stored[text].fillna("")
        with house_style():
            again = plot.draw(stored, report.labels)
        np.testing.assert_allclose(points(again), points(figure), 1e-4, 1e-6, err_msg=name)


def test_no_panel_is_empty_or_unlabelled_and_no_label_is_cut_or_covered(drawn, legible):
    figures = {name: figure for name, (_, _, figure, _) in drawn.items()}
    assert len(figures) > 20 and all(figure.axes for figure in figures.values())
    legible(figures)


def test_no_caption_speaks_of_what_is_not_drawn(drawn):
    broken = {
        name: broken_promises(plot.caption(rows, report.subject), figure)
        for name, (plot, rows, figure, report) in drawn.items()
    }
    assert not {name: words for name, words in broken.items() if words}
    absent = "Bands, a ring, dashed and dotted lines. Labels give units. See the colour bar."
    assert len(broken_promises(absent, drawn["learning_curves"][2])) == 6


@pytest.mark.parametrize("control", ["", "shuffled"])
def test_a_caption_explains_a_mark_only_where_the_figure_has_it(made_up, control):
    curves = {("mine", 0, "", name): {0: 1.0, 5: 2.0} for name in ("", control)}
    report = contents(made_up(curves))
    ((plot, rows, figure),) = report.figures()
    assert ("Broken" in plot.caption(rows, report.subject)) == bool(control)
    assert bool(broken_promises("Broken lines", figure)) != bool(control)


def test_all_type_grows_with_the_callers_font_size(drawn):
    for name in ("timeline", "unit_effects", "unit_features", "core_graph", "model_similarity"):
        plot, rows, _, report = drawn[name]
        with house_style({"font.size": 16}):
            texts = plot.draw(rows, report.labels).findobj(Text)
        assert min(text.get_fontsize() for text in texts if text.get_text()) > 12, name


def test_each_cut_of_the_rate_is_marked(made_up):
    tables = made_up({("train_loss",): {10: 5.0, 90: 4.0}, ("rate_cut",): {30: 5.0, 60: 1.25}})
    (ax,) = draw_figures(tables)["learning_curves"].axes
    assert [mark.get_xdata()[0] for mark in ax.lines if mark.get_label() == "rate cut"] == [30, 60]


@pytest.mark.filterwarnings("error")
def test_a_users_metric_is_drawn_and_its_names_stay_text(made_up, awkward_tokens):
    groups = [*awkward_tokens, r"$\frac{$", "_private"]
    tables = made_up({("$x_{$", 0, group): {0: 1.0, 5: 2.0} for group in groups})
    figure = draw_figures(tables)["own_probes"]
    assert {text.get_text() for text in figure.legends[0].texts} == {
        f"layer 0, {g}" for g in groups
    }
    assert rendered(figure, "png").startswith(b"\x89PNG")


def test_any_one_table_can_stand_alone(mapped, series):
    def names(summary, tables):
        figures = draw_figures({"summary.json": summary, **tables})
        for name, figure in figures.items():
            assert figure.axes and all(ax.has_data() for ax in figure.axes), name
        return set(figures)

    assert names(mapped["summary.json"], {}) == {"connectivity_against_chance"}
    # That figure needs no table, and would be drawn again beside each.
    summary = copy.deepcopy(mapped["summary.json"])
    summary["connectivity"]["counts"] = []
    alone = {name: names(summary, {name: mapped[name]}) for name in set(mapped) - {"summary.json"}}
    for name in set(series) - set(mapped) - {"metrics.csv"}:  # that one is drawn alone above
        alone[name] = names(series["summary.json"], {name: series[name]})
    assert {name: figures for name, figures in alone.items() if figures} == {
        "units.csv": {
            *("timescale_distribution", "second_opinions", "projections_by_timescale", "mds_map")
        },
        "unit_features.csv": {"unit_features"},
        "context.csv": {"context_use"},
        "window_curves.csv": {"swap_windows"},
        "ablation.csv": {"ablation", "ablation_fixed", "ablation_matched", "ablation_by_norm"},
        "over_training.csv": {"units_over_training"},
        "over_training_layers.csv": {"timescales_over_training"},
        "similarity.csv": {"model_similarity", "model_similarity_over_training"},
        "self_similarity.csv": {"self_similarity"},
        "probes/words.jsonl": {"concentration_by_word"},
    }


def test_tables_without_rows_give_no_figure(series):
    tables = {name: t.iloc[:0] for name, t in series.items() if isinstance(t, pd.DataFrame)}
    assert draw_figures(tables) == draw_figures({}) == {}


THEIR_STYLE = {
    "axes.facecolor": "black",
    "font.size": 11,
    "font.family": "serif",
    "lines.linewidth": 3,
    "axes.prop_cycle": matplotlib.cycler(color=["red", "green"]),
}


def test_a_figure_follows_the_callers_style_and_leaves_it_as_it_was(made_up):
    tables = made_up({("train_loss",): {1: 5.0, 2: 4.0}})
    with matplotlib.rc_context(THEIR_STYLE | {"text.usetex": True}):
        before = matplotlib.rcParams.copy()
        figure = draw_figures(tables)["learning_curves"]
        assert figure._repr_png_().startswith(b"\x89PNG")
        assert dict.items(matplotlib.rcParams) == dict.items(before)
        ((*_, reported),) = contents(tables).figures()
    (ax,), label = figure.axes, figure.axes[0].yaxis.label
    assert (label.get_fontsize(), label.get_fontfamily()) == (11, ["serif"])
    assert ax.get_facecolor() == (0, 0, 0, 1)
    assert (ax.lines[0].get_linewidth(), ax.lines[0].get_color()) == (3, (1, 0, 0, 1))
    assert reported.axes[0].get_facecolor() == (1, 1, 1, 1)  # a report keeps its one look


@pytest.mark.parametrize(
    "folder",
    ["losses", *(pytest.param(n, marks=pytest.mark.slow) for n in ("mapped", "series", "needed"))],
)
@pytest.mark.parametrize("style", [{}, THEIR_STYLE], ids=["ours", "theirs"])
def test_at_a_journals_column_width_no_label_is_cut(folder, style, made_up, legible, request):
    metrics = ("train_loss", "valid_perplexity", "init_corpus_perplexity", "learning_rate")
    losses = made_up({(metric,): {1: 5.0, 900_000: 4.0} for metric in (*metrics, "rate_cut")})
    tables = losses if folder == "losses" else request.getfixturevalue(folder)
    with matplotlib.rc_context(style):
        figures = Results(tables).figures(width=3.3)
    assert {round(figure.get_figwidth(), 6) for figure in figures.values()} == {3.3}
    legible(figures)


@pytest.mark.parametrize("width", [0, 84, "3.3in", float("nan")])
def test_a_width_that_is_not_in_inches_is_refused(width):
    with pytest.raises(SettingError, match="inches"):
        Results({}).figures(width)


def test_reports_import_no_model_no_pyplot_and_no_wandb():
    code = (
        "import sys, lm_dynamics.api.reports, lm_dynamics.study.page, lm_dynamics.report.wandb_log;"
        "lm_dynamics.Results({}).figures();"
        "sys.exit(bool({'torch', 'matplotlib.pyplot', 'wandb'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
