"""Dividing a corpus into training, validation and test text."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

TRAIN, VALID, TEST = range(3)
NAMES = ("train", "valid", "test")

SHARES = {TEST: 0.2, VALID: 0.1}
HELD_OUT_TOKENS = 250_000
"""The most in each of the validation and test splits that we make."""

_OVERSHOOT = 1.25
_FULL = 0.98
_ENOUGH = 0.5


@dataclass(frozen=True)
class Plan:
    """The corpus as consecutive stretches of tokens, each in one split."""

    starts: NDArray[np.int64]  # (stretches,)
    splits: NDArray[np.int8]  # (stretches,)
    cuts_a_unit: bool

    def assign(self, offsets: NDArray[np.int64]) -> NDArray[np.int8]:
        """The split of each sentence, from (sentences + 1,) offsets. One astride a cut trains."""
        first, last = (
            self.splits[np.searchsorted(self.starts, tokens, side="right") - 1]
            for tokens in (offsets[:-1], np.maximum(offsets[:-1], offsets[1:] - 1))
        )
        return np.where(first == last, first, TRAIN).astype(np.int8)


def plan_splits(sizes: NDArray[np.int64], given: NDArray[np.int8], seed: int) -> Plan:
    """Deal out units (documents or paragraphs) of these `sizes`, whole if that can be done.

    `given` holds each unit's split so far. A held-out split that has no unit yet is filled from the
    training units, in an order drawn from `seed`. Where whole units cannot give it half its share,
    the end of the longest training unit makes up the rest.
    """
    splits = given.copy()
    ends = np.cumsum(sizes)
    starts = ends - sizes
    order = np.random.default_rng(seed).permutation(len(sizes))
    cuts: list[tuple[int, int]] = []
    for split, share in SHARES.items():
        if (given == split).any():
            continue
        wanted = min(int(share * sizes.sum()), HELD_OUT_TOKENS)
        uncut = (splits == TRAIN) & (ends - starts == sizes)
        chosen = _whole_units(sizes, order[uncut[order]], wanted)
        splits[chosen] = split
        held = int(sizes[chosen].sum())
        if held < _ENOUGH * wanted:
            longest = np.argmax((ends - starts) * (splits == TRAIN))
            taken = min(wanted - held, (ends[longest] - starts[longest]) // 2)
            if taken:
                ends[longest] -= taken
                cuts.append((ends[longest], split))

    cut_starts, cut_splits = np.array(cuts, np.int64).reshape(-1, 2).T
    starts = np.concatenate([starts, cut_starts])
    by_start = np.argsort(starts, kind="stable")
    splits = np.concatenate([splits, cut_splits.astype(np.int8)])
    return Plan(starts[by_start], splits[by_start], bool(cuts))


def _whole_units(sizes: NDArray[np.int64], order: NDArray[np.int64], wanted: int) -> list[int]:
    """The first units in `order` that fit, until they hold about `wanted` tokens."""
    room = min(_OVERSHOOT * wanted, HELD_OUT_TOKENS)
    chosen: list[int] = []
    held = 0
    for unit in order:
        if held >= _FULL * wanted:
            break
        if held + sizes[unit] <= room:
            chosen.append(int(unit))
            held += sizes[unit]
    return chosen
