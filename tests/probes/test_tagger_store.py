import shutil

import pytest

from lm_dynamics.errors import DataError, StorageError, collected_warnings
from lm_dynamics.probes import tagger_store


@pytest.fixture
def run(prepare, tmp_path, monkeypatch):
    """A run's probes folder on a machine whose cache is empty."""
    prepare(folder=tmp_path / "probes")
    monkeypatch.setenv("LM_DYNAMICS_CACHE", str(tmp_path / "empty"))
    return tmp_path / "probes"


@pytest.fixture
def trained(monkeypatch):
    """The labels of each tagger that is trained from now on."""
    calls, train = [], tagger_store.train_tagger

    def spy(*arguments):
        result = train(*arguments)
        calls.append(result.tagger.labels)
        return result

    monkeypatch.setattr(tagger_store, "train_tagger", spy)
    return calls


def contents(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def test_a_runs_taggers_are_reused_without_writing_to_it(suite, run, trained, prepare, make_model):
    before, model = contents(run), make_model(seed=3)
    assert prepare(reuse=run).measure(model).rows == suite.measure(model).rows
    assert trained == []
    assert contents(run) == before


def test_a_wider_model_shares_the_cached_taggers(suite, trained, prepare, make_model):
    wider = prepare(make_model("gru", widths=(20,), level="char"))
    assert trained == []
    assert wider.summary["fingerprint"] == suite.summary["fingerprint"]


def test_an_edited_treebank_retrains_its_tagger_only(run, trained, prepare, treebank, tmp_path):
    edited = tmp_path / treebank.name
    edited.write_text(treebank.read_text().replace("ADJ", "ADV"))
    prepare(reuse=run, treebank=str(edited), taggers=["pos", "topic"])
    assert len(trained) == 1
    assert "ADV" in trained[0]


def test_a_run_can_be_probed_after_its_treebank_has_gone(suite, run, prepare, treebank, tmp_path):
    gone = str(tmp_path / treebank.name)
    with collected_warnings() as warnings:
        assert prepare(reuse=run, treebank=gone).summary == suite.summary
    assert "toy.conllu was not found" in warnings[0]
    with pytest.raises(DataError, match=r"toy\.conllu"):
        prepare(treebank=gone)


@pytest.mark.parametrize("size", [0, 300])
def test_a_damaged_tagger_is_named(run, prepare, size):
    path = run / "taggers" / "pos.pt"
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(StorageError, match=r"pos\.pt is damaged"):
        prepare(reuse=run)


def test_a_tagger_under_anothers_name_is_not_mistaken_for_it(suite, run, prepare):
    shutil.copyfile(run / "taggers" / "next_pos.pt", run / "taggers" / "pos.pt")
    found = prepare(reuse=run, taggers=["pos"]).summary["taggers"]["pos"]
    assert found == suite.summary["taggers"]["pos"]
