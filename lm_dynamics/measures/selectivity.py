"""How closely units follow features of the text, against shifted labels and untrained units.

An *effect* is Spearman's correlation for a graded feature, and 2 AUC - 1 for a binary one.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import special, stats
from torch import Tensor

from lm_dynamics.measures.statistics import ALPHA

Floats = NDArray[np.float64]

_SCALE_QUANTILE = 0.9
_NEARLY_ONE = 1 - 1e-6
_RESOLUTION, _SMALLEST_STATE = 2**-20, 0.01
MARGIN = 0.03
"""By how much an effect must beat the shifted ones. A unit that only counts tokens is nearly the
same in every passage, so without a margin the faintest trace of the text in it would pass."""


def centred_ranks(values: NDArray[np.floating]) -> Tensor:
    """Along each row, over its length, about a mean of 0. Equal values share their mean rank."""
    size = values.shape[1]
    # Sorting each value with its place packed below it is several times as fast as an argsort.
    bits = (values.astype(np.float32) + np.float32(0)).view(np.int32)  # -0 becomes 0
    keys = (bits ^ ((bits >> 31) & 0x7FFFFFFF)).astype(np.int64, order="C")  # in the floats' order
    keys <<= 32
    keys |= np.arange(size)
    keys.sort()
    starts = np.ones(keys.shape, bool)  # of the runs of equal values
    starts[:, 1:] = (keys[:, 1:] ^ keys[:, :-1]) >> 32 != 0
    plain = ((np.arange(size) - (size - 1) / 2) / size).astype(np.float32)
    ranks = np.empty(keys.shape, np.float32)
    for row, order, is_start in zip(ranks, keys & 0xFFFFFFFF, starts, strict=True):
        row[order] = plain
        if len(tied := np.flatnonzero(~is_start)):
            breaks = np.flatnonzero(np.diff(tied, prepend=-1) > 1)
            lengths = np.diff(breaks, append=len(tied))
            firsts = tied[breaks] - 1
            means = (plain[firsts] + plain[firsts + lengths]) / 2
            row[order[firsts]], row[order[tied]] = means, means.repeat(lengths)
    return torch.from_numpy(ranks)


def without_word_means(values: Tensor, types: Tensor) -> Tensor:
    """(samples, columns), less each column's mean over the samples of the same type."""
    counts = types.bincount()
    sums = values.new_zeros(len(counts), values.shape[1]).index_add_(0, types, values)
    return values - (sums / counts[:, None])[types]


class Shifts(NamedTuple):
    real: Tensor  # (units, features)
    largest: Tensor  # (shifts, features): in size, over the units; shift 0 is the real pairing
    error: Tensor  # the standard error of `real`, with passages as the trials


class Labels:
    """Some features of the same samples, which are `passages` equal stretches laid end to end."""

    def __init__(
        self, values: NDArray[np.floating], binary: Sequence[bool], types: Tensor, passages: int
    ) -> None:
        """`values` is (features, samples), and `types` numbers each sample's word from 0."""
        self._types, self._passages, self._binary = types, passages, torch.tensor(binary)
        ranks = centred_ranks(values).T
        self._deviations = ranks.std(0, correction=0)
        # A binary feature's two ranks are 1/2 apart, so this weighs the classes' mean ranks by 2.
        weights = ranks / torch.where(self._binary, self._deviations**2, self._deviations)
        self._weights = self._by_passage(weights)
        self._variances = self._by_passage((ranks / self._deviations) ** 2).mean(1, keepdim=True)
        self._spectra = [
            self._spectrum(each).conj().resolve_conj() / len(ranks)
            for each in (weights, without_word_means(weights, types))
        ]

    def compare(self, states: NDArray[np.floating], within: bool) -> tuple[Tensor, list[Shifts]]:
        """Of (units, samples): the rank correlations, the effects, and those `within` words.

        The last is what remains of each effect when each word's mean rank is taken out.
        """
        # Ranks would make rounding errors, and traces that have all but died away, count in full.
        step = _RESOLUTION * np.abs(states).max(1, keepdims=True).clip(min=_SMALLEST_STATE)
        ranks = centred_ranks(np.rint(states / step))
        deviations = ranks.square().mean(1, keepdim=True).sqrt().clamp(min=1e-12)
        scale, by_sample = torch.where(self._binary, 1.0, deviations), ranks.T.contiguous()
        views = [by_sample, *([without_word_means(by_sample, self._types)] if within else [])]
        shifts = []
        for view, labels in zip(views, self._spectra, strict=False):
            # A product of spectra gives every circular shift for the price of two.
            shifted = torch.fft.irfft(self._spectrum(view).mT @ labels, self._passages, dim=0)
            effects = (shifted / scale).clamp(-1, 1)
            error = self._error(view, deviations, scale)
            shifts.append(Shifts(effects[0].clone(), effects.abs().amax(1), error))
        to_correlation = torch.where(self._binary, self._deviations / deviations, 1.0)
        return (shifts[0].real * to_correlation).clamp(-1, 1), shifts

    def _error(self, ranks: Tensor, deviations: Tensor, scale: Tensor) -> Tensor:
        """By the delta method: an effect is a covariance, over one variance or two deviations."""
        ranks = self._by_passage(ranks)
        parts = ranks.mT @ self._weights / ranks.shape[1] / scale  # (passages, units, features)
        variances = ranks.square().mean(1)[..., None] / deviations**2
        divisors = torch.where(self._binary, self._variances, (self._variances + variances) / 2)
        return (parts - parts.mean(0) * divisors).std(0).div(self._passages**0.5)

    def _by_passage(self, values: Tensor) -> Tensor:
        return values.reshape(self._passages, -1, values.shape[1])

    def _spectrum(self, values: Tensor) -> Tensor:
        return torch.fft.rfft(self._by_passage(values), dim=0)


def joint_control(largest: Tensor) -> Tensor:
    """The effect to beat in each family, such as a layer and feature. (shifts, n) -> (n,).

    It is at least the largest effect of any unit under any shift. If no unit follows any feature,
    the real pairing is one shift among the others, so the chance that anything in any family beats
    its control is at most 1 / shifts (Westfall and Young's test of the maximum).
    """
    scale = largest.quantile(_SCALE_QUANTILE, dim=0).clamp(min=MARGIN)
    return (largest[1:] / scale).max() * scale + MARGIN


def untrained_control(effects: Floats, is_binary: bool, tests: int) -> float:
    """The effect that an untrained model reaches in none of so many tests, 19 times in 20.

    Random weights pass on the current word and the recent ones, so some unit of a wide layer
    follows nearly any feature. The `effects` of some untrained units are taken for a normal sample
    about 0, as the classes' separation d' or as Fisher's z.
    """
    sizes = np.abs(effects).clip(max=_NEARLY_ONE)
    scaled = special.erfinv(sizes) if is_binary else np.arctanh(sizes)
    bound = np.sqrt(np.mean(scaled**2)) * stats.t.isf(ALPHA / 2 / tests, len(sizes))
    return float(max(special.erf(bound) if is_binary else np.tanh(bound), np.abs(effects).max()))
