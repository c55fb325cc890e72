"""The two rank tests, on layers whose units have made-up effects that add up."""

import numpy as np
import pytest

from lm_dynamics.measures.control_groups import match_of, matched_groups, random_groups, verdict

LAYERS = 60  # each with its own norms and groups, and with this many sets of effects:
EFFECTS = 200


def share_called(width, size, effects_of, choose=None):
    """How often each test says that the group hurts more."""
    called = {"random": 0, "matched": 0}
    for seed in range(LAYERS):
        rng = np.random.default_rng(seed)
        norms = rng.lognormal(sigma=0.3, size=width)
        group = tuple(sorted(choose(norms, rng) if choose else rng.choice(width, size, False)))
        effects = effects_of(norms, list(group), rng.normal(size=(width, EFFECTS)))
        drawn = {
            "random": random_groups(size, np.arange(width), 99, rng),
            "matched": matched_groups(group, norms, 99, rng),
        }
        if not match_of(group, drawn["matched"], norms).is_matched:
            del drawn["matched"]
        for kind, groups in drawn.items():
            ranks = 1 + (effects[np.array(groups)].sum(1) <= effects[list(group)].sum(0)).sum(0)
            called[kind] += sum(verdict(rank, 99, kind).startswith("hurts") for rank in ranks)
    return {kind: count / (LAYERS * EFFECTS) for kind, count in called.items()}


MOST = 0.05 + 3 * np.sqrt(0.05 * 0.95 / (LAYERS * EFFECTS))


@pytest.mark.parametrize("width", [32, 128, 650])
@pytest.mark.parametrize("size", [1, 10])
def test_a_group_with_no_special_effect_is_called_at_most_once_in_twenty(width, size):
    assert max(share_called(width, size, lambda norms, group, noise: noise).values()) <= MOST


@pytest.mark.parametrize("width", [32, 128, 650])
def test_a_planted_group_is_found(width):
    def planted(norms, group, noise):
        noise[group] -= 3
        return noise

    called = share_called(width, 10, planted)
    assert called["random"] > 0.99 and called["matched"] > 0.7


@pytest.mark.parametrize("width", [32, 128, 650])
@pytest.mark.parametrize("noise_in_choice", [0, 0.3])
def test_an_effect_of_large_weights_is_never_put_down_to_more_than_those(width, noise_in_choice):
    def largest(norms, rng):
        return np.argsort(norms + rng.normal(0, noise_in_choice, width))[-8:]

    called = share_called(width, 8, lambda norms, _, noise: noise - 5 * norms[:, None], largest)
    assert called["random"] > 0.8 and called["matched"] <= MOST


def test_matched_groups_have_the_norms_of_the_group():
    rng = np.random.default_rng(0)
    norms = rng.lognormal(size=300)
    typical, largest = (tuple(np.argsort(norms)[n]) for n in ([44, 155, 245], [-1, -2, -3]))
    match = match_of(typical, matched_groups(typical, norms, 100, rng), norms)
    assert match.is_matched and (match.norm_ratio, match.norm_gap) == pytest.approx(
        (1, 0), abs=0.05
    )
    match = match_of(largest, matched_groups(largest, norms, 100, rng), norms)
    assert not match.is_matched and match.norm_ratio < 0.8 and match.norm_gap > 1


@pytest.mark.parametrize(
    ("rank", "groups", "expected"),
    [
        (5, 99, "hurts more than matched groups"),
        (6, 99, "no more than matched groups"),
        (10, 199, "hurts more than matched groups"),
        (1, 98, "inconclusive"),
        (6, 20, "no more than matched groups"),
        (np.nan, 0, "inconclusive"),
    ],
)
def test_fewer_than_99_groups_can_fail_a_group_but_never_pass_it(rank, groups, expected):
    assert verdict(rank, groups, "matched") == expected
