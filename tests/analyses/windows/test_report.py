"""Findings and figures from made-up power laws, whose exponents are known."""

import numpy as np
import pandas as pd
import pytest

import lm_dynamics
from lm_dynamics.analyses.windows import compared, figures
from lm_dynamics.analyses.windows.explorer import LOGGED
from lm_dynamics.api.reports import write_report
from lm_dynamics.core.results import Tables
from lm_dynamics.core.sections import HOW_FAR, answers
from lm_dynamics.core.tables import write_tables
from lm_dynamics.measures.windows import Windows
from lm_dynamics.report.pools import Comparison, Pool
from tests.conftest import LITTLE_FUNCTION, contents, drawn, findings
from tests.report.test_explorer import browser  # noqa: F401

STEPS = [0, 10, 100, 1000]


def made_up(*courses, untrained=0.05, height=0.4, noise=0.001, **summary):
    """A course is one layer's exponent at each of the last STEPS."""
    steps, rng = STEPS[-len(courses[0]) :], np.random.default_rng(0)
    keys = [(s, "", n, e) for n, c in enumerate(courses) for s, e in zip(steps, c, strict=True)]
    keys += [(steps[-1], "untrained", n, untrained) for n in range(len(courses))]
    layers, curves = [], []
    for step, control, layer, exponent in keys:
        powers = np.arange(33).clip(1) ** -(exponent + noise * rng.normal(size=(16, 1, 1)))
        windows = Windows.of((0.01 if control else height) * powers, np.ones((16, 1)))
        key = {"step": step, "site": "block", "control": control, "layer": layer}
        layers.append(windows.table().assign(**key, units=8, reliability=0.9))
        ends = dict.fromkeys(("window", "ci_low", "ci_high"), windows.curves[0])
        curves.append(pd.DataFrame(key | ends | {"distance": range(33)}))
    sizes = {"passages": 256, "before": 64, "after": 32, "groups": 16}
    about = {"kind": "analysis", "state": "block", "recurrent": False, "order_gain": 2.0}
    about |= {"widths": [8] * len(courses), "layer": len(courses) - 1, "snapshots": steps}
    about["windows"] = sizes | {"untrained_passages": 64, "untrained_seed": 0}
    return {
        "window_layers.csv": pd.concat(layers, ignore_index=True),
        "window_curves.csv": pd.concat(curves, ignore_index=True),
        "summary.json": about | summary,
    }


@pytest.mark.parametrize(
    ("tables", "clear"),
    [
        (lambda: made_up([0.9]), True),
        (lambda: made_up([0.9], height=0.001), True),
        (lambda: made_up([0.1], height=0.9), False),
        (lambda: made_up([1.1], untrained=2.4), True),
        (lambda: made_up([2.0], untrained=2.4), False),
        (lambda: made_up([0.4], noise=1), False),
        (lambda: made_up([0.9], order_gain=0.0), False),
        (lambda: made_up([0.9, 0.9, 0.9, 0.9]), False),
    ],
    ids=["falls", "low", "high", "longer", "alike", "noisy", "unlearned", "so at step 0"],
)
def test_a_window_is_learned_by_its_shape_and_never_by_its_height(tables, clear):
    assert findings(tables())["window_exponent"].clear == clear


def test_each_layer_stops_being_flat_at_its_own_step_and_the_timeline_has_that(legible):
    tables = made_up([0.05, 0.8, 1.2, 1.2], [0.05, 0.6, 0.1, 0.7], [0.05, 0.1, 0.1, 0.1])
    found = findings(tables)
    assert found["windows_learned_by"].step == 10
    assert (
        "flat by step 10 in layer 0; by step 1,000 in layer 1."
        in found["windows_learned_by"].sentence
    )
    assert found["layers_with_learned_windows"].value == 2
    assert "learned windows by step 1,000" in found["measures_that_gain"].sentence
    plots = [figures.swap_windows, figures.windows_by_depth, figures.windows_over_training]
    legible({plot.name: drawn(tables, plot)[0] for plot in plots})


def test_a_passing_change_the_other_way_does_not_date_a_window():
    tables = made_up([2.4, 2.4, 3.3, 1.1], untrained=2.4)
    assert findings(tables)["windows_learned_by"].step == 1000


@pytest.mark.parametrize("recurrent", [False, True])
def test_windows_lead_the_findings_unless_a_recurrent_model_has_a_map(recurrent):
    tables = made_up([0.9], recurrent=recurrent, trials={"count": 10})
    leading = [each.measure for each in answers(contents(tables).findings).get(HOW_FAR, [])]
    assert leading == ([] if recurrent else ["window_exponent"])


def test_a_comparison_pools_the_seeds_windows():
    seeds = {"a": Tables(made_up([1.2], [0.6])), "b": Tables(made_up([1.0], [0.8]))}
    comparison = Comparison([Pool("analysis", "llama", {}, seeds)])
    [section], plot = compared.SECTIONS, compared.compared_windows
    [finding] = section.findings(comparison)
    assert (finding.value, finding.control) == pytest.approx((0.7, 0.05), abs=0.01)
    rows = plot.table(comparison).query("control == ''")
    by_depth = rows[rows["measure"] == figures.EXPONENT][["x", "low", "mean", "high"]]
    np.testing.assert_allclose(by_depth, [[0.5, 1, 1.1, 1.2], [1, 0.6, 0.7, 0.8]], atol=0.01)
    assert set(rows["measure"]) == {figures.CHANGE, figures.EXPONENT}


def test_wandb_gets_each_layers_exponent_at_each_step():
    series = {(s, key): value for s, key, value in LOGGED.series(Tables(made_up([0.1, 0.9])))}
    key = "windows/exponent/block/layer_0"
    logged = series[100, key], series[1000, key], series[1000, f"{key}/control_untrained"]
    assert logged == pytest.approx((0.1, 0.9, 0.05), abs=0.01)


@pytest.fixture(scope="module")
def with_heads(make_hf, toy_text):
    model = lm_dynamics.load(*make_hf())
    text = toy_text / "story-00.txt"
    return dict(lm_dynamics.analyze(model, text, preset="windows", **LITTLE_FUNCTION).tables)


def test_the_map_of_heads_shows_each_heads_far_window(with_heads, legible):
    figure, _ = drawn(with_heads, figures.windows_of_heads)
    expected = with_heads["head_windows.csv"].pivot(index="layer", columns="unit", values="far")
    np.testing.assert_allclose(figure.axes[0].images[0].get_array(), expected)
    legible({"heads": figure})


@pytest.mark.usefixtures("no_pictures")
def test_a_heads_page_draws_its_own_window(with_heads, browser, tmp_path):  # noqa: F811
    write_tables(tmp_path, with_heads)
    page = browser.new_page()
    page.goto(f"{write_report(tmp_path).as_uri()}#explorer&of=head&layer=0&unit=1")
    page.wait_for_selector("#unit-window .main-svg")
    shown = page.evaluate("document.getElementById('unit-window').data[0].y")
    np.testing.assert_allclose(shown, with_heads["unit_windows.npz"]["head_0"][1, 1:], rtol=0.02)
    page.close()
