"""The report in a real browser."""

import shutil

import numpy as np
import pytest

QUIET = """--disable-gpu --disable-quic --no-first-run --disable-background-networking
--disable-component-update --disable-sync""".split()  # noqa: SIM905


@pytest.fixture(scope="module")
def opened(mapped_folder):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    from playwright.sync_api import sync_playwright

    address, problems = (mapped_folder / "report.html").as_uri(), []

    def requested(request):
        if request.url != address and not request.url.startswith(("data:", "blob:")):
            problems.append(request.url)

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET)
        page = browser.new_context(offline=True).new_page()
        page.on("request", requested)
        page.on(
            "console", lambda message: message.type == "error" and problems.append(message.text)
        )
        page.on("pageerror", problems.append)
        page.on("dialog", problems.append)
        page.goto(address)
        yield page, problems
        browser.close()


@pytest.fixture
def page(opened):
    """The page with its filters cleared. No test may cause a request or an error."""
    page, problems = opened
    page.fill("#unit-filter", "")
    page.select_option("#kind-filter", "")
    page.select_option("#layer-filter", "1")
    yield page
    assert problems == []


def listed(page):
    return page.eval_on_selector_all(
        "#unit-list tbody tr", "rows => rows.map(r => +r.dataset.unit)"
    )


def test_every_picture_loads(page):
    widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
    assert len(widths) > 10
    assert min(widths) > 0


def test_a_click_on_a_row_shows_that_units_curve_fit_and_interval(page, mapped):
    page.click('#unit-list tr[data-unit="11"]')
    unit = mapped["units.csv"].query("layer == 1 and unit == 11").iloc[0]
    assert page.inner_text("#unit-title") == "Layer 1, unit 11: controller"
    assert f"{unit['ci_low']:.2f} to {unit['ci_high']:.2f}" in page.inner_text("#unit-facts")
    *_, measured, fit = page.evaluate("document.getElementById('unit-curve').data")
    curve = mapped["curves.npz"]["difference_1"][11]
    np.testing.assert_allclose(measured["y"], curve, atol=np.ptp(curve) / 400)
    halfway = (np.interp(0, fit["x"], fit["y"]) + fit["y"][-1]) / 2
    assert np.interp(unit["half_time"], fit["x"], fit["y"]) == pytest.approx(halfway, abs=0.01)


def test_a_click_on_the_map_and_on_a_connection_leads_to_that_unit(page):
    page.fill("#unit-filter", "17")
    dot = page.locator("#unit-map .point").first
    dot.scroll_into_view_if_needed()
    dot.hover(force=True)
    page.wait_for_selector("#unit-map .hovertext")
    dot.click(force=True)
    page.wait_for_selector("#unit-title:has-text('unit 17')")
    page.locator("#unit-connections button", has_text="unit 23").first.click()
    assert page.inner_text("#unit-title") == "Layer 1, unit 23: controller"


def test_units_can_be_sorted_and_filtered(page, mapped):
    page.click("#unit-list th:has-text('retained') button")
    units = mapped["units.csv"].query("layer == 1")
    assert listed(page) == units.sort_values("retained", ascending=False)["unit"].tolist()
    page.select_option("#kind-filter", "controller")
    assert sorted(listed(page)) == [2, 5, 11, 17, 23]
    page.select_option("#kind-filter", "")
    page.select_option("#layer-filter", "0")
    assert sorted(listed(page)) == list(range(8))


def test_the_passage_is_painted_with_the_units_states_and_its_tokens_stay_text(
    page, mapped, awkward_tokens
):
    page.click('#unit-list tr[data-unit="30"]')
    spans = page.eval_on_selector_all(
        "#unit-passage span", "s => s.map(e => [e.textContent, e.title])"
    )
    tokens, titles = zip(*spans, strict=True)
    assert list(tokens[: len(awkward_tokens)]) == awkward_tokens
    painted = [float(title.removeprefix("z = ")) for title in titles]
    np.testing.assert_allclose(painted, mapped["activations.npz"]["state_1"][:, 30], atol=0.08)
