import re
import runpy
from collections import Counter, defaultdict
from pathlib import Path
from statistics import fmean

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


def test_a_model_is_imported_with_all_its_seeds_and_another_study_is_refused(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "docs")
    take = runpy.run_path(str(ROOT / "docs" / "import_study.py"))["take_statistics"]
    out, study = tmp_path / "out", tmp_path / "study"
    for folder, names in (
        (study, "lstm-0 gru-0"),
        (out, "lstm-5 lstm-6 lstm-8 gru-5 gru-6 gru-7 mamba-5"),
    ):
        (folder / "statistics").mkdir(parents=True)
        for name in names.split():
            (folder / "statistics" / f"{name}.csv").touch()

    def kept_after(name):
        seeds = {"lstm": "568", "gru": "56789", "mamba": "5"}
        plan = {m: {"study": name, "runs": [f"{m}-{n}" for n in seeds[m]]} for m in seeds}
        write_table(out / "plan.json", plan)
        take(out, study)
        return {path.stem for path in (study / "statistics").iterdir()}

    with pytest.raises(SystemExit, match="make replicate"):
        kept_after("quick")
    assert kept_after("architectures") == {"gru-0", "lstm-5", "lstm-6", "lstm-8", "mamba-5"}
    assert list(read_table(study / "plan.json")) == ["lstm", "mamba"]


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


def test_words_are_scored_by_frequency_as_a_plain_loop_does(trained_run):
    by_frequency = runpy.run_path(str(ROOT / "docs" / "rare_words.py"))["by_frequency"]
    model = lm_dynamics.load(trained_run / "checkpoints" / "best.ckpt")
    corpus = prepare_corpus(next(past_runs(model)).data, "word")
    ids, counts = corpus.test.ids.tolist(), Counter(corpus.train.ids.tolist())
    for length, rows in zip((32, 256), by_frequency(model, (32, 256)), strict=True):
        expected = defaultdict(list)
        for start in range(0, len(ids) // 256 * 256, length):
            scores = model.network.score([ids[start : start + length]])[0].tolist()
            for n in (n for n in range(length) if n % 32 >= 16):
                band = max(b for b in (0, 100, 1000, 10_000) if counts[ids[start + n]] >= b)
                expected[band].append(scores[n])
        means = {band: fmean(scores) for band, scores in expected.items()}
        assert len(means) > 1
        assert rows.set_index("band")["nats"].to_dict() == pytest.approx(means, abs=1e-5)
