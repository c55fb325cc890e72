import json

import pandas as pd
import pytest

from lm_dynamics.api.results import TABLES as ALL
from lm_dynamics.core.tables import write_tables
from lm_dynamics.report.privacy import with_short_paths, without_text
from lm_dynamics.study.comparison import read_comparison
from tests.conftest import contents, drawn


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("/home/ann lee/my text.txt", "…/my text.txt"),
        ("lm-train 'data.path=/home/ann lee/b' out=/srv/c", "lm-train 'data.path=…/b' out=…/c"),
        ("Skipped /home/ann lee/x/a.pdf, and /srv/b.", "Skipped …/a.pdf, and …/b."),
        ("checkpoint=hf:/srv/models/tiny x=[/srv/a,/srv/b]", "checkpoint=hf:…/tiny x=[…/a,…/b]"),
        ("/srv/run/checkpoints/best.ckpt", "…/run/checkpoints/best.ckpt"),
        ("/srv/own.py:Stage", "…/own.py:Stage"),
        (r"in C:\Users\ann\text.txt", "in …/text.txt"),
        ("Both /srv/one/text and /srv/two/text", "Both …/one/text and …/two/text"),
        ("https://example.org/a runs/first ../b ~/c </s> 1 / 2 and/or /", ...),
    ],
)
def test_absolute_paths_are_cut_to_their_ends_and_nothing_else_is(text, expected):
    shown = with_short_paths({"path": "/home/ann lee/corpus", "notes": [text]})
    assert shown == {"path": "…/corpus", "notes": [text if expected is ... else expected]}


def test_no_place_that_holds_words_keeps_them():
    summary = {"warnings": ["zqx"], "notes": ["zqx"], "probes": {"skipped": {"pos": "zqx"}}}
    tables = {"summary.json": summary, "mine.csv": pd.DataFrame({"text": ["zqx"]})}
    tables["findings.csv"] = pd.DataFrame({"sentence": ["zqx"]})
    for table in ALL:
        if "word" in table.names:
            tables[table.file] = pd.DataFrame({"word": ["zqx"]})
        elif table.file.endswith(".jsonl"):
            tables[table.file] = [["zqx"]]
    kept = without_text(tables, ALL)
    assert "zqx" not in json.dumps(kept, default=pd.DataFrame.to_csv)
    assert "unit_traces.csv" in kept and "custom_sections.jsonl" not in kept


def test_a_trace_without_its_words_is_drawn_over_their_positions(needed):
    tables = without_text(needed, ALL)
    plot = next(plot for plot in contents(tables).plots if plot.name == "unit_traces")
    ax = drawn(tables, plot)[0].axes[-1]
    assert [int(label.get_text()) for label in ax.get_xticklabels()] == list(ax.get_xticks()) != []


def test_only_finished_runs_on_one_text_are_pooled(made_up, tmp_path):
    runs = {
        "a": ("/srv/one/text", "1", "finished"),
        "b": ("/srv/one/text", "1", "finished"),
        "elsewhere": ("/srv/two/text", "1", "finished"),
        "edited": ("/srv/one/text", "2", "finished"),
        "stopped": ("/srv/one/text", "1", "interrupted"),
    }
    for seed, (name, (path, data_hash, status)) in enumerate(runs.items()):
        config = {"config.yaml": {"seed": seed, "data": {"path": path}}}
        write_tables(tmp_path / name, made_up({}, data_hash=data_hash, status=status) | config)
    pools = read_comparison([tmp_path / name for name in runs]).pools
    assert [list(p.runs) for p in pools] == [["a", "b"], ["elsewhere"], ["edited"], ["stopped"]]
    assert not any("/srv" in pool.label for pool in pools)
