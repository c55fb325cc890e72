"""A run's corpus, named again, gives only text that the run was not trained on."""

import shutil

import pytest
import torch

import lm_dynamics
from lm_dynamics import Results
from lm_dynamics.core.errors import SettingError, collected_warnings
from lm_dynamics.pipeline.stages import Stage
from lm_dynamics.text.corpus import HeldOut

BRIEF = ["probes=none", "probes.steps=[0]", "trainer.max_steps=1", "trainer.validate_every=1"]


@pytest.fixture(scope="module")
def first(train, tmp_path_factory):
    return train(tmp_path_factory.mktemp("first") / "run", *BRIEF, "data.seed=1")


@pytest.fixture
def moved(toy_text, tmp_path):
    return shutil.copytree(toy_text, tmp_path / "moved")


@pytest.fixture
def grown(moved):
    (moved / "a-new-story.txt").write_text("The baker opened the tower. " * 300)
    return moved


def last(run):
    return run / "checkpoints" / "last.ckpt"


def names(documents):
    return {document.name for document in documents}


def held_out(run):
    return names(HeldOut.load(run / "probes").documents)


def analysed(model, corpus=None, **settings):
    """The material that an analysis gives its stages."""
    materials = []

    class Spy(Stage):
        gives = ()

        def run(self, job):
            materials.append(job.material)
            return {}

    settings |= {"data": {"path": corpus and str(corpus)}, "probes": {"enabled": False}}
    lm_dynamics.analyze(model, preset="none", custom_stages=[Spy()], **settings)
    return materials[0]


@pytest.mark.parametrize("corpus", ["toy_text", "moved", "grown"])
def test_an_analysis_of_the_runs_corpus_reads_what_the_run_held_out(first, corpus, request):
    material = analysed(last(first), request.getfixturevalue(corpus))
    assert names(material.documents) == held_out(first)


def test_a_file_that_the_run_trained_on_gives_no_held_out_text_of_its_own(first, toy_text):
    trained = min(path for path in toy_text.iterdir() if path.name not in held_out(first))
    assert names(analysed(last(first), trained).documents) == held_out(first)


def test_another_corpus_gives_its_own_held_out_text(first, toy_text, tmp_path):
    for path in sorted(toy_text.iterdir())[:10]:
        (tmp_path / f"other-{path.name}").write_text(path.read_text().replace(" the ", " the old "))
    assert all(
        name.startswith("other") for name in names(analysed(last(first), tmp_path).documents)
    )


def test_fine_tuning_keeps_the_split_of_every_run_before_it(first, train, moved, tmp_path):
    other = tmp_path / "other.txt"
    other.write_text("The baker opened the tower. " * 300)
    second = train(tmp_path / "second", *BRIEF, f"init={last(first)}", f"data.path={other}")
    again = [*BRIEF, f"init={last(second)}", f"data.path={moved}", f"init_corpus={moved}"]
    third = train(tmp_path / "third", *again)
    assert held_out(third) == held_out(first)
    results = Results.read(third)
    assert results.config["data"]["seed"] == 1
    at_start = results.metrics.query("step == 0").set_index("metric").value
    assert at_start["init_corpus_perplexity"] == pytest.approx(at_start["valid_perplexity"])
    train(third, *again, "resume=true", "trainer.max_steps=2")
    assert Results.read(third).summary["steps"] == 2


def test_init_corpus_is_scored_on_the_validation_text_of_its_run(first, train, moved, tmp_path):
    tuned = train(tmp_path / "tuned", *BRIEF, f"init={last(first)}", f"init_corpus={moved}")
    scores = Results.read(tuned).metrics.query("metric == 'init_corpus_perplexity'").value
    assert scores.iloc[0] == pytest.approx(Results.read(first).summary["valid_perplexity"])


def test_fine_tuning_on_the_runs_corpus_and_more_is_refused(first, train, grown, tmp_path):
    with pytest.raises(SettingError, match=r"(?s)was trained on.*only the new text"):
        train(tmp_path / "tuned", *BRIEF, f"init={last(first)}", f"data.path={grown}")


def test_a_checkpoint_outside_its_run_keeps_the_runs_split(first, train, moved, tmp_path):
    copy = shutil.copy(last(first), tmp_path)
    with collected_warnings() as warnings:
        assert names(analysed(copy, moved).documents) == held_out(first)
    assert not any("data.seed" in warning for warning in warnings)
    tuned = train(tmp_path / "tuned", *BRIEF, f"init={copy}", f"data.path={moved}")
    assert held_out(tuned) == held_out(first)


def test_a_checkpoint_that_stores_no_split_warns_of_one_that_is_not_its_own(first, moved, tmp_path):
    torch.save(torch.load(last(first)) | {"data": None}, tmp_path / "bare.ckpt")
    with collected_warnings() as warnings:
        assert names(analysed(tmp_path / "bare.ckpt", moved).documents) != held_out(first)
    assert any("data.seed" in warning for warning in warnings)


def test_two_runs_are_compared_on_what_both_held_out(first, train, moved, tmp_path):
    second = train(tmp_path / "second", *BRIEF, f"data.path={moved}", "data.seed=2")
    both = held_out(first) & held_out(second)
    assert both and both != held_out(first)
    assert names(analysed(last(first)).documents_for(lm_dynamics.load(last(second)))) == both
