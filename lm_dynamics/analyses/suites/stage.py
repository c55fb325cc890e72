"""Each item's verdict, and the accuracy of each suite: as a stage, and as a probe in training."""

import math
from collections.abc import Iterator
from itertools import accumulate
from os.path import commonprefix
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lm_dynamics.analyses.suites.files import Item, Suite, read_suites
from lm_dynamics.analyses.suites.formulas import Term
from lm_dynamics.analyses.suites.settings import SuiteFileSettings, SuiteProbeSettings
from lm_dynamics.analyses.suites.tables import (
    SUITE_ACCURACY,
    SUITE_ITEMS,
    SUITE_REGIONS,
    SUITES,
    TABLES,
    ProbedSuites,
    SuitesSummary,
)
from lm_dynamics.core.cache import fingerprint
from lm_dynamics.core.errors import DataError, warn
from lm_dynamics.core.metrics import Row
from lm_dynamics.measures.effects import wilson
from lm_dynamics.models.language_model import LanguageModel
from lm_dynamics.models.prediction import sentence_start, token_surprisals
from lm_dynamics.pipeline.probes.interface import Probe, Probing, TableRows
from lm_dynamics.pipeline.scoring import Scoring, as_probe, probed_file
from lm_dynamics.pipeline.stages import Job, Stage
from lm_dynamics.text.codec import Codec, WordReader, Written
from lm_dynamics.text.sheets import spaced

_RANDOM_MODELS, _SHUFFLED_SENTENCES = 400, 12
_Floats = NDArray[np.float64]


def _read(contents: list[str], read: WordReader) -> tuple[Written, list[int]]:
    """A sentence, and the token before which each of its regions ends.

    A character model's region includes the space after it, which shows that its last word ends.
    """
    texts = list(accumulate(contents, lambda text, more: spaced(text, more) + more))
    whole = read(texts[-1], spaced=texts[-1][-1].isalnum())
    parts: list[Any] = [[read(text, spaced=True).tokens, whole.tokens] for text in texts]
    shared = [len(commonprefix(each)) for each in parts]  # noqa: RUF071
    return whole, list(accumulate(shared, max))


class _ReadSuite:
    """The items that a model can be judged on. Regions with the same tokens and context are one."""

    def __init__(self, suite: Suite, codec: Codec) -> None:
        self.suite, self._read = suite, WordReader(codec)
        self.sentences: list[Written] = []
        self._spans: dict[tuple[bytes, int], tuple[int, int, int]] = {}  # sentence, start and end
        self._terms = {term for formula in suite.formulas for term in formula.terms}
        self.with_unknown_words, self.skipped, rows = 0, dict[int, str](), []
        for number, item in suite.items.items():
            rows += self._added(number, item)
        columns = ["item", "condition", "region", "name", "content", "key", "unknown"]
        self._regions = pd.DataFrame(rows, columns=columns)
        places = {key: n for n, key in enumerate(self._spans)}
        self._places = np.array([places[key] for key in self._regions.pop("key")], int)
        self._items = self._regions["item"].unique()
        # To a model that predicts at random, each token costs about as much as a uniform guess.
        sizes = np.array([end - start for _, start, end in self._spans.values()])[:, None]
        noise = np.random.default_rng(0).standard_normal((len(sizes), _RANDOM_MODELS))
        guesses = sizes * math.log2(len(codec.vocabulary)) + np.sqrt(sizes) * noise
        self._chance = float(self._verdicts(guesses).mean()) if rows else math.nan

    def _added(self, number: int, item: Item) -> list[tuple[Any, ...]]:
        """Its regions' rows, or none if an unknown word is scored, or tells conditions apart."""
        read = {name: _read([*regions.values()], self._read) for name, regions in item.items()}
        rows, spans, lacking = [], {}, {}
        for n, (name, (text, ends)) in enumerate(read.items(), len(self.sentences)):
            lacking[name] = [text.tokens[at] for at in np.flatnonzero(text.unknown)]
            for (region, content), start, end in zip(
                item[name].items(), [0, *ends], ends, strict=False
            ):
                unknown = [text.tokens[at] for at in range(start, end) if text.unknown[at]]
                if unknown and {Term(region, name), Term(None, name)} & self._terms:
                    self.skipped[number] = unknown[0]
                spans[key := (text.ids[:end].tobytes(), start)] = n, start, end
                label = str(self.suite.regions.get(str(region), ""))
                rows.append((number, name, region, label, content, key, bool(unknown)))
        compared = [set(lacking[term.condition]) for term in self._terms]
        if differing := set.union(*compared) - set.intersection(*compared):
            self.skipped.setdefault(number, min(differing))
        if number in self.skipped:
            return []
        self.sentences += [text for text, _ in read.values()]
        self._spans |= spans
        self.with_unknown_words += any(compared)
        return rows

    def _verdicts(self, spans: _Floats) -> NDArray[np.bool_]:
        """(spans, models) -> (items, models)."""
        regions = self._regions

        def surprisal(term: Term) -> _Floats:
            named = regions["condition"] == term.condition
            named &= True if term.region is None else regions["region"] == term.region
            values = pd.DataFrame(spans[self._places[named]])
            return values.groupby(regions["item"][named].to_numpy(), sort=False).sum().to_numpy()

        terms = {term: surprisal(term) for term in self._terms}
        return np.all([each.holds(terms.__getitem__) for each in self.suite.formulas], 0)

    def tables(self, model: LanguageModel) -> list[pd.DataFrame]:
        """Its rows of suites.csv and, if any item is scored, of the other two tables."""
        row = {"items": len(self._items), "skipped": len(self.skipped), "control": self._chance}
        if not self.sentences:
            return [pd.DataFrame([row])]
        rng, step = np.random.default_rng(0), -(-len(self.sentences) // _SHUFFLED_SENTENCES)
        shuffled = [text._replace(ids=rng.permutation(text.ids)) for text in self.sentences[::step]]
        texts = [*self.sentences, *shuffled]
        scored = token_surprisals(model.network, model.codec, texts, boundary=False)
        # As in SyntaxGym, a first token that nothing predicts costs nothing.
        bits = [
            np.nan_to_num(x) * (text.owners >= 0) for x, text in zip(scored, texts, strict=True)
        ]
        spans = np.array([bits[n][start:end].sum() for n, start, end in self._spans.values()])
        correct = self._verdicts(spans[:, None])[:, 0]
        intact, mixed = (
            float(np.nanmean(np.concatenate(some)))
            for some in (scored[: len(self.sentences) : step], scored[len(self.sentences) :])
        )
        row["order_gain"] = (min(mixed, math.log2(len(model.vocabulary))) - intact) * math.log(2)
        ends = map(float, wilson(correct.sum(), len(correct)))
        row |= dict(zip(("accuracy", "ci_low", "ci_high"), ends, strict=True))
        regions = self._regions.assign(surprisal=spans[self._places])
        regions["surprisal"] = regions["surprisal"].mask(regions.pop("unknown"))
        return [
            pd.DataFrame([row]),
            pd.DataFrame({"item": self._items, "correct": correct}),
            regions,
        ]


class SuiteScorer:
    def __init__(self, source: str, codec: Codec, encoding: str | None, setting: str) -> None:
        suites = read_suites(source, encoding, setting)
        self._suites = [_ReadSuite(suite, codec) for suite in suites]
        if skipped := [word for each in self._suites for word in each.skipped.values()]:
            total = sum(len(suite.items) for suite in suites)
            cause = f"the model lacks a word that they turn on, such as {skipped[0]!r:.40}"
            if len(skipped) == total:
                raise DataError(
                    f"no item of {source} can be scored: {cause}.\nUse suites whose words it "
                    "knows, or a subword or character model."
                )
            warn(f"{len(skipped):,} of the {total:,} items of the suites are skipped: {cause}.")
        self.about = SuitesSummary(
            start=" ".join(codec.vocabulary.decode(sentence_start(codec))),
            with_unknown_words=sum(each.with_unknown_words for each in self._suites),
            digest=fingerprint([(s.name, [f.text for f in s.formulas], s.items) for s in suites]),
        )

    def __call__(self, model: LanguageModel, /) -> list[Row | TableRows]:
        parts = {each.suite.name: each.tables(model) for each in self._suites}
        suites, items, regions = (
            pd.concat([t[n].assign(suite=name) for name, t in parts.items() if len(t) > n])
            for n in range(len(TABLES))
        )
        scored = suites.set_index("suite").dropna(subset="accuracy")
        metrics = [
            Row(SUITE_ACCURACY, value, group=str(group), control=control)
            for column, control in (("accuracy", ""), ("control", "chance"))
            for group, value in (*scored[column].items(), ("all", scored[column].mean()))
        ]
        tables = {SUITES: suites, SUITE_ITEMS: items, SUITE_REGIONS: regions}
        return [
            *metrics,
            *(TableRows(t, rows.reset_index(drop=True)) for t, rows in tables.items()),
        ]


def prepare(job: Probing) -> Probe | None:
    """The live probe, if it is asked for."""
    if not (source := job.settings_of(SuiteProbeSettings).suites):
        return None
    scorer = SuiteScorer(source, job.model.codec, job.settings.encoding, "probes.encoding")
    return as_probe(job, scorer, ProbedSuites)


def stages(job: Job) -> Iterator[Stage]:
    """On the suites that are named, or else on those that the run was probed with."""
    source = job.plan.settings_of(SuiteFileSettings).suites
    encoding = job.material.training.data.encoding, "data.encoding"
    if not source:
        live = job.plan.settings_of(SuiteProbeSettings)
        source = probed_file(job, "suites", live.suites)
        encoding = getattr(live, "encoding", None), "probes.encoding"
    if source:
        yield Scoring(SuiteScorer(source, job.model.codec, *encoding), TABLES)
