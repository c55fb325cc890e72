"""The report in a real browser. Tests share a tab, so those of one page stand together."""

import csv
import io
import re
import shutil
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from lm_dynamics import Column, Table
from lm_dynamics.analyses import ANALYSES
from lm_dynamics.analyses.context import heads_report
from lm_dynamics.api.results import Results
from lm_dynamics.core.sections import Listing, Section
from lm_dynamics.report.explorer import explorer_data
from lm_dynamics.report.page import Contents, Frame, render_page
from lm_dynamics.study.page import write_comparison
from tests.conftest import contents
from tests.report.invented import CONTROLLERS, EXCLUDED, SLOW, TOKENS, UNFITTED, invented
from tests.study.test_timeline import run  # noqa: F401

QUIET = """--disable-gpu --disable-quic --no-first-run --disable-background-networking
--disable-component-update --disable-sync""".split()  # noqa: SIM905
TABLES = {
    "series": invented(steps=(0, 10, 100, 1000)),
    "characters": invented(layers=1, state="hidden", level="char", features=()),
    "transformer": invented(layers=6, width=400, state="block", level="subword"),
}
TABLES["transformer"]["unit_features.csv"].loc[
    lambda rows: (rows["unit"] == UNFITTED[0]) & (rows["feature"] != "inside_quotes"),
    ["selective", "measure", "score", "correlation", "strength"],
] = [(True, "spearman", 0.5, 0.5, 0.5), (True, "auc", 0.99, 0.1, 0.98)] * 6
# The model's slowest unit is not in the studied layer, and a selective one only follows the word.
TABLES["transformer"]["units.csv"].loc[lambda rows: rows.index == 400 + UNFITTED[0], "area"] = 0.95
TABLES["series"]["unit_features.csv"]["beyond_word"] = False
TABLES |= {"no features": TABLES["series"], "no connectivity": TABLES["series"]}
COSTS = Table(
    "costs.csv",
    "<b>Mine</b>",
    [
        Column(name, kind, "")
        for name, kind in {"layer": int, "unit": int, 'a "<i>': str, "p": float, "n": int}.items()
    ],
)


def with_costs(tables, **columns):
    summary = tables["summary.json"] | {"custom_tables": [COSTS.describe()]}
    rows = pd.DataFrame(dict(zip(COSTS.names, columns.values(), strict=True)))
    return tables | {"summary.json": summary, COSTS.file: rows}


TABLES["characters"] = with_costs(
    TABLES["characters"], layer=0, unit=SLOW, text=TOKENS[:4], p=[1.5e-9, 2, 3, np.nan], n=1234567
)
# Layer 1 has no heads, and only the head that is numbered as the slow unit has a share.
GAINS = pd.DataFrame({"layer": np.repeat([0, 2], [2, 8]), "unit": [0, 1, *range(8)]}).assign(
    share=lambda rows: 0.4 * (rows["unit"] == SLOW), ci_low=0.3, ci_high=0.5, gain=0.5,
    held_gain=0.3, loss_increase=0.125, passages=32, leader=True, confirmed=True,
)  # fmt: skip
HOW_HELD = {"gain": [0.5, 0.4, 0.6], "median_share": 0, "held_at": "mean", "screened": [4, 8]}
HOW_HELD |= {"passages": 32, "targets": 8, "whole": [90, 98], "cut": [8, 16]}
for site in ("block", "head"):
    TABLES[f"gains and {site}"] = invented(layers=3, state="block") | {"head_gains.csv": GAINS}
    TABLES[f"gains and {site}"]["summary.json"] |= {"state": site, "head_gains": HOW_HELD}
TABLES["no connectivity"] = TABLES["series"] | {"head_gains.csv": GAINS}
CELLS = pd.DataFrame(
    {"word": TOKENS, "ρ": "−0.25", "a long heading": "x" * 40, "verdict": "supported"}
)
PHONE = {"viewport": {"width": 390, "height": 800}, "has_touch": True, "is_mobile": True}


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture(scope="module")
def opener(browser, needed, tmp_path_factory):
    folder, tables = tmp_path_factory.mktemp("pages"), TABLES | {"needed": needed}
    opened, problems = [], []

    @cache
    def tab(on_phone):
        page = browser.new_context(offline=True, **PHONE if on_phone else {}).new_page()
        page.set_default_timeout(20_000)
        page.on("request", lambda sent: is_local(sent) or problems.append(sent.url))
        page.on("console", lambda said: said.type == "error" and problems.append(said.text))
        page.on("pageerror", lambda error: problems.append(error.stack))
        page.on("dialog", lambda dialog: problems.append(dialog.message))
        return page

    def is_local(request):
        return request.url.startswith(("data:", "blob:", *opened[-1:]))

    def open_once(source, on_phone):
        path, page = folder / f"{source}.html" if source in tables else source, tab(on_phone)
        if not path.exists():
            analyses = [each for each in ANALYSES if source != f"no {each.name}"]
            results = Results(tables[source])
            frame = Frame("", "", [], [], explorer=explorer_data(results, analyses))
            section = Section("Words", listings=[lambda _: Listing("Words", CELLS)])
            sections = [("words", section), ("context", replace(heads_report.SECTION, plots=[]))]
            path.write_text(render_page(frame, Contents(sections, results, None), {}), "utf-8")
        opened.append(path.as_uri())
        if not page.url.startswith(path.as_uri()):
            page.goto(path.as_uri())
        return page

    return open_once, problems


@pytest.fixture
def show(opener):
    """Opens a page at a view. No test may cause a request or an error."""
    open_once, problems = opener

    def at(source, view="", on_phone=False):
        page = open_once(source, on_phone)
        page.evaluate(
            """hash => new Promise(done => {
                history.replaceState(null, "", "#");
                addEventListener("hashchange", () => done(), { once: true });
                location.hash = hash;
            })""",
            f"explorer&{view}",
        )
        return settled(page)

    yield at
    caused, problems[:] = list(problems), []
    assert caused == []


def settled(page):
    page.wait_for_selector("#explorer[aria-busy=false]")
    return page


def listed(page):
    rows = settled(page).locator("#unit-list tbody tr")
    return rows.evaluate_all("rows => rows.map(row => +row.dataset.unit)")


def rows_in_sight(page):
    return settled(page).evaluate(
        """[...document.querySelectorAll("#unit-list tbody tr")].filter(row => {
            const [own, box] = [row, row.closest("div")].map(each => each.getBoundingClientRect());
            return own.top > box.top + 20 && own.bottom <= box.bottom + 1;
        }).map(row => +row.dataset.unit)"""
    )


def title(page):
    return settled(page).inner_text("#unit-title")


def wait_for_title(page, text):
    page.wait_for_selector(f"#unit-title:text-is('{text}')")


def cells(page, part):
    rows = settled(page).locator(f"#unit-{part} tbody tr")
    return rows.evaluate_all("rows => rows.map(row => [...row.cells].map(c => c.textContent))")


def traces(page, chart):
    return settled(page).evaluate(f"document.getElementById('unit-{chart}').data")


def painted(page):
    spans = settled(page).locator("#unit-passage span")
    return spans.evaluate_all("spans => spans.map(s => [s.textContent, +s.title.slice(4)])")


def is_in_sight(page, selector):
    """Whether it lies whole on the screen, under the bar of links."""
    box = settled(page).locator(selector).bounding_box()
    return 40 < box["y"] < page.viewport_size["height"] - box["height"]


def out_of_view(page):
    """What reaches past the sides of the screen or scrolls inside a box, with every fold open."""
    page.evaluate("document.querySelectorAll('details').forEach(fold => fold.open = true)")
    return page.locator("main *:not(#unit-list, #unit-list *, .chart *)").evaluate_all(
        """all => all.filter(each => {
            const { left, right } = each.getBoundingClientRect();
            const isCut = each.scrollWidth > each.clientWidth + 1
                || each.scrollHeight > each.clientHeight + 1;
            return left < 0 || right > 390 || isCut && getComputedStyle(each).overflow == "auto";
        }).map(each => each.outerHTML.slice(0, 200))"""
    )


def check_figures_on_a_phone(page, folder):
    assert out_of_view(page) == [] and page.evaluate("document.documentElement.scrollWidth") == 390
    scales = page.locator("picture").evaluate_all(
        "all => all.map(p => p.lastElementChild.width / p.firstElementChild.getAttribute('width'))"
    )
    assert min(scales) * 7.5 * 122 / 72 > 7.5  # pixels of a 7.5-point label
    tables = page.locator("figcaption a:text-is('PDF') + a:text-is('CSV')")
    linked = tables.evaluate_all("links => links.map(link => link.href)")
    assert sorted(linked) == sorted(path.as_uri() for path in folder.glob("figures/*.csv"))


def downloaded(page, selector):
    with page.expect_download() as download:
        page.click(selector)
    return download.value.path().read_bytes()


def csv_rows(page, selector):
    return list(csv.reader(io.StringIO(downloaded(page, selector).decode("utf-8-sig"))))


def test_a_real_units_page_shows_its_curve_fit_and_interval(show, mapped, mapped_folder):
    page = show(mapped_folder / "report.html")
    page.click('#unit-list tr[data-unit="11"]')
    unit = mapped["units.csv"].query("layer == 1 and unit == 11").iloc[0]
    assert title(page) == "Layer 1, unit 11: controller"
    assert f"{unit['ci_low']:.2f} to {unit['ci_high']:.2f}" in page.inner_text("#unit-facts")
    *_, measured, fit = traces(page, "curve")
    curve = mapped["curves.npz"]["difference_1"][11]
    np.testing.assert_allclose(measured["y"], curve, atol=np.ptp(curve) / 400)
    halfway = (np.interp(0, fit["x"], fit["y"]) + fit["y"][-1]) / 2
    assert np.interp(unit["half_time"], fit["x"], fit["y"]) == pytest.approx(halfway, abs=0.01)
    sent = [row for row in cells(page, "connections") if row[0][:2] == "to" and row[1] == "strong"]
    assert len(sent) == unit["strong_projections"] > 0


def test_a_long_table_on_a_units_page_unfolds(show, mapped_folder):
    page = show(mapped_folder / "report.html", "unit=11")
    rows = page.locator("#unit-connections tbody tr:visible")
    assert rows.count() == 8
    page.click("#unit-connections >> text=Show all")
    assert rows.count() == len(cells(page, "connections")) > 8


def test_a_page_opens_with_answers_whose_links_unfold_the_rest(show, mapped_folder):
    page = show(mapped_folder / "report.html", "unit=30")
    widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
    assert len(widths) > 10 and min(widths) > 0
    assert 3 <= page.locator("figure:visible").count() == page.locator(".answer").count() <= 5
    assert page.evaluate(
        "(nav => nav.scrollWidth <= nav.clientWidth)(document.querySelector('nav'))"
    )
    pdf = downloaded(page, "#figure-slowest_units :text-is('PDF')")
    assert pdf == (mapped_folder / "figures" / "slowest_units.pdf").read_bytes()
    page.click("text=More: Timescales")
    assert page.is_visible("#figure-sorted_curves") and "unit=30" in page.url
    link = page.locator("text=Explore unit").first
    link.click()
    page.wait_for_selector(f"#unit-title:has-text('{link.inner_text().removeprefix('Explore ')}')")


def test_a_real_number_unit_is_needed_from_the_step_at_which_it_was_planted(show, needed):
    page = show("needed", "show=confirmed")
    assert title(page).startswith("Layer 1, unit 5 at step 10") and listed(page) == [5]
    assert {row[1] for row in cells(page, "effects")} == {"confirmed"}
    page.fill("#step-control", "0")
    assert {row[1] for row in cells(page, "effects")} == {"model at chance"}
    # The step's measured curve gives the area that the analysis measured at that step.
    unit = needed["over_training.csv"].query("step == 0 and layer == 1 and unit == 5").iloc[0]
    curve = np.array(traces(page, "curve")[2]["y"])
    assert curve[10:].mean() / curve[:10].mean() == pytest.approx(unit["area"], abs=0.005)
    assert "each token at step 0:" in page.inner_text("#passage-key")


def test_sorting_by_half_time_puts_the_units_too_slow_to_fit_first(show):
    page = show("series")
    units = TABLES["series"]["units.csv"].query("layer == 1")
    assert listed(page) == units.sort_values("slow_rank")["unit"].tolist()
    assert listed(page)[:3] == [*UNFITTED, SLOW]
    page.click("#unit-list th:has-text('half-time') button")
    assert listed(page)[-4:] == [SLOW, *UNFITTED[::-1], EXCLUDED]
    page.click("#unit-list th:has-text('retained') button")
    assert listed(page) == units.sort_values("retained", ascending=False)["unit"].tolist()


@pytest.mark.parametrize(
    ("kind", "units"),
    [
        ("controller", CONTROLLERS),
        ("integrator", [6]),
        ("excluded", [*UNFITTED, EXCLUDED]),
        ("selective", [SLOW]),
        ("confirmed", [SLOW]),
    ],
)
def test_a_filter_lists_its_units_and_selects_one_of_them(show, kind, units):
    page = show("series", "unit=11")
    page.select_option("#kind-filter", kind)
    assert sorted(listed(page)) == sorted(units)
    assert f"unit {listed(page)[0]} at" in title(page)


@pytest.mark.parametrize("kind", ["selective", "confirmed"])
def test_units_can_be_listed_at_an_early_step_by_what_they_do_in_the_end(show, kind):
    page = show("series", f"step=10&show={kind}")
    assert listed(page) == [SLOW] and title(page) == "Layer 1, unit 7 at step 10"
    assert page.text_content("#kind-filter :checked").endswith("in the end")


def test_the_details_follow_the_list_into_another_layer(show):
    page = show("series", "show=long&unit=7&sort=unit")
    page.select_option("#layer-filter", "0")
    assert listed(page) == [4, 7, 9] and title(page) == "Layer 0, unit 4 at step 1,000"
    page.select_option("#kind-filter", "controller")
    assert listed(page) == [] and page.is_hidden("#unit")


def test_the_units_filter_reads_ranges_and_names_what_it_cannot_read(show):
    page = show("series", "sort=unit")
    for typed, units in {"3-6": [3, 4, 5, 6], " 1; 9 – 99,": [1, 9, 10, 11], "8": [8]}.items():
        page.fill("#unit-filter", typed)
        assert listed(page) == units
    assert title(page).startswith("Layer 1, unit 8 ")
    for typed, said in {"abc": '"abc" is not', "6-3": '"6-3" is not', "12": "0 to 11"}.items():
        page.fill("#unit-filter", typed)
        assert listed(page) == [] and said in page.inner_text("#unit-count")


def test_back_and_reload_restore_the_view_and_its_controls(show):
    def view():
        controls = ("layer-filter", "kind-filter", "unit-filter", "step-control")
        return title(page), listed(page), [page.input_value(f"#{name}") for name in controls]

    page = show("series", "layer=1&show=long")
    page.locator("#unit-filter").press_sequentially("4-8")
    page.click(f'#unit-list tr[data-unit="{SLOW}"]')
    page.fill("#step-control", "2")
    before = view()
    assert before == ("Layer 1, unit 7 at step 100", [4, 7], ["1", "long", "4-8", "2"])
    page.select_option("#layer-filter", "0")
    wait_for_title(page, "Layer 0, unit 4 at step 100")
    page.go_back()
    wait_for_title(page, before[0])
    assert view() == before
    page.reload()
    assert view() == before


@pytest.mark.parametrize(
    ("link", "cause", "cure"),
    [
        ("unit=999", "unit=999", "0 to 11"),
        ("unit=-1", "unit=-1", "0 to 11"),
        ("layer=7&unit=7", "layer=7", "layers 0, 1"),
        ("unit=7&step=5", "step=5", "0, 10, 100, 1000"),
        ("of=<b>head&unit=7", "of=<b>head", "units"),
    ],
)
def test_a_link_to_what_is_not_there_says_so_and_shows_no_other_unit(show, link, cause, cure):
    page = show("series", link)
    said = page.inner_text("#explorer-faults")
    assert cause in said and cure in said and is_in_sight(page, "#explorer-faults")
    assert page.is_hidden("#unit") and len(listed(page)) == 12
    page.click("#row-1-2")
    assert "unit 2 at" in title(page) and not page.inner_text("#explorer-faults")


def test_a_link_with_an_unknown_order_or_filter_says_so_and_still_shows_its_unit(show):
    page = show("series", "unit=7&step=1,000&show=x&sort=__proto__")
    assert title(page) == "Layer 1, unit 7 at step 1,000" and len(listed(page)) == 12
    assert re.findall(r"\w+(?==)", page.inner_text("#explorer-faults")) == ["show", "sort"]


def test_a_unit_is_selective_by_the_same_test_at_every_step(show):
    verdicts = [
        cells(show("series", f"unit={SLOW}&step={step}"), "features")[0] for step in (100, 1000)
    ]
    assert [(row[1], row[4]) for row in verdicts] == [("yes", "not tested"), ("yes", "no (0.90)")]


def test_a_units_page_opens_with_what_it_does_and_defines_its_terms(show):
    page = show("series", f"unit={SLOW}")
    said = page.inner_text("#unit-summary")
    assert "12.0 words" in said and "3 of 11" in said and "tracks the label <b>label</b>" in said
    assert "61 pairs (<i>nounpp, SP) from 90% to 50%" in said
    facts = page.locator("#unit-facts div").all_inner_texts()
    assert len(facts) == 4 and all(len(fact.splitlines()[1].split()) > 8 for fact in facts)
    page.fill("#step-control", "1")  # what was tested only at the end is not said of this step
    assert settled(page).inner_text("#unit-summary").count("In the end it") == 2
    said = show("series", "unit=1").inner_text("#unit-summary")
    assert "none of the features" in said and "not shown to be needed" in said
    assert "is a controller" in said


def test_all_layers_are_followed_through_training_together(show):
    page = show("series", "layer=all&step=10")
    units = TABLES["series"]["over_training.csv"].query("step == 10")
    header, *rows = csv_rows(page, "#unit-list + .download")
    rows = pd.DataFrame(rows, columns=header)[["layer", "unit", "area"]].astype(float)
    assert rows.sort_values(["layer", "unit"])["area"].tolist() == pytest.approx(
        units["area"].tolist(), abs=1e-5
    )


def test_the_step_control_takes_a_units_whole_page_through_training(show):
    page, tables = show("series", f"unit={SLOW}&show=long"), TABLES["series"]
    course = tables["over_training.csv"].query(f"layer == 1 and unit == {SLOW}")
    assert traces(page, "history")[0]["y"] == pytest.approx(course["area"].tolist(), abs=1e-5)
    assert cells(page, "features")[0][:3] == ["<b>label</b>", "yes", "0.90"]
    assert cells(page, "effects") == [
        ["<i>nounpp, SP", "confirmed", "61", "0.90", "0.50", "-0.40", "-3.0"]
    ]
    page.fill("#step-control", "1")  # the unit is not long yet, and stays selected
    assert title(page) == "Layer 1, unit 7 at step 10"
    assert "half-time 4.80 words" in page.inner_text("#unit-facts")
    arrays = tables["curves_over_training.npz"]
    measured = traces(page, "curve")[2]["y"]
    np.testing.assert_allclose(measured, arrays["difference_1"][1, SLOW], atol=0.005)
    states = [z for _, z in painted(page)]
    np.testing.assert_allclose(states, arrays["state_1"][1, :, SLOW], atol=0.06)
    assert cells(page, "features")[0][2] == "0.30" and cells(page, "effects")[0][5] == "-0.13"
    assert cells(page, "effects")[0][2] == "31"  # the half of the pairs that did not choose it
    assert "at step 1,000, the last" in page.inner_text("#unit-words")


def test_the_weights_table_holds_exactly_the_strong_projections_of_its_step(show):
    page = show("series", "unit=1")
    assert [row[:2] for row in cells(page, "connections")] == [
        *([name, "strong"] for name in ("to itself", "to unit 2", "to unit 5")),
        *([f"from unit {unit}", "strong"] for unit in (2, 5, SLOW)),
        ["to unit 8", "not strong"],
    ]
    assert "It sends 3 strong projections" in page.inner_text("#unit-connections")
    page.fill("#step-control", "0")
    assert [row[0] for row in cells(page, "connections")] == ["to unit 2", "from unit 7"]
    page.click("#unit-connections button:has-text('unit 7')")
    assert title(page) == "Layer 1, unit 7 at step 0"


def test_a_click_on_the_map_selects_that_unit(show):
    page = show("series", "units=10&unit=0")
    units = traces(page, "map")[1]["customdata"]
    dot = page.locator("#unit-map .point").nth(units.index(10))
    dot.hover(force=True)
    page.wait_for_selector("#unit-map .hovertext")
    dot.click(force=True)
    wait_for_title(page, "Layer 1, unit 10 at step 1,000")
    assert "Lines are the layer's largest weights" in page.inner_text("#map-key")


def test_users_names_stay_text_in_tables_and_charts(show):
    page = show("series", f"unit={SLOW}")
    assert cells(page, "words") == [["highest", "3.00", "=a </script> b"]]
    assert page.text_content("#unit-features-by-step .legendtext") == "<b>label</b>"


def test_tables_download_as_csv_in_which_no_token_is_a_formula(show):
    page = show("series", "show=long")
    rows = csv_rows(page, "#unit-list + .download")
    assert [row[rows[0].index("area")] for row in rows[1:]] == ["0.9", "0.8", "0.48"]
    page.click("#words summary")
    _, *rows = csv_rows(page, "#words .download")
    assert [row[0] for row in rows] == [token.replace("=1", "'=1") for token in TOKENS]
    assert float(rows[0][1]) == -0.25
    page.click("#words summary")


def test_a_chart_downloads_as_a_well_formed_pdf_and_as_its_numbers(show):
    page = show("series", f"unit={SLOW}")
    pdf = downloaded(page, "#unit-curve + div :text('PDF')")
    index = pdf[int(re.search(rb"startxref\n(\d+)", pdf)[1]) :]
    starts = map(int, re.findall(rb"(\d{10}) 00000 n", index))
    assert [pdf[start : start + 7] for start in starts] == [b"%d 0 obj" % n for n in range(1, 6)]
    picture = Image.open(io.BytesIO(pdf[pdf.index(b"\xff\xd8") :]))
    assert b"/Width %d/Height %d" % picture.size in pdf and np.ptp(picture) > 200
    _, *rows = csv_rows(page, "#unit-curve + div :text('CSV')")
    curve = TABLES["series"]["curves.npz"]["difference_1"][SLOW]
    np.testing.assert_allclose([float(row[1]) for row in rows], curve, atol=0.005)


def test_the_explorer_prints_with_every_fold_open_and_has_a_dark_theme(show):
    def brightness(selector, colour):
        value = page.eval_on_selector(selector, f"e => getComputedStyle(e).{colour}")
        return np.mean([int(part) for part in re.findall(r"\d+", value)[:3]])

    page = show("series")
    page.emulate_media(color_scheme="dark")
    assert brightness("body", "backgroundColor") < 60 < 180 < brightness(".xtick text", "fill")
    page.emulate_media(media="print")
    assert brightness("body", "backgroundColor") == 255 and brightness(".xtick text", "fill") < 60
    assert page.is_visible("#unit-curve") and page.is_visible("#words table")
    page.emulate_media(media="screen", color_scheme="light")


def test_the_explorer_and_the_findings_name_the_same_feature_for_a_unit(show):
    """A rare feature has a high AUC, though its correlation is low."""
    page = show("transformer", f"layer=1&unit={UNFITTED[0]}")
    assert cells(page, "features")[0][0] == page.inner_text("[aria-selected=true] td:nth-child(3)")
    naming = [f for f in contents(TABLES["transformer"]).findings if (1, 9) in f.units]
    assert any(cells(page, "features")[0][0] in finding.sentence for finding in naming)


def test_the_list_is_one_tab_stop_that_arrows_move_in_and_a_sort_keeps_the_focus(show):
    page = show("transformer", "unit=300")
    page.press("#unit-list th:has-text('unit') button", "Enter")
    assert title(page) == "Layer 5, unit 300" and len(listed(page)) < 400
    assert page.evaluate("document.activeElement.textContent") == "unit"
    assert page.locator("#unit-list tbody :is(button, a, [tabindex])").count() == 0
    page.keyboard.press("Shift+Tab")
    for key, unit in (("ArrowDown", 301), ("PageUp", 291), ("End", 399), ("Home", 0)):
        page.keyboard.press(key)
        assert title(page) == f"Layer 5, unit {unit}" and rows_in_sight(page).count(unit) == 1
    page.evaluate("document.getElementById('unit-list').scrollTop = 1e6")
    page.wait_for_selector('#unit-list tr[data-unit="399"]')


def test_a_sort_shows_the_top_of_the_new_order_of_a_long_list(show):
    page = show("transformer", "layer=0&unit=300&sort=unit")
    assert 300 in rows_in_sight(page)
    page.click("#unit-list th:has-text('area') button")
    units = TABLES["transformer"]["units.csv"].query("layer == 0")
    assert rows_in_sight(page)[:5] == units.nlargest(5, "area")["unit"].tolist()
    assert title(page) == "Layer 0, unit 300"


def test_the_list_of_all_layers_opens_with_the_models_slowest_unit(show):
    page = show("transformer", "layer=5")
    page.select_option("#layer-filter", "all")
    assert title(page) == "Layer 1, unit 9" and "2,400 units" in page.inner_text("#unit-count")
    assert "the model's slowest" in page.inner_text("#unit-summary")
    page.press("#unit-list table", "ArrowDown")  # the same number, in another layer
    assert title(page) == "Layer 0, unit 9" and "layers=all&layer=0&unit=9" in page.url
    assert "the model's slowest" not in page.inner_text("#unit-summary")
    assert len(traces(page, "map")[1]["x"]) == 399 and "layer 0" in page.inner_text("#map-key")
    show("transformer", "layer=5").click("#explorer-about >> text=slowest")
    assert title(page) == "Layer 1, unit 9" and page.input_value("#layer-filter") == "all"


def test_a_transformer_has_every_layer_and_nothing_about_connections(show):
    page = show("transformer", "layer=3")
    assert page.locator("#layer-filter option").count() == 7 and title(page) == "Layer 3, unit 9"
    text = page.inner_text("#explorer")
    assert "block output" in text
    assert not re.search(
        "(?i)connection|controller|projection|step|null\\b(?!時)|NaN|undefined", text
    )


def test_a_head_has_a_page_of_its_own_beside_the_dimension_of_the_same_number(show):
    page = show("gains and block", f"layer=2&unit={SLOW}")
    assert title(page) == f"Layer 2, unit {SLOW}" and "gain" not in page.inner_text("#explorer")
    page.click(f"#findings >> text=Explore head {SLOW}")
    assert title(page) == f"Layer 2, head {SLOW}" and listed(page)[0] == SLOW
    assert re.match("It is needed for distant context.* 40%", page.inner_text("#unit-summary"))
    assert len(listed(page)) == 8 and page.inner_text("#layer-filter").split() == ["0", "2", "all"]
    assert "40% (95% interval 30% to 50%)" in page.inner_text("#unit-gain")
    assert [row[1] for row in cells(page, "gain")] == ["0.500", "0.300", "0.125"]
    assert not re.search(
        "(?i)half-time|tracks|passage\\b|undefined|NaN", page.inner_text("#explorer")
    )
    page.select_option("#layer-filter", "0")
    page.click('#unit-list tr[data-unit="1"]')
    wait_for_title(page, "Layer 0, head 1")
    page.reload()
    assert title(page) == "Layer 0, head 1"
    page.select_option("#of-filter", "unit")
    page.wait_for_selector("#unit-curve")
    assert len(listed(page)) == 12 and page.is_hidden("#unit-gain")


def test_where_heads_are_mapped_one_page_has_all_that_is_known_of_a_head(show):
    page = show("gains and head", f"layer=2&unit={SLOW}")
    assert title(page) == f"Layer 2, head {SLOW}" and page.is_hidden("#of-filter")
    assert page.is_visible("#unit-curve") and "40%" in page.inner_text("#unit-gain")
    assert re.findall(r"(?i)\bunits?\b \w*", page.inner_text("#explorer")) == ["Unit explorer"]


def test_a_character_model_is_counted_in_characters_and_its_tokens_stay_text(show):
    page = show("characters", f"unit={SLOW}")
    assert "half-time 12.00 characters" in page.inner_text("#unit-facts")
    assert page.text_content("#unit-passage").startswith("".join(TOKENS))
    states = TABLES["characters"]["activations.npz"]["state_0"][:, SLOW]
    np.testing.assert_allclose([z for _, z in painted(page)], states, atol=0.07)
    assert page.is_hidden("text=What it tracks")
    page.click(f'#unit-list tr[data-unit="{EXCLUDED}"]')
    assert settled(page).inner_text("#unit-facts").startswith("No timescale (fit rises)")


def test_a_users_table_of_units_reaches_their_pages_as_text(show):
    page = show("characters", f"unit={SLOW}")
    page.click("#unit-parts summary:has-text('costs.csv')")
    assert "<b>Mine</b>" in page.inner_text("#unit-parts details")
    header, *rows = csv_rows(page, "#unit-parts details .download")
    assert header == COSTS.names[2:] and [row[0] for row in rows] == TOKENS[:4]
    assert [row[1:] for row in rows[::3]] == [["1.5e-09", "1234567"], ["", "1234567"]]
    assert show("characters", "unit=0").is_hidden("#unit-parts details")


def test_a_users_table_that_is_too_large_is_cut_and_the_page_says_so():
    tables, rng = invented(width=100, features=()), np.random.default_rng(0)
    text = [rng.bytes(150).hex() for _ in range(30_000)]
    large = with_costs(tables, layer=1, unit=np.arange(30_000) % 100, text=text, p=0.5, n=1)
    plain, cut = (explorer_data(Results(each), ANALYSES) for each in (tables, large))
    assert 5e5 < len(cut["layers"]["unit"]["1"]) - len(plain["layers"]["unit"]["1"]) < 2e6
    assert "costs.csv" in cut["limits"] and not plain["limits"]


@pytest.mark.parametrize(
    ("absent", "words"), [("features", "track|highest"), ("connectivity", "connection|role|MDS")]
)
def test_an_analysis_that_is_not_listed_leaves_no_trace_in_the_explorer(show, absent, words):
    page = show(f"no {absent}", f"unit={SLOW}&step=1000")
    assert not re.search(words, page.text_content("#explorer"))
    assert page.is_visible("#unit-curve") and cells(page, "effects")[0][1] == "confirmed"


def test_a_link_to_a_step_at_which_heads_were_not_measured_says_which_is_shown(show):
    page = show("no connectivity", "of=head&layer=0&unit=1&step=10")
    assert title(page) == "Layer 0, head 1 at step 1,000"
    assert "at step 1,000" in page.inner_text("#explorer-faults")


def test_on_a_phone_a_link_lands_on_its_unit_and_nothing_is_out_of_view(show):
    page = show("series", f"unit={SLOW}", on_phone=True)
    assert is_in_sight(page, "#unit-title") and out_of_view(page) == []
    page.click("nav >> text=Explorer")
    assert is_in_sight(page, "#unit-list") and f"unit={SLOW}" in page.url
    page.tap("#row-1-1")
    assert "unit 1 at" in title(page) and is_in_sight(page, "#unit-title")


def test_on_a_phone_pooled_seeds_have_every_figure_in_view(opener, run, tmp_path):  # noqa: F811
    folders = [run(cell, n, 20 + 10 * n, 100) for cell in ("lstm", "llama") for n in range(3)]
    open_once, problems = opener
    page = open_once(write_comparison(folders, tmp_path / "both"), on_phone=True)
    check_figures_on_a_phone(page, tmp_path / "both")
    assert problems == []


def test_on_a_phone_a_report_has_every_figure_in_view_and_the_map_scrolls(show, mapped_folder):
    page = show(mapped_folder / "report.html", on_phone=True)
    page.locator("#findings >> text=Explore unit").first.tap()
    assert is_in_sight(page, "#unit-title") and len(cells(page, "words")) == 6
    check_figures_on_a_phone(page, mapped_folder)
    page.locator("#unit-map").scroll_into_view_if_needed()
    box, before = page.locator("#unit-map").bounding_box(), page.evaluate("scrollY")
    touch = page.context.new_cdp_session(page)
    for kind, up in [("Start", 0), *(("Move", 30 * n) for n in range(1, 6)), ("End", None)]:
        points = [] if up is None else [{"x": 180, "y": box["y"] + 250 - up}]
        touch.send("Input.dispatchTouchEvent", {"type": f"touch{kind}", "touchPoints": points})
    page.wait_for_function("before => scrollY > before + 60", arg=before)
