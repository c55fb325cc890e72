import numpy as np
import pytest

from lm_dynamics.measures.effects import Choice, Design


def design(forms, words=None):
    words = range(len(forms)) if words is None else words
    return Design([Choice("", [a], [b], [str(w)]) for (a, b), w in zip(forms, words, strict=True)])


def is_clear(task, margins, context_free):
    lead = task.accuracy_lead(margins, context_free)
    return lead.mean > lead.needed(1)


def test_two_way_contrasts_get_cochran_mantel_and_haenszels_test():
    rng = np.random.default_rng(0)
    strata, first_is_good = np.repeat(range(3), 40), rng.random(120) < 0.7
    chose_first = rng.random(120) < 0.3 + 0.4 * first_is_good
    forms = [(2 * s + (not g), 2 * s + g) for s, g in zip(strata, first_is_good, strict=True)]
    excess = variance = 0
    for good, chose in zip(first_is_good.reshape(3, -1), chose_first.reshape(3, -1), strict=True):
        a, b = good.sum(), chose.sum()
        excess += (good & chose).sum() - a * b / 40
        variance += a * (40 - a) * b * (40 - b) / (40**2 * 39)
    lead = design(forms).accuracy_lead(2.0 * (chose_first == first_is_good) - 1, np.zeros(120))
    assert lead.mean / lead.error == pytest.approx(excess / variance**0.5)


FORMS = {
    "two words, mostly one way": [(0, 1)] * 160 + [(1, 0)] * 40,
    "always the same bad word": [(1 + n % 20, 0) for n in range(200)],
    "a few words, one way": [(n % 4, 4 + n % 3) for n in range(200)],
    "many words": [(2 * n, 2 * n + 1) for n in range(200)],
}


@pytest.mark.parametrize("forms", FORMS.values(), ids=FORMS)
def test_a_random_preference_is_seldom_clear_even_if_the_unigram_misses_it(forms):
    rng, task, (good, bad) = np.random.default_rng(0), design(forms), np.array(forms).T
    draws = [liking[good] - liking[bad] for liking in rng.normal(size=(60, 400))]
    noisy = [margins + rng.normal(size=200) / 2 for margins in draws]
    assert sum(is_clear(task, margins, np.zeros(200)) for margins in noisy) <= 3


def test_many_words_are_clear_unless_the_unigram_does_as_well():
    task, right = design(FORMS["many words"]), np.where(np.arange(200) < 160, 1.0, -1.0)
    assert is_clear(task, right, np.tile([1.0, -1.0], 100))
    assert not is_clear(task, right, right)
    assert not is_clear(task, np.tile([1.0, -1.0], 100), -np.ones(200))


def test_two_contexts_are_two_trials_however_often_they_come():
    forms, right = [(0, 1), (1, 0)] * 100, np.ones(200)
    assert not is_clear(design(forms, ["he", "they"] * 100), right, 0 * right)
    assert is_clear(design(forms, ["often"] * 200), right, 0 * right)
