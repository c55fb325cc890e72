"""Every layer of one model against every layer of another, word by word on the same text."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from lm_dynamics.errors import DataError
from lm_dynamics.models.language_model import LanguageModel
from lm_dynamics.probes.passages import choose_probe_passages, cut_passages, shuffled
from lm_dynamics.probes.probe_set import ProbeSet
from lm_dynamics.probes.references import References, misaligned, scores, shortage, widest_view
from lm_dynamics.probes.settings import ProbeSettings
from lm_dynamics.text.documents import Document

COLUMNS = ["layer", "other_layer", "metric", "control", "value"]


class ModelComparison:
    """Call it with any number of models: `other` reads the text and is decomposed only once.

    Samples are words, so the models' vocabularies, tokenisers and levels may all differ.
    """

    def __init__(
        self,
        other: LanguageModel,
        documents: Sequence[Document],
        seed: int,
        settings: ProbeSettings | None = None,
    ) -> None:
        self._other, self._settings = other, settings or ProbeSettings()
        passages = [p for document in documents for p in cut_passages(document, self._settings)]
        self._candidates = shuffled(passages, np.random.default_rng(seed))
        self._by_width: dict[int, tuple[ProbeSet, References[tuple[int, str]]]] = {}

    def __call__(self, model: LanguageModel) -> pd.DataFrame:
        """A row for each `layer` of `model`, `other_layer`, metric and control."""
        units = widest_view(model.network.architecture)
        if units not in self._by_width:
            self._by_width[units] = self._read_other(units)
        probe_set, references = self._by_width[units]
        rows = [
            (found.layer, other_layer, metric, control, value)
            for found in references.compare(probe_set.batches(model))
            for (other_layer, control), pair in found.pairs.items()
            for metric, value in scores(pair, self._settings).items()
        ]
        return pd.DataFrame(rows, columns=COLUMNS).dropna(ignore_index=True)

    def _read_other(self, units: int) -> tuple[ProbeSet, References[tuple[int, str]]]:
        other_units = widest_view(self._other.network.architecture)
        passages = choose_probe_passages(self._candidates, max(units, other_units), self._settings)
        probe_set = ProbeSet(passages, self._settings.warmup)
        if reason := shortage(probe_set, units, other_units):
            raise DataError(
                f"the models cannot be compared: {reason}\nGive a longer text: text=PATH"
            )
        views = {}
        for layer, states in probe_set.states(self._other).items():
            views[layer, ""], views[layer, "misaligned"] = states, misaligned(states, probe_set)
        return probe_set, References(views)
