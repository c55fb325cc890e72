"""The fit of surprisal to reading times: as a stage, and as a probe during training."""

from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd

from lm_dynamics.analyses.reading.fit import Floats, Regression, lagged
from lm_dynamics.analyses.reading.settings import ReadingProbeSettings, ReadingSettings
from lm_dynamics.analyses.reading.tables import (
    READING,
    READING_GAIN,
    READING_WORDS,
    SPILLOVER,
    TABLES,
    ProbedReading,
    ReadingSummary,
)
from lm_dynamics.analyses.reading.times import read_times
from lm_dynamics.core.cache import fingerprint
from lm_dynamics.core.downloads import resolve
from lm_dynamics.core.errors import DataError, SettingError, warn
from lm_dynamics.core.metrics import Row
from lm_dynamics.models.language_model import LanguageModel
from lm_dynamics.models.prediction import sentence_start, token_surprisals
from lm_dynamics.pipeline.probes.interface import Probe, Probing, TableRows
from lm_dynamics.pipeline.scoring import Scoring, as_probe, probed_file
from lm_dynamics.pipeline.stages import Job, Stage
from lm_dynamics.text.codec import Codec, WordReader
from lm_dynamics.text.corpus import HeldOut

_FEWEST_WORDS = 100  # for 21 coefficients
_LARGEST_LOG = 200  # in bits, a unigram model's surprisal of a word of several tokens passes 50
_SKEWED = 3  # mean over median: in running text, near 1 for logarithms and about 10 for counts
_RAREST = 1e-8  # where wordfreq's lists end
_MOST_UNLISTED = 0.2


class _Texts:
    """The rows of `words`, in their order, as a model reads them. A row may hold several words."""

    def __init__(self, words: pd.DataFrame, codec: Codec) -> None:
        read, rows, self._size, self._written = WordReader(codec), [], len(words), []
        for _, text in words.groupby("text", sort=False)["word"]:
            self._written.append(written := read(" ".join(text)))
            row_ends, word_ends = (
                np.cumsum([len("".join(word.split())) for word in each])
                for each in (text, written.words)
            )
            # The last entry is for tokens that belong to no word.
            rows.append(
                np.append(text.index[np.searchsorted(row_ends, word_ends)], -1)[written.owners]
            )
        self._rows = np.concatenate(rows)
        self.tokens = self._by_row(np.ones(len(self._rows)))
        unknown = self._by_row(np.concatenate([each.unknown for each in self._written]))
        self.is_unknown = (unknown > 0) | (self.tokens == 0)

    def _by_row(self, values: Floats) -> Floats:
        return np.bincount(self._rows + 1, values, self._size + 1)[1:].astype(float)

    def surprisals(self, model: LanguageModel) -> Floats:
        bits = token_surprisals(model.network, model.codec, self._written)
        return np.where(self.is_unknown, np.nan, self._by_row(np.concatenate(bits)))


class ReadingScorer:
    def __init__(
        self,
        settings: ReadingSettings,
        codec: Codec,
        held_out: Callable[[], HeldOut | None],
        encoding: str | None = None,
    ) -> None:
        """`held_out` is asked for only if the frequencies are to come from the training text."""
        path, group = str(settings.reading), "probes." * bool(settings.section)
        words, heading = read_times(
            str(resolve(path, "reading")), settings.reading_columns, encoding, group
        )
        source, words["frequency"] = _frequencies(words, settings, codec, held_out, group)
        # A text keeps its first word, which a model with no start token cannot score.
        is_first = ~words["text"].duplicated()
        shuffled = pd.concat([words[is_first], words[~is_first].sample(frac=1, random_state=0)])
        self._texts, self._shuffled = _Texts(words, codec), _Texts(shuffled, codec)
        is_unscored = self._texts.is_unknown | self._shuffled.is_unknown
        is_unscored |= is_first.to_numpy() & (not len(sentence_start(codec)))
        length, frequency = np.array([words["word"].str.len(), words["frequency"]], float)
        lexical = lagged(length, frequency, length * frequency)
        fitted = self._fitted = (
            (words.groupby("text")["position"].diff(SPILLOVER) == SPILLOVER).to_numpy()
            & words["time"].notna().to_numpy()
            & np.isfinite(lexical).all(1)
            & ~lagged(is_unscored).any(1)
        )
        times, unknown = words["time"].to_numpy()[fitted], int(self._texts.is_unknown.sum())
        if len(times) < _FEWEST_WORDS:
            raise DataError(
                f"only {len(times):,} of the {len(words):,} words of {path} can be fitted, and "
                f"{_FEWEST_WORDS} are needed: {words['time'].isna().sum():,} have no time, "
                f"{np.isnan(frequency).sum():,} no frequency, and {unknown:,} are unknown to the "
                f"model. A word also needs the {SPILLOVER} before it in its text.\n"
                "Use longer texts, or a model that knows more of their words."
            )
        if not np.ptp(times):
            raise DataError(
                f"every word of {path} has the same {heading!r}.\n"
                f"Name the column of reading times: {group}reading_columns.time=NAME"
            )
        texts = pd.factorize(words["text"][fitted])[0]
        self._fit, self._lexical = Regression(times, texts), lexical[fitted]
        self._counts = lagged(self._texts.tokens)[fitted]
        sizes = {"tokens": self._texts.tokens.astype(int), "length": length.astype(int)}
        self._words = words.assign(**sizes, fitted=fitted)
        self.about = ReadingSummary(
            time=heading,
            frequencies=source,
            texts=int(texts.max()) + 1,
            words=len(words),
            unknown_words=unknown,
            digest=fingerprint(words.round(6).to_json()),
        )

    def __call__(self, model: LanguageModel, /) -> list[Row | TableRows]:
        bits, shuffled = self._texts.surprisals(model), self._shuffled.surprisals(model)
        real, control = lagged(bits)[self._fitted], lagged(shuffled)[self._fitted]
        fit, baseline = self._fit, (self._lexical, self._counts)
        without, scores, controls = (
            fit.log_likelihoods(*baseline, *more) for more in ([], [real], [control])
        )
        gain, lead = fit.estimate(scores - without), fit.estimate(scores - controls)
        plain = fit.log_likelihoods(self._lexical, real) - fit.log_likelihoods(self._lexical)
        slopes = fit.slopes(real, *baseline)[: SPILLOVER + 1]
        tokens = 0 if model.origin.step == 0 else model.origin.tokens
        row = {"tokens": pd.array([tokens], "Int64"), "words": len(real)}
        row |= {"gain": gain.mean, "ci_low": gain.low, "ci_high": gain.high}
        row |= {"control": gain.mean - lead.mean, "lead_low": lead.low, "lead_high": lead.high}
        row |= {"gain_without_tokens": plain.mean(), "perplexity": np.exp2(real[:, 0].mean())}
        row |= {"slope": slopes[0], "spillover": slopes[1:].sum()}
        return [
            Row(READING_GAIN, gain.mean),
            Row(READING_GAIN, gain.mean - lead.mean, control="shuffled"),
            TableRows(READING, pd.DataFrame(row)),
            TableRows(READING_WORDS, self._words.assign(surprisal=bits)),
        ]


def _frequencies(
    words: pd.DataFrame,
    settings: ReadingSettings,
    codec: Codec,
    held_out: Callable[[], HeldOut | None],
    group: str,
) -> tuple[str, pd.Series]:
    """Where they come from, and their logarithms. Neither sign nor base changes the fit."""
    language = settings.reading_language
    if not language and "frequency" in words:
        given = words["frequency"]
        is_skewed = given.mean() > _SKEWED * given.median() > 0
        is_small = 1 < given.max() <= _LARGEST_LOG
        if given.min() < 0 or (is_small and not is_skewed) or not given.max() > 0:
            return "the table", given
        return "the table's counts", np.log(given.clip(lower=given[given > 0].min() / 2))
    if not language and (training := held_out()) and (counts := training.all_counts):

        def rarest(word: str) -> int:
            parts = codec.tokenizer.sentence(word).words
            lettered = [part for part in parts if any(map(str.isalnum, part))]
            return min((counts.get(part.lower(), 0) for part in lettered or parts), default=0)

        return "the training text", np.log1p(_of_each(words["word"], rarest))
    try:
        from wordfreq import word_frequency

        shares = _of_each(words["word"], lambda word: word_frequency(word, language or "en"))
    except ImportError as error:
        raise SettingError(
            f"word frequencies for {settings.reading} need {error.name}, which is not installed.\n"
            "Install it: pip install wordfreq. Or give the table a column `frequency`, or name the "
            "model's corpus: data.path=PATH"
        ) from error
    except (LookupError, ValueError):
        raise SettingError(
            f"wordfreq has no language {language!r}.\n"
            f"Give a code such as de: {group}reading_language=CODE"
        ) from None
    if (unlisted := (shares == 0).mean()) > _MOST_UNLISTED:
        warn(
            f"wordfreq's list for {language or 'en'} lacks {unlisted:.0%} of the words of "
            f"{settings.reading}, which inflates the gain. Name their language: "
            f"{group}reading_language=CODE"
        )
    return f"wordfreq ({language or 'en'})", np.log(shares.clip(lower=_RAREST))


def _of_each(words: pd.Series, value: Callable[[str], float]) -> pd.Series:
    return words.map({word: value(word) for word in words.unique()}).astype(float)


def prepare(job: Probing) -> Probe | None:
    """The live probe, if it is asked for."""
    if not (settings := job.settings_of(ReadingProbeSettings)).reading:
        return None
    scorer = ReadingScorer(settings, job.model.codec, lambda: job.held_out, job.settings.encoding)
    return as_probe(job, scorer, ProbedReading)


def stages(job: Job) -> Iterator[Stage]:
    """On the table that is named, or else on the one that the run was probed with."""
    training, plan = job.material.training, job.plan
    settings, encoding = plan.settings_of(ReadingSettings), training.data.encoding
    if not settings.reading:
        live = plan.settings_of(ReadingProbeSettings)
        asked = settings.model_fields_set & ReadingSettings.model_fields.keys()
        changes = {name: getattr(settings, name) for name in asked}
        changes["reading"] = probed_file(job, "reading", live.reading)
        settings, encoding = live.model_copy(update=changes), getattr(live, "encoding", None)
    if settings.reading:
        scorer = ReadingScorer(settings, job.model.codec, lambda: training.held_out, encoding)
        yield Scoring(scorer, TABLES)
