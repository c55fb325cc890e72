import numpy as np
import pandas as pd
import pytest
import torch
from scipy import signal, stats

from lm_dynamics.measures.selectivity import MARGIN, Labels, centred_ranks, joint_control
from lm_dynamics.measures.statistics import passage_estimate


def test_ranks_are_scipys_with_ties_signs_and_constant_rows():
    x = np.random.default_rng(0).normal(size=(5, 200)).astype(np.float32)
    x[1], x[2], x[3], x[4] = x[1].round(), 3, x[3].clip(-0.5, 0.5), x[4] * 1e-40
    expected = (stats.rankdata(x, axis=1) - 100.5) / 200
    assert centred_ranks(x).numpy() == pytest.approx(expected, abs=1e-6)


def effect(x, y, is_binary):
    if is_binary:
        ones, zeros = x[y == 1], x[y == 0]
        return 2 * stats.mannwhitneyu(ones, zeros).statistic / len(ones) / len(zeros) - 1
    return stats.spearmanr(x, y).statistic


def test_effects_under_every_shift_are_those_of_scipy():
    rng = np.random.default_rng(0)
    labels = np.stack([rng.random(210) < 0.2, rng.integers(9, size=210)]).astype(float)
    states = (rng.normal(size=(3, 210)) + [[2], [-1], [0]] * labels[0] + 0.2 * labels[1]).round(1)
    types = rng.integers(12, size=210)
    correlations, (plain, within) = Labels(labels, [True, False], torch.tensor(types), 7).compare(
        states, within=True
    )
    expected = np.array(
        [
            [
                [effect(x, np.roll(y, 30 * shift), n == 0) for n, y in enumerate(labels)]
                for x in states
            ]
            for shift in range(7)
        ]
    )
    assert plain.real.numpy() == pytest.approx(expected[0], abs=1e-5)
    assert plain.largest.numpy() == pytest.approx(np.abs(expected).max(1), abs=1e-5)
    for unit, x in enumerate(states):
        spearman = [stats.spearmanr(x, y).statistic for y in labels]
        assert correlations[unit].numpy() == pytest.approx(spearman, abs=1e-5)
        ranks = pd.Series(stats.rankdata(x))
        rest = ranks - ranks.groupby(types).transform("mean")
        lead = rest[labels[0] == 1].mean() - rest[labels[0] == 0].mean()
        graded = (rest * stats.zscore(stats.rankdata(labels[1]))).mean() / ranks.std(ddof=0)
        assert within.real[unit].numpy() == pytest.approx([2 * lead / 210, graded], abs=1e-5)


def slow(rng, rows, size):
    """Signals whose memories run from one sample to several passages."""
    kept = np.exp(-1 / np.geomspace(1, 100, rows))
    noise = rng.normal(size=(rows, size + 500))
    return np.stack(
        [signal.lfilter([1], [1, -k], x)[500:] for k, x in zip(kept, noise, strict=True)]
    )


def test_slow_signals_that_follow_nothing_are_selective_in_under_5_percent_of_seeds():
    false = naive = 0
    for seed in range(200):
        rng = np.random.default_rng(seed)
        labels = slow(rng, 8, 64 * 16)
        labels[::2] = labels[::2] > np.quantile(labels[::2], 0.8, axis=1, keepdims=True)
        features = Labels(labels, [True, False] * 4, torch.zeros(64 * 16, dtype=torch.long), 64)
        layers = [features.compare(slow(rng, 12, 64 * 16), False)[1][0].largest for _ in range(2)]
        largest = torch.cat(layers, dim=1)
        control = joint_control(largest)
        assert (control > largest[1:].amax(0)).all()
        false += bool((largest[0] > control - MARGIN).any())
        naive += bool((largest[0] > largest[1:].amax(0)).any())
    assert false <= 8 < 20 < naive  # 200 / 64 are expected; a control for each family gives more


def test_an_interval_over_equal_passages_is_students_over_their_means():
    values = np.random.default_rng(0).normal(size=(9, 5))
    expected = stats.ttest_1samp(values.mean(1), 0).confidence_interval()
    measured = passage_estimate(values.ravel(), np.arange(9).repeat(5))
    assert measured == pytest.approx((values.mean(), *expected))
    assert np.isnan(passage_estimate([1, 2], [0, 0]).low)


def test_an_effects_standard_error_is_its_spread_over_samples():
    rng, effects, errors = np.random.default_rng(0), [], []
    for _ in range(60):
        slow, noise = rng.normal(size=(2, 256)).repeat(4, axis=1)  # slow, so words are no trials
        values, types = np.stack([slow, slow > 1]), torch.zeros(1024, dtype=torch.long)
        (measured,) = Labels(values, [False, True], types, 64).compare(
            (slow / 2 + noise)[None], False
        )[1]
        effects.append(measured.real[0].numpy())
        errors.append(measured.error[0].numpy())
    assert np.mean(errors, 0) == pytest.approx(np.std(effects, 0), rel=0.25)
