from collections import Counter
from dataclasses import replace

import pytest

from lm_dynamics.probes.passages import divide
from lm_dynamics.probes.settings import LabelFile
from lm_dynamics.probes.tagger_training import commonest_labels
from lm_dynamics.probes.tasks import Skipped, examples_of, file_task, topic_task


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
