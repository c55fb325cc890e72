import pytest

from lm_dynamics.probes.passages import choose_probe_passages, cut_passages, divide
from lm_dynamics.probes.settings import ProbeSettings
from lm_dynamics.text.documents import Document, Sentence

SETTINGS = ProbeSettings()


def numbered(name, length):
    """Each word says which document it is from, and where."""
    words = [f"{name}:{place}" for place in range(length)]
    groups = [tuple(words[i : i + 47]) for i in range(0, length, 47)]
    return Document(tuple(Sentence(g, (True,) * len(g), True) for g in groups), None, name)


def places(passages):
    return [int(word.split(":")[1]) for passage in passages for word in passage.words]


@pytest.mark.parametrize(("length", "sizes"), [(300, [128, 128, 44]), (272, [128, 128]), (16, [])])
def test_passages_follow_each_other_and_a_remainder_within_the_warm_up_is_dropped(length, sizes):
    passages = cut_passages(numbered("a", length), SETTINGS)
    assert [len(passage.words) for passage in passages] == sizes
    assert places(passages) == list(range(sum(sizes)))


def test_a_sentence_cut_short_ends_no_paragraph():
    first = cut_passages(numbered("a", 300), SETTINGS)[0]
    assert [sentence.ends_paragraph for sentence in first.sentences] == [True, True, False]


def test_a_contiguous_quarter_of_each_document_is_kept_from_the_taggers():
    text = divide([numbered(name, 128 * 16) for name in "abc"], SETTINGS, seed=0)
    for name in "abc":
        reserved, training = (
            sorted(places(p for p in side if p.words[0].startswith(name)))
            for side in (text.reserved, text.training)
        )
        assert reserved == list(range(reserved[0], reserved[0] + 128 * 4))
        assert sorted(reserved + training) == list(range(128 * 16))


def test_documents_of_one_passage_also_give_about_a_quarter():
    text = divide([numbered(str(n), 40) for n in range(1000)], SETTINGS, seed=0)
    assert 200 < len(text.reserved) < 300


def test_narrow_models_share_a_probe_set_and_a_wide_one_extends_it():
    reserved = divide([numbered("a", 200_000)], SETTINGS, seed=0).reserved
    small, medium, wide = (choose_probe_passages(reserved, n, SETTINGS) for n in (64, 200, 400))
    assert small == medium
    assert set(small) < set(wide)
    assert 40_000 <= sum(len(passage.words) - 16 for passage in wide) < 40_000 + 112
