"""Every layer of one model against every layer of another, word by word on the same text."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from lm_dynamics.errors import DataError
from lm_dynamics.models.language_model import LanguageModel
from lm_dynamics.models.protocol import Network
from lm_dynamics.probes.passages import choose_probe_passages, cut_passages, shuffled
from lm_dynamics.probes.probe_set import ProbeSet
from lm_dynamics.probes.references import References, misaligned, scores, shortage, widest_view
from lm_dynamics.probes.settings import ProbeSettings
from lm_dynamics.store.outputs import SIMILARITY
from lm_dynamics.text.documents import Document


class ModelComparison:
    """Call it with each snapshot of `network`. `other` reads the text and is decomposed once.

    Samples are words, so the two models' vocabularies, tokenisers and levels may all differ.
    """

    def __init__(
        self,
        other: LanguageModel,
        network: Network,
        documents: Sequence[Document],
        seed: int,
        settings: ProbeSettings,
    ) -> None:
        widths = widest_view(network), widest_view(other.network)
        passages = [p for document in documents for p in cut_passages(document, settings)]
        passages = shuffled(passages, np.random.default_rng(seed))
        probe_set = ProbeSet(
            choose_probe_passages(passages, max(widths), settings), settings.warmup
        )
        if reason := shortage(probe_set, *widths):
            raise DataError(
                f"the models cannot be compared: {reason}\nGive a longer text: text=PATH"
            )
        views = {}
        for layer, states in probe_set.states(other).items():
            views[layer, ""], views[layer, "misaligned"] = states, misaligned(states, probe_set)
        self._probe_set, self._references, self._settings = probe_set, References(views), settings

    def __call__(self, model: LanguageModel) -> pd.DataFrame:
        """A row for each `layer` of `model`, `other_layer`, metric and control."""
        rows = [
            (found.layer, other_layer, metric, control, value)
            for found in self._references.compare(self._probe_set.batches(model))
            for (other_layer, control), pair in found.pairs.items()
            for metric, value in scores(pair, self._settings).items()
        ]
        return pd.DataFrame(rows, columns=SIMILARITY.names[1:]).dropna(ignore_index=True)
