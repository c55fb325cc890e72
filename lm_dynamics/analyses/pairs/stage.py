"""Accuracy on minimal pairs with its control: as a stage, and as a probe during training."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from lm_dynamics.analyses.pairs.claims import pair_metrics
from lm_dynamics.analyses.pairs.settings import PairProbeSettings, PairSettings
from lm_dynamics.analyses.pairs.tables import PAIRS, PairSummary, ProbedPairs
from lm_dynamics.core.errors import DataError, warn
from lm_dynamics.measures.effects import Choice, Design, wilson
from lm_dynamics.models.arithmetic import measuring
from lm_dynamics.models.contrasts import PairTree, margins
from lm_dynamics.models.pairs import PairSet, ReadPair, TooFewWordsError
from lm_dynamics.models.protocol import Network, readout_of
from lm_dynamics.pipeline.probes.interface import Probe, Probing
from lm_dynamics.pipeline.probes.tagger_tasks import Skipped
from lm_dynamics.pipeline.stages import Job, Stage, StageTables

_NEIGHBOURS = (-3, -2, -1, 1)  # in words from the first that differs
_UNIGRAM_PAIRS, _UNIGRAM_CONTEXTS = 32, 256


def design_of(pairs: Sequence[ReadPair]) -> Design:
    choices = []
    for pair in pairs:
        words, fork = dict(enumerate(pair.good.words)), pair.fork
        neighbours = [words.get(fork + distance, "") for distance in _NEIGHBOURS]
        good, bad = (row.tolist() for row in pair.rows)
        choices.append(Choice(pair.pair.condition, good, bad, neighbours))
    return Design(choices)


class PairScorer:
    """It depends on the pairs and not on a model's weights, so all snapshots share it."""

    def __init__(self, pairs: PairSet) -> None:
        self.pairs, self._scored = pairs, pairs.scored
        self._rows = pd.DataFrame(
            [(p.pair.task, p.pair.condition, not p.skipped, bool(p.skipped)) for p in pairs.pairs],
            columns=["task", "condition", "pairs", "skipped"],
        )
        if self._rows["task"].nunique() > 1 and "all" in set(self._rows["task"]):
            raise DataError(
                "one of the tasks is called `all`, which is the name of their mean.\n"
                "Rename that task, or the file that it takes its name from."
            )
        by_task = self._rows[self._rows["pairs"]].groupby("task").indices
        self._tasks = [(at, design_of([self._scored[n] for n in at])) for at in by_task.values()]

    def __call__(self, network: Network) -> pd.DataFrame:
        """The rows of pairs.csv, without their step."""
        scores = margins(network, [pair.rows for pair in self._scored])[0]
        control, needed = np.zeros((2, len(scores)))
        for at, design in self._tasks:
            context_free = _unigram_margins(network, [self._scored[n] for n in at])
            lead = design.accuracy_lead(scores[at], context_free)
            control[at], needed[at] = lead.control, lead.needed(len(self._tasks))
        scored = self._rows.index[self._rows["pairs"]]
        each = pd.DataFrame({"right": scores > 0, "control": control, "needed": needed}, scored)
        how = dict.fromkeys(["pairs", "skipped", "right"], "sum")
        how |= {"control": "mean", "needed": "mean"}
        cells = self._rows.join(each.astype(float)).groupby(["task", "condition"], sort=False)
        rows = cells.agg(how).reset_index()
        share, low, high = wilson(rows.pop("right").to_numpy(), rows["pairs"].to_numpy())
        threshold = rows.groupby("task")["control"].transform("mean") + rows.pop("needed")
        return rows.assign(accuracy=share, ci_low=low, ci_high=high, threshold=threshold)


def _unigram_margins(network: Network, pairs: Sequence[ReadPair]) -> NDArray[np.float64]:
    """The pairs' margins if the model gave its mean logits over their sentences at every token."""
    some = pairs[:: -(-len(pairs) // _UNIGRAM_PAIRS)]
    tree = PairTree([pair.rows for pair in some]).tree
    nodes = torch.arange(0, len(tree), -(-len(tree) // _UNIGRAM_CONTEXTS), device=network.device)
    with measuring(network):
        (tops,) = network.read_tree(tree, nodes)
        unigram = readout_of(network).logits(tops[0]).mean(0).cpu().double().log_softmax(0).numpy()
    # Rounded, so that the same tokens in another order are a tie.
    return np.round([unigram[p.rows[0]].sum() - unigram[p.rows[1]].sum() for p in pairs], 9)


def prepare(job: Probing) -> Probe | None:
    """The live probe, if it is asked for."""
    if not (source := job.settings_of(PairProbeSettings).pairs):
        return None
    try:
        pairs = PairSet.read(source, job.model, job.settings.encoding, "probes.encoding")
    except TooFewWordsError as error:
        raise Skipped(str(error).replace("\n", " ")) from None
    if job.model.network.readout is None:
        raise Skipped("the model has no decoder. Load it with its output layer.")
    if not pairs.scored:
        raise Skipped(
            f"none of the pairs in {source} can be scored ({pairs.pairs[0].skipped}). "
            "Use pairs whose differing words are in the vocabulary."
        )
    job.record(ProbedPairs(**pairs.summary))
    score = PairScorer(pairs)
    return lambda model, _: pair_metrics(score(model.network))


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
