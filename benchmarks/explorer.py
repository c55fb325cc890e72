"""How long the unit explorer takes in Chromium, on made-up tables of 30 layers of 1,536 units.

python -m benchmarks.explorer [SNAPSHOTS]
"""

import shutil
import sys
import tempfile
from pathlib import Path
from statistics import median
from time import perf_counter

from playwright.sync_api import sync_playwright

from lm_dynamics.analyses import ANALYSES
from lm_dynamics.api.results import Results
from lm_dynamics.report.explorer import explorer_data
from lm_dynamics.report.page import Contents, Frame, render_page
from tests.report.invented import invented

# From the change to the frame that shows it, in milliseconds.
TIMED = """async changes => {
    const start = performance.now();
    await change(changes);
    await new Promise(done => requestAnimationFrame(() => setTimeout(done)));
    return performance.now() - start;
}"""


def main(snapshots=0):
    steps, features = range(snapshots), [f"feature {n}" for n in range(22)]
    results = Results(invented(30, 1536, tuple(steps), state="block", features=features))
    start = perf_counter()
    frame = Frame("", "", [], [], explorer=explorer_data(results, ANALYSES))
    html = render_page(frame, Contents([], None, None), {})
    print(f"written in {perf_counter() - start:.1f} s: {len(html) / 1e6:.1f} MB")
    actions = {
        "select a unit": [{"unit": 100 * n} for n in range(5)],
        "sort": [{"sort": name} for name in ("area", "-area", "unit", "retained", "-half_time")],
        "filter": [{"show": kind} for kind in ("long", "short", "", "medium", "")],
        "move a step": [{"step": step} for step in steps[:5]],
        "open a layer": [{"layer": n} for n in range(5)],
    }
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        (path := Path(folder, "report.html")).write_text(html, "utf-8")
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, start = browser.new_context(offline=True).new_page(), perf_counter()
        page.goto(f"{path.as_uri()}#explorer")
        page.wait_for_selector("#explorer[aria-busy=false]")
        print(f"opened in {perf_counter() - start:.1f} s")
        for name, changes in actions.items():
            if times := [page.evaluate(TIMED, each) for each in changes]:
                print(f"{name}: {median(times):.0f} ms (at most {max(times):.0f})")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
