"""The concentration of gradients and activations by word type, and how it goes with frequency."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd
import torch

from lm_dynamics.measures.concentration import concentration
from lm_dynamics.measures.frequency_correlation import Values, frequency_correlation
from lm_dynamics.models.language_model import LanguageModel
from lm_dynamics.models.protocol import Network
from lm_dynamics.probes.gradient import decoder_rows, output_gradients
from lm_dynamics.probes.probe_set import ProbeSet
from lm_dynamics.probes.reading import Indices, outputs_at
from lm_dynamics.probes.word_sample import WordSample
from lm_dynamics.store.metrics import Row

_FEWEST_TYPES_OF_A_TAG = 20


class ConcentrationProbe:
    """It reads a sample of its own, as the probe set holds too few repeats of too few types.

    Like any probe it is called with a model and the probe set, and keeps nothing between calls.
    """

    def __init__(self, sample: WordSample) -> None:
        self._sample = sample
        self._ids = np.concatenate(sample.ids).astype(np.int64)
        # The step before a token predicts it, and its own step reads it.
        self._steps = np.union1d(sample.tokens - 1, sample.tokens)
        self._predicting = np.searchsorted(self._steps, sample.tokens - 1)
        self._reading = np.searchsorted(self._steps, sample.tokens)
        starts = np.cumsum([0, *map(len, sample.ids[:-1])])
        by_passage = np.split(self._steps, np.searchsorted(self._steps, starts[1:]))
        self._positions = [steps - start for steps, start in zip(by_passage, starts, strict=True)]

    def __call__(self, model: LanguageModel, probe_set: ProbeSet, /) -> list[Row]:
        return list(concentration_rows(self.words(model), model))

    def words(self, model: LanguageModel) -> pd.DataFrame:
        """The per-word table, without its `step`."""
        by_token = pd.DataFrame(self._by_token(model.network), dtype=np.float64)
        return self._sample.types.join(by_token.groupby(self._sample.token_types).mean())

    def _by_token(self, network: Network) -> dict[str, Values]:
        gradients, activations = self._by_step(network)
        columns = {}
        if gradients is not None:
            ids = torch.as_tensor(self._ids[self._sample.tokens], device=network.device)
            columns = {
                "gradient_concentration": gradients[self._predicting],
                "input_gradient_concentration": gradients[self._reading],
                "decoder_row_concentration": concentration(decoder_rows(network, ids))
                .cpu()
                .numpy(),
            }
        for layer, values in enumerate(activations):
            columns[f"activation_concentration_{layer}"] = values[self._reading]
        return columns

    def _by_step(self, network: Network) -> tuple[Values | None, list[Values]]:
        """The concentration at each measured step: of the gradient, and of each layer's output."""
        gradients, activations = [], defaultdict(list)
        targets: Indices = self._ids[self._steps + 1]
        for outputs in outputs_at(network, self._sample.ids, self._positions):
            top = outputs[len(network.widths) - 1]
            wanted, targets = (
                torch.as_tensor(targets[: len(top)], device=top.device),
                targets[len(top) :],
            )
            if network.readout is not None:
                gradients.append(concentration(output_gradients(network, top, wanted)))
            for layer in range(len(network.widths)):
                activations[layer].append(concentration(outputs[layer]))
        layers = [torch.cat(values).cpu().numpy() for values in activations.values()]
        return torch.cat(gradients).cpu().numpy() if gradients else None, layers


def concentration_rows(words: pd.DataFrame, model: LanguageModel) -> Iterator[Row]:
    """The means over types and the correlations with frequency, from the per-word table."""
    top, by_character = len(model.network.widths) - 1, model.codec.by_character
    columns = {
        "gradient_concentration": ("gradient", top, ""),
        "decoder_row_concentration": ("gradient", top, "decoder_row"),
        "input_gradient_concentration": ("input_gradient", top, ""),
        **{f"activation_concentration_{n}": ("activation", n, "") for n in range(top + 1)},
    }
    for group, types in _groups(words):
        frequencies = types["frequency"].to_numpy(np.float64)
        # Frequent words are short, and a character model's value is a mean over the characters.
        lengths = types["length"].to_numpy(np.float64) if by_character else None
        for column, (what, layer, control) in columns.items():
            if column not in types:
                continue
            mean = Row(f"{what}_concentration", types[column].mean(), layer, group, control)
            found = frequency_correlation(types[column].to_numpy(), frequencies, lengths)
            metric = f"{what}_frequency_correlation"
            yield mean
            yield replace(mean, metric=metric, value=found.spearman)
            yield replace(mean, metric=f"{metric}_pearson", value=found.pearson)
            yield replace(mean, metric=f"{metric}_types", value=found.types)


def _groups(words: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    yield "all", words
    for column, fewest in (("word_class", 1), ("tag", _FEWEST_TYPES_OF_A_TAG)):
        for name, types in words.groupby(column):
            if name and len(types) >= fewest:
                yield str(name), types
