import re
import runpy
from pathlib import Path

import pytest

from lm_dynamics.analyses.over_training.tables import OVER_TRAINING_LAYERS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("name", [path.name for path in sorted(ROOT.glob("docs/generate_*.py"))])
def test_a_generated_table_is_what_todays_code_gives(name):
    script = runpy.run_path(str(ROOT / "docs" / name))
    assert script["PAGE"].read_text("utf-8") == script["page"](), f"run docs/{name}"


def test_a_study_replaces_the_earlier_seeds_and_another_study_is_refused(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "docs")
    take = runpy.run_path(str(ROOT / "docs" / "import_study.py"))["take_statistics"]

    def make(*names):
        for name in names:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).touch()

    make("kept/lstm-0.csv", "kept/gru-0.csv", "out/statistics/lstm-5.csv")
    with pytest.raises(SystemExit, match="study=full"):
        take(tmp_path / "out", tmp_path / "kept")
    assert {path.stem for path in (tmp_path / "kept").iterdir()} == {"gru-0", "lstm-0"}
    make(f"out/runs/lstm_fast-5-analysis/{OVER_TRAINING_LAYERS.file}")
    take(tmp_path / "out", tmp_path / "kept")
    assert {path.stem for path in (tmp_path / "kept").iterdir()} == {"gru-0", "lstm-5"}


def test_links_between_pages_lead_somewhere():
    link = re.compile(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)")
    links = [(page, *found) for page in PAGES for found in link.findall(page.read_text())]
    assert any(anchor for *_, anchor in links)
    for page, target, anchor in links:
        path = page.parent / target if target else page
        assert path.exists(), f"{page.name}: {target}"
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text().lower(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings}
