"""Accuracy on minimal pairs with its control, as rows of pairs.csv and of metrics.csv."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from lm_dynamics.analyses.pairs.control import pair_groups
from lm_dynamics.analyses.pairs.settings import PairProbeSettings
from lm_dynamics.analyses.pairs.tables import PAIR_ACCURACY, PAIR_CONTROLS, ProbedPairs
from lm_dynamics.core.metrics import Row
from lm_dynamics.measures.effects import Choice, Design, wilson
from lm_dynamics.models.arithmetic import measuring
from lm_dynamics.models.contrasts import PairTree, margins
from lm_dynamics.models.language_model import LanguageModel
from lm_dynamics.models.pairs import PairSet, ReadPair, TooFewWordsError
from lm_dynamics.models.protocol import Network, readout_of
from lm_dynamics.pipeline.probes.probe_set import ProbeSet
from lm_dynamics.pipeline.probes.shared import Probing
from lm_dynamics.pipeline.probes.tagger_tasks import Skipped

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


class PairProbe:
    def __init__(self, source: str, model: LanguageModel, encoding: str | None) -> None:
        try:
            pairs = PairSet.read(source, model, encoding, "probes.encoding")
        except TooFewWordsError as error:
            raise Skipped(str(error).replace("\n", " ")) from None
        if model.network.readout is None:
            raise Skipped("the model has no decoder. Load it with its output layer.")
        if not pairs.scored:
            raise Skipped(
                f"none of the pairs in {source} can be scored ({pairs.pairs[0].skipped}). "
                "Use pairs whose differing words are in the vocabulary."
            )
        self.summary, self._score = pairs.summary, PairScorer(pairs)

    def __call__(self, model: LanguageModel, probe_set: ProbeSet, /) -> list[Row]:
        rows = self._score(model.network)
        return [
            Row(PAIR_ACCURACY, value, group=group, control=control)
            for column, control in PAIR_CONTROLS.items()
            for group, value in pair_groups(rows, column).items()
        ]


def prepare(job: Probing) -> PairProbe | None:
    if not (source := job.settings_of(PairProbeSettings).pairs):
        return None
    probe = PairProbe(source, job.model, job.settings.encoding)
    job.record(ProbedPairs(**probe.summary))
    return probe
