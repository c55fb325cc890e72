"""The loss and the attention of a model that reads random tokens twice (Olsson et al. 2022)."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from lm_dynamics.analyses.recall.tables import (
    CONTROL,
    ERROR,
    GAIN,
    HEADS,
    LOSS,
    TOP_HEAD,
    RecallSettings,
    RecallSummary,
)
from lm_dynamics.core.metrics import Row, rows_table
from lm_dynamics.core.outputs import METRICS
from lm_dynamics.models.language_model import LanguageModel
from lm_dynamics.pipeline.probes.interface import Probing, TableRows
from lm_dynamics.pipeline.probes.summary import ProbeSummary
from lm_dynamics.pipeline.probes.tagger_tasks import Skipped
from lm_dynamics.pipeline.stages import Job, Stage, StageTables
from lm_dynamics.pipeline.suite import lacks_corpus
from lm_dynamics.text.codec import Codec
from lm_dynamics.text.documents import Document

Ids = NDArray[np.int64]

_LENGTH, _SHORTEST, _COMMON = 50, 3, 1000
_SENTENCES, _SENTENCE_WORDS = 500, 100  # the most that are read to find common tokens


def common_tokens(codec: Codec, documents: Sequence[Document]) -> Ids:
    """The commonest in a sample of the text. Without one, the first words of the vocabulary."""
    vocabulary = codec.vocabulary
    if sentences := [sentence for document in documents for sentence in document.sentences]:
        some = sentences[:: -(-len(sentences) // _SENTENCES)]
        cut = tuple(s.slice(0, min(len(s.words), _SENTENCE_WORDS)) for s in some)
        counts = np.bincount(codec.encode([replace(documents[0], sentences=cut)]).ids)
        ids = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
    else:  # a subword vocabulary begins with every byte
        ids = np.flatnonzero([len(t) > codec.by_subword for t in vocabulary.tokens])
    return ids[~np.isin(ids, list(vocabulary.special_ids))][:_COMMON]


class RecallProbe:
    """Each sequence is followed by itself and, as the control, by the other of its pair.

    So the measure and its control score the same tokens at the same positions.
    """

    def __init__(
        self, model: LanguageModel, common: Ids, source: str, pairs: int, seed: int
    ) -> None:
        room = (model.network.max_context or 4 * _LENGTH) - len(model.codec.start)
        if (length := min(_LENGTH, room // 2)) < _SHORTEST or len(common) < 2:
            raise Skipped(
                f"it needs a context of {2 * _SHORTEST} tokens, and a text with two known ones."
            )
        rng, repeats = np.random.default_rng(seed), len(common) < 2 * length
        drawn = np.stack([rng.choice(common, (2, length), repeats) for _ in range(pairs)])
        own, other = drawn.reshape(-1, length), drawn[:, ::-1].reshape(-1, length)
        self.rows = np.block([[own, own], [other, own]])
        self.summary = RecallSummary(
            sequences=len(own),
            length=length,
            common_tokens=len(common),
            source=source,
            chance=float(np.log(len(model.vocabulary))),
            seed=seed,
        )

    def __call__(self, model: LanguageModel, _: object = None, /) -> Iterator[Row | TableRows]:
        n, length = self.summary.sequences, self.summary.length
        first, second = range(1, length), range(length + 1, 2 * length)
        at = [[*first, *second]] * n + [list(second)] * n
        losses = -model.network.score(self.rows, at, model.codec.start).cpu().double().numpy()
        once, again = losses[:n, first].mean(1), losses[:n, second].mean(1)
        after_other = losses[n:, second].mean(1)
        yield Row(GAIN, (once - again).mean())
        yield Row(GAIN, (once - after_other).mean(), control=CONTROL)
        yield Row(ERROR, (after_other - again).std(ddof=1) / np.sqrt(n))
        yield Row(LOSS, once.mean(), group="first")
        yield Row(LOSS, again.mean(), group="second")
        if len(heads := self.heads(model)):
            yield TableRows(HEADS, heads)
            top = heads.iloc[int(heads["induction"].fillna(0).argmax())]
            yield Row(TOP_HEAD, heads["previous_token"].max(), group="previous_token")
            yield Row(TOP_HEAD, top["induction"], group="induction")
            yield Row(TOP_HEAD, top["induction_control"], None, "induction", CONTROL)

    def heads(self, model: LanguageModel) -> pd.DataFrame:
        """The rows of heads.csv, without their step. A model without attention has none."""
        n, length, start = self.summary.sequences, self.summary.length, model.codec.start
        rows = np.hstack([np.tile(start, (2 * n, 1)), self.rows])
        scores: dict[int, NDArray[np.float64]] = {}
        for layer, numbers, weights in model.network.attention(rows):
            weights = weights[..., len(start) :, len(start) :]  # (rows, heads, query, key)
            previous = weights.diagonal(-1, -2, -1).mean(-1)
            # The diagonal starts at the last token of the first copy.
            induction = weights.diagonal(1 - length, -2, -1)[..., 1:].mean(-1)
            by_row = scores.setdefault(layer, np.zeros((2 * n, weights.shape[1], 2)))
            by_row[numbers.cpu().numpy()] = torch.stack([previous, induction], -1).cpu().numpy()
        records = [
            (layer, head, *means[:n, head].mean(0), means[n:, head, 1].mean())
            for layer, means in sorted(scores.items())
            for head in range(means.shape[1])
        ]
        return pd.DataFrame(records, columns=HEADS.names[1:])


def prepare(job: Probing) -> RecallProbe | None:
    model, pairs = job.model, job.settings_of(RecallSettings).recall_pairs
    if model.network.readout is None or not pairs:
        return None
    documents = model.codec.readable(job.held_out.documents, "the held-out text")
    common = common_tokens(model.codec, documents)
    probe = RecallProbe(model, common, "held-out text", pairs, job.seed)
    job.record(probe.summary)
    return probe


class Recall(Stage):
    """For snapshots whose corpus is not known, on which no other probe can run."""

    gives = (METRICS, HEADS)
    every_snapshot, remembers = True, False

    def __init__(self, probe: RecallProbe) -> None:
        self._probe = probe

    def prepare(self, job: Job) -> None:
        job.summary[ProbeSummary.key] = {"recall": self._probe.summary.model_dump()}

    def run(self, job: Job) -> StageTables:
        with job.timed("recall"):
            items = list(self._probe(job.model))
        rows = [item for item in items if isinstance(item, Row)]
        tables = dict(item for item in items if isinstance(item, TableRows))
        return {METRICS: rows_table(rows, job.step, job.model.origin.tokens)} | tables


def stages(job: Job) -> Iterator[Stage]:
    model, pairs = job.model, job.plan.settings_of(RecallSettings).recall_pairs
    if lacks_corpus(job) and pairs and model.network.readout:
        documents = job.documents if job.material.has_text else []
        source = "analysed text" if documents else "vocabulary"
        try:
            common = common_tokens(model.codec, documents)
            yield Recall(RecallProbe(model, common, source, pairs, job.plan.seed))
        except Skipped as reason:
            job.note(f"Recall in context is left out: {reason}")
