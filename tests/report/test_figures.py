import copy
import subprocess
import sys

import matplotlib
import numpy as np
import pandas as pd
import pytest

from lm_dynamics.analyses.effects import report as effects
from lm_dynamics.analyses.pairs import report as pairs
from lm_dynamics.analyses.timescales import slow_units
from lm_dynamics.analyses.timescales.maps import logistic
from lm_dynamics.api.results import Results
from lm_dynamics.measures.logistic import fit_timescales
from lm_dynamics.report.look import rendered
from lm_dynamics.report.page import draw_sections
from lm_dynamics.report.writing import draw_figures, sections_of


@pytest.fixture(scope="module")
def figures(training, mapped, series, needed):
    only_new = {name: table for name, table in series.items() if name not in mapped}
    by_step = ("unit_features.csv", "context.csv", "effective_context.csv")
    only_new |= {name: series[name] for name in by_step}
    return draw_figures(only_new | {"summary.json": series["summary.json"]}) | {
        **draw_figures({name: training[name] for name in ("metrics.csv", "summary.json")}),
        **draw_figures(mapped),
        **draw_sections([slow_units.SECTION], Results(series)),
        **draw_sections([pairs.SECTION, effects.SECTION], Results(needed)),
    }


def line(ax, label):
    return next(line for line in ax.lines if line.get_label() == label)


def test_the_pipelines_tables_support_every_figure(figures, training, mapped):
    planned = {
        plot.name
        for tables in (training, mapped)
        for section in sections_of(Results(tables))
        for plot in section.plots
    }
    # The tiny run has no probe of its own and no strong projection; both are tested below.
    # Verdicts need several seeds, and test_depth.py has the figures by depth.
    lacking = {name for name in planned - set(figures) if not name.endswith("_by_depth")}
    assert lacking == {"own_probes", "core_over_training", "claim_verdicts"}


def test_no_panel_is_empty_or_unlabelled_and_no_label_is_cut_or_covered(figures, legible):
    assert len(figures) > 20 and all(figure.axes for figure in figures.values())
    legible(figures)


def test_a_similarity_curve_is_the_tables_values_and_its_scaled_form_peaks_at_one(
    figures, training
):
    rows = training["metrics.csv"].query(
        "metric == 'svcca' and group == 'pos' and layer == 1 and control == ''"
    )
    raw = line(figures["svcca"].axes[0], "layer 1")
    assert list(raw.get_xdata()) == [0, 5, 30]
    assert list(raw.get_ydata()) == rows["value"].tolist()
    scaled = line(figures["svcca_normalised"].axes[1], "POS tagger")
    np.testing.assert_allclose(scaled.get_ydata(), rows["value"] / rows["value"].max())


def test_the_drawn_fit_is_the_curve_that_was_fitted():
    x = np.arange(-10, 25)
    planted = 0.8 / (1 + np.exp(0.6 * (x - 4))) + 0.1
    np.testing.assert_allclose(
        logistic(fit_timescales(planted[None], 10), x)[0], planted, atol=1e-4
    )


def test_the_distribution_adds_up_to_the_share_that_the_analysis_reports(figures, mapped):
    shares = figures["timescale_distribution"].axes[1].patches[0].get_data().values
    assert shares[:3].sum() == pytest.approx(mapped["summary.json"]["layers"][1]["share_short"])


def test_the_heat_map_has_the_slowest_unit_on_top(figures, mapped):
    slowest = mapped["units.csv"].query("layer == 1 and slow_rank == 1")["unit"].item()
    curve = mapped["curves.npz"]["difference_1"][slowest]
    top_row = figures["sorted_curves"].axes[1].images[0].get_array()[0]
    np.testing.assert_allclose(top_row, curve / curve[:10].mean(), rtol=1e-6)


def test_an_integrator_too_slow_to_fit_is_marked_among_the_projections(mapped):
    units = mapped["units.csv"].copy()
    slow = {"timescale": np.nan, "half_time": np.nan, "speed": "long", "role": "integrator"}
    units["role"] = ""
    units.loc[units.index[-1], list(slow)] = list(slow.values())
    tables = {"summary.json": mapped["summary.json"], "units.csv": units}
    ax = draw_figures(tables)["projections_by_timescale"].axes[0]
    assert ax.get_xticklabels()[-1].get_text() == "more"
    assert line(ax, "integrator").get_xdata() == pytest.approx([ax.get_xticks()[-1]], abs=0.25)


def test_the_core_graph_names_the_planted_units(figures):
    assert {text.get_text() for text in figures["core_graph"].axes[0].texts} == {
        *("2", "5", "11", "17", "23")
    }


def test_the_core_is_drawn_over_training_once_there_are_projections(series):
    layers = series["over_training_layers.csv"].assign(strong_projections=lambda t: t["step"])
    tables = {"summary.json": series["summary.json"], "over_training_layers.csv": layers}
    assert list(draw_figures(tables)["core_over_training"].axes[0].lines[0].get_ydata()) == [
        0,
        5,
        30,
    ]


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
    def drawn(summary, tables):
        figures = draw_figures({"summary.json": summary, **tables})
        for name, figure in figures.items():
            assert figure.axes and all(ax.has_data() for ax in figure.axes), name
        return set(figures)

    assert drawn(mapped["summary.json"], {}) == {"connectivity_against_chance"}
    # That figure needs no table, and would be drawn again beside each.
    summary = copy.deepcopy(mapped["summary.json"])
    summary["connectivity"]["counts"] = []
    found = {name: drawn(summary, {name: mapped[name]}) for name in set(mapped) - {"summary.json"}}
    for name in set(series) - set(mapped) - {"metrics.csv"}:  # that one is drawn alone above
        found[name] = drawn(series["summary.json"], {name: series[name]})
    assert {name: figures for name, figures in found.items() if figures} == {
        "units.csv": {
            *("timescale_distribution", "second_opinions", "projections_by_timescale", "mds_map")
        },
        "unit_features.csv": {"unit_features"},
        "context.csv": {"context_use"},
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


def test_the_callers_style_is_neither_used_nor_changed(made_up):
    with matplotlib.rc_context({"axes.facecolor": "black", "font.size": 30}):
        before = matplotlib.rcParams.copy()
        figure = draw_figures(made_up({("train_loss",): {1: 5.0}}))["learning_curves"]
        assert figure._repr_png_().startswith(b"\x89PNG")
        assert dict.items(matplotlib.rcParams) == dict.items(before)
    assert figure.axes[0].get_facecolor() == (1, 1, 1, 1)


def test_reports_import_no_model_no_pyplot_and_no_wandb():
    code = (
        "import sys, lm_dynamics.report.writing, lm_dynamics.report.wandb_log;"
        "sys.exit(bool({'torch', 'matplotlib.pyplot', 'wandb'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
