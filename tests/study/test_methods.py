"""The methods paragraph lets a reader repeat a run."""

import copy

import pytest

from lm_dynamics import Results
from lm_dynamics.api.settings import AnalyzeSettings
from lm_dynamics.core.settings import flattened, leaves, nested
from lm_dynamics.report.methods import SECTION
from lm_dynamics.study.methods import changed_settings
from lm_dynamics.training.settings import TrainSettings
from tests.conftest import ROOT, contents

STORED = ROOT / "tests" / "release" / "v2"
CHANGE_NO_NUMBER = ("out", "resume", "checkpoint.every_")


@pytest.mark.parametrize(
    ("kind", "group"), [("training", TrainSettings), ("analysis", AnalyzeSettings)]
)
def test_every_setting_that_changes_a_number_is_stated_unless_it_is_the_default(kind, group):
    def stated(config):
        summary = {"kind": kind, "model": {"architecture": ""} if kind == "analysis" else None}
        run = Results({"summary.json": summary, "config.yaml": config})
        return " ".join(changed_settings(run))

    defaults = group().model_dump(mode="json")
    assert stated(defaults).count("=") <= 1  # the seed is always given
    for key, _ in leaves(defaults, empty=True):
        name = ".".join(key)
        is_unused = kind == "analysis" and name in ("data.vocab_size", "checkpoint")
        if not name.startswith(CHANGE_NO_NUMBER) and not is_unused:
            changed = nested(dict(leaves(defaults, empty=True)) | {key: 0.123})
            assert f" {name}=0.123" in stated(changed), name
    assert len(flattened(defaults)) > 50


def test_the_paragraph_gives_the_recipe_in_words_and_ends_with_the_settings():
    tables = copy.deepcopy(Results.read(STORED / "finished").tables)
    recipe = {"algorithm": "sgd", "learning_rate": 20, "embedding_rate": 3, "candidates": 800}
    tables["config.yaml"]["optimizer"] |= recipe
    tables["config.yaml"]["data"]["path"] = None
    paragraph, _ = contents(tables).methods()
    for phrase in ("60 for the embedding", "800 candidates", "first 3%", "40 steps", "Wikipedia"):
        assert phrase in paragraph
    assert "optimizer.embedding_rate=3" in paragraph and "probes.rank=4" in paragraph


def test_an_analysis_names_its_checkpoint_and_step():
    tables = Results.read(STORED / "transformer_analysis").tables
    tables["summary.json"] |= {"snapshots": [], "checkpoint_step": 3000}
    tables["config.yaml"]["checkpoint"] = "hf:EleutherAI/pythia-14m"
    opening = next(iter(SECTION.methods(Results(tables))))
    assert "hf:EleutherAI/pythia-14m" in opening and "step 3,000" in opening
    assert Results(tables).model_name == "pythia-14m"
