import io
import re
import zlib

import pytest
from fontTools.ttLib import TTFont
from joblib.externals import loky

from lm_dynamics import Analysis, Finding
from lm_dynamics.analyses import ANALYSES
from lm_dynamics.api.reports import write_report
from lm_dynamics.api.results import Results
from lm_dynamics.core.errors import DataError
from lm_dynamics.core.sections import Section
from lm_dynamics.core.tables import write_tables
from lm_dynamics.pipeline.analysis import imported
from lm_dynamics.report import saving
from lm_dynamics.report.custom import run_sections
from lm_dynamics.report.explorer import explorer_data
from lm_dynamics.report.page import Contents, Frame, render_page
from lm_dynamics.report.writing import sections_of
from tests.conftest import contents
from tests.report.invented import invented

LOSS = {("train_loss",): {10: 5.0, 20: 4.0}}


def test_every_figure_is_on_the_page_and_saved_as_png_vector_pdf_and_csv(mapped_folder):
    shown = set(
        re.findall(r'<figure id="figure-(\w+)"', (mapped_folder / "report.html").read_text())
    )
    assert {"timescale_distribution", "core_graph", "mds_map", "ablation"} <= shown
    assert {path.name for path in (mapped_folder / "figures").iterdir()} == {
        f"{name}.{suffix}" for name in shown for suffix in ("png", "pdf", "csv")
    }
    pdf = (mapped_folder / "figures" / "mds_map.pdf").read_bytes()
    assert b"/FontFile2" in pdf
    assert b"/Subtype /Type3" not in pdf


def test_saved_tables_give_the_findings_of_those_in_memory(mapped, mapped_folder, prose):
    text = prose(mapped_folder / "report.html").replace("&#39;", "'").replace("&lt;", "<")
    sentences = Results(mapped).findings()
    assert len(sentences) > 10 and all(sentence in text for sentence in sentences)
    assert not re.search(r"\b(nan|None|inf)\b", text)


def test_a_run_interrupted_at_step_zero_gets_plain_statements(made_up, tmp_path, prose):
    write_tables(tmp_path, made_up({}, status="interrupted", steps=0))
    text = prose(write_report(tmp_path))
    assert "The run was interrupted after 0 steps." in text
    assert "Concentration was not measured." in text
    assert not (tmp_path / "figures").exists()


def test_an_analysis_of_curves_alone_says_what_is_missing(analysed_files, make_model):
    results = Results(
        analysed_files(make_model("gru", level="char"), preset="timescales", passages=0)
    )
    frame = Frame("", "", [], [], explorer=explorer_data(results, ANALYSES))
    page = render_page(frame, contents(results.tables), {})
    assert "Connectivity was not measured." in page
    assert "No units were ablated." in page
    assert "timescale under 3 characters" in page


def test_the_page_ends_with_the_command_and_settings_and_escapes_them(made_up, tmp_path):
    tables = made_up({}, command="train.py out=</pre>", warnings=["<b>"], versions={"torch": "9.9"})
    write_tables(tmp_path, tables | {"config.yaml": {"model": {"cell": "<i>"}}})
    page = write_report(tmp_path).read_text()
    for text in ("out=&lt;/pre&gt;", "<li>&lt;b&gt;</li>", "model.cell</span> &lt;i&gt;", "9.9"):
        assert text in page


def test_redrawing_gives_the_same_bytes_and_drops_only_its_own_stale_figures(made_up, tmp_path):
    def files():
        write_report(tmp_path)
        return {p.name: p.read_bytes() for p in tmp_path.rglob("*") if p.is_file()}

    write_tables(tmp_path, made_up(LOSS))
    first = files()
    assert {"learning_curves.png", "learning_curves.pdf"} < set(first) and files() == first
    (tmp_path / "figures" / "mine.png").touch()
    write_tables(tmp_path, made_up({}))
    tables = {"metrics.csv", "summary.json", "claims.csv", "checks.csv"}
    tables |= {"gates.csv", "questions.csv", "findings.csv"}
    assert set(files()) == {*tables, "report.html", "mine.png"}


def test_a_second_process_that_was_started_early_saves_the_same_bytes(
    mapped_folder, tmp_path, monkeypatch
):
    if loky.cpu_count() == 1:
        pytest.skip("needs two cores")
    results = Results.read(mapped_folder)
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    monkeypatch.setattr(saving, "_drawn", None)  # so that this process cannot have drawn them
    plots = {plot.name: plot for plot in contents(results.tables).plots}
    with saving.second_process() as (_, started):
        started.result(60)
        for name in ("mds_map", "slowest_units"):
            one = Contents([("", Section("", [plots[name]]))], results, results.labels())
            saving.save_figures(((name, figure) for *_, figure in one.figures()), tmp_path)
    files = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    assert len(files) == 4
    assert files == {name: (mapped_folder / "figures" / name).read_bytes() for name in files}


def test_the_analyses_that_a_report_does_not_ask_have_nothing_to_say(training, mapped):
    unprobed = {file: training[file] for file in ("summary.json", "config.yaml")}
    for results in map(Results, (training, unprobed, mapped)):
        unasked = [
            section
            for analysis in ANALYSES
            for section in imported(analysis.sections)
            if section not in sections_of(analysis, results)
        ]
        assert unasked
        for section in unasked:
            assert not any(section.findings(results)) and not any(section.methods(results))
            assert all(course.curve.empty for course in section.courses(results))
            tables = [plot.table(results) for plot in section.plots]
            tables += [listing(results).cells for listing in section.listings]
            assert all(rows is None or rows.empty for rows in tables), section.title
            assert not section.widget(results)


def test_the_units_that_a_users_finding_names_get_links_to_the_explorer(mapped):
    finding = Finding("Two units matter.", units=[(1, 3), (0, 2), (1, 3)])
    mine = Analysis("mine", sections=[Section("Mine", findings=lambda _: [finding])])
    (stored,) = run_sections([mine], results := Results(mapped), [])
    frame = Frame("", "", [], [], explorer=explorer_data(results, ANALYSES))
    page = render_page(frame, contents({"custom_sections.jsonl": [stored]} | mapped), {})
    answer = page[page.index(finding.sentence) :].partition("</article>")[0]
    assert re.findall(r"layer=(\d)&amp;unit=(\d)", answer) == [("1", "3"), ("0", "2")]


def test_a_folder_that_is_no_run_is_refused(tmp_path):
    with pytest.raises(DataError, match="is not a run"):
        write_report(tmp_path)


def test_the_page_of_a_2_x_650_model_is_under_ten_megabytes(mapped, mapped_folder):
    def size(tables):
        frame = Frame("", "", [], [], explorer=explorer_data(Results(tables), ANALYSES))
        return len(render_page(frame, Contents([], None, None), {}).encode())

    pictures = (mapped_folder / "report.html").stat().st_size - size(mapped)
    wide = invented(width=650, features=[f"feature {n}" for n in range(22)])
    assert size(wide) + 2 * pictures < 10e6  # a wider model's figures are denser


def test_a_pdf_embeds_every_character_that_its_figure_shows(made_up, tmp_path):
    write_tables(tmp_path, made_up({("Жук",): {10: 5.0, 20: 4.0}}))
    write_report(tmp_path)
    pdf = (tmp_path / "figures" / "own_probes.pdf").read_bytes()
    streams = [
        zlib.decompress(each) for each in re.findall(rb"stream\n(x.*?)\nendstream", pdf, re.S)
    ]
    fonts = [TTFont(io.BytesIO(each)) for each in streams if each.startswith(b"\0\1\0\0\0")]
    embedded = {chr(code) for font in fonts for code in font.getBestCmap() or ()}
    assert set("ЖукValueTraining20") <= embedded
