from dataclasses import replace

import pandas as pd
import pytest

from lm_dynamics.core.errors import DataError, collected_warnings
from lm_dynamics.core.tables import write_table
from lm_dynamics.text.reading import parse_text
from lm_dynamics.text.vocabulary import Vocabulary


def without(model, *tokens):
    renamed = [f"not {t}" if t in tokens else t for t in model.vocabulary.tokens]
    return replace(model, vocabulary=Vocabulary(renamed))


def sentences_of(documents):
    return [list(s.words) for document in documents[:2] for s in document.sentences]


def test_a_trial_is_a_sentence_split_at_its_first_conjunction(analyse, make_model, toy_documents):
    sentences = [words for words in sentences_of(toy_documents) if "," in words]
    clauses = [words[: words.index(",")] for words in sentences]
    trials = analyse(make_model(), random_contexts=None)["trials.jsonl"]
    assert len(trials) == 10
    for trial in trials.itertuples():
        whole = sentences[clauses.index(trial.context)]
        assert trial.shared == whole[len(trial.context) :][:25]
        assert (len(trial.shared), trial.shared[:2]) == (25, [",", "and"])
        assert len({tuple(c) for c in [trial.context, *trial.random_contexts]}) == 31
        assert all(c in clauses and len(c) >= 10 for c in [trial.context, *trial.random_contexts])


def test_a_later_conjunction_never_rescues_a_short_first_clause(analyse, make_model):
    clause = "the farmer saw the river near the old house in a garden"
    text = f"The farmer left, and {clause}, and {clause} {clause} {clause}.\n\n" * 20
    with pytest.raises(DataError) as refusal:
        analyse(make_model(), parse_text(text, make_model().tokenizer))
    assert '20 with ", and" (analysis.conjunction)' in str(refusal.value)
    assert " 0 with a context of 10+ words (analysis.context_words)" in str(refusal.value)


def test_the_conjunction_is_a_setting(analyse, make_model, toy_text):
    model, text = make_model(), (toy_text / "story-00.txt").read_text()
    documents = parse_text(text.replace(", and", ", behind"), model.tokenizer)
    trials = analyse(model, documents, conjunction="behind")["trials.jsonl"]
    assert {tuple(shared[:2]) for shared in trials.shared} == {(",", "behind")}


def test_character_trials_meet_the_lengths_in_words_too(analyse, make_model):
    tables = analyse(make_model(level="char"), trials=None, random_contexts=1)
    assert len(tables["trials.jsonl"]) >= 10
    for fed, raw in zip(tables["trials.jsonl"].values, tables["stimuli.jsonl"].values, strict=True):
        assert ("".join(fed[0]), "".join(fed[1])) == (raw[0], raw[1][:80])
    words = analyse(make_model(), trials=None, random_contexts=1)["stimuli.jsonl"]
    assert set(tables["stimuli.jsonl"].context) <= set(words.context)


def test_the_position_condition_splits_after_word_fifteen(analyse, make_model, toy_documents):
    starts = [words[:40] for words in sentences_of(toy_documents)]
    trials = analyse(make_model(), condition="position")["trials.jsonl"]
    assert len(trials) == 10
    for trial in trials.itertuples():
        assert trial.context + trial.shared in starts
        assert {len(c) for c in [trial.context, *trial.random_contexts]} == {15}


@pytest.mark.parametrize(("eos", "opening"), [("paragraph", ["."]), ("sentence", [".", "<eos>"])])
def test_the_full_stop_is_position_zero_of_the_sentence_condition(
    analyse, make_model, toy_documents, eos, opening
):
    model, sentences = make_model(), sentences_of(toy_documents)
    model = replace(model, tokenizer=replace(model.tokenizer, eos=eos))
    trials = analyse(model, condition="sentence")["trials.jsonl"]
    assert trials.random_contexts.map(len).tolist() == [3] * 10
    for trial in trials.itertuples():
        following = sentences[sentences.index([*trial.context, "."]) + 1]
        assert trial.shared == (opening + following)[:25]
        assert all([*context, "."] in sentences for context in trial.random_contexts)


def test_an_ideographic_full_stop_serves_as_ours_does(analyse, lively, toy_documents):
    def translated(tokens):
        return tuple("。" if token == "." else token for token in tokens)

    model, settings = lively(), {"condition": "sentence", "ablate": [1]}
    other = replace(model, vocabulary=Vocabulary(translated(model.vocabulary.tokens)))
    documents = [
        replace(d, sentences=tuple(replace(s, words=translated(s.words)) for s in d.sentences))
        for d in toy_documents[:2]
    ]
    expected, found = analyse(model, **settings), analyse(other, documents, **settings)
    for name in ("units.csv", "ablation.csv"):
        pd.testing.assert_frame_equal(found[name], expected[name])


def test_own_random_contexts_that_are_too_short_are_not_dropped_silently(
    analyse, make_model, tmp_path
):
    model, path = make_model(), tmp_path / "stimuli.jsonl"
    pairs = analyse(model)["stimuli.jsonl"]
    pairs.loc[0, "random_contexts"][0] = "The farmer left"
    write_table(path, pairs)
    with collected_warnings() as found:
        trials = analyse(model, condition="stimuli", stimuli=str(path))["trials.jsonl"]
    assert trials.random_contexts.map(len).tolist() == [2] + [3] * 9
    assert found[0].startswith("1 of the random contexts")


def test_trials_depend_on_the_seed_and_never_on_the_weights(analyse, make_model):
    def fingerprint(model, seed):
        return analyse(model, seed=seed)["summary.json"]["trials"]["fingerprint"]

    assert fingerprint(make_model(), 0) == fingerprint(make_model("gru", (5,), seed=1), 0)
    assert fingerprint(make_model(), 0) != fingerprint(make_model(), 1)


def test_sentences_with_the_fewest_unknown_words_come_first(analyse, make_model):
    model = without(make_model(), "old", "green")
    every, first = (analyse(model, trials=n)["trials.jsonl"] for n in (None, 10))
    unknown = [(t.context + t.shared).count("<unk>") for t in every.itertuples()]
    assert unknown == sorted(unknown)
    assert unknown[0] < unknown[-1]
    pd.testing.assert_frame_equal(first, every[:10])


def test_the_papers_filters_keep_known_and_likely_sentences(analyse, lively, toy_documents):
    model = without(lively(), "old")
    settings = {"trials": None, "known_words_only": True, "warmup": 1, "random_contexts": 1}
    tables = analyse(model, toy_documents[:6], **settings)
    trials, (warmup,) = tables["trials.jsonl"], tables["warmup.jsonl"]
    assert "<unk>" not in str(trials.values.tolist())
    scores = (trials.context + trials.shared).map(
        lambda tokens: 2.718281828 ** -model.log_probabilities(warmup + tokens).mean()
    )
    limit = scores.quantile(0.61)
    kept = analyse(model, toy_documents[:6], max_perplexity=limit, **settings)["trials.jsonl"]
    assert sorted(kept.context) == sorted(trials.context[scores < limit])


def test_without_an_unknown_token_unreadable_sentences_are_left_out(
    analyse, make_model, toy_documents
):
    with collected_warnings() as found:
        tables = analyse(
            without(make_model(), "<unk>", "old"), toy_documents[:4], ablate=[0], function=None
        )
    assert "no unknown token" in found[0]
    # The raw text, since decoded ids cannot spell a word that the vocabulary lacks.
    raw = str(tables["stimuli.jsonl"].values.tolist())
    assert " small " in raw and " old " not in raw
    assert not any("not " in token for passage in tables["passages.jsonl"] for token in passage)


@pytest.mark.parametrize("level", ["word", "char"])
@pytest.mark.parametrize("condition", ["conjunction", "position", "sentence"])
def test_saved_stimuli_give_the_same_trials_again(analyse, make_model, tmp_path, level, condition):
    model, path = make_model(level=level), tmp_path / "stimuli.jsonl"
    first = analyse(model, condition=condition)
    write_table(path, first["stimuli.jsonl"])
    again = analyse(model, seed=5, condition="stimuli", stimuli=str(path))
    pd.testing.assert_frame_equal(again["trials.jsonl"], first["trials.jsonl"])
    assert len({t["summary.json"]["trials"]["fingerprint"] for t in (first, again)}) == 1


def test_own_pairs_are_the_main_condition_if_the_text_is_too_short(analyse, make_model, tmp_path):
    model, path = make_model(level="char"), tmp_path / "pairs.tsv"
    pairs = analyse(model, trials=12)["stimuli.jsonl"][["context", "shared"]]
    pairs = pairs.assign(shared=pairs.shared.str[2:])
    pairs.loc[12] = ["The farmer", "left"]
    pairs.to_csv(path, sep="\t", index=False)
    with collected_warnings() as found:
        tables = analyse(
            model, parse_text("The farmer left.", model.tokenizer), stimuli=str(path), function=None
        )
    assert tables["summary.json"]["conditions"] == ["stimuli"]
    assert "1 of the pairs" in found[0]
    assert "main condition" in found[1]
    for trial, context in zip(tables["trials.jsonl"].itertuples(), pairs.context[:12], strict=True):
        assert "".join(trial.context) == f"{context} "
        assert all(other[-1] == " " and other != trial.context for other in trial.random_contexts)


def test_all_of_the_authors_stimuli_are_trials(analyse, make_model, shared_data):
    path = shared_data / "published" / "anna_karenina_stimuli.tsv"
    model = make_model()
    words = sorted(set(model.tokenize(path.read_text())))[: len(model.vocabulary) - 1]
    model = replace(model, vocabulary=Vocabulary(["<unk>", *words]))
    assert len(analyse(model, condition="stimuli", stimuli=str(path))["trials.jsonl"]) == 77
