"""Each head's share of the gain from distant context.

The gain is the cost of cutting the context. A head's share is how much of that cost is gone while
the head is held. Every head is screened on some passages, and the leaders are measured afresh.
"""

from collections.abc import Sequence
from math import ceil

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import stats

from lm_dynamics.analyses.context.settings import ContextSettings
from lm_dynamics.analyses.context.tables import HEAD_GAINS, HeadGainSummary
from lm_dynamics.measures.statistics import ALPHA, SMALL_COST, estimate, share_lost
from lm_dynamics.models.shortlist import Shortlist
from lm_dynamics.models.units import HEAD, Units
from lm_dynamics.pipeline.passages import Passages, spaces_named
from lm_dynamics.pipeline.stages import Job, Stage, StageTables

_BLOCK = 16  # tokens; once the context is cut, a block of targets has one block before it
_BLOCKS, _SCORED_BLOCKS = 10, 4  # of a passage
_LEADERS = 5
_FEWEST_PASSAGES = 4
_MOST_HEADS = 1024
_FULL_SCREEN = 8e7  # heads times parameters; a larger model is screened on fewer passages
_NARROWING = 4  # and one in so many of its heads then on so many times as many
_LEAST_LEAD = 0.05  # in share, over the median head

Losses = NDArray[np.float64]  # (variants, passages, whole or cut); the first variant is intact


class HeadGains(Stage):
    needs = ("readout",)
    gives = (HEAD_GAINS,)

    def run(self, job: Job) -> StageTables:
        network, wanted = job.model.network, job.plan.settings_of(ContextSettings).head_passages
        named = spaces_named(network, HEAD)
        spaces = [space for space in named if space.size > 1]
        heads: list[Units] = [{space: [unit]} for space in spaces for unit in range(space.count)]
        left_out = "The context's gain was not divided among the model's {:,} {}.".format
        if channels := sum(s.count for s in named if s.size == 1):
            job.note(left_out(channels, "channels"))
        if len(heads) > _MOST_HEADS:
            job.note(left_out(len(heads), "heads"))
        if not 0 < len(heads) <= _MOST_HEADS:
            return {}
        cost = len(heads) * sum(weight.numel() for weight in network.parameters())
        first = max(_FEWEST_PASSAGES, ceil(wanted * np.clip(_FULL_SCREEN / cost, 1 / 8, 1)))
        screened = min(_NARROWING * first, wanted)
        passages = job.material.text.passages(screened + wanted, _BLOCKS * _BLOCK, "head gains")
        screened, block = min(screened, len(passages) // 2), passages.shape[1] // _BLOCKS
        if screened < _FEWEST_PASSAGES or block < 2:
            job.note("No head's gain was measured: the text or the model's context is too short.")
            return {}
        with job.timed("context"):
            screen = _losses(job, passages[: min(first, screened)], block, heads)
            rows = _rows(screen)
            control, order = rows["share"].median(), rows["held_gain"].sort_values().index
            if first < screened:  # a few passages can miss the head that matters most
                kept = order[: max(2 * _LEADERS, len(heads) // _NARROWING)]
                more = _losses(job, passages[first:screened], block, [heads[n] for n in kept])
                screen = np.hstack([screen[[0, *kept + 1]], more])
                rows.loc[kept] = _rows(screen).set_axis(kept)
                order = rows["held_gain"][kept].sort_values().index
            leaders = order[:_LEADERS]
            fresh = _losses(job, passages[screened:], block, [heads[n] for n in leaders], False)
        gain = estimate(np.diff(np.vstack([screen[0], fresh[0]])))
        again = _rows(fresh).set_axis(leaders)
        # The leaders are tested together, so each one's interval is widened by Bonferroni's rule.
        usual, wide = stats.t.isf([ALPHA / 2, ALPHA / 2 / len(again)], fresh.shape[1] - 1)
        lead, margin = again["share"] - np.maximum(control, 0), again["share"] - again["ci_low"]
        again["confirmed"] = lead > np.maximum(margin * wide / usual, _LEAST_LEAD)
        rows = pd.concat([rows.drop(leaders).assign(confirmed=False), again]).sort_index()
        if not (is_clear := gain.low >= SMALL_COST):  # then there is nothing to have a share of
            rows = rows.assign(share=np.nan, ci_low=np.nan, ci_high=np.nan, confirmed=False)
        about = HeadGainSummary(
            gain=gain,
            median_share=control if is_clear else None,
            held_at=job.held_at,
            screened=(min(first, screened), screened),
            passages=fresh.shape[1],
            targets=_SCORED_BLOCKS * block,
            whole=((_BLOCKS - _SCORED_BLOCKS) * block, _BLOCKS * block - 1),
            cut=(block, 2 * block - 1),
        )
        job.record(about)
        rows[["layer", "unit"]] = [(s.site.layer, n) for s in spaces for n in range(s.count)]
        return {HEAD_GAINS: rows.assign(leader=rows.index.isin(leaders))}


def _losses(
    job: Job, passages: Passages, block: int, heads: Sequence[Units], screens: bool = True
) -> Losses:
    """The mean over each passage's targets. Screening estimates the softmax from a shortlist."""
    network, variants = job.model.network, [{}, *heads]
    hold = job.material.text.holding(network, spaces_named(network, HEAD), job.held_at)
    first, end = (_BLOCKS - _SCORED_BLOCKS) * block, _BLOCKS * block
    streams = job.rng("head gains' shortlists").spawn(len(passages))

    def of_passage(number: int) -> NDArray[np.float64]:
        passage, losses = passages[number], []
        cut = [passage[n - block : n + block] for n in range(first, end, block)]
        for rows, start in ([passage[:end]], first), (cut, block):
            at, rng = [np.arange(start, len(rows[0]))] * len(rows), streams[number]
            shortlist = Shortlist(
                network, rows, at, job.model.codec.start, rng if screens else None
            )
            held = hold([units for units in variants for _ in rows])
            scores = shortlist.score([*range(len(rows))] * len(variants), held)
            losses.append(-scores[:, start:].cpu().double().view(len(variants), -1).mean(1))
        return np.stack(losses, 1)

    return np.stack(network.side_by_side(of_passage, range(len(passages)), "Holding each head"), 1)


def _rows(losses: Losses) -> pd.DataFrame:
    """A row for each held variant."""
    gains = losses[..., 1] - losses[..., 0]
    shares = [share_lost(gains[0], held) for held in gains[1:]]
    return pd.DataFrame(shares, columns=["share", "ci_low", "ci_high"]).assign(
        loss_increase=(losses[1:, :, 0] - losses[0, :, 0]).mean(1),
        gain=gains[0].mean(),
        held_gain=gains[1:].mean(1),
        passages=losses.shape[1],
    )
