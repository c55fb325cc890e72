"""Analyses that ran only some stages, or a user's own."""

import re

import numpy as np
import pytest

from lm_dynamics import Column, Results, Stage, Table, analyze
from lm_dynamics.analyses import ANALYSES
from lm_dynamics.report.explorer import explorer_data
from lm_dynamics.report.page import Frame, render_page
from tests.conftest import LITTLE_FUNCTION, contents

WIDTHS = Table(
    "widths.csv",
    "How <b>wide</b> it is.",
    [Column("name", str, "what is meant"), Column("units", float, "how many")],
)
ARRAYS, FACTS, LINES = (Table(file, "More.") for file in ("a.npz", "b.json", "c.jsonl"))
NOTHING, NEVER = (Table(f"{name}.csv", "Less.", WIDTHS.columns) for name in ("nothing", "never"))


class Widths(Stage):
    gives = (WIDTHS, ARRAYS, FACTS, LINES, NOTHING, NEVER)

    def run(self, job):
        rows = [{"name": "007", "units": sum(job.model.network.widths)}]
        rows += [{"name": "<script>", "units": np.nan}] * 59
        others = {ARRAYS: {"x": np.ones((2, 3))}, FACTS: {"deep": {"n": 4}}, LINES: [["a", "b"]]}
        return {WIDTHS: rows, NOTHING: [], **others}


class Unserved(Stage):
    needs = ("units.csv",)


def test_a_users_tables_reach_results_and_the_report(make_model, toy_text, tmp_path, prose):
    arguments = make_model(widths=(8, 5)), toy_text / "story-00.txt", tmp_path
    returned = analyze(*arguments, preset="none", custom_stages=[Widths(), Unserved()])
    for results in (returned, Results.read(tmp_path)):
        assert results.widths.iloc[0].tolist() == ["007", 13]
    text = prose(tmp_path / "report.html")
    for phrase in (
        "Your tables 5 tables widths.csv How &lt;b&gt;wide&lt;/b&gt; it is.",
        "It has 60 rows, and the first 50 are shown.",
        "units: how many name units 007 13 &lt;script&gt; – ",
        "x an array of shape (2, 3)",
        "deep.n 4",
        "nothing.csv Less. It has 0 rows.",
        "The unserved stage was left out: it needs units.csv",
    ):
        assert phrase in text
    assert text.count("&lt;script&gt;") == 49 and "never.csv" not in text


def test_an_ablation_alone_is_reported_without_a_map(make_model, toy_text, tmp_path, prose):
    small = {"passages": 4, "passage_tokens": 60, "matched_groups": 2, "max_perplexity": 1e6}
    results = analyze(make_model(), toy_text, tmp_path, preset="none", ablate=[1, 2], **small)
    text = prose(tmp_path / "report.html")
    assert "units" not in results and "Silencing the 2 named units" in results.findings()[0]
    assert "No timescales were measured." in text and "main condition" not in text
    assert not re.search(r"\b(nan|None|inf)\b", text)
    drawn = {path.stem for path in (tmp_path / "figures").iterdir()}
    assert drawn == {"ablation", "ablation_fixed", "ablation_matched", "ablation_by_norm"}


@pytest.fixture(scope="module")
def deep(analysed_files, make_model):
    """The map of a model that has many layers, and no gate weights."""
    model = make_model("rnn_relu", widths=(4,) * 6)
    with pytest.MonkeyPatch.context() as patch:  # of the class, since a copy is analysed
        patch.setattr(type(model.network), "gate_weights", lambda self, layer: {})
        return analysed_files(model, untrained=False, **LITTLE_FUNCTION)


def test_a_stage_that_the_model_cannot_serve_gives_its_reason_in_its_section(deep):
    results = Results(deep)
    frame = Frame("", "", [], [], explorer=explorer_data(results, ANALYSES))
    page = render_page(frame, contents(deep), {})
    section = page.split('<section id="connectivity">')[1].split("</section>")[0]
    assert "stage was left out: the model has no hidden-to-gate weights." in section
    assert '<option value="controller">' not in page
    assert not re.search("controller|gate|projection", " ".join(results.findings()))
