"""An analysis is its folder and its line in the list, and nothing more."""

import os
import shutil
import subprocess
import sys

import pytest

from lm_dynamics import Results
from tests.conftest import ROOT

# With each, those that need its tables.
DELETED = [
    ["context"],
    *(
        pytest.param(names, marks=pytest.mark.slow)
        for names in (
            ["windows", "ngrams", "recall", "reading", "suites"],
            ["features", "directions"],
            ["directions"],
            ["pairs", "effects"],
            ["connectivity", "ablation"],
            ["over_training", "concentration"],
            ["similarity", "readouts"],
        )
    ),
]
COMMANDS = """
import sys
from lm_dynamics.analyses import AnalysisSettings
from lm_dynamics.cli import main
from lm_dynamics.report import writing

writing.save_figures = lambda figures, _: dict(figures) and {}
small = "trials=10 random_contexts=2 normalisation_tokens=200 resamples=5 window_passages=16"
small += " passages=2 passage_tokens=60 feature_words=1024"
known = [each for each in small.split() if each.partition("=")[0] in AnalysisSettings.model_fields]
for name, arguments in [
    ("train", [*sys.argv[1:], "probes.steps=[0,30]", "out=run"]),
    ("analyze", ["checkpoint=run", *(f"analysis.{each}" for each in known), "out=analysis"]),
    ("report", ["run", "analysis", "out=both"]),
]:
    sys.argv = [name, *arguments]
    getattr(main, name)()
"""


@pytest.mark.parametrize("names", DELETED, ids="+".join)
def test_without_an_analysis_both_commands_and_the_reports_still_work(names, tiny, tmp_path):
    for folder in ("lm_dynamics", "conf"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns(*names))
    listing = tmp_path / "lm_dynamics" / "analyses" / "__init__.py"
    lines = listing.read_text().splitlines(keepends=True)
    listing.write_text("".join(line for line in lines if line.strip(' ",\n') not in names))
    # These two overrides are settings of concentration and of similarity.
    tiny = [each for each in tiny if not each.startswith(("probes.concentration", "probes.rank"))]
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    subprocess.run(
        [sys.executable, "-c", COMMANDS, *tiny], cwd=tmp_path, env=environment, check=True
    )
    heard = set(Results.read(tmp_path / "analysis")["findings"]["analysis"])
    assert "timescales" in heard and not heard.intersection(names)
    assert (tmp_path / "both" / "report.html").is_file()
