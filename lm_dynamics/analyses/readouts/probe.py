"""How well a linear read-out of each layer tells each word's label.

Read-outs are fitted on the first three quarters of the probe set and scored on the passages after
them. They share the similarity probe's pass over it, and the covariances that it sums.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from lm_dynamics.analyses.readouts.tables import READOUT, READOUT_ERROR, ReadoutSummary
from lm_dynamics.core.metrics import Row
from lm_dynamics.measures.covariance import Ridge, RunningCovariance, float64_device
from lm_dynamics.measures.statistics import passage_error
from lm_dynamics.models.language_model import LanguageModel
from lm_dynamics.pipeline.probes.interface import Probing
from lm_dynamics.pipeline.probes.probe_set import ROWS, ProbeSet
from lm_dynamics.pipeline.probes.tagger import Example, permuted
from lm_dynamics.pipeline.probes.tagger_tasks import MORE_TEXT, Skipped

_FITTED_SHARE = 0.75


class Readouts:
    """A probe that gives the rows of the snapshot whose samples it was last shown.

    `labels` gives, by group, each sample's label or None. Each gets a `permuted` control.
    """

    def __init__(
        self, labels: Mapping[str, Sequence[str | None]], probe_set: ProbeSet, seed: int
    ) -> None:
        sizes = [len(words) - probe_set.warmup for words in probe_set.passages]
        self.passages = np.arange(len(sizes)).repeat(sizes)
        self.fitted = int(_FITTED_SHARE * len(self.passages)) // ROWS * ROWS
        # The passage in which the fitted words end is not scored.
        self.is_scored = self.passages > self.passages[self.fitted - 1]
        if not self.fitted or not self.is_scored.any():
            raise Skipped(f"the probe set is too small to fit and score a read-out. {MORE_TEXT}")
        spans = list(pairwise(np.cumsum([0, *sizes])))
        self.codes: dict[tuple[str, str], np.ndarray] = {}  # from 0; -1 where there is no label
        for group, real in labels.items():
            examples = [Example(probe_set.words[a:b], real[a:b]) for a, b in spans]
            moved = [x for e in permuted(examples, group == "topic", seed) for x in e.labels]
            for control, each in (("", real), ("permuted", moved)):
                index = {label: n for n, label in enumerate(sorted(set(filter(None, each))))}
                codes = np.array([index.get(label or "", -1) for label in each])
                if (codes[: self.fitted] >= 0).any() and (codes[self.is_scored] >= 0).any():
                    self.codes[group, control] = codes
        if not self.codes:
            raise Skipped(f"too few of the probe set's words have a label. {MORE_TEXT}")
        # All read-outs are fitted as one, with their labels side by side. Each labelling's first
        # column collects its unlabelled words, and is never a guess.
        self.widths = [int(codes.max()) + 2 for codes in self.codes.values()]
        firsts = np.cumsum([0, *self.widths[:-1]])
        self.columns = torch.from_numpy(np.stack([*self.codes.values()]) + 1 + firsts[:, None])
        counts = self.columns[:, : self.fitted].flatten().bincount(minlength=sum(self.widths))
        self.shares = counts.double() / self.fitted
        self._sums: dict[int, Tensor] = {}
        self._ridges: dict[int, Ridge] = {}
        self._guesses: dict[int, list[Tensor]] = {}

    def see(self, layer: int, x: Tensor, before: RunningCovariance) -> None:
        """`before` holds all of the layer's samples that came before `x`."""
        first, x = before.samples, x.to(float64_device(x.device)).double()
        if not first:
            self._sums[layer] = x.new_zeros(sum(self.widths), x.shape[1])
            self._guesses[layer] = []
        if first < self.fitted:
            for columns in self.columns[:, first : first + len(x)].to(x.device):
                self._sums[layer].index_add_(0, columns, x)
            return
        if first == self.fitted:
            sums = self._sums.pop(layer) / first
            mean, covariance = sums[: self.widths[0]].sum(0), before.compute().to(x.device)
            self._ridges[layer] = Ridge.fit(mean, covariance, sums, self.shares.to(x.device))
        outputs = self._ridges[layer](x).split(self.widths, dim=1)
        self._guesses[layer].append(torch.stack([y[:, 1:].argmax(1) for y in outputs]).cpu())
        if first + len(x) == len(self.passages):
            del self._ridges[layer]

    def __call__(self, model: LanguageModel, probe_set: ProbeSet, /) -> Iterator[Row]:
        seen, self._guesses = self._guesses, {}
        for layer, parts in seen.items():
            guesses = torch.cat(parts, dim=1).numpy()
            for ((group, control), codes), guess in zip(self.codes.items(), guesses, strict=True):
                scored = self.is_scored & (codes >= 0)
                right = guess[scored[self.fitted :]] == codes[scored]
                yield Row(READOUT, right.mean(), layer, group, control)
                if not control:
                    commonest = np.bincount(codes[: self.fitted] + 1)[1:].argmax()
                    majority = (codes[scored] == commonest).mean()
                    error = passage_error(right, self.passages[scored])
                    yield Row(READOUT, majority, layer, group, "majority")
                    yield Row(READOUT_ERROR, error, layer, group)


def prepare(job: Probing) -> Readouts | None:
    """Topics are the text's own. Other labels are their taggers', but for `next_pos`."""
    if job.watchers is None:
        return None
    probe_set, by_group = job.probe_set, dict[str, Sequence[str | None]]()
    for name in job.summary.taggers:
        tagger = job.taggers[name, ""]
        if name == "topic":
            known = set(tagger.labels)
            by_group[name] = [topic if topic in known else None for topic in probe_set.topics]
        elif name == "pos":
            by_group[name] = probe_set.tags
        elif name != "next_pos":
            by_group[name] = tagger.predict(probe_set.passages, probe_set.warmup)
    if not by_group:
        return None
    readouts = Readouts(by_group, probe_set, job.seed)
    job.record(ReadoutSummary(fitted_words=readouts.fitted, scored_words=readouts.is_scored.sum()))
    job.watchers.append(readouts.see)
    return readouts
