"""Scoring many variants of the same rows cheaply, in order to rank them.

The softmax's sum is estimated from a shortlist of words: those that the intact model finds likely
in these rows, and a weighted sample of the rest. The same estimate's error for the intact model is
known, and is taken off. Every variant is treated alike, so a rank among them is still exact.
"""

import numpy as np
import torch
from torch import Tensor

from lm_dynamics.measures.statistics import priority_sample
from lm_dynamics.models.arithmetic import measuring
from lm_dynamics.models.protocol import Ids, Network, Readout, Rows, gathered, readout_of
from lm_dynamics.models.softmax import Candidates, probability_norms
from lm_dynamics.models.trees import chosen_positions, padded
from lm_dynamics.models.units import Interventions

_WORDS_A_TOKEN, _FEWEST_WORDS, _MOST_WORDS = 16, 1024, 4096  # beside the scored tokens themselves


class Shortlist:
    """Scores the positions `at` of some rows, none of which is a row's first.

    With no `rng`, a small vocabulary, or logits that are scaled or capped, it is exact.
    """

    def __init__(
        self, network: Network, rows: Rows, at: Rows, prefix: Ids, rng: np.random.Generator | None
    ) -> None:
        self._network, self._rows, self._at, self._prefix = network, rows, at, prefix
        self._candidates: Candidates | None = None
        readout, wanted = readout_of(network), chosen_positions(rows, at, 1).to(network.device)
        self._errors = torch.zeros(wanted.shape, dtype=torch.float32, device=network.device)
        size = int(np.clip(_WORDS_A_TOKEN * int(wanted.sum()), _FEWEST_WORDS, _MOST_WORDS))
        if rng is None or len(readout.decoder.weight) <= 2 * size or not wanted.any():
            return
        with measuring(network):
            if not readout.ends_with_decoder:
                return
            before = [np.asarray(places, np.int64) - 1 for places in at]
            top = gathered(network.activations(rows, [readout.site], before, prefix))[readout.site]
            targets = torch.as_tensor(padded(rows), device=network.device)[wanted]
            exact = readout.log_probabilities(top, targets)
            self._candidates = _chosen(readout, top, targets, exact, size, rng)
            self._errors[wanted] = readout.log_probabilities(top, targets, self._candidates) - exact

    @property
    def words(self) -> int | None:
        """How many are on it. None if it is exact."""
        return None if self._candidates is None else len(self._candidates[0])

    def score(self, numbers: Ids, interventions: Interventions) -> Tensor:
        """As `Network.score`, of the rows with these `numbers`."""
        rows, at = [self._rows[n] for n in numbers], [self._at[n] for n in numbers]
        scores = self._network.score(rows, at, self._prefix, interventions, self._candidates)
        return (scores - self._errors[list(numbers), : scores.shape[1]]).clamp_(max=0)


def _chosen(
    readout: Readout,
    top: Tensor,
    targets: Tensor,
    exact: Tensor,
    size: int,
    rng: np.random.Generator,
) -> Candidates:
    decoder, log_sums = readout.decoder, readout.chosen_logits(top, targets) - exact
    norms = probability_norms(readout.decoder_input(top), decoder.weight, decoder.bias, log_sums)
    certain = targets.unique().cpu().numpy()
    # These chances make the sums' errors least. A held unit can favour any word, so none is zero.
    weights = (norms + 0.05 * norms.mean()).cpu().double().numpy()
    ids, log_inclusion = priority_sample(weights, certain, len(certain) + size, rng)
    return torch.as_tensor(ids, device=top.device), torch.as_tensor(log_inclusion).to(top.device)
