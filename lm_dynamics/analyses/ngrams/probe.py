"""A model's log-probabilities of held-out tokens, against those of n-gram models.

A run keeps the tokens and their n-gram probabilities, so it can be probed without its corpus.
"""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from lm_dynamics.analyses.ngrams.tables import (
    CORRELATION,
    LEAD,
    ORDERS,
    PERMUTATIONS,
    UNIFORM,
    NgramSettings,
    NgramSummary,
    control_of,
)
from lm_dynamics.core.cache import fingerprint
from lm_dynamics.core.errors import DataError, SettingError
from lm_dynamics.core.metrics import Row
from lm_dynamics.core.tables import read_table, write_table
from lm_dynamics.measures.ngram import ngram_log_probabilities
from lm_dynamics.models.language_model import LanguageModel
from lm_dynamics.pipeline.held_out import past_runs, split_as_trained
from lm_dynamics.pipeline.probes.interface import Probing
from lm_dynamics.pipeline.probes.probe_set import ProbeSet
from lm_dynamics.pipeline.probes.tagger_tasks import MORE_TEXT, Skipped
from lm_dynamics.pipeline.stages import Job, Stage
from lm_dynamics.pipeline.suite import lacks_corpus
from lm_dynamics.text.corpus import Corpus, prepare_corpus
from lm_dynamics.text.settings import DataSettings

Values = NDArray[np.float64]

_FILE = "ngrams.npz"
_WINDOW, _FEWEST_TOKENS = 64, 20
_CONTEXT = max(ORDERS) - 1
_NEGLIGIBLE = 1e-5  # nats; float32 scores that vary less are constant


class Sample(NamedTuple):
    rows: NDArray[np.int64]  # (windows, tokens)
    is_scored: NDArray[np.bool_]  # (windows, tokens)
    log_probabilities: Values  # (orders, scored tokens)
    training_tokens: int


def draw_sample(corpus: Corpus, tokens: int, window: int, seed: int) -> Sample:
    """Windows of the validation and test text, scored past their first quarter on known tokens."""
    ids, warmup = np.concatenate([corpus.valid.ids, corpus.test.ids]), max(window // 4, _CONTEXT)
    if not warmup < window <= len(ids):
        raise Skipped(f"the held-out text or the model's context is too short. {MORE_TEXT}")
    windows = ids[: len(ids) // window * window].reshape(-1, window)
    order = np.random.default_rng(seed).permutation(len(windows))
    rows = windows[order[: math.ceil(tokens / (window - warmup))]].astype(np.int64)
    is_scored = (np.arange(window) >= warmup) & (rows != corpus.vocabulary.unknown_id)
    if (scored := int(is_scored.sum())) < _FEWEST_TOKENS:
        raise Skipped(f"only {scored} known tokens can be scored. {MORE_TEXT}")
    grams = sliding_window_view(rows, _CONTEXT + 1, axis=1)[is_scored[:, _CONTEXT:]]
    by_order = ngram_log_probabilities(corpus.train.ids, grams, len(corpus.vocabulary))
    return Sample(rows, is_scored, by_order[np.array(ORDERS) - 1], len(corpus.train.ids))


def _standardised(values: Values) -> Values:
    """The product of two such rows is their correlation. A constant one has none with any."""
    centred = values - values.mean(-1, keepdims=True)
    spread = centred.std(-1, keepdims=True)
    return centred / np.where(spread > _NEGLIGIBLE, spread, np.inf) / math.sqrt(values.shape[-1])


class NgramProbe:
    def __init__(self, sample: Sample, seed: int) -> None:
        self._sample, self._ngrams = sample, _standardised(sample.log_probabilities)
        self._positions = [np.flatnonzero(row) for row in sample.is_scored]
        _, firsts, self._types = np.unique(sample.rows[sample.is_scored], True, True)
        unigrams = np.tile(sample.log_probabilities[0, firsts], (PERMUTATIONS, 1))
        self._permuted = np.random.default_rng(seed).permuted(unigrams, axis=1)

    def __call__(self, model: LanguageModel, _: ProbeSet, /) -> Iterator[Row]:
        sample = self._sample
        scored = model.network.score(sample.rows, self._positions, model.codec.start)
        scores = scored.cpu().double().numpy()[sample.is_scored]
        own = _standardised(scores)
        controls = self._ngrams @ self._ngrams[0]
        controls[0] = max(_standardised(each[self._types]) @ own for each in self._permuted)
        yield Row(LEAD, scores.mean() + math.log(len(model.vocabulary)), group=UNIFORM)
        for n, order in enumerate(ORDERS):
            yield Row(CORRELATION, self._ngrams[n] @ own, None, str(order))
            yield Row(CORRELATION, controls[n], None, str(order), control_of(order))
            yield Row(LEAD, scores.mean() - sample.log_probabilities[n].mean(), None, str(order))


def prepare(job: Probing) -> NgramProbe | None:
    model, tokens = job.model, job.settings_of(NgramSettings).ngram_tokens
    if job.corpus is None or model.network.readout is None or not tokens:
        return None
    window = min(_WINDOW, (model.network.max_context or 2 * _WINDOW) - len(model.codec.start))
    key = fingerprint([job.held_out.fingerprint, tokens, window, job.seed])
    if (sample := _kept(job.folder or job.reuse, key)) is None:
        try:
            sample = draw_sample(_in_own_tokens(job.corpus, model), tokens, window, job.seed)
        except (DataError, SettingError) as error:
            reason = str(error).replace("\n", " ")
            raise Skipped(f"the corpus cannot be read in the model's tokens: {reason}") from None
        if job.folder:
            write_table(job.folder / _FILE, sample._asdict() | {"key": key})
    sizes = {"tokens": sample.is_scored.sum(), "training_tokens": sample.training_tokens}
    job.record(NgramSummary(window=window, **{name: int(n) for name, n in sizes.items()}))
    return NgramProbe(sample, job.seed)


def _kept(folder: Path | None, key: str) -> Sample | None:
    arrays = read_table(folder / _FILE) if folder and (folder / _FILE).is_file() else {}
    return Sample(**arrays) if arrays.pop("key", None) == key else None


def _in_own_tokens(source: Corpus | DataSettings, model: LanguageModel) -> Corpus:
    def prepared(data: DataSettings, data_hash: str | None = None) -> Corpus:
        tokenizer = model.tokenizer
        return prepare_corpus(data, tokenizer.level, model.vocabulary, tokenizer, data_hash)

    if isinstance(source, Corpus):
        return source if source.vocabulary == model.vocabulary else prepared(source.settings)
    # Someone else's subword model was probed on words, so none of its runs has a split in its ids.
    is_foreign = model.codec.by_subword and model.origin.data is None
    if source.path:
        return prepared(source) if is_foreign else split_as_trained(prepared(source), model)
    if (run := next(past_runs(model), None)) and (not run.corpus_path or run.corpus_path.exists()):
        path = run.corpus_path and str(run.corpus_path)
        corpus = prepared(run.data.model_copy(update={"path": path}), run.data_hash)
        if corpus.fingerprint == run.data_hash:
            return corpus
    raise Skipped("this run kept no such n-grams, and its corpus is not found. Add data.path=.")


def stages(job: Job) -> list[Stage]:
    if lacks_corpus(job):
        job.note("N-gram phases are left out: they need the training text. Add data.path=CORPUS.")
    return []
