"""Accuracy on minimal pairs."""

from collections.abc import Iterator

from lm_dynamics.analyses.pairs.probe import PairScorer
from lm_dynamics.analyses.pairs.settings import PairSettings
from lm_dynamics.analyses.pairs.tables import PAIRS, PairSummary
from lm_dynamics.core.errors import warn
from lm_dynamics.models.pairs import PairSet, TooFewWordsError
from lm_dynamics.pipeline.stages import Job, Stage, StageTables


class Pairs(Stage):
    needs = ("readout",)
    gives = (PAIRS,)
    every_snapshot, remembers = True, False

    def __init__(self, source: str | None) -> None:
        self._source = source
        self.scorer: PairScorer | None = None
        """None if the built-in pairs are wanted and the vocabulary cannot make them."""

    def prepare(self, job: Job) -> None:
        try:
            pairs = PairSet.read(self._source, job.model, job.material.training.data.encoding)
        except TooFewWordsError:
            job.note(
                "No minimal pairs were scored, as the vocabulary has too few common English words "
                "for the built-in ones; name your own with pairs=FILE."
            )
            return
        job.plan.expect("set of minimal pairs", [each.pair for each in pairs.pairs])
        self.scorer = PairScorer(pairs)
        job.record(about := PairSummary(**pairs.summary))
        if skipped := [pair.skipped for pair in pairs.pairs if pair.skipped]:
            sentence = (
                f"{len(skipped):,} of the {len(pairs.pairs):,} minimal pairs were skipped "
                f"(the first: {skipped[0]})."
            )
            (warn if len(skipped) > about.pairs else job.note)(sentence)
        if unknown := about.with_unknown_words:
            job.note(f"{unknown:,} of the scored pairs have an unknown word in both sentences.")

    def run(self, job: Job) -> StageTables:
        if self.scorer is None:
            return {}
        with job.timed("pairs"):
            return {PAIRS: self.scorer(job.model.network)}


def stages(job: Job) -> Iterator[Stage]:
    if (source := job.plan.settings_of(PairSettings).pairs) or job.plan.asks_for("pairs"):
        yield Pairs(source)
