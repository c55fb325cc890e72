import importlib
import re
import runpy
import shutil
import tempfile
from collections import Counter, defaultdict
from pathlib import Path
from statistics import fmean

import pandas as pd
import pytest

import lm_dynamics
from lm_dynamics.core.tables import read_table, write_table
from lm_dynamics.pipeline.held_out import past_runs
from lm_dynamics.text.corpus import prepare_corpus

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("name", [path.name for path in sorted(ROOT.glob("docs/generate_*.py"))])
def test_a_generated_table_is_what_todays_code_gives(name):
    script = runpy.run_path(str(ROOT / "docs" / name))
    assert script["PAGE"].read_text("utf-8") == script["page"](), f"run docs/{name}"


@pytest.fixture
def importer(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "docs")
    return importlib.import_module("import_study")


@pytest.fixture
def kept_after(importer, tmp_path):
    """The files in study/ after the import of a folder whose models have finished these seeds."""

    def take(name, planned="56", **finished):
        out, study = Path(tempfile.mkdtemp(dir=tmp_path)), tmp_path / "study"
        plan = {m: {"study": name, "runs": [f"{m}-{n}" for n in planned]} for m in finished}
        write_table(out / "plan.json", plan)
        (out / "statistics").mkdir()
        for run in (f"{model}-{n}" for model, seeds in finished.items() for n in seeds):
            (out / "statistics" / f"{run}.csv").touch()
        importer.take_statistics(out, study)
        runs = {run for about in read_table(study / "plan.json").values() for run in about["runs"]}
        assert runs == {path.stem for path in study.glob("statistics/*")}
        return {path.stem for path in study.rglob("*.csv")}

    return take


def test_a_model_is_imported_with_all_its_seeds_and_beside_its_own_study(kept_after, capsys):
    assert kept_after("architectures", lstm="56", gru="5") == {"lstm-5", "lstm-6"}
    for name, seeds, cause in ("quick", "56", "this page's study"), ("gpu", "5", "all its seeds"):
        with pytest.raises(SystemExit, match=cause):
            kept_after(name, lstm=seeds)
    assert kept_after("architectures", lstm="", gru="56") == {"lstm-5", "lstm-6", "gru-5", "gru-6"}
    assert kept_after("gpu", mamba="56") == {"mamba-5", "mamba-6"}
    assert capsys.readouterr().out.endswith("Imported: mamba\nKept: none\nRemoved: gru, lstm\n")
    assert kept_after("gpu", planned="68", mamba="68") == {"mamba-6", "mamba-8"}


@pytest.mark.parametrize(
    ("name", "model", "stays"),
    [
        ("architectures", "gru", True),
        ("architectures", "lstm_matched", False),
        ("gpu", "gru", False),
    ],
)
def test_the_table_of_rare_words_goes_with_either_of_its_models(
    importer, kept_after, monkeypatch, name, model, stays
):
    monkeypatch.setattr(importer, "rare_words", lambda *_: pd.DataFrame({"nats": [0.0]}))
    assert "rare_words" in kept_after("architectures", lstm_matched="56", lstm_timescales="56")
    assert ("rare_words" in kept_after(name, **{model: "56"})) == stays


@pytest.mark.parametrize("model", ["gru", "distilgpt2", "lstm_long", "lstm_timescales", "mamba"])
def test_a_page_is_written_from_one_model_alone(importer, tmp_path, model):
    out, page = tmp_path / "out", tmp_path / "claims.md"
    shutil.copytree(ROOT / "docs" / "study", out)
    write_table(out / "plan.json", {model: read_table(out / "plan.json")[model]})
    shutil.copy(ROOT / "docs" / "claims.md", page)
    (tmp_path / "images").mkdir()
    importer.main(out, page)
    assert f"| every seed must reach | {model} |\n" in page.read_text("utf-8")
    assert "| lstm_matched |" not in page.read_text("utf-8")
    assert any((tmp_path / "images").iterdir()) == (model == "mamba")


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


def test_words_are_scored_by_frequency_as_a_plain_loop_does(importer, trained_run):
    model = lm_dynamics.load(trained_run / "checkpoints" / "best.ckpt")
    corpus = prepare_corpus(next(past_runs(model)).data, "word")
    ids, counts = corpus.test.ids.tolist(), Counter(corpus.train.ids.tolist())
    for length, rows in zip((32, 256), importer.by_frequency(model, 32, 256), strict=True):
        expected = defaultdict(list)
        for start in range(0, len(ids) // 256 * 256, length):
            scores = model.network.score([ids[start : start + length]])[0].tolist()
            for n in (n for n in range(length) if n % 32 >= 16):
                band = max(b for b in (0, 100, 1000, 10_000) if counts[ids[start + n]] >= b)
                expected[band].append(scores[n])
        means = {band: fmean(scores) for band, scores in expected.items()}
        assert len(means) > 1
        assert rows.set_index("band")["nats"].to_dict() == pytest.approx(means, abs=1e-5)
