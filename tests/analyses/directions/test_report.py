import copy
import re

import pytest

from lm_dynamics import Results
from lm_dynamics.analyses.directions.report import SECTIONS
from lm_dynamics.api.reports import write_report
from lm_dynamics.core.tables import read_table, write_table, write_tables
from lm_dynamics.report.look import house_style
from tests.conftest import contents, drawn, findings
from tests.report.test_explorer import cells, listed, settled, title, traces
from tests.report.test_figures import points


def test_the_findings_give_the_tables_numbers_and_name_the_learned_direction(planted):
    said, groups = findings(planted, "directions"), planted["direction_groups.csv"]
    area, cost = said["slow_direction_area"], said["cost_of_directions"]
    assert area.clear and (area.kind, area.units) == ("direction", [(0, 0)])
    assert all(f"{value:.2f}" in area.sentence for value in groups.area[::2])
    assert area.control == groups.query("group == 'untrained'").area.iloc[0]
    assert cost.clear and cost.value == planted["direction_costs.csv"].cost.iloc[-1]


@pytest.mark.parametrize("lacking", ["a learned direction", "any use of order"])
def test_nothing_is_clear_without(lacking, planted):
    tables = copy.deepcopy(planted)
    if lacking == "a learned direction":
        tables["directions.csv"]["learned"] = False
    else:
        tables["summary.json"]["order_gain"] = 0.0
    assert not any(finding.clear for finding in findings(tables, "directions").values())


def test_the_methods_name_the_sample_sizes(planted):
    paragraph = contents(planted).methods()[0].split("Slow directions")[1]
    assert {"5", "20", "40", "32", "64", "8", "128", "99"} <= set(re.findall(r"\d+", paragraph))


@pytest.mark.parametrize("plot", SECTIONS[0].plots, ids=lambda plot: plot.name)
def test_each_figure_is_legible_and_follows_from_its_csv(plot, planted, legible, tmp_path):
    figure, rows = drawn(planted, plot)
    legible({plot.name: figure})
    write_table(tmp_path / "rows.csv", rows)
    with house_style():
        again = plot.draw(read_table(tmp_path / "rows.csv"), Results(planted).labels())
    assert points(again) == pytest.approx(points(figure), rel=1e-4)


def test_each_direction_has_a_page_in_the_explorer(planted, show, tmp_path, no_pictures):
    write_tables(tmp_path, planted)
    page = show(write_report(tmp_path))
    page.click("#findings >> text=Explore direction 0")
    assert "direction 0: slow and learned" in title(page) and sorted(listed(page)) == [0, 1, 2, 3]
    rows, arrays = planted["directions.csv"], planted["directions.npz"]
    assert f"holds {rows.area[0]:.0%} of a context's effect" in page.inner_text("#unit-summary")
    assert f"area {rows.area[0]:.2f}" in page.inner_text("#unit-facts")
    own, dimensions, _ = traces(page, "direction-difference")
    assert own["y"] == pytest.approx(arrays["slow_difference_0"][0], abs=1e-4)
    assert dimensions["y"] == pytest.approx(arrays["dimension_difference_0"].mean(0), abs=1e-4)
    window = traces(page, "direction-window")[0]
    assert window["y"] == pytest.approx(arrays["slow_window_0"][0, window["x"]], abs=1e-4)
    assert f"{planted['direction_costs.csv'].cost[0]:.4f}" in page.inner_text(
        "#unit-direction-cost"
    )
    assert "word_length" in [row[0] for row in cells(page, "features")]
    assert len(cells(page, "words")) == 6
    page.click("#row-0-3")
    page.wait_for_selector("#unit-title:has-text('direction 3: fast')")
    fastest = traces(page, "direction-difference")[0]["y"]
    assert fastest == pytest.approx(arrays["fast_difference_0"][-1], abs=1e-4)
    assert not settled(page).is_visible("#unit-direction-cost")
