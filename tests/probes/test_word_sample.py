from collections import Counter

import numpy as np

from lm_dynamics.probes.passages import Passage, cut_passages
from lm_dynamics.probes.settings import ProbeSettings
from lm_dynamics.probes.word_sample import WordSampler
from lm_dynamics.text.tokenizer import Tokenizer


def draw(texts, model, frequencies):
    passages = [Passage((Tokenizer().sentence(text),), name, None) for name, text in texts]
    return WordSampler(passages, model, ProbeSettings(warmup=1), 0).draw(frequencies, None)


def test_only_known_words_seen_five_times_and_in_training_are_sampled(make_model):
    text = "The " + "river " * 20 + "horse " * 5 + "tower " * 4 + "zebra " * 9 + "baker " * 9 + "."
    sample = draw([("a", text)], make_model(), {"river": 3, "horse": 8, "tower": 2, "zebra": 5})
    found = sample.types[["word", "frequency", "occurrences"]].to_numpy().tolist()
    assert found == [["horse", 8, 5], ["river", 3, 8]]


def test_occurrences_come_from_as_many_documents_as_possible(make_model):
    texts = [("long", "The " + "river " * 99), *((name, "The river .") for name in "abcde")]
    sample = draw(texts, make_model(), {"river": 1})
    lengths = [len(ids) for ids in sample.ids]
    assert Counter(np.repeat(lengths, lengths)[sample.tokens]) == {3: 5, 100: 3}


def test_types_span_the_range_of_frequency_within_the_budget_of_tokens(held_out, make_model):
    model = make_model()

    def sample(types):
        settings = ProbeSettings(types=types, concentration_tokens=3000)
        passages = [p for d in held_out.documents for p in cut_passages(d, settings)]
        return WordSampler(passages, model, settings, 0).draw(held_out.word_counts, None)

    few, every = sample(3), list(sample(999).types["word"])
    assert list(few.types["word"]) == [every[0], every[round((len(every) - 1) / 2)], every[-1]]
    assert 2850 < sum(map(len, few.ids)) <= 3000
    tokens = model.vocabulary.decode(np.concatenate(few.ids)[few.tokens])
    assert tokens == list(few.types["word"][few.token_types])
