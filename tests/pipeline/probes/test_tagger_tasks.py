import shutil
from collections import Counter
from dataclasses import replace

import pytest

from lm_dynamics.core.errors import DataError, StorageError, collected_warnings
from lm_dynamics.pipeline.probes import tagger_tasks
from lm_dynamics.pipeline.probes.probe_set import divide
from lm_dynamics.pipeline.probes.settings import LabelFile
from lm_dynamics.pipeline.probes.tagger import commonest_labels
from lm_dynamics.pipeline.probes.tagger_tasks import Skipped, examples_of, file_task, topic_task


@pytest.fixture
def pos(treebank, make_settings):
    return file_task(LabelFile(path=str(treebank)), "treebank", make_settings(), seed=0)


def test_next_pos_labels_each_word_with_the_following_words_tag(pos, toy_tag):
    examples = examples_of(replace(pos, predicts_next=True), 4, 0).test
    assert examples
    for words, labels in examples:
        assert labels == [*map(toy_tag, words[1:]), None]


def test_shuffling_by_type_gives_each_type_one_label_of_another(pos):
    true, permuted = (
        [example for side in examples_of(replace(pos, shuffled=s), 4, 0) for example in side]
        for s in (False, True)
    )
    before, after = commonest_labels(true), commonest_labels(permuted)
    assert all(labels == [after[word] for word in words] for words, labels in permuted)
    assert Counter(before.values()) == Counter(after.values())
    assert sum(before[word] == after[word] for word in before) < len(before) / 2


def test_shuffling_topics_moves_whole_passages_labels(held_out, make_settings):
    task = topic_task(divide(held_out.documents, make_settings(), 0), most=100)
    true, permuted = (examples_of(replace(task, shuffled=s), 4, 0).training for s in (False, True))
    assert all(len(set(labels)) == 1 for _, labels in permuted)
    assert sum(a == b for a, b in zip(true, permuted, strict=True)) < len(true) / 3


def test_topics_are_the_longest_documents_or_else_the_given_labels(held_out, make_settings):
    def labels(documents):
        task = topic_task(divide(documents, make_settings(), 0), most=3)
        return {example.labels[0] for example in task.examples().training}

    cut = [replace(d, sentences=d.sentences[:10]) for d in held_out.documents[:3]]
    assert labels([*cut, *held_out.documents[3:]]) == {d.name for d in held_out.documents[3:]}
    topics = ["war", "war", "peace", "peace", None, None]
    given = [replace(d, topic=t) for d, t in zip(held_out.documents, topics, strict=True)]
    assert labels(given) == {"war", "peace"}


def test_a_column_that_never_varies_trains_no_tagger(treebank, make_settings):
    task = file_task(LabelFile(path=str(treebank), column="deprel"), "file", make_settings(), 0)
    with pytest.raises(Skipped, match="every word the same label"):
        examples_of(task, 4, 0)


@pytest.fixture
def run(prepare, tmp_path, monkeypatch):
    """A run's probes folder on a machine whose cache is empty."""
    prepare(folder=tmp_path / "probes")
    monkeypatch.setenv("LM_DYNAMICS_CACHE", str(tmp_path / "empty"))
    return tmp_path / "probes"


@pytest.fixture
def trained(monkeypatch):
    """The labels of each tagger that is trained from now on."""
    calls, train = [], tagger_tasks.train_tagger

    def spy(*arguments):
        result = train(*arguments)
        calls.append(result.labels)
        return result

    monkeypatch.setattr(tagger_tasks, "train_tagger", spy)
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
    measured = prepare(reuse=run, taggers=["pos"]).summary["taggers"]["pos"]
    assert measured == suite.summary["taggers"]["pos"]
